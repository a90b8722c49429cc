"""The gradient of a `prod` over a ragged range, in time linear in its terms.

The partial derivative by a factor is the product of the others. Such a range has no shape for
running products, so most factors take it as a quotient, `y / x[p]`. That is wrong for a factor that
is zero or not finite, and inaccurate for one that is tiny. Those are set apart, and each of them
multiplies the others again, as `adjoint` has it:

    y = prod[p](x[p])   ->   apart = prod[p if set apart](x[p])
                             rest = prod[p if not set apart](x[p])
                             d_x[p] += d_y * apart * (rest / x[p])              if not set apart
                             d_x[p] += d_y * rest * prod[q if set apart and q != p](x[q])    if so

Only a few are ever set apart: the least in magnitude, and the zeros if they are no more than the
order of the derivative. With more zeros than that, the derivative is zero. That count is wrapped in
`less_order`, which is the identity, but whose operand each later differentiation decrements. So
this holds to any order. Factors that are not finite are limited likewise. If there are more, they
get NaN.
"""

from __future__ import annotations

import math
from collections.abc import Container, Iterable, Iterator
from dataclasses import dataclass, replace

from einsmith.frontend.autodiff.adjoint import Adjoint, Contribution
from einsmith.frontend.ir import algebra, build, reducers, rewrite
from einsmith.frontend.ir import program as ir
from einsmith.frontend.ir.dtypes import F64, I64, wider_float
from einsmith.frontend.ir.nodes import (
    FALSE,
    ONE,
    Apply,
    Expr,
    Reduce,
    Tensor,
    Var,
    any_ragged,
    const,
)


@dataclass(frozen=True)
class RaggedProduct:
    """The parts of a product, in a wide type, as expressions of its stage's axes."""

    apart: Expr
    """The reduction of the factors that are set apart."""
    rest: Expr
    """That of the others, none of which is zero."""
    apart_value: Expr
    rest_value: Expr
    has_few_zeros: Expr

    def contributions(
        self, adjoint: Adjoint, cotangent: Expr, axes: tuple[Var, ...]
    ) -> Iterator[Contribution]:
        assert isinstance(self.rest, Reduce)
        cotangent = build.cast(cotangent, self.rest.dtype)
        of_apart = build.apply("mul_no_nan", cotangent, build.conj(self.rest_value))
        yield from adjoint.contributions(self.apart, of_apart, axes, self.has_few_zeros)
        own, renamed = rewrite.fresh_axes(self.rest.axes, {})
        factor, guard = (rewrite.substitute(e, renamed) for e in (self.rest.body, self.rest.guard))
        others = self.apart_value * build.where(self.has_few_zeros, const(1, self.rest.dtype))
        for partial in (others, self.rest_value / factor):
            cotangent = build.apply("mul_no_nan", cotangent, build.conj(partial))
        yield from adjoint.contributions(factor, cotangent, (*axes, *own), guard)


def split_ragged_products(
    body: Iterable[ir.Statement], active: Container[Tensor]
) -> tuple[tuple[ir.Statement, ...], dict[Tensor, RaggedProduct]]:
    """`body` with stages for the parts of each active ragged product, and those by its tensor."""
    found = {}

    def rule(stage: ir.Stage, _: tuple[Var, ...]) -> list[ir.Statement]:
        new: list[ir.Stage] = []
        stage = _one_order_higher(stage)
        if isinstance(stage, ir.Define) and stage.tensor in active:
            e = stage.value
            if isinstance(e, Reduce) and e.reducer is reducers.PROD and any_ragged(e.axes):
                found[stage.tensor] = _split(stage, e, new)
        return [*new, stage]

    return ir.expand(body, rule), found


def _split(stage: ir.Define, e: Reduce, new: list[ir.Stage]) -> RaggedProduct:
    def stored(value: Expr) -> Expr:
        tensor = Tensor(f"{stage.tensor.name}'", value.dtype, stage.tensor.shape)
        own = rewrite.rebind(value, {}) if isinstance(value, Reduce) else value
        new.append(definition := replace(stage, tensor=tensor, value=own))
        return definition.element()

    def are_few(condition: Expr) -> Expr:
        count = stored(build.reduce(reducers.SUM, e.axes, ONE, e.guard & condition))
        return build.apply("less_order", count - 1) <= 0

    size = build.apply("abs", e.body)
    is_zero, is_not_finite = e.body.equals(0), ~(size < math.inf)
    has_few_zeros, is_least = are_few(is_zero), FALSE
    bounds = [axis.bound for axis in e.axes]
    if math.prod(bound.bounds[1] for bound in bounds) <= I64.range[1]:
        least = stored(build.reduce(reducers.ARGMIN, e.axes, size, e.guard))
        is_least = algebra.ravel(e.axes, bounds).equals(least)
    is_apart = is_least | (is_zero & has_few_zeros) | (is_not_finite & are_few(is_not_finite))
    # The product of the rest may be out of an `f32`'s range where a partial derivative is not.
    wide = build.cast(e.body, wider_float(e.dtype, F64))
    apart, rest = (
        build.reduce(reducers.PROD, e.axes, wide, e.guard & condition)
        for condition in (is_apart, ~is_apart & ~is_zero)
    )
    return RaggedProduct(apart, rest, stored(apart), stored(rest), has_few_zeros)


def _one_order_higher(stage: ir.Stage) -> ir.Stage:
    def is_marker(e: Expr) -> bool:
        return isinstance(e, Apply) and e.op == "less_order"

    def rule(e: Expr) -> Expr | None:
        return build.apply("less_order", e.args[0] - 1) if is_marker(e) else None

    if not any(map(is_marker, rewrite.walk(*stage.expressions))):
        return stage
    return stage.map(lambda e: rewrite.transform(e, rule))
