"""A sum of several factors takes its indices one after the other, where that saves work."""

import re

import numpy as np
import pytest
from ir_support import assert_body, assert_equivalent, program
from support import afresh, close, job_of, jobs, lower, normal, op, same, shaped

from einsmith.frontend.ir import program as ir
from einsmith.frontend.ir import rewrite
from einsmith.frontend.ir.nodes import Reduce
from einsmith.frontend.ir.printer import format_program
from einsmith.frontend.ir.verify import verify
from einsmith.lowering import cost
from einsmith.lowering.passes.pairs import contract_in_pairs

SIGNATURE = (
    "(a: f64[32, 32], b: f64[32, 32], c: f64[32, 32], s: f64[32], wide: f64[32, 2], "
    "keep: bool[32, 32], ids: i64[32]) -> y"
)
CHAIN = (
    "op f(a: T[I, J], b: T[J, K], c: T[K, L]) -> y { y[i, l] = sum(a[i, j] * b[j, k] * c[k, l]) }"
)


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (
            "sum(a[i, j] * b[j, k] * c[k, l])",
            "sum[k < 32](sum[j < 32](a[i, j] * b[j, k]) * c[k, l])",
        ),
        (
            "sum(a[i, j] * b[j, k] * wide[k, l])",
            "sum[j < 32](a[i, j] * sum[k < 32](b[j, k] * wide[k, l]))",
        ),
        ("sum(a[i, j] * b[j, l] * s[j])", "sum[j < 32]((a[i, j] * s[j]) * b[j, l])"),
        ("sum(a[i, j] * b[j, l] / s[j])", "sum[j < 32]((a[i, j] * (1 / s[j])) * b[j, l])"),
        ("sum(a[i, j] * b[k, l])", "sum[j < 32](a[i, j]) * sum[k < 32](b[k, l])"),
        (
            "sum(where(k <= i, a[i, j] * b[j, k] * c[k, l], 0))",
            "sum[k < 32 if k <= i](sum[j < 32](a[i, j] * b[j, k]) * c[k, l])",
        ),
    ],
    ids=["chain", "narrow end", "weights", "quotient", "unconnected", "mask"],
)
def test_the_cheapest_order_is_taken(value, expected):
    before = program(SIGNATURE, f"y[i, l] = {value}")
    after = contract_in_pairs(before)
    assert_body(after, f"y[i < 32, l < {after.outputs[0].shape[1].value}]: f64 = {expected}")
    assert_equivalent(before, after)


@pytest.mark.parametrize(
    "value",
    [
        "sum(a[i, j] * b[j, l])",
        "sum(a[i, j] * s[j] * b[j, l])",
        "sum((a[i, j] * b[j, l]) ** 2)",
        "max(a[i, j] * b[j, k] * c[k, l])",
        "sum[j in 0..minimum(ids[i], 32), k](a[i, j] * b[j, k] * c[k, l])",
    ],
    ids=["two factors", "scaled operand", "square", "not a sum", "ragged"],
)
def test_sums_that_stay(value):
    before = program(SIGNATURE, f"y[i, l] = {value}")
    assert format_program(contract_in_pairs(before)) == format_program(before)


def test_a_scatter_is_paired_too():
    body = "let t: f64[32, 32]\nt[ids[i], l] += a[i, j] * b[j, k] * c[k, l]\ny = t"
    before = program(SIGNATURE, body)
    after = contract_in_pairs(before)
    assert "+= sum[k < 32](sum[j < 32](a[i, j] * b[j, k]) * c[k, l])" in format_program(after)
    assert_equivalent(before, after)


def test_a_scatter_in_a_scan_keeps_its_steps():
    given = program(
        SIGNATURE, "let t: f64[32, 32]\nt[ids[i], l] += a[i, j] * b[j, k] * c[k, l]\ny = t"
    )
    scatter = next(stage for stage in given.body if getattr(stage, "updates", ()))
    step = next(axis for axis in scatter.updates[0].axes if axis.name == "j")
    scan = ir.Scan(step, False, (scatter,), scatter.span)
    before = given.with_body(scan if stage is scatter else stage for stage in given.body)
    after = contract_in_pairs(before)
    verify(after)
    assert_equivalent(before, after)


def multiplications(job):
    nodes = rewrite.walk(*(e for stage in ir.stages(job.program.body) for e in stage.expressions))
    return sum(cost.points(e.body.free) for e in nodes if isinstance(e, Reduce))


