"""The core that runs a task: its private buffers, and the loops around the nest being built.

It knows those loops so that a nest can hoist work out of them. In a scan over
`h[t, j] = sum(h[t - 1, k] * u[j, k])`, `u` is packed once before the first step. In a loop over
tiles, an operand that is the same for all of them is packed in the first.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence

from einsmith.frontend.ir.dtypes import DType
from einsmith.frontend.ir.nodes import Expr, Var
from einsmith.frontend.ir.program import Scan
from einsmith.lowering.cpu.prefetch import prefetch_later_steps
from einsmith.lowering.loop_ir import loops, traverse
from einsmith.lowering.loop_ir.loops import Block, Buffer, For
from einsmith.lowering.nests.nest import Nest
from einsmith.lowering.target import Cpu


class Core:
    def __init__(self, target: Cpu) -> None:
        self.target = target
        self.private: list[Buffer] = []
        self.tile: Var | None = None
        """The index of the innermost loop over tiles, if there is one."""
        self.written: Collection[Buffer] = ()
        """The buffers that a tile writes."""
        self.around: Collection[Var] = ()
        """The indices of other loops around the current nest."""
        self._before_scan: Block = []
        """What runs once, before the outermost scan around the current nest."""
        self._scans: dict[Var, Collection[Buffer]] = {}
        """The scans around the current nest, each with the buffers that it writes."""

    def scan(self, scan: Scan, written: Collection[Buffer], body: Callable[[], Block]) -> Block:
        self._scans[scan.index] = written
        block = loops.loop(scan.index, body(), scan.reverse)
        match block:
            case [For() as loop] if loop.index is scan.index and not any(
                isinstance(statement, Scan) for statement in scan.body
            ):
                block = [prefetch_later_steps(loop, self.private, self.target)]
        del self._scans[scan.index]
        if not self._scans:
            block, self._before_scan = self._before_scan + block, []
        return block

    def can_hoist(self, operands: Sequence[Expr], size: int) -> bool:
        """Whether a packed copy of `operands`, of `size` bytes, can serve later steps or tiles."""
        if any(not e.free.isdisjoint(self.around) for e in operands):
            return False
        if self._scans:
            return all(_is_invariant(operands, *scan) for scan in self._scans.items())
        small = size <= self.target.l2_bytes // 4
        return small and self.tile is not None and _is_invariant(operands, self.tile, self.written)

    def hoist(self, block: Block) -> Block:
        """Hoist `block`, which `can_hoist` has allowed, and give what is left in its place."""
        if self._scans:
            self._before_scan += block
            return []
        assert self.tile is not None
        return loops.when(self.tile.equals(0), block)

    def scratch(self, name: str, dtype: DType, size: Expr, padded: bool = False) -> Buffer:
        """A new private buffer of `size` elements."""
        self.private.append(Buffer(name, dtype, size, padded=padded))
        return self.private[-1]


def _is_invariant(operands: Sequence[Expr], index: Var, written: Collection[Buffer]) -> bool:
    stale = any(load.buffer in written for load in traverse.loads(*operands))
    return not stale and all(index not in e.free for e in operands)


def max_vector_width(nest: Nest, target: Cpu) -> int:
    """How many lanes fill a register with the floats of the nest, or else with its results."""
    types = [e.dtype for e in (*nest.loads, *(r.store.value for r in nest.results)) if e.free]
    floats = [dtype for dtype in types if dtype.is_float]
    return target.vector_bytes // max([4, *(dtype.size for dtype in floats or types)])
