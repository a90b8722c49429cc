import itertools

import numpy as np
import pytest
from scipy import special
from support import close, normal, same

import einsmith as es


def normalized(x, axes, dy):
    """The normalised `x`, and the gradient through it."""
    inv_std = 1 / np.sqrt(x.var(axes, keepdims=True) + 1e-5)
    z = (x - x.mean(axes, keepdims=True)) * inv_std
    return z, inv_std * (dy - dy.mean(axes, keepdims=True) - z * (dy * z).mean(axes, keepdims=True))


@pytest.mark.parametrize(
    ("rank", "axis"), [(r, a) for r in range(2, 6) for a in (*range(r - 1), -1)]
)
@pytest.mark.sampled(3)
def test_batch_norm(on, rank, axis):
    shape, fix_gamma = (2, 3, 5, 11, 9)[-rank:], (rank + axis) % 3 == 0
    x, dy = (normal(*shape, dtype=np.float32, seed=n) for n in range(2))
    gamma, beta, mean, var = (normal(shape[axis], dtype=np.float32, seed=n) for n in range(4))
    result, pull = on(es.std.batch_norm).vjp(
        x, gamma, beta, mean, var, axis=axis, fix_gamma=fix_gamma
    )
    found = pull(dy)
    x, dy = (np.moveaxis(a, axis, -1).astype(float) for a in (x, dy))
    others, gain = tuple(range(rank - 1)), 1 if fix_gamma else gamma
    z, dx = normalized(x, others, dy * gain)
    close(np.moveaxis(result.y, axis, -1), z * gain + beta)
    close(result.mean, x.mean(others))
    close(result.inv_std, 1 / np.sqrt(x.var(others) + 1e-5))
    close(result.new_running_mean, 0.9 * mean + 0.1 * x.mean(others))
    close(result.new_running_var, 0.9 * var + 0.1 * x.var(others))
    close(np.moveaxis(found["x"], axis, -1), dx)
    close(found["gamma"], (dy * z).sum(others) * (not fix_gamma))
    close(found["beta"], dy.sum(others))


def test_batch_norm_in_inference_with_half_precision_data(on):
    x = normal(4, 3, 10, dtype=np.float16)
    gamma, beta, mean, var = (abs(normal(3, dtype=np.float32, seed=n)) for n in range(4))
    result = on(es.std.batch_norm)(x, gamma, beta, mean, var, training=False)
    assert result.y.dtype == np.float16
    close(result.y.mT, (x.mT.astype(float) - mean) / np.sqrt(var + 1e-5) * gamma + beta)
    same(result.new_running_mean, mean, np.float32)
    same(result.new_running_var, var, np.float32)


@pytest.mark.pitfall
def test_all_27_gradient_requests(on):
    expected = {
        "x": [[0.4963425], [-0.4199809], [-0.2672609], [0.1908993]],
        "gamma": [-1.0690434],
        "beta": [1],
    }
    _, pull = on(es.std.batch_norm).vjp(
        [[1.0], [2], [3], [6]], [2], [0.0], [0], [1], wrt=list(expected)
    )
    for requests in itertools.product(["write", "add", "null"], repeat=3):
        req = dict(zip(expected, requests))
        out = {
            k: np.full(np.shape(v), np.nan if req[k] == "write" else 0.5, "f")
            for k, v in expected.items()
        }
        found = pull([[1], [0], [0], [0]], out=out, req=req)
        assert list(found) == [name for name in expected if req[name] != "null"]
        for name, value in expected.items():
            assert req[name] == "null" or found[name] is out[name]
            close(out[name], np.multiply(value, req[name] != "null") + 0.5 * (req[name] != "write"))


@pytest.mark.parametrize("axis", [0, 1, -1])
def test_layer_norm(on, axis):
    x, dy = normal(12, 7, 35), normal(12, 7, 35, seed=1)
    gamma, beta = normal(x.shape[axis]), normal(x.shape[axis], seed=1)
    y, pull = on(es.std.layer_norm).vjp(x, gamma, beta, axis=axis)
    found = pull(dy)
    x, dy = np.moveaxis(x, axis, -1), np.moveaxis(dy, axis, -1)
    z, dx = normalized(x, -1, dy * gamma)
    close(np.moveaxis(y, axis, -1), z * gamma + beta)
    close(np.moveaxis(found["x"], axis, -1), dx)
    close(found["gamma"], (dy * z).sum((0, 1)))
    close(found["beta"], dy.sum((0, 1)))


@pytest.mark.pitfall
def test_layer_norm_far_from_zero(on):
    y = on(es.std.layer_norm)(np.float32([30000, 30002, 30004, 30006]), [1.0] * 4, [0] * 4)
    close(y, [-1.3416394, -0.4472131, 0.4472131, 1.3416394])


@pytest.mark.parametrize(("axis", "temperature"), [(-1, 1), (0, 0.01), (1, -2.0)])
def test_softmax_and_its_logarithm(on, axis, temperature):
    x, dy = normal(5, 12, 27) + 1000, normal(5, 12, 27, seed=1)
    p = special.softmax(x / temperature, axis)
    y, pull = on(es.std.softmax).vjp(x, axis=axis, temperature=temperature)
    close(y, p)
    # Where one probability is nearly 1, terms of the size of `dy` cancel.
    close(pull(dy)["x"], p * (dy - (dy * p).sum(axis, keepdims=True)) / temperature, scale=1)
    y, pull = on(es.std.log_softmax).vjp(x, axis=axis, temperature=temperature)
    close(y, special.log_softmax(x / temperature, axis))
    close(pull(dy)["x"], (dy - p * dy.sum(axis, keepdims=True)) / temperature)


def test_softmax_with_masked_logits(on):
    y, pull = on(es.std.softmax).vjp(np.array([0, -np.inf, 0]))
    same(y, [0.5, 0, 0.5])
    same(pull([1, 1, 0])["x"], [0.25, 0, -0.25])
