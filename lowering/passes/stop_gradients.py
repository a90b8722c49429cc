"""Removes `stop_gradient` and `less_order`, which are the identity once differentiation is over.

    y[i] = stop_gradient(x[i]) * w[i]   ->   y[i] = x[i] * w[i]

As the first pass, it also drops the stages that no output and no assertion needs.
"""

from __future__ import annotations

from einsmith.frontend.ir import program as ir
from einsmith.frontend.ir import rewrite
from einsmith.frontend.ir.nodes import Apply, Expr

_MARKERS = ("stop_gradient", "less_order")


def drop_stop_gradients(program: ir.Program) -> ir.Program:
    def rule(e: Expr) -> Expr | None:
        return e.args[0] if isinstance(e, Apply) and e.op in _MARKERS else None

    live = program.with_body(program.body).body
    return program.with_body(s.map(lambda e: rewrite.transform(e, rule)) for s in live)
