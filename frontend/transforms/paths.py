"""The paths through choices to the nodes for which it matters where they are evaluated.

Passes visit such a node once for each path, and a chain of choices has exponentially many. What
is inside a reduction is on paths of its own.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable

from einsmith.frontend.ir import rewrite
from einsmith.frontend.ir.dtypes import BOOL
from einsmith.frontend.ir.nodes import FALSE, TRUE, Apply, Expr, Reduce

_MAX_VISITS = 4
"""For each node, on average. Up to here a path's conditions are worth keeping apart, as guards."""

_Test = Callable[[Expr], bool]


def _nodes(root: Expr, matters: _Test, enter: _Test = lambda e: True) -> list[Expr]:
    found = rewrite.walk(
        root, enter=lambda e: matters(e) and enter(e) and not isinstance(e, Reduce)
    )
    return list(filter(matters, found))


def _is_choice(e: Expr) -> bool:
    return isinstance(e, Apply) and e.op in ("select", "and", "or") and e.args[0].dtype is BOOL


def are_too_many(root: Expr, matters: _Test) -> bool:
    def forks(e: Expr) -> bool:
        # Differentiation also starts afresh below a check.
        return _is_choice(e) or (isinstance(e, Apply) and e.op == "after")

    budget, starts = _MAX_VISITS * len(_nodes(root, matters)), [root]
    while starts and budget >= 0:
        visited = _nodes(starts.pop(), matters, lambda e: not forks(e))
        budget -= len(visited)
        starts += (arg for e in visited if forks(e) for arg in e.args)
    return budget < 0


def needed(root: Expr, matters: _Test, known: Callable[[Expr], Expr | None]) -> dict[Expr, Expr]:
    """For each node, operands first, the condition that some path leads to it.

    `known` gives a choice's condition in a form that can be evaluated first, or else None, and
    then either side counts as taken.
    """
    nodes = _nodes(root, matters)
    found: defaultdict[Expr, Expr] = defaultdict(lambda: FALSE, {root: TRUE})
    for e in reversed(nodes):
        taken = [TRUE] * len(e.args)
        if isinstance(e, Apply) and _is_choice(e) and (test := known(e.args[0])) is not None:
            taken = [TRUE, ~test] if e.op == "or" else [TRUE, test, ~test]
        for arg, condition in zip(e.args, taken):
            if matters(arg) and not isinstance(e, Reduce):
                found[arg] |= found[e] & condition
    return {e: found[e] for e in nodes}


def reductions(root: Expr, matters: _Test) -> dict[Expr, bool]:
    """The outermost ones, and whether each is evaluated whichever sides are taken."""
    nodes = _nodes(root, matters)
    always: defaultdict[Expr, frozenset[Expr]] = defaultdict(frozenset)
    for e in nodes:
        below = [always[arg] for arg in e.args]
        if isinstance(e, Reduce):
            always[e] = frozenset([e])
        elif _is_choice(e):
            always[e] = below[0] | (below[1] & below[2]) if len(below) == 3 else below[0]
        else:
            always[e] = frozenset().union(*below)
    return {e: e in always[root] for e in nodes if isinstance(e, Reduce)}
