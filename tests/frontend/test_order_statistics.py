"""Ranks in `max`, `min`, `argmax` and `argmin`, against Python's stable sort."""

import itertools

import ml_dtypes
import numpy as np
import pytest
from support import afresh, close, gradients, integers, kernel, normal, op, same

import einsmith as es

ALL_FOUR = op("""
op f(x: T[B, N]; k: int) -> (high, low, at_high, at_low) {
    high[b, r < k] = max[j](x[b, j], r)
    low[b, r < k] = min[j](x[b, j], r)
    at_high[b, r < k] = argmax[j](x[b, j], r)
    at_low[b, r < k] = argmin[j](x[b, j], r)
}""")
BEST = op("op f(x: T[B, N]; k: int) -> y { y[b, r < k] = argmax[j](x[b, j], r) }")
MEDIAN = op("""
op f(x: T[H, W]) -> y { y[i < H - 4, j < W - 4] = min[u < 5, v < 5](x[i + u, j + v], 12) }""")
PICK = op("op f(x: T[B, N], r: i64[B]) -> y { y[b] = argmin[j](x[b, j], r[b]) }")
SEGMENTS = op("""
op f(x: T[N], ends: i64[M]) -> (y, at) {
    y[i < M - 1] = min[p in ends[i]..ends[i + 1]](x[p], (ends[i + 1] - ends[i]) // 2)
    at[i < M - 1] = argmax[p in ends[i]..ends[i + 1]](x[p], 1)
}""")


def order(row, descending=False):
    """NaN comes first, and equal keys in index order."""
    keys = (row if row.dtype.kind in "iub" else row.astype(np.float64)).tolist()
    sign = -1 if descending else 1
    ranked = sorted((sign * key, n) for n, key in enumerate(keys) if key == key)
    return np.array([n for n, key in enumerate(keys) if key != key] + [n for _, n in ranked], int)


def orders(x, descending=False):
    return np.array([order(row, descending) for row in x], np.int64).reshape(x.shape)


def awkward(dtype, *shape):
    """Many ties, and the extremes of the type."""
    dtype = np.dtype(dtype)
    if dtype.kind == "b":
        return integers(2, *shape).astype(dtype)
    if dtype.kind in "iu":
        low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
        plain = np.random.default_rng(0).integers(low, high, shape, dtype)
        special = np.array([low, high, 0, 1, high - 1, low + 1], dtype)
    else:
        plain, tiny = normal(*shape).astype(dtype), ml_dtypes.finfo(dtype).smallest_subnormal
        special = np.array([np.nan, -np.nan, np.inf, -np.inf, 0.0, -0.0, tiny, -tiny, 1], dtype)
    return np.where(integers(3, *shape) > 0, plain, special[integers(len(special), *shape)])


def check_all_four(f, x, k):
    high, low, at_high, at_low = f(x, k=k)
    for values, positions, descending in ((high, at_high, True), (low, at_low, False)):
        expected = orders(x, descending)[:, :k]
        same(positions, expected, np.int64)
        taken = np.take_along_axis(x, expected, 1)
        assert values.dtype == x.dtype
        same(values.astype(np.float64), taken.astype(np.float64))
        same(np.signbit(values[taken == 0]), np.signbit(taken[taken == 0]))
        same(values[taken == taken], taken[taken == taken])


