"""Times exported ops beside the JIT: `python benchmarks/export.py [--dynamic] [WORKLOAD...]`.

Each workload is exported by the command line, linked into a shared library and loaded here, so both
run in one process, in turns, on the same inputs and outputs. The gradient is `op.grad`. With
`--dynamic`, the first size of the first input is dynamic in the export, and fixed for the JIT.
It needs a C compiler, and fails if an export at fixed sizes takes over 5% longer.
"""

from __future__ import annotations

import argparse
import ctypes
import functools
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from limit import limited
from run_einsmith import find
from workloads import STANDARD, TOLERANCES, Array, Workload

import einsmith as es
from einsmith.backends.dlpack import CPU, DLTensor, type_code

USUAL = ("matmul", "batch_dot", "conv", "causal_attention", "layer_norm", "softmax", "ctc")
LIMIT = 1.05
_TURN_SECONDS = 0.03


def exported(workload: Workload, op: es.Op, wrt: Sequence[str], dynamic: bool, folder: Path) -> Any:
    source = op._dispatcher.definition.source
    file = "std" if workload.op.startswith("std.") else source.span.source.name
    np.savez(folder / "inputs.npz", **dict(zip(source.inputs(()), workload.inputs())))
    options = [f"{name}={str(value).lower()}" for name, value in workload.attributes.items()]
    options += ["--grad", ",".join(wrt)] if wrt else []
    if dynamic:
        options += ["--dynamic", source.syntax.inputs[0].type.dimensions[0].size.span.text]
    command = ["export", file, workload.kind, "-i", "inputs.npz", "--name", "op", "-o", "op.o"]
    run = functools.partial(subprocess.run, cwd=folder, check=True)
    run([sys.executable, "-m", "einsmith", *command, *options])
    run(["cc", "-shared", "-o", "op.so", "op.o", "-lm", "-lpthread"])
    return ctypes.CDLL(str(folder / "op.so"))


def described(a: Array) -> Any:
    shape = (ctypes.c_int64 * max(a.ndim, 1))(*a.shape)
    code = type_code(a.dtype.name)
    return ctypes.pointer(DLTensor(a.ctypes.data, CPU, 0, a.ndim, code, 8 * a.itemsize, 1, shape))


def results(op: es.Op, inputs: Sequence[Array], workload: Workload) -> tuple[Array, ...]:
    found = op(*inputs, **workload.attributes)
    return tuple(found) if isinstance(found, tuple) else (found,)


def compare(
    op: es.Op, function: Any, inputs: Sequence[Array], workload: Workload, turns: int
) -> tuple[float, float, float]:
    """The seconds of the JIT and of the export, and the median of their ratios in each turn."""
    outputs = results(op, inputs, workload)
    expected = [y.astype(np.float64) for y in outputs]
    for y in outputs:
        y[...] = 0
    from_c = functools.partial(function, *map(described, (*inputs, *outputs)))
    assert from_c() == 0
    for y, wanted in zip(outputs, expected):
        assert np.linalg.norm(y - wanted) <= TOLERANCES[workload.dtype] * np.linalg.norm(wanted)
    out = outputs if len(outputs) > 1 else outputs[0]
    steps = functools.partial(op, *inputs, out=out, **workload.attributes), from_c
    times = [[seconds(step) for step in steps] for _ in range(turns)]
    jit, export = map(statistics.median, zip(*times))
    return jit, export, statistics.median(b / a for a, b in times)


def seconds(step: Callable[[], object]) -> float:
    """The fastest of a few calls. The first wakes this side's threads, and is not counted."""
    step()
    times: list[float] = []
    while len(times) < 2 or sum(times) < _TURN_SECONDS:
        start = time.perf_counter()
        step()
        times.append(time.perf_counter() - start)
    return min(times)


def race(name: str, dynamic: bool, turns: int) -> Iterator[tuple[str, float, float, float]]:
    workload = STANDARD[name]
    op, inputs = find(workload), workload.inputs()
    wrt = op._dispatcher.definition.inputs(())[: workload.trainable]
    with tempfile.TemporaryDirectory() as folder:
        library = exported(workload, op, wrt, dynamic, Path(folder))
    yield name, *compare(op, library.op, inputs, workload, turns)
    if wrt:
        seeds = [workload.cotangent(y.shape) for y in results(op, inputs, workload)]
        both = [*inputs, *seeds]
        yield f"{name}, gradient", *compare(op.grad(wrt), library.op_grad, both, workload, turns)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=USUAL)
    parser.add_argument("--dynamic", action="store_true")
    parser.add_argument("--turns", type=int, default=15)
    options, slow = parser.parse_args(), []
    print("| Workload | JIT, ms | Exported, ms | Ratio |\n|---|--:|--:|--:|")
    for name in limited(options.workloads):
        for label, jit, export, ratio in race(name, options.dynamic, options.turns):
            print(f"| {label} | {1e3 * jit:.3f} | {1e3 * export:.3f} | {ratio:.3f} |", flush=True)
            slow += [label] * (ratio > LIMIT and not options.dynamic)
    if slow:
        sys.exit(f"Over {LIMIT} times the JIT's time: {'; '.join(slow)}")


if __name__ == "__main__":
    main()
