"""Finds the statements and axes that a schedule names, and refuses one that is not legal.

Loops are built only from what this gives, so the search's own schedules are checked too. The rules:

- Every statement is in one group, after those that it reads. A scan stays whole.
- Assertions keep their order, and a loop that data ends stays after those above it.
- A tile of a stage reads only the same tile of the others in its group. `z[i] = y[i + 1]` can
  share a group with `y`, then, but not the axis `i`.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Mapping, Sequence

from einsmith.frontend.ir import program as ir
from einsmith.frontend.ir.nodes import Expr, Tensor
from einsmith.lowering.schedule import groups
from einsmith.lowering.schedule.choices import (
    AxisSchedule,
    GroupSchedule,
    Schedule,
    ScheduleError,
    distinct_names,
)
from einsmith.lowering.schedule.groups import AxisMapping, Group, SharedAxis

_Indices = dict[str, tuple[Expr, AxisMapping]]


def stage_names(program: ir.Program) -> dict[Tensor, str]:
    """What a schedule calls each tensor. They are numbered in the order of the IR's printer."""
    written = (stage.tensor for stage in ir.stages(program.body))
    tensors = dict.fromkeys((*program.inputs, *program.outputs, *written))
    return dict(zip(tensors, distinct_names(tensor.name for tensor in tensors)))


def named_indices(statements: Iterable[ir.Statement]) -> dict[Tensor, _Indices]:
    """For each stage, the indices along which it can be tiled, by what a schedule calls them."""
    named = {}
    for tensor, found in groups.tileable_axes(statements).items():
        # A scatter without updates has dimensions, but no indices.
        names = (m.indices[0].name if m.indices else f"i{m.dimension}" for _, m in found)
        named[tensor] = dict(zip(distinct_names(names), found))
    return named


def misfit(plan: GroupSchedule, reason: str, note: str | None = None) -> ScheduleError:
    message = f"the schedule of `{', '.join(plan.stages)}` does not fit: {reason}"
    return ScheduleError(message, note=note)


def bind(schedule: Schedule, program: ir.Program, names: Mapping[Tensor, str]) -> list[Group]:
    """The group for each of the schedule's."""
    owners = {names[t]: statement for statement in program.body for t in ir.written(statement)}
    members = [_statements(plan, owners, names) for plan in schedule.groups]
    _check_order([statement for own in members for statement in own], program, names)
    return [bind_group(plan, own) for plan, own in zip(schedule.groups, members)]


def _statements(
    plan: GroupSchedule, owners: Mapping[str, ir.Statement], names: Mapping[Tensor, str]
) -> tuple[ir.Statement, ...]:
    if not plan.stages:
        raise ScheduleError("the schedule has a group with no stages")
    for name in plan.stages:
        if name not in owners:
            note = f"its stages are {', '.join(owners)}"
            raise misfit(plan, f"the program has no stage `{name}`", note)
    statements = tuple(dict.fromkeys(owners[name] for name in plan.stages))
    whole = [names[stage.tensor] for stage in ir.stages(statements)]
    if whole != list(plan.stages):
        reason = "a group names each stage once, and those of a scan all together and in order"
        raise misfit(plan, reason, f"here that is {', '.join(whole)}")
    return statements


def _check_order(
    order: Sequence[ir.Statement], program: ir.Program, names: Mapping[Tensor, str]
) -> None:
    def name(statement: ir.Statement) -> str:
        return names[ir.written(statement)[0]]

    scheduled = set(order)
    for statement in program.body:
        if statement not in scheduled:
            raise ScheduleError(f"the schedule leaves out `{name(statement)}`")
    position = {statement: n for n, statement in enumerate(program.body)}
    unchecked = deque(statement for statement in program.body if ir.assertions([statement]))
    ready = set(program.inputs)
    for statement in order:
        if not ready.isdisjoint(written := ir.written(statement)):
            raise ScheduleError(f"the schedule runs `{name(statement)}` twice")
        ready.update(written)
        if late := ir.sources(statement) - ready:
            source = min(names[tensor] for tensor in late)
            reason = f"`{name(statement)}` before `{source}`, which it reads"
            raise ScheduleError(f"the schedule runs {reason}")
        if unchecked and unchecked[0] is statement:
            unchecked.popleft()
        elif unchecked and position[unchecked[0]] < position[statement]:
            if Group((statement,), ()).waits_for_assertions:
                reason = f"`{name(statement)}` before the assertion `{name(unchecked[0])}`"
                raise ScheduleError(f"the schedule runs {reason}, which must come first")


def bind_group(plan: GroupSchedule, statements: tuple[ir.Statement, ...]) -> Group:
    unused = named_indices(statements)
    group = Group(statements, tuple(_shared_axis(plan, axis, unused) for axis in plan.axes))
    for axis, chosen in zip(group.axes, plan.axes):
        if crossing := groups.read_across_tiles(axis.mappings, group):
            names = dict(zip(group.stages, plan.stages))
            reader, source = (names[tensor] for tensor in crossing)
            index = chosen.indices[plan.stages.index(reader)]
            raise misfit(plan, f"`{reader}` needs more than one tile of `{source}` along `{index}`")
    return group


def _shared_axis(
    plan: GroupSchedule, axis: AxisSchedule, unused: Mapping[Tensor, _Indices]
) -> SharedAxis:
    """It takes its indices out of `unused`, so that no other axis can have them."""
    for what, n in (("size of a tile", axis.tile), ("number of tasks", axis.tasks)):
        if n is not None and not (type(n) is int and 1 <= n < 1 << 63):
            raise misfit(plan, f"the {what} must be a positive 64-bit integer, not {n!r}")
    if len(axis.indices) != len(plan.stages):
        raise misfit(plan, "an axis must name one index for each stage")
    extents, mappings = [], {}
    for (tensor, indices), stage, index in zip(unused.items(), plan.stages, axis.indices):
        if index not in indices:
            note = f"those that it has left are {', '.join(indices)}" if indices else None
            raise misfit(plan, f"`{stage}` has no index `{index}` that can be tiled", note)
        extent, mappings[tensor] = indices.pop(index)
        extents.append(extent)
    if any(extent is not extents[0] for extent in extents):
        raise misfit(plan, f"the indices {', '.join(axis.indices)} differ in extent")
    return SharedAxis(extents[0], mappings)
