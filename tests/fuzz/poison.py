"""Fills fresh memory with 0xFF bytes, which are NaN as a float of any size.

A kernel that uses memory before writing it then gives NaN in every run, and not only when the
heap happens to hold one. The GPU emulator poisons its own memory in the same way.
"""

import ctypes
import dataclasses
import functools

import numpy as np
from llvmlite import binding

from einsmith._dispatch import plan
from einsmith.backends.cpu import codegen, jit
from einsmith.backends.cpu.host import host
from einsmith.backends.cpu.runtime import runtime
from einsmith.lowering import pipeline
from einsmith.lowering.loop_ir import memory

_MAX_BYTES = 1 << 28
"""A larger allocation is left alone, as the tests of limits never touch its pages."""

# Machine code, because a callback into Python would need the GIL in every call of a kernel.
_MALLOC = f"""
declare ptr @calloc(i64, i64)
declare ptr @memset(ptr, i32, i64)

define ptr @poisoned_malloc(i64 %size) {{
  %memory = call ptr @calloc(i64 %size, i64 1)
  %small = icmp ule i64 %size, {_MAX_BYTES}
  %exists = icmp ne ptr %memory, null
  %wanted = and i1 %small, %exists
  br i1 %wanted, label %fill, label %done
fill:
  call ptr @memset(ptr %memory, i32 255, i64 %size)
  br label %done
done:
  ret ptr %memory
}}
"""


@functools.cache
def _engine():
    machine = codegen.target_machine(host())
    binding.add_symbol("calloc", ctypes.cast(ctypes.CDLL(None).calloc, ctypes.c_void_p).value)
    return jit.load(machine.emit_object(codegen.parsed(_MALLOC, host())))


def poison_temporaries():
    """The callers of PyTorch and JAX take their allocator from this one when they are made."""
    runtime().caller.allocate = _engine().get_function_address("poisoned_malloc")


def poisoned(array):
    """`array`, which is contiguous, with every bit set."""
    if array.nbytes <= _MAX_BYTES:
        array.reshape(-1).view(np.uint8).fill(0xFF)
    return array


def poison_results(patch):
    plain = plan.allocator

    def allocator(shape, dtype):
        allocate = plain(shape, dtype)
        return lambda: poisoned(allocate())

    patch.setattr(plan, "allocator", allocator)


def separate_temporaries(patch):
    """One that reuses the place of another would find that one's numbers instead of the poison."""

    def separated(module):
        offsets = {}
        private = dict.fromkeys(buffer for kernel in module.kernels for buffer in kernel.private)
        return dataclasses.replace(
            module,
            shared_bytes=memory._place([[b] for b in module.offsets if b not in private], offsets),
            private_bytes=memory._place([[b] for b in private], offsets),
            offsets=offsets,
            rest=module.rest and separated(module.rest),
        )

    patch.setattr(pipeline, "assign_buffers", lambda *all: separated(memory.assign_buffers(*all)))
