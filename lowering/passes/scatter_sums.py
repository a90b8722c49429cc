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

from einsmith.frontend.ir import program as ir
from einsmith.frontend.ir import reducers, rewrite
from einsmith.frontend.ir.nodes import Var
from einsmith.lowering.passes.terms import with_inner_sum


def sum_before_scattering(program: ir.Program) -> ir.Program:
    def rule(stage: ir.Stage, steps: tuple[Var, ...]) -> list[ir.Statement]:
        if not isinstance(stage, ir.Scatter) or stage.reducer is not reducers.SUM:
            return [stage]
        return [replace(stage, updates=tuple(_summed(update, steps) for update in stage.updates))]

    return program.with_body(ir.expand(program.body, rule))


def _summed(update: ir.Update, steps: tuple[Var, ...]) -> ir.Update:
    own = set(update.axes).difference(steps)
    spanned = any(own <= read.free for read in rewrite.reads(update.value))
    return with_inner_sum(update, steps) if spanned and update.value.dtype.is_float else update
