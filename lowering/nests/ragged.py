"""Turns conditions on an index into the bounds of its loop."""

from __future__ import annotations

import functools
from collections.abc import Collection, Sequence
from typing import NamedTuple

from einsmith.frontend.ir import algebra, build
from einsmith.frontend.ir.nodes import ONE, ZERO, Apply, Expr, Var
from einsmith.lowering import cost
from einsmith.lowering.loop_ir.loops import lane_of, lane_reduce

_MIN_EXTENT = 16
"""Shorter loops gain less from bounds than they lose by no longer being regular."""


class Bounds(NamedTuple):
    start: Expr
    stop: Expr
    rest: Expr
    """The part of the guard that the bounds do not imply."""


def bounds(guard: Expr, axis: Var, inner: Collection[Var]) -> Bounds:
    """The range of `axis` outside which `guard` is false, whatever the `inner` indices are."""
    start, stop = ZERO, axis.bound
    before: list[Expr] = []
    rest: list[Expr] = []
    for part in build.conjuncts(guard):
        limit = part.args[0] if isinstance(part, Apply) and part.op == "nonneg" else None
        slope, offset = (algebra.linear(limit, axis) if limit is not None else None) or (ZERO, ZERO)
        if not part.free.isdisjoint(inner):
            rest.append(part)
        elif axis not in part.free:
            before.append(part)
        elif slope is ONE:
            start = build.maximum(start, -offset)
        elif build.is_constant(slope, -1):
            stop = build.minimum(stop, offset + 1)
        else:
            rest.append(part)
    runs = build.all_of(before)
    return Bounds(build.where(runs, start), build.where(runs, stop), build.all_of(rest))


def narrowed(
    guards: Sequence[Expr], hints: Sequence[Expr], axis: Var, inner: Collection[Var]
) -> tuple[Expr, Var, list[Expr]]:
    """A value of `axis` in terms of a new index that covers all `guards`, and what is left of them.

    Where its hint is false, a guard need not be covered.
    """
    if not axis.is_ragged and cost.length(axis) < _MIN_EXTENT:
        return axis, axis, list(guards)
    conditions = [build.all_of(pair) for pair in zip(hints, guards)]
    found = [bounds(condition, axis, inner) for condition in conditions]
    starts = list(dict.fromkeys(b.start for b in found))
    stops = list(dict.fromkeys(b.stop for b in found))
    exact = len(starts) == len(stops) == 1 and not (lane_of(starts[0]) or lane_of(stops[0]))
    widest = [found[conditions.index(condition)] for condition in _weakest(conditions)]
    start = _hull("minimum", [b.start for b in widest])
    stop = _hull("maximum", [b.stop for b in widest])
    left = [b.rest for b in found] if exact else list(guards)
    if start is ZERO and stop is axis.bound and not axis.is_ragged:
        return axis, axis, left
    index = Var(axis.name, build.maximum(stop - start, 0))
    return start + index.value, index, left


def _weakest(conditions: Sequence[Expr]) -> list[Expr]:
    """Some of `conditions`, of which one holds wherever any of them does."""

    def covers(a: Expr, b: Expr) -> bool:
        return build.implied(a, build.conjuncts(b))

    kept: list[Expr] = []
    for condition in dict.fromkeys(conditions):
        if not any(covers(other, condition) for other in kept):
            kept = [*(other for other in kept if not covers(condition, other)), condition]
    return kept


Part = tuple[Expr, Expr, Sequence[Expr]]
"""A start, an extent, and the guards that are needed there."""


def around_common(guards: Sequence[Expr], axis: Var) -> list[Part]:
    """If the bounds of `guards` differ, the parts of `axis` before, in and after their overlap."""
    found = [bounds(guard, axis, ()) for guard in guards]
    starts, stops = (list(dict.fromkeys(b[n] for b in found)) for n in (0, 1))
    irregular = any(lane_of(e) or e.reads_memory for e in (*starts, *stops, axis.extent))
    if irregular or len(starts) == len(stops) == 1 or axis.extent.bounds[1] < _MIN_EXTENT:
        return []
    low = ZERO if starts == [ZERO] else build.minimum(_hull("maximum", starts), axis.extent)
    high = axis.extent if stops == [axis.extent] else build.maximum(_hull("minimum", stops), low)
    rest = [b.rest for b in found]
    return [(ZERO, low, guards), (low, high - low, rest), (high, axis.extent - high, guards)]


def _hull(op: str, values: Sequence[Expr]) -> Expr:
    value = functools.reduce(functools.partial(build.apply, op), values)
    return lane_reduce(op, value, lane) if (lane := lane_of(value)) else value
