"""Cuts a matrix product down to the rows or terms that data, or a scan's step, says are in use.

    y[b, r < 64, o] = sum[c if r < used[b]](x[b, r, c] * w[b, o, c])

becomes

    for b {
      if used[b] > 0 {
        y[b, r, o] = sum[c](x[b, r, c] * w[b, o, c]) for r < minimum(used[b], 64)
      }
      y[b, r, o] = 0 for the other r
    }

A guard alone would shorten only the innermost loops. Here nothing is packed that is not used, and
the register tiles test nothing. The limit may depend only on the axes that both operands have.
"""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import replace
from typing import NamedTuple

from einsmith.frontend.ir import build
from einsmith.frontend.ir.nodes import ONE, TRUE, ZERO, Expr, Var, const
from einsmith.lowering.contraction import Contraction
from einsmith.lowering.cpu.core import Core
from einsmith.lowering.loop_ir import loops, traverse
from einsmith.lowering.loop_ir.loops import Block
from einsmith.lowering.nests import ragged
from einsmith.lowering.nests.nest import Nest, Result


class Limited(NamedTuple):
    nest: Nest
    """Without the condition in its guard."""
    axis: Var
    seam: Expr
    """The value of `axis` at which the condition changes."""
    holds_below: bool


def limited(nest: Nest, steps: Collection[Var]) -> Limited | None:
    """If the nest is one matrix product, a limit that its guard puts on an axis.

    `steps` has the indices of the scans around the nest.
    """
    result, *others = nest.results
    if others or result.guard is TRUE or nest.ragged:
        return None
    found = Contraction.plain(result.reducer, nest.reduced, result.store.value)
    if not (found and found.rows.intersection(nest.kept) and found.columns.intersection(nest.kept)):
        return None
    batch = found.lhs.free & found.rhs.free - found.reduction_axes
    if steps:
        # What is packed before a scan could not depend on a loop over such an axis.
        batch -= set(nest.kept)
    parts = build.conjuncts(result.guard)
    for part in (part for part in parts if part.reads_memory or not part.free.isdisjoint(steps)):
        own = [axis for axis in (*nest.kept, *nest.reduced) if axis in part.free - batch]
        slope, offset = ragged.linear_condition(part, own[0]) if len(own) == 1 else (ZERO, ZERO)
        holds_below = build.is_constant(slope, -1)
        # A buffer's size would depend on a load that no loop around it moves.
        if (holds_below or slope is ONE) and all(load.free for load in traverse.loads(offset)):
            rest = replace(result, guard=build.all_of(p for p in parts if p is not part))
            seam = build.maximum(offset + 1 if holds_below else -offset, 0)
            seam = build.minimum(seam, own[0].extent)
            return Limited(replace(nest, results=(rest,)), own[0], seam, holds_below)
    return None


def within(limit: Limited, core: Core, build_loops: Callable[[Nest], Block]) -> Block:
    """The loops of the nest, which `build_loops` makes for the part in use and for the rest."""
    nest, axis, seam, holds_below = limit
    outer = [other for other in nest.kept if other in seam.free]
    nest, sides = nest.without(outer), [(ZERO, seam), (seam, axis.extent - seam)]
    used, unused = sides if holds_below else reversed(sides)
    # Later tiles cannot rely on what the first one packs, as it may be skipped.
    tile, core.tile = core.tile, None
    block = loops.when(used[1] > 0, build_loops(nest.narrowed({axis: used})[0]))
    core.tile = tile
    store = nest.results[0].store
    zeros = Nest(nest.kept, (), (Result(replace(store, value=const(0, store.value.dtype))),))
    if axis in nest.reduced:
        block += loops.when(used[1] <= 0, build_loops(zeros))
    else:
        block += build_loops(zeros.narrowed({axis: unused})[0])
    return loops.loops(outer, block)
