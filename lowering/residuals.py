"""Decides what the forward pass saves for the backward pass, and what that one recomputes."""

from __future__ import annotations

from einsmith.frontend.ir import program as ir
from einsmith.frontend.ir import rewrite
from einsmith.frontend.ir.job import Passes
from einsmith.frontend.ir.nodes import Reduce, Tensor
from einsmith.lowering import cost, simplify

_SMALL_BYTES = 1 << 16
_SLOW_CYCLES = 10
_MIN_RATIO = 2
_TERMS_PER_RATIO = 32


def split(primal: ir.Program, joint: ir.Program) -> Passes:
    """Inputs and outputs are free to keep. Of the rest, save what is small or dear."""
    cotangents = joint.inputs[len(primal.inputs) :]
    gradients = joint.outputs[len(primal.outputs) :]
    joint = simplify.run(simplify.NORMALIZE, joint, added=gradients)
    stages = {s.tensor: (s, bool(scans)) for s, scans in ir.stages_in_scans(joint.body)}
    backward_only = _dependents(joint, {*cotangents, *gradients})
    largest = max(map(cost.size, (*primal.inputs, *primal.outputs)))
    worth_saving = [
        tensor
        for tensor, (stage, recurrent) in stages.items()
        if tensor not in backward_only
        and not isinstance(stage, ir.Assert)
        and _is_worth_saving(stage, recurrent, largest)
    ]
    # A framework may drop a forward pass whose results it does not use, so both passes check.
    available = [*primal.outputs, *worth_saving]
    results = [*gradients, *ir.assertions_for(joint.body, gradients, available)]
    needed = ir.needed(joint.body, results, available)
    saved = [tensor for tensor in worth_saving if tensor in needed and tensor not in primal.outputs]
    kept = (*primal.outputs, *saved)
    checks = set(ir.assertions(primal.body)) - backward_only
    forward = ir.Program(primal.inputs, ir.prune(joint.body, [*kept, *checks]), kept)
    body = ir.prune(joint.body, results, kept)
    return Passes(forward, ir.Program((*primal.inputs, *kept, *cotangents), body, gradients))


def _dependents(program: ir.Program, roots: set[Tensor]) -> set[Tensor]:
    """A scan's stage may read a later one, so it can take several passes."""
    found, count = set(roots), 0
    while count < (count := len(found)):
        for stage in ir.stages(program.body):
            if not found.isdisjoint(ir.sources(stage)):
                found.add(stage.tensor)
    return found


def _is_worth_saving(stage: ir.Stage, recurrent: bool, largest: int) -> bool:
    """A tensor may outgrow the arguments in proportion to the work in each of its elements."""
    reductions = [e for e in rewrite.walk(*stage.expressions) if isinstance(e, Reduce)]
    if isinstance(stage, ir.Define) and not reductions and not recurrent:
        # While it stays in the cache, reading it back is quicker than a function such as `exp`.
        return (
            cost.size(stage.tensor) <= _SMALL_BYTES and cost.arithmetic(stage.value) >= _SLOW_CYCLES
        )
    terms = sum(cost.points(e.axes) for e in reductions)
    ratio = max(_MIN_RATIO, terms / _TERMS_PER_RATIO)
    return cost.size(stage.tensor) <= max(_SMALL_BYTES, ratio * largest)
