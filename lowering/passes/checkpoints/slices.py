"""Slices: a single step that is used outside a scan gets a tensor of its own.

A final state is read at one step, and its cotangent is written at one. Neither needs a history:

    y = h[L - 1, 0]                ->   h'[n] += h[t, n] for t, n if t == L - 1
                                        y = h'[0]

    d_h[L - 1, 0] += d_y           ->   d_h'[0] += d_y
    d[t, n] = d_h[t, n] + ...           d[t, n] = select(t == L - 1, d_h'[n], 0) + ...
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection
from dataclasses import replace

from einsmith.frontend.ir import build, reducers, rewrite
from einsmith.frontend.ir import program as ir
from einsmith.frontend.ir.nodes import Expr, Read, Tensor, const
from einsmith.lowering.passes.checkpoints.region import Region


def with_read_slices(program: ir.Program, region: Region) -> ir.Program:
    """Gives a tensor to each single step that is read after a scan, such as its final state.

    Its readers then need no history. Only the scans that run with the segments need this, as the
    others sweep all their steps anyway.
    """
    scans = [s for s in program.body if s in region.scans.values() and isinstance(s, ir.Scan)]
    stages = {s.tensor: s for s in ir.stages(s for s in scans if s.reverse == scans[-1].reverse)}
    slices: dict[tuple[Tensor, Expr], ir.Scatter] = {}

    def rule(e: Expr) -> Expr | None:
        if not isinstance(e, Read) or not isinstance(stage := stages.get(e.tensor), ir.Define):
            return None
        n = region.dimensions[e.tensor]
        step, clock = e.args[n], stage.axes[n]
        if not _is_fixed(step) or not e.dtype.is_float:
            return None
        if (e.tensor, step) not in slices:
            rest = [axis for axis in stage.axes if axis is not clock]
            tensor = Tensor(f"{e.tensor.name}'", e.dtype, tuple(axis.extent for axis in rest))
            indices, guard = tuple(axis.value for axis in rest), _is_at(clock, step)
            update = ir.Update(stage.axes, indices, stage.element(), guard)
            slices[e.tensor, step] = ir.Scatter(tensor, reducers.SUM, (update,), stage.span)
        return build.read(slices[e.tensor, step].tensor, _without(e.args, n))

    body: list[ir.Statement] = []
    for statement in program.body:
        count = len(slices)
        if not ir.sources(statement).isdisjoint(stages) and stages.keys().isdisjoint(
            ir.written(statement)
        ):
            statement = statement.map(lambda e: rewrite.transform(e, rule))
        body += [*list(slices.values())[count:], statement]
    return replace(program, body=tuple(body))


def with_written_slices(
    program: ir.Program, region: Region, large: Collection[Tensor]
) -> ir.Program:
    """Shrinks each `large` scatter that adds only to fixed steps, to a tensor for each of those."""
    for stage in program.body:
        if isinstance(stage, ir.Scatter) and stage.tensor in large:
            fixed = (
                n
                for n, extent in enumerate(stage.tensor.shape)
                if extent is region.length and all(_is_fixed(u.indices[n]) for u in stage.updates)
            )
            if stage.reducer is reducers.SUM and (n := next(fixed, None)) is not None:
                program = _sliced(program, stage.tensor, n)
    return program


def _sliced(program: ir.Program, tensor: Tensor, n: int) -> ir.Program:
    stage = next(s for s in program.body if isinstance(s, ir.Scatter) and s.tensor is tensor)
    updates: defaultdict[Expr, list[ir.Update]] = defaultdict(list)
    for update in stage.updates:
        updates[update.indices[n]].append(replace(update, indices=_without(update.indices, n)))
    shape = _without(tensor.shape, n)
    slices = {
        step: replace(stage, tensor=replace(tensor, shape=shape), updates=tuple(own))
        for step, own in updates.items()
    }

    def rule(e: Expr) -> Expr | None:
        if not isinstance(e, Read) or e.tensor is not tensor:
            return None
        total: Expr = const(0, e.dtype)
        for step, own in slices.items():
            is_here = _is_at(e.args[n], step) & build.in_range([step], [tensor.shape[n]])
            total = total + build.where(is_here, build.read(own.tensor, _without(e.args, n)))
        return total

    def changed(other: ir.Stage, _: object) -> list[ir.Statement]:
        if tensor in ir.sources(other):
            return [other.map(lambda e: rewrite.transform(e, rule))]
        return [*slices.values()] if other is stage else [other]

    return replace(program, body=ir.expand(program.body, changed))


def _is_fixed(step: Expr) -> bool:
    return not step.free and not step.reads_memory


def _is_at(index: Expr, step: Expr) -> Expr:
    """As two inequalities, from which a loop can take its bounds."""
    return (index >= step) & (index <= step)


def _without(items: tuple[Expr, ...], n: int) -> tuple[Expr, ...]:
    return (*items[:n], *items[n + 1 :])
