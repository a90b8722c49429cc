"""Elaboration alone: source in, IR out."""

import pytest
from ir_support import assert_body, program


@pytest.mark.parametrize(
    ("signature", "body", "expected"),
    [
        pytest.param(
            "(x: f32[4, 8]) -> y",
            "if rank(x) > 1 { y = sum(x[*i]) } else { y = x }",
            "y[]: f32 = sum[i < 4, i.1 < 8](x[i, i.1])",
            id="packs and branches",
        ),
        pytest.param(
            "(a: f32[2, 3], b: f32[3, 4]) -> y",
            "y[i] = sum(a[i, k] * max(b[k, j]))",
            "y[i < 2]: f32 = sum[k < 3](a[i, k] * max[j < 4](b[k, j]))",
            id="implicit indices",
        ),
        pytest.param(
            "(x: f16[8]) -> y",
            "t[i] = x[i] * 0.5\ny[i] = t[i] + 1",
            """
            t[i < 8]: f32 = f32(x[i]) * 0.5
            y.1[i.1 < 8]: f32 = t[i.1] + 1
            y[i0 < 8]: f16 = f16(y.1[i0])
            """,
            id="only an output rounds",
        ),
        pytest.param(
            "(x: f32[4]) -> (y: f32[8])",
            "y[2 * i] += x[i]\nt[i] = x[i] * 2\ny[i + 4] += t[i]",
            """
            t[i < 4]: f32 = x[i] * 2
            let y: f32[8]
            y[i.1 * 2] += x[i.1] for i.1 < 4
            y[i.2 + 4] += t[i.2] for i.2 < 4
            """,
            id="scatters merge at the last",
        ),
        pytest.param(
            "(x: f64[8, 2]) -> y",
            "scan t < 8 { y[t, d] = (y[t - 1, d] ?? 0) + x[t, d] }",
            """
            scan t < 8 {
                y[t < 8, d < 2]: f64 = y[t - 1, d] + x[t, d]
            }
            """,
            id="a recurrence finds its type",
        ),
    ],
)
def test_what_is_left_of_the_source(signature, body, expected):
    result = program(signature, body)
    assert_body(result.with_body(result.body), expected)
