"""Index arithmetic. On vectors and on a GPU it is done in 32 bits wherever the bounds allow.

Indices are `i64` in the IR. A vector of them takes twice the registers of a vector of `f32`, and a
GPU needs several instructions for each 64-bit operation. Results are extended to 64 bits again,
and LLVM removes an extension that is followed by a truncation.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Sequence
from typing import Protocol

from einsmith.backends.llvm import operators
from einsmith.backends.llvm.code import I32, I64, Code, Value, like, numbers, width
from einsmith.frontend.ir import algebra, dtypes
from einsmith.frontend.ir.nodes import Apply, Const, Expr, Interval, Poly
from einsmith.lowering.loop_ir.loops import lane_of

_FAR = 2**30
"""A distance from zero that the lanes of one vector cannot span."""
_NARROWABLE = ("floordiv", "mod", "minimum", "maximum", "lt", "le", "eq")


class Emitter(Protocol):
    """What this module needs of `expressions.Expressions`."""

    code: Code
    narrow_scalars: bool

    def __call__(self, root: Expr) -> Value: ...


def is_narrow(bounds: Interval) -> bool:
    """Whether every value within `bounds`, and its negation, fits 32 bits."""
    return bounds[0] > -(2**31) and bounds[1] < 2**31


def _narrowing_pays(emit: Emitter, values: Iterable[Value]) -> bool:
    return emit.narrow_scalars or any(width(value) > 1 for value in values)


def _magnitude(e: Poly) -> int:
    """A bound on every partial product and sum."""
    return sum(
        abs(c) * math.prod(max(1, *map(abs, atom.bounds)) for atom in m) for m, c in e.terms.items()
    )


def polynomial(emit: Emitter, e: Poly) -> Value:
    code, b = emit.code, emit.code.b
    atoms = {atom: emit(atom) for atom in e.args}
    narrow = is_narrow(e.unwrapped) and _narrowing_pays(emit, atoms.values())
    if not narrow and (shift := e.terms.get(())):
        # The offsets within a register tile differ only in their constant, and so share the rest.
        rest = emit(e - shift)
        return b.add(rest, like(rest, shift))
    # Told that nothing wraps, LLVM moves constants into a GPU's addressing mode.
    flags = ["nsw"] if narrow and emit.narrow_scalars and _magnitude(e) < 2**31 else []
    terms = []
    for monomial, coefficient in e.terms.items():
        scale = [I64(coefficient)] if coefficient != 1 or not monomial else []
        factors = sorted([*scale, *(atoms[atom] for atom in monomial)], key=width)
        if narrow:
            factors = [code.resized(factor, 32, True) for factor in factors]
        terms.append(functools.reduce(lambda x, y: b.mul(*code.alike(x, y), flags=flags), factors))
    # Scalars come first, so that they are combined before they are broadcast.
    terms.sort(key=width)
    total = functools.reduce(lambda x, y: b.add(*code.alike(x, y), flags=flags), terms)
    return code.resized(total, 64, True)


def nonneg(emit: Emitter, e: Expr) -> Value:
    """`e >= 0`. For `base + c * lane` it compares `base`, clamped to 32 bits, with constants."""
    code, b = emit.code, emit.code.b
    parts = algebra.linear(e, lane) if (lane := lane_of(e)) else None
    if lane and parts and isinstance(parts[0], Const) and abs(parts[0].value) * lane.width < _FAR:
        base = emit(parts[1])
        if not is_narrow(parts[1].bounds):
            base = operators.operate(code, "minimum", dtypes.I64, base, I64(_FAR))
            base = operators.operate(code, "maximum", dtypes.I64, base, I64(-_FAR))
        least = numbers(I32, [-n * int(parts[0].value) for n in range(lane.width)])
        return b.icmp_signed(">=", code.splat(code.resized(base, 32, True), lane.width), least)
    value = emit(e)
    if _narrowing_pays(emit, [value]) and is_narrow(e.bounds):
        value = code.resized(value, 32, True)
    return b.icmp_signed(">=", value, like(value, 0))


def operate(emit: Emitter, e: Apply, args: Sequence[Value]) -> Value:
    """An operator on `i64`. A division becomes a shift, or unsigned, if the bounds allow."""
    code, op, dtype = emit.code, e.op, dtypes.I64
    fits = op in _NARROWABLE and all(is_narrow(arg.bounds) for arg in e.args)
    # A 64-bit division is slow even on a scalar.
    narrow = fits and (_narrowing_pays(emit, args) or op in ("floordiv", "mod"))
    if narrow:
        args, dtype = [code.resized(arg, 32, True) for arg in args], dtypes.I32
    if op in ("floordiv", "mod"):
        low, high = e.args[1].bounds
        if low == high > 0 and low & (low - 1) == 0:
            op, number = ("shr", low.bit_length() - 1) if op == "floordiv" else ("and", low - 1)
            args = [args[0], like(args[0], number)]
        elif low > 0 and e.args[0].bounds[0] >= 0:
            op = "udiv" if op == "floordiv" else "urem"
    result = operators.operate(code, op, dtype, *args)
    return code.resized(result, 64, True) if narrow and e.dtype is dtypes.I64 else result
