"""Counter-based random numbers, as expressions over the Threefry block function."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from einsmith.frontend.ir import build
from einsmith.frontend.ir.dtypes import F32, F64, I32, I64, U32, U64, DType
from einsmith.frontend.ir.nodes import Expr, const

# Results that users have recorded depend on these numbers, and on the order of the operations.
_STREAMS = {"random_bits": 1, "uniform": 2, "normal": 3, "permuted": 4}
_SHUFFLE_ROUNDS = 24


class Draws(NamedTuple):
    """One random number in two precisions, which agree to the shorter one."""

    single: Expr
    double: Expr


def bits(function: str, arguments: Sequence[Expr]) -> Expr:
    """64 random bits. Each argument is enciphered under the key that those before it gave."""
    key: Expr = const(_STREAMS[function] << 32 | len(arguments), U64)
    for argument in arguments:
        key = build.apply("threefry", key, build.cast(argument, U64))
    return key


def _fraction(word: Expr, digits: int, dtype: DType) -> Expr:
    """The top `digits` bits of `word`, as a number in [0, 1)."""
    top = build.cast(word >> (word.dtype.bits - digits), I32 if digits < 32 else I64)
    return build.cast(top, dtype) * 2.0**-digits


def uniform(arguments: Sequence[Expr]) -> Draws:
    word = bits("uniform", arguments)
    return Draws(_fraction(build.cast(word >> 32, U32), 24, F32), _fraction(word, 53, F64))


def normal(arguments: Sequence[Expr]) -> Draws:
    """Box-Muller on the two halves of one block. The tails end at 6.6 standard deviations."""
    word = bits("normal", arguments)

    def draw(dtype: DType) -> Expr:
        size, angle = (_fraction(build.cast(w, U32), 31, dtype) for w in (word >> 32, word))
        radius = build.apply("sqrt", -2 * build.apply("log", size + 2.0**-32))
        return radius * build.apply("cos", angle * (2 * math.pi))

    return Draws(draw(F32), draw(F64))


def permuted(seed: Expr, index: Expr, count: Expr) -> Expr:
    """Swap-or-not (Hoang, Morris and Rogaway, 2012): a bijection of any range, with no retries."""
    key = bits("permuted", [seed, count])
    for step in range(_SHUFFLE_ROUNDS):
        round_key = _mix(key + (step + 1) * 0x9E3779B97F4A7C15)
        partner = build.cast(round_key % build.cast(count, U64), I64) - index
        partner = build.select(partner < 0, partner + count, partner)
        coin = _mix(round_key ^ build.cast(build.maximum(index, partner), U64)) >> 63
        # Passing through u64 keeps the index algebra from looking into every round.
        swapped = build.select(coin.equals(1), partner, index)
        index = build.bitcast(build.bitcast(swapped, U64), I64)
    return index


def _mix(x: Expr) -> Expr:
    """The finaliser of SplitMix64."""
    x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9
    x = (x ^ (x >> 27)) * 0x94D049BB133111EB
    return x ^ (x >> 31)
