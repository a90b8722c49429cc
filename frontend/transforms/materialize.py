"""Gives chosen subexpressions a tensor each, shared among all that compute the same thing."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Container, Generator, Hashable, Iterable
from dataclasses import replace

from einsmith.frontend.ir import build, rewrite
from einsmith.frontend.ir import program as ir
from einsmith.frontend.ir.dtypes import narrowest
from einsmith.frontend.ir.nodes import (
    POSITIONAL,
    TRUE,
    UNBOUNDED,
    Apply,
    Expr,
    Read,
    Reduce,
    Tensor,
    Var,
    is_reduction,
)
from einsmith.frontend.transforms import paths
from einsmith.frontend.transforms.checks import checks_first, fails, untangle
from einsmith.frontend.transforms.speculation import read_ahead

_Visit = Generator[tuple[Expr, tuple[Var, ...], Expr], Expr, Expr]


def materialize(
    body: Iterable[ir.Statement], wanted: Callable[[Expr], bool] = is_reduction
) -> tuple[ir.Statement, ...]:
    """Replace each `wanted` subexpression by a read of a tensor that is defined just before.

    It stays in place where no tensor could hold it: under an unbounded index, or in a `first`.
    Wanted or not, a reduction that can fail is replaced where too many paths lead to it.
    """
    known: dict[Hashable, tuple[Tensor, list[int]]] = {}
    body = untangle(body)
    unfinished: dict[Tensor, set[Tensor]] = {}
    for scan in (statement for statement in body if isinstance(statement, ir.Scan)):
        unfinished |= dict.fromkeys(ir.written(scan), read_ahead(scan))

    def rule(stage: ir.Stage, steps: tuple[Var, ...]) -> list[ir.Statement]:
        splitter = _Splitter(stage, steps, wanted, known, unfinished.get(stage.tensor, ()))
        if isinstance(stage, ir.Define):
            stage = replace(stage, value=splitter.visit(stage.value, stage.axes, TRUE))
        else:
            stage = replace(stage, updates=tuple(map(splitter.update, stage.updates)))
        return [*splitter.new, stage]

    return ir.expand(body, rule)


class _Splitter:
    def __init__(
        self,
        stage: ir.Stage,
        steps: tuple[Var, ...],
        wanted: Callable[[Expr], bool],
        known: dict[Hashable, tuple[Tensor, list[int]]],
        unfinished: Container[Tensor],
    ) -> None:
        self.stage, self.steps, self.wanted, self.known = stage, steps, wanted, known
        self.unfinished = unfinished
        self.speculative: set[Expr] = set()
        """What may read a step that has not run, and so has no meaning outside its guard."""
        self.subscripts: set[Expr] = set()
        """The data in the subscripts of such reads."""
        self.new: list[ir.Statement] = []
        self.relevant: set[Expr] = set()
        self.done: dict[tuple[Expr, tuple[Var, ...], Expr], Expr] = {}
        self.held: defaultdict[Expr, list[tuple[set[Expr], Expr]]] = defaultdict(list)
        """For what can fail, the reads that stand for it, each with the guard that it needs."""
        self._find_relevant(*stage.expressions)

    def _find_relevant(self, *roots: Expr) -> None:
        for e in rewrite.walk(*roots):
            if self.wanted(e) or (e.fallible and e.reduces) or not self.relevant.isdisjoint(e.args):
                self.relevant.add(e)
            if isinstance(e, Read) and e.tensor in self.unfinished:
                self.speculative.add(e)
                self.subscripts.update(rewrite.reads(*e.args))
            elif not self.speculative.isdisjoint(e.args):
                self.speculative.add(e)

    def _is_on_steps(self, condition: Expr) -> bool:
        """Whether `condition` could be what keeps a read to the steps that have run."""
        return not condition.fallible and self.subscripts.issuperset(rewrite.reads(condition))

    def update(self, update: ir.Update) -> ir.Update:
        guard = self.visit(update.guard, update.axes, TRUE)
        return update.map(
            lambda e: guard if e is update.guard else self.visit(e, update.axes, guard)
        )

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
        parts, speculative = build.conjuncts(guard), e in self.speculative
        if speculative and not e.fallible:
            domain = e.free.union(self.steps)
            guard = build.all_of(p for p in parts if p.free <= domain and self._is_on_steps(p))
        elif not e.fallible:
            # Nothing can go wrong; a condition on indices is kept only to skip work.
            guard = build.all_of(p for p in parts if not p.reads_memory and p.free <= e.free)
        key = (e, axes, guard)
        if key not in self.done:
            if e.reduces and paths.are_too_many(e, fails):
                e = yield from self._untangled(e, axes, guard)
            inner = yield from self._operands(e, axes, guard)
            if speculative:
                self.speculative.add(inner)
            self.done[key] = self._hold(inner, axes, guard) if self.wanted(inner) else inner
        return self.done[key]

    def _untangled(self, e: Expr, axes: tuple[Var, ...], guard: Expr) -> _Visit:
        """A reduction that every path needs is held once, and its readers then cannot fail."""
        new = {}
        for old, always in paths.reductions(e, fails).items():
            inner = (yield old, axes, guard) if always else old
            new[old] = self._hold(inner, axes, guard) if always and is_reduction(inner) else inner
        self._find_relevant(e := checks_first(rewrite.replace(e, new)))
        return e

    def _operands(self, e: Expr, axes: tuple[Var, ...], guard: Expr) -> _Visit:
        match e:
            case Reduce("first"):
                return e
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
        value, facts = e, set(build.conjuncts(guard))
        for conditions, read in self.held[e]:
            if conditions <= facts:
                return read
        if isinstance(e, Reduce):
            own = rewrite.rebind(e, {})
            if isinstance(own, Reduce):
                value = build.reduce(e.kind, own.axes, own.body, build.all_of([guard, own.guard]))
        elif e.fallible or e in self.speculative:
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
        read = build.cast(build.read(tensor, (order[n].value for n in positions)), e.dtype)
        if e.fallible:
            self.held[e].append((facts, read))
        return read
