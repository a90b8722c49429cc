"""What the scheduler knows about a processor."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Cpu:
    vector_bytes: int
    registers: int
    """How many vector registers there are."""
    l1_bytes: int
    l2_bytes: int
    """Per core, like `l1_bytes`."""
    l3_bytes: int
    threads: int
    """How many threads to divide work for. A kernel is right on any number."""
    streams: bool = False
    """Whether stores that go past the caches are the faster way to fill memory."""


@dataclass(frozen=True)
class Gpu:
    processors: int
    """How many multiprocessors to divide work for. A kernel is right on any number."""
    block_bytes: int = 48 << 10
    """The shared memory that a block may take."""
    vector_bytes: int = 16
    """The widest access. Every buffer starts at a multiple of it."""
    matrix_units: bool = True
