"""Reductions that stay inside an expression: `first`, and those under a ragged index."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from einsmith.backends.llvm.code import Value, register_type, shaped
from einsmith.frontend.ir import algebra, build, rewrite
from einsmith.frontend.ir.nodes import TRUE, ZERO, Expr, Reduce, Var
from einsmith.lowering.loop_ir.loops import Buffer, Lane, Local, Store, lane_of, lane_reduce
from einsmith.lowering.nests import ragged
from einsmith.lowering.nests.accumulate import Accumulator
from einsmith.lowering.nests.nest import Result

if TYPE_CHECKING:
    from einsmith.backends.llvm.expressions import Expressions


def assign(emit: Expressions, values: dict[Local, Value]) -> None:
    for local, value in values.items():
        lanes = lane.width if (lane := lane_of(local)) else 1
        if local not in emit.registers:
            emit.registers[local] = emit.code.variable(shaped(register_type(local.dtype), lanes))
        emit.code.b.store(emit.code.splat(value, lanes), emit.registers[local])


def emit(emit: Expressions, reduction: Reduce) -> Value:
    """Each lane runs its own reduction. The loops last as long as any lane needs them."""
    e = rewrite.rebind(reduction, {})
    if not isinstance(e, Reduce):
        return emit(e)
    lane = lane_of(e) or Lane(1)
    position = algebra.ravel(e.axes, (axis.bound for axis in e.axes))
    guard = build.domain(e.axes, e.guard)
    if e.reducer.stops_early:
        (axis,) = e.axes
        found = Local("first", e.dtype, lane)
        pending = found.equals(nowhere := e.reducer.empty(e.body.dtype))
        start: dict[Local, Expr] = {found: nowhere}
        step: dict[Local, Expr] = {found: build.select(pending & guard & e.body, axis, found)}
        result: Expr = found
    else:
        term = Result(Store(Buffer("", e.dtype, ZERO), ZERO, e.body), e.reducer, guard, position)
        accumulator, pending = Accumulator(term, lane, wide=True), TRUE
        start, step = accumulator.start, accumulator.step(e.body, guard, position)
        result = build.cast(accumulator.lanes(), e.dtype)
    assign(emit, {local: emit(value) for local, value in start.items()})
    _loops(emit, e.axes, guard, pending, lane, step)
    return emit(result)


def _loops(
    emit: Expressions,
    axes: Sequence[Var],
    guard: Expr,
    pending: Expr,
    lane: Lane,
    step: dict[Local, Expr],
) -> None:
    code, b = emit.code, emit.code.b
    if not axes:
        assign(emit, {local: emit(value) for local, value in step.items()})
        return
    bounds = ragged.bounds(guard, axes[0], axes[1:])
    start = lane_reduce("minimum", bounds.start, lane)
    stop = lane_reduce("maximum", bounds.stop, lane)
    with emit.counting(start, stop) as (index, after), emit.at(axes[0], index):
        going = code.any(emit(pending & (axes[0] < bounds.stop)))
        with b.if_then(code.negated(going)):
            b.branch(after)
        _loops(emit, axes[1:], guard, pending, lane, step)
