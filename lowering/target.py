"""What the scheduler knows about a processor."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Target:
    vector_bytes: int
    registers: int
    """How many vector registers there are."""
    l1_bytes: int
    l2_bytes: int
    """Per core, like `l1_bytes`."""
    l3_bytes: int
    threads: int
    """How many threads to divide work for. A kernel is right on any number."""
