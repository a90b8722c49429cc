import pytest
from ir_support import assert_body, assert_equivalent, program

from einsmith.lowering.passes.invariants import hoist_invariants


def test_a_chain_of_invariant_stages_leaves_the_scan():
    before = program(
        "(a: f32[3], x: f32[5]) -> h",
        """scan t < 5 {
            h[t, d] = (h[t - 1, d] ?? 0) * (f[t - 1, d] ?? 0) + x[t] * a[d]
            e[t, d] = exp(a[d])
            f[t, d] = tanh(e[t, d])
        }""",
    )
    after = hoist_invariants(before)
    assert_body(
        after,
        """
        e[d < 3]: f32 = exp(a[d])
        f[d.1 < 3]: f32 = tanh(e[d.1])
        scan t < 5 {
            h[t < 5, d.2 < 3]: f32 = (h[t - 1, d.2] * select(t >= 1, f[d.2], 0)) + (x[t] * a[d.2])
        }
        """,
    )
    assert_equivalent(before, after)


@pytest.mark.parametrize(
    "stage",
    [
        "e[t, i, j] = exp(a[i] * a[j]) + t",
        "e[t, i, j] = exp(a[i] * a[j])",
        "e[t, i < 2, j < 2] = sum[k in 0..n](a[k] ?? 0)",
    ],
    ids=["it varies", "it would be a large matrix", "data ends its loop"],
)
def test_what_stays(stage):
    body = f"scan t < 5 {{ {stage}\nh[t] = (h[t - 1] ?? 0) + sum(e[t, i, j]) }}"
    before = program("(a: f32[1000], n: i64[]) -> h", body)
    assert hoist_invariants(before) is before
