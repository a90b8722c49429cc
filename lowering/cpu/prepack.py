"""Lays out once the small operand of a contraction, which every tile would otherwise pack."""

from __future__ import annotations

from dataclasses import replace

from einsmith.frontend.ir import build, rewrite
from einsmith.frontend.ir import program as ir
from einsmith.frontend.ir.nodes import UNBOUNDED, Apply, Expr, Reduce, Var
from einsmith.lowering import cost

_MIN_REUSE = 256


def gather_small_operands(program: ir.Program) -> ir.Program:
    return program.with_body(ir.expand(program.body, _gathered))


def _gathered(stage: ir.Stage, steps: tuple[Var, ...]) -> list[ir.Statement]:
    match stage:
        case ir.Define(value=Reduce("sum", terms, Apply("mul", factors) as body, guard)) if not (
            steps or body.fallible or any(axis.extent is UNBOUNDED for axis in terms)
        ):
            for operand in factors:
                axes = [axis for axis in (*stage.axes, *terms) if axis in operand.free]
                if _pays(stage, operand, axes, terms):
                    fresh = {axis: axis.fresh() for axis in axes}
                    value = rewrite.substitute(operand, fresh)
                    own = ir.define("terms", fresh.values(), value, stage.span)
                    term = rewrite.replace(body, {operand: build.read(own.tensor, axes)})
                    return [own, replace(stage, value=build.reduce("sum", terms, term, guard))]
    return [stage]


def _pays(stage: ir.Define, operand: Expr, axes: list[Var], terms: tuple[Var, ...]) -> bool:
    """Whether `operand` is small, is broadcast along the vectors, and has its terms scattered."""
    own = tuple(axis for axis in terms if axis in axes)
    reuse = cost.points(axis for axis in stage.axes if axis not in axes)
    if len(own) < 2 or reuse < _MIN_REUSE or stage.axes[-1] in axes:
        return False
    scattered = any(read.args[-len(own) :] != own for read in rewrite.reads(operand))
    return scattered and cost.points(axes) <= cost.points(stage.axes)
