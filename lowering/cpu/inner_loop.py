"""Inner-loop vectorisation: a reduction whose vectors lie along a reduced axis.

Each lane takes a share of the terms, and a horizontal reduction combines the lanes at the end. This
suits dot products and row sums, whose terms are contiguous. `options` lists the ways to do it for a
nest, and the `loops` of each builds it. The sum of 32 elements, in vectors of 4, is:

    sum = 0; ...; sum.3 = 0
    for step < 2 {
      sum = x[lane4 + step * 16] + sum
      ...
      sum.3 = x[lane4 + step * 16 + 12] + sum.3
    }
    y[0] = reduce_add(((sum + sum.1) + sum.2) + sum.3)

If rows share a load, as those of a matrix-vector product share the vector, four run at once.
A product of few rows by many columns takes several of each, and so needs no packing.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from einsmith.frontend.ir import reducers
from einsmith.frontend.ir.nodes import TRUE, Expr, Var
from einsmith.lowering import cost
from einsmith.lowering.contraction import Contraction
from einsmith.lowering.cpu import summation, words
from einsmith.lowering.cpu.core import Core
from einsmith.lowering.loop_ir import loops
from einsmith.lowering.loop_ir.loops import Block, Dot, Lane
from einsmith.lowering.nests import accumulate, vectors
from einsmith.lowering.nests.accumulate import Accumulator, Term
from einsmith.lowering.nests.nest import Nest, in_blocks
from einsmith.lowering.nests.vectors import Place

_ACCUMULATORS = 4
"""So many independent accumulators hide the latency of an addition."""
_ROWS = 4
_TERMS_PER_LANE = 256
"""How many terms of a float sum one lane adds in a row, which limits its rounding error."""
_HORIZONTAL_CYCLES = 8
_LOOP_CYCLES = 2
_COLUMNS = {16: 2, 32: 4}
"""By the number of registers: how many values of a second axis a product takes at once."""
_HEAVY_CYCLES = 6
"""A term that takes longer hides the latency by itself, and needs only one accumulator."""

_Point = tuple[Mapping[Var, Expr], Expr]
"""The values of some kept axes, and whether they are in range."""


@dataclass(frozen=True)
class InnerLoopVectorized:
    """One way to run a nest: vectors of `width` lanes along the reduced `axis`."""

    cycles: float
    """For one term."""
    axis: Var
    width: int

    def loops(self, nest: Nest, core: Core) -> Block:
        nest = replace(nest, reduced=(*(a for a in nest.reduced if a is not self.axis), self.axis))
        step = _ACCUMULATORS * self.width
        sizes = {}
        if any(r.reducer is reducers.SUM and r.store.value.dtype.is_float for r in nest.results):
            sizes = summation.reduction_blocks(nest, _TERMS_PER_LANE * step, step)

        def blocks(whole: Nest) -> Block:
            return in_blocks(whole, sizes, lambda block, _: self._block(block, core))

        return summation.with_scratch_totals(nest, sizes, core, blocks)

    def _block(self, nest: Nest, core: Core) -> Block:
        lane = Lane(self.width)
        *outer, axis = nest.reduced
        tile, count = _unrolling(nest, core.target.registers)
        count = min(count, -(-cost.length(axis) // lane.width))

        def reduce_points(points: Sequence[_Point]) -> Block:
            pairs = [(point, result) for point in points for result in nest.results]
            terms = [accumulate.term(r, nest, values, TRUE) for (values, _), r in pairs]
            groups = [[Accumulator(r, lane, nest.ragged) for _ in range(count)] for _, r in pairs]
            block: Block = [accumulate.start([a for group in groups for a in group])]
            block += accumulate.reduction_loops(
                terms, outer, [axis], lambda inner: _vector_loop(inner, groups, axis, lane)
            )
            for term, (first, *others), ((_, inside), _) in zip(terms, groups, pairs):
                block.append(term.store(first.total(others), inside))
            return block

        def cover(axes: Sequence[Var], points: Sequence[_Point]) -> Block:
            if not axes:
                return reduce_points(points)
            first, *others = axes

            def strip(rows: Sequence[Place]) -> Block:
                more = [({**at, first: r.at}, ok & r.inside) for at, ok in points for r in rows]
                return cover(others, more)

            return vectors.row_groups(first.extent, tile[first], strip)

        return loops.loops((a for a in nest.kept if a not in tile), cover(list(tile), [({}, TRUE)]))


def _vector_loop(
    terms: Sequence[Term], groups: Sequence[list[Accumulator]], axis: Var, lane: Lane
) -> Block:
    """The loop along `axis`. Each step gives one vector to each accumulator of a term's group."""
    index, terms = accumulate.narrowed(terms, axis, [])

    def body(places: Sequence[Place]) -> Block:
        pairs = []
        for term, group in zip(terms, groups):
            for accumulator, (value, inside) in zip(group, places):
                pairs.append((accumulator, term.at({index: value}).within(inside)))
        return [accumulate.step(pairs)]

    return vectors.sweep(index.extent, lane, len(groups[0]), body)


