"""Solves a scatter-add into a gather, where its subscripts can be inverted."""

from __future__ import annotations

import math
from collections.abc import Sequence

from einsmith.frontend.ir import algebra, build, rewrite
from einsmith.frontend.ir.nodes import ONE, UNBOUNDED, Apply, Expr, Var
from einsmith.frontend.ir.program import Update
from einsmith.frontend.ir.rewrite import hint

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
        math.prod(hint(axis.extent) for axis in axes)
        for axes in (targets, update.axes, system.unknowns)
    )
    if elements * terms > _MAX_EXTRA_WORK * (sources + elements):
        return None
    guard = build.all_of([*system.conditions, system.guard])
    # The limit of an unbounded axis may now depend on any of the others.
    axes = sorted(system.unknowns, key=lambda axis: axis.extent is UNBOUNDED)
    return build.reduce("sum", axes, system.value, guard)


class _System:
    """Expressions that must be zero, in the update's axes, which are solved for one at a time."""

    def __init__(self, update: Update, targets: Sequence[Var]) -> None:
        fresh = {axis: axis.fresh() for axis in update.axes}
        values = {axis: new.value for axis, new in fresh.items()}
        update = update.map(lambda e: rewrite.substitute(e, values))
        self.unknowns = [axis for axis in fresh.values() if axis.extent is not ONE]
        self.equations = [index - target.value for index, target in zip(update.indices, targets)]
        self.value, self.guard = update.value, update.guard
        self.conditions: list[Expr] = []
        self.endless = {i for e in self.equations for i in e.free if i.extent is UNBOUNDED}
        """The unknowns that must be solved for, as the guard may then no longer limit them."""

    def solve_first(self) -> bool:
        equation = self.equations[0]
        if equation.free.isdisjoint(self.unknowns):
            # Last, as it may evaluate a subscript that only the guard makes safe.
            self.guard = build.all_of([self.guard, self.equations.pop(0).equals(0)])
            return True
        if self._split_divided(equation):
            return True
        slopes = {}
        for unknown in self.unknowns:
            parts = algebra.linear(equation, unknown) if unknown in equation.free else None
            if parts and not (parts[0].free or parts[0].reads_memory or parts[1].fallible):
                if parts[0].bounds[0] >= 1 or parts[0].bounds[1] <= -1:
                    slopes[unknown] = parts[0]
        if not slopes:
            return False
        units = [u for u, slope in slopes.items() if slope.bounds in ((1, 1), (-1, -1))]
        strides = [_magnitude(slope) for u, slope in slopes.items() if u not in units]
        unknown = max(units or slopes, key=lambda u: hint(u.extent))
        slope, rest = algebra.split(equation, unknown)
        wanted = -rest if slope.bounds[0] > 0 else rest
        if units and strides:
            # For x[o * stride + r], the target fixes r modulo the stride: its phase.
            stride = min(strides, key=hint)
            coarse = Var(unknown.name, algebra.ceildiv(unknown.extent, stride))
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
                        high, low = Var(i.name, algebra.ceildiv(i.extent, n)), Var(i.name, n)
                        self._assign(i, high.value * n + low, [high, low])
                        return True
        return False

    def _assign(self, unknown: Var, value: Expr, new: list[Var]) -> None:
        """Of the `new` unknowns in `value`, the first is the one that grows with `unknown`."""

        def solved(e: Expr) -> Expr:
            return rewrite.substitute(e, {unknown: value})

        if unknown in self.endless:
            self.endless.update(new[:1])
        at = self.unknowns.index(unknown)
        self.unknowns[at : at + 1] = [axis for axis in new if axis.extent is not ONE]
        self.conditions = [*map(solved, self.conditions), build.in_range([value], [unknown.extent])]
        self.equations = list(map(solved, self.equations))
        self.value, self.guard = solved(self.value), solved(self.guard)


def _magnitude(slope: Expr) -> Expr:
    return slope if slope.bounds[0] > 0 else -slope
