"""The threads of one block, and the memory that they share."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence

from einsmith.frontend.ir import algebra
from einsmith.frontend.ir.dtypes import DType
from einsmith.frontend.ir.nodes import Expr, Var, const
from einsmith.frontend.ir.program import Scan
from einsmith.lowering.gpu.barriers import needed_barriers
from einsmith.lowering.loop_ir import loops
from einsmith.lowering.loop_ir.loops import Block, Buffer, Kernel, Lane
from einsmith.lowering.nests import vectors
from einsmith.lowering.target import Gpu

WARP = 32
_ALIGNMENT = 16


class ThreadBlock:
    def __init__(self, target: Gpu, size: int) -> None:
        self.target, self.size = target, size
        self.thread = Var("thread", const(size))
        self.private: list[Buffer] = []

    def scratch(self, name: str, dtype: DType, size: int) -> Buffer:
        self.private.append(Buffer(name, dtype, const(size)))
        return self.private[-1]

    def scan(self, scan: Scan, written: Collection[Buffer], body: Callable[[], Block]) -> Block:
        return loops.loop(scan.index, body(), scan.reverse)

    def kernel(
        self,
        task: Var,
        tiles: Sequence[Var],
        written: Collection[Buffer],
        body: Callable[[], Block],
    ) -> Kernel:
        return self.launch(task, loops.loops(tiles, body()))

    def launch(self, task: Var, body: Block) -> Kernel:
        """The smallest private buffers go on the chip, while they fit at their largest."""

        def room(buffer: Buffer) -> int:
            return -(-buffer.size.bounds[1] * buffer.dtype.size // _ALIGNMENT) * _ALIGNMENT

        on_chip, end = {}, 0
        for buffer in sorted(self.private, key=room):
            if end + room(buffer) <= self.target.block_bytes:
                on_chip[buffer], end = end, end + room(buffer)
        rest = tuple(buffer for buffer in self.private if buffer not in on_chip)
        # The next task of the block reuses the private buffers.
        body = needed_barriers(body, repeats=bool(self.private))
        return Kernel(task, tuple(body), rest, self.thread, on_chip, end)


def distribute(
    count: Expr,
    member: Expr,
    members: int,
    unroll_factor: int,
    body: Callable[[Sequence[Expr]], Block],
) -> Block:
    """Distribute `count` positions cyclically. A thread takes `unroll_factor` at a time."""

    def turn(places: Sequence[vectors.Place]) -> Block:
        return body([place.at * members + member for place in places])

    return vectors.sweep(algebra.ceildiv(count - member, members), Lane(1), unroll_factor, turn)


def power_above(n: float) -> int:
    """The least power of two that is at least `n`."""
    return 1 << max(0, int(-(-n // 1)) - 1).bit_length()


def power_below(n: float) -> int:
    return 1 << max(1, int(n)).bit_length() - 1
