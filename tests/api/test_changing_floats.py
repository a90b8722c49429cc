"""A float attribute may change at every call, and the call still finds its kernel at once."""

import numpy as np
import pytest

import einsmith as es
from einsmith._dispatch import variants

SOURCE = """
op step(x: T[N]; rate = 1.0, count = 1, pair = (0.5, 2.0)) -> y {
    require rate < 100, "too fast"
    if rate * pair[1] > 4 { y[i] = tanh(x[i] * rate) * pair[0] + count }
    else { y[i] = x[i] * x[i] * rate - pair[1] }
}
op stretched(x: T[N]; scale: float, gain: float) -> y { y[i < i64(N * scale)] = gain * x[0] }
op repeated(x: T[N]; times: float) -> y { y[i] = sum[k < i64(times)](exp(sin(x[i] + k))) }
op inverse(x: T[N]; by: float) -> y { if 1 / by > 0 { y[i] = x[i] / by } else { y[i] = x[i] } }
"""
X = np.linspace(-1, 1, 5)
RATES = [0.5, 0.25, 3.0, 3.5, 0.75, np.float64(0.1), np.float32(5.5), 1, -2.0, 7.0, 0.5]


def expected(rate, pair, count=1):
    """The result, and its derivative."""
    rate = float(rate)
    if rate * pair[1] > 4:
        return np.tanh(X * rate) * pair[0] + count, rate * pair[0] / np.cosh(X * rate) ** 2
    return X * X * rate - pair[1], 2 * X * rate


@pytest.fixture
def searches(monkeypatch):
    """Has an item for each call that took the long way to its variant."""
    found, find = [], variants.Variants.find
    monkeypatch.setattr(variants.Variants, "find", lambda *a: found.append(a) or find(*a))
    return found


def test_each_call_has_its_own_floats_and_guards(on):
    op, pulls = on(es.compile(SOURCE).step), []
    for n, rate in enumerate(RATES):
        pair = (0.5 + n, 2.0 - n / 10)
        y, slope = expected(rate, pair, 3)
        np.testing.assert_allclose(op(X, rate=rate, count=3, pair=pair), y)
        pulls.append((op.vjp(X, pair=pair, rate=rate, count=3)[1], slope))
    for pull, slope in pulls:
        np.testing.assert_allclose(pull(1.0)["x"], slope)
    with pytest.raises(es.ShapeError, match="too fast"):
        op(X, rate=100.0, count=3, pair=(1.0, 2.0))


def test_a_new_float_needs_no_search(searches):
    op = es.compile(SOURCE).step
    for n in range(50):
        op(X, rate=n / 10)
        op(list(X), rate=n / 10)
    assert len(searches) == 4


@pytest.mark.parametrize("library", ["numpy", "torch"])
def test_floats_that_decide_shapes_and_signs(library):
    x, ops = pytest.importorskip(library).asarray(X), es.compile(SOURCE)
    for n, scale in enumerate([1.0, 1.1, 2.0, 2.1, 1.05, 0.1, 3.0]):
        y = ops.stretched(x, gain=n + 0.5, scale=scale)
        np.testing.assert_array_equal(y, np.full(int(5 * scale), -n - 0.5))
    for by, first in [
        (1.0, -1),
        (2.0, -0.5),
        (0.0, -np.inf),
        (-0.0, -1),
        (np.nan, -1),
        (4.0, -0.25),
    ]:
        assert ops.inverse(x, by=by)[0] == first


def test_a_float_may_decide_the_size_of_a_residual():
    op = es.compile(SOURCE).repeated
    for times in (20.0, 20.5, 90.0):
        at = X[:, None] + np.arange(int(times))
        found = op.vjp(X, times=times)[1](1.0)["x"]
        np.testing.assert_allclose(found, (np.exp(np.sin(at)) * np.cos(at)).sum(1))


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_tensors_keep_their_floats_until_the_backward_pass(backend):
    torch = pytest.importorskip("torch")
    op, x = es.compile(SOURCE).step.on(backend), torch.tensor(X, requires_grad=True)
    cases = [(rate, [0.5 + n, 2.0 - n / 10]) for n, rate in enumerate(RATES)]
    results = [op(x, rate=rate, pair=pair) for rate, pair in cases]
    for (rate, pair), y in zip(cases, results):
        value, slope = expected(rate, pair)
        np.testing.assert_allclose(op(pair=pair, x=x.detach(), rate=rate), value)
        np.testing.assert_allclose(y.detach(), value)
        for graph in (False, True):
            (found,) = torch.autograd.grad(y.sum(), x, retain_graph=True, create_graph=graph)
            np.testing.assert_allclose(found.detach(), slope)
    with pytest.raises(es.ShapeError, match="too fast"):
        op(x, rate=100.0, pair=[1.0, 2.0])


def test_a_new_float_on_tensors_stays_in_the_shortcuts(monkeypatch):
    torch = pytest.importorskip("torch")
    from einsmith.torch import _native

    slow, remember = [], _native.Shortcuts.remember
    monkeypatch.setattr(_native.Shortcuts, "remember", lambda *a: slow.append(a) or remember(*a))
    x, ones = torch.tensor(X, requires_grad=True), torch.ones(5, dtype=torch.float64)
    op, adam = es.compile(SOURCE).step, es.std.adam_update
    for n in range(30):
        if n == 5:
            slow.clear()
        rate = 1 / (n + 1)
        np.testing.assert_allclose(torch.autograd.grad(op(x, rate=rate), x, ones)[0], 2 * X * rate)
        new = adam(ones, ones, 0 * ones, 0 * ones, 1, betas=(rate / 2, 0.9), lr=rate, eps=0.0)
        np.testing.assert_allclose(new.new_weight, 1 - rate, atol=1e-12)
        np.testing.assert_allclose(new.new_exp_avg, 1 - rate / 2)
        with torch.no_grad(), torch.overrides.BaseTorchFunctionMode():
            np.testing.assert_allclose(op(x, rate=rate), X * X * rate - 2)
    assert not slow
