"""Loops in steps of whole vectors, with masked tails, and what their memory accesses cost."""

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


class Place(NamedTuple):
    """A value for an axis, and the condition that it is within the axis."""

    at: Expr
    inside: Expr = TRUE


def sweep(extent: Expr, lane: Lane, count: int, body: Callable[[Sequence[Place]], Block]) -> Block:
    """Cover `extent` with up to `count` vectors at a time. The first lane is always inside."""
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


def rows(extent: Expr, count: int, body: Callable[[Sequence[Place]], Block]) -> Block:
    """Cover `extent` with up to `count` rows at a time. Rows past the end repeat the last."""
    if count == 1 or isinstance(extent, Const):
        return sweep(extent, Lane(1), count, body)
    step = Var("rows", algebra.ceildiv(extent, count))
    first, *others = (step.value * count + n for n in range(count))
    places = [Place(build.minimum(row, extent - 1), row < extent) for row in others]
    return loops.loop(step, body([Place(first), *places]))


def guard_loads(root: Expr, mask: Expr) -> Expr:
    if mask is TRUE:
        return root
    lanes = {index for index in mask.free if isinstance(index, Lane)} or mask.free

    def rule(e: Expr) -> Expr | None:
        if isinstance(e, Load) and not e.buffer.padded and not lanes.isdisjoint(e.offset.free):
            return loops.load(e.buffer, e.offset, build.all_of([mask, e.guard]))
        if isinstance(e, Reduce) and not lanes.isdisjoint(e.free):
            return build.reduce(e.reducer, e.axes, e.body, build.all_of([mask, e.guard]))
        return None

    return rewrite.transform(root, rule)


def width_for(axis: Var | None, most: int) -> int:
    return min(most, 1 << (axis.bound.bounds[1] - 1).bit_length()) if axis else 1


def stride(offset: Expr, axis: Var) -> int | None:
    """How far `offset` moves for a step along `axis`, if that is regular."""
    parts = algebra.linear(offset, axis)
    return None if parts is None or parts[0].reads_memory else rewrite.hint(parts[0])


def reach(axis: Var, accesses: Iterable[Load | Store], private: Collection[Buffer] = ()) -> float:
    """How far a step along `axis` moves in memory, above all in what is not `private`."""
    total = 0.0
    for access in accesses:
        step = stride(access.offset, axis)
        weight = 0.25 if access.buffer in private else 1
        total += weight * math.log2(1 + (1 << 12 if step is None else abs(step)))
    return total


def by_reach(
    axes: Iterable[Var], accesses: Sequence[Load | Store], private: Collection[Buffer] = ()
) -> list[Var]:
    """An order for loops: long strides outside, and ragged axes inside."""
    return sorted(axes, key=lambda a: math.inf if a.is_ragged else -reach(a, accesses, private))


def access_cycles(offset: Expr, axis: Var | None, width: int, store: bool = False) -> float:
    """For one vector along `axis`."""
    if axis is None or width == 1 or (axis not in offset.free and not store):
        return 2 * cost.OPERATION if store else cost.OPERATION
    parts = algebra.linear(offset, axis)
    step = parts[0].value if parts and isinstance(parts[0], Const) else None
    if step == 1:
        return 2 * cost.OPERATION if store else cost.OPERATION
    if step is not None and -1 <= step <= MAX_SHUFFLED_STRIDE and not store:
        return 1.0 + abs(step)
    return width * (2.0 if store else 1.5)


def load_cycles(loads: Iterable[Load], axis: Var | None, width: int) -> float:
    return sum(access_cycles(load.offset, axis, width) for load in loads)


def per_element(axis: Var | None, width: int) -> float:
    """The vectors for one element of `axis`, counting the unused lanes of the last."""
    return -(-cost.length(axis) // width) / cost.length(axis) if axis else 1.0
