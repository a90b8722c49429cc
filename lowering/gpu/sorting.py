"""Sorts rows on a GPU: the threads of a block take one row at a time through a bitonic network.

Keys and positions are sorted as pairs, so no two are equal and the order is stable. Each merge
starts by comparing a run with the mirror image of the next. All comparisons then put the lesser
first, and a row of any length acts as if greater terms filled it up to a power of two.

That takes `log(N)^2 / 2` rounds of `N / 2` comparisons, whatever the ranks, with a barrier each.
"""

from __future__ import annotations

from collections.abc import Callable

from einsmith.frontend.ir import algebra, build, rewrite
from einsmith.frontend.ir.dtypes import I64
from einsmith.frontend.ir.nodes import ONE, Expr, Var, const, product
from einsmith.lowering.gpu.thread_block import ThreadBlock, distribute
from einsmith.lowering.loop_ir import loops
from einsmith.lowering.loop_ir.loops import BARRIER, Assign, Block, Buffer, Lane, Local, Store, load
from einsmith.lowering.nests.sorting import SortNest


def sort_rows(nest: SortNest, block: ThreadBlock) -> Block:
    bound = nest.term.bound
    keys = Buffer("keys", nest.key.dtype, bound)
    positions = Buffer("positions", nest.position_type, bound)
    block.private += [keys, positions]
    length, body = nest.length, Block()
    if length.reads_memory:
        length = Local("length", I64, Lane(1), (0, bound.bounds[1]))
        body.append(Assign({length: nest.length}))

    def together(count: Expr, each: Callable[[Expr], Block]) -> Block:
        return [*distribute(count, block.thread, block.size, 1, lambda at: each(at[0])), BARRIER]

    def gather(n: Expr) -> Block:
        key, guard = nest.at(nest.start + n)
        # A term that the guard leaves out comes after all others.
        return [
            Store(keys, n, build.where(guard, key, key.dtype.range[1])),
            Store(positions, n, build.select(guard, nest.start + n, bound)),
        ]

    level = Var("level", const((bound.bounds[1] - 1).bit_length()))
    step = Var("step", level.value + 1)
    distance = ONE << (level.value - step.value)
    flipped = build.select(step.value.equals(0), distance * 2 - 1, distance)

    def exchange(low: Expr) -> Block:
        high = low ^ flipped
        return loops.when((low < high) & (high < length), _in_order(keys, positions, low, high))

    def store(n: Expr) -> Block:
        at = dict(zip(nest.ranks, algebra.unravel(n, [axis.extent for axis in nest.ranks])))
        rank, offset = (rewrite.substitute(e, at) for e in (nest.rank, nest.offset))
        position = build.cast(load(positions, rank, build.in_range([rank], [length])), I64)
        return [Store(nest.buffer, offset, build.clamp(position, bound))]

    merge = loops.loop(step, together(length, exchange))
    body += together(length, gather)
    body += loops.loop(level, loops.when((ONE << level.value) < length, merge))
    body += together(product(axis.extent for axis in nest.ranks), store)
    return loops.loops(nest.rows, body)


def _in_order(keys: Buffer, positions: Buffer, low: Expr, high: Expr) -> Block:
    """Swaps two terms unless the one at `low` is the lesser."""
    places = [(buffer, at) for buffer in (keys, positions) for at in (low, high)]
    held = [Local(buffer.name, buffer.dtype, Lane(1)) for buffer, _ in places]
    low_key, high_key, low_position, high_position = held
    swaps = (high_key < low_key) | (high_key.equals(low_key) & (high_position < low_position))
    swapped = high_key, low_key, high_position, low_position
    stores: Block = [Store(*place, value) for place, value in zip(places, swapped)]
    loads = Assign({local: load(*place) for local, place in zip(held, places)})
    return [loads, *loops.when(swaps, stores)]
