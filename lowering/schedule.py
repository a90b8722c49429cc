"""Turns a tiled group into tasks, each a loop over tiles with a nest for every stage."""

from __future__ import annotations

import abc
import functools
import math
from collections import ChainMap
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Protocol

from einsmith.frontend import algebra, build
from einsmith.frontend import program as ir
from einsmith.frontend.dtypes import F32, F64
from einsmith.frontend.job import Job
from einsmith.frontend.nodes import ONE, ZERO, Expr, Tensor, Var, const, product
from einsmith.frontend.speculation import read_ahead
from einsmith.lowering import loops, sharing, storage
from einsmith.lowering.fuse import Privacy, fuse_shared_loops
from einsmith.lowering.loops import Block, Buffer, Kernel, Step
from einsmith.lowering.masks import StoredMasks
from einsmith.lowering.memory import assign_buffers
from einsmith.lowering.nests import siblings
from einsmith.lowering.nests.from_stage import Range, Sink, fill, nest_of
from einsmith.lowering.nests.nest import Nest
from einsmith.lowering.sharing import SharedAxis
from einsmith.lowering.storage import Layouts, View
from einsmith.lowering.tiling import Tiler, Tiling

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


class Worker(Protocol):
    """What runs one task: a core, or a block of threads."""

    private: list[Buffer]

    def loops(self, nest: Nest) -> Block: ...

    def scan(self, scan: ir.Scan, written: Collection[Buffer], body: Callable[[], Block]) -> Block:
        """The loop of a scan that changes `written`, around what `body` gives."""

    def step(
        self,
        task: Var,
        tiles: Sequence[Var],
        written: Collection[Buffer],
        body: Callable[[], Block],
    ) -> Step:
        """Each task runs what `body` gives, which changes `written`, for all `tiles`."""


class Scheduler(abc.ABC):
    row_padding = 0
    """The bytes that follow a row of a tile whose length is a multiple of a large power of two."""

    def __init__(self, job: Job, program: ir.Program, tiler: Tiler) -> None:
        self.parameters, self.adds = job.parameters, job.adds
        self.program, self.tiler = program, tiler
        arguments = (*program.inputs, *program.outputs)
        self.views = {t: storage.argument(t, job.strides.get(t)) for t in arguments}
        """Of the tensors that outlive a task."""
        self.layouts, self._privacy = Layouts(program), Privacy(program)
        self.masks = StoredMasks(program)

    @abc.abstractmethod
    def worker(self, tiling: Tiling) -> Worker: ...

    @abc.abstractmethod
    def parts(self, tiling: Tiling, tiles: Mapping[SharedAxis, Expr]) -> dict[SharedAxis, Expr]:
        """Between how many tasks to divide the tiles along each axis."""

    def kernel(self) -> Kernel:
        arguments = [view.buffer for view in self.views.values()]
        tilings = fuse_shared_loops(self.program, self.tiler)
        steps = [step for tiling in tilings for step in self.steps(tiling) if step.body]
        return assign_buffers(self.parameters, arguments, steps)

    def view(self, tensor: Tensor) -> View:
        if tensor not in self.views:
            self.views[tensor] = self.layouts.temporary(tensor, {})
        return self.views[tensor]

    def steps(self, tiling: Tiling) -> list[Step]:
        """The step for a group, and those that then combine its tasks' partial results."""
        group, worker = tiling.group, self.worker(tiling)
        sizes = {axis: size for axis, size in zip(group.axes, tiling.sizes) if size}
        tiles = {a: build.maximum(algebra.ceildiv(a.extent, n), 1) for a, n in sizes.items()}
        task, splits = _splits(sizes, tiles, self.parts(tiling, tiles))
        private, own = self._privacy.of(group), {}
        sinks: dict[Tensor, Sink] = {}
        finishes: list[ir.Define] = []
        for tensor, stage in group.stages.items():
            if tensor in private:
                ports = [(s.axis.ports[tensor].dimension, s) for s in splits]
                tile = {n: (s.range.start, s.size) for n, s in ports if n is not None}
                own[tensor] = self.layouts.temporary(tensor, tile, self.row_padding)
                worker.private.append(own[tensor].buffer)
            sinks[tensor] = self._sink(
                stage, own.get(tensor) or self.view(tensor), splits, finishes
            )
        one = _Tile(splits, ChainMap(own, self.views), sinks, self.masks, worker)
        counters, written = [s.counter for s in splits], [s.view.buffer for s in sinks.values()]
        step = worker.step(task, counters, written, lambda: one.block(group.statements))
        return [step, *(last for finish in finishes for last in self.finish(finish))]

    def finish(self, stage: ir.Define) -> list[Step]:
        """Combines partial results, without making more."""
        group = sharing.single(stage)
        group = replace(group, axes=tuple(axis for axis in group.axes if not axis.carried))
        return Scheduler.steps(self, self.tiler.best(group, ()))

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
        whole = self.view(partial)
        total = build.reduce(kind, [copy], build.read(partial, [a.value for a in (copy, *axes)]))
        finishes.append(ir.Define(tensor, axes, build.cast(total, tensor.dtype), stage.span))
        mine = algebra.ravel((split.part for split in carried), parts)
        return Sink(replace(whole, strides=whole.strides[1:], base=mine * whole.strides[0]), first)


def _splits(
    sizes: Mapping[SharedAxis, int],
    tiles: Mapping[SharedAxis, Expr],
    parts: Mapping[SharedAxis, Expr],
) -> tuple[Var, list[_Split]]:
    task = Var("task", product(parts.values()))
    places = dict(zip(parts, algebra.unravel(task.value, parts.values())))
    splits = []
    for axis, size in sizes.items():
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
    masks: StoredMasks
    worker: Worker

    def block(self, statements: Iterable[ir.Statement], steps: tuple[Var, ...] = ()) -> Block:
        items: list[Nest | Block] = []
        for statement in statements:
            if not steps:
                items += map(self._fill, _needing_a_fill(statement))
            if isinstance(statement, ir.Scan):
                inner = functools.partial(self.block, statement.body, (*steps, statement.index))
                written = [self.sinks[tensor].view.buffer for tensor in ir.written(statement)]
                items.append(self.worker.scan(statement, written, inner))
                continue
            tensor = statement.tensor
            for n, part in enumerate(ir.parts(statement)):
                ranges = {split.axis.ports[tensor].indices[n]: split.range for split in self.splits}
                ranges |= {step: Range(step.value, ONE) for step in steps}
                items.append(
                    nest_of(statement, part, ranges, self.views, self.sinks[tensor], self.masks)
                )
        block: Block = []
        for item in siblings.merge(items):
            block += self.worker.loops(item) if isinstance(item, Nest) else item
        return block

    def _fill(self, stage: ir.Stage) -> Block:
        ports = [(split.axis.ports[stage.tensor].dimension, split.range) for split in self.splits]
        sink = self.sinks[stage.tensor]
        nest = fill(stage, {n: span for n, span in ports if n is not None}, sink.view)
        return loops.when(sink.fresh, self.worker.loops(nest))


def _needing_a_fill(statement: ir.Statement) -> list[ir.Stage]:
    early = read_ahead(statement) if isinstance(statement, ir.Scan) else ()
    return [s for s in ir.stages([statement]) if isinstance(s, ir.Scatter) or s.tensor in early]
