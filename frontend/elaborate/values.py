"""What names stand for during elaboration, and the rules that give expressions their types.

The source has types that the IR lacks, and the classes here keep track of them. For `x` of type
`f16`, the `Scalar` for `x[i] * 0.1` has the `dtype` `f16`, while its `expr` computes in `f32`. The
`0.1` is weak: it is held as `f64` until it meets `x[i]`, and does not widen the result.
"""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import NamedTuple

from einsmith.dsl.diagnostics import CompileError, ShapeError, Span
from einsmith.frontend.elaborate import checks
from einsmith.frontend.elaborate.checks import Checks, Deferred
from einsmith.frontend.elaborate.random import Draws
from einsmith.frontend.elaborate.sizes import Sizes
from einsmith.frontend.ir import build
from einsmith.frontend.ir.dtypes import (
    BOOL,
    C64,
    C128,
    DIGITS,
    F32,
    F64,
    I64,
    U64,
    DType,
    narrowest,
    wider_float,
)
from einsmith.frontend.ir.nodes import FALSE, Expr, Number, Tensor, const
from einsmith.frontend.ir.sites import Site


class Wide(NamedTuple):
    """A 65-bit integer, which covers both `i64` and `u64`."""

    bits: Expr
    """The low 64, as a `u64`."""
    negative: Expr

    def converted(self, dtype: DType) -> Expr:
        if not dtype.is_float:
            return build.cast(self.bits, dtype)
        size = build.cast(build.select(self.negative, -self.bits, self.bits), F64)
        return build.cast(build.select(self.negative, -size, size), dtype)

    def as_type(self, dtype: DType, span: Span, subject: str) -> Scalar:
        """As an `i64` or a `u64`, with a check that it fits."""
        value = build.cast(self.bits, dtype)
        fits = ~(self.negative ^ (value < 0)) if dtype.signed else ~self.negative
        site = Site(span, subject, "i64" if dtype.signed else "u64")
        return Scalar(value, dtype, wide=self, overflow=checks.holds(fits, site))


@dataclass(frozen=True)
class Scalar:
    """A number of type `dtype`, held in the type that it is computed in.

    A weak number comes from no tensor of its kind, and adopts the type that it meets. Until then
    a weak float is held as `f64`. `single` is its form in `f32` where that is not just rounding.
    """

    expr: Expr
    dtype: DType
    weak: bool = False
    single: Expr | None = None
    literal: bool = False
    """Whether it is written out in the source, and so is the same in every call."""
    wide: Wide | None = None
    """The exact value of an integer that `dtype` may not hold."""
    carry: Expr | None = None
    """For a `u64` sum or difference, the multiple of 2^64 that wrapping took away."""
    below_one: bool = False
    """Whether it is a uniform draw that has only been moved, chosen or converted."""
    checks: Checks = field(default_factory=dict)
    """What must pass wherever it is needed."""
    overflow: Checks = field(default_factory=dict)
    """The check that `dtype` holds `wide`, which only a use in that type needs."""

    @property
    def static(self) -> bool:
        """Whether sizes and attributes decide it."""
        parts = [self.expr, *self.checks.values()]
        parts += (e for c in self.checks for e in (c.index, c.extent, c.guard, *c.axes))
        return not any(e.free or e.reads_memory for e in parts)

    def to(self, dtype: DType) -> Expr:
        """The value, to compute with in `dtype`."""
        if self.wide and dtype.computed is not self.dtype:
            return self.wide.converted(dtype.computed)
        return build.cast(self._form_for(dtype), dtype.computed)

    def stored(self, dtype: DType) -> Expr:
        """The value, converted to `dtype` with one rounding."""
        if self.wide and dtype is not self.dtype:
            return self.wide.converted(dtype)
        return build.cast(self._form_for(dtype) if self.single is None else self.to(dtype), dtype)

    def _form_for(self, dtype: DType) -> Expr:
        value = self.expr if self.single is None or dtype.real is F64 else self.single
        if self.below_one and dtype.is_float and DIGITS[dtype.real] < DIGITS[self.settled]:
            # Rounding would take the largest draws up to 1.
            return build.minimum(value, 1 - 2.0 ** -DIGITS[dtype.real])
        return value

    def checks_as(self, dtype: DType) -> Checks:
        """What must pass for it to be used as a `dtype`."""
        return checks.union(self.checks, self.overflow) if dtype is self.dtype else self.checks

    def after(self, *earlier: Checks) -> Scalar:
        """This number, which also depends on some `earlier` checks."""
        return replace(self, checks=checks.union(*earlier, self.checks)) if any(earlier) else self

    def only_where(self, condition: Expr) -> Scalar:
        """This number as a side of a choice, which needs it only where `condition` holds."""
        if not (self.checks or self.overflow):
            return self
        own, overflow = (checks.under(condition, c) for c in (self.checks, self.overflow))
        return replace(self, checks=own, overflow=overflow)

    @property
    def settled(self) -> DType:
        """Its type if it meets no other."""
        return settled(self.dtype, self.weak)


