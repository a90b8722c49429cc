"""Forward mode, as the transpose of reverse mode.

Reverse mode gives a program that is linear in its cotangent: `d_x = transpose(J) d_y`. Its own
gradient by `d_y`, with the tangent `v` of `x` as the cotangent of `d_x`, is therefore `J v`:

    y[i] = sin(x[i])   ->   d_x[i] = d_y[i] * cos(x[i])   ->   tangent[i] = v[i] * cos(x[i])

The result does not depend on `d_y`, so zeros stand for it. This needs no second set of rules, and
no rule for scans or scatters. The price is that an op with a `grad` block has no forward mode.
"""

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
