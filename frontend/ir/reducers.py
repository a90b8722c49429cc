"""The reducers of the IR. The language's `mean` and `logsumexp` are written in terms of these."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from einsmith.frontend.ir import build
from einsmith.frontend.ir.dtypes import DType
from einsmith.frontend.ir.nodes import ZERO, Expr, Number, Reducer, State, const


def nowhere(dtype: DType) -> Expr:
    """The position of no term, which comes after all others."""
    return const(dtype.range[1], dtype)


def _fold(name: str, operator: str, start: Callable[[DType], Number]) -> Reducer:
    """A reducer whose state is the result so far."""
    return Reducer(
        name,
        identity=lambda types: (const(start(types[0]), types[0]),),
        combine=lambda a, b: (build.apply(operator, b[0], a[0]),),
        finish=lambda state: state[0],
        lift=lambda value, position: (value,),
        operator=operator,
    )


SUM = _fold("sum", "add", lambda dtype: 0)
PROD = _fold("prod", "mul", lambda dtype: 1)
MAX = _fold("max", "maximum", lambda dtype: -math.inf if dtype.is_float else dtype.range[0])
MIN = _fold("min", "minimum", lambda dtype: math.inf if dtype.is_float else dtype.range[1])
ANY = _fold("any", "or", lambda dtype: False)
ALL = _fold("all", "and", lambda dtype: True)


def beats(reducer: Reducer, value: Expr, best: Expr) -> Expr:
    """Whether `value` is strictly more extreme than `best`. NaN beats every number."""
    holds_out = value <= best if reducer.operator == "maximum" else value >= best
    return ~holds_out & best.equals(best)


def _position_of(extreme: Reducer) -> Reducer:
    """The state is the extreme value and its position. A tie goes to the earlier term."""

    def identity(types: Sequence[DType]) -> State:
        return extreme.neutral(types[0]), nowhere(types[1])

    def combine(a: State, b: State) -> State:
        tie = b[0].equals(a[0]) | (b[0].differs(b[0]) & a[0].differs(a[0]))
        b_wins = build.select(tie, b[1] < a[1], beats(extreme, b[0], a[0]))
        return tuple(build.select(b_wins, y, x) for x, y in zip(a, b))

    return Reducer(
        f"arg{extreme.name}",
        identity,
        combine,
        finish=lambda state: build.where(state[1].differs(nowhere(state[1].dtype)), state[1]),
        lift=lambda value, position: (value, position),
        operator=extreme.operator,
        positional=True,
    )


ARGMAX, ARGMIN = _position_of(MAX), _position_of(MIN)
"""They give 0 for no terms."""

FIRST = Reducer(
    "first",
    MIN.identity,
    MIN.combine,
    MIN.finish,
    lift=lambda value, position: (build.select(value, position, nowhere(position.dtype)),),
    operator=MIN.operator,
    positional=True,
    stops_early=True,
)
"""The least position of a true term, or `nowhere`. It has one axis."""


def _has_no_union(a: State, b: State) -> State:
    raise AssertionError("a ranked term cannot be found by combining states")


RANKED = Reducer(
    "ranked",
    identity=lambda types: (ZERO,),
    combine=_has_no_union,
    finish=lambda state: state[0],
    lift=lambda value, position: (position,),
    operator=MIN.operator,
    positional=True,
    takes_rank=True,
)
"""The position of the term that has `rank` others before it. `ordering` has the details."""

BY_NAME = {r.name: r for r in (SUM, PROD, MAX, MIN, ANY, ALL, ARGMAX, ARGMIN, FIRST)}
