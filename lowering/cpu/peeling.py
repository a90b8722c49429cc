"""Loop peeling: splits a vector loop into two borders and an interior that needs no masks.

The reads of a stencil are out of range only near the ends of an axis. For
`y[i < 32] = exp(x[i - 1] ?? 0)`, in vectors of 4:

    y[lane4] = exp(x[lane4 - 1 if lane4 - 1 >= 0])
    for step < 7 {
      y[lane4 + step * 4 + 4] = exp(x[lane4 + step * 4 + 3])
    }

The interior starts at a whole vector, and is a whole number of them. Halide calls this loop
partitioning.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from einsmith.frontend.ir import algebra, build, rewrite
from einsmith.frontend.ir.nodes import TRUE, ZERO, Const, Expr, Var
from einsmith.lowering import cost
from einsmith.lowering.nests import ragged

_MAX_BORDER_VECTORS = 2
"""A condition that may fail further from the end than this stays a mask."""
_MIN_INTERIOR_VECTORS = 3


class Piece(NamedTuple):
    start: Expr
    extent: Expr
    known: dict[Expr, Expr]
    """Maps the conditions that hold throughout the piece to `TRUE`."""


def peel(roots: Iterable[Expr], axis: Var, width: int) -> list[Piece]:
    """The pieces of a loop along `axis` that evaluates `roots`: three, or one if none is peeled."""
    head, tail = 0, 0
    known: dict[Expr, Expr] = {}
    for e in rewrite.walk(*roots):
        if e.reads_memory:
            continue
        slope, rest = ragged.linear_condition(e, axis)
        if not isinstance(slope, Const) or not slope.value:
            continue
        # `slope * axis + rest` is least at one end. The border is the steps that it needs from
        # there to reach zero, whatever the other indices are.
        rises, least = slope.value > 0, algebra.extremes(rest, rest.free)[0]
        at_end = least if rises else least + slope * (axis.extent - 1)
        border = -(at_end.bounds[0] // abs(int(slope.value)))
        if border <= _MAX_BORDER_VECTORS * width:
            known[e] = TRUE
            if rises:
                head = max(head, border)
            else:
                tail = max(tail, border)
    head = -(-head // width) * width
    if not known or cost.length(axis) - head - tail < _MIN_INTERIOR_VECTORS * width:
        return [Piece(ZERO, axis.extent, {})]
    start = build.minimum(axis.extent, head)
    interior = build.maximum(axis.extent - head - tail, 0) // width * width
    stop = start + interior
    return [
        Piece(ZERO, start, {}),
        Piece(start, interior, known),
        Piece(stop, axis.extent - stop, {}),
    ]
