"""Makes assertions cheap: each is made once, outside scans, and at as few points as decide it.

    scan t < L {                                     assert 0 <= ids[t] < V for t < L
        assert 0 <= ids[t] < V for t < L, d < D  ->  scan t < L { ... }
        ...
    }

An index that the assertion does not read is dropped. So is one along which the subscript moves by
one, since the two ends of its range decide: `0 <= k < N for k in 0..n[i]` needs no loop over `k`.
"""

from __future__ import annotations

from collections.abc import Collection, Hashable
from dataclasses import replace

from einsmith.frontend.ir import algebra, build, rewrite
from einsmith.frontend.ir import program as ir
from einsmith.frontend.ir.dtypes import BOOL
from einsmith.frontend.ir.nodes import TRUE, ZERO, Expr, Var, limits, node


def simplify_assertions(program: ir.Program) -> ir.Program:
    if not ir.assertions(program.body):
        return program
    body: list[ir.Statement] = []
    made: set[Hashable] = set()
    for statement in program.body:
        for part in _hoisted(statement) if isinstance(statement, ir.Scan) else [statement]:
            if isinstance(part, ir.Assert):
                part = _without_loops(part, ())
                if part.empty or _key(part) in made:
                    continue
                made.add(_key(part))
            body.append(part)
    return program.with_body(body)


def _hoisted(scan: ir.Scan) -> list[ir.Statement]:
    """The assertions that read nothing of `scan`, and then the rest of it."""
    own, outside = ir.written(scan), []
    # A step that never runs raises nothing.
    may_not_run = {t for inner, _ in ir.stopping_scans([scan]) for t in ir.written(inner)}

    def rule(stage: ir.Stage, steps: tuple[Var, ...]) -> list[ir.Statement]:
        if not isinstance(stage, ir.Assert):
            return [stage]
        if stage.sources.isdisjoint(own) and stage.tensor not in may_not_run:
            outside.append(stage)
            return []
        return [] if stage.empty else [_without_loops(stage, steps)]

    rest = ir.expand([scan], rule)
    return [*outside, *rest]


def _key(check: ir.Assert) -> Hashable:
    """The same for assertions that differ only in their sites and the names of their indices."""
    return rewrite.fingerprint(node("assert", (*check.axes, *check.expressions), BOOL))[0]


def _without_loops(check: ir.Assert, steps: Collection[Var]) -> ir.Assert:
    if check.empty:
        return check
    for axis in reversed(check.axes):
        others = tuple(other for other in check.axes if other is not axis)
        if axis in steps or any(axis in e.free for e in (check.extent, *limits(others))):
            continue
        guard = check.guard if axis in check.index.free else _somewhere(check.guard, axis)
        index = _first_outside(check.index, check.extent, axis)
        if index is not None and axis not in guard.free:
            guard = build.all_of([guard, axis.range.lower < axis.range.upper])
            check = replace(check, axes=others, index=index, guard=guard)
    return check


def _somewhere(guard: Expr, axis: Var) -> Expr:
    """`guard` without its conditions on `axis`, if they plainly all hold at one end of it."""
    for end in () if axis.is_ragged else (ZERO, axis.extent - 1):
        parts = build.conjuncts(guard)
        if all(rewrite.substitute(p, {axis: end}) is TRUE for p in parts if axis in p.free):
            return build.all_of(part for part in parts if axis not in part.free)
    return guard


def _first_outside(index: Expr, extent: Expr, axis: Var) -> Expr | None:
    """The first value of `index` along `axis` that is out of range, or else some other one."""
    if axis not in index.free:
        return index
    parts = algebra.linear(index, axis)
    if parts is None or parts[0].bounds not in ((1, 1), (-1, -1)):
        return None
    first, last = (parts[0] * end + parts[1] for end in (axis.range.lower, axis.range.upper - 1))
    nearest = build.maximum(build.minimum(last, extent), -1)
    return build.select(build.in_range([first], [extent]), nearest, first)
