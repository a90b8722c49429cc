"""A GPU as PyTorch drives it: on its current stream, and with memory from its allocator."""

from __future__ import annotations

import functools

import torch

from einsmith.backends.cuda.device import Device
from einsmith.backends.cuda.guest import Guest
from einsmith.backends.state import STATE


class _Memory:
    """The caching allocator reuses it only for later work on the stream that it was made on."""

    def __init__(self, ordinal: int, size: int) -> None:
        self._tensor = torch.empty(size, dtype=torch.uint8, device=torch.device("cuda", ordinal))

    def __int__(self) -> int:
        return self._tensor.data_ptr()


_DEVICES: dict[int, Device] = {}


def device(ordinal: int) -> Device:
    def stream() -> int:
        return int(torch.cuda.current_stream(ordinal).cuda_stream)

    if ordinal not in _DEVICES:
        with STATE.lock:
            if ordinal not in _DEVICES:
                _DEVICES[ordinal] = Guest(ordinal, stream, functools.partial(_Memory, ordinal))
    return _DEVICES[ordinal]
