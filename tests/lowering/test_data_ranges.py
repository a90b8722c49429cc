"""A loop over a range from data ends with the data, whatever its subscripts invite."""

import itertools

import numpy as np
import pytest
from support import close, normal, op

import einsmith as es

TERMS = {
    "where(k < 10, w[1], w[k % 16])": lambda i, k, n: np.where(k < 10, 1, k % 16),
    "w[k - 9] ?? w[k % 8]": lambda i, k, n: np.where((k >= 9) & (k - 9 < n), k - 9, k % 8),
    "w[k % 4]": lambda i, k, n: k % 4,
    "w[k % N]": lambda i, k, n: k % n,
    "w[k % step]": lambda i, k, n: k % (n // 8),
    "w[k // step] ?? 0": lambda i, k, n: k // (n // 8),
    "w[step * i + k] ?? 0": lambda i, k, n: n // 8 * i + k,
    "w[i + step * k] ?? 0": lambda i, k, n: i + n // 8 * k,
    "w[2 * i + 3 * k] ?? 0": lambda i, k, n: 2 * i + 3 * k,
}
"""Each term, and the element of `w` that it reads."""


@pytest.mark.parametrize("term", TERMS)
def test_a_sum_and_its_gradient(on, term):
    head = "op f(w: T[N], ends: i64[M]; step: int) -> y"
    f = on(op(f"{head} {{ y[i] = sum[k in 0..ends[i]]({term}) }}"))
    for size, rows in [(16, 70), (24, 71), (40, 3), (48, 90)]:
        w, ends, seed = normal(size), np.arange(rows) * 37 % 50, normal(rows)
        reads = [TERMS[term](i, np.arange(end), size) for i, end in enumerate(ends)]
        counts = np.array([np.bincount(at, minlength=size)[:size] for at in reads])
        y, pull = f.vjp(w, ends, step=size // 8)
        close(y, counts @ w)
        close(pull(seed)["w"], seed @ counts)


@pytest.mark.parametrize(("inner", "at"), [("j < 3", "i + j"), ("j in 0..ends[i]", "5 * k")])
def test_a_gradient_keeps_a_range_inside_what_limits_it(on, inner, at):
    body = f"y[i] = sum[k in 1..ends[i], {inner}](w[{at}] ?? 0)"
    w, ends, counts = normal(90), np.arange(200) * 7 % 11, np.zeros(300)
    for i, end in enumerate(ends):
        for k, j in itertools.product(range(1, end), range(3 if "<" in inner else end)):
            counts[i + j if "<" in inner else 5 * k] += 1
    _, pull = on(op(f"op f(w: T[N], ends: i64[M]) -> y {{ {body} }}")).vjp(w, ends)
    close(pull(1.0)["w"], counts[:90])


@pytest.mark.parametrize(("rows", "count"), [("r < R", 70_000), ("r in 0..count", 40)])
def test_the_gradient_of_a_maximum_over_ragged_rows_goes_to_the_first(on, rows, count):
    head = "op f(x: T[R, C], ends: i64[R], count: i64[]) -> y"
    f = on(op(f"{head} {{ y = max[{rows}, c in 0..ends[r]](x[r, c]) }}"))
    x, ends, expected = np.zeros((count, 3)), np.arange(count) % 4, np.zeros((count, 3))
    x[-3, 2], x[-2, 1], x[-1, 0], expected[-2, 1] = 9, 5, 5, 1
    y, pull = f.vjp(x, ends, count)
    close(y, 5)
    close(pull(1.0)["x"], expected)


def test_the_gradient_of_a_scattered_maximum_goes_to_the_first(on):
    head = "op f(x: T[R, C], ends: i64[R]) -> y: T[1]"
    f = on(op(f"{head} {{ y[0] max= x[r, c] for r < R, c in 0..ends[r] }}"))
    x, expected = np.zeros((70_000, 3)), np.zeros((70_000, 3))
    x[5, 1], x[5, 2], x[40_000, 0], x[5 + 2**16, 1], expected[5, 1] = 7, 7, 7, 7, 1
    close(f.vjp(x, np.full(70_000, 3))[1](1.0)["x"], expected)


LEAST, MOST = -(2**63), 2**63 - 1


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("y[i] = sum[k in lo[i]..hi[i]](x[k])", [0, 0, 0, 3]),
        ("y[i] = mean[k in lo[i]..hi[i]](x[k])", [np.nan, np.nan, np.nan, 1.5]),
        ("let y: T[M]\ny[i] += x[k] for i < M, k in lo[i]..hi[i]", [0, 0, 0, 3]),
    ],
)
def test_a_range_is_empty_however_far_its_end_is_before_its_start(on, body, expected):
    f = on(op(f"op f(x: T[N], lo: i64[M], hi: i64[M]) -> y {{ {body} }}"))
    y = f(np.arange(4.0), [1, MOST, MOST, 1], [LEAST, -5, LEAST, 3])
    np.testing.assert_array_equal(y, expected)


@pytest.mark.parametrize("backend", ["cpu", "cuda-sim"])
def test_a_range_too_long_to_count_is_not_taken_for_empty(backend):
    f = op("op f(x: T[N], lo: i64[], hi: i64[]) -> y { y = sum[k in lo..hi](x[k]) }").on(backend)
    with pytest.raises(es.BoundsError):
        f(np.ones(4), -2, MOST)


def test_a_short_range_at_the_end_of_the_integers(on):
    f = on(op("op f(lo: i64[M], hi: i64[M]) -> y { y[i] = sum[k in lo[i]..hi[i]](1.0) }"))
    np.testing.assert_array_equal(f([MOST - 3, LEAST], [MOST, LEAST + 2]), [3, 2])


@pytest.mark.parametrize(
    ("over", "window"),
    [
        ("i64(i * 2.5)..i64(ceil((i + 1) * 2.5))", lambda i: (int(i * 2.5), -(-(i + 1) * 5 // 2))),
        ("i64(sqrt(i))..N", lambda i: (int(i**0.5), 10)),
        ("(1 << i)..N", lambda i: (1 << i, 10)),
        ("0..2 ** i", lambda i: (0, 2**i)),
        ("2 * (i ^ 1)..minimum(4 * (9 >> i), N)", lambda i: (2 * (i ^ 1), 4 * (9 >> i))),
        ("1..i32(i * 1.5)", lambda i: (1, int(i * 1.5))),
        ("i64(i * 1.5)..i64(i * 1.5) + 3", lambda i: (int(i * 1.5), int(i * 1.5) + 3)),
    ],
)
def test_a_range_whose_ends_the_algebra_cannot_bound(on, over, window):
    f = on(op(f"op f(x: T[N]) -> y {{ y[i < 4] = sum[k in {over}](x[k]) }}"))
    x, seed = normal(10), normal(4)
    inside = np.array([[k in range(*window(i)) for k in range(10)] for i in range(4)])
    y, pull = f.vjp(x)
    close(y, inside @ x)
    close(pull(seed)["x"], seed @ inside)
