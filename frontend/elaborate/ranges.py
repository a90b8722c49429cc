"""Turns the explicit range of an index in the source into an index of the IR.

Limits that the index algebra can bound give a rectangle and a guard, which passes treat like any
other mask. Limits from data, or as irregular as `1 << i`, give a ragged index:

    j in 0..i + 1          j < N if j <= i
    j in i..i + 5          j < 5, which stands for i + j
    p in lo[i]..hi[i]      p in 0..hi[i] - lo[i], which stands for lo[i] + p
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from einsmith.frontend.elaborate import checks
from einsmith.frontend.elaborate.checks import Checks
from einsmith.frontend.elaborate.scope import Scope
from einsmith.frontend.elaborate.values import Scalar
from einsmith.frontend.ir import algebra, build, rewrite
from einsmith.frontend.ir.dtypes import I64
from einsmith.frontend.ir.nodes import (
    MAX_RAGGED_EXTENT,
    TRUE,
    ZERO,
    Expr,
    Poly,
    Range,
    Var,
    any_ragged,
    const,
)

_MAX_WIDTH = 2**30
"""Of a rectangle around limits that vary. A limit that is just some `i32` makes a wider one."""


@dataclass(frozen=True)
class SourceIndex:
    """An index of the source, `origin + axis`, which runs from `start` up to `stop`."""

    axis: Var
    origin: Expr
    start: Expr
    stop: Expr
    guard: Expr = TRUE
    checks: Checks = field(default_factory=dict)
    """Those of its limits."""

    @property
    def value(self) -> Expr:
        return self.origin + self.axis.value

    @property
    def condition(self) -> Expr:
        """What holds for just the values of `axis` that the source runs over."""
        return build.domain([self.axis], self.guard)

    @property
    def is_static(self) -> bool:
        """Whether sizes and attributes decide its range."""
        return self.condition is TRUE and not (self.axis.is_ragged or self.stop.free)

    @property
    def length(self) -> Expr:
        if self.axis.is_ragged:
            return _ragged_length(self.start, self.stop)
        return build.maximum(self.stop - self.start, 0)


def up_to(name: str, extent: Expr) -> SourceIndex:
    return SourceIndex(Var(name, extent), ZERO, ZERO, extent)


def between(name: str, lower: Scalar, upper: Scalar, scope: Scope) -> SourceIndex:
    start, stop, needed = lower.expr, upper.expr, checks.union(lower.checks, upper.checks)
    if rectangle := _rectangle(start, stop):
        origin, extent = rectangle
        axis = Var(name, scope.sizes.extent(extent))
        guard = (origin + axis.value >= start) & (origin + axis.value < stop)
        return SourceIndex(axis, origin, start, stop, guard, needed)
    if algebra.proves(start) and (bound := _bound(stop)):
        # The index stays a plain subscript, which is known to be below the bound.
        values = Range(build.minimum(start, bound), build.maximum(stop, 0), bound)
        if values.is_ragged:
            return SourceIndex(Var(name, values), ZERO, start, stop, TRUE, needed)
    length = build.minimum(_ragged_length(start, stop), MAX_RAGGED_EXTENT)
    bound = _bound(length) if length.reads_memory else None
    if length.reads_memory and algebra.proves(start) and stop.bounds[1] < 2:
        # It has one value at most, though the algebra may know only the type of its start.
        bound = const(2)
    axis = Var(name, Range(ZERO, length, bound))
    return SourceIndex(axis, start, start, stop, TRUE, needed)


def checks_over(indices: Sequence[SourceIndex], inner: Checks) -> Checks:
    """The checks of something that needs `inner` at all values of `indices`."""
    if any(index.axis.bound is ZERO for index in indices):
        return checks.NONE
    for index in reversed(indices):
        inner = checks.union(index.checks, checks.binds([index.axis], index.guard, inner))
    return inner


def _ragged_length(start: Expr, stop: Expr) -> Expr:
    difference = stop - start
    if isinstance(difference, Poly) and difference.bounds == I64.range:
        # The two may be so far apart that their difference wraps.
        farthest = build.minimum(start, I64.range[1] - MAX_RAGGED_EXTENT) + MAX_RAGGED_EXTENT
        difference = build.minimum(build.maximum(stop, start), farthest) - start
    return build.maximum(difference, 0)


def _bound(limit: Expr) -> Expr | None:
    """What `limit` never exceeds, in terms of sizes, if that says more than its type does."""
    bound = algebra.extremes(limit, limit.free)[1]
    bound = const(bound.bounds[1]) if bound.reads_memory else bound
    return bound if bound.bounds[0] >= 2 and rewrite.hint(bound) < _MAX_WIDTH else None


def _rectangle(start: Expr, stop: Expr) -> tuple[Expr, Expr] | None:
    """An origin and an extent that cover the range.

    There are none if a limit is data, or the algebra knows only its type, as of `1 << i`.
    """
    outer = start.free | stop.free
    if start.reads_memory or stop.reads_memory or any_ragged(outer):
        return None
    width = algebra.extremes(stop - start, outer)[1]
    starts, stops = algebra.extremes(start, outer), algebra.extremes(stop, outer)
    farthest = max(abs(rewrite.hint(end)) for end in (*starts, *stops))
    if outer and (farthest >= MAX_RAGGED_EXTENT or rewrite.hint(width) >= _MAX_WIDTH):
        return None
    lowest, highest = starts[0], stops[1]
    # A narrow band slides with its start; a triangle keeps the index as a plain subscript.
    slides = 2 * rewrite.hint(width) <= rewrite.hint(highest - lowest)
    return (start, width) if slides else (lowest, highest - lowest)
