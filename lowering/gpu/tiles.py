"""Register tiles: how the threads of a block hold and update the results of a contraction.

`LaneTile` serves any body and reducer, with ordinary arithmetic. `MatrixTile` serves a sum of
products of 16-bit floats, with the matrix units (tensor cores). `product` uses both alike:

    start()             sets the accumulators to the reducer's identity
    step(slot, terms)   takes in the terms that one slot of the panels holds
    fragments()         gives this thread's results, and their places in the block's tile
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from einsmith.frontend.ir import algebra, build, rewrite
from einsmith.frontend.ir.dtypes import F32, U32
from einsmith.frontend.ir.nodes import TRUE, ZERO, Expr, Var, const
from einsmith.lowering.gpu.panels import Panel, TileRange
from einsmith.lowering.gpu.thread_block import WARP, ThreadBlock
from einsmith.lowering.loop_ir import loops
from einsmith.lowering.loop_ir.loops import Assign, Block, Collective, Lane, Local
from einsmith.lowering.nests import accumulate
from einsmith.lowering.nests.accumulate import Accumulator
from einsmith.lowering.nests.nest import Result

THREADS = 256
"""Both layouts below are for a block of this size."""


@dataclass(frozen=True)
class Fragment:
    """Results that a thread holds: a vector of adjacent columns in one row of the tile."""

    row: Expr
    column: Expr
    lane: Lane
    value: Expr


class LaneTile:
    """The threads form a grid of 16 by 16. Each holds 4 by 4 results in every 64 by 64."""

    def __init__(
        self,
        term: Result,
        lhs: Sequence[Panel],
        rhs: Sequence[Panel],
        thread_block: ThreadBlock,
        pad_terms: bool,
    ) -> None:
        """With `pad_terms`, a step takes a whole slot, even the zeros past the last term."""
        self._term, self._lhs, self._rhs, self._pad_terms = term, lhs, rhs, pad_terms
        self._lane = Lane(4)
        top, left = thread_block.thread // 16 * 4, thread_block.thread % 16 * 4
        self._accumulators = {
            (top + (n + row), left + column): Accumulator(term, self._lane, wide=False)
            for n in range(0, lhs[0].side.size, 64)
            for row in range(4)
            for column in range(0, rhs[0].side.size, 64)
        }

    def start(self) -> Block:
        return [accumulate.start(list(self._accumulators.values()))]

    def step(self, slot: Expr, terms: TileRange) -> Block:
        remaining = build.minimum(terms.count - terms.origin, terms.size)
        k = Var("term", const(terms.size) if self._pad_terms else remaining)
        term_values, _ = terms.at(k.value, Lane(1))
        rows, columns = self._lhs[0].side, self._rhs[0].side
        pairs = []
        for (row, column), accumulator in self._accumulators.items():
            staged = {p.operand: p.element(slot, row, k.value) for p in self._lhs}
            staged |= {p.operand: p.element(slot, column + self._lane, k.value) for p in self._rhs}
            row_values, _ = rows.at(row, Lane(1))
            column_values, _ = columns.at(column, self._lane)
            values = term_values | row_values | column_values
            pairs.append((accumulator, _placed(self._term, staged, values)))
        unrolled = k.extent.bounds[0] == terms.size and self._term.guard is TRUE
        return loops.loop(k, [accumulate.step(pairs)], unrolled=unrolled)

    def fragments(self) -> Iterator[Fragment]:
        for (row, column), accumulator in self._accumulators.items():
            yield Fragment(row, column, self._lane, accumulator.lanes())


def _placed(term: Result, staged: dict[Expr, Expr], values: dict[Var, Expr]) -> Result:
    """`term` with its operands read from the panels, and `values` for the indices that remain."""
    term = replace(term, store=term.store.map(lambda e: rewrite.replace(e, staged)))
    return term.map(lambda e: rewrite.substitute(e, values))


class MatrixTile:
    """The 8 warps form 2 rows of 4, and each covers its part with squares of 16 by 16 results.

    One `mma.m16n8k16` updates the left or the right `half` of a square with 16 terms. PTX fixes
    which 4 of those results each thread holds.
    """

    def __init__(self, lhs: Panel, rhs: Panel, thread_block: ThreadBlock) -> None:
        self._panels, self._thread_in_warp = (lhs, rhs), thread_block.thread % WARP
        warp = thread_block.thread // WARP
        height, width = lhs.side.size // 2, rhs.side.size // 4
        self._rows = [warp // 4 * height + n for n in range(0, height, 16)]
        self._columns = [warp % 4 * width + n for n in range(0, width, 16)]
        self._accumulators = {
            (row, column, half): tuple(Local("sum", F32, Lane(1)) for _ in range(4))
            for row in self._rows
            for column in self._columns
            for half in (0, 1)
        }

    def start(self) -> Block:
        return [Assign({x: const(0, F32) for sums in self._accumulators.values() for x in sums})]

    def _load(self, panel: Panel, slot: Expr, position: Expr, term: Expr) -> Collective:
        """Load 16 positions by 16 terms, as four squares of 8 by 8.

        Each thread gives the address of one row of one square. Squares 1 and 3 have the later
        positions, and squares 2 and 3 the later terms.
        """
        square, row = algebra.unravel(self._thread_in_warp, [const(4), const(8)])
        position = position + square % 2 * 8 + (row if panel.transposed else ZERO)
        term = term + square // 2 * 8 + (ZERO if panel.transposed else row)
        return Collective(
            "load_matrices" if panel.transposed else "load_matrices_transposed",
            tuple(Local("pairs", U32, Lane(1)) for _ in range(4)),
            (panel.element(slot, position, term),),
        )

    def step(self, slot: Expr, terms: TileRange) -> Block:
        k = Var("term", const(terms.size // 16))
        lhs_panel, rhs_panel = self._panels
        lhs = {row: self._load(lhs_panel, slot, row, k.value * 16) for row in self._rows}
        rhs = {col: self._load(rhs_panel, slot, col, k.value * 16) for col in self._columns}
        op = f"multiply_{lhs_panel.operand.dtype}"
        products = [
            Collective(op, sums, (*lhs[row].results, *rhs[column].results[half::2], *sums))
            for (row, column, half), sums in self._accumulators.items()
        ]
        return loops.loop(k, [*lhs.values(), *rhs.values(), *products], unrolled=True)

    def fragments(self) -> Iterator[Fragment]:
        """A thread's 4 results are 2 adjacent columns, in 2 rows that are 8 apart."""
        lane = Lane(2)
        top, left = self._thread_in_warp // 4, self._thread_in_warp % 4 * 2
        for (row, column, half), sums in self._accumulators.items():
            for n in (0, 1):
                pair = build.select(lane < 1, *sums[2 * n : 2 * n + 2])
                yield Fragment(row + top + 8 * n, column + left + 8 * half, lane, pair)
