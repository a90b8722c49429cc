"""The kernels of `examples/models.ein`, against NumPy in `f64`."""

import numpy as np
import pytest
from support import ROOT, close, integers, normal

import einsmith as es

MODELS = es.load(ROOT / "examples" / "models.ein")


def attention(q, k, v, visible):
    weights = np.exp(q @ k.mT / np.sqrt(q.shape[-1])) * visible
    return weights / weights.sum(-1, keepdims=True) @ v


def window_attention(q, k, v, window):
    length = q.shape[1]
    return attention(q, k, v, np.tri(length) - np.tri(length, k=-window))


def packed_attention(q, k, v, start):
    return attention(q, k, v, np.tri(len(start)) * (start[:, None] == start))


def experts(x, w, gate, chosen):
    return np.einsum("nk,nkoc,nc->no", gate, w[chosen], x)


def delta_rule(q, k, v, beta):
    state, y = np.zeros((len(q), k.shape[2], v.shape[2])), np.empty_like(v)
    for t in range(q.shape[1]):
        error = beta[:, t, None] * (v[:, t] - np.einsum("bce,bc->be", state, k[:, t]))
        state = state + k[:, t, :, None] * error[:, None]
        y[:, t] = np.einsum("bce,bc->be", state, q[:, t])
    return y


def sequences(length, width):
    return [normal(2, length, width, seed=seed) / 2 for seed in range(3)]


SQUARES = normal(2, 19, 19)
CASES = {
    "window_attention": (window_attention, sequences(37, 5), {"window": 6}),
    "packed_attention": (
        packed_attention,
        [*sequences(37, 5), np.repeat([0, 9, 10, 30], [9, 1, 20, 7])],
        {},
    ),
    # The last of the experts gets no token, and some tokens choose one expert twice.
    "experts": (experts, [normal(21, 18), normal(4, 7, 18), normal(21, 2), integers(3, 21, 2)], {}),
    "delta_rule": (delta_rule, [*sequences(9, 5), normal(2, 9) / 2], {}),
    "cholesky": (np.linalg.cholesky, [SQUARES @ SQUARES.mT + 9 * np.eye(19)], {}),
}


@pytest.mark.parametrize("name", CASES)
def test_values(on, name):
    expected, inputs, attributes = CASES[name]
    close(on(MODELS[name])(*inputs, **attributes), expected(*inputs, **attributes))


@pytest.mark.sampled(4)
@pytest.mark.parametrize("name", CASES)
def test_gradients(on, name):
    _, inputs, attributes = CASES[name]
    es.check_grads(on(MODELS[name]), *inputs, **attributes)


def test_int8_products_do_not_wrap(on):
    x, w = ((integers(256, rows, 70) - 128).astype("i1") for rows in (5, 19))
    x[0], w[0] = -128, -128
    scale, sums = normal(19, dtype="f4"), x.astype("i8") @ w.astype("i8").T
    y, pull = on(MODELS.int8_dense).vjp(x, w, scale)
    close(y, sums * scale.astype("f8"))
    close(pull(1.0)["scale"], sums.sum(0))
