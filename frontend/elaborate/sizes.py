"""Questions about symbolic sizes, answered for the call at hand and remembered as guards.

If `N` is 100 in this call, `if N > 8 { … }` takes its first branch and leaves the guard `N > 8`.
A later call reuses the program if all its guards give the same answers, and elaborates again if
not. So ask no more than the program depends on: `fix(N)` would tie it to 100.
"""

from __future__ import annotations

from collections.abc import Sequence

from einsmith.frontend.ir import rewrite
from einsmith.frontend.ir.nodes import ONE, ZERO, Const, Expr, Number, Param, const


class Sizes:
    """The values of the parameters in one call."""

    def __init__(self, values: dict[Param, Number]) -> None:
        self.values = values
        self.guards: dict[Expr, bool] = {}
        self.equal_parameters: list[tuple[Param, Param]] = []

    def peek(self, e: Expr) -> Number:
        """The value in this call, for a message: the program must not depend on it."""
        return rewrite.evaluate(e, self.values)

    def holds(self, condition: Expr) -> bool:
        answer = bool(self.peek(condition))
        if not isinstance(condition, Const):
            self.guards[condition] = answer
        return answer

    def equal(self, a: Expr, b: Expr) -> bool:
        answer = a is b or self.holds(a.equals(b))
        if answer and a is not b and isinstance(a, Param) and isinstance(b, Param):
            self.equal_parameters.append((a, b))
        return answer

    def equal_shapes(self, a: Sequence[Expr], b: Sequence[Expr]) -> bool:
        return len(a) == len(b) and all(map(self.equal, a, b))

    def fix(self, e: Expr) -> int:
        """The value of an integer that shapes the program, such as an axis number."""
        value = int(self.peek(e))
        self.holds(e.equals(const(value, e.dtype)))
        return value

    def extent(self, e: Expr) -> Expr:
        """A size that is not negative, as the constant 0, the constant 1, or else at least 2.

        The exception is one from a parameter whose own bounds start at 1. Whoever makes such a
        parameter has ruled out that the axis broadcasts.
        """
        if any(isinstance(p, Param) and p.bounds[0] == 1 for p in rewrite.walk(e)):
            return e if self.holds(e >= 1) else ZERO
        return e if self.holds(e >= 2) else ONE if self.holds(e >= 1) else ZERO
