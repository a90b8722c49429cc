"""Every row of `semantics.FUNCTIONS` is a function that the language can call and differentiate."""

import itertools

import numpy as np
import pytest
from ml_dtypes import bfloat16
from scipy import special
from support import close, elementwise, gradients, op, same

import einsmith as es
from einsmith.frontend.autodiff.partials import PARTIALS
from einsmith.frontend.ir.semantics import FUNCTIONS
from einsmith.frontend.sema import builtins

CALLABLE = [function for function in FUNCTIONS.values() if not function.derivative_of]
LATER = sorted(set(builtins.ARITY) - builtins.RESERVED)
CANDIDATES = np.array([0.13, 0.37, 0.62, 0.81, 1.3, 2.7, -0.4, -1.6])


def points(function):
    """Arguments at which it is finite."""
    arguments = [np.roll(CANDIDATES, n) for n in range(function.arity)]
    with np.errstate(all="ignore"):
        finite = np.isfinite(function.numpy(*arguments))
    assert finite.any()
    return [argument[finite] for argument in arguments]


def calling(function):
    names = [f"x{n}" for n in range(function.arity)]
    inputs, reads = (", ".join(name + end for name in names) for end in (": T[N]", "[i]"))
    return op(f"op f({inputs}) -> y {{ y[i] = {function.name}({reads}) }}")


@pytest.mark.parametrize("function", CALLABLE, ids=lambda function: function.name)
def test_a_function_and_its_derivative_compile(on, function):
    assert (function.name in PARTIALS) != function.piecewise_constant
    f, arguments = on(calling(function)), points(function)
    close(f(*arguments), function.numpy(*arguments))
    found = f.vjp(*arguments)[1](np.ones_like(arguments[0]))
    for n, step in enumerate(1e-6 * np.eye(function.arity)[:, :, None]):
        slope = (function.numpy(*(arguments + step)) - function.numpy(*(arguments - step))) / 2e-6
        np.testing.assert_allclose(found[f"x{n}"], slope, rtol=1e-6, atol=1e-8)


ORACLES = {
    **{name: getattr(np, name) for name in ("tan", "sinh", "cosh", "exp2", "log2", "trunc")},
    **{f"a{name}": getattr(np, f"arc{name}") for name in ("sin", "cos", "tan")},
    **{f"a{name}": getattr(np, f"arc{name}") for name in ("sinh", "cosh", "tanh")},
    "erfc": special.erfc,
    # SciPy loses digits beside the pole at -1, which one step of the recurrence moves to zero.
    "digamma": lambda x: np.where(
        (x > -1) & (x < -0.9), special.psi(x + 1) - 1 / x, special.psi(x)
    ),
    "erfinv": lambda x: np.copysign(special.erfinv(x), x),  # SciPy drops the sign of a zero
    **{name: getattr(np, name) for name in ("isinf", "isfinite")},
}
SIZES = [0.0, 1e-30, 0.3, 0.5, 0.9995, 1, 1.25, 2, 7.5, 3e6, 1e30, np.inf]
EDGES = np.array([*SIZES, *(-size for size in SIZES), np.nan])


def all_at_once(names):
    """One op, since compiling takes longer than running."""
    body = "\n".join(f"y_{name}[i] = {name}(x[i])" for name in names)
    return op(f"op f(x: T[N]) -> ({', '.join(f'y_{name}' for name in names)}) {{ {body} }}")


def assert_near(found, exact, ulps, name=""):
    """Element by element, with the signs of zeros."""
    with np.errstate(over="ignore"):
        exact = exact.astype(found.dtype).astype(float)
    eps = 2.0**-7 if found.dtype == bfloat16 else float(np.finfo(found.dtype).eps)
    np.testing.assert_allclose(found.astype(float), exact, ulps * eps, err_msg=name)
    assert (np.signbit(found) == np.signbit(exact))[exact == 0].all(), name


