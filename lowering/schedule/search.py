"""Chooses a schedule for a program by the cost model, and writes it down as plain data.

It decides the groups, their tiles, their tasks and their threads. The nests and the combiners are
left open, as they are known only while loops are built.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from einsmith.frontend.ir import program as ir
from einsmith.frontend.ir.nodes import Tensor
from einsmith.frontend.ir.printer import Printer
from einsmith.lowering.schedule import binding, groups
from einsmith.lowering.schedule.choices import AxisSchedule, GroupSchedule, Schedule
from einsmith.lowering.schedule.fusion import fuse_shared_loops
from einsmith.lowering.schedule.tiling import Tiler, Tiling


def choose_schedule(program: ir.Program, tiler: Tiler) -> Schedule:
    names = binding.stage_names(program)
    return Schedule(tuple(_described(t, names, tiler) for t in fuse_shared_loops(program, tiler)))


def choose_combiner(stage: ir.Define, names: Mapping[Tensor, str], tiler: Tiler) -> GroupSchedule:
    """For a stage that combines partial results. Tiling its reduction would only make more."""
    group = groups.single(stage)
    group = replace(group, axes=tuple(axis for axis in group.axes if not axis.is_reduction))
    return _described(tiler.best(group, ()), names, tiler)


def _described(tiling: Tiling, names: Mapping[Tensor, str], tiler: Tiler) -> GroupSchedule:
    group, printer = tiling.group, Printer()
    index_names = {
        tensor: {mapping: name for name, (_, mapping) in indices.items()}
        for tensor, indices in binding.named_indices(group.statements).items()
    }
    limits = tiler.task_limits(tiling)
    axes = (
        AxisSchedule(
            tuple(index_names[tensor][axis.mappings[tensor]] for tensor in group.stages),
            tile,
            limits.get(axis, 1),
            printer.text(axis.extent),
            axis.is_reduction,
        )
        for axis, tile in zip(group.axes, tiling.sizes)
    )
    stages = tuple(names[tensor] for tensor in group.stages)
    return GroupSchedule(stages, tuple(axes), tiling.parallel, tiler.threads(tiling))
