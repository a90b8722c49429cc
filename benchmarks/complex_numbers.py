"""Times ops on `c64` tensors beside PyTorch, forward alone and with the backward pass."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from typing import Any

import torch

import einsmith as es

OPS = es.compile("""
op product(a: T[M, K], b: T[K, N]) -> y { y[m, n] = sum(a[m, k] * b[k, n]) }
op multiply(a: T[N], b: T[N]) -> y { y[i] = a[i] * b[i] }
op rotate(a: T[N], b: T[N]) -> y { y[i] = exp(a[i]) * b[i] / (1 + abs(b[i])) }
op diagonal(a: T[D], x: T[B, L, D]) -> h {
    scan t < L { h[b, t, d] = a[d] * (h[b, t - 1, d] ?? 0) + x[b, t, d] }
}
""")


def diagonal(a: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
    first, *others = x.unbind(1)
    states = [first]
    for step in others:
        states.append(torch.addcmul(step, a, states[-1]))
    return torch.stack(states, 1)


CASES: list[tuple[str, Callable[..., Any], Sequence[tuple[int, ...]]]] = [
    ("product", torch.matmul, [(512, 512)] * 2),
    ("multiply", torch.mul, [(1 << 15,)] * 2),
    ("multiply", torch.mul, [(1 << 20,)] * 2),
    ("rotate", lambda a, b: a.exp() * b / (1 + b.abs()), [(1 << 20,)] * 2),
    ("diagonal", diagonal, [(256,), (8, 1024, 256)]),
]


def milliseconds(function: Callable[..., Any], inputs: Sequence[Any], backward: bool) -> float:
    inputs = [x.detach().requires_grad_(backward) for x in inputs]
    seed, times = torch.ones_like(function(*inputs)), [0.0]
    while len(times) < 5 or sum(times[2:]) < 0.15:
        start = time.perf_counter()
        y = function(*inputs)
        if backward:
            torch.autograd.grad(y, inputs, seed)
        times.append(time.perf_counter() - start)
    return 1e3 * min(times[1:])


def main() -> None:
    for name, peer, shapes in CASES:
        inputs = [torch.randn(shape, dtype=torch.complex64).sgn() * 0.9 for shape in shapes]
        torch.testing.assert_close(OPS[name](*inputs), peer(*inputs), rtol=1e-4, atol=1e-3)
        for backward in (False, True):
            own, other = (milliseconds(f, inputs, backward) for f in (OPS[name], peer))
            case = f"{name} {list(shapes[-1])}{' with backward' * backward}"
            print(f"{case:42}{own:9.3f} ms, PyTorch {other:9.3f} ms, {other / own:5.2f}x")


if __name__ == "__main__":
    main()
