"""The gradient of a ragged `prod` is right at zeros, to any order, and takes linear time."""

import itertools

import numpy as np
import pytest
from support import close, gradients, normal, op

SEGMENTS = """op f(x: T[N], ends: I[S]) -> y {
    y[s < S - 1] = prod[p in ends[s]..ends[s + 1]](x[p])
}"""


def packed(rows, dtype=np.float64):
    return np.concatenate(rows).astype(dtype), np.cumsum([0, *map(len, rows)])


def derivative(row, *directions):
    """By each factor, of the derivative along `directions`, as a sum over distinct factors."""
    found = np.zeros(len(row), np.result_type(np.asarray(row), np.float64))
    for chosen in itertools.permutations(range(len(row)), len(directions) + 1):
        steps = np.prod([direction[p] for direction, p in zip(directions, chosen[1:])])
        found[chosen[0]] += steps * np.prod(np.delete(row, chosen))
    return found


ZEROS = [[2, -3, 5, 7], [], [0], [2, 0, 3], [0, 2, 0, 3], [3, 0, 0, 2, 0], [0, 0, 5, 0, 0], [4]]


@pytest.mark.parametrize(
    "order",
    [1, pytest.param(2, marks=pytest.mark.sampled(2)), pytest.param(3, marks=pytest.mark.full)],
)
def test_any_number_of_zeros(on, order):
    (x, ends), f = packed(ZEROS), on(op(SEGMENTS))
    directions = [normal(len(x), seed=n) for n in range(order - 1)]
    for _ in range(order):
        f = f.grad("x")
    parts = (np.split(direction, ends[1:-1]) for direction in directions)
    expected = np.concatenate([derivative(*each) for each in zip(ZEROS, *parts)])
    close(f(x, ends, np.ones(len(ZEROS)), *directions), expected)


@pytest.mark.parametrize(
    ("dtype", "rows"),
    [
        (np.float32, [[1e-30, 1e-30], [1, 1e30, 1e30], [np.inf, 2], [np.inf, 0, 3], [np.nan, 2]]),
        (np.float64, [[1e-200, 1e-200, 3], [1e200, 1e-200, 1e100]]),
    ],
    ids=["f32", "f64"],
)
def test_factors_that_a_quotient_would_lose(on, dtype, rows):
    with np.errstate(all="ignore"):
        expected = np.concatenate([derivative(row) for row in rows]).astype(dtype)
    found = gradients(on(op(SEGMENTS)), *packed(rows, dtype))["x"]
    np.testing.assert_allclose(found, expected, 1e-6)


@pytest.mark.sampled(3)
@pytest.mark.parametrize("ending", ["", "stop if y[t] == 0"], ids=["whole", "stopping"])
def test_in_a_scan(on, ending):
    f = op(f"""op f(x: T[L, K], n: I[L]) -> y {{
        scan t < L {{
            y[t] = prod[k in 0..minimum(n[t], K)](x[t, k] * (y[t - 1] ?? 1))
            {ending}
        }}
    }}""")
    found = gradients(on(f), np.array([[2.0, 3, 9], [5, 0, 9]]), np.array([2, 2]))["x"]
    close(found, [[3, 2, 0], [0, 5 * 6**2, 0]])


@pytest.mark.sampled(2)
def test_complex_factors(on):
    rows = [[2 + 1j, -3j, 0.5], [1j, 0, 3 - 1j]]
    x, ends = packed(rows, np.complex128)
    tangent = on(op(SEGMENTS)).jvp((x, ends), (np.ones_like(x),))[1]
    np.testing.assert_allclose(tangent, [derivative(row).sum() for row in rows], 1e-12)


def test_a_million_factors_with_many_zeros():
    """Quadratic work would take an hour."""
    x, ends = np.ones(1_000_000), np.array([0, 300_000, 600_000, 1_000_000])
    x[[5, 300_005]], x[600_000::2] = (2, 0), 0
    expected = np.where(np.arange(len(x)) < 300_000, 2.0, 0.0)
    expected[[5, 300_005]] = 1
    close(gradients(op(SEGMENTS), x, ends)["x"], expected)
