"""The analyses and passes of GPU lowering, each alone."""

import itertools

import pytest
from ir_support import assert_body, assert_equivalent, program

from einsmith.frontend.ir import build, rewrite
from einsmith.frontend.ir.dtypes import F16, F32, F64, I64
from einsmith.frontend.ir.nodes import ZERO, Var, const
from einsmith.frontend.ir.printer import format_program
from einsmith.lowering.gpu import reuse
from einsmith.lowering.gpu.barriers import eliminate_barriers
from einsmith.lowering.gpu.epilogues import fuse_epilogues
from einsmith.lowering.gpu.thread_mapping import ThreadMapping, aligned_width, whole_width
from einsmith.lowering.loop_ir.loops import BARRIER, Assert, Buffer, For, Lane, Store, load
from einsmith.lowering.target import Gpu

OPERANDS = "a: f32[16, 8], b: f32[8, 16], c: f32[16], z: f32[2, 16, 8]"
PRODUCT = "t[m, n] = sum(a[m, k] * b[k, n])"


@pytest.mark.parametrize(
    ("body", "batch_rows_columns"),
    [
        ("y[m, n] = sum(a[m, k] * b[k, n])", ["", "m", "n"]),
        ("y[n, m] = sum(a[m, k] * b[k, n])", ["", "n", "m"]),
        ("y[g, m, n] = sum(z[g, m, k] * z[g, n, k])", ["g", "m", "n"]),
        ("y[g, m, n] = sum(z[g, m, k] * b[k, n])", ["", "gm", "n"]),
        ("y[m, n] = min(abs(a[m, k] - b[k, n])) + c[n]", ["", "m", "n"]),
    ],
)
def test_reuse_sorts_the_kept_axes(body, batch_rows_columns):
    found = reuse.find(program(f"({OPERANDS}) -> y", body).body[-1])
    groups = found.batch, found.rows, found.columns
    assert ["".join(axis.name for axis in axes) for axes in groups] == batch_rows_columns


@pytest.mark.parametrize(
    "body",
    [
        "y[k] = sum(a[m, k] * c[m])",
        "y[m < 15, n] = sum(a[m, k] * b[k, n])",
        "y[m, n] = sum[k < 7](a[m, k] * b[k, n])",
        "y[m, n] = c[m] * c[n]",
    ],
    ids=["a vector", "few rows", "few terms", "no reduction"],
)
def test_no_reuse(body):
    assert reuse.find(program(f"({OPERANDS}) -> y", body).body[-1]) is None


@pytest.mark.parametrize(
    ("epilogue", "expected"),
    [
        ("maximum(t[i, j] + c[j], 0)", "maximum(sum[k < 8](a[i, k] * b[k, j]) + c[j], 0)"),
        ("t[j, i] * 2", "sum[k < 8](a[j, k] * b[k, i]) * 2"),
    ],
)
def test_a_cheap_epilogue_is_fused(epilogue, expected):
    before = program(f"({OPERANDS}) -> y", f"{PRODUCT}\ny[i, j] = {epilogue}")
    after = fuse_epilogues(before)
    assert_body(after, f"y[i < 16, j < 16]: f32 = {expected}")
    assert_equivalent(before, after)


@pytest.mark.parametrize(
    ("outputs", "rest"),
    [
        ("y", "y[i, j] = tanh(t[i, j])"),
        ("y", "y[i, j] = t[i, j] + t[j, i]"),
        ("y", "y[i, j, g < 2] = t[i, j] + 1"),
        ("(y, w)", "y[i, j] = t[i, j] + 1\nw[i, j] = t[i, j] * 2"),
        ("(y, t)", "y[i, j] = t[i, j] + 1"),
    ],
    ids=["expensive", "two reads", "broadcast", "two readers", "an output"],
)
def test_other_readers_are_not_fused(outputs, rest):
    before = program(f"({OPERANDS}) -> {outputs}", f"{PRODUCT}\n{rest}")
    assert format_program(fuse_epilogues(before)) == format_program(before)


BUFFERS = {name: Buffer(name, I64, const(32)) for name in "abxy"}


