"""The derivative of each scalar operator.

A rule takes the result `r` and the operands. For each operand it gives the factors of the partial
derivative, or None where no gradient flows. With `d_r` for the cotangent of the result:

    "cos": lambda r, a: [(apply("sin", a), -1)]      d_a = d_r * sin(a) * -1
    "maximum": lambda r, a, b: [(a > b,), ...]       d_a = select(a > b, d_r, 0)

A rule should use `r` where it can, as the forward pass has computed that. It is written in the IR,
so higher derivatives need no rules of their own. `activity` lists the operators that need no rule
because they are piecewise constant.
"""

from __future__ import annotations

import math
from collections.abc import Callable

from einsmith.frontend.ir.build import apply, select, where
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
    return [by_base, (a.differs(0) | (b < 0), r, apply("log", a))]


def _logaddexp(r: Expr, a: Expr, b: Expr) -> list[Factors | None]:
    return [(x.differs(-math.inf), apply("sigmoid", x - y)) for x, y in ((a, b), (b, a))]


def _abs(r: Expr, a: Expr) -> list[Factors | None]:
    one = const(1, a.dtype)
    return [(select(a > 0, one, where(a < 0, -one)),)]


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
    "expm1": lambda r, a: [(apply("exp", a),)],
    "log": lambda r, a: [(1 / a,)],
    "log1p": lambda r, a: [(1 / (1 + a),)],
    "sin": lambda r, a: [(apply("cos", a),)],
    "cos": lambda r, a: [(apply("sin", a), -1)],
    "tanh": lambda r, a: [(1 - r * r,)],
    "sigmoid": lambda r, a: [(r * (1 - r),)],
    "erf": lambda r, a: [(apply("exp", -(a * a)), 2 / math.sqrt(math.pi))],
    "lgamma": lambda r, a: [(apply("digamma", a),)],
    "logaddexp": _logaddexp,
}
