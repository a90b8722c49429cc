"""Writes past the caches the outputs that would not stay in them anyway."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace

from einsmith.frontend.ir import algebra
from einsmith.frontend.ir.nodes import ONE, TRUE
from einsmith.lowering.loop_ir import loops
from einsmith.lowering.loop_ir.loops import (
    Buffer,
    For,
    If,
    Mode,
    Module,
    Prefetch,
    Statement,
    Store,
    lane_of,
)
from einsmith.lowering.target import Cpu

_SHARE = 0.75
"""Of the last cache, what a module's arguments must fill."""


def with_streamed_outputs(module: Module, target: Cpu) -> Module:
    every = [s for kernel in module.kernels for s in loops.statements(kernel.body)]
    loaded = {x.buffer for x in loops.loads(*(e for s in every for e in s.expressions))}
    stores = [s for s in every if isinstance(s, Store)]
    used = (loaded | {s.buffer for s in stores}).intersection(module.arguments)
    if not target.streams or sum(b.usual_bytes for b in used) < _SHARE * target.l3_bytes:
        return module
    chosen = {b for b in used - loaded if b.usual_bytes > target.threads * target.l2_bytes}
    chosen -= {s.buffer for s in stores if not _fills_a_vector(s, target)}
    kernels = (
        replace(kernel, body=tuple(_marked(kernel.body, chosen))) for kernel in module.kernels
    )
    return replace(module, kernels=tuple(kernels))


def _fills_a_vector(store: Store, target: Cpu) -> bool:
    """Whether it is the only store to its elements, and they are a whole register."""
    lane = lane_of(store.offset)
    if lane is None or store.mode is not Mode.EXCLUSIVE or store.overwrite.free:
        return False
    slope, rest = algebra.linear(store.offset, lane) or (None, store.offset)
    aligned = all(c % lane.width == 0 for m, c in algebra.terms(rest).items() if len(m) < 2)
    return slope is ONE and aligned and lane.width * store.buffer.dtype.size == target.vector_bytes


def _marked(body: Iterable[Statement], chosen: Collection[Buffer]) -> Iterator[Statement]:
    for statement in body:
        if isinstance(statement, For | If):
            yield replace(statement, body=tuple(_marked(statement.body, chosen)))
        elif isinstance(statement, Store) and statement.buffer in chosen:
            yield replace(statement, streams=statement.guard is TRUE)
        elif not isinstance(statement, Prefetch) or statement.buffer not in chosen:
            yield statement
