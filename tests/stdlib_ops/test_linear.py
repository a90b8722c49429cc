import itertools

import numpy as np
import pytest
from support import close, normal, same

import einsmith as es


@pytest.mark.parametrize("batch", [(), (3,), (2, 3), (2, 1, 3)])
@pytest.mark.parametrize(("ta", "tb"), list(itertools.product([False, True], repeat=2)))
def test_batch_dot(on, batch, ta, tb):
    a, b, dy = (
        normal(*batch, *shape, dtype=np.float32) for shape in ((14, 21), (21, 19), (14, 19))
    )
    stored = [np.ascontiguousarray(x.mT) if t else x for x, t in ((a, ta), (b, tb))]
    y, pull = on(es.std.batch_dot).vjp(*stored, transpose_a=ta, transpose_b=tb)
    found, (a, b, dy) = pull(dy), (x.astype(float) for x in (a, b, dy))
    close(y, a @ b)
    close(found["a"].mT if ta else found["a"], dy @ b.mT)
    close(found["b"].mT if tb else found["b"], a.mT @ dy)


def test_leading_axes_broadcast(on):
    a, b, dy = normal(3, 1, 13, 5), normal(4, 5, 17), normal(3, 4, 13, 17)
    y, pull = on(es.std.batch_dot).vjp(a, b)
    close(y, a @ b)
    close(pull(dy)["a"], (dy @ b.mT).sum(1, keepdims=True))
    close(pull(dy)["b"], (a.mT @ dy).sum(0))


@pytest.mark.parametrize(("m", "k", "n"), [(2, 0, 3), (0, 4, 3), (2, 4, 0)])
def test_empty_matrices(on, m, k, n):
    y, pull = on(es.std.batch_dot).vjp(np.ones((m, k)), np.ones((k, n)))
    same(y, np.zeros((m, n)))
    same(pull(y)["a"], np.zeros((m, k)))


@pytest.mark.parametrize(
    ("m", "k", "n"), [(203, 531, 617), (1, 700, 300), (301, 70_001, 2), (13, 40_000, 17)]
)
@pytest.mark.parametrize("dtype", ["float32", "float16", "int8"])
def test_sizes_that_need_several_blocks(m, k, n, dtype):
    a, b = (normal(*shape).astype(dtype) for shape in ((k, m), (n, k)))
    y, expected = (
        es.std.batch_dot(a, b, transpose_a=True, transpose_b=True),
        a.T.astype(float) @ b.T,
    )
    same(y, expected, np.int64) if dtype == "int8" else close(y, expected)


def attention_inputs(length):
    return [normal(2, n, 12, seed=seed) for seed, n in enumerate((length + 1, length, length))]


def softmax_attention(q, k, v, mask):
    weights = np.where(mask, np.exp(q @ k.mT / np.sqrt(q.shape[-1])), 0)
    return weights @ v / np.maximum(weights.sum(-1, keepdims=True), 1e-300)


@pytest.mark.parametrize(("length", "garbage"), [(5, np.nan), (37, np.inf), (37, np.nan)])
@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.pitfall
def test_padding_that_a_mask_hides_has_no_effect_on_attention(on, length, garbage, is_causal):
    inputs, mask = attention_inputs(length), normal(length + 1, length) > -0.5
    mask[2], mask[:, 1], mask[:, -1] = False, False, False
    seen = mask & np.tri(*mask.shape, dtype=bool) if is_causal else mask
    q, k, v = (x.copy() for x in inputs)
    q[:, 2] = k[:, 1] = k[0, -1, 3] = v[:, -1] = v[1, 1, 0] = garbage
    y, pull = on(es.std.attention).vjp(q, k, v, mask, is_causal=is_causal)
    close(y, softmax_attention(*inputs, seen))
    seed = normal(*y.shape, seed=5)
    for n, gradient in enumerate(pull(seed).values()):
        # A complex step gives a directional derivative to full precision.
        step, moved = normal(*gradient.shape, seed=7), list(inputs)
        moved[n] = inputs[n] + 1e-30j * step
        close(np.vdot(gradient, step), np.vdot(seed, softmax_attention(*moved, seen).imag * 1e30))


@pytest.mark.parametrize("is_causal", [False, True])
def test_what_is_not_finite_reaches_just_the_queries_that_see_it(on, is_causal):
    (q, k, v), mask = attention_inputs(20), normal(21, 20) > 0
    seen = mask & np.tri(21, 20, dtype=bool) if is_causal else mask
    expected = softmax_attention(q, k, v, seen)
    v[0, 4, 1] = expected[0, seen[:, 4], 1] = np.nan
    v[0, 9, 2] = expected[0, seen[:, 9], 2] = -np.inf
    k[1, 6, 0] = expected[1, seen[:, 6]] = np.nan
    close(on(es.std.attention)(q, k, v, mask, is_causal=is_causal), expected)
