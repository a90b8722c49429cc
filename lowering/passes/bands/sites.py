"""Sites: one view of the loop nests that a band can narrow, whatever statement they are in.

Each combines a `term` into `tensor[indices]`, for all its `axes` at which `guard` holds:

    y[i] = sum[j if j <= i](x[i, j])     axes i, j     indices i         reducer sum
    h[ids[i]] += x[i, j]                 axes i, j     indices ids[i]    reducer sum
    t[i, j] = exp(x[i, j])               axes i, j     indices i, j      no reducer
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from einsmith.frontend.ir import algebra, build, reducers, rewrite
from einsmith.frontend.ir import program as ir
from einsmith.frontend.ir.dtypes import F32, F64, I64
from einsmith.frontend.ir.nodes import TRUE, Apply, Expr, Read, Reduce, Reducer, Var, any_ragged
from einsmith.frontend.lazy import lazy
from einsmith.lowering.passes.bands.fills import FillAnalysis, Fills, conditions
from einsmith.lowering.windows import Table, windows_of

SCATTERING = (reducers.SUM, reducers.MAX, reducers.MIN)
"""The reducers that a scatter can have."""


@dataclass(frozen=True, eq=False)
class Site:
    stage: ir.Define | ir.Scatter
    part: ir.Define | ir.Update
    axes: tuple[Var, ...]
    indices: tuple[Expr, ...]
    reducer: Reducer | None
    term: Expr
    guard: Expr
    analysis: FillAnalysis

    @lazy
    def reduced(self) -> tuple[Var, ...]:
        return tuple(axis for axis in self.axes if axis.value not in self.indices)

    @lazy
    def reads(self) -> list[Read]:
        return rewrite.reads(*self.indices, self.term, self.guard)

    @lazy
    def combiner(self) -> Reducer | None:
        """Its reducer. An element-wise stage that is mostly zero is a sum of one term."""
        if self.reducer or self.term.dtype not in (F32, F64, I64):
            return self.reducer
        numbers = {fill.value.value for fill in self.analysis.of(self.term).values()}
        return reducers.SUM if 0 in numbers else reducers.MAX if -math.inf in numbers else None

    @lazy
    def vanishing(self) -> Fills:
        """The conditions without which a term changes nothing."""
        if not self.combiner:
            return {}
        identity = self.combiner.neutral(self.term.dtype)
        found = self.analysis.vanishing(self.term, self.guard, identity)
        return {c: fill for c, fill in found.items() if fill.exact or self.reducer}


def sites_of(body: Sequence[ir.Statement]) -> list[Site]:
    """In program order. Nests that have a window already, or a loop that data ends, have none."""
    analysis, found = FillAnalysis(body), []
    for stage in body:
        if type(stage) is ir.Define and not isinstance(stage.tensor, Table):
            found.append(_of_definition(stage, analysis))
        elif isinstance(stage, ir.Scatter):
            found += [
                Site(stage, u, u.axes, u.indices, stage.reducer, u.value, u.guard, analysis)
                for u in stage.updates
            ]
    return [
        site
        for site in found
        if not any(e.reduces for e in (*site.indices, site.term, site.guard))
        and not (any_ragged(site.axes) or windows_of(site.part))
    ]


def _of_definition(stage: ir.Define, analysis: FillAnalysis) -> Site:
    indices, e = tuple(axis.value for axis in stage.axes), stage.value
    if isinstance(e, Apply) and e.op == "cast":
        e = e.args[0]
    if isinstance(e, Reduce) and not (e.reducer.stops_early or e.reducer.takes_rank):
        axes = (*stage.axes, *e.axes)
        return Site(stage, stage, axes, indices, e.reducer, e.body, e.guard, analysis)
    return Site(stage, stage, stage.axes, indices, None, stage.value, TRUE, analysis)


def restatements(site: Site) -> Iterator[Site]:
    """A sum along diagonals as a scatter from rows and columns, which is how a mask is stated.

    d_bias[t] = sum[i](d_s[i, i - t])   ->   d_bias[i - j] += d_s[i, j]
    """
    if site.reducer is not reducers.SUM or not isinstance(site.stage, ir.Define):
        return
    for read in (read for read in site.reads if read.tensor in site.analysis.computed):
        for index, extent in zip(read.args, read.tensor.shape):
            for axis in index.free.intersection(site.stage.axes).difference(read.args):
                parts = algebra.linear(index, axis)
                if parts and parts[0].bounds in ((1, 1), (-1, -1)) and not index.reads_memory:
                    yield from _over(site, axis, extent, *parts)


def _over(site: Site, axis: Var, extent: Expr, slope: Expr, rest: Expr) -> Iterator[Site]:
    """With `slope * axis + rest` as an axis of `extent`, if no term lies outside that."""
    inside = build.in_range([slope * axis + rest], [extent])
    if build.implied(inside, conditions(site.guard)):
        column = Var("j", extent)
        value = (column - rest) * slope
        *indices, term, guard = (
            rewrite.substitute(e, {axis: value}) for e in (*site.indices, site.term, site.guard)
        )
        guard = build.all_of([guard, build.in_range([value], [axis.extent])])
        axes = tuple(column if own is axis else own for own in site.axes)
        yield replace(site, axes=axes, indices=tuple(indices), term=term, guard=guard)
