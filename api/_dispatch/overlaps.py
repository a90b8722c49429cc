"""Finds which `out`s of `op.map` a kernel may write directly."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from einsmith.frontend.ir.semantics import Array


class Overlaps:
    """For values of fixed layouts, whose addresses change from call to call."""

    def __init__(
        self, reaches: Sequence[tuple[int, int]], twins: Sequence[tuple[int, int]]
    ) -> None:
        """`reaches` are the bytes that each value spans, from its address.

        `twins` are pairs of an `out` and an input, which its kernel allows to be the same array.
        """
        self._low, self._high = np.array(reaches, np.int64).reshape(-1, 2).T
        self._filled = self._low < self._high
        self._outs, self._inputs = np.array(twins, np.intp).reshape(-1, 2).T
        self._last: tuple[bytes, Array] | None = None

    def find(self, addresses: Array) -> Array:
        """For each value, whether its span meets that of any other but a twin at its address."""
        key, last = addresses.tobytes(), self._last
        if last is not None and last[0] == key:
            return last[1]
        low, high = addresses + self._low, addresses + self._high
        # A span meets those that start before its end, except the ones that end by its start.
        started = np.searchsorted(np.sort(low[self._filled]), high, "left")
        ended = np.searchsorted(np.sort(high[self._filled]), low, "right")
        same = self._outs[addresses[self._outs] == addresses[self._inputs]]
        allowed = 1 + np.bincount(same, minlength=len(addresses))
        found: Array = self._filled & (started - ended > allowed)
        self._last = key, found
        return found
