"""Ops and tensors for the tests of the bridge to PyTorch."""

import torch
from support import op

import einsmith as es

SOURCE = """
    op gated(x: T[*B, K], w: T[N, K], bias?: T[N]; scale = 1.0) -> (y, best) {
        z[*b, n] = scale * sum(x[*b, k] * w[n, k]) + where(has(bias), bias[n], 0)
        y[*b, n] = z[*b, n] * sigmoid(z[*b, n])
        best[*b] = argmax(z[*b, n])
    }"""
gated = op(SOURCE)


def leaf(*shape, dtype=torch.float64):
    values = torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))
    return values.to(dtype).requires_grad_()


def native_gated(x, w, bias=0, scale=1.0):
    return torch.nn.functional.silu(scale * x @ w.mT + bias)


OPS = es.compile("""
    op cube(x: T[*S]) -> y { y[*s] = x[*s] ** 3 }
    op times(x: T[*S], w: T[*S]) -> y { y[*s] = x[*s] * w[*s] }
    op scaled(x: T[N]; factor = 1.0) -> y { y[n] = x[n] * factor }
    op gain(x: T[N], by: T[]) -> y { y[n] = x[n] * by }
    op differences(x: T[N]) -> y { y[n < N - 1] = x[n + 1] - x[n] }
    op rounded(x: T[*S]) -> y { y[*s] = round(x[*s]) }
    grad rounded { d.x[*s] = d.y[*s] }""")
