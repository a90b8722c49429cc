"""How much of an op's time `op.explain` accounts for, on the standard workloads.

    python benchmarks/explain.py [NAME...]

The share is the time of the kernels over that of the whole call in which they were timed. The
ordinary call is timed by itself, with no stopwatch, to show that `explain` runs the same thing.
"""

from __future__ import annotations

import statistics
import sys
import timeit

from limit import limited
from run_einsmith import find
from workloads import MODEL, STANDARD, Workload

import einsmith as es

_RUNS = 7


def row(name: str, workload: Workload) -> tuple[str, float]:
    op, inputs, attributes = find(workload), workload.inputs(), workload.attributes
    wrt = op._dispatcher.plan(tuple(inputs), attributes)[0].floats[: workload.trainable]
    outputs = op(*inputs, **attributes)
    ones = [y * 0 + 1 for y in (outputs if isinstance(outputs, tuple) else [outputs])]

    def ordinary() -> object:
        return (
            op.vjp(*inputs, wrt=wrt, **attributes)[1](*ones) if wrt else op(*inputs, **attributes)
        )

    ordinary()
    seconds = statistics.median(timeit.repeat(ordinary, number=1, repeat=_RUNS))
    report = op.explain(*inputs, wrt=wrt, **attributes)._report
    share = report.in_kernels / report.seconds
    times = " | ".join(f"{1e3 * t:.2f}" for t in (seconds, report.seconds, report.in_kernels))
    return f"| {name} | {len(report.kernels)} | {times} | {share:.1%} |", share


def main() -> None:
    workloads = STANDARD | MODEL
    print(f"{es.get_num_threads()} threads, in ms\n")
    print("| Workload | Kernels | Ordinary call | Explained call | In kernels | Share |")
    print("|---|--:|--:|--:|--:|--:|")
    shares = []
    for name in limited(sys.argv[1:] or workloads):
        line, share = row(name, workloads[name])
        print(line, flush=True)
        shares.append(share)
    print(f"\nleast {min(shares):.1%}, median {statistics.median(shares):.1%}")


if __name__ == "__main__":
    main()
