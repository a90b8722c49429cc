"""What a kernel does in one call, added up from how often each of its blocks ran.

It counts what the loops execute, and not what the source says: terms that a mask skips are left
out, and the idle lanes of a vector are included.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Mapping

from einsmith.backends.cpu.profiling import Executed
from einsmith.frontend.ir import rewrite
from einsmith.frontend.ir.dtypes import F32, DType
from einsmith.frontend.ir.nodes import TRUE, Apply, Expr, Number, Param
from einsmith.frontend.ir.semantics import FUNCTIONS, SLOW, TRANSCENDENTAL
from einsmith.lowering.loop_ir import loops
from einsmith.lowering.loop_ir.loops import Buffer, Dot, Kernel, LaneReduce, Load, Matrix, Store
from einsmith.lowering.nests import vectors

_POLYNOMIAL_FLOPS = 20
"""What an `exp` or a `log` counts as: about the operations of its polynomial."""
_ARITHMETIC = {"add", "sub", "mul", "mul_no_nan", "div", "maximum", "minimum", *FUNCTIONS}
_MATRIX_BYTES = loops.MATRIX_ROWS * loops.MATRIX_ROWS * 4


def _lanes(e: Expr) -> int:
    return lane.width if (lane := loops.lane_of(e)) else 1


def _parts(e: Expr) -> int:
    """How many narrow numbers of a word each lane of `e` stands for."""
    return math.prod(index.count for index in e.free if isinstance(index, loops.Part))


class Work:
    def __init__(
        self, kernel: Kernel, blocks: Iterable[Executed], values: Mapping[Param, Number]
    ) -> None:
        self.kernel, self._values = kernel, values
        self.flops = Counter[DType]()
        """By their type. A dot product of narrow numbers counts as `f32`."""
        self.instructions = Counter[int]()
        """By the lanes of the widest vector in their block."""
        self.loaded, self.stored = Counter[Buffer](), Counter[Buffer]()
        """In bytes."""
        self.by_lane = Counter[tuple[Buffer, str, int | None]]()
        """The elements that vectors "load" or "store" one by one, by their stride if any."""
        self.library_calls = Counter[str]()
        for block, times in blocks:
            if times:
                self._block(block, times)

    def _block(self, block: Iterable[loops.Statement], times: int) -> None:
        nodes = list(rewrite.walk(*(e for statement in block for e in statement.expressions)))
        widths = [_lanes(e) for e in nodes if isinstance(e, Load) or self._computes(e, times)]
        for load in (e for e in nodes if isinstance(e, Load)):
            self._access(load, _lanes(load), times)
        for statement in block:
            if isinstance(statement, Store):
                widths.append(max(statement.lanes, *map(_lanes, statement.expressions)))
                self._access(statement, widths[-1], times)
                if statement.overwrite is not TRUE and statement.value.dtype.is_float:
                    self.flops[statement.value.dtype.computed] += widths[-1] * times
            elif isinstance(statement, Matrix):
                widths.append(loops.MATRIX_ROWS)
                self._matrix(statement, times)
        self.instructions[max(widths, default=1)] += len(widths) * times

    def _computes(self, e: Expr, times: int) -> bool:
        """Counts the arithmetic of `e`, and says whether it is any on data."""
        elements = _lanes(e) * times
        if isinstance(e, Dot):
            self.flops[F32] += 2 * (32 // e.types[0].bits) * elements
        elif isinstance(e, LaneReduce) and e.dtype.is_float:
            self.flops[e.dtype] += (e.lane.width - 1) * times
        elif not isinstance(e, Apply) or not (e.reads_memory or (e.free and e.dtype.is_float)):
            return False
        elif e.op in TRANSCENDENTAL and e.dtype.is_float:
            self.flops[e.dtype] += _POLYNOMIAL_FLOPS * elements
            # A power is slow, but is a polynomial on whole vectors.
            if e.op in SLOW and e.op in FUNCTIONS:
                self.library_calls[e.op] += elements
        elif e.op in _ARITHMETIC and e.dtype.is_float:
            self.flops[e.dtype] += elements
        return True

    def _access(self, access: Load | Store, lanes: int, times: int) -> None:
        is_load, buffer = isinstance(access, Load), access.buffer
        moved = self.loaded if is_load else self.stored
        moved[buffer] += lanes * _parts(access.offset) * buffer.dtype.size * times
        if lane := loops.lane_of(access.offset):
            stride = vectors.stride(access.offset, lane)
            if stride not in (range(-1, vectors.MAX_SHUFFLED_STRIDE + 1) if is_load else [1]):
                self.by_lane[buffer, "load" if is_load else "store", stride] += lanes * times

    def _matrix(self, statement: Matrix, times: int) -> None:
        if statement.op == "multiply":
            self.flops[F32] += 2 * loops.MATRIX_ROWS**3 * (32 // statement.types[0].bits) * times
        elif statement.buffer:
            moved = self.loaded if statement.op == "load" else self.stored
            moved[statement.buffer] += _MATRIX_BYTES * times

    @property
    def lanes(self) -> int:
        """Of most of its instructions."""
        return max(self.instructions, key=self.instructions.__getitem__, default=1)

    def size(self, buffer: Buffer) -> int:
        """The bytes of `buffer` that the kernel touches, each counted once."""
        touched = self.stored[buffer] or self.loaded[buffer]
        if buffer.size.measures:
            return touched
        return min(touched, int(rewrite.evaluate(buffer.size, self._values)) * buffer.dtype.size)

    @property
    def reads(self) -> list[Buffer]:
        return [b for b in self.loaded if b not in self.stored and b not in self.kernel.private]

    @property
    def writes(self) -> list[Buffer]:
        return [buffer for buffer in self.stored if buffer not in self.kernel.private]

    @property
    def traffic(self) -> int:
        """The bytes that must pass between the cores and memory, however good the caches are."""
        return sum(map(self.size, (*self.reads, *self.writes)))
