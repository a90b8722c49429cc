"""The register tile of outer-loop vectorisation, which BLIS calls the micro-kernel.

A tile is some rows by some vectors of columns of the result, and stays in accumulators while the
reduction runs. Two rows by one vector of `y[i, j] = sum[k](a[i, k] * b[k, j])` are:

    sum = 0
    sum.1 = 0
    for k < 16 {
      sum = (a[k + step * 32] * b[k * 4 + lane4]) + sum
      sum.1 = (a[k + step * 32 + 16] * b[k * 4 + lane4]) + sum.1
    }
    y[lane4 + step * 8] = sum
    y[lane4 + step * 8 + 4] = sum.1

Nothing here looks for operands. Each accumulator gets a copy of the whole term, and as equal
expressions are one node, the rows share the load of `b`.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from einsmith.frontend.ir import algebra
from einsmith.frontend.ir.nodes import ONE, ZERO, Const, Expr, Var
from einsmith.lowering import cost
from einsmith.lowering.cpu import prefetch
from einsmith.lowering.cpu.next_block import NextBlock
from einsmith.lowering.loop_ir import loops, traverse
from einsmith.lowering.loop_ir.loops import Block, Buffer, For, Lane
from einsmith.lowering.nests import accumulate, vectors
from einsmith.lowering.nests.accumulate import Accumulator, Term
from einsmith.lowering.nests.nest import Nest
from einsmith.lowering.nests.vectors import Place

MAX_ROWS = 12
"""Each row may need a pointer of its own, and there are few registers for those."""


@dataclass(frozen=True)
class RegisterTile:
    """`rows` values of the axis `row`, by `vectors` vectors of `width` lanes along `column`."""

    row: Var | None
    column: Var | None
    rows: int
    vectors: int
    width: int
    unroll_factor: int
    packed: bool = False
    """Whether the rhs is packed, so that a second pass over the rows finds it in cache."""
    next_block: NextBlock | None = None
    spare_rows: bool = False
    """Whether a tile may load rows past the end. They then lie a constant apart, at one pointer."""

    def loops(self, nest: Nest, outer: Sequence[Var] = (), inner: Sequence[Var] = ()) -> Block:
        """Covers `nest` with tiles. The loops run over `outer`, the rows, `inner`, the columns."""
        tile = replace(self, row=_unless_single(self.row), column=_unless_single(self.column))
        strides = prefetch.distant_term_strides(nest, self.vectors * self.width)
        extent, span = tile.column.extent if tile.column else ONE, self.vectors * self.width
        rest = extent % span
        singles = rest.bounds[1] <= self.width or not isinstance(rest, Const)
        tall = min(self.rows * self.vectors, MAX_ROWS, cost.length(tile.row) if tile.row else 1)
        if rest is ZERO or not (tile.column and singles and self.packed and tall > self.rows):
            return loops.loops(outer, tile._strips(nest, inner, ZERO, extent, strides))
        # The columns past the last whole tile go a vector at a time. A taller tile then has enough
        # accumulators to hide their latency.
        whole = extent // span * span
        edge = replace(tile, rows=tall, vectors=1, unroll_factor=1, next_block=None)
        block = tile._strips(nest, inner, ZERO, whole, strides)
        block += loops.when(rest > 0, edge._strips(nest, inner, whole, rest, strides))
        return loops.loops(outer, block)

    def _strips(
        self,
        nest: Nest,
        inner: Sequence[Var],
        start: Expr,
        extent: Expr,
        prefetched: Mapping[Buffer, int],
    ) -> Block:
        """Covers all rows, and so many columns from `start` on."""
        lane = Lane(self.width)

        def strip(rows: Sequence[Place]) -> Block:
            def one_tile(columns: Sequence[Place]) -> Block:
                columns = [Place(start + at, inside) for at, inside in columns]
                return self._reduction(nest, rows, columns, lane, prefetched)

            if self.column is None:
                return one_tile([Place(ZERO)])
            return loops.loops(inner, vectors.sweep(extent, lane, self.vectors, one_tile))

        if self.row is None:
            return strip([Place(ZERO)])
        if not self.spare_rows:
            return vectors.row_groups(self.row.extent, self.rows, strip)
        step = Var("rows", algebra.ceildiv(self.row.extent, self.rows))
        rows = (step.value * self.rows + n for n in range(self.rows))
        return loops.loop(step, strip([Place(row, row < self.row.extent) for row in rows]))

    def _reduction(
        self,
        nest: Nest,
        rows: Sequence[Place],
        columns: Sequence[Place],
        lane: Lane,
        prefetched: Mapping[Buffer, int],
    ) -> Block:
        """One tile, which at an edge may have fewer `rows` and `columns` than a full one."""
        terms, masks = [], []
        for row in rows:
            for column in columns:
                places = (self.row, row), (self.column, column)
                values = {axis: place.at for axis, place in places if axis}
                terms += [accumulate.term(r, nest, values, column.inside) for r in nest.results]
                masks += [row.inside & column.inside] * len(nest.results)
        accumulators = [Accumulator(term.result, lane, nest.ragged) for term in terms]

        is_whole = (len(rows), len(columns)) == (self.rows, self.vectors)
        ahead = self._for_next_block(nest, rows[0], columns[0], lane) if is_whole else []

        def step(terms: Sequence[Term]) -> Block:
            results = [term.result for term in terms]
            fetches = prefetch.for_later_terms((r.store.value for r in results), prefetched)
            return [*ahead, *fetches, accumulate.step(list(zip(accumulators, results)))]

        block = accumulate.reduction_loops(terms, nest.reduced, [], step)
        if is_whole:
            block = [traverse.in_innermost(statement, self._unrolled) for statement in block]
        return [
            accumulate.start(accumulators),
            *block,
            *(term.store(a.lanes(), mask) for term, a, mask in zip(terms, accumulators, masks)),
        ]

    def _for_next_block(self, nest: Nest, top: Place, left: Place, lane: Lane) -> Block:
        """The prefetches in each step of the tile that starts at `top` and `left`."""
        if not (self.next_block and self.row and self.column):
            return []
        span = self.vectors * self.width
        down, across = cost.length(self.row) // self.rows, cost.length(self.column) // span
        number = top.at // self.rows * across + (left.at - lane.value) // span
        return self.next_block.fetches(number, max(1, down * across), nest.reduced[0])

    def _unrolled(self, loop: For) -> For:
        return loop if loop.unrolled else replace(loop, unroll_factor=self.unroll_factor)


def _unless_single(axis: Var | None) -> Var | None:
    """A block may leave an axis one value, and the nest then no longer has it."""
    return axis if axis and axis.extent is not ONE else None
