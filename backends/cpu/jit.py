"""LLVM IR to machine code in this process, through a cache on disk."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable
from typing import Any

import llvmlite
from llvmlite import binding

from einsmith.backends.cache import cached, own_version
from einsmith.backends.cpu.host import host
from einsmith.backends.llvm.maths import LIBM
from einsmith.backends.state import STATE

_C_FUNCTIONS = ("memset", "memcpy", "memmove", "sched_yield")
_ROUNDINGS = ("floor", "ceil", "rint", "fma")

# Whichever thread drops the last reference to an LLVM object takes this lock to free it.
STATE.inner_locks.append(binding.ffi.lib._lock)


@functools.cache
def _machine() -> Any:
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    binding.initialize_native_asmparser()
    process = ctypes.CDLL(None)
    for name in (
        *_C_FUNCTIONS,
        *(n + suffix for n in (*LIBM, *_ROUNDINGS) for suffix in ("", "f")),
    ):
        binding.add_symbol(name, ctypes.cast(process[name], ctypes.c_void_p).value)
    return _new_machine()


def _new_machine(level: int = 2) -> Any:
    target = binding.Target.from_triple(host().triple)
    return target.create_target_machine(host().cpu, host().features, opt=level, jit=True)


def _parsed(text: str) -> Any:
    module = binding.parse_assembly(text)
    module.triple, module.data_layout = host().triple, str(_machine().target_data)
    module.verify()
    return module


def _optimized(text: str) -> Any:
    """Vectors and unrolling are explicit in the IR, so LLVM's own would only take time."""
    module = _parsed(text)
    options = binding.create_pipeline_tuning_options(speed_level=2)
    options.loop_vectorization = options.slp_vectorization = False
    options.loop_unrolling = options.loop_interleaving = False
    builder = binding.create_pass_builder(_machine(), options)
    builder.getModulePassManager().run(module, builder)
    return module


def assembly(text: str) -> str:
    return str(_machine().emit_assembly(_optimized(text)))


def identity() -> tuple[str, ...]:
    """What machine code depends on, besides its text."""
    return llvmlite.__version__, host().triple, host().cpu, host().features, own_version()


def object_code(text: str) -> tuple[bytes, bool]:
    """The machine code, and whether it came from the cache."""
    return cached((*identity(), text), lambda: _machine().emit_object(_optimized(text)))


def load(code: bytes) -> Any:
    """An engine that holds `code`, for as long as it is referred to."""
    _machine()
    engine = binding.create_mcjit_compiler(binding.parse_assembly(""), _new_machine())
    engine.add_object_file(binding.ObjectFileRef.from_data(code))
    engine.finalize_object()
    return engine


def load_for_good(text: Callable[[], str], *symbols: str) -> list[int]:
    """The addresses of `symbols` in a module of the runtime.

    They name it in the cache, so its text may depend on nothing but the compiler's own files.
    Other threads may run its code until the process ends, so it outlives the interpreter.
    """
    code, _ = cached((*identity(), *symbols), lambda: _machine().emit_object(_optimized(text())))
    engine = load(code)
    addresses = [engine.get_global_value_address(symbol) for symbol in symbols]
    engine.detach()
    return addresses
