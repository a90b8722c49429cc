"""The settings and counters that belong to the whole process."""

from __future__ import annotations

import os
import threading
from dataclasses import dataclass, field

from einsmith.dsl.diagnostics import BackendError

MOST_THREADS = 256


def cores() -> int:
    """How many processors this process may use."""
    available = getattr(os, "sched_getaffinity", None)
    return min(MOST_THREADS, len(available(0)) if available else os.cpu_count() or 1)


@dataclass
class State:
    chosen_threads: int | None = None
    compiles: int = 0
    cache_hits: int = 0
    lock: threading.RLock = field(default_factory=threading.RLock)
    """Held while compiling: neither the table of interned nodes nor LLVM is safe without it."""

    def count(self, cached: bool) -> None:
        self.cache_hits += cached
        self.compiles += not cached

    @property
    def threads(self) -> int:
        if self.chosen_threads is None:
            text = os.environ.get("EINSMITH_NUM_THREADS", "").strip() or str(cores())
            if not text.isdecimal() or not 1 <= int(text) <= MOST_THREADS:
                limits = f"a whole number from 1 to {MOST_THREADS}"
                raise BackendError(f"EINSMITH_NUM_THREADS must be {limits}, not `{text}`")
            self.chosen_threads = int(text)
        return self.chosen_threads


STATE = State()

if hasattr(os, "register_at_fork"):
    # A child must not inherit a compile that another thread has half done.
    os.register_at_fork(
        before=lambda: STATE.lock.acquire(),
        after_in_parent=lambda: STATE.lock.release(),
        after_in_child=lambda: STATE.lock.release(),
    )
