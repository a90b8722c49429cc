"""Rewrites each `prod` that needs a gradient as a scan of running products.

    y[b] = prod[i < 8](x[b, i])   ->   scan p < 8 {
                                           run[b, p] = select(p >= 1, run[b, p - 1], 1) * x[b, p]
                                       }
                                       y[b] = run[b, 7]

The usual derivative, `y / x[i]`, is NaN at a zero factor. The scan's has no division, so it is
right there, to any order, and it takes linear time. It runs after `materialize`, which leaves each
reduction as the whole right side of a definition. A ragged product has no shape for its running
products, and is left to `ragged_products`.
"""

from __future__ import annotations

from collections.abc import Container, Iterable
from dataclasses import replace

from einsmith.frontend.ir import algebra, build, reducers, rewrite
from einsmith.frontend.ir import program as ir
from einsmith.frontend.ir.nodes import Reduce, Tensor, Var, any_ragged, product
from einsmith.frontend.transforms.activity import differentiable_reads


def products_as_scans(
    body: Iterable[ir.Statement], active: Container[Tensor]
) -> tuple[ir.Statement, ...]:
    def rule(stage: ir.Stage, _: tuple[Var, ...]) -> list[ir.Statement]:
        if not isinstance(stage, ir.Define) or not isinstance(e := stage.value, Reduce):
            return [stage]
        varies = any(tensor in active for tensor in differentiable_reads(e))
        if e.reducer is not reducers.PROD or any_ragged(e.axes) or not varies:
            return [stage]
        return as_scan(stage, e)

    return ir.expand(body, rule)


def as_scan(stage: ir.Define, e: Reduce) -> list[ir.Statement]:
    """For a `stage` whose value is the product `e`, which has no ragged axis."""
    extents = [axis.extent for axis in e.axes]
    step = Var("position", product(extents))
    place = dict(zip(e.axes, algebra.unravel(step, extents)))
    factor = rewrite.substitute(build.where(e.guard, e.body, 1), place)
    running = Tensor(stage.tensor.name, e.dtype, (*stage.tensor.shape, step.extent))
    outer = [axis.value for axis in stage.axes]
    before = build.where(step >= 1, build.read(running, [*outer, step - 1]), 1)
    update = ir.Define(running, (*stage.axes, step), before * factor, stage.span)
    last = replace(stage, value=build.read(running, [*outer, step.extent - 1]))
    return [ir.Scan(step, False, (update,), stage.span), last]
