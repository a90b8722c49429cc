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
from einsmith.frontend.ir import build, reducers
from einsmith.frontend.ir.dtypes import BOOL, I64
from einsmith.frontend.ir.nodes import ONE, Expr, product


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
    raise CompileError(f"`{node.kind}` takes one expression", node.span)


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
            lengths = [r.length for r in ranges]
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
    dtype = promote(body)[0] if body.single is None else body.settled
    found = only.origin + over(kind, body.to(dtype))
    return Scalar(build.maximum(found, only.start), I64, checks=body.checks_as(dtype))
