"""Factors move out of sums, unless that would undo the program's own scaling."""

import numpy as np
import pytest
from support import gradients, op

HUGE = np.linspace(1e30, 2e30, 40, dtype=np.float32)
SCALED = HUGE.astype(np.float64) / 1e30


@pytest.mark.parametrize(
    ("term", "expected"),
    [
        ("(x[i] / s) ** 2", SCALED**2),
        ("(x[i] * r) * (x[i] * r)", SCALED**2),
        ("r * x[i] * x[i]", 1e30 * SCALED**2),
        ("x[i] * (x[i] / s)", 1e30 * SCALED**2),
        ("s * (r * x[i])", 1e30 * SCALED),
    ],
)
def test_a_scaled_sum_does_not_overflow(on, term, expected):
    f = on(op(f"op f(x: T[N], s: T[], r: T[]) -> y {{ y = sum({term}) }}"))
    np.testing.assert_allclose(f(HUGE, np.float32(1e30), np.float32(1e-30)), expected.sum(), 1e-5)


def test_the_gradient_of_a_scaled_sum_does_not_overflow(on):
    f = on(op("op f(x: T[N], r: T[]) -> y { y = sum((x[i] * r) ** 2) }"))
    by_r = gradients(f, HUGE, np.float32(1e-30))["r"]
    np.testing.assert_allclose(by_r, 2e30 * (SCALED**2).sum(), 1e-5)
