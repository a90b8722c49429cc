"""The run-time checks that a value depends on, kept beside it until they become assertions.

The source is lazy: in `where(c, x[ids[i]], 0)` a bad subscript is an error only where `c` holds.
The IR's expressions are pure, so elaboration tracks that on the side. Each value has a table from
its checks to the conditions under which it needs them. An operator takes the `union` of its
operands' tables, a choice puts each side's `under` its condition, and a reducer `binds` its indices
in them. A table has one entry for a check however many paths lead to it.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from einsmith.frontend.ir import build, reducers, rewrite
from einsmith.frontend.ir import program as ir
from einsmith.frontend.ir.nodes import FALSE, ONE, TRUE, ZERO, Expr, Var, const
from einsmith.frontend.ir.sites import Site

_MAX_REPEATS = 16
"""How many times over a reader may make a tensor's checks, before it checks it whole instead."""


class Check(NamedTuple):
    """That `0 <= index < extent`, for all `axes` where `guard` holds."""

    index: Expr  # type: ignore[assignment]
    extent: Expr
    site: Site
    axes: tuple[Var, ...] = ()
    """Those of the reducers that it stands in."""
    guard: Expr = TRUE


Checks = Mapping[Check, Expr]
"""Checks in the order of evaluation, each with the condition under which it is needed."""

NONE: Checks = {}


def in_range(index: Expr, extent: Expr, site: Site) -> Checks:
    return NONE if build.in_range([index], [extent]) is TRUE else {Check(index, extent, site): TRUE}


def holds(condition: Expr, site: Site) -> Checks:
    return in_range(build.select(condition, ZERO, const(-1)), ONE, site)


def union(*tables: Checks) -> Checks:
    tables = tuple(filter(None, tables))
    if len(tables) <= 1:
        return tables[0] if tables else NONE
    merged = dict(tables[0])
    for check, condition in (item for table in tables[1:] for item in table.items()):
        merged[check] = build.either(merged.get(check, FALSE), condition)
    return merged


def under(condition: Expr, checks: Checks) -> Checks:
    narrowed = ((check, build.all_of([condition, own])) for check, own in checks.items())
    return {check: needed for check, needed in narrowed if needed is not FALSE}


def binds(axes: Sequence[Var], guard: Expr, checks: Checks) -> Checks:
    """The checks of something that needs `checks` for all `axes` where `guard` holds."""
    return {
        check._replace(
            axes=(*axes, *check.axes), guard=build.all_of([guard, own, check.guard])
        ): TRUE
        for check, own in checks.items()
    }


def substituted(checks: Checks, values: Mapping[Var, Expr]) -> Checks:
    tables = []
    for check, condition in checks.items():
        axes, inner = rewrite.fresh_axes(check.axes, values)
        index, extent, guard = (
            rewrite.substitute(e, inner) for e in (check.index, check.extent, check.guard)
        )
        if build.in_range([index], [extent]) is not TRUE:
            new = Check(index, extent, check.site, axes, guard)
            tables.append(under(rewrite.substitute(condition, values), {new: TRUE}))
    return union(*tables)


def rewritten(checks: Checks, change: ir.Rewrite) -> Checks:
    """`checks`, whose axes are not ragged, with a `change` to each expression."""
    tables = []
    for check, condition in checks.items():
        index, extent, guard = map(change, (check.index, check.extent, check.guard))
        new = Check(index, extent, check.site, check.axes, guard)
        tables.append(under(change(condition), {new: TRUE}))
    return union(*tables)


def failure(checks: Checks) -> Expr:
    """The condition that one of `checks` fails. Its loops end at the first that does."""
    conditions = []
    for check, condition in checks.items():
        fails = check.guard & ~build.in_range([check.index], [check.extent])
        for axis in reversed(check.axes):
            fails = build.reduce(reducers.FIRST, [axis], fails) < axis.bound
        conditions.append(condition & fails)
    return functools.reduce(lambda a, b: a | b, conditions, FALSE)


def assertions(checks: Checks, axes: Sequence[Var]) -> list[ir.Assert]:
    """Those that make `checks` at all `axes`.

    The ones that need a reduction come last, as the others may be what refuses its range.
    """
    bound = binds(axes, TRUE, checks)
    found = (ir.Assert(c.axes, c.index, c.extent, c.guard, c.site) for c in bound)
    live = (statement for statement in found if not statement.empty)
    return sorted(live, key=lambda statement: any(e.reduces for e in statement.expressions))


@dataclass(frozen=True, eq=False)
class Deferred:
    """The checks of a tensor's definition, which its readers make for the elements that they need.

    e[i] = table[ids[i]]
    y[i] = where(ids[i] >= 0, e[i], 0)      # raises nothing for an id of -1
    """

    axes: tuple[Var, ...]
    checks: Checks
    in_scan: bool

    def at(self, indices: Sequence[Expr]) -> Checks:
        place = dict(zip(self.axes, indices))
        tables = []
        for check, condition in self.checks.items():
            own = [axis for axis in self.axes if axis in check.index.free]
            reads = _points({index for axis in own for index in place[axis].free})
            if (
                check.index.reads_memory
                and not self.in_scan
                and reads > _MAX_REPEATS * _points(own)
            ):
                tables.append(substituted(binds(self.axes, TRUE, {check: condition}), {}))
            else:
                tables.append(substituted({check: condition}, place))
        return union(*tables)


def _points(axes: Iterable[Var]) -> int:
    return math.prod(map(rewrite.typical_extent, axes))
