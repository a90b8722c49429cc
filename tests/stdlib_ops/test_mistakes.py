import numpy as np
import pytest
from support import normal

import einsmith as es

X, W, IDS = normal(2, 4, 6, 6), normal(6, 2, 3, 3), np.array([0, 1])


@pytest.mark.parametrize(
    ("op", "inputs", "right", "wrong"),
    [
        ("conv", (X, W), {"groups": 2}, {"stride": 0}),
        ("conv", (X, W), {"groups": 2}, {"stride": (1, 1, 1)}),
        ("conv", (X, W), {"groups": 2}, {"dilation": 0}),
        ("conv", (X, W), {"groups": 2}, {"pad": -1}),
        ("conv", (X, W), {}, {"groups": 4}),
        ("conv", (X, W), {}, {"groups": 0}),
        ("conv_transpose", (X, normal(4, 2, 3, 3)), {}, {"groups": 3}),
        ("max_pool", (X,), {"window": 2}, {"stride": 0}),
        ("avg_pool", (X,), {}, {"window": 7}),
        ("avg_pool", (X,), {}, {"window": (2, 2, 2)}),
        ("lp_pool", (X,), {"window": 2}, {"p": 0}),
        ("sum", (X,), {}, {"axis": 4}),
        ("mean", (X,), {}, {"axis": (1, -3)}),
        ("max", (X,), {}, {"axis": 1.5}),
        ("argmax", (X,), {}, {"axis": -5}),
        ("cumsum", (X,), {}, {"axis": 4}),
        ("softmax", (X,), {}, {"axis": 4}),
        ("softmax", (X,), {}, {"temperature": 0}),
        ("take", (X, IDS), {}, {"mode": "fill"}),
        ("l2_normalization", (X,), {}, {"mode": "all"}),
        ("pad", (X,), {"pad_width": 1}, {"mode": "mean"}),
        ("pad", (X,), {}, {"pad_width": (1, 2, 3)}),
        ("gelu", (X,), {}, {"approximate": "fast"}),
        ("reshape", (X,), {}, {"shape": (5, -1)}),
        ("reshape", (X,), {}, {"shape": (-1, -1)}),
        ("reshape", (X,), {}, {"shape": (0, -1)}),
        ("transpose", (X,), {}, {"axes": (0, 1, 2, 2)}),
        ("transpose", (X,), {}, {"axes": (0, 1)}),
        ("squeeze", (X,), {}, {"axis": 0}),
        ("expand_dims", (X,), {}, {"axis": 5}),
        ("broadcast_to", (X,), {}, {"shape": (3, 4, 6, 6)}),
        ("tile", (X,), {}, {"reps": -1}),
        ("flip", (X,), {}, {"axis": 4}),
        ("split", (X,), {}, {"indices_or_sections": 3}),
        ("concat", (X, X), {}, {"axis": 4}),
        ("concat", (X, X, X), {}, {"axis": 4}),
        ("stack", (X, X), {}, {"axis": 5}),
        ("stack", (X, X, X), {}, {"axis": (0, 1)}),
        ("split", (X,), {"indices_or_sections": [1]}, {"axis": 4}),
        ("split", (X,), {}, {"indices_or_sections": [[1, 2]]}),
        ("split", (X,), {}, {"indices_or_sections": [1.5]}),
        ("repeat", (X,), {}, {"repeats": -1}),
        ("repeat", (X,), {}, {"repeats": (1, 2)}),
        ("repeat", (X,), {"repeats": 2}, {"axis": 4}),
        ("norm", (X,), {}, {"ord": 3}),
        ("softmin", (X,), {}, {"temperature": 0}),
        ("masked_softmax", (X, X), {}, {"axis": 4}),
        ("scatter_nd", (X, IDS[None]), {}, {"shape": (2, 4, 6, 5)}),
        ("sequence_mask", (X,), {}, {"axis": 2}),
        ("sequence_last", (X,), {}, {"use_sequence_length": True}),
        ("sequence_reverse", (X,), {}, {"sequence_length": IDS}),
        ("depth_to_space", (X,), {}, {"block": 3}),
        ("space_to_depth", (X,), {}, {"block": 0}),
        ("slice", (X,), {}, {"step": 0}),
        ("slice", (X,), {"start": 1}, {"axes": 4}),
        ("group_norm", (X, normal(4), normal(4)), {}, {"num_groups": 3}),
        ("arange", (), {"stop": 3}, {"step": 0}),
        ("zeros", (), {}, {"shape": (2, -1)}),
        ("zeros", (), {"shape": 2}, {"dtype": "f8"}),
        ("dropout", (X, 1), {}, {"p": 2}),
        ("random_randint", (1,), {"shape": 2, "low": 3}, {"high": 3}),
    ],
)
def test_an_invalid_attribute_is_named(op, inputs, right, wrong):
    (name,) = wrong
    with pytest.raises(es.Error, match=f"`{name}`"):
        es.std[op](*inputs, **right, **wrong)


@pytest.mark.parametrize(
    ("op", "inputs", "attributes"),
    [
        ("one_hot", (IDS,), {"num_classes": 1}),
        ("take", (X, IDS + 1), {}),
        ("take", (X, IDS - 3), {}),
        ("embedding", (X, -IDS), {}),
        ("segment_sum", (X, IDS), {"num_segments": 1}),
        ("unravel_index", (6 * IDS,), {"shape": (2, 3)}),
        ("ravel_multi_index", (3 * IDS,), {"dims": (9, 3)}),
        ("gather_nd", (X, [[0], [4]]), {}),
        ("gather_nd", (X, [[1], [-5]]), {}),
        ("scatter_nd", ([1.0], [[0], [2]]), {"shape": (2, 2)}),
        ("sequence_mask", (X, IDS + 6), {"axis": 1}),
        ("sequence_last", (X, IDS), {"axis": 1}),
        ("sequence_reverse", (X, -IDS), {"axis": 1}),
        ("to_csr", (np.ones((3, 3)),), {"capacity": 8}),
    ],
)
def test_an_index_out_of_range_raises(on, op, inputs, attributes):
    with pytest.raises(es.BoundsError):
        on(es.std[op])(*inputs, **attributes)


def test_float_indices_are_told_to_cast():
    with pytest.raises(es.ShapeError, match="cast"):
        es.std.take(X, IDS * 1.0)


@pytest.mark.parametrize("op", ["add", "multiply", "maximum", "power", "concat"])
def test_integers_keep_their_type(op):
    a, b = np.array([200, 3], np.uint8), np.array([2, 100], np.uint8)
    expected = np.concatenate([a, b]) if op == "concat" else getattr(np, op)(a, b)
    np.testing.assert_array_equal(es.std[op](a, b), expected, strict=True)


def test_an_output_too_large_for_memory_fails_at_once():
    for shape in ((10**6, 10**6), (2**40, 2**40)):
        with pytest.raises(MemoryError):
            es.std.zeros(shape=shape)
