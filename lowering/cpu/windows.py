"""Padded windows: an operand that a contraction reads through a sliding window gets a copy.

    y[o, i] = sum[c, r](x[c, i + r - 1] * w[o, c, r])

becomes

    padded[c, j] = x[c, j - 1]
    y[o, i] = sum[c, r](padded[c, i + r] * w[o, c, r])

The copy has the borders, and whatever else the operand computes. A register tile can then broadcast
from it, with its vectors along `o`. To pack the windows instead (im2col) would evaluate each
element once for every place in the window, under a mask.

The copy may have its longest reduced axis last, here `c`, and the sum then has too. That gives one
long inner loop, and the neighbouring terms that dot-product instructions take together.
"""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

from einsmith.frontend.ir import algebra, build, rewrite
from einsmith.frontend.ir import program as ir
from einsmith.frontend.ir.nodes import TRUE, Const, Expr, Read, Reduce, Var, age, any_ragged
from einsmith.lowering import cost
from einsmith.lowering.contraction import Contraction
from einsmith.lowering.cpu import words
from einsmith.lowering.target import Cpu

_MIN_REUSE = 32
"""The kept points that share each window, which must fill a few vectors."""
_MIN_OVERLAP = 2
"""In how many windows an element must lie, on average."""
_MIN_USES = 128
"""How often the other operand must be used for packing it to pay."""
_MIN_USES_TO_REORDER = 512
"""From so many uses of the other operand on, to reorder it costs less than the long loop gains."""
_MIN_OVERLAP_FOR_BORDERS = 9
_MAX_GROWTH = 1.5
"""Where the borders are wider, loops that skip them do better than a copy."""


class Padded(NamedTuple):
    copy: ir.Define
    reader: ir.Define
    reorders: bool
    """Whether the sum's axes have a new order, which its other operand must then follow."""


def with_padded_window(stage: ir.Define, target: Cpu) -> Padded | None:
    """What takes the place of `stage`, if it has such an operand."""
    e = stage.value
    if not isinstance(e, Reduce) or any_ragged(e.axes) or e.guard is not TRUE or e.body.reduces:
        return None
    found = Contraction.of(e)
    for operand in found.operands if found else ():
        if not can_stay_in_place(stage, operand):
            continue
        value, subscripts = _without_windows(operand)
        if cost.points(operand.free) < _MIN_OVERLAP * cost.points(subscripts):
            continue
        axes, terms = list(subscripts), e.axes
        is_narrow = words.NarrowProduct.of(e.body, target.dot_products) is not None
        uses = cost.points(axis for axis in stage.axes if axis in operand.free)
        if is_narrow or uses >= _MIN_USES_TO_REORDER:
            longest = max(reversed(terms), key=cost.length)
            axes.sort(key=lambda axis: longest in subscripts[axis].free)
            terms = (*(axis for axis in terms if axis is not longest), longest)
        value = words.narrowest(value)
        is_plain = (
            isinstance(value, Read) and build.in_range(value.args, value.tensor.shape) is TRUE
        )
        if is_plain and axes == list(subscripts):
            continue
        return _copied(stage, operand, value, {axis: subscripts[axis] for axis in axes}, terms)
    return None


def with_borders(stage: ir.Define) -> Padded | None:
    """The same for a large window that no tile can broadcast, as in a correlation.

    The copy then only spares the masks on the loads, so it pays later and must not be much larger.
    """
    e = stage.value
    if not isinstance(e, Reduce) or any_ragged(e.axes) or e.body.reduces:
        return None
    found = Contraction.match(e.reducer, e.axes, e.body)
    for read in found.operands if found else ():
        if not isinstance(read, Read) or build.in_range(read.args, read.tensor.shape) is TRUE:
            continue
        value, subscripts = _without_windows(read)
        most = min(
            cost.points(read.free) / _MIN_OVERLAP_FOR_BORDERS,
            cost.elements(read.tensor.shape) * _MAX_GROWTH,
        )
        if cost.points(subscripts) <= most:
            return _copied(stage, read, value, subscripts, e.axes)
    return None


def _copied(
    stage: ir.Define,
    operand: Expr,
    value: Expr,
    subscripts: dict[Var, Expr],
    terms: tuple[Var, ...],
) -> Padded:
    """`stage` reduces over `terms`, and reads a copy of `value` in the place of `operand`."""
    e = stage.value
    assert isinstance(e, Reduce)
    copy = ir.define("padded", subscripts, value, stage.span)
    window = build.cast(build.read(copy.tensor, subscripts.values()), operand.dtype)
    total = build.reduce(e.reducer, terms, rewrite.replace(e.body, {operand: window}), e.guard)
    return Padded(copy, replace(stage, value=total), terms != e.axes)


def can_stay_in_place(stage: ir.Define, operand: Expr) -> bool:
    """Whether a tile does best to broadcast this window, and pack the other operand of `stage`."""
    uses = cost.points(axis for axis in stage.axes if axis in operand.free)
    return uses >= _MIN_USES and cost.points(stage.axes) >= _MIN_REUSE * uses


def _without_windows(operand: Expr) -> tuple[Expr, dict[Var, Expr]]:
    """`operand` over new indices, and what each stands for, in the order of its largest read.

    A subscript such as `2 * i + r - 1` becomes one index, if `i` and `r` appear in no other way.
    """
    reads = rewrite.reads(operand)
    largest = max(reads, key=lambda read: len(read.free), default=None)
    value, subscripts = operand, {}
    for index in (*(() if largest is None else largest.args), *sorted(operand.free, key=age)):
        if not index.free or not index.free <= value.free or index.reads_memory:
            continue
        if len(index.free) > 1 and (found := _as_one_index(value, index)):
            value, new, subscripts[new] = found
            continue
        for axis in sorted(index.free, key=age):
            new = axis.fresh()
            value, subscripts[new] = rewrite.substitute(value, {axis: new}), axis
    return value, subscripts


def _as_one_index(value: Expr, index: Expr) -> tuple[Expr, Var, Expr] | None:
    """`value` over a new index that counts the values of `index`, that, and what it stands for."""
    low, high = algebra.extremes(index, index.free)
    new = Var("j", build.maximum(high - low + 1, 0))
    for axis in sorted(index.free, key=age):
        match algebra.linear(index, axis):
            case (Const(1 | -1) as slope, rest):
                changed = rewrite.substitute(value, {axis: (new.value + low - rest) * slope})
                return (changed, new, index - low) if changed.free.isdisjoint(index.free) else None
    return None
