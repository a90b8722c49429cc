"""The forms of a job on its way to machine code, as the text that `einsmith emit` shows."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable, Mapping

from einsmith.backends import PASS_HOOKS
from einsmith.frontend.ir.job import Job
from einsmith.lowering import pipeline
from einsmith.lowering.hooks import Profile, format_form
from einsmith.lowering.loop_ir.loops import Module
from einsmith.lowering.schedule.printer import format_schedule
from einsmith.lowering.target import Cpu, Gpu


def lowering_stages(
    job: Job,
    target: Cpu | Gpu,
    emit: Callable[[Module], str],
    assemblers: Mapping[str, Callable[[str], str]],
) -> dict[str, Callable[[], str]]:
    """The main stages, and then each pass in order. A stage runs only the passes that lead to it.

    `emit` gives LLVM IR, from which each of the `assemblers` makes the stage of its name.
    """
    passes = pipeline.passes(job, target)
    names = [step.name for step in passes]

    def after(name: str) -> str:
        return format_form(pipeline.run(passes, job.program, PASS_HOOKS, until=name))

    @functools.cache
    def llvm() -> str:
        return emit(pipeline.lower(job, target, hooks=PASS_HOOKS))

    def assembled(name: str) -> str:
        return assemblers[name](llvm())

    def times() -> str:
        profile = Profile()
        module = pipeline.lower(job, target, hooks=[*PASS_HOOKS, profile])
        del profile.seconds[pipeline.ELABORATED]
        start = time.perf_counter()
        text = emit(module)
        profile.seconds["llvm"] = time.perf_counter() - start
        # PTX is left out: libNVVM may not be installed, and what it gives is cached.
        if "asm" in assemblers:
            start = time.perf_counter()
            assemblers["asm"](text)
            profile.seconds["asm"] = time.perf_counter() - start
        return str(profile)

    return {
        pipeline.ELABORATED: functools.partial(after, pipeline.ELABORATED),
        "ir": functools.partial(after, names[names.index("choose_schedule") - 1]),
        "loops": functools.partial(after, names[-1]),
        "llvm": llvm,
        **{name: functools.partial(assembled, name) for name in assemblers},
        "schedule": lambda: format_schedule(pipeline.schedule_of(job, target, PASS_HOOKS)),
        "times": times,
        **{name: functools.partial(after, name) for name in names},
    }
