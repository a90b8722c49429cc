"""The operators that are an instruction or a few. `maths` writes the others in terms of these."""

from __future__ import annotations

import math

from llvmlite import ir

from einsmith.backends.llvm.code import Code, Value, element, like, register_type, shaped, width
from einsmith.frontend.ir.dtypes import BOOL, F16, F32, DType

_ORDERS = {"lt": "<", "le": "<=", "eq": "==", "ne": "!="}
_FLOAT_INSTRUCTIONS = {"add": "fadd", "sub": "fsub", "mul": "fmul", "div": "fdiv"}
_FLOAT_INTRINSICS = {
    "abs": "fabs",
    "floor": "floor",
    "ceil": "ceil",
    "round": "rint",
    "sqrt": "sqrt",
}
_INTEGER_INSTRUCTIONS = {
    "add": "add",
    "sub": "sub",
    "mul": "mul",
    "and": "and_",
    "or": "or_",
    "xor": "xor",
}


def operate(code: Code, op: str, dtype: DType, *args: Value) -> Value:
    """`op` on operands of type `dtype`."""
    return (_float if dtype.is_float else _integer)(code, op, dtype, *code.alike(*args))


def _float(code: Code, op: str, dtype: DType, *args: Value) -> Value:
    b, x, y = code.b, args[0], args[-1]
    if op in _FLOAT_INSTRUCTIONS:
        return getattr(b, _FLOAT_INSTRUCTIONS[op])(x, y)
    if op in _FLOAT_INTRINSICS:
        return code.intrinsic(_FLOAT_INTRINSICS[op], x)
    if op in _ORDERS:
        return (b.fcmp_unordered if op == "ne" else b.fcmp_ordered)(_ORDERS[op], x, y)
    match op:
        case "neg":
            return b.fsub(like(x, -0.0), x)
        case "mul_no_nan":
            return b.select(b.fcmp_unordered("!=", x, like(x, 0.0)), b.fmul(x, y), like(x, 0.0))
        case "maximum" | "minimum":
            # The plain choice gives its second operand if either is NaN, so a constant goes first.
            x, y = (y, x) if isinstance(y, ir.Constant) else (x, y)
            plain = b.select(b.fcmp_ordered(">" if op == "maximum" else "<", x, y), x, y)
            return b.select(b.fcmp_unordered("uno", x, x), x, plain)
    name = op.removeprefix("libm.") + "f" * (dtype is F32)
    lanes = [[code.lane(arg, n) for arg in args] for n in range(width(x))]
    calls = [code.call(name, element(x), *lane) for lane in lanes]
    # Nothing reads `errno`, and told so, LLVM moves a call out of a loop.
    calls[0].callee.attributes.add("readnone")
    return code.vector(calls)


def _integer(code: Code, op: str, dtype: DType, *args: Value) -> Value:
    b, x, y = code.b, args[0], args[-1]
    compare = b.icmp_signed if dtype.signed else b.icmp_unsigned
    zero = like(x, 0)
    if op in _INTEGER_INSTRUCTIONS:
        return getattr(b, _INTEGER_INSTRUCTIONS[op])(x, y)
    if op in _ORDERS:
        return compare(_ORDERS[op], x, y)
    match op:
        case "neg":
            return b.sub(zero, x)
        case "not":
            return code.negated(x)
        case "nonneg":
            return compare(">=", x, zero)
        case "maximum" | "minimum":
            return b.select(compare(">" if op == "maximum" else "<", x, y), x, y)
        case "shl" | "shr":
            last = like(y, dtype.bits - 1)
            fits = b.icmp_unsigned("<=", y, last)
            if op == "shr" and dtype.signed:
                return b.ashr(x, b.select(fits, y, last))
            return b.select(fits, (b.shl if op == "shl" else b.lshr)(x, y), zero)
        case "udiv" | "urem":
            return getattr(b, op)(x, y)
    assert op in ("floordiv", "mod"), op
    return _divide(code, op, dtype, x, y)


def _divide(code: Code, op: str, dtype: DType, x: Value, y: Value) -> Value:
    """Python's rounding. The divisors 0 and -1 could trap, and `x * y` is the quotient for both."""
    b, zero, one = code.b, like(x, 0), like(x, 1)
    by_zero = b.icmp_unsigned("==", y, zero)
    if not dtype.signed:
        return b.select(
            by_zero, zero, (b.udiv if op == "floordiv" else b.urem)(x, b.select(by_zero, one, y))
        )
    could_trap = b.or_(by_zero, b.icmp_signed("==", y, like(y, -1)))
    divisor = b.select(could_trap, one, y)
    rest = b.srem(x, divisor)
    wrong_way = b.and_(
        b.icmp_signed("!=", rest, zero), b.icmp_signed("<", b.xor(rest, divisor), zero)
    )
    if op == "mod":
        return b.select(wrong_way, b.add(rest, divisor), rest)
    return b.select(could_trap, b.mul(x, y), b.sub(b.sdiv(x, divisor), b.zext(wrong_way, x.type)))


def convert(code: Code, value: Value, source: DType, target: DType) -> Value:
    """Any cast that `halves` does not rewrite."""
    b, lanes = code.b, width(value)
    type_ = shaped(register_type(target), lanes)
    if F16 in (source, target):
        half = shaped(ir.HalfType(), lanes)
        if source is F16:
            return b.fpext(b.bitcast(value, half), type_)
        return b.bitcast(b.fptrunc(value, half), type_)
    if not source.is_float:
        if not target.is_float:
            return code.resized(value, 1 if target is BOOL else target.bits, source.signed)
        if source.bits < 32:
            return b.sitofp(code.resized(value, 32, source.signed), type_)
        return (b.sitofp if source.signed else b.uitofp)(value, type_)
    if target.is_float:
        return (b.fptrunc if target is F32 else b.fpext)(value, type_)
    # LLVM leaves a float outside the range undefined. Here it saturates, and NaN gives 0.
    low, high = target.range
    whole = (b.fptosi if target.signed else b.fptoui)(value, type_)
    for order, edge, result in (("<=", low, low), (">=", high + 1, high), ("uno", math.nan, 0)):
        compare = b.fcmp_unordered if order == "uno" else b.fcmp_ordered
        edges = value if order == "uno" else like(value, float(edge))
        whole = b.select(compare(order, value, edges), like(whole, result), whole)
    return whole
