"""Sums of products of small integers are narrowed, and shifted for the instructions on bytes."""

from dataclasses import replace

import numpy as np
import pytest
from ir_support import assert_body, program, run
from support import TARGET, same

from einsmith.frontend.ir.printer import format_program
from einsmith.lowering.passes.integer_sums import narrow_integer_sums
from einsmith.lowering.target import DotProducts, Gpu

VNNI = replace(TARGET, dot_products=DotProducts.VNNI)
SIGNATURE = "(u: u8[3, 8], v: u8[8], s: i8[3, 8], t: i8[8], h: i16[8], z: u8[3], w: i32[8]) -> y"


def narrowed(body, target=VNNI):
    """The program after the pass, which is checked on the least, the greatest and mixed values."""
    before = program(SIGNATURE, body)
    after = narrow_integer_sums(before, target)
    random = np.random.default_rng(0)
    for pick in (min, max, lambda ends: random.choice(ends)):
        arrays = [
            np.reshape(
                [pick(t.dtype.range) for _ in range(t.size.value)], [n.value for n in t.shape]
            )
            for t in before.inputs
        ]
        arrays = [a.astype(t.dtype.numpy) for a, t in zip(arrays, before.inputs)]
        same(*run(after, *arrays), *run(before, *arrays))
    return after


@pytest.mark.parametrize(
    ("body", "target", "expected"),
    [
        (
            "y[m] = sum(u[m, k] * t[k])",
            VNNI,
            """
            y'[m < 3]: i32 = sum[k < 8](i32(t[k]) * i32(u[m, k]))
            y[m < 3]: i64 = i64(y'[m])
            """,
        ),
        (
            "y[m] = sum(s[m, k] * t[k])",
            VNNI,
            """
            y'[m < 3]: i32 = sum[k < 8](i32(t[k]) * i32(i64(s[m, k]) + 128))
            y'.1[]: i32 = sum[k.1 < 8](i32(t[k.1]))
            y[m < 3]: i64 = i64(y'[m] + (y'.1[] * -128))
            """,
        ),
        (
            "y[m] = sum(s[m, k] * t[k])",
            TARGET,
            """
            y'[m < 3]: i32 = sum[k < 8](i32(t[k]) * i32(s[m, k]))
            y[m < 3]: i64 = i64(y'[m])
            """,
        ),
        (
            "y[m] = sum((u[m, k] - z[m]) * t[k])",
            VNNI,
            """
            y'[m < 3]: i32 = sum[k < 8](i32(t[k]) * i32(u[m, k]))
            y'.1[]: i32 = sum[k.1 < 8](i32(t[k.1]))
            y[m < 3]: i64 = i64(y'[m] + (y'.1[] * i32(-i64(z[m]))))
            """,
        ),
    ],
)
def test_what_becomes_of_a_product(body, target, expected):
    assert_body(narrowed(body, target), expected)


@pytest.mark.parametrize(
    "term",
    [
        "u[m, k] * v[k]",
        "(u[m, k] - z[m]) * (v[k] - 200)",
        "(u[m, k] + s[m, k]) * (v[k] - t[k])",
        "-3 * u[m, k] * v[k] + k",
        "u[m, k] * u[m, k]",
        "((u[m, k] >> 4) - 8) * ((v[k] & 15 ^ 8) - 8)",
        "h[k] * h[7 - k] + m",
        "where(k <= m, s[m, k] * t[k], 0)",
        "where(m > 0, s[m, k] * t[k], 0)",
    ],
)
def test_other_terms_are_multiplied_in_32_bits(term):
    assert "i32(" in format_program(narrowed(f"y[m < 3] = sum[k < 8]({term})"))


@pytest.mark.parametrize(
    ("body", "target"), [("y = sum(w[k] * t[k])", VNNI), ("y = sum(v[k] * t[k])", Gpu(1))]
)
def test_wide_factors_and_a_gpu_are_left_alone(body, target):
    assert "i32(" not in format_program(narrowed(body, target))
