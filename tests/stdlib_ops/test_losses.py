import itertools
import json
import math
from pathlib import Path

import numpy as np
import pytest
from scipy import special
from support import close, integers, normal, same

import einsmith as es


@pytest.mark.parametrize("ignore_index", [None, -100])
def test_softmax_cross_entropy(on, ignore_index):
    logits, labels, dy = normal(6, 23, 5), integers(23, 6, 5).astype(np.int16), normal(6, 5)
    labels[0] = ignore_index or 0
    y, pull = on(es.std.softmax_cross_entropy).vjp(
        logits, labels, axis=1, ignore_index=ignore_index
    )
    hot, counted = np.arange(23)[:, None] == labels[:, None], labels >= 0
    close(y, -(special.log_softmax(logits, 1) * hot).sum(1))
    close(pull(dy)["logits"], (special.softmax(logits, 1) - hot) * (dy * counted)[:, None])


def test_bad_labels(on):
    with pytest.raises(es.BoundsError, match="index 4"):
        on(es.std.softmax_cross_entropy)(normal(2, 4), [0, 4])
    with pytest.raises(es.ShapeError, match="cast"):
        on(es.std.softmax_cross_entropy)(normal(2, 4), np.zeros(2))


def test_ctc_gives_the_figures_of_mxnet(on):
    case = json.loads(Path(__file__).with_name("ctc_mxnet.json").read_text())
    logits = np.repeat(np.arange(4, dtype=np.float32), 40).reshape(2, 20, 4)[::-1]
    loss, pull = on(es.std.ctc_loss).vjp(logits, case["labels"], blank=0, padding=0)
    np.testing.assert_allclose(loss, case["loss"], rtol=0, atol=1e-5)
    np.testing.assert_allclose(pull(1)["logits"], case["gradient"], rtol=0, atol=1e-5)


@pytest.mark.pitfall
def test_ctc_counts_the_alignments_of_equal_logits(on):
    rows = [[], [1], [1, 1], [1, 2, 3], [2, 2, 2, 2], [1, 1, 2, 2, 3], [1, 1, 1, 1, 1], [1, 2] * 3]
    frames, classes = 7, 4
    labels = np.array([row + [-1] * (6 - len(row)) for row in rows])
    repeats = [sum(a == b for a, b in itertools.pairwise(row)) for row in rows]
    paths = np.array(
        [math.comb(frames + len(row) - r, 2 * len(row)) for row, r in zip(rows, repeats)]
    )
    with np.errstate(divide="ignore"):
        expected = frames * np.log(classes) - np.log(paths)
    for zero_infinity in (False, True):
        loss, pull = on(es.std.ctc_loss).vjp(
            np.zeros((8, frames, classes)), labels, zero_infinity=zero_infinity
        )
        close(loss, np.where((paths == 0) & zero_infinity, 0, expected))
        same(pull(1)["logits"][paths == 0], np.zeros((1, frames, classes)))


def against_torch(ctc_loss, logits, labels, frames, lengths, blank=0):
    torch = pytest.importorskip("torch")
    loss, pull = ctc_loss.vjp(logits, labels, frames, lengths, blank=blank, layout="TNC")
    tensor, dy = torch.tensor(logits, requires_grad=True), normal(len(labels))
    arguments = map(torch.tensor, (labels, frames, lengths))
    expected = torch.nn.functional.ctc_loss(tensor.log_softmax(-1), *arguments, blank, "none")
    expected.backward(torch.tensor(dy))
    close(loss, expected.detach().numpy())
    close(pull(dy)["logits"], tensor.grad.numpy())


def test_ctc_on_a_ragged_batch(on):
    labels = integers(2, 6, 9)
    labels[1, 3:] = 99
    against_torch(
        on(es.std.ctc_loss), normal(25, 6, 3), labels, [25, 9, 1, 20, 25, 1], [9, 3, 0, 7, 0, 1], 2
    )


@pytest.mark.full
def test_ctc_with_1100_labels():
    against_torch(
        es.std.ctc_loss, normal(2200, 2, 30), integers(29, 2, 1100) + 1, [2200, 2100], [1100, 900]
    )


def test_ctc_ignores_what_is_in_frames_past_the_end(on):
    logits = normal(2, 6, 4)
    logits[1, 4:] = np.nan
    loss, pull = on(es.std.ctc_loss).vjp(logits, [[1, 2], [3, 3]], [6, 4])
    assert np.isfinite(loss).all()
    same(pull(1)["logits"][1, 4:], np.zeros((2, 4)))


@pytest.mark.parametrize(
    ("frames", "labels", "expected"), [(0, 0, 0), (0, 1, np.inf), (3, 0, 3 * np.log(2))]
)
def test_ctc_with_empty_axes(on, frames, labels, expected):
    close(on(es.std.ctc_loss)(np.zeros((1, frames, 2)), np.ones((1, labels), int)), [expected])


@pytest.mark.parametrize(
    ("labels", "frames", "lengths"),
    [([1, 4], 5, 2), ([1, 2], 6, 2), ([1, 2], -1, 2), ([1, 2], 5, 3), ([1, 2], 5, -1)],
)
def test_ctc_refuses_what_is_out_of_range(on, labels, frames, lengths):
    with pytest.raises(es.BoundsError):
        on(es.std.ctc_loss)(normal(1, 5, 4), [labels], [frames], [lengths])


def test_an_ignored_sample_may_hold_nan(on):
    logits, labels = normal(4, 23), np.array([3, -100, 0, 22])
    expected = (special.softmax(logits, 1) - np.eye(23)[labels % 23]) * (labels >= 0)[:, None]
    logits[1] = np.nan
    y, pull = on(es.std.softmax_cross_entropy).vjp(logits, labels, ignore_index=-100)
    assert y[1] == 0
    close(pull(1.0)["logits"], expected)


def test_frames_beyond_a_length_may_hold_nan(on):
    logits, labels = normal(1, 9, 4), np.array([[1, 2, 2]])
    loss, short = es.std.ctc_loss.on("reference").vjp(logits[:, :6].copy(), labels)
    logits[:, 6:] = np.nan
    y, pull = on(es.std.ctc_loss).vjp(logits, labels, [6])
    close(y, loss)
    close(pull(1.0)["logits"], np.pad(short(1.0)["logits"], [(0, 0), (0, 3), (0, 0)]))
