"""Moves arrays to a GPU, and waits for one."""

from __future__ import annotations

from typing import Any

import numpy as np

from einsmith._dispatch.arguments import as_array
from einsmith.backends.cuda import arrays
from einsmith.backends.cuda.arrays import DeviceArray


def to_gpu(array: Any, device: int = 0) -> DeviceArray:
    """A row-major copy on the GPU with that number."""
    from einsmith.backends.cuda import driver

    host = np.asarray(as_array("array", array, None), order="C")
    return arrays.uploaded(driver.device(device), host)


def synchronize() -> None:
    """Waits for every GPU that ops have run on, and raises the `BoundsError` of an earlier call."""
    from einsmith.backends.cuda import mailbox

    mailbox.synchronize()
