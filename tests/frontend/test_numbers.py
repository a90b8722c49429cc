"""Types, rounding, and the values at the edges."""

import numpy as np
import pytest
from ml_dtypes import bfloat16
from support import close, elementwise, gradients, normal, op, same

import einsmith as es

INF, NAN = np.inf, np.nan
INTEGERS = ["int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"]


@pytest.mark.parametrize(
    ("expression", "a", "b", "result"),
    [
        ("a + b", "float16", "float16", "float16"),
        ("a + b", "float16", bfloat16, "float32"),
        ("a + b", "float32", "float64", "float64"),
        ("a + b", "int64", "float16", "float16"),
        ("a + b", "uint8", "uint8", "int64"),
        ("a / b", "int32", "int32", "float32"),
        ("a * sqrt(2) + b", bfloat16, "int8", bfloat16),
        ("where(a > 0, a, b)", "uint8", "uint8", "uint8"),
        ("maximum(a, 0) + 0 * f64(b)", "int8", "bool", "float64"),
        ("a < b", "float32", "int8", "bool"),
    ],
)
def test_promotion(on, expression, a, b, result):
    assert on(elementwise(expression, "a b"))(np.ones(3, a), np.ones(3, b)).dtype == result


def test_a_weak_expression_is_as_exact_as_what_it_meets(on):
    same(on(elementwise("x * sqrt(2)"))(np.ones(2)), [np.sqrt(2)] * 2)


@pytest.mark.parametrize("dtype", [*INTEGERS, "bool", "float16", bfloat16, "float32", "float64"])
def test_every_type_moves_and_reduces(on, dtype):
    f = op(
        "op f(x: T[N]) -> (y, top, total) {\n y[i < N] = x[N - 1 - i]\n top = max(x[i])\n total = sum(f64(x[i])) }"
    )
    x = (np.arange(37) * 7 % 101).astype(dtype)
    y, top, total = on(f)(x)
    same(y, x[::-1], dtype)
    same(top, x.max(), dtype)
    assert total == x.astype(float).sum()


@pytest.mark.parametrize("dtype", ["float16", bfloat16])
def test_short_floats_round_once(on, dtype):
    f = on(op("op f(x: T[N]) -> y {\n big[i] = x[i] + 4096\n y = sum(big[i] - 4096) }"))
    same(f(np.ones(3000, dtype)), np.float32(3000).astype(dtype), dtype)


@pytest.mark.parametrize("dtype", INTEGERS)
@pytest.mark.parametrize("source", ["float32", "float64"])
def test_float_to_integer_saturates(on, source, dtype):
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    cast = elementwise(f"{dtype[0]}{np.iinfo(dtype).bits}(x)")
    x = np.array([NAN, INF, -INF, 1e30, -1e30, 2.9, -0.9, -2.9, high + 1.0], source)
    same(on(cast)(x), [0, high, low, high, low, 2, 0, max(low, -2), high], dtype)


