"""Takes the checks out of an expression that has too many paths to them."""

from __future__ import annotations

from collections.abc import Iterable

from einsmith.frontend import build, paths, rewrite
from einsmith.frontend import program as ir
from einsmith.frontend.dtypes import BOOL
from einsmith.frontend.nodes import TRUE, Checked, Expr, Reduce


def untangle(body: Iterable[ir.Statement]) -> tuple[ir.Statement, ...]:
    def in_reduction(e: Expr) -> Expr | None:
        if isinstance(e, Reduce):
            return rewrite.rebuild(e, tuple(map(_checks_first, e.args)))
        return None

    def change(e: Expr) -> Expr:
        return _checks_first(rewrite.transform(e, in_reduction)) if e.fallible else e

    def rule(stage: ir.Stage, _: object) -> list[ir.Statement]:
        return [stage.map(change) if any(map(_fails, stage.expressions)) else stage]

    return ir.expand(body, rule)


def _fails(e: Expr) -> bool:
    return e.fallible


def _checks_first(root: Expr) -> Expr:
    """Each check once, where any path needs it, and then a value that cannot fail."""
    if not paths.are_too_many(root, _fails):
        return root
    plain = _unchecked(root, {})
    # No check now stops a range that is far too long, where a choice would have skipped it.
    wanted = paths.needed(root, _fails, lambda test: None if test.reduces else plain[test])
    guarded: dict[Expr, Expr] = {
        e: _only(wanted[e], plain[e]) for e in wanted if isinstance(e, Reduce)
    }
    safe = _unchecked(root, guarded)
    checks = []
    for e, condition in paths.needed(root, _fails, safe.get).items():
        if isinstance(e, Checked):
            index, extent = (safe[arg] for arg in e.args)
            checks.append(build.where(condition, build.checked(index, extent, e.site)))
        elif isinstance(e, Reduce):
            checks.append(build.where(condition, e))
    passed = build.after_checks(reversed(checks), TRUE)
    # A guard stays a conjunction, as loops take their limits from its parts.
    return passed & safe[root] if root.dtype is BOOL else build.apply("after", passed, safe[root])


def _unchecked(root: Expr, given: dict[Expr, Expr]) -> dict[Expr, Expr]:
    """Each node with its subscripts clamped instead, as other expressions rely on their bounds."""
    safe = dict(given)
    for e in rewrite.walk(root, enter=lambda e: e.fallible and e not in given):
        if not e.fallible:
            safe[e] = e
        elif isinstance(e, Checked):
            index, extent = (safe[arg] for arg in e.args)
            safe[e] = build.maximum(build.minimum(index, extent - 1), 0)
        elif e not in given:
            safe[e] = rewrite.rebuild(e, tuple(safe[arg] for arg in e.args))
    return safe


def _only(condition: Expr, e: Expr) -> Expr:
    if isinstance(e, Reduce) and isinstance(e := rewrite.rebind(e, {}), Reduce):
        return build.reduce(e.kind, e.axes, e.body, build.all_of([condition, e.guard]))
    return e
