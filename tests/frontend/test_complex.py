"""Complex numbers in the language, against NumPy."""

import itertools
import pickle

import numpy as np
import pytest

import einsmith as es


def draw(*shape, dtype="c16", seed=0):
    parts = np.random.default_rng([seed, *shape]).standard_normal((2, *shape))
    return np.asarray(parts[0] + 1j * parts[1], dtype)


def op_of(body, signature="z: T[N], w: T[N], x: R[N]", outputs="y"):
    return es.compile(f"op f({signature}) -> {outputs} {{\n{body}\n}}").f


def close(found, wanted, dtype=None):
    """To a few roundings of the largest element, as a part may cancel."""
    assert found.shape == np.shape(wanted) and found.dtype == (dtype or wanted.dtype)
    tolerance = 40 * np.finfo(found.dtype).eps * np.abs(wanted).max()
    np.testing.assert_allclose(found, wanted, rtol=0, atol=tolerance)


FORMULAS = {
    "z[i] * w[i] - x[i] / (z[i] + 2)": lambda z, w, x: z * w - x / (z + 2),
    "exp(z[i]) * conj(w[i]) + log(-w[i])": lambda z, w, x: np.exp(z) * w.conj() + np.log(-w),
    "sqrt(z[i]) + rsqrt(w[i])": lambda z, w, x: np.sqrt(z) + 1 / np.sqrt(w),
    "abs(z[i]) + angle(w[i]) * imag(z[i])": lambda z, w, x: abs(z) + np.angle(w) * z.imag,
    "complex(x[i], real(z[i])) * complex(0, pi)": lambda z, w, x: (x + 1j * z.real) * np.pi * 1j,
    "z[i] ** 5 + w[i] ** -2 + z[i] ** 0.5": lambda z, w, x: z**5 + w**-2 + z**0.5,
    "z[i] ** w[i] + 2 ** z[i] + w[i] ** x[i]": lambda z, w, x: z**w + 2**z + w**x,
    "where(x[i] > 0, z[i], x[i]) + (w[i - 1] ?? 1)": lambda z, w, x: (
        np.where(x > 0, z, x) + np.insert(w[:-1], 0, 1)
    ),
    "z[i] / sum(w[j] * x[j]) + mean(z[j])": lambda z, w, x: z / (w * x).sum() + z.mean(),
    "z[i] * prod(w[j])": lambda z, w, x: z * w.prod(),
}


def arguments(dtype, size=19):
    z, w = draw(size, dtype=dtype), draw(size, dtype=dtype, seed=1)
    return z, w, draw(size, dtype=dtype, seed=2).real.copy()


@pytest.mark.sampled(3)
@pytest.mark.parametrize("formula", FORMULAS)
def test_arithmetic_agrees_with_numpy(on, formula):
    given = arguments("c8" if len(formula) % 2 else "c16")
    close(on(op_of(f"y[i] = {formula}"))(*given), FORMULAS[formula](*given))


@pytest.mark.sampled(4)
@pytest.mark.parametrize("formula", FORMULAS)
def test_gradients_of_two_orders_fit_finite_differences(formula):
    op = op_of(f"y[i] = {formula}")
    es.check_grads(op.on("reference"), *arguments("c16", 5), order=2)
    z, w, x = arguments("c16", 5)
    (y, pull), (_, wanted) = op.vjp(z, w, x), op.on("reference").vjp(z, w, x)
    for name, gradient in pull(y).items():
        np.testing.assert_allclose(gradient, wanted(y)[name], rtol=1e-11, atol=1e-11)


# Edges


def edges(dtype):
    """Every pair of parts that are zero, huge, tiny, ordinary or infinite."""
    limits = np.finfo(dtype)
    sizes = [0, limits.tiny * 8, limits.tiny**0.6, 1e-4, 0.6, 1, 3, limits.max**0.6, limits.max / 2]
    parts = [sign * size for size in (*sizes, np.inf) for sign in (1, -1)]
    return np.array([complex(*pair) for pair in itertools.product(parts, parts)], dtype)


def same_parts(found, wanted, ulps=4):
    """Each part is accurate on its own, and has the right sign even if it is zero."""
    limits = np.finfo(wanted.dtype)
    for a, b in ((found.real, wanted.real), (found.imag, wanted.imag)):
        np.testing.assert_allclose(a, b, rtol=ulps * limits.eps, atol=limits.tiny)
        np.testing.assert_array_equal(np.signbit(a), np.signbit(b))


