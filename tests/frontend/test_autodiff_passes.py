"""Each part of differentiation alone: IR in, IR out."""

from dataclasses import replace

import numpy as np
import pytest
from ir_support import assert_body, assert_equivalent, program, run

from einsmith.frontend.autodiff.adjoint import Adjoint
from einsmith.frontend.autodiff.forward import forward
from einsmith.frontend.autodiff.invert import invert
from einsmith.frontend.autodiff.products import products_as_scans
from einsmith.frontend.autodiff.reverse import reverse
from einsmith.frontend.ir import build, reducers
from einsmith.frontend.ir import program as ir
from einsmith.frontend.ir.nodes import TRUE, Tensor
from einsmith.frontend.transforms.activity import differentiable_reads
from einsmith.frontend.transforms.speculation import read_ahead

VECTORS = "(x: f32[8], w: f32[8]) -> y"


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("y[i] = x[i] * w[i]", "d_x[i] += mul_no_nan(d_y[i], w[i]) for i < 8"),
        ("y[i] = x[i] * x[i]", "d_x[i] += mul_no_nan(d_y[i], x[i]) * 2 for i < 8"),
        (
            "y[i] = where(w[i] > 0, log(x[i]), 0)",
            "d_x[i] += select(0 < w[i], mul_no_nan(d_y[i], 1 / x[i]), 0) for i < 8",
        ),
        (
            "y[i < 6] = sum[k < 3](x[i + k] * w[k])",
            "d_x[i + k] += mul_no_nan(d_y[i], w[k]) for i < 6, k < 3",
        ),
        ("y[j < 2] = max(x[i])", "d_x[argmax[i < 8](x[i])] += d_y[j] for j < 2"),
        ("y[i] = floor(x[i]) + stop_gradient(x[i]) + w[i]", None),
    ],
)
def test_each_active_read_becomes_a_scatter_add(body, expected):
    given = program(VECTORS, body)
    (y,), x = given.body, given.inputs[0]
    d_x, d_y = replace(x, name="d_x"), Tensor("d_y", y.tensor.dtype, y.tensor.shape)
    found = Adjoint([x], y.span).contributions(y.value, build.read(d_y, y.axes), y.axes, TRUE)
    scatter = ir.Scatter(d_x, reducers.SUM, tuple(update for _, update in found), y.span)
    result = ir.Program((*given.inputs, d_y), (scatter,), (d_x,))
    assert_body(result, "let d_x: f32[8]" + (f"\n{expected}" if expected else ""))


def inverted(given):
    """`given`, which ends in a scatter with one update, with a gather in its place."""
    scatter = given.body[-1]
    axes = ir.axes_of(scatter.tensor)
    value = invert(scatter.updates[0], axes)
    return value and given.with_body([ir.Define(scatter.tensor, axes, value, scatter.span)])


@pytest.mark.parametrize(
    ("inputs", "shape", "body", "expected"),
    [
        ("g: f32[4, 2]", "2, 4", "y[j, i] += g[i, j]", "y[i0 < 2, i1 < 4]: f32 = g[i1, i0]"),
        ("g: f32[4, 2]", "4", "y[i] += g[i, j]", "y[i0 < 4]: f32 = sum[j < 2](g[i0, j])"),
        ("g: f32[8]", "4", "y[i // 2] += g[i]", "y[i0 < 4]: f32 = sum[i < 2](g[i0 * 2 + i])"),
        (
            "g: f32[4]",
            "8",
            "y[2 * i] += g[i]",
            "y[i0 < 8]: f32 = select((i0 % 2) < 1, g[i0 // 2], 0)",
        ),
        (
            "g: f32[6], w: f32[3]",
            "8",
            "y[i + k] += g[i] * w[k]",
            "y[i0 < 8]: f32 = sum[k < 3 if (k <= i0) & (i0 <= k + 5)](g[i0 - k] * w[k])",
        ),
        # Of the four values of `k`, only the two of the right parity are visited.
        (
            "g: f32[6], w: f32[4]",
            "14",
            "y[2 * i + k] += g[i] * w[k]",
            "y[i0 < 14]: f32 = "
            "sum[k < 2 if (k <= (i0 // 2)) & ((i0 // 2) <= k + 5)]"
            "(g[(i0 // 2) - k] * w[k * 2 + (i0 % 2)])",
        ),
    ],
)
def test_a_scatter_becomes_a_gather(inputs, shape, body, expected):
    given = program(f"({inputs}) -> (y: f32[{shape}])", body)
    result = inverted(given)
    assert_body(result, expected)
    assert_equivalent(given, result)


