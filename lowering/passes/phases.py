"""Splits an axis that a sum sees through `(i + c) % s` into a phase and a position.

The gradient of a strided convolution is then one dense contraction for each phase.
"""

from __future__ import annotations

import math
from dataclasses import replace

from einsmith.frontend.ir import algebra, build, reducers, rewrite
from einsmith.frontend.ir import program as ir
from einsmith.frontend.ir.nodes import ONE, Apply, Expr, Reduce, Var
from einsmith.lowering import cost


def split_phases(program: ir.Program) -> ir.Program:
    return program.with_body(ir.expand(program.body, _split))


def _split(stage: ir.Stage, steps: tuple[Var, ...]) -> list[ir.Statement]:
    if not isinstance(stage, ir.Define) or not isinstance(stage.value, Reduce):
        return [stage]
    periods: dict[Var, tuple[Expr, Expr]] = {}
    for e in rewrite.walk(stage.value):
        if isinstance(e, Apply) and e.op == "mod" and not e.reads_memory and len(e.free) == 1:
            (axis,), (index, period) = e.free, e.args
            slope, shift = algebra.split(index, axis)
            regular = slope is ONE and not (shift.free or period.free) and period.bounds[0] >= 2
            if regular and axis in stage.axes and axis not in steps and shift.bounds[0] >= 0:
                periods.setdefault(axis, (shift, period))
    if not periods:
        return [stage]
    phases, positions, values, places = [], [], {}, {}
    for axis in stage.axes:
        if axis not in periods:
            positions.append(axis)
            places[axis] = axis.value
            continue
        shift, period = periods[axis]
        phases.append(phase := Var("phase", period))
        positions.append(position := Var(axis.name, algebra.ceildiv(axis.extent + shift, period)))
        values[axis] = position.value * period + phase - shift
        places[phase], places[position] = (axis + shift) % period, (axis + shift) // period
    axes = (*phases, *positions)
    value = rewrite.substitute(stage.value, values)
    if isinstance(value, Reduce) and value.reducer is reducers.SUM:
        # The phases differ in their numbers of taps, so the innermost loop is over something else.
        value = build.reduce(value.reducer, sorted(value.axes, key=_depth), value.body, value.guard)
    dense = ir.define(stage.tensor.name, axes, value, stage.span)
    return [dense, replace(stage, value=build.read(dense.tensor, (places[a] for a in axes)))]


def _depth(axis: Var) -> float:
    """A ragged axis stays inside those that its limit may depend on."""
    return math.inf if axis.is_ragged else cost.length(axis)
