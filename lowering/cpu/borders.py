"""Splits a vector loop into its borders and an interior, where reads need no masks."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from einsmith.frontend.ir import algebra, build, rewrite
from einsmith.frontend.ir.nodes import TRUE, ZERO, Apply, Const, Expr, Var
from einsmith.lowering import cost

_MIN_VECTORS = 3


class Piece(NamedTuple):
    start: Expr
    extent: Expr
    known: dict[Expr, Expr]
    """The conditions that hold throughout it."""


def pieces(roots: Iterable[Expr], axis: Var, width: int) -> list[Piece]:
    """A border is at most two vectors wide. A condition that needs more stays a mask."""
    head, tail = 0, 0
    known: dict[Expr, Expr] = {}
    for e in rewrite.walk(*roots):
        if not isinstance(e, Apply) or e.op != "nonneg" or e.reads_memory:
            continue
        slope, rest = algebra.linear(e.args[0], axis) or (ZERO, ZERO)
        if not isinstance(slope, Const) or not slope.value:
            continue
        least = algebra.extremes(rest, rest.free)[0]
        margin = least if slope.value > 0 else least + slope * (axis.extent - 1)
        border = -(margin.bounds[0] // abs(int(slope.value)))
        if border <= 2 * width:
            known[e] = TRUE
            head, tail = (max(head, border), tail) if slope.value > 0 else (head, max(tail, border))
    head = -(-head // width) * width
    if not known or cost.length(axis) - head - tail < _MIN_VECTORS * width:
        return [Piece(ZERO, axis.extent, {})]
    start = build.minimum(axis.extent, head)
    interior = build.maximum(axis.extent - head - tail, 0) // width * width
    stop = start + interior
    return [
        Piece(ZERO, start, {}),
        Piece(start, interior, known),
        Piece(stop, axis.extent - stop, {}),
    ]
