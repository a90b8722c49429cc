"""Compares a scan that stops after 20 of two billion steps with a plain scan of 20 steps.

    python benchmarks/early_exit.py

Memory is the growth of the peak resident set over the first step. Each measurement has a process
of its own, and runs on Linux only.
"""

from __future__ import annotations

import subprocess
import sys
import timeit

import numpy as np
from long_scans import resident_bytes, uniform

import einsmith as es

SOURCE = """
op iterate(a: T[N]) -> y {{
    scan t < {steps} {{
        x[t, i] = ((x[t - 1, i] ?? 1) + a[i] / (x[t - 1, i] ?? 1)) / 2
        {stop}
    }}
    y[i] = x[{steps} - 1, i]
}}
"""
FORMS = {
    "plain": SOURCE.format(steps=20, stop=""),
    # The first element starts 2 ** 19 times too high, and first passes this test at step 20.
    "stopping": SOURCE.format(steps=2_000_000_000, stop="stop if x[t, 0] < 1.1 * sqrt(a[0])"),
}


def measure(form: str, backward: bool) -> None:
    op, a = es.compile(FORMS[form]).iterate, uniform(1 << 18)
    a[0] = 4.0**19
    ones = np.ones_like(a)
    step = (lambda: op.vjp(a)[1](ones)) if backward else (lambda: op(a))
    es.compile("op f(x: T[N]) -> y { y = sum(x[i] ** 2) }").f.vjp(uniform(9))[1](1.0)
    start = resident_bytes("VmRSS")
    step()
    peak = resident_bytes("VmHWM") - start
    seconds = min(timeit.repeat(step, number=1, repeat=20))
    passes = "both" if backward else "forward"
    print(f"| {form} | {passes} | {1e3 * seconds:.2f} | {peak / 2**20:.0f} | {op(a)[0]:.0f} |")


def main() -> None:
    if sys.argv[1:]:
        measure(sys.argv[1], sys.argv[2] == "True")
        return
    print("| Scan | Passes | ms | Peak MiB | Result |\n|---|---|--:|--:|--:|", flush=True)
    for backward in (False, True):
        for form in FORMS:
            command = [sys.executable, __file__, form, str(backward)]
            # The first run fills the cache of kernels, so that the second counts no compiler.
            subprocess.run(command, check=True, capture_output=True)
            subprocess.run(command, check=True)


if __name__ == "__main__":
    main()
