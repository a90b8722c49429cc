"""`op.explain`: compiles the kernels that a call runs, times them, and counts what they do.

They are compiled again, from the same program but with the calls in its spans, so that each
description is sure to be of the code that is timed. LLVM's share of that comes from the cache.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from einsmith._debug import findings
from einsmith._debug.lines import Lines
from einsmith._debug.report import Explanation, KernelReport, Rate, Report
from einsmith._debug.work import Work
from einsmith._dispatch import variants
from einsmith._dispatch.dispatcher import Dispatcher
from einsmith._dispatch.plan import Plan
from einsmith._dispatch.progress import shown
from einsmith.backends import Launch
from einsmith.backends.cpu import backend as cpu
from einsmith.backends.cpu import peaks, profiling
from einsmith.backends.cpu.arrays import allocator
from einsmith.backends.cpu.profiling import Lap, Stopwatch
from einsmith.backends.state import STATE
from einsmith.dsl.diagnostics import BackendError
from einsmith.frontend.autodiff.reverse import reverse
from einsmith.frontend.elaborate.tracing import traced
from einsmith.frontend.ir import program as ir
from einsmith.frontend.ir.dtypes import F32, F64, I64
from einsmith.frontend.ir.nodes import Number
from einsmith.lowering.loop_ir.loops import Buffer, Module

_SECONDS, _MIN_RUNS, _MAX_RUNS = 0.3, 3, 1000
_LONG_SECONDS = 3
"""After this the op is not run again, however few runs there have been."""
_EFFORT = 1 / 4
_MIN_PROBED_BYTES, _MAX_PROBED_BYTES = 1 << 20, 1 << 28
_BEST: dict[Hashable, float] = {}
"""What the probes of the machine have measured."""


@dataclass(frozen=True)
class _Pass:
    name: str
    module: Module
    lines: Lines
    values: Sequence[Number]
    launch: Launch
    allocators: Sequence[Callable[[], Any]]
    seeds: Sequence[Any]
    """The inputs that it has beyond the inputs and the outputs of the pass before it."""

    def arguments(self, earlier: Sequence[Any]) -> tuple[Any, ...]:
        return (*earlier, *self.seeds, *(allocate() for allocate in self.allocators))


def explain(
    dispatcher: Dispatcher,
    inputs: tuple[Any, ...],
    keywords: dict[str, Any],
    wrt: str | Sequence[str] | None,
) -> Explanation:
    plan, arrays = dispatcher.plan(inputs, keywords)
    if plan.backend != "cpu":
        message = f"`explain` can time only the CPU's kernels, and this op runs on {plan.backend}"
        note = (
            'for the CPU\'s, use `.on("cpu")`. `lower(…).text(stage)` shows what any backend makes'
        )
        raise BackendError(message, plan.span, note=note)
    names, bound = plan.wrt(wrt), dispatcher.binder.bind(inputs, keywords)
    with STATE.compiling(plan.span), shown(plan.definition.name):
        with traced(marks=False):
            variant = variants.again(plan.definition, plan.variant, plan.values, *bound)
        passes = list(_passes(Plan(plan.definition, "cpu", None, variant, plan.values), names))

    def call() -> None:
        given = dispatcher.plan(inputs, keywords)[1]
        for each in passes:
            each.launch(given := each.arguments(given))

    seconds, laps, runs = _median_run(
        call, sum(len(profiling.kernels_of(p.module)) for p in passes)
    )
    most_tasks = max([1, *(lap.tasks for lap in laps)])
    kernels, remaining = [], iter(laps)
    for each in passes:
        arrays = each.arguments(arrays)
        with STATE.lock, shown(f"{plan.definition.name} with counters"):
            blocks = profiling.executed_blocks(each.module, each.values, arrays, most_tasks)
        with STATE.compiling(plan.span):
            for kernel, own in zip(profiling.kernels_of(each.module), blocks):
                kernels.append(_kernel(each, Work(kernel, own, plan.values), next(remaining)))
    varying = [p.name for p in variant.parameters if p.dtype is I64]
    return Explanation(Report(plan.definition.name, STATE.threads, seconds, runs, kernels, varying))


def _passes(plan: Plan, wrt: tuple[str, ...]) -> Iterator[_Pass]:
    """Those of a plain call, or with `wrt` of `vjp` and then `pull`, for cotangents of ones."""

    def compiled(name: str, program: ir.Program, seeds: Sequence[Any] = ()) -> _Pass:
        job = plan.job(program, adds=name == "backward")
        plan.check_sizes(job)
        module = cpu.lower(job)
        values = [*(plan.values[p] for p in plan.variant.parameters), *[False] * len(job.adds)]
        body = tuple(s for kernel in profiling.kernels_of(module) for s in kernel.computes)
        lines = Lines(whole, ir.Program(program.inputs, body, ()))
        allocators = [allocator(plan.shape(t), t.dtype.numpy) for t in program.outputs]
        return _Pass(name, module, lines, values, cpu.load(module)(values), allocators, seeds)

    whole = primal = plan.variant.program
    if not wrt:
        yield compiled("", primal)
        return
    whole = reverse(primal, [plan.variant.tensors[name] for name in wrt], plan.span)
    halves, floats = plan.training(wrt).passes, (y for y in primal.outputs if y.dtype.is_float)
    yield compiled("forward", halves.forward)
    ones = [plan.seed(y.name, 1, plan.shape(y), y.dtype) for y in floats]
    yield compiled("backward", halves.backward, ones)


def _median_run(call: Callable[[], None], kernels: int) -> tuple[float, list[Lap], int]:
    """Its time and its kernels' laps, which thus add up, and the number of runs."""
    runs: list[tuple[float, list[Lap]]] = []
    stopwatch, began = Stopwatch(kernels), time.perf_counter()
    while len(runs) <= _MAX_RUNS:
        with stopwatch.running():
            start = time.perf_counter()
            call()
            end = time.perf_counter()
        runs.append((end - start, stopwatch.laps()))
        if end - began > (_SECONDS if len(runs) > _MIN_RUNS else _LONG_SECONDS):
            break
    # The first run finds the caches cold and the threads asleep.
    runs = sorted(runs[1:] or runs)
    return *runs[len(runs) // 2], len(runs)


def _rate(reached: float, probe: Callable[..., float], *size: int, scale: float = 1) -> Rate:
    """A probe runs once, and again if a kernel beats it, as another process may have slowed it."""
    key = probe, size, STATE.threads
    if key not in _BEST or reached > _BEST[key] * scale:
        # A long try hides the start of the threads, and a short one may fit between interruptions.
        tries = (probe(*size, effort) for effort in (_EFFORT, _EFFORT / 8))
        _BEST[key] = max(_BEST.get(key, 0), *tries)
    return Rate(reached, _BEST[key] * scale)


def _kernel(owner: _Pass, work: Work, lap: Lap) -> KernelReport:
    def sizes(buffers: Sequence[Buffer]) -> list[tuple[str, int]]:
        return [(buffer.name, work.size(buffer)) for buffer in buffers if work.size(buffer)]

    threads, seconds = STATE.threads, max(lap.seconds, 1e-9)
    scale = 0.5 if work.flops[F64] > work.flops[F32] else 1
    # Bandwidth depends on the cache that the data fits in, so it is measured at about this size.
    probed = min(max(work.traffic, _MIN_PROBED_BYTES), _MAX_PROBED_BYTES)
    probed = 4 ** ((probed.bit_length() - 1) // 2)
    return KernelReport(
        owner.name,
        owner.lines.of(work.kernel.computes),
        lap.seconds,
        _rate(work.flops.total() / seconds, peaks.peak, scale=scale),
        _rate(work.traffic / seconds, peaks.bandwidth, probed),
        work.lanes,
        min(lap.tasks, threads),
        lap.tasks,
        {
            "reads": sizes(work.reads),
            "writes": sizes(work.writes),
            "per thread": sizes(work.kernel.private),
        },
        {
            "not vectorised": findings.not_vectorised(work),
            "not parallel": findings.not_parallel(work, lap.tasks, threads),
        },
    )
