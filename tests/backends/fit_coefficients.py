"""Prints `backends/llvm/maths/coefficients.py`. It needs mpmath, which PyTorch installs.

    python tests/backends/fit_coefficients.py > backends/llvm/maths/coefficients.py

Each polynomial goes through the Chebyshev points of its interval, which is close to the best one.
Its degree is the lowest at which it costs the function that uses it under a quarter of an ulp.
"""

import functools

import mpmath as mp
import numpy as np

HEADER = '''"""Polynomials for `f32` and `f64`. `tests/backends/fit_coefficients.py` writes this file."""

from einsmith.backends.llvm.maths.floats import Fits
from einsmith.frontend.ir.dtypes import F32, F64

# fmt: off'''


def odd(function):
    """`P` in `function(x) = x + x**3 * P(x**2)`, and the weight of its error in that result."""

    def rest(z):
        x = mp.sqrt(z)
        return (function(x) / x - 1) / z

    return rest, lambda z: z


def erfc(t):
    x = 3 * t / (1 - t)
    return ((1 + 2 * x) * mp.exp(x * x) * mp.erfc(x) - 1) / t


def erfinv(w):
    x = mp.sqrt(-mp.expm1(-w))
    return mp.erfinv(x) / x


def relative(function):
    return function, lambda x: 1 / function(x)


TABLES = {
    "EXP2": (
        "`(2**x - 1) / x`.",
        (lambda x: mp.powm1(2, x) / x if x else mp.ln2, abs),
        [(-0.5, 0.5, 0)] * 2,
    ),
    "TAN": ("`(tan(x) - x) / x**3`, in `x**2`.", odd(mp.tan), [(0, 0.62, 0)] * 2),
    "ASIN": ("`(asin(x) - x) / x**3`, in `x**2`.", odd(mp.asin), [(0, 0.25, 0)] * 2),
    "ATAN": ("`(atan(x) - x) / x**3`, in `x**2`.", odd(mp.atan), [(0, 1, 0)] * 2),
    "ERFC": (
        "`((1 + 2 * x) * exp(x**2) * erfc(x) - 1) / t`, in `t = x / (x + 3)`.",
        (erfc, abs),
        [(0, 0.76, 0.375), (0, 0.9, 0.4375)],
    ),
    "ERFINV": (
        "`erfinv(x) / x`, in `w = -log(1 - x**2)`, for `w` up to 6.25.",
        relative(erfinv),
        [(0, 6.25, 2), (0, 6.25, 3)],
    ),
    "ERFINV_TAIL": (
        "The same in `sqrt(w)`, from there to the last float below 1.",
        relative(lambda root: erfinv(root * root)),
        [(2.5, 4, 3.25), (2.5, 6.01, 4.25)],
    ),
}
"""The meaning, the function with the weight of its error, and each type's interval and centre."""


def fit(function, weight, low, high, centre, tolerance):
    """Coefficients in `x - centre`, from the constant term up."""
    low, high = mp.mpf(low), mp.mpf(high)
    count = 48
    angles = [mp.pi * (k + 0.5) / count for k in range(count)]
    points = [(low + high + (high - low) * mp.cos(angle)) / 2 for angle in angles]
    checks = [(x - centre, function(x), weight(x)) for x in points]
    for terms in range(3, count):
        interval = [low - centre, high - centre]
        found = mp.chebyfit(lambda x: function(x + centre), interval, terms)
        if all(abs((mp.polyval(found, x) - y) * w) < tolerance for x, y, w in checks):
            return found[::-1]
    raise ValueError("no polynomial fits: split the interval")


def main():
    mp.mp.dps = 50
    print(HEADER)
    for name, (meaning, (function, weight), ranges) in TABLES.items():
        print(f"{name}: Fits = {{")
        for dtype, (low, high, centre) in zip((np.float32, np.float64), ranges):
            function = functools.cache(function)
            found = fit(function, weight, low, high, centre, float(np.finfo(dtype).eps) / 8)
            numbers = [f"{dtype(float(c))!s}," for c in found]
            step = 5 if dtype is np.float32 else 3
            print(f"    F{np.finfo(dtype).bits}: ({centre}, (")
            for start in range(0, len(numbers), step):
                print(" " * 7, *numbers[start : start + step])
            print("    )),")
        print(f'}}\n"""{meaning}"""\n')
    print("# fmt: on")


if __name__ == "__main__":
    main()
