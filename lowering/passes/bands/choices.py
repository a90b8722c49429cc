"""Chooses the window for a band, or leaves the band alone.

A band is skewed if sizes bound it, unless it feeds a matrix product and is wide enough to fill a
register tile. Those run in blocks, as do all that data bounds. Only speed depends on these choices.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from einsmith.frontend.ir import algebra, build, rewrite
from einsmith.frontend.ir.nodes import ZERO, Apply, Expr, Var
from einsmith.lowering import cost
from einsmith.lowering.contraction import Contraction
from einsmith.lowering.passes.bands import tables
from einsmith.lowering.passes.bands.bounds import Bounds, dilated, narrowest, prefix
from einsmith.lowering.passes.bands.narrowing import Window
from einsmith.lowering.passes.bands.regions import Band, Region
from einsmith.lowering.passes.bands.search import Blocks
from einsmith.lowering.passes.bands.sites import Site
from einsmith.lowering.target import Cpu

_MIN_EXTENT = 16
"""Of a column that is skewed."""
_MAX_SHARE = 0.5
"""Of the columns, for a band by sizes. The guards of `skip_masked` serve a wider one as well."""
_MIN_BLOCKED_EXTENT = 128
"""Of a column that runs in blocks."""
_MIN_BLOCKED_WIDTH = 12
"""The product of a narrower band would spend most of a block on columns that are masked."""
_MIN_STEP = 4
"""From this dilation on, skewing saves more columns than a register tile gains."""
_MAX_UNSEARCHED_WIDTH = 256
"""Data has little to take from a band that sizes keep this narrow."""
_MIN_BLOCK_POINTS = 1 << 12
"""The work that pays for a tile of its own."""
_BLOCK_ROWS = (16, 32, 64)
_PACKING_ROWS = 8
"""Loading a column for a block costs as much as using it in this many rows."""

Regions = Callable[[Band], Region]
"""Finds the region of a band that is stated in the indices of one nest, its seed."""


class Choice(NamedTuple):
    region: Region
    window: Window


def is_long(axis: Var) -> bool:
    return cost.length(axis) >= _MIN_EXTENT


def skewed(seed: Site, column: Var, region: Regions) -> Choice | None:
    if not (bounds := _static(seed, column)):
        return None
    strided = dilated(bounds, seed.vanishing, column)
    found = region(_band(strided or bounds, column))
    later = seed.reduced[seed.reduced.index(column) + 1 :] if column in seed.reduced else ()
    if _has_product(found) and not any(_static(seed, axis) for axis in later):
        sparse = strided and rewrite.hint(strided.step) >= _MIN_STEP
        wide = rewrite.hint(bounds.width) >= _MIN_BLOCKED_WIDTH and not sparse
        if wide and cost.length(column) >= _MIN_BLOCKED_EXTENT:
            return None
    if strided:
        width = (bounds.width - 1) // strided.step + 1
        window = Window(strided.first, build.maximum(width, 1), strided.step)
    else:
        window = Window(bounds.first, build.maximum(bounds.width, 1))
    if found.needs_a_column and not _meets_axis(window, column):
        # A window that is moved into the axis has a column even where the mask has none.
        width = build.minimum(build.maximum(bounds.width, 1), column.extent)
        origin = build.maximum(build.minimum(bounds.first, column.extent - width), 0)
        window = Window(origin, width)
    return Choice(found, window)


def _static(seed: Site, column: Var) -> Bounds | None:
    """The bounds by sizes, if they leave little enough of a long column."""
    bounds = narrowest(seed.vanishing, column) if is_long(column) else None
    if not bounds or not 0 < rewrite.hint(bounds.width) <= _MAX_SHARE * cost.length(column):
        return None
    return bounds


def _band(bounds: Bounds, column: Var) -> Band:
    moving = sorted(bounds.first.free, key=lambda index: (cost.length(index), index.serial))
    return Band(bounds.causes, column, moving[-1])


def _meets_axis(window: Window, column: Var) -> bool:
    """Whether each row's window plainly has a column that is in range."""
    last = window.origin + window.step * (window.width - 1)
    ends = [column.extent - 1 - window.origin, last]
    if build.is_constant(window.step, 1):
        return all(map(algebra.proves, ends))
    rows = [i for i in window.origin.free if algebra.proves(column.extent - i.extent)]
    offsets = [row - window.origin for row in rows]
    return any(
        (offset % window.step).bounds == (0, 0)
        and algebra.proves(offset)
        and algebra.proves(last - row)
        for row, offset in zip(rows, offsets)
    )


