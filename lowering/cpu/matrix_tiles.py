"""Runs a contraction of words in matrix registers, which is Intel's AMX.

All rows count as one axis, and so do all columns and all terms, so a convolution is no different
from a matrix product. Both operands are packed, with zeros after their last term:

    for each block of columns and of terms {
      pack the rhs
      for each block of rows {
        pack the lhs
        for each 32 rows, for each 32 columns {
          for each 16 words { load 2 + 2 registers, and multiply them into 4 }
          store the 4 to `sums`
        }
        copy `sums` to the result
      }
    }

The buffers have room for whole registers. Rows and columns past the end hold anything, and give
sums that nothing reads. So no edge needs code of its own, and the registers keep one shape.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from einsmith.frontend.ir import algebra, rewrite
from einsmith.frontend.ir.dtypes import U32
from einsmith.frontend.ir.nodes import ONE, TRUE, ZERO, Expr, Var, age, const, product
from einsmith.lowering import cost
from einsmith.lowering.cpu import pack, summation, words
from einsmith.lowering.cpu.core import Core
from einsmith.lowering.cpu.elementwise import elementwise
from einsmith.lowering.cpu.next_block import NextBlock
from einsmith.lowering.cpu.outer_loop_cost import packing_cycles
from einsmith.lowering.loop_ir import loops
from einsmith.lowering.loop_ir.loops import (
    MATRIX_ROWS,
    Block,
    Buffer,
    Dot,
    Load,
    Matrix,
    Store,
    Word,
)
from einsmith.lowering.nests import vectors
from einsmith.lowering.nests.nest import Nest, Result, block_sizes, in_blocks, upper

_SIDE = MATRIX_ROWS
_PACKED_WORDS = 256
"""The terms in one block, of which 32 rows stay in L1."""
_THIN_DEPTH = 4
"""If each row is used only once, so many times more, as memory is faster in long runs."""
_PACKED_ROWS = 32
_MULTIPLY_CYCLES = 24
"""One instruction takes 16, and its operands come from L2 a little more slowly than that."""
_RESULT_CYCLES = 4
"""For a vector of sums, which is stored, loaded again and added to the result."""
_START_CYCLES = 500
"""For changing the configuration of the registers, and changing it back."""


class _Packed(NamedTuple):
    buffer: Buffer
    start: Callable[[Expr, Expr], Expr]
    """The offset of a term in a register's first row or column, from the numbers of those two."""
    stride: Expr
    next_block: NextBlock | None = None


@dataclass(frozen=True)
class MatrixTiled:
    """One way to run a nest whose term is a `Dot`: the rhs is what varies along `column`."""

    cycles: float
    """For one term."""
    column: Var

    def loops(self, nest: Nest, core: Core) -> Block:
        if self.column not in _term(nest).args[1].free:
            nest = nest.map(lambda e: _swapped(e) if isinstance(e, Dot) else e)
        lhs, rhs = _term(nest).args
        limit = _PACKED_WORDS * (_THIN_DEPTH if _is_thin(_only_in(rhs, lhs, nest)) else 1)
        is_cut = cost.length(nest.reduced[-1]) > limit or len(nest.reduced) == 1
        depth = summation.reduction_blocks(nest, limit, _SIDE if is_cut else 1)
        block = summation.with_scratch_totals(nest, depth, core, lambda n: _batches(n, depth, core))
        return [Matrix("acquire"), *block, Matrix("release")]


