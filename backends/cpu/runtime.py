"""Loads `runtime.ll`, and starts the threads of its pool."""

from __future__ import annotations

import ctypes
import functools
import os
import re
import string
from collections.abc import Callable
from importlib import resources
from typing import NoReturn

from llvmlite import binding

from einsmith.backends import Launch
from einsmith.backends.cpu import jit
from einsmith.backends.cpu.host import host
from einsmith.backends.state import MOST_THREADS, STATE

_ONE_ARGUMENT = 8
"""CPython's `METH_O`."""
_WORKER_WORDS = 16
_SPINS_IN_A_CALL = 8192
_SPINS = 1000
"""Between calls: tens of microseconds. Longer, and PyTorch's threads would wait for a core."""

_X86 = {
    "pause": "call void @llvm.x86.sse2.pause()",
    "flush_bits": 0x8040,
    "declarations": """
declare void @llvm.x86.sse2.pause()
declare void @llvm.x86.sse.stmxcsr(ptr)
declare void @llvm.x86.sse.ldmxcsr(ptr)
define internal i64 @float_mode() {
  %word = alloca i64
  store i64 0, ptr %word
  call void @llvm.x86.sse.stmxcsr(ptr %word)
  %mode = load i64, ptr %word
  ret i64 %mode
}
define internal void @set_float_mode(i64 %mode) {
  %word = alloca i64
  store i64 %mode, ptr %word
  call void @llvm.x86.sse.ldmxcsr(ptr %word)
  ret void
}""",
}
_ARM = {
    "pause": "call void @llvm.aarch64.hint(i32 1)",
    "flush_bits": 1 << 24,
    "declarations": """
declare void @llvm.aarch64.hint(i32)
declare i64 @llvm.aarch64.get.fpcr()
declare void @llvm.aarch64.set.fpcr(i64)
define internal i64 @float_mode() {
  %mode = call i64 @llvm.aarch64.get.fpcr()
  ret i64 %mode
}
define internal void @set_float_mode(i64 %mode) {
  call void @llvm.aarch64.set.fpcr(i64 %mode)
  ret void
}""",
}


def source(x86: bool) -> str:
    template = resources.files(__package__).joinpath("runtime.ll").read_text("utf-8")
    return string.Template(template).safe_substitute(
        _X86 if x86 else _ARM,
        most_threads=MOST_THREADS,
        spins_in_a_call=_SPINS_IN_A_CALL,
        spins_between_calls=_SPINS,
        object_bytes=object.__basicsize__,
    )


class _Method(ctypes.Structure):
    """CPython's `PyMethodDef`."""

    _fields_ = (
        ("name", ctypes.c_char_p),
        ("function", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_char_p),
    )


class Runtime:
    def __init__(self) -> None:
        pointer, word, python = ctypes.c_void_p, ctypes.c_int64, ctypes.pythonapi
        text = source(host().x86)
        for name in re.findall(r"declare \w+ @(Py\w+)", text):
            binding.add_symbol(name, ctypes.cast(python[name], pointer).value)
        engine = jit.load(jit.object_code(text)[0])
        for name in ("einsmith_parallel", "einsmith_call"):
            binding.add_symbol(name, engine.get_function_address(name))
        self._work, launch = map(engine.get_function_address, ("work", "launch"))
        workers, busy, threads = map(
            engine.get_global_value_address, ("workers", "busy", "threads")
        )
        self._workers = (word * (MOST_THREADS * _WORKER_WORDS)).from_address(workers)
        self._busy, self._threads = word.from_address(busy), word.from_address(threads)
        # Workers run this code until the process ends, so it must outlive the interpreter.
        engine.detach()
        self._method = _Method(b"launch", launch, _ONE_ARGUMENT, None)
        python.Py_IncRef(ctypes.py_object(self._method))
        signature = ctypes.PYFUNCTYPE(ctypes.py_object, pointer, ctypes.py_object, pointer)
        self._new_function = signature(("PyCFunction_NewEx", python))
        self._started = 1
        STATE.threads_changed = self.start_threads
        os.register_at_fork(after_in_child=self._reset)

    def launcher(self, record: bytes, fail: Callable[[int, int], NoReturn]) -> Launch:
        """A built-in function, which costs a microsecond less to call than one from ctypes."""
        own = record, self.start_threads, fail
        function: Launch = self._new_function(ctypes.addressof(self._method), own, None)
        return function

    def start_threads(self) -> None:
        with STATE.lock:
            while STATE.threads > self._started and self._start(self._started):
                self._started += 1
            self._threads.value = min(STATE.threads, self._started)

    def _start(self, thread: int) -> bool:
        """Python's own threads and locks, called natively, are portable and need no GIL."""
        pointer, python = ctypes.c_void_p, ctypes.pythonapi
        lock = ctypes.PYFUNCTYPE(pointer)(("PyThread_allocate_lock", python))()
        ctypes.PYFUNCTYPE(ctypes.c_int, pointer, ctypes.c_int)(("PyThread_acquire_lock", python))(
            lock, 1
        )
        self._workers[thread * _WORKER_WORDS : thread * _WORKER_WORDS + 2] = [0, lock]
        start = ctypes.PYFUNCTYPE(ctypes.c_long, pointer, pointer)(
            ("PyThread_start_new_thread", python)
        )
        return bool(start(self._work, thread) != -1)

    def _reset(self) -> None:
        """A child process has no workers."""
        self._started, self._threads.value, self._busy.value = 1, 0, 0


@functools.cache
def runtime() -> Runtime:
    return Runtime()
