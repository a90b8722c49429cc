"""Elementary functions as polynomials and bit operations, so that they run on whole vectors.

Each function here takes expressions and gives an expression of simpler operators, which is emitted
in place of the original. Operators named `libm.*` call the C library for each lane.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from fractions import Fraction

import numpy as np

from einsmith.frontend.ir import semantics
from einsmith.frontend.ir.build import apply, bitcast, cast, minimum, select, where
from einsmith.frontend.ir.dtypes import F32, F64, I32, U32, U64, DType
from einsmith.frontend.ir.nodes import Expr, const, node
from einsmith.lowering.loop_ir.loops import lazy_select

LIBM = ("sin", "cos", "erf", "lgamma", "pow", "fmod")

_PI = Fraction("3.14159265358979323846264338327950288419716939937510582097494")
_LN2 = Fraction("0.69314718055994530941723212145817656807550013436025525412068")
_MAX_ANGLE = 2.0**20
"""Beyond this, the pieces of pi in `_sine` no longer reduce an angle exactly."""


def _libm(name: str, *args: Expr) -> Expr:
    return node(f"libm.{name}", args, args[0].dtype)


def _pieces(number: Fraction, digits: int, count: int) -> list[float]:
    """Floats that sum to `number`. All but the last are short, so their multiples are exact."""
    pieces = []
    for _ in range(count - 1):
        unit = Fraction(2) ** (math.frexp(number)[1] - digits)
        pieces.append(float(number // unit * unit))
        number -= Fraction(pieces[-1])
    return [*pieces, float(number)]


@functools.cache
def _fit(function: Callable[[float], float], low: float, high: float, degree: int) -> list[float]:
    """The polynomial through the Chebyshev points, which is close to the best one."""
    series = np.polynomial.Chebyshev.interpolate(np.vectorize(function), degree, [low, high])
    return [float(c) for c in series.convert(kind=np.polynomial.Polynomial).coef]


def _polynomial(x: Expr, coefficients: Sequence[float]) -> Expr:
    total: Expr = const(coefficients[-1], x.dtype)
    for coefficient in reversed(coefficients[:-1]):
        total = total * x + coefficient
    return total


def _format(dtype: DType) -> tuple[DType, int, int]:
    """The type of the bits, the digits of the fraction and the bias of the exponent."""
    return (U32, 23, 127) if dtype is F32 else (U64, 52, 1023)


def _nearest(x: Expr, factor: float) -> tuple[Expr, Expr]:
    """`x * factor` rounded, as a float, and as an integer in the low bits of a word."""
    word, digits, _ = _format(x.dtype)
    shifted = x * factor + 1.5 * 2.0**digits
    return shifted - 1.5 * 2.0**digits, bitcast(shifted, word)


def _with_sign(size: Expr, x: Expr) -> Expr:
    word = _format(x.dtype)[0]
    return bitcast(bitcast(size, word) | (bitcast(x, word) & 1 << word.bits - 1), x.dtype)


def _exp_rest(r: float) -> float:
    return sum(r**k / math.factorial(k + 2) for k in range(20))


def _exp_parts(x: Expr) -> tuple[Expr, Expr]:
    """`(p, n)` such that `exp(x) = (1 + p) * 2**n`, with `n` shifted to the exponent's place."""
    n, bits = _nearest(x, 1 / math.log(2))
    high, low = _pieces(_LN2, 12 if x.dtype is F32 else 32, 2)
    r = n * -low + (n * -high + x)
    taylor = [1 / math.factorial(k) for k in range(2, 14)]
    rest = _polynomial(r, _fit(_exp_rest, -0.35, 0.35, 4) if x.dtype is F32 else taylor)
    return r * r * rest + r, bits << _format(x.dtype)[1]


def _exp(x: Expr) -> Expr:
    p, n = _exp_parts(x)
    low, high = (-87.33654, 88.72283) if x.dtype is F32 else (-708.3964185322641, 709.782712893384)
    value = where(x >= low, bitcast(bitcast(p + 1, n.dtype) + n, x.dtype))
    return select(x <= high, value, x + math.inf)


