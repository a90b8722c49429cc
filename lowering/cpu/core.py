"""The core that runs a task, and the buffers that are its own."""

from __future__ import annotations

from collections.abc import Callable, Collection

from einsmith.frontend.dtypes import DType
from einsmith.frontend.nodes import Expr, Var
from einsmith.frontend.program import Scan
from einsmith.lowering import loops
from einsmith.lowering.loops import Block, Buffer
from einsmith.lowering.nests.nest import Nest
from einsmith.lowering.target import Cpu


class Core:
    def __init__(self, target: Cpu) -> None:
        self.target = target
        self.private: list[Buffer] = []
        self.before_scan: Block = []
        """What runs once, before the outermost scan around the current nest."""
        self._scans: dict[Var, Collection[Buffer]] = {}

    def scan(self, scan: Scan, written: Collection[Buffer], body: Callable[[], Block]) -> Block:
        self._scans[scan.index] = written
        block = loops.loop(scan.index, body(), scan.reverse)
        del self._scans[scan.index]
        if not self._scans:
            block, self.before_scan = self.before_scan + block, []
        return block

    def same_at_every_step(self, e: Expr) -> bool:
        read = {load.buffer for load in loops.loads(e)}
        scans = self._scans.items()
        return bool(scans) and all(t not in e.free and read.isdisjoint(own) for t, own in scans)

    def scratch(self, name: str, dtype: DType, size: Expr, padded: bool = False) -> Buffer:
        self.private.append(Buffer(name, dtype, size, padded=padded))
        return self.private[-1]


def widest(nest: Nest, target: Cpu) -> int:
    """How many lanes fill a register with the floats of the nest, or else with its results."""
    types = [e.dtype for e in (*nest.loads, *(r.store.value for r in nest.results)) if e.free]
    floats = [dtype for dtype in types if dtype.is_float]
    return target.vector_bytes // max([4, *(dtype.size for dtype in floats or types)])
