"""The passes from a tensor program to loops, in order."""

from __future__ import annotations

from dataclasses import replace

from einsmith.frontend import program as ir
from einsmith.frontend.job import Job
from einsmith.lowering import sharing, simplify, storage
from einsmith.lowering.fuse import Privacy, fuse_shared_loops
from einsmith.lowering.loops import Kernel, Step
from einsmith.lowering.memory import assign_buffers
from einsmith.lowering.schedule import Scheduler
from einsmith.lowering.target import Target
from einsmith.lowering.tiling import Tiler


def simplified(job: Job) -> ir.Program:
    return simplify.run(simplify.SIMPLIFY, job.program, job.adds)


def lower(job: Job, target: Target) -> Kernel:
    """Turn a tensor program into loops for `target`."""
    program = simplified(job)
    views = {
        t: storage.argument(t, job.strides.get(t)) for t in (*program.inputs, *program.outputs)
    }
    arguments = [view.buffer for view in views.values()]
    tiler, privacy = Tiler(target, job.strides), Privacy(program)
    scheduler = Scheduler(views, storage.Layouts(program), job.adds, target)
    steps: list[Step] = []
    for tiling in fuse_shared_loops(program, tiler):
        step, finishes = scheduler.step(tiling, privacy.of(tiling.group))
        steps.append(step)
        for group in map(sharing.single, finishes):
            group = replace(group, axes=tuple(axis for axis in group.axes if not axis.carried))
            steps.append(scheduler.step(tiler.best(group, ()), ())[0])
    return assign_buffers(job.parameters, arguments, [step for step in steps if step.body])
