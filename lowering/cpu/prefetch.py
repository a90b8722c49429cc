"""Software prefetching, for four patterns that the processor's own prefetcher does not foresee.

A `Prefetch` changes no result and cannot fault, so its address needs no guard.

The next tile (`prefetch_next_tile`). A tile that makes several passes over its data, as a softmax
does over a row, misses the cache only in the first, and leaves the memory idle in the others. So
the last pass fetches for the next tile:

    for step < 4 {
      prefetch x[tile * 16 + step * 4 + 16]
      prefetch y[tile * 16 + step * 4 + 16]
      y[tile * 16 + lane4 + step * 4] = x[tile * 16 + lane4 + step * 4] / s[tile]
    }

Indirect rows (`prefetch_indirect_rows`). A gather or a scatter fetches the row of a later id:

    prefetch x[step * 4 + ids[minimum(i + 4, 63)] * 32]
    y[i * 32 + lane4 + step * 4] = exp(x[clamp(ids[i], 10000) * 32 + lane4 + step * 4])

Later terms (`for_later_terms`). A register tile whose rhs is packed as long rows takes only a few
vectors from each, and fetches those of a later row.

The next squares (`of_large_loads`). A transposition reads 16 rows at once, and fetches the next 16.
"""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

from einsmith.frontend.ir import algebra, build, rewrite
from einsmith.frontend.ir.nodes import ZERO, Apply, Const, Expr, Var
from einsmith.lowering import cost
from einsmith.lowering.loop_ir import loops
from einsmith.lowering.loop_ir.loops import (
    Block,
    Buffer,
    For,
    If,
    Lane,
    Load,
    Part,
    Prefetch,
    Statement,
    Store,
    lane_of,
)
from einsmith.lowering.nests import vectors
from einsmith.lowering.nests.nest import Nest
from einsmith.lowering.target import Cpu

_LINE_BYTES = 64
_MIN_PASSES = 1.25
"""A tile makes several passes if it moves more than this many times the bytes of its largest."""
_TERMS_AHEAD = 2
_ROWS_AHEAD = 4


def prefetch_next_tile(body: Block, tile: Var, private: Collection[Buffer], target: Cpu) -> Block:
    """`body` runs once for each `tile`. Its last pass over a large buffer fetches for the next."""
    passes = [statement for statement in body if isinstance(statement, For)]
    last_pass = {
        buffer: statement
        for statement in passes
        for buffer in loops.buffers([statement])
        if buffer not in private and buffer.usual_bytes > target.l3_bytes // 4
    }
    moved = [_bytes_moved([statement], loops.buffers([statement])) for statement in passes]
    several = sum(moved) > _MIN_PASSES * max(moved, default=0)
    # The next tile's data must fit in L2 beside this one's.
    if not several or _bytes_moved(passes, last_pass) > target.l2_bytes // 2:
        return body
    return [
        _fetching_next_tile(statement, [b for b in last_pass if last_pass[b] is statement], tile)
        for statement in body
    ]


def _fetching_next_tile(statement: Statement, buffers: Sequence[Buffer], tile: Var) -> Statement:
    def change(loop: For) -> For:
        places = dict.fromkeys(_next_tile_lines(loop.body, buffers, tile))
        return replace(loop, body=(*(Prefetch(*place) for place in places), *loop.body))

    return loops.in_innermost(statement, change) if buffers else statement


def _next_tile_lines(
    body: Iterable[Statement], buffers: Sequence[Buffer], tile: Var
) -> Iterator[tuple[Buffer, Expr]]:
    for statement in body:
        for access in _accesses(statement):
            first = _line_start(access) if access.buffer in buffers else None
            if first is not None and tile in first.free and not first.reads_memory:
                yield access.buffer, rewrite.substitute(first, {tile: tile + 1})


def _bytes_moved(body: Iterable[Statement], buffers: Collection[Buffer]) -> int:
    """What the vector accesses of `body` load from and store to `buffers`, in all iterations."""
    total = 0
    for statement in body:
        if isinstance(statement, For):
            total += cost.length(statement.index) * _bytes_moved(statement.body, buffers)
        for access in _accesses(statement):
            if access.buffer in buffers and (lane := lane_of(access.offset)):
                total += lane.width * access.buffer.dtype.size
    return total


