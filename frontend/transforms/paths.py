"""Path conditions: where in its domain an expression needs each of its nodes.

    where(a, s, 0) + where(b, s * 2, 0)    needs s where  a | b

`select`, `and` and `or` need a later operand only for some values of their first. A chain of them
has exponentially many paths to a shared node, so the paths are never listed. Their conditions are
merged at each node instead, which takes one visit for each edge.
"""

from __future__ import annotations

from collections.abc import Callable

from einsmith.frontend.ir import build, rewrite
from einsmith.frontend.ir.dtypes import BOOL
from einsmith.frontend.ir.nodes import FALSE, TRUE, Apply, Expr, Reduce


def conditions(
    root: Expr, guard: Expr, matters: Callable[[Expr], bool], keep: Callable[[Expr, Expr], bool]
) -> dict[Expr, Expr]:
    """For each node that `matters`, a condition that holds wherever `root` needs it.

    `root` is needed where `guard` holds. A conjunct reaches a node only if `keep(node, conjunct)`.
    What is inside a reduction has indices of its own, and is left out.
    """
    found: dict[Expr, Expr] = {}

    def reach(e: Expr, condition: Expr) -> None:
        kept = build.all_of(part for part in build.conjuncts(condition) if keep(e, part))
        found[e] = build.either(found.get(e, FALSE), kept)

    def enters(e: Expr) -> bool:
        return matters(e) and not isinstance(e, Reduce)

    reach(root, guard)
    for e in filter(enters, reversed(list(rewrite.walk(root, enter=enters)))):
        for operand, taken in zip(e.args, _taken(e)):
            if matters(operand):
                reach(operand, found[e] & taken)
    return found


def _taken(e: Expr) -> list[Expr]:
    """For each operand, the condition on which `e` needs it."""
    match e:
        case Apply("select" | "and", (test, *_)) if test.dtype is BOOL:
            return [TRUE, test, ~test]
        case Apply("or", (test, _)) if test.dtype is BOOL:
            return [TRUE, ~test]
    return [TRUE] * len(e.args)
