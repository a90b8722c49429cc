"""Splits a program and its gradient into a forward and a backward pass.

It takes the normalized joint program, whose inputs and outputs are the primal's and then the
cotangents and the gradients. A forward value that the backward pass needs is either saved, as one
more output of the forward pass (a residual), or recomputed. For `y[i] = x[i] / sum(x[j])`, the
forward pass gives `y` and the sum, and the backward pass takes `x`, `y`, the sum and `d_y`.

Inputs and outputs cost nothing to keep. A reduction or a scan is saved unless it is much larger
than the arguments, as the scores of attention are. An element-wise stage is saved only if it is
both small and slow to compute. What a mask lets both passes keep as a band is never saved, as a
residual would have to be whole.

The backward pass repeats the forward pass's assertions only if it reads none of its results, or if
it may run after their failure and has a loop that bad data could make endless.
"""

from __future__ import annotations

from einsmith.frontend.ir import program as ir
from einsmith.frontend.ir import rewrite
from einsmith.frontend.ir.job import Passes
from einsmith.frontend.ir.nodes import Reduce, Tensor
from einsmith.lowering import cost
from einsmith.lowering.passes.bands.driver import narrow_bands
from einsmith.lowering.schedule.groups import Group

_SMALL_BYTES = 1 << 16
_SLOW_CYCLES = 10
_MIN_RATIO = 2
"""A reduction or a scan may always be this many times the size of the largest argument."""
_TERMS_PER_RATIO = 32
"""A sum of 320 terms may be 10 times that size."""
_HUGE_BYTES = 32 << 20
_HUGE_RATIO = 4
"""A sum of `_HUGE_BYTES` may be only this many times the size of the arguments and its operands."""


def split_at_residuals(primal: ir.Program, joint: ir.Program, asynchronous: bool = False) -> Passes:
    cotangents = joint.inputs[len(primal.inputs) :]
    gradients = joint.outputs[len(primal.outputs) :]
    backward_only = _dependents(joint, {*cotangents, *gradients})
    largest = max(map(cost.size_in_bytes, (*primal.inputs, *primal.outputs)))
    # The memory for residuals is allocated before the forward pass runs.
    sized_by_data = _dependents(joint, {s.tensor for s in joint.body if isinstance(s, ir.Measure)})
    whole = {stage.tensor for stage in ir.stages(narrow_bands(joint).body)}
    worth_saving = [
        stage.tensor
        for stage, scans in ir.stages_in_scans(joint.body)
        if stage.tensor not in backward_only
        and stage.tensor not in sized_by_data
        and stage.tensor in whole
        and not isinstance(stage, ir.Assert)
        and _is_worth_saving(stage, bool(scans), largest)
    ]
    made = set(ir.assertions(primal.body)) - backward_only
    available = [*primal.outputs, *worth_saving]
    # A framework may drop a forward pass that nothing reads, and its assertions with it.
    repeats = ir.needed(joint.body, gradients, available).isdisjoint(available)
    if asynchronous and Group(ir.prune(joint.body, gradients, available), ()).loops_on_data:
        repeats = True
    checks = ir.assertions_for(joint.body, gradients, available)
    results = [*gradients, *(check for check in checks if repeats or check not in made)]
    needed = ir.needed(joint.body, results, available)
    # A scan that runs again must find its own exit again.
    while stops := {
        stop.tensor
        for scan, stop in ir.stopping_scans(joint.body)
        if stop.tensor in worth_saving and needed.intersection(ir.written(scan)) - {*available}
    }:
        worth_saving = [tensor for tensor in worth_saving if tensor not in stops]
        available = [*primal.outputs, *worth_saving]
        needed = ir.needed(joint.body, results, available)
    residuals = [t for t in worth_saving if t in needed and t not in primal.outputs]
    kept = (*primal.outputs, *residuals)
    # A residual that only a `grad` block reads has its assertions in that block.
    made |= set(ir.assertions_for(joint.body, residuals) if residuals else ()) - backward_only
    forward = ir.Program(primal.inputs, ir.prune(joint.body, [*kept, *made]), kept)
    body = ir.prune(joint.body, results, kept)
    return Passes(forward, ir.Program((*primal.inputs, *kept, *cotangents), body, gradients))


def _dependents(program: ir.Program, roots: set[Tensor]) -> set[Tensor]:
    """`roots` and all that is computed from them."""
    found, count = set(roots), 0
    # A scan's stage may read a later one, so it can take several sweeps.
    while count < len(found):
        count = len(found)
        for stage in ir.stages(program.body):
            if not found.isdisjoint(ir.sources(stage)):
                found.add(stage.tensor)
    return found


def _is_worth_saving(stage: ir.Stage, recurrent: bool, largest: int) -> bool:
    """A tensor may outgrow the arguments in proportion to the work in each of its elements."""
    reductions = [e for e in rewrite.walk(*stage.expressions) if isinstance(e, Reduce)]
    if isinstance(stage, ir.Define) and not reductions and not recurrent:
        # While it stays in the cache, reading it back is quicker than a function such as `exp`.
        small = cost.size_in_bytes(stage.tensor) <= _SMALL_BYTES
        return small and cost.arithmetic(stage.value) >= _SLOW_CYCLES
    size, operands = cost.size_in_bytes(stage.tensor), map(cost.size_in_bytes, ir.sources(stage))
    # Such a sum, like a language model's logits, would set the peak memory however long it is.
    if not recurrent and size > max(_HUGE_BYTES, _HUGE_RATIO * max([largest, *operands])):
        return False
    terms = sum(cost.points(e.axes) for e in reductions)
    ratio = max(_MIN_RATIO, terms / _TERMS_PER_RATIO)
    return size <= max(_SMALL_BYTES, ratio * largest)
