"""Writes past the caches the outputs that would not stay in them anyway."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace

from einsmith.frontend import algebra
from einsmith.frontend.nodes import FALSE, ONE, TRUE
from einsmith.lowering import loops
from einsmith.lowering.loops import Buffer, For, If, Kernel, Prefetch, Statement, Store, lane_of
from einsmith.lowering.target import Cpu

_SHARE = 0.75
"""Of the last cache, what a kernel's arguments must fill."""


def with_streamed_outputs(kernel: Kernel, target: Cpu) -> Kernel:
    every = [s for step in kernel.steps for s in loops.statements(step.body)]
    loaded = {x.buffer for x in loops.loads(*(e for s in every for e in s.expressions))}
    stores = [s for s in every if isinstance(s, Store)]
    used = (loaded | {s.buffer for s in stores}).intersection(kernel.arguments)
    if not target.streams or sum(b.usual_bytes for b in used) < _SHARE * target.l3_bytes:
        return kernel
    chosen = {b for b in used - loaded if b.usual_bytes > target.threads * target.l2_bytes}
    chosen -= {s.buffer for s in stores if not _fills_a_vector(s, target)}
    steps = (replace(step, body=tuple(_marked(step.body, chosen))) for step in kernel.steps)
    return replace(kernel, steps=tuple(steps))


def _fills_a_vector(store: Store, target: Cpu) -> bool:
    """Whether it is the only store to its elements, and they are a whole register."""
    lane = lane_of(store.offset)
    if lane is None or store.fresh is FALSE or store.fresh.free:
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
