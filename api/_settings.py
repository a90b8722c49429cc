"""The thread count and the compile counters."""

from __future__ import annotations

import operator
from dataclasses import dataclass

from einsmith.backends.state import MAX_THREADS, STATE


@dataclass(frozen=True)
class Stats:
    """Counts since the process started."""

    compiles: int
    """Kernels compiled to machine code."""
    cache_hits: int
    """Kernels loaded from the cache on disk instead."""


def stats() -> Stats:
    """How many kernels this process has compiled."""
    return Stats(STATE.compiles, STATE.cache_hits)


def set_num_threads(threads: int) -> None:
    """Run CPU kernels on this many threads, the caller's included."""
    if not 1 <= operator.index(threads) <= MAX_THREADS:
        raise ValueError(f"the number of threads must be from 1 to {MAX_THREADS}, not {threads}")
    STATE.chosen_threads = int(threads)
    STATE.threads_changed()


def get_num_threads() -> int:
    """The number of threads that CPU kernels run on."""
    return STATE.threads
