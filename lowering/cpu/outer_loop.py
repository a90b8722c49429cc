"""Reductions with the vector along a kept axis: one register tile, for any body and reducer.

The tile has several vectors of columns, and several rows if an operand is the same for all of
them. Matrix products, convolutions and max-plus products differ only in their operands.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from einsmith.frontend.ir import reducers
from einsmith.frontend.ir.nodes import ONE, TRUE, ZERO, Expr, Var
from einsmith.lowering import cost
from einsmith.lowering.contraction import Contraction
from einsmith.lowering.cpu import pack, prefetch, summation
from einsmith.lowering.cpu.core import Core
from einsmith.lowering.loop_ir import loops
from einsmith.lowering.loop_ir.loops import Block, For, Lane, Load, Store
from einsmith.lowering.nests import accumulate, vectors
from einsmith.lowering.nests.accumulate import Accumulator, Term
from einsmith.lowering.nests.nest import Nest, Result, block_sizes, flattened, in_blocks, joined
from einsmith.lowering.nests.vectors import Place

_PACKED_TERMS = 256
_STREAMED_TERMS = 16
"""Without packing each term is a stream of its own, and the prefetcher follows only so many."""
_PACKED_ROWS = 96
_MIN_REUSE = 12
_MIN_RUN_LENGTH = 16
_LATENCY = 4
_MAX_ROWS = 12
_MAX_TILE_CYCLES = 48
_SHORT_STEP_CYCLES = 7
"""In a step up to this long, as with 16 registers, counting the loop takes a noticeable share."""


@dataclass(frozen=True)
class OuterLoopVectorized:
    cycles: float
    """For one term."""
    column: Var | None
    row: Var | None
    width: int
    vectors: int
    rows: int
    packs: bool
    beside: Var | None = None
    """An axis that packing joins to the columns, which would not fill the tile alone."""
    unroll_factor: int = 1
    """How many terms to take between two branches."""

    def loops(self, nest: Nest, core: Core) -> Block:
        limit = _PACKED_TERMS if self.packs or not self._streams(nest, core) else _STREAMED_TERMS
        depth = summation.reduction_blocks(nest, limit)
        build = self._packed if self.packs else self._streamed
        along = [axis for axis in (self.beside, self.column) if axis]
        return summation.accurately(nest, depth, core, lambda n: build(n, depth, core), along)

    def _streams(self, nest: Nest, core: Core) -> bool:
        """Whether a tile takes a little from each of many rows that are not in cache."""
        if self.column is None or cost.length(self.column) <= self.vectors * self.width:
            return False
        return 4 * cost.points([self.column, *nest.reduced]) > 2 * core.target.l1_bytes

    def _within(self, axes: dict[Var, Var]) -> OuterLoopVectorized:
        """This plan for a block, whose `axes` replace some of the nest's."""
        own = self.column, self.row, self.beside
        column, row, beside = (axes.get(axis, axis) if axis else None for axis in own)
        return replace(self, column=column, row=row, beside=beside)

    def _streamed(self, nest: Nest, depth: dict[Var, int], core: Core) -> Block:
        outer = [axis for axis in nest.kept if axis not in (self.column, self.row)]
        inside = in_blocks(nest.without(outer), depth, lambda block, _: self._tiles(block, [], []))
        return loops.loops(outer, inside)

    def _packed(self, nest: Nest, depth: dict[Var, int], core: Core) -> Block:
        assert self.column and self.row
        lhs = pack.reused(nest, self.row, self.column)
        rhs = pack.reused(nest, self.column, self.row)
        others = [axis for axis in nest.kept if axis not in (self.column, self.row)]
        in_rhs = [axis for axis in others if any(axis in e.free for e in rhs)]
        batch = [axis for axis in in_rhs if any(axis in e.free for e in lhs)]
        columns = [*(axis for axis in in_rhs if axis not in batch), self.column]
        terms = (
            min(cost.points(nest.reduced), _PACKED_TERMS) if depth else cost.points(nest.reduced)
        )
        room = core.target.l2_bytes // 2 // (terms * sum(e.dtype.size for e in rhs))
        tile = self.vectors * self.width
        if self.beside:
            columns = [*(a for a in columns[:-1] if a is not self.beside), self.beside]
            length = cost.length(self.column)
            room, tile = max(1, room // length), tile // math.gcd(tile, length)
            tile = tile if tile <= room else 1
        sizes = block_sizes(columns, room, tile) | depth

        packing: Block = []
        if early := not (batch or self.beside) and pack.lasts(nest, rhs, core):
            packing, nest = pack.panels(nest, rhs, self.column, tile, core)
            packing = core.once(packing)

        def panel_block(block: Nest, axes: dict[Var, Var]) -> Block:
            plan = self._within(axes)
            return plan._row_blocks(block, core) if early else plan._panel_block(block, core)

        return packing + loops.loops(batch, in_blocks(nest.without(batch), sizes, panel_block))

    def _panel_block(self, nest: Nest, core: Core) -> Block:
        assert self.column and self.row
        rhs = pack.reused(nest, self.column, self.row)
        if self.beside not in nest.kept:
            packing, nest = pack.panels(nest, rhs, self.column, self.vectors * self.width, core)
            return packing + self._row_blocks(nest, core)
        assert self.beside
        packing, nest = pack.rows(nest, rhs, (self.beside, self.column), core)
        both = joined(nest, self.beside, self.column)
        assert both
        (column,) = set(both.kept) - set(nest.kept)
        return packing + replace(self, column=column)._row_blocks(both, core)

    def _row_blocks(self, nest: Nest, core: Core) -> Block:
        assert self.column and self.row
        rhs = pack.reused(nest, self.column, self.row)
        columns = [a for a in nest.kept if a is not self.column and any(a in e.free for e in rhs)]
        rows = [axis for axis in nest.kept if axis not in (*columns, self.column, self.row)]

        def awkward(nest: Nest, plan: OuterLoopVectorized) -> list[Expr]:
            assert plan.column and plan.row
            found = pack.reused(nest, plan.row, plan.column)
            return [e for e in found if _needs_packing(e, nest, core)]

        def row_block(block: Nest, axes: dict[Var, Var]) -> Block:
            plan = self._within(axes)
            packing, block = pack.rows(block, awkward(block, plan), block.reduced, core)
            outer = [axis for axis in block.kept if axis not in (*columns, plan.column, plan.row)]
            return packing + plan._tiles(flattened(block, kept=False), outer, columns)

        sizes = (
            block_sizes([*rows, self.row], _PACKED_ROWS, self.rows) if awkward(nest, self) else {}
        )
        return in_blocks(nest, sizes, row_block)

    def _unrolled(self, loop: For) -> For:
        return loop if loop.unrolled else replace(loop, unroll_factor=self.unroll_factor)

    def _tiles(self, nest: Nest, outer: Sequence[Var], inner: Sequence[Var]) -> Block:
        """Loop over `outer`, the rows, `inner` and the columns."""
        lane = Lane(self.width)
        row, column = (
            axis if axis and axis.extent is not ONE else None for axis in (self.row, self.column)
        )

        strides = prefetch.far_terms(nest, self.vectors * self.width)

        def tile(rows: Sequence[Place], columns: Sequence[Place]) -> Block:
            terms, inside = [], []
            for r in rows:
                for c in columns:
                    values = {axis: p.at for axis, p in ((row, r), (column, c)) if axis}
                    terms += [accumulate.term(x, nest, values, c.inside) for x in nest.results]
                    inside += [r.inside & c.inside] * len(nest.results)
            sums = [Accumulator(term.result, lane, nest.ragged) for term in terms]

            def step(terms: Sequence[Term]) -> Block:
                fetches = prefetch.later_terms((t.result.store.value for t in terms), strides)
                return [*fetches, accumulate.step([(a, t.result) for a, t in zip(sums, terms)])]

            block = accumulate.reduction_loops(terms, nest.reduced, [], step)
            if (len(rows), len(columns)) == (self.rows, self.vectors):
                block = [loops.in_innermost(statement, self._unrolled) for statement in block]
            return [
                accumulate.start(sums),
                *block,
                *(term.store(a.lanes(), mask) for term, a, mask in zip(terms, sums, inside)),
            ]

        def strip(rows: Sequence[Place]) -> Block:
            if column is None:
                return tile(rows, [Place(ZERO)])
            return loops.loops(
                inner, vectors.sweep(column.extent, lane, self.vectors, lambda c: tile(rows, c))
            )

        return loops.loops(
            outer, vectors.rows(row.extent, self.rows, strip) if row else strip([Place(ZERO)])
        )


def _needs_packing(operand: Expr, nest: Nest, core: Core) -> bool:
    """Whether an operand that is broadcast is too dear to evaluate, or too scattered, in place."""
    if not isinstance(operand, Load) or operand.guard is not TRUE:
        return True
    steps = [vectors.stride(operand.offset, axis) for axis in nest.reduced if axis in operand.free]
    step = min(abs(step or 0) for step in steps) * operand.dtype.size
    # The rows of a tile are in cache, and an odd number of lines apart.
    if None in steps or (step > 512 and not (operand.buffer in core.private and step % 128)):
        return True
    # Packed, the terms run in one loop.
    alone = Nest((), nest.reduced, (Result(Store(operand.buffer, ZERO, operand)),))
    terms = flattened(alone).reduced
    return len(terms) > 1 and cost.length(terms[-1]) < _MIN_RUN_LENGTH


def options(nest: Nest, most: int, core: Core) -> Iterator[OuterLoopVectorized]:
    # Lanes and rows that run for different lengths would all wait for the longest.
    uneven = {axis for r in nest.results for axis in r.guard.free} if nest.ragged else set()
    candidates = [axis for axis in reversed(nest.kept) if axis not in uneven]
    for column in (*candidates, None):
        yield from _Model(nest, column, None, most, core).options()
        for row in candidates if column else ():
            if column and row is not column and pack.reused(nest, column, row):
                yield from _Model(nest, column, row, most, core).options()


class _Model:
    """The costs of the tiles over two axes."""

    def __init__(
        self, nest: Nest, column: Var | None, row: Var | None, most: int, core: Core
    ) -> None:
        self.nest, self.column, self.row, self.target = nest, column, row, core.target
        self.width = width = vectors.width_for(column, most)
        self.packs, self.overhead = False, 0.0
        self.beside: Var | None = None
        self.columns = cost.length(column) if column else 1
        rhs: list[Expr] = []
        lhs: list[Expr] = []
        if column and row:
            rhs, lhs = pack.reused(nest, column, row), pack.reused(nest, row, column)
            once = pack.lasts(nest, rhs, core)
            reuse = self._reuse(rhs) * (_MIN_REUSE if once else 1)
            scattered = vectors.load_cycles(loops.loads(*rhs), column, width) > 2 * len(
                loops.loads(*rhs)
            )
            self.packs = not nest.ragged and reuse >= (2 if scattered else _MIN_REUSE)
            if self.packs and self.columns % (4 * most) and self.columns < 16 * most:
                self.beside = pack.continuing(nest, column, rhs)
            if self.beside:
                self.width, self.columns = most, self.columns * cost.length(self.beside)
        roots = [e for r in nest.results for e in (r.store.value, r.guard)]
        self.arithmetic = cost.arithmetic(*roots) - cost.arithmetic(*rhs, *lhs)
        for result in nest.results:
            fused = Contraction.plain(result.reducer, nest.reduced, result.store.value)
            self.arithmetic += (
                0 if fused else cost.OPERATION * (1 if result.reducer is reducers.SUM else 3)
            )
            self.arithmetic += cost.OPERATION * (result.guard is not TRUE)
        own = [x for x in loops.loads(*roots) if x not in loops.loads(*rhs, *lhs)]
        self.each = vectors.load_cycles(own, column, width)
        self.per_column = self.per_row = 0.0
        if self.packs:
            self.per_column, self.per_row = cost.OPERATION * len(rhs), cost.OPERATION * len(lhs)
            self.overhead += sum(self._packing(e, column) for e in rhs) / reuse
            awkward = [e for e in lhs if _needs_packing(e, nest, core)]
            self.overhead += sum(self._packing(e, nest.reduced[-1]) for e in awkward) / self._reuse(
                lhs
            )
        elif column and row:
            self.per_column = cost.arithmetic(*rhs) + vectors.load_cycles(
                loops.loads(*rhs), column, width
            )
            self.per_row = cost.arithmetic(*lhs) + cost.OPERATION * len(loops.loads(*lhs))
        stores = sum(
            vectors.access_cycles(r.store.offset, column, width, True) for r in nest.results
        )
        terms = min(_PACKED_TERMS, cost.points(nest.reduced))
        self.overhead += (1 + stores) * vectors.per_element(column, width) / terms

    def _reuse(self, operands: Sequence[Expr]) -> int:
        return cost.points(a for a in self.nest.kept if not any(a in e.free for e in operands))

    def _packing(self, operand: Expr, along: Var | None) -> float:
        """Cycles for an element."""
        loads = loops.loads(operand)
        axes = [a for a in (*self.nest.kept, *self.nest.reduced) if a in operand.free]
        width = self.width
        options = [
            (
                vectors.load_cycles(loads, axis, width)
                + cost.arithmetic(operand)
                + (2 if axis is along else 5)
            )
            * vectors.per_element(axis, width)
            for axis in axes
        ]
        return min(options)

    def _step(self, rows: int, count: int) -> float:
        loads = count * self.per_column + rows * self.per_row + rows * count * self.each
        return max(rows * count * self.arithmetic, loads, _LATENCY) + 0.1 * loads

    def options(self) -> Iterator[OuterLoopVectorized]:
        columns = self.columns
        height = cost.length(self.row) if self.row else 1
        each = sum(map(accumulate.registers, self.nest.results))
        spare = 1 if self.arithmetic <= cost.OPERATION else 3
        total = -(-columns // self.width)
        for count in range(1, min(4, total) + 1):
            fit = (self.target.registers - count - spare) // (count * each)
            small = int(_MAX_TILE_CYCLES / (count * max(self.arithmetic, cost.OPERATION)))
            most = min(fit, small, _MAX_ROWS, height)
            for rows in range(max(1, most - 2), max(most, count == 1) + 1):
                cycles = sum(
                    times * repeats * self._step(r, c)
                    for r, times in _pieces(height, rows)
                    for c, repeats in _pieces(total, count)
                )
                cycles = cycles / (height * columns) + self.overhead
                short = self.packs and rows * count * self.arithmetic <= _SHORT_STEP_CYCLES
                shape = self.column, self.row, self.width, count, rows
                yield OuterLoopVectorized(
                    cycles, *shape, self.packs, self.beside, 4 if short else 1
                )


def _pieces(total: int, size: int) -> list[tuple[int, int]]:
    """The sizes of the tiles that cover `total`, and how many there are of each."""
    return [(size, total // size), (total % size, int(total % size > 0))]
