"""Panels for matrix units: tiles of an operand in shared memory, in the operand's own layout.

An operand that is a plain, aligned load is copied asynchronously (`cp.async`), and never passes
through registers. Any other is fetched and committed as in `panels`.

`ldmatrix` reads a square: one chunk of 16 bytes from each of 8 rows. Those would share their banks,
so the chunks of each row are permuted (swizzled). In rows of 128 bytes, chunk `c` of row `r` is at
`c ^ (r % 8)`. Unlike padding that takes no room, and leaves the stores free of conflicts too.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from einsmith.frontend.ir import algebra, build, rewrite
from einsmith.frontend.ir.dtypes import U32
from einsmith.frontend.ir.nodes import FALSE, ZERO, Expr, Var, const, product
from einsmith.lowering.gpu.panels import TileRange, runs_along_terms, share_of_tile
from einsmith.lowering.gpu.thread_block import WARP, ThreadBlock
from einsmith.lowering.gpu.thread_mapping import ThreadMapping, whole_width
from einsmith.lowering.loop_ir import traverse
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
from einsmith.lowering.target import Gpu

CHUNK_BYTES = 16
STEP_BYTES = 2 * CHUNK_BYTES
"""The terms that one `mma` takes."""
_LINE_CHUNKS = 8
"""The chunks that cover all the banks once."""
_MIN_COPY_BYTES = 4

Squares = dict[tuple[int, int], Local]
"""16 positions by one step of terms: a register for each half of the positions and of the terms."""


@dataclass(frozen=True)
class Source:
    """An operand, and how it can be read."""

    value: Expr
    side: Sequence[Var]
    """The axes of its rows or columns."""
    terms: Sequence[Var]
    along_terms: bool
    """Whether adjacent lanes and threads take adjacent terms, or else adjacent positions."""
    lanes: int

    @staticmethod
    def of(value: Expr, side: Sequence[Var], terms: Sequence[Var], target: Gpu) -> Source:
        along_terms = runs_along_terms(value, side[-1], terms[-1])
        if build.is_masked(value) and isinstance(inner := value.args[1], Load):
            if (terms if along_terms else side)[-1] not in value.args[0].free:
                value = load(inner.buffer, inner.offset, value.args[0] & inner.guard)
        value, side = merged(value, side)
        value, terms = merged(value, terms)
        axis = terms[-1] if along_terms else side[-1]
        most = CHUNK_BYTES // value.dtype.size
        lanes = whole_width(traverse.loads(value), axis, target, most, most)
        return Source(value, side, terms, along_terms, lanes)

    @property
    def copied_bytes(self) -> int:
        """The size of an asynchronous copy, or 0 if it must go through registers."""
        size = self.lanes * self.value.dtype.size
        return size if isinstance(self.value, Load) and size >= _MIN_COPY_BYTES else 0


@dataclass(frozen=True)
class Terms:
    """Those of one turn of the pipeline. All are zero unless they are `wanted`."""

    origin: Expr
    wanted: Expr


class MatrixPanel:
    """Several slots, each for a tile of `source` along `side` and `depth` terms."""

    def __init__(
        self, source: Source, side: TileRange, depth: int, slots: int, thread_block: ThreadBlock
    ) -> None:
        self.source, self.dtype = source, source.value.dtype
        self._side, self._depth = replace(side, axes=source.side), depth
        self._count = product(axis.extent for axis in source.terms)
        self._thread_in_warp = thread_block.thread % WARP
        self._chunk = CHUNK_BYTES // self.dtype.size
        self._pitch = depth if source.along_terms else side.size
        self._slot_size = side.size * depth
        self._buffer = thread_block.scratch("panel", self.dtype, slots * self._slot_size)
        self._lane = Lane(min(source.lanes, self._slot_size // thread_block.size))
        self._places = share_of_tile(side.size, depth, source.along_terms, self._lane, thread_block)
        self._registers = [Local("next", self.dtype, self._lane) for _ in self._places]
        # `ldmatrix` transposes only pairs of bytes, which then stand for two adjacent positions.
        self.interleaves = self.dtype.size == 1 and not source.along_terms
        """Whether the halves of `Squares` are the even and the odd positions."""

    def _offset(self, slot: Expr, position: Expr, term: Expr) -> Expr:
        row, column = (position, term) if self.source.along_terms else (term, position)
        in_square = row // 4 % 4 * 2 + row % 2 if self.interleaves else row
        chunks = min(_LINE_CHUNKS, self._pitch // self._chunk)
        key = in_square // (_LINE_CHUNKS // chunks) % chunks
        # Counting in vectors lets the algebra see that each is aligned.
        width = self._lane.width
        shape = ZERO, const(chunks), const(self._chunk // width)
        line, chunk, vector = algebra.unravel(column // width, shape)
        # The remainder changes nothing, but gives the algebra the bounds.
        chunk = line * chunks + (chunk ^ key) % chunks
        return slot * self._slot_size + row * self._pitch + chunk * self._chunk + vector * width

    def has_none_of(self, terms: Terms) -> bool:
        """Whether they are known to lie past the end."""
        return terms.wanted & (terms.origin < self._count) is FALSE

    def _values(self, terms: Terms, lane: Expr) -> Iterator[Expr]:
        """This thread's vectors of a tile, at `lane`."""
        for place in self._places:
            yield tile_value(self.source, self._side, self._depth, terms, *place, self._lane, lane)

    def copy(self, terms: Terms, slot: Expr) -> Block:
        """Start this thread's share of the copies into `slot`."""
        block: Block = []
        size = const(self._lane.width * self.dtype.size)
        for place, first in zip(self._places, self._values(terms, ZERO)):
            offset = self._offset(slot, *place)
            if isinstance(first, Load):
                block.append(Collective("copy", (), (load(self._buffer, offset), first, size)))
            else:
                # A guard that never holds has left a zero.
                block.append(Store(self._buffer, offset + self._lane.value, first))
        return block

    def fetch(self, terms: Terms) -> Block:
        return [Assign(dict(zip(self._registers, self._values(terms, self._lane.value))))]

    def commit(self, slot: Expr) -> Block:
        return [
            Store(self._buffer, self._offset(slot, *place) + self._lane.value, register)
            for place, register in zip(self._places, self._registers)
        ]

    def load(self, squares: Squares, slot: Expr, position: Expr, step: int) -> Collective:
        """Each thread gives the address of one row of one square.

        The squares arrive in adjacent registers, in the order of their keys. An `mma` takes each
        operand from adjacent registers, so any other order than its own would cost moves.
        """
        late, odd, row = algebra.unravel(self._thread_in_warp, map(const, (2, 2, 8)))
        term: Expr = const(step * 2 * self._chunk)
        order = list(squares)
        if self.interleaves:
            # Of four adjacent terms, an even square has the first two and an odd one the others.
            op, order = "load_bytes_transposed", [(0, 0), (1, 0), (0, 1), (1, 1)]
            term += late * self._chunk + row // 2 * 4 + odd * 2 + row % 2
        else:
            position_half, term_half = (odd, late) if order[1] == (1, 0) else (late, odd)
            position, term = position + position_half * 8, term + term_half * self._chunk
            if self.source.along_terms:
                op, position = "load_matrices", position + row
            else:
                op, term = "load_matrices_transposed", term + row
        place = load(self._buffer, self._offset(slot, position, term))
        return Collective(op, tuple(squares[key] for key in order), (place,))


