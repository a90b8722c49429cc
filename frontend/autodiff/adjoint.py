"""Carries a cotangent from an expression back to the reads in it."""

from __future__ import annotations

from collections.abc import Container, Iterator
from dataclasses import replace

from einsmith.dsl.diagnostics import CompileError, Span
from einsmith.frontend.autodiff.partials import CONSTANT, PARTIALS, Factors
from einsmith.frontend.ir import algebra, build, rewrite
from einsmith.frontend.ir.dtypes import BOOL
from einsmith.frontend.ir.nodes import Apply, Expr, Read, Reduce, Tensor, Var, const
from einsmith.frontend.ir.program import Update

Contribution = tuple[Tensor, Update]
"""A scatter-add into the cotangent of a tensor."""


def _carries(e: Expr) -> bool:
    return e.dtype.is_float and e.reads_memory and not (isinstance(e, Apply) and e.op in CONSTANT)


def _is_checked(e: Expr) -> bool:
    return isinstance(e, Apply) and e.op == "after"


def _operands(e: Expr) -> tuple[Expr, ...]:
    """Those that a gradient can flow into."""
    if not _carries(e) or isinstance(e, Read):
        return ()
    return e.args[1:] if _is_checked(e) else e.args


def differentiable_reads(*roots: Expr) -> list[Tensor]:
    """The tensors that a gradient could reach from `roots`."""
    nodes = rewrite.walk(*roots, enter=lambda e: bool(_operands(e)))
    return [e.tensor for e in nodes if isinstance(e, Read) and e.dtype.is_float]


def scaled(cotangent: Expr, factors: Factors) -> Expr:
    for factor in factors:
        if not isinstance(factor, Expr):
            factor = const(factor, cotangent.dtype)
        if factor.dtype is BOOL:
            cotangent = build.where(factor, cotangent)
        else:
            cotangent = build.apply("mul_no_nan", cotangent, factor)
    return cotangent


class Adjoint:
    def __init__(self, active: Container[Tensor], span: Span) -> None:
        self.active = active
        self.span = span

    def contributions(
        self, root: Expr, cotangent: Expr, axes: tuple[Var, ...], guard: Expr
    ) -> Iterator[Contribution]:
        """`root` is evaluated, and has `cotangent`, for all `axes` where `guard` holds."""
        varies: set[Expr] = set()
        for e in rewrite.walk(root, enter=_carries):
            if (isinstance(e, Read) and e.tensor in self.active) or varies & set(_operands(e)):
                varies.add(e)
        region = rewrite.walk(root, enter=lambda e: e in varies and not _is_boundary(e))
        cotangents = {root: cotangent}
        for e in reversed(list(region)):
            if e not in varies or e not in cotangents:
                continue
            if _is_boundary(e):
                yield from self._beyond(e, cotangents[e], axes, guard)
                continue
            assert isinstance(e, Apply)
            if e.op not in PARTIALS:
                raise CompileError("`lgamma` has only a first derivative", self.span)
            for arg, factors in zip(e.args, PARTIALS[e.op](e, *e.args)):
                if arg in varies and factors is not None:
                    term = build.cast(scaled(cotangents[e], factors), arg.dtype.computed)
                    earlier = cotangents.get(arg)
                    cotangents[arg] = (
                        term if earlier is None else term * 2 if earlier is term else earlier + term
                    )

    def _beyond(
        self, e: Expr, cotangent: Expr, axes: tuple[Var, ...], guard: Expr
    ) -> Iterator[Contribution]:
        if isinstance(e, Read):
            yield e.tensor, Update(axes, e.args, cotangent, guard)
        elif isinstance(e, Reduce):
            yield from self._reduction(e, cotangent, axes, guard)
        elif _is_checked(e):
            check, value = e.args
            for tensor, update in self.contributions(value, cotangent, axes, guard):
                yield tensor, replace(update, value=build.apply("after", check, update.value))
        else:
            condition, *sides = e.args
            for side, taken in zip(sides, (condition, ~condition)):
                yield from self.contributions(side, cotangent, axes, build.all_of([guard, taken]))

    def _reduction(
        self, e: Reduce, cotangent: Expr, axes: tuple[Var, ...], guard: Expr
    ) -> Iterator[Contribution]:
        own = tuple(axis.fresh() for axis in e.axes)
        place = dict(zip(e.axes, own))
        if e.kind == "prod":
            # Quadratic, for the ragged products that `products` cannot turn into scans.
            same = build.all_of(a.equals(b) for a, b in zip(e.axes, own))
            cotangent = scaled(cotangent, (build.reduce("prod", e.axes, e.body, e.guard & ~same),))
        guard = build.all_of([guard, rewrite.substitute(e.guard, place)])
        body = rewrite.substitute(e.body, place)
        if e.kind not in ("max", "min"):
            yield from self.contributions(body, cotangent, (*axes, *own), guard)
            return
        # The winner goes in last: if it can fail, it would make every choice a boundary.
        winner = build.reduce(f"arg{e.kind}", e.axes, e.body, e.guard)
        won = dict(zip(own, algebra.unravel(winner, [axis.extent for axis in own])))
        for tensor, update in self.contributions(body, cotangent, axes, guard):
            yield tensor, update.map(lambda x: rewrite.substitute(x, won))


def _is_boundary(e: Expr) -> bool:
    """Whether what lies below `e` is evaluated at other points than `e` is, or after a check."""
    lazy = isinstance(e, Apply) and e.op == "select" and (e.args[1].fallible or e.args[2].fallible)
    return lazy or _is_checked(e) or isinstance(e, Read | Reduce)
