"""Sizes at which each of the GPU's schedules comes into play, against NumPy in float64."""

import ml_dtypes
import numpy as np
import pytest
from support import TOUR, afresh, close, elementwise, integers, normal, op, same

import einsmith as es
from einsmith.backends.cuda import module

BF16 = ml_dtypes.bfloat16


@pytest.fixture(params=["forward", "reversed"])
def run(request, gpu, monkeypatch):
    monkeypatch.setenv("EINSMITH_SIM_ORDER", request.param)
    return lambda op: cached(op, gpu, request.node.name.replace(request.param, ""))


_OPS = {}


def cached(op, backend, case):
    """Each case is specialised for its own sizes, and compiled once for both orders."""
    return _OPS.setdefault((op.__name__, case), afresh(op, backend))


@pytest.mark.sampled(2)
@pytest.mark.parametrize(
    "dtype", [np.float32, np.float64, np.float16, BF16], ids=lambda t: t.__name__
)
@pytest.mark.parametrize("flips", ["", "a", "b", "ab"])
@pytest.mark.parametrize("sizes", [(2, 64, 128, 96), (1, 70, 33, 45), (1, 17, 16, 2100)], ids=str)
@pytest.mark.sampled(4)
def test_products(run, dtype, flips, sizes):
    batch, m, n, k = sizes
    a, b = normal(batch, m, k, dtype=dtype), normal(batch, k, n, dtype=dtype)
    stored = [x.mT.copy() if name in flips else x for name, x in zip("ab", (a, b))]
    found = run(es.std.batch_dot)(*stored, transpose_a="a" in flips, transpose_b="b" in flips)
    close(found, a.astype(float) @ b.astype(float))


@pytest.mark.parametrize("dtype", [np.float32, BF16], ids=lambda t: t.__name__)
def test_the_largest_tiles(run, dtype):
    a, b = normal(132, 128, 16, dtype=dtype), normal(132, 16, 128, dtype=dtype)
    close(run(es.std.batch_dot)(a, b), a.astype(float) @ b.astype(float))


CASES = {
    "conv": (TOUR.conv, [(2, 16, 9, 9), (24, 16, 3, 3)], {"pad": 1}),
    "strided conv": (TOUR.conv, [(2, 16, 12, 12), (16, 16, 3, 3)], {"pad": 1, "stride": 2}),
    "dense_gelu": (TOUR.dense_gelu, [(40, 24), (72, 24), (72,)], {}),
    "max_plus": (TOUR.max_plus, [(33, 50), (50, 70)], {}),
    "attention": (TOUR.causal_attention, [(1, 2, 48, 16)] * 3, {}),
    "softmax": (TOUR.softmax, [(300, 260)], {}),
    "long softmax": (TOUR.softmax, [(2, 70000)], {}),
    "layer_norm": (es.std.layer_norm, [(700, 96), (96,), (96,)], {}),
    "gaussian_sum": (TOUR.gaussian_sum, [(300, 3), (200, 3), (200,)], {}),
    "max_pool": (es.std.max_pool, [(2, 3, 30, 30)], {"window": 3, "stride": 2, "pad": 1}),
    "pool": (es.std.global_avg_pool, [(9, 70, 14, 14)], {}),
}


@pytest.mark.parametrize("case", CASES)
@pytest.mark.sampled(3)
def test_values_and_gradients(run, case):
    written, shapes, attributes = CASES[case]
    inputs = [normal(*shape, dtype=np.float32, seed=n) for n, shape in enumerate(shapes)]
    y, pull = run(written).vjp(*inputs, **attributes)
    expected, reference = written.on("reference").vjp(
        *(x.astype(float) for x in inputs), **attributes
    )
    close(y, expected)
    seed = normal(*y.shape, dtype=np.float32)
    for found, gradient in zip(pull(seed).values(), reference(seed).values(), strict=True):
        close(found, gradient)


@pytest.mark.parametrize("shape", [(1, 300000), (300000, 1), (5000, 33), (3, 4099)], ids=str)
def test_long_reductions(run, shape):
    source = "op f(x: T[M, N]) -> (s, c, top, at) {\n s[m] = sum(x[m, n])\n c[n] = sum(x[m, n])\n top = max(x[m, n])\n at[m] = argmax(x[m, n]) }"
    x = np.round(normal(*shape, dtype=np.float32) * 2)
    for found, expected in zip(run(op(source))(x), (x.sum(1), x.sum(0), x.max(), x.argmax(1))):
        same(found, expected)


