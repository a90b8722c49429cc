"""Sizes that vary from run to run, as integers that the rules compute with like any other.

A `Size` has a formula, which it prints as, and a value in the run at hand. A comparison is answered
for that run and leaves a guard, which a later run must pass to reuse the translation. Where code
needs a plain integer, as `range(n)` does, the translation starts again with those sizes fixed.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping
from typing import NoReturn

from einsmith.frontend.elaborate.sizes import Sizes
from einsmith.frontend.ir import algebra, rewrite
from einsmith.frontend.ir.nodes import Apply, Const, Expr, Param, Poly, age, const

_MAX_COEFFICIENT = 2**40


class NarrowedError(Exception):
    """The translation must start again, with some parameters as older ones or as numbers."""

    def __init__(self, replacements: Mapping[Param, Param | int]) -> None:
        self.replacements = replacements


def _arithmetic(
    op: Callable[[Expr, Expr], Expr], swap: bool = False
) -> Callable[[Size, Size | int], Size | int]:
    def method(self: Size, other: Size | int) -> Size | int:
        if not isinstance(other, Size | int):
            return NotImplemented
        a, b = (other, self) if swap else (self, other)
        # The algebra wraps, and divides exactly only by what it knows to be positive.
        divides = op in (operator.floordiv, operator.mod)
        if any(abs(n) > _MAX_COEFFICIENT for n in (a, b) if isinstance(n, int)):
            self.fix()
        if divides and b <= 0:
            self.fix()
        result = op(formula(a), formula(b))
        return int(result.value) if isinstance(result, Const) else Size(result, self.sizes)

    return method


def _comparison(op: Callable[[Expr, Expr], Expr]) -> Callable[[Size, Size | int], bool]:
    return lambda self, other: self.sizes.holds(op(self.expr, formula(other)))


class Size:
    def __init__(self, expr: Expr, sizes: Sizes) -> None:
        self.expr, self.sizes = expr, sizes

    __add__, __radd__ = _arithmetic(operator.add), _arithmetic(operator.add, swap=True)
    __sub__, __rsub__ = _arithmetic(operator.sub), _arithmetic(operator.sub, swap=True)
    __mul__, __rmul__ = _arithmetic(operator.mul), _arithmetic(operator.mul, swap=True)
    __floordiv__, __mod__ = _arithmetic(operator.floordiv), _arithmetic(operator.mod)
    __rfloordiv__ = _arithmetic(operator.floordiv, swap=True)
    __rmod__ = _arithmetic(operator.mod, swap=True)
    __lt__, __le__ = _comparison(operator.lt), _comparison(operator.le)
    __gt__, __ge__ = _comparison(operator.gt), _comparison(operator.ge)

    def __neg__(self) -> Size | int:
        return 0 - self

    def __abs__(self) -> Size | int:
        return self if self >= 0 else -self

    def __eq__(self, other: object) -> bool:
        """Parameters that must be equal become one, so that subscripts are provably in range."""
        if not isinstance(other, Size | int):
            return NotImplemented
        a, b = self.expr, formula(other)
        if a is b or not self.sizes.holds(a.equals(b)):
            return a is b
        if isinstance(a, Param) and isinstance(b, Param):
            raise NarrowedError({max(a, b, key=age): min(a, b, key=age)})
        if isinstance(a, Param) and isinstance(b, Const):
            self.fix()
        return True

    def __hash__(self) -> int:
        return hash(self.__index__())

    def __bool__(self) -> bool:
        return self != 0

    def __index__(self) -> int:
        self.fix()

    def __repr__(self) -> str:
        return _text(self.expr)

    def fix(self) -> NoReturn:
        parameters = (e for e in rewrite.walk(self.expr) if isinstance(e, Param))
        raise NarrowedError({p: int(self.sizes.values[p]) for p in parameters})


Extent = Size | int


def formula(n: Extent) -> Expr:
    return n.expr if isinstance(n, Size) else const(n)


def peek(n: Extent) -> int:
    """The value in this run. The translation must not depend on it."""
    return int(n.sizes.peek(n.expr)) if isinstance(n, Size) else n


def is_one(n: Extent) -> bool:
    """Whether an axis broadcasts. `broadcast` fixes any size that does so only in some runs."""
    return isinstance(n, int) and n == 1


def agreed(a: Extent, b: Extent) -> Extent:
    """The simpler of two sizes that are equal in this run, and must be in any other."""
    if a != b:
        for n in (a, b):
            operator.index(n)
    return min(a, b, key=lambda n: formula(n).depth if isinstance(n, Size) else 0)


def broadcast(*shapes: tuple[Extent, ...]) -> tuple[Extent, ...]:
    rank = max(map(len, shapes))
    result: list[Extent] = [1] * rank
    for shape in shapes:
        for axis, n in enumerate(shape, rank - len(shape)):
            if is_one(n):
                continue
            if not is_one(known := result[axis]) and peek(known) != peek(n):
                operator.index(min(known, n, key=lambda size: peek(size) != 1))
            result[axis] = n if is_one(known) else agreed(known, n)
    return tuple(result)


def _text(e: Expr) -> str:
    match e:
        case Param():
            return e.name
        case Const(value):
            return f"({value})" if value < 0 else str(value)
        case Poly():
            terms = algebra.terms(e).items()
            products = ([*map(_text, m), *[_text(const(c))] * (c != 1 or not m)] for m, c in terms)
            return f"({' + '.join(' * '.join(factors) for factors in products)})"
        case Apply("floordiv" | "mod" | "mul" as op, (a, b)):
            symbol = {"floordiv": "//", "mod": "%", "mul": "*"}[op]
            return f"({_text(a)} {symbol} {_text(b)})"
    raise AssertionError(f"no arithmetic on sizes gives {e}")