@pytest.mark.sampled(2)
@pytest.mark.parametrize("dtype", ["c8", "c16"])
@pytest.mark.parametrize("name", ["abs", "angle", "sqrt", "log"])
def test_functions_keep_their_range_and_the_side_of_a_cut(on, name, dtype):
    z = edges(dtype)
    with np.errstate(all="ignore"):
        same_parts(on(op_of(f"y[i] = {name}(z[i])", "z: T[N]"))(z), getattr(np, name)(z))


@pytest.mark.sampled(2)
@pytest.mark.parametrize(("dtype", "limit"), [("c8", 89), ("c16", 710)])
def test_exp_overflows_only_with_its_result(on, dtype, limit):
    parts = [(limit, 0.8), (limit + 50, 1e-30), (1e4, 0), (np.inf, -0.0), (-np.inf, 2), (0, -0.0)]
    z = np.array([complex(*pair) for pair in (*parts, (-np.inf, np.inf))], dtype)
    with np.errstate(all="ignore"):
        same_parts(on(es.std.exp)(z), np.exp(z))


@pytest.mark.sampled(2)
@pytest.mark.parametrize("dtype", ["c8", "c16"])
def test_division_neither_overflows_nor_underflows(on, dtype):
    limits = np.finfo(dtype)
    scales = np.array([limits.max / 16, limits.tiny * 1e9, 1], limits.dtype)[:, None]
    a, b = (np.array(pair, dtype) * scales for pair in ([3 + 4j, 1 - 2j], [1 + 2j, -4 + 1j]))
    same_parts(on(es.std.divide)(a, b), np.array([[2.2 - 0.4j, (-6 + 7j) / 17]] * 3, dtype))
    a, b = np.array([1 - 1j, 0, 2 + 1j], dtype), np.array([0, 0, np.inf], dtype)
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(on(es.std.divide)(a, b), a / b)


def test_a_real_operand_leaves_the_zero_that_numpy_does():
    z = np.array([complex(4, 0), complex(4, -0.0), complex(-4, 0), complex(-4, -0.0)])
    op = op_of(
        "a[i] = sqrt(1 - z[i])\nb[i] = sqrt(z[i] + 1)\nc[i] = sqrt(-4 * z[i])\nd[i] = z[i] / -2",
        "z: T[N]",
        "(a, b, c, d)",
    )
    for found, wanted in zip(op(z), (np.sqrt(1 - z), np.sqrt(z + 1), np.sqrt(-4 * z), z / -2)):
        same_parts(found, wanted)


@pytest.mark.sampled(2)
def test_powers_of_zero(on):
    found = on(es.std.power)(np.zeros(3, "c8"), np.array([0, 2.5 + 1j, -1], "c8"))
    np.testing.assert_array_equal(found[:2], [1, 0])
    assert not np.isfinite(found[2])


def test_gradients_at_zero_and_on_the_real_axis():
    """The branches that keep a formula in range must leave no trace in its derivatives."""
    z = np.array([0, 1, -2, 3j])
    np.testing.assert_array_equal(es.std.abs.on("reference").grad()(z, np.ones(4)), [0, 1, -1, 1j])
    op = op_of("y[i] = sqrt(z[i]) + log(z[i]) + exp(z[i]) + 1 / z[i]", "z: T[N]")
    es.check_grads(op.on("reference"), np.array([1, 4, 1 + 1j, 2j]), order=2)
    masked = op_of("y[i] = where(z[i] != 0, log(z[i]), 0)", "z: T[N]")
    np.testing.assert_array_equal(masked.grad()(z[:2], np.ones(2, "c16")), [0, 1])


# Types


@pytest.mark.parametrize(
    ("formula", "z", "x", "wanted"),
    [
        ("z[i] * 0.1 + i", "c8", "f4", "c8"),
        ("z[i] * x[i]", "c8", "f8", "c16"),
        ("z[i] * x[i]", "c8", "i8", "c8"),
        ("x[i] * complex(0, 1)", "c8", "f2", "c8"),
        ("x[i] * complex(0, 1)", "c8", "f8", "c16"),
        ("complex(x[i], x[i])", "c8", "i4", "c8"),
        ("complex(normal(1, i), uniform(2, i)) * z[i]", "c8", "f4", "c8"),
        ("abs(complex(3, 4)) * x[i]", "c8", "f2", "f2"),
        ("abs(z[i])", "c16", "f4", "f8"),
        ("c128(x[i]) + c64(z[i])", "c16", "u1", "c16"),
        ("T(x[i])", "c8", "f8", "c8"),
        ("conj(x[i]) + real(x[i]) + imag(x[i])", "c8", "f2", "f2"),
        ("z[i] == x[i] or isnan(z[i]) or isinf(z[i]) or not z[i]", "c8", "f4", "?"),
    ],
)
def test_promotion(formula, z, x, wanted):
    op = op_of(f"y[i] = {formula}", "z: T[N], x: R[N]").on("reference")
    assert op(np.ones(2, z), np.ones(2, x)).dtype == wanted


