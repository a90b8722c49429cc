"""The GPU backend."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import replace

from einsmith.backends.cuda import driver, nvvm
from einsmith.backends.cuda.launches import Executable
from einsmith.backends.cuda.module import LlvmModule
from einsmith.dsl.diagnostics import BackendError
from einsmith.frontend.ir.job import Job
from einsmith.frontend.ir.printer import format_program
from einsmith.lowering.gpu import lower
from einsmith.lowering.loop_ir.printer import format_module
from einsmith.lowering.residuals import split
from einsmith.lowering.simplify import simplified
from einsmith.lowering.target import Gpu

__all__ = ["build", "split", "stages"]

TYPICAL = Gpu(processors=132)
"""An H100, which stands in where there is no GPU to ask."""


def build(job: Job) -> Executable:
    return Executable(lambda: driver.device(0), job)


def stages(job: Job, architecture: str | None) -> dict[str, Callable[[], str]]:
    chosen = architecture or "sm_80"
    if chosen not in nvvm.ARCHITECTURES:
        note = f"use one of {', '.join(nvvm.ARCHITECTURES)}; later GPUs run the PTX for the last"
        raise BackendError(f"unknown GPU architecture `{chosen}`", note=note)
    target = replace(TYPICAL, matrix_units=chosen >= "sm_80")
    module = functools.cache(lambda: LlvmModule(lower.lower(job, target), target))
    return {
        "ir": lambda: format_program(simplified(job)),
        "loops": lambda: format_module(module().loop_module),
        "llvm": lambda: module().text,
        "ptx": lambda: nvvm.ptx(module().text, chosen)[0],
    }
