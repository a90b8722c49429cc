"""A large local of which few elements are read is computed only there, in the gradient too."""

import numpy as np
import pytest
from ir_support import assert_body, assert_equivalent, program
from support import close, integers, jobs, normal, op, shaped

from einsmith.frontend.ir import program as ir
from einsmith.frontend.ir.printer import format_program
from einsmith.frontend.transforms.sinking import sink_sparse_reads
from einsmith.lowering import cost

SIGNATURE = "(x: f32[64, 4], src: u8[8], dst: u8[8]) -> y"
GRAM = "g[i, j] = sum(x[i, k] * x[j, k])"
READERS = {
    "gather": "y[e] = g[src[e], dst[e]]",
    "diagonal": "y[i] = g[i, i]",
    "trace": "y = sum(g[i, i])",
    "row": "y[j] = g[0, j]",
    "through other stages": "h[i, j] = exp(g[i, j] - g[i, i])\ny[e] = h[src[e], dst[e]]",
    "sparse rows": "y[i < N - 1] = sum[p in src[i]..src[i + 1]](g[i, dst[p]])",
    "scatter": "let t: T[N]\nt[dst[e]] += g[src[e], dst[e]]\ny = t",
}


def reading(name):
    return op(f"op f(x: T[N, K], src: I[E], dst: I[E]) -> y {{\n{GRAM}\n{READERS[name]}\n}}")


def test_a_diagonal():
    before = program(SIGNATURE, f"{GRAM}\ny[m] = g[m, m]")
    after = sink_sparse_reads(before)
    assert_body(
        after.with_body(after.body),
        """
        y'[m < 64]: f32 = sum[k < 4](x[m, k] * x[m, k])
        y[m < 64]: f32 = y'[m]
        """,
    )
    assert_equivalent(before, after)


@pytest.mark.parametrize(
    "body",
    [
        f"{GRAM}\ny[m] = g[m, m] / sum(g[m, n])",
        f"{GRAM}\ny[m, n < 32] = g[m, 2 * n]",
        "g[i, j] = exp(x[i, j])\ny = g[0, 0]",
    ],
    ids=["another reader needs it all", "much of it is read", "no larger than its source"],
)
def test_locals_that_stay(body):
    before = program(SIGNATURE, body)
    assert format_program(sink_sparse_reads(before)) == format_program(before)


@pytest.mark.parametrize("name", READERS)
def test_neither_pass_has_a_quadratic_tensor(name):
    indices = shaped(8000, dtype=np.int64)
    for job in jobs(reading(name), shaped(2000, 16), indices, indices):
        tensors = [stage.tensor for stage in ir.stages(job.program.body)]
        assert max(cost.elements(tensor.shape) for tensor in tensors) <= 2000 * 16


def test_a_gather_and_its_gradient(on):
    x, (src, dst), seed = normal(40, 5), integers(40, 2, 30), normal(30)
    y, pull = on(reading("gather")).vjp(x, src, dst)
    close(y, (x @ x.T)[src, dst])
    cotangent = np.zeros((40, 40))
    np.add.at(cotangent, (src, dst), seed)
    close(pull(seed)["x"], (cotangent + cotangent.T) @ x)


def test_a_gradient_rule_may_still_read_what_was_sunk():
    f = op(f"""
    op doubled(g: T[N, N]) -> y {{ y[i] = g[i, i] }}
    grad doubled {{ d.g[i, j] = where(i == j, d.y[i] * g[i, j], 0) }}
    op f(x: T[N, K]) -> y {{
        {GRAM}
        y = doubled(g)
    }}""")
    x = normal(40, 5)
    close(f.vjp(x)[1](1.0)["x"], 2 * x * (x * x).sum(1, keepdims=True))
