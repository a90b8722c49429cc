"""Loads `runtime.ll`, and starts the threads of its pool."""

from __future__ import annotations

import ctypes
import functools
import os
import string
from importlib import resources

from llvmlite import binding

from einsmith.backends.cpu import jit
from einsmith.backends.cpu.host import host
from einsmith.backends.state import MOST_THREADS, STATE

_WORKER_WORDS = 16
_SPINS = 4096
"""Some hundred microseconds, which spans the Python between two kernels."""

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
        spins=_SPINS,
        object_bytes=object.__basicsize__,
        tuple_bytes=tuple.__basicsize__,
    )


class Runtime:
    def __init__(self) -> None:
        pointer, word, python = ctypes.c_void_p, ctypes.c_int64, ctypes.pythonapi
        for name in ("PyThread_acquire_lock", "PyThread_release_lock"):
            binding.add_symbol(name, ctypes.cast(python[name], pointer).value)
        engine = jit.load(jit.object_code(source(host().x86))[0])
        names = ("work", "einsmith_parallel", "launch")
        self._work, parallel, launch = map(engine.get_function_address, names)
        workers, busy = map(engine.get_global_value_address, ("workers", "busy"))
        self._workers = (word * (MOST_THREADS * _WORKER_WORDS)).from_address(workers)
        self._busy = word.from_address(busy)
        # Workers run this code until the process ends, so it must outlive the interpreter.
        engine.detach()
        binding.add_symbol("einsmith_parallel", parallel)
        signature = ctypes.CFUNCTYPE(
            word, pointer, ctypes.py_object, ctypes.c_char_p, pointer, word
        )
        self.launch = signature(launch)
        self._threads = 1
        os.register_at_fork(after_in_child=self._reset)

    def threads(self) -> int:
        """How many threads to run on. They have been started."""
        wanted = STATE.threads
        if wanted > self._threads:
            with STATE.lock:
                while wanted > self._threads and self._start(self._threads):
                    self._threads += 1
        return min(wanted, self._threads)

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
        self._threads, self._busy.value = 1, 0


@functools.cache
def runtime() -> Runtime:
    return Runtime()
