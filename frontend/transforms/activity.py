"""Activity analysis: which reads a gradient can reach.

    y[i] = where(a[i] > 0, b[k[i]], floor(c[i]))   ->   b

A gradient flows only through floats that depend on data. It stops at a comparison, at a subscript,
at `stop_gradient`, and at an operator that is piecewise constant.
"""

from __future__ import annotations

from einsmith.frontend.ir import rewrite, semantics
from einsmith.frontend.ir.nodes import Apply, Expr, Read, Tensor

_PIECEWISE_CONSTANT = frozenset(("stop_gradient", "floordiv", "bitcast")).union(
    name for name, function in semantics.FUNCTIONS.items() if function.piecewise_constant
)


def carries_gradient(e: Expr) -> bool:
    constant = isinstance(e, Apply) and e.op in _PIECEWISE_CONSTANT
    return e.dtype.is_float and e.reads_memory and not constant


def differentiable_operands(e: Expr) -> tuple[Expr, ...]:
    """Those that a gradient can flow into."""
    return e.args if carries_gradient(e) and not isinstance(e, Read) else ()


def differentiable_reads(*roots: Expr) -> list[Tensor]:
    """The tensors that a gradient could reach from `roots`."""
    nodes = rewrite.walk(*roots, enter=lambda e: bool(differentiable_operands(e)))
    return [e.tensor for e in nodes if isinstance(e, Read) and e.dtype.is_float]
