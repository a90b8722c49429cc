"""Reads of tensors: the checks that their subscripts are in range and their steps have run."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from einsmith.dsl.diagnostics import CompileError, Span
from einsmith.frontend.elaborate import arithmetic, checks
from einsmith.frontend.elaborate.inference import Use, wrong_rank
from einsmith.frontend.elaborate.scope import Recurrent, Scope
from einsmith.frontend.elaborate.values import Scalar, weak
from einsmith.frontend.ir import algebra, build, rewrite
from einsmith.frontend.ir.dtypes import BOOL, I64
from einsmith.frontend.ir.nodes import FALSE, ONE, TRUE, ZERO, Expr, Tensor
from einsmith.frontend.ir.sites import Site

UNTYPED = weak(build.read(Tensor("untyped", BOOL, ()), ()))
"""Stands for a read of a scan's tensor before its type is known. Any type beats it."""


def read(use: Use, subscripts: Sequence[Scalar], default: Scalar | None, scope: Scope) -> Scalar:
    """`tensor[subscripts]`, or `tensor[subscripts] ?? default`."""
    if len(subscripts) != len(use.tensor.shape):
        raise wrong_rank(use, len(subscripts), scope)
    given = [subscript.expr for subscript in subscripts]
    inside = build.in_range(given, use.tensor.shape)
    at = subscripts if default else checked(use, subscripts, scope)
    value = use.tensor.read(tuple(subscript.expr for subscript in at))
    if use.recurrent:
        has_run = _has_run(use, given, scope.recurrent[use.name], scope)
        value = value.after(checks.holds(has_run | ~inside, Site(use.span, use.name, "step")))
    if default:
        value = arithmetic.choose(inside, use.span, value, default)
    return value.after(*(subscript.checks for subscript in at))


def checked(use: Use, subscripts: Sequence[Scalar], scope: Scope) -> list[Scalar]:
    """`subscripts`, with a run-time check on each that is not known to be in range."""
    if len(subscripts) != len(use.tensor.shape):
        raise wrong_rank(use, len(subscripts), scope)
    found = []
    for axis, (index, extent) in enumerate(zip(subscripts, use.tensor.shape)):
        site = Site(use.span, use.name, axis)
        if _in_range(index.expr, extent, scope):
            found.append(index)
        elif axis == len(subscripts) - 1 and _is_contiguous(index.expr):
            # Out of range, a read gives zero. That takes a masked load, and a clamp a gather.
            check = checks.in_range(index.expr, extent, site)
            found.append(replace(index, checks=checks.union(index.checks, check)))
        else:
            found.append(_clamped(index, extent, site))
    return found


def _is_contiguous(index: Expr) -> bool:
    """Whether `index` moves by one along some axis, as `start[i] + k` does."""
    return any((parts := algebra.linear(index, axis)) and parts[0] is ONE for axis in index.free)


def bounded(index: Scalar, extent: Scalar, span: Span, scope: Scope) -> Scalar:
    """`index`, checked as if it were a subscript along an axis of `extent`."""
    if not build.implied(build.in_range([index.expr], [extent.expr]), scope.facts):
        site = Site(span, span.text, "value")
        index = _clamped(index.after(extent.checks), build.maximum(extent.expr, 0), site)
    return Scalar(index.expr, I64, checks=index.checks)


def _clamped(index: Scalar, extent: Expr, site: Site) -> Scalar:
    check = checks.in_range(index.expr, extent, site)
    return weak(build.clamp(index.expr, extent)).after(index.checks, check)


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