def _expm1(x: Expr) -> Expr:
    # Half the power of two, which is finite wherever the result is.
    p, n = _exp_parts(
        minimum(apply("maximum", x, const(-80, x.dtype)), 89 if x.dtype is F32 else 710)
    )
    half = bitcast(bitcast(const(0.5, x.dtype), n.dtype) + n, x.dtype)
    return select(apply("abs", x) < 0.34, select(x.equals(0), x, p), (half * p + (half - 0.5)) * 2)


def _tanh(x: Expr) -> Expr:
    p, n = _exp_parts(minimum(apply("abs", x), 20) * 2)
    power = bitcast(bitcast(const(1, x.dtype), n.dtype) + n, x.dtype)
    grown = power * p + (power - 1)
    return _with_sign(grown / (grown + 2), x)


def _sigmoid(x: Expr) -> Expr:
    small = apply("exp", -apply("abs", x))
    return where(x < 0, small, 1) / (small + 1)


def _log(x: Expr) -> Expr:
    word, digits, bias = _format(x.dtype)
    root, one = (bitcast(const(n, x.dtype), word) for n in (math.sqrt(0.5), 1))
    # Moved so that the fraction lies between the square roots of a half and of two.
    moved = bitcast(x, word) + (one - root)
    exponent = cast(cast(moved >> digits, I32) - bias, x.dtype)
    f = bitcast((moved & (1 << digits) - 1) + root, x.dtype) - 1
    s = f / (f + 2)
    series = _polynomial(s * s, [2 / (2 * k + 3) for k in range(4 if x.dtype is F32 else 10)])
    high, low = _pieces(_LN2, 12 if x.dtype is F32 else 32, 2)
    value = exponent * high + (f - (s * (f - s * s * series) + exponent * -low))
    edge = where(x >= 0, const(-math.inf, x.dtype), math.nan)
    return select(x >= 2.0 ** (1 - bias), select(x < math.inf, value, x), edge)


def _log1p(x: Expr) -> Expr:
    return _with_sign(_log_of_successor(x), x)


def _log_of_successor(x: Expr) -> Expr:
    """`log1p`, but for the sign of a zero."""
    u = x + 1
    lost = where((u > 0) & (u < math.inf), (x - (u - 1)) / u)
    return apply("log", u) + lost


def _logaddexp(a: Expr, b: Expr) -> Expr:
    gap = where(a.differs(b), apply("abs", a - b))
    return apply("maximum", a, b) + _log_of_successor(apply("exp", -gap))


def _sine(name: str, quarter_turns: int, x: Expr) -> Expr:
    r = wide = cast(x, F64)
    n, bits = _nearest(wide, 2 / math.pi)
    for piece in _pieces(_PI / 2, 33, 2 if x.dtype is F32 else 3):
        r = n * -piece + r
    r, terms = cast(r, x.dtype), 5 if x.dtype is F32 else 9
    odd = _polynomial(r * r, [(-1) ** k / math.factorial(2 * k + 1) for k in range(1, terms)])
    even = _polynomial(r * r, [(-1) ** k / math.factorial(2 * k) for k in range(terms + 1)])
    quadrant = cast(bits, U32) + quarter_turns
    size = select((quadrant & 1).equals(0), r * r * r * odd + r, even)
    value = select((quadrant & 2).equals(0), size, -size)
    if name == "sin":
        # The series turns -0 into 0.
        value = select(x.equals(0), x, value)
    is_huge = apply("abs", x) > _MAX_ANGLE
    return lazy_select(is_huge, is_huge, _libm(name, x), value)


def _erf_near(square: float) -> float:
    return math.erf(math.sqrt(square)) / math.sqrt(square) - 1


def _erf_far(shifted: float) -> float:
    return math.log(math.erfc(shifted + 1))


