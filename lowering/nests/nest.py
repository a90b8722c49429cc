"""A rectangular piece of work, and the ways to cut it."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from einsmith.frontend.ir import algebra, build, rewrite
from einsmith.frontend.ir.nodes import (
    ONE,
    TRUE,
    ZERO,
    Const,
    Expr,
    Reduce,
    Reducer,
    Var,
    any_ragged,
    const,
)
from einsmith.frontend.lazy import lazy
from einsmith.lowering import cost
from einsmith.lowering.loop_ir import loops
from einsmith.lowering.loop_ir.loops import Block, Load, Store


@dataclass(frozen=True)
class Result:
    """A store. With a `reducer`, its value is reduced over the points where `guard` holds."""

    store: Store
    reducer: Reducer | None = None
    guard: Expr = TRUE
    position: Expr = ZERO
    """What argmax and argmin give for a point."""
    support: Expr = TRUE
    """Outside it the terms of a sum are zero, so that loops need not go there."""

    @property
    def positional(self) -> bool:
        return self.reducer is not None and self.reducer.positional

    @property
    def expressions(self) -> list[Expr]:
        return [*self.store.expressions, self.guard, self.position, self.support]

    def map(self, change: Callable[[Expr], Expr]) -> Result:
        rest = map(change, (self.guard, self.position, self.support))
        return Result(self.store.map(change), self.reducer, *rest)


@dataclass(frozen=True)
class Nest:
    """Results for each point of `kept`. An extent may depend on the loops around the nest.

    The guards of the results hold the limits of ragged axes, since each row and lane of a tile
    then gets its own. A loop over such an axis takes its limits from there.
    """

    kept: tuple[Var, ...]
    reduced: tuple[Var, ...]
    results: tuple[Result, ...]

    @property
    def expressions(self) -> list[Expr]:
        return [e for result in self.results for e in result.expressions]

    @lazy
    def loads(self) -> list[Load]:
        return loops.loads(*self.expressions)

    @property
    def accesses(self) -> list[Load | Store]:
        return [*self.loads, *(result.store for result in self.results)]

    @property
    def ragged(self) -> bool:
        return any_ragged((*self.kept, *self.reduced))

    def map(self, change: Callable[[Expr], Expr]) -> Nest:
        return replace(self, results=tuple(result.map(change) for result in self.results))

    def without(self, axes: Iterable[Var]) -> Nest:
        """What is left inside the loops over `axes`."""
        outer = set(axes)
        return replace(self, kept=tuple(axis for axis in self.kept if axis not in outer))

    def narrowed(self, ranges: Mapping[Var, tuple[Expr, Expr]]) -> tuple[Nest, dict[Var, Var]]:
        """The part with a start and an extent for some axes, and the axes that replace those."""
        assert not any_ragged(ranges)
        new = {axis: Var(axis.name, extent) for axis, (_, extent) in ranges.items()}
        values = {axis: start + new[axis].value for axis, (start, _) in ranges.items()}
        kept, reduced = (
            tuple(a for axis in axes if (a := new.get(axis, axis)).bound is not ONE)
            for axes in (self.kept, self.reduced)
        )
        results = self.map(lambda e: rewrite.substitute(e, values)).results
        return Nest(kept, reduced, results), new


def without_reduction(nest: Nest) -> Nest:
    """A tile may leave a reduction a single term."""

    def single(result: Result) -> Result:
        if result.reducer is None:
            return result
        assert not result.reducer.positional
        neutral = result.reducer.neutral(result.store.value.dtype)
        return Result(
            replace(result.store, value=build.select(result.guard, result.store.value, neutral))
        )

    return replace(nest, results=tuple(map(single, nest.results)))


def operands(
    terms: Iterable[Expr],
    reduced: Collection[Var],
    along: Collection[Var],
    reused_by: Collection[Var],
) -> list[Expr]:
    """The largest parts of `terms` that vary `along` some axes, and are the same along others."""

    def whole(e: Expr) -> bool:
        return e.free.isdisjoint(reused_by)

    nodes = rewrite.walk(*terms, enter=lambda e: not whole(e) and not isinstance(e, Load | Reduce))
    varying = (e for e in nodes if not (e.free.isdisjoint(along) or e.free.isdisjoint(reduced)))
    return [e for e in varying if whole(e) and e.reads_memory]


def upper(extent: Expr) -> Expr:
    """A bound on `extent` that holds in every iteration of the loops around it."""
    while extent.free:
        extent = algebra.extremes(extent, extent.free)[1]
    return extent


def block_sizes(axes: Sequence[Var], limit: int, multiple: int = 1) -> dict[Var, int]:
    """Sizes for blocks of about `limit` points, which take the last axes whole if they can.

    The size along the very last axis is a multiple of `multiple`.
    """
    sizes = {}
    for axis in reversed(axes):
        length, unit = cost.length(axis), multiple if axis is axes[-1] else 1
        most = max(unit, limit // unit * unit)
        if axis.extent.bounds[1] > most * (1 if isinstance(upper(axis.extent), Const) else 2):
            even = -(-length // -(-length // most)) if length > most else most
            sizes[axis] = -(-even // unit) * unit
        limit = max(1, limit // (-(-min(length, most) // unit) * unit))
    return dict(reversed(sizes.items()))


def in_blocks(
    nest: Nest, sizes: Mapping[Var, int], body: Callable[[Nest, dict[Var, Var]], Block]
) -> Block:
    """Run `body` on each block, with the axes that replace the cut ones.

    The blocks of a reduction are combined in memory.
    """
    counters = {axis: Var("block", algebra.ceildiv(axis.extent, n)) for axis, n in sizes.items()}
    ranges = {}
    for axis, size in sizes.items():
        start = counters[axis].value * size
        even = axis.extent % size is ZERO
        ranges[axis] = start, const(size) if even else build.minimum(axis.extent - start, size)
    first = build.all_of(counters[a].value.equals(0) for a in sizes if a in nest.reduced)
    assert first is TRUE or all(r.reducer and not r.positional for r in nest.results)
    block, new = nest.narrowed(ranges)
    results = (
        replace(r, store=replace(r.store, overwrite=r.store.overwrite & first))
        for r in block.results
    )
    return loops.loops(counters.values(), body(replace(block, results=tuple(results)), new))


def flattened(nest: Nest, kept: bool = True) -> Nest:
    """Join the pairs of axes that the nest sees only as one row-major position."""
    for axes in (nest.kept if kept else (), nest.reduced):
        for outer, inner in itertools.permutations(axes, 2):
            if not any_ragged((outer, inner)) and (new := joined(nest, outer, inner)):
                return flattened(new, kept)
    return nest


def joined(nest: Nest, outer: Var, inner: Var) -> Nest | None:
    """The nest with one axis, in the place of `inner`, for both."""
    if any((outer in e.free) != (inner in e.free) for e in (*nest.loads, *nest.expressions)):
        return None
    both = Var(inner.name, outer.extent * inner.extent)
    new = nest.map(lambda e: rewrite.substitute(e, {outer: ZERO, inner: both}))
    back = {both: outer * inner.extent + inner}
    if any(rewrite.substitute(a, back) is not b for a, b in zip(new.expressions, nest.expressions)):
        return None
    kept, reduced = (
        tuple(both if axis is inner else axis for axis in axes if axis is not outer)
        for axes in (nest.kept, nest.reduced)
    )
    return Nest(kept, reduced, new.results)
