"""Turns a scatter-add into a gather, by solving its subscripts for its axes.

The element at `j` gets the sum of the updates whose subscripts equal `j`. Each subscript gives one
equation. An axis that an equation determines is replaced by its solution, under the condition that
this is in the axis's range. The other axes remain, and are summed over.

    y[i] += g[i, k]            ->   y[j] = sum[k](g[j, k])
    y[2 * i] += g[i]           ->   y[j] = select(j % 2 == 0, g[j // 2], 0)
    y[i + k] += g[i] * w[k]    ->   y[j] = sum[k if 0 <= j - k < N](g[j - k] * w[k])
    y[i // 2] += g[i]          ->   y[j] = sum[r < 2](g[j * 2 + r])

It gives up on an equation that is linear in no axis, like that of `y[ids[i]]`, and where the gather
would evaluate many more terms than the scatter has updates.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from einsmith.frontend.ir import algebra, build, reducers, rewrite
from einsmith.frontend.ir.nodes import ONE, ZERO, Apply, Expr, Range, Var, limits
from einsmith.frontend.ir.program import Update
from einsmith.frontend.ir.rewrite import hint, typical_extent

_MAX_EXTRA_WORK = 8
"""How many terms a gather may have for each update and each element of the scatter."""


def invert(update: Update, targets: Sequence[Var]) -> Expr | None:
    """What `update` adds to the element at `targets`; None if a scatter is the better way."""
    system = _System(update, targets)
    while system.equations:
        # An equation with few unknowns leaves little choice, so it goes first.
        system.equations.sort(key=lambda e: len(e.free.intersection(system.unknowns)))
        if not system.solve_first():
            return None
    if not system.must_solve.isdisjoint(system.unknowns):
        return None
    elements, updates, terms = map(_points, (targets, update.axes, system.unknowns))
    if elements * terms > _MAX_EXTRA_WORK * (updates + elements):
        return None
    # The limits of a ragged axis may now depend on any of the rectangular ones.
    order = sorted(system.unknowns, key=lambda axis: axis.is_ragged)
    ends = [e for axis in order if axis.is_ragged for e in system.limits[axis]]
    axes, renamed = rewrite.with_limits(order, ends)
    guard = build.all_of([*system.conditions, system.guard])
    value, guard = (rewrite.substitute(e, renamed) for e in (system.value, guard))
    return build.reduce(reducers.SUM, axes, value, guard)


def _points(axes: Sequence[Var]) -> int:
    return math.prod(map(typical_extent, axes))


class _System:
    """Expressions that must be zero, in the update's axes, which are solved for one at a time."""

    def __init__(self, update: Update, targets: Sequence[Var]) -> None:
        axes, values = rewrite.fresh_axes(update.axes, {})
        *indices, self.value, self.guard = (
            rewrite.substitute(e, values) for e in (*update.indices, update.value, update.guard)
        )
        self.unknowns = [axis for axis in axes if axis.bound is not ONE]
        self.limits = {axis: limits([axis]) for axis in axes if axis.is_ragged}
        """Those of the ragged unknowns, with the solutions so far substituted."""
        self.equations = [index - target.value for index, target in zip(indices, targets)]
        self.conditions: list[Expr] = []
        """That each solution so far is an integer, and in the range of its unknown."""
        self.must_solve = {i for e in self.equations for i in e.free if i.is_ragged}
        """The ragged unknowns in the equations. If one were left, its limits could depend on it."""

    def solve_first(self) -> bool:
        """Remove or simplify the first equation. False if neither can be done."""
        equation = self.equations[0]
        if equation.free.isdisjoint(self.unknowns):
            self.guard = build.all_of([self.guard, self.equations.pop(0).equals(0)])
            return True
        if self._split_divided(equation):
            return True
        slopes = self._slopes(equation)
        if not slopes:
            return False
        unit_slope = [u for u, slope in slopes.items() if slope.bounds in ((1, 1), (-1, -1))]
        strides = [_magnitude(slope) for u, slope in slopes.items() if u not in unit_slope]
        # Solving for the longest axis leaves the shortest sum.
        unknown = max(unit_slope or slopes, key=typical_extent)
        slope, rest = algebra.split(equation, unknown)
        wanted = -rest if slope.bounds[0] > 0 else rest
        if unit_slope and strides:
            # In `o * stride + r = j`, only the `r` that equal `j` modulo the stride have an `o`.
            # With `r = coarse * stride + j % stride`, the sum visits just those.
            stride = min(strides, key=hint)
            coarse = self._quotient(unknown, stride)
            self.equations[0] = wanted // stride - coarse.value
            self._assign(unknown, coarse.value * stride + wanted % stride, [coarse])
        else:
            self.equations.pop(0)
            self.conditions.append((wanted % _magnitude(slope)).equals(0))
            self._assign(unknown, wanted // _magnitude(slope), [])
        return True

    def _slopes(self, equation: Expr) -> dict[Var, Expr]:
        """The coefficients of the unknowns, where they depend on sizes alone and cannot be zero."""
        slopes = {}
        for unknown in self.unknowns:
            if unknown in equation.free and (parts := algebra.linear(equation, unknown)):
                slope = parts[0]
                nonzero = slope.bounds[0] >= 1 or slope.bounds[1] <= -1
                # Solving `lo[i] + k = j` for a ragged `k` would search all rows for each element.
                searches = unknown.is_ragged and parts[1].reads_memory
                if nonzero and not (slope.free or slope.reads_memory or searches):
                    slopes[unknown] = slope
        return slopes

    def _split_divided(self, equation: Expr) -> bool:
        """Write an unknown `i` that appears as `i // n` or `i % n` as `high * n + low`."""
        for e in rewrite.walk(equation, enter=lambda e: not isinstance(e, Apply)):
            match e:
                case Apply("floordiv" | "mod", (Var() as i, n)) if i in self.unknowns:
                    if not (n.free or n.reads_memory) and n.bounds[0] >= 2:
                        high, low = self._quotient(i, n), Var(i.name, n)
                        self._assign(i, high.value * n + low, [high, low])
                        return True
        return False

    def _quotient(self, unknown: Var, divisor: Expr) -> Var:
        """A new unknown for `unknown // divisor`."""
        if not unknown.is_ragged:
            return Var(unknown.name, algebra.ceildiv(unknown.extent, divisor))
        upper = algebra.ceildiv(self.limits[unknown][1], divisor)
        quotient = Var(unknown.name, Range(ZERO, upper, None))
        self.limits[quotient] = limits([quotient])
        return quotient

    def _assign(self, unknown: Var, value: Expr, new: list[Var]) -> None:
        """Substitute `value`. Of the `new` unknowns in it, the first grows with `unknown`."""

        def solved(e: Expr) -> Expr:
            return rewrite.substitute(e, {unknown: value})

        if unknown in self.must_solve:
            self.must_solve.update(new[:1])
        at = self.unknowns.index(unknown)
        self.unknowns[at : at + 1] = [axis for axis in new if axis.bound is not ONE]
        inside = build.in_range([value], [unknown.bound])
        if unknown.is_ragged:
            lower, upper = self.limits.pop(unknown)
            inside = Range(lower, upper, None).contains(value)
        self.conditions = [*map(solved, self.conditions), inside]
        self.limits = {axis: list(map(solved, ends)) for axis, ends in self.limits.items()}
        self.equations = list(map(solved, self.equations))
        self.value, self.guard = solved(self.value), solved(self.guard)


def _magnitude(slope: Expr) -> Expr:
    return slope if slope.bounds[0] > 0 else -slope
