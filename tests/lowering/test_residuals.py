"""What the forward pass saves, and what the backward pass computes again."""

import numpy as np
import pytest
from ir_support import assert_body, program, run

from einsmith.frontend.autodiff.reverse import reverse
from einsmith.frontend.ir import program as ir
from einsmith.lowering import hooks, pipeline


def split(signature, body):
    primal = program(signature, body)
    wrt = [tensor for tensor in primal.inputs if tensor.dtype.is_float]
    return pipeline.split(primal, reverse(primal, wrt, primal.body[0].span), [hooks.verify])


def test_a_sum_is_saved_and_not_computed_again():
    both = split("(x: f32[16]) -> y", "y = sin(sum(x[j]))")
    assert_body(
        both.forward,
        """
        y'[]: f32 = sum[j < 16](x[j])
        y[]: f32 = sin(y'[])
        """,
    )
    assert_body(
        both.backward,
        """
        d_y'[]: f32 = mul_no_nan(d_y[], cos(y'[]))
        d_x[i0 < 16]: f32 = d_y'[]
        """,
    )
    x = np.linspace(0, 1, 16, dtype="f")
    (d_x,) = run(both.backward, x, *run(both.forward, x), np.float32(2))
    np.testing.assert_allclose(d_x, np.full(16, 2 * np.cos(8)), 1e-4)


@pytest.mark.parametrize(
    ("signature", "body", "shapes"),
    [
        ("(x: f32[64], w: f32[64]) -> y", "y[i] = exp(x[i]) * w[i]", [[64]]),
        ("(x: f32[99999], w: f32[99999]) -> y", "y[i] = exp(x[i]) * w[i]", []),
        ("(x: f32[64], w: f32[64]) -> y", "y[i] = (x[i] + 1) * w[i]", []),
        ("(x: f32[64]) -> y", "y[i] = exp(x[i])", []),
        ("(x: f32[64, 16]) -> y", "y[i] = sum[j](abs(sum[k](x[i, k] * x[j, k])))", [[64, 64]]),
        ("(x: f32[999, 16]) -> y", "y[i] = sum[j](abs(sum[k](x[i, k] * x[j, k])))", []),
    ],
    ids=["small and slow", "large", "cheap", "an output", "small scores", "large scores"],
)
def test_what_is_saved(signature, body, shapes):
    both = split(signature, body)
    _, *residuals = both.forward.outputs
    assert [[n.value for n in tensor.shape] for tensor in residuals] == shapes
    assert both.backward.inputs[:-1] == (*both.forward.inputs, *both.forward.outputs)


@pytest.mark.parametrize(
    ("tokens", "words", "saved"), [(8192, 32000, False), (2048, 32000, True), (8192, 1000, True)]
)
def test_huge_logits_are_computed_again(tokens, words, saved):
    signature = f"(x: f32[{tokens}, 1024], w: f32[{words}, 1024]) -> y"
    both = split(signature, "y[n] = logsumexp[v](sum[c](x[n, c] * w[v, c]))")
    assert any(len(tensor.shape) == 2 for tensor in both.forward.outputs) == saved


def test_both_passes_check_the_indices():
    both = split("(x: f32[8], ids: i64[4]) -> y", "y[i] = x[ids[i]]")
    assert len(ir.assertions(both.forward.body)) == len(ir.assertions(both.backward.body)) == 1
