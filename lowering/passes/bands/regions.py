"""Regions: the loop nests and the tensors that one band narrows.

A nest is narrowed if its terms vanish outside the band, or if it defines a tensor that is read only
by narrowed nests, each at its own row and column. Such a tensor is stored as a band.

    s[i, j] = sum(q[i, c] * k[j, c])          a band, as `p` is its only reader
    p[i, j] = exp(where(mask, s[i, j], -inf))     a band, as `y` and `z` are its only readers
    y[i] = sum(p[i, j])                       its terms vanish outside the mask
    z[j] = sum(p[i, j])                       so do these
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from einsmith.frontend.ir import program as ir
from einsmith.frontend.ir import rewrite
from einsmith.frontend.ir.dtypes import BOOL
from einsmith.frontend.ir.nodes import Expr, Read, Tensor, Var, age
from einsmith.frontend.lazy import lazy
from einsmith.lowering.passes.bands.fills import Fill, conditions
from einsmith.lowering.passes.bands.sites import SCATTERING, Site, restatements

Placement = Mapping[Var, Var]
"""For each index of a band, the axis of a nest that stands for it."""
Dimensions = tuple[int | None, ...]
"""For each index of a band, the dimension of a tensor that stands for it, if one does."""


@dataclass(frozen=True, eq=False)
class Band:
    """The points at which all the `causes` hold, in the indices of the nest that has them."""

    causes: tuple[Expr, ...]
    column: Var
    row: Var | None
    """The index along which the columns move. Without one they only differ between batches."""

    @lazy
    def batch(self) -> tuple[Var, ...]:
        """The other indices of the causes."""
        free = frozenset[Var]().union(*(cause.free for cause in self.causes))
        return tuple(sorted(free - {self.row, self.column}, key=age))

    @lazy
    def indices(self) -> tuple[Var, ...]:
        return (*self.batch, *([self.row] if self.row else []), self.column)


class Placed(NamedTuple):
    site: Site
    placement: Placement


class Region(NamedTuple):
    band: Band
    nests: dict[ir.Part, Placed]
    stored: dict[Tensor, Dimensions]
    """The tensors that are stored as bands."""
    needs_a_column: bool
    """Whether an empty window would lose the NaN of a softmax, or the position of an argmax."""


def region_of(band: Band, seed: Site, sites: Sequence[Site], program: ir.Program) -> Region:
    """`band` is in the indices of `seed`."""
    # An element-wise temporary that this band leaves dense may yet be stored as another band.
    sinks = {
        part: placed
        for part, placed in _sinks(band, seed, sites).items()
        if placed.site.reducer or placed.site.stage.tensor in program.outputs
    }
    by_part = {site.part: site for site in sites}
    nests: dict[ir.Part, Placed] = {}
    stored: dict[Tensor, Dimensions] = {}
    wanted: defaultdict[Tensor, set[Dimensions | None]] = defaultdict(set)
    for tensor in (*program.outputs, *(read.tensor for read in rewrite.reads(*band.causes))):
        wanted[tensor].add(None)
    parts = [part for stage in ir.stages(program.body) for part in ir.parts(stage)]
    for part in reversed(parts):
        if isinstance(part, ir.Define) and part in by_part and len(wanted[part.tensor]) == 1:
            if (dimensions := next(iter(wanted[part.tensor]))) is not None:
                stored[part.tensor] = dimensions
                axes = (
                    i.fresh() if n is None else part.axes[n]
                    for i, n in zip(band.indices, dimensions)
                )
                nests[part] = Placed(by_part[part], dict(zip(band.indices, axes)))
        if part not in nests and part in sinks:
            nests[part] = sinks[part]
        if part in nests:
            for read in nests[part].site.reads:
                wanted[read.tensor].add(_dimensions(band, read, nests[part].placement))
        else:
            for tensor in part.sources:
                wanted[tensor].add(None)
    # Filling a tensor and then writing a band of it pays only if that spares another stage.
    for part, (site, _) in list(nests.items()):
        if not site.reducer and site.stage.tensor not in stored and part.sources.isdisjoint(stored):
            del nests[part]
    fills = (fill for placed in nests.values() for fill in placed.site.vanishing.values())
    positional = any(site.reducer and site.reducer.positional for site, _ in nests.values())
    return Region(band, nests, stored, positional or any(fill.peak_axes for fill in fills))


def _dimensions(band: Band, read: Read, placement: Placement) -> Dimensions | None:
    """Where `read` has the band's indices, if its tensor could be stored as a band for it."""
    axes = [placement[index] for index in band.indices]
    found = tuple(read.args.index(axis) if axis in read.args else None for axis in axes)
    # A tensor that the batches share can be computed again for each, unless it is not a matrix.
    needed = found[-2:] if band.row else found
    extents = [(read.tensor.shape[n], a.extent) for n, a in zip(found, axes) if n is not None]
    fits = None not in needed and all(own is extent for own, extent in extents)
    return found if fits else None