def tile_value(
    source: Source,
    side: TileRange,
    depth: int,
    terms: Terms,
    position: Expr,
    term: Expr,
    lane: Lane,
    at: Expr,
) -> Expr:
    """Element `at` of the vector that starts at `position` and `term` in a tile of `depth` terms.

    Terms past the end are guarded and not clamped, so that addresses advance by a constant.
    """
    count, first = product(axis.extent for axis in source.terms), terms.origin + term
    side_lane, term_lane = (Lane(1), lane)[:: 1 if source.along_terms else -1]
    inside = terms.wanted & ((terms.origin if count % depth is ZERO else first) < count)
    values, _ = ThreadMapping(source.terms, term_lane).at(first // term_lane.width)
    values |= side.at(position, side_lane)[0]
    values = {axis: rewrite.substitute(e, {lane: at}) for axis, e in values.items()}
    return placed_at(guarded(source.value, inside, frozenset(source.terms)), values)


def merged(value: Expr, axes: Sequence[Var]) -> tuple[Expr, Sequence[Var]]:
    """If `value` is a load, one axis takes the place of the last few that are contiguous in it."""
    if len(axes) < 2 or not isinstance(value, Load) or not value.guard.free.isdisjoint(axes[-2:]):
        return value, axes
    *others, outer, inner = axes
    down, across = (algebra.linear(value.offset, axis) for axis in (outer, inner))
    if not down or not across or across[0].free or down[0] is not across[0] * inner.extent:
        return value, axes
    both = Var(inner.name, outer.extent * inner.extent)
    return merged(rewrite.substitute(value, {outer: ZERO, inner: both.value}), [*others, both])


def new_squares(is_lhs: bool) -> Squares:
    """Registers, in the order in which `mma` takes them."""
    order = [(b, a) if is_lhs else (a, b) for a in (0, 1) for b in (0, 1)]
    return {key: Local("terms", U32, Lane(1)) for key in order}


def guarded(operand: Expr, inside: Expr, axes: frozenset[Var]) -> Expr:
    """`operand` where `inside` holds. Elsewhere it is zero, and loads nothing along `axes`."""

    def guard(e: Expr) -> Expr | None:
        if isinstance(e, Load) and not e.free.isdisjoint(axes):
            return load(e.buffer, e.offset, inside & e.guard)
        return None

    value = rewrite.transform(operand, guard)
    if isinstance(value, Load):
        return load(value.buffer, value.offset, build.all_of([inside, value.guard]))
    return build.where(inside, value)


def placed_at(operand: Expr, values: Mapping[Var, Expr]) -> Expr:
    """Substitutes `values`. Axes that are contiguous with each other then need no division."""

    def recombined(e: Expr) -> Expr | None:
        return load(e.buffer, algebra.recombine(e.offset), e.guard) if isinstance(e, Load) else None

    return rewrite.transform(rewrite.substitute(operand, values), recombined)
