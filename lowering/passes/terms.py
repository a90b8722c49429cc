"""The term of a sum as a list of factors, which a pass may multiply in another order.

    mul_no_nan(d[i, l], c[k, l]) * b[j, k]   ->   d[i, l],  c[k, l],  b[j, k]

The factors remember which of them a zero cancels. However they are grouped again, what holds `d`
multiplies what holds `c` by `mul_no_nan`.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, replace

from einsmith.frontend.ir import build, reducers, rewrite
from einsmith.frontend.ir.nodes import Apply, Expr, Poly, Reduce, Var, any_ragged, const
from einsmith.frontend.ir.program import Update

_MAX_FACTORS = 16
"""After so many nothing more is split. Products that share operands can have exponentially many."""


@dataclass(frozen=True)
class Factor:
    value: Expr
    places: frozenset[int]
    """The positions in the written term of the factors that it is made of."""
    cancels: frozenset[int] = frozenset()
    """Those of the factors whose NaN or infinity must not spread where this one is zero."""


def operands(e: Expr) -> tuple[Expr, ...]:
    """What `e` is the product of, or nothing. A quotient is the product with a reciprocal."""
    match e:
        case Apply("mul" | "mul_no_nan", args):
            return args
        case Apply("div", (a, b)) if operands(a):
            return a, 1 / b
        case Apply("neg", (a,)) if operands(a):
            return a, const(-1, e.dtype)
        case Poly() if len(e.terms) == 1:
            ((atoms, coefficient),) = e.terms.items()
            return atoms if coefficient == 1 else (*atoms, const(coefficient))
    return ()


def factors(term: Expr, is_whole: Callable[[Expr], bool], first: int = 0) -> list[Factor]:
    """The factors of `term` as written, from place `first`. One that `is_whole` is not split."""
    if first >= _MAX_FACTORS or not (parts := operands(term)) or is_whole(term):
        return [Factor(term, frozenset([first]))]
    found: list[Factor] = []
    for part in parts:
        own = factors(part, is_whole, first + len(found))
        if isinstance(term, Apply) and term.op == "mul_no_nan":
            places = frozenset[int]().union(*(factor.places for factor in own))
            found = [replace(factor, cancels=factor.cancels | places) for factor in found]
        found += own
    return found


def multiplied(given: Iterable[Factor]) -> Factor:
    """The product of one or more factors, in the order in which they were written."""
    return functools.reduce(_times, sorted(given, key=lambda factor: min(factor.places)))


def _times(a: Factor, b: Factor) -> Factor:
    if a.cancels & b.places:
        value = build.apply("mul_no_nan", a.value, b.value)
    elif b.cancels & a.places:
        value = build.apply("mul_no_nan", b.value, a.value)
    else:
        value = a.value * b.value
    return Factor(value, a.places | b.places, a.cancels | b.cancels)


def unclamped(*roots: Expr) -> Expr:
    """The condition that no subscript in `roots` had to be clamped.

    A clamped read gives an element that the program never asked for, which may be NaN. Its term in
    a gradient has a zero cotangent, so a sum that gives up `mul_no_nan` must leave the term out.
    """
    nodes = rewrite.walk(*roots, enter=lambda e: not isinstance(e, Reduce))
    clamps = [e.args for e in nodes if isinstance(e, Apply) and e.op == "clamp"]
    return build.all_of(build.in_range([index], [extent]) for index, extent in clamps)


def with_inner_sum(update: Update, steps: Collection[Var] = ()) -> Update:
    """An update that adds, with the axes that its subscripts lack as a sum in its value.

    `y[ids[i]] += x[i, k] for i, k` becomes `y[ids[i]] += sum[k](x[i, k]) for i`. The
    `steps` of the scans around it stay.
    """
    addressed = set(steps).union(*(index.free for index in update.indices))
    kept = tuple(axis for axis in update.axes if axis in addressed)
    if kept == update.axes or any_ragged(update.axes):
        return update
    summed = [axis for axis in update.axes if axis not in kept]
    parts = build.conjuncts(update.guard)
    inner = build.all_of(part for part in parts if not part.free.isdisjoint(summed))
    outer = build.all_of(part for part in parts if part.free.isdisjoint(summed))
    total = build.reduce(reducers.SUM, summed, update.value, inner)
    return Update(kept, update.indices, total, outer)
