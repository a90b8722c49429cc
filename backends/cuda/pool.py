"""Keeps a GPU's memory for later calls.

pycuda's own pool aborts the process if a block is dropped while no context is current, which is
when arrays usually die.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from typing import SupportsInt

_SIZE_BITS = 4
"""Sizes are rounded up to this many significant bits, so at most an eighth is wasted."""
_MAX_RATIO = 2
"""Idle blocks are freed before the pool would hold this many times the most that was in use."""


class Block:
    """It goes back to its pool when nothing refers to it."""

    __slots__ = ("_home", "_memory")

    def __init__(self, memory: SupportsInt, home: list[SupportsInt]) -> None:
        self._memory, self._home = memory, home

    def __int__(self) -> int:
        return int(self._memory)

    def __del__(self) -> None:
        self._home.append(self._memory)


class Pool:
    def __init__(self, allocate: Callable[[int], SupportsInt]) -> None:
        self._allocate = allocate
        self._idle: defaultdict[int, list[SupportsInt]] = defaultdict(list)
        self._held = self._peak = 0

    def allocate(self, size: int) -> Block:
        step = 1 << max(9, size.bit_length() - _SIZE_BITS)
        size = -(-max(size, 1) // step) * step
        idle = self._idle[size]
        if idle:
            return Block(idle.pop(), idle)
        in_use = self._held - sum(each * len(blocks) for each, blocks in self._idle.items())
        peak = max(self._peak, in_use + size)
        if self._held + size > _MAX_RATIO * peak:
            self.release()
        block = Block(self._allocate(size), idle)
        self._held, self._peak = self._held + size, peak
        return block

    def release(self) -> None:
        for size, idle in self._idle.items():
            # A block may come back meanwhile, from another thread or from the cycle collector.
            while idle:
                idle.pop()
                self._held -= size
