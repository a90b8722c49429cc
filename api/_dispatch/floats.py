"""Lets a float attribute change at every call, as a learning rate does, without a new lookup.

A float is always a parameter of its kernel. So a call's key leaves the floats out, and what it
finds serves any that give the guards the same answers and the tensors the same shapes.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from einsmith._dispatch.variants import Variant
from einsmith.frontend.ir import rewrite
from einsmith.frontend.ir.dtypes import BOOL, F64, DType
from einsmith.frontend.ir.nodes import Apply, Expr, Number, Param

Floats = tuple[float, ...]
"""Those in the attributes of one call, in the order in which they were passed."""

FLOAT_TYPES = (float, np.float64, np.float32)
MAX_CASES = 8
"""How many outcomes of the guards are kept for one key."""

_MAX_DEPTH = 10
_FLOATS = frozenset(FLOAT_TYPES)
_EXACT = frozenset([int, bool, str, type(None), DType])
_OPERATORS: dict[tuple[str, DType], Callable[..., Any]] = {
    **{
        (op, F64): getattr(operator, op)
        for op in ["add", "sub", "mul", "neg", "abs", "lt", "le", "eq", "ne"]
    },
    ("and", BOOL): operator.and_,
    ("or", BOOL): operator.or_,
    ("not", BOOL): operator.not_,
}
"""Those that mean in Python what they mean in the IR, for operands of that type."""


def spell(attributes: Mapping[str, Any], key: list[Any]) -> Floats | None:
    """Adds all but the floats to `key`, and gives those. It gives None for an unusual value."""
    floats: list[float] = []
    for name, value in attributes.items():
        kind = type(value)
        if kind in _FLOATS:
            key.append(name)
            floats.append(float(value))
        elif kind in _EXACT:
            key += name, kind, value
        elif kind is tuple or kind is list:
            key += name, tuple, len(value)
            for item in value:
                key.append(kind := type(item))
                if kind in _FLOATS:
                    floats.append(float(item))
                elif kind in _EXACT:
                    key.append(item)
                else:
                    return None
        else:
            return None
    return tuple(floats)


def owners(attributes: Mapping[str, Any]) -> list[str]:
    """The name of the attribute that holds each of a call's floats."""

    def count(value: Any) -> int:
        return sum(map(count, value)) if isinstance(value, tuple | list) else type(value) in _FLOATS

    return [name for name, value in attributes.items() for _ in range(count(value))]


def refilled(attributes: Mapping[str, Any], floats: Floats) -> dict[str, Any]:
    """`attributes` with other floats."""
    remaining = iter(floats)

    def filled(value: Any) -> Any:
        if isinstance(value, tuple | list):
            return tuple(map(filled, value))
        return next(remaining) if type(value) in _FLOATS else value

    return {name: filled(value) for name, value in attributes.items()}


class FloatSlots:
    """Where the floats of a call go in a variant whose other numbers stay at `values`."""

    def __init__(
        self, variant: Variant, values: Mapping[Param, Number], names: Sequence[str]
    ) -> None:
        """`names` are the floats' `owners`."""
        self._order, self._values = variant.parameters, values
        floats = [p for p in self._order if p.dtype is F64]
        own = {name: iter([p for p in floats if p.name == name]) for name in names}
        self.parameters = [next(own[name]) for name in names]
        self._checks = list(self._conditions(variant))

    def allows(self, floats: Floats) -> bool:
        for check, answer in self._checks:  # noqa: SIM110  A generator takes longer.
            if check(floats) != answer:
                return False
        return True

    def filler(self, values: Sequence[Number]) -> Callable[[Floats], Sequence[Number]]:
        """The function that puts a call's floats among the `values` of a kernel's parameters."""
        known, places = tuple(values), list(range(len(values)))
        for n, parameter in enumerate(self.parameters, len(known)):
            places[self._order.index(parameter)] = n
        pick = operator.itemgetter(*places) if places[1:] else operator.itemgetter(slice(1, 2))
        return lambda floats: pick(known + floats)

    def _conditions(self, variant: Variant) -> Iterator[tuple[Callable[[Floats], Any], Any]]:
        for guard, answer in variant.guards.items():
            if self._varies(guard):
                yield self._function(guard), answer
        for extent in variant.derived("extents", variant.extents):
            if self._varies(extent):
                yield self._function(extent), rewrite.evaluate(extent, self._values)

    def _varies(self, e: Expr) -> bool:
        return not set(self.parameters).isdisjoint(rewrite.walk(e))

    def _function(self, e: Expr) -> Callable[[Floats], Any]:
        """`e` as closures, which take a hundredth of the time of `rewrite.evaluate`."""
        if isinstance(e, Param) and e in self.parameters:
            return operator.itemgetter(self.parameters.index(e))
        if not self._varies(e):
            value = rewrite.evaluate(e, self._values)
            return lambda _: value
        # Closures would evaluate a shared operand once for each path to it.
        if isinstance(e, Apply) and e.depth <= _MAX_DEPTH:
            if op := _OPERATORS.get((e.op, e.args[0].dtype)):
                a, *others = map(self._function, e.args)
                b = others[0] if others else None
                return (lambda x: op(a(x), b(x))) if b else lambda x: op(a(x))
        return lambda x: rewrite.evaluate(e, {**self._values, **dict(zip(self.parameters, x))})
