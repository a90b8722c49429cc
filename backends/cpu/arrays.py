"""Allocates results."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from einsmith.frontend.ir.semantics import Array

_LINE = 64
_MIN_ALIGNED = 1 << 18


def allocator(shape: tuple[int, ...], dtype: np.dtype[Any]) -> Callable[[], Array]:
    """NumPy aligns to 16 bytes, with which every wide store would straddle two cache lines."""
    size = math.prod(shape) * dtype.itemsize
    if size < _MIN_ALIGNED:
        return functools.partial(np.empty, shape, dtype)

    def aligned() -> Array:
        memory = np.empty(size + _LINE, np.uint8)
        return np.ndarray(shape, dtype, memory, -memory.__array_interface__["data"][0] % _LINE)

    return aligned
