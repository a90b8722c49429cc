"""Cuts a nest where its expressions change form, so that each piece has plain subscripts."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import replace

from einsmith.frontend.ir import algebra, build, rewrite
from einsmith.frontend.ir.nodes import ONE, ZERO, Apply, Expr, Var
from einsmith.lowering import cost
from einsmith.lowering.contraction import Contraction
from einsmith.lowering.nests.nest import Nest

_MIN_PIECE_LENGTH = 8
_MAX_PIECES = 6
_MIN_PERIOD_LENGTH = 4
_MAX_PHASES = 4


def pieces(nest: Nest) -> list[Nest]:
    """Nests that together do what `nest` does."""
    for axis in (axis for axis in reversed(nest.kept) if not axis.is_ragged):
        ends = [ZERO, *sorted(set(_thresholds(nest, axis)), key=rewrite.hint), axis.extent]
        spans = [(start, stop - start) for start, stop in itertools.pairwise(ends)]
        if 1 < len(spans) <= _MAX_PIECES and all(
            algebra.proves(n - 1) and rewrite.hint(n) >= _MIN_PIECE_LENGTH for _, n in spans
        ):
            return [_without_periods(nest.narrowed({axis: span})[0]) for span in spans]
    return [_without_periods(nest)]


def without_padded_terms(nest: Nest) -> tuple[list[Var], Nest]:
    """Where a short axis decides how many terms of a sum are not zero, it goes outside the nest."""
    for part in _conditions(nest):
        axes, deciding = (part.free.intersection(own) for own in (nest.reduced, nest.kept))
        if len(axes) == len(deciding) == 1:
            (axis,), (phase,) = axes, deciding
            slope, rest = algebra.linear(part.args[0], axis) or (ZERO, ZERO)
            falls = slope.bounds[1] < 0 and not slope.free
            if falls and not axis.is_ragged and cost.length(phase) <= _MAX_PHASES:
                count = build.maximum(build.minimum(rest // -slope + 1, axis.extent), 1)
                inner, nest = without_padded_terms(
                    nest.without([phase]).narrowed({axis: (ZERO, count)})[0]
                )
                return [phase, *inner], nest
    return [], nest


def _conditions(nest: Nest) -> list[Expr]:
    """The orders between indices outside which a factor of a lone sum of products is zero."""
    result, *others = nest.results
    found = None if others else Contraction.plain(result.reducer, nest.reduced, result.store.value)
    masks = [e.args[0] for e in (found.operands if found else ()) if build.is_masked(e)]
    parts = [part for mask in masks for part in build.conjuncts(mask)]
    return [p for p in parts if isinstance(p, Apply) and p.op == "nonneg" and not p.reads_memory]


def _thresholds(nest: Nest, axis: Var) -> Iterator[Expr]:
    """Where conditions on `axis` alone change, as they do at the seams of a concatenation."""
    for e in rewrite.walk(*nest.expressions):
        if isinstance(e, Apply) and e.op == "nonneg" and e.free == {axis} and not e.reads_memory:
            slope, rest = algebra.linear(e.args[0], axis) or (ZERO, ZERO)
            if slope is ONE or build.is_constant(slope, -1):
                yield -rest if slope is ONE else rest + 1


def _without_periods(nest: Nest) -> Nest:
    """An axis that appears as `i % n` or `i // n` becomes two."""
    for e in rewrite.walk(*nest.expressions):
        match e:
            case Apply("mod" | "floordiv", (Var() as axis, period)) if (
                axis in (*nest.kept, *nest.reduced)
                and not axis.is_ragged
                and not (period.free or period.reads_memory)
                and period.bounds[0] >= _MIN_PERIOD_LENGTH
                and axis.extent % period is ZERO
            ):
                return _without_periods(_divided(nest, axis, period))
    return nest


def _divided(nest: Nest, axis: Var, period: Expr) -> Nest:
    both = Var(axis.name, axis.extent // period), Var(axis.name, period)
    kept, reduced = (
        tuple(new for old in axes for new in (both if old is axis else (old,)))
        for axes in (nest.kept, nest.reduced)
    )
    place = {axis: both[0].value * period + both[1]}
    return replace(nest.map(lambda e: rewrite.substitute(e, place)), kept=kept, reduced=reduced)