def prefetch_indirect_rows(statement: Statement, target: Cpu) -> Statement:
    """Adds prefetches wherever a loop over rows holds nothing but one innermost loop."""
    if not isinstance(statement, For | If):
        return statement
    match statement:
        case For(row, (For(_, body) as inner,)) if not any(isinstance(s, For | If) for s in body):
            # The load of a later id is a real one, so it must stay in range.
            later = {row: build.minimum(row + _ROWS_AHEAD, row.extent - 1)}
            places = dict.fromkeys(_indirect_lines(body, row, inner.index, target))
            fetches = (Prefetch(b, rewrite.substitute(first, later)) for b, first in places)
            return replace(statement, body=(replace(inner, body=(*fetches, *body)),))
    return replace(statement, body=tuple(prefetch_indirect_rows(s, target) for s in statement.body))


def _indirect_lines(
    body: Iterable[Statement], row: Var, column: Var, target: Cpu
) -> Iterator[tuple[Buffer, Expr]]:
    """The lines that `body` touches in large buffers, at an id that it loads once for each row."""
    for access in (access for statement in body for access in _accesses(statement)):
        ids = loops.loads(access.offset)
        large = access.buffer.usual_bytes > target.l2_bytes
        one_per_row = all(row in load.free and column not in load.free for load in ids)
        if ids and large and one_per_row and not access.offset.reduces:
            if (first := _line_start(access)) is not None:
                yield access.buffer, rewrite.transform(first, _without_clamp)


def _without_clamp(e: Expr) -> Expr | None:
    return e.args[0] if isinstance(e, Apply) and e.op == "clamp" else None


def distant_term_strides(nest: Nest, columns: int) -> dict[Buffer, int]:
    """The packed buffers whose terms lie more than a tile's `columns` apart, and how far."""
    packed = [load for load in nest.loads if load.buffer.padded and nest.reduced]
    strides = {load.buffer: vectors.stride(load.offset, nest.reduced[-1]) or 0 for load in packed}
    return {buffer: stride for buffer, stride in strides.items() if stride > columns}


def for_later_terms(terms: Iterable[Expr], strides: Mapping[Buffer, int]) -> Block:
    """The prefetches for one step of a register tile, given its `distant_term_strides`."""
    fetches: Block = []
    for load in loops.loads(*terms) if strides else ():
        if load.buffer in strides and (first := _line_start(load)) is not None:
            fetches.append(Prefetch(load.buffer, first + _TERMS_AHEAD * strides[load.buffer]))
    return fetches


def of_large_loads(value: Expr, places: Iterable[Mapping[Var, Expr]], target: Cpu) -> Block:
    """Prefetches what `value` loads at each of `places`, from buffers too large for L2."""
    large = [x for x in loops.loads(value) if x.buffer.usual_bytes > target.l2_bytes]
    lines: dict[tuple[Buffer, Expr], None] = {}
    for place, load in itertools.product(places, large):
        offset = rewrite.substitute(load.offset, place)
        if lane_of(offset) and not offset.reads_memory:
            within: list[Var] = [index for index in offset.free if isinstance(index, Lane | Part)]
            lines[load.buffer, rewrite.substitute(offset, dict.fromkeys(within, ZERO))] = None
    return [Prefetch(*line) for line in lines]


def _line_start(access: Load | Store) -> Expr | None:
    """The offset of lane 0, if `access` is a dense vector that is worth a prefetch.

    Of the vectors that an unrolled body has side by side, only the first in each cache line is.
    """
    lane, line = lane_of(access.offset), _LINE_BYTES // access.buffer.dtype.size
    if lane is None or any(isinstance(index, Part) for index in access.offset.free):
        return None
    slope, first = algebra.linear(access.offset, lane) or (None, access.offset)
    dense = isinstance(slope, Const) and 1 <= slope.value <= 2
    constant = algebra.terms(first).get((), 0)
    return first if dense and constant % line < lane.width else None


def _accesses(statement: Statement) -> list[Load | Store]:
    stores = [statement] if isinstance(statement, Store) else []
    return [*loops.loads(*statement.expressions), *stores]