@pytest.mark.sampled(2)
@pytest.mark.parametrize("dtype", [np.float16, bfloat16, np.float32, np.float64])
def test_values_at_the_edges(on, dtype):
    with np.errstate(all="ignore"):
        x = EDGES.astype(dtype)
        for (name, oracle), found in zip(ORACLES.items(), on(all_at_once(ORACLES))(x)):
            exact = oracle(x.astype(float))
            if exact.dtype == bool:
                same(found, exact, bool)
            else:
                assert found.dtype == dtype
                assert_near(found, exact, 1 if x.itemsize == 2 else 16, name)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_atan2_at_the_edges(on, dtype):
    y, x = np.array(list(itertools.product(EDGES, EDGES)), dtype).T
    assert_near(on(elementwise("atan2(y, x)", "y x"))(y, x), np.arctan2(y.astype(float), x), 4)


def test_integers_become_floats_except_where_nothing_is_rounded(on):
    x = np.array([1, 2**62 + 1, -7])
    y = on(all_at_once(["atan", "trunc", "isinf", "isfinite"]))(x)
    assert y.y_atan.dtype == np.float32
    close(y.y_atan, np.arctan(x))
    same(y.y_trunc, x, np.int64)
    assert y.y_isfinite.all() and not y.y_isinf.any()


def test_a_weak_argument_is_as_exact_as_the_type_that_it_meets(on):
    f = op("op f(x: T[N]; p = 0.3) -> y { y[i] = x[i] * erfinv(p) + atan2(i, 3) + log2(N + 1) }")
    close(on(f)(np.ones(9)), special.erfinv(0.3) + np.arctan2(np.arange(9), 3) + np.log2(10))
    assert on(f)(np.ones(9, np.float16)).dtype == np.float16


@pytest.mark.sampled(2)
@pytest.mark.parametrize(
    "expression",
    [
        "tan(x) + asin(x) * acos(x / 2) + atan(3 * x) + atanh(x)",
        "sinh(x) * cosh(2 * x) + asinh(4 * x) * acosh(2 + x) + exp2(x) * log2(x + 1)",
        "erfc(x) * erfinv(x) + atan2(x, x * x - 0.3) + x * trunc(4 * x)",
        "lgamma(3 * x) + digamma(2 * x)",
    ],
)
def test_second_derivatives(on, expression):
    es.check_grads(on(elementwise(expression)), np.array([0.13, 0.62, -0.4, -0.81]), order=2)


def derivative(f, order, x):
    for _ in range(order):
        f = f.grad("x")
    return f(x, *[np.ones_like(x)] * order)


@pytest.mark.sampled(2)
@pytest.mark.parametrize("order", [2, 3, 6])
def test_lgamma_has_every_derivative(on, order):
    f, x = (
        on(elementwise("lgamma(x)")),
        np.array([1e-5, 0.3, 4.5, 60.0, 1e20, np.inf, -1.3, np.nan]),
    )
    expected = special.polygamma(order - 1, x)
    np.testing.assert_allclose(derivative(f, order, x), expected, 1e-13)
    # A pole of even order has one sign, and at zero the sign of the zero tells the side.
    poles = [np.inf] * 3 if order % 2 == 0 else [-np.inf, np.inf, np.nan]
    same(derivative(f, order, np.array([0.0, -0.0, -2])), poles)


NEAR_ONE = 1 - 2.0**-13 - 2.0**-24


@pytest.mark.parametrize(
    ("name", "order", "x", "exact"),
    [
        ("asinh", 1, [1e30, -3e37, 1e-30, 2e9], lambda x: 1 / np.hypot(1, x)),
        ("acosh", 1, [1e30, 1 + 2.0**-13, 1], lambda x: (x * x - 1) ** -0.5),
        ("asin", 1, [NEAR_ONE, -NEAR_ONE, 1, 2], lambda x: (1 - x * x) ** -0.5),
        ("asin", 2, [1e-10, NEAR_ONE], lambda x: x * (1 - x * x) ** -1.5),
        ("atanh", 1, [NEAR_ONE, -1], lambda x: 1 / (1 - x * x)),
        ("atan", 1, [1e18, 1e30, np.inf], lambda x: 1 / (1 + x * x)),
        ("cosh", 1, [1e-20, -89.4], np.sinh),
        ("erfc", 1, [9], lambda x: -2 / np.sqrt(np.pi) * np.exp(-x * x)),
    ],
)
def test_a_derivative_neither_overflows_nor_cancels(on, name, order, x, exact):
    x = np.float32(x)
    with np.errstate(all="ignore"):
        assert_near(derivative(on(elementwise(f"{name}(x)")), order, x), exact(x.astype(float)), 4)


