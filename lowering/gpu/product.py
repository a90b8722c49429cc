"""A contraction as a launch: a block for each tile of the output, or for a part of its terms."""

from __future__ import annotations

import math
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
from einsmith.lowering.gpu.panels import Panel, Side
from einsmith.lowering.gpu.reuse import Reuse
from einsmith.lowering.gpu.thread_block import ThreadBlock, power_below
from einsmith.lowering.gpu.tiles import THREADS, LaneTile, MatrixTile
from einsmith.lowering.loop_ir import loops
from einsmith.lowering.loop_ir.loops import BARRIER, Block, Kernel, Lane, Store
from einsmith.lowering.nests import vectors
from einsmith.lowering.nests.from_stage import Sink
from einsmith.lowering.nests.nest import Result, operands
from einsmith.lowering.nests.storage import View, with_loads
from einsmith.lowering.target import Gpu

_MIN_PART, _MAX_PART = 256, 16384
"""In terms. The latter bounds the chain of additions in `f32`."""
_MATRIX_DEPTH = 32
_PANEL_BYTES = 32 << 10


@dataclass(frozen=True)
class _Shape:
    height: int
    width: int
    depth: int
    part: int | None
    """How many tiles of terms one task takes, if not all."""


class Product:
    def __init__(
        self, found: Reuse, views: Mapping[Tensor, View], target: Gpu, result: DType
    ) -> None:
        """`result` is the type of the program's first output."""
        self.found, self.views, self.target = found, views, target
        self.original = _reduction(found.stage.value)
        self.reduction = e = _reduction(with_loads(self.original, views))
        self.lhs = operands([e.body], e.axes, e.free | set(e.axes), found.columns)
        self.rhs = operands([e.body], e.axes, found.columns, found.rows)
        parts = build.conjuncts(e.guard)
        self.guard = build.all_of(p for p in parts if not p.free.isdisjoint(e.axes))
        self.applies = build.all_of(p for p in parts if p.free.isdisjoint(e.axes))
        contraction = Contraction.of(e)
        self.plain = contraction is not None and set(contraction.operands) == {*self.lhs, *self.rhs}
        self.plain &= self.guard is TRUE
        self.half = self._half(result) if self.plain and target.matrix_units else None
        self.shape = self._shape()

    def _half(self, result: DType) -> DType | None:
        """The type to multiply in. An operand is rounded to it only if the result will be."""
        if self.reduction.dtype is not F32:
            return None
        for half in (F16, BF16):
            exact = [_is_exactly(e, half) for e in (*self.lhs, *self.rhs)]
            if all(exact) or (any(exact) and result is half):
                return half
        return None

    def _shape(self) -> _Shape:
        found, e = self.found, self.reduction
        counts, terms = [cost.points(found.rows), cost.points(found.columns)], cost.points(e.axes)

        def tiles(sizes: Sequence[int]) -> int:
            return cost.points(found.batch) * math.prod(-(-n // s) for n, s in zip(counts, sizes))

        sizes = [128 if -n % 128 <= -n % 64 + n // 8 else 64 for n in counts]
        few = tiles(sizes) * max(1, terms // (4 * _MIN_PART)) < self.target.processors
        if few or not self.plain or e.dtype.size > 4:
            sizes = [64, 64]
        each = sum(n * x.dtype.size for n, side in zip(sizes, (self.lhs, self.rhs)) for x in side)
        depth = min(8 if min(sizes) == 128 else 16, max(4, power_below(_PANEL_BYTES / 2 / each)))
        depth = _MATRIX_DEPTH if self.half else depth
        parts = min(2 * self.target.processors // tiles(sizes), terms // _MIN_PART)
        parts = 1 if e.reducer.positional else max(parts, -(-terms // _MAX_PART))
        return _Shape(
            sizes[0], sizes[1], depth, -(-terms // (depth * parts)) if parts > 1 else None
        )

    @property
    def _depth_tiles(self) -> Expr:
        terms = product(axis.extent for axis in self.reduction.axes)
        return build.maximum(algebra.ceildiv(terms, self.shape.depth), 1)

    @property
    def _parts(self) -> Expr:
        return algebra.ceildiv(self._depth_tiles, self.shape.part) if self.shape.part else ONE

    def split(self) -> tuple[Tensor, ir.Define] | None:
        """If tasks share the terms: the tensor of their results, and the stage that joins those."""
        if self._parts is ONE:
            return None
        stage, part = self.found.stage, Var("part", self._parts)
        shape = (part.extent, *stage.tensor.shape)
        partial = Tensor(f"{stage.tensor.name}.partial", self.original.dtype, shape)
        each = build.read(partial, [axis.value for axis in (part, *stage.axes)])
        total = build.reduce(self.original.reducer, [part], each)
        return partial, replace(stage, value=rewrite.replace(stage.value, {self.original: total}))

    def kernel(self, sink: Sink) -> Kernel:
        """`sink` is for the tensor that `split` gives, if it gives one."""
        found, shape, thread_block = self.found, self.shape, ThreadBlock(self.target, THREADS)
        counts = [
            algebra.ceildiv(product(axis.extent for axis in axes), size)
            for axes, size in ((found.rows, shape.height), (found.columns, shape.width))
        ]
        grid = [self._parts, *(axis.extent for axis in found.batch), *counts]
        task = Var("task", product(grid))
        part, *batch, top, left = algebra.unravel(task.value, grid)

        def fixed(e: Expr) -> Expr:
            return rewrite.substitute(e, dict(zip(found.batch, batch)))

        store = self._store(sink, part)
        lhs, rhs = (loops.loads(*side) for side in (self.lhs, self.rhs))
        rows = Side(vectors.by_reach(found.rows, lhs), top * shape.height, shape.height)
        columns = vectors.by_reach(found.columns, [*rhs, store])
        sides = rows, Side(columns, left * shape.width, shape.width)
        terms = Side(self.reduction.axes, ZERO, shape.depth)
        if not self.reduction.reducer.positional:
            terms = replace(terms, axes=vectors.by_reach(terms.axes, [*lhs, *rhs]))
        first, second = (
            [
                Panel(
                    build.cast(fixed(e), self.half or e.dtype),
                    side,
                    terms,
                    thread_block,
                    bool(self.half),
                )
                for e in chosen
            ]
            for chosen, side in zip((self.lhs, self.rhs), sides)
        )
        tile: LaneTile | MatrixTile
        if self.half:
            tile = MatrixTile(first[0], second[0], thread_block)
        else:
            whole = self.plain or terms.count % shape.depth is ZERO
            tile = LaneTile(self._term(store).map(fixed), first, second, thread_block, whole)
        body = tile.start() + self._pipeline(tile, [*first, *second], terms, part)
        for cell in tile.cells():
            row, row_inside = sides[0].at(cell.row, Lane(1))
            column, inside = sides[1].at(cell.column, cell.lane)
            finished = self._finished(store, cell.value).map(fixed)
            body.append(_at(finished, row | column, row_inside & inside))
        largest = min(self.shape.height, self.shape.width) == 128
        return replace(thread_block.launch(task, body), all_registers=largest and not self.half)

    def _store(self, sink: Sink, part: Expr) -> Store:
        stage, indices = self.found.stage, [axis.value for axis in self.found.stage.axes]
        if self._parts is not ONE:
            return Store(sink.view.buffer, sink.view.offset([part, *indices]), self.reduction)
        value = with_loads(stage.value, self.views)
        return Store(sink.view.buffer, sink.view.offset(indices), value, overwrite=sink.overwrite)

    def _term(self, store: Store) -> Result:
        e = self.reduction
        position = algebra.ravel(e.axes, (axis.extent for axis in e.axes))
        return Result(Store(store.buffer, ZERO, e.body), e.reducer, self.guard, position)

    def _finished(self, store: Store, total: Expr) -> Store:
        e = self.reduction
        nothing = e.reducer.empty(e.body.dtype)
        total = build.select(self.applies, build.cast(total, e.dtype), nothing)
        return replace(store, value=rewrite.replace(store.value, {e: total}))

    def _pipeline(
        self, tile: LaneTile | MatrixTile, panels: Sequence[Panel], terms: Side, part: Expr
    ) -> Block:
        """The next tile of terms is loaded into registers while this one is worked on."""
        total = self._depth_tiles
        start = part * (self.shape.part or 0)
        count = total if self._parts is ONE else build.minimum(total - start, self.shape.part or 0)
        turn = Var("turn", count)

        def terms_of(number: Expr) -> Side:
            return replace(terms, origin=build.minimum(start + number, total - 1) * terms.size)

        def fetch(number: Expr) -> Block:
            return [s for panel in panels for s in panel.fetch(terms_of(number))]

        def commit(number: Expr) -> Block:
            return [s for panel in panels for s in panel.commit(number % 2)]

        following = turn.value + 1
        body = [
            *loops.when(following < count, fetch(following)),
            *tile.step(turn.value % 2, terms_of(turn.value)),
            *loops.when(following < count, commit(following)),
            BARRIER,
        ]
        return [*fetch(ZERO), *commit(ZERO), BARRIER, *loops.loop(turn, body)]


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
