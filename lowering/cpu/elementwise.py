"""The loops of a nest without a reduction: a definition, a scatter's update or a copy.

Axes fuse where they can, the cheapest one is vectorised, and the others become loops around it,
with the longest strides outermost. `y[i, j] = exp(x[i, j])` on 2 x 6 elements is:

    for step < 3 {
      y[lane4 + step * 4] = exp(x[lane4 + step * 4])
    }

If the loads are contiguous along one axis and the store along another, square blocks are transposed
in registers, so that neither needs a gather or a scatter.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from einsmith.frontend.ir import algebra, build, rewrite
from einsmith.frontend.ir.nodes import TRUE, Const, Expr, Var, any_ragged
from einsmith.lowering import cost
from einsmith.lowering.cpu import peeling, prefetch, words
from einsmith.lowering.cpu.core import Core, max_vector_width
from einsmith.lowering.loop_ir import loops
from einsmith.lowering.loop_ir.loops import Assign, Block, Lane, Local, Mode, Store
from einsmith.lowering.nests import vectors
from einsmith.lowering.nests.nest import Nest, flattened
from einsmith.lowering.nests.stores import evaluate_then_store, nested, placed
from einsmith.lowering.nests.vectors import Place

_LOOP_CYCLES = 2
_TRANSPOSE_CYCLES = 3
_MAX_UNROLLED_CYCLES = 3
"""A body up to this cheap takes two vectors in each step, to spread the cost of the loop."""


class Vectorization(NamedTuple):
    cycles: float
    """For one element."""
    along: Var | None
    """The axis of the vectors that are computed. Without one the code is scalar."""
    stored_along: Var | None = None
    """The axis of the vectors that are stored, if they are transposed first."""


def elementwise(nest: Nest, core: Core) -> Block:
    nest = flattened(nest)
    max_width = max_vector_width(nest, core.target)
    _, along, stored_along = cheapest(nest, max_width)
    others = [axis for axis in nest.kept if axis not in (along, stored_along)]
    outer = vectors.in_loop_order(others, nest.accesses, core.private)
    stores = [result.store for result in nest.results]
    if along and stored_along:
        squares = _transposed(stores[0], along, stored_along, Lane(max_width), core)
        return loops.loops(outer, squares)
    lane = Lane(vectors.width_for(along, max_width))
    return nested(stores, outer, [along] if along else [], lambda s: _innermost(s, along, lane))


def cheapest(nest: Nest, max_width: int) -> Vectorization:
    """The best way to vectorise `nest` with up to `max_width` lanes."""
    stores = [result.store for result in nest.results]
    arithmetic, loads = cost.arithmetic(*nest.expressions), words.loads(*nest.expressions)
    # A ragged loop goes inside the axes on which its limits depend, so those cannot be innermost.
    limits = [part.free for part in build.conjuncts(stores[0].guard) if any_ragged(part.free)]
    candidates = [
        axis
        for axis in reversed(nest.kept)
        if not (axis.is_ragged or any(axis in free for free in limits))
    ]

    def plain(axis: Var | None) -> Vectorization:
        width = vectors.width_for(axis, max_width)
        cycles = arithmetic + words.load_cycles(loads, axis, width)
        cycles += sum(vectors.access_cycles(s.offset, axis, width, store=True) for s in stores)
        overhead = _LOOP_CYCLES / cost.length(axis) if axis else 0
        return Vectorization(cycles * vectors.per_element(axis, width) + overhead, axis)

    def transposed(axis: Var, other: Var) -> Vectorization:
        cycles = arithmetic + words.load_cycles(loads, axis, max_width) + _TRANSPOSE_CYCLES
        squares = vectors.per_element(axis, max_width) * vectors.per_element(other, max_width)
        return Vectorization(cycles * (squares * max_width), axis, other)

    options = [plain(axis) for axis in (*candidates, None)]
    if len(stores) == 1 and stores[0].guard is TRUE and stores[0].mode is Mode.EXCLUSIVE:
        for axis, other in itertools.permutations(candidates, 2):
            if vectors.stride(stores[0].offset, other) == 1:
                options.append(transposed(axis, other))
    return min(options, key=lambda option: option.cycles)


def _innermost(stores: Sequence[Store], along: Var | None, lane: Lane) -> Block:
    if stores[0].mode is Mode.SCATTER:
        # `count[0] += 1` depends on no lane, and must still happen once for each.
        stores = [replace(store, lanes=lane.width) for store in stores]
    if along is None:
        return evaluate_then_store(stores, lane)
    roots = [e for store in stores for e in store.expressions]
    pieces = peeling.peel(roots, along, lane.width)
    return [s for piece in pieces for s in _vector_loop(stores, along, piece, lane)]


def _vector_loop(stores: Sequence[Store], along: Var, piece: peeling.Piece, lane: Lane) -> Block:
    if piece.known:
        stores = [store.map(lambda e: rewrite.replace(e, piece.known)) for store in stores]

    def body(places: Sequence[Place]) -> Block:
        shifted = [({along: piece.start + index}, inside) for index, inside in places]
        return evaluate_then_store(
            [placed(store, *place) for place in shifted for store in stores], lane
        )

    light = cost.arithmetic(*(store.value for store in stores)) <= _MAX_UNROLLED_CYCLES
    regular = isinstance(piece.extent, Const) and stores[0].mode is Mode.EXCLUSIVE
    return vectors.sweep(piece.extent, lane, 2 if light and regular else 1, body)


def _transposed(store: Store, along: Var, stored_along: Var, lane: Lane, core: Core) -> Block:
    """Square blocks, computed along one axis, transposed in registers, stored along the other."""
    width = lane.width
    row, column = (Var("square", algebra.ceildiv(a.extent, width)) for a in (stored_along, along))
    top, left = row.value * width, column.value * width

    def square(whole: bool) -> Block:
        """One that is not `whole` masks its lanes, and repeats its last row."""

        def inside(index: Expr, axis: Var) -> Expr:
            return TRUE if whole else index < axis.extent

        registers = [Local("row", store.value.dtype, lane) for _ in range(width)]
        values, stores = {}, []
        for n, register in enumerate(registers):
            index = top + n if whole else build.minimum(top + n, stored_along.extent - 1)
            value = rewrite.substitute(store.value, {stored_along: index, along: left + lane})
            values[register] = vectors.guard_loads(value, inside(left + lane, along))
            offset = rewrite.substitute(store.offset, {stored_along: top + lane, along: left + n})
            guard = inside(left + n, along) & inside(top + lane, stored_along)
            stores.append(replace(store, offset=offset, value=register, guard=guard))
        # The rows are too many and too short for the processor's own prefetcher.
        places = ({stored_along: top + width + n, along: left + lane} for n in range(width))
        fetches = prefetch.of_large_loads(store.value, places, core.target) if whole else []
        return [*fetches, Assign(values, transposed=True), *stores]

    whole = (top + width <= stored_along.extent) & (left + width <= along.extent)
    edge = [] if whole is TRUE else loops.when(~whole, square(False))
    return loops.loops([row, column], loops.when(whole, square(True)) + edge)
