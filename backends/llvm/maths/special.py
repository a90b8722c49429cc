"""The error function with its relatives, and the derivatives of `lgamma`."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from einsmith.backends.llvm.maths import coefficients
from einsmith.backends.llvm.maths.exponential import exp_parts, scaled
from einsmith.backends.llvm.maths.floats import (
    fit,
    fitted,
    layout,
    libm,
    polynomial,
    rounded_and_rest,
    with_sign,
)
from einsmith.frontend.ir import special
from einsmith.frontend.ir.build import apply, bitcast, cast, minimum, select, where
from einsmith.frontend.ir.dtypes import F32, F64, DType
from einsmith.frontend.ir.nodes import Const, Expr, const
from einsmith.lowering.loop_ir.loops import lazy_select


def _erf_near(square: float) -> float:
    return math.erf(math.sqrt(square)) / math.sqrt(square) - 1


def _erf_far(shifted: float) -> float:
    return math.log(math.erfc(shifted + 1))


def erf(x: Expr) -> Expr:
    if x.dtype is F64:
        return libm("erf", x)
    size = minimum(apply("abs", x), 4)
    near = size * polynomial(x * x, fit(_erf_near, 0, 1, 6)) + size
    far = 1 - apply("exp", polynomial(size - 1, fit(_erf_far, 0, 3, 8)))
    return with_sign(select(size < 1, near, far), x)


def erfc(x: Expr) -> Expr:
    size = apply("abs", x)
    # `exp` would magnify the rounding of the square, but half of the digits square exactly.
    word, digits, _ = layout(x.dtype)
    head = bitcast(bitcast(size, word) & -(1 << digits // 2 + 1), x.dtype)
    p, n = exp_parts(-(head * head), (head - size) * (head + size))
    t = size / (size + 3)
    factor = (t * fitted(t, coefficients.ERFC) + 1) / (size * 2 + 1)
    value = (factor * p + factor) * scaled(const(1, x.dtype), n)
    value = select(size > (9.3 if x.dtype is F32 else 26.6), const(0, x.dtype), value)
    return select(x < 0, 2 - value, value)


def erfinv(x: Expr) -> Expr:
    """In `w` the function is smooth, and far out it is close to `sqrt(w)`."""
    w = -apply("log", (1 - x) * (1 + x))
    tail = where(w < math.inf, fitted(apply("sqrt", w), coefficients.ERFINV_TAIL), math.inf)
    return lazy_select(w > 6.25, w > 6.25, tail, fitted(w, coefficients.ERFINV)) * x


def _series_lengths(dtype: DType) -> tuple[int, int]:
    """For a result in `dtype`: the steps of the recurrence, and the terms of the series after."""
    return (4, 4) if dtype is F32 else (special.SHIFT, len(special.BERNOULLI))


def _positive_digamma(x: Expr) -> Expr:
    """`digamma(x) - digamma(root)`, as terms that all have the sign of `x - root`.

    So nothing cancels, even at the root. Both sides take `shift` steps of the recurrence
    `digamma(x) = digamma(x + 1) - 1 / x`, and then the series `log(y) - series(1 / y)`.
    """
    (shift, terms), root = _series_lengths(x.dtype), float(special.DIGAMMA_ROOT)
    high, low = rounded_and_rest(special.DIGAMMA_ROOT, x.dtype)
    # Beyond this only the logarithm changes, and the polynomials would overflow.
    z = minimum(x, 2.0 ** (layout(x.dtype)[1] + 6))

    # The steps add up to (z - root) * sum(1 / ((z + k) * (root + k))), over one denominator.
    algebra, poles = np.polynomial.polynomial, -np.arange(shift)
    above = sum(algebra.polyfromroots(np.delete(poles, k)) / (root + k) for k in range(shift))
    below = z * polynomial(z, algebra.polyfromroots(poles[1:]).tolist())
    steps = polynomial(z, np.asarray(above).tolist()) / below

    # The series differ by a multiple of 1 / (root + shift) - 1 / (z + shift).
    series = [0, 0.5]
    for k, bernoulli in enumerate(special.BERNOULLI[:terms], 1):
        series += [bernoulli / (2 * k), 0]
    at_root, inverse = 1 / (root + shift), 1 / (z + shift)
    quotient = algebra.polydiv(series, [-at_root, 1])[0] * at_root
    rest = inverse * polynomial(inverse, quotient.tolist()) + steps
    return (z - high - low) * rest + apply("log1p", (x - high - low) * at_root)


def _positive_polygamma(order: int, x: Expr, precision: DType) -> Expr:
    shift, terms = _series_lengths(precision)

    def power(base: Expr, exponent: int) -> Expr:
        half = power(base * base, exponent // 2) if exponent > 1 else const(1, base.dtype)
        return half * base if exponent % 2 else half

    inverse = 1 / (x + shift)
    series = polynomial(inverse * inverse, special.zeta_series(order)[:terms])
    scale: float = (-1) ** (order + 1) * float(math.factorial(order))
    # The whole power would underflow a little before the result does.
    rest = ((series * inverse + 0.5) * inverse + 1 / order) * scale
    total = power(inverse, order - 1) * (rest * inverse)
    for k in reversed(range(shift)):
        total = total + power(1 / (x + k), order + 1) * scale
    return total


def _reflected(order: int, x: Expr, mirrored: Expr) -> Expr:
    """The polygamma function of a negative `x`, from its value at `1 - x`."""
    fraction = x - apply("round", x)
    # As a sine, the cosine is exactly zero at a half.
    cosine = apply("sin", (0.5 - apply("abs", fraction)) * math.pi)
    cotangent = cosine / apply("sin", fraction * math.pi)
    even = polynomial(cotangent * cotangent, special.cotangent_derivative(order))
    if order % 2:
        return -mirrored - even
    # The two sides of a pole have opposite signs.
    return where(fraction.differs(0), mirrored - even * cotangent, math.nan)


def _on_both_sides(order: int, x: Expr, positive: Callable[[Expr], Expr], value: Expr) -> Expr:
    """`value` unless `x` is negative. The reflection cancels near its roots, so it takes `f64`."""
    wide = cast(x, F64)
    reflected = cast(_reflected(order, wide, positive(1 - wide)), x.dtype)
    return lazy_select(x < 0, x < 0, reflected, value)


def digamma(x: Expr) -> Expr:
    return _on_both_sides(0, x, _positive_digamma, _positive_digamma(x))


def polygamma(order: Expr, x: Expr) -> Expr:
    assert isinstance(order, Const), order
    n = int(order.value)
    # The powers multiply the error of a reciprocal by the order, which `f64` has room for.
    value = cast(_positive_polygamma(n, cast(x, F64), x.dtype), x.dtype)
    return _on_both_sides(n, x, lambda z: _positive_polygamma(n, z, F64), value)
