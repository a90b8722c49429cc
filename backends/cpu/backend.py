"""The CPU backend."""

from __future__ import annotations

import functools
import struct
from collections.abc import Callable, Sequence

from einsmith.backends import Launch
from einsmith.backends.cpu import jit
from einsmith.backends.cpu.host import host
from einsmith.backends.cpu.module import OUT_OF_MEMORY, KernelModule
from einsmith.backends.cpu.runtime import runtime
from einsmith.backends.llvm.failures import Failure
from einsmith.backends.state import STATE
from einsmith.frontend.job import Job
from einsmith.frontend.nodes import Number
from einsmith.frontend.printer import format_program
from einsmith.frontend.semantics import Array
from einsmith.lowering.cpu import lower
from einsmith.lowering.printer import format_kernel
from einsmith.lowering.residuals import split
from einsmith.lowering.simplify import simplified

__all__ = ["build", "split", "stages"]


def _module(job: Job) -> KernelModule:
    return KernelModule(lower.lower(job, host().target), host().native_f16)


def stages(job: Job, architecture: str | None) -> dict[str, Callable[[], str]]:
    text = functools.cache(lambda: _module(job).text)
    return {
        "ir": lambda: format_program(simplified(job)),
        "loops": lambda: format_kernel(lower.lower(job, host().target)),
        "llvm": text,
        "asm": lambda: jit.assembly(text()),
    }


class _Executable:
    def __init__(self, job: Job) -> None:
        self._runtime = runtime()
        module = _module(job)
        code, cached = jit.object_code(module.text)
        STATE.count(cached)
        self._engine, self._sites = jit.load(code), module.sites
        self._entry = self._engine.get_function_address("run")
        self._layout = "".join("d" if p.dtype.is_float else "q" for p in job.parameters)

    def __call__(self, values: Sequence[Number]) -> Launch:
        return functools.partial(self._launch, struct.pack(self._layout, *values))

    def _launch(self, parameters: bytes, arrays: tuple[Array, ...]) -> None:
        failure = Failure() if self._sites else None
        status = self._runtime.launch(
            self._entry, arrays, parameters, failure, self._runtime.threads()
        )
        if status == OUT_OF_MEMORY:
            raise MemoryError("not enough memory for the op's temporaries")
        if status and failure:
            raise self._sites.error(*failure)


build = _Executable
