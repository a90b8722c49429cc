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
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from einsmith.frontend.ir import reducers
from einsmith.frontend.ir.nodes import TRUE, ZERO, Var
from einsmith.lowering import cost
from einsmith.lowering.cpu import summation
from einsmith.lowering.cpu.core import Core
from einsmith.lowering.loop_ir import loops
from einsmith.lowering.loop_ir.loops import Block, Lane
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
_HEAVY_CYCLES = 6
"""A term that takes longer hides the latency by itself, and needs only one accumulator."""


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
            return in_blocks(whole, sizes, lambda block, _: self._block(block))

        return summation.with_scratch_totals(nest, sizes, core, blocks)

    def _block(self, nest: Nest) -> Block:
        lane = Lane(self.width)
        *outer, axis = nest.reduced
        row, count = _unrolling(nest)
        count = min(count, -(-cost.length(axis) // lane.width))

        def reduce_rows(rows: Sequence[Place]) -> Block:
            pairs = [(place, result) for place in rows for result in nest.results]
            terms = [accumulate.term(r, nest, {row: p.at} if row else {}, TRUE) for p, r in pairs]
            groups = [[Accumulator(r, lane, nest.ragged) for _ in range(count)] for _, r in pairs]
            block: Block = [accumulate.start([a for group in groups for a in group])]
            block += accumulate.reduction_loops(
                terms, outer, [axis], lambda inner: _vector_loop(inner, groups, axis, lane)
            )
            for term, (first, *others), (place, _) in zip(terms, groups, pairs):
                block.append(term.store(first.total(others), place.inside))
            return block

        if row:
            block = vectors.row_groups(row.extent, _ROWS, reduce_rows)
        else:
            block = reduce_rows([Place(ZERO)])
        return loops.loops((a for a in nest.kept if a is not row), block)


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


def _unrolling(nest: Nest) -> tuple[Var | None, int]:
    """An axis of which to run several rows at once, and the accumulators for each row's result."""
    if cost.arithmetic(*nest.expressions) > _HEAVY_CYCLES:
        return None, 1
    several = len(nest.results) > 1
    row = None if several else _row_axis(nest)
    if any(result.positional for result in nest.results):
        return row, 1
    return row, 2 if row or several else _ACCUMULATORS


def _row_axis(nest: Nest) -> Var | None:
    """A kept axis whose rows share a vector load, and all have the same guards."""
    vector_loads = [load for load in nest.loads if nest.reduced[-1] in load.free]
    for axis in reversed(nest.kept):
        regular = all(axis not in result.guard.free for result in nest.results)
        shares = any(axis not in load.free for load in vector_loads)
        if regular and shares and cost.length(axis) >= _ROWS:
            return axis
    return None


def options(nest: Nest, max_width: int) -> Iterator[InnerLoopVectorized]:
    """An option for each reduced axis that may go innermost."""
    # A ragged axis may depend on those before it, and argmax must meet its terms in order.
    in_order = nest.ragged or any(result.positional for result in nest.results)
    arithmetic = cost.arithmetic(*nest.expressions) + cost.OPERATION * len(nest.results)
    for axis in reversed(nest.reduced[-1:] if in_order else nest.reduced):
        width = vectors.width_for(axis, max_width)
        cycles = arithmetic + vectors.load_cycles(nest.loads, axis, width)
        overhead = _LOOP_CYCLES / cost.length(axis)
        overhead += _HORIZONTAL_CYCLES * len(nest.results) / cost.points(nest.reduced)
        yield InnerLoopVectorized(cycles * vectors.per_element(axis, width) + overhead, axis, width)
