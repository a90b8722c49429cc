"""Reports the time and the peak memory of a training step at one size and at ten times that.

    python benchmarks/scaling.py [--threads N] [--rounds N] [case ...]

Every case has work that is linear in its size, though its source spans two or three long indices.
The run fails if the time or the memory of one grows more than 12 times. Memory is the growth of the
process's peak resident set over the inputs and a step. Each measurement has a process of its own,
and runs on Linux only. On one thread the time is the CPU's, which a busy machine disturbs less.
"""

from __future__ import annotations

import argparse
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from limit import limited
from long_scans import resident_bytes

import einsmith as es

FACTOR, MOST_GROWTH = 10, 12
SEQUENCES = [700, 33, 256, 1024, 90, 411, 512, 46]


class Case(NamedTuple):
    size: int
    inputs: Callable[[int], list[np.ndarray]]
    """For a size."""
    op: str = ""
    """`std.name`, or an op of `masks.ein`, which by default has the case's name."""
    attributes: Callable[[int], dict[str, Any]] = lambda size: {}
    gradient: bool = True


def normal(*shape: int) -> np.ndarray:
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def heads(length: int) -> list[np.ndarray]:
    return list(normal(3, 8, length, 64))


def segments(length: int) -> np.ndarray:
    """For each position, the number of its sequence."""
    lengths = np.tile(SEQUENCES, -(-length // sum(SEQUENCES)))
    return np.repeat(np.arange(len(lengths)), lengths)[:length]


def starts(length: int) -> np.ndarray:
    return np.searchsorted(ids := segments(length), ids)


def edges(nodes: int) -> list[np.ndarray]:
    """Four for each node, to nearby ones, so that the caches serve both sizes alike."""
    source = np.arange(4 * nodes) // 4
    return [source, (source + np.random.default_rng(1).integers(0, 1000, 4 * nodes)) % nodes]


def factors(length: int) -> list[np.ndarray]:
    """Four segments, of which one has no zero, and the others one, two and many."""
    x, quarter = 1 + normal(length) / length, length // 4
    x[[quarter + 1, 2 * quarter + 1, 2 * quarter + 5]] = x[3 * quarter :: 10] = 0
    return [x, np.arange(5) * quarter]


CASES = {
    "window_sum": Case(1_000_000, lambda n: [normal(n)]),
    "nested_windows": Case(26_000, lambda n: [normal(n)]),
    "segment_pairs": Case(153_600, lambda n: [normal(n), segments(n)]),
    "window_attention": Case(4096, heads),
    "two_sided_attention": Case(4096, lambda n: [*heads(n), normal(8, 129)]),
    "dilated_attention": Case(4096, heads),
    "block_attention": Case(4096, heads),
    "span_attention": Case(4096, lambda n: [*heads(n), np.arange(1, 9) * 32]),
    "sink_attention": Case(4096, heads),
    "packed_attention": Case(3072, lambda n: [*heads(n), starts(n)]),
    "segment_attention": Case(3072, lambda n: [*heads(n), segments(n)]),
    "ranged_attention": Case(3072, lambda n: [*heads(n), starts(n)]),
    "padded_attention": Case(4096, lambda n: [*heads(n), np.arange(1, 9) * 32]),
    "neighbourhood_attention": Case(128, lambda n: list(normal(3, n, 128, 64))),
    "edge_scores": Case(200_000, lambda n: [normal(n, 16), *edges(n)]),
    "segment_products": Case(1_000_000, factors),
    "random_multinomial": Case(
        2_000_000,
        lambda n: [abs(normal(n)), np.array(7)],
        "std.random_multinomial",
        lambda n: {"shape": n},
        gradient=False,
    ),
}


def measure(name: str, size: int, rounds: int) -> None:
    """Prints the seconds of the quickest step, and the bytes."""
    case, module = CASES[name], es.load(Path(__file__).with_name("masks.ein"))
    own = case.op or name
    op = es.std[own.removeprefix("std.")] if own.startswith("std.") else module[own]
    clock = time.process_time if es.get_num_threads() == 1 else time.perf_counter

    def step(inputs: list[np.ndarray]) -> float:
        start = clock()
        if case.gradient:
            y, pull = op.vjp(*inputs, **case.attributes(size))
            pull(y)
        else:
            op(*inputs, **case.attributes(size))
        return clock() - start

    # A tiny op first loads the compiler, whose memory is not the step's.
    es.compile("op f(x: T[N]) -> y { y = sum(x[i] ** 2) }").f.vjp(normal(9))[1](1.0)
    before = resident_bytes("VmRSS")
    inputs = case.inputs(size)
    seconds = min(step(inputs) for _ in range(rounds + 1))
    print(seconds, resident_bytes("VmHWM") - before)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("cases", nargs="*", default=list(CASES))
    parser.add_argument("--threads", type=int, default=es.get_num_threads())
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--size", type=int, help=argparse.SUPPRESS)
    options = parser.parse_args()
    es.set_num_threads(options.threads)
    if options.size:
        return measure(options.cases[0], options.size, options.rounds)

    print("| Op | Size | ms | 10 times | Growth | MiB | 10 times | Growth |")
    print("|---|--:|--:|--:|--:|--:|--:|--:|")
    failed = []
    for name in limited(options.cases):
        size, results = CASES[name].size, []
        for n in (size, FACTOR * size):
            command = [sys.executable, __file__, name, f"--size={n}"]
            command.append(f"--threads={options.threads}")
            # The first run fills the cache of kernels, so that the second counts no compiler.
            for rounds in (0, options.rounds):
                printed = subprocess.check_output([*command, f"--rounds={rounds}"])
            results.append(map(float, printed.split()))
        cells = []
        for (small, large), unit in zip(zip(*results), (1e-3, 1 << 20)):
            cells += [f"{small / unit:.1f}", f"{large / unit:.1f}", f"{large / small:.1f}"]
            failed += [name] * (large > MOST_GROWTH * small)
        print(f"| `{name}` | {size:,} | {' | '.join(cells)} |", flush=True)
    if failed:
        sys.exit(f"more than {MOST_GROWTH} times: {', '.join(dict.fromkeys(failed))}")


if __name__ == "__main__":
    main()