def _unrolling(nest: Nest, registers: int) -> tuple[dict[Var, int], int]:
    """How many values of some kept axes to run at once, and the accumulators for each result."""
    if tile := _product_tile(nest, registers):
        return tile, 1
    if cost.arithmetic(*nest.expressions) > _HEAVY_CYCLES:
        return {}, 1
    several = len(nest.results) > 1
    row = None if several else _row_axis(nest)
    tile = {row: _ROWS} if row else {}
    if any(result.positional for result in nest.results):
        return tile, 1
    return tile, 2 if row or several else _ACCUMULATORS


def _product_tile(nest: Nest, registers: int) -> dict[Var, int]:
    """For a product whose operands are both reused, an axis of each. The longer goes outside."""
    result, *others = nest.results
    term = result.store.value
    is_product = isinstance(term, Dot) or Contraction.plain(result.reducer, nest.reduced, term)
    if others or nest.ragged or result.guard is not TRUE or not is_product:
        return {}
    lhs, rhs = (e.free for e in term.args)
    sides = [[axis for axis in nest.kept if axis in own] for own in (lhs - rhs, rhs - lhs)]
    if not all(sides):
        return {}
    short, long = sorted((max(axes, key=cost.length) for axes in sides), key=cost.length)
    return {long: _COLUMNS.get(registers, 2), short: min(_ROWS, cost.length(short))}


def _row_axis(nest: Nest) -> Var | None:
    """A kept axis whose rows share a vector load, and all have the same guards."""
    vector_loads = [load for load in nest.loads if nest.reduced[-1] in load.free]
    for axis in reversed(nest.kept):
        regular = all(axis not in result.guard.free for result in nest.results)
        shares = any(axis not in load.free for load in vector_loads)
        if regular and shares and cost.length(axis) >= _ROWS:
            return axis
    return None


def options(nest: Nest, max_width: int, registers: int = 16) -> Iterator[InnerLoopVectorized]:
    """An option for each reduced axis that may go innermost."""
    # A ragged axis may depend on those before it, and argmax must meet its terms in order.
    in_order = nest.ragged or any(result.positional for result in nest.results)
    arithmetic = cost.arithmetic(*nest.expressions) + cost.OPERATION * len(nest.results)
    for axis in reversed(nest.reduced[-1:] if in_order else nest.reduced):
        width = vectors.width_for(axis, max_width)
        cycles = arithmetic + words.load_cycles(words.loads(*nest.expressions), axis, width)
        if tile := _product_tile(nest, registers):
            cycles = _product_cycles(nest, tile, axis, width)
        overhead = _LOOP_CYCLES / cost.length(axis)
        overhead += _HORIZONTAL_CYCLES * len(nest.results) / cost.points(nest.reduced)
        yield InnerLoopVectorized(cycles * vectors.per_element(axis, width) + overhead, axis, width)


def _product_cycles(nest: Nest, tile: Mapping[Var, int], axis: Var, width: int) -> float:
    """For one accumulator of `tile`, which shares the work on each operand with others."""
    cycles = cost.OPERATION
    for operand in nest.results[0].store.value.args:
        shared_by = math.prod(count for other, count in tile.items() if other not in operand.free)
        own = cost.arithmetic(operand) + words.load_cycles(words.loads(operand), axis, width)
        cycles += own / shared_by
    return cycles
