"""Under a band, a window or segments, memory is linear in the length, and the results are exact."""

import numpy as np
import pytest
from support import ROOT, TARGET, afresh, close, fenced, jobs, normal, op, passes, shaped

import einsmith as es
from einsmith.frontend.ir import rewrite
from einsmith.lowering import pipeline
from einsmith.lowering.loop_ir import loops, traverse

OPS = es.load(ROOT / "benchmarks" / "masks.ein")


def heads(length, make=shaped):
    return [make(2, length, 16) for _ in range(3)]


def ids(length):
    return shaped(length, dtype=np.int64)


def sampled(*values, n=12):
    return pytest.param(*values, marks=pytest.mark.sampled(n))


def temporary_bytes(module):
    own = rewrite.hint(module.shared_bytes + module.private_bytes)
    return own + (temporary_bytes(module.rest) if module.rest else 0)


INPUTS = {
    "window_sum": lambda n: [shaped(n)],
    "nested_windows": lambda n: [shaped(n)],
    "segment_pairs": lambda n: [shaped(n), ids(n)],
    "window_attention": heads,
    "two_sided_attention": lambda n: [*heads(n), shaped(2, 129)],
    "dilated_attention": heads,
    "block_attention": heads,
    "sink_attention": heads,
    "span_attention": lambda n: [*heads(n), ids(2)],
    "packed_attention": lambda n: [*heads(n), ids(n)],
    "segment_attention": lambda n: [*heads(n), ids(n)],
    "ranged_attention": lambda n: [*heads(n), ids(n)],
    "neighbourhood_attention": lambda n: [shaped(n // 256, 256, 16)] * 3,
}


@pytest.mark.sampled(2)
@pytest.mark.parametrize("name", INPUTS)
def test_no_pass_has_a_tensor_of_all_pairs(name):
    length = 1 << 16
    for job in jobs(OPS[name], *INPUTS[name](length)):
        final = pipeline.run(pipeline.passes(job, TARGET), job.program, until="prepack")
        tensors = [stage.tensor for stage in final.body]
        assert max(rewrite.hint(tensor.size) for tensor in tensors) <= 1024 * length


@pytest.mark.parametrize("name", [sampled("window_attention"), "packed_attention"])
def test_the_scores_of_a_block_stay_in_its_tile(name):
    inputs = INPUTS[name](1 << 16)
    for module in passes(OPS[name], *inputs):
        assert temporary_bytes(module) < inputs[0].nbytes / 4
        kernels = (module.rest or module).kernels
        stores = [s for k in kernels for s in traverse.statements(k.body) if type(s) is loops.Store]
        # The gradients by the keys and the values are products too, and no scatters.
        assert {store.mode for store in stores} == {loops.Mode.EXCLUSIVE}


def attention(q, k, v, mask, d_y):
    """The result and its three gradients."""
    s = np.where(mask, q @ k.mT / np.sqrt(q.shape[-1]), -np.inf)
    p = np.exp(s - s.max(-1, keepdims=True))
    p /= p.sum(-1, keepdims=True)
    d_p = d_y @ v.mT
    d_s = p * (d_p - (d_p * p).sum(-1, keepdims=True)) / np.sqrt(q.shape[-1])
    return p @ v, d_s @ k, d_s.mT @ q, p.mT @ d_y


def assert_attends(f, length, mask, *data, **attributes):
    *inputs, d_y = (fenced(x, at_end=True) for x in normal(4, 2, length, 16))
    y, pull = f.vjp(*inputs, *data, **attributes)
    expected = attention(*inputs, mask(*np.ogrid[:length, :length]), d_y)
    for found, own in zip((y, *pull(d_y).values()), expected, strict=True):
        close(found, own, scale=1)


def test_packed_attention_with_sorted_and_with_wild_starts(on):
    f, sizes = on(OPS.packed_attention), [70, 3, 40, 37]
    start = np.repeat(np.cumsum([0, *sizes[:-1]]), sizes)
    wild = np.random.default_rng(0).integers(0, np.arange(150) + 1)
    wild[[5, 149]] = -(2**63), -7
    for own in (start, wild):
        assert_attends(f, 150, lambda i, j, own=own: (own[i] <= j) & (j <= i), own)


@pytest.mark.pitfall
def test_a_row_that_data_masks_whole_is_nan_and_spares_the_others():
    start = np.arange(150) // 50 * 50
    start[[3, 64]], start[128:] = 2**63 - 1, 150
    y = afresh(OPS.packed_attention)(*normal(3, 2, 150, 16), start)
    assert (np.isnan(y) == (start > np.arange(150))[:, None]).all()


@pytest.mark.full
def test_a_window_whose_width_and_length_vary(on):
    f = on(afresh(OPS.window_attention))
    for length, window in ((140, 20), (161, 31), (300, 700), (9, 2)):
        assert_attends(f, length, lambda i, j, w=window: (j <= i) & (i - j < w), window=window)


@pytest.mark.parametrize(
    ("name", "mask", "data"),
    [
        sampled("block_attention", lambda i, j: i // 64 == j // 64, []),
        sampled(
            "dilated_attention", lambda i, j: (j <= i) & (i - j < 128) & ((i - j) % 4 == 0), []
        ),
        sampled("sink_attention", lambda i, j: (j <= i) & ((i - j < 128) | (j < 4)), []),
        sampled("segment_attention", lambda i, j: i // 99 == j // 99, [np.arange(300) // 99]),
        sampled("ranged_attention", lambda i, j: (i // 2 <= j) & (j <= i), [np.arange(300) // 2]),
        sampled("padded_attention", lambda i, j: j < [[[7]], [[999]]], [np.array([7, 999])]),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_attention_under_other_masks(on, name, mask, data):
    assert_attends(on(OPS[name]), 300, mask, *data)


def test_a_range_that_became_a_mask_is_still_checked():
    start = np.zeros(130, int)
    start[70] = -1
    with pytest.raises(es.BoundsError):
        OPS.ranged_attention.on("reference")(*normal(3, 1, 130, 2), start)


def test_a_window_of_a_function(on):
    x, d_y = normal(2, 70)
    i, k = np.ogrid[:70, :70]
    mask, t = (k <= i) & (i - k <= 20), np.tanh(np.outer(x, x))
    y, pull = on(OPS.window_sum).vjp(x)
    slopes = mask * (1 - t * t) * d_y[:, None]
    close(y, (mask * t).sum(1))
    close(pull(d_y)["x"], (slopes + slopes.T) @ x)


@pytest.mark.pitfall
def test_the_softmax_of_a_row_whose_window_is_past_the_last_column_is_nan(on):
    f = op("""op f(s: T[M, N], v: T[N]) -> y {
        masked[i, j] = where(i - j <= 2, s[i, j], -inf)
        p = std.softmax(masked)
        y[i] = sum(p[i, j] * v[j])
    }""")
    y = on(f)(normal(40, 34), np.ones(34))
    close(y, [1] * 36 + [np.nan] * 4)
