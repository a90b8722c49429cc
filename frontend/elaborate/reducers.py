"""The language's reducers, in terms of the IR's."""

from __future__ import annotations

import functools
import math
from dataclasses import replace

from einsmith.dsl import syntax as s
from einsmith.dsl.diagnostics import CompileError
from einsmith.frontend.elaborate import arithmetic, checks, integers
from einsmith.frontend.elaborate.ranges import SourceIndex, checks_over
from einsmith.frontend.elaborate.scope import Scope
from einsmith.frontend.elaborate.values import Scalar, promote, truth, unify
from einsmith.frontend.ir import algebra, build, ordering, reducers, rewrite
from einsmith.frontend.ir.dtypes import BOOL, I64
from einsmith.frontend.ir.nodes import ONE, TRUE, ZERO, Const, Expr, Range, Var, const, product
from einsmith.frontend.ir.sites import Site

_MAX_TERMS = 2**30
"""A range that may be longer is taken to be limited only by the type of its limits."""


def reduce(kind: str, ranges: list[SourceIndex], body: Scalar) -> Scalar:
    if kind == "first":
        (index,) = ranges
        return _first(index, body)
    if kind in ("max", "min") and any(r.axis.is_ragged for r in ranges[1:]):
        # The gradient needs the winner's row-major position, which would overflow.
        return reduce(kind, ranges[:1], reduce(kind, ranges[1:], body))
    result = _reduced(kind, ranges, body)
    return replace(result, checks=checks_over(ranges, result.checks))


def ranked(
    node: s.Reducer, ranges: list[SourceIndex], body: Scalar, rank: Scalar, scope: Scope
) -> Scalar:
    """An order statistic. A value is the body at the position that the IR finds.

    So values and positions share one ordering, and a gradient is that of a subscript.
    """
    assert node.rank
    dtype = body.dtype if body.single is None else body.settled
    term = body.to(dtype) if dtype.is_float else body.stored(dtype)
    key = ordering.sort_key(term, descending=node.kind in ("max", "argmax"))
    bounds = [_bound(index, ranges, body, node) for index in ranges]
    if len(ranges) == 1:
        (only,) = ranges
        limits = only.axis.range
        upper = build.minimum(limits.upper, bounds[0]) if limits.bound is None else limits.upper
        axis, guard = Var(only.axis.name, Range(limits.lower, upper, bounds[0])), only.guard
    else:
        axis, guard = Var("term", product(bounds)), build.all_of(r.condition for r in ranges)

    def at(position: Expr, e: Expr) -> Expr:
        indices = algebra.unravel(position, bounds)
        return rewrite.substitute(e, dict(zip((r.axis for r in ranges), indices)))

    key, guard = at(axis.value, key), at(axis.value, guard)
    position = build.reduce(reducers.RANKED, [axis], key, guard, rank.expr)
    count, in_range = _count(ranges), checks.NONE
    if not build.implied(build.in_range([rank.expr], [count]), scope.facts):
        in_range = checks.in_range(rank.expr, count, Site(node.rank.span, node.kind, "rank"))
    needed = checks.union(checks_over(ranges, body.checks_as(dtype)), rank.checks_as(I64), in_range)
    if node.kind in ("argmax", "argmin"):
        return Scalar(ranges[0].origin + position, I64, checks=needed)
    if dtype.is_float:
        value = arithmetic.compute(functools.partial(at, position), unify(body), body)
        return replace(value, checks=needed)
    return Scalar(build.cast(at(position, term), dtype.computed), dtype, body.weak, checks=needed)


def _bound(index: SourceIndex, ranges: list[SourceIndex], body: Scalar, node: s.Reducer) -> Expr:
    """The most values that `index` can take without an error. A sort needs room for so many.

    In `min[p in lo..hi](x[p], r)` that is the size of `x`, as each value is checked against it.
    """
    axis = index.axis
    if axis.range.bound is not None:
        return axis.range.bound
    # A range may also lack a bound because that would be below 2, or as no data limits it.
    longest = algebra.extremes(axis.range.upper, axis.range.upper.free)[1]
    longest = const(longest.bounds[1]) if longest.reads_memory else longest
    if rewrite.hint(longest) < _MAX_TERMS:
        return build.maximum(longest, 2)
    if not any(axis in other.condition.free for other in ranges if other is not index):
        for check, condition in body.checks.items():
            slope, _ = algebra.linear(check.index, axis) or (ZERO, ZERO)
            always = condition is TRUE and check.guard is TRUE and not check.axes
            sized = not (check.extent.free or check.extent.reads_memory)
            if always and sized and isinstance(slope, Const) and slope.value:
                return check.extent
    message = f"this `{node.kind}` has a rank, so `{axis.name}` needs a range of limited length"
    note = f"limit it by a size or a number, as in `{axis.name} in lo..lo + minimum(hi - lo, N)`"
    raise CompileError(message, node.span, note=note)


def _count(ranges: list[SourceIndex]) -> Expr:
    """The number of terms."""
    axes, lengths = [r.axis for r in ranges], [r.length for r in ranges]
    if all(length.free.isdisjoint(axes) for length in lengths):
        return product(lengths)
    return build.reduce(reducers.SUM, axes, ONE, build.all_of(r.guard for r in ranges))


def _first(index: SourceIndex, body: Scalar) -> Scalar:
    """The search also stops where a check would fail, so only the last term needs checking."""
    axis, stops = index.axis, checks.failure(body.checks) | truth(body)
    first = build.reduce(reducers.FIRST, [axis], stops, index.guard)
    found, position = first < axis.bound, build.minimum(first, build.maximum(axis.bound - 1, 0))
    last_term = checks.under(found, checks.substituted(body.checks, {axis: position}))
    value = build.select(found, index.origin + position, index.stop)
    return Scalar(value, I64).after(index.checks, last_term)


def _reduced(kind: str, ranges: list[SourceIndex], body: Scalar) -> Scalar:
    """The result, with the checks of one term."""
    axes = [r.axis for r in ranges]
    guard = build.all_of(r.guard for r in ranges)

    def over(kind: str, e: Expr) -> Expr:
        return build.reduce(reducers.BY_NAME[kind], axes, e, guard)

    match kind:
        case "sum" | "prod":
            term = integers.modular(body)
            return arithmetic.compute(functools.partial(over, kind), promote(body), term)
        case "any" | "all":
            return Scalar(over(kind, truth(body)), BOOL, checks=body.checks)
        case "max" | "min" if body.dtype is BOOL:
            return _reduced("any" if kind == "max" else "all", ranges, body)
        case "max" | "min" if body.dtype.is_float:
            return arithmetic.compute(functools.partial(over, kind), unify(body), body)
        case "max" | "min":
            # In its own type, whose identity an empty reduction must give.
            extreme = over(kind, body.stored(body.dtype))
            value = build.cast(extreme, body.dtype.computed)
            return Scalar(value, body.dtype, body.weak, checks=body.checks_as(body.dtype))
        case "mean":
            number = _count(ranges)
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
    dtype = promote(body)[0] if body.single is None else body.settled
    found = only.origin + over(kind, body.to(dtype))
    return Scalar(build.maximum(found, only.start), I64, checks=body.checks_as(dtype))
