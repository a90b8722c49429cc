"""A mask on indices guards the sums after it and the stages before it."""

import pytest
from ir_support import assert_body, assert_equivalent, program

from einsmith.frontend.ir.printer import format_program
from einsmith.lowering.passes.masks import skip_masked

SIGNATURE = "(x: f32[32, 32], v: f32[32, 4], keep: bool[32, 32]) -> y"


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        (
            "p[i, j] = exp(where(j <= i, x[i, j], -inf))\ny[m] = sum(p[m, n])",
            """
            p[i < 32, j < 32]: f32 = select(j <= i, exp(x[i, j]), 0)
            y[m < 32]: f32 = sum[n < 32 if n <= m](p[m, n])
            """,
        ),
        (
            "p[i, j] = where(j <= i, x[i, j], 0)\ny[m, e] = sum(p[m, n] * v[n, e])",
            """
            p[i < 32, j < 32]: f32 = select(j <= i, x[i, j], 0)
            y[m < 32, e < 4]: f32 = sum[n < 32](select(n <= m, p[m, n], 0) * v[n, e])
            """,
        ),
        (
            "s[i, j] = sum(v[i, e] * v[j, e])\ny[m, n] = where(n <= m, s[m, n], 0)",
            """
            s[i < 32, j < 32]: f32 = sum[e < 4 if j <= i](v[i, e] * v[j, e])
            y[m < 32, n < 32]: f32 = select(n <= m, s[m, n], 0)
            """,
        ),
    ],
    ids=["a sum gets a guard", "a contraction masks an operand", "a producer is masked"],
)
def test_masked_work_is_skipped(body, expected):
    before = program(SIGNATURE, body)
    after = skip_masked(before)
    assert_body(after, expected)
    assert_equivalent(before, after)


@pytest.mark.parametrize(
    "body",
    [
        "s[i, j] = exp(x[i, j])\ny[i, j] = where(j <= i, s[i, j], 0) + s[i, j]",
        "p[i, j] = exp(where(j < i, x[i, j], -inf))\ny[i] = sum(p[i, j])",
        "p[i, j] = where(keep[i, j], x[i, j], 0)\ny[i] = sum(p[i, j])",
        "p[i, e] = where(e <= i, v[i, e], 0)\ny[i] = sum(p[i, e])",
        "p[i, j] = u8(argmax[e](v[i, e] * v[j, e], 1))\ny[i, j] = where(j <= i, p[i, j], 0)",
    ],
    ids=[
        "also read unmasked",
        "a row is masked whole",
        "a mask from data",
        "a short index",
        "a rank",
    ],
)
def test_nothing_is_skipped(body):
    before = program(SIGNATURE, body)
    assert format_program(skip_masked(before)) == format_program(before)