def _sinks(band: Band, seed: Site, sites: Sequence[Site]) -> dict[ir.Part, Placed]:
    """The nests whose terms vanish outside the band.

    A symmetric band fits a nest both ways round. The tensors that it shares with others decide.
    """
    seen: dict[Tensor, Dimensions] = {}
    sinks: dict[ir.Part, Placed] = {}
    for site in dict.fromkeys((seed, *sites)):
        options = [
            Placed(view, placement)
            for view in (site, *restatements(site))
            for placement in _placements(band, view)
        ]
        if options:
            sinks[site.part] = max(options, key=lambda o: _agreement(band, o, seen))
        if best := sinks.get(site.part) or _inherited(band, site, seen):
            for read in _accesses(best.site):
                if dimensions := _dimensions(band, read, best.placement):
                    seen.setdefault(read.tensor, dimensions)
    return sinks


def _inherited(band: Band, site: Site, seen: Mapping[Tensor, Dimensions]) -> Placed | None:
    """The placement at which `site` reads a tensor whose rows and columns are known."""
    for read in (read for read in site.reads if read.tensor in seen):
        own = [i if n is None else read.args[n] for i, n in zip(band.indices, seen[read.tensor])]
        if len(axes := [index for index in own if isinstance(index, Var)]) == len(own):
            return Placed(site, dict(zip(band.indices, axes)))
    return None


def _accesses(site: Site) -> list[Read]:
    return [*site.reads, Read(site.stage.tensor, site.indices)]


def _agreement(band: Band, option: Placed, seen: Mapping[Tensor, Dimensions]) -> list[bool]:
    """Whether it is the seed's own, and then whether it suits each tensor, oldest first."""
    own = {(r.tensor, _dimensions(band, r, option.placement)) for r in _accesses(option.site)}
    same = all(index is axis for index, axis in option.placement.items())
    return [same and not seen, *(item in own for item in seen.items()), same]


def _placements(band: Band, site: Site) -> Iterator[Placement]:
    free = frozenset[Var]().union(*(condition.free for condition in site.vanishing))
    choices = [[a for a in site.axes if a in free and a.extent is i.extent] for i in band.indices]
    for axes in itertools.product(*choices):
        if len(set(axes)) == len(axes):
            placement = dict(zip(band.indices, axes))
            causes = [rewrite.substitute(cause, placement) for cause in band.causes]
            row, column = band.row and placement[band.row], placement[band.column]
            fills = (site.vanishing.get(cause) for cause in causes)
            if all(fill and _may_drop(site, fill, row, column) for fill in fills):
                if _can_narrow(site, column, causes):
                    yield placement


def _may_drop(site: Site, fill: Fill, row: Var | None, column: Var) -> bool:
    """Whether the results that the softmax of a masked row makes NaN keep a term of that row."""
    if not fill.peak_axes or (column in site.reduced and column not in fill.peak_axes):
        return True
    # What sums over the rows loses only terms that are masked.
    rows = fill.peak_axes.intersection(site.reduced) - {column}
    return row in rows if row else bool(rows) and column not in fill.peak_axes


def _can_narrow(site: Site, column: Var, causes: Sequence[Expr]) -> bool:
    assert site.combiner
    if site.combiner.positional:
        guarded = set(causes) <= set(conditions(site.guard))
        return column in site.reduced and (guarded or column not in site.guard.free)
    return is_gather(site, column) or (site.combiner in SCATTERING and site.term.dtype is not BOOL)


def is_gather(site: Site, column: Var) -> bool:
    """Whether a nest stays the definition that it is, as its result does not move with `column`."""
    return site.indices == tuple(a.value for a in site.part.axes) and column not in site.part.axes
