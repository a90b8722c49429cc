"""Turns a tiled group into tasks, each a loop over tiles with a nest for every stage."""

from __future__ import annotations

import math
from collections import ChainMap
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace

from einsmith.frontend import algebra, build, rewrite
from einsmith.frontend import program as ir
from einsmith.frontend.dtypes import F32, F64
from einsmith.frontend.nodes import ONE, ZERO, Expr, Param, Tensor, Var, const, product
from einsmith.lowering import loops
from einsmith.lowering.loops import Block, Step
from einsmith.lowering.nests import siblings
from einsmith.lowering.nests.choose import nest_loops
from einsmith.lowering.nests.from_stage import Range, Sink, fill, nest_of
from einsmith.lowering.nests.nest import Context, Nest
from einsmith.lowering.sharing import SharedAxis
from einsmith.lowering.storage import Layouts, View
from einsmith.lowering.target import Target
from einsmith.lowering.tiling import Tiling

_TASKS_PER_THREAD = 8
_CARRIED_TASKS_PER_THREAD = 2
_LONGEST_CHAIN = 32
"""How many tiles may be added one after the other in `f32`."""


@dataclass(frozen=True)
class _Split:
    """A shared axis, cut into tiles, which are dealt in runs to `parts` tasks."""

    axis: SharedAxis
    size: int
    parts: Expr
    part: Expr
    counter: Var
    """Counts the tiles of this task."""
    range: Range


class Scheduler:
    """Schedules groups in order. It adds the tensors that they share to `views`."""

    def __init__(
        self,
        views: dict[Tensor, View],
        layouts: Layouts,
        adds: Mapping[Tensor, Param],
        target: Target,
    ) -> None:
        self.views, self.layouts, self.adds, self.target = views, layouts, adds, target

    def step(self, tiling: Tiling, private: Collection[Tensor]) -> tuple[Step, list[ir.Define]]:
        """The step for a group, and the stages that then combine its tasks' partial results."""
        task, splits = _splits(tiling, self.target.threads if tiling.parallel else 1)
        context, own = Context(self.target), {}
        sinks: dict[Tensor, Sink] = {}
        finishes: list[ir.Define] = []
        for tensor, stage in tiling.group.stages.items():
            if tensor in private:
                ports = [(s.axis.ports[tensor].dimension, s) for s in splits]
                tile = {n: (s.range.start, s.size) for n, s in ports if n is not None}
                own[tensor] = self.layouts.temporary(tensor, tile)
                context.private.append(own[tensor].buffer)
            elif tensor not in self.views:
                self.views[tensor] = self.layouts.temporary(tensor, {})
            sinks[tensor] = self._sink(
                stage, own.get(tensor) or self.views[tensor], splits, finishes
            )
        tile_body = _Tile(splits, ChainMap(own, self.views), sinks, context).block(
            tiling.group.statements
        )
        body = loops.loops((split.counter for split in splits), tile_body)
        return Step(task, tuple(body), tuple(context.private)), finishes

    def _sink(
        self, stage: ir.Stage, view: View, splits: Iterable[_Split], finishes: list[ir.Define]
    ) -> Sink:
        tensor = stage.tensor
        carried = [split for split in splits if split.axis.ports[tensor].dimension is None]
        first = build.all_of(split.counter.value.equals(0) for split in carried)
        kind = stage.kind if isinstance(stage, ir.Scatter) else getattr(stage.value, "kind", "")
        chain = math.prod(split.counter.extent.bounds[1] for split in carried)
        widen = chain > _LONGEST_CHAIN and kind == "sum" and tensor.dtype is F32
        widen &= isinstance(stage, ir.Define)
        parts = [split.parts for split in carried]
        if product(parts) is ONE and not widen:
            return Sink(view, first & ~self.adds[tensor] if tensor in self.adds else first)
        copy, axes = Var("task", product(parts)), ir.axes_of(tensor)
        partial = Tensor(
            f"{tensor.name}.partial", F64 if widen else tensor.dtype, (copy.extent, *tensor.shape)
        )
        self.views[partial] = whole = self.layouts.temporary(partial, {})
        total = build.reduce(kind, [copy], build.read(partial, [a.value for a in (copy, *axes)]))
        finishes.append(ir.Define(tensor, axes, build.cast(total, tensor.dtype), stage.span))
        mine = algebra.ravel((split.part for split in carried), parts)
        return Sink(replace(whole, strides=whole.strides[1:], base=mine * whole.strides[0]), first)


def _splits(tiling: Tiling, threads: int) -> tuple[Var, list[_Split]]:
    """Tasks take the axes that need no partial results first, and the others only if they must."""
    cut = [(axis, size) for axis, size in zip(tiling.group.axes, tiling.sizes) if size]
    tiles = {axis: build.maximum(algebra.ceildiv(axis.extent, size), 1) for axis, size in cut}
    parts: dict[SharedAxis, Expr] = {}
    tasks = 1
    for axis in sorted(tiles, key=lambda axis: axis.carried):
        wanted = threads * (_CARRIED_TASKS_PER_THREAD if axis.carried else _TASKS_PER_THREAD)
        enough = threads == 1 or (axis.carried and tasks % threads == 0)
        parts[axis] = ONE if enough else build.minimum(tiles[axis], -(-wanted // tasks))
        tasks *= rewrite.hint(parts[axis])
    task = Var("task", product(parts.values()))
    places = dict(zip(parts, algebra.unravel(task.value, parts.values())))
    splits = []
    for axis, size in cut:
        count, part = tiles[axis], places[axis]
        start, stop = (
            p if parts[axis] is count else p * count // parts[axis] for p in (part, part + 1)
        )
        most = algebra.ceildiv(count, parts[axis])
        counter = Var("tile", build.minimum(stop - start, most))
        origin = (start + counter.value) * size
        even = axis.extent % size is ZERO
        extent = const(size) if even else build.minimum(axis.extent - origin, size)
        splits.append(_Split(axis, size, parts[axis], part, counter, Range(origin, extent)))
    return task, splits


@dataclass(frozen=True)
class _Tile:
    splits: list[_Split]
    views: Mapping[Tensor, View]
    sinks: Mapping[Tensor, Sink]
    context: Context

    def block(self, statements: Iterable[ir.Statement], steps: tuple[Var, ...] = ()) -> Block:
        items: list[Nest | Block] = []
        for statement in statements:
            if not steps:
                items += [
                    self._fill(s) for s in ir.stages([statement]) if isinstance(s, ir.Scatter)
                ]
            if isinstance(statement, ir.Scan):
                inner = self.block(statement.body, (*steps, statement.index))
                items.append(loops.loop(statement.index, inner, statement.reverse))
                continue
            tensor = statement.tensor
            for n, part in enumerate(ir.parts(statement)):
                ranges = {split.axis.ports[tensor].indices[n]: split.range for split in self.splits}
                ranges |= {step: Range(step.value, ONE) for step in steps}
                items.append(nest_of(statement, part, ranges, self.views, self.sinks[tensor]))
        block: Block = []
        for item in siblings.merge(items):
            block += nest_loops(item, self.context) if isinstance(item, Nest) else item
        return block

    def _fill(self, scatter: ir.Scatter) -> Block:
        ports = [(split.axis.ports[scatter.tensor].dimension, split.range) for split in self.splits]
        sink = self.sinks[scatter.tensor]
        nest = fill(scatter, {n: span for n, span in ports if n is not None}, sink.view)
        return loops.when(sink.fresh, nest_loops(nest, self.context))
