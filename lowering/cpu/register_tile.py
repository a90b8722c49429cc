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

from einsmith.frontend.ir.nodes import ONE, ZERO, Var
from einsmith.lowering.cpu import prefetch
from einsmith.lowering.loop_ir import loops
from einsmith.lowering.loop_ir.loops import Block, Buffer, For, Lane
from einsmith.lowering.nests import accumulate, vectors
from einsmith.lowering.nests.accumulate import Accumulator, Term
from einsmith.lowering.nests.nest import Nest
from einsmith.lowering.nests.vectors import Place


@dataclass(frozen=True)
class RegisterTile:
    """`rows` values of the axis `row`, by `vectors` vectors of `width` lanes along `column`."""

    row: Var | None
    column: Var | None
    rows: int
    vectors: int
    width: int
    unroll_factor: int

    def loops(self, nest: Nest, outer: Sequence[Var] = (), inner: Sequence[Var] = ()) -> Block:
        """Covers `nest` with tiles. The loops run over `outer`, the rows, `inner`, the columns."""
        lane = Lane(self.width)
        row, column = _unless_single(self.row), _unless_single(self.column)
        tile = replace(self, row=row, column=column)
        strides = prefetch.distant_term_strides(nest, self.vectors * self.width)

        def strip(rows: Sequence[Place]) -> Block:
            def one_tile(columns: Sequence[Place]) -> Block:
                return tile._reduction(nest, rows, columns, lane, strides)

            if column is None:
                return one_tile([Place(ZERO)])
            return loops.loops(inner, vectors.sweep(column.extent, lane, self.vectors, one_tile))

        strips = vectors.row_groups(row.extent, self.rows, strip) if row else strip([Place(ZERO)])
        return loops.loops(outer, strips)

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

        def step(terms: Sequence[Term]) -> Block:
            results = [term.result for term in terms]
            fetches = prefetch.for_later_terms((r.store.value for r in results), prefetched)
            return [*fetches, accumulate.step(list(zip(accumulators, results)))]

        block = accumulate.reduction_loops(terms, nest.reduced, [], step)
        if (len(rows), len(columns)) == (self.rows, self.vectors):
            block = [loops.in_innermost(statement, self._unrolled) for statement in block]
        return [
            accumulate.start(accumulators),
            *block,
            *(term.store(a.lanes(), mask) for term, a, mask in zip(terms, accumulators, masks)),
        ]

    def _unrolled(self, loop: For) -> For:
        return loop if loop.unrolled else replace(loop, unroll_factor=self.unroll_factor)


def _unless_single(axis: Var | None) -> Var | None:
    """A block may leave an axis one value, and the nest then no longer has it."""
    return axis if axis and axis.extent is not ONE else None
