"""The GPU backend. A job is compiled at its first call, for the device that its arrays are on."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from einsmith.backends import PASS_HOOKS
from einsmith.backends.cuda import driver, nvvm
from einsmith.backends.cuda.launches import Executable
from einsmith.backends.cuda.module import LlvmModule
from einsmith.backends.stages import lowering_stages
from einsmith.dsl.diagnostics import BackendError
from einsmith.frontend.ir.job import Job, Passes
from einsmith.frontend.ir.program import Program
from einsmith.lowering import pipeline
from einsmith.lowering.schedule.choices import Schedule
from einsmith.lowering.target import Gpu

TYPICAL = Gpu(processors=132)
"""An H100, which stands in where there is no GPU to ask."""


def build(job: Job, schedule: Schedule | None = None) -> Executable:
    return Executable(lambda: driver.device(0), job, schedule)


def split(primal: Program, joint: Program) -> Passes:
    return pipeline.split(primal, joint, PASS_HOOKS, asynchronous=True)


def stages(job: Job, architecture: str | None) -> dict[str, Callable[[], str]]:
    chosen = architecture or "sm_80"
    if chosen not in nvvm.ARCHITECTURES:
        note = f"use one of {', '.join(nvvm.ARCHITECTURES)}; later GPUs run the PTX for the last"
        raise BackendError(f"unknown GPU architecture `{chosen}`", note=note)
    target = replace(TYPICAL, matrix_units=chosen >= "sm_80")
    assemblers = {"ptx": lambda text: nvvm.ptx(text, chosen)[0]}
    return lowering_stages(job, target, lambda module: LlvmModule(module, target).text, assemblers)
