"""A scan that multiplies by its own history runs in blocks, with most terms in matrix products."""

import numpy as np
import pytest
from ir_support import assert_body, assert_equivalent, program
from support import TARGET, afresh, close, job_of, normal, op, shaped

from einsmith.frontend.ir.printer import format_program
from einsmith.lowering import pipeline
from einsmith.lowering.passes.inline import inline_cheap_stages
from einsmith.lowering.passes.materialize import materialize_reductions
from einsmith.lowering.passes.triangular import block_triangular_scans

CHOLESKY = """op f(a: T[B, N, N]) -> l {
    scan j < N {
        rest[b, i, j] = a[b, i, j] - sum[k in 0..j](l[b, i, k] * l[b, j, k])
        l[b, i, j] = where(i < j, 0, rest[b, i, j] * rsqrt(rest[b, j, j]))
    }
}"""
SOLVE = """op f(a: T[N, N], r: T[N, M]) -> x {
    scan i < N { x[i, m] = (r[i, m] - sum[k in 0..i](a[i, k] * x[k, m])) / a[i, i] }
}"""


def normalized(body):
    given = program("(a: f64[10, 10], r: f64[10, 3]) -> x", body)
    return inline_cheap_stages(materialize_reductions(given))


def test_a_sum_is_split_at_the_start_of_its_block(small_products):
    before = normalized("scan i < 10 { x[i, m] = r[i, m] - sum[k in 0..i](a[i, k] * x[k, m]) }")
    after = block_triangular_scans(before)
    assert_body(
        after,
        """
        scan block < 3 {
            far[block < 3, step < 4, m < 3]: f64 = sum[k < 9 if k < block * 4](a[block * 4 + step, k] * x.1[k // 4, k % 4, m])
            scan step.1 < 4 {
                near[block < 3, step.1 < 4, m < 3]: f64 = sum[k.1 < 4 if (k.1 < step.1) & (block * 4 + k.1 < 9)](a[block * 4 + step.1, block * 4 + k.1] * x.1[block, k.1, m])
                x'[block < 3, step.1 < 4, m < 3]: f64 = far[block, step.1, m] + near[block, step.1, m]
                x.1[block < 3, step.1 < 4, m < 3]: f64 = r[block * 4 + step.1, m] - x'[block, step.1, m]
            }
        }
        x[i0 < 10, i1 < 3]: f64 = x.1[i0 // 4, i0 % 4, i1]
        """,
    )
    assert_equivalent(before, after)


@pytest.mark.parametrize(
    "value",
    [
        "sum[k in 0..i](a[i, k] * r[k, m])",
        "sum[k in 0..i](x[i - 1, m] * a[i, k] * x[k, m])",
        "sum[k in 0..i](r[k, m] * x[k, m])",
        "max[k in 0..i](a[i, k] * x[k, m])",
    ],
    ids=["no history", "needs the last step", "no operand for each step", "not a sum"],
)
def test_scans_that_stay(small_products, value):
    before = normalized(f"scan i < 10 {{ x[i, m < 3] = (x[i - 1, m] ?? 0) + {value} }}")
    assert format_program(block_triangular_scans(before)) == format_program(before)


def test_a_factorization_has_a_register_tile_and_skips_the_upper_half():
    job = job_of(op(CHOLESKY), shaped(4, 512, 512))
    text = format_program(pipeline.run(pipeline.passes(job, TARGET), job.program, until="prepack"))
    assert "if (k < block * 32) & (block * 32 <= i)]" in text and "transposed" in text
    (group,) = pipeline.schedule_of(job, TARGET).groups
    assert any(nest.results == ("far",) and nest.form.packs for nest in group.nests)


def positive_definite(*shape):
    factor = normal(*shape)
    return factor @ factor.swapaxes(-1, -2) + shape[-1] * np.eye(shape[-1])


@pytest.mark.sampled(2)
@pytest.mark.parametrize("size", [3, 8, 11])
def test_a_factorization(on, small_products, size):
    a = positive_definite(2, size, size)
    close(on(op(CHOLESKY))(a), np.linalg.cholesky(a))


@pytest.mark.sampled(2)
@pytest.mark.parametrize("size", [8, 11])
def test_a_solve_and_its_reversed_adjoint(on, small_products, size):
    a, r, seed = np.tril(positive_definite(size, size)), normal(size, 5), normal(size, 5, seed=1)
    x, pull = on(op(SOLVE)).vjp(a, r)
    close(x, np.linalg.solve(a, r))
    by_r = np.linalg.solve(a.T, seed)
    close(pull(seed)["r"], by_r)
    close(pull(seed)["a"], -np.tril(by_r @ x.T))


def test_sizes_that_vary():
    f = afresh(op(CHOLESKY))
    for size in (130, 131, 133):
        f._dispatcher.plan((a := positive_definite(2, size, size),), {})
    assert "far[" in f.lower(a).text("ir")
    for size in (2, 32, 150):
        close(f(a := positive_definite(2, size, size)), np.linalg.cholesky(a))
