"""Panels: the tiles of a contraction's operands in shared memory, with slots for a few turns.

All threads of the block fill a slot together. An operand that is a plain load is copied
asynchronously, an element at a time if the panel transposes it. Any other is evaluated into
registers by `fetch`, and stored by `commit`. Either way the block computes from another slot
meanwhile, which hides the latency of the loads.

An operand is any expression, so the padded window of a convolution is copied like a matrix. A
thread's share is laid out so that its elements differ by constants, in their offsets and in their
guards. In a window of 3 by 3 it takes whole windows, or else one tap of several.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from einsmith.frontend.ir import algebra, build, rewrite
from einsmith.frontend.ir.nodes import TRUE, ZERO, Const, Expr, Var, const, product
from einsmith.lowering import cost
from einsmith.lowering.gpu.thread_block import ThreadBlock
from einsmith.lowering.gpu.thread_mapping import ThreadMapping, whole_width
from einsmith.lowering.loop_ir import loops, traverse
from einsmith.lowering.loop_ir.loops import (
    Assign,
    Block,
    Collective,
    Lane,
    Load,
    Local,
    Store,
    load,
)
from einsmith.lowering.nests import vectors

PADDING = 4
"""The elements after each row of a slot, which put a column in different banks."""
_MIN_COPY_BYTES = 4
_RUN, _SECTOR_BYTES = 16, 32


@dataclass(frozen=True, eq=False)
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
    loads = traverse.loads(operand)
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


def window_size(operands: Sequence[Expr], axes: Sequence[Var], most: int) -> int:
    """How many points, up to `most`, the last of `axes` have that decide an operand's guards."""
    guarded = {axis for x in traverse.loads(*operands) for axis in x.guard.free}
    size = 1
    for axis in reversed(axes[1:]):
        if axis not in guarded or not isinstance(axis.extent, Const):
            break
        if size * axis.extent.bounds[1] > most:
            break
        size *= axis.extent.bounds[1]
    return size


