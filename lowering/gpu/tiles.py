"""Register tiles: how the threads of a block hold and update the results of a contraction.

`LaneTile` serves any body and reducer, with ordinary arithmetic. Its main loop is a software
pipeline over the two slots of its `panels`:

    fetch and commit terms 0; barrier
    for each turn:
        fetch terms turn + 1          global memory to registers
        step over terms turn          slot turn % 2 to accumulators
        commit terms turn + 1         registers to the other slot
        barrier

`matrix_tile` has the tile for the matrix units.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from einsmith.frontend.ir import build, rewrite
from einsmith.frontend.ir.nodes import TRUE, ZERO, Expr, Var, const
from einsmith.lowering.gpu.panels import Panel, TileRange
from einsmith.lowering.gpu.thread_block import ThreadBlock
from einsmith.lowering.loop_ir import loops
from einsmith.lowering.loop_ir.loops import BARRIER, Block, Lane
from einsmith.lowering.nests import accumulate
from einsmith.lowering.nests.accumulate import Accumulator
from einsmith.lowering.nests.nest import Result

THREADS = 256
"""The size of a `LaneTile`'s block."""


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

    def main_loop(self, turn: Var, terms_of: Callable[[Expr], TileRange]) -> Block:
        """Reduces the terms of every `turn`. It has exactly the barriers that it needs."""
        panels = [*self._lhs, *self._rhs]

        def fetch(number: Expr) -> Block:
            return [s for panel in panels for s in panel.fetch(terms_of(number))]

        def commit(number: Expr) -> Block:
            return [s for panel in panels for s in panel.commit(number % 2)]

        following = turn.value + 1
        body = [
            *loops.when(following < turn.extent, fetch(following)),
            *self._step(turn.value % 2, terms_of(turn.value)),
            *loops.when(following < turn.extent, commit(following)),
            BARRIER,
        ]
        start = accumulate.start(list(self._accumulators.values()))
        return [start, *fetch(ZERO), *commit(ZERO), BARRIER, *loops.loop(turn, body)]

    def _step(self, slot: Expr, terms: TileRange) -> Block:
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
