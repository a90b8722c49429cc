"""Races einsmith against PyTorch eager, torch.compile and jax.jit, forward and backward.

einsmith runs twice: on tensors through autograd, which gives the score, and on plain arrays.
Each contestant has its own process. Their values are compared, and then they take turns.
"""

from __future__ import annotations

import argparse
import importlib
import math
import multiprocessing
import os
import statistics
import time
from collections.abc import Mapping, Sequence
from multiprocessing.connection import Connection
from typing import Any

import numpy as np
from floors import floor
from limit import limited
from workloads import GROUPS, SECOND, SMALL, STANDARD, TOLERANCES, WORKLOADS, Array

OURS, PEERS = ("einsmith", "arrays"), ("eager", "compile", "jax")
RUNNERS = {"arrays": "run_einsmith", "jax": "run_jax"}
ROUNDS = 5
TURN_SECONDS = 0.25
REST_SECONDS = 0.1
"""Between turns, so that the last contestant's threads have stopped spinning."""
SAMPLE = 1 << 20
"""About how many elements of each result are compared."""
# Without these, glibc returns large blocks to the system, and page faults decide the race.
ALLOCATOR = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(1 << 34)}
AVX2 = {
    "EINSMITH_CPU": "haswell",
    "ATEN_CPU_CAPABILITY": "avx2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    "XLA_FLAGS": "--xla_cpu_max_isa=AVX2",
}


def _runner(contestant: str) -> Any:
    return importlib.import_module(RUNNERS.get(contestant, "run_torch"))


def _sample(array: Array) -> tuple[tuple[int, ...], Array]:
    return array.shape, array.ravel()[:: array.size // SAMPLE | 1].astype(np.float64)


def _serve(contestant: str, pipe: Connection) -> None:
    """Takes the name of a workload and gives its values, or "" and gives the time of a step."""
    runner = _runner(contestant)
    while (name := pipe.recv()) is not None:
        if name:
            step = runner.prepare(WORKLOADS[name], contestant)
            pipe.send([_sample(runner.on_host(value)) for value in step()])
            continue
        step()
        times: list[float] = []
        while len(times) < 3 or sum(times) < TURN_SECONDS:
            start = time.perf_counter()
            step()
            times.append(time.perf_counter() - start)
        pipe.send(statistics.median(times))


def _start(contestant: str) -> Connection:
    context = multiprocessing.get_context("spawn")
    pipe, end = context.Pipe()
    context.Process(target=_serve, args=(contestant, end), daemon=True).start()
    end.close()
    return pipe


def race(name: str, contestants: Mapping[str, Connection]) -> dict[str, float]:
    """The median over the rounds of each contestant's seconds for a step."""
    workload = WORKLOADS[name]
    pipes = {c: pipe for c, pipe in contestants.items() if c not in workload.skipped}
    for pipe in pipes.values():
        pipe.send(name)
    ours, *theirs = (pipe.recv() for pipe in pipes.values())
    for peer, values in zip(list(pipes)[1:], theirs):
        for n, ((shape, a), (expected, b)) in enumerate(zip(ours, values, strict=True)):
            error = np.linalg.norm(a - b) / np.linalg.norm(b) if shape == expected else np.inf
            if not error <= TOLERANCES[workload.dtype]:
                raise SystemExit(f"{name}: result {n} differs from that of {peer} by {error:.2g}")
    times: dict[str, list[float]] = {contestant: [] for contestant in pipes}
    for _ in range(ROUNDS):
        for contestant, pipe in pipes.items():
            time.sleep(REST_SECONDS)
            pipe.send("")
            times[contestant].append(pipe.recv())
    return {contestant: statistics.median(own) for contestant, own in times.items()}


def _table(names: Sequence[str], contestants: Mapping[str, Connection]) -> dict[str, float]:
    """Prints a row for each workload, and gives their scores."""
    # The floors are those of the whole processor.
    scores, floors = {}, STANDARD.keys() >= set(names) and "EINSMITH_CPU" not in os.environ
    heads = [
        "einsmith",
        "On arrays",
        "eager",
        "torch.compile",
        "jax.jit",
        "Fastest peer / einsmith",
    ]
    heads += ["einsmith / floor"] * floors
    print(f"| Workload | {' | '.join(heads)} |\n|---|{'--:|' * len(heads)}")
    for name in names:
        seconds = race(name, contestants)
        cells = [f"{1e3 * seconds[c]:.3g}" if c in seconds else "not run" for c in (*OURS, *PEERS)]
        ours, _ = map(seconds.pop, OURS)
        scores[name] = min(seconds.values(), default=math.nan) / ours
        cells.append(f"{scores[name]:.2f}")
        if floors:
            cells.append(f"{ours / least:.2f}" if (least := floor(name)) else "")
        print(f"| `{name}` | {' | '.join(cells)} |", flush=True)
    return scores


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help=", ".join(WORKLOADS))
    parser.add_argument("--group", choices=GROUPS, help="run one group of the standard workloads")
    parser.add_argument("--second", action="store_true", help="run other sizes, types and ops")
    parser.add_argument("--small", action="store_true", help="run workloads of microseconds")
    parser.add_argument("--peers", nargs="+", choices=PEERS, default=PEERS)
    parser.add_argument("--avx2", action="store_true", help="limit every contestant to AVX2")
    parser.add_argument("--chart", metavar="FILE", help="draw the scores")
    arguments = parser.parse_args()
    if unknown := set(arguments.workloads) - WORKLOADS.keys():
        parser.error(f"unknown workloads: {', '.join(sorted(unknown))}")
    os.environ.update(ALLOCATOR | (AVX2 if arguments.avx2 else {}))
    chosen = {"second": SECOND, "small": SMALL}
    names = arguments.workloads or next(
        (v for k, v in chosen.items() if vars(arguments)[k]), GROUPS.get(arguments.group, STANDARD)
    )
    contestants = {contestant: _start(contestant) for contestant in (*OURS, *arguments.peers)}
    try:
        scores = _table(limited(names), contestants)
    finally:
        for pipe in contestants.values():
            pipe.send(None)
    for group, members in (GROUPS | {"small": list(SMALL)}).items():
        if scores.keys() >= set(members):
            print(f"{group}: {statistics.geometric_mean(scores[name] for name in members):.2f}")
    if arguments.chart:
        importlib.import_module("chart").draw(scores, arguments.chart)


if __name__ == "__main__":
    main()
