"""The CPU backend: lowers a job for the host, and compiles it with LLVM in this process."""

from __future__ import annotations

from collections.abc import Callable, Collection

from einsmith.backends import PASS_HOOKS
from einsmith.backends.cpu import codegen
from einsmith.backends.cpu.compilers import Compilers
from einsmith.backends.cpu.executable import Executable
from einsmith.backends.cpu.host import host
from einsmith.backends.cpu.module import LlvmModule
from einsmith.backends.llvm.expressions import parameter_layout
from einsmith.backends.stages import lowering_stages
from einsmith.backends.state import STATE
from einsmith.frontend.ir.job import Job, Passes
from einsmith.frontend.ir.program import Program
from einsmith.lowering import pipeline
from einsmith.lowering.loop_ir.loops import Buffer, Module
from einsmith.lowering.schedule.choices import Schedule


def _emit(module: Module) -> LlvmModule:
    return LlvmModule(module, host())


def build(job: Job, schedule: Schedule | None = None) -> Executable:
    return load(lower(job, schedule))


def lower(job: Job, schedule: Schedule | None = None) -> Module:
    return pipeline.lower(job, host().target, schedule, PASS_HOOKS)


def load(
    loops: Module,
    overlapping: Collection[Buffer] = (),
    meanwhile: Callable[[], None] | None = None,
) -> Executable:
    """Compiles finished loops. No argument may overlap another, but for the `overlapping` ones.

    `meanwhile` is work that may be done while LLVM runs.
    """
    with STATE.lock, Compilers() as compilers:
        module = LlvmModule(loops, host(), overlapping, compilers.add)
        objects, cached = compilers.finish(module.last_part, meanwhile)
    STATE.count(cached)
    return Executable(objects, parameter_layout(loops.parameters), module.sites)


def split(primal: Program, joint: Program) -> Passes:
    return pipeline.split(primal, joint, PASS_HOOKS)


def stages(job: Job, architecture: str | None) -> dict[str, Callable[[], str]]:
    assemblers = {"asm": lambda text: codegen.assembly(text, host())}
    return lowering_stages(job, host().target, lambda module: _emit(module).text, assemblers)
