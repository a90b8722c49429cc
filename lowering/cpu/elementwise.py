"""Nests without a reduction: definitions, scatters and copies."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import replace

from einsmith.frontend.ir import algebra, build, rewrite
from einsmith.frontend.ir.nodes import TRUE, Const, Expr, Var, any_ragged
from einsmith.lowering import cost
from einsmith.lowering.cpu import borders
from einsmith.lowering.cpu.core import Core, widest
from einsmith.lowering.loop_ir import loops
from einsmith.lowering.loop_ir.loops import Assign, Block, Lane, Local, Mode, Store
from einsmith.lowering.nests import vectors
from einsmith.lowering.nests.nest import Nest, flattened
from einsmith.lowering.nests.stores import nested, placed, together
from einsmith.lowering.nests.vectors import Place

_LOOP_CYCLES = 2
_TRANSPOSE_CYCLES = 3
_MAX_UNROLLED_CYCLES = 3


def elementwise(nest: Nest, core: Core) -> Block:
    nest = flattened(nest)
    most = widest(nest, core.target)
    _, along, stored_along = cheapest(nest, most)
    others = [axis for axis in nest.kept if axis not in (along, stored_along)]
    outer = vectors.by_reach(others, nest.accesses, core.private)
    stores = [result.store for result in nest.results]
    if along and stored_along:
        return loops.loops(outer, _transposed(stores[0], along, stored_along, Lane(most)))
    lane = Lane(vectors.width_for(along, most))
    return nested(stores, outer, [along] if along else [], lambda s: _innermost(s, along, lane))


def cheapest(nest: Nest, most: int) -> tuple[float, Var | None, Var | None]:
    """Cycles for an element, the axis to compute along, and another to store along, if any."""
    stores = [result.store for result in nest.results]
    arithmetic = cost.arithmetic(*nest.expressions)
    limits = [part.free for part in build.conjuncts(stores[0].guard) if any_ragged(part.free)]
    candidates = [
        axis
        for axis in reversed(nest.kept)
        if not (axis.is_ragged or any(axis in free for free in limits))
    ]
    options: list[tuple[float, Var | None, Var | None]] = []
    for axis in (*candidates, None):
        width = vectors.width_for(axis, most)
        cycles = arithmetic + vectors.load_cycles(nest.loads, axis, width)
        cycles += sum(vectors.access_cycles(s.offset, axis, width, store=True) for s in stores)
        overhead = _LOOP_CYCLES / cost.length(axis) if axis else 0
        options.append((cycles * vectors.per_element(axis, width) + overhead, axis, None))
    if len(stores) == 1 and stores[0].guard is TRUE and stores[0].mode is Mode.EXCLUSIVE:
        for axis, other in itertools.permutations(candidates, 2):
            if vectors.stride(stores[0].offset, other) == 1:
                cycles = (
                    arithmetic + vectors.load_cycles(nest.loads, axis, most) + _TRANSPOSE_CYCLES
                )
                share = vectors.per_element(axis, most) * vectors.per_element(other, most) * most
                options.append((cycles * share, axis, other))
    return min(options, key=lambda option: option[0])


def _innermost(stores: Sequence[Store], along: Var | None, lane: Lane) -> Block:
    if stores[0].mode is Mode.SCATTER:
        stores = [replace(store, lanes=lane.width) for store in stores]
    if along is None:
        return together(stores, lane)
    roots = [e for store in stores for e in store.expressions]
    pieces = borders.pieces(roots, along, lane.width)
    return [s for piece in pieces for s in _sweep(stores, along, piece, lane)]


def _sweep(stores: Sequence[Store], along: Var, piece: borders.Piece, lane: Lane) -> Block:
    if piece.known:
        stores = [store.map(lambda e: rewrite.replace(e, piece.known)) for store in stores]

    def body(places: Sequence[Place]) -> Block:
        shifted = [({along: piece.start + index}, inside) for index, inside in places]
        return together([placed(store, *place) for place in shifted for store in stores], lane)

    light = cost.arithmetic(*(store.value for store in stores)) <= _MAX_UNROLLED_CYCLES
    regular = isinstance(piece.extent, Const) and stores[0].mode is Mode.EXCLUSIVE
    return vectors.sweep(piece.extent, lane, 2 if light and regular else 1, body)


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
