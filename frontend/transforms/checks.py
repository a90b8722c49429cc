"""Takes the checks out of an expression that has too many paths to them."""

from __future__ import annotations

from collections.abc import Iterable

from einsmith.frontend.ir import build, rewrite
from einsmith.frontend.ir import program as ir
from einsmith.frontend.ir.dtypes import BOOL
from einsmith.frontend.ir.nodes import TRUE, UNBOUNDED, Checked, Expr, Reduce, is_reduction
from einsmith.frontend.transforms import paths


def untangle(body: Iterable[ir.Statement]) -> tuple[ir.Statement, ...]:
    def in_reduction(e: Expr) -> Expr | None:
        if isinstance(e, Reduce):
            return rewrite.rebuild(e, tuple(map(checks_first, e.args)))
        return None

    def change(e: Expr) -> Expr:
        return checks_first(rewrite.transform(e, in_reduction)) if e.fallible else e

    def rule(stage: ir.Stage, _: object) -> list[ir.Statement]:
        return [stage.map(change) if any(map(fails, stage.expressions)) else stage]

    return ir.expand(body, rule)


def fails(e: Expr) -> bool:
    return e.fallible


def checks_first(root: Expr) -> Expr:
    """Each check once, where any path needs it, and then a value that cannot fail."""
    if not paths.are_too_many(root, fails) or any(map(_may_become_a_stage, rewrite.walk(root))):
        return root
    safe: dict[Expr, Expr] = {}
    for e in rewrite.walk(root, enter=fails):
        safe[e] = _unchecked(e, tuple(safe[arg] for arg in e.args)) if e.fallible else e
    checks = []
    for e, condition in paths.needed(root, fails, safe.get).items():
        if isinstance(e, Checked):
            index, extent = (safe[arg] for arg in e.args)
            checks.append(build.where(condition, build.checked(index, extent, e.site)))
        elif isinstance(e, Reduce):
            checks.append(build.where(condition, e))
    passed = build.after_checks(reversed(checks), TRUE)
    # A guard stays a conjunction, as loops take their limits from its parts.
    return passed & safe[root] if root.dtype is BOOL else build.apply("after", passed, safe[root])


def _may_become_a_stage(e: Expr) -> bool:
    """Its copy without checks would then run first, and run a wrong range to its end."""
    stays = any(index.extent is UNBOUNDED for index in e.free)
    return e.fallible and is_reduction(e) and not stays


def _unchecked(e: Expr, args: tuple[Expr, ...]) -> Expr:
    """A subscript is clamped instead, as other expressions rely on its bounds."""
    if isinstance(e, Checked):
        return build.maximum(build.minimum(args[0], args[1] - 1), 0)
    return rewrite.rebuild(e, args)