def test_the_gradient_of_atan2_for_tiny_and_huge_pairs(on):
    f = on(elementwise("atan2(y, x)", "y x"))
    y, x = np.float32([(3e-30, -4e-30), (3e30, 4e30), (1e-25, 1e-35), (2, 1e19), (np.nan, 1)]).T
    found, square = gradients(f, y, x), np.hypot(y.astype(float), x) ** 2
    np.testing.assert_allclose(found["y"], x / square, 5e-7)
    np.testing.assert_allclose(found["x"], -y / square, 5e-7)
    found = gradients(f, *np.float32([(0, 0), (np.inf, 1), (1, -np.inf), (0, -0.0), (0, 0)]).T)
    assert not found["y"].any() and not found["x"].any()


INTEGERS = [np.dtype(f"{kind}{size}") for kind in "iu" for size in (1, 2, 4, 8)]


def patterns(dtype):
    """Zeros, ones, and random bits."""
    size = np.dtype(dtype).itemsize
    noise = np.random.default_rng(0).bytes(67 * size)
    return np.frombuffer(bytes(size) + b"\xff" * size + noise, dtype).copy()


@pytest.mark.sampled(2)
@pytest.mark.parametrize("dtype", [*INTEGERS, np.dtype(bool)], ids=str)
def test_popcount_counts_in_the_type_of_its_argument(on, dtype):
    x = patterns(np.uint8) > 99 if dtype.kind == "b" else patterns(dtype)
    expected = np.unpackbits(x.view(np.uint8)).reshape(len(x), -1).sum(1)
    same(on(elementwise("popcount(x)"))(x), expected, np.int64)


def test_popcount_of_arithmetic_and_of_indices(on):
    f = op("""
        op f(x: T[N]) -> (wide, narrow, parity, sized) {
            wide[i] = popcount(x[i] ^ 1)
            narrow[i] = popcount(T(x[i] ^ 1))
            parity[i < N] = x[popcount(i) % 2]
            sized[i < popcount(N) + popcount(7)] = i
        }""")
    found = on(f)(np.int8([-1, 2, 0, 0, 0]))
    same(found.wide, [63, 2, 1, 1, 1])
    same(found.narrow, [7, 2, 1, 1, 1])
    same(found.parity, [-1, 2, 2, -1, 2])
    same(found.sized, range(5))


TYPES = {"f16": np.float16, "bf16": bfloat16, "f32": np.float32, "f64": np.float64}
TYPES |= {f"{dtype.kind}{8 * dtype.itemsize}": dtype for dtype in INTEGERS}


@pytest.mark.sampled(2)
@pytest.mark.parametrize("source", ["i8", "u16", "f16", "bf16", "i32", "f32", "u64", "f64"])
def test_bitcast_keeps_every_bit(on, source):
    x = patterns(TYPES[source])
    targets = [name for name, dtype in TYPES.items() if np.dtype(dtype).itemsize == x.itemsize]
    body = "\n".join(f"to_{name}[i] = bitcast(x[i], {name})" for name in targets)
    f = op(f"op f(x: T[N]) -> ({', '.join(f'to_{name}' for name in targets)}) {{ {body} }}")
    for name, found in zip(targets, on(f)(x)):
        expected = x.view(TYPES[name])
        # A `bf16` NaN that is held in `f32` on its way to an output loses its payload.
        kept = ~np.isnan(expected.astype(np.float32)) if name == "bf16" else slice(None)
        assert found.dtype == expected.dtype and found[kept].tobytes() == x[kept].tobytes(), name


