"""Makes the windows of blocks of rows, with the stages that fill their tables at run time.

Where sizes keep all windows about as wide, only their origins are a table. Otherwise each has a
length too. If those come from data, the longest is measured, and bands are allocated just so wide.
"""

from __future__ import annotations

from dataclasses import replace

from einsmith.dsl.diagnostics import Span
from einsmith.frontend.ir import build, reducers, rewrite
from einsmith.frontend.ir import program as ir
from einsmith.frontend.ir.dtypes import I64
from einsmith.frontend.ir.nodes import ZERO, DataSize, Expr, Tensor, Var, const
from einsmith.lowering import cost
from einsmith.lowering.passes.bands.bounds import Bounds, at_most
from einsmith.lowering.passes.bands.narrowing import Window
from einsmith.lowering.passes.bands.regions import Band
from einsmith.lowering.passes.bands.search import Blocks, Search
from einsmith.lowering.windows import Lengths, Table

_TYPICAL_WIDTH = 512
"""The most columns that data is taken to leave a block of rows."""


def hull(bounds: Bounds, rows: Blocks) -> Expr:
    """The most columns that a block has."""
    offsets = (Var("r", const(rows.size)).value for _ in range(2))
    first, last = (
        rewrite.substitute(end, {rows.axis: rows.counter.value * rows.size + offset})
        for end, offset in zip((bounds.first, bounds.last), offsets)
    )
    return at_most(last - first) + 1


def by_sizes(band: Band, bounds: Bounds, rows: Blocks, span: Span) -> Window:
    extent = band.column.extent
    width = build.minimum(build.maximum(hull(bounds, rows), 1), extent)
    first = rows.reduce(reducers.MIN, build.minimum(build.maximum(bounds.first, 0), extent - 1))
    # The width is that of the worst block, which may be far more than most have.
    slack = rewrite.hint(width) - rewrite.hint(bounds.width)
    if slack > rows.size or 4 * rewrite.hint(width) > cost.length(band.column):
        return _limited(band, rows, first, rows.reduce(reducers.MAX, bounds.last), width, span)
    table = Table("origins", I64, _shape(band, rows), (0, extent.bounds[1]))
    stage, origin = _tabulated(table, band, rows, first, span)
    return Window(build.minimum(origin, extent - width), width, stages=[stage])


def by_search(band: Band, shared: Expr, rows: Blocks | None, span: Span) -> Window:
    """Every window also has the `shared` first columns."""
    column, search = band.column, Search(band.batch, rows, span)
    first, last = search.ends(build.all_of([column >= shared, *band.causes]), column)
    typical = min(cost.length(column), _TYPICAL_WIDTH) if rows else cost.length(column)
    width = DataSize("width", typical, (1, column.extent.bounds[1]))
    window = _limited(band, rows, first, last, width, span, shared)
    lengths = window.stages[-1]
    assert isinstance(lengths, ir.Define)
    longest = search.store("longest", build.reduce(reducers.MAX, lengths.axes, lengths.element()))
    *before, most = search.stages
    measure = ir.Measure(width.tensor, (), build.maximum(longest, 1), span, width)
    return replace(window, stages=[*before, *window.stages, most, measure])


def _limited(
    band: Band,
    rows: Blocks | None,
    first: Expr,
    last: Expr,
    width: Expr,
    span: Span,
    shared: Expr = ZERO,
) -> Window:
    """The `shared` first columns, and those from `first` to `last`, which may be out of range."""
    extent, shape = band.column.extent, _shape(band, rows)
    origins, origin = _tabulated(Table("origins", I64, shape), band, rows, first, span)
    ends, _ = _tabulated(Table("last", I64, shape), band, rows, last, span)
    start = build.clamp(origins.element() - shared, extent)
    end = build.maximum(ends.element(), start + build.maximum(shared - 1, 0))
    count = build.minimum(end, extent - 1) - start + 1
    table = Lengths("lengths", I64, shape, (0, extent.bounds[1]))
    lengths, length = _tabulated(table, band, rows, count, span)
    origin = build.clamp(origin - shared, extent)
    # The minimum changes nothing. It shows later passes that each column is in range.
    length = build.minimum(length, extent - origin)
    return Window(origin, width, length=length, stages=[origins, ends, lengths], prefix=shared)


def _shape(band: Band, rows: Blocks | None) -> tuple[Expr, ...]:
    return tuple(axis.extent for axis in (*band.batch, *([rows.counter] if rows else [])))


def _tabulated(
    table: Tensor, band: Band, rows: Blocks | None, value: Expr, span: Span
) -> tuple[ir.Define, Expr]:
    """The stage that gives each block its `value`, and a read of it for a row."""
    stage = ir.Define(table, (*band.batch, *([rows.counter] if rows else [])), value, span)
    block = [rows.axis // rows.size] if rows else []
    return stage, build.read(table, [*band.batch, *block])