def test_tests_look_at_both_parts():
    z = np.array([0, 1j, 1, complex(1, np.nan), complex(1, np.inf), complex(-np.inf, 1)])
    formulas = (
        "z[i] == 1",
        "z[i] != 0",
        "bool(z[i])",
        "isnan(z[i])",
        "isinf(z[i])",
        "isfinite(z[i])",
    )
    body = "\n".join(f"y{n}[i] = {formula}" for n, formula in enumerate(formulas))
    found = op_of(body, "z: T[N]", "(y0, y1, y2, y3, y4, y5)")(z)
    wanted = z == 1, z != 0, z != 0, np.isnan(z), np.isinf(z), np.isfinite(z)
    np.testing.assert_array_equal(found, wanted)


def test_a_weak_complex_number_is_as_exact_as_what_it_meets():
    body = "require abs(complex(3, n)) == 5\nturn = exp(complex(0, 0.1))\ny[i] = turn * x[i]"
    found = op_of(body, "x: T[N]; n = 4.0").on("reference")(np.ones(1))
    close(found, np.exp([0.1j]))


@pytest.mark.parametrize(
    ("body", "message"),
    [
        *((f"y[i] = z[i] {op} 1", f"`{op}` needs an order") for op in ("<", "<=", ">", ">=")),
        *((f"y[i] = {f}(1, z[i])", f"`{f}` needs an order") for f in ("maximum", "minimum")),
        *((f"y = {r}(z[i])", f"`{r}` needs an order") for r in ("max", "min", "argmax", "argmin")),
        ("y = max[i](z[i], 1)", "`max` needs an order"),
        ("y = max((z[0], z[1]))", "needs an order"),
        ("let y: T[N]\ny[i] max= z[i]", "`max=` needs an order"),
        ("y = std.sort(z)", "needs an order"),
        *((f"y[i] = z[i] {op} 2", f"`{op}` does not take complex") for op in ("//", "%", "&")),
        *((f"y[i] = {f}(z[i])", f"`{f}` does not take") for f in ("sin", "floor", "sign", "erf")),
        ("y = logsumexp(z[i])", "`logsumexp` does not take"),
        ("y[i] = complex(z[i], 1)", "`complex` does not take"),
        ("y[i] = bitcast(z[i], u64)", "`bitcast` does not take"),
        ("y[i] = bitcast(f64(abs(z[i])), T)", "`bitcast` does not take"),
        ("y = std.dropout(z, 1, p = complex(0, 1))", "cannot be complex"),
    ],
)
def test_what_has_no_complex_meaning_is_a_compile_error(body, message):
    with pytest.raises(es.CompileError, match=message):
        op_of(body, "z: T[N]")(draw(3, dtype="c8"))


@pytest.mark.parametrize(
    "body",
    [
        "y[i] = f32(z[i])",
        "y[i] = i64(z[i])",
        "let y: R[N]\ny[i] = z[i]",
        "let y: bool[N]\ny = z",
        "let y: R[N]\ny[i] += z[i]",
        "y[i] = x[z[i]]",
        "y = std.add(x, complex(0, 1))",
        "scan t < N { y[t] = std.cast(y[t - 1] ?? x[0], dtype = T) }",
        "y[i] = x[i] * z[i]\n}\ngrad f { d.x[i] = d.y[i]",
    ],
)
def test_an_imaginary_part_is_never_dropped(body):
    with pytest.raises(es.ShapeError, match=r"cannot hold|must be an integer|different types"):
        op_of(body, "z: T[N], x: R[N]")(draw(3, dtype="c8"), np.ones(3, "f4"))


def test_a_real_tensor_takes_no_complex_tangent_or_cotangent():
    op, x, z = es.std.exp.on("reference"), np.ones(2), draw(2)
    with pytest.raises(es.ShapeError, match="c128"):
        op(z, out=x)
    for call in (lambda: op.vjp(x)[1](z), lambda: op.jvp((x,), (z,)), lambda: op.grad()(x, z)):
        with pytest.raises(es.ShapeError, match="cannot hold complex numbers"):
            call()


