"""Each family on more than 2^32 elements. Those marked `large` need 20 GiB, and `--large`."""

import tracemalloc

import numpy as np
import pytest
from support import close, kernel, same

import einsmith as es
from einsmith.frontend.ir import rewrite

std = es.std
ROWS, COLUMNS = SHAPE = 100_000_000, 50
SIZE = ROWS * COLUMNS
FAR = np.array([0, 2**31 // COLUMNS + 1, 2**32 // COLUMNS + 1, ROWS - 1])
"""Rows at the start, past the offsets 2^31 and 2^32, and at the end."""
MARKS = 1 + np.random.default_rng(0).permutation(len(FAR) * COLUMNS).reshape(-1, COLUMNS)
HALVES = (MARKS / 64).astype(np.float16)
large = pytest.mark.large


def marked(dtype=np.uint8):
    """Zeros but for the rows `FAR`. Pages that are only read take no memory."""
    x = np.zeros(SHAPE, dtype)
    x[FAR] = MARKS if dtype is np.uint8 else HALVES
    return x


def like_its_far_rows(op, x, *others, rows=lambda y: y[FAR], **attributes):
    """For an op that treats each row apart."""
    found = rows(op(x, *others, **attributes))
    expected = op.on("reference")(x[FAR], *others, **attributes)
    (close if found.dtype.kind == "f" else same)(found, expected)


def test_a_mean_reads_a_broadcast_view_in_place():
    x = np.broadcast_to(np.float32(1), SHAPE)
    assert rewrite.hint(kernel(std.mean, x).shared_bytes) < 1 << 20
    tracemalloc.start()
    same(std.mean(x), 1)
    assert tracemalloc.get_traced_memory()[1] < 100e6
    tracemalloc.stop()


def test_argmax_gives_a_position_past_32_bits():
    x = np.zeros(SIZE, np.uint8)
    x[[2**32 + 77, SIZE - 1]] = 9
    same(std.argmax(x), 2**32 + 77)


def test_a_long_softmax_sums_to_one():
    x = np.resize(np.linspace(-3, 3, 1001, dtype=np.float32), 10**8)
    assert abs(std.softmax(x).sum(dtype=np.float64) - 1) < 1e-5


def test_a_mapped_file_is_read_in_place(tmp_path):
    x = np.memmap(tmp_path / "sparse", np.uint8, "w+", shape=SHAPE)
    x[FAR] = MARKS
    same(std.take(x, FAR), MARKS)
    same(std.take(x.T[::-1], FAR, axis=1), MARKS.T[::-1])
    same(std.slice(x, start=-1), MARKS[-1:])


@large
def test_creation():
    y = std.arange(stop=SIZE, dtype="u8").reshape(SHAPE)
    same(y[FAR], (FAR[:, None] * COLUMNS + np.arange(COLUMNS)) % 256)
    del y
    ids = np.zeros(ROWS, np.uint8)
    ids[FAR] = 3, 5, 7, 49
    like_its_far_rows(std.one_hot, ids, num_classes=COLUMNS, dtype="u8")


@large
@pytest.mark.parametrize(
    ("op", "dtype", "others", "attributes"),
    [
        ("add", np.uint8, [MARKS[0].astype(np.uint8)], {}),
        ("cast", np.uint8, [], {"dtype": "f16"}),
        ("gelu", np.float16, [], {}),
        ("flip", np.uint8, [], {"axis": 1}),
        ("pad", np.uint8, [], {"pad_width": (0, 0, 1, 2), "mode": "edge"}),
        ("sum", np.uint8, [], {"axis": 1}),
        ("argmin", np.uint8, [], {"axis": 1}),
        ("cumsum", np.float16, [], {"axis": 1}),
        ("take", np.uint8, [np.arange(COLUMNS)[::-1]], {"axis": 1}),
        ("softmax", np.float16, [], {}),
        ("layer_norm", np.float16, [HALVES[0], HALVES[1]], {}),
        ("fully_connected", np.float16, [HALVES], {}),
    ],
)
def test_row_by_row(op, dtype, others, attributes):
    like_its_far_rows(std[op], marked(dtype), *others, **attributes)


@large
def test_windows():
    like_its_far_rows(std.max_pool, marked()[:, None], window=3, pad=1)
    like_its_far_rows(std.conv, marked(np.float16)[:, None], HALVES[None, :1, :3])


@large
def test_shapes():
    same(std.transpose(marked())[:, FAR], MARKS.T)
    same(std.reshape(marked().T, shape=-1).reshape(COLUMNS, ROWS)[:, FAR], MARKS.T)


@large
def test_reductions_and_their_gradients():
    same(std.sum(marked(), axis=0), MARKS.sum(0))
    same(std.sum(np.broadcast_to(np.uint8(3), SHAPE)), 3 * SIZE)
    y, pull = std.max.vjp(marked(np.float16), axis=0)
    same(y, HALVES.max(0))
    same(pull(1.0)["x"][FAR], y == HALVES)


@large
def test_scatters():
    same(std.segment_sum(MARKS.astype(np.uint8), FAR, num_segments=ROWS)[FAR], MARKS)
    same(std.csr_matmul(np.ones(4, np.uint8), FAR, np.arange(5), marked()), MARKS)


@large
def test_a_loss_and_its_gradient():
    x, labels = marked(np.float16), np.broadcast_to(7, ROWS)
    loss, pull = std.softmax_cross_entropy.vjp(x, labels)
    expected, small = std.softmax_cross_entropy.on("reference").vjp(HALVES, labels[:4])
    close(loss[FAR], expected)
    close(pull(1.0)["logits"][FAR], small(1.0)["logits"])


@large
def test_an_output_layer_and_an_optimizer():
    label = np.broadcast_to(np.float16(1), SHAPE)
    close(
        std.logistic_regression_output(marked(np.float16), label)[FAR],
        1 / (1 + np.exp(-MARKS / 64)),
    )
    close(std.sgd_update(marked(np.float16), label, lr=0.5)[FAR], MARKS / 64 - 0.5)


@large
def test_draws_do_not_repeat_after_32_bits():
    y = std.random_uniform(1, shape=SIZE, dtype="f16")
    first, wrapped = (y[n : n + 10**5].astype(float) for n in (0, 2**32))
    assert abs(wrapped.mean() - 0.5) < 0.01 and abs(np.corrcoef(first, wrapped)[0, 1]) < 0.02
