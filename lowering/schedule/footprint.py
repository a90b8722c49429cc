"""Footprints: how much arithmetic and memory one tile of a stage takes, for the cost models.

In `y[i, j] = x[i, j + 1] * w[j]`, on rows of 1000 `f32`, a tile of 4 by 100 touches 1600 bytes of
`x` in contiguous runs of 400, and 400 bytes of `w`. These are estimates, at the sizes to tune for.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from einsmith.frontend.ir import algebra, ordering, rewrite
from einsmith.frontend.ir import program as ir
from einsmith.frontend.ir.nodes import ZERO, Expr, Reduce, Tensor, Var
from einsmith.frontend.lazy import lazy
from einsmith.lowering import cost
from einsmith.lowering.windows import windows_of


@dataclass(frozen=True)
class Region:
    """What a tile reads or writes of one tensor, in bytes."""

    tensor: Tensor
    size: int
    run: int
    """The length of its contiguous pieces."""


class _Access:
    """A read or a write. Its dimensions are kept in the order of their strides, shortest first."""

    def __init__(
        self, tensor: Tensor, indices: Sequence[Expr], strides: Sequence[Expr] | None
    ) -> None:
        self.tensor = tensor
        self.free = frozenset[Var]().union(*(index.free for index in indices))
        order = list(reversed(range(len(indices))))
        if strides:
            order.sort(key=lambda n: abs(rewrite.hint(strides[n])) or math.inf)
        self.dimensions = [(cost.elements([tensor.shape[n]]), _slopes(indices[n])) for n in order]

    def region(self, lengths: Mapping[Var, int]) -> Region:
        """`lengths` has the tile's length along some axes. It takes the others whole."""
        size, run, contiguous = 1, 1, True
        for extent, slopes in self.dimensions:
            affine, reach, points = True, 1, 1
            for axis, slope, whole in slopes:
                count = lengths.get(axis, whole)
                affine &= slope is not None
                reach, points = reach + (slope or 0) * (count - 1), points * count
            # An affine subscript covers an interval. Any other may reach a new element each time.
            span = min(extent, reach if affine else points)
            size *= span
            run *= span if contiguous and (affine or span == extent) else 1
            contiguous &= span == extent
        return Region(self.tensor, size * self.tensor.dtype.size, run * self.tensor.dtype.size)


def _slopes(index: Expr) -> list[tuple[Var, int | None, int]]:
    """Each axis of `index`, with its coefficient if `index` is affine in it, and its length."""
    found = {axis: algebra.linear(index, axis) for axis in index.free}
    return [
        (a, parts and abs(rewrite.hint(parts[0])), cost.length(a)) for a, parts in found.items()
    ]


@dataclass(frozen=True, eq=False)
class Usage:
    """One tile of a footprint."""

    footprint: Footprint
    lengths: Mapping[Var, int]
    regions: list[Region]
    """One for each read, then one for the write."""

    @lazy
    def points(self) -> int:
        return math.prod(self.lengths.values())

    @lazy
    def largest(self) -> list[Region]:
        """The largest region of each tensor."""
        return list({t.tensor: t for t in sorted(self.regions, key=lambda t: t.size)}.values())


class Footprint:
    """What one part of a stage does in one step. `steps` has the indices of its scans."""

    def __init__(
        self,
        stage: ir.Stage,
        part: ir.Part,
        steps: Sequence[Var],
        strides: Mapping[Tensor, tuple[Expr, ...]],
    ) -> None:
        reduction, roots = None, part.expressions
        written: Sequence[Expr] = ()
        if isinstance(part, ir.Assert):
            roots = [part.violated]
        else:
            written = part.indices if isinstance(part, ir.Update) else [a.value for a in part.axes]
            if isinstance(part.value, Reduce):
                reduction, roots = part.value, [*part.value.args]
        ranks, sorting = [], 0.0
        if isinstance(part, ir.Define) and (ranked := ordering.ranked_value(part)):
            # A row is ordered once, so its ranks are no more points.
            reduction, roots, ranks = ranked, [*ranked.args], ordering.rank_axes(part)
            sorting = cost.sorting(ranked.axes, [axis for axis in ranks if axis not in steps])
        if windows := windows_of(part):
            # A tile has one window, so its place is a constant.
            tables: dict[Expr, Expr] = dict.fromkeys(windows.tables, ZERO)
            roots, written = ([rewrite.replace(e, tables) for e in es] for es in (roots, written))
            if isinstance(part, ir.Update):
                roots = [rewrite.replace(part.value, tables)]
        reads = rewrite.reads(*roots)
        self.accesses = [_Access(r.tensor, r.args, strides.get(r.tensor)) for r in reads]
        self.accesses.append(_Access(stage.tensor, written, None))
        self.kept = [axis for axis in part.axes if axis not in (*steps, *ranks)]
        self.reduced = reduction.axes if reduction is not None else ()
        if windows and isinstance(part, ir.Update):
            self.reduced = tuple(a for a in self.kept if a not in self.accesses[-1].free)
            self.kept = [axis for axis in self.kept if axis not in self.reduced]
        self.whole = {axis: cost.length(axis) for axis in (*self.kept, *self.reduced)}
        self.steps = cost.points(steps)
        """How many times the scans run it."""
        self.arithmetic = max(cost.OPERATION, cost.arithmetic(*roots)) + sorting
        """The cycles for one point."""
        self._known: dict[tuple[int, ...], Usage] = {}

    def usage(self, tile: tuple[int, ...]) -> Usage:
        """`tile` has a length for each axis of `whole`, or 0 for all of it."""
        if tile not in self._known:
            lengths = {axis: size or n for (axis, n), size in zip(self.whole.items(), tile)}
            self._known[tile] = Usage(self, lengths, [a.region(lengths) for a in self.accesses])
        return self._known[tile]
