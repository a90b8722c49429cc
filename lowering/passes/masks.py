"""Skips the work that a mask on indices, such as a causal one, makes dead.

A sum leaves out the terms that a mask makes zero. A stage is then computed only where some reader
looks at it.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace

from einsmith.frontend.ir import build, reducers, rewrite
from einsmith.frontend.ir import program as ir
from einsmith.frontend.ir.nodes import (
    TRUE,
    ZERO,
    Apply,
    Const,
    Expr,
    Read,
    Reduce,
    Tensor,
    Var,
    any_ragged,
)
from einsmith.lowering import cost
from einsmith.lowering.contraction import Contraction

_MIN_EXTENT = 32

Mask = tuple[Expr, ...]
"""Conditions on indices, all of which hold where something is live."""


def skip_masked(program: ir.Program) -> ir.Program:
    """The reductions of `program` are stages of their own."""
    if not any(_mask(e) for s in program.body for e in rewrite.walk(*s.expressions)):
        return program
    fills, body = _Fills(), []
    for statement in program.body:
        if isinstance(statement, ir.Define):
            statement = replace(statement, value=fills.without_zero_terms(statement.value))
            fills.learn(statement)
        body.append(statement)
    return program.with_body(_only_where_read(body, program.outputs))


def zero_outside(term: Expr) -> Expr:
    """A condition on indices outside which `term` is plainly masked to zero."""
    return build.all_of(_Fills().zero(term))


class StoredMasks:
    """Knows the stages that hold zeros outside a mask, which a reader need not apply again."""

    def __init__(self, program: ir.Program) -> None:
        self._stages = {s.tensor: s for s in program.body if isinstance(s, ir.Define)}

    def without_repeats(self, root: Expr) -> Expr:
        def rule(e: Expr) -> Expr | None:
            match e:
                case Apply("select", (condition, Read() as read, _)) if build.is_masked(e):
                    repeated = set(build.conjuncts(condition)) <= self._of(read)
                    return read if repeated else None
            return None

        return rewrite.transform(root, rule)

    def _of(self, read: Read) -> set[Expr]:
        match stage := self._stages.get(read.tensor):
            case ir.Define(value=Apply("select", (condition, _, _)) as e) if build.is_masked(e):
                place = dict(zip(stage.axes, read.args))
                return {rewrite.substitute(part, place) for part in _mask(condition)}
        return set()


def _mask(condition: Expr) -> Mask:
    """The parts of `condition` that order two long indices."""
    return tuple(
        part
        for part in build.conjuncts(condition)
        if isinstance(part, Apply) and part.op == "nonneg" and not part.reads_memory
        if sum(cost.length(i) >= _MIN_EXTENT for i in part.free) >= 2
    )


def _common(a: Mask, b: Mask) -> Mask:
    return tuple(part for part in a if part in b)


def _holds_somewhere(mask: Mask, axes: Iterable[Var]) -> bool:
    """Whether a sum over `axes` always keeps a term, through which a NaN in a whole row shows."""
    condition = build.all_of(mask)
    for axis in axes:
        places = [ZERO, axis.extent - 1, *(condition.free - {axis})]
        kept = (rewrite.substitute(condition, {axis: place}) for place in places)
        if any(part is TRUE for part in kept):
            return True
    return False


class _Fills:
    """Finds where values are zero, and where they are minus infinity."""

    def __init__(self) -> None:
        self._stages: dict[Tensor, ir.Define] = {}
        self._known: dict[tuple[str, Expr], Mask] = {}

    def learn(self, stage: ir.Define) -> None:
        self._stages[stage.tensor] = stage
        self.zero(stage.value), self._bottom(stage.value)

    def _through(self, read: Read, find: Callable[[Expr], Mask]) -> Mask:
        stage = self._stages.get(read.tensor)
        if stage is None or build.in_range(read.args, read.tensor.shape) is not TRUE:
            return ()
        condition = build.all_of(find(stage.value))
        return _mask(rewrite.substitute(condition, dict(zip(stage.axes, read.args))))

    def zero(self, e: Expr) -> Mask:
        if ("zero", e) not in self._known:
            self._known["zero", e] = tuple(dict.fromkeys(self._zero(e)))
        return self._known["zero", e]

    def _zero(self, e: Expr) -> Mask:
        match e:
            case Apply("select", (condition, a, Const(0))):
                return _mask(condition) + self.zero(a)
            case Apply("select", (condition, Const(0), a)):
                return _mask(~condition) + self.zero(a)
            case Apply("mul" | "mul_no_nan", (a, b)):
                return self.zero(a) + self.zero(b)
            case Apply("div" | "neg" | "cast", (a, *_)):
                return self.zero(a)
            case Apply("exp", (a,)):
                return self._bottom(a)
            case Read():
                return self._through(e, self.zero)
        return ()

    def _bottom(self, e: Expr) -> Mask:
        if ("bottom", e) not in self._known:
            self._known["bottom", e] = self._minus_infinity(e)
        return self._known["bottom", e]

    def _minus_infinity(self, e: Expr) -> Mask:
        match e:
            case Apply("select", (condition, _, Const(value))) if value == -math.inf:
                return _mask(condition)
            case Apply("select", (condition, Const(value), _)) if value == -math.inf:
                return _mask(~condition)
            case Apply("add", (a, b)):
                return self._bottom(a) or self._bottom(b)
            case Apply("sub", (a, _)):
                return self._bottom(a)
            case Apply("mul" | "div", (a, Const(factor))) if 0 < factor < math.inf:
                return self._bottom(a)
            case Read():
                return self._through(e, self._bottom)
        return ()

    def without_zero_terms(self, e: Expr) -> Expr:
        if not isinstance(e, Reduce) or e.reducer is not reducers.SUM or any_ragged(e.axes):
            return e
        mask = tuple(part for part in self.zero(e.body) if not part.free.isdisjoint(e.axes))
        if not mask or not _holds_somewhere(mask, e.axes):
            return e
        condition = build.all_of(mask)
        if found := Contraction.of(e):
            # A contraction masks one operand, as a guard would cost a choice for every term.
            for a, b in (found.operands, found.operands[::-1]):
                if condition.free <= a.free and not b.free <= a.free:
                    return build.reduce(e.reducer, e.axes, build.where(condition, a) * b, e.guard)
        return build.reduce(e.reducer, e.axes, e.body, build.all_of([e.guard, condition]))


def _only_where_read(body: list[ir.Statement], outputs: Iterable[Tensor]) -> list[ir.Statement]:
    defined = {s.tensor: s for s in body if isinstance(s, ir.Define)}
    wanted: dict[Tensor, Mask] = dict.fromkeys(outputs, ())
    result: list[ir.Statement] = []
    for statement in reversed(body):
        if isinstance(statement, ir.Define):
            statement = _masked(statement, wanted.get(statement.tensor, ()))
        result.append(statement)
        for read, mask in _reads(statement.expressions):
            if stage := defined.get(read.tensor):
                own = _on_axes(mask, dict(zip(read.args, stage.axes)))
                wanted[read.tensor] = _common(wanted.get(read.tensor, own), own)
    return result[::-1]


def _masked(stage: ir.Define, mask: Mask) -> ir.Define:
    e, condition = stage.value, build.all_of(mask)
    if isinstance(e, Reduce):
        if e.reducer is not reducers.SUM:
            return stage
        guard = build.all_of([e.guard, condition])
        return replace(stage, value=build.reduce(e.reducer, e.axes, e.body, guard))
    return replace(
        stage, value=build.where(condition, rewrite.replace(e, dict.fromkeys(mask, TRUE)))
    )


def _on_axes(mask: Mask, axes: Mapping[Expr, Var]) -> Mask:
    plain: dict[Var, Expr] = {i: axis.value for i, axis in axes.items() if isinstance(i, Var)}
    return tuple(rewrite.substitute(part, plain) for part in mask if part.free <= plain.keys())


def _reads(roots: Iterable[Expr]) -> Iterator[tuple[Read, Mask]]:
    """Each read, and the mask under which its value is used."""
    roots = list(roots)
    masks: dict[Expr, Mask] = dict.fromkeys(roots, ())
    for e in reversed(list(rewrite.walk(*roots))):
        added: list[Mask] = [()] * len(e.args)
        if isinstance(e, Read):
            yield e, masks[e]
        elif isinstance(e, Reduce):
            added[0] = _mask(e.guard)
        elif isinstance(e, Apply) and e.op == "select":
            added[1:] = _mask(e.args[0]), _mask(~e.args[0])
        # A reduction may bind again the indices that the conditions around it are about.
        outer = tuple(p for p in masks[e] if not isinstance(e, Reduce) or p.free.isdisjoint(e.axes))
        for arg, more in zip(e.args, added):
            masks[arg] = _common(masks.get(arg, outer + more), outer + more)
