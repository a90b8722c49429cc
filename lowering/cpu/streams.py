"""Non-temporal stores: writes past the caches the outputs that would not stay in them anyway.

An ordinary store first reads its cache line from memory, which is wasted if all of the line is
about to be replaced. This pass runs on the finished module:

    y[lane4 + step * 4] = exp(x[lane4 + step * 4])
        ->   y[lane4 + step * 4] = exp(x[lane4 + step * 4]), streamed

An output qualifies if it is larger than the L2 caches of all threads together, the module never
loads it, and every store to it is a whole vector. Prefetches of it are dropped, as they would bring
its lines in after all. A masked store, as in a tail, stays an ordinary one.

A non-temporal store is slow to leave the core, so a load that waits for it stalls. On AMD's Zen 3
that makes a loop up to six times as slow if the low bits of the addresses alias. So with vectors
of 32 bytes a store lists the inputs that run in step with it, and the code tests their addresses.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

from einsmith.frontend.ir import algebra
from einsmith.frontend.ir.nodes import FALSE, ONE, TRUE
from einsmith.lowering.loop_ir import traverse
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

_MIN_L3_SHARE = 0.75
"""If a module's arguments fill less of L3, its outputs may still be there for their next reader."""


def with_nontemporal_stores(module: Module, target: Cpu) -> Module:
    statements = [s for kernel in module.kernels for s in traverse.statements(kernel.body)]
    loaded = {x.buffer for x in traverse.loads(*(e for s in statements for e in s.expressions))}
    stores = [s for s in statements if isinstance(s, Store)]
    used = (loaded | {s.buffer for s in stores}).intersection(module.arguments)
    if not target.streams or sum(b.usual_bytes for b in used) < _MIN_L3_SHARE * target.l3_bytes:
        return module
    chosen = {b for b in used - loaded if b.usual_bytes > target.threads * target.l2_bytes}
    chosen -= {s.buffer for s in stores if not _fills_a_vector(s, target)}
    inputs = used & loaded if target.vector_bytes == 32 else set()
    kernels = (replace(k, body=tuple(_marked(k.body, chosen, inputs))) for k in module.kernels)
    return replace(module, kernels=tuple(kernels))


def _fills_a_vector(store: Store, target: Cpu) -> bool:
    """Whether `store` writes a whole register of adjacent elements, once, and may be aligned."""
    lane = lane_of(store.offset)
    if lane is None or store.mode is not Mode.EXCLUSIVE or store.overwrite.free:
        return False
    if store.overwrite is FALSE:
        return False
    slope, rest = algebra.linear(store.offset, lane) or (None, store.offset)
    # A product such as `i * N` may be aligned. The emitted code tests the address.
    linear = [factor for atoms, factor in algebra.terms(rest).items() if len(atoms) < 2]
    aligned = all(factor % lane.width == 0 for factor in linear)
    return slope is ONE and aligned and lane.width * store.buffer.dtype.size == target.vector_bytes


def _marked(
    body: Sequence[Statement], chosen: Collection[Buffer], inputs: Collection[Buffer]
) -> Iterator[Statement]:
    for statement in body:
        if isinstance(statement, For | If):
            yield replace(statement, body=tuple(_marked(statement.body, chosen, inputs)))
        elif isinstance(statement, Store) and statement.buffer in chosen:
            in_step = dict.fromkeys(
                load.buffer
                for load in traverse.loads(*(e for s in body for e in s.expressions))
                if load.buffer in inputs and load.offset is statement.offset
                if load.buffer.dtype.size == statement.buffer.dtype.size
            )
            yield replace(statement, streams=statement.guard is TRUE, in_step=tuple(in_step))
        elif not isinstance(statement, Prefetch) or statement.buffer not in chosen:
            yield statement
