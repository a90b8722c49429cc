"""Outer-loop vectorisation: a reduction whose vectors lie along a kept axis, called the column.

Each lane reduces an element of its own, so nothing is combined across lanes. If part of the term
is the same along a second kept axis, the row, then several rows run at once and share that part.
`options` lists the ways to do this for a nest, and the `loops` of each builds it.

With packing, the loops are those of BLIS. For `y[i, j] = sum[k](a[i, k] * b[k, j])`:

    for each block of columns and of terms {         NC and KC, so that the panels fit in L2
      pack b into panels                             pack.py
      for each block of rows {                       MC; only if `a` is packed
        pack a into rows
        for each few rows, for each panel {          MR and NR
          reduce a tile of y in registers            register_tile.py
        }
      }
    }

Any term and any reducer will do. Matrix products, convolutions and max-plus products differ only
in their operands. `outer_loop_cost` rates the tiles.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from einsmith.frontend.ir import rewrite
from einsmith.frontend.ir.nodes import Const, Expr, Var, const
from einsmith.lowering import cost
from einsmith.lowering.cpu import pack, summation, words
from einsmith.lowering.cpu.core import Core
from einsmith.lowering.cpu.next_block import NextBlock
from einsmith.lowering.cpu.outer_loop_cost import Packing, TileModel
from einsmith.lowering.cpu.register_tile import MAX_ROWS, RegisterTile
from einsmith.lowering.loop_ir import loops
from einsmith.lowering.loop_ir.loops import Block
from einsmith.lowering.nests import vectors
from einsmith.lowering.nests.nest import Nest, block_sizes, flattened, fuse_axes, in_blocks

_PACKED_TERMS = 256
"""The terms in one block of the reduction: BLIS's KC."""
_STREAMED_TERMS = 16
"""Without packing each term is a stream of its own, and the prefetcher follows only so many."""
_PACKED_ROWS = 96
"""The rows of the lhs that are packed at once: BLIS's MC."""
_MIN_REUSE = 12
"""How often each element of a dense rhs must be loaded for packing it to pay."""


