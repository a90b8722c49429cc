"""The passes from a tensor program to loops, in order."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence

from einsmith.frontend.ir import build, rewrite
from einsmith.frontend.ir import program as ir
from einsmith.frontend.ir.job import Job
from einsmith.frontend.ir.nodes import ONE, ZERO, Expr, Var
from einsmith.lowering import simplify
from einsmith.lowering.cpu import inner_loop, outer_loop, splitting
from einsmith.lowering.cpu.assertions import assertion
from einsmith.lowering.cpu.core import Core, widest
from einsmith.lowering.cpu.elementwise import elementwise
from einsmith.lowering.cpu.prefetch import with_later_rows, with_prefetches
from einsmith.lowering.cpu.prepack import gather_small_operands
from einsmith.lowering.cpu.streams import with_streamed_outputs
from einsmith.lowering.cpu.tiling import CpuTiler
from einsmith.lowering.loop_ir import loops
from einsmith.lowering.loop_ir.loops import Block, Buffer, Kernel, Module
from einsmith.lowering.nests.assertions import AssertNest
from einsmith.lowering.nests.nest import Nest, flattened, without_reduction
from einsmith.lowering.nests.tasks import Scheduler
from einsmith.lowering.schedule.groups import SharedAxis
from einsmith.lowering.schedule.tiling import Tiling
from einsmith.lowering.target import Cpu

_TASKS_PER_THREAD = 8
_REDUCTION_TASKS_PER_THREAD = 2


def lower(job: Job, target: Cpu) -> Module:
    """Turn a tensor program into loops for `target`."""
    module = _Scheduler(job, gather_small_operands(simplify.simplified(job)), target).module()
    return with_streamed_outputs(module, target)


class _Worker(Core):
    def loops(self, nest: Nest) -> Block:
        if any(axis.bound is ZERO for axis in nest.kept):
            return []
        self.around, nest = splitting.without_padded_terms(nest)
        pieces = [self._loops(piece) for piece in splitting.pieces(nest)]
        return loops.loops(self.around, loops.interleaved(pieces))

    def assertion(self, nest: AssertNest) -> Block:
        return assertion(nest, self)

    def _loops(self, nest: Nest) -> Block:
        if not nest.reduced:
            return elementwise(without_reduction(nest), self)
        nest = flattened(nest)
        most = widest(nest, self.target)
        options: list[inner_loop.InnerLoopVectorized | outer_loop.OuterLoopVectorized] = [
            *inner_loop.options(nest, most),
            *outer_loop.options(nest, most, self),
        ]
        return min(options, key=lambda option: option.cycles).loops(nest, self)

    def kernel(
        self,
        task: Var,
        tiles: Sequence[Var],
        written: Collection[Buffer],
        body: Callable[[], Block],
    ) -> Kernel:
        if counting := [tile for tile in tiles if tile.extent is not ONE]:
            self.tile, self.written = counting[-1], written
            block = with_prefetches(body(), self.tile, self.private, self.target)
        else:
            block = body()
        block = [with_later_rows(statement, self.target) for statement in block]
        return Kernel(task, tuple(loops.loops(tiles, block)), tuple(self.private))


class _Scheduler(Scheduler):
    row_padding = 64

    def __init__(self, job: Job, program: ir.Program, target: Cpu) -> None:
        super().__init__(job, program, CpuTiler(target, job.strides))
        self.target = target

    def worker(self, tiling: Tiling) -> _Worker:
        return _Worker(self.target)

    def parts(self, tiling: Tiling, tiles: Mapping[SharedAxis, Expr]) -> dict[SharedAxis, Expr]:
        """Tasks take the axes that need no partial results first, and others only if they must."""
        threads, tasks = self.target.threads if tiling.parallel else 1, 1
        parts: dict[SharedAxis, Expr] = {}
        for axis in sorted(tiles, key=lambda axis: axis.is_reduction):
            wanted = threads * (
                _REDUCTION_TASKS_PER_THREAD if axis.is_reduction else _TASKS_PER_THREAD
            )
            enough = threads == 1 or (axis.is_reduction and tasks % threads == 0)
            parts[axis] = ONE if enough else build.minimum(tiles[axis], -(-wanted // tasks))
            tasks *= rewrite.hint(parts[axis])
        return parts
