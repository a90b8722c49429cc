"""`check_grads` passes only where finite differences could have shown a mistake."""

import numpy as np
import pytest
from support import normal, op

import einsmith as es


def with_rule(value, slope, dtype="T"):
    return op(
        f"op f(x: {dtype}[N]) -> y: {dtype}[N] {{ y[i] = {value} }}\n"
        f"grad f {{ d.x[i] = d.y[i] * ({slope}) }}"
    ).on("reference")


@pytest.mark.parametrize(
    ("source", "inputs", "reason"),
    [
        ("(x: T[N]) -> y { y = sum(log(x[i])) }", [[1, -1]], "no element of `y` is finite"),
        ("(x: T[N]) -> y { y = sum(exp(x[i])) }", [[1, 999]], "no element of `y` is finite"),
        ("(x: T[N]) -> (y, z) { y = sum(x[i])\n z = log(-y) }", [[1]], "no element of `z`"),
        ("(x: T[N]) -> y { y[i] = tanh(x[i]) }", [[np.inf]], "no element of `x` is finite"),
        ("(x: T[N]) -> y { y = sum(x[i]) }", [[]], "inputs to differentiate by are empty"),
        ("(x: T[N]) -> y { y[i < N - 1] = x[i] }", [[1]], "outputs are empty"),
        ("(x: T[N]) -> y { y[i < 2] = where(i == 0, 1, log(x[0])) }", [[-1]], "no finite element"),
        (
            "(x: T[N]) -> y { y[i] = x[i] + stop_gradient(sqrt(-abs(x[i]))) }",
            [[0]],
            "no step gives",
        ),
    ],
)
def test_nothing_to_compare_is_an_error(source, inputs, reason):
    with pytest.raises(es.GradientError, match=f"(?s)cannot be checked.*{reason}"):
        es.check_grads(op(f"op f{source}"), *(np.array(x, float) for x in inputs))


@pytest.mark.parametrize(
    ("value", "slope", "x", "dtype"),
    [
        ("x[i] ** 2", "2 * x[i]", [1e20, -3e20], "f64"),
        ("x[i] ** 2", "2 * x[i]", [1, 2, 1e20], "f64"),
        ("x[i] ** 2", "2 * x[i]", [1e-30, 3e-30], "f64"),
        ("x[i] ** 2", "2 * x[i]", [1e9, 3e9], "f32"),
        ("x[i] ** 2", "2 * x[i]", [100, 200], "f16"),
        ("x[i] ** 2", "2 * x[i]", [1000, 3000], "bf16"),
        ("log(x[i])", "1 / x[i]", [1e12, 3e12], "f64"),
        ("log(x[i])", "1 / x[i]", [2, -1, 3], "f64"),
        ("exp(x[i])", "exp(x[i])", [400, 401], "f64"),
        ("exp(x[i])", "exp(x[i])", [-400, -401], "f64"),
        ("x[i] + 1e20", "1", [1, 2], "f64"),
        ("x[i] + 1e9", "1", [1, 2], "f32"),
        ("sin(x[i]) + 1e8", "cos(x[i])", [1, 2], "f64"),
        ("1e-5 * x[i] + 1000", "1e-5", [1, 2], "f64"),
        ("where(i == 0, -1e30, sin(x[i]))", "where(i == 0, 0, cos(x[i]))", [1, 2], "f64"),
        ("exp(x[i])", "exp(x[i])", [1, -np.inf, np.finfo(float).min], "f64"),
    ],
)
def test_right_and_wrong_are_told_apart_at_any_scale(value, slope, x, dtype):
    x = np.array(x, float).tolist()
    es.check_grads(with_rule(value, slope, dtype), x)
    for factor in (0, 2):
        with pytest.raises(es.GradientError):
            es.check_grads(with_rule(value, f"{factor} * {slope}", dtype), x)


@pytest.mark.parametrize(
    ("body", "x"),
    [
        ("y[i] = floor(x[i])", [0.5, 1.00002]),
        ("y[i] = x[i] ** 3 + 1", [0, 0]),
        ("y[i] = sigmoid(x[i])", [-30, 30]),
        ("y[i] = tanh(x[i])", [-15, 50]),
        ("y[i < N] = T(1e30)", [1, 2]),
        ("p = std.softmax(x)\n y = sum(p[i])", [1, 2, 3]),
    ],
)
def test_a_gradient_of_zero_can_be_right(body, x):
    es.check_grads(op(f"op f(x: T[N]) -> y {{ {body} }}").on("reference"), np.array(x, float))


def test_an_empty_input_does_not_stop_the_check_of_the_others():
    source = "op f(a: T[M], b: T[N]) -> y { y = sum(a[i]) + sum(b[j] ** 2) }"
    es.check_grads(op(source), normal(0), normal(3), order=2)
    with pytest.raises(es.GradientError, match="by `b` does not match"):
        es.check_grads(op(source + "\ngrad f { d.b[j] = d.y * b[j] }"), normal(0), normal(3))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("framework", ["torch", "jax.numpy"])
def test_the_arrays_of_frameworks_are_checked(framework, dtype):
    library = pytest.importorskip(framework)
    x = library.asarray([0.5, 1.0, 2.0], dtype=getattr(library, dtype))
    x = library.nn.Parameter(x) if framework == "torch" else x
    es.check_grads(with_rule("x[i] ** 2", "2 * x[i]"), x, order=2)
    with pytest.raises(es.GradientError, match="does not match"):
        es.check_grads(with_rule("x[i] ** 2", "x[i]"), x=x)
