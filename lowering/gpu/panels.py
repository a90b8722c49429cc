"""Panels: the tiles of a contraction's operands in shared memory, double-buffered.

All threads of the block copy a tile together, in two steps. `fetch` evaluates the operand into
registers, and `commit` stores those in one of the panel's two slots. Between the steps the block
computes from the other slot, which hides the latency of the loads.

An operand is any expression, so the padded window of a convolution is copied like a matrix.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from einsmith.frontend.ir import algebra, build, rewrite
from einsmith.frontend.ir.nodes import ZERO, Expr, Var, product
from einsmith.lowering.gpu.thread_block import ThreadBlock
from einsmith.lowering.gpu.thread_mapping import ThreadMapping, whole_width
from einsmith.lowering.loop_ir import loops
from einsmith.lowering.loop_ir.loops import Assign, Block, Lane, Load, Local, Store, load
from einsmith.lowering.nests import vectors

_PADDING_BYTES = 16
"""After each row, so that a column falls in different banks."""


@dataclass(frozen=True)
class TileRange:
    """A tile's rows, columns or terms: `size` row-major positions in `axes`, from `origin` on."""

    axes: Sequence[Var]
    origin: Expr
    size: int

    @property
    def count(self) -> Expr:
        """The number of positions in all tiles together."""
        return product(axis.extent for axis in self.axes)

    def at(self, offset: Expr, lane: Lane) -> tuple[dict[Var, Expr], Expr]:
        """The axes' values for a vector at `offset` in the tile, and the condition that they exist.

        Positions past the end repeat the last, so that loads from them need no guard.
        """
        first = self.origin + offset
        if self.axes[-1].extent % lane.width is ZERO:
            mapping = ThreadMapping(self.axes, lane)
            position = build.minimum(first // lane.width, mapping.count - 1)
            return mapping.at(position)[0], first < self.count
        position = build.minimum(first + lane.value, self.count - 1)
        indices = algebra.unravel(position, (axis.extent for axis in self.axes))
        return dict(zip(self.axes, indices)), first + lane.value < self.count


def runs_along_terms(operand: Expr, side: Var, term: Var) -> bool:
    """Adjacent lanes and threads copy along the axis with the shorter stride."""
    loads = loops.loads(operand)
    return side not in operand.free or (
        term in operand.free and vectors.reach(term, loads) < vectors.reach(side, loads)
    )


def share_of_tile(
    positions: int, terms: int, along_terms: bool, lane: Lane, thread_block: ThreadBlock
) -> list[tuple[Expr, Expr]]:
    """The position and the term of each vector in this thread's cyclic share of a tile."""
    per_line = (terms if along_terms else positions) // lane.width
    firsts = range(0, positions * terms // lane.width, thread_block.size)
    numbers = [first + thread_block.thread for first in firsts]
    places = [(n // per_line, n % per_line * lane.width) for n in numbers]
    return places if along_terms else [place[::-1] for place in places]


class Panel:
    """Two slots, each for a tile of `operand` along `side`, the rows or columns, and the terms.

    A row of a slot holds one term.
    """

    def __init__(
        self, operand: Expr, side: TileRange, terms: TileRange, thread_block: ThreadBlock
    ) -> None:
        self.operand, self.side = operand, side
        self._along_terms = runs_along_terms(operand, side.axes[-1], terms.axes[-1])
        self._pitch = side.size + _PADDING_BYTES // operand.dtype.size
        self._slot_size = terms.size * self._pitch
        self._buffer = thread_block.scratch("panel", operand.dtype, 2 * self._slot_size)

        axis = (terms if self._along_terms else side).axes[-1]
        per_thread = side.size * terms.size // thread_block.size
        self._lane = lane = Lane(
            whole_width(loops.loads(operand), axis, thread_block.target, per_thread)
        )
        self._places = share_of_tile(side.size, terms.size, self._along_terms, lane, thread_block)
        self._registers = [Local("next", operand.dtype, lane) for _ in self._places]

    def _offset(self, slot: Expr, position: Expr, term: Expr) -> Expr:
        return slot * self._slot_size + term * self._pitch + position

    def _lanes(self) -> tuple[Lane, Lane]:
        """The lanes of a copied vector along the side, and along the terms."""
        return (Lane(1), self._lane) if self._along_terms else (self._lane, Lane(1))

    def element(self, slot: Expr, position: Expr, term: Expr) -> Expr:
        return load(self._buffer, self._offset(slot, position, term))

    def fetch(self, terms: TileRange) -> Block:
        """Evaluate this thread's share of a tile into registers. Terms past the end are zero."""
        side_lane, term_lane = self._lanes()
        fetched = {}
        for register, (position, term) in zip(self._registers, self._places):
            term_values, inside = terms.at(term, term_lane)
            side_values, _ = self.side.at(position, side_lane)
            value = rewrite.substitute(self.operand, term_values | side_values)
            if isinstance(value, Load):
                fetched[register] = load(value.buffer, value.offset, inside & value.guard)
            else:
                fetched[register] = build.where(inside, vectors.guard_loads(value, inside))
        return [Assign(fetched)]

    def commit(self, slot: Expr) -> Block:
        """Store what was fetched. Other threads may read it after a barrier."""
        side_lane, term_lane = self._lanes()
        block: Block = []
        for register, (position, term) in zip(self._registers, self._places):
            offset = self._offset(slot, position + side_lane.value, term + term_lane.value)
            block.append(Store(self._buffer, offset, register))
        return block
