"""Times the MLIR backend beside the LLVM one, forward and backward, on the standard workloads.

Both run on NumPy's arrays, so the times of "mlir" include copying arguments and results. Each
workload has its own process, as IREE may take minutes or run out of memory on a long scan.
"""

from __future__ import annotations

import argparse
import multiprocessing
import os
import statistics
import tempfile
import time
from multiprocessing.connection import Connection

import numpy as np
from limit import limited
from race import ALLOCATOR
from run_einsmith import find
from workloads import STANDARD, TOLERANCES, WORKLOADS, Array, Workload, first

import einsmith as es

BACKENDS = ("cpu", "mlir")
ROUNDS = 3
TURN_SECONDS = 0.2
REST_SECONDS = 0.1
"""Between turns, so that the other backend's threads have stopped spinning."""


class Step:
    def __init__(self, workload: Workload, backend: str) -> None:
        self.op, self.workload = find(workload).on(backend), workload
        self.inputs, self.seed = workload.inputs(), None
        self.wrt = list(self.op.__signature__.parameters)[: workload.trainable]

    def __call__(self) -> list[Array]:
        if not self.wrt:
            return [first(self.op(*self.inputs, **self.workload.attributes))]
        y, pull = self.op.vjp(*self.inputs, wrt=self.wrt, **self.workload.attributes)
        if self.seed is None:
            self.seed = self.workload.cotangent(first(y).shape)
        return [first(y), *pull(self.seed).values()]

    def seconds(self) -> float:
        time.sleep(REST_SECONDS)
        times: list[float] = []
        while sum(times) < TURN_SECONDS:
            start = time.perf_counter()
            self()
            times.append(time.perf_counter() - start)
        return statistics.median(times)


def race(workload: Workload) -> list[float]:
    """Each backend's seconds for a step, and then for its first, which compiles."""
    steps, values, firsts = [Step(workload, backend) for backend in BACKENDS], [], []
    for step in steps:
        start = time.perf_counter()
        values.append(step())
        firsts.append(time.perf_counter() - start)
    for n, pair in enumerate(zip(*values, strict=True)):
        a, b = (array.astype(np.float64) for array in pair)
        if not (error := np.linalg.norm(a - b) / np.linalg.norm(a)) <= TOLERANCES[workload.dtype]:
            raise ArithmeticError(f"result {n} differs by {error:.2g}")
    rounds = [[step.seconds() for step in steps] for _ in range(ROUNDS)]
    return [*map(statistics.median, zip(*rounds)), *firsts]


def _serve(name: str, pipe: Connection) -> None:
    try:
        pipe.send(race(WORKLOADS[name]))
    except (es.Error, ArithmeticError, MemoryError) as error:
        pipe.send(str(error).splitlines()[0])


def _in_a_process(name: str, seconds: float) -> list[float] | str:
    context = multiprocessing.get_context("spawn")
    pipe, end = context.Pipe()
    process = context.Process(target=_serve, args=(name, end))
    process.start()
    end.close()
    try:
        return pipe.recv() if pipe.poll(seconds) else f"over {seconds:g} s"
    except EOFError:
        return "its process died"
    finally:
        process.kill()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help=", ".join(WORKLOADS))
    parser.add_argument("--limit", type=float, default=60, help="seconds for each workload")
    arguments = parser.parse_args()
    if unknown := set(arguments.workloads) - WORKLOADS.keys():
        parser.error(f"unknown workloads: {', '.join(sorted(unknown))}")
    heads = ["cpu, ms", "mlir, ms", "mlir / cpu", "First step on cpu, s", "On mlir, s"]
    print(f"| Workload | {' | '.join(heads)} |\n|---|{'--:|' * len(heads)}")
    ratios = []
    with tempfile.TemporaryDirectory() as cache:
        os.environ.update(ALLOCATOR, EINSMITH_CACHE_DIR=cache)
        for name in limited(arguments.workloads or STANDARD):
            if isinstance(found := _in_a_process(name, arguments.limit), str):
                print(f"| `{name}` | | {found} | | | |", flush=True)
                continue
            ours, theirs, *firsts = found
            ratios.append(theirs / ours)
            cells = (f"{n:.3g}" for n in (1e3 * ours, 1e3 * theirs, ratios[-1], *firsts))
            print(f"| `{name}` | {' | '.join(cells)} |", flush=True)
    if ratios:
        print(
            f"mlir / cpu, over the {len(ratios)} that ran: {statistics.geometric_mean(ratios):.3g}"
        )


if __name__ == "__main__":
    main()
