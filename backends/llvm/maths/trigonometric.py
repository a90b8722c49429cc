"""The trigonometric functions and their inverses."""

from __future__ import annotations

import math

from einsmith.backends.llvm.maths import coefficients
from einsmith.backends.llvm.maths.floats import (
    PI,
    Fits,
    fitted,
    layout,
    libm,
    nearest,
    pieces,
    polynomial,
    rounded_and_rest,
    with_sign,
)
from einsmith.frontend.ir.build import apply, bitcast, cast, select, where
from einsmith.frontend.ir.dtypes import F32, F64, U32
from einsmith.frontend.ir.nodes import Expr, const
from einsmith.lowering.loop_ir.loops import lazy_select

_MAX_ANGLE = 2.0**20
"""Beyond this, the pieces of pi in `_reduced` no longer reduce an angle exactly."""


def _reduced(x: Expr) -> tuple[Expr, Expr]:
    """`(r, n)` such that `x = r + n * pi / 2`, with `r` at most `pi / 4` in size."""
    r = wide = cast(x, F64)
    n, bits = nearest(wide, 2 / math.pi)
    for piece in pieces(PI / 2, 33, 2 if x.dtype is F32 else 3):
        r = n * -piece + r
    return cast(r, x.dtype), cast(bits, U32)


def _unless_huge(value: Expr, x: Expr, slow: Expr) -> Expr:
    is_huge = apply("abs", x) > _MAX_ANGLE
    return lazy_select(is_huge, is_huge, slow, value)


def _sine(x: Expr, quarter_turns: int) -> Expr:
    (r, n), terms = _reduced(x), 5 if x.dtype is F32 else 9
    odd = polynomial(r * r, [(-1) ** k / math.factorial(2 * k + 1) for k in range(1, terms)])
    even = polynomial(r * r, [(-1) ** k / math.factorial(2 * k) for k in range(terms + 1)])
    quadrant = n + quarter_turns
    size = select((quadrant & 1).equals(0), r * r * r * odd + r, even)
    return select((quadrant & 2).equals(0), size, -size)


def sin(x: Expr) -> Expr:
    # The series turns -0 into 0.
    return _unless_huge(select(x.equals(0), x, _sine(x, 0)), x, libm("sin", x))


def cos(x: Expr) -> Expr:
    return _unless_huge(_sine(x, 1), x, libm("cos", x))


def _odd(x: Expr, square: Expr, fits: Fits) -> Expr:
    """An odd function whose slope at zero is 1."""
    return x * (square * fitted(square, fits)) + x


def tan(x: Expr) -> Expr:
    r, n = _reduced(x)
    near = _odd(r, r * r, coefficients.TAN)
    value = select((n & 1).equals(0), near, -1 / near)
    return _unless_huge(value, x, libm("sin", x) / libm("cos", x))


def _turned(angle: Expr, quarter_turns: Expr) -> Expr:
    """`angle + quarter_turns * pi / 2`, for up to two turns."""
    high, low = rounded_and_rest(PI / 2, angle.dtype)
    return quarter_turns * high + (quarter_turns * low + angle)


def _arcsine_parts(x: Expr) -> tuple[Expr, Expr]:
    """Whether `abs(x)` is above a half, and `acos(abs(x))` if so, or else `asin(abs(x))`."""
    size = apply("abs", x)
    is_steep = size > 0.5
    # Near 1 the slope has no bound, so use acos(x) = 2 * asin(sqrt((1 - x) / 2)).
    square = select(is_steep, size * -0.5 + 0.5, x * x)
    first = select(is_steep, apply("sqrt", square) * 2, size)
    return is_steep, _odd(first, square, coefficients.ASIN)


def asin(x: Expr) -> Expr:
    is_steep, angle = _arcsine_parts(x)
    return with_sign(select(is_steep, _turned(-angle, const(1, x.dtype)), angle), x)


def acos(x: Expr) -> Expr:
    is_steep, angle = _arcsine_parts(x)
    signed = with_sign(angle, x)
    turns = where(is_steep, where(x < 0, const(2, x.dtype)), 1)
    return _turned(select(is_steep, signed, -signed), turns)


def atan(x: Expr) -> Expr:
    size = apply("abs", x)
    slope = select(size > 1, 1 / size, size)
    angle = _odd(slope, slope * slope, coefficients.ATAN)
    return with_sign(select(size > 1, _turned(-angle, const(1, x.dtype)), angle), x)


def atan2(y: Expr, x: Expr) -> Expr:
    rise, run = apply("abs", y), apply("abs", x)
    is_steep = rise > run
    slope = select(is_steep, run, rise) / select(is_steep, rise, run)
    # Two zeros or two infinities have an angle, though they have no quotient.
    diagonal = where(run > 0, const(math.pi / 4, x.dtype))
    angle = select(rise.equals(run), diagonal, _odd(slope, slope * slope, coefficients.ATAN))
    # The sign bit decides, since -0 lies on the left.
    word = layout(x.dtype)[0]
    is_left = (bitcast(x, word) >> word.bits - 1).equals(1)
    turns = select(is_steep, const(1, x.dtype), where(is_left, const(2, x.dtype)))
    return with_sign(_turned(select(is_steep ^ is_left, -angle, angle), turns), y)
