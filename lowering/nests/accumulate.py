"""The registers that hold a reduction, and the loops that feed them.

A target picks the elements of the result that it computes at once. It makes a `Term` and an
`Accumulator` for each, and puts together `start`, `reduction_loops` around `step`, and the stores.
For one element of `y[i] = sum[k](where(k <= i, x[i, k], 0))` on 32 x 32 elements:

    sum = 0
    for k < i + 1 {
      sum = x[i * 32 + k] + sum
    }
    y[i] = sum

A loop covers only the values that some term needs. Nothing here depends on the target, and any
reducer is served: the state of argmax is two registers, a value and a position.
"""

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

_MAX_UNROLLED_EXTENT = 4
"""An innermost loop up to this long, such as one over a 3 x 3 window's row, is unrolled."""


def register_count(result: Result) -> int:
    """How many registers one accumulator of `result` takes."""
    assert result.reducer
    return len(result.reducer.lift(result.store.value, result.position))


class Accumulator:
    """The state of a reducer in registers, with a running result in each lane."""

    def __init__(self, result: Result, lane: Lane, wide: bool) -> None:
        """If `wide`, an `f32` sum is kept in `f64`. That is for sums too irregular to block."""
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
        """The next state, after a term that comes later than all so far and counts if `guard`."""
        best = self.state[0]
        value = build.select(guard, build.cast(value, best.dtype), self.start[best])
        if not self.reducer.positional:
            return self.merged((value,))
        # A later term loses every tie, which saves comparing positions.
        best_position, wins = self.state[1], reducers.beats(self.reducer, value, best)
        if self._may_be_empty:
            # The first term that counts wins even if it is -inf. Otherwise the result would be
            # position 0, which the guard may exclude.
            wins = wins | (guard & best_position.equals(self.start[best_position]))
        term = value, build.cast(position, best_position.dtype)
        return {own: build.select(wins, new, own) for own, new in zip(self.state, term)}

    def merged(self, other: Sequence[Expr]) -> dict[Local, Expr]:
        """The next state, after the terms of another accumulator whose state is `other`."""
        return dict(zip(self.state, self.reducer.combine(self.state, tuple(other))))

    def lanes(self) -> Expr:
        """The result in each lane."""
        return self.reducer.finish(self.state)

    def across_lanes(self, others: Sequence[Accumulator]) -> tuple[Expr, ...]:
        """The horizontal reduction: one state for all lanes of this accumulator and of `others`.

        A positional reducer must have no `others`.
        """
        operator, best = self.reducer.operator, self.state[0]
        partial: list[Expr] = [accumulator.state[0] for accumulator in (self, *others)]
        vector = functools.reduce(functools.partial(build.apply, operator), partial)
        total = lane_reduce(operator, vector, self.lane)
        if not self.reducer.positional:
            return (total,)
        # Of the lanes that hold the extreme, or a NaN, that with the earliest position wins.
        position, wins = self.state[1], best.equals(total) | best.differs(best)
        candidates = build.select(wins, position, self.start[position])
        return total, lane_reduce("minimum", candidates, self.lane)

    def total(self, others: Sequence[Accumulator]) -> Expr:
        """The result over all lanes, of this accumulator and of `others`."""
        return self.reducer.finish(self.across_lanes(others))


@dataclass(frozen=True)
class Term:
    """What one accumulator takes in: a result, at one element or vector of the kept axes."""

    result: Result
    needed: Expr = TRUE
    """False in the rows and lanes whose total is discarded, which must not lengthen a loop."""
    invariant_guard: Expr = TRUE
    """The part of the guard that no reduced axis changes. It is tested once, at the store."""

    def at(self, values: Mapping[Var, Expr]) -> Term:
        """The term at some `values` of the reduced axes."""
        return replace(self, result=self.result.map(lambda e: rewrite.substitute(e, values)))

    def within(self, inside: Expr) -> Result:
        """The term in a vector along a reduced axis, whose lanes count only where `inside`."""
        result = self.result.map(lambda e: vectors.guard_loads(e, inside))
        return replace(result, guard=build.all_of([inside, result.guard]))

    def store(self, value: Expr, inside: Expr) -> Store:
        """Stores the reduction's `value` where `inside` holds."""
        assert self.result.reducer
        empty = build.cast(self.result.reducer.empty(value.dtype), value.dtype)
        value = build.select(self.invariant_guard, value, empty)
        return replace(self.result.store, value=value, guard=inside)


def term(result: Result, nest: Nest, values: Mapping[Var, Expr], mask: Expr) -> Term:
    """`result` at some values of the kept axes, in the lanes of `mask`."""
    result = result.map(lambda e: vectors.guard_loads(rewrite.substitute(e, values), mask))
    parts = build.conjuncts(result.guard)
    invariant_guard = build.all_of(part for part in parts if part.free.isdisjoint(nest.reduced))
    guard = build.all_of(part for part in parts if not part.free.isdisjoint(nest.reduced))
    needed = TRUE if result.guard is TRUE else invariant_guard & mask
    return Term(replace(result, guard=guard), needed, invariant_guard)


def narrowed(terms: Sequence[Term], axis: Var, inner: Sequence[Var]) -> tuple[Var, list[Term]]:
    """A loop index for the values of `axis` that some term needs, and the terms over it.

    `inner` are the axes whose loops will lie inside that one.
    """
    guards = [t.result.guard for t in terms]
    needed = [build.all_of([t.needed, t.result.support]) for t in terms]
    value, index, guards = ragged.narrowed(guards, needed, axis, inner)
    terms = _with_guards(terms, guards)
    return index, [t if index is axis else t.at({axis: value}) for t in terms]


def _with_guards(terms: Sequence[Term], guards: Sequence[Expr]) -> list[Term]:
    return [replace(t, result=replace(t.result, guard=g)) for t, g in zip(terms, guards)]


def reduction_loops(
    terms: Sequence[Term],
    axes: Sequence[Var],
    inner: Sequence[Var],
    body: Callable[[Sequence[Term]], Block],
) -> Block:
    """Loops over `axes`, outermost first, around `body`, which runs over `inner` itself.

    Where the terms have different bounds, as rows of a triangle do, the innermost loop is split
    so that the part which they all share has no guards.
    """
    if not axes:
        return body(terms)
    index, terms = narrowed(terms, axes[0], [*axes[1:], *inner])
    innermost = len(axes) == 1 and not inner
    if innermost and (parts := ragged.split_at_overlap([t.result.guard for t in terms], index)):
        return [s for part in parts for s in _loop_over_part(terms, index, part, body)]
    short = isinstance(index.extent, Const) and index.extent.value <= _MAX_UNROLLED_EXTENT
    inside = reduction_loops(terms, axes[1:], inner, body)
    return loops.loop(index, inside, unrolled=short and innermost)


def _loop_over_part(
    terms: Sequence[Term], axis: Var, part: ragged.Part, body: Callable[[Sequence[Term]], Block]
) -> Block:
    index = Var(axis.name, part.extent)
    terms = [t.at({axis: part.start + index.value}) for t in _with_guards(terms, part.guards)]
    return loops.loop(index, body(terms))


def start(accumulators: Sequence[Accumulator]) -> Assign:
    """Sets each accumulator to its reducer's identity."""
    return Assign({local: value for a in accumulators for local, value in a.start.items()})


def step(pairs: Sequence[tuple[Accumulator, Result]]) -> Assign:
    """Gives each accumulator one term, in a single statement so that they share loads."""
    steps = (a.step(r.store.value, r.guard, r.position) for a, r in pairs)
    return Assign({local: value for changes in steps for local, value in changes.items()})
