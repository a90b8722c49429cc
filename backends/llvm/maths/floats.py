"""What the expansions are built from: polynomials, split constants and the bits of a float."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from fractions import Fraction

import numpy as np

from einsmith.frontend.ir.build import bitcast
from einsmith.frontend.ir.dtypes import F32, U32, U64, DType
from einsmith.frontend.ir.nodes import Expr, const, node

PI = Fraction("3.14159265358979323846264338327950288419716939937510582097494")
LN2 = Fraction("0.69314718055994530941723212145817656807550013436025525412068")

Fits = Mapping[DType, tuple[float, Sequence[float]]]
"""For each type, a centre and the coefficients of a polynomial in the distance from it."""


def libm(name: str, *args: Expr) -> Expr:
    return node(f"libm.{name}", args, args[0].dtype)


def pieces(number: Fraction, digits: int, count: int) -> list[float]:
    """Floats that sum to `number`. All but the last are short, so their multiples are exact."""
    pieces = []
    for _ in range(count - 1):
        unit = Fraction(2) ** (math.frexp(number)[1] - digits)
        pieces.append(float(number // unit * unit))
        number -= Fraction(pieces[-1])
    return [*pieces, float(number)]


def rounded_and_rest(number: Fraction, dtype: DType) -> tuple[float, float]:
    """The nearest float to `number`, and what that lacks."""
    high = float(const(float(number), dtype).value)
    return high, float(number - Fraction(high))


@functools.cache
def fit(function: Callable[[float], float], low: float, high: float, degree: int) -> list[float]:
    """The polynomial through the Chebyshev points, which is close to the best one."""
    series = np.polynomial.Chebyshev.interpolate(np.vectorize(function), degree, [low, high])
    return [float(c) for c in series.convert(kind=np.polynomial.Polynomial).coef]


def polynomial(x: Expr, coefficients: Sequence[float]) -> Expr:
    total: Expr = const(coefficients[-1], x.dtype)
    for coefficient in reversed(coefficients[:-1]):
        total = total * x + coefficient
    return total


def fitted(x: Expr, fits: Fits) -> Expr:
    """A polynomial of `coefficients`, at `x`."""
    centre, coefficients = fits[x.dtype]
    return polynomial(x - centre, coefficients)


def layout(dtype: DType) -> tuple[DType, int, int]:
    """The type of the bits, the digits of the fraction and the bias of the exponent."""
    return (U32, 23, 127) if dtype is F32 else (U64, 52, 1023)


def nearest(x: Expr, factor: float) -> tuple[Expr, Expr]:
    """`x * factor` rounded, as a float, and as an integer in the low bits of a word."""
    word, digits, _ = layout(x.dtype)
    shifted = x * factor + 1.5 * 2.0**digits
    return shifted - 1.5 * 2.0**digits, bitcast(shifted, word)


def with_sign(size: Expr, x: Expr) -> Expr:
    word = layout(x.dtype)[0]
    return bitcast(bitcast(size, word) | (bitcast(x, word) & 1 << word.bits - 1), x.dtype)