def test_the_gradients_of_a_chain_share_their_steps():
    forward, backward = jobs(op(CHAIN), *[shaped(64, 64)] * 3)
    assert (multiplications(forward), multiplications(backward)) == (2 * 64**3, 4 * 64**3)


def test_no_temporary_has_both_long_axes():
    long = [shaped(100_000, 8), shaped(8, 100_000), shaped(100_000, 8)]
    for job in (job_of(op(CHAIN), *long), *jobs(op(CHAIN), *long)):
        assert rewrite.hint(lower(job).shared_bytes) < 1 << 16


def test_sizes_that_vary():
    f = afresh(op(CHAIN))
    for n in (20, 23, 29, 35):
        a, b, c = normal(n, n + 1), normal(n + 1, n + 2), normal(n + 2, n + 3)
        f._dispatcher.plan((a, b, c), {})
    assert len(re.findall(r"= sum\[\w+(\.\d)? < [\w.]+size\d\]", f.lower(a, b, c).text("ir"))) == 2
    close(f(a, b, c), a @ b @ c)


@pytest.mark.parametrize(
    "subscripts",
    ["ij,jk,kl->il", *(
        pytest.param(subscripts, marks=pytest.mark.sampled(4))
        for subscripts in ("bi,oij,bj->bo", "ij,jk,ki->", "ijk,jr,kr->ir", "ij,jk,kl,lm,mn->in")
    )],
)  # fmt: skip
def test_values_and_gradients(on, small_products, subscripts):
    terms, result = subscripts.split("->")[0].split(","), subscripts.split("->")[1]
    inputs = ", ".join(f"x{n}: T[{', '.join(t.upper())}]" for n, t in enumerate(terms))
    term = " * ".join(f"x{n}[{', '.join(t)}]" for n, t in enumerate(terms))
    left = f"y[{', '.join(result)}]" if result else "y"
    f = on(op(f"op f({inputs}) -> y {{ {left} = sum({term}) }}"))
    arrays = [normal(*(3 + ord(i) % 5 for i in t), seed=n) for n, t in enumerate(terms)]
    y, pull = f.vjp(*arrays)
    close(y, np.einsum(subscripts, *arrays))
    seed = normal(*y.shape)
    for n, gradient in enumerate(pull(seed).values()):
        others = ",".join([*terms[:n], *terms[n + 1 :], result])
        close(gradient, np.einsum(f"{others}->{terms[n]}", *arrays[:n], *arrays[n + 1 :], seed))


def test_integers_wrap_as_written(on):
    a, b, c = np.random.default_rng(0).integers(-(2**40), 2**40, (3, 12, 12))
    same(on(op(CHAIN))(a, b, c), a @ b @ c)


@pytest.mark.sampled(2)
def test_complex_factors(on, small_products):
    a, b, c = normal(3, 5, 5) + 1j * normal(3, 5, 5, seed=1)
    y, tangent = on(op(CHAIN)).jvp((a, b, c), (b, c, a))
    np.testing.assert_allclose(y, a @ b @ c, 1e-10)
    np.testing.assert_allclose(tangent, b @ b @ c + a @ c @ c + a @ b @ a, 1e-10)


def test_a_masked_nan_stays_hidden():
    """Row 0 has no terms, so its first sum is zero, which must not meet the infinities of `c`."""
    before = program(
        SIGNATURE, "y[i < 2, l] = sum(where(keep[i, j], a[i, j] * b[j, k] * c[k, l], 0))"
    )
    after = contract_in_pairs(before)
    assert "any[j < 32](keep[i, j])" in format_program(after)
    ones, keep = np.ones((32, 32)), np.arange(32)[:, None] + np.zeros(32)
    assert_equivalent(before, after, keep=keep, a=ones, b=ones, c=ones * np.inf)


def test_a_zero_cotangent_cancels_a_nan_outside_a_matrix_product(on, small_products):
    f = on(
        op("op f(u: T[I], a: T[I, J], b: T[J, K]) -> y { y[k] = sum(u[i] * a[i, j] * b[j, k]) }")
    )
    u, a, b, seed = normal(5), normal(5, 6), normal(6, 7), normal(7)
    b[:, 2], seed[2] = np.nan, 0
    close(f.vjp(u, a, b)[1](seed)["u"], a @ np.nan_to_num(b) @ seed)
