"""Puts the memory that einsmith itself allocates against guard pages.

A stray write to the heap would otherwise crash some later program, or none.
"""

import contextlib
import ctypes

import numpy as np
import pytest
from poison import poisoned
from support import fenced

from einsmith._dispatch import plan
from einsmith.backends.cpu.runtime import runtime
from einsmith.backends.cuda import emulator
from einsmith.lowering.loop_ir.memory import ALIGNMENT

_temporaries = {}


def _poisoned(size, alignment, at_end):
    return fenced(np.full(-(-size // alignment) * alignment, 0xFF, np.uint8), at_end)


def _allocating(at_end):
    def malloc(size):
        # What the kernel adds in order to align the address is not needed.
        try:
            memory = _poisoned(size - ALIGNMENT, ALIGNMENT, at_end)
        except (MemoryError, OSError):
            return None  # A callback that raises would give the kernel a wild pointer.
        _temporaries[memory.ctypes.data] = memory
        return memory.ctypes.data

    return ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_int64)(malloc)


_MALLOC = {at_end: _allocating(at_end) for at_end in (False, True)}
_FREE = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(lambda address: _temporaries.pop(address, None))


@contextlib.contextmanager
def guarded(at_end):
    """Results, temporaries and the emulator's memory, of the kernels that are compiled within."""

    def allocator(shape, dtype):
        return lambda: fenced(poisoned(np.empty(shape, dtype)), at_end)

    def device_memory(memory, size):
        memory._data = _poisoned(size, emulator._ALIGNMENT, at_end)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(plan, "allocator", allocator)
        patch.setattr(emulator._Memory, "__init__", device_memory)
        for service, function in (("allocate", _MALLOC[at_end]), ("free", _FREE)):
            patch.setattr(runtime().caller, service, ctypes.cast(function, ctypes.c_void_p).value)
        yield
