"""Gives chosen subexpressions a tensor each, shared among all that compute the same thing."""

from __future__ import annotations

from collections.abc import Callable, Generator, Hashable, Iterable
from dataclasses import replace

from einsmith.frontend import build, rewrite
from einsmith.frontend import program as ir
from einsmith.frontend.checks import untangle
from einsmith.frontend.dtypes import narrowest
from einsmith.frontend.nodes import (
    POSITIONAL,
    TRUE,
    UNBOUNDED,
    Apply,
    Expr,
    Reduce,
    Tensor,
    Var,
)

_Visit = Generator[tuple[Expr, tuple[Var, ...], Expr], Expr, Expr]


def is_reduction(e: Expr) -> bool:
    return isinstance(e, Reduce) and e.kind != "first"


def separate(
    body: Iterable[ir.Statement], wanted: Callable[[Expr], bool] = is_reduction
) -> tuple[ir.Statement, ...]:
    """Replace each `wanted` subexpression by a read of a tensor that is defined just before.

    It stays in place where no tensor could hold it: under an unbounded index, or in a `first`.
    So does a reduction that is there only for its checks.
    """
    known: dict[Hashable, tuple[Tensor, list[int]]] = {}

    def rule(stage: ir.Stage, steps: tuple[Var, ...]) -> list[ir.Statement]:
        splitter = _Splitter(stage, steps, wanted, known)
        if isinstance(stage, ir.Define):
            stage = replace(stage, value=splitter.visit(stage.value, stage.axes, TRUE))
        else:
            stage = replace(stage, updates=tuple(map(splitter.update, stage.updates)))
        return [*splitter.new, stage]

    return ir.expand(untangle(body), rule)


class _Splitter:
    def __init__(
        self,
        stage: ir.Stage,
        steps: tuple[Var, ...],
        wanted: Callable[[Expr], bool],
        known: dict[Hashable, tuple[Tensor, list[int]]],
    ) -> None:
        self.stage, self.steps, self.wanted, self.known = stage, steps, wanted, known
        self.new: list[ir.Statement] = []
        self.relevant: set[Expr] = set()
        for e in rewrite.walk(*stage.expressions):
            if wanted(e) or not self.relevant.isdisjoint(e.args):
                self.relevant.add(e)
        self.done: dict[tuple[Expr, tuple[Var, ...], Expr], Expr] = {}

    def update(self, update: ir.Update) -> ir.Update:
        guarded = update.map(
            lambda e: self.visit(e, update.axes, update.guard) if e is not update.guard else e
        )
        return replace(guarded, guard=self.visit(update.guard, update.axes, TRUE))

    def visit(self, e: Expr, axes: tuple[Var, ...], guard: Expr) -> Expr:
        """`e` is evaluated for all `axes` where `guard` holds.

        Visits yield the visits that they need, as expressions may be deeper than Python's stack.
        """
        stack, result = [self._visit(e, axes, guard)], None
        while stack:
            try:
                request = next(stack[-1]) if result is None else stack[-1].send(result)
                stack.append(self._visit(*request))
                result = None
            except StopIteration as done:
                stack.pop()
                result = done.value
        assert isinstance(result, Expr)
        return result

    def _visit(self, e: Expr, axes: tuple[Var, ...], guard: Expr) -> _Visit:
        if e not in self.relevant:
            return e
        if not e.fallible:
            # Nothing can go wrong; a condition on indices is kept only to skip work.
            parts = build.conjuncts(guard)
            guard = build.all_of(p for p in parts if not p.reads_memory and p.free <= e.free)
        key = (e, axes, guard)
        if key not in self.done:
            inner = yield from self._operands(e, axes, guard)
            self.done[key] = self._hold(inner, axes, guard) if self.wanted(inner) else inner
        return self.done[key]

    def _operands(self, e: Expr, axes: tuple[Var, ...], guard: Expr) -> _Visit:
        match e:
            case Reduce("first"):
                return e
            case Apply("after", (Reduce() as checks, value)):
                # Nothing would read its tensor.
                return build.apply("after", checks, (yield value, axes, guard))
            case Reduce(kind, own, body, condition):
                # The same reduction may stand around itself in a gradient; the inner axes shadow.
                outer = build.all_of(p for p in build.conjuncts(guard) if p.free.isdisjoint(own))
                inside = (*(axis for axis in axes if axis not in own), *own)
                condition = yield condition, inside, outer
                body = yield body, inside, build.all_of([outer, condition])
                return build.reduce(kind, own, body, condition)
            case Apply("select" | "and" | "or" as op, (first, *rest)) if first.dtype is TRUE.dtype:
                args = [first := (yield first, axes, guard)]
                for side, taken in zip(rest, [~first] if op == "or" else [first, ~first]):
                    args.append((yield side, axes, build.all_of([guard, taken])))
                return rewrite.rebuild(e, tuple(args))
        args = []
        for arg in e.args:
            args.append((yield arg, axes, guard))
        return rewrite.rebuild(e, tuple(args))

    def _hold(self, e: Expr, axes: tuple[Var, ...], guard: Expr) -> Expr:
        value = e
        if isinstance(e, Reduce):
            own = rewrite.rebind(e, {})
            if isinstance(own, Reduce):
                value = build.reduce(e.kind, own.axes, own.body, build.all_of([guard, own.guard]))
        elif e.fallible:
            value = build.where(guard, e)
        domain = [axis for axis in axes if axis in value.free or axis in self.steps]
        if any(axis.extent is UNBOUNDED for axis in domain):
            return e
        if isinstance(e, Reduce) and e.kind in POSITIONAL:
            value = build.cast(value, narrowest(*e.bounds))
        shape, order = rewrite.fingerprint(value, self.steps)
        order += self.steps
        key = (shape, self.steps)
        if key not in self.known:
            stage = ir.define(
                self.stage.tensor.name.rstrip("'") + "'", domain, value, self.stage.span
            )
            if self.steps:
                # Steps that have not run hold anything, and may be read speculatively.
                stage = replace(stage, tensor=replace(stage.tensor, bounds=None))
            self.new.append(stage)
            self.known[key] = stage.tensor, [order.index(axis) for axis in domain]
        tensor, positions = self.known[key]
        return build.cast(build.read(tensor, (order[n].value for n in positions)), e.dtype)
