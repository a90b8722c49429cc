"""Solves a scatter-add into a gather, where its subscripts can be inverted."""

from __future__ import annotations

import math
from collections.abc import Sequence

from einsmith.frontend.ir import algebra, build, reducers, rewrite
from einsmith.frontend.ir.nodes import ONE, ZERO, Apply, Expr, Range, Var, limits
from einsmith.frontend.ir.program import Update
from einsmith.frontend.ir.rewrite import hint, typical_extent

_MAX_EXTRA_WORK = 8


def invert(update: Update, targets: Sequence[Var]) -> Expr | None:
    """What `update` adds to the element at `targets`; None if a scatter is the better way."""
    system = _System(update, targets)
    while system.equations:
        system.equations.sort(key=lambda e: len(e.free.intersection(system.unknowns)))
        if not system.solve_first():
            return None
    if not system.endless.isdisjoint(system.unknowns):
        return None
    elements, sources, terms = (
        math.prod(map(typical_extent, axes)) for axes in (targets, update.axes, system.unknowns)
    )
    if elements * terms > _MAX_EXTRA_WORK * (sources + elements):
        return None
    # The limits of a ragged axis may now depend on any of the rectangular ones.
    order = sorted(system.unknowns, key=lambda axis: axis.is_ragged)
    ends = [e for axis in order if axis.is_ragged for e in system.limits[axis]]
    axes, renamed = rewrite.with_limits(order, ends)
    guard = build.all_of([*system.conditions, system.guard])
    value, guard = (rewrite.substitute(e, renamed) for e in (system.value, guard))
    return build.reduce(reducers.SUM, axes, value, guard)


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
        self.endless = {i for e in self.equations for i in e.free if i.is_ragged}
        """The unknowns that must be solved for, as their limits could come to depend on them."""

    def solve_first(self) -> bool:
        equation = self.equations[0]
        if equation.free.isdisjoint(self.unknowns):
            self.guard = build.all_of([self.guard, self.equations.pop(0).equals(0)])
            return True
        if self._split_divided(equation):
            return True
        slopes = {}
        for unknown in self.unknowns:
            parts = algebra.linear(equation, unknown) if unknown in equation.free else None
            if parts and not (parts[0].free or parts[0].reads_memory):
                if parts[0].bounds[0] >= 1 or parts[0].bounds[1] <= -1:
                    slopes[unknown] = parts[0]
        if not slopes:
            return False
        units = [u for u, slope in slopes.items() if slope.bounds in ((1, 1), (-1, -1))]
        strides = [_magnitude(slope) for u, slope in slopes.items() if u not in units]
        unknown = max(units or slopes, key=typical_extent)
        slope, rest = algebra.split(equation, unknown)
        wanted = -rest if slope.bounds[0] > 0 else rest
        if units and strides:
            # For x[o * stride + r], the target fixes r modulo the stride: its phase.
            stride = min(strides, key=hint)
            coarse = self._quotient(unknown, stride)
            self.equations[0] = wanted // stride - coarse.value
            self._assign(unknown, coarse.value * stride + wanted % stride, [coarse])
        else:
            self.equations.pop(0)
            self.conditions.append((wanted % _magnitude(slope)).equals(0))
            self._assign(unknown, wanted // _magnitude(slope), [])
        return True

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
        """Of the `new` unknowns in `value`, the first is the one that grows with `unknown`."""

        def solved(e: Expr) -> Expr:
            return rewrite.substitute(e, {unknown: value})

        if unknown in self.endless:
            self.endless.update(new[:1])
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
