"""Each operator on complex numbers, as real arithmetic on their parts.

Differentiation is over by now, so a formula may scale and choose freely. None overflows or
underflows before its result does, and each keeps the sign of a zero that selects a side of a
branch cut.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

from einsmith.frontend.ir import build
from einsmith.frontend.ir.build import apply, is_constant, select
from einsmith.frontend.ir.dtypes import F32, I32, I64
from einsmith.frontend.ir.nodes import Expr, const


class Parts(NamedTuple):
    re: Expr
    im: Expr


def choose(condition: Expr, a: Parts, b: Parts) -> Parts:
    return Parts(select(condition, a.re, b.re), select(condition, a.im, b.im))


def _plus(a: Expr, b: Expr) -> Expr:
    """`a + b` for imaginary parts. Adding a real number makes `-0.0` positive, as in NumPy."""
    zero = const(0, a.dtype)
    return zero - -b if a is zero else zero - -a if b is zero else a + b


def _multiply(a: Parts, b: Parts) -> Parts:
    return Parts(a.re * b.re - a.im * b.im, a.re * b.im + a.im * b.re)


def _mul_no_nan(a: Parts, b: Parts) -> Parts:
    def term(x: Expr, y: Expr) -> Expr:
        return const(0, x.dtype) if is_constant(y, 0) else apply("mul_no_nan", x, y)

    return Parts(term(a.re, b.re) - term(a.im, b.im), term(a.re, b.im) + term(a.im, b.re))


def _divide(a: Parts, b: Parts) -> Parts:
    """Smith's method (1962), which divides through by the greater part of `b`."""
    swap = apply("abs", b.re) < apply("abs", b.im)
    major, minor = select(swap, b.im, b.re), select(swap, b.re, b.im)
    ratio = build.where(major.differs(0), minor / major)
    divisor = build.where(b.re.differs(0) | b.im.differs(0), major + minor * ratio)
    re = select(swap, a.re * ratio + a.im, a.re + a.im * ratio)
    im = select(swap, a.im * ratio - a.re, a.im - a.re * ratio)
    return Parts(re / divisor, im / divisor)


class _Scaled:
    """A number times a power of two that leaves room to square its parts."""

    def __init__(self, z: Parts) -> None:
        self._dtype = z.re.dtype
        limit, self.shift = (40, 88) if self._dtype is F32 else (320, 704)
        x, y = apply("abs", z.re), apply("abs", z.im)
        self.major, self.minor = select(x < y, y, x), select(x < y, x, y)
        self._large, self._small = self.major > 2.0**limit, self.major < 2.0**-limit
        self.is_infinite = x.equals(math.inf) | y.equals(math.inf)
        scale = self.power(-1)
        self.x, y = x * scale, y * scale
        self.square = self.x * self.x + y * y

    def by_range(self, large: float, small: float, otherwise: float) -> Expr:
        a, b, c = (const(value, self._dtype) for value in (large, small, otherwise))
        return select(self._large, a, select(self._small, b, c))

    def power(self, exponent: float) -> Expr:
        """That power of the factor which undoes the scaling."""
        return self.by_range(2.0 ** (self.shift * exponent), 2.0 ** (-self.shift * exponent), 1)

    def or_infinity(self, value: Expr) -> Expr:
        """An infinite part makes the magnitude infinite, even beside a NaN."""
        return build.where(~self.is_infinite, value, math.inf)


def magnitude(z: Parts) -> Expr:
    scaled = _Scaled(z)
    return scaled.or_infinity(apply("sqrt", scaled.square) * scaled.power(1))


def _sqrt(z: Parts) -> Parts:
    """Kahan's formula (1987). The greater part of the root comes from a sum that cannot cancel."""
    scaled, zero = _Scaled(z), const(0, z.re.dtype)
    half = (scaled.x + apply("sqrt", scaled.square)) * 0.5
    major = scaled.or_infinity(apply("sqrt", half) * scaled.power(0.5))
    # At zero, and where the imaginary part is infinite, the quotient would be NaN.
    height = apply("abs", z.im)
    minor = select(major.equals(0) | height.equals(math.inf), height, height / (major * 2))
    re, im = select(z.re < zero, minor, major), select(z.re < zero, major, minor)
    is_below = build.bitcast(z.im, I32 if z.im.dtype is F32 else I64) < 0
    return Parts(re, select(is_below, -im, im))


def _log(z: Parts) -> Parts:
    scaled = _Scaled(z)
    major, minor, shift = scaled.major, scaled.minor, scaled.shift * math.log(2)
    # Near the unit circle, the square has lost the digits by which it differs from 1.
    near = apply("log1p", (major - 1) * (major + 1) + minor * minor) * 0.5
    far = apply("log", scaled.square) * 0.5 + scaled.by_range(shift, -shift, 0)
    re = select((major > 0.5) & (major < 2), near, far)
    return Parts(scaled.or_infinity(re), apply("atan2", z.im, z.re))


def _exp(z: Parts) -> Parts:
    # A sine or a cosine may bring back into range what the exponential alone would overflow.
    large = z.re > (80 if z.re.dtype is F32 else 700)
    first = apply("exp", select(large, z.re * 0.5, z.re))
    second = build.where(large, first, 1)
    # Whatever its angle, a number without magnitude is zero.
    angle = build.where(z.re.differs(-math.inf) | (apply("abs", z.im) < math.inf), z.im)
    re, im = (first * apply(op, angle) * second for op in ("cos", "sin"))
    return Parts(re, select(angle.equals(0), angle, im))


def _power(z: Parts, w: Parts) -> Parts:
    zero, one = const(0, z.re.dtype), const(1, z.re.dtype)
    logarithm = _log(z)
    if w.im is zero:
        general = _exp(Parts(logarithm.re * w.re, logarithm.im * w.re))
    else:
        general = _exp(_multiply(logarithm, w))
    of_zero = build.where(w.re > 0, zero, math.nan)
    result = choose(z.re.equals(0) & z.im.equals(0), Parts(of_zero, of_zero), general)
    return choose(w.re.equals(0) & w.im.equals(0), Parts(one, zero), result)


FORMULAS: dict[str, Callable[..., Parts | Expr]] = {
    "add": lambda a, b: Parts(a.re + b.re, _plus(a.im, b.im)),
    "sub": lambda a, b: Parts(a.re - b.re, a.im - b.im),
    "mul": _multiply,
    "mul_no_nan": _mul_no_nan,
    "div": _divide,
    "neg": lambda z: Parts(-z.re, -z.im),
    "pow": _power,
    "exp": _exp,
    "log": _log,
    "sqrt": _sqrt,
    "complex": Parts,
    "real": lambda z: z.re,
    "imag": lambda z: z.im,
    "conj": lambda z: Parts(z.re, -z.im),
    "abs": magnitude,
    "eq": lambda a, b: a.re.equals(b.re) & a.im.equals(b.im),
    "ne": lambda a, b: a.re.differs(b.re) | a.im.differs(b.im),
    "select": choose,
}
"""By operator. Each takes `Parts` for a complex operand, and gives them for a complex result."""
