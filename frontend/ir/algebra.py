"""The index algebra: `i64` polynomials over atoms, with floor division, and proofs about them.

An atom is an integer expression that is no sum or product: an index, a size, a read, a quotient.
Sums of products of atoms have one normal form, so equal polynomials are the same node. Divisions
are simplified with the ranges of the indices. With `i < N` and `j < 4`:

    (i + 1) * 4 - 4 + j   ->   i * 4 + j
    (i * 4 + j) // 4      ->   i
    (i * 4 + j) % 4       ->   j
    i * 4 + j < N * 4     ->   true

That is how a reshape of a reshape cancels, and how most bounds checks vanish. Every question of
order goes to `proves`, which is sound but not complete: False means only that it found no proof.

Sums and products wrap like machine integers, so they are always rearranged. Rules that rely on
order or division apply only to `exact` expressions, which cannot have wrapped. For an `x` that is
read from an `i64` tensor, `x + 1 > x` is not folded, and `x * 4 // 4` is not `x`.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Collection, Iterable, Iterator

from einsmith.frontend.ir.dtypes import BOOL, I64
from einsmith.frontend.ir.nodes import (
    FALSE,
    ONE,
    TRUE,
    ZERO,
    Apply,
    Const,
    Expr,
    Monomial,
    Param,
    Poly,
    Var,
    age,
    const,
    intern,
    node,
)

Terms = dict[Monomial, int]
"""The coefficient of each product of atoms: `2 * i * N + 3` is `{(N, i): 2, (): 3}`."""

_MAX_TERMS = 64
_MAX_FACTORS = 12
"""Past either limit a product stays an atom, or repeated squaring would grow exponentially."""
_MAX_PROOF_STEPS = 60
_CACHE_SIZE = 1 << 13


def terms(e: Expr) -> Terms:
    if isinstance(e, Poly):
        return e.terms
    if isinstance(e, Const):
        return {(): int(e.value)} if e.value else {}
    return {(e,): 1}


def from_terms(items: Iterable[tuple[Monomial, int]]) -> Expr:
    """Their sum in normal form: like terms collected, older atoms first and the constant last."""
    return _normal_form(tuple(items))


@functools.lru_cache(maxsize=_CACHE_SIZE)
def _normal_form(items: tuple[tuple[Monomial, int], ...]) -> Expr:
    total: Terms = {}
    for monomial, coefficient in items:
        unwrapped = total.get(monomial, 0) + coefficient
        total[monomial] = (unwrapped + 2**63) % 2**64 - 2**63
    constant = total.pop((), 0)
    ordered = sorted([t for t in total.items() if t[1]], key=lambda t: [*map(age, t[0])])
    match ordered:
        case []:
            return const(constant)
        case [((atom,), 1)] if not constant:
            return atom
    ordered += [((), constant)] if constant else []
    return intern(tuple(ordered), lambda: Poly(dict(ordered)))


def scaled(e: Expr, factor: int) -> list[tuple[Monomial, int]]:
    return [(monomial, factor * coefficient) for monomial, coefficient in terms(e).items()]


def add(a: Expr, b: Expr, sign: int = 1) -> Expr:
    return from_terms([*terms(a).items(), *scaled(b, sign)])


def mul(a: Expr, b: Expr) -> Expr:
    if isinstance(b, Const):
        return from_terms(scaled(a, int(b.value)))
    left, right = terms(a), terms(b)
    degree = max(map(len, left), default=0) + max(map(len, right), default=0)
    expands = len(left) > 1 and len(right) > 1 and len(left) * len(right) > _MAX_TERMS
    if expands or (degree > _MAX_FACTORS and (a.reads_memory or b.reads_memory)):
        return node("mul", (a, b), I64)
    return from_terms(
        (tuple(sorted(m + n, key=age)), c * d) for m, c in left.items() for n, d in right.items()
    )


def exact(e: Expr) -> bool:
    """Whether `e` has the value that unbounded integers would give it, with room to add."""
    if e.bounds[0] >= -(2**61) and e.bounds[1] <= 2**61:
        return True
    # Products of sizes and indices count the elements of something, whatever their bounds allow.
    if isinstance(e, Poly):
        return all(abs(c) <= 2**40 for c in e.terms.values()) and all(map(_is_position, e.args))
    return _is_position(e)


def _is_position(atom: Expr) -> bool:
    if isinstance(atom, Apply) and atom.op in ("floordiv", "mod", "minimum", "maximum"):
        return all(map(exact, atom.args))
    if isinstance(atom, Apply) and atom.op == "clamp":
        return exact(atom.args[1])
    return isinstance(atom, Var) or max(map(abs, atom.bounds)) <= 2**48


@functools.lru_cache(maxsize=_CACHE_SIZE)
def split(e: Expr, atom: Expr) -> tuple[Expr, Expr]:
    """`(k, rest)` such that `e = k * atom + rest`."""
    inside, outside = [], []
    for monomial, coefficient in terms(e).items():
        if atom in monomial:
            at = monomial.index(atom)
            inside.append((monomial[:at] + monomial[at + 1 :], coefficient))
        else:
            outside.append((monomial, coefficient))
    return from_terms(inside), from_terms(outside)


def linear(e: Expr, index: Var) -> tuple[Expr, Expr] | None:
    """`split`, if neither part depends on `index`."""
    if index not in e.free:
        return ZERO, e
    slope, rest = split(e, index)
    return None if index in slope.free or index in rest.free else (slope, rest)


def _multiples(e: Expr, divisor: Expr) -> tuple[Expr, Expr]:
    """`(q, r)` such that `e = q * divisor + r`, with the evident multiples in `q`.

    For `8 * i + 3 * j + 5` and 4 they are `2 * i + 1` and `3 * j + 1`. So `r` need not be small.
    """
    if len(terms(divisor)) != 1:
        return (ONE, ZERO) if e is divisor else _polynomial_multiples(e, divisor)
    ((factors, scale),) = terms(divisor).items()
    quotient, rest = [], []
    for monomial, coefficient in terms(e).items():
        remaining = _without(monomial, factors)
        if remaining is not None and coefficient % scale == 0:
            quotient.append((remaining, coefficient // scale))
        elif not monomial and not factors:
            quotient.append((monomial, coefficient // scale))
            rest.append((monomial, coefficient % scale))
        else:
            rest.append((monomial, coefficient))
    return from_terms(quotient), from_terms(rest)


def _polynomial_multiples(e: Expr, divisor: Expr) -> tuple[Expr, Expr]:
    """For a divisor like `N + 2`: the indices of which it is exactly the coefficient."""
    quotient: Expr = ZERO
    for index in [a for a in e.args if isinstance(a, Var) and isinstance(e, Poly)]:
        slope, rest = split(e, index)
        if slope is divisor:
            quotient, e = quotient + index, rest
    return quotient, e


def _without(monomial: Monomial, factors: Monomial) -> Monomial | None:
    """`monomial` divided by `factors`, if it has them all."""
    remaining = list(monomial)
    for factor in factors:
        if factor not in remaining:
            return None
        remaining.remove(factor)
    return tuple(remaining)


def floordiv(a: Expr, b: Expr) -> Expr:
    """Multiples of `b` move out of the division, and what is left often has a known quotient."""
    if b is ONE:
        return a
    if b.bounds[0] < 1 or not exact(a):
        return node("floordiv", (a, b), I64)
    quotient, rest = _multiples(a, b)
    corners = [x // y for x in rest.bounds for y in b.bounds]
    if min(corners) == max(corners):
        return quotient + corners[0]
    if proves(rest) and proves(b - rest - 1):
        return quotient
    if isinstance(rest, Apply) and rest.op == "floordiv" and rest.args[1].bounds[0] >= 1:
        # (x // m) // n is x // (m * n).
        inner = rest.args[1] * b
        if exact(inner):
            return quotient + floordiv(rest.args[0], inner)
    if isinstance(b, Const):
        # (g * x + y) // (g * n) is x // n where 0 <= y < g.
        for step in sorted({math.gcd(c, int(b.value)) for c in terms(rest).values()} - {1}):
            coarse, fine = _multiples(rest, const(step))
            if step != b.value and fine.bounds[0] >= 0 and fine.bounds[1] < step:
                return quotient + floordiv(coarse, const(int(b.value) // step))
    return quotient + node("floordiv", (rest, b), I64, (min(corners), max(corners)))


def mod(a: Expr, b: Expr) -> Expr:
    if b.bounds[0] < 1:
        return node("mod", (a, b), I64)
    if exact(a):
        a = _multiples(a, b)[1]
        quotient = floordiv(a, b)
        if isinstance(quotient, Const):
            return a - quotient * b
    return node("mod", (a, b), I64, (0, b.bounds[1] - 1))


def recombine(e: Expr) -> Expr:
    """Fold `(x // n) * n + x % n` back into `x`, as in the offset of a reshaped element."""
    for atom in _atoms(e):
        if isinstance(atom, Apply) and atom.op == "mod" and atom.args[1].bounds[0] >= 1:
            x, n = atom.args
            slope, rest = split(e, atom)
            folded = rest + slope * (x - n * floordiv(x, n))
            if _divisions(folded) < _divisions(e):
                return recombine(folded)
    return e


def _divisions(e: Expr) -> int:
    """How many distinct quotients and remainders it takes to compute `e`."""
    found: set[Expr] = set()
    pending = [e]
    while pending:
        for atom in _atoms(pending.pop()):
            if isinstance(atom, Apply) and atom.op in ("floordiv", "mod") and atom not in found:
                found.add(atom)
                pending.append(atom.args[0])
    return len(found)


def _atoms(e: Expr) -> tuple[Expr, ...]:
    return e.args if isinstance(e, Poly) else () if isinstance(e, Const) else (e,)


def extremum(op: str, a: Expr, b: Expr) -> Expr:
    """`minimum` or `maximum`."""
    if exact(a) and exact(b):
        for low, high in ((a, b), (b, a)):
            if proves(high - low):
                return low if op == "minimum" else high
    pick = min if op == "minimum" else max
    return node(op, (a, b), I64, (pick(a.bounds[0], b.bounds[0]), pick(a.bounds[1], b.bounds[1])))


def nonneg(e: Expr) -> Expr:
    """The condition `e >= 0`, which is the normal form of an order between exact expressions.

    A common factor is divided out, so `2 * i - 3 >= 0` and `i - 2 >= 0` are the same node.
    """
    if proves(e):
        return TRUE
    if proves(-1 - e):
        return FALSE
    divisor = math.gcd(*(c for m, c in terms(e).items() if m))
    if divisor > 1:
        e = from_terms((m, c // divisor) for m, c in terms(e).items())
    return node("nonneg", (e,), BOOL)


@functools.lru_cache(maxsize=_CACHE_SIZE)
def proves(e: Expr) -> bool:
    """Whether `e >= 0` can be shown for every value of its indices and sizes."""
    return e.bounds[0] >= 0 or (exact(e) and _search(e, iter(range(_MAX_PROOF_STEPS))))


def _search(e: Expr, budget: Iterator[int]) -> bool:
    """Replace one atom at a time by its worst case, until the numeric bounds settle it.

    With `i < N` and `j < 4`, the claim `4 * N - 1 - 4 * i - j >= 0` is worst at `j = 3` and then at
    `i = N - 1`, where it is `0 >= 0`. The youngest atom goes first, and sizes go last, because the
    bounds of an atom mention only older ones. Each step takes one item from `budget`.
    """
    low, high = e.unwrapped if isinstance(e, Poly) else e.bounds
    if low >= 0 or high < 0 or next(budget, None) is None:
        return low >= 0
    atom = max(_atoms(e), key=lambda a: (not isinstance(a, Param), a.serial))
    slope, rest = split(e, atom)
    increasing = _search(slope, budget)
    if not increasing and not _search(-slope, budget):
        return False

    def holds_at(bound: Expr) -> bool:
        worst = _multiply_add(slope, bound, rest)
        return worst is not None and exact(bound) and exact(worst) and _search(worst, budget)

    match atom:
        case Var() if not increasing:
            return holds_at(atom.bound - 1)
        case Apply("clamp" | "mod") if not increasing and atom.bounds[0] >= 0:
            if holds_at(atom.args[1] - 1):
                return True
        case Apply("floordiv", (x, n)) if n.bounds[0] >= 1 and exact(x):
            # n * (x // n) lies within n - 1 below x, and n * e > -n implies e >= 0.
            scaled_rest = _multiply_add(n, rest, n - 1)
            multiple = scaled_rest and _multiply_add(
                slope, x - n + 1 if increasing else x, scaled_rest
            )
            if multiple is not None and exact(multiple) and _search(multiple, budget):
                return True
        case Apply("minimum" | "maximum" as op, sides):
            # `minimum(a, b) >= x` needs both sides, and `maximum(a, b) >= x` needs one.
            quantifier = all if (op == "minimum") == increasing else any
            if quantifier(map(holds_at, sides)):
                return True
        case Apply("select", (_, *sides)):
            return all(map(holds_at, sides))
    return holds_at(const(atom.bounds[0 if increasing else 1]))


def _multiply_add(a: Expr, b: Expr, c: Expr) -> Expr | None:
    """`a * b + c`, unless a coefficient could wrap, which would make a false bound look true."""
    weights = [sum(map(abs, terms(e).values())) for e in (a, b, c)]
    return a * b + c if weights[0] * weights[1] + weights[2] < 2**63 else None


def extremes(e: Expr, indices: Collection[Var]) -> tuple[Expr, Expr]:
    """Inclusive bounds below and above `e` that do not depend on `indices`.

    Over `k < 3`, those of `2 * i + k` are `2 * i` and `2 * i + 2`. They need not be reached.
    """
    if e.free.isdisjoint(indices):
        return e, e
    match e:
        case Var():
            return ZERO, extremes(e.bound - 1, indices)[1]
        case Poly() if exact(e):
            atom = max((a for a in e.args if not a.free.isdisjoint(indices)), key=age)
            slope, rest = split(e, atom)
            increasing = proves(slope)
            if atom not in _atoms(slope) and (increasing or proves(-slope)):
                ends = extremes(atom, indices)
                low, high = (
                    _multiply_add(slope, end, rest) for end in ends[:: 1 if increasing else -1]
                )
                if low is not None and high is not None:
                    return extremes(low, indices)[0], extremes(high, indices)[1]
        case Apply("floordiv", (x, n)) if n.bounds[0] >= 1 and n.free.isdisjoint(indices):
            low, high = extremes(x, indices)
            return low // n, high // n
        case Apply("clamp" | "mod") if e.bounds[0] >= 0:
            return ZERO, extremes(e.args[1] - 1, indices)[1]
        case Apply("minimum" | "maximum" as op, (a, b)):
            lows, highs = zip(extremes(a, indices), extremes(b, indices))
            return extremum(op, *lows), extremum(op, *highs)
        case Apply("select", (_, a, b)):
            lows, highs = zip(extremes(a, indices), extremes(b, indices))
            return extremum("minimum", *lows), extremum("maximum", *highs)
    return const(e.bounds[0]), const(e.bounds[1])


def ceildiv(a: Expr, b: Expr | int) -> Expr:
    return (a + b - 1) // b


def ravel(indices: Iterable[Expr], shape: Iterable[Expr]) -> Expr:
    """The row-major position of an element."""
    position: Expr = ZERO
    for index, extent in zip(indices, shape):
        position = position * extent + index
    return position


def unravel(position: Expr, shape: Iterable[Expr]) -> tuple[Expr, ...]:
    """The inverse of `ravel`. A position past the end overflows into the first index."""
    indices: list[Expr] = []
    extents = list(shape)
    for extent in reversed(extents[1:]):
        extent = extremum("maximum", extent, ONE)
        indices.insert(0, position % extent)
        position = position // extent
    return (position, *indices) if extents else ()
