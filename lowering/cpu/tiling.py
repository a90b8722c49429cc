"""The CPU's cost model for tiles, in cycles, and its division of tiles among tasks.

A group costs its arithmetic plus its memory traffic. Small tiles keep temporaries in a near cache
and balance the threads. Large ones fill the vectors, reuse packed operands and start fewer loops.
The group is parallel if the busiest thread's share, plus the cost of starting, is the cheaper.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Collection, Mapping
from typing import NamedTuple

from einsmith.frontend.ir import build
from einsmith.frontend.ir import program as ir
from einsmith.frontend.ir.nodes import TRUE, Apply, Expr, Read, Tensor
from einsmith.lowering import cost
from einsmith.lowering.contraction import Contraction
from einsmith.lowering.cpu import windows
from einsmith.lowering.cpu.words import NarrowProduct, is_multiple
from einsmith.lowering.schedule.footprint import Region, Usage
from einsmith.lowering.schedule.groups import Group, SharedAxis
from einsmith.lowering.schedule.tiling import Tile, Tiler, Tiling
from einsmith.lowering.target import Cpu, DotProducts

# Cycles for a byte, from each level of the memory.
_L1, _L2, _L3, _DRAM = 0.01, 0.03, 0.09, 0.2
_PAGE_FAULT = 1.0
"""For a byte of an allocation so large that its pages come anew from the system."""
_SCARCE_BYTES = 1 << 30
"""Beyond this an allocation may not fit at all, so its price grows with the square of its size."""
_STREAM_BYTES = 256
"""What starting on a new run of memory costs, as the bytes that it could have brought."""
_LAUNCH_CYCLES = 14000
"""Starting and joining the threads, and moving a small kernel's data between their caches."""
_IMBALANCE = 0.3
"""The share of a task for which the other threads are expected to wait: cores are seldom equal."""
_NEST_CYCLES, _RUN_CYCLES = 25, 5
"""For entering a nest, and an innermost loop."""
_PACK_CYCLES = 0.4
"""For packing one element."""
_IN_PLACE_SHARE = 0.25
"""Of packing and reloading, what is left for an operand whose loads overlap the arithmetic."""
_SCATTER_CYCLES = 3
"""For storing one element by itself."""
_MIN_REUSE = 8
"""How often some operand must be reused for a register tile to pay."""
_TASKS_PER_THREAD = 8
_REDUCTION_TASKS_PER_THREAD = 2
"""Fewer, since each task along a reduction has partial results of its own."""
_MATRIX_SPEEDUP = 5
"""Of matrix registers over vectors, on the same product."""


class _Product(NamedTuple):
    """How a register tile would run a stage."""

    parts: int = 1
    """The terms that dot-product instructions load, pack and multiply as one."""
    speedup: int = 1
    """Of the multiplications, beyond that."""
    in_place: Tensor | None = None
    """An operand that is broadcast from where it lies, and so needs no packing."""
    operands: frozenset[Tensor] = frozenset()
    """What it reads, if it is a contraction."""


