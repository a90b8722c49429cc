"""An operand that is read through a sliding window is copied once, with its borders."""

from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest
from ir_support import assert_body, assert_equivalent, program
from support import TARGET, afresh, close, job_of, lower, normal, op, shaped

import einsmith as es
from einsmith.lowering import pipeline
from einsmith.lowering.cpu import windows
from einsmith.lowering.cpu.prepack import prepack_operands
from einsmith.lowering.loop_ir import loops, traverse
from einsmith.lowering.target import DotProducts


@pytest.fixture(autouse=True)
def small_images(monkeypatch):
    monkeypatch.setattr(windows, "_MIN_USES", 8)


def prepacked(term, dtype="f32", outputs=32, target=TARGET):
    signature = f"(x: {dtype}[8, 20], w: {dtype}[{outputs}, 8, 5]) -> y"
    before = program(signature, f"y[o, i < 10] = sum[c < 8, r < 5]({term} * w[o, c, r])")
    before = pipeline.run(pipeline.NORMALIZE, before)
    after = prepack_operands(before, target)
    assert_equivalent(before, after)
    return before, after


def test_the_copy_has_the_borders_and_the_arithmetic():
    assert_body(
        prepacked("maximum(x[c, 2 * i + r - 2] ?? 0, 1)")[1],
        """
        padded[c < 8, j < 23]: f32 = maximum(x[c, j - 2], 1)
        y'[o < 32, i < 10]: f32 = sum[c.1 < 8, r < 5](padded[c.1, i * 2 + r] * w[o, c.1, r])
        y[o < 32, i < 10]: f32 = y'[o, i]
        """,
    )


def test_dot_products_get_their_longest_axis_last():
    target = replace(TARGET, dot_products=DotProducts.BF16)
    assert_body(
        prepacked("(x[c, i - r] ?? 0)", "bf16", target=target)[1],
        """
        padded[j < 14, c < 8]: bf16 = x[c, j - 4]
        terms[o < 32, r < 5, c.1 < 8]: bf16 = w[o, c.1, r]
        y'[o.1 < 32, i < 10]: f32 = sum[r.1 < 5, c.2 < 8](f32(padded[i - r.1 + 4, c.2]) * f32(terms[o.1, r.1, c.2]))
        y[i0 < 32, i1 < 10]: bf16 = bf16(y'[i0, i1])
        """,
    )


@pytest.mark.parametrize(
    ("term", "outputs"),
    [("x[c, i + r]", 32), ("(x[c, i - r] ?? 0)", 4), ("where(r != 2, x[c, i - r] ?? 0, 0)", 32)],
    ids=["no border", "little reuse", "depends on the place in the window"],
)
def test_other_operands_stay(term, outputs):
    before, after = prepacked(term, outputs=outputs)
    assert after.body == before.body


@pytest.mark.full
@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16])
@pytest.mark.parametrize(
    "attributes", [{"pad": 1}, {"pad": 2, "stride": 2}, {"groups": 2, "pad": 1}]
)
def test_a_convolution_and_its_gradient_at_sizes_that_vary(attributes, dtype):
    conv, groups = afresh(es.std.conv), attributes.get("groups", 1)
    for n, side in [(2, 9), (3, 12)]:
        x, w = normal(n, 34 * groups, side, 7, dtype=dtype), normal(66, 34, 3, 3, dtype=dtype)
        y, pull = conv.vjp(x, w, **attributes)
        wide = (array.astype(np.float64) for array in (x, w))
        expected, expected_pull = es.std.conv.on("reference").vjp(*wide, **attributes)
        close(y, expected)
        for name, gradient in expected_pull(y.astype(np.float64)).items():
            close(pull(y)[name], gradient)


def test_a_tile_prefetches_the_next_block_of_a_large_operand():
    source = "op f(a: T[M, K], b: T[K, N]) -> y { y[m, n] = sum(a[m, k] * b[k, n]) }"
    target = replace(TARGET, vector_bytes=64, registers=32)
    for size, expected in [(1024, {"b"}), (128, set())]:
        (kernel,) = lower(
            job_of(op(source), shaped(size, size), shaped(size, size)), target
        ).kernels
        fetches = [s for s in traverse.statements(kernel.body) if isinstance(s, loops.Prefetch)]
        assert {s.buffer.name for s in fetches if s.distant} == expected


def correlation(radius):
    term = f"a[c, i] * (b[c, i + u - {radius}] ?? 0)"
    signature = "(a: f32[4, 64], b: f32[4, 64]) -> y"
    before = program(signature, f"y[u < {2 * radius + 1}, i] = sum({term})")
    before = pipeline.run(pipeline.NORMALIZE, before)
    after = prepack_operands(before, TARGET)
    assert_equivalent(before, after)
    return before, after


def test_a_large_window_gets_its_borders_though_no_tile_broadcasts_it():
    assert_body(
        correlation(6)[1],
        """
        padded[c < 4, j < 76]: f32 = b[c, j - 6]
        y'[u < 13, i < 64]: f32 = sum[c.1 < 4](a[c.1, i] * padded[c.1, u + i])
        y[u < 13, i < 64]: f32 = y'[u, i]
        """,
    )


@pytest.mark.parametrize("radius", [2, 30], ids=["a small window", "wide borders"])
def test_other_correlations_stay(radius):
    before, after = correlation(radius)
    assert after.body == before.body
