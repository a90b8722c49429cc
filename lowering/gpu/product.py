"""Lowers a stage that reuses two operands to a kernel, tiled like a matrix product.

A thread block computes one tile of 64 or 128 rows and columns. It takes the terms a few at a time,
from `panels` in shared memory into the accumulators of `tiles`, in a software pipeline:

    fetch and commit terms 0; barrier
    for each turn:
        fetch terms turn + 1          global memory to registers
        step over terms turn          slot turn % 2 to accumulators
        commit terms turn + 1         registers to the other slot
        barrier
    apply the epilogue, and store

If the tiles are too few to fill the GPU, or the sum is very long, the terms are split into parts
(split-K). The kernel then stores a partial result for each part, and a second stage combines them.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from einsmith.frontend.ir import algebra, build, rewrite
from einsmith.frontend.ir import program as ir
from einsmith.frontend.ir.dtypes import BF16, F16, F32, DType
from einsmith.frontend.ir.nodes import (
    ONE,
    TRUE,
    ZERO,
    Apply,
    Expr,
    Reduce,
    Tensor,
    Var,
    product,
)
from einsmith.lowering import cost
from einsmith.lowering.contraction import Contraction
from einsmith.lowering.gpu.panels import Panel, TileRange
from einsmith.lowering.gpu.reuse import Reuse
from einsmith.lowering.gpu.thread_block import ThreadBlock, power_of_two_below
from einsmith.lowering.gpu.tiles import THREADS, LaneTile, MatrixTile
from einsmith.lowering.loop_ir import loops
from einsmith.lowering.loop_ir.loops import BARRIER, Block, Kernel, Lane, Store
from einsmith.lowering.nests import vectors
from einsmith.lowering.nests.from_stage import Sink
from einsmith.lowering.nests.nest import Result, operands
from einsmith.lowering.nests.storage import View, with_loads
from einsmith.lowering.target import Gpu

_MIN_TERMS_PER_PART, _MAX_TERMS_PER_PART = 256, 16384
"""The maximum bounds the chain of additions in `f32`, and so its rounding error."""
_MATRIX_DEPTH = 32
"""The terms in a slot, for matrix units."""
_PANEL_BYTES = 32 << 10
"""The shared memory to aim for, in all panels together."""


@dataclass(frozen=True)
class _TileShape:
    height: int
    width: int
    depth: int
    """How many terms one turn of the pipeline takes."""
    turns_per_part: int | None
    """None if the terms are not split."""


class Product:
    def __init__(
        self, reuse: Reuse, views: Mapping[Tensor, View], target: Gpu, result: DType
    ) -> None:
        """`result` is the type of the program's first output."""
        self.reuse, self.views, self.target = reuse, views, target
        self.tensor_reduction = _reduction(reuse.stage.value)
        # The same, with loads from buffers in place of reads of tensors.
        self.reduction = e = _reduction(with_loads(self.tensor_reduction, views))
        # Each of these subexpressions gets a panel. A plain product has one on each side.
        self.lhs = operands([e.body], e.axes, e.free | set(e.axes), reuse.columns)
        self.rhs = operands([e.body], e.axes, reuse.columns, reuse.rows)
        conditions = build.conjuncts(e.guard)
        self.term_guard = build.all_of(c for c in conditions if not c.free.isdisjoint(e.axes))
        self.result_guard = build.all_of(c for c in conditions if c.free.isdisjoint(e.axes))
        contraction = Contraction.of(e)
        self.is_plain = (
            contraction is not None
            and set(contraction.operands) == {*self.lhs, *self.rhs}
            and self.term_guard is TRUE
        )
        self.matrix_dtype = self._matrix_dtype(result)
        self.shape = self._tile_shape()

    def _matrix_dtype(self, result: DType) -> DType | None:
        """The 16-bit type for matrix units to multiply in, if they can be used.

        One operand must have that type. The other is rounded to it only if the result will be.
        """
        if not (self.target.matrix_units and self.is_plain and self.reduction.dtype is F32):
            return None
        for half in (F16, BF16):
            exact = [_is_exactly(e, half) for e in (*self.lhs, *self.rhs)]
            if all(exact) or (any(exact) and result is half):
                return half
        return None

    def _tile_shape(self) -> _TileShape:
        e, processors = self.reduction, self.target.processors
        rows, columns = cost.points(self.reuse.rows), cost.points(self.reuse.columns)
        batch, terms = cost.points(self.reuse.batch), cost.points(e.axes)

        def tiles(height: int, width: int) -> int:
            return batch * _ceildiv(rows, height) * _ceildiv(columns, width)

        height, width = _tile_side(rows), _tile_side(columns)
        tasks = tiles(height, width) * max(1, terms // (4 * _MIN_TERMS_PER_PART))
        # Small tiles make more tasks, and leave registers for a larger body or wider elements.
        if tasks < processors or not self.is_plain or e.dtype.size > 4:
            height = width = 64
        depth = self._depth(height, width)
        parts = min(2 * processors // tiles(height, width), terms // _MIN_TERMS_PER_PART)
        parts = max(parts, _ceildiv(terms, _MAX_TERMS_PER_PART))
        # Positions cannot be combined without the values at them.
        if parts == 1 or e.reducer.positional:
            return _TileShape(height, width, depth, None)
        return _TileShape(height, width, depth, _ceildiv(terms, depth * parts))

    def _depth(self, height: int, width: int) -> int:
        if self.matrix_dtype:
            return _MATRIX_DEPTH
        bytes_per_term = height * sum(e.dtype.size for e in self.lhs)
        bytes_per_term += width * sum(e.dtype.size for e in self.rhs)
        fitting = power_of_two_below(_PANEL_BYTES / 2 / bytes_per_term)
        return min(8 if height == width == 128 else 16, max(4, fitting))

    @property
    def _turns(self) -> Expr:
        """In all parts together."""
        terms = _count(self.reduction.axes)
        return build.maximum(algebra.ceildiv(terms, self.shape.depth), 1)

    @property
    def _parts(self) -> Expr:
        per_part = self.shape.turns_per_part
        return algebra.ceildiv(self._turns, per_part) if per_part else ONE

    def split(self) -> tuple[Tensor, ir.Define] | None:
        """If the terms are split: the tensor of partial results, and the stage that joins them."""
        if self._parts is ONE:
            return None
        stage, e, part = self.reuse.stage, self.tensor_reduction, Var("part", self._parts)
        shape = (part.extent, *stage.tensor.shape)
        partial = Tensor(f"{stage.tensor.name}.partial", e.dtype, shape)
        element = build.read(partial, [axis.value for axis in (part, *stage.axes)])
        total = build.reduce(e.reducer, [part], element)
        return partial, replace(stage, value=rewrite.replace(stage.value, {e: total}))

    def kernel(self, sink: Sink) -> Kernel:
        """`sink` is for the tensor that `split` gives, if it gives one."""
        reuse, shape, thread_block = self.reuse, self.shape, ThreadBlock(self.target, THREADS)
        row_tiles = algebra.ceildiv(_count(reuse.rows), shape.height)
        column_tiles = algebra.ceildiv(_count(reuse.columns), shape.width)
        grid = [self._parts, *(axis.extent for axis in reuse.batch), row_tiles, column_tiles]
        task = Var("task", product(grid))
        part, *batch, row_tile, column_tile = algebra.unravel(task.value, grid)
        store = self._store(sink, part)
        rows, columns, terms = self._ranges(row_tile, column_tile, store)

        def in_batch(e: Expr) -> Expr:
            return rewrite.substitute(e, dict(zip(reuse.batch, batch)))

        def panel(operand: Expr, side: TileRange) -> Panel:
            value = build.cast(in_batch(operand), self.matrix_dtype or operand.dtype)
            return Panel(value, side, terms, thread_block, may_transpose=bool(self.matrix_dtype))

        lhs = [panel(operand, rows) for operand in self.lhs]
        rhs = [panel(operand, columns) for operand in self.rhs]
        tile: LaneTile | MatrixTile
        if self.matrix_dtype:
            tile = MatrixTile(lhs[0], rhs[0], thread_block)
        else:
            # Zeros from the panels add empty to a plain product, but may to another body.
            pad_terms = self.is_plain or terms.count % shape.depth is ZERO
            tile = LaneTile(self._term(store).map(in_batch), lhs, rhs, thread_block, pad_terms)
        body = tile.start() + self._pipeline(tile, [*lhs, *rhs], terms, part)
        for fragment in tile.fragments():
            row, row_inside = rows.at(fragment.row, Lane(1))
            column, column_inside = columns.at(fragment.column, fragment.lane)
            finished = self._with_total(store, fragment.value).map(in_batch)
            body.append(_at(finished, row | column, row_inside & column_inside))
        all_registers = shape.height == shape.width == 128 and not self.matrix_dtype
        return replace(thread_block.launch(task, body), all_registers=all_registers)

    def _ranges(
        self, row_tile: Expr, column_tile: Expr, store: Store
    ) -> tuple[TileRange, TileRange, TileRange]:
        """The rows, columns and first terms of a tile, each with its shortest strides last."""
        shape, e = self.shape, self.reduction
        lhs, rhs = loops.loads(*self.lhs), loops.loads(*self.rhs)
        row_axes = vectors.in_loop_order(self.reuse.rows, lhs)
        rows = TileRange(row_axes, row_tile * shape.height, shape.height)
        column_axes = vectors.in_loop_order(self.reuse.columns, [*rhs, store])
        columns = TileRange(column_axes, column_tile * shape.width, shape.width)
        # The first of equal terms wins an `argmax`, so its terms keep their order.
        term_axes = e.axes if e.reducer.positional else vectors.in_loop_order(e.axes, [*lhs, *rhs])
        return rows, columns, TileRange(term_axes, ZERO, shape.depth)

    def _store(self, sink: Sink, part: Expr) -> Store:
        """The store of one result. Its value still holds the reduction."""
        stage = self.reuse.stage
        indices = [axis.value for axis in stage.axes]
        if self._parts is not ONE:
            return Store(sink.view.buffer, sink.view.offset([part, *indices]), self.reduction)
        value = with_loads(stage.value, self.views)
        return Store(sink.view.buffer, sink.view.offset(indices), value, overwrite=sink.overwrite)

    def _term(self, store: Store) -> Result:
        e = self.reduction
        position = algebra.ravel(e.axes, (axis.extent for axis in e.axes))
        return Result(Store(store.buffer, ZERO, e.body), e.reducer, self.term_guard, position)

    def _with_total(self, store: Store, total: Expr) -> Store:
        """`store`, with the accumulated `total` in place of the reduction."""
        e = self.reduction
        empty = e.reducer.empty(e.body.dtype)
        total = build.select(self.result_guard, build.cast(total, e.dtype), empty)
        return replace(store, value=rewrite.replace(store.value, {e: total}))

    def _pipeline(
        self, tile: LaneTile | MatrixTile, panels: Sequence[Panel], terms: TileRange, part: Expr
    ) -> Block:
        """The loop over the terms of one `part`."""
        total, per_part = self._turns, self.shape.turns_per_part or 0
        start = part * per_part
        count = total if self._parts is ONE else build.minimum(total - start, per_part)
        turn = Var("turn", count)

        def terms_of(number: Expr) -> TileRange:
            return replace(terms, origin=build.minimum(start + number, total - 1) * terms.size)

        def fetch(number: Expr) -> Block:
            return [s for panel in panels for s in panel.fetch(terms_of(number))]

        def commit(number: Expr) -> Block:
            return [s for panel in panels for s in panel.commit(number % 2)]

        next_turn = turn.value + 1
        body = [
            *loops.when(next_turn < count, fetch(next_turn)),
            *tile.step(turn.value % 2, terms_of(turn.value)),
            *loops.when(next_turn < count, commit(next_turn)),
            BARRIER,
        ]
        return [*fetch(ZERO), *commit(ZERO), BARRIER, *loops.loop(turn, body)]


def _tile_side(count: int) -> int:
    """128, unless that pads `count` rows or columns by over an eighth more than 64 does."""
    return 128 if -count % 128 <= -count % 64 + count // 8 else 64


def _ceildiv(a: int, b: int) -> int:
    return -(-a // b)


def _count(axes: Sequence[Var]) -> Expr:
    return product(axis.extent for axis in axes)


def _reduction(root: Expr) -> Reduce:
    return next(e for e in rewrite.walk(root) if isinstance(e, Reduce))


def _is_exactly(e: Expr, half: DType) -> bool:
    """Whether `e` only moves or selects values of type `half`."""
    match e:
        case Apply("cast", (inner,)):
            return inner.dtype is half
        case Apply("select", (_, a, b)):
            return _is_exactly(a, half) and build.is_constant(b, 0)
    return False


def _at(store: Store, values: Mapping[Var, Expr], inside: Expr) -> Store:
    return replace(store.map(lambda e: rewrite.substitute(e, values)), guard=inside)
