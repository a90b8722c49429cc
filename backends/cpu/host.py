"""Describes the processor that this process runs on."""

from __future__ import annotations

import functools
import os
from dataclasses import dataclass
from pathlib import Path

from llvmlite import binding

from einsmith.backends.state import cores
from einsmith.dsl.diagnostics import BackendError
from einsmith.lowering.target import Target

_LEVELS = {
    "sse2": ("x86-64", "sse2"),
    "avx2": ("x86-64-v3", "avx2"),
    "avx512": ("x86-64-v4", "avx512f"),
}
"""The values of EINSMITH_CPU, with LLVM's name for each and the feature that shows it."""
_USUAL_CACHES = (32 << 10, 1 << 20, 16 << 20)


@dataclass(frozen=True)
class Host:
    triple: str
    cpu: str
    features: str
    native_f16: bool
    target: Target

    @property
    def x86(self) -> bool:
        return self.triple.startswith("x86_64")


@functools.cache
def host() -> Host:
    triple, found = binding.get_process_triple(), binding.get_host_cpu_features()
    if not triple.startswith(("x86_64", "aarch64", "arm64")):
        raise BackendError(
            f"einsmith has no CPU backend for {triple}", note='use `.on("reference")`'
        )
    cpu, features = binding.get_host_cpu_name(), found.flatten()
    available = [name for name, (_, feature) in _LEVELS.items() if found.get(feature)]
    level = available[-1] if available else "neon"
    if chosen := os.environ.get("EINSMITH_CPU"):
        if chosen not in available:
            note = f"this processor allows: {', '.join(available) or 'none'}"
            raise BackendError(f"EINSMITH_CPU cannot be `{chosen}`", note=note)
        level, cpu, features = chosen, _LEVELS[chosen][0], ""
    vector_bytes, registers = {
        "sse2": (16, 16),
        "avx2": (32, 16),
        "avx512": (64, 32),
        "neon": (16, 32),
    }[level]
    target = Target(vector_bytes, registers, *_cache_sizes(), threads=cores())
    return Host(triple, cpu, features, level != "sse2", target)


def _cache_sizes() -> tuple[int, int, int]:
    sizes = list(_USUAL_CACHES)
    for cache in Path("/sys/devices/system/cpu/cpu0/cache").glob("index*/size"):
        level = int((cache.parent / "level").read_text())
        if level <= 3 and (cache.parent / "type").read_text().strip() != "Instruction":
            sizes[level - 1] = int(cache.read_text().strip().removesuffix("K")) << 10
    return sizes[0], max(sizes[1], 8 * sizes[0]), sizes[2]