def test_a_named_complex_type_takes_no_other():
    op = op_of("y = z", "z: c128[N]").on("reference")
    assert op([1j]).dtype == "c16"
    with pytest.raises(es.ShapeError, match="`z` must be c128, but it is c64"):
        op(draw(2, dtype="c8"))
    with pytest.raises(es.ShapeError, match="`c64` stands for f64 here"):
        op_of("y[i] = z[i] * complex(0, 1)", "z: c64[N]", "y: c64[N]")(np.ones(2))


@pytest.mark.parametrize(
    "source",
    [
        "op f(x: c64[N]) -> y: c64[N] { y[i] = c64(2) * x[i] }",
        "op f(x: complex[N]) -> y: complex[N] { y[i] = complex(2) * x[i] }",
        "op f(x: real[c64]) -> y { y[i] = real(c64 - 1) * x[i] }",
        "op f(x: T[N]; c128 = f32) -> y: c128[N] { y[i] = c128(2) * x[i] }",
        "op f(x: T[N]) -> y { y[i] = x[i] * sum(x[c64]) / 3 }",
        "op f(real: T[N]) -> imag { c64 = real\nimag[angle] = 2 * c64[angle] }",
        "fn c64(x) = x + x\nfn conj(a, b) = a * b\nop f(x: T[N]) -> y { y[i] = conj(c64(x[i]), 1) }",
        "op complex(x: T[N]) -> y { y[i] = 2 * x[i] }\nop f(x: T[N]) -> y { y = complex(x) }",
    ],
)
def test_the_new_names_keep_the_meanings_that_older_programs_gave_them(source):
    x = np.array([1, 2, 3], "f4")
    close(es.compile(source).f.on("reference")(x), 2 * x)


# Statements

MODELS = es.compile("""
op product(a: T[M, K], b: U[K, N]) -> y { y[m, n] = sum(a[m, k] * conj(b[k, n])) }
op recur(a: T[D], x: T[L, D]) -> h { scan t < L { h[t, d] = a[d] * (h[t - 1, d] ?? 0) + x[t, d] } }
op bins(z: T[N]) -> y: T[3] { y[n * n % 3] += z[n] }
op prefixes(z: T[N]) -> y { y[i < N] = prod[j in 0..i64(abs(z[i]) > 0) * i](z[j]) }
op unit(z: T[N]) -> y { y[i] = z[i] * complex(0, 1) }
grad unit { d.z[i] = d.y[i] * complex(0, -1) }
""")


def recurrence(a, x):
    return np.array(list(itertools.accumulate(x, lambda h, step: a * h + step)))


STATEMENTS = {
    "product": (MODELS.product, [(9, 33), (33, 17)], lambda a, b: a @ b.conj()),
    "scan": (MODELS.recur, [(19,), (3, 19)], recurrence),
    "scatter": (MODELS.bins, [(6,)], lambda z: np.array([z[::3].sum(), z.sum() - z[::3].sum(), 0])),
    "ragged": (MODELS.prefixes, [(5,)], lambda z: np.insert(z[:-1].cumprod(), 0, 1)),
    "rule": (MODELS.unit, [(5,)], lambda z: z * 1j),
    "batched": (
        MODELS.recur.vmap((None, 1)),
        [(5,), (3, 1, 5)],
        lambda a, x: recurrence(a, x[:, 0])[None],
    ),
}


@pytest.mark.sampled(6)
@pytest.mark.parametrize("name", STATEMENTS)
def test_statements_on_strided_arrays_with_gradients_that_add(on, name):
    op, shapes, plain = STATEMENTS[name]
    given = [np.flip(draw(*shape[:-1], 2 * shape[-1]))[..., ::2] for shape in shapes]
    y, pull = on(op).vjp(*given)
    close(y, plain(*given))
    wanted = op.on("reference").vjp(*given)[1](y)
    totals = {name: np.ones_like(gradient) * 1j for name, gradient in wanted.items()}
    pull(y, out=totals, req="add")
    for name, total in totals.items():
        close(total, wanted[name] + 1j)


@pytest.mark.sampled(3)
@pytest.mark.parametrize("name", STATEMENTS)
def test_gradients_of_statements_fit_finite_differences(name):
    op, shapes, _ = STATEMENTS[name]
    es.check_grads(op.on("reference"), *(draw(*shape, dtype="c8") for shape in shapes), order=2)


