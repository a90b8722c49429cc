"""What a framework must keep between the forward and the backward pass."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from einsmith import backends
from einsmith.dsl.diagnostics import Span
from einsmith.frontend.autodiff.reverse import reverse
from einsmith.frontend.ir import program as ir
from einsmith.frontend.ir.job import Passes
from einsmith.frontend.ir.nodes import Tensor


@dataclass(frozen=True)
class Training:
    passes: Passes
    kept: tuple[bool, ...]
    """For each input and then each output of the forward pass, whether the gradient needs it.

    The outputs are those of the op, then the residuals. The inputs that are kept would be enough
    on their own, as a derivative of higher order recomputes the rest from them.
    """


def training(primal: ir.Program, wrt: Sequence[Tensor], backend: str, span: Span) -> Training:
    joint = reverse(primal, wrt, span)
    passes = backends.find(backend).split(primal, replace(joint, rules=()))
    read = ir.readers(passes.backward.body)
    gradients = joint.outputs[len(primal.outputs) :]
    needed = _needed(joint, [*gradients, *ir.assertions_for(joint.body, gradients)])
    inputs = (tensor in needed or tensor in read for tensor in primal.inputs)
    return Training(passes, (*inputs, *(tensor in read for tensor in passes.forward.outputs)))


def _needed(program: ir.Program, roots: Sequence[Tensor]) -> set[Tensor]:
    """What `roots` depend on, and what the `grad` blocks of those tensors read."""
    needed = ir.needed(program.body, roots)
    rules = [rule for rule in program.rules if needed.intersection(rule.outputs)]
    more = {t for rule in rules for statement in rule.body for t in ir.sources(statement)} - needed
    return _needed(program, [*needed, *more]) if more else needed
