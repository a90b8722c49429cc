"""Describes the processor that this process runs on."""

from __future__ import annotations

import functools
import os
from pathlib import Path

from llvmlite import binding

from einsmith.backends.state import cores
from einsmith.dsl.diagnostics import BackendError
from einsmith.lowering.target import Cpu, Machine

_LEVELS = {
    "x86-64": ("sse2", 16, 16),
    "haswell": ("avx2", 32, 16),
    "skylake-avx512": ("avx512f", 64, 32),
}
"""The values of EINSMITH_CPU: the feature that shows each, its vector bytes and its registers."""
_NEON = ("neon", 16, 32)
_SLOW_STREAMS = ("skylake-avx512", "cascadelake", "cooperlake")
"""The processors for which glibc, too, avoids non-temporal stores."""
_USUAL_CACHES = (32 << 10, 1 << 20, 16 << 20)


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
    feature, vector_bytes, registers = _LEVELS.get(level, _NEON)
    streams = vector_bytes >= 32 and binding.get_host_cpu_name() not in _SLOW_STREAMS
    target = Cpu(vector_bytes, registers, *_cache_sizes(), threads=cores(), streams=streams)
    native_f16 = feature != "sse2"
    return Machine(triple, cpu, features, native_f16, vector_bytes, target)


def _cache_sizes() -> tuple[int, int, int]:
    """The bytes of the three levels of data cache, as Linux reports them."""
    sizes = list(_USUAL_CACHES)
    for cache in Path("/sys/devices/system/cpu/cpu0/cache").glob("index*/size"):
        level = int((cache.parent / "level").read_text())
        if level <= 3 and (cache.parent / "type").read_text().strip() != "Instruction":
            sizes[level - 1] = int(cache.read_text().strip().removesuffix("K")) << 10
    return sizes[0], max(sizes[1], 8 * sizes[0]), sizes[2]
