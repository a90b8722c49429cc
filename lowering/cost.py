"""Rough costs of expressions, in cycles for one vector. Only their ratios matter."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable

from einsmith.frontend.ir import rewrite
from einsmith.frontend.ir.nodes import Apply, Const, Expr, Poly, Reduce, Tensor, Var
from einsmith.frontend.ir.semantics import TRANSCENDENTAL

OPERATION = 0.5
_CYCLES = {
    **dict.fromkeys(TRANSCENDENTAL, 10.0),
    **dict.fromkeys(("pow", "lgamma", "digamma", "threefry"), 60.0),
    **dict.fromkeys(("div", "sqrt", "floordiv", "mod"), 4.0),
    **dict.fromkeys(("mul_no_nan", "maximum", "minimum"), 1.0),
    **dict.fromkeys(("cast", "bitcast", "clamp", "stop_gradient"), 0.0),
}


def is_expensive(e: Expr) -> bool:
    """Whether this one operation costs more than storing and loading its result."""
    return isinstance(e, Apply) and _CYCLES.get(e.op, 0) > 2 and e.op not in ("floordiv", "mod")


def arithmetic(*roots: Expr) -> float:
    """The cost of `roots` apart from memory. Affine subscripts and conditions on them are free."""
    return sum(map(_own, rewrite.walk(*roots, enter=lambda e: not isinstance(e, Reduce))))


def _own(e: Expr) -> float:
    if not e.free:
        return 0.0
    if isinstance(e, Reduce):
        return points(e.axes) * (arithmetic(e.body, e.guard) + OPERATION)
    if isinstance(e, Poly):
        return OPERATION * e.reads_memory
    if not isinstance(e, Apply) or (e.op in ("nonneg", "and") and not e.reads_memory):
        return 0.0
    by_constant = e.op in ("floordiv", "mod") and isinstance(e.args[1], Const)
    return 1.0 if by_constant else _CYCLES.get(e.op, OPERATION)


def length(axis: Var) -> int:
    """The extent to tune for."""
    return max(1, rewrite.typical_extent(axis))


def points(axes: Iterable[Var]) -> int:
    return math.prod(map(length, axes))


def elements(shape: Iterable[Expr]) -> int:
    return math.prod(max(1, rewrite.hint(extent)) for extent in shape)


@functools.lru_cache(maxsize=1 << 10)
def size(tensor: Tensor) -> int:
    """The bytes to tune for."""
    return elements(tensor.shape) * tensor.dtype.size