class Panel:
    """`slots` tiles of `operand` along `side`, the rows or columns, and the terms.

    A row of a slot holds one term. With `keeps_layout` it runs as the operand's own rows do.
    """

    def __init__(
        self,
        operand: Expr,
        side: TileRange,
        terms: TileRange,
        slots: int,
        thread_block: ThreadBlock,
        keeps_layout: bool = False,
    ) -> None:
        self.operand, self.side, self._terms = operand, side, terms
        self._value = value = as_load(operand)
        self._along_terms = _sectors(value, terms.axes) < _sectors(value, side.axes)
        self._by_position = keeps_layout and self._along_terms
        lines, length = (side.size, terms.size) if self._by_position else (terms.size, side.size)
        self._pitch = length + PADDING + -length % (2 * PADDING) * self._by_position
        self._slot_size = lines * self._pitch
        self._buffer = thread_block.scratch("panel", operand.dtype, slots * self._slot_size)

        target, transposes = thread_block.target, self._along_terms and not self._by_position
        # Asynchronous copies came with the matrix units.
        self.is_copied = target.matrix_units and isinstance(value, Load)
        self.is_copied &= operand.dtype.size >= _MIN_COPY_BYTES
        along = terms if self._along_terms else side
        most = 1 if transposes and self.is_copied else side.size * terms.size / thread_block.size
        width = whole_width(traverse.loads(value), along.axes[-1], target, most, PADDING)
        while along.size % width or (width > 1 and along.axes[-1].extent % width is not ZERO):
            width //= 2
        self._lane = Lane(width)
        self._is_active, self._places = self._share(thread_block)
        self._registers = [Local("next", operand.dtype, self._lane) for _ in self._places]

    def _share(self, thread_block: ThreadBlock) -> tuple[Expr, list[tuple[Expr, Expr]]]:
        """Whether this thread has a share, and the position and the term of each vector in it."""
        width, thread = self._lane.width, thread_block.thread.value
        fast, slow = (self._terms, self.side) if self._along_terms else (self.side, self._terms)
        across = max(n for n in range(1, thread_block.size + 1) if fast.size // width % n == 0)
        groups = min(thread_block.size // across, slow.size)
        window = window_size([self._value], slow.axes, groups if self._along_terms else slow.size)
        if self._along_terms:
            groups -= groups % window
            count = -(-slow.size // groups)
        else:
            count = -(-slow.size // groups)
            count += -count % window if 2 * count > window else 0
            groups = -(-slow.size // count)
        # The remainder changes nothing in a thread that has a share, but gives the bounds.
        group, first = thread // across % groups, thread % across * width
        lines = [
            group + n * groups if self._along_terms else group * count + n for n in range(count)
        ]
        places = [(line, first + n) for line in lines for n in range(0, fast.size, across * width)]
        return thread < groups * across, places if self._along_terms else [p[::-1] for p in places]

    def _offset(self, slot: Expr, position: Expr, term: Expr) -> Expr:
        row, column = (position, term) if self._by_position else (term, position)
        return slot * self._slot_size + row * self._pitch + column

    def element(self, slot: Expr, position: Expr, term: Expr) -> Expr:
        return load(self._buffer, self._offset(slot, position, term))

    def _fits(self, position: Expr, term: Expr) -> Expr:
        return (position < self.side.size) & (term < self._terms.size)

    def _values(self, origin: Expr, wanted: Expr, lane: Expr) -> Iterator[Expr]:
        """This thread's vectors of the tile from term `origin` on. What does not exist is zero."""
        for position, term in self._places:
            inside = wanted & self._fits(position, term)
            values: dict[Var, Expr] = {}
            places = (self.side, self.side.origin, position), (self._terms, origin, term)
            for tile, start, offset in places:
                if tile.count % tile.size is not ZERO:
                    inside &= start + offset < tile.count
                indices = algebra.unravel(start + offset, (axis.extent for axis in tile.axes))
                own = dict(zip(tile.axes, indices))
                if (tile is self._terms) == self._along_terms and self._lane.width > 1:
                    first = (start + offset) // self._lane.width
                    own, _ = ThreadMapping(tile.axes, self._lane).at(first)
                values |= {a: rewrite.substitute(e, {self._lane: lane}) for a, e in own.items()}
            yield _placed(self._value, values, inside)

    def fetch(self, origin: Expr, wanted: Expr, slot: Expr) -> Block:
        """Start on the tile for `slot`, from which nothing may be read any more."""
        if not self.is_copied:
            values = self._values(origin, wanted & self._is_active, self._lane.value)
            return [Assign(dict(zip(self._registers, values)))]
        block: Block = []
        size = const(self._lane.width * self.operand.dtype.size)
        for place, first in zip(self._places, self._values(origin, wanted, ZERO)):
            offset = self._offset(slot, *place)
            copy: loops.Statement = Collective(
                "copy", (), (load(self._buffer, offset), first, size)
            )
            if not isinstance(first, Load):
                # A guard that never holds has left a zero.
                copy = Store(self._buffer, offset + self._lane.value, first)
            block += loops.when(self._fits(*place), [copy])
        return loops.when(self._is_active, block)

    def commit(self, slot: Expr) -> Block:
        """Store what was fetched into registers. Other threads may read it after a barrier."""
        if self.is_copied:
            return []
        lane = self._lane.value
        block: Block = []
        for register, (position, term) in zip(self._registers, self._places):
            place = (position, term + lane) if self._along_terms else (position + lane, term)
            offset = self._offset(slot, *place)
            block.append(Store(self._buffer, offset, register, self._fits(position, term)))
        return loops.when(self._is_active, block)


def _sectors(operand: Expr, axes: Sequence[Var]) -> float:
    """How many sectors of memory a run of positions in `axes` reads. Threads take the cheaper."""
    if operand.free.isdisjoint(axes):
        return math.inf
    count = 0
    for x in traverse.loads(operand):
        offsets = {0}
        for axis in reversed(axes):
            stride = vectors.stride(x.offset, axis)
            steps = range(min(cost.length(axis), -(-_RUN // len(offsets))))
            offsets = {
                at + n * (_RUN if stride is None else stride) for at in offsets for n in steps
            }
        count += len({at * x.dtype.size // _SECTOR_BYTES for at in offsets})
    # Threads that run along a window each need an address and a guard for every position.
    return count * (2 if window_size([operand], axes, _RUN - 1) > 1 else 1)


def as_load(operand: Expr) -> Expr:
    """`where(c, x[i])` as a load with a guard."""
    if build.is_masked(operand) and isinstance(inner := operand.args[1], Load):
        return load(inner.buffer, inner.offset, build.all_of([operand.args[0], inner.guard]))
    return operand


def _placed(operand: Expr, values: dict[Var, Expr], inside: Expr) -> Expr:
    """`operand` at `values` where `inside` holds. Elsewhere it is zero, and loads nothing."""

    def guarded(e: Expr) -> Expr | None:
        if not isinstance(e, Load):
            return None
        return load(e.buffer, algebra.recombine(e.offset), build.all_of([inside, e.guard]))

    value = rewrite.transform(rewrite.substitute(operand, values), guarded)
    return value if isinstance(operand, Load) or inside is TRUE else build.where(inside, value)
