"""Transposition: copy a tensor so that another of its axes is the last, as channels are for cuDNN.

    copy[n, h, w, c] = x[n, c, h, w]

A block moves a square of 128 bytes a side through shared memory. It reads whole lines along the
other axes, and writes whole lines along the new last one. Chunk `k` of row `c` lies at `k ^ (c //
chunk)`, so that the threads which gather one line of the copy use different banks.
"""

from __future__ import annotations

from collections.abc import Sequence

from einsmith.frontend.ir import algebra, build
from einsmith.frontend.ir.nodes import ZERO, Expr, Var, const, product
from einsmith.lowering.gpu.matrix_panels import CHUNK_BYTES, merged, placed_at
from einsmith.lowering.gpu.panels import TileRange
from einsmith.lowering.gpu.thread_block import ThreadBlock
from einsmith.lowering.gpu.thread_mapping import whole_width
from einsmith.lowering.loop_ir import traverse
from einsmith.lowering.loop_ir.loops import (
    BARRIER,
    Assign,
    Block,
    Buffer,
    Kernel,
    Lane,
    Local,
    Store,
    load,
)
from einsmith.lowering.target import Gpu

_CHUNKS = 8
"""In each side of the square."""


def transposition(
    element: Expr, others: Sequence[Var], last: Var, copy: Buffer, runs: Expr, target: Gpu
) -> Kernel:
    """Fills `copy`, whose axes are `others` and then `last`, in the calls in which `runs` holds.

    `element` is a load, and the extent of `last` must be whole chunks of the copy's type.
    """
    chunk = CHUNK_BYTES // copy.dtype.size
    assert last.extent % chunk is ZERO
    side = _CHUNKS * chunk
    thread_block = ThreadBlock(target, 2 * side)
    element, others = merged(element, others)
    count = product(axis.extent for axis in others)
    grid = algebra.ceildiv(count, side), algebra.ceildiv(last.extent, side)
    task = Var("task", build.where(runs, product(grid)))
    down, across = algebra.unravel(task.value, grid)
    positions, lasts = TileRange(others, down * side, side), TileRange([last], across * side, side)
    square = thread_block.scratch("square", copy.dtype, side * side)

    def places(lane: Lane) -> list[tuple[Expr, Expr]]:
        """The line and the first element of each of this thread's vectors."""
        numbers = range(0, side * side // lane.width, thread_block.size)
        shape = ZERO, const(side // lane.width)
        pairs = (algebra.unravel(n + thread_block.thread, shape) for n in numbers)
        return [(line, vector * lane.width) for line, vector in pairs]

    def in_square(row: Expr, key: Expr, position: Expr, width: int) -> Expr:
        number, vector = algebra.unravel(position // width, (ZERO, const(chunk // width)))
        return row * side + (number ^ key) % _CHUNKS * chunk + vector * width

    lane = Lane(whole_width(traverse.loads(element), others[-1], target, chunk, chunk))
    fetched, stores = {}, []
    for row, position in places(lane):
        values = lasts.at(row, Lane(1))[0] | positions.at(position, lane)[0]
        register = Local("line", copy.dtype, lane)
        fetched[register] = build.cast(placed_at(element, values), copy.dtype)
        offset = in_square(row, row // chunk, position, lane.width) + lane.value
        stores.append(Store(square, offset, register))
    body: Block = [Assign(fetched), *stores, BARRIER]
    lane = Lane(chunk)
    for position, row in places(lane):
        value = load(square, in_square(row + lane.value, row // chunk, position, 1))
        indices = positions.origin + position, lasts.origin + row
        inside = (indices[0] < count) & (indices[1] < last.extent)
        offset = indices[0] * last.extent + indices[1] + lane.value
        body.append(Store(copy, offset, value, inside))
    return thread_block.launch_as_it_is(task, [*body, BARRIER])
