"""Races einsmith against PyTorch eager and torch.compile on a GPU, forward and backward.

einsmith runs on tensors through autograd. A time is that of the clock on the host, for steps that
are queued back to back, so it includes Python wherever the GPU has to wait for it. Several of these
races may run at once, as most of a race is spent compiling: they take turns to time.
"""

from __future__ import annotations

import argparse
import contextlib
import fcntl
import math
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import run_torch
import torch
from limit import limited
from torch.profiler import ProfilerActivity, profile
from workloads import GPU, TOLERANCES, Workload

Step = Callable[[], Any]
PEERS = ("eager", "compile")
ROUNDS = 5
TURN_SECONDS = 0.015
PROFILED_STEPS = 3
SHOWN_KERNELS = 12


@contextlib.contextmanager
def alone() -> Iterator[None]:
    """No other process times the GPU meanwhile."""
    with Path(tempfile.gettempdir(), "einsmith-gpu-race.lock").open("w") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield


def seconds(step: Step) -> float:
    """The mean time of as many steps as fill one turn."""

    def mean(repeats: int) -> float:
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(repeats):
            step()
        torch.cuda.synchronize()
        return (time.perf_counter() - start) / repeats

    once = mean(1)
    return once if once > TURN_SECONDS else mean(math.ceil(TURN_SECONDS / once))


def kernel_seconds(step: Step) -> list[tuple[str, float]]:
    """The name and the time of each kernel of one step, in order. The first call is slow."""
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        for _ in range(PROFILED_STEPS):
            step()
        torch.cuda.synchronize()
    events = [event for event in profiler.events() if event.device_type.name == "CUDA"]
    events.sort(key=lambda event: event.time_range.start)
    count = len(events) // PROFILED_STEPS
    return [
        (events[n].name, min(event.device_time for event in events[n::count]) / 1e6)
        for n in range(count)
    ]


def _compare(name: str, ours: Sequence[Any], theirs: Sequence[Any], tolerance: float) -> None:
    for n, (a, b) in enumerate(zip(ours, theirs, strict=True)):
        error = math.inf
        if a.shape == b.shape:
            error = float((a.double() - b.double()).norm() / b.double().norm())
        if not error <= tolerance:
            raise ArithmeticError(f"result {n} differs from that of {name} by {error:.2g}")


def _show_kernels(contestant: str, kernels: Sequence[tuple[str, float]]) -> None:
    shown = [f"{name[:32]} {1e6 * own:.0f}" for name, own in kernels[:SHOWN_KERNELS]]
    total = 1e6 * sum(own for _, own in kernels)
    print(f"    {contestant}: {total:.0f} µs in {len(kernels)} kernels: {', '.join(shown)}")


def race(
    workload: Workload, peers: Sequence[str] = PEERS, kernels: bool = False
) -> dict[str, float]:
    """Each contestant's seconds for a step, in the best of its rounds."""
    arrays = workload.inputs()
    contestants = ["einsmith", *(peer for peer in peers if peer not in workload.skipped)]
    steps = {c: run_torch.prepare(workload, c, arrays) for c in contestants}
    ours = steps["einsmith"]()
    for peer in contestants[1:]:
        _compare(peer, ours, steps[peer](), TOLERANCES[workload.dtype])
    del ours
    torch.cuda.empty_cache()
    if kernels:
        kernel_seconds(steps["einsmith"])
    with alone():
        rounds = [{c: seconds(step) for c, step in steps.items()} for _ in range(ROUNDS)]
        best = {c: min(times[c] for times in rounds) for c in contestants}
        # The profiler takes seconds over a loop in Python of thousands of kernels.
        for contestant in contestants if kernels else ():
            if contestant == "einsmith" or best[contestant] < TURN_SECONDS:
                _show_kernels(contestant, kernel_seconds(steps[contestant]))
    torch.cuda.empty_cache()
    return best


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help=", ".join(GPU))
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=PEERS)
    parser.add_argument("--kernels", action="store_true", help="show the time of each kernel")
    arguments = parser.parse_args()
    if unknown := set(arguments.workloads) - GPU.keys():
        parser.error(f"unknown workloads: {', '.join(sorted(unknown))}")
    print("| Workload | einsmith | eager | torch.compile | Fastest peer / einsmith |")
    print("|---|--:|--:|--:|--:|")
    for name in limited(arguments.workloads or GPU):
        best = race(GPU[name], arguments.peers, arguments.kernels)
        cells = [f"{1e3 * best[c]:.3g}" if c in best else "not run" for c in ("einsmith", *PEERS)]
        ours = best.pop("einsmith")
        score = min(best.values(), default=math.nan) / ours
        print(f"| `{name}` | {' | '.join(cells)} | {score:.2f} |", flush=True)


if __name__ == "__main__":
    main()
