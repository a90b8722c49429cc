"""The cost model of outer-loop vectorisation: which register tiles fit, and how fast each runs.

A step takes one term into every accumulator of a tile. It lasts as long as the slowest of its
arithmetic, its loads and the latency of one addition. A tile of `r` rows by `v` vectors of a matrix
product does `r * v` multiply-adds for `r + v` loads, so the largest tile that fits tends to win:
6 x 2 with 16 registers. Packing and the final stores are spread over the terms that they serve.

Costs are in cycles for one term of one element of the result, like those of `inner_loop`.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from einsmith.frontend.ir import reducers
from einsmith.frontend.ir.dtypes import I16, I32
from einsmith.frontend.ir.nodes import TRUE, Expr, Var
from einsmith.lowering import cost
from einsmith.lowering.contraction import Contraction
from einsmith.lowering.cpu import pack, words
from einsmith.lowering.cpu.core import Core
from einsmith.lowering.cpu.register_tile import MAX_ROWS
from einsmith.lowering.loop_ir import traverse
from einsmith.lowering.loop_ir.loops import Dot
from einsmith.lowering.nests import accumulate, vectors
from einsmith.lowering.nests.nest import Nest, Result
from einsmith.lowering.target import DotProducts

_LATENCY = 4
"""The cycles until an accumulator can take its next term."""
_MAX_VECTORS = 4
_MAX_STEP_CYCLES = 48
"""A step with more arithmetic than this already hides its loads, and would only be more code."""
_SHORT_STEP_CYCLES = 7
"""In a step up to this long, as with 16 registers, counting the loop takes a noticeable share."""
_SHORT_STEP_UNROLL_FACTOR = 4
_PACKED_EDGE_FACTOR = 1.25
"""The columns that fill no panel are packed under a mask, and often run one vector at a time."""
_TRANSPOSED_STORE_CYCLES = 10
_FRESH_BYTE_CYCLES = 1
"""For a byte of a buffer that exceeds the caches, and whose pages come anew from the system."""
_SLOW_PACKING_CYCLES = 6
"""What packing a vector costs in addition, into short rows or transposed from beyond L2."""


class Packing(NamedTuple):
    """The decision to pack the rhs."""

    reuse: int
    """How many times each packed element is loaded."""
    fused_with: Var | None
    """An axis to fuse with the columns."""


class TileModel:
    """The costs of the tiles along one `column` and one `row` axis."""

    def __init__(
        self,
        nest: Nest,
        core: Core,
        column: Var | None,
        row: Var | None,
        max_width: int,
        operands: pack.Operands,
        packing: Packing | None,
        depth: int,
    ) -> None:
        """`depth` is how many terms an accumulator takes before it is stored."""
        self._nest, self._registers, self._packs = nest, core.target.registers, bool(packing)
        self._rows = cost.length(row) if row else 1
        self._columns = cost.length(column) if column else 1
        self.width = column_width = vectors.width_for(column, max_width)
        if packing and packing.fused_with:
            self.width, self._columns = max_width, self._columns * cost.length(packing.fused_with)
        lhs, rhs = operands

        # The cycles of one step, for each accumulator, for each vector and for each row.
        roots = [e for r in nest.results for e in (r.store.value, r.guard)]
        self._arithmetic = cost.arithmetic(*roots) - cost.arithmetic(*rhs, *lhs)
        self._arithmetic += sum(_accumulation_cycles(r, nest.reduced) for r in nest.results)
        self._temporaries = 1 if self._arithmetic <= cost.OPERATION else 3
        term = nest.results[0].store.value
        if isinstance(term, Dot) and term.dtype is I32:
            if I16 in term.types and DotProducts.VNNI not in core.target.dot_products:
                # `pmaddwd` leaves the addition to another instruction.
                self._arithmetic += cost.OPERATION / 2
                self._temporaries += 1
        shared = words.loads(*rhs, *lhs)
        unshared = [load for load in words.loads(*roots) if load not in shared]
        self._per_accumulator = words.load_cycles(unshared, column, column_width)
        if packing:
            self._per_vector, self._per_row = cost.OPERATION * len(rhs), cost.OPERATION * len(lhs)
        else:
            rhs_loads = words.load_cycles(words.loads(*rhs), column, column_width)
            self._per_vector = cost.arithmetic(*rhs) + rhs_loads
            self._per_row = cost.arithmetic(*lhs) + words.load_cycles(words.loads(*lhs), None, 1)

        # The cycles outside the steps, for one term.
        self._overhead = 0.0
        if packing and column:
            self._overhead += packing_cycles(rhs, nest, column, self.width) / packing.reuse
            large = (x for x in traverse.loads(*rhs) if x.buffer.usual_bytes > core.target.l2_bytes)
            if packing.fused_with or any(vectors.stride(x.offset, column) != 1 for x in large):
                self._overhead += _SLOW_PACKING_CYCLES / self.width / packing.reuse
            packed = [e for e in lhs if pack.lhs_needs_packing(e, nest, core)]
            lhs_cycles = packing_cycles(packed, nest, nest.reduced[-1], self.width)
            self._overhead += lhs_cycles / pack.reuse(nest, lhs)
        offsets = [result.store.offset for result in nest.results]
        stores = sum(vectors.access_cycles(x, column, column_width, store=True) for x in offsets)
        if packing and column and not packing.fused_with and stores > _TRANSPOSED_STORE_CYCLES:
            # `summation` collects the sums in a buffer, and transposes them once.
            self._overhead += _TRANSPOSED_STORE_CYCLES / self.width / cost.points(nest.reduced)
            stores = 2 * cost.OPERATION
            size = nest.results[0].store.buffer.dtype.size
            if cost.points(nest.kept) * size > core.target.l3_bytes:
                self._overhead += size * _FRESH_BYTE_CYCLES / cost.points(nest.reduced)
        self._overhead += (1 + stores) * vectors.per_element(column, column_width) / depth

    def shapes(self) -> Iterator[tuple[int, int]]:
        """The rows and the vectors of each tile that is worth rating.

        For each number of vectors they are the three tallest that fit, since a lower one may divide
        the rows evenly. One row of one vector is offered if nothing fits.
        """
        per_accumulator = sum(map(accumulate.register_count, self._nest.results))
        free = self._registers - self._temporaries
        for count in range(1, min(_MAX_VECTORS, self._total_vectors) + 1):
            # Each vector of the rhs takes a register too.
            by_registers = (free - count) // (count * per_accumulator)
            by_cycles = int(_MAX_STEP_CYCLES / (count * max(self._arithmetic, cost.OPERATION)))
            tallest = min(by_registers, by_cycles, MAX_ROWS, self._rows)
            if count == 1:
                tallest = max(tallest, 1)
            for rows in range(max(1, tallest - 2), tallest + 1):
                yield rows, count

    def cycles(self, rows: int, count: int) -> float:
        """With tiles of `rows` by `count` vectors, and smaller ones at the edges."""
        edge = _PACKED_EDGE_FACTOR if self._packs and self._total_vectors > 4 * count else 1
        steps = sum(
            down * across * self._step_cycles(height, length) * (edge if length < count else 1)
            for height, down in _tile_sizes(self._rows, rows)
            for length, across in _tile_sizes(self._total_vectors, count)
        )
        return steps / (self._rows * self._columns) + self._overhead

    def unroll_factor(self, rows: int, count: int) -> int:
        short = self._packs and rows * count * self._arithmetic <= _SHORT_STEP_CYCLES
        return _SHORT_STEP_UNROLL_FACTOR if short else 1

    @property
    def _total_vectors(self) -> int:
        return -(-self._columns // self.width)

    def _step_cycles(self, rows: int, count: int) -> float:
        accumulators = rows * count
        loads = count * self._per_vector + rows * self._per_row
        loads += accumulators * self._per_accumulator
        # Of two tiles that arithmetic limits, the one with fewer loads is a little faster.
        return max(accumulators * self._arithmetic, loads, _LATENCY) + 0.1 * loads


def packing_cycles(
    operands: Sequence[Expr], nest: Nest, stored_along: Var | None, width: int
) -> float:
    """For one element of each operand, computed along whichever axis is cheapest."""

    def along(axis: Var, operand: Expr) -> float:
        loads = words.load_cycles(words.loads(operand), axis, width)
        # Any other axis needs a transpose, of squares that a short axis does not fill.
        store = 2 if axis is stored_along else 5 * width * vectors.per_element(stored_along, width)
        return (loads + cost.arithmetic(operand) + store) * vectors.per_element(axis, width)

    axes = (*nest.kept, *nest.reduced)
    return sum(min(along(axis, e) for axis in axes if axis in e.free) for e in operands)


def _accumulation_cycles(result: Result, reduced: Sequence[Var]) -> float:
    """What it costs to take in a term once it is computed. A multiply-add does it for free."""
    mask = 0 if result.guard is TRUE else cost.OPERATION
    if Contraction.plain(result.reducer, reduced, result.store.value):
        return mask
    return mask + cost.OPERATION * (1 if result.reducer is reducers.SUM else 3)


def _tile_sizes(total: int, size: int) -> list[tuple[int, int]]:
    """The sizes of the tiles that cover `total`, and how many there are of each."""
    return [(size, total // size), (total % size, int(total % size > 0))]
