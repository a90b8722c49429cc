"""A stage goes into its readers unless that would repeat much arithmetic."""

import pytest
from ir_support import assert_body, assert_equivalent, program

from einsmith.frontend.ir.printer import format_program
from einsmith.lowering.passes.inline import inline_cheap_stages

SIGNATURE = "(x: f32[16], w: f32[16]) -> y"


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("t[i] = exp(x[i])\ny[i] = t[i] + 1", "exp(x[i]) + 1"),
        ("t[i] = x[i] + 1\ny[i < 16] = t[i] * t[15 - i]", "(x[i] + 1) * (x[-i + 15] + 1)"),
        ("t[i] = x[i] + 1\ny[i < 16] = t[i - 1] ?? 0", "select(i >= 1, x[i - 1] + 1, 0)"),
        ("let t: f32[16]\nt[i] += 0 for i < 16\ny[i] = t[i] + x[i]", "x[i]"),
    ],
    ids=["read once", "cheap", "out of range", "idle scatter"],
)
def test_inlined(body, expected):
    before = program(SIGNATURE, body)
    after = inline_cheap_stages(before)
    assert_body(after, f"y[i < 16]: f32 = {expected}")
    assert_equivalent(before, after)


@pytest.mark.parametrize(
    "body",
    [
        "t[i] = exp(x[i])\ny[i, j] = t[i] * w[j]",
        "t[i] = exp(x[i])\ny[j] = sum(t[i] * w[j])",
        "t = sum(x[i])\ny = t + 1",
    ],
    ids=["broadcast", "repeated in a sum", "reduction"],
)
def test_not_inlined(body):
    before = program(SIGNATURE, body)
    assert format_program(inline_cheap_stages(before)) == format_program(before)
