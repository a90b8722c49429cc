"""Cuts the items of `op.map` into pieces, each of which is one run of a kernel."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from einsmith._dispatch.item_kernels import MAX_RANGE, Flat
from einsmith._dispatch.plan import Plan
from einsmith.backends.cpu.executable import Executable
from einsmith.frontend.ir.nodes import Number

_RANGE_STEP = 64
"""Ranges start at multiples of this, so that two threads seldom write to one cache line."""


@dataclass
class Item:
    arrays: Mapping[str, Any]
    plan: Plan
    slots: list[int]
    """Where the address of each input is, in the table of a call."""
    shapes: list[tuple[int, ...]]
    """Of the inputs, and then of the outputs."""
    flat: Flat | None
    work: int


class Tables:
    """What `backends.cpu.batch.run` takes, with slots and offsets in place of pointers."""

    def __init__(self) -> None:
        self.owners: list[tuple[int, Executable]] = []
        """The item and the kernel of each piece."""
        self.pieces: list[tuple[int, int]] = []
        self.records: list[int] = []
        self.slots: list[int] = []
        self.offsets: list[int] = []
        self.patches: list[tuple[int, int]] = []
        """Pairs of a word of the records, and the number of the attributes that it holds."""
        self._flat_records: dict[tuple[Executable, int], int] = {}

    def add_whole(self, n: int, item: Item, slots: Sequence[int], count: int) -> int:
        """Adds an item as one piece, and gives its work. The attributes have `count` numbers."""
        kernel, variant = item.plan.call, item.plan.variant
        executable = kernel.compiled.executable
        assert isinstance(executable, Executable)
        numbers = variant.slots[len(variant.slots) - count :]
        places = [(k, numbers.index(p)) for k, p in enumerate(variant.parameters) if p in numbers]
        record = self._record(executable, kernel.values, places)
        self._piece(n, executable, record, slots, [0] * len(slots))
        return item.work

    def add_ranges(
        self, n: int, item: Item, flat: Flat, slots: Sequence[int], grain: int
    ) -> list[int]:
        """Adds an element-wise item in ranges of about `grain` work, and gives the work of each."""
        size, tensors = math.prod(item.shapes[-1]), (*flat.program.inputs, *flat.program.outputs)
        widths = [tensor.dtype.size if tensor.shape else 0 for tensor in tensors]
        count = max(-(-size // (MAX_RANGE - _RANGE_STEP)), item.work // grain)
        count = max(1, min(count, size // (2 * _RANGE_STEP)))
        cuts = [size * k // count // _RANGE_STEP * _RANGE_STEP for k in range(count)]
        loads = []
        for start, stop in itertools.pairwise([*cuts, size]):
            if (key := (flat.executable, stop - start)) not in self._flat_records:
                numbers = range(len(flat.executable.layout) - 1)
                self._flat_records[key] = self._record(
                    flat.executable, [key[1], *(0 for _ in numbers)], [(k + 1, k) for k in numbers]
                )
            offsets = [start * width for width in widths]
            self._piece(n, flat.executable, self._flat_records[key], slots, offsets)
            loads.append(item.work * (stop - start) // size)
        return loads

    def _record(
        self, executable: Executable, values: Sequence[Number], places: Sequence[tuple[int, int]]
    ) -> int:
        """`places` are pairs of a parameter and the number of the attributes that it is."""
        start = len(self.records)
        self.records += memoryview(executable.record(values)).cast("q")
        self.patches += [(start + 1 + parameter, number) for parameter, number in places]
        return start

    def _piece(
        self, n: int, kernel: Executable, record: int, slots: Sequence[int], offsets: Sequence[int]
    ) -> None:
        self.owners.append((n, kernel))
        self.pieces.append((record, len(self.slots)))
        self.slots += slots
        self.offsets += offsets
