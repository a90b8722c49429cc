"""Makes the nest for one tile of a stage, which is the step from tensors to buffers.

Reads become loads, and each tiled axis is narrowed to the tile. For 8 rows of a 64 x 16 tensor:

    y[i] = sum[k](a[i, k])   ->   y[tile * 8 + i] = sum of a[tile * 128 + i * 16 + k]
                                  for kept i < 8, reduced k < 16

Only a reduction at the top of a definition gives the nest reduced axes. Any other stays inside its
expression, and the emitter makes it a plain loop. A scatter has a nest for each update, and one
from `fill` that must run first.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from einsmith.frontend.ir import algebra, build, reducers
from einsmith.frontend.ir import program as ir
from einsmith.frontend.ir.nodes import FALSE, TRUE, Apply, Expr, Reduce, Tensor, Var
from einsmith.lowering.loop_ir.loops import Mode, Store
from einsmith.lowering.mask_analysis import StoredMasks, zero_outside
from einsmith.lowering.nests.nest import Nest, Result
from einsmith.lowering.nests.storage import View, with_loads
from einsmith.lowering.nests.windows import fitted
from einsmith.lowering.windows import windows_of


class Slice(NamedTuple):
    """The part of an axis that a tile covers."""

    start: Expr
    extent: Expr


class Sink(NamedTuple):
    """Where a stage writes."""

    view: View
    overwrite: Expr
    """Whether nothing is there yet to combine with, as in the first tile along a reduced axis."""


def nest_of(
    stage: ir.Stage,
    part: ir.Define | ir.Update,
    ranges: Mapping[Var, Slice],
    views: Mapping[Tensor, View],
    sink: Sink,
    masks: StoredMasks,
) -> Nest:
    """The nest for `part`, which is `stage` itself or one of its updates, within `ranges`."""
    if isinstance(part, ir.Update):
        assert isinstance(stage, ir.Scatter)
        nest = _update(stage, part, sink.view)
    else:
        nest = _definition(part, sink)
    # Loads come first. It is evident that `i` is in range, but not that `tile * 8 + i` is.
    nest = nest.map(lambda e: with_loads(masks.without_repeats(e), views))
    if windows := windows_of(part):
        return fitted(nest, stage, part, windows, ranges, views)
    return nest.narrowed(ranges)[0]


def _definition(stage: ir.Define, sink: Sink) -> Nest:
    offset = sink.view.offset([axis.value for axis in stage.axes])
    store = Store(sink.view.buffer, offset, stage.value, overwrite=sink.overwrite)
    e = stage.value
    if isinstance(e, Apply) and e.op == "cast":
        e = e.args[0]  # The store converts.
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
    """Sets a scatter's tensor to its reducer's identity, and any other tensor to zero.

    `ranges` narrows some dimensions, by their numbers.
    """
    axes = ir.axes_of(stage.tensor)
    reducer = stage.reducer if isinstance(stage, ir.Scatter) else reducers.SUM
    neutral = reducer.neutral(stage.tensor.dtype)
    store = Store(view.buffer, view.offset([axis.value for axis in axes]), neutral, guard)
    return Nest(axes, (), (Result(store),)).narrowed({axes[n]: r for n, r in ranges.items()})[0]
