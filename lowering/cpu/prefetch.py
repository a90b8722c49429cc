"""Fetches the next tile while this one is computed.

A tile that makes several passes asks for all its data in the first, and leaves the memory idle.
The processor's own prefetcher does not look that far ahead.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace

from einsmith.frontend import algebra, rewrite
from einsmith.frontend.nodes import Const, Expr, Var
from einsmith.lowering import cost, loops
from einsmith.lowering.loops import Block, Buffer, For, Load, Prefetch, Statement, Store, lane_of
from einsmith.lowering.target import Cpu

_LINE = 64
_SEVERAL = 1.25


def with_prefetches(body: Block, tile: Var, private: Collection[Buffer], target: Cpu) -> Block:
    """`body` runs once for each `tile`. Its last pass over a buffer fetches for the next."""
    passes = [statement for statement in body if isinstance(statement, For)]
    last = {
        buffer: statement
        for statement in passes
        for buffer in loops.buffers([statement])
        if buffer not in private
        and rewrite.hint(buffer.size) * buffer.dtype.size > target.l3_bytes // 4
    }
    work = [_bytes_moved([statement], loops.buffers([statement])) for statement in passes]
    several = sum(work) > _SEVERAL * max(work, default=0)
    if not several or _bytes_moved(passes, last) > target.l2_bytes // 2:
        return body
    return [_fetching(s, [b for b, own in last.items() if own is s], tile) for s in body]


def _bytes_moved(body: Iterable[Statement], buffers: Collection[Buffer]) -> int:
    total = 0
    for statement in body:
        if isinstance(statement, For):
            total += cost.length(statement.index) * _bytes_moved(statement.body, buffers)
        for access in _accesses(statement):
            if access.buffer in buffers and (lane := lane_of(access.offset)):
                total += lane.width * access.buffer.dtype.size
    return total


def _accesses(statement: Statement) -> list[Load | Store]:
    stores = [statement] if isinstance(statement, Store) else []
    return [*loops.loads(*statement.expressions), *stores]


def _fetching(statement: Statement, buffers: Sequence[Buffer], tile: Var) -> Statement:
    if not buffers or not isinstance(statement, For):
        return statement
    if any(isinstance(inner, For) for inner in statement.body):
        return replace(statement, body=tuple(_fetching(s, buffers, tile) for s in statement.body))
    fetches = dict.fromkeys(_next_lines(statement.body, buffers, tile))
    return replace(statement, body=(*(Prefetch(*place) for place in fetches), *statement.body))


def _next_lines(
    body: Iterable[Statement], buffers: Sequence[Buffer], tile: Var
) -> Iterator[tuple[Buffer, Expr]]:
    for statement in body:
        for access in _accesses(statement):
            offset, lane = access.offset, lane_of(access.offset)
            if (
                access.buffer in buffers
                and lane
                and tile in offset.free
                and not offset.reads_memory
            ):
                slope, first = algebra.linear(offset, lane) or (None, offset)
                line = _LINE // access.buffer.dtype.size
                if (
                    isinstance(slope, Const)
                    and 1 <= slope.value <= 2
                    and algebra.terms(first).get((), 0) % line < lane.width
                ):
                    yield access.buffer, rewrite.substitute(first, {tile: tile + 1})
