"""A chain of choices has exponentially many paths to a checked read, or to a reduction."""

import numpy as np
import pytest
from support import close, normal, op

import einsmith as es
from einsmith.backends.llvm.expressions import Expressions
from einsmith.frontend.ir import rewrite

HEAD = "op f(x: T[N], c: T[M], ids: i64[M]) -> y"
STEPS = [
    "where({v} > {n} / 20, {v} * 0.5, {v} + 1)",
    "where(c > {n} / 20, {v} * 0.5, {v} + 1)",
    "where(c > {n} / 20, {v}, 0) + where(c < 0.3, {v} * 0.5, 0)",
    "where(c > {n} / 20, {v} * 0.5, 0) + where(c < {n} / 30, {v} + 1, 0) + c",
    "maximum({v}, {v} * 0.5) - abs({v}) * 0.25",
]
USES = [
    "y[i] = g(x[ids[i]], c[i])",
    "t[i] = sum[j < 3](x[ids[i] + j])\ny[i] = g(t[i], c[i])",
    "t[i] = sum[k in 0..ids[i]](x[k])\ny[i] = g(t[i], c[i])",
    "y[i] = max[k in 0..ids[i]](g(x[k], c[i]))",
    "y[i] = sum[k in 0..ids[i]](g(x[k], c[i]))",
    "y[i] = sum[k in 0..ids[i]](g(sum[j < 12](x[k + j]), c[i]))",
    "y[i] = g(sum[j < 12](x[ids[i] + j]), c[i])",
    "y[i] = g(sum[k in 0..ids[i]](x[k]), c[i])",
    "y[i] = g(logsumexp[k in 0..ids[i] + 1](x[k]), i / 20)",
]


def chain(step, count, body):
    lines = "".join(f"v{n + 1} = {step.format(v=f'v{n}', n=n)}\n" for n in range(count))
    return op(f"fn g(v0, c) {{\n{lines}v{count}\n}}\n{HEAD} {{ {body} }}")


@pytest.mark.sampled(2)
@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("step", STEPS)
def test_the_work_is_not_exponential(monkeypatch, step, use):
    work, most = [], []

    def counted(function):
        def call(*args, **kwargs):
            work.append(1)
            assert not most or len(work) < most[0]
            return function(*args, **kwargs)

        return call

    monkeypatch.setattr(rewrite, "walk", counted(rewrite.walk))
    monkeypatch.setattr(Expressions, "_node", counted(Expressions._node))
    inputs = normal(30), normal(9), np.arange(9)
    for count in (5, 20):
        f = chain(step, count, use)
        work.clear()
        found = [f.on(name).vjp(*inputs)[1](1.0)["x"] for name in ("cpu", "reference")]
        close(*found)
        most.append(16 * len(work))


def plain(v, c):
    """The second of `STEPS`, eight times, and its slope."""
    slope = np.ones_like(c)
    for n in range(8):
        v, slope = np.where(c > n / 20, v / 2, v + 1), np.where(c > n / 20, slope / 2, slope)
    return v, slope


def test_a_read_fails_only_where_a_path_needs_it(on):
    f = on(chain(STEPS[1], 8, "y[i] = where(c[i] > -1, g(x[ids[i]], c[i]), 7)"))
    x, c = normal(19), np.linspace(-2, 1, 37)
    ids, taken = np.where(c > -1, np.arange(37) % 19, 10**12), c > -1
    value, slope = plain(x[ids % 19], c)
    y, pull = f.vjp(x, c, ids)
    close(y, np.where(taken, value, 7))
    close(pull(1.0)["x"], np.bincount(ids[taken], slope[taken]))
    ids[30] = -3
    for g, more in ((f, ()), (f.grad("x"), (y,))):
        with pytest.raises(es.BoundsError, match="index -3 is out of range for axis 0 of `x`"):
            g(x, c, ids, *more)


@pytest.mark.parametrize("rows", ["y[i] = {}", "y = sum[i in 0..ids[M - 1]]({})"])
def test_a_reduction_fails_only_where_a_path_needs_it(on, rows):
    body = rows.format("where(c[i] > -1, g(sum[k < 12](x[ids[i] + k]), c[i]), 0)")
    f, x, c = on(chain(STEPS[1], 8, body)), normal(49), np.linspace(-2, 1, 37)
    ids = np.where(c > -1, np.arange(1, 38), 2**45)
    expected = np.where(c > -1, plain(np.convolve(x, np.ones(12), "valid")[1:], c)[0], 0)
    close(f(x, c, ids), expected.sum() if "y =" in rows else expected)
    ids[30] = 38
    with pytest.raises(es.BoundsError, match="index 49 is out of range"):
        f(x, c, ids)


@pytest.mark.parametrize("step", STEPS)
def test_a_reduction_runs_once_however_many_paths_need_it(step):
    def reads(count):
        f = chain(step, count, "y[i] = where(c[i] > 0, g(sum[k in 0..ids[i]](x[k]), c[i]), 0)")
        text = f.lower(normal(9), normal(3), np.arange(3)).text("ir")
        return text.count("x["), text.count("assert")

    assert reads(8) == reads(0) == (1, 1)
