"""Reads of tensors: the checks that their subscripts are in range and their steps have run."""

from __future__ import annotations

from collections.abc import Sequence

from einsmith.dsl.diagnostics import CompileError, Span
from einsmith.frontend.elaborate import arithmetic
from einsmith.frontend.elaborate.inference import Use, wrong_rank
from einsmith.frontend.elaborate.scope import Recurrent, Scope
from einsmith.frontend.elaborate.values import Scalar, weak
from einsmith.frontend.ir import algebra, build, rewrite
from einsmith.frontend.ir.dtypes import BOOL
from einsmith.frontend.ir.nodes import FALSE, TRUE, ZERO, Expr, Site, Tensor

UNTYPED = weak(build.read(Tensor("untyped", BOOL, ()), ()))
"""Stands for a read of a scan's tensor before its type is known. Any type beats it."""


def read(use: Use, subscripts: Sequence[Expr], default: Scalar | None, scope: Scope) -> Scalar:
    """`tensor[subscripts]`, or `tensor[subscripts] ?? default`."""
    if len(subscripts) != len(use.tensor.shape):
        raise wrong_rank(use, len(subscripts), scope)
    inside = build.in_range(subscripts, use.tensor.shape)
    value = use.tensor.read(tuple(subscripts) if default else checked(use, subscripts, scope))
    if use.recurrent:
        has_run = _has_run(use, subscripts, scope.recurrent[use.name], scope)
        if has_run is not TRUE:
            check = build.asserted(has_run | ~inside, Site(use.span, use.name, "step"))
            value = value.after_checks([check])
    if default is None:
        return value
    value = arithmetic.choose(inside, use.span, value, default)
    return value.after_checks(subscripts) if inside is FALSE else value


def checked(use: Use, subscripts: Sequence[Expr], scope: Scope) -> tuple[Expr, ...]:
    """`subscripts`, with a run-time check on each that is not known to be in range."""
    if len(subscripts) != len(use.tensor.shape):
        raise wrong_rank(use, len(subscripts), scope)
    return tuple(
        index
        if _in_range(index, extent, scope)
        else build.checked(index, extent, Site(use.span, use.name, axis))
        for axis, (index, extent) in enumerate(zip(subscripts, use.tensor.shape))
    )


def bounded(index: Expr, extent: Expr, span: Span, scope: Scope) -> Expr:
    """`index`, checked as if it were a subscript along an axis of `extent`."""
    if build.implied(build.in_range([index], [extent]), scope.facts):
        return index
    return build.checked(index, build.maximum(extent, 0), Site(span, span.text, "value"))


def _in_range(index: Expr, extent: Expr, scope: Scope) -> bool:
    if build.implied(build.in_range([index], [extent]), scope.facts):
        return True
    low, high = algebra.extremes(index, index.free)
    return not (low.reads_memory or high.reads_memory) and scope.sizes.holds(
        (low >= 0) & (high < extent)
    )


def _has_run(use: Use, subscripts: Sequence[Expr], tensor: Recurrent, scope: Scope) -> Expr:
    """The condition that the step read has run: TRUE if that is certain. Never is an error."""
    shared = [(step, subscripts[axis]) for step, axis in tensor.steps if step in scope.steps]
    condition: Expr = TRUE if tensor.defined else FALSE
    for step, when in reversed(shared):
        lag = when - step.index.value if step.reverse else step.index.value - when
        same_step_will_do = build.implied(condition, scope.facts)
        condition = lag >= 0 if same_step_will_do else (lag >= 1) | ((lag >= 0) & condition)
    if build.implied(condition, scope.facts):
        return TRUE
    first = {step.index: step.index.extent - 1 if step.reverse else ZERO for step, _ in shared}
    at_first_step = condition | ~build.in_range(subscripts, use.tensor.shape)
    if condition is FALSE or (
        not scope.facts and rewrite.substitute(at_first_step, first) is FALSE
    ):
        note = "a scan reads earlier steps, and the current step of tensors defined above"
        raise CompileError(f"this step of `{use.name}` has not run yet", use.span, note=note)
    return condition
