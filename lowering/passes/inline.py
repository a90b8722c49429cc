"""Inlining: substitute a stage into its readers where that costs less than keeping it in memory.

    t[i] = exp(x[i])   ->   y[i] = exp(x[i]) + 1
    y[i] = t[i] + 1

A stage goes into all its readers or into none. The cost is the arithmetic that is repeated, so this
`t` would stay for a reader such as `t[i] * w[j]`, which would compute `exp` again for each `j`.
Outputs, sizes, reductions and stages that read themselves always stay. So do scatters, except
that one whose updates change nothing is a constant. The result has no dead stages.

Numbers that are unpacked from four bits or fewer always go into the sums that read them. They were
packed to save memory, and a product evaluates an operand only once for each of its blocks.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import replace

from einsmith.frontend.ir import program as ir
from einsmith.frontend.ir import rewrite
from einsmith.frontend.ir.build import is_constant
from einsmith.frontend.ir.nodes import Apply, Expr, Read, Reduce, Tensor, Var
from einsmith.lowering import cost
from einsmith.lowering.passes.histories import wasteful_histories

_MAX_EXTRA_CYCLES = 5.0
"""What recomputing may add for each element. Above it, a temporary in cache is cheaper."""
_MAX_REPEATS = 8
"""How many more times a stage may be computed, whatever it costs, to spare a huge history."""
_MAX_NODES = 200
"""In the value of a stage that is inlined."""
_MAX_READER_DEPTH = 100
"""Each substitution rebuilds the reader, so one that kept growing would take quadratic time."""
_MAX_PACKED_VALUES = 16


def inline_cheap_stages(program: ir.Program) -> ir.Program:
    program = program.with_body(program.body)
    current = {stage.tensor: stage for stage in ir.stages(program.body)}
    readers, wasteful = ir.readers(program.body), wasteful_histories(program)
    for tensor in list(current):
        stage = current[tensor] = _without_idle_updates(current[tensor])
        if isinstance(stage, ir.Scatter) and not stage.updates:
            neutral = stage.reducer.neutral(tensor.dtype)
            stage = ir.Define(tensor, ir.axes_of(tensor), neutral, stage.span)
        is_recurrent = tensor in readers[tensor]
        if tensor in program.outputs or is_recurrent or not isinstance(stage, ir.Define):
            continue
        if isinstance(stage, ir.Measure):
            continue
        users = [current[user] for user in readers[tensor] if user in current]
        if _is_profitable(stage, users, tensor in wasteful):
            del current[tensor]
            for user in users:
                current[user.tensor] = _substituted(stage, user)
                for source in stage.sources:
                    readers[source][user.tensor] = user

    def latest(stage: ir.Stage, steps: tuple[Var, ...]) -> list[ir.Statement]:
        return [current[stage.tensor]] if stage.tensor in current else []

    return program.with_body(ir.expand(program.body, latest))


def _without_idle_updates(stage: ir.Stage) -> ir.Stage:
    """Drop a scatter's updates that never happen, or that add zero or the like."""
    if not isinstance(stage, ir.Scatter):
        return stage
    neutral = stage.reducer.neutral(stage.tensor.dtype)
    # A cotangent of zero may have been negated, and `-0.0` is another constant.
    idle = {neutral, -neutral} if neutral.dtype.is_float and is_constant(neutral, 0) else {neutral}
    updates = tuple(u for u in stage.updates if not u.empty and u.value not in idle)
    return replace(stage, updates=updates)


def _substituted(stage: ir.Define, user: ir.Stage) -> ir.Stage:
    def rule(e: Expr) -> Expr | None:
        return stage.at(e.args) if isinstance(e, Read) and e.tensor is stage.tensor else None

    def change(e: Expr) -> Expr:
        return rewrite.transform(e, rule)

    if not isinstance(user, ir.Scatter):
        return user.map(change)
    updates = (u.map(change) if stage.tensor in u.sources else u for u in user.updates)
    return replace(user, updates=tuple(updates))


def _is_profitable(stage: ir.Define, users: Collection[ir.Stage], is_wasteful: bool) -> bool:
    if any(isinstance(u, ir.Define) and u.value.depth > _MAX_READER_DEPTH for u in users):
        # A plain copy does not make its reader any deeper.
        if stage.value.depth > 2:
            return False
    if stage.value.reduces or len(nodes := list(rewrite.walk(stage.value))) > _MAX_NODES:
        return False
    if all(isinstance(u, ir.Define) and isinstance(u.value, Reduce) for u in users):
        if any(map(_is_bit_field, nodes)):
            return True
    # One read takes the place of the read of the temporary, and so costs nothing.
    reads = sum(isinstance(e, Read) for e in nodes)
    cycles = cost.arithmetic(stage.value) + cost.OPERATION * max(0, reads - 1)
    evaluations = sum(
        count
        for user in users
        for part in ir.parts(user)
        if stage.tensor in part.sources
        for count in _evaluations(stage.tensor, _evaluated(part), cost.points(part.axes))
    )
    repeats = evaluations / cost.points(stage.axes) - 1
    return repeats * cycles <= _MAX_EXTRA_CYCLES or (is_wasteful and repeats <= _MAX_REPEATS)


def _is_bit_field(e: Expr) -> bool:
    """Whether `e` takes a few bits out of an integer from memory."""
    if not isinstance(e, Apply) or e.op not in ("and", "shr", "mod", "floordiv"):
        return False
    return e.dtype.is_integer and e.reads_memory and e.bounds[1] - e.bounds[0] < _MAX_PACKED_VALUES


def _evaluated(part: ir.Part) -> list[Expr]:
    """An assertion looks at its guard only where the index is out of range."""
    return [part.index, part.extent] if isinstance(part, ir.Assert) else part.expressions


def _evaluations(tensor: Tensor, roots: Collection[Expr], times: int) -> Iterator[int]:
    """How often each read of `tensor` is evaluated, if `roots` are evaluated so many `times`."""
    for e in rewrite.walk(*roots, enter=lambda e: e.reads_memory and not isinstance(e, Reduce)):
        if isinstance(e, Read) and e.tensor is tensor:
            yield times
        elif isinstance(e, Reduce):
            yield from _evaluations(tensor, e.args, times * cost.points(e.axes))