class CpuTiler(Tiler):
    def __init__(self, target: Cpu, strides: Mapping[Tensor, tuple[Expr, ...]]) -> None:
        super().__init__(strides)
        self.target = target
        self._arithmetic = functools.cache(functools.partial(_arithmetic, target))
        self._product = functools.cache(functools.partial(_product, target))
        self._byte_cycles = functools.cache(functools.partial(_byte_cycles, target))

    def rate(self, group: Group, private: Collection[Tensor], whole: Tile, tile: Tile) -> Tiling:
        usages = self.usages(group, tile)
        tiles = math.prod(n / size for n, size in zip(whole, tile))
        stages = (group.stages[usage.regions[-1].tensor] for usage in usages)
        serial = sum(map(self._arithmetic, usages, map(self._product, stages))) * tiles
        serial += self._traffic(group, private, usages, tiles)
        counts = [-(-n // size) for n, size in zip(whole, tile)]
        threads, tasks = self.target.threads, math.prod(counts)
        busiest = max(-(-tasks // threads) / tasks, 1 / tiles) + _IMBALANCE / tiles
        parallel = serial * busiest + _LAUNCH_CYCLES
        if math.prod(n for n, axis in zip(counts, group.axes) if not axis.is_reduction) < threads:
            # The threads must then share a reduction, and combine their partial results.
            mappings = (item for axis in group.axes for item in axis.mappings.items())
            reduced = {tensor for tensor, mapping in mappings if mapping.dimension is None}
            parallel += sum(3 * _DRAM * cost.size_in_bytes(tensor) for tensor in reduced)
        threaded = threads > 1 and parallel < serial
        return Tiling.of(group, whole, tile, threaded, min(serial, parallel))

    def task_limits(self, tiling: Tiling) -> dict[SharedAxis, int | None]:
        """Tasks take the axes with the smallest partial results first, and others if they must."""
        threads, tasks, counts = self.target.threads, 1, tiling.tile_counts
        limits: dict[SharedAxis, int | None] = {}
        for axis in sorted(counts, key=lambda axis: (axis.is_reduction, _partial_bytes(axis))):
            per_thread = _REDUCTION_TASKS_PER_THREAD if axis.is_reduction else _TASKS_PER_THREAD
            enough = threads == 1 or (axis.is_reduction and tasks % threads == 0)
            limits[axis] = limit = 1 if enough else -(-threads * per_thread // tasks)
            tasks *= min(counts[axis], limit)
        return limits

    def _traffic(
        self,
        group: Group,
        private: Collection[Tensor],
        usages: Collection[Usage],
        tiles: float,
    ) -> float:
        """The cycles that all tiles spend on memory."""
        largest: dict[Tensor, Region] = {}
        reused: set[Tensor] = set()
        repeated = 0
        for region in (region for usage in usages for region in usage.largest):
            if (other := largest.setdefault(region.tensor, region)) is not region:
                reused.add(region.tensor)
                repeated += min(region.size, other.size)
                largest[region.tensor] = region if region.size > other.size else other
        # What only one stage touches streams through the cache, and claims less of it.
        working_set = sum([t.size * (1 if t.tensor in reused else 0.5) for t in largest.values()])
        products = [self._product(stage) for stage in group.stages.values()]
        streamed = {tensor for product in products for tensor in product.operands}
        in_place = {product.in_place for product in products} - reused
        # A product takes its operands a block at a time, however long its tile is.
        operands = sum([largest[tensor].size / 2 for tensor in largest.keys() & streamed - reused])
        working_set -= max(0, operands - self.target.l2_bytes / 4)
        near = self._byte_cycles(working_set)
        cycles = repeated * tiles * near
        for tensor, region in largest.items():
            size = cost.size_in_bytes(tensor)
            allocated = region.size * self.target.threads if tensor in private else size
            if tensor in group.stages and allocated > self.target.l3_bytes:
                cycles += allocated * _PAGE_FAULT * max(1, allocated / _SCARCE_BYTES)
            if tensor in private:
                cycles += region.size * tiles * near
                continue
            moved = region.size * tiles
            first_loads = min(size, moved) * max(_L3, self._byte_cycles(4 * size))
            reloads = (moved - size) * self._byte_cycles(size + working_set) if moved > size else 0
            reloads *= _IN_PLACE_SHARE if tensor in in_place else 1
            scattered = 1 + min(16, _STREAM_BYTES / region.run) * (region.run < size)
            cycles += (first_loads * scattered + reloads) * (1.5 if tensor in group.stages else 1)
        return cycles


def _partial_bytes(axis: SharedAxis) -> int:
    """What each task along `axis` must keep for itself."""
    return sum(cost.size_in_bytes(t) for t, mapping in axis.mappings.items() if mapping.reduces)


def _byte_cycles(target: Cpu, size: float) -> float:
    """Cycles for a byte of a working set. It rises smoothly, so that the search has a slope."""
    shared = max(target.l3_bytes / target.threads, 4 * target.l2_bytes)
    # Between two knees the cost is linear in the logarithm of the size.
    knees = [(1.0, _L1), (target.l1_bytes / 2, _L1), (2 * target.l1_bytes, _L2)]
    knees += [(target.l2_bytes / 2, 1.1 * _L2), (2 * target.l2_bytes, _L3), (2 * shared, _DRAM)]
    knees.append((2.0**62, 4 * _DRAM))
    for (low, low_cost), (high, high_cost) in itertools.pairwise(knees):
        if size < high:
            return low_cost + (high_cost - low_cost) * math.log(max(size, low) / low, high / low)
    return knees[-1][1]


def _product(target: Cpu, stage: ir.Stage) -> _Product:
    if not isinstance(stage, ir.Define) or not (found := Contraction.of(stage.value)):
        return _Product()
    product = _Product(operands=frozenset(stage.sources))
    if narrow := NarrowProduct.of(found.lhs * found.rhs, target.dot_products):
        product = product._replace(parts=narrow.parts)
        if narrow.instructions & DotProducts.AMX:
            return product._replace(speedup=_MATRIX_SPEEDUP)
    for operand in found.operands:
        match operand.args[0] if isinstance(operand, Apply) and operand.op == "cast" else operand:
            case Read(tensor, (*_, last) as args) if build.in_range(args, tensor.shape) is TRUE:
                same_size = tensor.dtype.size * product.parts == stage.value.dtype.size
                if any(len(index.free) > 1 for index in args):
                    is_lhs = windows.can_stay_in_place(stage, operand)
                else:
                    is_lhs = operand.free.isdisjoint(stage.axes[-1:])
                terms = last.free & found.reduction_axes
                # A last word that may be partial is padded by packing.
                whole = all(is_multiple(axis.bound, product.parts) for axis in terms)
                if same_size and is_lhs and terms and whole:
                    return product._replace(in_place=tensor)
    return product


def _arithmetic(target: Cpu, usage: Usage, product: _Product) -> float:
    """The cycles that a tile computes for."""
    footprint, regions = usage.footprint, usage.regions
    lanes = target.vector_bytes // max(4, regions[-1].tensor.dtype.size)
    widest = max(regions, key=lambda region: region.size // region.tensor.dtype.size)
    run = min(usage.points, widest.run // widest.tensor.dtype.size)
    run = max(run, min(max(usage.lengths.values(), default=1), lanes) // 2)
    filled = run / -(-run // lanes)
    plain = (footprint.arithmetic + cost.OPERATION * len(regions)) / filled / product.parts
    each = min(plain + _RUN_CYCLES / run, _as_contraction(usage, lanes, product))
    return footprint.steps * (_NEST_CYCLES + usage.points * each)


def _as_contraction(usage: Usage, lanes: int, product: _Product) -> float:
    """The cycles for a point with a register tile, which needs each operand to be reused."""
    footprint, lengths = usage.footprint, usage.lengths
    kept, reduced = footprint.kept, footprint.reduced
    operands = [a for a in footprint.accesses[:-1] if not a.free.isdisjoint(reduced)]
    reuse = [math.prod(lengths[a] for a in kept if a not in x.free) for x in operands]
    if len(reuse) < 2 or min(reuse) < 2 or max(reuse) < _MIN_REUSE:
        return math.inf
    columns = max(lengths[kept[-1]], min(lanes, max(reuse)))
    waste = max(1, 2 * lanes / columns, 4 / min(reuse))
    # If the last axis is too short for the vectors, the results are stored one by one.
    storing = _PACK_CYCLES if 2 * footprint.whole[kept[-1]] > lanes else _SCATTER_CYCLES
    shares = (_IN_PLACE_SHARE if x.tensor is product.in_place else 1 for x in operands)
    packing = _PACK_CYCLES * sum(share / n for share, n in zip(shares, reuse)) / product.parts
    packing += storing / math.prod(lengths[a] for a in reduced)
    if product.parts > 1:
        return waste * cost.OPERATION / (lanes * product.parts * product.speedup) + packing
    return waste * footprint.arithmetic / lanes + packing
