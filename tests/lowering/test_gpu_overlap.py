"""The passes that prepare reductions for a GPU's registers, and the loops that those then get."""

import re

import gpu_choices
import numpy as np
import pytest
from ir_support import assert_body, assert_equivalent, program
from support import job_of, jobs, op, shaped

from einsmith.backends.cuda.backend import TYPICAL
from einsmith.frontend.ir import rewrite
from einsmith.frontend.ir.nodes import Apply
from einsmith.frontend.ir.printer import format_program
from einsmith.lowering import pipeline
from einsmith.lowering.gpu import overlap
from einsmith.lowering.gpu.recompute import recompute_large_temporaries
from einsmith.lowering.gpu.reshapes import Reshape, elide_reshapes
from einsmith.lowering.gpu.searches import search_in_runs
from einsmith.lowering.gpu.stacking import stack_siblings
from einsmith.lowering.loop_ir import loops, traverse
from einsmith.lowering.passes.unroll import unroll_short_reductions

INPUTS = "x: f32[80], z: f32[18], a: f32[80, 18], p: f32[80, 2], q: f32[18, 2]"
KERNEL = "k[i, j] = exp(x[i] * z[j])"


@pytest.fixture
def small(monkeypatch):
    gpu_choices.at_any_size(monkeypatch)


def parsed(body, outputs="y"):
    return program(f"({INPUTS}) -> {outputs}", body)


@pytest.mark.parametrize(
    ("body", "found"),
    [
        ("y[i] = sum(exp(x[i] * z[j]))", True),
        ("y[t < 80] = sum((x[t - r] ?? 0) * z[r])", True),
        ("y[i < 76] = x[i] + x[i + 1] + x[i + 2] + x[i + 3] + x[i + 4] * 2", True),
        ("y[i] = sum(a[i, j] * z[j])", False),
        ("y[i < 79] = x[i + 1] - x[i]", False),
        ("y[i, j] = sum(a[m, i] * a[m, j])", False),
        ("y[i] = sum(where(j <= i, x[i] * x[j], 0))", False),
    ],
    ids=["pairs", "filter", "stencil", "streamed", "two taps", "product", "triangle"],
)
def test_overlap_is_found(small, body, found):
    assert overlap.find(parsed(body).body[-1]) is found


def test_a_small_stage_is_left_to_fusion():
    assert not overlap.find(parsed("y[i] = sum(exp(x[i] * z[j]))").body[-1])


def test_a_large_temporary_is_recomputed(small):
    distance = "d[i, j] = sum(abs(p[i, c] - q[j, c]))"
    before = parsed(f"{distance}\ny[i] = min(d[i, j])\nw[j] = sum(d[i, j])", "(y, w)")
    after = recompute_large_temporaries(before)
    assert_body(
        after,
        """
        y[i < 80]: f32 = min[j < 18](abs(p[i, 0] - q[j, 0]) + abs(p[i, 1] - q[j, 1]))
        w[j.1 < 18]: f32 = sum[i.1 < 80](abs(p[i.1, 0] - q[j.1, 0]) + abs(p[i.1, 1] - q[j.1, 1]))
        """,
    )
    assert_equivalent(before, after)


@pytest.mark.parametrize(
    ("outputs", "body"),
    [
        ("(y, k)", f"{KERNEL}\ny[i] = sum(k[i, j])"),
        ("(y, w)", f"{KERNEL}\ny[i] = sum(k[i, j])\nw[i, j] = k[i, j] * 2"),
        ("y", "k[i, j] = exp(a[i, j])\ny[i] = sum(k[i, j])"),
    ],
    ids=["an output", "a reader as large", "a source as large"],
)
def test_other_temporaries_stay(small, outputs, body):
    before = parsed(body, outputs)
    assert format_program(recompute_large_temporaries(before)) == format_program(before)


def test_siblings_are_stacked(small):
    body = "y[j] = sum(exp(x[i] * z[j]))\nw[j, c] = sum(exp(x[i] * z[j]) * p[i, c])"
    before = parsed(body, "(y, w)")
    after = stack_siblings(before)
    assert_body(
        after,
        """
        y.1[row < 3, j < 18]: f32 = sum[i < 80](select(row < 1, exp(x[i] * z[j]), select(row < 2, exp(x[i] * z[j]) * p[i, 0], exp(x[i] * z[j]) * p[i, 1])))
        y[j < 18]: f32 = y.1[0, j]
        w[j.1 < 18, c < 2]: f32 = y.1[c + 1, j.1]
        """,
    )
    assert_equivalent(before, after)


