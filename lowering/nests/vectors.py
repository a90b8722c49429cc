"""Loops in steps of whole vectors, and estimates of what their memory accesses cost.

A vector is an expression that depends on a `Lane`. What does not fill a vector is a masked tail,
never a scalar loop. `y[i] = exp(x[i])` on 10 elements, in vectors of 4, is:

    for step < 2 {
      y[lane4 + step * 4] = exp(x[lane4 + step * 4])
    }
    y[lane4 + 8 if lane4 < 2] = exp(x[lane4 + 8 if lane4 < 2])

`sweep` makes the loop and the tail, and `guard_loads` keeps the tail's loads in their buffers.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import NamedTuple

from einsmith.frontend.ir import algebra, build, rewrite
from einsmith.frontend.ir.nodes import TRUE, Const, Expr, Reduce, Var
from einsmith.lowering import cost
from einsmith.lowering.loop_ir import loops
from einsmith.lowering.loop_ir.loops import Block, Buffer, Lane, Load, Store

MAX_SHUFFLED_STRIDE = 4
"""Loads up to this stride are wide loads and a shuffle. Beyond it they are gathers."""
_IRREGULAR_STRIDE = 1 << 12
"""What `reach` assumes of an access whose subscript is not linear."""


class Place(NamedTuple):
    """One vector or row along an axis: the value of the axis there, and its mask."""

    at: Expr
    inside: Expr = TRUE


def sweep(extent: Expr, lane: Lane, count: int, body: Callable[[Sequence[Place]], Block]) -> Block:
    """Covers `extent` with `count` vectors at a time, around what `body` gives for them.

    A rest of constant length is one more call of `body`. Any other is a loop of single masked
    vectors. The first lane of every vector is inside the extent.
    """
    width = lane.width

    def vectors(start: Expr, number: int) -> list[Place]:
        return [Place(start + n * width + lane.value) for n in range(number)]

    main = Var("step", extent // (width * count))
    block: Block = []
    if main.extent.bounds[1] > 0:
        block += loops.loop(main, body(vectors(main.value * (width * count), count)))
    start, rest = main.extent * (width * count), extent % (width * count)
    if isinstance(rest, Const):
        places = vectors(start, -(-int(rest.value) // width))
        tail = [Place(index, index - start < rest) for index, _ in places]
        return block + body(tail) if tail else block
    last = Var("step", algebra.ceildiv(rest, width))
    offset = last.value * width + lane.value
    return block + loops.loop(last, body([Place(start + offset, offset < rest)]))


def row_groups(extent: Expr, count: int, body: Callable[[Sequence[Place]], Block]) -> Block:
    """Unroll-and-jam: covers `extent` with up to `count` scalar rows at a time.

    If the extent is not constant, the rows past its end repeat the last one. They then load without
    a mask, and only their stores must test `inside`.
    """
    if count == 1 or isinstance(extent, Const):
        return sweep(extent, Lane(1), count, body)
    step = Var("rows", algebra.ceildiv(extent, count))
    first, *others = (step.value * count + n for n in range(count))
    places = [Place(build.minimum(row, extent - 1), row < extent) for row in others]
    return loops.loop(step, body([Place(first), *places]))


def guard_loads(root: Expr, mask: Expr) -> Expr:
    """`root`, in which no load and no inner reduction runs in the lanes outside `mask`.

    A load that all lanes share needs no mask, as the first lane is inside. Nor does one from a
    padded buffer. A mask that has no lane guards what depends on its indices.
    """
    if mask is TRUE:
        return root
    masked = {index for index in mask.free if isinstance(index, Lane)} or mask.free

    def rule(e: Expr) -> Expr | None:
        if isinstance(e, Load) and not e.buffer.padded and not masked.isdisjoint(e.offset.free):
            return loops.load(e.buffer, e.offset, build.all_of([mask, e.guard]))
        if isinstance(e, Reduce) and not masked.isdisjoint(e.free):
            return build.reduce(e.reducer, e.axes, e.body, build.all_of([mask, e.guard]))
        return None

    return rewrite.transform(root, rule)


def width_for(axis: Var | None, most: int) -> int:
    """The least power of two of lanes that covers `axis`, up to `most`. No axis has one lane."""
    return min(most, 1 << (axis.bound.bounds[1] - 1).bit_length()) if axis else 1


def stride(offset: Expr, axis: Var) -> int | None:
    """How many elements `offset` typically moves for a step along `axis`, or None if it varies."""
    parts = algebra.linear(offset, axis)
    return None if parts is None or parts[0].reads_memory else rewrite.hint(parts[0])


def reach(axis: Var, accesses: Iterable[Load | Store], private: Collection[Buffer] = ()) -> float:
    """A score for how far a step along `axis` moves in memory. Low means good locality.

    It sums the logarithms of the strides. `private` buffers count less, as they are in cache.
    """
    total = 0.0
    for access in accesses:
        step = stride(access.offset, axis)
        weight = 0.25 if access.buffer in private else 1
        total += weight * math.log2(1 + (_IRREGULAR_STRIDE if step is None else abs(step)))
    return total


def in_loop_order(
    axes: Iterable[Var], accesses: Sequence[Load | Store], private: Collection[Buffer] = ()
) -> list[Var]:
    """`axes` in loop order: long strides outside, and ragged axes inside what limits them."""
    return sorted(axes, key=lambda a: math.inf if a.is_ragged else -reach(a, accesses, private))


def access_cycles(offset: Expr, axis: Var | None, width: int, store: bool = False) -> float:
    """The cost of loading or storing one vector along `axis`: dense, shuffled or lane by lane."""
    dense = 2 * cost.OPERATION if store else cost.OPERATION
    if axis is None or width == 1 or (axis not in offset.free and not store):
        return dense
    parts = algebra.linear(offset, axis)
    step = parts[0].value if parts and isinstance(parts[0], Const) else None
    if step == 1:
        return dense
    if step is not None and -1 <= step <= MAX_SHUFFLED_STRIDE and not store:
        return 1.0 + abs(step)
    if step == 2:
        # Two masked stores with AVX-512, and otherwise lanes whose addresses take no arithmetic.
        return 0.75 * width
    return width * (2.0 if store else 1.5)


def load_cycles(loads: Iterable[Load], axis: Var | None, width: int) -> float:
    return sum(access_cycles(load.offset, axis, width) for load in loads)


def per_element(axis: Var | None, width: int) -> float:
    """Vectors per element of `axis`. It exceeds `1 / width` by the unused lanes of the tail."""
    return -(-cost.length(axis) // width) / cost.length(axis) if axis else 1.0
