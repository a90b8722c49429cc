"""Turns a tiled group into tasks, each a loop over tiles with a nest for every stage."""

from __future__ import annotations

import abc
import functools
import math
from collections import ChainMap
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Protocol

from einsmith.frontend.ir import algebra, build, reducers
from einsmith.frontend.ir import program as ir
from einsmith.frontend.ir.dtypes import F32, F64
from einsmith.frontend.ir.job import Job
from einsmith.frontend.ir.nodes import ONE, ZERO, Expr, Reduce, Tensor, Var, const, product
from einsmith.frontend.transforms.speculation import read_ahead
from einsmith.lowering.loop_ir import loops
from einsmith.lowering.loop_ir.loops import Block, Buffer, Kernel, Module
from einsmith.lowering.loop_ir.memory import assign_buffers
from einsmith.lowering.mask_analysis import StoredMasks
from einsmith.lowering.nests import assertions, siblings, storage
from einsmith.lowering.nests.assertions import AssertNest
from einsmith.lowering.nests.from_stage import Sink, Slice, fill, nest_of
from einsmith.lowering.nests.nest import Nest
from einsmith.lowering.nests.storage import Layouts, View
from einsmith.lowering.schedule import groups
from einsmith.lowering.schedule.fusion import Privacy, fuse_shared_loops
from einsmith.lowering.schedule.groups import SharedAxis
from einsmith.lowering.schedule.tiling import Tiler, Tiling

_MAX_CHAIN_LENGTH = 32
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
    range: Slice


class Worker(Protocol):
    """What runs one task: a core, or a block of threads."""

    private: list[Buffer]

    def loops(self, nest: Nest) -> Block: ...

    def assertion(self, nest: AssertNest) -> Block: ...

    def scan(self, scan: ir.Scan, written: Collection[Buffer], body: Callable[[], Block]) -> Block:
        """The loop of a scan that changes `written`, around what `body` gives."""

    def kernel(
        self,
        task: Var,
        tiles: Sequence[Var],
        written: Collection[Buffer],
        body: Callable[[], Block],
    ) -> Kernel:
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

    def module(self) -> Module:
        arguments = [view.buffer for view in self.views.values()]
        tilings = fuse_shared_loops(self.program, self.tiler)
        kernels = [k for tiling in tilings for k in self.kernels(tiling) if k.body]
        return assign_buffers(self.parameters, arguments, kernels)

    def view(self, tensor: Tensor) -> View:
        if tensor not in self.views:
            self.views[tensor] = self.layouts.temporary(tensor, {})
        return self.views[tensor]

    def kernels(self, tiling: Tiling) -> list[Kernel]:
        """The kernel for a group, and those that then combine its tasks' partial results."""
        group, worker = tiling.group, self.worker(tiling)
        sizes = {axis: size for axis, size in zip(group.axes, tiling.sizes) if size}
        tiles = {a: build.maximum(algebra.ceildiv(a.extent, n), 1) for a, n in sizes.items()}
        task, splits = _splits(sizes, tiles, self.parts(tiling, tiles))
        private, own = self._privacy.of(group), {}
        sinks: dict[Tensor, Sink] = {}
        finishes: list[ir.Define] = []
        for tensor, stage in group.stages.items():
            if isinstance(stage, ir.Assert):
                continue
            if tensor in private:
                mappings = [(s.axis.mappings[tensor].dimension, s) for s in splits]
                tile = {n: (s.range.start, s.size) for n, s in mappings if n is not None}
                own[tensor] = self.layouts.temporary(tensor, tile, self.row_padding)
                worker.private.append(own[tensor].buffer)
            sinks[tensor] = self._sink(
                stage, own.get(tensor) or self.view(tensor), splits, finishes
            )
        one = _Tile(splits, ChainMap(own, self.views), sinks, self.masks, worker)
        counters, written = [s.counter for s in splits], [s.view.buffer for s in sinks.values()]
        kernel = worker.kernel(task, counters, written, lambda: one.block(group.statements))
        return [kernel, *(last for finish in finishes for last in self.finish(finish))]

    def finish(self, stage: ir.Define) -> list[Kernel]:
        """Combines partial results, without making more."""
        group = groups.single(stage)
        group = replace(group, axes=tuple(axis for axis in group.axes if not axis.is_reduction))
        return Scheduler.kernels(self, self.tiler.best(group, ()))

    def _sink(
        self,
        stage: ir.Define | ir.Scatter,
        view: View,
        splits: Iterable[_Split],
        finishes: list[ir.Define],
    ) -> Sink:
        tensor = stage.tensor
        reduced = [split for split in splits if split.axis.mappings[tensor].reduces]
        first = build.all_of(split.counter.value.equals(0) for split in reduced)
        source = stage if isinstance(stage, ir.Scatter) else stage.value
        reducer = source.reducer if isinstance(source, ir.Scatter | Reduce) else None
        chain = math.prod(split.counter.extent.bounds[1] for split in reduced)
        widen = chain > _MAX_CHAIN_LENGTH and reducer is reducers.SUM and tensor.dtype is F32
        widen &= isinstance(stage, ir.Define)
        parts = [split.parts for split in reduced]
        if product(parts) is ONE and not widen:
            return Sink(view, first & ~self.adds[tensor] if tensor in self.adds else first)
        assert reducer
        copy, axes = Var("task", product(parts)), ir.axes_of(tensor)
        partial = Tensor(
            f"{tensor.name}.partial", F64 if widen else tensor.dtype, (copy.extent, *tensor.shape)
        )
        whole = self.view(partial)
        total = build.reduce(reducer, [copy], build.read(partial, [a.value for a in (copy, *axes)]))
        finishes.append(ir.Define(tensor, axes, build.cast(total, tensor.dtype), stage.span))
        mine = algebra.ravel((split.part for split in reduced), parts)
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
        splits.append(_Split(axis, size, parts[axis], part, counter, Slice(origin, extent)))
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
                tensors = (tensor for tensor in ir.written(statement) if tensor in self.sinks)
                written = [self.sinks[tensor].view.buffer for tensor in tensors]
                items.append(self.worker.scan(statement, written, inner))
                continue
            tensor = statement.tensor
            for n, part in enumerate(ir.parts(statement)):
                ranges = {
                    split.axis.mappings[tensor].indices[n]: split.range for split in self.splits
                }
                ranges |= {step: Slice(step.value, ONE) for step in steps}
                if isinstance(part, ir.Assert):
                    items.append(
                        self.worker.assertion(assertions.nest_of(part, ranges, self.views))
                    )
                else:
                    sink = self.sinks[tensor]
                    items.append(nest_of(statement, part, ranges, self.views, sink, self.masks))
        block: Block = []
        for item in siblings.merge(items):
            block += self.worker.loops(item) if isinstance(item, Nest) else item
        return block

    def _fill(self, stage: ir.Stage) -> Block:
        mappings = [
            (split.axis.mappings[stage.tensor].dimension, split.range) for split in self.splits
        ]
        sink = self.sinks[stage.tensor]
        nest = fill(stage, {n: span for n, span in mappings if n is not None}, sink.view)
        return loops.when(sink.overwrite, self.worker.loops(nest))


def _needing_a_fill(statement: ir.Statement) -> list[ir.Stage]:
    early = read_ahead(statement) if isinstance(statement, ir.Scan) else ()
    return [s for s in ir.stages([statement]) if isinstance(s, ir.Scatter) or s.tensor in early]
