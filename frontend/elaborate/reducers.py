"""The language's reducers, in terms of the IR's."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass

from einsmith.frontend.elaborate import arithmetic, integers
from einsmith.frontend.elaborate.scope import Scope
from einsmith.frontend.elaborate.values import Scalar, promote, truth, unify
from einsmith.frontend.ir import algebra, build, rewrite
from einsmith.frontend.ir.dtypes import BOOL, I64
from einsmith.frontend.ir.nodes import ONE, TRUE, UNBOUNDED, Expr, Poly, Var, product

_MAX_WIDTH = 2**30
"""Of a rectangle around ends that vary. An end that is just some `i32` makes a wider one."""


@dataclass(frozen=True)
class Range:
    """An index of the source, `origin + axis`, which runs from `start` up to `stop`.

    The IR's axes are rectangular, so bounds that vary become a `guard`.
    """

    axis: Var
    origin: Expr
    start: Expr
    stop: Expr
    guard: Expr = TRUE

    @property
    def index(self) -> Expr:
        return self.origin + self.axis.value


def _length(axis: Var, start: Expr, stop: Expr) -> Expr:
    difference, most = stop - start, UNBOUNDED.bounds[1]
    may_wrap = isinstance(difference, Poly) and difference.bounds == I64.range
    if may_wrap and axis.extent is UNBOUNDED:
        # The two may be so far apart that their difference wraps.
        farthest = build.minimum(start, I64.range[1] - most) + most
        difference = build.minimum(build.maximum(stop, start), farthest) - start
    return build.maximum(difference, 0)


def _rectangle(start: Expr, stop: Expr) -> tuple[Expr, Expr] | None:
    """An origin and an extent that cover the range.

    There are none if an end is data, or the algebra knows only its type, as of `1 << i`.
    """
    outer = start.free | stop.free
    if start.reads_memory or stop.reads_memory or any(i.extent is UNBOUNDED for i in outer):
        return None
    width = algebra.extremes(stop - start, outer)[1]
    starts, stops = algebra.extremes(start, outer), algebra.extremes(stop, outer)
    farthest = max(abs(rewrite.hint(end)) for end in (*starts, *stops))
    if outer and (farthest >= UNBOUNDED.bounds[1] or rewrite.hint(width) >= _MAX_WIDTH):
        return None
    lowest, highest = starts[0], stops[1]
    # A narrow band slides with its start; a triangle keeps the index as a plain subscript.
    slides = 2 * rewrite.hint(width) <= rewrite.hint(highest - lowest)
    return (start, width) if slides else (lowest, highest - lowest)


def bounded(name: str, start: Expr, stop: Expr, scope: Scope) -> Range:
    rectangle = _rectangle(start, stop)
    if rectangle is None:
        axis = Var(name, UNBOUNDED)
        length = build.minimum(_length(axis, start, stop), UNBOUNDED.bounds[1])
        return Range(axis, start, start, stop, axis < length)
    origin, extent = rectangle
    axis = Var(name, scope.sizes.extent(extent))
    index = origin + axis.value
    return Range(axis, origin, start, stop, (index >= start) & (index < stop))


def reduce(kind: str, ranges: list[Range], body: Scalar) -> Scalar:
    if kind in ("max", "min") and any(r.axis.extent is UNBOUNDED for r in ranges[1:]):
        # The gradient needs the winner's row-major position, which would overflow.
        return reduce(kind, ranges[:1], reduce(kind, ranges[1:], body))
    axes = [r.axis for r in ranges]
    guard = build.all_of(r.guard for r in ranges)

    def over(kind: str, e: Expr) -> Expr:
        return build.reduce(kind, axes, e, guard)

    match kind:
        case "sum" | "prod":
            term = integers.modular(body)
            return arithmetic.compute(functools.partial(over, kind), promote(body), term)
        case "any" | "all":
            return Scalar(over(kind, truth(body)), BOOL)
        case "max" | "min" if body.dtype is BOOL:
            return reduce("any" if kind == "max" else "all", ranges, body)
        case "max" | "min" if body.dtype.is_float:
            return arithmetic.compute(functools.partial(over, kind), unify(body), body)
        case "max" | "min":
            # In its own type, whose identity an empty reduction must give.
            extreme = over(kind, body.stored(body.dtype))
            return Scalar(build.cast(extreme, body.dtype.computed), body.dtype, body.weak)
        case "mean":
            lengths = [_length(r.axis, r.start, r.stop) for r in ranges]
            independent = all(length.free.isdisjoint(axes) for length in lengths)
            number = product(lengths) if independent else over("sum", ONE)
            return arithmetic.compute(
                lambda e: over("sum", e) / build.cast(number, e.dtype),
                arithmetic.as_float(body),
                body,
            )
        case "logsumexp":

            def logsumexp(e: Expr) -> Expr:
                peak = build.apply("stop_gradient", over("max", e))
                total = over("sum", build.apply("exp", e - peak))
                finite = build.apply("abs", peak) < math.inf
                return build.select(finite, build.apply("log", total) + peak, peak)

            return arithmetic.compute(logsumexp, arithmetic.as_float(body), body)
    (only,) = ranges
    if kind == "first":
        position = over(kind, truth(body))
        return Scalar(
            build.select(position < only.axis.extent, only.origin + position, only.stop), I64
        )
    found = only.origin + over(
        kind, body.to(promote(body)[0] if body.single is None else body.settled)
    )
    return Scalar(build.maximum(found, only.start), I64)
