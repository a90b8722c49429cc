"""Nests without a reduction, with adjacent threads on adjacent elements."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from einsmith.frontend.ir import algebra, build, rewrite
from einsmith.frontend.ir.nodes import ZERO, Expr, Var
from einsmith.lowering import cost
from einsmith.lowering.gpu.thread_block import ThreadBlock, distribute, power_below
from einsmith.lowering.gpu.thread_mapping import ThreadMapping, aligned_width, quotient
from einsmith.lowering.loop_ir import loops
from einsmith.lowering.loop_ir.loops import Block, Kernel, Lane, Mode
from einsmith.lowering.nests import stores, vectors
from einsmith.lowering.nests.nest import Nest, flattened
from einsmith.lowering.target import Gpu

_IN_FLIGHT = 4
"""How many elements a thread loads before it waits for one."""
_HEAVY_CYCLES = 30
_THREADS = 256


def elementwise(nest: Nest, thread_block: ThreadBlock) -> Block:
    """The whole nest, by the threads of one block."""
    pieces = _pieces(nest, thread_block, cost.points(nest.kept) / thread_block.size)
    return [
        s for piece, cover in pieces for s in _loops(piece, cover, ZERO, cover.count, thread_block)
    ]


def across_blocks(nest: Nest, target: Gpu) -> list[Kernel]:
    """The whole nest, by as many blocks as it fills."""
    thread_block, kernels = ThreadBlock(target, _THREADS), []
    for piece, cover in _pieces(nest, thread_block, cost.points(nest.kept) / thread_block.size):
        size = thread_block.size * (1 if piece.ragged else _IN_FLIGHT)
        task = Var("task", algebra.ceildiv(cover.count, size))
        start = task.value * size
        count = build.minimum(cover.count - start, size)
        kernels.append(thread_block.launch(task, _loops(piece, cover, start, count, thread_block)))
    return kernels


def _pieces(
    nest: Nest, thread_block: ThreadBlock, per_thread: float
) -> list[tuple[Nest, ThreadMapping]]:
    """The part that whole vectors cover, then what is left."""
    nest = flattened(nest)
    bounded = [axis for axis in nest.kept if not axis.is_ragged]
    axes = vectors.by_reach(bounded, nest.accesses, thread_block.private)
    if not axes or nest.results[0].store.mode is Mode.SCATTER:
        return [(nest, ThreadMapping(axes, Lane(1)))]
    *outer, last = axes
    width = min(aligned_width(nest.accesses, last, thread_block.target), power_below(per_thread))
    if quotient(last.extent, width) is not None:
        return [(nest, ThreadMapping(axes, Lane(width)))]
    whole = last.extent // width * width
    pieces = []
    for span, lanes in (((ZERO, whole), width), ((whole, last.extent % width), 1)):
        piece, new = nest.narrowed({last: span})
        pieces.append((piece, ThreadMapping([*outer, new[last]], Lane(lanes))))
    return pieces


def _loops(
    nest: Nest, cover: ThreadMapping, start: Expr, count: Expr, thread_block: ThreadBlock
) -> Block:
    own = [result.store for result in nest.results]
    own = [replace(s, mode=Mode.ATOMIC) if s.mode is Mode.SCATTER else s for s in own]
    ragged = [axis for axis in nest.kept if axis.is_ragged]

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
    turns = cost.points(cover.axes) / (thread_block.size * cover.lane.width)
    together = 1 if heavy else min(max(2, _IN_FLIGHT // cover.lane.width), power_below(turns))
    return distribute(count, thread_block.thread, thread_block.size, together, body)
