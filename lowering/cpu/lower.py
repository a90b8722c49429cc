"""The CPU's part of building loops: a core runs each task, and turns its nests into vector loops.

A nest is first split where its expressions change form. Each piece then becomes element-wise
loops, or a reduction in the form that `forms.py` gives it.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence

from einsmith.frontend.ir.job import Job
from einsmith.frontend.ir.nodes import ONE, ZERO, Var
from einsmith.lowering.cpu import limits, splitting, summation
from einsmith.lowering.cpu.assertions import assertion
from einsmith.lowering.cpu.core import Core
from einsmith.lowering.cpu.elementwise import elementwise
from einsmith.lowering.cpu.forms import NestForms
from einsmith.lowering.cpu.prefetch import prefetch_indirect_rows, prefetch_next_tile
from einsmith.lowering.cpu.sorting import sort_rows
from einsmith.lowering.cpu.tiling import CpuTiler
from einsmith.lowering.loop_ir import loops
from einsmith.lowering.loop_ir.loops import Block, Buffer, Kernel
from einsmith.lowering.nests.assertions import AssertNest
from einsmith.lowering.nests.kernels import KernelBuilder
from einsmith.lowering.nests.nest import Nest, flattened, without_reduction
from einsmith.lowering.nests.sorting import SortNest
from einsmith.lowering.schedule.binding import misfit
from einsmith.lowering.schedule.choices import GroupSchedule, NestSchedule
from einsmith.lowering.target import Cpu


class CpuBuilder(KernelBuilder[Cpu]):
    row_padding = 64

    @staticmethod
    def tiler_for(job: Job, target: Cpu) -> CpuTiler:
        return CpuTiler(target, job.strides)

    def worker(self, plan: GroupSchedule) -> _Worker:
        if plan.threads is not None:
            raise misfit(plan, "a CPU has no blocks of threads")
        return _Worker(self.target, NestForms(plan))


class _Worker(Core):
    def __init__(self, target: Cpu, forms: NestForms) -> None:
        super().__init__(target)
        self._forms = forms

    def loops(self, nest: Nest) -> Block:
        if any(axis.bound is ZERO for axis in nest.kept):
            return []
        if limited := limits.limited(nest, self._scans):
            return limits.within(limited, self, self.loops)
        self.around, nest = splitting.without_padded_terms(nest)
        pieces = [self._piece(piece) for piece in splitting.pieces(nest)]
        return loops.loops(self.around, loops.interleaved(pieces))

    def _piece(self, nest: Nest) -> Block:
        if not nest.reduced:
            return elementwise(without_reduction(nest), self)
        return summation.in_exact_blocks(flattened(nest), lambda n: self._forms.loops(n, self))

    def assertion(self, nest: AssertNest) -> Block:
        return assertion(nest, self)

    def sort(self, nest: SortNest) -> Block:
        return sort_rows(nest, self)

    def kernel(
        self,
        task: Var,
        tiles: Sequence[Var],
        written: Collection[Buffer],
        body: Callable[[], Block],
    ) -> Kernel:
        if tile_loops := [tile for tile in tiles if tile.extent is not ONE]:
            self.tile, self.written = tile_loops[-1], written
            block = prefetch_next_tile(body(), self.tile, self.private, self.target)
        else:
            block = body()
        block = [prefetch_indirect_rows(statement, self.target) for statement in block]
        return Kernel(task, tuple(loops.loops(tiles, block)), tuple(self.private))

    def nest_schedules(self) -> tuple[NestSchedule, ...]:
        return self._forms.taken()
