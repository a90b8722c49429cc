"""A temporary that an output copies is computed in the output."""

import pytest
from ir_support import assert_body, assert_equivalent, program

from einsmith.frontend.ir import program as ir
from einsmith.frontend.ir.nodes import Tensor
from einsmith.lowering.passes.outputs import write_outputs_in_place


def with_copied_output(value):
    """`t[i] = value`, and the output `y[i] = t[i]`."""
    inner = program("(x: f32[4, 8]) -> t", f"t[i] = {value}")
    (t,) = inner.outputs
    y = Tensor("y", t.dtype, t.shape)
    return ir.Program(inner.inputs, (*inner.body, ir.copy(t, y, inner.body[0].span)), (y,))


@pytest.mark.parametrize(("reducer", "added"), [("sum", False), ("max", False), ("sum", True)])
def test_the_copy_goes(reducer, added):
    before = with_copied_output(f"{reducer}(x[i, j])")
    after = write_outputs_in_place(before, before.outputs if added else ())
    assert_body(after, f"y[i < 4]: f32 = {reducer}[j < 8](x[i, j])")
    assert_equivalent(before, after)


def test_a_maximum_cannot_run_in_an_output_that_is_added_to():
    before = with_copied_output("max(x[i, j])")
    assert write_outputs_in_place(before, before.outputs) is before


def test_a_transpose_is_no_copy():
    assert_body(
        program("(x: f32[4, 4]) -> y", "t[i, j] = exp(x[i, j])\ny[m, n] = t[n, m]"),
        """
        t[i < 4, j < 4]: f32 = exp(x[i, j])
        y[m < 4, n < 4]: f32 = t[n, m]
        """,
    )
