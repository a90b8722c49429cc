"""Chooses the kernel for a pass, and says where in XLA's buffers it finds its arguments."""

from __future__ import annotations

from collections.abc import Sequence

from einsmith._dispatch import bridges
from einsmith._dispatch.dispatcher import Dispatcher
from einsmith._dispatch.plan import Kernel, Plan
from einsmith._dispatch.workspace import NO_STAMP, layout
from einsmith.backends.cpu.entry import Place, Record
from einsmith.backends.cpu.executable import Executable
from einsmith.dsl.diagnostics import BackendError, ShapeError
from einsmith.frontend.ir import program as ir
from einsmith.jax._passes import Buffer, Pass, packed


def record(
    pass_: Pass, operands: Sequence[Buffer], results: Sequence[Buffer], stamp: int | None
) -> tuple[Record, int]:
    """The record for `einsmith_call`, and the stamp that it gives to the workspace or is for.

    `stamp` is the one that a backward pass has found. None stands for this process's own.
    """
    plan = pass_.call.plan(pass_.shapes(operands))
    places: list[Place] = [(n, 0) for n in range(len(operands) + len(results))]
    if pass_.kind == "backward":
        kernel, arguments, stamp = _backward(pass_, plan, operands, stamp)
        _check(pass_, kernel, results)
        places = [*arguments, *places[len(operands) :]]
    else:
        room = results[-1].shape[0] if pass_.workspace else 0
        kernel, offsets, stamp = _forward(pass_, plan, room)
        _check(pass_, kernel, results[: len(plan.output_types)])
        workspace = len(operands) + len(plan.output_types)
        places[workspace:] = [(workspace, offset) for offset in offsets]
    executable = kernel.compiled.executable
    assert isinstance(executable, Executable)
    tensors = [bridges.unread(*buffer) for buffer in (*operands, *results)]
    return Record(executable, kernel.values, tensors, places), stamp


def _forward(pass_: Pass, plan: Plan, room: int) -> tuple[Kernel, Sequence[int], int]:
    if pass_.kind == "forward":
        kernel = plan.forward(pass_.wrt)
        if (saved := layout(plan, kernel)).size <= room:
            return kernel, saved.offsets, saved.stamp
    return plan.call, (), NO_STAMP


def _backward(
    pass_: Pass, plan: Plan, operands: Sequence[Buffer], stamp: int | None
) -> tuple[Kernel, list[Place], int]:
    forward = plan.forward(pass_.wrt)
    saved, numbers = layout(plan, forward), pass_.operands(range(len(operands)))
    stamp = saved.stamp if stamp is None else stamp
    inputs = [_whole(numbers.inputs.get(name)) for name in pass_.call.names]
    outputs = [_whole(numbers.outputs.get(n)) for n in range(len(plan.output_types))]
    residuals: list[Place] = [None] * len(saved.offsets)
    if (n := numbers.workspace) is not None and stamp == saved.stamp:
        if saved.size <= operands[n].shape[0]:
            residuals = [(n, offset) for offset in saved.offsets]
    arguments, seeds = [*inputs, *outputs, *residuals], list(map(_whole, numbers.seeds))
    if any(kept and not place for kept, place in zip(forward.compiled.kept, arguments)):
        return _recomputing(pass_, operands), [*inputs, *seeds], stamp
    given = [n in pass_.cotangents for n, dtype in enumerate(plan.output_types) if dtype.is_float]
    kernel = plan.backward(pass_.wrt, pass_.wanted, given, [False] * len(pass_.wanted))
    return kernel, [*arguments, *seeds], stamp


def _whole(number: int | None) -> Place:
    return None if number is None else (number, 0)


def _recomputing(pass_: Pass, operands: Sequence[Buffer]) -> Kernel:
    """The op's gradient, which takes only the inputs and the cotangents."""
    shapes = pass_.shapes(operands)
    types = pass_.call.plan(shapes).output_types
    call = pass_.call.derivative("grad", pass_.wanted, {n: types[n] for n in pass_.cotangents})
    arguments = call.arguments((*shapes, *(seed.shape for seed in pass_.operands(operands).seeds)))
    # A size-generic variant may read an input that the graph's own sizes had simplified away. A
    # new dispatcher has no such variant.
    for op in (call.op, Dispatcher(call.op.definition)):
        plan, _ = op.plan((), arguments)
        program = plan.variant.program
        needed = ir.needed(program.body, [*program.outputs, *ir.assertions(program.body)])
        if not any(plan.variant.tensors[name] in needed for name, _ in pass_.absent):
            return plan.call
    message = f"this graph does not keep all that the gradient of `{plan.definition.name}` needs"
    raise BackendError(message, plan.span, note="another einsmith saved it, so trace it again")


def _check(pass_: Pass, kernel: Kernel, results: Sequence[Buffer]) -> None:
    for output, result in zip(map(Buffer._make, kernel.outputs), results):
        if result != (packed(output) if pass_.call.narrow else output):
            source = pass_.call.op.definition.source
            found, wanted = (f"{b.dtype}{list(b.shape)}" for b in (output, result))
            message = f"`{source.name}` gives {found} here, but the graph expects {wanted}"
            note = "the formula for its symbolic sizes does not hold for these sizes"
            raise ShapeError(message, source.span, note=note)
