"""The CPU backend."""

from __future__ import annotations

import functools
from collections.abc import Callable

from einsmith.backends.cpu import codegen, jit
from einsmith.backends.cpu.executable import Executable
from einsmith.backends.cpu.host import host
from einsmith.backends.cpu.module import LlvmModule
from einsmith.backends.llvm.expressions import parameter_layout
from einsmith.backends.state import STATE
from einsmith.frontend.ir.job import Job
from einsmith.frontend.ir.printer import format_program
from einsmith.lowering.cpu import lower
from einsmith.lowering.loop_ir.printer import format_module
from einsmith.lowering.residuals import split
from einsmith.lowering.simplify import simplified

__all__ = ["build", "split", "stages"]


def _module(job: Job) -> LlvmModule:
    return LlvmModule(lower.lower(job, host().target), host())


def stages(job: Job, architecture: str | None) -> dict[str, Callable[[], str]]:
    text = functools.cache(lambda: _module(job).text)
    return {
        "ir": lambda: format_program(simplified(job)),
        "loops": lambda: format_module(lower.lower(job, host().target)),
        "llvm": text,
        "asm": lambda: codegen.assembly(text(), host()),
    }


def build(job: Job) -> Executable:
    module = _module(job)
    code, cached = jit.object_code(module.text)
    STATE.count(cached)
    return Executable(code, parameter_layout(job.parameters), module.sites)
