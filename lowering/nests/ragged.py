"""Loop bounds from guards: a loop skips the values of its index at which no guard holds.

    for k < 32 { ... if k <= i }   ->   for k < i + 1 { ... }

This is how a ragged range, a causal mask or a window's padding shortens a loop. Only a condition
in which the index has a coefficient of 1 or -1 becomes a bound. Any other stays in the guard.

One loop may serve several rows of a register tile and the lanes of a vector, each with bounds of
its own. It then covers their hull, and each keeps its guard.
"""

from __future__ import annotations

import functools
from collections.abc import Collection, Sequence
from typing import NamedTuple

from einsmith.frontend.ir import algebra, build
from einsmith.frontend.ir.nodes import ONE, ZERO, Apply, Expr, Var
from einsmith.lowering import cost
from einsmith.lowering.loop_ir.loops import lane_of, lane_reduce

_MIN_EXTENT = 16
"""A shorter loop gains less from bounds than it loses by no longer having a constant extent."""


class Bounds(NamedTuple):
    """From `start` up to, not including, `stop`, which may be less than `start`."""

    start: Expr
    stop: Expr
    rest: Expr
    """The part of the guard that the bounds do not imply."""


def bounds(guard: Expr, axis: Var, inner: Collection[Var]) -> Bounds:
    """The range of `axis` outside which `guard` is false, whatever the `inner` indices are.

    A condition that depends on neither empties the range when it is false.
    """
    start, stop = ZERO, axis.bound
    invariant: list[Expr] = []
    rest: list[Expr] = []
    for part in build.conjuncts(guard):
        slope, offset = linear_condition(part, axis)
        if not part.free.isdisjoint(inner):
            rest.append(part)
        elif axis not in part.free:
            invariant.append(part)
        elif slope is ONE:
            start = build.maximum(start, -offset)
        elif build.is_constant(slope, -1):
            stop = build.minimum(stop, offset + 1)
        else:
            rest.append(part)
    runs = build.all_of(invariant)
    return Bounds(build.where(runs, start), build.where(runs, stop), build.all_of(rest))


def linear_condition(condition: Expr, axis: Var) -> tuple[Expr, Expr]:
    """The slope and offset of `slope * axis + offset >= 0`, or zeros for any other condition."""
    if isinstance(condition, Apply) and condition.op == "nonneg":
        return algebra.linear(condition.args[0], axis) or (ZERO, ZERO)
    return ZERO, ZERO


def narrowed(
    guards: Sequence[Expr], needed: Sequence[Expr], axis: Var, inner: Collection[Var]
) -> tuple[Expr, Var, list[Expr]]:
    """A loop over the values of `axis` at which some guard holds together with its `needed`.

    Gives the value of `axis` in terms of the loop's index, that index, and the guards that the body
    must still test. If nothing can be skipped, the index is `axis` itself.
    """
    if not axis.is_ragged and cost.length(axis) < _MIN_EXTENT:
        return axis, axis, list(guards)
    conditions = [build.all_of(pair) for pair in zip(needed, guards)]
    found = [bounds(condition, axis, inner) for condition in conditions]
    starts = list(dict.fromkeys(b.start for b in found))
    stops = list(dict.fromkeys(b.stop for b in found))
    # Bounds replace conditions only if all guards and all lanes have the same ones.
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


class Part(NamedTuple):
    """A stretch of a loop, and the guards that it must test."""

    start: Expr
    extent: Expr
    guards: Sequence[Expr]


def split_at_overlap(guards: Sequence[Expr], axis: Var) -> list[Part]:
    """The parts of `axis` before, in and after the range where the bounds of all `guards` overlap.

    For `k <= i` and `k <= i + 1`, the middle part is `k < i + 1`, and tests neither. There are no
    parts if the bounds are all equal, if they vary by lane or with data, or if the loop is short.
    """
    found = [bounds(guard, axis, ()) for guard in guards]
    starts = list(dict.fromkeys(b.start for b in found))
    stops = list(dict.fromkeys(b.stop for b in found))
    irregular = any(lane_of(e) or e.reads_memory for e in (*starts, *stops, axis.extent))
    if irregular or len(starts) == len(stops) == 1 or axis.extent.bounds[1] < _MIN_EXTENT:
        return []
    low = ZERO if starts == [ZERO] else build.minimum(_hull("maximum", starts), axis.extent)
    high = axis.extent if stops == [axis.extent] else build.maximum(_hull("minimum", stops), low)
    return [
        Part(ZERO, low, guards),
        Part(low, high - low, [b.rest for b in found]),
        Part(high, axis.extent - high, guards),
    ]


def _hull(op: str, values: Sequence[Expr]) -> Expr:
    """The minimum or maximum of `values`, over all their lanes too."""
    value = functools.reduce(functools.partial(build.apply, op), values)
    return lane_reduce(op, value, lane) if (lane := lane_of(value)) else value