@pytest.mark.parametrize("dtype", ["u8", "i16", "i32", "i64", "f16", "f32", "f64"])
@pytest.mark.parametrize(("operator", "ufunc"), [("+=", np.add), ("max=", np.maximum)])
def test_scatters_are_atomic(run, dtype, operator, ufunc):
    scatter = op(
        f"op f(ids: i64[N], v: {dtype}[N]) -> h: {dtype}[7] {{ h[ids[n]] {operator} v[n] }}"
    )
    ids, values = integers(7, 3000), integers(2, 3000).astype(f"{dtype[0]}{int(dtype[1:]) // 8}")
    expected = np.zeros(7, values.dtype)
    ufunc.at(expected, ids, values)
    same(run(scatter)(ids, values), expected)


@pytest.mark.sampled(4)
@pytest.mark.parametrize("dtype", [np.float32, BF16], ids=lambda t: t.__name__)
@pytest.mark.parametrize("case", ["softmax", "layer_norm"])
def test_rows_whose_length_varies_take_either_version(run, case, dtype):
    written, shapes, _ = CASES[case]
    for length in (600, 1024, 1028, 1023, 8, 3):
        sizes = [(3, length), (length,), (length,)][: len(shapes)]
        inputs = [normal(*shape, dtype=dtype, seed=n) for n, shape in enumerate(sizes)]
        close(run(written)(*inputs), written.on("reference")(*(x.astype(float) for x in inputs)))


def test_exp_is_within_its_bound(gpu):
    edges = [88.72283, 88.72284, -87.3365, -87.34, -104, 1e30, -1e30, np.inf, -np.inf, np.nan, 0]
    x = np.append(np.linspace(-87.3, 88.7, 20_001), edges).astype(np.float32)
    found = elementwise("exp(x)").on(gpu)(x)
    with np.errstate(over="ignore"):
        exact = np.exp(x.astype(float))
        nearest = np.where(exact < np.finfo(np.float32).tiny, 0, exact).astype(np.float32)
    ordinary = np.isfinite(nearest) & (nearest > 0) & (x != 0)
    same(found[~ordinary], nearest[~ordinary])
    ulps = abs(found[ordinary] - exact[ordinary]) / np.spacing(nearest[ordinary])
    assert ulps.max() <= (3 if gpu == "cuda" else 1.5)


@pytest.mark.parametrize(("name", "dtype"), [("bf16", BF16), ("f16", np.float16)])
def test_floats_round_to_the_nearest_half(gpu, name, dtype):
    """Ties, their neighbours, overflow and NaN, in pairs and one at a time."""
    highs = np.arange(0x0080, 0x8000, 37, dtype=np.uint32)[:, None] << 16
    lows = np.array([0, 0x0FFF, 0x1000, 0x1001, 0x3000, 0x7FFF, 0x8000, 0x8001], np.uint32)
    x = np.append((highs | lows).view(np.float32), np.float32([np.inf, np.nan, 3.4e38]))
    x = np.concatenate([x, -x, x[:1]])
    with np.errstate(over="ignore", invalid="ignore"):
        expected = x.astype(dtype).astype(np.float32)
    same(elementwise(f"{name}(x)").on(gpu)(x).astype(np.float32), expected)


def test_a_block_takes_several_tasks_past_the_launch_limit(run, monkeypatch):
    monkeypatch.setattr(module, "MAX_BLOCKS", 3)
    x = normal(50, 2048, dtype=np.float32)
    close(run(TOUR.softmax)(x), TOUR.softmax.on("reference")(x.astype(float)))


def test_a_range_far_out_of_bounds_fails_at_once(run):
    ragged = op("op f(x: T[N], ends: i64[M]) -> y { y[m] = sum[p in 0..ends[m]](x[p]) }")
    with pytest.raises(es.BoundsError, match="axis 0 of `x`, which has size 5"):
        run(ragged)(np.ones(5), np.array([3, 2**47]))
    same(run(ragged)(np.ones(5), np.array([3, 5])), [3, 5])