def _has_product(region: Region) -> bool:
    """Whether some nest is a matrix product that uses each column for all rows."""
    band = region.band
    for site, placement in region.nests.values():
        if found := Contraction.match(site.reducer, site.reduced, site.term):
            row, column = band.row and placement[band.row], placement[band.column]
            for a, b in (found.operands, found.operands[::-1]):
                # The other operand must be reused too, or this is a product with a vector.
                across = row in a.free - b.free if row else a.free - b.free
                if column in b.free and across and (b.free - a.free):
                    return True
    return False


def blocked(seed: Site, column: Var, region: Regions, target: Cpu | None) -> Choice | None:
    if cost.length(column) < _MIN_BLOCKED_EXTENT or column.extent.bounds[0] < 1:
        return None
    lanes = target.vector_bytes // 4 if target else 1
    sizes = [size for size in _BLOCK_ROWS if size >= 2 * lanes] or _BLOCK_ROWS
    bounds = _static(seed, column)
    causes = [c for c in seed.vanishing if column in c.free and not _is_lookup(c, column)]
    causes = [c for c in causes if not (seed.analysis.is_from_floats(c) or _is_a_matrix(c, column))]
    shared = prefix(causes, column)
    shared = shared if shared and 4 * rewrite.hint(shared) <= cost.length(column) else None
    dynamic = shared is not None or any(c.reads_memory or _may_wrap(c) for c in causes)
    if dynamic and not (bounds and rewrite.hint(bounds.width) <= _MAX_UNSEARCHED_WIDTH):
        if choice := _searched(seed, column, causes, shared or ZERO, region, sizes):
            return choice
    if not bounds:
        return None
    found = region(band := _band(bounds, column))
    assert band.row
    options = [Blocks.of(band.row, size) for size in sizes]
    rows = min(
        options, key=lambda b: rewrite.hint(tables.hull(bounds, b)) * (1 + _PACKING_ROWS / b.size)
    )
    return Choice(found, tables.by_sizes(band, bounds, rows, seed.stage.span))


def _is_lookup(condition: Expr, column: Var) -> bool:
    """Whether it keeps one column, as `j == labels[i]` does. Those of a block are seldom near."""
    return isinstance(condition, Apply) and condition.op == "eq" and column in condition.args


def _may_wrap(condition: Expr) -> bool:
    """Whether it orders indices against an attribute that could be any `i64`."""
    return isinstance(condition, Apply) and condition.op in ("lt", "le") and len(condition.free) > 1


def _is_a_matrix(condition: Expr, column: Var) -> bool:
    """Whether it reads an element for each row and column, which intervals cannot bound."""
    reads = (read for read in rewrite.reads(condition) if column in read.free)
    return any(sum(a.extent is column.extent for a in read.free) > 1 for read in reads)


def _searched(
    seed: Site,
    column: Var,
    causes: Sequence[Expr],
    shared: Expr,
    region: Regions,
    sizes: Sequence[int],
) -> Choice | None:
    others = [a for a in seed.axes if a is not column and any(a in c.free for c in causes)]
    long = [axis for axis in reversed(others) if is_long(axis)]
    for row in (*long, None):
        found = region(band := Band(tuple(causes), column, row))
        if _pays(found):
            size = sizes[-1] if _has_product(found) else sizes[0]
            rows = Blocks.of(row, size) if row else None
            return Choice(found, tables.by_search(band, shared, rows, seed.stage.span))
    return None


def _pays(region: Region) -> bool:
    """Whether windows from data gain over loops that guards end, as those over ragged rows do."""
    band, nests = region.band, region.nests.values()
    if not band.row and not region.needs_a_column:
        # A product of gathered rows comes from `group_rows`, and its nest ends at its own limit.
        if any(i.reads_memory for site, _ in nests for read in site.reads for i in read.args):
            return False
    if _has_product(region):
        return True
    if not band.row:
        work = sum(cost.points(site.axes) for site, _ in nests) // cost.points(band.batch)
        return bool(region.stored) and work >= _MIN_BLOCK_POINTS
    return not any(
        placement[band.row] in read.args and placement[band.column] in read.args
        for site, placement in nests
        for read in site.reads
        if read.tensor not in region.stored
    )
