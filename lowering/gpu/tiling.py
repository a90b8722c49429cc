"""Rates a tile as the work of one block, by latency, arithmetic and memory traffic."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence

from einsmith.frontend.ir import program as ir
from einsmith.frontend.ir.nodes import Expr, Tensor
from einsmith.lowering import cost
from einsmith.lowering.gpu import reuse
from einsmith.lowering.gpu.thread_block import WARP, power_above
from einsmith.lowering.schedule import groups
from einsmith.lowering.schedule.footprint import Touch, Usage
from einsmith.lowering.schedule.groups import Group
from einsmith.lowering.schedule.tiling import Tile, Tiler, Tiling
from einsmith.lowering.target import Gpu

REDUCTION_TASKS_PER_PROCESSOR = 4

_LAUNCH_CYCLES = 6000
_MEMORY_CYCLES, _CHIP_CYCLES = 500, 60
"""How long a load takes."""
# For one processor: its lanes, its threads, its cache, and the bytes that it can get in a cycle.
_LANES, _THREADS, _L1_BYTES, _PEAK_BYTES = 128, 1536, 192 << 10, 48
_L2_BYTES, _MEMORY_BYTES = 256 << 10, 14
"""One processor's share of the common cache, and of what memory delivers in a cycle."""
_L1, _L2 = 0.1, 0.4
"""The cost of a byte from cache, next to one from memory."""
_BURST_BYTES = 64
_POINTS_PER_THREAD = 8


class GpuTiler(Tiler):
    def __init__(self, target: Gpu, strides: Mapping[Tensor, tuple[Expr, ...]]) -> None:
        super().__init__(strides)
        self.target = target

    def single(self, statement: ir.Statement) -> Group:
        """Contractions and scatters divide their work in ways of their own, so share no axes."""
        alone = isinstance(statement, ir.Scatter) or reuse.find(statement)
        return Group((statement,), ()) if alone else groups.single(statement)

    def threads(self, tiling: Tiling) -> int:
        whole = [cost.elements([axis.extent]) for axis in tiling.group.axes]
        tile = tuple(size or n for size, n in zip(tiling.sizes, whole))
        tiles = math.prod(-(-n // size) for n, size in zip(whole, tile))
        return self._threads(self.usages(tiling.group, tile), tiles)

    def _threads(self, usages: Sequence[Usage], tiles: float) -> int:
        """A scan waits for each step, so it gets a thread for each point of a step."""
        stepped = [usage.points for usage in usages if usage.footprint.steps > 1]
        wanted = max(stepped or [usage.points // _POINTS_PER_THREAD for usage in usages], default=1)
        return max(WARP, min(power_above(wanted), 256 if tiles > self.target.processors else 512))

    def rate(self, group: Group, private: Collection[Tensor], whole: Tile, tile: Tile) -> Tiling:
        processors, usages = self.target.processors, self.usages(group, tile)
        counts = [-(-n // size) for n, size in zip(whole, tile)]
        tiles = math.prod(counts)
        free = math.prod(n for n, axis in zip(counts, group.axes) if not axis.is_reduction)
        tasks = min(tiles, max(free, REDUCTION_TASKS_PER_PROCESSOR * processors))
        threads = self._threads(usages, tiles)
        touches: defaultdict[Tensor, list[Touch]] = defaultdict(list)
        for touch in (touch for usage in usages for touch in usage.largest):
            touches[touch.tensor].append(touch)
        own = sum(max(t.size for t in touches[tensor]) for tensor in private if tensor in touches)
        on_chip = private if own <= self.target.block_bytes * 3 // 4 else ()
        resident = min(24, _THREADS // threads, _L1_BYTES // max(1, own * bool(on_chip)))
        running, busy = min(tasks, resident * processors), min(tasks, processors)
        latency = instructions = 0.0
        for usage in usages:
            steps, turns = usage.footprint.steps, -(-usage.points // threads)
            each = 2 * (usage.footprint.arithmetic + len(usage.touches))
            far = any(touch.tensor not in on_chip for touch in usage.touches[:-1])
            wait = (_MEMORY_CYCLES if far else _CHIP_CYCLES) * (1 + turns / _POINTS_PER_THREAD)
            latency += steps * (wait + 2 * turns * each)
            overhead = threads * (40 if usage.footprint.reduced else 15)
            instructions += steps * (-(-usage.points // WARP) * WARP * each + overhead)
        moved = self._traffic(touches, private, on_chip, tiles, running / busy)
        cycles = _LAUNCH_CYCLES + 0.5 * latency * -(-tasks // running) * tiles / tasks
        cycles += instructions * tiles / (busy * _LANES)
        cycles += moved / min(busy * _PEAK_BYTES, processors * _MEMORY_BYTES)
        for tensor in group.stages:
            cuts = [n for n, a in zip(counts, group.axes) if a.mappings[tensor].dimension is None]
            if (copies := min(math.prod(cuts), tasks / free)) > 1:
                partials = 2 * copies * cost.size(tensor)
                cycles += _LAUNCH_CYCLES + partials / (processors * _MEMORY_BYTES)
        return Tiling.of(group, whole, tile, True, cycles)

    def _traffic(
        self,
        touches: Mapping[Tensor, list[Touch]],
        private: Collection[Tensor],
        on_chip: Collection[Tensor],
        tiles: int,
        neighbours: float,
    ) -> float:
        """In bytes from memory, or what costs as much."""
        largest = {tensor: max(found, key=lambda t: t.size) for tensor, found in touches.items()}
        reused = neighbours * sum(t.size for t in largest.values() if len(touches[t.tensor]) > 1)
        near = _L1 if reused <= _L1_BYTES else _L2 if reused <= 2 * _L2_BYTES else 1
        total = 0.0
        for tensor, touch in largest.items():
            everything = sum(other.size for other in touches[tensor]) * tiles
            if tensor in private:
                total += everything * (_L1 if tensor in on_chip else max(near, _L2))
                continue
            size, first = cost.size(tensor), touch.size * tiles
            shared = _L2 if size <= _L2_BYTES * self.target.processors else 1
            waste = 1 + _BURST_BYTES / touch.run * (touch.run < size)
            total += (min(size, first) + max(0, first - size) * shared) * waste
            total += (everything - first) * near
        return total
