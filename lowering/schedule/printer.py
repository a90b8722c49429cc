"""A schedule as text. This one sums the columns of a matrix of 100000 by 16:

parallel group y {
  j < 16: whole
  reduced i < 100000: tiles of 784 in up to 4 tasks
  nest y.partial: outer-loop vectorized along j, 8 lanes, register tile 2 vectors
}
serial combiner of y {
  i0 < 16: whole
  nest y: outer-loop vectorized along i0, 8 lanes, register tile 2 vectors
}
"""

from __future__ import annotations

from collections.abc import Iterator

from einsmith.dsl.diagnostics import count
from einsmith.lowering.schedule.choices import (
    AxisSchedule,
    GroupSchedule,
    InnerLoop,
    MatrixTiles,
    NestForm,
    Schedule,
)


def format_schedule(schedule: Schedule) -> str:
    return "".join(f"{line}\n" for group in schedule.groups for line in _lines(group, "group"))


def _lines(group: GroupSchedule, kind: str) -> Iterator[str]:
    header = f"{'parallel' if group.parallel else 'serial'} {kind} {', '.join(group.stages)}"
    body = [f"blocks of {group.threads} threads"] if group.threads else []
    body += (_axis(axis, group.parallel) for axis in group.axes)
    body += (f"nest {', '.join(n.results)}: {format_nest_form(n.form)}" for n in group.nests or ())
    yield from [f"{header} {{", *(f"  {line}" for line in body), "}"] if body else [header]
    for combiner in group.combiners:
        yield from _lines(combiner, "combiner of")


def _axis(axis: AxisSchedule, parallel: bool) -> str:
    names = "/".join(dict.fromkeys(axis.indices))
    label = f"{'reduced ' * axis.is_reduction}{names}{f' < {axis.extent}' if axis.extent else ''}"
    if axis.tile is None:
        return f"{label}: whole"
    if not parallel or axis.tasks == 1:
        return f"{label}: tiles of {axis.tile}"
    tasks = ", a task each" if axis.tasks is None else f" in up to {axis.tasks} tasks"
    return f"{label}: tiles of {axis.tile}{tasks}"


def format_nest_form(form: NestForm) -> str:
    return _vectors(form) + (f", dot products along {form.words}" if form.words else "")


def _vectors(form: NestForm) -> str:
    if isinstance(form, MatrixTiles):
        return f"matrix registers along {form.column}"
    lanes = count(form.width, "lane")
    if isinstance(form, InnerLoop):
        return f"inner-loop vectorized along {form.axis}, {lanes}"
    if form.column is None:
        return "scalar"
    columns = f"{form.fused_with} and {form.column}" if form.fused_with else form.column
    rows = f"{form.rows} ({form.row}) x " if form.row else ""
    text = f"outer-loop vectorized along {columns}, {lanes}"
    text += f", register tile {rows}{count(form.vectors, 'vector')}"
    text += ", packed" * form.packs
    return text + f", unrolled by {form.unroll_factor}" * (form.unroll_factor > 1)
