"""Element types."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Any

import numpy as np

from einsmith.frontend.lazy import lazy


@dataclass(frozen=True, eq=False)
class DType:
    name: str
    bits: int
    numpy_name: str
    is_float: bool = False
    """Whether it is floating-point, real or complex, and so has gradients."""
    signed: bool = True
    is_complex: bool = False

    @property
    def is_integer(self) -> bool:
        return not self.is_float and self is not BOOL

    @property
    def size(self) -> int:
        return self.bits // 8

    @lazy
    def range(self) -> tuple[int, int]:
        """The least and greatest value of an integer type or `bool`."""
        if self is BOOL:
            return 0, 1
        half = 2 ** (self.bits - 1)
        return (-half, half - 1) if self.signed else (0, 2 * half - 1)

    @property
    def computed(self) -> DType:
        """The type in which arithmetic on this one is done: `f32` for `f16`, `i64` for `u8`."""
        if self.is_float:
            return self if self is F64 or self.is_complex else F32
        return self if self in (BOOL, U64) else I64

    @property
    def real(self) -> DType:
        """The type of each part of a complex number. Any other type is its own."""
        return F32 if self is C64 else F64 if self is C128 else self

    @property
    def complex(self) -> DType:
        """The narrowest complex type that holds the values of this float type."""
        return C128 if self.real is F64 else C64

    @lazy
    def numpy(self) -> np.dtype[Any]:
        if self is BF16:
            import ml_dtypes  # slow to import, so only for those who use it

            bfloat16: np.dtype[Any] = np.dtype(ml_dtypes.bfloat16)
            return bfloat16
        return np.dtype(self.numpy_name)

    def __repr__(self) -> str:
        return self.name


F16, F32, F64 = (DType(f"f{n}", n, f"float{n}", is_float=True) for n in (16, 32, 64))
BF16 = DType("bf16", 16, "bfloat16", is_float=True)
I8, I16, I32, I64 = (DType(f"i{n}", n, f"int{n}") for n in (8, 16, 32, 64))
U8, U16, U32, U64 = (DType(f"u{n}", n, f"uint{n}", signed=False) for n in (8, 16, 32, 64))
BOOL = DType("bool", 8, "bool", signed=False)
C64, C128 = (DType(f"c{n}", n, f"complex{n}", is_float=True, is_complex=True) for n in (64, 128))

RESERVED = {t.name: t for t in (F16, BF16, F32, F64, I8, I16, I32, I64, U8, U16, U32, U64, BOOL)}
"""The names that always mean a type. The first release let programs define `c64` and `c128`."""
COMPLEX = {t.name: t for t in (C64, C128)}
BY_NAME = RESERVED | COMPLEX
BY_NUMPY_NAME = {t.numpy_name: t for t in BY_NAME.values()}


DIGITS = {BF16: 8, F16: 11, F32: 24, F64: 53}
"""The bits of each float type's significand."""


@functools.lru_cache(maxsize=64)
def numpy_name(dtype: np.dtype[Any]) -> str:
    """NumPy takes microseconds to work out `dtype.name`, each time."""
    return dtype.name


def wider_float(a: DType, b: DType) -> DType:
    if a.is_complex or b.is_complex:
        return wider_float(a.real, b.real).complex
    return a if a is b else F64 if F64 in (a, b) else F32


def narrowest(low: int, high: int) -> DType:
    """The smallest integer type that holds `low` to `high`."""
    types = (U8, I8, U16, I16, U32, I32, I64)
    return next((t for t in types if t.range[0] <= low and high <= t.range[1]), U64)
