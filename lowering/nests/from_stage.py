"""The nest for one tile of a stage."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from einsmith.frontend.ir import algebra, build
from einsmith.frontend.ir import program as ir
from einsmith.frontend.ir.nodes import FALSE, POSITIONAL, TRUE, Apply, Expr, Reduce, Tensor, Var
from einsmith.lowering.loop_ir.loops import Store
from einsmith.lowering.nests.nest import Nest, Result
from einsmith.lowering.nests.storage import View, unused_checks, with_loads
from einsmith.lowering.passes.masks import StoredMasks, zero_outside


class Range(NamedTuple):
    start: Expr
    extent: Expr


class Sink(NamedTuple):
    """Where a stage writes, and the condition that nothing is there yet to combine with."""

    view: View
    overwrite: Expr


def nest_of(
    stage: ir.Stage,
    part: ir.Define | ir.Update,
    ranges: Mapping[Var, Range],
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
    if not isinstance(e, Reduce) or e.kind == "first":
        return Nest(stage.axes, (), (Result(store),))
    store = replace(store, value=e.body, combine=build.COMBINERS.get(e.kind, "add"))
    result = Result(store, e.kind, e.guard)
    if e.kind == "sum":
        result = replace(result, support=zero_outside(e.body))
    elif e.kind in POSITIONAL:
        result = replace(result, position=algebra.ravel(e.axes, (axis.extent for axis in e.axes)))
    return Nest(stage.axes, e.axes, (result,))


def _update(stage: ir.Scatter, update: ir.Update, view: View) -> Nest:
    offset = view.offset(update.indices)
    guard = build.all_of([update.guard, build.in_range(update.indices, stage.tensor.shape)])
    value = build.after_checks(unused_checks(update.indices, offset), update.value)
    store = Store(view.buffer, offset, value, guard, build.COMBINERS[stage.kind], FALSE)
    return Nest(update.axes, (), (Result(store),))


def fill(stage: ir.Stage, ranges: Mapping[int, Range], view: View, guard: Expr = TRUE) -> Nest:
    """Sets a scatter's tensor to its identity, or another to zero, within `ranges` on some axes."""
    axes = ir.axes_of(stage.tensor)
    kind = stage.kind if isinstance(stage, ir.Scatter) else "sum"
    neutral = build.identity(kind, stage.tensor.dtype)
    store = Store(view.buffer, view.offset([axis.value for axis in axes]), neutral, guard)
    return Nest(axes, (), (Result(store),)).narrowed({axes[n]: r for n, r in ranges.items()})[0]
