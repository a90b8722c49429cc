"""Chooses the tile of a group, by a model of arithmetic, caches and threads."""

from __future__ import annotations

import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass

from einsmith.frontend import program as ir
from einsmith.frontend.nodes import Expr, Tensor
from einsmith.lowering import cost
from einsmith.lowering.footprint import Footprint, Touch
from einsmith.lowering.sharing import Group
from einsmith.lowering.target import Target

# Cycles for a byte, from each level of the memory.
_L1, _L2, _L3, _FAR = 0.01, 0.03, 0.09, 0.2
_STREAM_BYTES = 256
"""What starting on a new run of memory costs, as the bytes that it could have brought."""
_LAUNCH_CYCLES = 6000
_SLACK = 0.03
"""The share of a task for which the other threads are expected to wait."""
_ROUND = 16
_HOPELESS = 1.5

Tile = tuple[int, ...]


@dataclass(frozen=True)
class Tiling:
    group: Group
    sizes: tuple[int | None, ...]
    """The tile's size along each shared axis, or None where it takes the whole."""
    parallel: bool
    cycles: float


class Tiler:
    def __init__(self, target: Target, strides: Mapping[Tensor, tuple[Expr, ...]]) -> None:
        self.target, self.strides = target, strides
        self._footprints: dict[ir.Stage, list[Footprint]] = {}

    def best(self, group: Group, private: Collection[Tensor]) -> Tiling:
        """Halve the axis that gains most, again and again, then refine each axis by itself.

        The `private` tensors shrink to the tile.
        """
        for stage, scans in ir.stages_in_scans(group.statements):
            if stage not in self._footprints:
                steps = [scan.index for scan in scans]
                self._footprints[stage] = [
                    Footprint(stage, part, steps, self.strides, self.target)
                    for part in ir.parts(stage)
                ]
        whole = tuple(cost.elements([axis.extent]) for axis in group.axes)
        rate = functools.cache(functools.partial(self._rate, group, private, whole))

        def cheapest(tiles: Iterable[Tile]) -> Tile:
            return min(tiles, key=lambda tile: rate(tile).cycles)

        best = tile = whole
        while options := [
            _resized(tile, n, _halved(size)) for n, size in enumerate(tile) if size > 1
        ]:
            tile = cheapest(options)
            best = cheapest([best, tile])
            if rate(tile).cycles > _HOPELESS * rate(best).cycles:
                break
        for n, extent in enumerate(whole):
            best = cheapest([best, *(_resized(best, n, size) for size in _candidates(extent))])
        return rate(best)

    def _rate(
        self,
        group: Group,
        private: Collection[Tensor],
        whole: Tile,
        tile: Tile,
    ) -> Tiling:
        cycles, touches = 0.0, defaultdict(list)
        for tensor, stage in group.stages.items():
            for n, footprint in enumerate(self._footprints[stage]):
                lengths = {a.ports[tensor].indices[n]: size for a, size in zip(group.axes, tile)}
                own, touched = footprint.of(lengths)
                cycles += own
                for touch in touched:
                    touches[touch.tensor].append(touch)
        tiles = math.prod(n / size for n, size in zip(whole, tile))
        serial = cycles * tiles + self._traffic(group, private, touches, tiles)
        counts = [-(-n // size) for n, size in zip(whole, tile)]
        threads, tasks = self.target.threads, math.prod(counts)
        busiest = max(-(-tasks // threads) / tasks, 1 / tiles) + _SLACK / tiles
        parallel = serial * busiest + _LAUNCH_CYCLES
        if math.prod(n for n, axis in zip(counts, group.axes) if not axis.carried) < threads:
            summed = {
                t for a in group.axes for t, port in a.ports.items() if port.dimension is None
            }
            parallel += sum(3 * _FAR * cost.size(tensor) for tensor in summed)
        sizes = tuple(None if size == n else size for n, size in zip(whole, tile))
        return Tiling(group, sizes, threads > 1 and parallel < serial, min(serial, parallel))

    def _traffic(
        self,
        group: Group,
        private: Collection[Tensor],
        touches: Mapping[Tensor, list[Touch]],
        tiles: float,
    ) -> float:
        largest = {tensor: max(found, key=lambda t: t.size) for tensor, found in touches.items()}
        working = sum(t.size * (1 if len(touches[t.tensor]) > 1 else 0.5) for t in largest.values())
        near, cycles = self._level(working), 0.0
        for tensor, touch in largest.items():
            repeated = sum(other.size for other in touches[tensor]) - touch.size
            cycles += repeated * tiles * near
            if tensor in private:
                cycles += touch.size * tiles * near
                continue
            size, moved = cost.size(tensor), touch.size * tiles
            once = min(size, moved) * max(_L3, self._level(4 * size))
            again = max(0, moved - size) * self._level(size + working)
            scattered = 1 + min(16, _STREAM_BYTES / touch.run) * (touch.run < size)
            cycles += (once * scattered + again) * (1.5 if tensor in group.stages else 1)
        return cycles

    def _level(self, size: float) -> float:
        """Cycles for a byte of a working set. It rises smoothly, so that the search has a slope."""
        target = self.target
        shared = max(target.l3_bytes / target.threads, 4 * target.l2_bytes)
        knees = [(1.0, _L1), (target.l1_bytes / 2, _L1), (2 * target.l1_bytes, _L2)]
        knees += [(target.l2_bytes / 2, 1.1 * _L2), (2 * target.l2_bytes, _L3), (2 * shared, _FAR)]
        knees.append((2.0**62, 4 * _FAR))
        for (low, cheap), (high, dear) in itertools.pairwise(knees):
            if size < high:
                return cheap + (dear - cheap) * math.log(max(size, low) / low, high / low)
        return knees[-1][1]


def _resized(tile: Tile, axis: int, size: int) -> Tile:
    return (*tile[:axis], size, *tile[axis + 1 :])


def _halved(size: int) -> int:
    """About half, and if that is long, a multiple of any vector's length."""
    return -(-size // (2 * _ROUND)) * _ROUND if size > 4 * _ROUND else -(-size // 2)


def _candidates(extent: int) -> list[int]:
    sizes = [extent]
    while sizes[-1] > 1:
        sizes.append(_halved(sizes[-1]))
    return [*sizes, *(size for size in (32, 16, 8, 4) if size < extent)]
