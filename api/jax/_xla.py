"""Puts a CPU kernel into an XLA computation, where it runs without Python."""

from __future__ import annotations

import collections
import ctypes
import functools
import math
import struct
from collections.abc import Sequence
from importlib import resources
from typing import Any

import jax
import numpy as np
from llvmlite import binding

from einsmith._dispatch.plan import Kernel
from einsmith.backends.cpu import jit
from einsmith.backends.cpu.executable import Executable
from einsmith.backends.cpu.runtime import runtime
from einsmith.backends.state import STATE

_TARGET = "einsmith"
_Describer = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_int64, ctypes.c_void_p)
_messages: collections.deque[Any] = collections.deque(maxlen=256)
"""Each must last until XLA has copied it."""


@functools.cache
def _register() -> None:
    binding.add_symbol("einsmith_caller", ctypes.addressof(runtime().caller))
    text = resources.files(__package__).joinpath("_xla.ll").read_text("utf-8")
    engine = jit.load(jit.object_code(text)[0])
    handler = ctypes.CFUNCTYPE(None)(engine.get_function_address("handler"))
    engine.detach()
    jax.ffi.register_ffi_target(_TARGET, jax.ffi.pycapsule(handler), platform="cpu")


@functools.cache
def _record(executable: Executable, record: bytes) -> tuple[Any, Any]:
    """Kept for good, as XLA may keep its address."""

    def describe(status: int, failure: int) -> int:
        message = str(executable.error(status, failure)).encode(errors="replace")
        _messages.append(text := ctypes.create_string_buffer(message))
        return ctypes.addressof(text)

    describer = _Describer(describe)
    address = struct.pack("P", ctypes.cast(describer, ctypes.c_void_p).value)
    return np.frombuffer(address + record, np.int64).copy(), describer


def run(kernel: Kernel, arrays: Sequence[Any]) -> list[Any]:
    """Without `jax_enable_x64`, a 64-bit element of a result comes as an axis of two words."""
    executable = kernel.compiled.executable
    assert isinstance(executable, Executable)
    with STATE.lock:
        _register()
        runtime().start_threads()
        record = _record(executable, executable.record(kernel.values))[0]
    types = [
        jax.ShapeDtypeStruct(*((shape, dtype) if fits(dtype) else ((*shape, 2), np.uint32)))
        for shape, dtype in kernel.outputs
    ]
    if not any(math.prod(t.shape) for t in types):
        return [jax.numpy.zeros(t.shape, t.dtype) for t in types]
    call = jax.ffi.ffi_call(_TARGET, types, vmap_method="sequential")
    return list(call(*map(jax.lax.stop_gradient, arrays), kernel=np.uint64(record.ctypes.data)))


def fits(dtype: np.dtype[Any]) -> bool:
    return bool(jax.dtypes.canonicalize_dtype(dtype) == dtype)