@pytest.mark.sampled(12)
@pytest.mark.parametrize(
    "dtype", ["f8", "f2", ml_dtypes.bfloat16, "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "?"]
)
def test_every_type(on, dtype):
    check_all_four(on(ALL_FOUR), awkward(dtype, 2, 150), 150)


@pytest.mark.sampled(12)
@pytest.mark.parametrize(
    ("rows", "n", "k"),
    [
        (3, 1, 1),
        (0, 5, 2),
        (2, 0, 0),
        (9, 7, 1),
        (5, 16, 16),
        (3, 37, 2),
        (1, 129, 129),
        (2, 700, 3),
    ],
)
def test_nan_ties_and_signed_zeros(on, rows, n, k):
    check_all_four(on(ALL_FOUR), awkward("f4", rows, n), k)


def test_sizes_that_vary(on):
    f = on(afresh(BEST))
    for rows, n in [(2, 50), (3, 67), (2, 41), (4, 128), (2, 40), (3, 600), (2, 321)]:
        x = awkward("f4", rows, n)
        same(f(x, k=40), orders(x, True)[:, :40])


@pytest.mark.parametrize("k", [5, 70])
def test_rows_that_defeat_a_threshold(k):
    rising = np.arange(3001, dtype=np.float32)
    x = np.stack([rising, -rising, 0 * rising, rising // 7, rising % 100, np.nan * rising])
    same(BEST(x, k=k), orders(x, True)[:, :k])


def test_a_median_filter(on):
    x = awkward("f4", 9, 21)
    windows = np.lib.stride_tricks.sliding_window_view(x, (5, 5)).reshape(-1, 25)
    expected = np.take_along_axis(windows, orders(windows)[:, 12:13], 1)
    same(on(MEDIAN)(x), expected.reshape(5, 17))


@pytest.mark.parametrize("n", [6, 90])
def test_ranks_from_data(on, n):
    x, ranks = awkward("f4", 11, n), integers(n, 11)
    same(on(PICK)(x, ranks), orders(x)[np.arange(11), ranks])
    for wrong in (-1, n, 1 << 32):
        ranks[4] = wrong
        with pytest.raises(es.BoundsError, match=f"rank {wrong} .* `argmin`, which has {n} terms"):
            on(PICK)(x, ranks)


@pytest.mark.parametrize("n", [0, 1, 3])
def test_more_ranks_than_terms(on, n):
    with pytest.raises(es.BoundsError, match="out of range for this `argmax`"):
        on(BEST)(normal(2, n), k=n + 1)


def test_segments(on):
    x, ends = awkward("f4", 300), np.array([3, 5, 12, 200, 300])
    middles, seconds = on(SEGMENTS)(x, ends)
    pairs = list(itertools.pairwise(ends))
    same(middles, [x[a + order(x[a:b])[(b - a) // 2]] for a, b in pairs])
    same(seconds, [a + order(x[a:b], True)[1] for a, b in pairs])
    with pytest.raises(es.BoundsError, match=r"rank 1 .* has 1 term"):
        on(SEGMENTS)(x, np.array([3, 4, 12, 200, 300]))
    with pytest.raises(es.BoundsError, match="axis 0 of `x`"):
        on(SEGMENTS)(x, np.array([3, 5, 12, 200, 320]))


def kth(values, rank):
    return np.sort(np.ravel(values))[rank]


FORMS = {
    "min[j in 0..i + 1](x[j], i // 2)": lambda x, n, i: kth(x[: i + 1], i // 2),
    "min[j in i..N](x[j], (N - 1 - i) // 2)": lambda x, n, i: kth(x[i:], (len(x) - 1 - i) // 2),
    "min[j in 1..minimum(n[i] + 3, N)](x[j], 1)": lambda x, n, i: kth(x[1 : n[i] + 3], 1),
    "where(i >= 2, max[j in 0..i](x[j], 1), 0)": lambda x, n, i: kth(x[:i], -2) if i >= 2 else 0,
    "min[j](x[j], i) - 2 * min[j](x[j], n[i]) + min[j](x[j], 1)": lambda x, n, i: (
        kth(x, i) - 2 * kth(x, n[i]) + kth(x, 1)
    ),
    "min[u < 3, v in 0..u + 1](x[u] * x[v + 3] + x[i], 4)": lambda x, n, i: kth(
        np.outer(x[:3], x[3:6])[np.tril_indices(3)] + x[i], 4
    ),
    "min[u < 2, v in 0..n[i] + 1](x[v] + u, n[i])": lambda x, n, i: kth(
        [x[: n[i] + 1], x[: n[i] + 1] + 1], n[i]
    ),
    "sum[r in 0..n[i]](min[j](x[j], r))": lambda x, n, i: np.sort(x)[: n[i]].sum(),
    "sum[p in 0..n[i]](min[j < 3](x[p + j], 1))": lambda x, n, i: sum(
        kth(x[p : p + 3], 1) for p in range(n[i])
    ),
    "sum[p in 0..n[i]](min[j in p..p + 3](x[j] ?? 0, 1))": lambda x, n, i: sum(
        kth(x[p : p + 3], 1) for p in range(n[i])
    ),
    "x[i] * first[r < N](min[j](x[j], r) > x[i] + 0.01)": lambda x, n, i: (
        x[i] * (x <= x[i] + 0.01).sum()
    ),
    "min[j](sum[k < 12](x[k] * sin(x[j] + k)) * x[i], 2)": lambda x, n, i: kth(
        np.sin(x[:, None] + np.arange(12)) @ x[:12] * x[i], 2
    ),
    "min[j < 5](max[k < 4](x[j * 2 + k], 1) * x[i], 3)": lambda x, n, i: kth(
        [kth(x[j * 2 : j * 2 + 4], -2) * x[i] for j in range(5)], 3
    ),
}


def form(expression):
    return op(f"op f(x: T[N], n: i64[N]) -> y {{ y[i < N] = {expression} }}")


@pytest.mark.sampled(12)
@pytest.mark.parametrize("size", [12, 60])
@pytest.mark.parametrize("expression", FORMS)
def test_ranges_and_places(on, expression, size):
    x, n = normal(size), integers(8, size)
    expected = [FORMS[expression](x, n, i) for i in range(size)]
    close(on(form(expression))(x, n), expected, scale=10)


@pytest.mark.sampled(8)
@pytest.mark.parametrize("expression", FORMS)
def test_gradients(on, expression):
    es.check_grads(on(form(expression)), normal(12), integers(8, 12), order=2)


def test_the_gradient_goes_to_the_term_that_a_tie_picks(on):
    f = op("op f(x: T[N]) -> y { y = max[j](x[j], 2) }")
    same(gradients(on(f), np.array([1.0, 5, 1, 5, 5, 5]))["x"], [0, 0, 0, 0, 1, 0])


def test_a_beam_search(on):
    f = op("""op f(x: T[L, V], w: T[L]) -> (beam, picked) {
        scan t < L {
            beam[t, r < 3] = max[k < 3, v](where(t == 0 and k > 0, -inf, (beam[t - 1, k] ?? 0))
                + x[t, v], r)
            picked[t] = min[j](w[j], t) + (picked[t - 1] ?? 0)
        }
    }""")
    x, w, beam, expected = normal(4, 30), normal(4), np.zeros(1), []
    for row in x:
        beam = np.sort(np.add.outer(beam, row).ravel())[::-1][:3]
        expected.append(beam)
    found = on(f)(x, w)
    close(found.beam, expected)
    close(found.picked, np.sort(w).cumsum())


def test_random_keys_give_a_permutation(on):
    f = op("op f(; n: int) -> y { y[r < n] = argmin[j < n](uniform(7, j), r) }")
    draws = op("op f(; n: int) -> y { y[j < n] = uniform(7, j) }")
    same(on(f)(n=70), order(draws.on("reference")(n=70)))


@pytest.mark.parametrize("size", [0, 1, 2])
def test_a_range_that_a_tiny_size_limits(size):
    f = op("""op f(x: T[N], n: i64[]) -> y {
        y = where(N > 0, max[j in 0..minimum(n, N)](x[j] ?? 0, 0), -1)
    }""")
    same(f(np.arange(size) + 5.0, np.array(3)), size + 4 if size else -1)


def test_a_range_that_nothing_limits_is_refused():
    f = op("op f(x: T[N], n: i64[]) -> y { y = max[p in 0..n](x[p] ?? 0, 1) }")
    with pytest.raises(es.CompileError, match="`p` needs a range of limited length"):
        f(normal(4), np.array(3))
    limited = op(
        "op f(x: T[N], n: i64[]) -> y { y = min[p in n..n + minimum(n, 9)](x[p] ?? 0, 0) }"
    )
    same(limited(np.arange(4.0), np.array(3)), 0)


@pytest.mark.parametrize("count", [0, 1])
def test_a_range_from_floats_within_a_tiny_size(count):
    limits = "maximum(i64(abs(lo) * 8) // 4, 0)..minimum(i64(abs(hi) * 8), N)"
    picked = f"where(sum[i in {limits}](1) > 0, max[i in {limits}](x[i] ?? 0, 0), -1)"
    f = op(f"op f(x: T[N], lo: T[], hi: T[]) -> y {{ y = {picked} }}")
    assert f(np.full(count, 7.0), np.array(0.0), np.array(9.0)) == (7 if count else -1)


def test_a_tiny_size_limits_the_room_for_sorting():
    limits = "maximum(lo // 4, 0)..minimum(i64(abs(hi) * 8), N)"
    f = op(f"op f(x: T[N], lo: i32[], hi: T[]) -> y {{ y = max[i in {limits}](x[i] ?? 0, 0) }}")
    module = kernel(f, np.ones(1), np.array(0, np.int32), np.array(9.0))
    assert module.shared_bytes.value + module.private_bytes.value < 1 << 16
