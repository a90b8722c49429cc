"""Keeps a batch axis parallel once a region has become one scan.

Threads divide a scan along an axis that all its stages keep. The gradient of a weight sums over the
batch, which would leave the whole region to one thread. So that part of the sum moves after it:

    d_w[i] = sum[t, b](d[t, b, i] * h[t, b, i])   ->   d_w'[b, i] = sum[t](d[t, b, i] * h[t, b, i])
                                                       d_w[i] = sum[b](d_w'[b, i])
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from einsmith.frontend.ir import build
from einsmith.frontend.ir import program as ir
from einsmith.frontend.ir.nodes import Tensor, Var
from einsmith.lowering import cost
from einsmith.lowering.passes.checkpoints.region import Region, reduction_of
from einsmith.lowering.schedule import groups


def with_batch_kept(
    program: ir.Program, region: Region, scan: ir.Scan, room: int
) -> Iterator[tuple[ir.Program, set[Tensor]]]:
    """For each axis that `scan` shares, the program in which no stage of `region` reduces along it.

    Each comes with its partial results, and is given only if they fit in `room` bytes.
    """
    stages = [s for s in ir.stages(program.body) if s.tensor in region.clocks]
    for axis in groups.single(scan).axes:
        given = {t: m.indices[0] for t, m in axis.mappings.items() if t in region.dimensions}
        indices = _batch_indices([s for s in stages if isinstance(s, ir.Define)], given)
        pairs: dict[ir.Statement, tuple[ir.Define, ir.Define]] = {
            stage: pair
            for stage in program.body
            if isinstance(stage, ir.Define) and stage.tensor in indices
            if (pair := _in_two_steps(stage, indices[stage.tensor]))
        }
        partials = {first.tensor for first, _ in pairs.values()}
        if pairs and sum(map(cost.size_in_bytes, partials)) <= room:
            body = (new for statement in program.body for new in pairs.get(statement, [statement]))
            yield replace(program, body=tuple(body)), partials


def _batch_indices(stages: list[ir.Define], given: dict[Tensor, Var]) -> dict[Tensor, Var]:
    """The index of each stage that runs along the same axis as the `given` ones."""
    found, axes, count = dict(given), {stage.tensor: stage.axes for stage in stages}, 0
    while count < (count := len(found)):
        for stage in stages:
            for read in (read for read in ir.reads(stage) if read.tensor in axes):
                for axis, subscript in zip(axes[read.tensor], read.args):
                    if found.get(read.tensor) is axis and isinstance(subscript, Var):
                        found.setdefault(stage.tensor, subscript)
                    elif found.get(stage.tensor) is subscript:
                        found.setdefault(read.tensor, axis)
    return found


def _in_two_steps(stage: ir.Define, batch: Var) -> tuple[ir.Define, ir.Define] | None:
    e = reduction_of(stage)
    if e is None or batch not in e.axes or e.reducer.positional:
        return None
    others = [axis for axis in e.axes if axis is not batch]
    value = build.reduce(e.reducer, others, e.body, e.guard)
    partial = ir.define(f"{stage.tensor.name}'", (batch, *stage.axes), value, stage.span)
    total = build.reduce(e.reducer, [batch], partial.element())
    return partial, replace(stage, value=build.cast(total, stage.tensor.dtype))
