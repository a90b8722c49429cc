"""Lowers a stage that reuses two operands to a kernel, unless it is a product of narrow numbers.

A thread block computes one tile of rows and columns, with the main loop of `tiles`, and then
applies the epilogue and stores. `lane_shapes` chooses the tile, and may split the terms into
`parts`. Sizes that decide alignment get two versions, as `multiples` explains.

A tile leaves out the turns that its guard rules out for all its results, as half of them are in a
product with a triangle.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from einsmith.frontend.ir import algebra, build, rewrite
from einsmith.frontend.ir import program as ir
from einsmith.frontend.ir.dtypes import F64
from einsmith.frontend.ir.nodes import (
    ONE,
    TRUE,
    ZERO,
    Apply,
    Const,
    Expr,
    Tensor,
    Var,
    const,
    product,
)
from einsmith.lowering import cost
from einsmith.lowering.contraction import Contraction
from einsmith.lowering.gpu import lane_shapes, parts, tiles
from einsmith.lowering.gpu.double_tile import DoubleTile
from einsmith.lowering.gpu.multiples import Multiples, worth_assuming
from einsmith.lowering.gpu.panels import Panel, TileRange, as_load, window_size
from einsmith.lowering.gpu.reuse import Reuse
from einsmith.lowering.gpu.thread_block import ThreadBlock
from einsmith.lowering.gpu.thread_mapping import whole_width
from einsmith.lowering.gpu.tiles import RUN, LaneTile, RegisterTile
from einsmith.lowering.loop_ir import traverse
from einsmith.lowering.loop_ir.loops import Kernel, Lane, Load, Store
from einsmith.lowering.nests import vectors
from einsmith.lowering.nests.from_stage import Sink
from einsmith.lowering.nests.nest import Result, operands
from einsmith.lowering.nests.storage import View, with_loads
from einsmith.lowering.target import Gpu

_MAX_WINDOW = 27
"""The most terms that a turn takes in order to hold whole windows."""
_MAX_UNROLLED_OPERATIONS = 1500
"""In one turn. A longer loop would not stay in the instruction cache."""
_SLACK = 1024
"""The bytes of shared memory that the alignment of panels may take."""


class LaneProduct:
    def __init__(self, reuse: Reuse, views: Mapping[Tensor, View], target: Gpu) -> None:
        self.reuse, self.views, self.target = reuse, views, target
        (self.reduction,) = (e,) = parts.reductions(with_loads(reuse.stage.value, views))
        conditions = build.conjuncts(e.guard)
        self.term_guard = build.all_of(c for c in conditions if not c.free.isdisjoint(e.axes))
        self.result_guard = build.all_of(c for c in conditions if c.free.isdisjoint(e.axes))
        # Each of these subexpressions gets a panel. A plain product has one on each side.
        term = [e.body, self.term_guard]
        self.lhs = operands(term, e.axes, e.free | set(e.axes), reuse.columns)
        self.rhs = operands(term, e.axes, reuse.columns, reuse.rows)
        product = Contraction.match(e.reducer, e.axes, e.body)
        self.is_product = product is not None and {*product.operands} <= {*self.lhs, *self.rhs}
        self.is_plain = self.is_product and bool(Contraction.of(e)) and self.term_guard is TRUE
        # The first of equal terms wins an `argmax`, so its terms keep their order.
        self.terms: Sequence[Var] = e.axes
        if not e.reducer.positional:
            self.terms = vectors.in_loop_order(e.axes, traverse.loads(*self.lhs, *self.rhs))
        self.problem = self._problem()
        self.shape, self.parts = lane_shapes.choose(self.problem, target), ONE
        if self.shape.turns_per_part:
            per_part = self.shape.turns_per_part * self.shape.depth
            self.parts = build.maximum(algebra.ceildiv(_count(e.axes), per_part), 1)

    def _problem(self) -> lane_shapes.Problem:
        reuse, e = self.reuse, self.reduction
        own = cost.arithmetic(e.body) - cost.arithmetic(*self.lhs, *self.rhs)
        operations = 1 + 3 * e.reducer.positional + max(0, own) / cost.OPERATION
        if self.is_product:
            # A row of a thread's results shares the test of a condition.
            operations = 1 if self.is_plain else 1.25
        held = [
            x
            for x in tiles.invariants([e.body, self.term_guard], e.axes)
            if not (x.free.isdisjoint(reuse.rows) or x.free.isdisjoint(reuse.columns))
        ]
        in_double_units = self.is_plain and e.dtype is F64 and self.target.matrix_units
        return lane_shapes.Problem(
            batch=cost.points(reuse.batch),
            rows=cost.points(reuse.rows),
            columns=cost.points(reuse.columns),
            terms=cost.points(e.axes),
            window=window_size([*self.lhs, *self.rhs], self.terms, _MAX_WINDOW),
            row_bytes=_bytes(self.lhs),
            column_bytes=_bytes(self.rhs),
            result_bytes=_bytes([e.body, *held]) + 4 * e.reducer.positional,
            operations=operations,
            in_double_units=in_double_units and len(self.lhs) == len(self.rhs) == 1,
            # Positions cannot be combined without the values at them.
            may_split=not e.reducer.positional,
        )

    def split(self) -> tuple[Tensor, ir.Define] | None:
        """If the terms are split: the tensor of partial results, and the stage that joins them."""
        return parts.split(self.reuse.stage, self.parts)

    def kernels(self, sink: Sink) -> list[Kernel]:
        """`sink` is for the tensor that `split` gives, if it gives one."""
        reuse, store = self.reuse, self._store(sink, ZERO)
        lhs, rhs = traverse.loads(*self.lhs), traverse.loads(*self.rhs)
        rows = vectors.in_loop_order(reuse.rows, lhs)
        columns = vectors.in_loop_order(reuse.columns, [*rhs, store])
        runs: list[tuple[Sequence[Load | Store], Var]]
        runs = [(lhs, rows[-1]), (rhs, columns[-1]), ([store], columns[-1])]
        if self.problem.in_double_units:
            runs += [(lhs, self.terms[-1]), (rhs, self.terms[-1])]

        def width(multiples: Multiples) -> int:
            total = 0
            for accesses, axis in runs:
                own = [
                    Store(x.buffer, multiples.rewritten(x.offset), ZERO, x.guard) for x in accesses
                ]
                total += whole_width(own, multiples.axes([axis])[0], self.target, RUN)
            return total

        offsets = [store.offset, *(x.offset for x in (*lhs, *rhs))]
        aligned = worth_assuming(offsets, [*rows, *columns, *self.terms], RUN, width)
        kernels = [self._version(sink, rows, columns, aligned, aligned.condition)]
        if aligned.parameters:
            kernels.append(self._version(sink, rows, columns, Multiples(), ~aligned.condition))
        return kernels

    def _version(
        self,
        sink: Sink,
        row_axes: Sequence[Var],
        column_axes: Sequence[Var],
        multiples: Multiples,
        runs: Expr,
    ) -> Kernel:
        """The kernel for the calls in which `runs` holds, which implies `multiples`."""
        reuse, e, shape = self.reuse, self.reduction, self.shape
        row_tiles = algebra.ceildiv(_count(reuse.rows), shape.height)
        column_tiles = algebra.ceildiv(_count(reuse.columns), shape.width)
        grid = [self.parts, *(axis.extent for axis in reuse.batch), row_tiles, column_tiles]
        task = Var("task", build.where(runs, product(grid)))
        part, *batch, row_tile, column_tile = algebra.unravel(task.value, grid)

        def placed(x: Expr) -> Expr:
            return rewrite.substitute(multiples.rewritten(x), dict(zip(reuse.batch, batch)))

        rows = TileRange(multiples.axes(row_axes), row_tile * shape.height, shape.height)
        columns = TileRange(multiples.axes(column_axes), column_tile * shape.width, shape.width)
        terms = TileRange(multiples.axes(self.terms), ZERO, shape.depth)
        first, end = _needed_turns(placed(self._needed()), terms, rows, columns)
        if shape.turns_per_part:
            first = build.maximum(first, part * shape.turns_per_part)
            end = build.minimum(end, (part + 1) * shape.turns_per_part)
        terms = replace(terms, origin=first * shape.depth)

        target = self.target.with_all_shared_memory()
        if shape.slots * lane_shapes.slot_bytes(shape, self.problem) + _SLACK > target.block_bytes:
            # Some panels may then lie in global memory, which no asynchronous copy can fill.
            target = replace(target, matrix_units=False)
        block = ThreadBlock(target, shape.threads)
        in_double_units = self.problem.in_double_units
        lhs, rhs = (
            [Panel(placed(x), side, terms, shape.slots, block, in_double_units) for x in own]
            for own, side in ((self.lhs, rows), (self.rhs, columns))
        )
        store = self._store(sink, part)
        tile: RegisterTile
        if in_double_units:
            tile = DoubleTile(lhs[0], rhs[0], shape.rows, shape.columns, block)
        else:
            position = algebra.ravel(e.axes, (axis.extent for axis in e.axes))
            value = Store(store.buffer, ZERO, e.body)
            term = Result(value, e.reducer, self.term_guard, position, self._support())
            sides = {rows: lhs, columns: rhs}
            tile = LaneTile(term.map(placed), terms, sides, shape.rows, shape.columns, block)
        results = shape.rows * shape.columns
        is_short = results * shape.depth * self.problem.operations <= _MAX_UNROLLED_OPERATIONS
        # Zeros from the panels add nothing to a product, but may to another body.
        unrolled = self.is_product or (is_short and terms.count % terms.size is ZERO)
        turn = Var("turn", build.maximum(end - first, 0))
        body = tiles.main_loop(tile, lhs + rhs, shape.slots, terms, turn, unrolled)
        for fragment in tile.fragments():
            row, row_inside = rows.at(fragment.row, Lane(1))
            column, column_inside = columns.at(fragment.column, fragment.lane)
            finished = self._with_total(store, fragment.value).map(placed)
            body.append(_at(finished, row | column, row_inside & column_inside))
        is_large = results * self.problem.result_bytes > lane_shapes.MAX_SHARING_BYTES
        return replace(block.launch_as_it_is(task, body), all_registers=is_large)

    def _needed(self) -> Expr:
        """Where this fails, a term does not count, or its result is not used."""
        value = with_loads(self.reuse.stage.value, self.views)
        masks = [value.args[0]] if build.is_masked(value) and not value.args[0].reduces else []
        return build.all_of([self.reduction.guard, *masks])

    def _support(self) -> Expr:
        """Where this fails, both factors are zero for a whole tile.

        The phases of a strided convolution's gradient have such terms, as their taps differ.
        """
        factors = [as_load(x) for x in (*self.lhs, *self.rhs)]
        loads = [x for x in factors if isinstance(x, Load)]
        if not self.is_product or len(loads) != len(factors):
            return TRUE
        first, *others = (build.conjuncts(x.guard) for x in loads)
        uniform = {*self.reuse.batch, *self.terms}
        shared = (c for c in first if all(c in other for other in others))
        return build.all_of(c for c in shared if c.free <= uniform and not c.reads_memory)

    def _store(self, sink: Sink, part: Expr) -> Store:
        """The store of one result. Its value still holds the reduction."""
        stage = self.reuse.stage
        indices = [axis.value for axis in stage.axes]
        if self.parts is not ONE:
            return Store(sink.view.buffer, sink.view.offset([part, *indices]), self.reduction)
        value = with_loads(stage.value, self.views)
        return Store(sink.view.buffer, sink.view.offset(indices), value, overwrite=sink.overwrite)

    def _with_total(self, store: Store, total: Expr) -> Store:
        """`store`, with the accumulated `total` in place of the reduction."""
        e = self.reduction
        empty = e.reducer.empty(e.body.dtype)
        total = build.select(self.result_guard, build.cast(total, e.dtype), empty)
        return replace(store, value=rewrite.replace(store.value, {e: total}))


def _needed_turns(guard: Expr, terms: TileRange, *sides: TileRange) -> tuple[Expr, Expr]:
    """The first turn in which `guard` may hold for some result of a tile, and one past the last."""
    outer, *inner = terms.axes
    low, high = ZERO, outer.extent
    places = {side: Var("place", const(side.size)) for side in sides if len(side.axes) == 1}
    values = {side.axes[0]: side.origin + place for side, place in places.items()}
    others = {*inner, *places.values(), *(axis for side in sides for axis in side.axes)}
    for condition in build.conjuncts(guard):
        if not isinstance(condition, Apply) or condition.op != "nonneg":
            continue
        if (line := algebra.linear(condition.args[0], outer)) is None:
            continue
        slope, rest = line
        # The places past the end of an axis must not be used to read memory.
        if not isinstance(slope, Const) or any(x.free & others for x in traverse.loads(rest)):
            continue
        _, most = algebra.extremes(rewrite.substitute(rest, values), others)
        if slope.value > 0:
            low = build.maximum(low, algebra.ceildiv(-most, slope))
        elif slope.value < 0:
            high = build.minimum(high, most // -slope + 1)
        else:
            high = build.where(most >= 0, high)
    low, high = build.minimum(low, outer.extent), build.maximum(high, 0)
    return low * _count(inner) // terms.size, algebra.ceildiv(high * _count(inner), terms.size)


def _count(axes: Sequence[Var]) -> Expr:
    return product(axis.extent for axis in axes)


def _bytes(values: Iterable[Expr]) -> int:
    return sum(value.dtype.size for value in values)


def _at(store: Store, values: Mapping[Var, Expr], inside: Expr) -> Store:
    return replace(store.map(lambda e: rewrite.substitute(e, values)), guard=inside)
