"""`u64` beside signed integers, and as a subscript, a bound or an `i64` input."""

import numpy as np
import pytest
from support import close, elementwise, op, same

import einsmith as es

UNSIGNED = [0, 1, 5, 7, 2**63 - 1, 2**63, 2**64 - 2, 2**64 - 1]
SIGNED = [-(2**63), -7, -2, -1, 0, 1, 5, 2**63 - 1]
PAIRS = [(u, s) for u in UNSIGNED for s in SIGNED]
PYTHON = {"minimum": min, "maximum": max, "where": lambda c, a, b: a if c else b}
X = np.arange(10.0, 14.0)
LARGEST = np.array([1, 2**64 - 1], "u8")


def exactly(expression, u, s):
    try:
        return eval(expression, {**PYTHON, "u": u, "s": s})
    except ZeroDivisionError:
        return 0


def columns(pairs):
    return np.array([u for u, _ in pairs], "u8"), np.array([s for _, s in pairs], "i8")


@pytest.mark.parametrize(
    ("expression", "dtype"),
    [
        *((f"u {order} s", "bool") for order in ("<", "<=", "==", "!=", ">", ">=")),
        ("maximum(u, s)", "u8"),
        ("maximum(-1, u)", "u8"),
        ("minimum(u, s)", "i8"),
        ("minimum(u, -1)", "i8"),
        ("minimum(u, 6)", "u8"),
        ("u % s", "i8"),
        ("u % -3", "i8"),
        ("u % 3", "u8"),
        ("s % u", "u8"),
        ("s // u", "i8"),
        ("u // s < -1", "bool"),
        ("maximum(u // s, 0)", "u8"),
        ("where(s < 0, u, s)", "u8"),
        ("where(u > 5, u, s) < 1", "bool"),
        ("minimum(where(u > 5, u, -1), 6) == -1", "bool"),
    ],
)
def test_mixed_signedness_gives_the_exact_value(on, expression, dtype):
    found = on(elementwise(expression, "u s"))(*columns(PAIRS))
    same(found, [exactly(expression, *pair) for pair in PAIRS], dtype)


@pytest.mark.parametrize(
    "expression", ["where(u > 9, u, s)", "u // s", "maximum(where(u > 9, u, s), -5)"]
)
def test_a_u64_result_that_is_negative_raises(on, expression):
    f = on(elementwise(expression, "u s"))
    same(f(*columns([(7, 2)])), [exactly(expression, 7, 2)], "u8")
    with pytest.raises(es.BoundsError, match="negative, which its type u64"):
        f(*columns([(7, 2), (7, -2)]))


@pytest.mark.parametrize("name", ["i64", "f64"])
def test_a_cast_takes_a_mixed_choice_as_it_is(on, name):
    same(
        on(elementwise(f"{name}(where(u > 5, u, s))", "u s"))(*columns([(7, 2), (1, -2)])), [7, -2]
    )


@pytest.mark.parametrize("expression", ["u + s", "u * s", "u ^ s", "where(u > 5, u, s) - 1"])
def test_sums_and_products_wrap(on, expression):
    expected = [exactly(expression, *pair) % 2**64 for pair in PAIRS]
    same(on(elementwise(expression, "u s"))(*columns(PAIRS)), expected, "u8")


def test_a_u64_shifts_its_bits_whatever_they_came_from(on):
    same(on(elementwise("where(u > 5, u, s) >> 60", "u s"))(*columns([(7, 2), (1, -1)])), [0, 15])


def test_a_negative_exponent_of_a_u64(on):
    same(on(elementwise("u ** s", "u s"))(*columns([(3, -1), (1, -2), (3, 2)])), [0, 1, 9])


@pytest.mark.parametrize("declared", ["u64", "i64"])
@pytest.mark.parametrize(
    ("statement", "expected"),
    [
        ("y[i] = x[u[i]]", [11, 12]),
        ("y[i] = x[u[i] + 1]", [12, 13]),
        ("y[i] = x[bounded(u[i], 4)]", [11, 12]),
        ("y[i] = sum[p in 0..u[i]](x[p] ?? 0)", [10, 21]),
        ("y[i] = sum[p in u[i]..4](x[p] ?? 0)", [36, 25]),
        ("y[i] = sum[p in u[i] - 2..3](x[p] ?? 100)", [133, 33]),
        ("y[i] = (4, 5, 6)[u[i]]", [5, 6]),
        ("y[i] = unravel(u[i], (2, 2))[0]", [0, 1]),
        ("let y: f64[3]\n y[u[i]] += x[i] for i < N", [0, 10, 11]),
    ],
)
def test_a_large_u64_does_not_become_a_negative_position(on, declared, statement, expected):
    f = on(op(f"op f(x: T[K], u: {declared}[N]) -> y {{ {statement} }}"))
    same(f(X, np.array([1, 2], "u8")), expected)
    with pytest.raises(es.BoundsError, match="u64 value of 2"):
        f(X, LARGEST)


