"""Reductions in one block. A team of threads shares each output, and then joins its results."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

from einsmith.frontend.ir import algebra, build
from einsmith.frontend.ir.nodes import TRUE, ZERO, Expr, Var, const
from einsmith.lowering import cost
from einsmith.lowering.gpu.thread_block import (
    WARP,
    ThreadBlock,
    distribute,
    power_above,
    power_below,
)
from einsmith.lowering.gpu.thread_mapping import ThreadMapping, whole_width
from einsmith.lowering.loop_ir import loops
from einsmith.lowering.loop_ir.loops import (
    BARRIER,
    Assign,
    Block,
    Collective,
    Lane,
    Local,
    Store,
    load,
)
from einsmith.lowering.nests import accumulate, vectors
from einsmith.lowering.nests.accumulate import Accumulator, Term
from einsmith.lowering.nests.nest import Nest, flattened

_IN_FLIGHT = 4
_HEAVY_CYCLES = 30
_MAX_CHAIN_LENGTH = 512
"""How many additions a thread may make one after the other in `f32`."""


@dataclass(frozen=True)
class _Team:
    """`size` threads, `stride` apart."""

    thread_block: ThreadBlock
    size: int
    stride: int

    @property
    def member(self) -> Expr:
        return self.thread_block.thread // self.stride % self.size

    @property
    def number(self) -> Expr:
        return (
            self.thread_block.thread // self.size
            if self.stride == 1
            else self.thread_block.thread % self.stride
        )

    def join(self, sums: Sequence[Accumulator]) -> Block:
        """Leaves the team's result with its first member: by shuffles, then through memory."""
        block: Block = []
        distance, end = self.stride, self.stride * self.size
        while distance < min(WARP, end):
            for own in sums:
                theirs = tuple(Local("theirs", x.dtype, own.lane) for x in own.start)
                block += [
                    Collective("shuffle", (y,), (x, const(distance)))
                    for x, y in zip(own.start, theirs)
                ]
                block.append(Assign(own.merged(theirs)))
            distance *= 2
        if distance == end:
            return block
        other = Var("other", const(end // distance - 1))
        merges: dict[Local, Expr] = {}
        for own in sums:
            width = own.lane.width
            mine = self.thread_block.thread * width + own.lane.value
            slots = [
                self.thread_block.scratch(x.name, x.dtype, self.thread_block.size * width)
                for x in own.start
            ]
            block += [Store(slot, mine, x) for slot, x in zip(slots, own.start)]
            offset = mine + (other.value + 1) * (distance * width)
            merges |= own.merged([load(slot, offset) for slot in slots])
        gather = loops.when(self.member.equals(0), loops.loop(other, [Assign(merges)]))
        return [*block, BARRIER, *gather, BARRIER]


def reduction(nest: Nest, thread_block: ThreadBlock) -> Block:
    nest = flattened(nest)
    streams = [x for x in nest.loads if not x.offset.free.isdisjoint(nest.reduced)]
    positional = any(result.positional for result in nest.results)
    kept = vectors.by_reach(
        vectors.by_reach(nest.kept, nest.accesses), streams, thread_block.private
    )
    reduced = list(nest.reduced)
    if not (positional or nest.ragged):
        reduced = vectors.by_reach(reduced, streams, thread_block.private)
    outputs, terms = cost.points(kept), cost.points(reduced)
    along = not kept or vectors.reach(reduced[-1], streams) < vectors.reach(kept[-1], streams)
    axis = reduced[-1] if along else kept[-1]
    guarded = any(axis in result.guard.free for result in nest.results)
    lane = Lane(
        whole_width(
            streams,
            axis,
            thread_block.target,
            1 if guarded else outputs * terms / thread_block.size,
        )
    )
    if along:
        size = max(WARP, thread_block.size // power_above(outputs))
        team = _Team(thread_block, min(size, power_below(terms / (2 * lane.width))), 1)
    else:
        size = min(
            max(1, thread_block.size // power_above(outputs / lane.width)), power_below(terms / 2)
        )
        team = _Team(thread_block, size, thread_block.size // size)
    sweep = _Sweep(nest, reduced, team, lane, along)
    cover, teams = ThreadMapping(kept, Lane(1) if along else lane), thread_block.size // team.size
    turn = Var("turn", algebra.ceildiv(cover.count, teams))
    position = turn.value * teams + team.number
    values, inside = cover.at(position)
    inside = (position < cover.count) & inside
    parts = [accumulate.term(result, nest, values, TRUE) for result in nest.results]
    sums = [Accumulator(result, lane, sweep.long) for result in nest.results]
    block: Block = [accumulate.start(sums), *loops.when(inside, sweep.loops(parts, sums))]
    if along and lane.width > 1:
        vector_sums, sums = sums, [Accumulator(r, Lane(1), sweep.long) for r in nest.results]
        block += [Assign(dict(zip(a.start, v.joined([])))) for a, v in zip(sums, vector_sums)]
    results: Block = [part.store(own.lanes(), TRUE) for part, own in zip(parts, sums)]
    block += team.join(sums) + loops.when(inside & team.member.equals(0), results)
    return loops.loop(turn, block)


class _Sweep:
    """The loops in which one thread takes its share of the terms."""

    def __init__(
        self, nest: Nest, axes: Sequence[Var], team: _Team, lane: Lane, along: bool
    ) -> None:
        self.team, self.lane = team, lane if along else Lane(1)
        span, first = team.size * self.lane.width, len(axes) - 1
        while first and span > 1 and not nest.ragged and cost.points(axes[first:]) < 4 * span:
            first -= 1
        self.outer, self.dealt = axes[:first], axes[first:]
        heavy = cost.arithmetic(*nest.expressions) > _HEAVY_CYCLES
        single = heavy or any(result.positional for result in nest.results)
        turns = power_below(cost.points(self.dealt) / span)
        self.unroll_factor = 1 if single else min(turns, _IN_FLIGHT)
        most = math.prod(axis.bound.bounds[1] for axis in axes)
        self.long = most > _MAX_CHAIN_LENGTH * span * self.unroll_factor

    def loops(self, terms: Sequence[Term], sums: Sequence[Accumulator]) -> Block:
        return accumulate.reduction_loops(
            terms, self.outer, self.dealt, lambda inner: self._dealt(inner, sums)
        )

    def _dealt(self, terms: Sequence[Term], sums: Sequence[Accumulator]) -> Block:
        axes = self.dealt
        if len(axes) == 1 and self.lane.width == 1:
            index, terms = accumulate.narrowed(terms, axes[0], [])
            axes = [index]
        cover = ThreadMapping(axes, self.lane)

        def body(positions: Sequence[Expr]) -> Block:
            changes: dict[Local, Expr] = {}
            places = [cover.at(position) for position in positions]
            for term, own in zip(terms, sums):
                found = [term.at(values).within(inside) for values, inside in places]
                if own.reducer.positional:
                    changes |= own.step(found[0].store.value, found[0].guard, found[0].position)
                    continue
                neutral = own.reducer.neutral(found[0].store.value.dtype)
                values = (build.select(r.guard, r.store.value, neutral) for r in found)
                total = functools.reduce(
                    functools.partial(build.apply, own.reducer.operator), values
                )
                changes |= own.step(total, TRUE, ZERO)
            return [Assign(changes)]

        return distribute(cover.count, self.team.member, self.team.size, self.unroll_factor, body)
