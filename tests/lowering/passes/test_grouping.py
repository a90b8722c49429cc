"""Rows that gather the same matrix are multiplied by it together, forward and backward."""

import numpy as np
import pytest
from ir_support import assert_body, assert_equivalent, program
from support import afresh, close, integers, jobs, normal, op, passes, same, shaped

import einsmith as es
from einsmith.frontend.ir import program as ir
from einsmith.frontend.ir.printer import format_program
from einsmith.lowering import cost
from einsmith.lowering.loop_ir import loops, traverse
from einsmith.lowering.passes.grouping import group_rows

ONE = "op f(x: T[N, C], w: T[E, O, C], e: I[N]) -> y { y[n, o] = sum(w[e[n], o, c] * x[n, c]) }"
EXPERTS = """op f(x: T[N, C], w: T[E, O, C], gate: T[N, K], e: I[N, K]) -> y {
    y[n, o] = sum(gate[n, k] * sum[c](w[e[n, k], o, c] * x[n, c]))
}"""
FORMS = {
    "experts": (EXPERTS, "NC EOC NK", "NK"),
    "two layers": (
        """op f(x: T[N, C], u: T[E, O, C], v: T[E, C, O], gate: T[N, K], e: I[N, K]) -> y {
            h[n, k, o] = tanh(sum(u[e[n, k], o, c] * x[n, c]) / C)
            y[n, c] = sum(gate[n, k] * v[e[n, k], c, o] * h[n, k, o])
        }""",
        "NC EOC ECO NK",
        "NK",
    ),
    "adapters": (
        """op f(x: T[N, C], a: T[E, O, C], b: T[E, C, O], e: I[N]) -> y {
            y[n, d] = sum(x[n, c] * a[e[n], r, c] * b[e[n], d, r])
        }""",
        "NC EOC ECO",
        "N",
    ),
    "typed edges": (
        """op f(x: T[V, C], w: T[E, O, C], e: I[N]) -> y: T[V, O] {
            y[n * 3 % V, o] += w[e[n], o, c] * x[n * n % V, c]
        }""",
        "CC EOC",
        "N",
    ),
    "matrices for each example": (
        """op f(x: T[K, N, C], w: T[K, E, C, O], e: I[K, N]) -> y {
            y[k, n, o] = sum(x[k, n, c] * w[k, e[k, n], c, o])
        }""",
        "KNC KECO",
        "KN",
    ),
    "choices for all examples": (
        """op f(x: T[K, N, C], w: T[E, K, C, O], e: I[N]) -> y {
            y[k, n, o] = sum(x[k, n, c] * w[e[n], k, c, o])
        }""",
        "KNC EKCO",
        "N",
    ),
    "scaled matrices": (
        """op f(x: T[N, C], w: T[E, O, C], s: T[E, O], e: I[N]) -> y {
            y[n, o] = sum(w[e[n], o, c] * s[e[n], o] * x[n, c])
        }""",
        "NC EOC EO",
        "N",
    ),
    "a default": (
        """op f(x: T[N, C], w: T[E, O, C], e: I[N]) -> y {
            y[n, o] = sum((w[2 * e[n] - 1, o, c] ?? 0) * x[n, c])
        }""",
        "NC EOC",
        "N",
    ),
}
SMALL = {"N": 13, "C": 5, "O": 6, "E": 3, "K": 2}
LARGE = {"N": 1024, "C": 96, "O": 64, "E": 8, "K": 2}


def arguments(name, sizes):
    _, floats, keys = FORMS[name]
    arrays = [normal(*map(sizes.get, axes), seed=n) for n, axes in enumerate(floats.split())]
    return [*arrays, integers(sizes["E"], *map(sizes.get, keys))]


