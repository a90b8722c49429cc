"""Arithmetic between `u64` and signed integers, whose values no one type holds together.

Sums, products and bit operators wrap, so they need nothing here. Order, choice and division work on
the 65 bits of a `Wide`. A result that its type cannot hold raises where it is used as that type,
and stays exact for whatever else takes it: `x[where(c, u, -1)] ?? 0` raises nothing.
"""

from __future__ import annotations

from dataclasses import replace

from einsmith.dsl.diagnostics import ShapeError, Span
from einsmith.frontend.elaborate import checks
from einsmith.frontend.elaborate.values import Scalar, Wide, promote, weak
from einsmith.frontend.ir import build
from einsmith.frontend.ir.dtypes import BOOL, I64, U64, DType
from einsmith.frontend.ir.nodes import FALSE, Const, Expr, const
from einsmith.frontend.ir.sites import Site


def are_mixed(*values: Scalar) -> bool:
    """Whether they are integers that 64 bits of one signedness might get wrong."""
    if any(v.dtype.is_float for v in values):
        return False
    signed = any(v.expr.bounds[0] < 0 if v.weak else v.dtype.signed for v in values)
    return any(v.wide for v in values) or (signed and any(v.dtype is U64 for v in values))


def _wide(value: Scalar) -> Wide:
    negative = value.expr < 0 if value.expr.bounds[0] < 0 else FALSE
    return value.wide or Wide(build.cast(value.expr, U64), negative)


def _select(condition: Expr, a: Wide, b: Wide) -> Wide:
    return Wide(*(build.select(condition, x, y) for x, y in zip(a, b)))


def _less(a: Wide, b: Wide, op: str = "lt") -> Expr:
    return build.select(a.negative ^ b.negative, a.negative, build.apply(op, a.bits, b.bits))


def _divided(a: Wide, b: Wide) -> tuple[Wide, Wide]:
    """The quotient, rounded down, and the remainder. Both are zero for a divisor of zero."""
    size, divisor = (build.select(x.negative, -x.bits, x.bits) for x in (a, b))
    opposite, quotient, rest = a.negative ^ b.negative, size // divisor, size % divisor
    borrows = opposite & rest.differs(0)
    quotient = quotient + build.cast(borrows, U64)
    rest = build.select(borrows, divisor - rest, rest)
    return _signed(quotient, opposite), _signed(rest, b.negative)


def _signed(size: Expr, negative: Expr) -> Wide:
    return Wide(build.select(negative, -size, size), negative & size.differs(0))


def _exact(op: str, a: Wide, b: Wide) -> Wide:
    if op in ("minimum", "maximum"):
        return _select(_less(a, b), *((a, b) if op == "minimum" else (b, a)))
    if op == "shr":
        ones = build.where(a.negative, const(-1, U64))
        return Wide(((a.bits ^ ones) >> b.bits) ^ ones, a.negative)
    if op in ("and", "or", "xor"):
        return Wide(*(build.apply(op, x, y) for x, y in zip(a, b)))
    return _divided(a, b)[op == "mod"]


def _result_type(op: str, a: Scalar, b: Scalar) -> DType:
    """`i64` where a signed operand bounds the result. A weak one adopts `u64` if it may."""
    bounding = {"minimum": (a, b), "floordiv": (a,), "mod": (b,)}.get(op, ())
    for v in bounding:
        # Only a literal may decide, as a type must not depend on an attribute's value.
        if v.dtype.signed and (not v.weak or (v.literal and v.expr.bounds[1] < 0)):
            return I64
    return promote(a)[0] if op == "shr" else promote(a, b)[0]


def apply(op: str, span: Span, a: Scalar, b: Scalar) -> Scalar:
    """A comparison, extremum, division or bit operator but `shl`, on operands that `are_mixed`."""
    left, right = _wide(a), _wide(b)
    if op in ("eq", "ne"):
        equal = left.bits.equals(right.bits) & ~(left.negative ^ right.negative)
        result = Scalar(equal if op == "eq" else ~equal, BOOL)
    elif op in ("lt", "le"):
        result = Scalar(_less(left, right, op), BOOL)
    else:
        result = _exact(op, left, right).as_type(_result_type(op, a, b), span, span.text)
    return result.after(a.checks, b.checks)


def choose(condition: Expr, span: Span, a: Scalar, b: Scalar) -> Scalar:
    chosen = _select(condition, _wide(a), _wide(b))
    return chosen.as_type(promote(a, b)[0], span, span.text).after(a.checks, b.checks)


def power(base: Scalar, exponent: Scalar) -> Scalar:
    """In `u64`. A negative exponent rounds toward zero, as it does between signed integers."""
    a, b = _wide(base), _wide(exponent)
    vanishes = b.negative & a.bits.differs(1)
    result = build.where(~vanishes, build.apply("pow", a.bits, b.bits))
    return Scalar(result, U64).after(base.checks, exponent.checks)


def modular(value: Scalar) -> Scalar:
    """`value` as an operand of `u64` arithmetic, which wraps and so needs no check."""
    if value.wide and value.dtype is U64:
        return Scalar(value.wide.bits, U64, checks=value.checks)
    return value


def _carry(value: Scalar) -> Expr:
    return -build.cast(_wide(value).negative, I64) if value.carry is None else value.carry


def with_carry(op: str, result: Scalar, a: Scalar, b: Scalar) -> Scalar:
    """`result`, the sum or difference of `a` and `b` in `u64`, with a record of how it wrapped."""
    first = _wide(a).bits
    if op == "add":
        carry = _carry(a) + _carry(b) + build.cast(result.expr < first, I64)
    else:
        carry = _carry(a) - _carry(b) - build.cast(result.expr > first, I64)
    return replace(result, carry=carry)


def _fits(value: Scalar) -> tuple[Expr, Expr]:
    """The low bits of `value` as an `i64`, and the condition that they are its value."""
    low = build.cast(_wide(value).bits, I64)
    return low, _carry(value).equals(-build.cast(low < 0, I64))


def position(value: Scalar, span: Span) -> Scalar:
    """`value` as an `i64`, which must hold it."""
    if value.dtype is not U64 and not (value.wide and value.static):
        return weak(value.to(I64)).after(value.checks_as(I64))
    low, fits = _fits(value)
    if value.static:
        if fits is FALSE and isinstance(low, Const):
            raise ShapeError(f"the u64 `{span.text}` does not fit in i64", span)
        return weak(low).after(value.checks)
    return weak(low).after(value.checks, checks.holds(fits, Site(span, span.text, "i64")))


def subscript_or_outside(value: Scalar) -> Scalar:
    """`value` as an `i64`, or one that is out of every range if it does not fit."""
    if value.dtype is not U64 and not value.wide:
        return weak(value.to(I64)).after(value.checks)
    low, fits = _fits(value)
    return weak(build.where(fits, low, -1)).after(value.checks)


def word(value: Scalar) -> Scalar:
    """The low bits of `value`, as a seed. No integer on the way to it need have fitted its type."""
    needed = {c: where for c, where in value.checks.items() if c.site.kind not in ("i64", "u64")}
    return weak(build.cast(value.expr, I64)).after(needed)
