"""Restates a range from data as a mask, where it pairs the positions of one sequence.

    s[i, j] = sum(q[i, c] * k[j, c])
    y[i] = sum[j in start[i]..i + 1](exp(s[i, j]))   ->   sum[j < L if start[i] <= j <= i](…)

Nothing can be stored or tiled along a ragged index, so `s` and its cotangent would be whole, and
if its sum stood inside the other it would be no matrix product. Under a mask, lowering narrows both
to a band. The two forms differ only in terms whose subscript is out of range, so each term must
have a check of that subscript, which the result keeps.
"""

from __future__ import annotations

import math
from collections.abc import Container
from dataclasses import replace

from einsmith.frontend.elaborate.ranges import SourceIndex
from einsmith.frontend.elaborate.values import Scalar
from einsmith.frontend.ir import build, rewrite
from einsmith.frontend.ir.nodes import TRUE, ZERO, Expr, Reduce, Tensor, Var, any_ragged

_MIN_EXTENT = 128
"""Of a row, and of the longest range along it. Below that, lowering would make no band."""
_MIN_TERMS = 16
"""Of a sum for each pair of positions, which then gains from being a matrix product."""


def as_mask(result: Scalar, index: SourceIndex, body: Scalar, locals_: Container[Tensor]) -> Scalar:
    """`result`, which reduces `body` over the ragged `index`, with a mask for that if it pays."""
    extent = _row_length(index, body, locals_) or _paired_length(index, body)
    if extent is None or not _is_long(index.axis.bound) or not _stays_below(index, extent, body):
        return result
    start, stop = (build.minimum(build.maximum(e, 0), extent) for e in (index.start, index.stop))

    def rule(e: Expr) -> Expr | None:
        if not isinstance(e, Reduce) or e.axes != (index.axis,) or e.reducer.positional:
            return None
        j = Var(index.axis.name, extent)
        term, guard = (rewrite.substitute(x, {index.axis: j - index.origin}) for x in e.args[:2])
        return build.reduce(e.reducer, [j], term, build.all_of([start <= j, j < stop, guard]))

    return replace(result, expr=rewrite.transform(result.expr, rule))


def _row_length(index: SourceIndex, body: Scalar, locals_: Container[Tensor]) -> Expr | None:
    """Of a local that has a row for each range, and that is square or has many rows."""
    outer = index.start.free | index.stop.free
    for read in (read for read in rewrite.reads(body.expr) if read.tensor in locals_):
        axes = {arg for arg in read.args if isinstance(arg, Var) and not arg.is_ragged}
        for arg, extent in zip(read.args, read.tensor.shape):
            along = arg in (index.value, build.clamp(index.value, extent))
            if along and outer <= axes and _is_long(extent):
                if any(a.extent is extent or (a in outer and _is_long(a.extent)) for a in axes):
                    return extent
    return None


def _paired_length(index: SourceIndex, body: Scalar) -> Expr | None:
    """Of a sequence whose own positions have the ranges, if each pair of them takes a long sum."""
    outer = index.start.free | index.stop.free
    for inner in rewrite.walk(body.expr, enter=lambda e: e.reduces and not isinstance(e, Reduce)):
        if isinstance(inner, Reduce) and not any_ragged(inner.axes):
            terms = math.prod(map(rewrite.typical_extent, inner.axes))
            for row in (i for i in outer & inner.free if not i.is_ragged and _is_long(i.extent)):
                along = {index.value, build.clamp(index.value, row.extent)}
                reads = (read for read in rewrite.reads(inner.body) if row not in read.args)
                if terms >= _MIN_TERMS and any(along.intersection(read.args) for read in reads):
                    return row.extent
    return None


def _is_long(extent: Expr) -> bool:
    return rewrite.hint(extent) >= _MIN_EXTENT


def _stays_below(index: SourceIndex, extent: Expr, body: Scalar) -> bool:
    """Whether the index is within `extent` in every run that raises no error."""
    if index.origin is ZERO and build.in_range([index.value], [extent]) is TRUE:
        return True
    return any(
        (check.index, check.extent, check.guard, condition) == (index.value, extent, TRUE, TRUE)
        for check, condition in body.checks.items()
        if all(not axis.is_ragged and axis.extent.bounds[0] > 0 for axis in check.axes)
    )
