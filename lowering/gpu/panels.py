"""Brings tiles of a contraction's operands into shared memory, by way of registers."""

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
class Side:
    """A tile's `size` positions from `origin` on, in the row-major numbering of `axes`."""

    axes: Sequence[Var]
    origin: Expr
    size: int

    @property
    def count(self) -> Expr:
        return product(axis.extent for axis in self.axes)

    def at(self, offset: Expr, lane: Lane) -> tuple[dict[Var, Expr], Expr]:
        """The values for a vector, and where they exist. Elsewhere they repeat the last."""
        first = self.origin + offset
        if self.axes[-1].extent % lane.width is ZERO:
            cover = ThreadMapping(self.axes, lane)
            position = build.minimum(first // lane.width, cover.count - 1)
            return cover.at(position)[0], first < self.count
        position = build.minimum(first + lane.value, self.count - 1)
        indices = algebra.unravel(position, (axis.extent for axis in self.axes))
        return dict(zip(self.axes, indices)), first + lane.value < self.count


class Panel:
    """Two tiles of one operand: one to compute from, and one that is on its way."""

    def __init__(
        self, operand: Expr, side: Side, terms: Side, thread_block: ThreadBlock, turns: bool
    ) -> None:
        """A row is one term. If the panel `turns`, it is whatever is contiguous in the operand."""
        self.operand, self.side, self._thread_block = operand, side, thread_block
        loads = loops.loads(operand)
        last, inner = side.axes[-1], terms.axes[-1]
        self._along_terms = last not in operand.free or (
            inner in operand.free and vectors.reach(inner, loads) < vectors.reach(last, loads)
        )
        self.turned = turns and self._along_terms
        height, width = (side.size, terms.size) if self.turned else (terms.size, side.size)
        self._pitch = width + _PADDING_BYTES // operand.dtype.size
        self._size = height * self._pitch
        self._buffer = thread_block.scratch("panel", operand.dtype, 2 * self._size)
        each = side.size * terms.size // thread_block.size
        lanes = whole_width(loads, inner if self._along_terms else last, thread_block.target, each)
        self._lane = Lane(lanes)
        self._registers = [Local("next", operand.dtype, self._lane) for _ in range(each // lanes)]
        run = (terms.size if self._along_terms else side.size) // lanes
        numbers = [n * thread_block.size + thread_block.thread for n in range(len(self._registers))]
        places = [(n // run, n % run * lanes) for n in numbers]
        self._places = places if self._along_terms else [place[::-1] for place in places]

    def _offset(self, slot: Expr, position: Expr, term: Expr) -> Expr:
        row, column = (position, term) if self.turned else (term, position)
        return slot * self._size + row * self._pitch + column

    def element(self, slot: Expr, position: Expr, term: Expr) -> Expr:
        return load(self._buffer, self._offset(slot, position, term))

    def fetch(self, terms: Side) -> Block:
        """Terms past the end are zero."""
        lanes = (Lane(1), self._lane) if self._along_terms else (self._lane, Lane(1))
        values = {}
        for register, (position, term) in zip(self._registers, self._places):
            place, inside = terms.at(term, lanes[1])
            value = rewrite.substitute(self.operand, place | self.side.at(position, lanes[0])[0])
            if isinstance(value, Load):
                values[register] = load(value.buffer, value.offset, inside & value.guard)
            else:
                values[register] = build.where(inside, vectors.guard_loads(value, inside))
        return [Assign(values)]

    def commit(self, slot: Expr) -> Block:
        across, along = (ZERO, self._lane.value) if self._along_terms else (self._lane.value, ZERO)
        return [
            Store(self._buffer, self._offset(slot, position + across, term + along), register)
            for register, (position, term) in zip(self._registers, self._places)
        ]
