"""`grad` blocks, which replace the derivative of an op's body.

The op's outputs become `stop_gradient` of what its body computed. The block's statements go into a
`GradientRule` beside the program, which reverse mode applies when it reaches those outputs.

The rule names copies of the inputs and outputs. An op may return its input, or get one tensor for
two inputs, and the rule must still apply to this call alone.
"""

from __future__ import annotations

from dataclasses import replace

from einsmith.dsl import syntax as s
from einsmith.dsl.diagnostics import Span
from einsmith.frontend.elaborate.frame import ElaborateBlock, Frame
from einsmith.frontend.elaborate.values import TensorValue
from einsmith.frontend.ir import build
from einsmith.frontend.ir import program as ir
from einsmith.frontend.ir.nodes import Tensor


def add_rule(frame: Frame, op: s.Operator, gradient: s.Gradient, block: ElaborateBlock) -> None:
    """`frame` has been through the body of `op`."""
    span = gradient.name.span
    inputs = _declare_gradients(frame, op, span)
    outputs, cotangents = _detach_outputs(frame, op, span)
    body, frame.body = frame.body, []
    frame.source = gradient.body
    block(frame, gradient.body)
    gradients = []
    for name, tensor in inputs.items():
        if name in frame.assigned and tensor.dtype.is_float:
            result = frame.tensor(s.Name(name, span=span))
            result = frame.store(name, result, tensor.dtype, span, final=True)
            gradients.append((tensor, result.tensor))
    frame.rules.append(
        ir.GradientRule(
            outputs, cotangents, tuple(frame.body), tuple(gradients), op.name.text, span
        )
    )
    frame.body = body


def _declare_gradients(frame: Frame, op: s.Operator, span: Span) -> dict[str, Tensor]:
    """Declare `d.x` for each input `x`. Gives a copy of `x` under that name."""
    copies = {}
    for parameter in op.inputs:
        name = parameter.name.text
        if isinstance(value := frame.scope.names[name], TensorValue):
            dtype, shape = value.dtype.computed, value.shape
            copies[f"d.{name}"] = frame.store(name, value, dtype, span).tensor
            gradient = Tensor(f"d.{name}", dtype, shape)
            frame.declared[gradient.name] = TensorValue(gradient, dtype, shape, value.packs)
    return copies


def _detach_outputs(
    frame: Frame, op: s.Operator, span: Span
) -> tuple[tuple[Tensor, ...], tuple[Tensor, ...]]:
    """Replace each float output `y` by a copy without a derivative, and give `d.y` a tensor."""
    outputs, cotangents = [], []
    for output in op.outputs:
        name, value = output.name.text, frame.tensor(output.name)
        if value.dtype.is_float:
            copy = frame.store(name, value, value.dtype.computed, span)
            frame.body[-1] = frame.body[-1].map(lambda e: build.apply("stop_gradient", e))
            cotangent = replace(copy.tensor, name=f"d.{name}")
            value = replace(value, axes=None, deferred=None)
            frame.scope.assign(name, replace(value, tensor=copy.tensor, deferred=copy.deferred))
            frame.scope.assign(cotangent.name, replace(value, tensor=cotangent, rounds=False))
            outputs.append(copy.tensor)
            cotangents.append(cotangent)
    return tuple(outputs), tuple(cotangents)
