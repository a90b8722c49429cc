"""Materialization, and the path conditions that it gives to reductions."""

import pytest
from ir_support import assert_body, assert_equivalent, program

from einsmith.frontend.transforms.materialize import materialize

SIGNATURE = "(x: f32[8], ok: bool[4], n: u8[4], m: bool[4, 2]) -> y"
CASES = {
    "a reduction gets a tensor over the indices that it reads": (
        "y[i] = x[i] / sum(x[j])",
        """
        y'[]: f32 = sum[j < 8](x[j])
        y[i < 8]: f32 = x[i] / y'[]
        """,
    ),
    "equal reductions share it": (
        "y[i] = x[i] / sum(x[j]) + sum(x[k])",
        """
        y'[]: f32 = sum[j < 8](x[j])
        y[i < 8]: f32 = (x[i] / y'[]) + y'[]
        """,
    ),
    "a condition on indices becomes its guard, and one on data does not": (
        "y[i] = where(i > 1 and ok[i], sum(x[j] * i), 0)",
        """
        y'[i < 4]: f32 = sum[j < 8 if i >= 2](x[j] * f32(i))
        y[i < 4]: f32 = select((i >= 2) & ok[i], y'[i], 0)
        """,
    ),
    "a ragged loop also takes those on data, merged over its paths": (
        "y[i] = twice(sum[k in 0..n[i]](x[k % 8]), ok[i], m[i, 0])",
        """
        y'[i < 4]: f32 = sum[k in 0..i64(n[i]) within 255 if m[i, 0] | ok[i]](x[k % 8])
        y[i < 4]: f32 = select(ok[i], y'[i], 0) + select(m[i, 0], y'[i], 1)
        """,
    ),
    "it runs once for all values of an index that only its condition reads": (
        "y[i, j] = where(m[i, j], sum[k in 0..n[i]](x[k % 8]), 0)",
        """
        y'[i < 4]: bool = any[j < 2](m[i, j])
        y'.1[i < 4]: f32 = sum[k in 0..i64(n[i]) within 255 if y'[i]](x[k % 8])
        y[i < 4, j.1 < 2]: f32 = select(m[i, j.1], y'.1[i], 0)
        """,
    ),
    "under a ragged index it stays, with a guard": (
        "y[i] = max[k in 0..n[i]](sum[j < 2](x[(j + k) % 8]))",
        """
        y'[i < 4]: f32 = max[k in 0..i64(n[i]) within 255](sum[j < 2 if k < i64(n[i])](x[(k + j) % 8]))
        y[i < 4]: f32 = y'[i]
        """,
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_materialize(name):
    body, expected = CASES[name]
    twice = "fn twice(v, a, b) = where(a, v, 0) + where(b, v, 1)"
    before = program(SIGNATURE, body, twice)
    after = before.with_body(materialize(before.body))
    assert_body(after, expected)
    assert_equivalent(before, after)