def options(nest: Nest) -> Iterator[MatrixTiled]:
    """An option for each operand as the rhs. A mask would not shorten the loops, so it has none."""
    (result,) = nest.results
    if result.guard is not TRUE or result.support is not TRUE:
        return
    terms = cost.points(nest.reduced)
    for lhs, rhs in itertools.permutations(_term(nest).args):
        rows, columns = _only_in(lhs, rhs, nest), _only_in(rhs, lhs, nest)
        if rows and columns:
            m, n = cost.points(rows), cost.points(columns)
            multiplies = math.prod(-(-length // _SIDE) for length in (m, n, terms))
            cycles = (multiplies * _MULTIPLY_CYCLES + _START_CYCLES) / (m * n * terms)
            if not (_is_thin(columns) and _in_place(lhs, rows, nest.reduced)):
                cycles += packing_cycles([lhs], nest, nest.reduced[-1], _SIDE) / n
            cycles += packing_cycles([rhs], nest, columns[-1], _SIDE) / m
            dense = vectors.stride(result.store.offset, columns[-1]) == 1
            cycles += _RESULT_CYCLES * (1 if dense else 2) / _SIDE / min(terms, _PACKED_WORDS)
            yield MatrixTiled(cycles, columns[-1])


def _term(nest: Nest) -> Dot:
    term = nest.results[0].store.value
    assert isinstance(term, Dot)
    return term


def _swapped(term: Dot) -> Expr:
    return loops.dot(term.args[1], term.args[0], (term.types[1], term.types[0]))


def _only_in(operand: Expr, other: Expr, nest: Nest) -> list[Var]:
    return [axis for axis in nest.kept if axis in operand.free and axis not in other.free]


def _is_thin(columns: Sequence[Var]) -> bool:
    return cost.points(columns) <= 2 * _SIDE


def _batches(nest: Nest, depth: dict[Var, int], core: Core) -> Block:
    lhs, rhs = _term(nest).args
    rows, columns = _only_in(lhs, rhs, nest), _only_in(rhs, lhs, nest)
    batch = [axis for axis in nest.kept if axis not in (*rows, *columns)]
    terms = math.prod(depth.get(axis, cost.length(axis)) for axis in nest.reduced)
    sizes = _blocks(columns, core.target.l2_bytes // 2 // (terms * U32.size)) | depth

    def column_block(block: Nest, new: dict[Var, Var]) -> Block:
        own = [axis for axis in block.kept if axis in [new.get(x, x) for x in columns]]
        packing, packed = _packed_rhs(block, own, core)
        others = [axis for axis in block.kept if axis not in own]

        def row_block(part: Nest, axes: dict[Var, Var]) -> Block:
            known = block.results[0].store.offset.free.union(axes.values())
            counter = min(part.results[0].store.offset.free - known, key=age, default=Var("", ONE))
            return _product(part, packed, own, counter, core)

        return packing + in_blocks(block, _blocks(others, _PACKED_ROWS), row_block)

    return loops.loops(batch, in_blocks(nest.without(batch), sizes, column_block))


def _blocks(axes: Sequence[Var], limit: int) -> dict[Var, int]:
    """Several axes seldom make whole registers, and larger blocks then waste a smaller share."""
    if len(axes) > 1 and cost.length(axes[-1]) % _SIDE:
        return block_sizes(axes, max(limit, 8 * _SIDE))
    return block_sizes(axes, limit, 2 * _SIDE)


class _Span(NamedTuple):
    """Some axes as one."""

    position: Expr
    length: Expr
    room: Expr
    """A bound on `length` in every block, rounded up to whole steps."""
    registers: int
    """How many a step takes side by side."""

    @staticmethod
    def of(axes: Sequence[Var], registers: int = 2) -> _Span:
        extents = [axis.extent for axis in axes]
        most = product(map(upper, extents))
        registers = registers if most.bounds[1] > _SIDE else 1
        room = algebra.ceildiv(most, registers * _SIDE) * (registers * _SIDE)
        return _Span(algebra.ravel(axes, extents), product(extents), room, registers)

    def steps(self, name: str) -> Var:
        return Var(name, algebra.ceildiv(self.length, self.registers * _SIDE))

    def padding(self) -> Var:
        """Numbers the places from `length` to the end of the last step."""
        return Var("padding", -self.length % (self.registers * _SIDE))


def _copy(axes: Sequence[Var], store: Store, core: Core) -> Block:
    if any(axis.extent.bounds[1] <= 0 for axis in axes):
        return []
    return elementwise(Nest(tuple(axes), (), (Result(store),)).narrowed({})[0], core)


def _packed_rhs(nest: Nest, axes: Sequence[Var], core: Core) -> tuple[Block, _Packed]:
    """With one axis of columns each register is contiguous. With several, each term is."""
    columns, terms = _Span.of(axes), _Span.of(nest.reduced, 1)
    value, pitch = _term(nest).args[1], pack.odd_lines(columns.room, U32)
    buffer = core.scratch("panels", U32, pitch * terms.room)
    panel, column = (
        Var("panel", algebra.ceildiv(columns.length, _SIDE)),
        Var("column", const(_SIDE)),
    )
    if len(axes) == 1:
        packed = _Packed(buffer, lambda n, k: (n * terms.room + k) * _SIDE, const(_SIDE))
        index = panel.value * _SIDE + column
        value = rewrite.substitute(value, {axes[0]: index})
        value = vectors.guard_loads(value, index < columns.length)
        store = Store(buffer, packed.start(panel.value, terms.position) + column, value)
        block = _copy([panel, *nest.reduced, column], store, core)
    else:
        packed = _Packed(buffer, lambda n, k: k * pitch + n * _SIDE, pitch)
        store = Store(buffer, terms.position * pitch + columns.position, value)
        block = _copy([*nest.reduced, *axes], store, core)
    padding = terms.padding()
    offset = packed.start(panel.value, terms.length + padding.value) + column
    block += _copy([panel, padding, column], Store(buffer, offset, const(0, U32)), core)
    return block, packed._replace(next_block=_next_block(nest, 1, axes, core))


def _in_place(lhs: Expr, rows: Sequence[Var], terms: Sequence[Var]) -> _Packed | None:
    """`lhs` where it lies, if that is a matrix of whole registers, with no room to read past it."""
    if not isinstance(lhs, Word) or not isinstance(load := lhs.value, Load):
        return None
    if load.guard is not TRUE or len(rows) != 1 or len(terms) != 1:
        return None
    (row,), (term,), parts = rows, terms, lhs.part.count
    first = rewrite.substitute(load.offset, dict.fromkeys((row, term, lhs.part), ZERO))
    stride = rewrite.substitute(load.offset, {row: ONE, term: ZERO, lhs.part: ZERO}) - first
    dense = load.offset is first + row * stride + term * parts + lhs.part
    height = _Span.of(rows).registers * _SIDE
    if dense and words.is_multiple(row.extent, height) and words.is_multiple(term.extent, _SIDE):
        return _Packed(load.buffer, lambda m, k: first + m * _SIDE * stride + k * parts, stride)
    return None


def _packed_lhs(nest: Nest, axes: Sequence[Var], core: Core) -> tuple[Block, _Packed]:
    rows, terms = _Span.of(axes), _Span.of(nest.reduced, 1)
    pitch, padding = pack.odd_lines(terms.room, U32), terms.padding()
    buffer = core.scratch("rows", U32, rows.room * pitch)
    start = rows.position * pitch
    store = Store(buffer, start + terms.position, _term(nest).args[0])
    zeros = Store(buffer, start + terms.length + padding.value, const(0, U32))
    block = _copy([*axes, *nest.reduced], store, core) + _copy([*axes, padding], zeros, core)
    ahead = _next_block(nest, 0, axes, core)
    return block, _Packed(buffer, lambda m, k: m * _SIDE * pitch + k, pitch, ahead)


def _next_block(nest: Nest, side: int, axes: Sequence[Var], core: Core) -> NextBlock | None:
    return NextBlock.of(nest, [_term(nest).args[side]], axes[0], core) if len(axes) == 1 else None


def _product(
    nest: Nest, rhs: _Packed, column_axes: Sequence[Var], row_block: Var, core: Core
) -> Block:
    """One block of rows, by the block of the rhs that is packed."""
    term, row_axes = _term(nest), [axis for axis in nest.kept if axis not in column_axes]
    rows, columns, terms = _Span.of(row_axes), _Span.of(column_axes), _Span.of(nest.reduced, 1)
    # Rows that are used again are better packed, as in place they may evict each other.
    direct = _in_place(term.args[0], row_axes, nest.reduced) if _is_thin(column_axes) else None
    packing, lhs = ([], direct) if direct else _packed_lhs(nest, row_axes, core)
    pitch = pack.odd_lines(columns.room, U32)
    sums = core.scratch("sums", term.dtype, rows.room * pitch)
    down, across, step = rows.steps("rows"), columns.steps("columns"), terms.steps("step")

    def load(register: int, operand: _Packed, number: Expr) -> Matrix:
        offset = operand.start(number, step.value * _SIDE)
        return Matrix("load", (register,), operand.buffer, offset, operand.stride)

    # Registers 0 to 3 hold the sums, 4 and 5 the lhs, and 6 and 7 the rhs. Each is loaded just
    # before its first use, as a load must wait for the last use in the step before.
    clear: Block = []
    multiply: Block = []
    store: Block = []
    for i, j in itertools.product(range(rows.registers), range(columns.registers)):
        m, n, total = (
            down.value * rows.registers + i,
            across.value * columns.registers + j,
            2 * i + j,
        )
        multiply += [load(4 + i, lhs, m)] * (j == 0) + [load(6 + j, rhs, n)] * (i == 0)
        multiply.append(Matrix("multiply", (total, 4 + i, 6 + j), types=term.types))
        clear.append(Matrix("zero", (total,)))
        store.append(Matrix("store", (total,), sums, (m * pitch + n) * _SIDE, pitch))
    # The blocks of rows share the fetching of the next rhs, as they share this one.
    for operand, around in ((lhs, []), (rhs, [row_block])):
        if operand.next_block:
            multiply += operand.next_block.lines([*around, down, across, step])
    tiles = loops.loops([down, across], [*clear, *loops.loop(step, multiply), *store])
    value = loops.load(sums, rows.position * pitch + columns.position)
    return packing + tiles + _copy(nest.kept, replace(nest.results[0].store, value=value), core)