@pytest.mark.parametrize(
    "second",
    ["sum(exp(x[i] + z[j]))", "max(exp(x[i] * z[j]))", "sum(exp(x[i] * z[j]) * y[j])"],
    ids=["another term", "another reducer", "a reader"],
)
def test_other_reductions_are_not_stacked(small, second):
    before = parsed(f"y[j] = sum(exp(x[i] * z[j]))\nw[j] = {second}", "(y, w)")
    assert format_program(stack_siblings(before)) == format_program(before)


def test_a_search_and_its_extreme_share_one_pass_over_the_terms(small):
    before = parsed("w[j] = max[i < 78](x[i] + z[j])\ny[j] = argmax[i < 78](x[i] + z[j])", "(y, w)")
    after = unroll_short_reductions(search_in_runs(before))
    assert re.findall(r"\w+\[\w+ < \d+\]\(", format_program(after)) == ["argmax[run < 20]("]
    ties = np.arange(80) % 7
    for x in (ties, np.arange(80), np.where(ties == 5, np.nan, ties), np.full(80, -np.inf)):
        assert_equivalent(before, after, x=x)


def test_a_reader_that_joins_axes_becomes_a_view(small):
    before = parsed("t[j, c] = sum(exp(p[i, c] * z[j]))\ny[n < 36] = t[n // 2, n % 2] + x[n]")
    after = elide_reshapes(before)
    assert_body(
        after,
        """
        t[j < 18, c < 2]: f32 = sum[i < 80](exp(p[i, c] * z[j]))
        y.1[i0 < 18, i1 < 2]: f32 = t[i0, i1] + x[i0 * 2 + i1]
        y[n < 36]: f32 = y.1[n // 2, n % 2]
        """,
    )
    assert isinstance(after.body[-1], Reshape)
    assert_equivalent(before, after)
    assert elide_reshapes(before, added=before.outputs).body == before.body


@pytest.mark.parametrize("read", ["t[n // 2, 1 - n % 2]", "t[n // 2, n // 18]", "t[n // 3, n % 2]"])
def test_other_readers_are_no_views(small, read):
    before = parsed(f"t[j, c] = sum(exp(p[i, c] * z[j]))\ny[n < 36] = {read}")
    assert elide_reshapes(before).body == before.body


def innermost_loops(module):
    found = (s for kernel in module.kernels for s in traverse.statements(kernel.body))
    found = [s for s in found if isinstance(s, loops.For)]
    return [
        s for s in found if not any(isinstance(x, loops.For) for x in traverse.statements(s.body))
    ]


def count(loop, wanted):
    return sum(map(wanted, rewrite.walk(*(e for s in loop.body for e in s.expressions))))


def test_a_kernel_sum_holds_nothing_quadratic_and_loads_little():
    f = op("""op f(x: T[M, D], z: T[N, D], w: T[N]) -> y {
        y[i] = sum(w[j] * exp(-sum((x[i, c] - z[j, c]) ** 2)))
    }""")
    points = 1 << 15
    _, backward = jobs(f, shaped(points, 3), shaped(points, 3), shaped(points))
    module = pipeline.lower(backward, TYPICAL)
    assert rewrite.hint(module.shared_bytes) < points * 1024

    def is_exp(e):
        return isinstance(e, Apply) and e.op == "exp"

    # One for the gradient by `x`, and one for both of the others.
    sums = [loop for loop in innermost_loops(module) if count(loop, is_exp)]
    assert len(sums) == 2
    assert all(count(s, is_exp) >= 4 * count(s, lambda e: isinstance(e, loops.Load)) for s in sums)


def test_a_grouped_convolution_is_one_kernel():
    f = op("""op f(x: T[*A], w: T[*B], b: T[K]) -> y { y = std.conv(x, w, b, groups = 4) }""")
    module = pipeline.lower(job_of(f, shaped(64, 16, 512), shaped(16, 4, 5), shaped(16)), TYPICAL)
    assert (len(module.kernels), rewrite.hint(module.shared_bytes)) == (1, 0)


def test_the_tiles_of_a_triangle_take_only_the_terms_that_they_need():
    f = op(
        "op f(a: T[M, M], b: T[M, N]) -> y { y[m, n] = sum[k](where(k <= m, a[m, k] * b[k, n], 0)) }"
    )
    (kernel,) = pipeline.lower(job_of(f, shaped(4096, 4096), shaped(4096, 4096)), TYPICAL).kernels
    (loop,) = (s for s in kernel.body if isinstance(s, loops.For))
    first, last = (
        rewrite.hint(rewrite.substitute(loop.index.extent, {kernel.task: task}))
        for task in (kernel.task.extent * 0, kernel.task.extent - 1)
    )
    assert 0 < 16 * first <= last