def test_a_wrong_rule_fails_the_check():
    source = "op f(z: T[N]) -> y { y[i] = z[i] ** 2 }\ngrad f { d.z[i] = d.y[i] * 2 * z[i] }"
    with pytest.raises(es.GradientError, match="does not match"):
        es.check_grads(es.compile(source).f.on("reference"), draw(4))


@pytest.mark.sampled(2)
def test_a_scan_calls_an_op_on_complex_slices(on):
    source = """
        op cell(x: T[D], h: T[D], a: T[D]) -> y { y[d] = a[d] * h[d] + x[d] }
        op f(a: T[D], x: T[L, D]) -> h { scan t < L { h[t, :] = cell(x[t, :], h[t - 1, :] ?? a, a) } }
    """
    a, x = draw(5), draw(3, 5)
    close(on(es.compile(source).f)(a, x), recurrence(a, [a, *x])[1:])


def test_tangents_are_those_of_the_derivative():
    z, t = draw(4), draw(4, seed=1)
    _, found = op_of("y[i] = z[i] * z[i] + conj(z[i])", "z: T[N]").on("reference").jvp((z,), (t,))
    close(found, 2 * z * t + t.conj())


@pytest.mark.full
def test_sizes_may_vary_and_be_zero(on):
    op = on(op_of("y[m] = sum(a[m, k] * z[k])\np = prod(z[k])", "a: T[M, K], z: T[K]", "(y, p)"))
    for size in (9, 17, 40, 1, 0):
        a, z = draw(size + 2, size), draw(size)
        for found, wanted in zip(op(a, z), (a @ z, z.prod())):
            np.testing.assert_allclose(found, wanted, rtol=1e-12)


@pytest.mark.full
def test_lists_outs_and_pickles():
    op = pickle.loads(pickle.dumps(op_of("y[i] = z[i] * z[i]", "z: T[N]")))
    items = [draw(n, dtype="c8") for n in (3, 70_000, 0, 33)]
    squares = [z * z for z in items]
    for found in (op.map(items), op.map(items, out=items)):
        for y, wanted in zip(found, squares, strict=True):
            np.testing.assert_allclose(y, wanted, rtol=1e-6)
    z, out = draw(20), np.zeros(40, "c16")
    op(z, out=out[::2])
    close(out, np.stack([z * z, 0 * z], 1).ravel())
    close(op(z.copy(), out=z), out[::2])


# The standard library

LIBRARY = {
    "abs": ({}, np.abs),
    "norm": ({}, np.linalg.norm),
    "norm-1": ({"ord": 1, "axis": 0}, lambda z: abs(z).sum(0)),
    "cumsum": ({"axis": 1}, lambda z: z.cumsum(1)),
    "mean": ({}, np.mean),
    "pad": ({"pad_width": 1}, lambda z: np.pad(z, 1)),
    "reshape": ({"shape": -1}, np.ravel),
    "cast": ({"dtype": "c128"}, lambda z: z.astype("c16")),
    "rms_norm": ({"eps": 0}, lambda z: z / np.sqrt((abs(z) ** 2).mean(1, keepdims=True))),
    "l2_normalization": ({"eps": 0}, lambda z: z / np.linalg.norm(z, axis=1, keepdims=True)),
}


@pytest.mark.parametrize("dtype", ["c8", "c16"])
@pytest.mark.parametrize("name", LIBRARY)
def test_the_library_takes_complex_tensors(name, dtype):
    (attributes, plain), z = LIBRARY[name], draw(3, 4, dtype=dtype)
    close(es.std[name.partition("-")[0]].on("reference")(z, **attributes), np.asarray(plain(z)))


def test_a_norm_does_not_overflow_and_einsum_promotes():
    norm = es.std.norm.on("reference")
    close(norm(np.array([3e300j, 4e300])), np.array(5e300))
    close(norm(np.array([3e30j, 4e30], "c8")), np.array(5e30, "f4"))
    a, b = draw(2, 3, dtype="c8"), draw(3).real
    close(es.einsum("ij,j", a, b), a @ b)


def test_the_library_refuses_what_has_no_one_meaning():
    z = draw(2)
    with pytest.raises(es.ShapeError, match="pairs of reals"):
        es.std.adam_update(z, z, z, z, 1)
    with pytest.raises(es.ShapeError, match="must be real"):
        es.std.random_normal(z, z, 1)