@dataclass(frozen=True)
class OuterLoopVectorized:
    """One way to run a nest: tiles of `rows` rows by `vectors` vectors of `width` lanes."""

    cycles: float
    """For one term."""
    column: Var | None
    """The axis of the vectors. Without one the code is scalar."""
    row: Var | None
    width: int
    vectors: int
    rows: int
    packs: bool
    """Whether the rhs is packed. The lhs then is too, if it cannot be used in place."""
    fused_with: Var | None = None
    """An axis that packing fuses with the columns, which would not fill the tile alone."""
    unroll_factor: int = 1
    """How many terms to take between two branches."""
    next_block: NextBlock | None = None
    """What its tiles prefetch. It is set for one block."""

    def loops(self, nest: Nest, core: Core) -> Block:
        streams = not self.packs and self._streams_from_memory(nest, core)
        limit = _STREAMED_TERMS if streams else _PACKED_TERMS
        # Where the last axis is cut, blocks of whole vectors pack without masks.
        is_cut = self.packs and cost.length(nest.reduced[-1]) > limit >= self.width
        depth = summation.reduction_blocks(nest, limit, self.width if is_cut else 1)
        build = self._packed if self.packs else self._in_place
        along = [axis for axis in (self.fused_with, self.column) if axis]
        return summation.with_scratch_totals(
            nest, depth, core, lambda whole: build(whole, depth, core), along, self.packs
        )

    @property
    def _tile(self) -> RegisterTile:
        shape = self.rows, self.vectors, self.width
        packing = self.packs, self.next_block
        return RegisterTile(self.row, self.column, *shape, self.unroll_factor, *packing)

    def _lhs(self, nest: Nest) -> list[Expr]:
        assert self.row and self.column
        return pack.lhs_of(nest, self.row, self.column)

    def _rhs(self, nest: Nest) -> list[Expr]:
        assert self.row and self.column
        return pack.rhs_of(nest, self.row, self.column)

    def _for_block(self, axes: Mapping[Var, Var]) -> OuterLoopVectorized:
        """This option for a block, whose `axes` replace some of the nest's."""
        own = self.column, self.row, self.fused_with
        column, row, fused_with = (axes.get(axis, axis) if axis else None for axis in own)
        return replace(self, column=column, row=row, fused_with=fused_with)

    def _streams_from_memory(self, nest: Nest, core: Core) -> bool:
        """Whether a tile takes a little from each of many rows of an rhs that is not in cache."""
        if self.column is None or cost.length(self.column) <= self.vectors * self.width:
            return False
        rhs_bytes = 4 * cost.points([self.column, *nest.reduced])
        return rhs_bytes > 2 * core.target.l1_bytes

    def _in_place(self, nest: Nest, depth: dict[Var, int], core: Core) -> Block:
        """The loops without packing. `depth` has the block size of each reduced axis."""
        outer = [axis for axis in nest.kept if axis not in (self.column, self.row)]
        inside = in_blocks(nest.without(outer), depth, lambda block, _: self._tile.loops(block))
        return loops.loops(outer, inside)

    def _packed(self, nest: Nest, depth: dict[Var, int], core: Core) -> Block:
        """The loops over batch axes, which both operands have, and over blocks of the rhs."""
        assert self.column
        lhs, rhs = self._lhs(nest), self._rhs(nest)
        others = [axis for axis in nest.kept if axis not in (self.column, self.row)]
        batch = pack.axes_in(lhs, pack.axes_in(rhs, others))
        outer_columns = [axis for axis in pack.axes_in(rhs, others) if axis not in batch]
        sizes = self._column_blocks(nest, rhs, outer_columns, bool(depth), core) | depth

        # Weights that every tile or every step of a scan shares are packed whole, and only once.
        hoisted = not (batch or self.fused_with) and pack.can_hoist(nest, rhs, core)
        packing: Block = []
        if hoisted:
            packing, nest = pack.as_panels(nest, rhs, self.column, self.vectors * self.width, core)
            packing = core.hoist(packing)

        def rhs_block(block: Nest, axes: dict[Var, Var]) -> Block:
            option = self._for_block(axes)
            return option._row_blocks(block, core) if hoisted else option._pack_rhs(block, core)

        return packing + loops.loops(batch, in_blocks(nest.without(batch), sizes, rhs_block))

    def _column_blocks(
        self, nest: Nest, rhs: list[Expr], outer_columns: list[Var], blocked: bool, core: Core
    ) -> dict[Var, int]:
        """Block sizes with which the packed rhs fills half of L2, in whole tiles: BLIS's NC."""
        assert self.column
        terms = cost.points(nest.reduced)
        if blocked:
            terms = min(terms, _PACKED_TERMS)
        columns = core.target.l2_bytes // 2 // (terms * sum(e.dtype.size for e in rhs))
        tile = self.vectors * self.width
        if not self.fused_with:
            return block_sizes([*outer_columns, self.column], columns, tile)
        # The column axis stays whole, so both numbers are now counted in values of `fused_with`.
        length = cost.length(self.column)
        limit, multiple = max(1, columns // length), tile // math.gcd(tile, length)
        axes = [*(axis for axis in outer_columns if axis is not self.fused_with), self.fused_with]
        return block_sizes(axes, limit, multiple if multiple <= limit else 1)

    def _pack_rhs(self, nest: Nest, core: Core) -> Block:
        """Packs one block of the rhs, and runs all rows over it."""
        assert self.column
        rhs = self._rhs(nest)
        if self.fused_with not in nest.kept:
            # A step that is short enough to unroll has no time for more loads.
            ahead = NextBlock.of(nest, rhs, self.column, core) if self.unroll_factor == 1 else None
            packing, nest = pack.as_panels(nest, rhs, self.column, self.vectors * self.width, core)
            return packing + replace(self, next_block=ahead)._row_blocks(nest, core)
        assert self.fused_with
        packing, nest = pack.as_rows(nest, rhs, (self.fused_with, self.column), core)
        fused = fuse_axes(nest, self.fused_with, self.column)
        assert fused
        (column,) = set(fused.kept) - set(nest.kept)
        return packing + replace(self, column=column)._row_blocks(fused, core)

    def _row_blocks(self, nest: Nest, core: Core) -> Block:
        """Runs all rows over an rhs that is packed, in blocks if some of the lhs must be too."""
        assert self.row
        others = [axis for axis in nest.kept if axis not in (self.column, self.row)]
        outer_columns = pack.axes_in(self._rhs(nest), others)
        outer_rows = [axis for axis in others if axis not in outer_columns]

        def row_block(block: Nest, axes: dict[Var, Var]) -> Block:
            option = self._for_block(axes)
            lhs = option._lhs_to_pack(block, core)
            assert option.row
            spare = {}
            if not isinstance(option.row.extent, Const) and _hold_all_of(lhs, option.row, block):
                spare[option.row] = max(self.rows, MAX_ROWS)
            tile = replace(option._tile, spare_rows=bool(spare))
            packing, block = pack.as_rows(block, lhs, block.reduced, core, spare)
            outer = [a for a in block.kept if a not in (*outer_columns, option.column, option.row)]
            return packing + tile.loops(flattened(block, kept=False), outer, outer_columns)

        sizes = {}
        if self._lhs_to_pack(nest, core):
            sizes = block_sizes([*outer_rows, self.row], _PACKED_ROWS, self.rows)
        return in_blocks(nest, sizes, row_block)

    def _lhs_to_pack(self, nest: Nest, core: Core) -> list[Expr]:
        return [e for e in self._lhs(nest) if pack.lhs_needs_packing(e, nest, core)]


def _hold_all_of(operands: list[Expr], axis: Var, nest: Nest) -> bool:
    """Whether the terms of `nest` depend on `axis` through `operands` alone."""
    blanks: dict[Expr, Expr] = {e: const(1, e.dtype) for e in operands}
    roots = (e for r in nest.results for e in (r.store.value, r.guard, r.position, r.support))
    return all(axis not in rewrite.replace(e, blanks).free for e in roots)


def options(nest: Nest, max_width: int, core: Core) -> Iterator[OuterLoopVectorized]:
    """The tiles worth rating, for every choice of a column and a row. There is always one."""
    # Lanes and rows that run for different lengths would all wait for the longest.
    uneven = {axis for r in nest.results for axis in r.guard.free} if nest.ragged else set()
    candidates = [axis for axis in reversed(nest.kept) if axis not in uneven]
    for column in candidates:
        yield from _options_along(nest, column, None, max_width, core)
        for row in candidates:
            if row is not column and pack.rhs_of(nest, row, column):
                yield from _options_along(nest, column, row, max_width, core)
    yield from _options_along(nest, None, None, max_width, core)


def _options_along(
    nest: Nest, column: Var | None, row: Var | None, max_width: int, core: Core
) -> Iterator[OuterLoopVectorized]:
    operands, packing = pack.Operands([], []), None
    if column and row:
        operands = pack.Operands(pack.lhs_of(nest, row, column), pack.rhs_of(nest, row, column))
        packing = _packing(nest, column, operands.rhs, max_width, core)
    depth = min(_PACKED_TERMS, cost.points(nest.reduced))
    model = TileModel(nest, core, column, row, max_width, operands, packing, depth)
    for rows, count in model.shapes():
        yield OuterLoopVectorized(
            model.cycles(rows, count),
            column,
            row,
            model.width,
            vectors=count,
            rows=rows,
            packs=packing is not None,
            fused_with=packing.fused_with if packing else None,
            unroll_factor=model.unroll_factor(rows, count),
        )


def _packing(
    nest: Nest, column: Var, rhs: list[Expr], max_width: int, core: Core
) -> Packing | None:
    """How to pack `rhs`, if it is reused enough. One that needs gathers pays from two uses on."""
    if nest.ragged:
        return None
    reuse = pack.reuse(nest, rhs) * (_MIN_REUSE if pack.can_hoist(nest, rhs, core) else 1)
    loads, width = words.loads(*rhs), vectors.width_for(column, max_width)
    scattered = words.load_cycles(loads, column, width) > 2 * len(loads)
    if reuse < (2 if scattered else _MIN_REUSE):
        return None
    # A short axis, such as the width of a 7 x 7 image, would leave many lanes of a tile unused.
    columns = cost.length(column)
    wasteful = columns % (4 * max_width) != 0 and columns < 16 * max_width
    return Packing(reuse, pack.fusable_with(nest, column, rhs) if wasteful else None)
