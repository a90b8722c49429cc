"""Sums the float terms that a scatter adds to one element, before it adds them.

    y[ids[e]] += g[e, c] * x[e, c] for e, c   ->   y[ids[e]] += sum[c](g[e, c] * x[e, c]) for e

Such a scatter is the gradient of a gathered value that a row shares, as a scale for each node of a
graph is. Each of its terms would wait for the store of the one before. A sum runs on vectors, and
factoring and materialization can then share it with the other gradients, which often need it too.

An update stays as it is if it has a ragged axis, or if no read in it spans all its axes. The latter
is shaped like a matrix product, and its sums could take far more memory than any tensor it reads.
"""

from __future__ import annotations

from dataclasses import replace

from einsmith.frontend.ir import build, reducers, rewrite
from einsmith.frontend.ir import program as ir
from einsmith.frontend.ir.nodes import Var, any_ragged


def sum_before_scattering(program: ir.Program) -> ir.Program:
    def rule(stage: ir.Stage, steps: tuple[Var, ...]) -> list[ir.Statement]:
        if not isinstance(stage, ir.Scatter) or stage.reducer is not reducers.SUM:
            return [stage]
        return [replace(stage, updates=tuple(_summed(update, steps) for update in stage.updates))]

    return program.with_body(ir.expand(program.body, rule))


def _summed(update: ir.Update, steps: tuple[Var, ...]) -> ir.Update:
    addressed = set(steps).union(*(index.free for index in update.indices))
    summed = [axis for axis in update.axes if axis not in addressed]
    own = set(update.axes).difference(steps)
    spanned = any(own <= read.free for read in rewrite.reads(update.value))
    if not summed or not spanned or any_ragged(update.axes) or not update.value.dtype.is_float:
        return update
    conditions = build.conjuncts(update.guard)
    outer = [condition for condition in conditions if condition.free.isdisjoint(summed)]
    inner = build.all_of(condition for condition in conditions if condition not in outer)
    kept = tuple(axis for axis in update.axes if axis in addressed)
    total = build.reduce(reducers.SUM, summed, update.value, inner)
    return ir.Update(kept, update.indices, total, build.all_of(outer))
