"""Finds the bands of a program, and narrows one after the other.

One nest may have several, as a neighbourhood in an image or a window of windows has. The skewed
ones go first, and only the last can run in blocks. Blocks need the tiles of a CPU, so on a GPU
their bands are left to `skip_masked`.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Iterator

from einsmith.frontend.autodiff.invert import invert
from einsmith.frontend.ir import program as ir
from einsmith.frontend.ir import reducers, rewrite
from einsmith.frontend.ir.dtypes import BOOL
from einsmith.frontend.ir.nodes import Expr, Read, Tensor, Var
from einsmith.lowering import cost
from einsmith.lowering.passes.bands import choices
from einsmith.lowering.passes.bands.choices import Choice, Regions
from einsmith.lowering.passes.bands.diagonals import store_diagonals
from einsmith.lowering.passes.bands.narrowing import Narrowing
from einsmith.lowering.passes.bands.regions import region_of
from einsmith.lowering.passes.bands.shifted import recompute_shifted
from einsmith.lowering.passes.bands.sites import Site, sites_of
from einsmith.lowering.target import Cpu, Gpu

_MAX_MASK_CYCLES = 5

_Chooser = Callable[[Site, Var, Regions], Choice | None]


def narrow_bands(program: ir.Program, target: Cpu | Gpu | None = None) -> ir.Program:
    """Without a `target` it narrows all that it would for some CPU."""
    nodes = list(rewrite.walk(*(e for statement in program.body for e in statement.expressions)))
    if any(e.dtype.is_complex for e in nodes):
        return program
    if not any(map(_is_mask, nodes)):
        return store_diagonals(program)
    narrowed = opened = _with_masks_inlined(program)
    # A reduction says best which index is the column, as that of a softmax must be.
    for reduces in (True, False):
        narrowed = _narrow_all(narrowed, choices.skewed, reduces)
        if not isinstance(target, Gpu):
            blocked = functools.partial(choices.blocked, target=target)
            narrowed = _narrow_all(narrowed, blocked, reduces)
    return store_diagonals(program if narrowed.body == opened.body else narrowed)


def _is_mask(e: Expr) -> bool:
    """Whether it is a condition that ties a long index to another, or to data."""
    if e.dtype is not BOOL or any(arg.dtype.is_float for arg in e.args):
        return False
    return sum(map(choices.is_long, e.free)) + e.reads_memory >= 2


def _with_masks_inlined(program: ir.Program) -> ir.Program:
    """A mask that several heads share is a stage of its own, which would hide its conditions."""
    masks: dict[Tensor, ir.Define] = {}

    def opened(e: Expr) -> Expr | None:
        return masks[e.tensor].at(e.args) if isinstance(e, Read) and e.tensor in masks else None

    body = []
    for statement in program.body:
        if not ir.sources(statement).isdisjoint(masks):
            statement = statement.map(lambda e: rewrite.transform(e, opened))
        body.append(statement)
        if type(statement) is ir.Define and not (value := statement.value).reduces:
            # It must be cheap, and made from less than it holds.
            expands = all(len(read.free) < len(value.free) for read in rewrite.reads(value))
            masked = not value.dtype.is_float or any(map(_is_mask, rewrite.walk(value)))
            if expands and masked and cost.arithmetic(value) <= _MAX_MASK_CYCLES:
                masks[statement.tensor] = statement
    return program.with_body(body)


def _narrow_all(program: ir.Program, choose: _Chooser, reduces: bool) -> ir.Program:
    # A scatter keeps the indices in which a further band is stated, so it is inverted only after.
    scatters: set[Tensor] = set()
    bands: set[Tensor] = set()
    while choice := next(_choices(program, choose, reduces), None):
        narrowing = Narrowing(*choice)
        program = program.with_body(narrowing.body(program.body))
        if not choice.window.stages:
            scatters |= narrowing.scatters
            bands.update(narrowing.bands.values())
    if not scatters:
        return program
    return recompute_shifted(
        program.with_body(_as_gather(s, scatters) for s in program.body), bands
    )


def _choices(program: ir.Program, choose: _Chooser, reduces: bool) -> Iterator[Choice]:
    """For a column that some nest `reduces` along, or else for the last axis of an output."""
    sites = sites_of(program.body)
    seeds = [site for site in sites if site.vanishing]
    if reduces:
        columns = [(seed, axis) for seed in seeds for axis in seed.reduced]
    else:
        results = [s for s in seeds if not s.reduced and s.stage.tensor in program.outputs]
        columns = [(seed, axis) for seed in results for axis in _masked_axes(seed)[-1:]]
    for seed, column in columns:
        region = functools.partial(region_of, seed=seed, sites=sites, program=program)
        if (choice := choose(seed, column, region)) and seed.part in choice.region.nests:
            yield choice


def _masked_axes(site: Site) -> list[Var]:
    return [axis for axis in site.axes if any(axis in c.free for c in site.vanishing)]


def _as_gather(statement: ir.Statement, scatters: Collection[Tensor]) -> ir.Statement:
    """A sum along the rows of a skewed band is a sum along its diagonals."""
    if isinstance(statement, ir.Scatter) and statement.tensor in scatters:
        axes = ir.axes_of(statement.tensor)
        if statement.reducer is reducers.SUM and (total := invert(statement.updates[0], axes)):
            return ir.Define(statement.tensor, axes, total, statement.span)
    return statement
