"""Times sorting and selection beside PyTorch and JAX, in one process.

python benchmarks/sorting.py [--threads N] [--cpu-time] [NAME ...]

Each figure is the least of several calls, on normal `f32` data. Sorts are stable. `sort` gives
values alone, which `torch.sort` cannot, so `sort+indices` is the like-for-like case. JAX uses every
core that the process may run on, whatever `--threads` says.
"""

import argparse
import time

import jax
import jax.numpy as jnp
import numpy as np
import torch

import einsmith as es

OPS = es.compile("""
op both(x: T[B, N]) -> (values, indices) {
    values = std.sort(x)
    indices = std.argsort(x)
}
op median(x: T[H, W]) -> y { y[i < H - 4, j < W - 4] = min[u < 5, v < 5](x[i + u, j + v], 12) }
""")


def torch_sort(x):
    return torch.sort(x, stable=True)


def jax_both(x):
    positions = jax.lax.broadcasted_iota(jnp.int32, x.shape, 1)
    return jax.lax.sort((x, positions), num_keys=1, is_stable=True)


def jax_median(x):
    h, w = (n - 4 for n in x.shape)
    windows = jnp.stack([x[u : u + h, v : v + w] for u in range(5) for v in range(5)], -1)
    return jnp.sort(windows)[..., 12]


SORT = es.std.sort, lambda x: torch_sort(x)[0], jnp.sort
BOTH = OPS.both, torch_sort, jax_both
MEDIAN = (
    OPS.median,
    lambda x: x.unfold(0, 5, 1).unfold(1, 5, 1).flatten(2).median(-1).values,
    jax_median,
)


def top(k):
    return lambda x: es.std.top_k(x, k=k), lambda x: x.topk(k), lambda x: jax.lax.top_k(x, k)


CASES = {
    "sort": ((256, 4096), *SORT),
    "sort+indices": ((256, 4096), *BOTH),
    "sort-short": ((65536, 16), *SORT),
    "sort-medium": ((8192, 128), *SORT),
    "sort-long": ((2, 1 << 20), *SORT),
    "top-50": ((64, 32000), *top(50)),
    "top-2-short": ((65536, 16), *top(2)),
    "top-8-medium": ((8192, 256), *top(8)),
    "top-100-long": ((2, 1 << 21), *top(100)),
    "top-100-one": ((1, 1 << 22), *top(100)),
    "median-5x5": ((512, 512), *MEDIAN),
}


def milliseconds(call, clock, budget=0.5):
    call()
    times, end = [], time.perf_counter() + budget
    while len(times) < 2 or time.perf_counter() < end:
        start = clock()
        call()
        times.append(clock() - start)
    return 1e3 * min(times)


def values_of(result):
    return np.asarray(result[0] if isinstance(result, tuple) else result)


def measure(name, clock):
    shape, ours, with_torch, with_jax = CASES[name]
    x = np.random.default_rng(0).standard_normal(shape, np.float32)
    tensor, array, jitted = torch.from_numpy(x), jnp.asarray(x), jax.jit(with_jax)
    np.testing.assert_array_equal(values_of(ours(x)), values_of(with_torch(tensor)))
    calls = (
        lambda: ours(x),
        lambda: with_torch(tensor),
        lambda: jax.block_until_ready(jitted(array)),
    )
    own, *peers = (milliseconds(call, clock) for call in calls)
    figures = "".join(f"{t:10.2f}" for t in (own, *peers))
    print(f"{name:14}{shape!s:16}{figures}{min(peers) / own:9.2f}x", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(CASES))
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--cpu-time", action="store_true", help="for a machine that is busy")
    arguments = parser.parse_args()
    es.set_num_threads(arguments.threads)
    torch.set_num_threads(arguments.threads)
    print(f"{'ms':30}{'einsmith':>10}{'PyTorch':>10}{'JAX':>10}{'speed-up':>10}")
    for name in arguments.names or CASES:
        measure(name, time.process_time if arguments.cpu_time else time.perf_counter)


if __name__ == "__main__":
    main()
