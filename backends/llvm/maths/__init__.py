"""Elementary functions as polynomials and bit operations, so that they run on whole vectors.

Each expansion takes expressions and gives an expression of simpler operators, which is emitted in
place of the original. It may use another function through `apply`. Operators named `libm.*` call
the C library for each lane.

Both sides of a `select` are evaluated, so a range that is rare and costly goes in a `lazy_select`.
An expansion cannot count on a product and a sum being fused, or on subnormal numbers.
"""

from __future__ import annotations

import functools
from collections.abc import Callable

from einsmith.backends.llvm.maths import arithmetic, exponential, special, trigonometric
from einsmith.backends.llvm.maths.floats import libm
from einsmith.frontend.ir.nodes import Expr

LIBM = ("sin", "cos", "erf", "lgamma", "pow", "fmod")

FLOAT_EXPANSIONS: dict[str, Callable[..., Expr]] = {
    "exp": exponential.exp,
    "exp2": exponential.exp2,
    "expm1": exponential.expm1,
    "sigmoid": exponential.sigmoid,
    "sinh": exponential.sinh,
    "cosh": exponential.cosh,
    "tanh": exponential.tanh,
    "log": exponential.log,
    "log2": exponential.log2,
    "log1p": exponential.log1p,
    "logaddexp": exponential.logaddexp,
    "asinh": exponential.asinh,
    "acosh": exponential.acosh,
    "atanh": exponential.atanh,
    "sin": trigonometric.sin,
    "cos": trigonometric.cos,
    "tan": trigonometric.tan,
    "asin": trigonometric.asin,
    "acos": trigonometric.acos,
    "atan": trigonometric.atan,
    "atan2": trigonometric.atan2,
    "erf": special.erf,
    "erfc": special.erfc,
    "erfinv": special.erfinv,
    "digamma": special.digamma,
    "polygamma": special.polygamma,
    "trunc": arithmetic.trunc,
    "mod": arithmetic.mod,
    "floordiv": arithmetic.floordiv,
    "lgamma": functools.partial(libm, "lgamma"),
    "pow": functools.partial(libm, "pow"),
}
INTEGER_EXPANSIONS: dict[str, Callable[..., Expr]] = {
    "pow": arithmetic.integer_power,
    "popcount": arithmetic.popcount,
    "threefry": arithmetic.threefry,
}
