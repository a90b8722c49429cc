"""Fetches what the processor's own prefetcher does not foresee.

A tile that makes several passes asks for all its data in the first, and leaves the memory idle, so
it fetches for the next tile. A register tile fetches the terms that lie in other packed rows,
and a gather or a scatter the rows that its next subscripts name.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

from einsmith.frontend.ir import algebra, build, rewrite
from einsmith.frontend.ir.nodes import Apply, Const, Expr, Var
from einsmith.lowering import cost
from einsmith.lowering.loop_ir import loops
from einsmith.lowering.loop_ir.loops import (
    Block,
    Buffer,
    For,
    If,
    Load,
    Prefetch,
    Statement,
    Store,
    lane_of,
)
from einsmith.lowering.nests import vectors
from einsmith.lowering.nests.nest import Nest
from einsmith.lowering.target import Cpu

_LINE = 64
_SEVERAL = 1.25
_TERMS_AHEAD = 2
_ROWS_AHEAD = 4


def with_prefetches(body: Block, tile: Var, private: Collection[Buffer], target: Cpu) -> Block:
    """`body` runs once for each `tile`. Its last pass over a buffer fetches for the next."""
    passes = [statement for statement in body if isinstance(statement, For)]
    last = {
        buffer: statement
        for statement in passes
        for buffer in loops.buffers([statement])
        if buffer not in private and buffer.usual_bytes > target.l3_bytes // 4
    }
    work = [_bytes_moved([statement], loops.buffers([statement])) for statement in passes]
    several = sum(work) > _SEVERAL * max(work, default=0)
    if not several or _bytes_moved(passes, last) > target.l2_bytes // 2:
        return body
    return [_fetching(s, [b for b, own in last.items() if own is s], tile) for s in body]


def far_terms(nest: Nest, columns: int) -> dict[Buffer, int]:
    """The packed buffers whose terms lie more than `columns` apart, and how far."""
    packed = [x for x in nest.loads if x.buffer.padded and nest.reduced]
    strides = {x.buffer: vectors.stride(x.offset, nest.reduced[-1]) or 0 for x in packed}
    return {buffer: stride for buffer, stride in strides.items() if stride > columns}


def later_terms(values: Iterable[Expr], strides: Mapping[Buffer, int]) -> Block:
    fetches: Block = []
    for x in loops.loads(*values) if strides else ():
        if x.buffer in strides and (first := _line_start(x)) is not None:
            fetches.append(Prefetch(x.buffer, first + _TERMS_AHEAD * strides[x.buffer]))
    return fetches


def with_later_rows(statement: Statement, target: Cpu) -> Statement:
    if not isinstance(statement, For | If):
        return statement
    match statement:
        case For(row, (For(_, body) as along,)) if not any(isinstance(s, For | If) for s in body):
            later = {row: build.minimum(row + _ROWS_AHEAD, row.extent - 1)}
            places = dict.fromkeys(_named_lines(body, row, along.index, target))
            fetches = (Prefetch(b, rewrite.substitute(first, later)) for b, first in places)
            return replace(statement, body=(replace(along, body=(*fetches, *body)),))
    return replace(statement, body=tuple(with_later_rows(s, target) for s in statement.body))


def _named_lines(
    body: Iterable[Statement], row: Var, along: Var, target: Cpu
) -> Iterator[tuple[Buffer, Expr]]:
    """What `body` touches of large buffers, in rows that data name. A fetch needs no clamp."""
    for access in (access for statement in body for access in _accesses(statement)):
        names = loops.loads(access.offset)
        large = access.buffer.usual_bytes > target.l2_bytes
        plain = all(row in x.free and along not in x.free for x in names)
        if names and large and plain and not access.offset.reduces:
            if (first := _line_start(access)) is not None:
                first = rewrite.transform(
                    first, lambda e: e.args[0] if isinstance(e, Apply) and e.op == "clamp" else None
                )
                yield access.buffer, first


def _line_start(access: Load | Store) -> Expr | None:
    """The offset of lane 0, for one in each cache line of the vectors that lie side by side."""
    lane, line = lane_of(access.offset), _LINE // access.buffer.dtype.size
    if lane is None:
        return None
    slope, first = algebra.linear(access.offset, lane) or (None, access.offset)
    dense = isinstance(slope, Const) and 1 <= slope.value <= 2
    return first if dense and algebra.terms(first).get((), 0) % line < lane.width else None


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
    def change(loop: For) -> For:
        fetches = dict.fromkeys(_next_lines(loop.body, buffers, tile))
        return replace(loop, body=(*(Prefetch(*place) for place in fetches), *loop.body))

    return loops.in_innermost(statement, change) if buffers else statement


def _next_lines(
    body: Iterable[Statement], buffers: Sequence[Buffer], tile: Var
) -> Iterator[tuple[Buffer, Expr]]:
    for statement in body:
        for access in _accesses(statement):
            first = _line_start(access) if access.buffer in buffers else None
            if first is not None and tile in first.free and not first.reads_memory:
                yield access.buffer, rewrite.substitute(first, {tile: tile + 1})
