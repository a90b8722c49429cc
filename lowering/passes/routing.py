"""Routing: the tables that put rows in blocks, so that the rows of a block have the same key.

The rows are sorted by their keys, and each key starts a new block. For the keys 1, 0, 1, 1, 0 and
blocks of two:

    row   = [[1, 4], [0, 2], [3, 0], [0, 0]]      the row at each place of each block
    used  = [2, 2, 1, 0]                          how many places of the block hold one
    group = [0, 1, 1, 0]                          the key of those
    slot  = [2, 0, 3, 4, 1]                       the place of each row, counted through all blocks

There are enough blocks for any keys, so some stay empty. The tables take time linear in the rows
and the groups, and those that nothing reads are dropped like any other stage.
"""

from __future__ import annotations

from collections.abc import Sequence

from einsmith.dsl.diagnostics import Span
from einsmith.frontend.ir import algebra, build, reducers, rewrite
from einsmith.frontend.ir import program as ir
from einsmith.frontend.ir.dtypes import I32, I64, U32, U64
from einsmith.frontend.ir.nodes import ONE, Expr, Tensor, Var, const, product


class Routing:
    """For the points of `rows`, each of which has a `key` from 0 up to `groups`."""

    def __init__(self, rows: Sequence[Var], key: Expr, groups: Expr, size: int, span: Span) -> None:
        self.size = size
        """The places of a block."""
        self.statements: list[ir.Statement] = []
        self._extents, self._span = [axis.extent for axis in rows], span
        self._count = count = product(self._extents)
        self.blocks = (count + groups * (size - 1)) // size

        row = Var("row", count)
        at = dict(zip(rows, algebra.unravel(row.value, self._extents)))
        keys = self._defined("key", row, rewrite.substitute(key, at))
        own_key = build.read(keys, [row.value])
        counts = self._scattered("count", [groups], ir.Update((row,), (own_key,), ONE))
        padding = self._padding(counts)

        rank, other = Var("rank", count), row.fresh()
        unsigned = U32 if key.bounds[1] <= U32.range[1] else U64
        sort_key = build.cast(build.read(keys, [other.value]), unsigned)
        ranked = build.reduce(reducers.RANKED, [other], sort_key, rank=rank.value)
        order = build.read(self._defined("order", rank, ranked), [rank.value])
        group = build.read(keys, [order])
        slot = rank.value + build.read(padding, [group])

        block, place, shape = slot // size, slot % size, [self.blocks, const(size)]
        self._slots = self._scattered("slot", [count], ir.Update((rank,), (order,), slot))
        self._rows = self._scattered("row", shape, ir.Update((rank,), (block, place), order))
        self._used = self._scattered("used", shape[:1], ir.Update((rank,), (block,), const(1, I32)))
        first = ir.Update((rank,), (block,), group, place.equals(0))
        self._groups = self._scattered("group", shape[:1], first)

    def rows_at(self, block: Var, place: Var) -> tuple[Expr, ...]:
        """The value of each row axis. At a place that is not used they are those of some row."""
        row = build.clamp(build.read(self._rows, [block.value, place.value]), self._count)
        return algebra.unravel(row, self._extents)

    def place_of(self, rows: Sequence[Var]) -> tuple[Expr, Expr]:
        """The block of a row, and its place there."""
        row = algebra.ravel((axis.value for axis in rows), self._extents)
        slot = build.read(self._slots, [row])
        return build.clamp(slot // self.size, self.blocks), slot % self.size

    def used(self, block: Var) -> Expr:
        return build.cast(build.read(self._used, [block.value]), I64)

    def group(self, block: Var) -> Expr:
        return build.read(self._groups, [block.value])

    def _padding(self, counts: Tensor) -> Tensor:
        """For each group, the places that the groups before it leave unused."""
        group, padding = Var("group", counts.shape[0]), Tensor("padding", I64, counts.shape)
        before, rows = (build.read(table, [group.value - 1]) for table in (padding, counts))
        step = ir.Define(padding, (group,), before + -rows % self.size, self._span)
        self.statements.append(ir.Scan(group, False, (step,), self._span))
        return padding

    def _defined(self, name: str, axis: Var, value: Expr) -> Tensor:
        stage = ir.define(name, [axis], value, self._span)
        self.statements.append(stage)
        return stage.tensor

    def _scattered(self, name: str, shape: Sequence[Expr], update: ir.Update) -> Tensor:
        tensor = Tensor(name, update.value.dtype, tuple(shape))
        self.statements.append(ir.Scatter(tensor, reducers.SUM, (update,), self._span))
        return tensor
