"""The ops that take MXNet's meaning, at the edges of their definitions."""

import math

import ml_dtypes
import numpy as np
import pytest
from support import afresh, close, gradients, integers, normal, same

import einsmith as es

LENGTHS = np.array([2, 4, 1])
MASK = np.array([[1, 0, 1, 1], [0, 0, 0, 0], [0, 1, 0, 0]], bool)
CALLS = {
    "sequence_mask": ((normal(4, 3, 2), LENGTHS), {"value": 2}),
    "sequence_last": ((normal(4, 3, 2), LENGTHS), {}),
    "sequence_reverse": ((normal(3, 4), LENGTHS), {"axis": 1}),
    "masked_softmax": ((normal(3, 4), MASK), {"temperature": -2}),
    "softmin": ((normal(3, 4),), {}),
    "gather_nd": ((normal(3, 4, 2), integers(3, 2, 5)), {}),
    "scatter_nd": ((normal(5, 2), integers(3, 2, 5)), {"shape": (3, 4, 2)}),
    "repeat": ((normal(3, 4),), {"repeats": 2, "axis": 1}),
    "norm": ((normal(3, 4) * (np.arange(4) > 0),), {"axis": 1}),
    "gru": ((normal(3, 2, 2), normal(6, 2), normal(6, 2, seed=1)), {}),
}


@pytest.mark.sampled(6)
@pytest.mark.parametrize("name", CALLS)
def test_second_derivatives(on, name):
    inputs, attributes = CALLS[name]
    es.check_grads(on(es.std[name]), *inputs, order=2, **attributes)


@pytest.mark.sampled(6)
@pytest.mark.parametrize("name", CALLS)
def test_a_batch_is_its_examples(on, name):
    inputs, attributes = CALLS[name]
    second = [x[::-1] for x in inputs]
    found = on(es.std[name]).vmap()(*map(np.stack, zip(inputs, second)), **attributes)
    each = [es.std[name].on("reference")(*xs, **attributes) for xs in (inputs, second)]
    if name == "gru":
        found, each = found.output, [example.output for example in each]
    close(found, each)


@pytest.mark.sampled(4)
@pytest.mark.parametrize("axis", [0, 1])
def test_sequences_as_their_sizes_vary(on, axis):
    mask, last, reverse = (afresh(on(es.std[f"sequence_{n}"])) for n in ("mask", "last", "reverse"))
    for steps, samples in [(4, 3), (6, 5), (1, 1), (3, 0)]:
        x, lengths = normal(steps, samples, 2), integers(steps + 1, samples).astype(np.uint8)
        masked, mirrored = x.copy(), x.copy()
        for n, length in enumerate(lengths):
            masked[length:, n], mirrored[:length, n] = -np.inf, x[:length, n][::-1]
        data = x.swapaxes(0, axis)
        same(mask(data, lengths, value=-np.inf, axis=axis), masked.swapaxes(0, axis))
        same(reverse(data, lengths, axis=axis), mirrored.swapaxes(0, axis))
        lengths = np.maximum(lengths, 1)
        same(last(data, lengths, axis=axis), x[lengths - 1, np.arange(samples)])


def test_without_lengths_every_step_counts():
    x = integers(99, 4, 3)
    same(es.std.sequence_mask(x), x, x.dtype)
    same(es.std.sequence_last(x, LENGTHS, use_sequence_length=False), x[-1])
    same(es.std.sequence_last(x, LENGTHS, use_sequence_length=True), x[LENGTHS - 1, range(3)])
    same(es.std.sequence_reverse(x), x[::-1])


@pytest.mark.parametrize("hidden", [np.nan, np.inf])
def test_what_is_masked_has_no_effect(on, hidden):
    x, seed = normal(3, 4), normal(3, 4, seed=1)
    weights = np.exp(x) * MASK
    expected = weights / np.maximum(weights.sum(1, keepdims=True), 1e-300)
    slope = expected * (seed - (seed * expected).sum(1, keepdims=True))
    f, (x, seed) = on(es.std.masked_softmax), np.where(MASK, [x, seed], hidden)
    y, pull = f.vjp(x, MASK)
    close(y, expected)
    same(y[~MASK], np.zeros(8))
    close(pull(seed)["data"], slope)
    close(f.jvp((x, MASK), (seed,))[1], slope)


@pytest.mark.parametrize(
    ("dtype", "exponents"),
    [
        (np.float64, [-1022, -600, -403, -402, 0, 397, 399, 600, 1021]),
        (np.float32, [-126, -80, 0, 80, 125]),
        (np.float16, [-24, -12, 0, 13]),
        (ml_dtypes.bfloat16, [-120, 0, 125]),
    ],
)
def test_norm_over_the_whole_range(on, dtype, exponents):
    """The range stops at the subnormals of f32 and f64, which kernels may flush to zero."""
    scales = np.array([0, *(math.ldexp(1, e) for e in exponents)])
    x = (scales[:, None] * [3, 0, -4, *[0] * 16]).astype(dtype)
    y, pull = on(es.std.norm).vjp(x, axis=1)
    same(y, 5 * scales, dtype)
    for seed in (2.0**-9, 2.0**13):
        close(pull(seed)["data"], np.sign(scales)[:, None] * [0.6, 0, -0.8, *[0] * 16] * seed)


@pytest.mark.sampled(6)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("order", [1, 2])
def test_norm_of_special_values(on, dtype, order):
    f, x = on(es.std.norm), np.array([[0, 0], [1, -np.inf], [np.nan, 0]], dtype)
    same(f(x, axis=1, ord=order), [0, np.inf, np.nan], dtype)
    same(gradients(f, x[0], ord=order)["data"], [0, 0])
    same(f(x[:0], ord=order), 0)


def test_integers_do_not_wrap():
    x = np.array([-(2**31), 0], np.int32)
    same(es.std.norm(x), 2**31, np.float32)
    same(es.std.norm(x, ord=1), 2**31, np.float32)
    close(es.std.softmin(np.uint8([0, 1, 255])), np.exp([0, -1, -255]) / (1 + np.exp(-1)))


@pytest.mark.sampled(3)
def test_coordinates_as_their_sizes_vary(on):
    gather, scatter = afresh(on(es.std.gather_nd)), afresh(on(es.std.scatter_nd))
    for shape, at in [
        ((3, 4, 5), (2, 6)),
        ((4, 5, 3), (3, 7)),
        ((4, 3, 3), (2, 0)),
        ((3, 4), (2,)),
    ]:
        x, indices = normal(*shape), integers(6, *at) - 3
        same(picked := gather(x, indices), x[tuple(indices)])
        np.add.at(expected := np.zeros(shape), tuple(indices), picked)
        close(scatter(picked, indices, shape=shape), expected)


@pytest.mark.sampled(3)
def test_repeat_as_its_sizes_vary(on):
    f = afresh(on(es.std.repeat))
    for size, repeats in [(3, 2), (5, 3), (4, 4), (4, 0), (0, 2), (1, 1)]:
        x = normal(2, size)
        same(f(x, repeats=repeats, axis=1), x.repeat(repeats, 1))


def test_a_gru_of_no_steps_keeps_its_state():
    h = normal(3, 2)
    output, h_n = es.std.gru(normal(0, 3, 5), normal(6, 5), normal(6, 2), h_0=h)
    assert output.shape == (0, 3, 2)
    same(h_n, h)
