"""A scan does not keep, for every step, a large tensor that small ones determine."""

import pytest
from ir_support import assert_equivalent, program

from einsmith.frontend.ir import program as ir
from einsmith.lowering.passes import histories
from einsmith.lowering.passes.inline import inline_cheap_stages

BODY = """
scan t < {steps} {{
    e[t, i, j] = exp((f[t - 1, {read}] ?? 0) * s[i, j])
    f[t, i] = 1 / sum(e[t, i, j])
}}
y[t] = sum({later})
"""


def iteration(width, steps=64, read="j", later="e[t, i, j] * f[t, i]"):
    body = BODY.format(steps=steps, read=read, later=later)
    return program(f"(s: f32[{width}, {width}]) -> y", body)


def keeps_matrices(given):
    return any(len(stage.tensor.shape) == 3 for stage in ir.stages(given.body))


@pytest.mark.parametrize(
    ("given", "kept"),
    [({"width": 512}, False), ({"width": 64}, True), ({"width": 512, "read": "i"}, True)],
    ids=["huge", "small", "tiled by rows"],
)
def test_only_a_huge_history_is_computed_again(given, kept):
    assert keeps_matrices(inline_cheap_stages(iteration(**given))) == kept


def test_the_values_stay(monkeypatch):
    monkeypatch.setattr(histories, "_MIN_BYTES", 0)
    before = iteration(6, steps=5, later="e[t, i, j] * s[i, j]")
    after = inline_cheap_stages(before)
    assert not keeps_matrices(after)
    assert_equivalent(before, after)


def test_a_scatter_of_negative_zeros_goes():
    before = program("(ids: u8[4]) -> y", "let h: f32[256]\nh[ids[i]] += -0.0\ny = sum(h[k])")
    assert not any(isinstance(s, ir.Scatter) for s in inline_cheap_stages(before).body)
