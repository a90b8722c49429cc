"""Cuts the shared axes of a group into tiles, and distributes those among tasks.

Along each axis a task takes a run of consecutive tiles. An axis of 1000, in tiles of 100 for at
most 4 tasks, gives them the tiles 0-1, 2-4, 5-6 and 7-9.
"""

from __future__ import annotations

from dataclasses import dataclass

from einsmith.frontend.ir import algebra, build
from einsmith.frontend.ir.nodes import ONE, ZERO, Expr, Var, const, product
from einsmith.lowering.nests.from_stage import Slice
from einsmith.lowering.schedule.choices import GroupSchedule
from einsmith.lowering.schedule.groups import Group, SharedAxis


@dataclass(frozen=True)
class TiledAxis:
    """A shared axis as one task sees it."""

    axis: SharedAxis
    size: int
    """Of a tile. The last may be shorter."""
    tasks: Expr
    """How many tasks there are along this axis."""
    position: Expr
    """Which of those this task is."""
    counter: Var
    """Counts the tiles of this task."""
    range: Slice
    """The part of the axis that the current tile covers."""


def distribute_tiles(group: Group, plan: GroupSchedule) -> tuple[Var, list[TiledAxis]]:
    """The index of the kernel's tasks, and the axes that have more than one tile."""
    sizes, limits = {}, {}
    for axis, chosen in zip(group.axes, plan.axes):
        if chosen.tile and chosen.tile < axis.extent.bounds[1]:
            sizes[axis], limits[axis] = chosen.tile, chosen.tasks if plan.parallel else 1
    # An empty axis has a tile too, in which a reduction along it stores its identity.
    tiles = {a: build.maximum(algebra.ceildiv(a.extent, size), 1) for a, size in sizes.items()}
    reductions_last = sorted(sizes, key=lambda axis: axis.is_reduction)
    tasks = {axis: _task_count(tiles[axis], limits[axis]) for axis in reductions_last}
    task = Var("task", product(tasks.values()))
    positions = dict(zip(tasks, algebra.unravel(task.value, tasks.values())))
    return task, [_tiled(a, size, tiles[a], tasks[a], positions[a]) for a, size in sizes.items()]


def _task_count(tiles: Expr, limit: int | None) -> Expr:
    if limit is None:
        return tiles
    return ONE if limit == 1 else build.minimum(tiles, limit)


def _tiled(axis: SharedAxis, size: int, tiles: Expr, tasks: Expr, position: Expr) -> TiledAxis:
    def first_tile(of_task: Expr) -> Expr:
        return of_task if tasks is tiles else of_task * tiles // tasks

    following = position + 1
    start, stop = first_tile(position), first_tile(following)
    # The minimum never changes the count. It gives later passes a bound that is free of the task.
    longest = algebra.ceildiv(tiles, tasks)
    counter = Var("tile", build.minimum(stop - start, longest))
    origin = (start + counter.value) * size
    even = axis.extent % size is ZERO
    extent = const(size) if even else build.minimum(axis.extent - origin, size)
    return TiledAxis(axis, size, tasks, position, counter, Slice(origin, extent))
