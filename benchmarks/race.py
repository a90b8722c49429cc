"""Races einsmith against PyTorch eager, torch.compile and jax.jit, forward and backward.

Each contestant has its own process. Their values are compared, and then they take turns.
"""

from __future__ import annotations

import argparse
import multiprocessing
import os
import statistics
import time
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection
from typing import Any

import numpy as np
from workloads import ODD, STANDARD, WORKLOADS, Array

PEERS = ("eager", "compile", "jax")
ROUNDS = 5
TURN_SECONDS = 0.25
REST_SECONDS = 0.1
"""Between turns, so that the last contestant's threads have stopped spinning."""
TOLERANCE = 2e-3
# Without these, glibc returns large blocks to the system, and page faults decide the race.
ALLOCATOR = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(1 << 34)}


def _prepare(contestant: str, name: str) -> Callable[[], list[Any]]:
    if contestant == "einsmith":
        import run_einsmith

        return run_einsmith.prepare(WORKLOADS[name])
    if contestant == "jax":
        import run_jax

        return run_jax.prepare(WORKLOADS[name])
    import run_torch

    return run_torch.prepare(WORKLOADS[name], compiled=contestant == "compile")


def _serve(contestant: str, name: str, pipe: Connection) -> None:
    step = _prepare(contestant, name)
    pipe.send([np.asarray(value) for value in step()])
    while pipe.recv():
        step()
        times: list[float] = []
        while len(times) < 3 or sum(times) < TURN_SECONDS:
            start = time.perf_counter()
            step()
            times.append(time.perf_counter() - start)
        pipe.send(statistics.median(times))


def _compare(peer: str, ours: Sequence[Array], theirs: Sequence[Array]) -> None:
    for n, (a, b) in enumerate(zip(ours, theirs, strict=True)):
        error = np.linalg.norm(a - b) / np.linalg.norm(b)
        if a.shape != b.shape or not error <= TOLERANCE:
            raise SystemExit(f"result {n} differs from that of {peer} by {error:.2g}")


def race(name: str, peers: Sequence[str]) -> dict[str, float]:
    """The median over the rounds of each contestant's seconds for a step."""
    context, pipes, processes = multiprocessing.get_context("spawn"), {}, []
    for contestant in ("einsmith", *(p for p in peers if p not in WORKLOADS[name].skipped)):
        pipes[contestant], end = context.Pipe()
        processes.append(context.Process(target=_serve, args=(contestant, name, end), daemon=True))
        processes[-1].start()
        end.close()
    ours, *theirs = (pipe.recv() for pipe in pipes.values())
    for peer, values in zip(list(pipes)[1:], theirs):
        _compare(peer, ours, values)
    times: dict[str, list[float]] = {contestant: [] for contestant in pipes}
    for _ in range(ROUNDS):
        for contestant, pipe in pipes.items():
            time.sleep(REST_SECONDS)
            pipe.send(True)
            times[contestant].append(pipe.recv())
    for pipe, process in zip(pipes.values(), processes):
        pipe.send(False)
        process.join()
    return {contestant: statistics.median(own) for contestant, own in times.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help=", ".join(WORKLOADS))
    parser.add_argument("--odd", action="store_true", help="run the workloads at odd sizes")
    parser.add_argument("--peers", nargs="+", choices=PEERS, default=PEERS)
    arguments = parser.parse_args()
    if unknown := set(arguments.workloads) - WORKLOADS.keys():
        parser.error(f"unknown workloads: {', '.join(sorted(unknown))}")
    os.environ.update(ALLOCATOR)
    print("| Workload | einsmith | eager | torch.compile | jax.jit | Fastest peer / einsmith |")
    print("|---|--:|--:|--:|--:|--:|")
    for name in arguments.workloads or (ODD if arguments.odd else STANDARD):
        seconds = race(name, arguments.peers)
        cells = [
            f"{1e3 * seconds[c]:.3g}" if c in seconds else "not run" for c in ("einsmith", *PEERS)
        ]
        ours = seconds.pop("einsmith")
        score = f"{min(seconds.values()) / ours:.2f}" if seconds else "not run"
        print(f"| `{name}` | {' | '.join(cells)} | {score} |", flush=True)


if __name__ == "__main__":
    main()
