"""Lowers a nest without a reduction, with adjacent threads on adjacent elements.

The axis with the shortest strides goes last, and a thread moves the widest aligned vector along it.
So in `y[i] = x[i] * 2` on `f32`, thread `t` starts with elements `4 * t` to `4 * t + 3`. Elements
that fill no vector get a loop of their own. To hide the latency of memory, a thread loads several
elements before it stores any. One thread runs over a whole ragged axis, and scatters are atomic.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from einsmith.frontend.ir import algebra, build, rewrite
from einsmith.frontend.ir.nodes import TRUE, ZERO, Expr, Var
from einsmith.lowering import cost
from einsmith.lowering.gpu.thread_block import ThreadBlock, distribute, power_of_two_below
from einsmith.lowering.gpu.thread_mapping import ThreadMapping, aligned_width, quotient
from einsmith.lowering.loop_ir import loops
from einsmith.lowering.loop_ir.loops import Block, Kernel, Lane, Mode
from einsmith.lowering.nests import stores, vectors
from einsmith.lowering.nests.nest import Nest, flattened
from einsmith.lowering.target import Gpu

_LOADS_IN_FLIGHT = 4
"""How many elements a thread loads before it waits for one."""
_MAX_UNROLLED_CYCLES = 30
"""A body with more arithmetic than this hides the latency without being unrolled."""
_THREADS = 256


def elementwise(nest: Nest, thread_block: ThreadBlock) -> Block:
    """The whole nest, by the threads of one block."""
    block: Block = []
    for piece, mapping in _main_and_tail(nest, thread_block):
        block += _loops(piece, mapping, ZERO, mapping.count, thread_block)
    return block


def across_blocks(nest: Nest, target: Gpu, runs: Expr = TRUE) -> list[Kernel]:
    """The whole nest, by as many blocks as it fills, in the calls in which `runs` holds."""
    thread_block, kernels = ThreadBlock(target, _THREADS), []
    for piece, mapping in _main_and_tail(nest, thread_block):
        size = thread_block.size * (1 if piece.ragged else _LOADS_IN_FLIGHT)
        task = Var("task", build.where(runs, algebra.ceildiv(mapping.count, size)))
        start = task.value * size
        count = build.minimum(mapping.count - start, size)
        body = _loops(piece, mapping, start, count, thread_block)
        kernels.append(thread_block.launch(task, body))
    return kernels


def elementwise_lanes(nest: Nest, thread_block: ThreadBlock) -> int:
    """The width of the vectors that `elementwise` would use."""
    (_, mapping), *_ = _main_and_tail(nest, thread_block)
    return mapping.lane.width


def _main_and_tail(nest: Nest, thread_block: ThreadBlock) -> list[tuple[Nest, ThreadMapping]]:
    """The part that whole vectors cover, then what is left."""
    per_thread = cost.points(nest.kept) / thread_block.size
    nest = flattened(nest)
    bounded = [axis for axis in nest.kept if not axis.is_ragged]
    axes = vectors.in_loop_order(bounded, nest.accesses, thread_block.private)
    if not axes or nest.results[0].store.mode is Mode.SCATTER:
        return [(nest, ThreadMapping(axes, Lane(1)))]
    *outer, last = axes
    width = min(
        aligned_width(nest.accesses, last, thread_block.target), power_of_two_below(per_thread)
    )
    if quotient(last.extent, width) is not None:
        return [(nest, ThreadMapping(axes, Lane(width)))]
    main_extent = last.extent // width * width
    main, tail = (ZERO, main_extent), (main_extent, last.extent % width)
    pieces = []
    for span, lanes in ((main, width), (tail, 1)):
        piece, new = nest.narrowed({last: span})
        pieces.append((piece, ThreadMapping([*outer, new[last]], Lane(lanes))))
    return pieces


def _loops(
    nest: Nest, mapping: ThreadMapping, start: Expr, count: Expr, thread_block: ThreadBlock
) -> Block:
    """The `count` positions of `mapping` from `start` on."""
    nest_stores = [result.store for result in nest.results]
    nest_stores = [
        replace(s, mode=Mode.ATOMIC) if s.mode is Mode.SCATTER else s for s in nest_stores
    ]
    ragged = [axis for axis in nest.kept if axis.is_ragged]

    def body(positions: Sequence[Expr]) -> Block:
        places = [mapping.at(start + position) for position in positions]
        if len(places) > 1:
            placed = [stores.placed(store, *place) for place in places for store in nest_stores]
            return stores.evaluate_then_store(placed, mapping.lane)
        ((values, inside),) = places
        placed = [store.map(lambda e: rewrite.substitute(e, values)) for store in nest_stores]
        nested = stores.nested(
            placed, ragged, [], lambda s: stores.evaluate_then_store(s, mapping.lane)
        )
        return loops.when(inside, nested)

    unroll_factor = 1
    if not ragged and cost.arithmetic(*nest.expressions) <= _MAX_UNROLLED_CYCLES:
        width = mapping.lane.width
        iterations = cost.points(mapping.axes) / (thread_block.size * width)
        unroll_factor = min(max(2, _LOADS_IN_FLIGHT // width), power_of_two_below(iterations))
    return distribute(count, thread_block.thread, thread_block.size, unroll_factor, body)