def test_a_gathered_product_becomes_one_for_each_block(small_products):
    signature = "(x: f32[9, 5], w: f32[2, 3, 5], e: i64[9]) -> y"
    before = program(signature, "y[n, o] = sum((w[e[n], o, c] ?? 0) * x[n, c])")
    after = group_rows(before)
    assert_body(
        after,
        """
        key[row < 9]: i64 = clamp(select((0 <= e[row]) & (e[row] < 2), e[row], 2), 3)
        let count: i64[3]
        count[key[row]] += 1 for row < 9
        scan group < 3 {
            padding[group < 3]: i64 = padding[group - 1] + ((-count[group - 1]) % 4)
        }
        order[rank < 9]: i64 = ranked[row.1 < 9](u32(key[row.1]), rank)
        let slot: i64[9]
        slot[order[rank]] += rank + padding[key[order[rank]]] for rank < 9
        let row.2: i64[4, 4]
        row.2[(rank + padding[key[order[rank]]]) // 4, (rank + padding[key[order[rank]]]) % 4] += order[rank] for rank < 9
        let used: i32[4]
        used[(rank + padding[key[order[rank]]]) // 4] += 1 for rank < 9
        let group.1: i64[4]
        group.1[(rank + padding[key[order[rank]]]) // 4] += key[order[rank]] for rank < 9 if ((rank + padding[key[order[rank]]]) % 4) < 1
        y'[block < 4, place < 4, o < 3]: f32 = sum[c < 5 if place < i64(used[block])](x[clamp(row.2[block, place], 9), c] * w[clamp(group.1[block], 3), o, c])
        y[n < 9, o.1 < 3]: f32 = y'[clamp(slot[n] // 4, 4), slot[n] % 4, o.1]
        """,
    )
    assert_equivalent(before, after, e=[1, 0, 1, 1, 7, 1, 0, 1, -1])


def test_a_scatter_of_a_matrix_product_gets_a_stage_for_it(small_products):
    signature = "(x: f32[9, 5], w: f32[3, 5], e: u8[9]) -> y: f32[256, 3]"
    before = program(signature, "y[e[n], o] += w[o, c] * x[n, c]")
    after = group_rows(before)
    assert "y'[n < 9, o < 3]: f32 = sum[c < 5](w[o, c] * x[n, c])" in format_program(after)
    assert_equivalent(before, after)


@pytest.mark.parametrize("name", FORMS)
def test_every_product_of_both_passes_is_grouped_with_one_sort(name):
    both = jobs(op(FORMS[name][0]), *arguments(name, LARGE))
    assert "".join(format_program(job.program) for job in both).count("ranked[") == 1
    for stage in (stage for job in both for stage in ir.stages(job.program.body)):
        for part in ir.parts(stage):
            summed = getattr(getattr(part, "value", None), "axes", ())
            if cost.points([*part.axes, *summed]) >= 1024 * 96 * 64:
                assert part.axes[0].name == "block" and isinstance(part, ir.Define)


def test_a_block_multiplies_only_the_rows_that_it_uses():
    forward, backward = passes(op(EXPERTS), *arguments("experts", LARGE))
    for module, products in ((forward, 1), (backward, 2)):
        body = [s for kernel in module.kernels for s in traverse.statements(kernel.body)]
        tests = [s for s in body if isinstance(s, loops.If) and s.condition.reads_memory]
        packing = [s for s in tests if "panels" in [b.name for b in traverse.written(s.body)]]
        assert len(packing) == products


@pytest.mark.parametrize(
    ("rows", "groups", "side"),
    [(64, 32, 512), (100_000, 8, 8), (16_000, 2_000, 32), (32, 2, 32)],
    ids=["few rows in a group", "tiny matrices", "little work in a group", "little work"],
)
def test_where_it_would_lose(rows, groups, side):
    inputs = shaped(rows, side), shaped(groups, side, side), shaped(rows, dtype=np.int64)
    assert not any("ranked" in format_program(job.program) for job in jobs(op(ONE), *inputs))


def test_rows_that_share_a_matrix_already_are_not_sorted():
    f = op("""op f(x: T[B, L, C], w: T[E, O, C], e: I[B]) -> y {
        y[b, t, o] = sum(w[e[b], o, c] * x[b, t, c])
    }""")
    forward, _ = jobs(f, shaped(8, 256, 64), shaped(4, 64, 64), shaped(8, dtype=np.int64), wrt="x")
    assert "ranked" not in format_program(forward.program)


@pytest.mark.sampled(6)
@pytest.mark.parametrize("name", FORMS)
def test_every_form_agrees_with_the_program_as_written(on, small_products, name):
    f, inputs = op(FORMS[name][0]), arguments(name, SMALL)
    (y, pull), (expected, wanted) = (g.vjp(*inputs) for g in (on(f), f.on("reference")))
    close(y, expected)
    for found, gradient in zip(pull(expected).values(), wanted(expected).values(), strict=True):
        close(found, gradient)