def test_bitcast_of_computed_and_constant_values(on):
    f = op("""
        op f(x: T[N]; p = 0.1) -> (rounded, following, weak, payload, next) {
            rounded[i] = bitcast(x[i] / 3, u16)
            following[i] = bitcast(i16(bitcast(x[i], i16) + 1), type(x[i]))
            weak = bitcast(p, u32)
            payload = bitcast(bitcast(u32(4290772993), f32), u32)
            next[i < N] = bitcast(i + bitcast(f64(1), i64), f64)
        }""")
    x = np.float16([1, 7, 0.1])
    found = on(f)(x)
    same(found.rounded, (x / 3).view(np.uint16))
    same(found.following, np.nextafter(x, np.float16(np.inf)))
    assert (found.weak, found.payload) == (np.float32(0.1).view(np.uint32), 4290772993)
    same(found.next, 1 + np.arange(3) * 2.0**-52)


def test_bitcast_has_no_gradient(on):
    f = elementwise("x * bitcast(x, f64) + bitcast(bitcast(x, i64), f64)")
    same(gradients(on(f), CANDIDATES)["x"], CANDIDATES)


@pytest.mark.parametrize(
    ("expression", "error", "message"),
    [
        ("bitcast(x, u64)", es.ShapeError, "f32 has 32 bits and u64 has 64"),
        ("bitcast(i32(x) + 1, f32)", es.ShapeError, r"bitcast\(i32\(x\), f32\)"),
        ("bitcast(x > 0, u8)", es.ShapeError, "neither takes nor gives a bool"),
        ("bitcast(u8(x), bool)", es.ShapeError, "neither takes nor gives a bool"),
        ("bitcast(x, 32)", es.CompileError, "expected a type, but this is an integer"),
        ("bitcast(x)", es.CompileError, "takes 2 arguments, not 1"),
        ("popcount(x)", es.ShapeError, r"popcount\(bitcast\(x, u32\)\)"),
        ("polygamma(1, x)", es.CompileError, "unknown function"),
    ],
)
def test_what_is_refused(expression, error, message):
    with pytest.raises(error, match=message):
        elementwise(expression)(np.ones(3, np.float32))


def test_a_function_without_a_derivative_is_named(monkeypatch):
    monkeypatch.delitem(PARTIALS, "erf")
    with pytest.raises(es.CompileError, match="`erf` has no derivative"):
        es.check_grads(elementwise("erf(x) + 0.8125").on("reference"), CANDIDATES)


@pytest.mark.parametrize("name", LATER)
def test_a_later_builtin_yields_to_a_definition(name):
    for source in (
        f"fn {name}(x) = x + 1\nop f(x: T[N]) -> y {{ y[i] = {name}(x[i]) + 1 }}",
        f"op {name}(x: T[N]) -> y {{ y[i] = x[i] + 1 }}\n"
        f"op f(x: T[N]) -> y {{ y = {name}({name}(x)) }}",
    ):
        close(op(source).on("reference")(CANDIDATES), CANDIDATES + 2)


def test_a_later_builtin_yields_to_a_type_of_its_name():
    f = op("op f(x: T[N]; trunc: type = f16) -> y { y[i] = trunc(x[i]) }").on("reference")
    same(f(CANDIDATES), CANDIDATES, np.float16)


def test_an_op_may_wrap_the_later_builtin_of_its_name():
    source = "op bounded(x: i64[N]) -> y { y[i] = bounded(x[i], 3) }\n"
    f = op(source + "op f(x: i64[N]) -> y { y = bounded(x) }").on("reference")
    same(f([2, 0]), [2, 0])


def test_an_op_with_the_name_of_a_later_builtin_cannot_call_itself():
    with pytest.raises(es.CompileError, match="recursive"):
        op("op among(x: T[N]) -> y { y = std.exp(x = among(x)) }")
