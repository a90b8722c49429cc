"""The derivative of each scalar operator.

A rule takes the result `r` and the operands. For each operand it gives the factors of the partial
derivative, or None where no gradient flows. With `d_r` for the cotangent of the result:

    "cos": lambda r, a: [(apply("sin", a), -1)]      d_a = d_r * sin(a) * -1
    "maximum": lambda r, a, b: [(a > b,), ...]       d_a = select(a > b, d_r, 0)

A rule should use `r` where it can, as the forward pass has computed that. It is written in the IR,
so higher derivatives need no rules of their own. `activity` lists the operators that need no rule
because they are piecewise constant. A holomorphic operator has the same rule for complex operands.
"""

from __future__ import annotations

import math
from collections.abc import Callable

from einsmith.frontend.ir.build import apply, maximum, real, select, where
from einsmith.frontend.ir.nodes import Expr, Number, const

Factors = tuple[Expr | Number, ...]
"""What a cotangent is multiplied by, in order. A condition lets it through or makes it zero."""


def _power(r: Expr, a: Expr, b: Expr) -> list[Factors | None]:
    # At b = 0 the partial by the base is zero, but its own derivative by `b` is 1 / a. So mask it
    # only where that is not finite, unless `b` has no derivative.
    defined = b.differs(0)
    if b.reads_memory:
        defined |= apply("abs", a) > 0
    by_base = (defined, b, apply("pow", a, b - 1))
    return [by_base, (a.differs(0) | (real(b) < 0), r, apply("log", a))]


def _logaddexp(r: Expr, a: Expr, b: Expr) -> list[Factors | None]:
    return [(x.differs(-math.inf), apply("sigmoid", x - y)) for x, y in ((a, b), (b, a))]


def _abs(r: Expr, a: Expr) -> list[Factors | None]:
    one = const(1, a.dtype)
    return [(select(a > 0, one, where(a < 0, -one)),)]


def _one_minus_square(a: Expr) -> Expr:
    """The difference cancels near 1, and the derivative of the product cancels near 0."""
    return select(apply("abs", a) < 0.5, 1 - a * a, (1 - a) * (1 + a))


def _asinh(r: Expr, a: Expr) -> list[Factors | None]:
    # The 1 has ceased to count long before the square overflows.
    size = apply("abs", a)
    return [(1 / select(size > 2.0**30, size, apply("sqrt", a * a + 1)),)]


def _atan2(r: Expr, y: Expr, x: Expr) -> list[Factors | None]:
    # The squares would overflow or vanish. Any scale cancels, so it needs no derivative.
    scale = apply("stop_gradient", maximum(apply("abs", y), apply("abs", x)))
    rise, run = y / scale, x / scale
    square = rise * rise + run * run
    # The gradient tends to zero far away, and is taken as zero at the origin, as in PyTorch.
    regular = scale.differs(0) & scale.differs(math.inf)
    return [(regular, run / square / scale), (regular, rise / square / scale, -1)]


PARTIALS: dict[str, Callable[..., list[Factors | None]]] = {
    "add": lambda r, a, b: [(), ()],
    "sub": lambda r, a, b: [(), (-1,)],
    "neg": lambda r, a: [(-1,)],
    "mul": lambda r, a, b: [(b,), (a,)],
    "mul_no_nan": lambda r, a, b: [(b,), (a,)],
    # As separate factors, those in `b` can move out of a sum, and `b * b` cannot overflow.
    "div": lambda r, a, b: [(1 / b,), (a, 1 / b, 1 / b, -1)],
    "mod": lambda r, a, b: [(), (a // b, -1)],
    "pow": _power,
    # A tie goes to the second operand, so `maximum(x, 0)` has no gradient at 0.
    "maximum": lambda r, a, b: [(a > b,), (~(a > b),)],
    "minimum": lambda r, a, b: [(a < b,), (~(a < b),)],
    "select": lambda r, c, a, b: [None, (c,), (~c,)],
    "cast": lambda r, a: [()],
    "abs": _abs,
    "sqrt": lambda r, a: [(1 / r, 0.5)],
    "exp": lambda r, a: [(r,)],
    "exp2": lambda r, a: [(r, math.log(2))],
    "expm1": lambda r, a: [(apply("exp", a),)],
    "log": lambda r, a: [(1 / a,)],
    "log2": lambda r, a: [(1 / a, 1 / math.log(2))],
    "log1p": lambda r, a: [(1 / (1 + a),)],
    "sin": lambda r, a: [(apply("cos", a),)],
    "cos": lambda r, a: [(apply("sin", a), -1)],
    "tan": lambda r, a: [(1 + r * r,)],
    "asin": lambda r, a: [(1 / apply("sqrt", _one_minus_square(a)),)],
    "acos": lambda r, a: [(1 / apply("sqrt", _one_minus_square(a)), -1)],
    "atan": lambda r, a: [(1 / (1 + a * a),)],
    "atan2": _atan2,
    "sinh": lambda r, a: [(apply("cosh", a),)],
    "cosh": lambda r, a: [(apply("sinh", a),)],
    "tanh": lambda r, a: [(1 - r * r,)],
    "asinh": _asinh,
    "acosh": lambda r, a: [(1 / (apply("sqrt", a - 1) * apply("sqrt", a + 1)),)],
    "atanh": lambda r, a: [(1 / _one_minus_square(a),)],
    "sigmoid": lambda r, a: [(r * (1 - r),)],
    "erf": lambda r, a: [(apply("exp", -(a * a)), 2 / math.sqrt(math.pi))],
    "erfc": lambda r, a: [(apply("exp", -(a * a)), -2 / math.sqrt(math.pi))],
    "erfinv": lambda r, a: [(apply("exp", r * r), math.sqrt(math.pi) / 2)],
    "lgamma": lambda r, a: [(apply("digamma", a),)],
    "digamma": lambda r, a: [(apply("polygamma", const(1, a.dtype), a),)],
    "polygamma": lambda r, order, a: [None, (apply("polygamma", order + 1, a),)],
    "logaddexp": _logaddexp,
}
