"""Lays out once the small operand of a contraction, which every tile would otherwise pack."""

from __future__ import annotations

from dataclasses import replace

from einsmith.frontend.ir import build, rewrite
from einsmith.frontend.ir import program as ir
from einsmith.frontend.ir.nodes import Expr, Reduce, Var, any_ragged
from einsmith.lowering import cost
from einsmith.lowering.contraction import Contraction

_MIN_REUSE = 256


def gather_small_operands(program: ir.Program) -> ir.Program:
    return program.with_body(ir.expand(program.body, _gathered))


def _gathered(stage: ir.Stage, steps: tuple[Var, ...]) -> list[ir.Statement]:
    if steps or not isinstance(stage, ir.Define) or not isinstance(e := stage.value, Reduce):
        return [stage]
    found = None if any_ragged(e.axes) else Contraction.of(e)
    for operand in found.operands if found else ():
        axes = [axis for axis in (*stage.axes, *e.axes) if axis in operand.free]
        if _pays(stage, operand, axes, e.axes):
            fresh = {axis: axis.fresh() for axis in axes}
            own = ir.define("terms", fresh.values(), rewrite.substitute(operand, fresh), stage.span)
            term = rewrite.replace(e.body, {operand: build.read(own.tensor, axes)})
            return [own, replace(stage, value=build.reduce(e.reducer, e.axes, term, e.guard))]
    return [stage]


def _pays(stage: ir.Define, operand: Expr, axes: list[Var], terms: tuple[Var, ...]) -> bool:
    """Whether `operand` is small, is broadcast along the vectors, and has its terms scattered."""
    own = tuple(axis for axis in terms if axis in axes)
    reuse = cost.points(axis for axis in stage.axes if axis not in axes)
    if len(own) < 2 or reuse < _MIN_REUSE or stage.axes[-1] in axes:
        return False
    scattered = any(read.args[-len(own) :] != own for read in rewrite.reads(operand))
    return scattered and cost.points(axes) <= cost.points(stage.axes)
