"""A nest: the work of one stage over one tile, before it is given loops.

It names its axes and says what to store, as a `linalg.generic` does. Its subscripts are already
offsets into buffers. For `y[i, j] = sum[k](a[i, k] * b[k, j])` on 8 x 16 and 16 x 4 elements:

    kept      i < 8, j < 4
    reduced   k < 16
    result    y[i * 4 + j] = sum of a[i * 16 + k] * b[j + k * 4]

The order of the loops, their blocking and the axis to vectorise are left to the target. This
module has the rewrites that targets share, which Halide calls `split` (`in_blocks`) and `fuse`
(`fuse_axes`, `flattened`). None changes what is stored, up to the order of a reduction's terms.
"""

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
from einsmith.lowering.loop_ir import loops, traverse
from einsmith.lowering.loop_ir.loops import Block, Load, Store


@dataclass(frozen=True)
class Result:
    """A store at each point of a nest's kept axes.

    With a `reducer`, `store.value` is one term. What is stored is the reduction of the terms at
    which `guard` holds.
    """

    store: Store
    reducer: Reducer | None = None
    guard: Expr = TRUE
    position: Expr = ZERO
    """What argmax and argmin give if this term wins."""
    support: Expr = TRUE
    """Where this is false, a term of a sum is zero. Unlike `guard`, a loop may ignore it."""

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
    """The `results` for each point of the `kept` axes, reduced along the `reduced` ones.

    An extent may depend on the loops around the nest, as that of a last, partial tile does.

    The limits of a ragged axis are repeated in the guards of the results, and its loop takes its
    bounds from there. Substituting a row or a lane into a guard then gives it its own limits.
    """

    kept: tuple[Var, ...]
    reduced: tuple[Var, ...]
    results: tuple[Result, ...]

    @property
    def expressions(self) -> list[Expr]:
        return [e for result in self.results for e in result.expressions]

    @lazy
    def loads(self) -> list[Load]:
        return traverse.loads(*self.expressions)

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
        """The part of the nest in which each axis of `ranges` has a given start and extent.

        Also gives the new axes, which count from zero, by the ones that they replace. Any axis of
        extent one is dropped from the nest.
        """
        assert not any_ragged(ranges)
        new = {axis: Var(axis.name, extent) for axis, (_, extent) in ranges.items()}
        values = {axis: start + new[axis].value for axis, (start, _) in ranges.items()}

        def remaining(axes: Iterable[Var]) -> tuple[Var, ...]:
            replaced = (new.get(axis, axis) for axis in axes)
            return tuple(axis for axis in replaced if axis.bound is not ONE)

        results = self.map(lambda e: rewrite.substitute(e, values)).results
        return Nest(remaining(self.kept), remaining(self.reduced), results), new


def without_reduction(nest: Nest) -> Nest:
    """Plain stores for a nest with no reduced axes, as when a tile has one term of a reduction."""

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
    """The largest parts of `terms` that a register tile can load once and use many times.

    Each reads memory, depends on a `reduced` axis and on one of `along`, and on none of
    `reused_by`. In `exp(a[i, k]) * b[k, j]`, the one along `i` reused by `j` is `exp(a[i, k])`.
    """

    def is_reused(e: Expr) -> bool:
        return e.free.isdisjoint(reused_by)

    def varies(e: Expr) -> bool:
        return not e.free.isdisjoint(along) and not e.free.isdisjoint(reduced)

    nodes = rewrite.walk(*terms, enter=lambda e: not (is_reused(e) or isinstance(e, Load | Reduce)))
    return [e for e in nodes if varies(e) and is_reused(e) and e.reads_memory]


def upper(extent: Expr) -> Expr:
    """A bound on `extent` that holds in every iteration of the loops around it."""
    # Data, such as the length of a window, varies like an index.
    data = [e for e in traverse.loads(extent) if not e.free]
    extent = rewrite.replace(extent, {e: e.with_args((Var("datum", const(2)), TRUE)) for e in data})
    while extent.free:
        extent = algebra.extremes(extent, extent.free)[1]
    return extent


def block_sizes(axes: Sequence[Var], limit: int, multiple: int = 1) -> dict[Var, int]:
    """Sizes for blocks of about `limit` points. An axis that need not be split gets none.

    The last axes stay whole if they can, and the size along the very last is a multiple of
    `multiple`. Blocks are even: with a limit of 256, an axis of 300 gets 150, not 256 and 44.
    """
    sizes = {}
    for axis in reversed(axes):
        length, unit = cost.length(axis), multiple if axis is axes[-1] else 1
        largest = max(unit, limit // unit * unit)
        # An extent that is known only at run time is split if it can reach twice the limit.
        slack = 1 if isinstance(upper(axis.extent), Const) else 2
        if axis.extent.bounds[1] > largest * slack:
            count = _ceildiv(length, largest)
            size = _ceildiv(length, count) if count > 1 else largest
            sizes[axis] = _ceildiv(size, unit) * unit
        limit = max(1, limit // (_ceildiv(min(length, largest), unit) * unit))
    return dict(reversed(sizes.items()))


def _ceildiv(a: int, b: int) -> int:
    return -(-a // b)


def in_blocks(
    nest: Nest, sizes: Mapping[Var, int], body: Callable[[Nest, dict[Var, Var]], Block]
) -> Block:
    """Strip-mining: loops over blocks of `sizes`, around what `body` gives for one block.

    `body` also gets the block's axes, by the ones that they replace. The blocks of a reduction
    combine in memory. For a sum of 10 terms in blocks of 4:

        for block < 3 {
          y[0] add= sum[k < minimum(10 - block * 4, 4)](x[block * 4 + k]), overwrite if block == 0
        }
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
    """The nest after fusing all the axes that `fuse_axes` can, or only reduced ones if not `kept`.

    Short rows then share vectors: 3 rows of 5 elements take 4 vectors of 4, where they took 6.
    """
    for axes in (nest.kept if kept else (), nest.reduced):
        for outer, inner in itertools.permutations(axes, 2):
            if not any_ragged((outer, inner)) and (new := fuse_axes(nest, outer, inner)):
                return flattened(new, kept)
    return nest


def fuse_axes(nest: Nest, outer: Var, inner: Var) -> Nest | None:
    """The nest with one axis for both, in the place of `inner`, if it needs no division.

    That is when they appear only as `outer * inner.extent + inner`:

        y[i * 5 + j] = x[i * 5 + j] for i < 3, j < 5   ->   y[j] = x[j] for j < 15
    """
    if any((outer in e.free) != (inner in e.free) for e in (*nest.loads, *nest.expressions)):
        return None
    both = Var(inner.name, outer.extent * inner.extent)
    new = nest.map(lambda e: rewrite.substitute(e, {outer: ZERO, inner: both}))
    # The guess is right if undoing it gives the original.
    back = {both: outer * inner.extent + inner}
    if any(rewrite.substitute(a, back) is not b for a, b in zip(new.expressions, nest.expressions)):
        return None
    kept, reduced = (
        tuple(both if axis is inner else axis for axis in axes if axis is not outer)
        for axes in (nest.kept, nest.reduced)
    )
    return Nest(kept, reduced, new.results)