@pytest.mark.parametrize("declared", ["u64", "i64"])
@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ("x[u[i]] ?? 0", [11, 0]),
        ("x[u[i] % K]", [11, 13]),
        ("x[u[i] & 2]", [10, 12]),
        ("x[u[i] >> 62]", [10, 13]),
        ("x[minimum(u[i], K - 2)]", [11, 12]),
        ("x[where(u[i] < K, u[i], -1)] ?? 0", [11, 0]),
        ("x[0] * u[i]", [10, 10 * 2.0**64]),
    ],
)
def test_a_large_u64_keeps_its_value_where_it_can(on, declared, value, expected):
    f = on(op(f"op f(x: T[K], u: {declared}[N]) -> y {{ y[i] = {value} }}"))
    same(f(X, LARGEST), expected)


def test_a_difference_of_large_values_is_a_subscript(on):
    f = op("op f(x: T[K], u: u64[N]) -> y { y[i] = x[u[i] - u[0]] + (x[u[i] + 2] ?? 0) }")
    y, pull = on(f).vjp(X, np.array([2**64 - 3, 2**64 - 1], "u8"))
    same(y, [10, 12])
    same(pull(1.0)["x"], [1, 0, 1, 0])


def test_a_literal_that_is_too_large_for_a_bound():
    with pytest.raises(es.ShapeError, match="does not fit in i64"):
        op(f"op f(x: T[K]) -> y {{ y = sum[p in 0..{2**64 - 1}](x[p] ?? 0) }}")(X)


@pytest.mark.parametrize(
    ("name", "inputs", "attributes"),
    [
        ("take", (X, LARGEST), {}),
        ("pick", (np.stack([X, X]), LARGEST), {}),
        ("softmax_cross_entropy", (np.stack([X, X]), LARGEST), {"ignore_index": -1}),
        ("ctc_loss", (np.ones((1, 4, 3)), LARGEST[None]), {}),
        ("csr_matmul", (X[:1], [0], LARGEST[::-1], X), {}),
        ("from_csr", (X[:1], [0], LARGEST), {"shape": (1, 2)}),
    ],
)
def test_the_library_takes_no_large_u64_for_a_negative_index(on, name, inputs, attributes):
    with pytest.raises(es.BoundsError, match="u64 value of 2"):
        on(es.std[name])(*inputs, **attributes)


@pytest.mark.parametrize(("mode", "position"), [("clip", 2), ("wrap", (2**64 - 1) % 3)])
def test_take_moves_a_large_u64_into_range(on, mode, position):
    y, pull = on(es.std.take).vjp(X[:3], LARGEST, mode=mode)
    same(y, X[[1, position]])
    same(pull(1.0)["x"], np.bincount([1, position], minlength=3))


def test_a_seed_is_its_64_bits_whatever_its_type(on):
    f = on(op("op f(seed: i64[]) -> y { y[i < 9] = uniform(3 * seed + 1, permuted(seed, i, 9)) }"))
    same(f(np.uint64(2**64 - 5)), f(-5))
    close(on(es.std.dropout)(X, 2**64 - 5), es.std.dropout(X, -5))


@pytest.mark.parametrize(
    "body",
    [
        "y = std.dropout(x, seed + 1)",
        "next = seed * 3\n y = std.dropout(x, next - 1)",
        "seeds[i < N] = seed + i\n y[i] = x[i] * uniform(seeds[i], 0)",
    ],
)
def test_a_seed_may_be_derived_from_a_large_u64(on, body):
    f = on(op(f"op f(x: T[N], seed: i64[]) -> y {{ {body} }}"))
    same(f(X, np.uint64(2**64 - 5)), f(X, -5))


@pytest.mark.parametrize("use", ["next[i]", "next[i] < 0", "x[next[i]] ?? 0"])
def test_a_local_does_not_hide_that_a_u64_turned_negative(on, use):
    f = on(op(f"op f(x: T[K], u: i64[N]) -> y {{ next[i] = u[i] - 1\n y[i] = {use} }}"))
    with pytest.raises(es.BoundsError, match="`u` has a u64 value"):
        f(X, LARGEST)
