"""Diagonal storage: a temporary that is read only near its diagonal is defined only there.

    t[i < 99, j < 99] = exp(x[i] * x[j])        t[d < 3, i < 99] = where(0 <= i + d - 2,
    y[i] = sum[k < 3](t[i, i - k])         ->       exp(x[i] * x[i + d - 2]), 0)
                                                y[i] = sum[k < 3](t[2 - k, i])

It needs no mask, as it looks only at subscripts. Those of a range that slides are like this.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence

from einsmith.frontend.ir import algebra, build, reducers, rewrite
from einsmith.frontend.ir import program as ir
from einsmith.frontend.ir.nodes import Expr, Read, Reduce, Var
from einsmith.lowering import cost
from einsmith.lowering.passes.bands.bounds import at_most
from einsmith.lowering.passes.bands.choices import is_long


def store_diagonals(program: ir.Program) -> ir.Program:
    """Readers go first, as a stage that is skewed may then read only a band of another."""
    body = list(program.body)
    readers = ir.readers(body)
    for n in reversed(range(len(body))):
        while isinstance(stage := body[n], ir.Define) and stage.tensor not in program.outputs:
            long = [k for k, axis in enumerate(stage.axes) if is_long(axis)]
            if len(long) < 2 or _loops_on_data(stage):
                break
            users = readers[stage.tensor].values()
            reads = [r for user in users for r in ir.reads(user) if r.tensor is stage.tensor]
            options = (_skewed(stage, reads, *pair) for pair in itertools.combinations(long, 2))
            if not (found := next(filter(None, options), None)):
                break
            body[n], moved = found
            change = functools.partial(rewrite.replace, replacements=moved)
            body[n + 1 :] = [statement.map(change) for statement in body[n + 1 :]]
            readers = ir.readers(body)
    return program.with_body(body)


def _loops_on_data(stage: ir.Define) -> bool:
    """Such a loop could be endless for a column outside the axis."""
    nodes = rewrite.walk(stage.value, enter=lambda e: e.reduces)
    loops = [e for e in nodes if isinstance(e, Reduce)]
    return any(e.reducer.positional or any(a.is_ragged for a in e.axes) for e in loops)


def _skewed(
    stage: ir.Define, reads: Sequence[Read], row: int, column: int
) -> tuple[ir.Define, dict[Expr, Expr]] | None:
    """The stage with its diagonals in place of its columns, and what each read becomes."""
    offsets = [read.args[column] - read.args[row] for read in reads]
    if not offsets or any(e.reads_memory for read in reads for e in read.args):
        return None
    moves = all(not r.args[row].free.isdisjoint(r.args[column].free) for r in reads)
    if not moves or not all(algebra.exact(r.args[n]) for r in reads for n in (row, column)):
        return None
    first, last = -at_most(-offsets[0]), at_most(offsets[0])
    for offset in offsets[1:]:
        first, last = build.minimum(first, -at_most(-offset)), build.maximum(last, at_most(offset))
    width, (i, j) = build.maximum(last - first + 1, 1), (stage.axes[row], stage.axes[column])
    if not algebra.exact(width) or 2 * rewrite.hint(width) > cost.length(j):
        return None
    d = Var("d", width)
    inside = build.in_range([index := i + first + d.value], [j.extent])
    value = rewrite.substitute(stage.value, {j: index})
    if isinstance(value, Reduce) and value.reducer is reducers.SUM:
        value = build.reduce(value.reducer, value.axes, value.body, inside & value.guard)
    else:
        value = build.where(inside, value)
    axes = [*stage.axes]
    axes[row], axes[column] = d, i
    band = ir.define(stage.tensor.name, axes, value, stage.span)
    moved: dict[Expr, Expr] = {}
    for read, offset in zip(reads, offsets):
        args = [*read.args]
        args[row], args[column] = offset - first, args[row]
        moved[read] = build.read(band.tensor, args)
    return band, moved