def test_integer_division_is_pythons_and_never_traps(on):
    pairs = [(a, b) for a in (*range(-4, 5), -(2**63), 2**63 - 1) for b in range(-3, 4)]
    a, b = np.array(pairs).T

    def wrapped(n):
        return (n + 2**63) % 2**64 - 2**63

    same(on(elementwise("a // b", "a b"))(a, b), [wrapped(x // y) if y else 0 for x, y in pairs])
    same(on(elementwise("a % b", "a b"))(a, b), [x % y if y else 0 for x, y in pairs])


@pytest.mark.pitfall
def test_negative_indices_divide_as_in_python(on):
    f = op("""
        op f(x: T[N]) -> (q, r, at) {
            q[i < 7] = (i - 4) // 3
            r[i < 7] = (i - 4) % 3
            at[i < 7] = x[(i - 4) // 3 + 2] + 10 * x[(i - 4) % 3]
        }""")
    q, r, at = on(f)(np.arange(3.0))
    same(q, [i // 3 for i in range(-4, 3)])
    same(r, [i % 3 for i in range(-4, 3)])
    same(at, [i // 3 + 2 + 10 * (i % 3) for i in range(-4, 3)])


@pytest.mark.parametrize("operator", ["&", "|", "^", "<<", ">>", "**"])
def test_bit_operators_and_powers(on, operator):
    a, b = np.arange(-9, 10) * 3, np.arange(19) % 7
    same(on(elementwise(f"a {operator} b", "a b"))(a, b), eval(f"a {operator} b"))


@pytest.mark.parametrize("name", ["maximum", "minimum", "logaddexp", "//", "%", "**"])
def test_binary_functions_at_the_edges(on, name):
    values = [NAN, INF, -INF, 0.0, 2.5, -3.0]
    a, b = np.array([(x, y) for x in values for y in values]).T
    text = f"{name}(a, b)" if name.isalpha() else f"a {name} b"
    with np.errstate(all="ignore"):
        expected = eval(text, {**vars(np), "a": a, "b": b})
    close(on(elementwise(text, "a b"))(a, b), expected)


@pytest.mark.parametrize("length", [4, 40])
def test_nan_wins_a_maximum_and_the_first_tie_an_argmax(on, length):
    f = op("""
        op f(x: T[M, N]) -> (high, low, at_high, at_low) {
            high[m] = max(x[m, n])
            low[m] = min(x[m, n])
            at_high[m] = argmax(x[m, n])
            at_low[m] = argmin(x[m, n])
        }""")
    x = normal(12, length).round()
    x[0, -1] = x[1, 0] = x[2, 1:3] = NAN
    x[3], x[4] = -INF, INF
    for view in (x, np.asfortranarray(x)):
        for found, expected in zip(on(f)(view), (x.max(1), x.min(1), x.argmax(1), x.argmin(1))):
            same(found, expected)


def test_empty_reductions_give_their_identity(on):
    kinds = {
        "sum": 0,
        "prod": 1,
        "max": -INF,
        "min": INF,
        "mean": NAN,
        "logsumexp": -INF,
        "any": 0,
        "all": 1,
    }
    body = "\n".join(f"y_{kind} = {kind}(x[i])" for kind in kinds)
    f = op(f"op f(x: T[N]) -> ({', '.join(f'y_{kind}' for kind in kinds)}) {{\n{body}\n}}")
    for found, expected in zip(on(f)(np.zeros(0)), kinds.values()):
        same(found, expected)


@pytest.mark.pitfall
def test_a_product_over_an_empty_axis(on):
    y, pull = on(es.std.batch_dot).vjp(np.ones((2, 0)), np.ones((0, 3)))
    same(y, np.zeros((2, 3)))
    assert [g.shape for g in pull(1.0).values()] == [(2, 0), (0, 3)]


@pytest.mark.parametrize(
    ("expression", "x", "expected"),
    [
        ("where(x > 0, sqrt(x), 3 * x)", [-9, 0, 4], [3, 3, 0.25]),
        ("maximum(x, 0)", [-1, 0, 1], [0, 0, 1]),
        ("maximum(0, x)", [-1, 0, 1], [0, 1, 1]),
        ("minimum(x, 0)", [-1, 0, 1], [1, 0, 0]),
        ("abs(x)", [-2, 0, 2], [-1, 0, 1]),
        ("logaddexp(x, -inf)", [-INF, 0, 5], [0, 1, 1]),
        ("x * stop_gradient(x)", [-2, 0, 3], [-2, 0, 3]),
    ],
)
@pytest.mark.pitfall
def test_gradients_at_kinks(on, expression, x, expected):
    close(gradients(on(elementwise(expression)), np.array(x, float))["x"], expected)


@pytest.mark.pitfall
def test_a_branch_computed_earlier_puts_no_nan_in_a_gradient(on):
    f = op(
        "op f(x: T[N]) -> y {\n root[i] = sqrt(x[i])\n y[i] = where(x[i] > 0, root[i], 3 * x[i]) }"
    )
    close(gradients(on(f), np.array([-9.0, 0, 4]))["x"], [3, 3, 0.25])


@pytest.mark.parametrize("length", [2, 20])
@pytest.mark.pitfall
def test_logsumexp_of_nothing_but_minus_infinity(on, length):
    y, pull = on(op("op f(x: T[N]) -> y { y = logsumexp(x[i]) }")).vjp(np.full(length, -INF))
    assert y == -INF
    same(pull(1.0)["x"], np.zeros(length))


@pytest.mark.pitfall
def test_a_power_at_base_zero(on):
    found = gradients(on(elementwise("a ** b", "a b")), np.array([0.0, 3]), np.array([2.0, 2]))
    close(found["b"], [0, 9 * np.log(3)])
    close(found["a"], [0, 6])


@pytest.mark.pitfall
def test_a_row_that_is_not_taken_puts_no_nan_in_the_gradient_of_a_product(on):
    f = op(
        "op f(x: T[M, K], w: T[K, N]) -> y { y[m, n] = where(m % 3 > 0, sum(x[m, k] * w[k, n]), 0) }"
    )
    x, w = normal(20, 11), normal(11, 13)
    x[::3] = NAN
    close(gradients(on(f), x, w)["w"], np.outer(np.nansum(x, 0), np.ones(13)))
