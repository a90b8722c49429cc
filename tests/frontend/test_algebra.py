"""The index algebra against Python's integers, on random expressions."""

import itertools
import operator
import random

import pytest

from einsmith.frontend.ir import algebra, build, rewrite
from einsmith.frontend.ir.dtypes import I64
from einsmith.frontend.ir.nodes import TRUE, Param, Tensor, Var, const

N = Param("n", I64, 4, (2, 5))
ROW, COLUMN = Var("i", N), Var("j", const(4))
OPERATORS = [(f, f) for f in (operator.add, operator.sub, operator.mul)] + [
    (build.minimum, min),
    (build.maximum, max),
]


def expression(rng, depth):
    """An expression, and a function of `(n, i, j)` that gives its value."""
    if depth == 0:
        k = rng.randint(-4, 6)
        return rng.choice(
            [
                (const(k), lambda *v: k),
                *((e, lambda *v, n=n: v[n]) for n, e in enumerate((N, ROW, COLUMN))),
            ]
        )
    a, f = expression(rng, depth - 1)
    if rng.random() < 0.4:
        k, divide = rng.choice([2, 3, 4, 6]), rng.choice([operator.floordiv, operator.mod])
        b, g = rng.choice([(const(k), lambda *v: k), (N, lambda *v: v[0])])
        return divide(a, b), lambda *v: divide(f(*v), g(*v))
    (b, g), (ours, plain) = expression(rng, rng.randrange(depth)), rng.choice(OPERATORS)
    return ours(a, b), lambda *v: plain(f(*v), g(*v))


@pytest.mark.parametrize("seed", range(4))
def test_simplification_bounds_and_proofs_are_sound(seed):
    rng = random.Random(seed)
    for _ in range(150):
        e, value = expression(rng, 4)
        forms = (e, algebra.recombine(e), *algebra.extremes(e, [ROW, COLUMN]))
        for n in (2, 5):
            for i, j in itertools.product(range(n), range(4)):
                place = {ROW: const(i), COLUMN: const(j)}
                plain, folded, low, high = (
                    rewrite.evaluate(rewrite.substitute(x, place), {N: n}) for x in forms
                )
                assert plain == folded == value(n, i, j)
                assert max(low, e.bounds[0]) <= plain <= min(high, e.bounds[1])
                assert plain >= 0 or not algebra.proves(e)


def test_what_subscripts_need_is_proved():
    flat = ROW * 4 + COLUMN
    assert algebra.unravel(flat, (N, const(4))) == (ROW, COLUMN)
    assert algebra.proves(N * 4 - 1 - flat)
    assert not algebra.proves(N * 4 - 2 - flat)


DATA = build.read(Tensor("x", I64, ()), ())


@pytest.mark.parametrize(
    ("found", "expected"),
    [
        ((ROW + 1) * 4 - 4 + COLUMN, ROW * 4 + COLUMN),
        ((COLUMN * N + ROW) // N, COLUMN),
        ((COLUMN * N + ROW) % N, ROW),
        ((ROW * 4 + COLUMN) // 8, ROW // 2),
        ((ROW * 5 + COLUMN) // 2 // 3, (ROW * 5 + COLUMN) // 6),
        (algebra.recombine(ROW // 2 * 2 + ROW % 2), ROW),
        (build.minimum(ROW, N), ROW),
        (ROW * 4 + COLUMN < N * 4, TRUE),
        (2 * ROW - 3 >= 0, ROW - 2 >= 0),
        (DATA + 1 - DATA, const(1)),
    ],
)
def test_equal_expressions_are_one_node(found, expected):
    assert found is expected


def test_what_may_have_wrapped_is_left_alone():
    assert (DATA + 1 > DATA) is not TRUE
    assert DATA * 4 // 4 is not DATA


def test_extremes_keep_the_other_indices():
    assert algebra.extremes(2 * ROW + COLUMN, [COLUMN]) == (2 * ROW, 2 * ROW + 3)


@pytest.mark.parametrize("greatest", [10**3, 32 * 10**9, 2**40])
def test_a_proof_does_not_wrap_where_sizes_are_huge(greatest):
    """Its worst case has the square of `greatest` as a coefficient."""
    n = Param("n", I64, 64, (1, greatest))
    tiles = algebra.ceildiv(n, 4)
    tasks = build.minimum(tiles, 6)
    start = (Var("task", tasks) * tiles // tasks + Var("tile", tiles)) * 4
    assert not algebra.proves(start + 4 - n)


def test_a_worst_case_that_wraps_proves_nothing():
    """The greatest quotient times 64 is a multiple of 2**64."""
    b, n = (Param(name, I64, 4, (2, 2**20)) for name in "bn")
    rows, scores = b * n * 1536, (b * n * n * 3 + 3) // 4 * 64
    assert rewrite.evaluate(build.maximum(rows, scores), {b: 2, n: 512}) == 2 * 512 * 512 * 48
