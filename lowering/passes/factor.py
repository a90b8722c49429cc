"""Moves the factors that do not depend on a sum's indices out of it.

In a gradient this frees sums from waiting for each other, so that they share one pass over memory.
"""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, replace

from einsmith.frontend.ir import build, reducers, rewrite
from einsmith.frontend.ir import program as ir
from einsmith.frontend.ir.nodes import TRUE, Apply, Const, Expr, Reduce, any_ragged, const, product
from einsmith.lowering.contraction import Contraction


@dataclass(frozen=True)
class _Factor:
    value: Expr
    op: str
    """How it joins the sum: mul, div or scale."""
    shields: bool = False
    """Whether, if it is zero, it makes the terms zero even where they are not finite."""


def factor_sums(program: ir.Program) -> ir.Program:
    return program.with_body(s.map(lambda e: rewrite.transform(e, _factored)) for s in program.body)


def _factored(e: Expr) -> Expr | None:
    if not isinstance(e, Reduce) or e.reducer is not reducers.SUM or not e.dtype.is_float:
        return None
    varying, factors = _split(e.body, e, _scaled_partials(e), derived=False)
    if varying is None and _is_rectangular(e):
        total = build.cast(product(axis.extent for axis in e.axes), e.dtype)
    else:
        total = _contraction(e, const(1, e.dtype) if varying is None else varying)
    for factor in factors:
        total = build.apply(factor.op, total, factor.value)
        if factor.shields:
            total = build.where(factor.value.differs(0), total)
    return total


def _is_rectangular(e: Reduce) -> bool:
    return e.guard is TRUE and not any_ragged(e.axes)


def _scaled_partials(e: Reduce) -> set[Expr]:
    """The partial derivatives in a gradient's term that must keep their factors.

    The gradient of `sum((x[i] * r) ** 2)` by `r` multiplies the partials `x[i] * r` and `x[i]`,
    which without `r` may overflow. A single partial that varies, as in `d_y[i] * (x[i] * r)`, is
    not multiplied by another of the program's values, and may be split.
    """

    def varies(x: Expr) -> bool:
        return not x.free.isdisjoint(e.axes)

    def is_gradient_product(x: Expr) -> bool:
        return isinstance(x, Apply) and x.op == "mul_no_nan"

    products = [x.args for x in rewrite.walk(e.body) if is_gradient_product(x)]
    partials = [right for _, right in products if varies(right)]
    # Once an earlier run has moved the cotangent out, a partial stands in its place.
    partials += [
        left
        for left, _ in products
        if isinstance(left, Apply) and left.op == "mul" and varies(left)
        if not any(map(is_gradient_product, left.args))
    ]
    return set(partials) if len(partials) > 1 else set()


def _split(
    e: Expr, total: Reduce, whole: Collection[Expr], derived: bool
) -> tuple[Expr | None, list[_Factor]]:
    """The part of `e` that varies within `total`, and the factors that do not, innermost first.

    A `derived` product is part of a cotangent's, in which zero wins.
    """
    # A plain factor outside an empty sum would turn its zero into NaN.
    movable = derived or _is_rectangular(total)
    if e.free.isdisjoint(total.axes) and movable:
        return None, [_Factor(e, "mul_no_nan" if derived else "mul")]
    if e in whole:
        return e, []
    match e:
        case Apply("mul" | "mul_no_nan" as op, (a, b)) if movable or op == "mul_no_nan":
            (left, first), (right, second) = (
                _split(x, total, whole, derived or op == "mul_no_nan") for x in (a, b)
            )
            if op == "mul_no_nan" and right is not None:
                first = [replace(factor, shields=True) for factor in first]
            if left is None:
                return right, second + first
            if right is None:
                return left, first + second
            # A factor of one operand may be what keeps the product in range. A sign is not.
            if op == "mul" and not all(build.is_constant(f.value, -1) for f in first + second):
                return e, []
            return build.apply(op, left, right), first + second
        case Apply("neg", (a,)):
            varying, factors = _split(a, total, whole, derived)
            return varying, [*factors, _Factor(const(-1, e.dtype), "mul_no_nan")]
        case Apply("div", (a, b)) if movable and not derived and b.free.isdisjoint(total.axes):
            varying, factors = _split(a, total, whole, derived)
            return varying, [*factors, _Factor(b, "div")]
        case Apply("select", (condition, a, Const(0))) if derived:
            varying, factors = _split(a, total, whole, derived)
            kept = const(1, e.dtype) if varying is None else varying
            return build.where(condition, kept), factors
    return e, []


def _contraction(e: Reduce, body: Expr) -> Expr:
    """The sum of `body`. A derived one whose factors are both reused becomes a plain FMA."""
    guard = e.guard
    while build.is_masked(body):
        guard, body = build.all_of([guard, body.args[0]]), body.args[1]
    found = Contraction.match(e.reducer, e.axes, body)
    if found and found.zero_wins and found.rows and found.columns and not any_ragged(e.axes):
        # A clamped read gives an element that the program never asked for, which may be NaN.
        if not any(isinstance(x, Apply) and x.op == "clamp" for x in rewrite.walk(body)):
            (a, b), parts = found.operands, build.conjuncts(guard)
            on_a = [part for part in parts if part.free <= a.free]
            # Zero in `a` does not cancel NaN in `b`, so a mask of b's own axes goes on both.
            own = {index for read in rewrite.reads(b) for index in read.args}
            on_b = [part for part in parts if part.free <= (own if part in on_a else b.free)]
            guard = build.all_of(part for part in parts if part not in on_a + on_b)
            body = build.where(build.all_of(on_a), a) * build.where(build.all_of(on_b), b)
    return build.reduce(reducers.SUM, e.axes, body, guard)