def _erf(x: Expr) -> Expr:
    if x.dtype is F64:
        return _libm("erf", x)
    size = minimum(apply("abs", x), 4)
    near = size * _polynomial(x * x, _fit(_erf_near, 0, 1, 6)) + size
    far = 1 - apply("exp", _polynomial(size - 1, _fit(_erf_far, 0, 3, 8)))
    return _with_sign(select(size < 1, near, far), x)


def _digamma(x: Expr) -> Expr:
    wide = cast(x, F64)
    z = select(wide < 0, 1 - wide, wide)
    inverse = 1 / (z + semantics.DIGAMMA_SHIFT)
    series = _polynomial(inverse * inverse, [0, *semantics.DIGAMMA_SERIES])
    value = apply("log", z + semantics.DIGAMMA_SHIFT) - inverse * 0.5 - series
    for k in range(semantics.DIGAMMA_SHIFT):
        value = value - 1 / (z + k)
    angle = (wide - apply("round", wide)) * math.pi
    reflected = value - math.pi * apply("cos", angle) / apply("sin", angle)
    return cast(select(wide < 0, where(angle.differs(0), reflected, math.nan), value), x.dtype)


def _mod(a: Expr, b: Expr) -> Expr:
    rest = _libm("fmod", a, b)
    wrong_way = (rest < 0) ^ (b < 0)
    return select(
        rest.equals(0), _with_sign(const(0, a.dtype), b), select(wrong_way, rest + b, rest)
    )


def _floordiv(a: Expr, b: Expr) -> Expr:
    rest = _libm("fmod", a, b)
    borrow = cast(rest.differs(0) & ((rest < 0) ^ (b < 0)), a.dtype)
    quotient = apply("abs", apply("round", (a - rest) / b - borrow))
    return select(b.equals(0), a / b, _with_sign(quotient, a / b))


def _integer_power(base: Expr, exponent: Expr) -> Expr:
    size = bitcast(
        apply("maximum", exponent, -exponent) if exponent.dtype.signed else exponent, U64
    )
    square = bitcast(base, U64)
    total: Expr = const(1, U64)
    for bit in range(max(map(abs, exponent.bounds)).bit_length()):
        total = select(((size >> bit) & 1).equals(1), total * square, total)
        square = square * square
    whole = (exponent >= 0) | base.equals(1) | base.equals(-1)
    return where(whole, bitcast(total, base.dtype))


def _threefry(key: Expr, counter: Expr) -> Expr:
    k0, k1 = cast(key, U32), cast(key >> 32, U32)
    keys = (k0, k1, k0 ^ k1 ^ semantics.THREEFRY_PARITY)
    a, b = cast(counter, U32) + k0, cast(counter >> 32, U32) + k1
    for step in range(20):
        rotation = semantics.THREEFRY_ROTATIONS[step % 8]
        a = a + b
        b = ((b << rotation) | (b >> 32 - rotation)) ^ a
        if step % 4 == 3:
            n = step // 4 + 1
            a, b = a + keys[n % 3], b + (keys[(n + 1) % 3] + n)
    return cast(a, U64) | (cast(b, U64) << 32)


FLOAT_EXPANSIONS: dict[str, Callable[..., Expr]] = {
    "exp": _exp,
    "expm1": _expm1,
    "tanh": _tanh,
    "sigmoid": _sigmoid,
    "log": _log,
    "log1p": _log1p,
    "logaddexp": _logaddexp,
    "sin": functools.partial(_sine, "sin", 0),
    "cos": functools.partial(_sine, "cos", 1),
    "erf": _erf,
    "digamma": _digamma,
    "lgamma": functools.partial(_libm, "lgamma"),
    "pow": functools.partial(_libm, "pow"),
    "mod": _mod,
    "floordiv": _floordiv,
}
INTEGER_EXPANSIONS: dict[str, Callable[..., Expr]] = {"pow": _integer_power, "threefry": _threefry}
