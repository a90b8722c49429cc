"""The inline functions and conversions of the CPU backend."""

import dataclasses

import numpy as np
import pytest
from ml_dtypes import bfloat16
from scipy import special
from support import close, elementwise, op, same

from einsmith.backends.cpu import backend

FUNCTIONS = {
    "exp": (np.exp, 1.5),
    "expm1": (np.expm1, 2.5),
    "log": (np.log, 1.5),
    "log1p": (np.log1p, 2),
    "sin": (np.sin, 2.5),
    "cos": (np.cos, 2.5),
    "tanh": (np.tanh, 3),
    "sigmoid": (lambda x: 1 / (1 + np.exp(-x)), 3),
    "erf": (lambda x: special.erf(x.astype(float)), 3),
}
"""With the bound on the error, in units in the last place, that docs/numbers.md states."""


def samples(dtype):
    rng, limits = np.random.default_rng(0), np.finfo(dtype)
    anywhere = np.frombuffer(rng.bytes(400_000), dtype)
    spans = [rng.uniform(-top, top, 100_000) for top in (1, 5, 90, 720, 2e6)]
    edges = [
        0,
        np.inf,
        -np.inf,
        np.nan,
        1,
        -1,
        limits.max,
        -limits.max,
        limits.tiny,
        np.pi,
        np.pi / 2,
    ]
    x = np.concatenate([anywhere, np.concatenate([*spans, edges]).astype(dtype)])
    return x[~((abs(x) < limits.tiny) & (x != 0))]


@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_error_in_ulps(name, dtype):
    if dtype is np.float64 and np.finfo(np.longdouble).eps == np.finfo(dtype).eps:
        pytest.skip("no wider float to compare with")
    function, bound = FUNCTIONS[name]
    with np.errstate(all="ignore"):
        x = samples(dtype)
        found, exact = elementwise(f"{name}(x)")(x), function(x.astype(np.longdouble))
        rounded, tiny = exact.astype(dtype), np.finfo(dtype).tiny
        finite = np.isfinite(rounded)
        same(found[~finite], rounded[~finite])
        subnormal = abs(exact) < tiny
        assert (abs(found[subnormal]) <= tiny).all()
        errors = abs(found - exact) / np.spacing(abs(rounded))
    assert errors[finite & ~subnormal].max() <= bound


def test_values_that_should_be_exact():
    for name, x, y in [
        ("exp", 0, 1),
        ("log", 1, 0),
        ("cos", 0, 1),
        ("tanh", 50, 1),
        ("erf", -9, -1),
        ("sigmoid", 0, 0.5),
    ]:
        assert elementwise(f"{name}(x)")(np.float32([x])) == y


@pytest.mark.parametrize("native", [True, False])
@pytest.mark.parametrize(("name", "dtype"), [("f16", np.float16), ("bf16", bfloat16)])
def test_every_short_float_converts_both_ways(monkeypatch, name, dtype, native):
    host = dataclasses.replace(backend.host(), native_f16=native and backend.host().native_f16)
    monkeypatch.setattr(backend, "host", lambda: host)
    with np.errstate(all="ignore"):
        short = np.arange(1 << 16, dtype=np.uint16).view(dtype)
        same(elementwise("f32(x)")(short), short.astype(np.float32))
        ordered = np.unique(short.astype(float))
        middles = ((ordered[1:] + ordered[:-1]) / 2).astype(np.float32)
        x = np.concatenate(
            [middles, np.nextafter(middles, np.inf), np.float32([65520, 1e30, np.inf])]
        )
        x = x[~(abs(x) < np.finfo(np.float32).tiny)]
        same(elementwise(f"{name}(x)")(x).astype(np.float32), x.astype(dtype).astype(np.float32))


@pytest.mark.parametrize(("name", "unit"), [("f16", 2.0**-10), ("bf16", 2.0**-7)])
def test_a_double_is_rounded_once(on, name, unit):
    x = np.array([1 + unit / 2 + 2.0**-40, 1 + unit / 2, 1 + 1.5 * unit - 2.0**-40])
    same(on(elementwise(f"{name}(x)"))(x).astype(float), [1 + unit, 1, 1 + unit])


def test_the_callers_subnormals_are_left_alone():
    elementwise("x * 2")(np.ones(3))
    assert np.float32(1e-30) * np.float32(1e-10) > 0


def signs(array):
    """With NaN as positive, since its sign means nothing."""
    wide = array.astype(float)
    return np.signbit(wide) & ~np.isnan(wide)


KEEP_ZERO = ["sin", "log1p", "expm1", "tanh", "erf", "sqrt", "floor", "ceil", "round", "f16", "f64"]


@pytest.mark.parametrize("dtype", [np.float16, bfloat16, np.float32, np.float64])
@pytest.mark.pitfall
def test_functions_keep_the_sign_of_zero(on, dtype):
    values = [f"{name}(x[i])" for name in KEEP_ZERO]
    values += ["bf16(x[i])", "x[i] ** 3", "x[i] ** (x[i] + 1)", "1 / rsqrt(x[i])", "-(-2 * x[i])"]
    names = [f"y{n}" for n in range(len(values))]
    body = "\n".join(f"{name}[i] = {value}" for name, value in zip(names, values))
    x = np.array([-0.0, 0.0] * 10, dtype)
    found = on(op(f"op f(x: T[N]) -> ({', '.join(names)}) {{ {body} }}"))(x)
    assert [v for v, y in zip(values, found) if (signs(y) != signs(x)).any() or y.any()] == []


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
@pytest.mark.parametrize("operator", ["//", "%", "**"])
def test_the_signs_of_zero_results(on, operator, dtype):
    values = [0.0, -0.0, 0.25, -0.25, 3.0, -3.0, np.inf, -np.inf]
    a, b = np.array([(x, y) for x in values for y in values]).T
    with np.errstate(all="ignore"):
        expected = eval(f"a {operator} b")
    found = on(elementwise(f"a {operator} b", "a b"))(a.astype(dtype), b.astype(dtype))
    close(found, expected)
    same(signs(found), signs(expected))


def test_a_negative_zero_as_the_other_side_of_a_choice(on):
    f = op("""
        op f(x: T[N, N]) -> (shifted, lower, again) {
            shifted[i < N] = x[0, i - 1] ?? -0.0
            lower[i, j] = where(j <= i, exp(x[i, j]), 0)
            again[i, j] = where(j <= i, lower[i, j], -0.0)
        }""")
    shifted, _, again = on(f)(np.ones((40, 40)))
    same(signs(shifted), np.arange(40) == 0)
    same(signs(again), np.tri(40) == 0)
