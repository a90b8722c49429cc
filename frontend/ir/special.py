"""The special functions that NumPy lacks, in `f64`, and the series that define them."""

from __future__ import annotations

import math
from fractions import Fraction
from typing import Any

import numpy as np
from numpy.polynomial import polynomial
from numpy.typing import NDArray

BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6)
"""B(2), B(4) and so on, for asymptotic series that are accurate to an ulp from `SHIFT` on."""
SHIFT = 10
DIGAMMA_ROOT = Fraction("1.46163214496836234126265954232572132846819620400644635")


def lgamma(x: float) -> float:
    pole = x <= 0 and (math.isinf(x) or x == math.floor(x))
    return math.inf if pole or x > 2.5e305 else math.lgamma(x)


def erfinv(x: float) -> float:
    size = abs(float(x))
    if not 0 < size < 1:
        return x if size == 0 else x * math.inf if size == 1 else math.nan
    # Newton's method, from a start that is within a fifth of the root.
    y = math.sqrt(-math.log1p(-size * size) * math.pi / 4)
    for _ in range(6):
        slope = 2 / math.sqrt(math.pi) * math.exp(-y * y)
        if size < 0.5:
            y += (size - math.erf(y)) / slope
        else:
            # The tail falls too fast for a tangent to follow, but its logarithm does not.
            y += math.log(math.erfc(y) / (1 - size)) * math.erfc(y) / slope
    return math.copysign(y, x)


def zeta_series(order: int) -> list[float]:
    """The `c` in the Euler-Maclaurin formula for the sum of `(y + k) ** -(order + 1)` over `k`.

    The sum is `y ** -order * (1 / order + 1 / (2 * y) + c[0] / y**2 + c[1] / y**4 + ...)`.
    """
    return [
        bernoulli * math.comb(order + 2 * k - 1, order) / (2 * k)
        for k, bernoulli in enumerate(BERNOULLI, 1)
    ]


def cotangent_derivative(order: int) -> list[float]:
    """A derivative of `pi * cot(pi * x)`, as a polynomial in the square of that cotangent.

    For an even order, the polynomial is to be multiplied by the cotangent once more.
    """
    terms: NDArray[Any] = np.array([0, math.pi])
    for _ in range(order):
        terms = polynomial.polymul(polynomial.polyder(terms), [-math.pi, 0, -math.pi])
    return [float(c) for c in terms[1 - order % 2 :: 2]]


def _positive_digamma(x: NDArray[Any]) -> NDArray[Any]:
    """Term by term less its value at the root, so that the large terms do not cancel there."""
    root = float(DIGAMMA_ROOT)
    gap = x - root - float(DIGAMMA_ROOT - Fraction(root))
    here, there = (
        (polynomial.polyval(y**-2, zeta_series(0)) / y + 0.5) / y for y in (x + SHIFT, root + SHIFT)
    )
    # Adding the first step's 0 would lose the sign of a zero, and so that of the pole.
    steps = sum(gap / (x + k if k else x) / (root + k) for k in reversed(range(SHIFT)))
    return np.where(x == np.inf, x, there - here + np.log1p(gap / (root + SHIFT)) + steps)


def _positive_polygamma(order: int, x: NDArray[Any]) -> NDArray[Any]:
    y = x + SHIFT
    series = (polynomial.polyval(y**-2, zeta_series(order)) / y + 0.5) / y + 1 / order
    steps = sum((x + k if k else x) ** -(order + 1) for k in reversed(range(SHIFT)))
    scale = (-1) ** (order + 1) * float(math.factorial(order))
    return np.asarray((series * y**-order + steps) * scale)


def polygamma(order: int, x: NDArray[Any]) -> NDArray[Any]:
    """A derivative of `digamma`, which is order 0.

    A recurrence takes the argument up to where the asymptotic series holds. A negative one is first
    reflected to `1 - x`.
    """
    x = x.astype(np.float64)
    z = np.where(x < 0, 1 - x, x)
    value = _positive_polygamma(order, z) if order else _positive_digamma(z)

    fraction = x - np.round(x)
    cotangent = np.sin(np.pi * (0.5 - abs(fraction))) / np.sin(np.pi * fraction)
    # Unlike `polyval`, this starts from no product of zero and infinity at a pole.
    *lower, highest = cotangent_derivative(order)
    total = np.full_like(x, highest)
    for coefficient in reversed(lower):
        total = total * cotangent**2 + coefficient
    if order % 2:
        return np.where(x < 0, -value - total, value)
    return np.where(x < 0, np.where(fraction == 0, np.nan, value - total * cotangent), value)
