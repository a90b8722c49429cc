"""Complex numbers in the language, against NumPy."""

import pickle

import numpy as np
import pytest

import einsmith as es


def draw(*shape, dtype="c16", seed=0):
    parts = np.random.default_rng([seed, *shape]).standard_normal((2, *shape))
    return np.asarray(parts[0] + 1j * parts[1], dtype)


def op_of(body, signature="z: T[N], w: T[N], x: R[N]", outputs="y"):
    return es.compile(f"op f({signature}) -> {outputs} {{\n{body}\n}}").f


def close(found, wanted, dtype=None):
    """To a few roundings of the largest element, as a part may cancel."""
    assert found.shape == np.shape(wanted) and found.dtype == (dtype or wanted.dtype)
    tolerance = 40 * np.finfo(found.dtype).eps * np.abs(wanted).max()
    np.testing.assert_allclose(found, wanted, rtol=0, atol=tolerance)


FORMULAS = {
    "z[i] * w[i] - x[i] / (z[i] + 2)": lambda z, w, x: z * w - x / (z + 2),
    "exp(z[i]) * conj(w[i]) + log(-w[i])": lambda z, w, x: np.exp(z) * w.conj() + np.log(-w),
    "sqrt(z[i]) + rsqrt(w[i])": lambda z, w, x: np.sqrt(z) + 1 / np.sqrt(w),
    "abs(z[i]) + angle(w[i]) * imag(z[i])": lambda z, w, x: abs(z) + np.angle(w) * z.imag,
    "complex(x[i], real(z[i])) * complex(0, pi)": lambda z, w, x: (x + 1j * z.real) * np.pi * 1j,
    "z[i] ** 5 + w[i] ** -2 + z[i] ** 0.5": lambda z, w, x: z**5 + w**-2 + z**0.5,
    "z[i] ** w[i] + 2 ** z[i] + w[i] ** x[i]": lambda z, w, x: z**w + 2**z + w**x,
    "where(x[i] > 0, z[i], x[i]) + (w[i - 1] ?? 1)": lambda z, w, x: (
        np.where(x > 0, z, x) + np.insert(w[:-1], 0, 1)
    ),
    "z[i] / sum(w[j] * x[j]) + mean(z[j])": lambda z, w, x: z / (w * x).sum() + z.mean(),
    "z[i] * prod(w[j])": lambda z, w, x: z * w.prod(),
}


def arguments(dtype, size=19):
    z, w = draw(size, dtype=dtype), draw(size, dtype=dtype, seed=1)
    return z, w, draw(size, dtype=dtype, seed=2).real.copy()


@pytest.mark.parametrize("formula", FORMULAS)
def test_arithmetic_agrees_with_numpy(on, formula):
    given = arguments("c8" if len(formula) % 2 else "c16")
    close(on(op_of(f"y[i] = {formula}"))(*given), FORMULAS[formula](*given))


@pytest.mark.parametrize("formula", FORMULAS)
def test_gradients_of_two_orders_fit_finite_differences(formula):
    op = op_of(f"y[i] = {formula}")
    es.check_grads(op.on("reference"), *arguments("c16", 5), order=2)
    z, w, x = arguments("c16", 5)
    (y, pull), (_, wanted) = op.vjp(z, w, x), op.on("reference").vjp(z, w, x)
    for name, gradient in pull(y).items():
        np.testing.assert_allclose(gradient, wanted(y)[name], rtol=1e-11, atol=1e-11)
