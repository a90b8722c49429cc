"""The rewrites that start only at some length give the values of the reference backend."""

import numpy as np
import pytest
from support import TOUR, close, normal, op

import einsmith as es

Q, K, V = (normal(2, 45, 5, seed=n) for n in range(3))
BAND = op("""
    op f(x: T[N, N], v: T[N, E]) -> (y, p) {
        s[i, j] = where(j >= i - 7 and j <= i + 2, x[i, j], -inf)
        p = std.softmax(s)
        y[i, e] = sum(p[i, j] * v[j, e])
    }""")
CASES = {
    "causal": (TOUR.causal_attention, (Q, K, V), {}),
    "fewer keys": (es.std.attention, (Q, K[:, :37], V[:, :37]), {"is_causal": True}),
    "band": (BAND, (normal(45, 45), V[0]), {}),
    "short rows": (es.std.conv, (normal(2, 5, 9, 7), normal(29, 5, 3, 3)), {"pad": 1}),
    "uneven phases": (es.std.conv, (normal(2, 6, 24, 31), normal(9, 6, 3, 4)), {"stride": (2, 3)}),
    "an empty phase": (es.std.conv, (normal(2, 6, 24, 31), normal(19, 6, 1, 2)), {"stride": 3}),
    "padded tiles": (TOUR.causal_attention, [normal(3, 256, 18, seed=n) for n in range(3)], {}),
    "weights of a scan": (es.std.lstm, (normal(3, 26, 4), normal(72, 4), normal(72, 18)), {}),
    "periods": (es.std.tile, (normal(5, 9),), {"reps": (2, 3)}),
    "seams": (es.std.concat, (normal(3, 21), normal(3, 9)), {"axis": 1}),
}


def listed(results):
    return list(results) if isinstance(results, tuple) else [results]


@pytest.mark.sampled(2)
@pytest.mark.parametrize("name", CASES)
def test_values_and_gradients(on, name):
    f, inputs, attributes = CASES[name]
    results = []
    for g in (on(f), f.on("reference")):
        outputs, pull = g.vjp(*inputs, **attributes)
        seeds = [normal(*y.shape, seed=9) for y in listed(outputs)]
        results.append([*listed(outputs), *pull(*seeds).values()])
    for found, expected in zip(*results):
        close(found, expected)


def test_a_row_that_is_all_masked_is_still_nan(on):
    f = op("""
        op f(x: T[N, N], v: T[N, E]) -> y {
            s[i, j] = where(j < i, x[i, j], -inf)
            p = std.softmax(s)
            y[i, e] = sum(p[i, j] * v[j, e])
        }""")
    y = on(f)(normal(45, 45), V[0])
    assert np.isnan(y[0]).all() and np.isfinite(y[1:]).all()


def test_a_large_result_reaches_an_unaligned_destination():
    x = normal(4096, 2048, dtype=np.float32)
    for shift in (0, 3):
        out = np.empty(x.size + shift, x.dtype)[shift:].reshape(x.shape)
        assert np.array_equal(es.std.negative(x, out=out), -x)
    assert np.array_equal(es.std.negative(x), -x)