@pytest.mark.parametrize(
    "body", ["y[k[i]] += g[i]", "y[i * i] += g[i]", "y[100 * i + j * j] += g[i] * g[j]"]
)
def test_a_scatter_stays_if_it_has_no_solution_or_a_wasteful_one(body):
    assert inverted(program("(g: f32[32], k: i64[32]) -> (y: f32[4000])", body)) is None


def test_an_active_product_becomes_a_scan():
    given = program("(x: f32[8]) -> y", "y = prod(x[i])")
    result = given.with_body(products_as_scans(given.body, given.inputs))
    assert_body(
        result,
        """
        scan position < 8 {
            y.1[position < 8]: f32 = select(position >= 1, y.1[position - 1], 1) * x[position]
        }
        y[]: f32 = y.1[7]
        """,
    )
    assert_equivalent(given, result)
    assert products_as_scans(given.body, ()) == given.body


def differentiated(mode, given):
    return mode(given, given.inputs[:1], given.body[0].span)


@pytest.mark.parametrize(
    ("signature", "body", "expected"),
    [
        (
            "(x: f32[8]) -> y",
            "y[i] = sin(x[i])",
            """
            y[i < 8]: f32 = sin(x[i])
            d_y.1[i0 < 8]: f32 = d_y[i0]
            d_x.1[i0.1 < 8]: f32 = mul_no_nan(d_y.1[i0.1], cos(x[i0.1]))
            d_x[i0.2 < 8]: f32 = d_x.1[i0.2]
            """,
        ),
        (
            "(x: f32[8]) -> y",
            "scan t < 8 { y[t] = (y[t - 1] ?? 0) * 0.5 + x[t] }",
            """
            scan t < 8 {
                y[t < 8]: f32 = (y[t - 1] * 0.5) + x[t]
            }
            d_y.1[i0 < 8]: f32 = d_y[i0]
            scan t < 8 reversed {
                d_y.2[t < 8]: f32 = d_y.1[t] + select(t < 7, d_y.2[t + 1] * 0.5, 0)
            }
            d_x.1[i0.1 < 8]: f32 = d_y.2[i0.1]
            d_x[i0.2 < 8]: f32 = d_x.1[i0.2]
            """,
        ),
        (
            "(x: f32[8], k: i64[4]) -> y",
            "y[i] = x[k[i]] ?? 0",
            """
            y[i < 4]: f32 = x[k[i]]
            d_y.1[i0 < 4]: f32 = d_y[i0]
            let d_x.1: f32[8]
            d_x.1[k[i]] += d_y.1[i] for i < 4
            d_x.2[i0.1 < 8]: f32 = d_x.1[i0.1]
            d_x[i0.2 < 8]: f32 = d_x.2[i0.2]
            """,
        ),
    ],
)
def test_reverse_mode_appends_the_gradient(signature, body, expected):
    assert_body(differentiated(reverse, program(signature, body)), expected)


def test_only_the_first_winner_of_a_scatter_gets_a_gradient():
    given = program("(x: f32[4], k: i64[4]) -> (y: f32[2])", "y[k[i]] max= x[i]")
    x, k, d_y = np.float32([5, 1, 5, 2]), np.int64([0, 1, 0, 1]), np.float32([10, 20])
    _, d_x = run(differentiated(reverse, given), x, k, d_y)
    assert d_x.tolist() == [10, 0, 0, 20]


def test_forward_mode_multiplies_by_the_jacobian():
    given = program("(x: f32[8]) -> y", "y[i < 7] = x[i] * x[i + 1]")
    x, v = np.arange(8, dtype=np.float32), np.float32([3, 1, 4, 1, 5, 9, 2, 6])
    _, tangent = run(differentiated(forward, given), x, v)
    assert tangent.tolist() == (v[:-1] * x[1:] + x[:-1] * v[1:]).tolist()


def test_a_gradient_stops_at_comparisons_subscripts_and_steps():
    signature = "(a: f32[4], b: f32[4], c: f32[4]) -> y"
    given = program(signature, "y[i] = where(a[i] > 0, b[i64(a[i])] ?? 0, floor(c[i]))")
    assert [t.name for t in differentiable_reads(given.body[0].value)] == ["b"]


@pytest.mark.parametrize(
    ("term", "expected"), [("(y[t - 1] ?? 0)", []), ("sum[s < 8](where(s < t, y[s], 0))", ["y"])]
)
def test_a_read_under_a_guard_may_be_ahead_of_its_scan(term, expected):
    (scan,) = program(VECTORS, f"scan t < 8 {{ y[t] = x[t] + {term} }}").body
    assert [tensor.name for tensor in read_ahead(scan)] == expected
