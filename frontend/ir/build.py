"""Constructors that simplify as they build. No rule here reassociates floats."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Sequence

import numpy as np

from einsmith.frontend.ir import algebra, semantics
from einsmith.frontend.ir.dtypes import BOOL, F32, F64, I64, DType
from einsmith.frontend.ir.nodes import (
    FALSE,
    ONE,
    TRUE,
    ZERO,
    Apply,
    Const,
    Expr,
    Number,
    Read,
    Reduce,
    Reducer,
    Tensor,
    Var,
    const,
    intern,
    node,
)

_MAX_MULTIPLIED_POWER = 100
"""A whole power of a complex number below this is a product, as in NumPy."""


@functools.lru_cache(maxsize=1 << 13)
def apply(op: str, *args: Expr) -> Expr:
    """`op` on operands of one type."""
    operand = args[-1].dtype
    assert all(arg.dtype is operand for arg in args), (op, args)
    if operand is I64 and op in ("add", "sub", "mul", "neg"):
        return _ring(op, args)
    if op == "complex":
        return complex_(*args)
    dtype = BOOL if op in semantics.COMPARISONS else operand
    if operand.is_complex:
        assert op in semantics.ON_COMPLEX, op
        dtype = operand.real if op in ("real", "imag", "abs") else dtype
        return node(op, args, dtype) if (simple := _complex(op, args)) is None else simple
    if all(isinstance(arg, Const) for arg in args):
        return _fold(op, dtype, args)
    if operand is BOOL:
        simple = _logic(op, args)
    elif operand.is_float:
        simple = _float(op, args)
    else:
        simple = _index(op, args) if operand is I64 else None
    return node(op, args, dtype) if simple is None else simple


def _fold(op: str, dtype: DType, args: Sequence[Expr]) -> Const:
    arrays = [np.asarray(arg.value, arg.dtype.numpy) for arg in args if isinstance(arg, Const)]
    return const(semantics.compute(op, dtype, *arrays).item(), dtype)


def is_constant(e: Expr, value: Number) -> bool:
    return isinstance(e, Const) and e.value == value


def _ring(op: str, args: tuple[Expr, ...]) -> Expr:
    if op == "mul":
        return algebra.mul(*args)
    if op == "neg":
        return algebra.add(ZERO, args[0], -1)
    return algebra.add(args[0], args[1], 1 if op == "add" else -1)


def _index(op: str, args: tuple[Expr, ...]) -> Expr | None:
    a, b = args[0], args[-1]
    ordered = algebra.exact(a) and algebra.exact(b)
    match op:
        case "floordiv":
            return algebra.floordiv(a, b)
        case "mod":
            return algebra.mod(a, b)
        case "minimum" | "maximum":
            return algebra.extremum(op, a, b)
        case "nonneg":
            return algebra.nonneg(a)
        case "clamp":
            inside = in_range([a], [b]) is TRUE
            return a if inside else node(op, args, I64, (0, b.bounds[1] - 1))
        case "lt" | "le" if ordered:
            return algebra.nonneg(b - a - int(op == "lt"))
        case "eq" if ordered:
            above, below = algebra.nonneg(a - b), algebra.nonneg(b - a)
            if isinstance(above, Const) or isinstance(below, Const):
                return above & below
        case "ne":
            return ~a.equals(b)
        case "and" if a.bounds[0] >= 0 or b.bounds[0] >= 0:
            return node(op, args, I64, (0, min(x.bounds[1] for x in args if x.bounds[0] >= 0)))
        case "or" | "xor" if a.bounds[0] >= 0 and b.bounds[0] >= 0:
            return node(op, args, I64, (0, 2 ** max(a.bounds[1], b.bounds[1]).bit_length() - 1))
        case "shr" | "shl" if b.bounds[0] >= 0 and b.bounds[1] < I64.bits:
            corners = [x >> n if op == "shr" else x << n for x in a.bounds for n in b.bounds]
            return node(op, args, I64, (min(corners), max(corners)))
    return None


def _logic(op: str, args: tuple[Expr, ...]) -> Expr | None:
    match op, args:
        case "not", (Apply("not", (inner,)),):
            return inner
        case "not", (Apply("nonneg", (e,)),):
            return algebra.nonneg(-1 - e)
        case "xor", (a, b) if a is FALSE or b is FALSE:
            return b if a is FALSE else a
        case (("and" | "or"), (a, b)):
            neutral, absorbing = (TRUE, FALSE) if op == "and" else (FALSE, TRUE)
            if a is neutral or a is b:
                return b
            if b is neutral or a is absorbing:
                return a
            if b is absorbing:
                return b
    return None


def _float(op: str, args: tuple[Expr, ...]) -> Expr | None:
    match op, args:
        case ("add" | "sub", (a, Const(0))) | ("add", (Const(0), a)):
            return a
        case ("mul" | "div" | "mul_no_nan" | "pow", (a, Const(1))) | ("mul", (Const(1), a)):
            return a
        case "neg", (Apply("neg", (a,)),):
            return a
        case "add", (a, Apply("neg", (b,))):
            return a - b
        case "mul_no_nan", (Const(0) as zero, _):
            return zero
        case "mul_no_nan", (Const() as a, b):
            return a * b
        case "mul_no_nan", (a, Const(factor) as b) if math.isfinite(factor):
            return -a if factor == -1 else a * b
        case "mul_no_nan", (Apply("select", (condition, a, Const(0) as zero)), b):
            return select(condition, apply(op, a, b), zero)
        case "pow", (a, Const(0)):
            return const(1, a.dtype)
        case "pow", (a, Const(2 | 3 | 4 as exponent)):
            return a * a if exponent == 2 else a * a * (a if exponent == 3 else a * a)
        case "pow", (a, Const(-1)):
            return 1 / a
        case "stop_gradient", (a,) if not a.reads_memory:
            return a
    return None


def _complex(op: str, args: tuple[Expr, ...]) -> Expr | None:
    dtype = args[0].dtype
    match op, args:
        case "real" | "imag", (Const(value),):
            return const(value if op == "real" else 0, dtype.real)
        case "real" | "imag", (Apply("complex", parts),):
            return parts[op == "imag"]
        case "conj", (Apply("conj", (z,)),):
            return z
        case "sub", (Const(a), Const(b)):
            return const(a - b, dtype)
        case "eq" | "ne", (Const(a), Const(b)):
            return const((a == b) == (op == "eq"), BOOL)
        case "pow", (z, Const(0.5)):
            return apply("sqrt", z)
        case "pow", (z, Const(n)) if 1 < abs(n) < _MAX_MULTIPLIED_POWER and n % 1 == 0:
            half = apply("pow", z, const(abs(n) // 2, dtype))
            power = half * half * z if n % 2 else half * half
            return power if n > 0 else 1 / power
    return _float(op, args)


def complex_(re: Expr, im: Expr) -> Expr:
    """The complex number with these parts, which are both `f32` or both `f64`."""
    assert re.dtype is im.dtype is re.dtype.complex.real, (re, im)
    match re, im:
        case Const(value), _ if im is const(0, im.dtype):
            return const(value, re.dtype.complex)
        case Apply("real", (z,)), Apply("imag", (w,)) if z is w:
            return z
    return node("complex", (re, im), re.dtype.complex)


def real(e: Expr) -> Expr:
    return apply("real", e) if e.dtype.is_complex else e


def imag(e: Expr) -> Expr:
    return apply("imag", e) if e.dtype.is_complex else const(0, e.dtype)


def conj(e: Expr) -> Expr:
    return apply("conj", e) if e.dtype.is_complex else e


def select(condition: Expr, a: Expr, b: Expr) -> Expr:
    """`a` where `condition` holds, else `b`."""
    assert condition.dtype is BOOL and a.dtype is b.dtype, (condition, a, b)
    if isinstance(condition, Const):
        return a if condition.value else b
    if a is b:
        return a
    if isinstance(condition, Apply) and condition.op == "not":
        return select(condition.args[0], b, a)
    if a.dtype is BOOL and b is FALSE:
        return condition & a
    if isinstance(a, Apply) and a.op == "select" and a.args[2] is b and isinstance(b, Const):
        return select(all_of([condition, a.args[0]]), a.args[1], b)
    if isinstance(a, Read) and b is const(0, b.dtype):
        implied = conjuncts(in_range(a.args, a.tensor.shape))
        if all(part in implied for part in conjuncts(condition)):
            return a
    bounds = min(a.bounds[0], b.bounds[0]), max(a.bounds[1], b.bounds[1])
    return node("select", (condition, a, b), a.dtype, bounds)


def where(condition: Expr, value: Expr, otherwise: Number = 0) -> Expr:
    return select(condition, value, const(otherwise, value.dtype))


def is_masked(e: Expr) -> bool:
    """Whether `e` is what `where` makes: zero unless its first operand holds."""
    return isinstance(e, Apply) and e.op == "select" and e.args[2] is const(0, e.dtype)


def minimum(a: Expr, b: Expr | Number) -> Expr:
    return apply("minimum", a, b if isinstance(b, Expr) else const(b, a.dtype))


def maximum(a: Expr, b: Expr | Number) -> Expr:
    return apply("maximum", a, b if isinstance(b, Expr) else const(b, a.dtype))


def cast(e: Expr, dtype: DType) -> Expr:
    if e.dtype is dtype:
        return e
    if dtype.is_complex:
        return complex_(cast(real(e), dtype.real), cast(imag(e), dtype.real))
    if e.dtype.is_complex:
        assert dtype is BOOL, "a cast never drops an imaginary part"
        return e.differs(0)
    match e:
        case Const():
            return _fold("cast", dtype, [e])
        case Apply("cast", (inner,)) if _widens(inner, e.dtype):
            return cast(inner, dtype)
        case Apply("select", (condition, a, b)) if isinstance(a, Const) or isinstance(b, Const):
            return select(condition, cast(a, dtype), cast(b, dtype))
    if dtype is BOOL:
        return cast(e, e.dtype.computed).differs(0)
    return node("cast", (e,), dtype, None if e.dtype.is_float else e.bounds)


def _widens(e: Expr, dtype: DType) -> bool:
    """Whether every value of `e` is a value of `dtype`."""
    if e.dtype.is_float:
        return dtype is F64 or (dtype is F32 and e.dtype is not F64)
    return dtype.is_integer and dtype.range[0] <= e.bounds[0] and e.bounds[1] <= dtype.range[1]


def bitcast(e: Expr, dtype: DType) -> Expr:
    folded = _fold("bitcast", dtype, [e]) if isinstance(e, Const) else None
    # A constant NaN has no sign or payload, so it would lose the bits.
    return node("bitcast", (e,), dtype) if folded is None or math.isnan(folded.value) else folded


def conjuncts(condition: Expr) -> list[Expr]:
    if isinstance(condition, Apply) and condition.op == "and":
        return [part for side in condition.args for part in conjuncts(side)]
    return [] if condition is TRUE else [condition]


def all_of(conditions: Iterable[Expr]) -> Expr:
    parts = dict.fromkeys(part for condition in conditions for part in conjuncts(condition))
    return functools.reduce(lambda a, b: a & b, parts, TRUE)


def either(a: Expr, b: Expr) -> Expr:
    """`a | b`, with the conjuncts that they share taken out: `(p & q) | (p & ~q)` is `p`."""
    if a is b or a is TRUE or b is FALSE:
        return a
    if b is TRUE or a is FALSE:
        return b
    left, right = conjuncts(a), conjuncts(b)
    shared = set(left).intersection(right)
    a, b = (all_of(part for part in side if part not in shared) for side in (left, right))
    opposite = any(set(conjuncts(~x)) >= set(conjuncts(y)) for x, y in ((a, b), (b, a)))
    return all_of([*(part for part in left if part in shared), TRUE if opposite else a | b])


def implied(condition: Expr, facts: Sequence[Expr]) -> bool:
    """Whether `condition` holds wherever all the `facts` do."""
    known = [f.args[0] for f in facts if isinstance(f, Apply) and f.op == "nonneg"]

    def follows(part: Expr) -> bool:
        if part in facts:
            return True
        if not isinstance(part, Apply) or part.op != "nonneg":
            return False
        e = part.args[0]
        return algebra.proves(e) or any(algebra.proves(e - fact) for fact in known)

    return FALSE in facts or all(map(follows, conjuncts(condition)))


def in_range(indices: Iterable[Expr], shape: Iterable[Expr]) -> Expr:
    """The condition that each index lies within its extent."""
    parts = []
    for index, extent in zip(indices, shape):
        if not algebra.proves(index):
            parts.append(index >= 0)
        if not (algebra.exact(index) and algebra.proves(extent - index - 1)):
            parts.append(index < extent)
    return all_of(parts)


def read(tensor: Tensor, indices: Iterable[Expr]) -> Expr:
    indices = tuple(indices)
    assert len(indices) == len(tensor.shape), (tensor, indices)
    constant = [(i, n) for i, n in zip(indices, tensor.shape) if not i.free]
    if ZERO in tensor.shape or any(in_range([i], [n]) is FALSE for i, n in constant):
        return const(0, tensor.dtype)
    return intern((tensor, indices), lambda: Read(tensor, indices))


def clamp(index: Expr, extent: Expr) -> Expr:
    """`index` if it is at least 0 and less than `extent`, and otherwise 0."""
    return apply("clamp", index, maximum(extent, 1))


def domain(axes: Iterable[Var], guard: Expr) -> Expr:
    """The condition that `axes` are in their ranges and satisfy `guard`."""
    ranges = [axis.range.contains(axis) for axis in axes if axis.is_ragged]
    return all_of([*ranges, guard]) if ranges else guard


def reduce(
    reducer: Reducer, axes: Iterable[Var], body: Expr, guard: Expr = TRUE, rank: Expr | None = None
) -> Expr:
    """A `Reduce`. Its body and guard refer to each axis as `axis.value`."""
    assert reducer.takes_rank is (rank is not None), reducer
    axes = tuple(axis for axis in axes if axis.bound is not ONE)
    empty = reducer.empty(body.dtype)
    if not reducer.positional:
        while isinstance(body, Apply) and body.op == "select" and body.args[2] is empty:
            guard, body = all_of([guard, body.args[0]]), body.args[1]
    if guard is FALSE or any(axis.bound is ZERO for axis in axes):
        return empty
    if not axes or (body is empty and not reducer.positional):
        return select(guard, reducer.finish(reducer.lift(body, ZERO)), empty)
    key = reducer, axes, body, guard, rank
    return intern(key, lambda: Reduce(*key))
