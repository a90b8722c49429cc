"""Every row of `semantics.FUNCTIONS` is a function that the language can call and differentiate."""

import numpy as np
import pytest
from support import close, elementwise, op, same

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


def test_an_op_may_wrap_the_later_builtin_of_its_name():
    source = "op bounded(x: i64[N]) -> y { y[i] = bounded(x[i], 3) }\n"
    f = op(source + "op f(x: i64[N]) -> y { y = bounded(x) }").on("reference")
    same(f([2, 0]), [2, 0])


def test_an_op_with_the_name_of_a_later_builtin_cannot_call_itself():
    with pytest.raises(es.CompileError, match="recursive"):
        op("op among(x: T[N]) -> y { y = std.exp(x = among(x)) }")
