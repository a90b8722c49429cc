"""Index-set splitting: cuts a nest where its expressions change form.

Each piece then has plain subscripts, and loads whole vectors where it needed masks or gathers.
`pieces` cuts at the seams of a concatenation, and splits an axis that has a period:

    y[i < 24] = where(i < 8, a[i], b[i - 8])   ->   y[i] = a[i] for i < 8
                                                    y[i + 8] = b[i] for i < 16

    y[i < 24] = a[i % 8]                       ->   y[i * 8 + j] = a[j] for i < 3, j < 8

`without_padded_terms` gives each phase of a transposed convolution its own number of terms.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import replace

from einsmith.frontend.ir import algebra, build, rewrite
from einsmith.frontend.ir.nodes import ONE, ZERO, Apply, Expr, Var
from einsmith.lowering import cost
from einsmith.lowering.contraction import Contraction
from einsmith.lowering.nests import ragged
from einsmith.lowering.nests.nest import Nest

_MIN_PIECE_LENGTH = 8
_MAX_PIECES = 6
_MIN_PERIOD_LENGTH = 4
_MAX_PHASES = 4
_MAX_TAPS = 6
"""Of a longer sum, a term or two are not worth the reuse that the phases would lose."""


def pieces(nest: Nest) -> list[Nest]:
    """Nests that together do what `nest` does. They may run in any order.

    It cuts along one kept axis at most, and not if a piece would be short.
    """
    for axis in (axis for axis in reversed(nest.kept) if not axis.is_ragged):
        # Typical sizes suggest the order of the seams, and `proves` confirms it for all sizes.
        ends = [ZERO, *sorted(dict.fromkeys(_seams(nest, axis)), key=rewrite.hint), axis.extent]
        spans = [(start, stop - start) for start, stop in itertools.pairwise(ends)]
        if 1 < len(spans) <= _MAX_PIECES and all(_is_long(extent) for _, extent in spans):
            return [_without_periods(nest.narrowed({axis: span})[0]) for span in spans]
    return [_without_periods(nest)]


def _is_long(extent: Expr) -> bool:
    return algebra.proves(extent - 1) and rewrite.hint(extent) >= _MIN_PIECE_LENGTH


def _seams(nest: Nest, axis: Var) -> Iterator[Expr]:
    """The values of `axis` at which a condition on it alone differs from the value before."""
    for e in rewrite.walk(*nest.expressions):
        if e.free == {axis} and not e.reads_memory:
            slope, offset = ragged.linear_condition(e, axis)
            if slope is ONE:
                yield -offset
            elif build.is_constant(slope, -1):
                yield offset + 1


def without_padded_terms(nest: Nest) -> tuple[list[Var], Nest]:
    """Drops the last terms of a sum of products, where a short kept axis masks them to zero.

    A window of 3 at a stride of 2 has two taps in phase 0, and one in phase 1:

        sum[k < 2](where(2 * k + p < 3, f(2 * k + p), 0) * w[k])
            ->   sum[k < 2 - p](f(2 * k + p) * w[k])

    An extent may depend only on loops around the nest, so `p` leaves it. The result is the axes
    that the caller must loop over, outermost first, and the nest inside those loops.
    """
    for condition in _operand_masks(nest):
        reduced = condition.free.intersection(nest.reduced)
        kept = condition.free.intersection(nest.kept)
        if len(reduced) == len(kept) == 1:
            (axis,), (phase,) = reduced, kept
            slope, offset = ragged.linear_condition(condition, axis)
            limits_above = slope.bounds[1] < 0 and not slope.free
            short = cost.length(phase) <= _MAX_PHASES and cost.length(axis) <= _MAX_TAPS
            if limits_above and short and not axis.is_ragged:
                # One term always stays, masked if need be, so that the result is stored.
                count = build.maximum(build.minimum(offset // -slope + 1, axis.extent), 1)
                shortened, _ = nest.without([phase]).narrowed({axis: (ZERO, count)})
                inner, nest = without_padded_terms(shortened)
                return [phase, *inner], nest
    return [], nest


def _operand_masks(nest: Nest) -> list[Expr]:
    """If the nest is one sum of products, the inequalities of indices that mask an operand."""
    result, *others = nest.results
    found = None if others else Contraction.plain(result.reducer, nest.reduced, result.store.value)
    masks = [e.args[0] for e in (found.operands if found else ()) if build.is_masked(e)]
    parts = [part for mask in masks for part in build.conjuncts(mask)]
    return [p for p in parts if isinstance(p, Apply) and p.op == "nonneg" and not p.reads_memory]


def _without_periods(nest: Nest) -> Nest:
    """An axis that appears as `i % n` or `i // n` becomes two, if `n` divides its extent."""
    for e in rewrite.walk(*nest.expressions):
        match e:
            case Apply("mod" | "floordiv", (Var() as axis, period)) if (
                axis in (*nest.kept, *nest.reduced)
                and not axis.is_ragged
                and not (period.free or period.reads_memory)
                and period.bounds[0] >= _MIN_PERIOD_LENGTH
                and axis.extent % period is ZERO
            ):
                return _without_periods(_split_axis(nest, axis, period))
    return nest


def _split_axis(nest: Nest, axis: Var, period: Expr) -> Nest:
    both = Var(axis.name, axis.extent // period), Var(axis.name, period)
    kept, reduced = (
        tuple(new for old in axes for new in (both if old is axis else (old,)))
        for axes in (nest.kept, nest.reduced)
    )
    place = {axis: both[0].value * period + both[1]}
    return replace(nest.map(lambda e: rewrite.substitute(e, place)), kept=kept, reduced=reduced)
