"""Order statistics: the reduction `ranked`, and the keys that it orders.

    ranked[j < N if g](key, r)

is the `j` that comes at place `r` when the terms are sorted by their keys, and equal keys by `j`.
It has one axis, which has a bound, and its keys are unsigned integers. For a rank out of range it
is some value below that bound, and an assertion reports the error.

Its terms are a row. The indices that the key, the guard or the limits read choose the row, and the
others only choose among its ranks. Lowering sorts each row once.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence

from einsmith.frontend.ir import algebra, build, reducers, rewrite
from einsmith.frontend.ir.dtypes import F64, I64, U32, U64
from einsmith.frontend.ir.nodes import ONE, ZERO, Apply, Expr, Reduce, Var, const
from einsmith.frontend.ir.program import Define


def sort_key(value: Expr, descending: bool) -> Expr:
    """An unsigned integer that rises in the order wanted. NaN is least, and the zeros are equal."""
    dtype = value.dtype
    unsigned = U64 if dtype.size == 8 else U32
    if dtype.is_float:
        sign = const(1 << (63 if dtype is F64 else 31), unsigned)
        bits = build.bitcast(value, unsigned)
        # A negative float has its sign bit set, so negating the bits gives `sign - magnitude`.
        rising = build.select(bits >= sign, -bits, bits | sign)
        return build.where(value.equals(value), -rising if descending else rising)
    low, high = dtype.range
    if dtype.size < unsigned.size:
        # Subtracting before the cast leaves the key with bounds, and a radix sort fewer digits.
        wide = build.cast(value, I64)
        return build.cast(high - wide if descending else wide - low, unsigned)
    bits, flipped = build.cast(value, unsigned), high if descending else low
    return bits ^ flipped if flipped else bits


def row_indices(e: Reduce) -> frozenset[Var]:
    """The indices that choose the row of a `ranked` reduction."""
    return frozenset[Var]().union(*(arg.free for arg in e.args[:-1])).difference(e.axes)


def at_rank(e: Reduce, rank: Expr) -> Reduce:
    """The same row at another rank."""
    other = build.reduce(e.reducer, e.axes, e.body, e.guard, rank)
    assert isinstance(other, Reduce)
    return other


def rank_index(uses: Sequence[Reduce]) -> Var:
    """An index that runs over all the ranks at which `uses` may read one row."""
    highest = []
    for e in uses:
        assert e.rank is not None
        top = algebra.extremes(e.rank, e.rank.free)[1] if algebra.exact(e.rank) else e.rank
        bound = e.axes[0].bound
        if top.free or top.reads_memory:
            top = const(min(top.bounds[1], bound.bounds[1]))
        highest.append(build.minimum(top, bound - 1))
    # The algebra needs an extent that varies to be at least 2.
    return Var("rank", functools.reduce(build.maximum, highest, ONE) + 1)


def ranked_value(stage: Define) -> Reduce | None:
    """The `ranked` reduction that `stage` stores, if it does. Materialization leaves no others."""
    e = stage.value
    while isinstance(e, Apply) and e.op == "cast":
        e = e.args[0]
    return e if isinstance(e, Reduce) and e.reducer.takes_rank else None


def rank_axes(stage: Define) -> list[Var]:
    """The axes of `stage` along which it stores the ranks of one row."""
    e = ranked_value(stage)
    return [axis for axis in stage.axes if axis not in row_indices(e)] if e else []


def by_counting(e: Reduce) -> Expr:
    """`e` in plain reductions, which need no memory but take time quadratic in the row."""
    assert e.rank is not None
    ((other,), renamed), (axis,) = rewrite.fresh_axes(e.axes, {}), e.axes
    key, guard = (rewrite.substitute(part, renamed) for part in (e.body, e.guard))
    precedes = build.select(other < axis, key <= e.body, key < e.body)
    place = build.reduce(reducers.SUM, [other], build.select(precedes, ONE, ZERO), guard)
    found = build.reduce(reducers.FIRST, [axis], place.equals(e.rank), e.guard)
    return build.clamp(found, axis.bound)
