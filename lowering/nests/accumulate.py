"""The registers that hold a reduction while its loops run."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from einsmith.frontend.ir import build, rewrite
from einsmith.frontend.ir.dtypes import F32, F64, I32, I64
from einsmith.frontend.ir.nodes import POSITIONAL, TRUE, Const, Expr, Var, const
from einsmith.lowering.loop_ir import loops
from einsmith.lowering.loop_ir.loops import Assign, Block, Lane, Local, Store, lane_reduce
from einsmith.lowering.nests import ragged, vectors
from einsmith.lowering.nests.nest import Nest, Result

_MAX_UNROLLED = 4


def registers(result: Result) -> int:
    return 2 if result.kind in POSITIONAL else 1


class Accumulator:
    """One vector of running results."""

    def __init__(self, result: Result, lane: Lane, wide: bool) -> None:
        """A `wide` sum is kept in `f64`, as nothing limits its length."""
        dtype = result.store.value.dtype
        self.kind, self.lane = result.kind, lane
        self.op = build.COMBINERS[self.kind.removeprefix("arg")]
        self.best = Local(
            self.kind, F64 if wide and dtype is F32 and self.kind == "sum" else dtype, lane
        )
        self.start: dict[Local, Expr] = {self.best: build.identity(self.kind, self.best.dtype)}
        if self.kind in POSITIONAL:
            self.where = Local(
                "position", I32 if result.position.bounds[1] < I32.range[1] else I64, lane
            )
            self.nowhere = const(self.where.dtype.range[1], self.where.dtype)
            self.may_be_empty = result.guard is not TRUE
            self.start[self.where] = (
                self.nowhere if self.may_be_empty else const(0, self.where.dtype)
            )

    def step(self, value: Expr, guard: Expr, position: Expr) -> dict[Local, Expr]:
        best = self.best
        value = build.select(guard, build.cast(value, best.dtype), self.start[best])
        if self.kind not in POSITIONAL:
            return {best: build.apply(self.op, value, best)}
        wins = self._beaten_by(value)
        if self.may_be_empty:
            wins = wins | (guard & self.where.equals(self.nowhere))
        where = build.select(wins, build.cast(position, self.where.dtype), self.where)
        return {best: build.select(wins, value, best), self.where: where}

    def lanes(self) -> Expr:
        """The result in each lane."""
        return self._found(self.where) if self.kind in POSITIONAL else self.best

    def merged(self, other: Sequence[Expr]) -> dict[Local, Expr]:
        """Takes in what another accumulator holds, which is given in the order of `start`."""
        best, value = self.best, other[0]
        if self.kind not in POSITIONAL:
            return {best: build.apply(self.op, value, best)}
        ties = value.equals(best) | (value.differs(value) & best.differs(best))
        wins = build.select(ties, other[1] < self.where, self._beaten_by(value))
        return {
            best: build.select(wins, value, best),
            self.where: build.select(wins, other[1], self.where),
        }

    def joined(self, others: Sequence[Accumulator]) -> list[Expr]:
        """What all lanes of this accumulator and of `others` hold, in the order of `start`."""
        join = functools.partial(build.apply, self.op)
        partial: list[Expr] = [accumulator.best for accumulator in (self, *others)]
        best = lane_reduce(self.op, functools.reduce(join, partial), self.lane)
        if self.kind not in POSITIONAL:
            return [best]
        ties = self.best.equals(best) | self.best.differs(self.best)
        return [
            best,
            lane_reduce("minimum", build.select(ties, self.where, self.nowhere), self.lane),
        ]

    def total(self, others: Sequence[Accumulator]) -> Expr:
        """The result over all lanes, of this accumulator and of `others`."""
        result = self.joined(others)[-1]
        return self._found(result) if self.kind in POSITIONAL else result

    def _beaten_by(self, value: Expr) -> Expr:
        best = self.best
        return ~(value <= best if self.kind == "argmax" else value >= best) & best.equals(best)

    def _found(self, position: Expr) -> Expr:
        return (
            build.where(position.differs(self.nowhere), position) if self.may_be_empty else position
        )


@dataclass(frozen=True)
class Term:
    """One element, or vector of elements, of a register tile."""

    result: Result
    needed: Expr = TRUE
    """Where this is false the term may be anything."""
    applies: Expr = TRUE
    """The part of the guard that is the same for the whole reduction."""

    def at(self, values: Mapping[Var, Expr]) -> Term:
        return replace(self, result=self.result.map(lambda e: rewrite.substitute(e, values)))

    def within(self, inside: Expr) -> Result:
        """The term, at values of the reduced axes that exist only where `inside` holds."""
        result = self.result.map(lambda e: vectors.guard_loads(e, inside))
        return replace(result, guard=build.all_of([inside, result.guard]))

    def store(self, value: Expr, inside: Expr) -> Store:
        kind = self.result.kind
        neutral = const(0, value.dtype) if kind in POSITIONAL else build.identity(kind, value.dtype)
        return replace(
            self.result.store, value=build.select(self.applies, value, neutral), guard=inside
        )


def term(result: Result, nest: Nest, values: Mapping[Var, Expr], mask: Expr) -> Term:
    """`result` at some values of the kept axes, in the lanes of `mask`."""
    result = result.map(lambda e: vectors.masked(rewrite.substitute(e, values), mask))
    if any(e.fallible for e in result.expressions):
        return Term(result, mask)
    parts = build.conjuncts(result.guard)
    applies = build.all_of(part for part in parts if part.free.isdisjoint(nest.reduced))
    guard = build.all_of(part for part in parts if not part.free.isdisjoint(nest.reduced))
    return Term(
        replace(result, guard=guard), applies & mask if result.guard is not TRUE else TRUE, applies
    )


def narrowed(terms: Sequence[Term], axis: Var, inner: Sequence[Var]) -> tuple[Var, list[Term]]:
    """An index that covers the values of `axis` that some term needs, and the terms over it."""
    guards = [t.result.guard for t in terms]
    needed = [build.all_of([t.needed, t.result.support]) for t in terms]
    value, index, guards = ragged.narrowed(guards, needed, axis, inner)
    terms = [replace(t, result=replace(t.result, guard=g)) for t, g in zip(terms, guards)]
    return index, [t if index is axis else t.at({axis: value}) for t in terms]


def reduction_loops(
    terms: Sequence[Term],
    axes: Sequence[Var],
    inner: Sequence[Var],
    body: Callable[[Sequence[Term]], Block],
) -> Block:
    """Loops over `axes` around `body`, which runs over `inner` itself."""
    if not axes:
        return body(terms)
    index, terms = narrowed(terms, axes[0], [*axes[1:], *inner])
    short = isinstance(index.extent, Const) and index.extent.value <= _MAX_UNROLLED
    unrolled = short and len(axes) == 1 and not inner
    guards = [t.result.guard for t in terms]
    if len(axes) == 1 and not inner and (parts := ragged.around_common(guards, index)):
        return [s for part in parts for s in _part(terms, index, part, body)]
    return loops.loop(index, reduction_loops(terms, axes[1:], inner, body), unrolled=unrolled)


def _part(
    terms: Sequence[Term], axis: Var, part: ragged.Part, body: Callable[[Sequence[Term]], Block]
) -> Block:
    start, extent, guards = part
    index = Var(axis.name, extent)
    terms = [replace(t, result=replace(t.result, guard=g)) for t, g in zip(terms, guards)]
    return loops.loop(index, body([t.at({axis: start + index.value}) for t in terms]))


def start(accumulators: Sequence[Accumulator]) -> Assign:
    return Assign({local: value for a in accumulators for local, value in a.start.items()})


def step(pairs: Sequence[tuple[Accumulator, Result]]) -> Assign:
    steps = (a.step(r.store.value, r.guard, r.position) for a, r in pairs)
    return Assign({local: value for changes in steps for local, value in changes.items()})
