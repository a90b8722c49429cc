"""Rates a tile by a model of arithmetic, caches and threads."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Collection, Iterable, Mapping

from einsmith.frontend.ir.nodes import Expr, Tensor
from einsmith.lowering import cost
from einsmith.lowering.schedule.footprint import Touch, Usage
from einsmith.lowering.schedule.groups import Group
from einsmith.lowering.schedule.tiling import Tile, Tiler, Tiling
from einsmith.lowering.target import Cpu

# Cycles for a byte, from each level of the memory.
_L1, _L2, _L3, _FAR = 0.01, 0.03, 0.09, 0.2
_FRESH = 1.0
"""For a byte of an allocation so large that its pages come anew from the system."""
_STREAM_BYTES = 256
"""What starting on a new run of memory costs, as the bytes that it could have brought."""
_LAUNCH_CYCLES = 14000
"""Starting and joining the threads, and moving a small kernel's data between their caches."""
_SLACK = 0.3
"""The share of a task for which the other threads are expected to wait: cores are seldom equal."""
_NEST_CYCLES = 25
_RUN_CYCLES = 5
_PACK_CYCLES = 0.4
_MIN_REUSE = 8


class CpuTiler(Tiler):
    def __init__(self, target: Cpu, strides: Mapping[Tensor, tuple[Expr, ...]]) -> None:
        super().__init__(strides)
        self.target = target
        self._arithmetic = functools.cache(functools.partial(_arithmetic, target))
        self._level = functools.cache(functools.partial(_level, target))

    def rate(self, group: Group, private: Collection[Tensor], whole: Tile, tile: Tile) -> Tiling:
        usages = self.usages(group, tile)
        tiles = math.prod(n / size for n, size in zip(whole, tile))
        serial = sum(map(self._arithmetic, usages)) * tiles
        serial += self._traffic(group, private, usages, tiles)
        counts = [-(-n // size) for n, size in zip(whole, tile)]
        threads, tasks = self.target.threads, math.prod(counts)
        busiest = max(-(-tasks // threads) / tasks, 1 / tiles) + _SLACK / tiles
        parallel = serial * busiest + _LAUNCH_CYCLES
        if math.prod(n for n, axis in zip(counts, group.axes) if not axis.is_reduction) < threads:
            summed = {
                t
                for a in group.axes
                for t, mapping in a.mappings.items()
                if mapping.dimension is None
            }
            parallel += sum(3 * _FAR * cost.size(tensor) for tensor in summed)
        threaded = threads > 1 and parallel < serial
        return Tiling.of(group, whole, tile, threaded, min(serial, parallel))

    def _traffic(
        self,
        group: Group,
        private: Collection[Tensor],
        usages: Iterable[Usage],
        tiles: float,
    ) -> float:
        largest: dict[Tensor, Touch] = {}
        reused, repeated = set(), 0
        for touch in (touch for usage in usages for touch in usage.largest):
            if (other := largest.setdefault(touch.tensor, touch)) is not touch:
                reused.add(touch.tensor)
                repeated += min(touch.size, other.size)
                largest[touch.tensor] = touch if touch.size > other.size else other
        working = sum([t.size * (1 if t.tensor in reused else 0.5) for t in largest.values()])
        near = self._level(working)
        cycles = repeated * tiles * near
        for tensor, touch in largest.items():
            held = touch.size * self.target.threads if tensor in private else cost.size(tensor)
            if tensor in group.stages and held > self.target.l3_bytes:
                cycles += held * _FRESH
            if tensor in private:
                cycles += touch.size * tiles * near
                continue
            size, moved = cost.size(tensor), touch.size * tiles
            once = min(size, moved) * max(_L3, self._level(4 * size))
            again = (moved - size) * self._level(size + working) if moved > size else 0
            scattered = 1 + min(16, _STREAM_BYTES / touch.run) * (touch.run < size)
            cycles += (once * scattered + again) * (1.5 if tensor in group.stages else 1)
        return cycles


def _level(target: Cpu, size: float) -> float:
    """Cycles for a byte of a working set. It rises smoothly, so that the search has a slope."""
    shared = max(target.l3_bytes / target.threads, 4 * target.l2_bytes)
    knees = [(1.0, _L1), (target.l1_bytes / 2, _L1), (2 * target.l1_bytes, _L2)]
    knees += [(target.l2_bytes / 2, 1.1 * _L2), (2 * target.l2_bytes, _L3), (2 * shared, _FAR)]
    knees.append((2.0**62, 4 * _FAR))
    for (low, cheap), (high, dear) in itertools.pairwise(knees):
        if size < high:
            return cheap + (dear - cheap) * math.log(max(size, low) / low, high / low)
    return knees[-1][1]


def _arithmetic(target: Cpu, usage: Usage) -> float:
    """The cycles that a tile computes for."""
    footprint, touches = usage.footprint, usage.touches
    lanes = target.vector_bytes // max(4, touches[-1].tensor.dtype.size)
    widest = max(touches, key=lambda touch: touch.size // touch.tensor.dtype.size)
    run = min(usage.points, widest.run // widest.tensor.dtype.size)
    run = max(run, min(max(usage.lengths.values(), default=1), lanes) // 2)
    filled = run / -(-run // lanes)
    plain = (footprint.arithmetic + cost.OPERATION * len(touches)) / filled + _RUN_CYCLES / run
    each = min(plain, _as_contraction(usage, lanes))
    return footprint.steps * (_NEST_CYCLES + usage.points * each)


def _as_contraction(usage: Usage, lanes: int) -> float:
    """The cycles for a point with a register tile, which needs each operand to be reused."""
    footprint, lengths = usage.footprint, usage.lengths
    kept, reduced = footprint.kept, footprint.reduced
    operands = [a.free for a in footprint.accesses[:-1] if not a.free.isdisjoint(reduced)]
    reuse = [math.prod(lengths[a] for a in kept if a not in free) for free in operands]
    if len(reuse) < 2 or min(reuse) < 2 or max(reuse) < _MIN_REUSE:
        return math.inf
    columns = max(lengths[kept[-1]], min(lanes, max(reuse)))
    waste = max(1, 2 * lanes / columns, 4 / min(reuse))
    packing = _PACK_CYCLES * (
        sum(1 / n for n in reuse) + 1 / math.prod(lengths[a] for a in reduced)
    )
    return waste * footprint.arithmetic / lanes + packing
