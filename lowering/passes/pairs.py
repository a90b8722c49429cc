"""Pairwise contraction: a sum of several factors takes its indices one after the other.

    y[i, l] = sum[j, k](a[i, j] * b[j, k] * c[k, l])
        ->   y[i, l] = sum[k](sum[j](a[i, j] * b[j, k]) * c[k, l])

This is variable elimination. A step sums over one index, and over any other that only the same
factors have. It multiplies those factors as two operands, so that a register tile can reuse both,
and its result is a factor of the later steps. The cheapest order at the sizes to tune for replaces
the written one if it is clearly cheaper. A sum that the program has anyway costs nothing, which
makes the gradients of one product share their steps. Materialization must run afterwards.

A condition in the guard goes to the first step that takes one of its indices. The later steps then
leave out what that step had no terms for, so a masked NaN stays hidden.

Integers wrap, so they stay exact. Floats round differently, and a partial product may overflow. A
square is never taken apart, nor is a product in which one side has all the indices, such as
`x[i, k] * scale[k]`.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from einsmith.frontend.ir import build, reducers, rewrite
from einsmith.frontend.ir import program as ir
from einsmith.frontend.ir.nodes import TRUE, ZERO, Expr, Read, Reduce, Var, any_ragged
from einsmith.frontend.lazy import lazy
from einsmith.lowering import cost
from einsmith.lowering.contraction import Contraction
from einsmith.lowering.passes import terms
from einsmith.lowering.passes.factor import factored
from einsmith.lowering.passes.terms import Factor

# Work is counted in the multiply-adds of a register tile.
_STREAMED = 2
"""For an operation whose operands are not both reused."""
_STORED = 8
"""For an element of a temporary."""
_MIN_GAIN = 1.5
_MIN_WORK = 1 << 12
"""A sum that takes less stays as it is written, as more stages would cost more than they save."""
_SMALL_ELEMENTS = 1 << 20
_MAX_GROWTH = 4
"""A temporary that is not small may be this many times the largest operand or the result."""
_MAX_FACTORS = 16
_MAX_SPLIT_FACTORS = 6
"""Every way to make two operands is tried for a step that has up to this many factors."""
_BEAM = 8
"""How many orders of one length the search goes on from."""


@dataclass(frozen=True)
class _Order:
    """What is left of a sum after some steps, and the work of those."""

    axes: tuple[Var, ...]
    factors: tuple[Factor, ...]
    conditions: tuple[Expr, ...]
    work: float = 0
    sums: tuple[Expr, ...] = ()


def contract_in_pairs(program: ir.Program) -> ir.Program:
    pairing = _Pairing(program)

    def rule(stage: ir.Stage, steps: tuple[Var, ...]) -> list[ir.Statement]:
        if any(e.reduces for e in stage.expressions):
            stage = stage.map(lambda e: rewrite.transform(e, pairing.paired))
        if isinstance(stage, ir.Scatter) and stage.reducer is reducers.SUM:
            stage = replace(stage, updates=tuple(pairing.update(u, steps) for u in stage.updates))
        return [stage]

    return replace(program, body=ir.expand(program.body, rule))


class _Pairing:
    def __init__(self, program: ir.Program) -> None:
        self._program = program

    @lazy
    def _known(self) -> set[Hashable]:
        """The fingerprints of the sums that the program has."""
        roots = [e for statement in self._program.body for e in statement.expressions]
        nodes = rewrite.walk(*roots, enter=lambda e: e.reduces)
        return {rewrite.fingerprint(e)[0] for e in nodes if isinstance(e, Reduce)}

    def update(self, update: ir.Update, steps: tuple[Var, ...]) -> ir.Update:
        summed = terms.with_inner_sum(update, steps)
        value = None if summed is update else self.paired(summed.value)
        return update if value is None else replace(summed, value=value)

    def paired(self, e: Expr) -> Expr | None:
        if not isinstance(e, Reduce) or e.reducer is not reducers.SUM:
            return None
        if any_ragged([*e.axes, *e.free]) or not e.body.free.issuperset(e.axes):
            return None
        factors = terms.factors(e.body, _is_one_operand)
        if not 2 <= len(factors) <= _MAX_FACTORS:
            return None
        if len(factors) == 2 and all(f.value.free.issuperset(e.axes) for f in factors):
            return None
        if (written := _work(e.body, e.guard)) < _MIN_WORK:
            return None
        start = _Order(e.axes, tuple(factors), tuple(build.conjuncts(e.guard)))
        best = self._cheapest(start, e)
        if best is None or best.work * _MIN_GAIN > written:
            return None
        self._known.update(rewrite.fingerprint(total)[0] for total in best.sums)
        return build.where(build.all_of(best.conditions), terms.multiplied(best.factors).value)

    def _cheapest(self, start: _Order, whole: Reduce) -> _Order | None:
        """A beam search. Of equal orders it takes the one that starts furthest to the left."""
        sizes = [cost.elements(read.tensor.shape) for read in rewrite.reads(whole)]
        limit = max(_SMALL_ELEMENTS, _MAX_GROWTH * max([cost.points(whole.free), *sizes]))
        pending, finished = [start], []
        while pending:
            following: dict[tuple[Var, ...], _Order] = {}
            for order in pending:
                for taken in _choices(order):
                    new = self._step(order, taken)
                    if not new.axes:
                        finished.append(new)
                    elif _fits(new.sums[-1], whole, limit):
                        if new.axes not in following or new.work < following[new.axes].work:
                            following[new.axes] = new
            pending = sorted(following.values(), key=lambda order: order.work)[:_BEAM]
        return min(finished, key=lambda order: order.work, default=None)

    def _step(self, order: _Order, taken: tuple[Var, ...]) -> _Order:
        """`order`, and then the sum over the axes that are `taken`."""
        inside = [f for f in order.factors if not f.value.free.isdisjoint(taken)]
        factors = [f for f in order.factors if f not in inside]
        guard = build.all_of(c for c in order.conditions if not c.free.isdisjoint(taken))
        conditions = [c for c in order.conditions if c.free.isdisjoint(taken)]
        term = min(_as_two_operands(inside), key=lambda factor: _work(factor.value, guard))
        total = self._sum(taken, term.value, guard)
        axes = tuple(axis for axis in order.axes if axis not in taken)
        work = _work(term.value, guard) + _STORED * cost.points(total.free) * bool(axes or factors)
        if axes and self._is_known(total):
            work = 0
        if factors and total.dtype.is_float:
            conditions += build.conjuncts(_has_terms(taken, guard))
        factors.append(replace(term, value=total))
        factors.sort(key=lambda factor: min(factor.places))
        if not axes:
            work += _products(terms.multiplied(factors).value)
        sums = (*order.sums, total)
        return _Order(axes, tuple(factors), tuple(conditions), order.work + work, sums)

    def _sum(self, axes: tuple[Var, ...], term: Expr, guard: Expr) -> Expr:
        """The sum of `term`, with its two operands in the order in which it is known, if it is."""
        total = build.reduce(reducers.SUM, axes, term, guard)
        total = factored(total) or total
        if isinstance(total, Reduce) and (found := Contraction.of(total)):
            swapped = build.reduce(reducers.SUM, total.axes, found.rhs * found.lhs, total.guard)
            return swapped if self._is_known(swapped) else total
        return total

    def _is_known(self, total: Expr) -> bool:
        return rewrite.fingerprint(total)[0] in self._known


@functools.lru_cache(maxsize=1 << 10)
def _is_one_operand(e: Expr) -> bool:
    """Whether `e` is a square, or has a factor with all its indices. Nothing gains by a split."""
    parts = terms.operands(e)
    return len(set(parts)) < 2 or any(_spans(p, e) and _is_one_operand(p) for p in parts)


def _spans(operand: Expr, product: Expr) -> bool:
    """Whether `operand` has a new element for each of `product`. Rows share a gathered matrix."""

    def is_gathered_matrix(read: Read) -> bool:
        direct = [index for index in read.args if index.free and not index.reads_memory]
        return len(direct) >= 2 and any(index.free and index.reads_memory for index in read.args)

    return operand.free == product.free and not any(map(is_gathered_matrix, rewrite.reads(operand)))


def _choices(order: _Order) -> list[tuple[Var, ...]]:
    """The axes that the next step may take: one, with those that only its factors have, or all."""
    items = [*(factor.value for factor in order.factors), *order.conditions]
    users = {a: {n for n, item in enumerate(items) if a in item.free} for a in order.axes}
    leftmost_first = sorted(order.axes, key=lambda axis: sorted(users[axis], reverse=True))
    choices = [tuple(a for a in order.axes if users[a] <= users[axis]) for axis in leftmost_first]
    return list(dict.fromkeys([*choices, order.axes]))


def _as_two_operands(factors: Sequence[Factor]) -> Iterator[Factor]:
    """The ways to multiply `factors` as a product of two products, the written order first."""
    yield terms.multiplied(factors)
    if 2 < len(factors) <= _MAX_SPLIT_FACTORS:
        for count in range(1, len(factors)):
            for right in itertools.combinations(factors[1:], count):
                left = [factor for factor in factors if factor not in right]
                yield terms.multiplied([terms.multiplied(left), terms.multiplied(right)])


def _work(term: Expr, guard: Expr) -> float:
    """For the sum of `term`. The last multiplication is fused with the addition."""
    points = cost.points(term.free | guard.free)
    if _is_one_operand(term):
        return points * _STREAMED
    parts = terms.operands(term)
    reused = len(parts) == 2 and not any(_spans(part, term) for part in parts)
    return points * (1 if reused else _STREAMED * (len(parts) - 1)) + sum(map(_products, parts))


def _products(e: Expr) -> float:
    """The work of the multiplications that make `e` from its operands."""
    if _is_one_operand(e):
        return 0
    return _STREAMED * cost.points(e.free) + sum(map(_products, terms.operands(e)))


def _fits(temporary: Expr, whole: Reduce, limit: int) -> bool:
    """Whether it is within `limit`, or a slice is along an axis that fusion can share."""
    shared = max(map(cost.length, temporary.free & whole.free), default=1)
    return cost.points(temporary.free) <= limit * shared


def _has_terms(axes: Iterable[Var], guard: Expr) -> Expr:
    """The condition that a sum over `axes` under `guard` is not empty."""
    axes = tuple(axes)
    witness = guard
    for axis in axes:
        same = (other for other in guard.free - set(axes) if other.bound is axis.bound)
        places = (ZERO, axis.extent - 1, *same)
        tried = (rewrite.substitute(witness, {axis: place}) for place in places)
        witness = min(tried, key=lambda rest: (rest is not TRUE, len(build.conjuncts(rest))))
    if witness is not TRUE:
        own, renamed = rewrite.fresh_axes((axis for axis in axes if axis in guard.free), {})
        witness = build.reduce(reducers.ANY, own, rewrite.substitute(guard, renamed))
    return build.all_of([witness, *(axis.extent >= 1 for axis in axes)])