def check_one(f, x, w, e):
    y, pull = f.vjp(x, w, e)
    seed, chosen = normal(*y.shape), np.eye(len(w))[e]
    close(y, np.einsum("noc,nc->no", w[e], x))
    close(pull(seed)["x"], np.einsum("noc,no->nc", w[e], seed))
    close(pull(seed)["w"], np.einsum("ne,no,nc->eoc", chosen, seed, x, optimize=True))


def test_even_skewed_and_empty_groups_at_sizes_that_vary():
    f = afresh(op(ONE))
    for n in range(3):
        inputs = normal(700 + n, 40 + n), normal(5 + n, 50 + n, 40 + n), integers(5, 700 + n)
        f._dispatcher.plan(inputs, {})
    assert "ranked" in f.lower(*inputs).text("ir")
    for rows, groups in ((703, 8), (2, 9), (1500, 2)):
        x, w, e = normal(rows, 43), normal(groups, 37, 43), integers(groups, rows)
        for choices in (e, e * 0 + groups - 1, e * (e % 2), e * (np.arange(rows) % 50 == 0)):
            check_one(f, x, w, choices)


@pytest.mark.sampled(2)
def test_a_choice_out_of_range(on, small_products):
    x, w, e = normal(9, 4), normal(3, 5, 4), integers(3, 9)
    for wrong in (3, -1):
        with pytest.raises(es.BoundsError, match=str(wrong)):
            on(op(ONE))(x, w, np.where(np.arange(9) == 4, wrong, e))


@pytest.mark.sampled(2)
def test_a_row_that_is_masked_spreads_no_nan(on, small_products):
    f = op("""op f(x: T[N, C], w: T[E, O, C], e: I[N]) -> y {
        y[n, o] = where(e[n] >= 0, sin(sum(w[e[n], o, c] * x[n, c])), 0)
    }""")
    x, w, e = normal(9, 4), normal(3, 5, 4), np.array([1, -1, 2, 2, -1, 1, 1, 1, 2])
    clean = f.on("reference").vjp(x, w, e)[1](1.0)
    x[e < 0], w[0] = np.nan, np.nan
    for name, gradient in on(f).vjp(x, w, e)[1](1.0).items():
        close(gradient, clean[name])


@pytest.mark.sampled(2)
def test_complex_matrices(on, small_products):
    x, w = (normal(*shape) + 1j * normal(*shape, seed=1) for shape in ((9, 4), (3, 5, 4)))
    y, pull = on(op(ONE)).vjp(x, w, e := integers(3, 9))
    np.testing.assert_allclose(y, np.einsum("noc,nc->no", w[e], x), 1e-12)
    wanted = op(ONE).on("reference").vjp(x, w, e)[1](y)
    for name, gradient in pull(y).items():
        np.testing.assert_allclose(gradient, wanted[name], 1e-10)


@pytest.mark.sampled(2)
def test_integers_are_exact(on, small_products):
    x, w, e = integers(2**40, 9, 4), integers(2**40, 3, 5, 4), integers(3, 9)
    same(on(op(ONE))(x, w, e), np.einsum("noc,nc->no", w[e], x))


@pytest.mark.full
def test_second_derivatives_and_batches(on, small_products):
    f, (x, w, gate, e) = on(op(EXPERTS)), arguments("experts", SMALL)
    es.check_grads(f, x, w, gate, e, order=2)
    xs, choices = np.stack([x, -2 * x]), np.stack([e, e[::-1]])
    expected = np.einsum("nk,bnkoc,bnc->bno", gate, w[choices], xs)
    close(f.vmap((0, None, None, 0))(xs, w, gate, choices), expected)


@pytest.mark.sampled(3)
@pytest.mark.parametrize("axis", ["i", "k"])
def test_a_product_with_a_limit_from_data(on, axis):
    f = op(f"""op f(a: T[B, I, K], w: T[B, K, J], n: i32[B]) -> y {{
        y[b, i, j] = sum(where({axis} < n[b], a[b, i, k] * w[b, k, j], 0))
    }}""")
    a, w, n = normal(5, 20, 20), normal(5, 20, 17), np.array([0, 7, -3, 20, 99], np.int32)
    used = np.arange(20) < n[:, None]
    masked = np.where(used[:, :, None] if axis == "i" else used[:, None], a, np.nan)
    close(on(f)(masked, w, n), np.nan_to_num(masked) @ w)
