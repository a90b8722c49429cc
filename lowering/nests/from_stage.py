"""The nest for one tile of a stage."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from einsmith.frontend.ir import algebra, build, reducers
from einsmith.frontend.ir import program as ir
from einsmith.frontend.ir.nodes import FALSE, TRUE, Apply, Expr, Reduce, Tensor, Var
from einsmith.lowering.loop_ir.loops import Mode, Store
from einsmith.lowering.nests.nest import Nest, Result
from einsmith.lowering.nests.storage import View, with_loads
from einsmith.lowering.passes.masks import StoredMasks, zero_outside


class Slice(NamedTuple):
    """The part of an axis that a tile covers."""

    start: Expr
    extent: Expr


class Sink(NamedTuple):
    """Where a stage writes, and the condition that nothing is there yet to combine with."""

    view: View
    overwrite: Expr


def nest_of(
    stage: ir.Stage,
    part: ir.Define | ir.Update,
    ranges: Mapping[Var, Slice],
    views: Mapping[Tensor, View],
    sink: Sink,
    masks: StoredMasks,
) -> Nest:
    """Reads become loads before `ranges` narrow the axes, while their bounds are still evident."""
    if isinstance(part, ir.Update):
        assert isinstance(stage, ir.Scatter)
        nest = _update(stage, part, sink.view)
    else:
        nest = _definition(part, sink)
    return nest.map(lambda e: with_loads(masks.without_repeats(e), views)).narrowed(ranges)[0]


def _definition(stage: ir.Define, sink: Sink) -> Nest:
    offset = sink.view.offset([axis.value for axis in stage.axes])
    store = Store(sink.view.buffer, offset, stage.value, overwrite=sink.overwrite)
    e = stage.value
    if isinstance(e, Apply) and e.op == "cast":
        e = e.args[0]
    if not isinstance(e, Reduce) or e.reducer.stops_early:
        return Nest(stage.axes, (), (Result(store),))
    store = replace(store, value=e.body, combine=e.reducer.operator)
    result = Result(store, e.reducer, build.domain(e.axes, e.guard))
    if e.reducer is reducers.SUM:
        result = replace(result, support=zero_outside(e.body))
    elif e.reducer.positional:
        position = algebra.ravel(e.axes, (axis.bound for axis in e.axes))
        result = replace(result, position=position, store=replace(store, combine="add"))
    return Nest(stage.axes, e.axes, (result,))


def _update(stage: ir.Scatter, update: ir.Update, view: View) -> Nest:
    offset = view.offset(update.indices)
    inside = build.in_range(update.indices, stage.tensor.shape)
    guard = build.all_of([build.domain(update.axes, update.guard), inside])
    operator = stage.reducer.operator
    store = Store(view.buffer, offset, update.value, guard, operator, FALSE, Mode.SCATTER)
    return Nest(update.axes, (), (Result(store),))


def fill(stage: ir.Stage, ranges: Mapping[int, Slice], view: View, guard: Expr = TRUE) -> Nest:
    """Sets a scatter's tensor to its identity, or another to zero, within `ranges` on some axes."""
    axes = ir.axes_of(stage.tensor)
    reducer = stage.reducer if isinstance(stage, ir.Scatter) else reducers.SUM
    neutral = reducer.neutral(stage.tensor.dtype)
    store = Store(view.buffer, view.offset([axis.value for axis in axes]), neutral, guard)
    return Nest(axes, (), (Result(store),)).narrowed({axes[n]: r for n, r in ranges.items()})[0]
