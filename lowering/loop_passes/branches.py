"""Branch marking: choose the selects that skip their expensive side when no lane takes it.

    y[i] = select(i < 3, exp(x[i]), 0)   ->   y[i] = select(i < 3, exp(x[i]) only if i < 3, 0)

A `select` evaluates both sides, which is best where they are cheap or where the condition is hard
to predict. It becomes a `LazySelect` if that can save enough arithmetic, and if part of its
condition depends on indices alone, as a causal mask does. Only that part decides the branch, so it
goes the same way for long runs of iterations. No value changes.

The extent of a `For` is left as it is, since it is evaluated once for the whole loop.
"""

from __future__ import annotations

from collections.abc import Sequence

from einsmith.frontend.ir import build, rewrite
from einsmith.frontend.ir.nodes import Apply, Expr
from einsmith.lowering import cost
from einsmith.lowering.loop_ir import loops, traverse
from einsmith.lowering.loop_ir.loops import Block, For, Module, Statement

_MIN_SAVED_CYCLES = 8


def mark_branches(module: Module) -> Module:
    seen: set[Expr] = set()
    changed: dict[Expr, Expr] = {}

    def new(e: Expr) -> Expr:
        return changed.get(e, e)

    def expression(root: Expr) -> Expr:
        for e in rewrite.walk(root, enter=lambda e: e not in seen):
            if e in seen:
                continue
            seen.add(e)
            if needed := _branch_conditions(e):
                changed[e] = loops.lazy_select(build.all_of(map(new, needed)), *map(new, e.args))
            elif not changed.keys().isdisjoint(e.args):
                changed[e] = rewrite.rebuild(e, tuple(map(new, e.args)))
        return new(root)

    def block(body: Sequence[Statement]) -> Block:
        marked = (s if isinstance(s, For) else s.map(expression) for s in body)
        return [traverse.map_blocks(s, block) for s in marked]

    return module.map(block)


def _branch_conditions(e: Expr) -> list[Expr]:
    """The predictable conjuncts of the condition, if `e` is a `select` that is worth a branch."""
    if not isinstance(e, Apply) or e.op != "select":
        return []
    condition, chosen, other = e.args
    predictable = [part for part in build.conjuncts(condition) if not part.reads_memory]
    if not any(part.free for part in predictable):
        return []
    saved = cost.arithmetic(condition, chosen, other) - cost.arithmetic(condition, other)
    return predictable if saved >= _MIN_SAVED_CYCLES else []
