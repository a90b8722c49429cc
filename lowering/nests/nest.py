"""A rectangular piece of work, and the ways to cut it."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from einsmith.frontend import algebra, build, rewrite
from einsmith.frontend.dtypes import DType
from einsmith.frontend.nodes import ONE, TRUE, UNBOUNDED, ZERO, Const, Expr, Var, const
from einsmith.lowering import cost, loops
from einsmith.lowering.loops import Block, Buffer, Load, Store
from einsmith.lowering.target import Target


@dataclass(frozen=True)
class Context:
    target: Target
    private: list[Buffer] = field(default_factory=list)

    def scratch(self, name: str, dtype: DType, size: Expr, padded: bool = False) -> Buffer:
        self.private.append(Buffer(name, dtype, size, padded=padded))
        return self.private[-1]


@dataclass(frozen=True)
class Result:
    """A store. With a `kind`, its value is reduced over the points where `guard` holds."""

    store: Store
    kind: str = ""
    guard: Expr = TRUE
    position: Expr = ZERO
    """What argmax and argmin give for a point."""

    @property
    def expressions(self) -> list[Expr]:
        return [*self.store.expressions, self.guard, self.position]

    def map(self, change: Callable[[Expr], Expr]) -> Result:
        return Result(self.store.map(change), self.kind, change(self.guard), change(self.position))


@dataclass(frozen=True)
class Nest:
    """Results for each point of `kept`. An extent may depend on the loops around the nest."""

    kept: tuple[Var, ...]
    reduced: tuple[Var, ...]
    results: tuple[Result, ...]

    @property
    def expressions(self) -> list[Expr]:
        return [e for result in self.results for e in result.expressions]

    @functools.cached_property
    def loads(self) -> list[Load]:
        return [e for e in rewrite.walk(*self.expressions) if isinstance(e, Load)]

    @property
    def ragged(self) -> bool:
        return any(axis.extent is UNBOUNDED for axis in (*self.kept, *self.reduced))

    def map(self, change: Callable[[Expr], Expr]) -> Nest:
        return replace(self, results=tuple(result.map(change) for result in self.results))

    def without(self, axes: Iterable[Var]) -> Nest:
        """What is left inside the loops over `axes`."""
        outer = set(axes)
        return replace(self, kept=tuple(axis for axis in self.kept if axis not in outer))

    def narrowed(self, ranges: Mapping[Var, tuple[Expr, Expr]]) -> tuple[Nest, dict[Var, Var]]:
        """The part with a start and an extent for some axes, and the axes that replace those."""
        new = {axis: Var(axis.name, extent) for axis, (_, extent) in ranges.items()}
        values = {axis: start + new[axis].value for axis, (start, _) in ranges.items()}
        kept, reduced = (
            tuple(a for axis in axes if (a := new.get(axis, axis)).extent is not ONE)
            for axes in (self.kept, self.reduced)
        )
        results = self.map(lambda e: rewrite.substitute(e, values)).results
        return Nest(kept, reduced, results), new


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
    block, new = nest.narrowed(ranges)
    results = (
        replace(r, store=replace(r.store, fresh=r.store.fresh & first)) for r in block.results
    )
    return loops.loops(counters.values(), body(replace(block, results=tuple(results)), new))


def flattened(nest: Nest, kept: bool = True) -> Nest:
    """Join the pairs of axes that the nest sees only as one row-major position."""
    for axes in (nest.kept if kept else (), nest.reduced):
        for outer, inner in itertools.permutations(axes, 2):
            if UNBOUNDED not in (outer.extent, inner.extent) and (
                new := _joined(nest, outer, inner)
            ):
                return flattened(new, kept)
    return nest


def _joined(nest: Nest, outer: Var, inner: Var) -> Nest | None:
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
