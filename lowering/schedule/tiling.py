"""Chooses the tile of a group, by a model of the processor."""

from __future__ import annotations

import abc
import functools
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass

from einsmith.frontend.ir import program as ir
from einsmith.frontend.ir.nodes import Expr, Tensor
from einsmith.lowering import cost
from einsmith.lowering.schedule import groups
from einsmith.lowering.schedule.footprint import Footprint, Usage
from einsmith.lowering.schedule.groups import Group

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

    @staticmethod
    def of(group: Group, whole: Tile, tile: Tile, parallel: bool, cycles: float) -> Tiling:
        sizes = tuple(None if size == n else size for n, size in zip(whole, tile))
        return Tiling(group, sizes, parallel, cycles)


class Tiler(abc.ABC):
    def __init__(self, strides: Mapping[Tensor, tuple[Expr, ...]]) -> None:
        self.strides = strides
        self._footprints: dict[ir.Stage, list[Footprint]] = {}
        self._places: dict[Group, list[tuple[Footprint, list[int]]]] = {}

    @abc.abstractmethod
    def rate(self, group: Group, private: Collection[Tensor], whole: Tile, tile: Tile) -> Tiling:
        """`whole` has the extents of the group's axes."""

    def single(self, statement: ir.Statement) -> Group:
        return groups.single(statement)

    def usages(self, group: Group, tile: Tile) -> list[Usage]:
        if group not in self._places:
            self._places[group] = list(self._place(group))
        sizes = (*tile, 0)
        return [own.of(tuple([sizes[n] for n in places])) for own, places in self._places[group]]

    def _place(self, group: Group) -> Iterator[tuple[Footprint, list[int]]]:
        """Each footprint, and for each of its axes which of the group's it is, or else -1."""
        for stage, scans in ir.stages_in_scans(group.statements):
            if stage not in self._footprints:
                steps = [scan.index for scan in scans]
                self._footprints[stage] = [
                    Footprint(stage, part, steps, self.strides) for part in ir.parts(stage)
                ]
            mappings = [axis.mappings[stage.tensor] for axis in group.axes]
            for n, footprint in enumerate(self._footprints[stage]):
                shared = {mapping.indices[n]: place for place, mapping in enumerate(mappings)}
                yield footprint, [shared.get(axis, -1) for axis in footprint.whole]

    def best(self, group: Group, private: Collection[Tensor]) -> Tiling:
        """Halve the axis that gains most, again and again, then refine each axis by itself.

        The `private` tensors shrink to the tile.
        """
        whole = tuple(cost.elements([axis.extent]) for axis in group.axes)
        rate = functools.cache(functools.partial(self.rate, group, private, whole))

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
