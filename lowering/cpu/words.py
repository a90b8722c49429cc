"""Words: rewrites a contraction of narrow numbers for dot-product instructions.

Such an instruction takes 32 bits of each operand, which hold two `bf16`, two `i16` or four bytes,
and adds their products to one accumulator. So the terms along a reduced axis are put in words:

    y[i] = sum[k < 64] of f32(a[i * 64 + k]) * f32(b[k])
        ->   y[i] = sum[k < 32] of dot(word(a[i * 64 + k * 2 + part]), word(b[k * 2 + part]))

The result is an ordinary nest, which any form can run. Packing then stores whole words, which is
the layout that the instructions want. If the axis does not fill its last word, zeros do.

An operand qualifies by its values, whatever its type: a `bf16` under a mask or a ReLU is still one,
and so is an integer up to 256. No operand is ever rounded.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

from einsmith.frontend.ir import algebra, build, dtypes, reducers, rewrite
from einsmith.frontend.ir.dtypes import BF16, DIGITS, F32, I8, I16, I32, I64, U8, U16, U32, DType
from einsmith.frontend.ir.nodes import ONE, TRUE, ZERO, Apply, Const, Expr, Poly, Var, const
from einsmith.lowering import cost
from einsmith.lowering.contraction import BYTE_PAIRS, fits
from einsmith.lowering.loop_ir import loops, traverse
from einsmith.lowering.loop_ir.loops import Load, Part, Word
from einsmith.lowering.nests import ragged, vectors
from einsmith.lowering.nests.nest import Nest
from einsmith.lowering.target import DotProducts

_INTEGER_PAIRS = (*BYTE_PAIRS, ((I16, I16), DotProducts.PMADDWD | DotProducts.VNNI))
"""The types of operands, fastest first, and the instructions that take them."""
_BF16_PAIR = (BF16, BF16), DotProducts.BF16 | DotProducts.AMX_BF16


class NarrowProduct(NamedTuple):
    """The term of a sum, as dot-product instructions take it."""

    operands: tuple[Expr, ...]
    types: tuple[DType, DType]
    instructions: DotProducts
    """Those of the target that can."""

    @staticmethod
    def of(term: Expr, available: DotProducts) -> NarrowProduct | None:
        # A plain sum of small integers is their product with ones.
        is_product = isinstance(term, Apply) and term.op == "mul"
        operands = term.args if is_product else (term, const(1, term.dtype))
        if term.dtype is I32:
            pairs = [pair for pair in _INTEGER_PAIRS if all(map(fits, operands, pair[0]))]
        else:
            pairs = [_BF16_PAIR] if is_product and all(map(is_bf16, operands)) else []
        for types, instructions in pairs:
            if instructions & available:
                return NarrowProduct(operands, types, instructions & available)
        return None

    @property
    def parts(self) -> int:
        return U32.bits // self.types[0].bits


class InWords(NamedTuple):
    nest: Nest
    """Its one term is a `Dot`."""
    axis: Var
    """The axis of the original nest whose terms are grouped."""
    word_axis: Var
    """What takes its place."""
    instructions: DotProducts
    """Those of the target that can run it."""


def in_words(nest: Nest, available: DotProducts) -> InWords | None:
    """`nest` as a sum of `Dot`s, if one of the `available` instructions can take its terms."""
    result, *others = nest.results
    term = result.store.value
    if others or nest.ragged or term.reduces or result.reducer is not reducers.SUM:
        return None
    if (found := NarrowProduct.of(term, available)) is None:
        return None
    part, types = Part(found.parts), found.types
    axes = [a for a in reversed(nest.reduced) if a.extent.bounds[1] > part.count]
    if not (axes := [axis for axis in axes if axis not in result.guard.free]):
        return None

    operands = list(map(_narrowed, found.operands, types))
    axis = min(axes, key=lambda axis: _price(axis, part.count, operands))
    word_axis = Var(axis.name, algebra.ceildiv(axis.extent, part.count))
    index = word_axis.value * part.count + part
    inside = TRUE if is_multiple(axis.extent, part.count) else index < axis.extent
    a, b = (
        loops.word(_masked(rewrite.substitute(e, {axis: index}), inside), part) for e in operands
    )
    support = _in_any_part(rewrite.substitute(result.support, {axis: index}), part)
    store = replace(result.store, value=loops.dot(a, b, types))
    reduced = tuple(word_axis if other is axis else other for other in nest.reduced)
    grouped = Nest(nest.kept, reduced, (replace(result, store=store, support=support),))
    return InWords(grouped, axis, word_axis, found.instructions)


def _price(axis: Var, count: int, operands: Iterable[Expr]) -> float:
    """A score for grouping along `axis`. Full words matter most, and then operands in place."""
    length = cost.length(axis)
    runs = sum(vectors.stride(load.offset, axis) == 1 for load in traverse.loads(*operands))
    return -(-length // count) * count / length - 0.02 * runs


def is_multiple(extent: Expr, count: int) -> bool:
    if isinstance(extent, Apply) and extent.op in ("minimum", "maximum"):
        return all(is_multiple(side, count) for side in extent.args)
    return algebra.mod(extent, const(count)) is ZERO


def _in_any_part(condition: Expr, part: Part) -> Expr:
    """Something that holds if `condition` does for some value of `part`."""
    weaker = []
    for conjunct in build.conjuncts(condition):
        slope = ragged.linear_condition(conjunct, part)[0] if part in conjunct.free else ONE
        if isinstance(slope, Const) and slope.value:
            weakest = const(part.count - 1 if slope.value > 0 else 0)
            weaker.append(rewrite.substitute(conjunct, {part: weakest}))
    return build.all_of(weaker)


def _masked(e: Expr, condition: Expr) -> Expr:
    """`e` where `condition` holds, and elsewhere zero, for which it loads nothing."""
    if isinstance(e, Load):
        return loops.load(e.buffer, e.offset, build.all_of([e.guard, condition]))
    return build.where(condition, vectors.guard_loads(e, condition))


def is_bf16(e: Expr) -> bool:
    """Whether `e` is an `f32` of which every value is also a `bf16`."""
    match e:
        case _ if e.dtype is not F32:
            return False
        case Const(value):
            return const(value, BF16).value == value
        case Apply("cast", (inner,)) if not inner.dtype.is_float:
            return max(map(abs, inner.bounds)) <= 1 << DIGITS[BF16]
        case Apply("cast", (inner,)):
            return inner.dtype is BF16
        case Apply("neg" | "abs" | "maximum" | "minimum", args) | Apply("select", (_, *args)):
            return all(map(is_bf16, args))
    return False


def narrowest(value: Expr) -> Expr:
    """`value` in the smallest type that holds it, for a copy that these instructions may read."""
    if value.dtype.is_integer:
        return build.cast(value, dtypes.narrowest(*value.bounds))
    return build.cast(value, BF16) if is_bf16(value) else value


def _narrowed(e: Expr, dtype: DType) -> Expr:
    """The bits of `e` as a `dtype`, which holds all its values."""
    match e:
        case Apply("select", (condition, a, b)):
            a, b = _narrowed(a, dtype), _narrowed(b, dtype)
            if isinstance(a, Load) and b is const(0, b.dtype) and not condition.reads_memory:
                return _masked(a, condition)
            return build.select(condition, a, build.cast(b, a.dtype))
        case Apply("cast", (inner,)) if inner.dtype is BF16:
            return inner
    if dtype is not BF16:
        return _low_bits(e, dtype)
    if isinstance(e, Const):
        return const(e.value, BF16)
    return build.bitcast(build.cast(build.bitcast(e, U32) >> BF16.bits, U16), BF16)


def _low_bits(e: Expr, dtype: DType) -> Expr:
    """`e` in an integer type of the size of `dtype`, with as much as can be computed in that."""

    def typed(x: Expr, own: DType = dtype) -> Expr:
        return build.cast(_low_bits(x, dtype), own)

    match e:
        case Apply("cast", (inner,)) if inner.dtype.is_integer and e.dtype.bits > dtype.bits:
            return _low_bits(inner, dtype)
        case Poly() if e.reads_memory:
            total: Expr = const(e.terms.get((), 0), dtype)
            for monomial, coefficient in e.terms.items():
                product: Expr = const(coefficient, dtype)
                for atom in monomial:
                    product = product * typed(atom)
                total = total + product if monomial else total
            return total
        case Apply("and" | "or" | "xor" as op, (a, b)) if e.dtype is I64:
            return build.apply(op, typed(a), typed(b))
        case Apply("shr", (a, b)) if e.dtype is I64 and fits(b, U8):
            for own in (U8, I8) if dtype.bits == U8.bits else (U16, I16):
                if fits(a, own) and fits(b, own):
                    return typed(a, own) >> typed(b, own)
    return e if e.dtype.is_integer and e.dtype.bits == dtype.bits else build.cast(e, dtype)


def load_cycles(accesses: Iterable[Expr], axis: Var | None, width: int) -> float:
    """What the `loads` of some expressions cost for a vector along `axis`, with making words."""
    cycles = 0.0
    for e in accesses:
        if isinstance(e, Load):
            cycles += _access_cycles(e, axis, width)
        elif isinstance(e, Word):
            own, count = traverse.loads(e.value), e.part.count
            if e.is_run(axis):
                cycles += sum(_access_cycles(load, e.part, width * count) for load in own)
            else:
                each = sum(_access_cycles(load, axis, width) for load in own) + 2 * cost.OPERATION
                cycles += count * each + (count - 1) * cost.arithmetic(e.value)
    return cycles


def _access_cycles(load: Load, axis: Var | None, width: int) -> float:
    """Lanes that share elements, as numbers of 4 bits do, take one load and a shuffle."""
    if axis and axis in load.offset.free and not algebra.linear(load.offset, axis):
        for atom in algebra.terms(load.offset):
            match atom:
                case (Apply("floordiv", (index, Const())) as quotient,):
                    slope, rest = algebra.split(load.offset, quotient)
                    if slope is ONE and vectors.stride(index, axis) == 1 and axis not in rest.free:
                        return 3 * cost.OPERATION
    return vectors.access_cycles(load.offset, axis, width)


def loads(*roots: Expr) -> list[Expr]:
    """The loads of `roots`, where a whole word counts as one."""
    nodes = rewrite.walk(*roots, enter=lambda e: not isinstance(e, Word))
    return [e for e in nodes if isinstance(e, Load | Word) and e.reads_memory]
