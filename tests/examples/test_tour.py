"""Every op of the tour against NumPy, and its gradients to second order."""

import math

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from scipy import sparse, special
from support import TOUR, close, gradients, integers, normal, same

import einsmith as es


def dense_gelu(x, w, bias):
    z = x @ w.T + bias
    return z * special.ndtr(z)


def normalize_channels(x, gamma, beta):
    return (x - x.mean((0, 2))[:, None]) / np.sqrt(x.var((0, 2)) + 1e-5)[:, None] * gamma[
        :, None
    ] + beta[:, None]


def conv(x, w, stride, pad):
    windows = sliding_window_view(np.pad(x, [(0, 0)] * 2 + [(pad, pad)] * 2), w.shape[2:], (2, 3))
    return np.einsum("ncijrs,kcrs->nkij", windows[:, :, ::stride, ::stride], w)


def rnn_cell(x, h, w):
    return np.tanh(x + h @ w)


def rnn(x, h, w):
    return [h := rnn_cell(step, h, w) for step in x]


def causal_attention(q, k, v):
    return (
        special.softmax(
            np.where(np.tri(q.shape[-2]), q @ k.mT / math.sqrt(q.shape[-1]), -np.inf), -1
        )
        @ v
    )


def selective_scan(x, dt, a, b, c):
    h, y = 0, np.zeros_like(x)
    for t in range(x.shape[1]):
        h = np.exp(dt[:, t, :, None] * a) * h + (dt * x)[:, t, :, None] * b[:, t, None]
        y[:, t] = (h * c[:, t, None]).sum(-1)
    return y


def ctc(logits, labels, lengths):
    """By enumerating the alignments."""
    totals = np.zeros(len(logits))
    for n, p in enumerate(special.softmax(logits, -1)):
        for path in np.ndindex(*[p.shape[1]] * len(p)):
            read = [c for t, c in enumerate(path) if c and (t == 0 or c != path[t - 1])]
            totals[n] += p[range(len(p)), path].prod() * (read == list(labels[n, : lengths[n]]))
    return -np.log(totals)


def soft_dtw(cost):
    r = np.pad(np.zeros_like(cost), [(0, 0), (1, 0), (1, 0)], constant_values=np.inf)
    r[:, 0, 0] = 0
    for i, j in np.ndindex(cost.shape[1:]):
        r[:, i + 1, j + 1] = cost[:, i, j] - special.logsumexp(
            [-r[:, i, j], -r[:, i, j + 1], -r[:, i + 1, j]], 0
        )
    return r[:, -1, -1]


def cost_volume(a, b, radius):
    shifts = sliding_window_view(
        np.pad(b, [(0, 0)] * 2 + [(radius, radius)] * 2), a.shape[2:], (2, 3)
    )
    return np.einsum("nchw,ncuvhw->nuvhw", a, shifts) / a.shape[1]


def three(*shape):
    return [normal(*shape, seed=n) for n in range(3)]


CASES = {
    "dense_gelu": ((normal(2, 7, 11), normal(13, 11), normal(13)), {}, dense_gelu),
    "softmax": ((normal(3, 14, 5),), {"axis": 1}, special.softmax),
    "normalize_channels": ((normal(3, 4, 13), *three(4)[:2]), {}, normalize_channels),
    "conv": ((normal(2, 3, 9, 18), normal(13, 3, 3, 2)), {"stride": 2, "pad": 1}, conv),
    "causal_attention": (three(2, 19, 10), {}, causal_attention),
    "embedding": ((normal(7, 11), integers(7, 3, 6)), {}, lambda table, ids: table[ids]),
    "segment_sum": (
        (normal(20, 9), integers(4, 20)),
        {"count": 5},
        lambda x, s, count: np.eye(count)[s].T @ x,
    ),
    "csr_matmul": (
        (np.array([0, 2, 2, 25]), integers(6, 25), normal(25), normal(6, 11)),
        {},
        lambda starts, columns, values, x: sparse.csr_array((values, columns, starts), (3, 6)) @ x,
    ),
    "gaussian_sum": (
        (normal(14, 3), normal(21, 3), normal(21)),
        {"gamma": 0.5},
        lambda x, y, w, gamma: np.exp(-gamma * ((x[:, None] - y) ** 2).sum(-1)) @ w,
    ),
    "selective_scan": (
        (normal(2, 7, 5), abs(normal(2, 7, 5, seed=1)), -abs(normal(5, 12)), *three(2, 7, 12)[:2]),
        {},
        selective_scan,
    ),
    "ctc": (
        (normal(3, 6, 3), np.array([[1, 1, 2], [2, 1, 0], [0, 0, 0]]), np.array([3, 2, 0])),
        {},
        ctc,
    ),
    "soft_dtw": ((normal(5, 4, 6),), {}, soft_dtw),
    "rnn_cell": ((*three(2, 5)[:2], normal(5, 5) / 2), {}, rnn_cell),
    "rnn": ((normal(4, 2, 5), normal(2, 5), normal(5, 5) / 2), {}, rnn),
    "max_plus": ((normal(13, 14), normal(14, 19)), {}, lambda a, b: (a[:, :, None] + b).max(1)),
    "cost_volume": (three(2, 10, 4, 9)[:2], {"radius": 2}, cost_volume),
}


def test_no_op_is_left_out():
    assert set(TOUR) == {*CASES, "dropout", "round_through"}


@pytest.mark.parametrize("name", CASES)
@pytest.mark.sampled(3)
def test_values_and_gradients(on, name):
    inputs, attributes, oracle = CASES[name]
    f = on(TOUR[name])
    result = f(*inputs, **attributes)
    close(result[0] if isinstance(result, tuple) else result, oracle(*inputs, **attributes))
    es.check_grads(f, *inputs, order=2, **attributes)


@pytest.mark.parametrize("name", CASES)
@pytest.mark.sampled(2)
def test_single_precision_follows_double(name):
    inputs, attributes, _ = CASES[name]
    single = [a.astype(np.float32) if a.dtype.kind == "f" else a for a in inputs]
    (y, pull), (exact, exact_pull) = (
        TOUR[name].on(backend).vjp(*arrays, **attributes)
        for backend, arrays in (("cpu", single), ("reference", inputs))
    )
    y, exact = (r[0] if isinstance(r, tuple) else r for r in (y, exact))
    close(y, exact)
    seed = normal(*y.shape, seed=9)
    for found, expected in zip(pull(seed).values(), exact_pull(seed).values()):
        close(found, expected)


def test_dropout(on):
    x = normal(40, 50)
    y = on(TOUR.dropout)(x, 3, p=0.25)
    close(y, np.where(y == 0, 0, x / 0.75))
    assert abs((y == 0).mean() - 0.25) < 0.04
    es.check_grads(on(TOUR.dropout), x, 3, order=2)


def test_round_through(on):
    x = np.array([0.5, 1.5, -2.3])
    same(on(TOUR.round_through)(x), [0, 2, -2])
    same(gradients(on(TOUR.round_through), x, seed=x)["x"], x)
