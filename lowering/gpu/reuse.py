"""Finds the reductions that reuse two operands, as a matrix product does."""

from __future__ import annotations

from dataclasses import dataclass, replace

from einsmith.frontend.ir import program as ir
from einsmith.frontend.ir import rewrite
from einsmith.frontend.ir.nodes import Reduce, Var, any_ragged
from einsmith.lowering import cost

_MIN_SIDE = 16
_MIN_TERMS = 8
_MAX_EPILOGUE_CYCLES = 4
"""An epilogue is written out for each register of the tile."""


@dataclass(frozen=True)
class Reuse:
    """One operand does not vary along the `columns`, and the other not along the `rows`."""

    stage: ir.Define
    batch: list[Var]
    rows: list[Var]
    columns: list[Var]


def find(stage: ir.Statement) -> Reuse | None:
    if not isinstance(stage, ir.Define):
        return None
    reductions = [e for e in rewrite.walk(stage.value) if isinstance(e, Reduce)]
    if len(reductions) != 1 or reductions[0].reducer.stops_early:
        return None
    (e,) = reductions
    if cost.points(e.axes) < _MIN_TERMS or any_ragged(e.axes):
        return None
    spans = {r.free & e.free for r in rewrite.reads(e.body) if not r.free.isdisjoint(e.axes)}
    widest = [span for span in spans if not any(span < other for other in spans)]
    if len(widest) != 2:
        return None
    sides = ([axis for axis in stage.axes if axis in a - b] for a, b in (widest, widest[::-1]))
    rows, columns = sorted(sides, key=lambda side: stage.axes.index(side[-1]))
    if min(cost.points(rows), cost.points(columns)) < _MIN_SIDE:
        return None
    return Reuse(stage, [a for a in stage.axes if a not in rows + columns], rows, columns)


def fuse_epilogues(program: ir.Program) -> ir.Program:
    """Move a contraction into its only reader, if that just finishes each element, as casts do."""
    readers, body = ir.readers(program.body), list(program.body)
    for found in filter(None, map(find, program.body)):
        source = found.stage
        if source.tensor in program.outputs or len(readers[source.tensor]) != 1:
            continue
        (user,) = readers[source.tensor].values()
        if not isinstance(user, ir.Define) or user not in body:
            continue
        read, *others = (r for r in ir.reads(user) if r.tensor is source.tensor)
        same = set(read.args) == {axis.value for axis in user.axes}
        same &= cost.points(user.axes) == cost.points(source.axes)
        if same and not others and cost.arithmetic(user.value) <= _MAX_EPILOGUE_CYCLES:
            fused = replace(user, value=rewrite.replace(user.value, {read: source.at(read.args)}))
            body[body.index(user)] = fused if find(fused) else user
    return program.with_body(body)
