"""Packs the residuals of a forward pass into one opaque buffer of bytes, for a framework to keep.

    workspace:  | stamp | residual | residual | ...

What a forward pass saves depends on the compiler's version and on the sizes that the process has
seen, whereas a graph fixes its buffers when it is traced, and may outlive both. So the stamp
identifies the kernel that filled the workspace. It is zero if none did, as when the residuals do
not fit. A backward pass reads the residuals only if it finds the stamp of the forward kernel that
it was compiled with. Otherwise it recomputes them from the inputs.
"""

from __future__ import annotations

import hashlib
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from einsmith._dispatch.plan import Kernel, Plan
from einsmith.backends.cache import own_version
from einsmith.lowering.loop_ir.memory import ALIGNMENT

NO_STAMP = 0


@dataclass(frozen=True)
class Layout:
    """Of the workspace that a forward kernel fills."""

    offsets: Sequence[int]
    size: int
    stamp: int


def layout(plan: Plan, forward: Kernel) -> Layout:
    residuals = forward.outputs[len(plan.output_types) :]
    *starts, size = offsets(math.prod(shape) * dtype.itemsize for shape, dtype in residuals)
    # Both passes of a call have the same floats, so one stamp serves all their values.
    integers = [value for value in forward.values if not isinstance(value, float)]
    meaning = own_version(), forward.compiled.digest, forward.outputs, integers
    return Layout(starts, size, fingerprint(repr(meaning)))


def offsets(residual_bytes: Iterable[Any]) -> list[Any]:
    """Where each residual starts, and then the workspace's size, which is zero if there is none.

    The sizes may be a framework's symbols.
    """
    found = [ALIGNMENT]
    for size in residual_bytes:
        found.append(found[-1] + (size + ALIGNMENT - 1) // ALIGNMENT * ALIGNMENT)
    return found if found[1:] else [0]


def fingerprint(text: str) -> int:
    """A positive 64-bit integer."""
    return int.from_bytes(hashlib.sha256(text.encode()).digest()[:8], "little") >> 1 | 1
