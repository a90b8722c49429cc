"""Prepares scans that stop early: captures their last steps, and drops masks that always hold.

    scan t < L {                                   scan t < L {
        x[t] = where(t <= last, f(x[t - 1]), 0)        x[t] = f(x[t - 1])
        stop at last                          ->       stop at last
    }                                                  x.last max= x[t] if t == last
    y = x[last]                                    }
                                                   y = x.last

Nothing outside the scan then reads `x`, so storage folding leaves it two steps. The capture is a
`max=` of one value, which unlike a `+=` keeps the sign of a zero.

A mask is needed only where several examples stop apart. In the replay that a gradient makes, it is
needed only if `last` has several elements: `t <= last` follows from `t < last + 1`.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable, Mapping
from dataclasses import replace

from einsmith.frontend.ir import build, reducers, rewrite
from einsmith.frontend.ir import program as ir
from einsmith.frontend.ir.nodes import FALSE, ONE, TRUE, Apply, Const, Expr, Read, Tensor, Var
from einsmith.frontend.transforms.stopping import is_running


def simplify_early_exits(program: ir.Program) -> ir.Program:
    stops = [stop.tensor for _, stop in ir.stopping_scans(program.body)]
    if not stops:
        return program
    body = program.body
    # An inner scan's capture is one of the tensors of the scan around it.
    for last in reversed(stops):
        body = _with_captures(body, last)
    return program.with_body(_without_replay_masks(_without_masks(body)))


def _with_captures(body: tuple[ir.Statement, ...], last: Tensor) -> tuple[ir.Statement, ...]:
    scan, stop = next(pair for pair in ir.stopping_scans(body) if pair[1].tensor is last)
    stages = {stage.tensor: stage for stage in ir.stages([scan])}
    captures: dict[tuple[Expr | Tensor | None, ...], ir.Scatter] = {}

    def captured(e: Expr) -> Expr | None:
        if not isinstance(e, Read) or e.tensor not in stages:
            return None
        stage = stages[e.tensor]
        n = ir.dimension_along(stage, scan.index)
        shared = _shared_dimensions(stage, stop)
        if n is None or shared is None:
            return None
        if e.args[n] is not build.read(last, _subscripts_of_last(e, shared, stop)):
            return None
        # Of an inner scan, only a step that is read need be kept.
        fixed = [
            None if k in shared or at.free or at.reads_memory else at for k, at in enumerate(e.args)
        ]
        fixed[n] = scan.index
        if (key := (e.tensor, *fixed)) not in captures:
            captures[key] = _capture(e.tensor, fixed, shared, scan.index, stop)
        kept = (at for at, constant in zip(e.args, fixed) if constant is None)
        return build.cast(build.read(captures[key].tensor, kept), e.dtype)

    def extended(statement: ir.Statement) -> ir.Statement:
        if not isinstance(statement, ir.Scan):
            return statement
        own = captures.values() if statement.stop and statement.stop.tensor is last else ()
        return replace(statement, body=(*map(extended, statement.body), *own))

    def reading(stage: ir.Stage, _: tuple[Var, ...]) -> list[ir.Statement]:
        reads_it = last in ir.sources(stage)
        return [stage.map(lambda e: rewrite.transform(e, captured)) if reads_it else stage]

    return tuple(map(extended, ir.expand(body, reading)))


def _shared_dimensions(stage: ir.Stage, stop: ir.Stop) -> dict[int, Var] | None:
    """Those of the stage's tensor along the examples and the outer steps that `stop` has."""
    axes = [index for index in stop.update.indices if isinstance(index, Var)]
    found = {n: axis for axis in axes if (n := ir.dimension_along(stage, axis)) is not None}
    return found if len(found) == len(axes) else None


def _subscripts_of_last(read: Read, shared: Mapping[int, Var], stop: ir.Stop) -> list[Expr]:
    """Those of the element of `stop` that holds the last step of what `read` reads."""
    place = {axis: read.args[n] for n, axis in shared.items()}
    return [rewrite.substitute(index, place) for index in stop.update.indices]


def _capture(
    tensor: Tensor,
    fixed: Iterable[Expr | None],
    shared: Mapping[int, Var],
    step: Var,
    stop: ir.Stop,
) -> ir.Scatter:
    """A copy of `tensor` at the last step, along the dimensions that are not `fixed`."""
    axes = [shared.get(n, axis) for n, axis in enumerate(ir.axes_of(tensor))]
    kept = [axis for axis, at in zip(axes, fixed) if at is None]
    element = build.read(
        tensor, (axis.value if at is None else at for axis, at in zip(axes, fixed))
    )
    dtype = tensor.dtype.computed if tensor.dtype.is_float else tensor.dtype
    copy = Tensor(f"{tensor.name}.last", dtype, tuple(axis.extent for axis in kept))
    update = ir.Update(
        tuple(dict.fromkeys([*stop.update.axes, *kept])),
        tuple(axis.value for axis in kept),
        build.cast(element, dtype),
        step.equals(stop.last),
    )
    return ir.Scatter(copy, reducers.MAX, (update,), stop.span)


def _without_masks(body: Iterable[ir.Statement], steps: tuple[Var, ...] = ()) -> list[ir.Statement]:
    """In the scans that end as soon as their `Stop` has a value, as they have no examples."""
    result: list[ir.Statement] = []
    for statement in body:
        if isinstance(statement, ir.Scan):
            own = (*steps, statement.index)
            statement = replace(statement, body=tuple(_without_masks(statement.body, own)))
            stop = statement.stop
            if stop and all(axis in own or axis.extent is ONE for axis in stop.update.axes):
                running = is_running(statement.index, statement.reverse, stop.last)
                known = {running: TRUE, ~running: FALSE}
                statement = statement.map(functools.partial(rewrite.replace, replacements=known))
        result.append(statement)
    return result


def _without_replay_masks(body: Iterable[ir.Statement]) -> tuple[ir.Statement, ...]:
    """Writes `last` in terms of `steps`, in the stages that have that size anyway."""
    values: dict[Tensor, dict[Expr, Expr]] = {}

    def rule(stage: ir.Stage, _: tuple[Var, ...]) -> list[ir.Statement]:
        for size in ir.sources(stage).intersection(values):
            stage = stage.map(functools.partial(rewrite.replace, replacements=values[size]))
        if isinstance(stage, ir.Measure):
            values[stage.tensor] = _solved(stage)
        return [stage]

    return ir.expand(body, rule)


def _solved(measure: ir.Measure) -> dict[Expr, Expr]:
    """`last` in terms of a size that is `last + 1`, or `L - last` for a reversed scan."""
    match measure.value, rewrite.reads(measure.value):
        case Apply("maximum", (steps, Const(1))), [last] if not steps.reduces:
            if steps is last + 1:
                return {last: measure.size - 1}
            if not (length := steps + last).reads_memory:
                return {last: length - measure.size}
    return {}
