"""Nanoseconds of CPU time for each element of each built-in function, beside PyTorch's.

    python benchmarks/functions.py [NAME...]

It uses one thread, and arrays that stay in the cache.
"""

import functools
import sys
import time
import timeit

import numpy as np
import torch

import einsmith as es

COUNT = 1 << 15
RANGES = {
    **dict.fromkeys(("asin", "acos", "atanh", "erfinv"), (-1, 1)),
    **dict.fromkeys(("log2", "acosh", "digamma"), (1, 20)),
    **dict.fromkeys(("tan", "atan", "atan2", "sinh", "cosh", "asinh"), (-5, 5)),
    **dict.fromkeys(("erfc", "exp2", "trunc"), (-5, 5)),
}


def nanoseconds(function, *inputs, out):
    call = functools.partial(function, *inputs, out=out)
    call()
    return min(timeit.repeat(call, timer=time.thread_time, number=3, repeat=10)) / 3 / COUNT * 1e9


def main():
    es.set_num_threads(1)
    torch.set_num_threads(1)
    rng = np.random.default_rng(0)
    print("| Function | f32 | PyTorch | f64 | PyTorch |\n|---|--:|--:|--:|--:|")
    for name in sys.argv[1:] or RANGES:
        names = "ab" if name == "atan2" else "a"
        inputs, reads = (", ".join(n + end for n in names) for end in (": T[N]", "[i]"))
        op = es.compile(f"op f({inputs}) -> y {{ y[i] = {name}({reads}) }}").f
        times = []
        for dtype in (np.float32, np.float64):
            *arrays, out = rng.uniform(*RANGES[name], (len(names) + 1, COUNT)).astype(dtype)
            times.append(nanoseconds(op, *arrays, out=out))
            tensors = map(torch.from_numpy, arrays)
            times.append(nanoseconds(getattr(torch, name), *tensors, out=torch.from_numpy(out)))
        print(f"| `{name}` |", *(f"{t:.2f} |" for t in times), flush=True)


if __name__ == "__main__":
    main()
