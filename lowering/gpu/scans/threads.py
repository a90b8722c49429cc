"""Which points of a resident scan's state each block, warp, lane and register has."""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection

from einsmith.frontend.ir import algebra, build
from einsmith.frontend.ir.nodes import ONE, TRUE, ZERO, Const, Expr, Var, const, product
from einsmith.lowering.gpu.scans.layouts import Layout
from einsmith.lowering.gpu.scans.members import Members
from einsmith.lowering.gpu.thread_block import WARP, ThreadBlock
from einsmith.lowering.target import Gpu

VECTOR = 4
"""How many of a thread's points are neighbours, so that one access to shared memory moves them."""

Point = tuple[tuple[Var, int], ...]
"""For some dimensions, the number of a register along each."""


class Threads:
    """Where the points of a thread lie."""

    def __init__(self, members: Members, layout: Layout, target: Gpu) -> None:
        self.members, self.splits = members, layout.splits
        self.block = ThreadBlock(target, layout.threads)
        axes, splits = members.dimensions, list(layout.splits.values())
        self.tiles = {a: algebra.ceildiv(a.extent, split.tile) for a, split in zip(axes, splits)}
        self.tiles |= dict.fromkeys(members.mixed | members.chained, ONE)
        self.task = Var("task", product(self.tiles.values()))
        self.tile = dict(zip(axes, algebra.unravel(self.task.value, self.tiles.values())))
        thread = self.block.thread
        self.warp = dict(
            zip(axes, algebra.unravel(thread // WARP, [const(s.warps) for s in splits]))
        )
        self.distance = {a: math.prod(s.lanes for s in splits[n + 1 :]) for n, a in enumerate(axes)}
        """Between neighbouring lanes along each dimension."""
        self.lane = {a: thread // self.distance[a] % split.lanes for a, split in zip(axes, splits)}

    def points(self, indices: Collection[Var]) -> list[Point]:
        axes = [axis for axis in self.members.dimensions if axis in indices]
        numbers = itertools.product(*(range(self.splits[axis].registers) for axis in axes))
        return [tuple(zip(axes, each)) for each in numbers]

    def _vector(self, axis: Var) -> int:
        return 1 if axis in self.members.mixed else math.gcd(VECTOR, self.splits[axis].registers)

    def within(self, axis: Var, register: Expr | int) -> Expr:
        """The position in the tile."""
        (_, lanes, registers), vector = self.splits[axis], self._vector(axis)
        first = self.warp[axis] * (lanes * registers) + self.lane[axis] * vector
        return first + register // vector * (lanes * vector) + register % vector

    def position(self, axis: Var, within: Expr) -> Expr:
        return self.tile[axis] * self.splits[axis].tile + within

    def _is_even(self, axis: Var) -> bool:
        return isinstance(axis.extent, Const) and axis.extent.value % self.splits[axis].tile == 0

    def clamped(self, axis: Var, within: Expr) -> Expr:
        """A point past the end repeats the last, so that it loads nothing out of range."""
        position = self.position(axis, within)
        return position if self._is_even(axis) else build.minimum(position, axis.extent - 1)

    def exists(self, axis: Var, register: Expr | int) -> Expr:
        if self._is_even(axis):
            return TRUE
        if axis.extent % (vector := self._vector(axis)) is ZERO:
            register = register // vector * vector
        return self.position(axis, self.within(axis, register)) < axis.extent

    def is_first(self, indices: Collection[Var]) -> Expr:
        """Whether it is the first of the threads that differ only outside `indices`."""
        others = [axis for axis in self.members.dimensions if axis not in indices]
        numbers = (each[axis] for axis in others for each in (self.tile, self.warp, self.lane))
        alone = self.block.thread.equals(0) if not self.members.dimensions else TRUE
        return build.all_of([alone, *(number.equals(0) for number in numbers)])