def block(text):
    """`a=x` copies an element of the buffer `x` to `a`, and `|` is a barrier."""
    return [
        BARRIER if word == "|" else Store(BUFFERS[word[0]], ZERO, load(BUFFERS[word[2]], ZERO))
        for word in text.split()
    ]


def text_of(body):
    return " ".join("|" if s is BARRIER else f"{s.buffer.name}={s.value.buffer.name}" for s in body)


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("a=x | b=x", "a=x b=x"),
        ("a=x | y=a", "a=x | y=a"),
        ("y=a | a=x", "y=a | a=x"),
        ("a=x | a=y", "a=x | a=y"),
        ("a=x | b=x | y=a", "a=x b=x | y=a"),
        ("a=x | b=a | y=a", "a=x | b=a y=a"),
        ("| a=x | | y=a |", "a=x | y=a"),
    ],
)
def test_a_barrier_stays_only_between_conflicts(before, after):
    assert text_of(eliminate_barriers(block(before), repeats=False)) == after


def test_a_loop_keeps_the_barrier_before_its_next_iteration():
    loop = For(Var("t", const(4)), tuple(block("a=y | b=x | y=a |")))
    (result,) = eliminate_barriers([loop], repeats=False)
    assert text_of(result.body) == "a=y b=x | y=a |"


@pytest.mark.parametrize("from_data", [False, True])
def test_a_loop_on_data_waits_for_the_assertions_before_it(from_data):
    length = load(BUFFERS["x"], ZERO)
    check = Assert(length, const(32), length >= 0, site=None)
    loop = For(Var("k", length if from_data else const(4)), tuple(block("y=a")))
    assert (BARRIER in eliminate_barriers([check, BARRIER, loop], repeats=False)) == from_data


def points_of(mapping, around):
    """The points that exist, in order of position and lane. `around` fixes outer indices."""
    for position, lane in itertools.product(range(mapping.count.value), range(mapping.lane.width)):
        values, inside = mapping.at(const(position))
        known = {mapping.lane: const(lane), **around}
        if rewrite.substitute(inside, known).value:
            yield tuple(rewrite.substitute(values[axis], known).value for axis in mapping.axes)


@pytest.mark.parametrize("lanes", [1, 4])
def test_a_mapping_visits_each_point_once_in_row_major_order(lanes):
    mapping = ThreadMapping([Var("i", const(3)), Var("j", const(8))], Lane(lanes))
    assert list(points_of(mapping, {})) == list(itertools.product(range(3), range(8)))


@pytest.mark.parametrize(("number", "columns"), [(0, 8), (1, 4)])
def test_a_short_last_tile_is_numbered_like_the_others(number, columns):
    tile = Var("tile", const(2))
    axes = [Var("i", const(3)), Var("j", build.minimum(12 - tile * 8, 8))]
    mapping = ThreadMapping(axes, Lane(4))
    assert mapping.count is const(6)
    expected = itertools.product(range(3), range(columns))
    assert list(points_of(mapping, {tile: const(number)})) == list(expected)


ROW, COLUMN = Var("i", const(5)), Var("j", const(12))


@pytest.mark.parametrize(
    ("dtype", "offset", "aligned", "whole"),
    [
        (F32, ROW * 16 + COLUMN, 4, 4),
        (F64, ROW * 16 + COLUMN, 2, 2),
        (F16, ROW * 16 + COLUMN, 8, 4),
        (F32, ROW * 14 + COLUMN, 2, 2),
        (F32, ROW * 16 + COLUMN + 1, 1, 1),
        (F32, ROW * 32 + COLUMN * 2, 1, 1),
    ],
    ids=["f32", "f64", "f16", "odd pitch", "shifted", "strided"],
)
def test_vectors_are_contiguous_and_aligned(dtype, offset, aligned, whole):
    accesses, target = [load(Buffer("x", dtype, const(160)), offset)], Gpu(processors=1)
    assert aligned_width(accesses, COLUMN, target) == aligned
    assert whole_width(accesses, COLUMN, target, most=8) == whole
