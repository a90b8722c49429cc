"""The cost model's basics: the arithmetic of an expression, and the sizes to tune for.

Costs are rough, in cycles for one vector, and only their ratios matter. `exp(x[i]) * w[i]` costs
10.5, as reads are left to the models of memory. A size that is known only at run time counts as its
hint, so nothing here may decide whether code is correct.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable

from einsmith.frontend.ir import rewrite
from einsmith.frontend.ir.nodes import Apply, Const, Expr, Poly, Reduce, Tensor, Var
from einsmith.frontend.ir.semantics import SLOW, TRANSCENDENTAL

OPERATION = 0.5
"""An addition, or any other operation that `_CYCLES` does not list."""
_CYCLES = {
    **dict.fromkeys(TRANSCENDENTAL, 10.0),
    **dict.fromkeys((*SLOW, "threefry"), 60.0),
    **dict.fromkeys(("div", "sqrt", "floordiv", "mod"), 4.0),
    **dict.fromkeys(("mul_no_nan", "maximum", "minimum"), 1.0),
    **dict.fromkeys(("cast", "bitcast", "clamp", "stop_gradient"), 0.0),
}
_SORT = 120.0
"""For as many terms as a vector has, which a sort moves one at a time."""
_CANDIDATES_PER_RANK = 16
"""How many terms pass the filter of a partial sort, for each that it keeps."""


def is_expensive(e: Expr) -> bool:
    """Whether this one operation costs more than storing and loading its result."""
    return isinstance(e, Apply) and _CYCLES.get(e.op, 0) > 2 and e.op not in ("floordiv", "mod")


def arithmetic(*roots: Expr) -> float:
    """The cost of `roots` apart from memory. Affine subscripts and conditions on them are free."""
    return sum(map(_node_cycles, rewrite.walk(*roots, enter=lambda e: not isinstance(e, Reduce))))


def _node_cycles(e: Expr) -> float:
    """Without its operands, unless it is a reduction. What no index changes is hoisted, so free."""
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


def sorting(terms: Iterable[Var], ranks: Iterable[Var]) -> float:
    """What ordering a row for so many `ranks` costs for each of its `terms`."""
    return _SORT * min(1.0, _CANDIDATES_PER_RANK * points(ranks) / points(terms))


def length(axis: Var) -> int:
    """The extent to tune for."""
    return max(1, rewrite.typical_extent(axis))


def points(axes: Iterable[Var]) -> int:
    """The number of iterations of loops over `axes` to tune for."""
    return math.prod(map(length, axes))


def elements(shape: Iterable[Expr]) -> int:
    """The number of elements to tune for."""
    return math.prod(max(1, rewrite.hint(extent)) for extent in shape)


@functools.lru_cache(maxsize=1 << 10)
def size_in_bytes(tensor: Tensor) -> int:
    """The bytes to tune for."""
    return elements(tensor.shape) * tensor.dtype.size
