"""Reverse mode, forward mode and higher orders."""

import numpy as np
import pytest
from support import close, elementwise, gradients, normal, op, same

import einsmith as es


@pytest.mark.parametrize(
    "expression",
    [
        "exp(x) + expm1(x) * log(x) - log1p(x)",
        "sqrt(x) * rsqrt(x + 1) / (x + 2)",
        "sin(x) * cos(2 * x) + tanh(x) * sigmoid(-x)",
        "erf(x) + x ** 2.5 + 2 ** x + logaddexp(x, x * x) + x % 0.37",
    ],
)
def test_functions_to_second_order(on, expression):
    es.check_grads(on(elementwise(expression)), abs(normal(5)) + 0.1, order=2)


@pytest.mark.parametrize("copies", [1, 5])
@pytest.mark.pitfall
def test_a_tie_goes_to_the_first_maximum(on, copies):
    f = op("op f(x: T[N]) -> y { y = max(x[i]) }")
    same(gradients(on(f), np.tile([5.0, 5, 2, 5], copies))["x"], np.arange(4 * copies) == 0)


@pytest.mark.pitfall
def test_a_repeated_index(on):
    f = op("op f(a: T[N, N]) -> y { y[i] = a[i, i] }")
    same(gradients(on(f), normal(3, 3), seed=[10, 20, 30])["a"], np.diag([10, 20, 30]))


@pytest.mark.parametrize("threads", [1, 2, 5])
@pytest.mark.pitfall
def test_duplicate_ids_add_up(on, threads):
    f, before = op("op f(t: T[V], ids: I[N]) -> y { y[i] = t[ids[i]] }"), es.get_num_threads()
    es.set_num_threads(threads)
    try:
        same(gradients(on(f), normal(3), [2, 0, 2, 2], seed=[1, 10, 100, 1000])["t"], [10, 0, 1101])
    finally:
        es.set_num_threads(before)


def test_a_product_with_zeros(on):
    f = on(op("op f(x: T[M, N]) -> y { y[m] = prod(x[m, n]) }"))
    x = np.array([[2.0, 3, 4], [2, 0, 4], [0, 3, 0]])
    same(gradients(f, x)["x"], [[12, 8, 6], [0, 8, 0], [0, 0, 0]])
    es.check_grads(f, x, order=2)


def test_grad_is_an_op_of_any_order(on):
    x, ones = normal(4), np.ones(4)
    first = on(elementwise("x ** 4")).grad()
    close(first(x, ones), 4 * x**3)
    second = first.grad("x")
    close(second(x, ones, ones), 12 * x**2)
    close(second.grad("x")(x, ones, ones, ones), 24 * x)
    assert first.grad()(x, ones, ones)._fields == ("d_x", "d_d_r")


def test_grad_skips_integer_and_absent_inputs(on):
    f = on(
        op(
            "op f(ids: I[N], t: T[V], b?: T[N]) -> (y, n) {\n y[i] = t[ids[i]] ** 2\n n = sum(ids[i]) }"
        )
    )
    ids, t, dy = np.array([1, 1, 0]), np.array([2.0, 3]), np.array([1.0, 10, 100])
    same(f.grad()(ids, t, None, dy), [400, 66])
    same(f.grad().grad()(ids, t, None, dy, None, np.ones(2)).d_t, [200, 22])
    with pytest.raises(es.ShapeError, match="`ids` is i64"):
        f.grad("ids")(ids, t, None, dy)
    with pytest.raises(es.ShapeError, match=r"`d_y` must have the shape \[3\], not \[2\]"):
        f.grad()(ids, t, d_y=t)


def test_jvp(on):
    f = op(
        "op f(a: T[M, K], b: T[K]) -> (y, at) {\n y[m] = tanh(sum(a[m, k] * b[k]))\n at = argmax(y[m]) }"
    )
    a, b, ta, tb = normal(4, 12), normal(12), normal(4, 12, seed=1), normal(12, seed=1)
    outputs, tangents = on(f).jvp((a, b), (ta, tb))
    close(outputs.y, np.tanh(a @ b))
    close(tangents.y, (1 - np.tanh(a @ b) ** 2) * (ta @ b + a @ tb))
    assert tangents.at is None
    close(on(f).jvp((a, b), (None, tb))[1].y, (1 - np.tanh(a @ b) ** 2) * (a @ tb))


