"""Divides once by a sum that many elements are divided by, and then multiplies.

    y[i, k] = e[i, k] / total[i]   ->   shrink[i] = where(abs(total[i]) > 2**126, 0.25, 1)
                                        inverse[i] = 1 / (total[i] * shrink[i])
                                        y[i, k] = e[i, k] * inverse[i] * shrink[i]

A division costs about as much as twenty multiplications. The product may differ from the quotient
in its last bit, so only a divisor that is a sum is taken: its own last bit already depends on the
order of its terms. `x / scale` and `x / max(x)` stay exact. Without `shrink`, the reciprocal of a
very large sum would be subnormal, and flushed to zero.
"""

from __future__ import annotations

import numpy as np

from einsmith.frontend import build, rewrite
from einsmith.frontend import program as ir
from einsmith.frontend.nodes import TRUE, Apply, Expr, Read, Reduce, Tensor, const
from einsmith.lowering import cost

_LEAST_REUSE = 32


def hoist_reciprocals(program: ir.Program) -> ir.Program:
    sums: set[Tensor] = set()
    helpers: dict[Tensor, tuple[ir.Define, ir.Define]] = {}
    body: list[ir.Statement] = []

    def multiplied(stage: ir.Define) -> ir.Define:
        def rule(e: Expr) -> Expr | None:
            match e:
                case Apply("div", (dividend, Read(total, at))) if total in sums:
                    if _is_reused(stage, dividend, total, at):
                        if total not in helpers:
                            helpers[total] = _reciprocal(total, stage)
                            body.extend(helpers[total])
                        shrink, inverse = (build.read(s.tensor, at) for s in helpers[total])
                        return dividend * inverse * shrink
            return None

        return stage.map(lambda e: rewrite.transform(e, rule))

    for statement in program.body:
        if isinstance(statement, ir.Define) and _is_sum(statement.value, sums):
            sums.add(statement.tensor)
        elif isinstance(statement, ir.Define) and not statement.value.reduces:
            statement = multiplied(statement)
        body.append(statement)
    return program.with_body(body)


def _is_sum(value: Expr, sums: set[Tensor]) -> bool:
    if isinstance(value, Read):
        return value.tensor in sums
    return isinstance(value, Reduce) and value.kind == "sum" and value.dtype.is_float


def _is_reused(stage: ir.Define, dividend: Expr, total: Tensor, at: tuple[Expr, ...]) -> bool:
    """The read must be in range, or it would give zero and not the reciprocal of that."""
    varying = dividend.free.difference(*(subscript.free for subscript in at))
    others = (axis for axis in stage.axes if axis in varying)
    return build.in_range(at, total.shape) is TRUE and cost.points(others) >= _LEAST_REUSE


def _reciprocal(total: Tensor, user: ir.Define) -> tuple[ir.Define, ir.Define]:
    largest = 1 / float(np.finfo(total.dtype.numpy).tiny)
    axes = ir.axes_of(total)
    size = build.apply("abs", build.read(total, (axis.value for axis in axes)))
    factor = build.select(size > largest, const(0.25, total.dtype), const(1, total.dtype))
    shrink = ir.define("shrink", axes, factor, user.span)
    axes = ir.axes_of(total)
    divisor, factor = (build.read(t, (a.value for a in axes)) for t in (total, shrink.tensor))
    return shrink, ir.define("inverse", axes, 1 / (divisor * factor), user.span)
