"""Describes the processor that this process runs on."""

from __future__ import annotations

import ctypes
import functools
import os
import sys
from collections.abc import Mapping
from pathlib import Path

from llvmlite import binding

from einsmith.backends.state import cores
from einsmith.dsl.diagnostics import BackendError
from einsmith.lowering.target import Cpu, DotProducts, Machine

_LEVELS = {
    "x86-64": ("sse2", 16, 16),
    "haswell": ("avx2", 32, 16),
    "skylake-avx512": ("avx512f", 64, 32),
    "cascadelake": ("avx512vnni", 64, 32),
}
"""The values of EINSMITH_CPU: the feature that shows each, its vector bytes and its registers."""
_NEON = ("neon", 16, 32)
_SLOW_STREAMS = ("skylake-avx512", "cascadelake", "cooperlake")
"""The processors for which glibc, too, avoids non-temporal stores."""
_USUAL_CACHES = (32 << 10, 1 << 20, 16 << 20)
_DOT_PRODUCTS = {
    "sse2": DotProducts.PMADDWD,
    "avxvnni": DotProducts.VNNI,
    "avx512vnni": DotProducts.VNNI,
    "avx512bf16": DotProducts.BF16,
    "amx-int8": DotProducts.AMX_INT8,
    "amx-bf16": DotProducts.AMX_BF16,
}
"""By LLVM's name for the feature that brings them."""
_ARCH_PRCTL, _ARCH_REQ_XCOMP_PERM, _XFEATURE_XTILEDATA = 158, 0x1023, 18


@functools.cache
def host() -> Machine:
    """The host, or the older level of x86 that EINSMITH_CPU names."""
    triple, found = binding.get_process_triple(), binding.get_host_cpu_features()
    if not triple.startswith(("x86_64", "aarch64", "arm64")):
        raise BackendError(
            f"einsmith has no CPU backend for {triple}", note='use `.on("reference")`'
        )
    cpu, features = binding.get_host_cpu_name(), found.flatten()
    available = [name for name, (feature, _, _) in _LEVELS.items() if found.get(feature)]
    level = available[-1] if available else ""
    if chosen := os.environ.get("EINSMITH_CPU"):
        if chosen not in available:
            note = f"this processor allows: {', '.join(available) or 'none'}"
            raise BackendError(f"EINSMITH_CPU cannot be `{chosen}`", note=note)
        level, cpu, features = chosen, chosen, ""
        found = {_LEVELS[name][0]: True for name in available[: available.index(chosen) + 1]}
    feature, vector_bytes, registers = _LEVELS.get(level, _NEON)
    streams = vector_bytes >= 32 and binding.get_host_cpu_name() not in _SLOW_STREAMS
    present = _dot_products(found)
    # Intel's `vdpbf16ps` is no faster than the two multiply-adds that it stands for.
    useful = present if cpu.startswith("znver") else present & ~DotProducts.BF16
    target = Cpu(vector_bytes, registers, *_cache_sizes(), cores(), streams, useful)
    native_f16 = feature != "sse2"
    return Machine(triple, cpu, features, native_f16, vector_bytes, target, present)


def _dot_products(features: Mapping[str, bool]) -> DotProducts:
    """Those that this process may run."""
    present = DotProducts.NONE
    for feature, instructions in _DOT_PRODUCTS.items():
        if features.get(feature):
            present |= instructions
    if present & DotProducts.AMX and not (features.get("amx-tile") and _may_use_tiles()):
        present &= ~DotProducts.AMX
    return present


def _may_use_tiles() -> bool:
    """Asks Linux for AMX's registers, without which the first use of one raises SIGILL.

    The permission covers every thread, and a forked child inherits it. It is refused by a kernel
    before 5.16, by some sandboxes, and if a thread has a signal stack too small for the registers.
    """
    if sys.platform != "linux":
        return False
    request = map(ctypes.c_long, (_ARCH_PRCTL, _ARCH_REQ_XCOMP_PERM, _XFEATURE_XTILEDATA))
    return bool(ctypes.CDLL(None).syscall(*request) == 0)


def _cache_sizes() -> tuple[int, int, int]:
    """The bytes of the three levels of data cache, as Linux reports them."""
    sizes = list(_USUAL_CACHES)
    for cache in Path("/sys/devices/system/cpu/cpu0/cache").glob("index*/size"):
        level = int((cache.parent / "level").read_text())
        if level <= 3 and (cache.parent / "type").read_text().strip() != "Instruction":
            sizes[level - 1] = int(cache.read_text().strip().removesuffix("K")) << 10
    return sizes[0], max(sizes[1], 8 * sizes[0]), sizes[2]
