"""The terms that a scatter adds to one element are summed first."""

import numpy as np
import pytest
from ir_support import assert_body, assert_equivalent, program
from support import close, gradients, integers, normal, op

from einsmith.lowering.passes.scatter_sums import sum_before_scattering

SIGNATURE = "(x: f32[6, 12], w: f32[12, 5], ids: u8[6], keep: bool[6]) -> y: f32[256]"


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("y[ids[e]] += x[e, c]", "y[i64(ids[e])] += sum[c < 12](x[e, c]) for e < 6"),
        (
            "y[ids[e]] += x[e, c] if keep[e] and c < e",
            "y[i64(ids[e])] += sum[c < 12 if c < e](x[e, c]) for e < 6 if keep[e]",
        ),
    ],
)
def test_axes_that_no_subscript_reads_become_a_sum(body, expected):
    before = program(SIGNATURE, body)
    after = sum_before_scattering(before)
    assert_body(after, f"let y: f32[256]\n{expected}")
    assert_equivalent(before, after)


@pytest.mark.parametrize(
    "body",
    [
        "y[ids[e]] max= x[e, c]",
        "y[ids[e] // 2 + c] += x[e, c]",
        "y[ids[e] // 2 + k] += x[e, c] * w[c, k]",
        "y[ids[e]] += x[e, c] for c in 0..minimum(ids[e], 12)",
    ],
    ids=["a maximum", "no shared element", "a matrix product", "ragged"],
)
def test_other_scatters_stay(body):
    before = program(SIGNATURE, body)
    assert sum_before_scattering(before).body[-1].updates == before.body[-1].updates


def test_the_gradient_of_a_gathered_scale(on):
    f = op("op f(scale: T[N], x: T[E, C], ids: I[E]) -> y { y[e, c] = scale[ids[e]] * x[e, c] }")
    x, ids, seed = normal(23, 19), integers(4, 23), normal(23, 19, seed=1)
    found = gradients(on(f), normal(5), x, ids, seed=seed)["scale"]
    close(found, np.bincount(ids, (x * seed).sum(1), 5))
