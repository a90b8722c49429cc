"""Casts to and from `f16` and `bf16`, for which LLVM would call helpers that the JIT lacks."""

from __future__ import annotations

from einsmith.frontend.ir.build import apply, bitcast, cast, minimum, select
from einsmith.frontend.ir.dtypes import BF16, F16, F32, F64, U16, U32, DType
from einsmith.frontend.ir.nodes import Expr, const, node


def rewritten(x: Expr, target: DType, native_f16: bool) -> Expr | None:
    """The cast of `x` in simpler terms, or None if it is an instruction."""
    if x.dtype in (F16, BF16):
        if target is not F32:
            return node("cast", (cast(x, F32),), target)
        bits = cast(bitcast(x, U16), U32)
        if x.dtype is BF16:
            return bitcast(bits << 16, F32)
        return None if native_f16 else _from_f16(bits)
    if target not in (F16, BF16):
        return None
    if x.dtype is not F32:
        return cast(_rounded_to_odd(cast(x, F64)), target)
    if target is F16:
        return None if native_f16 else bitcast(cast(_to_f16(x), U16), F16)
    bits = bitcast(x, U32)
    # Round to nearest, with ties to even. A NaN gets its quiet bit, so that it stays one.
    nearest = select(x.differs(x), bits | 0x400000, bits + 0x7FFF + ((bits >> 16) & 1))
    return bitcast(cast(nearest >> 16, U16), BF16)


def _rounded_to_odd(x: Expr) -> Expr:
    """An `f32` that rounds to a shorter type as `x` itself would."""
    single = cast(x, F32)
    back = cast(single, F64)
    toward_zero = bitcast(single, U32) - cast(apply("abs", back) > apply("abs", x), U32)
    return bitcast(toward_zero | cast(back.differs(x), U32), F32)


def _from_f16(bits: Expr) -> Expr:
    size = bits & 0x7FFF
    normal = (size << 13) + select(size >= 0x7C00, const(224 << 23, U32), const(112 << 23, U32))
    subnormal = bitcast(cast(size, F32) * 2.0**-24, U32)
    return bitcast(select(size < 0x400, subnormal, normal) | ((bits & 0x8000) << 16), F32)


def _to_f16(x: Expr) -> Expr:
    size = bitcast(x, U32) & 0x7FFFFFFF
    normal = minimum((size - (112 << 23) + 0xFFF + ((size >> 13) & 1)) >> 13, 0x7C00)
    # Beside 0.5, the last place of an f32 is that of a subnormal f16.
    subnormal = bitcast(apply("abs", x) + 0.5, U32) - (126 << 23)
    finite = select(size < (113 << 23), subnormal, normal)
    return select(x.differs(x), const(0x7E00, U32), finite) | ((bitcast(x, U32) >> 16) & 0x8000)
