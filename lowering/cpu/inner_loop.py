"""Reductions with the vector along a reduced axis, such as dot products and row sums."""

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

_CHAINS = 4
"""Independent accumulators that hide the latency of an addition."""
_TERMS_PER_CHAIN = 256
_ACROSS_CYCLES = 8
_LOOP_CYCLES = 2
_HEAVY_CYCLES = 6


@dataclass(frozen=True)
class InnerLoopVectorized:
    cycles: float
    """For one term."""
    axis: Var
    width: int

    def loops(self, nest: Nest, core: Core) -> Block:
        nest = replace(nest, reduced=(*(a for a in nest.reduced if a is not self.axis), self.axis))
        limit = _TERMS_PER_CHAIN * _CHAINS * self.width
        sums = any(r.reducer is reducers.SUM and r.store.value.dtype.is_float for r in nest.results)
        sizes = summation.reduction_blocks(nest, limit, _CHAINS * self.width) if sums else {}
        return summation.accurately(
            nest, sizes, core, lambda whole: in_blocks(whole, sizes, lambda b, _: self._block(b))
        )

    def _block(self, nest: Nest) -> Block:
        lane = Lane(self.width)
        heavy = cost.arithmetic(*nest.expressions) > _HEAVY_CYCLES
        chains = 1 if heavy else _CHAINS if len(nest.results) == 1 else 2
        row = _row_axis(nest) if chains == _CHAINS else None
        positional = any(result.positional for result in nest.results)
        *outer, axis = nest.reduced
        count = 1 if positional else min(2 if row else chains, -(-cost.length(axis) // lane.width))

        def tile(places: Sequence[Place]) -> Block:
            pairs = [(place, result) for place in places for result in nest.results]
            terms = [accumulate.term(r, nest, {row: p.at} if row else {}, TRUE) for p, r in pairs]
            sums = [[Accumulator(r, lane, nest.ragged) for _ in range(count)] for _, r in pairs]
            return [
                accumulate.start([accumulator for own in sums for accumulator in own]),
                *accumulate.reduction_loops(
                    terms, outer, [axis], lambda t: _sweep(t, sums, axis, lane)
                ),
                *(
                    t.store(own[0].total(own[1:]), p.inside)
                    for t, own, (p, _) in zip(terms, sums, pairs)
                ),
            ]

        block = vectors.rows(row.extent, _CHAINS, tile) if row else tile([Place(ZERO)])
        return loops.loops((a for a in nest.kept if a is not row), block)


def _sweep(
    terms: Sequence[Term], sums: Sequence[list[Accumulator]], axis: Var, lane: Lane
) -> Block:
    index, terms = accumulate.narrowed(terms, axis, [])

    def body(places: Sequence[Place]) -> Block:
        pairs = []
        for term, own in zip(terms, sums):
            for accumulator, (value, inside) in zip(own, places):
                pairs.append((accumulator, term.at({index: value}).within(inside)))
        return [accumulate.step(pairs)]

    return vectors.sweep(index.extent, lane, len(sums[0]), body)


def _row_axis(nest: Nest) -> Var | None:
    """A kept axis whose rows share a vector load, so that several are worth doing at once."""
    shared = [load for load in nest.loads if nest.reduced[-1] in load.free]
    for axis in reversed(nest.kept):
        regular = all(axis not in result.guard.free for result in nest.results)
        if regular and cost.length(axis) >= _CHAINS and any(axis not in x.free for x in shared):
            return axis
    return None


def options(nest: Nest, most: int) -> Iterator[InnerLoopVectorized]:
    in_order = nest.ragged or any(result.positional for result in nest.results)
    arithmetic = cost.arithmetic(*nest.expressions) + cost.OPERATION * len(nest.results)
    for axis in reversed(nest.reduced[-1:] if in_order else nest.reduced):
        width = vectors.width_for(axis, most)
        cycles = arithmetic + vectors.load_cycles(nest.loads, axis, width)
        overhead = _LOOP_CYCLES / cost.length(axis)
        overhead += _ACROSS_CYCLES * len(nest.results) / cost.points(nest.reduced)
        yield InnerLoopVectorized(cycles * vectors.per_element(axis, width) + overhead, axis, width)
