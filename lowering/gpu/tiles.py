"""The register tile of a contraction: on ordinary lanes for any body, or on matrix units."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from einsmith.frontend.ir import algebra, build, rewrite
from einsmith.frontend.ir.dtypes import F32, U32
from einsmith.frontend.ir.nodes import TRUE, ZERO, Expr, Var, const
from einsmith.lowering.gpu.panels import Panel, Side
from einsmith.lowering.gpu.thread_block import WARP, ThreadBlock
from einsmith.lowering.loop_ir import loops
from einsmith.lowering.loop_ir.loops import Assign, Block, Collective, Lane, Local
from einsmith.lowering.nests import accumulate
from einsmith.lowering.nests.accumulate import Accumulator
from einsmith.lowering.nests.nest import Result

THREADS = 256


@dataclass(frozen=True)
class Cell:
    """Results that a thread holds: those of a row, in a vector of columns."""

    row: Expr
    column: Expr
    lane: Lane
    value: Expr


class LaneTile:
    """The threads form a square. Each holds squares of 4 by 4 results, 64 positions apart."""

    def __init__(
        self,
        term: Result,
        lhs: Sequence[Panel],
        rhs: Sequence[Panel],
        thread_block: ThreadBlock,
        whole_depth: bool,
    ) -> None:
        """With `whole_depth`, the zeros that pad a panel may be taken as terms."""
        self._term, self._lhs, self._rhs, self._whole_depth = term, lhs, rhs, whole_depth
        self._lane = Lane(4)
        top, left = thread_block.thread // 16 * 4, thread_block.thread % 16 * 4
        self._sums = {
            (top + (n + row), left + column): Accumulator(term, self._lane, wide=False)
            for n in range(0, lhs[0].side.size, 64)
            for row in range(4)
            for column in range(0, rhs[0].side.size, 64)
        }

    def start(self) -> Block:
        return [accumulate.start(list(self._sums.values()))]

    def step(self, slot: Expr, terms: Side) -> Block:
        left = build.minimum(terms.count - terms.origin, terms.size)
        k = Var("term", const(terms.size) if self._whole_depth else left)
        place = terms.at(k.value, Lane(1))[0]
        pairs = []
        for (row, column), own in self._sums.items():
            staged = {p.operand: p.element(slot, row, k.value) for p in self._lhs}
            staged |= {p.operand: p.element(slot, column + self._lane, k.value) for p in self._rhs}
            values = place | self._lhs[0].side.at(row, Lane(1))[0]
            values |= self._rhs[0].side.at(column, self._lane)[0]
            pairs.append((own, _placed(self._term, staged, values)))
        unrolled = k.extent.bounds[0] == terms.size and self._term.guard is TRUE
        return loops.loop(k, [accumulate.step(pairs)], unrolled=unrolled)

    def cells(self) -> Iterator[Cell]:
        for (row, column), own in self._sums.items():
            yield Cell(row, column, self._lane, own.lanes())


def _placed(term: Result, staged: dict[Expr, Expr], values: dict[Var, Expr]) -> Result:
    term = replace(term, store=term.store.map(lambda e: rewrite.replace(e, staged)))
    return term.map(lambda e: rewrite.substitute(e, values))


class MatrixTile:
    """The warps form 2 rows of 4. Each multiplies pieces of 16 by 16 with pieces of 16 by 8."""

    def __init__(self, lhs: Panel, rhs: Panel, thread_block: ThreadBlock) -> None:
        self._panels, self._in_warp = (lhs, rhs), thread_block.thread % WARP
        warp, height, width = thread_block.thread // WARP, lhs.side.size // 2, rhs.side.size // 4
        self._rows = [warp // 4 * height + n for n in range(0, height, 16)]
        self._columns = [warp % 4 * width + n for n in range(0, width, 16)]
        self._sums = {
            (row, column, half): tuple(Local("sum", F32, Lane(1)) for _ in range(4))
            for row in self._rows
            for column in self._columns
            for half in (0, 1)
        }

    def start(self) -> Block:
        return [Assign({x: const(0, F32) for sums in self._sums.values() for x in sums})]

    def _load(self, panel: Panel, slot: Expr, position: Expr, term: Expr) -> Collective:
        """Four squares of 8: two positions, then two terms. Each thread names a row of one."""
        square, row = algebra.unravel(self._in_warp, [const(4), const(8)])
        position = position + square % 2 * 8 + (row if panel.turned else ZERO)
        term = term + square // 2 * 8 + (ZERO if panel.turned else row)
        return Collective(
            "load_matrices" if panel.turned else "load_matrices_transposed",
            tuple(Local("pairs", U32, Lane(1)) for _ in range(4)),
            (panel.element(slot, position, term),),
        )

    def step(self, slot: Expr, terms: Side) -> Block:
        k = Var("term", const(terms.size // 16))
        left, right = (
            {position: self._load(panel, slot, position, k.value * 16) for position in positions}
            for panel, positions in zip(self._panels, (self._rows, self._columns))
        )
        op = f"multiply_{self._panels[0].operand.dtype}"
        products = [
            Collective(op, sums, (*left[row].results, *right[column].results[half::2], *sums))
            for (row, column, half), sums in self._sums.items()
        ]
        return loops.loop(k, [*left.values(), *right.values(), *products], unrolled=True)

    def cells(self) -> Iterator[Cell]:
        lane, top, left = Lane(2), self._in_warp // 4, self._in_warp % 4 * 2
        for (row, column, half), sums in self._sums.items():
            for n in (0, 1):
                pair = build.select(lane < 1, *sums[2 * n : 2 * n + 2])
                yield Cell(row + top + 8 * n, column + left + 8 * half, lane, pair)