@dataclass(frozen=True)
class TensorValue:
    """A tensor as the source sees it."""

    tensor: Tensor
    dtype: DType
    shape: tuple[Expr, ...]
    packs: tuple[int, ...] = ()
    """The lengths of the packs that it was declared or defined with."""
    weak: bool = False
    rounds: bool = False
    """Whether `tensor` holds more digits than the declared `dtype` may show."""
    axes: tuple[int | None, ...] | None = None
    """For a broadcast view, the subscript that each axis of `tensor` follows, if any."""
    narrowed: Span | None = None
    """For a `u64` tensor that was given to an `i64` input, the name of that input."""
    deferred: Deferred | None = field(default=None, compare=False)
    below_one: bool = False
    """Whether it holds uniform draws."""
    is_input: bool = False
    """Whether the caller of the whole program gives it."""

    def read(self, indices: tuple[Expr, ...]) -> Scalar:
        axes = range(len(indices)) if self.axes is None else self.axes
        kept = [const(0) if axis is None else indices[axis] for axis in axes]
        value = build.read(self.tensor, kept)
        needed = self.deferred.at(kept) if self.deferred else checks.NONE
        if self.narrowed:
            return Wide(value, FALSE).as_type(I64, self.narrowed, self.narrowed.text).after(needed)
        if self.rounds:
            value = build.cast(value, self.dtype)
        value = build.cast(value, self.dtype.computed)
        return Scalar(value, self.dtype, self.weak, below_one=self.below_one, checks=needed)

    @property
    def settled(self) -> DType:
        """Its type if it meets no other."""
        return settled(self.dtype, self.weak)

    def describe(self, sizes: Sizes) -> str:
        return f"{self.dtype}[{', '.join(str(sizes.peek(n)) for n in self.shape)}]"


Vector = tuple[Scalar, ...]
Value = Scalar | Vector | TensorValue | DType | str | None
"""None is `none`, and also an optional input that was not given."""


class AbsentError(CompileError):
    """`none` was used as a value, which is no mistake on a side of `where` that is never taken."""


def settled(dtype: DType, is_weak: bool) -> DType:
    return dtype if not (is_weak and dtype.is_float) else C64 if dtype.is_complex else F32


def check_holds(dtype: DType, value: Scalar | TensorValue, subject: str, span: Span) -> None:
    """Refuses to put a complex `value` into `subject`, if that has the real type `dtype`."""
    if value.dtype.is_complex and not dtype.is_complex:
        message = f"{subject} is {dtype}, which cannot hold a complex number"
        note = "take `real(…)`, `imag(…)` or `abs(…)` of it, or use a complex type"
        raise ShapeError(message, span, note=note)


def literal(value: Number) -> Scalar:
    dtype = BOOL if isinstance(value, bool) else F64 if isinstance(value, float) else I64
    if dtype is I64 and value >= 2**63:
        return Scalar(const(value, U64), U64)
    return Scalar(const(value, dtype), dtype, weak=True, literal=True)


def weak(e: Expr) -> Scalar:
    """A size, index, attribute or condition."""
    return Scalar(e, e.dtype, weak=True)


def drawn(draws: Draws, below_one: bool = False) -> Scalar:
    return Scalar(draws.double, F64, weak=True, single=draws.single, below_one=below_one)


def promote(*values: Scalar) -> tuple[DType, bool]:
    """The type of arithmetic on `values`, and whether it is weak."""
    floats = [v for v in values if v.dtype.is_float]
    if not floats:
        return U64 if any(v.dtype is U64 for v in values) else I64, all(v.weak for v in values)
    strong = [v.dtype for v in floats if not v.weak]
    is_complex = any(v.dtype.is_complex for v in floats)
    if not strong:
        return C128 if is_complex else F64, True
    dtype = strong[0]
    for other in strong:
        dtype = wider_float(dtype, other)
    return dtype.complex if is_complex else dtype, False


def unify(*values: Scalar) -> tuple[DType, bool]:
    """The type of a choice among `values`, which keep their type where they all fit it."""
    if all(v.dtype is BOOL for v in values):
        return BOOL, all(v.weak for v in values)
    strong = [v.dtype for v in values if not v.weak]
    if any(v.dtype.is_float for v in values) or not strong:
        return promote(*values)
    low = min(v.expr.bounds[0] if v.weak else v.dtype.range[0] for v in values)
    high = max(v.expr.bounds[1] if v.weak else v.dtype.range[1] for v in values)
    # The type must not depend on whether a size happens to be known, so only literals adapt.
    if all(not v.weak or v.dtype is BOOL or v.literal for v in values):
        for dtype in strong:
            if dtype is not BOOL and dtype.range[0] <= low and high <= dtype.range[1]:
                return dtype, False
        if len(strong) == len(values) and U64 not in strong:
            return narrowest(low, high), False
    return promote(*values)


def depends_on_data(value: Value) -> bool:
    if isinstance(value, tuple):
        return not all(item.static for item in value)
    return isinstance(value, TensorValue) or (isinstance(value, Scalar) and not value.static)


def describe(value: Value) -> str:
    match value:
        case Scalar(dtype=dtype) if dtype.is_complex:
            return "a complex number"
        case Scalar(dtype=dtype):
            return "a float" if dtype.is_float else "a bool" if dtype is BOOL else "an integer"
        case tuple():
            return "a tuple"
        case TensorValue():
            return "a tensor"
        case DType():
            return "a type"
        case str():
            return "a string"
    return "`none`"


def as_scalar(value: Value, span: Span) -> Scalar:
    if isinstance(value, Scalar):
        return value
    if isinstance(value, TensorValue):
        if not value.shape:
            return value.read(())
        note = f"give it subscripts, as in `{span.text}[i]` or `{span.text}[*i]`"
        raise CompileError(f"`{span.text}` is a whole tensor", span, note=note)
    if value is None:
        note = "test for it first, with `has(input)` or `attribute == none`"
        raise AbsentError(f"`{span.text}` was not given", span, note=note)
    raise CompileError(f"expected a number, but this is {describe(value)}", span)


def as_vector(value: Value, span: Span) -> Vector:
    """A tuple; a number counts as a tuple of one."""
    return value if isinstance(value, tuple) else (as_scalar(value, span),)


def truth(value: Scalar) -> Expr:
    return value.stored(BOOL)
