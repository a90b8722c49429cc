"""Solves conditions on indices for the first and the last column that a row can have.

    abs(i - j) <= w                      i - w           up to   i + w
    i // 64 == j // 64                   i // 64 * 64    up to   i // 64 * 64 + 63
    0 <= i - j < 20, (i - j) % 4 == 0    i - 16          up to   i, in steps of 4

The bounds may reach outside the axis, and may hold columns that other conditions mask.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from einsmith.frontend.ir import algebra, build, rewrite
from einsmith.frontend.ir.dtypes import BOOL, I64
from einsmith.frontend.ir.nodes import ONE, Apply, Const, Expr, Poly, Var, age


@dataclass(frozen=True)
class Bounds:
    causes: tuple[Expr, ...]
    """The conditions that together imply them."""
    first: Expr
    last: Expr
    step: Expr = ONE

    @property
    def width(self) -> Expr:
        """The most columns that any row has."""
        return at_most(self.last - self.first) // self.step + 1


def narrowest(conditions: Iterable[Expr], column: Var) -> Bounds | None:
    """The closest bounds on both sides that move with other indices, if there are any."""
    static = [c for c in conditions if column in c.free and len(c.free) > 1 and not c.reads_memory]
    ends = [(c, *end) for c in static for e in _inequalities(c) for end in _solved(e, column)]
    options = [
        Bounds(tuple(dict.fromkeys((below, above))), first, last)
        for (below, is_first, first), (above, is_last, last) in itertools.product(ends, ends)
        if is_first and not is_last and first.free and last.free
    ]
    best = min(options, key=lambda bounds: rewrite.hint(bounds.width), default=None)
    return best if best and algebra.exact(best.width) else None


def dilated(bounds: Bounds, conditions: Iterable[Expr], column: Var) -> Bounds | None:
    """`bounds` with a step, if some condition keeps only every so many columns."""
    for condition in (c for c in conditions if not c.reads_memory):
        for e in _inequalities(condition):
            match -e:
                case Apply("mod", (x, step)) if step.bounds[0] >= 2 and not step.free:
                    parts = algebra.linear(x, column) if algebra.exact(x) else None
                    if parts and parts[0].bounds in ((1, 1), (-1, -1)):
                        first = bounds.first + (-parts[0] * parts[1] - bounds.first) % step
                        causes = (*bounds.causes, condition)
                        return replace(bounds, causes=causes, first=first, step=step)
    return None


def prefix(conditions: Iterable[Expr], column: Var) -> Expr | None:
    """How many first columns all rows have, if a condition says so as `j < 4 or …` does."""
    for condition in conditions:
        choices = rewrite.walk(condition, enter=lambda e: e.dtype is BOOL)
        if isinstance(condition, Apply) and condition.op == "or":
            for choice in (e for e in choices if e.free == {column} and not e.reads_memory):
                ends = (end for e in _inequalities(choice) for end in _solved(e, column))
                if last := next((end for is_first, end in ends if not is_first), None):
                    return build.minimum(build.maximum(last + 1, 0), column.extent)
    return None


def _inequalities(condition: Expr) -> list[Expr]:
    """Expressions that are not negative where `condition` holds."""
    match condition:
        case Apply("nonneg", (e,)) if algebra.exact(e):
            return [e]
        case Apply("eq", (a, b)) if a.dtype is I64 and algebra.exact(a) and algebra.exact(b):
            return [a - b, b - a]
    return []


def _atoms(e: Expr) -> list[Expr]:
    """Those that depend on an index, youngest first."""
    atoms = e.args if isinstance(e, Poly) else [e]
    return sorted((atom for atom in atoms if atom.free), key=age, reverse=True)


def _solved(e: Expr, column: Var) -> Iterator[tuple[bool, Expr]]:
    """The bounds on `column` that follow from `e >= 0`, each after whether it is a lower one."""
    if not algebra.exact(e):
        return
    own = [atom for atom in _atoms(e) if column in atom.free]
    if len(own) != 1:
        return
    slope, rest = algebra.split(e, own[0])
    rises = slope.bounds[0] > 0
    if slope.free or not (rises or slope.bounds[1] < 0):
        return
    end = -(rest // slope) if rises else rest // -slope
    match own[0]:
        case Var():
            yield rises, end
        case Apply("floordiv", (x, n)) if n.bounds[0] >= 1 and not n.free and algebra.exact(x):
            yield from _solved(x - end * n if rises else end * n + n - 1 - x, column)


def at_most(e: Expr) -> Expr:
    """A bound on `e` in terms of sizes.

    Unlike `algebra.extremes`, it knows that `x // n * n` stays near `x`.
    """
    for atom in _atoms(e):
        if isinstance(atom, Apply) and atom.op == "floordiv" and algebra.exact(atom.args[0]):
            (x, n), (slope, rest) = atom.args, algebra.split(e, atom)
            rises = slope.bounds[0] > 0
            if n.bounds[0] >= 1 and not (n.free or slope.free) and (rises or slope.bounds[1] < 0):
                multiple = x if rises else x - n + 1
                if slope // n * n is slope:
                    return at_most(rest + slope // n * multiple)
                if isinstance(n, Const) and algebra.exact(scaled := n * rest + slope * multiple):
                    return at_most(scaled) // n
    return algebra.extremes(e, e.free)[1]
