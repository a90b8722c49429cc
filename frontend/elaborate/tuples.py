"""What can be done with a tuple as a whole."""

from __future__ import annotations

import functools
from collections.abc import Iterable

from einsmith.dsl import syntax as s
from einsmith.dsl.diagnostics import CompileError, ShapeError, Span
from einsmith.dsl.limits import MAX_ELEMENTS
from einsmith.frontend.elaborate import arithmetic, reads
from einsmith.frontend.elaborate.checks import Checks
from einsmith.frontend.elaborate.scope import Scope, integer
from einsmith.frontend.elaborate.values import (
    Scalar,
    TensorValue,
    Value,
    Vector,
    as_scalar,
    as_vector,
    literal,
    weak,
)
from einsmith.frontend.ir import algebra
from einsmith.frontend.ir.dtypes import BOOL
from einsmith.frontend.ir.nodes import FALSE, TRUE, Expr, const, product
from einsmith.frontend.sema.indices import binds_nothing

FUNCTIONS = ("size", "rank", "inverse", "range", "ravel", "unravel", "among")


def fixed(value: Scalar, span: Span, scope: Scope) -> int:
    """An integer that the structure of the program depends on."""
    if not value.static:
        raise CompileError("this must be known from sizes and attributes alone", span)
    return scope.sizes.fix(scope.checked(integer(value, span, f"`{span.text}`")))


def position(value: Scalar, length: int, span: Span, scope: Scope) -> int:
    """A position among `length`, counted from the end if it is negative."""
    number = fixed(value, span, scope)
    if not -length <= number < length:
        raise ShapeError(f"`{span.text}` is {number}, out of range for {length} axes", span)
    return number % length


def index(items: Vector, key: Scalar | Vector, span: Span, scope: Scope) -> Scalar | Vector:
    """`S[0]`, `S[perm]` or `S[mask]`."""
    if isinstance(key, Scalar) and items and not key.static:
        at = reads.bounded(integer(key, span, "a subscript"), literal(len(items)), span, scope)
        chosen = items[-1]
        for n in reversed(range(len(items) - 1)):
            chosen = arithmetic.choose(at.expr.equals(n), span, items[n], chosen)
        return chosen.after(at.checks)
    if isinstance(key, Scalar):
        return items[position(key, len(items), span, scope)]
    if not key or key[0].dtype is not BOOL:
        return tuple(items[position(k, len(items), span, scope)] for k in key)
    if len(key) != len(items):
        raise ShapeError(f"a mask of {len(key)} for a tuple of {len(items)}", span)
    return tuple(item for item, keep in zip(items, key) if fixed(keep, span, scope))


def contains(items: Vector, span: Span, wanted: Scalar) -> Scalar:
    return _chain("or", (arithmetic.binary("==", span, wanted, item) for item in items))


def _chain(operator: str, items: Iterable[Scalar]) -> Scalar:
    start = weak(TRUE if operator == "and" else FALSE)
    return functools.reduce(functools.partial(arithmetic.logical, operator), items, start)


def call(node: s.Call, arguments: list[Value], scope: Scope) -> Scalar | Vector:
    name, span = node.callee.text, node.span
    needed: list[Checks] = []

    def integers(value: Value) -> list[Expr]:
        if isinstance(value, TensorValue) and name == "size":
            return list(value.shape)
        items = [integer(item, span, "an element") for item in as_vector(value, span)]
        needed.extend(item.checks for item in items)
        return [item.expr for item in items]

    match name, arguments:
        case "size", [items]:
            return weak(product(integers(items))).after(*needed)
        case "rank", [items]:
            elements = items.shape if isinstance(items, TensorValue) else as_vector(items, span)
            return weak(const(len(elements)))
        case "range", [stop]:
            return tuple(weak(const(n)) for n in range(_length(stop, span, scope)))
        case "among", [axes, stop]:
            length, where = _length(stop, span, scope), node.arguments[0].span
            chosen = [position(axis, length, where, scope) for axis in as_vector(axes, where)]
            if len(set(chosen)) != len(chosen):
                raise ShapeError(f"`{where.text}` lists an axis twice", where)
            return tuple(literal(n in chosen) for n in range(length))
        case "inverse", [items]:
            given = as_vector(items, span)
            order = [position(item, len(given), span, scope) for item in given]
            if len(set(order)) != len(order):
                raise ShapeError(f"{tuple(order)} is not a permutation", span)
            return tuple(weak(const(order.index(n))) for n in range(len(order)))
        case "ravel", [items, shape]:
            if len(integers(items)) != len(integers(shape)):
                raise ShapeError("`ravel` needs as many indices as sizes", span)
            return weak(algebra.ravel(integers(items), integers(shape))).after(*needed)
    flat = integer(as_scalar(arguments[0], span), span, "a position")
    indices = algebra.unravel(flat.expr, integers(arguments[1]))
    return tuple(weak(index).after(flat.checks, *needed) for index in indices)


def _length(value: Value, span: Span, scope: Scope) -> int:
    length = fixed(as_scalar(value, span), span, scope)
    check_length(length, span)
    return length


def fold(node: s.Reducer, items: Vector) -> Scalar:
    """A reducer over the elements of a tuple."""
    match node.kind:
        case "sum" | "prod":
            symbol, start = ("+", 0) if node.kind == "sum" else ("*", 1)
            step = functools.partial(arithmetic.binary, symbol, node.span)
            return functools.reduce(step, items, weak(literal(start).expr))
        case "any" | "all":
            return _chain("or" if node.kind == "any" else "and", items)
        case "max" | "min" if items:
            return functools.reduce(
                functools.partial(arithmetic.function, f"{node.kind}imum", node.span), items
            )
    raise binds_nothing(node)


def check_length(length: int, span: Span) -> None:
    if length > MAX_ELEMENTS:
        raise ShapeError(f"a tuple holds at most {MAX_ELEMENTS} elements, not {length}", span)
