"""`stop if`: gives a scan a `Stop`, and sends reads of its later steps to the last one that ran.

    scan t < L {                          scan t < L {
        x[t] = f(x[t - 1])                    x[t] = where(t <= last, f(x[t - 1]), 0)
        stop if x[t] < 1           ->         last min= t if x[t] < 1 or t == L - 1
    }                                     }
    y = x[L - 1]                          y = x[last]

`t <= last` holds at every step of this scan, and lowering removes it. It is there for batching,
after which `last` has an element for each example. One that has stopped must then raise nothing,
run no loop that data ends, and pass no gradient, while the others go on.

A name that outlives the scan stands for a copy, `x'[t] = x[minimum(t, last)]`, which has all the
steps. `keep_last_steps` then shrinks what is read only at its last step, as that copy is here.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace

from einsmith.dsl import syntax as s
from einsmith.dsl.diagnostics import CompileError
from einsmith.frontend.elaborate import expressions
from einsmith.frontend.elaborate.frame import Frame
from einsmith.frontend.elaborate.values import truth
from einsmith.frontend.ir import build, reducers, rewrite
from einsmith.frontend.ir import program as ir
from einsmith.frontend.ir.dtypes import I64
from einsmith.frontend.ir.nodes import FALSE, ONE, TRUE, ZERO, Expr, Read, Tensor, Var
from einsmith.frontend.transforms.stopping import final_step, is_running

_Place = tuple[ir.Stage, tuple[ir.Scan, ...]]
"""A stage, and the scans around it."""


def stop(frame: Frame, statement: s.Stop, first_rule: int) -> None:
    """End the scan whose body `frame` holds. Its calls have the rules from `first_rule` on."""
    condition = expressions.scalar(statement.condition, frame.scope)
    *outer, step = frame.scope.steps
    if step.index.extent in (ZERO, ONE) or truth(condition) is FALSE:
        return
    axes = (*(each.index for each in outer), step.index)
    last = Tensor("last", I64, tuple(axis.extent for axis in axes[:-1]))
    at = tuple(axis.value for axis in axes[:-1])
    ends = truth(condition) | step.index.equals(final_step(step.index, step.reverse))
    reducer = reducers.MAX if step.reverse else reducers.MIN
    frame.body += frame.assertions.before(last, condition.checks, axes)
    running = is_running(step.index, step.reverse, build.read(last, at))
    update = ir.Update(axes, at, step.index, running & ends)
    frame.body[:] = (
        *_only_where(running, frame.body),
        ir.Stop(last, reducer, (update,), statement.span),
    )
    frame.rules[first_rule:] = [
        replace(rule, body=_only_where(running, rule.body)) for rule in frame.rules[first_rule:]
    ]


def _only_where(running: Expr, body: Iterable[ir.Statement]) -> tuple[ir.Statement, ...]:
    def rule(stage: ir.Stage, _: tuple[Var, ...]) -> list[ir.Statement]:
        if isinstance(stage, ir.Define):
            return [replace(stage, value=build.where(running, stage.value))]
        if isinstance(stage, ir.Assert):
            return [replace(stage, guard=running & stage.guard)]
        if isinstance(stage, ir.Stop):
            # For an example that has stopped, an inner scan ends at its first step.
            update = replace(stage.update, guard=~running | stage.update.guard)
            return [replace(stage, updates=(update,))]
        updates = (replace(update, guard=running & update.guard) for update in stage.updates)
        return [replace(stage, updates=tuple(updates))]

    return ir.expand(body, rule)


def redirect_reads(frame: Frame) -> None:
    """For the outermost scan that ends `frame.body`, whose tensors `frame.scope` still has."""
    nest = frame.body[-1]
    own = {step.index for step in frame.steps.values()}
    places = {
        stage.tensor: (stage, scans)
        for stage, scans in ir.stages_in_scans([nest])
        if any(scan.stop and scan.index in own for scan in scans)
    }
    named = {
        name: value
        for name, tensor in frame.scope.recurrent.items()
        if (value := tensor.value) and value.tensor in places
    }
    places = {value.tensor: places[value.tensor] for value in named.values()}

    def redirected(stage: ir.Stage, steps: tuple[Var, ...]) -> list[ir.Statement]:
        def rule(e: Expr) -> Expr | None:
            if isinstance(e, Read) and e.tensor in places:
                return _after_stops(e.args, places[e.tensor], steps)
            return None

        return [stage.map(lambda e: rewrite.transform(e, rule))]

    frame.body[-1:] = ir.expand([nest], redirected)
    for name, value in named.items():
        axes, place = ir.axes_of(value.tensor), places[value.tensor]
        element = _after_stops([axis.value for axis in axes], place, ())
        frame.body.append(copy := ir.Define(replace(value.tensor), axes, element, place[0].span))
        frame.scope.assign(name, replace(value, tensor=copy.tensor))


def _after_stops(subscripts: Sequence[Expr], place: _Place, steps: Collection[Var]) -> Expr:
    """A read of the tensor at `place`, by a reader in the scans whose indices are `steps`."""
    stage, scans = place
    at, outer = list(subscripts), list[Expr]()
    still_runs = TRUE  # Whether the reader is in the very run of the scan that it reads.
    for scan in scans:
        index, n = scan.index, ir.dimension_along(stage, scan.index)
        if index.extent is ONE:
            outer.append(ZERO)
            continue
        if n is None:
            message = (
                f"the scatters into `{stage.tensor.name}` have `{index.name}` in different places"
            )
            raise CompileError(
                message, stage.span, note="a scan that stops needs one axis of steps"
            )
        still_runs = still_runs if index in steps else FALSE
        if stop := scan.stop:
            last, final = build.read(stop.tensor, outer), final_step(index, scan.reverse)
            nearer = (build.maximum if scan.reverse else build.minimum)(at[n], last)
            step = build.select(at[n].equals(final), last, nearer)
            if stage.tensor.shape[n] is not index.extent:
                step = build.select(at[n] < index.extent, step, at[n])
            at[n] = build.select(still_runs, at[n], step)
        still_runs &= at[n].equals(index.value)
        outer.append(at[n])
    return build.read(stage.tensor, at)


def keep_last_steps(program: ir.Program) -> ir.Program:
    """Drop each axis of steps along which a tensor is read only at the last one.

        norm[t] = sum(x'[t, i] ** 2)   ->   norm = sum(x'[L - 1, i] ** 2)
        y = norm[L - 1]                     y = norm

    This cannot wait for lowering, as the gradient of the first form would visit every step.
    """
    in_rules = [statement for rule in program.rules for statement in rule.body]
    ends = {
        (scan.index.extent, final_step(scan.index, scan.reverse))
        for scan, _ in ir.stopping_scans([*program.body, *in_rules])
    }
    if not ends:
        return program
    whole = {*program.outputs, *ir.assertions([*program.body, *in_rules])}
    for rule in program.rules:
        whole.update(rule.outputs, *rule.gradients)
    live = ir.needed([*program.body, *in_rules], whole)
    located = [
        (stage, {scan.index for scan in scans})
        for stage, scans in ir.stages_in_scans([*program.body, *in_rules])
        if stage.tensor in live
    ]
    current = {stage.tensor: stage for stage, _ in located}
    readers = ir.readers(current.values())
    for stage, steps in reversed(located):
        if stage.tensor not in whole and stage.tensor not in readers[stage.tensor]:
            _shrink(stage.tensor, steps, ends, current, readers[stage.tensor])

    def latest(stage: ir.Stage, _: tuple[Var, ...]) -> list[ir.Statement]:
        return [current[stage.tensor]] if stage.tensor in current else []

    rules = tuple(replace(rule, body=ir.expand(rule.body, latest)) for rule in program.rules)
    return replace(program, body=ir.expand(program.body, latest), rules=rules)


def _shrink(
    tensor: Tensor,
    steps: Collection[Var],
    ends: Collection[tuple[Expr, Expr]],
    current: dict[Tensor, ir.Stage],
    readers: Collection[Tensor],
) -> None:
    """`current` has each stage under the tensor that it had at first."""
    stage = current[tensor]
    reads = [r for reader in readers for r in ir.reads(current[reader]) if r.tensor is tensor]
    if not isinstance(stage, ir.Define) or not reads:
        return
    fixed = {
        axis: at
        for n, (axis, at) in enumerate(zip(stage.axes, reads[0].args))
        if axis not in steps and (axis.extent, at) in ends and all(r.args[n] is at for r in reads)
    }
    if not fixed:
        return
    kept = [n for n, axis in enumerate(stage.axes) if axis not in fixed]
    small = replace(tensor, shape=tuple(tensor.shape[n] for n in kept))
    axes = tuple(stage.axes[n] for n in kept)
    current[tensor] = ir.Define(small, axes, rewrite.substitute(stage.value, fixed), stage.span)

    def rule(e: Expr) -> Expr | None:
        is_old = isinstance(e, Read) and e.tensor is tensor
        return build.read(small, (e.args[n] for n in kept)) if is_old else None

    for reader in readers:
        current[reader] = current[reader].map(lambda e: rewrite.transform(e, rule))
