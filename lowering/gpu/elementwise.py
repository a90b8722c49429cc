"""Nests without a reduction, with adjacent threads on adjacent elements."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from einsmith.frontend import algebra, build, rewrite
from einsmith.frontend.nodes import FALSE, UNBOUNDED, ZERO, Expr, Var
from einsmith.lowering import cost, loops
from einsmith.lowering.gpu.cover import Cover, aligned_width, quotient
from einsmith.lowering.gpu.crew import Crew, deal, power_below
from einsmith.lowering.loops import Block, Lane, Step
from einsmith.lowering.nests import stores, vectors
from einsmith.lowering.nests.nest import Nest, flattened
from einsmith.lowering.target import Gpu

_IN_FLIGHT = 4
"""How many elements a thread loads before it waits for one."""
_HEAVY_CYCLES = 30
_THREADS = 256


def elementwise(nest: Nest, crew: Crew) -> Block:
    """The whole nest, by the threads of one block."""
    pieces = _pieces(nest, crew, cost.points(nest.kept) / crew.size)
    return [s for piece, cover in pieces for s in _loops(piece, cover, ZERO, cover.count, crew)]


def across_blocks(nest: Nest, target: Gpu) -> list[Step]:
    """The whole nest, by as many blocks as it fills."""
    crew, steps = Crew(target, _THREADS), []
    for piece, cover in _pieces(nest, crew, cost.points(nest.kept) / crew.size):
        size = crew.size * (1 if piece.ragged else _IN_FLIGHT)
        task = Var("task", algebra.ceildiv(cover.count, size))
        start = task.value * size
        count = build.minimum(cover.count - start, size)
        steps.append(crew.launch(task, _loops(piece, cover, start, count, crew)))
    return steps


def _pieces(nest: Nest, crew: Crew, per_thread: float) -> list[tuple[Nest, Cover]]:
    """The part that whole vectors cover, then what is left."""
    nest = flattened(nest)
    bounded = [axis for axis in nest.kept if axis.extent is not UNBOUNDED]
    axes = vectors.by_reach(bounded, nest.accesses, crew.private)
    if not axes or nest.results[0].store.fresh is FALSE:
        return [(nest, Cover(axes, Lane(1)))]
    *outer, last = axes
    width = min(aligned_width(nest.accesses, last, crew.target), power_below(per_thread))
    if quotient(last.extent, width) is not None:
        return [(nest, Cover(axes, Lane(width)))]
    whole = last.extent // width * width
    pieces = []
    for span, lanes in (((ZERO, whole), width), ((whole, last.extent % width), 1)):
        piece, new = nest.narrowed({last: span})
        pieces.append((piece, Cover([*outer, new[last]], Lane(lanes))))
    return pieces


def _loops(nest: Nest, cover: Cover, start: Expr, count: Expr, crew: Crew) -> Block:
    own = [replace(r.store, atomic=r.store.fresh is FALSE) for r in nest.results]
    ragged = [axis for axis in nest.kept if axis.extent is UNBOUNDED]

    def body(positions: Sequence[Expr]) -> Block:
        places = [cover.at(start + position) for position in positions]
        if len(places) > 1:
            placed = [stores.placed(store, *place) for place in places for store in own]
            return stores.together(placed, cover.lane)
        ((values, inside),) = places
        placed = [store.map(lambda e: rewrite.substitute(e, values)) for store in own]
        return loops.when(
            inside, stores.nested(placed, ragged, [], lambda s: stores.together(s, cover.lane))
        )

    heavy = ragged or cost.arithmetic(*nest.expressions) > _HEAVY_CYCLES
    turns = cost.points(cover.axes) / (crew.size * cover.lane.width)
    together = 1 if heavy else min(max(2, _IN_FLIGHT // cover.lane.width), power_below(turns))
    return deal(count, crew.thread, crew.size, together, body)
