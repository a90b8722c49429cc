"""Ranks, calls on slices, rarer functions, early exits and rewritten scans, batched in each framework."""

import numpy as np
import pytest
from support import close, normal, op

SOURCES = {
    "ranks": "op f(x: T[L]) -> y { y[r < 5] = max[j](x[j], 2 * r) * r }",
    "functions": "op f(x: T[L]) -> y { y[t] = atan2(sinh(x[t]), 2) + erfc(x[t]) + digamma(3 + cos(x[t])) }",
    "slices": """
        op cell(x: T[], h: T[H]) -> y { y[j] = tanh(x + h[j] / (j + 1)) }
        op f(x: T[L]) -> y {
            let h: T[9, 3]
            scan t < 9 { h[t, :] = cell(x[t], h[t - 1, :] ?? 0) }
            y = h
        }""",
    "an early exit": """
        op f(x: T[L]) -> y {
            scan t < 2000000000 {
                h[t, i < 7] = sin(h[t - 1, i] ?? x[i]) / 2
                stop if abs(h[t, 0]) < 0.05
            }
            y[i] = h[1999999999, i] * 100
        }""",
    "a scan in blocks": "op f(x: T[L]) -> y { scan t < L { y[t] = 0.5 * (y[t - 1] ?? 0) + x[t] } }",
    "a scan in segments": """
        op f(x: T[L]) -> y {
            scan t < L { h[t, j < 512] = tanh(0.5 * (h[t - 1, j] ?? 0) + x[t] + j / 512) }
            y[t] = mean(h[t, j])
        }""",
}


def case(name):
    """The op, a batch, and the gradient of its sum for each example, from an unbatched `f64` op."""
    f, x = op(SOURCES[name]), normal(2, 100_000 if "blocks" in name else 20_000, dtype=np.float32)
    return f, x, [f.vjp(row.astype(np.float64))[1](1.0)["x"] for row in x]


@pytest.mark.sampled(2)
@pytest.mark.parametrize("name", SOURCES)
def test_under_vmap_in_pytorch(name):
    torch = pytest.importorskip("torch")
    f, x, expected = case(name)
    batch = torch.tensor(x, requires_grad=True)
    torch.vmap(f)(batch).sum().backward()
    close(batch.grad.numpy(), expected, scale=1)


@pytest.mark.sampled(2)
@pytest.mark.parametrize("name", SOURCES)
def test_under_vmap_in_jax(name):
    jax = pytest.importorskip("jax")
    f, x, expected = case(name)
    found = jax.jit(jax.grad(lambda batch: jax.vmap(f)(batch).sum()))(x)
    close(np.asarray(found), expected, scale=1)
