"""The registers that hold a reduction while its loops run."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from einsmith.frontend.ir import build, reducers, rewrite
from einsmith.frontend.ir.dtypes import F32, F64, I32, I64
from einsmith.frontend.ir.nodes import TRUE, Const, Expr, Var
from einsmith.lowering.loop_ir import loops
from einsmith.lowering.loop_ir.loops import Assign, Block, Lane, Local, Store, lane_reduce
from einsmith.lowering.nests import ragged, vectors
from einsmith.lowering.nests.nest import Nest, Result

_MAX_UNROLLED = 4


def registers(result: Result) -> int:
    assert result.reducer
    return len(result.reducer.lift(result.store.value, result.position))


class Accumulator:
    """The state of a reducer in registers, with a running result in each lane."""

    def __init__(self, result: Result, lane: Lane, wide: bool) -> None:
        """A `wide` sum is kept in `f64`, as nothing limits its length."""
        assert result.reducer
        self.reducer, self.lane = result.reducer, lane
        self._may_be_empty = result.guard is not TRUE
        dtype = result.store.value.dtype
        types = [F64 if wide and dtype is F32 and self.reducer is reducers.SUM else dtype]
        if self.reducer.positional:
            types.append(I32 if result.position.bounds[1] < I32.range[1] else I64)
        names = self.reducer.name, "position"
        self.state = tuple(Local(name, dtype, lane) for name, dtype in zip(names, types))
        self.start = dict(zip(self.state, self.reducer.identity(types)))

    def step(self, value: Expr, guard: Expr, position: Expr) -> dict[Local, Expr]:
        """Takes in a term that comes after all those so far."""
        best = self.state[0]
        value = build.select(guard, build.cast(value, best.dtype), self.start[best])
        if not self.reducer.positional:
            return self.merged((value,))
        # A later term loses every tie, which saves comparing positions.
        where, wins = self.state[1], reducers.beats(self.reducer, value, best)
        if self._may_be_empty:
            wins = wins | (guard & where.equals(self.start[where]))
        term = value, build.cast(position, where.dtype)
        return {own: build.select(wins, new, own) for own, new in zip(self.state, term)}

    def merged(self, other: Sequence[Expr]) -> dict[Local, Expr]:
        """Takes in the state of another accumulator."""
        return dict(zip(self.state, self.reducer.combine(self.state, tuple(other))))

    def lanes(self) -> Expr:
        """The result in each lane."""
        return self.reducer.finish(self.state)

    def joined(self, others: Sequence[Accumulator]) -> tuple[Expr, ...]:
        """One state for all lanes of this accumulator and of `others`."""
        operator, best = self.reducer.operator, self.state[0]
        partial: list[Expr] = [accumulator.state[0] for accumulator in (self, *others)]
        vector = functools.reduce(functools.partial(build.apply, operator), partial)
        total = lane_reduce(operator, vector, self.lane)
        if not self.reducer.positional:
            return (total,)
        where, ties = self.state[1], best.equals(total) | best.differs(best)
        return total, lane_reduce(
            "minimum", build.select(ties, where, self.start[where]), self.lane
        )

    def total(self, others: Sequence[Accumulator]) -> Expr:
        """The result over all lanes, of this accumulator and of `others`."""
        return self.reducer.finish(self.joined(others))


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
        assert self.result.reducer
        neutral = build.cast(self.result.reducer.empty(value.dtype), value.dtype)
        return replace(
            self.result.store, value=build.select(self.applies, value, neutral), guard=inside
        )


def term(result: Result, nest: Nest, values: Mapping[Var, Expr], mask: Expr) -> Term:
    """`result` at some values of the kept axes, in the lanes of `mask`."""
    result = result.map(lambda e: vectors.guard_loads(rewrite.substitute(e, values), mask))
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
