"""The passes from a tensor program to launches, in order."""

from __future__ import annotations

from collections.abc import Mapping

from einsmith.frontend import build
from einsmith.frontend import program as ir
from einsmith.frontend.job import Job
from einsmith.frontend.nodes import TRUE, ZERO, Expr
from einsmith.lowering import cost, simplify
from einsmith.lowering.gpu import contraction
from einsmith.lowering.gpu.crew import Crew
from einsmith.lowering.gpu.elementwise import across_blocks, elementwise
from einsmith.lowering.gpu.product import Product
from einsmith.lowering.gpu.reduction import reduction
from einsmith.lowering.gpu.tiling import CARRIED_TASKS_PER_PROCESSOR, GpuTiler
from einsmith.lowering.loops import BARRIER, Block, Kernel, Step
from einsmith.lowering.nests.from_stage import Sink, fill, nest_of
from einsmith.lowering.nests.nest import Nest, without_reduction
from einsmith.lowering.schedule import Scheduler
from einsmith.lowering.sharing import SharedAxis
from einsmith.lowering.target import Gpu
from einsmith.lowering.tiling import Tiling


def lower(job: Job, target: Gpu) -> Kernel:
    """Turn a tensor program into a step for each launch on `target`."""
    program = contraction.fuse_epilogues(simplify.simplified(job))
    return _Scheduler(job, program, target).kernel()


class _Block(Crew):
    def loops(self, nest: Nest) -> Block:
        if any(axis.extent is ZERO for axis in nest.kept):
            return []
        body = reduction(nest, self) if nest.reduced else elementwise(without_reduction(nest), self)
        return [*body, BARRIER]


class _Scheduler(Scheduler):
    tiler: GpuTiler

    def __init__(self, job: Job, program: ir.Program, target: Gpu) -> None:
        super().__init__(job, program, GpuTiler(target, job.strides))
        self.target = target

    def worker(self, tiling: Tiling) -> _Block:
        return _Block(self.target, self.tiler.threads(tiling))

    def parts(self, tiling: Tiling, tiles: Mapping[SharedAxis, Expr]) -> dict[SharedAxis, Expr]:
        """A task for each tile. Those that need partial results are only enough to fill the GPU."""
        parts = {axis: count for axis, count in tiles.items() if not axis.carried}
        carried = sorted(tiles.keys() - parts.keys(), key=tiling.group.axes.index)
        for n, axis in enumerate(carried):
            wanted = CARRIED_TASKS_PER_PROCESSOR * self.target.processors
            share = (wanted / cost.elements(parts.values())) ** (1 / (len(carried) - n))
            parts[axis] = build.minimum(tiles[axis], max(1, int(share)))
        return parts

    def steps(self, tiling: Tiling) -> list[Step]:
        first = tiling.group.statements[0]
        if isinstance(first, ir.Scatter):
            return self._scatter(first)
        if found := contraction.find(first):
            return self._product(found)
        return super().steps(tiling)

    def _sink_of(self, stage: ir.Stage) -> Sink:
        adds = self.adds.get(stage.tensor)
        return Sink(self.view(stage.tensor), TRUE if adds is None else ~adds)

    def _scatter(self, stage: ir.Scatter) -> list[Step]:
        """One launch clears the tensor, and one for each update changes it atomically."""
        sink = self._sink_of(stage)
        clear = fill(stage, {}, sink.view, sink.fresh)
        updates = (
            nest_of(stage, update, {}, self.views, sink, self.masks) for update in stage.updates
        )
        return [step for nest in (clear, *updates) for step in across_blocks(nest, self.target)]

    def _product(self, found: contraction.Contraction) -> list[Step]:
        product = Product(found, self.views, self.target, self.program.outputs[0].dtype)
        if (split := product.split()) is None:
            return [product.step(self._sink_of(found.stage))]
        partial, finish = split
        return [product.step(Sink(self.view(partial), TRUE)), *self.finish(finish)]
