"""Rounding, division and integer operators that processors have no one instruction for."""

from __future__ import annotations

from einsmith.backends.llvm.maths.floats import libm, with_sign
from einsmith.frontend.ir import semantics
from einsmith.frontend.ir.build import apply, bitcast, cast, select, where
from einsmith.frontend.ir.dtypes import U32, U64
from einsmith.frontend.ir.nodes import Expr, const


def trunc(x: Expr) -> Expr:
    return with_sign(apply("floor", apply("abs", x)), x)


def mod(a: Expr, b: Expr) -> Expr:
    rest = libm("fmod", a, b)
    wrong_way = (rest < 0) ^ (b < 0)
    return select(
        rest.equals(0), with_sign(const(0, a.dtype), b), select(wrong_way, rest + b, rest)
    )


def floordiv(a: Expr, b: Expr) -> Expr:
    rest = libm("fmod", a, b)
    borrow = cast(rest.differs(0) & ((rest < 0) ^ (b < 0)), a.dtype)
    quotient = apply("abs", apply("round", (a - rest) / b - borrow))
    return select(b.equals(0), a / b, with_sign(quotient, a / b))


def integer_power(base: Expr, exponent: Expr) -> Expr:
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


def popcount(x: Expr) -> Expr:
    """Of an unsigned word: counts in fields of 2, 4 and 8 bits, which a product then adds up."""
    ones = x.dtype.range[1]
    x = x - ((x >> 1) & ones // 3)
    x = (x & ones // 5) + ((x >> 2) & ones // 5)
    x = (x + (x >> 4)) & ones // 17
    return x * (ones // 255) >> x.dtype.bits - 8


def threefry(key: Expr, counter: Expr) -> Expr:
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