@pytest.mark.parametrize("rule", ["d.y[i] * 2.001 * x[i]", "0", "nan"])
def test_check_grads_finds_a_wrong_rule(rule):
    f = op(f"op f(x: T[N]) -> y {{ y[i] = x[i] ** 2 }}\ngrad f {{ d.x[i] = {rule} }}")
    with pytest.raises(es.GradientError, match="gradient of `f` by `x`"):
        es.check_grads(f, normal(6, dtype=np.float32))


def test_check_grads_finds_a_rule_that_is_wrong_only_at_second_order():
    f = op(
        "op f(x: T[N]) -> y { y[i] = x[i] ** 2 }\ngrad f { d.x[i] = 2 * d.y[i] * stop_gradient(x[i]) }"
    )
    es.check_grads(f, normal(6))
    with pytest.raises(es.GradientError, match="order 2"):
        es.check_grads(f, normal(6), order=2)


def test_check_grads_on_an_op_of_fixed_precision():
    es.check_grads(
        op("op f(x: f32[N]) -> y { y[i] = sin(x[i]) }"), normal(50, dtype=np.float32), order=2
    )


def derivative(f, names, *inputs):
    """Of an element-wise op, by each of `names` in turn."""
    for name in names:
        f = f.grad(wrt=(name,))
    return f(*inputs, *[np.ones_like(inputs[0])] * len(names))


@pytest.mark.parametrize("exponent", [0.0, 1.0, 2.0])
@pytest.mark.parametrize("names", ["ab", "ba", "aa", "aab", "aba", "abb"])
@pytest.mark.pitfall
def test_higher_derivatives_of_a_power_at_whole_exponents(on, names, exponent):
    a, b = np.array([0.5, 2, 3]), np.full(3, exponent)
    expected = {
        "aa": b * (b - 1) * a ** (b - 2),
        "ab": (1 + b * np.log(a)) * a ** (b - 1),
        "aab": (2 * b - 1 + b * (b - 1) * np.log(a)) * a ** (b - 2),
        "abb": (2 + b * np.log(a)) * np.log(a) * a ** (b - 1),
    }
    found = derivative(on(elementwise("a ** b", "a b")), names, a, b)
    close(found, expected["".join(sorted(names))])


def test_a_power_of_exponent_zero_is_constant_in_every_base(on):
    a = np.array([0, -0.0, 1e-310, -2, np.inf, np.nan])
    for names in ("a", "aa"):
        same(derivative(on(elementwise("a ** b", "a b")), names, a, np.zeros(6)), np.zeros(6))


def test_a_rule_that_a_grad_block_calls_gives_the_second_derivative(on):
    f = op("""
        op square(x: T[N]) -> y { y[i] = x[i] * x[i] }
        grad square { d.x[i] = 2 * x[i] * d.y[i] }
        op f(x: T[N]) -> y { y[i] = x[i] * x[i] * x[i] }
        grad f {
            s = square(x)
            d.x[i] = 3 * s[i] * d.y[i]
        }""")
    x = normal(5)
    close(on(f).grad("x").grad("x")(x, np.ones(5), np.ones(5)), 6 * x)


def test_what_only_a_grad_block_reads_is_checked(on):
    f = op("""
        op scaled(x: T[N], scale: T[]) -> y { y[i] = x[i] }
        grad scaled { d.x[i] = d.y[i] * scale }
        op f(x: T[N], ids: i64[K]) -> y {
            s = sum(x[ids[k]])
            y = scaled(x, s)
        }""")
    with pytest.raises(es.BoundsError):
        on(f).vjp(normal(3), np.arange(20))[1](1.0)
