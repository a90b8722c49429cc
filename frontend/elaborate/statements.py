"""Walks the statements of an op, and of the ops that it calls, and gives a tensor program.

A call is inlined, an `if` is decided, and a `require` or a `const` is evaluated, so none of these
leaves a statement behind. Those that do have a module each: `definitions`, `scatters`, `scans`
and `sliced_calls`.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

from einsmith.dsl import syntax as s
from einsmith.dsl.diagnostics import CompileError, Error, ShapeError, Span, add_note
from einsmith.frontend.elaborate import (
    checks,
    definitions,
    early_exits,
    expressions,
    gradient_rules,
    scans,
    scatters,
    signature,
    sliced_calls,
    slices,
    tracing,
)
from einsmith.frontend.elaborate.assertions import Assertions
from einsmith.frontend.elaborate.frame import Frame
from einsmith.frontend.elaborate.scope import Scope
from einsmith.frontend.elaborate.sizes import Sizes
from einsmith.frontend.elaborate.values import TensorValue, Value, depends_on_data
from einsmith.frontend.ir import build
from einsmith.frontend.ir import program as ir
from einsmith.frontend.ir.dtypes import COMPLEX, DType
from einsmith.frontend.ir.nodes import Tensor
from einsmith.frontend.sema.calls import call_on_elements
from einsmith.frontend.sema.units import Unit


def elaborate(
    unit: Unit,
    op: s.Operator,
    arguments: Mapping[str, Tensor | Value],
    sizes: Sizes,
    with_locals: bool = False,
) -> ir.Program:
    """The program for `op`. Its inputs are the tensors among `arguments`, in their order.

    `with_locals` makes an output of every tensor that the op assigns, in the order of assignment.
    """
    inputs = tuple(value for value in arguments.values() if isinstance(value, Tensor))
    values = {
        name: TensorValue(v, v.dtype, v.shape, is_input=True) if isinstance(v, Tensor) else v
        for name, v in arguments.items()
    }
    frame = Frame(signature.bind(unit, op, values, sizes), [], [], Assertions())
    outputs = []
    try:
        results = outputs_of(frame, op)
    except ShapeError as error:
        for name in COMPLEX:
            if isinstance(bound := frame.scope.names.get(name), DType) and not bound.is_complex:
                add_note(error, f"`{name}` stands for {bound} here, as its argument is not complex")
        raise
    for output, value in zip(op.outputs, results):
        stored = frame.store(output.name.text, value, value.settled, output.span, final=True)
        outputs.append(stored.tensor)
    if with_locals:
        outputs = list(_assigned(frame, outputs, op.name.span))
    program = ir.Program(inputs, tuple(frame.body), tuple(outputs), tuple(frame.rules))
    program = frame.assertions.only_needed(program, {value.tensor for value in results})
    return early_exits.keep_last_steps(program)


def _assigned(frame: Frame, outputs: Sequence[Tensor], span: Span) -> Iterator[Tensor]:
    """The `outputs`, and among them a copy of each local, in the type that it is held in.

    An element whose check would fail has no value, and no output needs it, or the op would raise.
    It becomes NaN, or else zero.
    """
    stored = {tensor.name: tensor for tensor in outputs}
    computed = {stage.tensor for stage in ir.stages(frame.body)}
    in_rules = {stage.tensor for rule in frame.rules for stage in ir.stages(rule.body)}
    in_rules.update(*(rule.cotangents for rule in frame.rules))
    for name, value in frame.scope.names.maps[-1].items():
        if name in stored:
            yield stored[name]
        elif isinstance(value, TensorValue) and value.tensor not in in_rules:
            if name in frame.assigned or (name in frame.declared and value.tensor in computed):
                dtype = value.settled if value.rounds or value.weak else value.tensor.dtype
                axes = ir.axes_of(tensor := Tensor(name, dtype, value.shape))
                element = value.read(tuple(axis.value for axis in axes))
                valid, missing = ~checks.failure(element.checks), math.nan if dtype.is_float else 0
                copy = build.where(valid, element.stored(dtype), missing)
                frame.body.append(ir.Define(tensor, axes, copy, span))
                yield tensor


def outputs_of(frame: Frame, op: s.Operator) -> list[TensorValue]:
    """The outputs of `op`, whose parameters `frame` has in scope."""
    gradient = frame.scope.unit.gradients.get(op.name.text)
    for node in [*s.walk(op), *(s.walk(gradient) if gradient else ())]:
        if isinstance(node, s.Scatter):
            frame.scattered.add(node.target.base.span.text)
    # Preconditions come first, as an output's type may not make sense without them.
    leading = next((n for n, x in enumerate(op.body) if not isinstance(x, s.Require)), 0)
    frame.source = op.body
    _block(frame, op.body[:leading])
    for output in op.outputs:
        if output.type:
            name = output.name.text
            frame.declare(name, signature.declared(name, output.type, frame.scope), output.span)
    _block(frame, op.body[leading:])
    if gradient:
        gradient_rules.add_rule(frame, op, gradient, _block)
    return [frame.tensor(output.name) for output in op.outputs]


def _block(frame: Frame, body: Iterable[s.Node]) -> None:
    for statement in body:
        _statement(frame, statement)


def _statement(frame: Frame, statement: s.Node) -> None:
    scope = frame.scope
    match statement:
        case s.Assign(_, _, s.Call(callee)) if not isinstance(scope.names.get(callee.text), DType):
            statement = call_on_elements(statement, scope.unit) or statement
    match statement:
        case s.SlicedCall():
            sliced_calls.call(frame, statement, _results)
        case s.Assign(target, tuple() as binders, value):
            definitions.define(frame, target, binders, value)
        case s.Assign(target, None, value):
            _assign_whole(frame, [target], value)
        case s.Unpack(targets, value):
            _assign_whole(frame, targets, value)
        case s.Scatter():
            scatters.scatter(frame, statement)
        case s.Scan():
            scans.scan(frame, statement, _block)
        case s.Let(name, type_) if name.text not in frame.assigned:
            frame.declare(name.text, signature.declared(name.text, type_, scope), name.span)
        case s.Let(name):
            raise CompileError(f"`{name.text}` is declared after it is assigned", name.span)
        case s.Const(name, value):
            scope.assign(name.text, _constant(value, scope))
        case s.If(condition, then, otherwise):
            _block(frame, then if expressions.decide(condition, scope) else otherwise)
        case s.Require(condition, message) if not expressions.decide(condition, scope):
            message = message or f"the requirement `{condition.span.text}` does not hold"
            raise ShapeError(message, condition.span, note=scope.values_in(condition))


def _constant(node: s.Node, scope: Scope) -> Value:
    value = expressions.evaluate(node, scope)
    if depends_on_data(value):
        note = "without `const`, it is a tensor"
        raise CompileError("a constant cannot depend on data", node.span, note=note)
    return value


def _assign_whole(frame: Frame, targets: Sequence[s.Name], node: s.Node) -> None:
    values = _results(frame, node)
    tensors = [definitions.as_tensor(frame, v, targets[0].text, node.span) for v in values]
    for target, tensor in zip(targets, tensors):
        definitions.assign_whole(frame, target, tensor)


def _results(frame: Frame, node: s.Node) -> Sequence[Value]:
    """The outputs of a call of an op, or the one value of any other expression."""
    scope = frame.scope
    if slices.is_slice(node, scope):
        return [slices.argument(frame, node)]
    if isinstance(node, s.Call) and not scope.unit.is_builtin(node.callee.text, whole=True):
        if not isinstance(scope.names.get(node.callee.text), DType):
            unit, callee = scope.unit.resolve(node.callee)
            if isinstance(callee, s.Operator):
                return _inline(frame, unit, callee, node)
    return [expressions.evaluate(node, scope)]


def _inline(frame: Frame, unit: Unit, op: s.Operator, call: s.Call) -> list[TensorValue]:
    inputs = [parameter.name.text for parameter in op.inputs]
    nodes = dict(zip(inputs, call.arguments)) | {k.name: k.value for k in call.keywords}
    arguments: dict[str, Value] = {}
    for name, node in nodes.items():
        (value,) = _results(frame, node)
        if name in inputs and value is not None:
            value = definitions.as_tensor(frame, value, name, node.span)
        arguments[name] = value
    try:
        scope = signature.bind(unit, op, arguments, frame.scope.sizes)
        scope = replace(scope, indices=frame.scope.indices)
        trace = tracing.ACTIVE.get()
        with trace.inlining(call, frame.body, frame.rules) if trace else contextlib.nullcontext():
            return outputs_of(Frame(scope, frame.body, frame.rules, frame.assertions), op)
    except Error as error:
        add_note(error, f"in the call of `{call.callee.text}` at {call.span}")
        raise
