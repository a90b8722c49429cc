"""The manual's examples of ranks, slices and early exit, as they stand there, to second order."""

import numpy as np
import pytest
from support import ROOT, close, normal, op

import einsmith as es

SOLVE = """
op solve(a: T[N, N], r: T[N]) -> y {
    scan i < N { y[i] = (r[i] - sum[k in 0..i](a[i, k] * y[k])) / a[i, i] }
}
"""
CELL = """
op cell(x: T[B, H], h: T[B, H], c: T[B, H], w: T[H, H]) -> (h2, c2) {
    c2[b, j] = c[b, j] / 2 + tanh(x[b, j] + sum(h[b, k] * w[k, j]))
    h2[b, j] = sin(c2[b, j])
}
"""


def cells(x, h, c, w):
    states = []
    for step in x:
        c = c / 2 + np.tanh(step + h @ w)
        states.append(h := np.sin(c))
    return states


def medians(x):
    return np.median(np.lib.stride_tricks.sliding_window_view(x, (5, 5)), (2, 3))


CASES = {
    "best": (
        "op f(scores: T[B, N]; k = 3) -> y {{ {}\ny[b, r] = scores[b, best[b, r]] ** 3 }}",
        "best[b, r < k] = argmax[j](scores[b, j], r)",
        [normal(2, 7)],
        lambda x: -(np.sort(-x)[:, :3] ** 3),
    ),
    "median": (
        "op f(x: T[H, W]) -> median {{ {} }}",
        "median[i < H - 4, j < W - 4] = min[u < 5, v < 5](x[i + u, j + v], 12)",
        [normal(6, 6)],
        medians,
    ),
    "solve": (
        "{solve}op f(a: T[B, N, N], r: T[B, N]) -> y {{ {} }}",
        "y[b, :] = solve(a[b, :, :], r[b, :])",
        [np.tril(normal(2, 3, 3)) + 4 * np.eye(3), normal(2, 3)],
        lambda a, r: np.linalg.solve(a, r[..., None])[..., 0],
    ),
    "cell": (
        "{cell}op f(x: T[L, B, H], h0: T[B, H], c0: T[B, H], w: T[H, H]) -> h {{ {} }}",
        "scan t < L { (h[t, ...], c[t, ...]) = cell(x[t, ...], h[t - 1, ...] ?? h0, c[t - 1, ...] ?? c0, w) }",
        [normal(3, 2, 3), normal(2, 3), normal(2, 3, seed=1), normal(3, 3)],
        cells,
    ),
    "root": (
        "op f(a: T[N]; tolerance = 1e-10) -> root {{ {} }}",
        """scan t < 1000000 {
    x[t, i] = ((x[t - 1, i] ?? 1) + a[i] / (x[t - 1, i] ?? 1)) / 2
    stop if max(abs(x[t, i] ** 2 - a[i])) < tolerance
}
root[i] = x[999999, i]""",
        [np.array([2.0, 0.3, 11.0])],
        np.sqrt,
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_it_runs_and_has_two_derivatives(name):
    frame, example, inputs, expected = CASES[name]
    assert example in (ROOT / "docs" / "language.md").read_text("utf-8")
    f = op(frame.format(example, solve=SOLVE, cell=CELL))
    close(f(*inputs), expected(*inputs))
    es.check_grads(f.on("reference"), *inputs, order=2)


@pytest.mark.full
@pytest.mark.parametrize("name", CASES)
def test_every_backend_has_them(on, name):
    frame, example, inputs, _ = CASES[name]
    es.check_grads(on(op(frame.format(example, solve=SOLVE, cell=CELL))), *inputs, order=2)
