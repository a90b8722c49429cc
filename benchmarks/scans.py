"""Times scans that are long and narrow, forward and backward, beside PyTorch and `jax.jit`.

    python benchmarks/scans.py [--shapes 1x1000000 4x250000] [--only cumsum] [--seconds 0.3]

Each figure is the least time of a call, in milliseconds. "both" is the forward and the backward
pass. "steps" is einsmith with its scans left to run step by step. PyTorch has no moving average
but a loop in Python, so that is left out. JAX takes the faster of `scan` and `associative_scan`.
"""

from __future__ import annotations

import argparse
import os
import tempfile
import time
from unittest import mock

import jax
import numpy as np
import torch

import einsmith as es
from einsmith.lowering import pipeline

DECAY = 0.9
STEPS = {
    "cumsum": "(y[b, t - 1] ?? 0) + x[b, t]",
    "cummax": "maximum(y[b, t - 1] ?? -inf, x[b, t])",
    "average": f"{DECAY} * (y[b, t - 1] ?? 0) + (1 - {DECAY}) * x[b, t]",
}


def _average_by_steps(x):
    def step(state, column):
        state = DECAY * state + (1 - DECAY) * column
        return state, state

    return jax.lax.scan(step, jax.numpy.zeros(len(x)), x.T)[1].T


def _average_by_halves(x):
    def compose(first, second):
        return first[0] * second[0], second[0] * first[1] + second[1]

    steps = jax.numpy.full_like(x, DECAY), (1 - DECAY) * x
    return jax.lax.associative_scan(compose, steps, axis=1)[1]


TORCH = {"cumsum": lambda x: x.cumsum(1), "cummax": lambda x: x.cummax(1).values}
JAX = {
    "cumsum": [lambda x: x.cumsum(1)],
    "cummax": [lambda x: jax.lax.cummax(x, 1)],
    "average": [_average_by_steps, _average_by_halves],
}


def least(call, seconds):
    call()
    times, end = [], time.perf_counter() + seconds
    while len(times) < 3 or time.perf_counter() < end:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return min(times) * 1e3


def einsmith_calls(name, label, x, seed):
    """The `label` names the op, which keeps the two ways to compile it apart in the cache."""
    source = f"op {label}(x: T[B, N]) -> y {{ scan t < N {{ y[b, t] = {STEPS[name]} }} }}"
    op = es.compile(f"# {x.shape}\n{source}")[label]
    calls = (lambda: op(x)), (lambda: op.vjp(x)[1](seed)["x"])
    return calls, [call() for call in calls]


def torch_calls(function, x, seed):
    plain, tracked = torch.from_numpy(x), torch.from_numpy(x).requires_grad_()
    cotangent = torch.from_numpy(seed)
    return (
        lambda: function(plain),
        lambda: torch.autograd.grad(function(tracked), tracked, cotangent),
    )


def jax_calls(function, x, seed):
    def with_gradient(x, seed):
        y, pull = jax.vjp(function, x)
        return y, pull(seed)

    forward, both = jax.jit(function), jax.jit(with_gradient)
    x, seed = jax.numpy.asarray(x), jax.numpy.asarray(seed)
    return lambda: jax.block_until_ready(forward(x)), lambda: jax.block_until_ready(both(x, seed))


def compare(name, shape, seconds):
    x, seed = np.random.default_rng(0).standard_normal((2, *shape), np.float32)
    blocked, found = einsmith_calls(name, "blocked", x, seed)
    with mock.patch.object(pipeline, "parallelize_scans", lambda program, target: program):
        plain, expected = einsmith_calls(name, "plain", x, seed)
    for actual, wanted in zip(found, expected):
        np.testing.assert_allclose(actual, wanted, atol=1e-3 * abs(wanted).max())
    columns = [
        [blocked],
        [plain],
        [torch_calls(TORCH[name], x, seed)] if name in TORCH else [],
        [jax_calls(function, x, seed) for function in JAX[name]],
    ]
    for n, direction in enumerate(("forward", "both")):
        times = [[least(calls[n], seconds) for calls in column] for column in columns]
        cells = "".join(f"{min(t):10.2f}" if t else f"{'-':>10}" for t in times)
        print(f"{name:9}{'x'.join(map(str, shape)):12}{direction:8}{cells}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--shapes", nargs="+", default=["1x1000000", "2x500000", "4x250000"])
    parser.add_argument("--only", nargs="+", default=list(STEPS), choices=list(STEPS))
    parser.add_argument("--seconds", type=float, default=0.3, help="for each figure")
    arguments = parser.parse_args()
    print(f"{'':29}{'einsmith':>10}{'steps':>10}{'PyTorch':>10}{'jax.jit':>10}")
    with tempfile.TemporaryDirectory() as cache:
        os.environ["EINSMITH_CACHE_DIR"] = cache
        for name in arguments.only:
            for shape in arguments.shapes:
                compare(name, tuple(map(int, shape.split("x"))), arguments.seconds)


if __name__ == "__main__":
    main()
