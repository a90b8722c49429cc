"""Narrowing: gives a sum of products of small integers the form that dot-product instructions take.

The language multiplies and adds in 64 bits. If the bounds of both factors fit 16 bits, their
product is an `i32`, and so is the sum if it cannot overflow. With `x: u8[M, 64]` and `w: i8[64]`:

    y[m] = sum[k](i64(x[m, k]) * i64(w[k]))   ->   y'[m]: i32 = sum[k](i32(x[m, k]) * i32(w[k]))
                                                   y[m] = i64(y'[m])

An integer term is a polynomial, so `(x - zero) * w` arrives as `x * w - zero * w`. What does not
vary with both factors becomes a sum of its own, which has fewer axes and so costs little.

x86's instructions for bytes multiply an unsigned one by a signed one, and most of Arm's two of one
kind. If the factors are not such a pair, one is shifted, and another such sum makes up for it:

    sum(x * w)   ->   sum(x * (w + 128)) - 128 * sum(x)

Every step holds in wrapping arithmetic, so no result changes. A GPU's program is left as it is.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from einsmith.frontend.ir import algebra, build, reducers, rewrite
from einsmith.frontend.ir import program as ir
from einsmith.frontend.ir.dtypes import I16, I32, I64, U8, DType
from einsmith.frontend.ir.nodes import (
    TRUE,
    ZERO,
    Expr,
    Monomial,
    Poly,
    Reduce,
    Var,
    age,
    any_ragged,
    product,
)
from einsmith.frontend.transforms.materialize import materialize
from einsmith.lowering import cost
from einsmith.lowering.contraction import BYTE_PAIRS, fits
from einsmith.lowering.target import Cpu, Gpu


def narrow_integer_sums(program: ir.Program, target: Cpu | Gpu) -> ir.Program:
    if not isinstance(target, Cpu):
        return program
    pairs = [types for types, instructions in BYTE_PAIRS if instructions & target.dot_products]
    changed = False

    def rule(stage: ir.Stage, steps: tuple[Var, ...]) -> list[ir.Statement]:
        nonlocal changed
        if isinstance(stage, ir.Define) and isinstance(stage.value, Reduce):
            if (value := _narrowed(stage.value, pairs)) is not None:
                stage, changed = replace(stage, value=value), True
        return [stage]

    body = ir.expand(program.body, rule)
    return program.with_body(materialize(body)) if changed else program


def _narrowed(e: Reduce, pairs: Sequence[tuple[DType, DType]]) -> Expr | None:
    if e.reducer is not reducers.SUM or not isinstance(e.body, Poly) or any_ragged(e.axes):
        return None
    factors = next((f for f in _factorizations(e) if all(fits(x, I16) for x in f)), None)
    if factors is None:
        return None
    lhs, rhs = factors
    if pairs and e.guard.free.isdisjoint(e.axes):
        lhs, rhs = _as_bytes(lhs, rhs, pairs)
    rest = e.body - lhs * rhs
    if rest is not ZERO and (not e.guard.free.isdisjoint(e.axes) or e.guard.reads_memory):
        return None

    # If the whole fits, it does not matter that one of the sums that make it up may wrap.
    count = math.prod(axis.extent.bounds[1] for axis in e.axes)
    dtype = I32 if count * max(map(abs, e.body.bounds)) <= I32.range[1] else I64

    def total(term: Expr, guard: Expr = TRUE) -> Expr:
        axes, values = rewrite.fresh_axes(e.axes, {})
        term, guard = (rewrite.substitute(x, values) for x in (build.cast(term, dtype), guard))
        return build.reduce(reducers.SUM, axes, term, guard)

    value = total(build.cast(lhs, I32) * build.cast(rhs, I32), e.guard)
    for varying, scale in _by_varying_atoms(rest, e).items():
        if varying:
            value += total(product(varying)) * build.cast(scale, dtype)
        else:
            value += build.cast(product(axis.extent for axis in e.axes) * scale, dtype)
    return build.cast(value if rest is ZERO else build.where(e.guard, value), I64)


def _by_varying_atoms(polynomial: Expr, e: Reduce) -> dict[Monomial, Expr]:
    """What multiplies each product of atoms that vary within `e`."""
    scales: dict[Monomial, Expr] = {}
    for monomial, coefficient in algebra.terms(polynomial).items():
        varying = tuple(atom for atom in monomial if not atom.free.isdisjoint(e.axes))
        fixed = tuple(atom for atom in monomial if atom not in varying)
        scales[varying] = scales.get(varying, ZERO) + product(fixed) * coefficient
    return scales


def _factorizations(e: Reduce) -> Iterator[tuple[Expr, Expr]]:
    """Pairs whose product has every monomial of the term in which several atoms vary."""
    scales = _by_varying_atoms(e.body, e)
    products = {m: scale for m, scale in scales.items() if len(m) > 1}
    if not products or any(scale.free or scale.reads_memory for scale in products.values()):
        return
    whole = sum((product(m) * scale for m, scale in products.items()), start=ZERO)
    atoms = list(dict.fromkeys(atom for monomial in products for atom in monomial))
    # The rhs is what varies along some kept axis. In a dot product nothing tells the sides apart.
    sides = [{atom for atom in atoms if axis in atom.free} for axis in sorted(e.free, key=age)]
    first, *_ = products
    for side in (*sides, {first[0]}):
        left = tuple(atom for atom in first if atom not in side)
        right = tuple(atom for atom in first if atom in side)
        if len(products) > 1:
            lhs, rhs = _cofactor(whole, right, side), _cofactor(whole, left, set(atoms) - side)
        else:
            left, right = (left, right) if left else (right[:1], right[1:])
            lhs, rhs = product(left) * products[first], product(right)
        for sign in (1, -1):
            if lhs * rhs * sign is whole and lhs.reads_memory and rhs.reads_memory:
                yield lhs * sign, rhs


def _cofactor(polynomial: Expr, monomial: Monomial, side: set[Expr]) -> Expr:
    """The sum of the terms whose atoms from `side` are just `monomial`, without those atoms."""
    return algebra.from_terms(
        (tuple(atom for atom in m if atom not in side), coefficient)
        for m, coefficient in algebra.terms(polynomial).items()
        if tuple(atom for atom in m if atom in side) == monomial
    )


def _as_bytes(lhs: Expr, rhs: Expr, pairs: Sequence[tuple[DType, DType]]) -> tuple[Expr, Expr]:
    """The factors, shifted to have the types of one of `pairs`, or as they are if none can be."""

    def shifted(e: Expr, dtype: DType) -> Expr:
        return e if fits(e, dtype) else e + (dtype.range[0] - e.bounds[0])

    def price(pair: tuple[Expr, Expr]) -> int:
        """To shift one factor takes a sum over the other."""
        others = [rhs] * (pair[0] is not lhs) + [lhs] * (pair[1] is not rhs)
        return sum(cost.points(other.free) for other in others)

    if any(e.bounds[1] - e.bounds[0] > U8.range[1] for e in (lhs, rhs)):
        return lhs, rhs
    return min(((shifted(lhs, a), shifted(rhs, b)) for a, b in pairs), key=price)
