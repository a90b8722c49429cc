"""The CPU backend."""

from __future__ import annotations

import functools
import struct
from collections.abc import Callable, Sequence
from typing import NoReturn

from einsmith.backends import Launch
from einsmith.backends.cpu import jit
from einsmith.backends.cpu.host import host
from einsmith.backends.cpu.module import OUT_OF_MEMORY, KernelModule
from einsmith.backends.cpu.runtime import runtime
from einsmith.backends.llvm.expressions import parameter_layout
from einsmith.backends.llvm.failures import Failure, Sites
from einsmith.backends.state import STATE
from einsmith.frontend.job import Job
from einsmith.frontend.nodes import Number
from einsmith.frontend.printer import format_program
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


class Executable:
    def __init__(self, code: bytes, layout: str, sites: Sites) -> None:
        """`layout` is that of the parameters, as `struct` writes it."""
        self.code, self.layout, self.sites = code, layout, sites
        self._runtime, self._engine = runtime(), jit.load(code)
        self._entry = self._engine.get_function_address("run")

    def record(self, values: Sequence[Number]) -> bytes:
        """What `einsmith_call` takes. It is valid for as long as this object lives."""
        return struct.pack(f"q{self.layout}", self._entry, *values)

    def __call__(self, values: Sequence[Number]) -> Launch:
        return self._runtime.launcher(self.record(values), self._fail)

    def error(self, status: int, failure: int) -> Exception:
        """`failure` is the address of the record that the kernel filled."""
        if status == OUT_OF_MEMORY:
            return MemoryError("not enough memory for the op's temporaries")
        return self.sites.error(*Failure.from_address(failure))

    def _fail(self, status: int, failure: int) -> NoReturn:
        raise self.error(status, failure)


def build(job: Job) -> Executable:
    module = _module(job)
    code, cached = jit.object_code(module.text)
    STATE.count(cached)
    return Executable(code, parameter_layout(job.parameters), module.sites)
