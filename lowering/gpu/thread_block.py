"""A thread block: its threads, the buffers that they share, and how they divide a loop.

Nests are lowered against a `ThreadBlock`, into statements that all its threads run. `launch` then
makes a kernel of them, which places the buffers and drops the barriers that are not needed.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace

from einsmith.frontend.ir import algebra, rewrite
from einsmith.frontend.ir.dtypes import DType
from einsmith.frontend.ir.nodes import Expr, Var, const
from einsmith.frontend.ir.program import Scan
from einsmith.lowering.gpu.barriers import eliminate_barriers
from einsmith.lowering.loop_ir import loops, traverse
from einsmith.lowering.loop_ir.loops import BARRIER, Block, Buffer, For, Kernel, Lane, Statement
from einsmith.lowering.nests import vectors
from einsmith.lowering.target import Gpu

WARP = 32
_ALIGNMENT = 16


class ThreadBlock:
    """`size` threads, which `thread` numbers. Each block has its own copy of a `private` buffer."""

    def __init__(self, target: Gpu, size: int) -> None:
        self.target, self.size = target, size
        self.thread = Var("thread", const(size))
        self.private: list[Buffer] = []
        self.loaded_early: set[Buffer] = set()
        """As in `Kernel`."""

    def scratch(self, name: str, dtype: DType, size: int) -> Buffer:
        """A new private buffer of `size` elements."""
        self.private.append(Buffer(name, dtype, const(size)))
        return self.private[-1]

    def scan(self, scan: Scan, written: Collection[Buffer], body: Callable[[], Block]) -> Block:
        # Every thread must have read whether to stop before any goes on to change that.
        return loops.loop(scan.index, body() + [BARRIER] * bool(scan.stop), scan.reverse)

    def kernel(
        self,
        task: Var,
        tiles: Sequence[Var],
        written: Collection[Buffer],
        body: Callable[[], Block],
    ) -> Kernel:
        return self.launch(task, loops.loops(tiles, body()))

    def launch(self, task: Var, body: Block) -> Kernel:
        # The next task of the block reuses the private buffers.
        return self.launch_as_it_is(task, eliminate_barriers(body, repeats=bool(self.private)))

    def launch_as_it_is(self, task: Var, body: Block) -> Kernel:
        """Private buffers go in shared memory, smallest first, and the rest in global memory."""

        def max_bytes(buffer: Buffer) -> int:
            return -(-buffer.size.bounds[1] * buffer.dtype.size // _ALIGNMENT) * _ALIGNMENT

        on_chip, end = {}, 0
        for buffer in sorted(self.private, key=max_bytes):
            if end + max_bytes(buffer) <= self.target.block_bytes:
                on_chip[buffer], end = end, end + max_bytes(buffer)
        in_global_memory = tuple(buffer for buffer in self.private if buffer not in on_chip)
        kernel = Kernel(task, tuple(body), in_global_memory, self.thread, on_chip, end)
        return replace(kernel, loaded_early=frozenset(self.loaded_early))


def distribute(
    count: Expr,
    member: Expr,
    members: int,
    unroll_factor: int,
    body: Callable[[Sequence[Expr]], Block],
) -> Block:
    """The loop in which thread `member` of `members` takes its cyclic share of `count` positions.

    Of 32 threads, thread 1 takes 1, 33, 65 and so on. `body` gets up to `unroll_factor` positions
    at a time, all of them below `count`.
    """

    def iteration(places: Sequence[vectors.Place]) -> Block:
        return body([place.at * members + member for place in places])

    return vectors.sweep(
        algebra.ceildiv(count - member, members), Lane(1), unroll_factor, iteration
    )


def substituted(body: Sequence[Statement], values: Mapping[Var, Expr]) -> Block:
    """`body` with `values` in the place of some indices that it does not bind."""
    block: Block = []
    for s in body:
        if isinstance(s, For):
            index = Var(s.index.name, rewrite.substitute(s.index.extent, values))
            inside = substituted(s.body, {**values, s.index: index.value})
            block.append(replace(s, index=index, body=tuple(inside)))
        else:
            own = s.map(lambda e: rewrite.substitute(e, values)) if s.expressions else s
            block.append(traverse.map_blocks(own, lambda inner: substituted(inner, values)))
    return block


def power_of_two_above(n: float) -> int:
    """The least power of two that is at least `n`."""
    return 1 << max(0, math.ceil(n) - 1).bit_length()


def power_of_two_below(n: float) -> int:
    """The greatest power of two that is at most `n`, or 1."""
    return 1 << (max(1, int(n)).bit_length() - 1)
