"""The passes from a tensor program to launches, in order."""

from __future__ import annotations

from collections.abc import Mapping

from einsmith.frontend.ir import build
from einsmith.frontend.ir import program as ir
from einsmith.frontend.ir.job import Job
from einsmith.frontend.ir.nodes import TRUE, ZERO, Expr
from einsmith.lowering import cost, simplify
from einsmith.lowering.gpu import reuse
from einsmith.lowering.gpu.assertions import assertion
from einsmith.lowering.gpu.elementwise import across_blocks, elementwise
from einsmith.lowering.gpu.epilogues import fuse_epilogues
from einsmith.lowering.gpu.product import Product
from einsmith.lowering.gpu.reduction import reduction
from einsmith.lowering.gpu.thread_block import ThreadBlock
from einsmith.lowering.gpu.tiling import REDUCTION_TASKS_PER_PROCESSOR, GpuTiler
from einsmith.lowering.loop_ir.loops import BARRIER, Block, Kernel, Module
from einsmith.lowering.nests.assertions import AssertNest
from einsmith.lowering.nests.from_stage import Sink, fill, nest_of
from einsmith.lowering.nests.nest import Nest, without_reduction
from einsmith.lowering.nests.tasks import Scheduler
from einsmith.lowering.schedule.groups import SharedAxis
from einsmith.lowering.schedule.tiling import Tiling
from einsmith.lowering.target import Gpu


def lower(job: Job, target: Gpu) -> Module:
    """Turn a tensor program into a kernel for each launch on `target`."""
    program = fuse_epilogues(simplify.simplified(job))
    return _Scheduler(job, program, target).module()


class _Block(ThreadBlock):
    def loops(self, nest: Nest) -> Block:
        if any(axis.bound is ZERO for axis in nest.kept):
            return []
        body = reduction(nest, self) if nest.reduced else elementwise(without_reduction(nest), self)
        return [*body, BARRIER]

    def assertion(self, nest: AssertNest) -> Block:
        return [*assertion(nest, self), BARRIER]


class _Scheduler(Scheduler):
    tiler: GpuTiler

    def __init__(self, job: Job, program: ir.Program, target: Gpu) -> None:
        super().__init__(job, program, GpuTiler(target, job.strides))
        self.target = target

    def worker(self, tiling: Tiling) -> _Block:
        return _Block(self.target, self.tiler.threads(tiling))

    def parts(self, tiling: Tiling, tiles: Mapping[SharedAxis, Expr]) -> dict[SharedAxis, Expr]:
        """A task for each tile. Those that need partial results are only enough to fill the GPU."""
        parts = {axis: count for axis, count in tiles.items() if not axis.is_reduction}
        reduced = sorted(tiles.keys() - parts.keys(), key=tiling.group.axes.index)
        for n, axis in enumerate(reduced):
            wanted = REDUCTION_TASKS_PER_PROCESSOR * self.target.processors
            share = (wanted / cost.elements(parts.values())) ** (1 / (len(reduced) - n))
            parts[axis] = build.minimum(tiles[axis], max(1, int(share)))
        return parts

    def kernels(self, tiling: Tiling) -> list[Kernel]:
        first = tiling.group.statements[0]
        if isinstance(first, ir.Scatter):
            return self._scatter(first)
        if found := reuse.find(first):
            return self._product(found)
        return super().kernels(tiling)

    def _sink_of(self, stage: ir.Stage) -> Sink:
        adds = self.adds.get(stage.tensor)
        return Sink(self.view(stage.tensor), TRUE if adds is None else ~adds)

    def _scatter(self, stage: ir.Scatter) -> list[Kernel]:
        """One launch clears the tensor, and one for each update changes it atomically."""
        sink = self._sink_of(stage)
        clear = fill(stage, {}, sink.view, sink.overwrite)
        updates = (
            nest_of(stage, update, {}, self.views, sink, self.masks) for update in stage.updates
        )
        return [kernel for nest in (clear, *updates) for kernel in across_blocks(nest, self.target)]

    def _product(self, found: reuse.Reuse) -> list[Kernel]:
        product = Product(found, self.views, self.target, self.program.outputs[0].dtype)
        if (split := product.split()) is None:
            return [product.kernel(self._sink_of(found.stage))]
        partial, finish = split
        return [product.kernel(Sink(self.view(partial), TRUE)), *self.finish(finish)]
