"""Scans, whose tensors may be read above their definitions.

    scan t < L { h[t, d] = (h[t - 1, d] ?? 0) * 0.5 + x[t, d] }

The type and shape of `h` come from the right side, which reads `h`. So they are found as a fixed
point. The first pass over the body takes a read of a tensor that has no type yet to be its
fallback, or else `reads.UNTYPED`. Each later pass starts from the types that the last one found,
and discards that one's statements. The pass that changes no type is the result.

A call on slices cannot be made before their shapes are known, and may refuse types that are not
final. A pass therefore leaves it out, and its error counts only if that pass is the last.
"""

from __future__ import annotations

from dataclasses import replace

from einsmith.dsl import syntax as s
from einsmith.dsl.diagnostics import CompileError
from einsmith.frontend.elaborate import early_exits, expressions
from einsmith.frontend.elaborate.frame import ElaborateBlock, Frame
from einsmith.frontend.elaborate.scope import Recurrent, Step
from einsmith.frontend.elaborate.slices import UnknownShapeError
from einsmith.frontend.elaborate.values import weak
from einsmith.frontend.ir import program as ir
from einsmith.frontend.ir.nodes import FALSE, ZERO, Var
from einsmith.frontend.sema import indices

_MAX_PASSES = 12


def scan(frame: Frame, statement: s.Scan, block: ElaborateBlock) -> None:
    if frame.scope.steps:
        # The outermost scan repeats for all those inside it.
        _one_pass(frame, statement, block)
        return
    outside = frame.scope
    stops = any(isinstance(node, s.Stop) for node in s.walk(statement))
    # A reader of a step that never ran would make that step's checks, so none is left to readers.
    names = indices.assigned_names(statement.body)
    recurrent = {name.text: Recurrent(read_early=stops) for name in names}
    frame.scope = replace(outside, recurrent=recurrent)
    length, assigned, scatters = len(frame.body), frame.assigned, frame.scatters
    rules = len(frame.rules)
    for _ in range(_MAX_PASSES):
        del frame.body[length:], frame.rules[rules:]
        frame.postponed, frame.hoisted = [], []
        frame.assigned, frame.scatters = set(assigned), dict(scatters)
        frame.converged, frame.without_range = True, []
        for tensor in recurrent.values():
            tensor.defined = False
        _one_pass(frame, statement, block)
        # Those that no branch defines are not tensors of this scan after all.
        for name in [name for name, tensor in recurrent.items() if not tensor.defined]:
            del recurrent[name]
        if frame.converged:
            break
    if frame.postponed:
        # A call that failed may be the reason that another lacks a shape.
        raise min(frame.postponed, key=lambda error: isinstance(error, UnknownShapeError))
    if not frame.converged:
        raise CompileError("the types and shapes of this scan depend on themselves", statement.span)
    if frame.without_range:
        raise indices.no_range(frame.without_range[0])
    frame.body[length:length] = frame.hoisted
    if stops:
        early_exits.redirect_reads(frame)
    frame.scope = outside


def _one_pass(frame: Frame, statement: s.Scan, block: ElaborateBlock) -> None:
    outside, body = frame.scope, frame.body
    extent = outside.size(expressions.scalar(statement.stop, outside), statement.stop.span)
    step = Step(Var(statement.index.text, extent), statement.reverse)
    step = frame.steps.setdefault(statement, step)
    inside = outside.with_names({statement.index.text: weak(step.index.value)})
    inside = inside.inside(1, statement.index.span)
    if extent is ZERO:
        inside = inside.assuming([FALSE])
    frame.scope, frame.body = replace(inside, steps=(*outside.steps, step)), []
    first_rule = len(frame.rules)
    block(frame, (node for node in statement.body if not isinstance(node, s.Stop)))
    if statement.body and isinstance(stop := statement.body[-1], s.Stop):
        early_exits.stop(frame, stop, first_rule)
    body.append(ir.Scan(step.index, step.reverse, tuple(frame.body), statement.span))
    frame.scope, frame.body = outside, body
