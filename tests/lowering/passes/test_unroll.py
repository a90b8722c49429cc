"""Reductions of a few terms are written out."""

import numpy as np
import pytest
from ir_support import assert_body, assert_equivalent, program

from einsmith.frontend.ir.printer import format_program
from einsmith.lowering.passes.unroll import unroll_short_reductions

SIGNATURE = "(x: f32[4], m: f32[2, 2], long: f32[10], n: i64[]) -> y"


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("y = sum(x[i])", "y[]: f32 = (x[0] + x[1]) + (x[2] + x[3])"),
        (
            "y = max(m[i, j])",
            "y[]: f32 = maximum(maximum(m[0, 0], m[0, 1]), maximum(m[1, 0], m[1, 1]))",
        ),
        (
            "y[i < 4] = sum[j < 2](where(j <= i, x[j], 0))",
            "y[i < 4]: f32 = x[0] + select(i >= 1, x[1], 0)",
        ),
    ],
)
def test_short_reductions_become_trees(body, expected):
    before = program(SIGNATURE, body)
    after = unroll_short_reductions(before)
    assert_body(after, expected)
    assert_equivalent(before, after)


@pytest.mark.parametrize("x", [[1, 2, 4, 3], [1, 5, 5, 5], [9, 1, np.nan, np.nan], [-np.inf] * 4])
def test_argmax_keeps_its_rules_for_ties_and_nan(x):
    before = program(SIGNATURE, "y = argmax(x[i])")
    after = unroll_short_reductions(before)
    assert "argmax" not in format_program(after)
    assert_equivalent(before, after, x=x)


@pytest.mark.parametrize("body", ["y = sum(long[i])", "y = sum[i in 0..minimum(n, 4)](x[i])"])
def test_long_and_ragged_reductions_stay(body):
    before = program(SIGNATURE, body)
    assert format_program(unroll_short_reductions(before)) == format_program(before)
