"""Writes out the reductions that have only a few terms."""

from __future__ import annotations

import itertools

from einsmith.frontend.ir import build, rewrite
from einsmith.frontend.ir import program as ir
from einsmith.frontend.ir.nodes import ZERO, Const, Expr, Reduce, any_ragged, const, product

_MAX_TERMS = 9
_MAX_NODES = 600


def unroll_short_reductions(program: ir.Program) -> ir.Program:
    return program.with_body(s.map(lambda e: rewrite.transform(e, _unrolled)) for s in program.body)


def _tree(op: str, terms: list[Expr]) -> Expr:
    """In pairs, so that each operation need not wait for the last."""
    half = len(terms) // 2
    return build.apply(op, _tree(op, terms[:half]), _tree(op, terms[half:])) if half else terms[0]


def _unrolled(e: Expr) -> Expr | None:
    if not isinstance(e, Reduce) or e.reducer.stops_early or any_ragged(e.axes):
        return None
    count = product(axis.extent for axis in e.axes)
    if not isinstance(count, Const) or count.value > _MAX_TERMS:
        return None
    if count.value * sum(1 for _ in rewrite.walk(e)) > _MAX_NODES:
        return None
    places = itertools.product(*(map(const, range(axis.extent.bounds[1])) for axis in e.axes))
    terms = [[rewrite.substitute(x, dict(zip(e.axes, p))) for x in e.args] for p in places]
    neutral = e.reducer.neutral(e.body.dtype)
    total = _tree(e.reducer.operator, [build.select(g, body, neutral) for body, g in terms])
    if not e.reducer.positional:
        return total
    position: Expr = ZERO
    for n, (body, guard) in reversed(list(enumerate(terms))):
        wins = body.equals(total) | body.differs(body)
        position = build.select(guard & wins, const(n), position)
    return position
