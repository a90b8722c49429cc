"""Finds at run time the first and the last column that some row of a block can have.

Each side of a condition is replaced by its least and greatest value in the block, which gives a
test that no column of the mask can fail. For `segment[i] == segment[j]` in blocks of 64 rows:

    low[b] = min[r < 64](segment[b * 64 + r])
    high[b] = max[r < 64](segment[b * 64 + r])
    first[b] = min[j if low[b] <= segment[j] <= high[b]](j)

That holds whatever the data is. It is tight if the rows of a block are alike, as when the data is
sorted. A long axis is first searched in stretches, whose sides are intervals too.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from einsmith.dsl.diagnostics import Span
from einsmith.frontend.ir import algebra, build, reducers, rewrite
from einsmith.frontend.ir import program as ir
from einsmith.frontend.ir.dtypes import BOOL, I64
from einsmith.frontend.ir.nodes import (
    TRUE,
    ZERO,
    Apply,
    Const,
    Expr,
    Poly,
    Range,
    Reducer,
    Var,
    const,
)
from einsmith.lowering.windows import Table

_STRETCH = 512
_MIN_STRETCHES = 8
"""An axis with no more than this is searched column by column at once."""
_SAFE = 2**52
"""A few small multiples of numbers up to this size add up without wrapping."""
_MAX_COEFFICIENT = 64


class Blocks(NamedTuple):
    """An axis in blocks of `size`, which `counter` counts."""

    axis: Var
    counter: Var
    size: int

    @staticmethod
    def of(axis: Var, size: int) -> Blocks:
        return Blocks(axis, Var("block", algebra.ceildiv(axis.extent, size)), size)

    def reduce(self, reducer: Reducer, e: Expr) -> Expr:
        """Of `e` over one block."""
        offset = Var("r", const(self.size))
        index = self.counter.value * self.size + offset.value
        term = rewrite.substitute(e, {self.axis: index})
        return build.reduce(reducer, [offset], term, index < self.axis.extent)


class Search:
    """The stages that it needs collect in `stages`."""

    def __init__(self, batch: Sequence[Var], rows: Blocks | None, span: Span) -> None:
        self._axes = [*batch, *([rows.counter] if rows else [])]
        self._rows = [rows] if rows else []
        self._span = span
        self._stored: dict[tuple[Reducer, Expr], Expr] = {}
        self.stages: list[ir.Statement] = []

    def ends(self, condition: Expr, column: Var) -> tuple[Expr, Expr]:
        """The first and the last column. For none they are the identities of `min` and `max`."""
        possible = self._may_hold(condition, self._rows)
        axis, value = column, column.value
        if column.extent.bounds[1] > _MIN_STRETCHES * _STRETCH:
            stretches = Blocks.of(column, _STRETCH)
            counter = stretches.counter
            coarse = self._may_hold(condition, [*self._rows, stretches])
            first, last = (
                self.store("stretch", build.reduce(reducer, [counter], counter.value, coarse))
                for reducer in (reducers.MIN, reducers.MAX)
            )
            start, final = (build.clamp(end, counter.extent) * _STRETCH for end in (first, last))
            count = build.maximum(build.minimum(final + _STRETCH, column.extent) - start, 0)
            axis = Var(column.name, Range(ZERO, count, column.extent))
            possible = rewrite.substitute(possible, {column: (value := start + axis)})
        first, last = (
            build.reduce(reducer, [axis], value, possible)
            for reducer in (reducers.MIN, reducers.MAX)
        )
        return first, last

    def store(self, name: str, value: Expr, more: Sequence[Var] = ()) -> Expr:
        axes = [axis for axis in dict.fromkeys((*self._axes, *more)) if axis in value.free]
        table = Table(name, value.dtype, tuple(axis.extent for axis in axes))
        self.stages.append(stage := ir.Define(table, tuple(axes), value, self._span))
        return stage.element()

    def _summary(self, reducer: Reducer, e: Expr, blocks: Blocks) -> Expr:
        if (reducer, e) not in self._stored:
            value = blocks.reduce(reducer, e)
            self._stored[reducer, e] = self.store(reducer.name, value, [blocks.counter])
        return self._stored[reducer, e]

    def _may_hold(self, e: Expr, cut: Sequence[Blocks], holds: bool = True) -> Expr:
        """False only if `e` is not as `holds` says anywhere in the blocks of `cut`."""
        own = [blocks for blocks in cut if blocks.axis in e.free]
        if not own:
            return e if holds else ~e
        match e:
            case Apply("not", (inner,)):
                return self._may_hold(inner, cut, not holds)
            case Apply("and" | "or" as connective, args):
                a, b = (self._may_hold(arg, cut, holds) for arg in args)
                return a & b if (connective == "and") == holds else a | b
        is_from_data = any(own[0].axis in read.free for read in rewrite.reads(e))
        if is_from_data and self._is_one_sided(e, own):
            return self._summary(reducers.ANY, e if holds else ~e, own[0])
        match e:
            case Apply("nonneg", (x,)):
                low, high = self._interval(x, cut)
                return high >= 0 if holds else low < 0
            case Apply("lt" | "le" | "eq" as op, (a, b)) if a.dtype is not BOOL:
                (a_low, a_high), (b_low, b_high) = self._interval(a, cut), self._interval(b, cut)
                if op == "eq":
                    return (a_low <= b_high) & (b_low <= a_high) if holds else TRUE
                return build.apply(op, a_low, b_high) if holds else ~build.apply(op, a_high, b_low)
        return TRUE

    def _is_one_sided(self, e: Expr, own: Sequence[Blocks]) -> bool:
        """Whether it depends on the rows or on the columns, but not on both."""
        return len(own) == 1 and e.free <= {own[0].axis, *self._axes}

    def _interval(self, e: Expr, cut: Sequence[Blocks]) -> tuple[Expr, Expr]:
        own = [blocks for blocks in cut if blocks.axis in e.free]
        if not own:
            return e, e
        if e is own[0].axis:
            start = own[0].counter.value * own[0].size
            return start, start + own[0].size - 1
        linear = isinstance(e, Poly) and all(isinstance(atom, Var) for atom in e.args)
        if self._is_one_sided(e, own) and not (linear and self._is_affine(e)):
            return self._summary(reducers.MIN, e, own[0]), self._summary(reducers.MAX, e, own[0])
        match e:
            case Poly() if self._is_affine(e):
                return self._of_sum(e, cut)
            case Apply("minimum" | "maximum" as op, args):
                lows, highs = zip(*(self._interval(arg, cut) for arg in args))
                return build.apply(op, *lows), build.apply(op, *highs)
        return const(e.bounds[0], e.dtype), const(e.bounds[1], e.dtype)

    @staticmethod
    def _is_affine(e: Expr) -> bool:
        terms = algebra.terms(e)
        small = all(abs(c) <= (_MAX_COEFFICIENT if m else _SAFE) for m, c in terms.items())
        return small and len(terms) <= 8 and all(sum(bool(a.free) for a in m) <= 1 for m in terms)

    def _of_sum(self, e: Poly, cut: Sequence[Blocks]) -> tuple[Expr, Expr]:
        """If the sum could wrap, its interval is everything."""
        low, high, safe = ZERO, ZERO, TRUE
        for monomial, coefficient in e.terms.items():
            term = algebra.from_terms([(monomial, 1)])
            own = [blocks for blocks in cut if blocks.axis in term.free]
            if len(monomial) < 2 or not own:
                least, most = self._interval(term, cut)
            elif self._is_one_sided(term, own):
                least, most = (self._summary(r, term, own[0]) for r in (reducers.MIN, reducers.MAX))
            else:
                least, most = const(term.bounds[0]), const(term.bounds[1])
            if not isinstance(term, Const) and max(map(abs, term.bounds)) > _SAFE:
                safe = safe & (least >= -_SAFE) & (most <= _SAFE)
            least, most = (least, most) if coefficient > 0 else (most, least)
            low, high = low + least * coefficient, high + most * coefficient
        return build.where(safe, low, I64.range[0]), build.where(safe, high, I64.range[1])
