"""Forward mode, as the transpose of reverse mode."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from einsmith.dsl.diagnostics import CompileError, Span
from einsmith.frontend.autodiff.reverse import active_rules, reverse
from einsmith.frontend.ir import program as ir
from einsmith.frontend.ir.nodes import Tensor


def forward(program: ir.Program, wrt: Sequence[Tensor], span: Span) -> ir.Program:
    """The program with more inputs and outputs, after its own.

    The new inputs are a tangent for each of `wrt`, and the new outputs one for each float output.
    Gradients are linear in the cotangents, so their own gradient by the cotangents is the
    Jacobian's product with the tangents, whatever values the cotangents have.
    """
    for rule in active_rules(program, wrt):
        message = f"`{rule.name}` has no forward derivative"
        note = "its `grad` block defines the reverse rule only, and the body's own may not agree"
        raise CompileError(message, rule.span, note=note)
    once = reverse(replace(program, rules=()), wrt, span)
    cotangents = once.inputs[len(program.inputs) :]
    gradients = once.outputs[len(program.outputs) :]
    twice = reverse(replace(once, outputs=gradients), cotangents, span)
    zeros = [ir.zeros(cotangent, span) for cotangent in cotangents]
    inputs = (*program.inputs, *twice.inputs[len(once.inputs) :])
    outputs = (*program.outputs, *twice.outputs[len(gradients) :])
    return ir.Program(inputs, (*zeros, *twice.body), outputs)
