"""Reports the time and the peak memory of a training step through ever longer scans.

    python benchmarks/long_scans.py [--threads N] [--lengths 4096,65536] [workload ...]

Memory is the growth of the process's peak resident set over a step, less the outputs and the
gradients. Each measurement has a process of its own, and runs on Linux only.
"""

from __future__ import annotations

import argparse
import re
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
from limit import limited

import einsmith as es

ODE = """
op ode(x0: T[B, D], w: T[D, D], force: T[L]) -> y {
    scan t < L {
        slope[t, b, j] = tanh(sum((x[t - 1, b, i] ?? x0[b, i]) * w[i, j]) + force[t])
        x[t, b, j] = (x[t - 1, b, j] ?? x0[b, j]) + slope[t, b, j] / L
    }
    y[b, j] = x[L - 1, b, j]
}
"""


def uniform(*shape: int) -> np.ndarray:
    return np.random.default_rng(shape).random(shape, np.float32)


def mamba(steps: int, batch: int, channels: int, states: int = 16):
    op = es.load(Path(__file__).parents[1] / "examples" / "tour.ein").selective_scan
    wide, narrow = (batch, steps, channels), (batch, steps, states)
    decay = -uniform(channels, states)
    return op, (uniform(*wide), uniform(*wide), decay, uniform(*narrow), uniform(*narrow))


def ode(steps: int, batch: int, width: int):
    return es.compile(ODE).ode, (uniform(batch, width), uniform(width, width) - 0.5, uniform(steps))


WORKLOADS = {
    "mamba_64": lambda steps: mamba(steps, 1, 64),
    "mamba_256": lambda steps: mamba(steps, 1, 256),
    "mamba_4x64": lambda steps: mamba(steps, 4, 64),
    "ode": lambda steps: ode(steps, 8, 64),
}


def resident_bytes(field: str) -> int:
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) << 10


def measure(name: str, steps: int, rounds: int) -> None:
    op, inputs = WORKLOADS[name](steps)
    cotangent = np.ones_like(inputs[0])

    def step() -> int:
        y, pull = op.vjp(*inputs)
        return y.nbytes + sum(gradient.nbytes for gradient in pull(cotangent).values())

    # A tiny op first loads the compiler, whose memory is not the step's.
    es.compile("op f(x: T[N]) -> y { y = sum(x[i] ** 2) }").f.vjp(uniform(9))[1](1.0)
    start = resident_bytes("VmRSS")
    results = step()
    peak = resident_bytes("VmHWM") - start - results
    if not rounds:
        return
    walls, cpus = [], []
    for _ in range(rounds):
        wall, cpu = time.perf_counter(), time.process_time()
        step()
        walls.append(time.perf_counter() - wall)
        cpus.append(time.process_time() - cpu)
    times = f"{1e3 * min(walls):.0f} | {1e3 * min(cpus):.0f}"
    print(f"| {name} | {steps} | {times} | {peak / 2**20:.0f} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS))
    parser.add_argument("--lengths", default="4096,16384,65536")
    parser.add_argument("--threads", type=int, default=0)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--here", action="store_true", help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.here:
        if given.threads:
            es.set_num_threads(given.threads)
        measure(given.workloads[0], int(given.lengths), given.rounds)
        return
    print("| Workload | Steps | ms | CPU ms | Peak MiB |\n|---|--:|--:|--:|--:|", flush=True)
    for name in limited(given.workloads):
        for steps in given.lengths.split(","):
            options = ["--here", "--lengths", steps, "--threads", str(given.threads)]
            command = [sys.executable, __file__, name, *options]
            # The first run fills the cache of kernels, so that the second counts no compiler.
            subprocess.run([*command, "--rounds", "0"], check=True)
            subprocess.run([*command, "--rounds", str(given.rounds)], check=True)


if __name__ == "__main__":
    main()
