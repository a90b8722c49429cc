"""A mask that leaves each row few columns narrows the stages around it to a band."""

import numpy as np
import pytest
from ir_support import assert_body, assert_equivalent, program
from support import TARGET

from einsmith.frontend.ir import program as ir
from einsmith.frontend.ir.printer import format_program
from einsmith.frontend.ir.verify import verify
from einsmith.lowering import pipeline
from einsmith.lowering.passes.bands import search, shifted
from einsmith.lowering.passes.bands.driver import narrow_bands
from einsmith.lowering.passes.outputs import write_outputs_in_place
from einsmith.lowering.target import Gpu
from einsmith.lowering.windows import windows_of

L = 150
SIGNATURE = f"(q: f32[{L}, 2], k: f32[{L}, 2], a: i64[{L}], n: i64[]) -> y"
SOFTMAX = """
    s[i, j] = where({}, sum(q[i, c] * k[j, c]), -inf)
    top[i] = max(s[i, j])
    e[i, j] = exp(s[i, j] - top[i])
    y[i, c] = sum(e[i, j] * k[j, c]) / sum(e[i, j])
"""
SEGMENTS = np.repeat([0, 1, 2, 3], [70, 3, 40, 37])
HOSTILE = np.where(np.arange(L) % 31 == 7, np.resize([-(2**63), 2**63 - 1], L), SEGMENTS[::-1])


def narrowed(signature, body, target=TARGET):
    before = pipeline.run(pipeline.NORMALIZE, program(signature, body))
    verify(after := narrow_bands(before, target))
    return before, write_outputs_in_place(write_outputs_in_place(after))


def squares(result):
    """The tensors that still have a whole row and a whole column."""
    shapes = (stage.tensor.shape for stage in ir.stages(result.body))
    return [shape for shape in shapes if sum(n.bounds[0] >= L for n in shape) > 1]


def test_a_narrow_band_is_skewed():
    before, after = narrowed(
        "(x: f32[40]) -> (y, z)",
        """
        t[i, j] = exp(where(i - 4 < j and j <= i, x[i] * x[j], -inf))
        y[i] = sum(t[i, j])
        z[j] = sum(t[i, j] * x[i])
        """,
    )
    assert_body(
        after,
        """
        t[d < 4, i < 40]: f32 = exp(x[i] * x[i + d - 3])
        y[i.1 < 40]: f32 = sum[d.1 < 4 if i.1 + d.1 >= 3](t[d.1, i.1])
        z[i0 < 40]: f32 = sum[d.2 < 4 if i0 <= d.2 + 36](t[d.2, i0 - d.2 + 3] * x[i0 - d.2 + 3])
        """,
    )
    assert_equivalent(before, after)


def test_a_large_band_is_computed_again_along_its_diagonals(monkeypatch):
    monkeypatch.setattr(shifted, "_MIN_BYTES", 0)
    before, after = narrowed(
        "(x: f32[40]) -> (y, z)",
        """
        t[i, j] = where(abs(i - j) < 6, tanh(x[i] * x[j]), 0)
        y[i] = sum(t[i, j])
        z[j] = sum(t[i, j] * x[i])
        """,
    )
    assert after.body[-1].sources == set(after.inputs)
    assert_equivalent(before, after)


def test_the_rows_of_a_product_share_a_window():
    before, after = narrowed(
        "(p: f32[256, 256], v: f32[256, 4]) -> (y, z)",
        """
        y[i, c] = sum(where(abs(i - j) < 9, p[i, j], 0) * v[j, c])
        z[j, c] = sum(where(abs(i - j) < 9, p[i, j], 0) * v[i, c])
        """,
    )
    origins, gather, scatter = after.body
    assert (origins.tensor.size.value, gather.value.axes[0].extent.value) == (256 / 16, 16 + 16)
    assert windows_of(gather).blocks == {gather.axes[0]: 16}
    assert [axis.extent.value for axis in scatter.updates[0].axes] == [32, 4, 256]
    assert_equivalent(before, after)


def test_a_temporary_that_is_read_near_its_diagonal_is_stored_so():
    before, after = narrowed(
        "(x: f32[40, 2]) -> y",
        "t[i, j] = sum(x[i, c] * x[j, c])\ny[i < 40] = sum[k < 12](t[i, i - k] ?? 0)",
    )
    assert [stage.tensor.size.value for stage in after.body] == [12 * 40, 40]
    assert_equivalent(before, after)


