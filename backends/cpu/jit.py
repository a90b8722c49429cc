"""LLVM IR to machine code in this process, through a cache on disk."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import hashlib
import os
import tempfile
from pathlib import Path
from typing import Any

import llvmlite
from llvmlite import binding

from einsmith.backends.cpu.host import host
from einsmith.backends.llvm.maths import LIBM

_DIGEST_BYTES = 32
_C_FUNCTIONS = ("malloc", "free", "memset", "memcpy", "memmove", "sched_yield")
_ROUNDINGS = ("floor", "ceil", "rint")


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


def _new_machine() -> Any:
    target = binding.Target.from_triple(host().triple)
    return target.create_target_machine(cpu=host().cpu, features=host().features, opt=2, jit=True)


def _optimized(text: str) -> Any:
    """Vectors and unrolling are explicit in the IR, so LLVM's own would only take time."""
    module = binding.parse_assembly(text)
    module.triple, module.data_layout = host().triple, str(_machine().target_data)
    module.verify()
    options = binding.create_pipeline_tuning_options(speed_level=2)
    options.loop_vectorization = options.slp_vectorization = False
    options.loop_unrolling = options.loop_interleaving = False
    builder = binding.create_pass_builder(_machine(), options)
    builder.getModulePassManager().run(module, builder)
    return module


def assembly(text: str) -> str:
    return str(_machine().emit_assembly(_optimized(text)))


def _cache_path(text: str) -> Path:
    """Named after the IR itself, so that no change of source or compiler can find it stale."""
    import platformdirs

    folder = os.environ.get("EINSMITH_CACHE_DIR") or platformdirs.user_cache_dir("einsmith")
    key = "\n".join((llvmlite.__version__, host().triple, host().cpu, host().features, text))
    return Path(folder, f"{hashlib.sha256(key.encode()).hexdigest()}.o")


def object_code(text: str) -> tuple[bytes, bool]:
    """The machine code, and whether it came from the cache. The cache may be damaged or absent."""
    path = _cache_path(text)
    with contextlib.suppress(OSError):
        stored = path.read_bytes()
        if hashlib.sha256(code := stored[_DIGEST_BYTES:]).digest() == stored[:_DIGEST_BYTES]:
            return code, True
    code = _machine().emit_object(_optimized(text))
    with contextlib.suppress(OSError):
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as file:
            file.write(hashlib.sha256(code).digest() + code)
        os.replace(file.name, path)
    return code, False


def load(code: bytes) -> Any:
    """An engine that holds `code`, for as long as it is referred to."""
    _machine()
    engine = binding.create_mcjit_compiler(binding.parse_assembly(""), _new_machine())
    engine.add_object_file(binding.ObjectFileRef.from_data(code))
    engine.finalize_object()
    return engine
