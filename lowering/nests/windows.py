"""Fits the nest of one block of rows to its window, which `lowering/windows.py` describes.

The axis along the window ends where the window does. An update that adds each row's share to its
columns has the same offset for all rows of the block, and so becomes a reduction along them:

    z[origin + d] += t[d, i] for d < 4096, i < 64 if d < length
        ->   z[origin + d] add= sum[i < 64](t[d, i]) for d < length

A tile that spans several blocks is left as it is, and its guards keep it right.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from einsmith.frontend.ir import algebra, build, rewrite
from einsmith.frontend.ir import program as ir
from einsmith.frontend.ir.nodes import ONE, TRUE, ZERO, Expr, Reducer, Tensor, Var
from einsmith.lowering.loop_ir.loops import Mode
from einsmith.lowering.nests import ragged
from einsmith.lowering.nests.nest import Nest, Result
from einsmith.lowering.nests.storage import View, with_loads
from einsmith.lowering.windows import Limit, Windows

_Ranges = Mapping[Var, tuple[Expr, Expr]]


def fitted(
    nest: Nest,
    stage: ir.Stage,
    part: ir.Define | ir.Update,
    windows: Windows,
    ranges: _Ranges,
    views: Mapping[Tensor, View],
) -> Nest:
    """`nest`, which is all of `part`, narrowed to a tile's `ranges` and to its window."""
    if windows.limit and (length := _length(nest, windows.limit, ranges, views)):
        ranges = {**ranges, windows.limit.axis: (ZERO, length)}
    nest, new = nest.narrowed(ranges)
    if isinstance(stage, ir.Scatter) and isinstance(part, ir.Update):
        place = {axis: start + new[axis].value for axis, (start, _) in ranges.items()}
        indices = [rewrite.substitute(with_loads(index, views), place) for index in part.indices]
        inside = with_loads(build.in_range(part.indices, stage.tensor.shape), views)
        if rewrite.substitute(inside, place) is TRUE:
            return _as_reduction(nest, stage.reducer, indices)
    return nest


def _length(nest: Nest, limit: Limit, ranges: _Ranges, views: Mapping[Tensor, View]) -> Expr | None:
    """Of the window, if the tile has just one, and all of it."""
    start, stop, rest = ragged.bounds(with_loads(limit.condition, views), limit.axis, ())
    if limit.axis in ranges or start is not ZERO or rest is not TRUE:
        return None
    offsets = {axis: Var(axis.name, extent) for axis, (_, extent) in ranges.items()}
    stop = rewrite.substitute(stop, {a: ranges[a][0] + own.value for a, own in offsets.items()})
    return stop if stop.free.isdisjoint((*offsets.values(), *nest.kept, *nest.reduced)) else None


def _rises(index: Expr, axis: Var) -> bool:
    """Whether it is `axis` plus an origin, which may apply only from some value of `axis` on."""
    origin = index - axis
    if build.is_masked(origin) and algebra.proves(origin.args[1]):
        slope, _ = ragged.linear_condition(origin.args[0], axis)
        return slope is ONE and axis not in origin.args[1].free
    return axis not in origin.free


def _as_reduction(nest: Nest, reducer: Reducer, indices: Sequence[Expr]) -> Nest:
    """The nest of an update as a reduction, if the axes that move its `indices` never collide."""
    moving: set[Var] = set()
    for index in indices:
        if axes := index.free.intersection(nest.kept):
            if len(axes) > 1 or not _rises(index, *axes):
                return nest
            moving |= axes
    (result,) = nest.results
    kept = tuple(axis for axis in nest.kept if axis in moving)
    reduced = tuple(axis for axis in nest.kept if axis not in moving)
    store = replace(result.store, guard=TRUE, mode=Mode.EXCLUSIVE)
    return Nest(kept, reduced, (Result(store, reducer, result.store.guard),))
