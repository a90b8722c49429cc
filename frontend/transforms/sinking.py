"""Sinking: a large local of which few elements are read is computed only where it is read.

    g[i, j] = sum[k](x[i, k] * x[j, k])   ->   y[e] = sum[k](x[src[e], k] * x[dst[e], k])
    y[e] = g[src[e], dst[e]]

A diagonal or a single row is such a read too. Element-wise stages between the readers and the
local move with it. Differentiation sinks first, so that the cotangent is never a large tensor of
zeros either.

It takes a program whose reductions are stages of their own, and gives one. The stages that it sinks
stay in the body, since a gradient rule may read them. Outputs, scatters, order statistics and the
tensors of a scan are always computed whole.
"""

from __future__ import annotations

import math
from collections.abc import Container, Iterable, Iterator
from dataclasses import replace

from einsmith.frontend.ir import ordering, rewrite
from einsmith.frontend.ir import program as ir
from einsmith.frontend.ir.nodes import Expr, Read, Reduce, Tensor, Var, any_ragged
from einsmith.frontend.transforms.materialize import materialize

_MIN_RATIO = 16
"""A whole matrix product is about this many times as fast as its elements one by one."""
_MIN_WORK = 1 << 12
_MIN_GROWTH = 4
"""An element-wise stage is large if it has this many times the elements of any that it reads."""
_MAX_NODES = 2000
"""In all the copies of one stage."""


def sink_sparse_reads(program: ir.Program) -> ir.Program:
    kept = {*program.outputs, *(output for rule in program.rules for output in rule.outputs)}
    # A stage is worth moving only if it is costly, or lets one that is costly follow it.
    wanted: dict[Tensor, ir.Define] = {}
    for stage in program.body:
        if isinstance(stage, ir.Define) and stage.tensor not in kept:
            if not ordering.ranked_value(stage) and _leads_to_work(stage, wanted):
                wanted[stage.tensor] = stage
    sunk, _ = _sunk(program, wanted)
    useful: dict[Tensor, ir.Define] = {}
    for tensor, stage in wanted.items():
        if tensor in sunk and _leads_to_work(stage, useful):
            useful[tensor] = stage
    if not useful:
        return program
    _, stages = _sunk(program, useful)
    body = ir.expand(program.body, lambda stage, _: [stages[stage.tensor]])
    return replace(program, body=materialize(body))


def _leads_to_work(stage: ir.Define, others: Container[Tensor]) -> bool:
    if any(source in others for source in stage.sources):
        return True
    nodes = rewrite.walk(stage.value, enter=lambda e: e.reduces)
    terms = sum(_points(e.axes) for e in nodes if isinstance(e, Reduce))
    elements = _points(stage.axes)
    grows = all(elements >= _MIN_GROWTH * _elements(source) for source in stage.sources)
    return elements * max(1, terms) >= _MIN_WORK and (terms > 0 or grows)


def _sunk(
    program: ir.Program, candidates: dict[Tensor, ir.Define]
) -> tuple[set[Tensor], dict[Tensor, ir.Stage]]:
    """The `candidates` that are read sparsely, last first, and every stage after that."""
    sunk: set[Tensor] = set()
    stages = {stage.tensor: stage for stage in ir.stages(program.body)}
    if not candidates:
        return sunk, stages
    readers = ir.readers(program.with_body(program.body).body)
    for tensor, stage in reversed(candidates.items()):
        users = [stages[user] for user in readers[tensor] if user not in sunk]
        if not _is_sparse(stage, users):
            continue
        sunk.add(tensor)
        for user in users:
            stages[user.tensor] = _substituted(stage, user)
            for source in stage.sources:
                readers[source][user.tensor] = user
    return sunk, stages


def _is_sparse(stage: ir.Define, users: Iterable[ir.Stage]) -> bool:
    room, copies = _points(stage.axes), 0
    for part in (part for user in users for part in ir.parts(user)):
        for count in _evaluations(stage.tensor, part.expressions, part.axes):
            room, copies = room - _MIN_RATIO * count, copies + 1
            if room < 0:
                return False
    return 0 < copies * sum(1 for _ in rewrite.walk(stage.value)) <= _MAX_NODES


def _evaluations(tensor: Tensor, roots: Iterable[Expr], around: tuple[Var, ...]) -> Iterator[int]:
    """How many elements each read of `tensor` would compute, inside the indices `around`."""
    for e in rewrite.walk(*roots, enter=lambda e: e.reads_memory and not isinstance(e, Reduce)):
        if isinstance(e, Reduce):
            yield from _evaluations(tensor, e.args, (*around, *e.axes))
        elif isinstance(e, Read) and e.tensor is tensor:
            yield _under_a_ragged_index(e, around) if any_ragged(e.free) else _points(e.free)


def _under_a_ragged_index(read: Read, around: Iterable[Var]) -> int:
    """No tensor can hold those, so the other indices repeat them. In `g[i, columns[p]]`, the
    length of `columns` is a better guess at their number than that of a typical range."""
    tables = [_elements(e.tensor) for e in rewrite.reads(*read.args) if any_ragged(e.free)]
    return min([_points(read.free), *tables]) * _points(set(around) - read.free)


def _substituted(stage: ir.Define, user: ir.Stage) -> ir.Stage:
    def rule(e: Expr) -> Expr | None:
        return stage.at(e.args) if isinstance(e, Read) and e.tensor is stage.tensor else None

    return user.map(lambda e: rewrite.transform(e, rule))


def _points(axes: Iterable[Var]) -> int:
    return math.prod(map(rewrite.typical_extent, axes))


def _elements(tensor: Tensor) -> int:
    return math.prod(map(rewrite.hint, tensor.shape))
