"""Nests without a reduction: definitions, scatters and copies."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import replace

from einsmith.frontend import algebra, build, rewrite
from einsmith.frontend.nodes import FALSE, TRUE, UNBOUNDED, Const, Expr, Var
from einsmith.lowering import cost, loops
from einsmith.lowering.loops import Assign, Block, Lane, Load, Local, Store
from einsmith.lowering.nests import borders, ragged, vectors
from einsmith.lowering.nests.nest import Context, Nest, flattened
from einsmith.lowering.nests.vectors import Place

_LOOP_CYCLES = 2
_TRANSPOSE_CYCLES = 3
_MOST_UNROLLED_CYCLES = 3


def elementwise(nest: Nest, context: Context) -> Block:
    nest = flattened(nest)
    most = vectors.widest(nest, context.target)
    _, along, stored_along = cheapest(nest, most)
    outer = _loop_order(
        nest, [axis for axis in nest.kept if axis not in (along, stored_along)], context
    )
    stores = [result.store for result in nest.results]
    if along and stored_along:
        return loops.loops(outer, _transposed(stores[0], along, stored_along, Lane(most)))
    return _loops(stores, outer, along, Lane(vectors.width_for(along, most)))


def cheapest(nest: Nest, most: int) -> tuple[float, Var | None, Var | None]:
    """Cycles for an element, the axis to compute along, and another to store along, if any."""
    stores = [result.store for result in nest.results]
    arithmetic = cost.arithmetic(*nest.expressions)
    limits = [
        part.free
        for part in build.conjuncts(stores[0].guard)
        if any(axis.extent is UNBOUNDED for axis in part.free)
    ]
    candidates = [axis for axis in reversed(nest.kept) if not any(axis in free for free in limits)]
    options: list[tuple[float, Var | None, Var | None]] = []
    for axis in (*candidates, None):
        width = vectors.width_for(axis, most)
        cycles = arithmetic + vectors.load_cycles(nest.loads, axis, width)
        cycles += sum(vectors.access_cycles(s.offset, axis, width, store=True) for s in stores)
        overhead = _LOOP_CYCLES / cost.length(axis) if axis else 0
        options.append((cycles * vectors.per_element(axis, width) + overhead, axis, None))
    if len(stores) == 1 and stores[0].guard is TRUE and stores[0].fresh is not FALSE:
        for axis, other in itertools.permutations(candidates, 2):
            if vectors.stride(stores[0].offset, other) == 1 and not stores[0].value.fallible:
                cycles = (
                    arithmetic + vectors.load_cycles(nest.loads, axis, most) + _TRANSPOSE_CYCLES
                )
                share = vectors.per_element(axis, most) * vectors.per_element(other, most) * most
                options.append((cycles * share, axis, other))
    return min(options, key=lambda option: option[0])


def _loop_order(nest: Nest, axes: Iterable[Var], context: Context) -> list[Var]:
    """Long strides go outside, above all in memory that is not the thread's own."""

    accesses: list[Load | Store] = [*nest.loads, *(result.store for result in nest.results)]

    def reach(axis: Var) -> float:
        total = 0.0
        for access in accesses:
            step = vectors.stride(access.offset, axis)
            weight = 0.25 if access.buffer in context.private else 1
            total += weight * math.log2(1 + (1 << 12 if step is None else abs(step)))
        return total

    return sorted(axes, key=lambda axis: math.inf if axis.extent is UNBOUNDED else -reach(axis))


def _at(store: Store, axis: Var, place: Place) -> Store:
    store = store.map(lambda e: rewrite.substitute(e, {axis: place.at}))
    offset, value, guard = (vectors.guard_loads(e, place.inside) for e in store.expressions[:3])
    return replace(store, offset=offset, value=value, guard=build.all_of([place.inside, guard]))


def _loops(stores: Sequence[Store], outer: Sequence[Var], along: Var | None, lane: Lane) -> Block:
    if outer:
        axis, *rest = outer
        inner = [*rest, *([along] if along else [])]
        value, index, guards = ragged.narrowed(
            [s.guard for s in stores], [TRUE] * len(stores), axis, inner
        )
        stores = [replace(store, guard=guard) for store, guard in zip(stores, guards)]
        if index is not axis:
            stores = [store.map(lambda e: rewrite.substitute(e, {axis: value})) for store in stores]
        return loops.loop(index, _loops(stores, rest, along, lane))

    if stores[0].fresh is FALSE:
        stores = [replace(store, lanes=lane.width) for store in stores]

    if along is None:
        return _together(stores, lane)
    roots = [e for store in stores for e in store.expressions]
    pieces = borders.pieces(roots, along, lane.width)
    return [s for piece in pieces for s in _sweep(stores, along, piece, lane)]


def _sweep(stores: Sequence[Store], along: Var, piece: borders.Piece, lane: Lane) -> Block:
    if piece.known:
        stores = [store.map(lambda e: rewrite.replace(e, piece.known)) for store in stores]

    def body(places: Sequence[Place]) -> Block:
        shifted = [Place(piece.start + index, inside) for index, inside in places]
        return _together([_at(store, along, place) for place in shifted for store in stores], lane)

    light = cost.arithmetic(*(store.value for store in stores)) <= _MOST_UNROLLED_CYCLES
    regular = isinstance(piece.extent, Const) and stores[0].fresh is not FALSE
    return vectors.sweep(piece.extent, lane, 2 if light and regular else 1, body)


def _together(stores: Sequence[Store], lane: Lane) -> Block:
    """Evaluate all the values first, so that they share what they have in common."""
    if len(stores) == 1 or any(store.value.fallible for store in stores):
        return list(stores)
    registers = [Local("value", store.value.dtype, lane) for store in stores]
    assign = Assign({register: store.value for register, store in zip(registers, stores)})
    return [assign, *(replace(store, value=register) for register, store in zip(registers, stores))]


def _transposed(store: Store, along: Var, stored_along: Var, lane: Lane) -> Block:
    """Square blocks, computed along one axis, turned in registers and stored along the other."""
    width = lane.width
    row, column = (Var("square", algebra.ceildiv(a.extent, width)) for a in (stored_along, along))
    top, left = row.value * width, column.value * width

    def square(whole: bool) -> Block:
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
        return [Assign(values, transposed=True), *stores]

    whole = (top + width <= stored_along.extent) & (left + width <= along.extent)
    edge = [] if whole is TRUE else loops.when(~whole, square(False))
    return loops.loops([row, column], loops.when(whole, square(True)) + edge)
