"""The core that runs a task, and the buffers that are its own."""

from __future__ import annotations

from einsmith.frontend.dtypes import DType
from einsmith.frontend.nodes import Expr
from einsmith.lowering.loops import Buffer
from einsmith.lowering.nests.nest import Nest
from einsmith.lowering.target import Cpu


class Core:
    def __init__(self, target: Cpu) -> None:
        self.target = target
        self.private: list[Buffer] = []

    def scratch(self, name: str, dtype: DType, size: Expr, padded: bool = False) -> Buffer:
        self.private.append(Buffer(name, dtype, size, padded=padded))
        return self.private[-1]


def widest(nest: Nest, target: Cpu) -> int:
    """How many lanes fill a register with the floats of the nest, or else with its results."""
    types = [e.dtype for e in (*nest.loads, *(r.store.value for r in nest.results)) if e.free]
    floats = [dtype for dtype in types if dtype.is_float]
    return target.vector_bytes // max([4, *(dtype.size for dtype in floats or types)])