@pytest.mark.parametrize(
    "mask",
    [
        "j <= i and i - j < 20",
        "not (j > i or i - j >= 5)",
        "abs(i - j) <= 9",
        "abs(2 * j - i) <= 30",
        "i // 25 == j // 25",
        "j <= i and i - j < 40 and (i - j) % 5 == 0",
        "j <= i and (i - j < 20 or j < 3)",
        "i + 2 < j and j < i + 6",
        "i + 2 < j and j < i + 30",
    ],
)
def test_a_band_by_sizes(mask):
    """In the last two, the last rows are masked whole, and must stay NaN."""
    before, after = narrowed(SIGNATURE, SOFTMAX.format(mask))
    assert not squares(after)
    assert_equivalent(before, after)


@pytest.mark.sampled(2)
@pytest.mark.parametrize("stretch", [512, 8])
@pytest.mark.parametrize(
    "mask",
    [
        "a[i] <= j and j <= i",
        "a[i] == a[j]",
        "abs(a[i] - a[j]) < 2",
        "j <= i and j + n[] > i",
        "j < n[]",
        "a[j] != 0",
    ],
)
def test_a_band_from_data_is_exact_whatever_the_data(mask, stretch, monkeypatch):
    monkeypatch.setattr(search, "_STRETCH", stretch)
    before, after = narrowed(SIGNATURE, SOFTMAX.format(mask))
    assert not squares(after)
    for a, n in ((SEGMENTS, 9), (HOSTILE, 2**63 - 1), (np.full(L, L), -(2**63))):
        assert_equivalent(before, after, a=a, n=n)


@pytest.mark.parametrize(
    "body",
    [
        "y[i] = argmax[j](where(abs(i - j) < 3, q[i, 0] * k[j, 0], -inf))",
        "y[i] = argmax[j](where(a[i] == a[j] + 1, q[i, 0] * k[j, 0], -inf))",
        f"y[i < {L}] = argmin[j in maximum(0, i - 9)..i](q[i, 0] * k[j, 0])",
        "y[j] = max[i](where(a[i] == a[j], q[i, 0] * k[j, 0], -inf))",
        "m[i, j] = a[i] == a[j]\ny[i, c] = sum(m[i, j] * q[i, 0] * tanh(k[j, c]))",
    ],
)
def test_other_reducers(body):
    before, after = narrowed(SIGNATURE, body)
    assert "d < " in format_program(after)
    assert_equivalent(before, after, a=SEGMENTS)


def test_an_output_that_is_a_band_is_filled_and_then_written():
    before, after = narrowed(
        SIGNATURE, "y[i, j] = where(abs(i - j) < 20, sum(q[i, c] * k[j, c]), 0)"
    )
    assert [type(s) for s in after.body if len(s.tensor.shape) == 2][:2] == [ir.Define, ir.Scatter]
    assert_equivalent(before, after)


def test_a_softmax_that_is_an_output_keeps_the_nan_of_a_masked_row():
    body = SOFTMAX.format("j < i and i - j < 5").rsplit("y[", 1)[0] + "y[i, j] = e[i, j]"
    assert_equivalent(*narrowed(SIGNATURE, body))


@pytest.mark.parametrize(
    ("body", "target"),
    [
        (SOFTMAX.format("j <= i"), TARGET),
        (SOFTMAX.format("q[i, 0] < k[j, 0]"), TARGET),
        ("y[i, c] = sum(where(j == a[i], q[i, 0], 0) * k[j, c])", TARGET),
        ("y[i] = sum[j](where(abs(i - j) < 3, q[i, 0] * k[j, 0], 1))", TARGET),
        ("y[c, e] = sum(where(j < n[], q[j, c], 0) * k[a[j], e])", TARGET),
        (SOFTMAX.format("a[i] == a[j]"), Gpu(4)),
    ],
    ids=[
        "a triangle",
        "floats",
        "a lookup",
        "terms that count",
        "gathered rows",
        "blocks on a GPU",
    ],
)
def test_nothing_is_narrowed(body, target):
    before, after = narrowed(SIGNATURE, body, target)
    assert format_program(after) == format_program(write_outputs_in_place(before))
