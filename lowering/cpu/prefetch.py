"""Software prefetching, for five patterns that the processor's own prefetcher does not foresee.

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

Later steps (`prefetch_later_steps`). A step of a scan over a tile takes a short run from each
array, far from that of the step before, and the next step must wait for it. It fetches a later run:

    for t < 256 {
      for step < 2 {
        prefetch x[t * 1024 + step * 16 + 4096]
        h[lane16 + step * 16] = h[lane16 + step * 16] * x[t * 1024 + lane16 + step * 16]
      }
    }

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
from einsmith.lowering.loop_ir import traverse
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
_STEPS_AHEAD = 4
_MAX_RUN_BYTES = 2048
"""Along a longer run, the processor's own prefetcher has time to start."""
_MAX_GATHERED_BYTES = 512
"""A row up to this long is fetched whole, if a step gathers from it."""


def prefetch_next_tile(body: Block, tile: Var, private: Collection[Buffer], target: Cpu) -> Block:
    """`body` runs once for each `tile`. Its last pass over a large buffer fetches for the next."""
    passes = [statement for statement in body if isinstance(statement, For)]
    last_pass = {
        buffer: statement
        for statement in passes
        for buffer in traverse.buffers([statement])
        if buffer not in private and buffer.usual_bytes > target.l3_bytes // 4
    }
    moved = [_bytes_moved([statement], traverse.buffers([statement])) for statement in passes]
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

    return traverse.in_innermost(statement, change) if buffers else statement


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
        ids = traverse.loads(access.offset)
        large = access.buffer.usual_bytes > target.l2_bytes
        one_per_row = all(row in load.free and column not in load.free for load in ids)
        if ids and large and one_per_row and not access.offset.reduces:
            if (first := _line_start(access)) is not None:
                yield access.buffer, rewrite.transform(first, _without_clamp)


def _without_clamp(e: Expr) -> Expr | None:
    return e.args[0] if isinstance(e, Apply) and e.op == "clamp" else None


def prefetch_later_steps(scan: For, private: Collection[Buffer], target: Cpu) -> For:
    """Adds prefetches to the loop of a scan that has no other scan inside."""
    step = scan.index
    later = {step: step + (-_STEPS_AHEAD if scan.reverse else _STEPS_AHEAD)}
    fetched: set[tuple[Buffer, Expr]] = set()

    def is_far(access: Load | Store, inner: Sequence[Var]) -> bool:
        buffer = access.buffer
        if buffer in private or buffer.usual_bytes <= target.l2_bytes // 2:
            return False
        jump = abs(vectors.stride(access.offset, step) or 0) * buffer.dtype.size
        run = _run(access.offset, inner) * buffer.dtype.size
        return jump >= _LINE_BYTES and run <= _MAX_RUN_BYTES

    def fetches(places: Iterable[tuple[Buffer, Expr]]) -> Iterator[Prefetch]:
        for buffer, first in places:
            # A run that another load takes a step sooner, or a few elements along, is on its way.
            terms = algebra.terms(first)
            jump = vectors.stride(first, step) or 1
            within = (terms.get((), 0) + jump // 2) % abs(jump) - abs(jump) // 2
            line = _LINE_BYTES // buffer.dtype.size
            key = buffer, first - terms.get((), 0) + (within + line // 4) // line
            if key not in fetched:
                fetched.add(key)
                yield Prefetch(buffer, rewrite.substitute(first, later))

    def block(body: Iterable[Statement], inner: tuple[Var, ...]) -> Iterator[Statement]:
        for statement in body:
            if isinstance(statement, For):
                around = (*inner, statement.index)
                far = (a for s in statement.body for a in _accesses(s) if is_far(a, around))
                yield from fetches(p for a in far for p in _gathered_row(a, statement.index))
                yield replace(statement, body=tuple(block(statement.body, around)))
            else:
                far = (access for access in _accesses(statement) if is_far(access, inner))
                yield from fetches(place for access in far for place in _own_line(access))
                yield statement

    return replace(scan, body=tuple(block(scan.body, ())))


def _run(offset: Expr, indices: Iterable[Var]) -> int:
    """How many adjacent elements `offset` covers, with its lanes and the loops over `indices`."""
    lanes = [index for index in offset.free if isinstance(index, Lane)]
    strides = {index: abs(vectors.stride(offset, index) or 0) for index in (*lanes, *indices)}
    run = 1
    for index in sorted(strides, key=strides.__getitem__):
        if 0 < strides[index] <= max(run, _LINE_BYTES):
            run += strides[index] * (cost.length(index) - 1)
    return run


def _own_line(access: Load | Store) -> Iterator[tuple[Buffer, Expr]]:
    offset, lane = access.offset, lane_of(access.offset)
    if offset.reads_memory or offset.reduces or any(isinstance(i, Part) for i in offset.free):
        return
    if lane is None or vectors.stride(offset, lane) in (1, 2):
        yield access.buffer, rewrite.substitute(offset, {lane: ZERO} if lane else {})


def _gathered_row(access: Load | Store, column: Var) -> Iterator[tuple[Buffer, Expr]]:
    """The lines of the short row in which `access` has a subscript from data, at every `column`."""
    data = [atom for atoms in algebra.terms(access.offset) for atom in atoms if atom.reads_memory]
    if len(data) == 1:
        (low, high), size = data[0].bounds, access.buffer.dtype.size
        start = access.offset - data[0]
        is_fixed = not (start.reads_memory or lane_of(start) or column in start.free)
        if is_fixed and (high - low) * size < _MAX_GATHERED_BYTES:
            for offset in range(low, high + 1, _LINE_BYTES // size):
                yield access.buffer, start + offset


def distant_term_strides(nest: Nest, columns: int) -> dict[Buffer, int]:
    """The packed buffers whose terms lie more than a tile's `columns` apart, and how far."""
    packed = [load for load in nest.loads if load.buffer.padded and nest.reduced]
    strides = {load.buffer: vectors.stride(load.offset, nest.reduced[-1]) or 0 for load in packed}
    return {buffer: stride for buffer, stride in strides.items() if stride > columns}


def for_later_terms(terms: Iterable[Expr], strides: Mapping[Buffer, int]) -> Block:
    """The prefetches for one step of a register tile, given its `distant_term_strides`."""
    fetches: Block = []
    for load in traverse.loads(*terms) if strides else ():
        if load.buffer in strides and (first := _line_start(load)) is not None:
            fetches.append(Prefetch(load.buffer, first + _TERMS_AHEAD * strides[load.buffer]))
    return fetches


def of_large_loads(value: Expr, places: Iterable[Mapping[Var, Expr]], target: Cpu) -> Block:
    """Prefetches what `value` loads at each of `places`, from buffers too large for L2."""
    large = [x for x in traverse.loads(value) if x.buffer.usual_bytes > target.l2_bytes]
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
    return [*traverse.loads(*statement.expressions), *stores]
