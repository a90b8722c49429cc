"""The parts of `lowering/cpu`, each alone, for a processor with 16 registers of 4 floats."""

from dataclasses import replace

import pytest
from ir_support import assert_body, assert_equivalent, program
from nest_support import assert_loops, module, nest, nests, plain_loops, text

from einsmith.frontend.ir import reducers
from einsmith.frontend.ir.nodes import ONE, Var, const
from einsmith.lowering.cpu import (
    inner_loop,
    outer_loop,
    pack,
    peeling,
    prefetch,
    splitting,
    summation,
)
from einsmith.lowering.cpu.core import Core
from einsmith.lowering.cpu.elementwise import elementwise
from einsmith.lowering.cpu.inner_loop import InnerLoopVectorized
from einsmith.lowering.cpu.outer_loop import OuterLoopVectorized
from einsmith.lowering.cpu.prepack import prepack_operands
from einsmith.lowering.cpu.register_tile import RegisterTile
from einsmith.lowering.cpu.streams import with_nontemporal_stores
from einsmith.lowering.loop_ir import loops, traverse
from einsmith.lowering.nests.from_stage import Slice
from einsmith.lowering.nests.nest import in_blocks
from einsmith.lowering.target import Cpu

TARGET = Cpu(16, 16, l1_bytes=32 << 10, l2_bytes=256 << 10, l3_bytes=4 << 20, threads=2)


@pytest.fixture
def core():
    return Core(TARGET)


def product(rows, terms, columns, term="a[i, k] * b[k, j]"):
    signature = f"(a: f32[{rows}, {terms}], b: f32[{terms}, {columns}]) -> y"
    return nest(signature, f"y[i, j] = sum[k]({term})")


def lines(block, containing):
    return [line.strip() for line in text(block).splitlines() if containing in line]


# Element-wise loops and peeling


@pytest.mark.parametrize(
    ("signature", "body", "expected"),
    [
        (
            "(x: f32[2, 6]) -> y",
            "y[i, j] = exp(x[i, j])",
            """
            for step < 3 {
              y[lane4 + step * 4] = exp(x[lane4 + step * 4])
            }""",
        ),
        (
            "(x: f32[16]) -> y",
            "y[i] = x[i] * 2",
            """
            for step < 2 {
              value = x[lane4 + step * 8] * 2
              value.1 = x[lane4 + step * 8 + 4] * 2
              y[lane4 + step * 8] = value
              y[lane4 + step * 8 + 4] = value.1
            }""",
        ),
        (
            "(x: f32[4, 4]) -> y",
            "y[i, j] = x[j, i]",
            """
            row = x[lane4]
            row.1 = x[lane4 + 4]
            row.2 = x[lane4 + 8]
            row.3 = x[lane4 + 12]
            transpose row, row.1, row.2, row.3
            y[lane4] = row
            y[lane4 + 4] = row.1
            y[lane4 + 8] = row.2
            y[lane4 + 12] = row.3""",
        ),
        (
            "(x: f32[8, 4], ids: i64[8]) -> y: f32[3, 4]",
            "y[ids[i], j] += x[i, j]",
            """
            for i < 8 {
              y[clamp(ids[i], 3) * 4 + lane4] scatter add= x[i * 4 + lane4]
            }""",
        ),
        (
            "(x: f32[32]) -> y",
            "y[i < 32] = exp(x[i - 1] ?? 0)",
            """
            y[lane4] = exp(x[lane4 - 1 if lane4 >= 1])
            for step < 7 {
              y[lane4 + step * 4 + 4] = exp(x[lane4 + step * 4 + 3])
            }""",
        ),
    ],
    ids=["fused-axes", "unrolled", "transposed", "scatter", "peeled"],
)
def test_elementwise(signature, body, expected, core):
    assert_loops(elementwise(nest(signature, body), core), expected)


@pytest.mark.parametrize(
    ("size", "shifts", "expected"),
    [
        (32, [-1, 1], [(0, 4), (4, 24), (28, 4)]),
        (32, [-5], [(0, 8), (8, 24), (32, 0)]),
        (32, [-9], [(0, 32)]),
        (12, [-1], [(0, 12)]),
        (32, [0], [(0, 32)]),
    ],
    ids=["both-ends", "two-vectors", "too-wide", "too-short", "no-mask"],
)
def test_borders_are_peeled(size, shifts, expected):
    value = " + ".join(f"(x[i + {shift}] ?? 0)" for shift in shifts)
    given = nest(f"(x: f32[{size}]) -> y", f"y[i < {size}] = 2 * ({value})")
    pieces = peeling.peel(given.expressions, given.kept[0], 4)
    assert [(piece.start.value, piece.extent.value) for piece in pieces] == expected


# Inner-loop vectorisation


@pytest.mark.parametrize(
    ("size", "reduction", "expected"),
    [
        (
            32,
            "sum[k](x[k])",
            """
            sum = 0
            sum.1 = 0
            sum.2 = 0
            sum.3 = 0
            for step < 2 {
              sum = x[lane4 + step * 16] + sum
              sum.1 = x[lane4 + step * 16 + 4] + sum.1
              sum.2 = x[lane4 + step * 16 + 8] + sum.2
              sum.3 = x[lane4 + step * 16 + 12] + sum.3
            }
            y[0] = reduce_add(((sum + sum.1) + sum.2) + sum.3)""",
        ),
        (
            32,
            "sum[k](exp(x[k]))",
            """
            sum = 0
            for step < 8 {
              sum = exp(x[lane4 + step * 4]) + sum
            }
            y[0] = reduce_add(sum)""",
        ),
        (
            3,
            "max[k](x[k])",
            """
            max = -inf
            max = maximum(select(lane4 < 3, x[lane4 if lane4 < 3], -inf), max)
            y[0] = reduce_maximum(max)""",
        ),
    ],
    ids=["four-accumulators", "heavy-term", "tail-takes-the-identity"],
)
def test_inner_loop(size, reduction, expected, core):
    given = nest(f"(x: f32[{size}]) -> y", f"y[] = {reduction}")
    assert_loops(InnerLoopVectorized(0, given.reduced[0], 4).loops(given, core), expected)


def test_the_rows_of_a_matrix_share_the_loads_of_a_vector(core):
    given = nest("(x: f32[4, 4], w: f32[4]) -> y", "y[i] = sum[k](x[i, k] * w[k])")
    assert lines(InnerLoopVectorized(0, given.reduced[0], 4).loops(given, core), "w[") == [
        "sum = (x[lane4] * w[lane4]) + sum",
        "sum.1 = (x[lane4 + 4] * w[lane4]) + sum.1",
        "sum.2 = (x[lane4 + 8] * w[lane4]) + sum.2",
        "sum.3 = (x[lane4 + 12] * w[lane4]) + sum.3",
    ]


@pytest.mark.parametrize(
    ("reducer", "axes"), [(reducers.MAX, ["k", "j"]), (reducers.ARGMAX, ["k"])]
)
def test_argmax_takes_its_terms_in_order(reducer, axes):
    given = nest("(x: f32[8, 8]) -> y", "y[] = max[j, k](x[k, j])")
    given = replace(given, results=(replace(given.results[0], reducer=reducer),))
    assert [option.axis.name for option in inner_loop.options(given, 4)] == axes


# Outer-loop vectorisation


def test_a_register_tile():
    given = product(4, 16, 4)
    expected = """
        for step < 2 {
          sum = 0
          sum.1 = 0
          for k < 16 unrolled by 4 {
            sum = (a[k + step * 32] * b[k * 4 + lane4]) + sum
            sum.1 = (a[k + step * 32 + 16] * b[k * 4 + lane4]) + sum.1
          }
          y[lane4 + step * 8] = sum
          y[lane4 + step * 8 + 4] = sum.1
        }"""
    tile = RegisterTile(*given.kept, rows=2, vectors=1, width=4, unroll_factor=4)
    assert_loops(tile.loops(given), expected)


def test_the_rows_of_a_triangle_share_a_loop_without_masks():
    given = product(32, 32, 4, "where(k <= i, a[i, k] * b[k, j], 0)")
    expected = """
        for step < 16 {
          sum = 0
          sum.1 = 0
          for k < step * 2 + 1 {
            sum = (a[step * 64 + k] * b[lane4 + k * 4]) + sum
            sum.1 = (a[step * 64 + k + 32] * b[lane4 + k * 4]) + sum.1
          }
          sum = sum
          sum.1 = (a[step * 66 + 33] * b[lane4 + step * 8 + 4]) + sum.1
          y[lane4 + step * 8] = sum
          y[lane4 + step * 8 + 4] = sum.1
        }"""
    tile = RegisterTile(*given.kept, rows=2, vectors=1, width=4, unroll_factor=1)
    assert_loops(tile.loops(given), expected)


def test_a_packed_product(core):
    given = product(2, 16, 8)
    i, j = given.kept
    expected = """
        for panel < 2 {
          for k < 16 {
            panels[k * 4 + panel * 64 + lane4] = b[k * 8 + panel * 4 + lane4]
          }
        }
        for step < 2 {
          sum = 0
          sum.1 = 0
          for k < 16 {
            sum = (a[k] * panels[k * 4 + lane4 + step * 64]) + sum
            sum.1 = (a[k + 16] * panels[k * 4 + lane4 + step * 64]) + sum.1
          }
          y[lane4 + step * 4] = sum
          y[lane4 + step * 4 + 8] = sum.1
        }"""
    option = OuterLoopVectorized(0, j, i, width=4, vectors=1, rows=2, packs=True)
    assert_loops(option.loops(given, core), expected)


@pytest.mark.parametrize(("written", "first"), [([], "if tile < 1 {"), (["b"], "for panel < 2 {")])  # fmt: skip
def test_an_rhs_that_no_tile_changes_is_packed_in_the_first(written, first, core):
    given = product(2, 16, 8)
    core.tile = Var("tile", const(4))
    core.written = [load.buffer for load in given.loads if load.buffer.name in written]
    option = OuterLoopVectorized(0, *given.kept[::-1], width=4, vectors=1, rows=2, packs=True)
    assert text(option.loops(given, core)).splitlines()[0] == first


def cheapest(given, core):
    options = [*inner_loop.options(given, 4), *outer_loop.options(given, 4, core)]
    return min(options, key=lambda option: option.cycles)


@pytest.mark.parametrize(
    ("rows", "expected"),
    [(64, (6, 2, True)), (4, (4, 2, False)), (1, (1, 4, False))],
    ids=["matrix", "too-few-rows-to-pack", "vector"],
)
def test_the_tile_for_a_product(rows, expected, core):
    option = cheapest(product(rows, 64, 64), core)
    assert (option.column.name, option.rows, option.vectors, option.packs) == ("j", *expected)


def test_contiguous_terms_of_one_column_are_vectorised_themselves(core):
    assert isinstance(cheapest(product(64, 64, 1), core), InnerLoopVectorized)


def test_short_columns_fuse_with_the_axis_before_them(core):
    body = "y[o, p, q < 5] = sum[c](w[o, c] * x[c, p, q + 1])"
    given = nest("(x: f32[4, 4, 6], w: f32[16, 4]) -> y", body)
    option = cheapest(given, core)
    assert (option.row.name, option.fused_with.name, option.column.name) == ("o", "p", "q")
    # Four rows of 5 are 5 whole vectors.
    assert not [line for line in lines(option.loops(given, core), "y[") if " if " in line]


# Packing


def test_the_rhs_is_packed_as_panels_and_the_last_is_padded(core):
    given = product(4, 16, 6)
    i, j = given.kept
    block, packed = pack.as_panels(given, pack.rhs_of(given, i, j), j, 4, core)
    assert lines([*block, packed], "panels") == [
        "panels[k * 4 + panel * 64 + lane4] = b[k * 6 + panel * 4 + lane4 if panel * 4 + lane4 < 6]",
        "y[i * 6 + j] add= a[i * 16 + k] * panels[k * 4 + (j // 4) * 64 + (j % 4)]",
    ]
    assert [(b.size.value, b.padded) for b in core.private] == [(2 * 16 * 4, True)]


def test_packing_evaluates_the_lhs_into_rows_of_an_odd_number_of_lines(core):
    given = product(4, 4, 8, "exp(a[i, k]) * b[k, j]")
    block, packed = pack.as_rows(given, pack.lhs_of(given, *given.kept), given.reduced, core)
    assert lines([*block, packed], "rows") == [
        "rows[i * 48 + lane4] = exp(a[i * 4 + lane4])",
        "y[i * 8 + j] add= rows[i * 48 + k] * b[j + k * 8]",
    ]


@pytest.mark.parametrize(
    ("lhs", "packs"), [("a[i, k]", False), ("a[k, i]", True), ("exp(a[i, k])", True)]
)
def test_only_an_expensive_or_scattered_lhs_is_packed(lhs, packs, core):
    given = product(256, 256, 8, f"{lhs} * b[k, j]")
    (operand,) = pack.lhs_of(given, *given.kept)
    assert pack.lhs_needs_packing(operand, given, core) is packs


def contraction_of(weights, read, length):
    signature = f"(x: f32[4, 3, {length}], w: f32{weights}) -> y"
    return program(signature, f"y[o, p] = sum[c, r]({read} * x[c, r, p])")


def test_scattered_weights_are_prepacked():
    before = contraction_of([4, 2, 3], "w[c, o, r]", 256)
    after = prepack_operands(before, TARGET)
    expected = """
        terms[o < 2, c < 4, r < 3]: f32 = w[c, o, r]
        y[o.1 < 2, p < 256]: f32 = sum[c.1 < 4, r.1 < 3](terms[o.1, c.1, r.1] * x[c.1, r.1, p])"""
    assert_body(after, expected)
    assert_equivalent(before, after)


@pytest.mark.parametrize(
    ("weights", "read", "length"),
    [([2, 4, 3], "w[o, c, r]", 256), ([4, 2, 3], "w[c, o, r]", 64)],
    ids=["in-order", "little-reuse"],
)
def test_weights_are_not_prepacked(weights, read, length):
    before = contraction_of(weights, read, length)
    assert prepack_operands(before, TARGET).body == before.body


# Index-set splitting


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (
            "where(i < 8, a[i], b[i - 8])",
            """
            for i < 8 {
              y[i] = a[i]
            }
            for i.1 < 16 {
              y[i.1 + 8] = b[i.1]
            }""",
        ),
        (
            "a[i % 8]",
            """
            for i < 3 {
              for i.1 < 8 {
                y[i * 8 + i.1] = a[i.1]
              }
            }""",
        ),
    ],
    ids=["concatenation", "period"],
)
def test_a_nest_is_split(value, expected):
    given = nest("(a: f32[8], b: f32[16]) -> y", f"y[i < 24] = {value}")
    assert_loops(splitting.pieces(given), expected)


@pytest.mark.parametrize(
    "value", ["where(i < 4, a[i], 1)", "a[i % 2]", "a[i % 7]"], ids=["short", "period-2", "uneven"]
)
def test_a_nest_is_not_split(value):
    given = nest("(a: f32[8]) -> y", f"y[i < 24] = {value}")
    assert splitting.pieces(given) == [given]


def test_each_phase_gets_its_own_number_of_terms():
    body = "y[p < 2] = sum[k < 2](where(2 * k + p < 3, exp(x[2 * k + p]), 0) * w[k])"
    phases, inner = splitting.without_padded_terms(nest("(x: f32[3], w: f32[2]) -> y", body))
    expected = """
        for p < 2 {
          for k < ((-p) // 2) + 2 {
            y[p] add= exp(x[p + k * 2]) * w[k]
          }
        }"""
    assert_loops(loops.loops(phases, plain_loops(inner)), expected)


def test_a_long_axis_is_no_phase():
    given = product(8, 8, 8, "where(k <= i, exp(a[i, k]), 0) * b[k, j]")
    assert splitting.without_padded_terms(given) == ([], given)


# Blocked summation


@pytest.mark.parametrize(
    ("reducer", "terms", "stored", "scratch"),
    [
        ("sum", 16384, ["total[0]", "y[0]"], ["f64"]),
        ("sum", 1024, ["y[0]"], []),
        ("max", 16384, ["y[0]"], []),
    ],
    ids=["long-sum", "short-sum", "exact-reducer"],
)
def test_many_blocks_are_added_in_f64(reducer, terms, stored, scratch, core):
    given = nest(f"(x: f32[{terms}]) -> y", f"y[] = {reducer}[k](x[k])")
    sizes = summation.reduction_blocks(given, 256)
    block = summation.with_scratch_totals(
        given, sizes, core, lambda whole: in_blocks(whole, sizes, lambda b, _: plain_loops(b))
    )
    assert [line.split()[0] for line in lines(block, "=")] == stored
    assert [str(buffer.dtype) for buffer in core.private] == scratch


def test_argmax_is_not_blocked():
    assert not summation.reduction_blocks(nest("(x: f32[1024]) -> y", "y[] = argmax[k](x[k])"), 256)


# Prefetches and non-temporal stores


@pytest.mark.parametrize(
    ("rows", "passes", "expected"),
    [
        (65536, 2, ["prefetch x[tile * 16 + step.1 * 4 + 16]", "prefetch y[tile * 16 + step.1 * 4 + 16]"]),
        (65536, 1, []),
        (64, 2, []),
    ],
    ids=["two-passes", "one-pass", "in-cache"],
)  # fmt: skip
def test_the_last_pass_prefetches_the_next_tile(rows, passes, expected, core):
    tile = Var("tile", const(rows))
    body = "e[i, k] = exp(x[i, k])\ny[i, k] = e[i, k] / x[i, k]"
    given = nests(f"(x: f32[{rows}, 16]) -> y", body, lambda s: {s.axes[0]: Slice(tile, ONE)})
    block = [statement for one in given[-passes:] for statement in elementwise(one, core)]
    private = [given[0].results[0].store.buffer]
    assert lines(prefetch.prefetch_next_tile(block, tile, private, TARGET), "prefetch") == expected


@pytest.mark.parametrize(
    ("rows", "expected"),
    [(10000, ["prefetch x[step * 4 + ids[minimum(i + 4, 63)] * 32]"]), (100, [])],
)
def test_a_gather_from_a_large_table_prefetches_a_later_row(rows, expected, core):
    given = nest(f"(x: f32[{rows}, 32], ids: i64[64]) -> y", "y[i, j] = exp(x[ids[i], j])")
    (loop,) = elementwise(given, core)
    assert lines([prefetch.prefetch_indirect_rows(loop, TARGET)], "prefetch") == expected


@pytest.mark.parametrize(
    ("value", "columns", "expected"),
    [
        ("exp(x[t, j])", 8, ["prefetch x[t * 1024 + step * 4 + 4096]"]),
        ("exp(x[t, j] + (x[t - 1, j] ?? 0))", 8, ["prefetch x[t * 1024 + step * 4 + 4096]"]),
        ("exp(x[t, j])", 1024, []),
        ("exp(table[t, ids[j]])", 8, [f"prefetch table[t * 32 + {n}]" for n in (128, 144)]),
    ],
    ids=["a-short-run", "once-for-two-steps", "a-long-run", "a-gathered-row"],
)
def test_a_scan_prefetches_for_a_later_step(value, columns, expected, core):
    step = Var("t", const(4096))
    given = nest(
        "(x: f32[4096, 1024], table: f32[4096, 32], ids: i64[8]) -> y",
        f"y[t < 4096, j < {columns}] = {value}",
        lambda stage: {stage.axes[0]: Slice(step, ONE)},
    )
    (scan,) = loops.loop(step, elementwise(given, core))
    private = [given.results[0].store.buffer]
    assert lines([prefetch.prefetch_later_steps(scan, private, TARGET)], "prefetch") == expected


@pytest.mark.parametrize(("columns", "expected"), [(4, []), (8, ["prefetch rows[k * 48 + 96]"])])
def test_a_tile_prefetches_terms_that_lie_in_other_rows(columns, expected, core):
    given = product(2, 16, columns)
    i, j = given.kept
    rhs = pack.rhs_of(given, i, j)
    if columns == 4:
        _, packed = pack.as_panels(given, rhs, j, 4, core)
    else:
        _, packed = pack.as_rows(given, rhs, [j], core)
    tile = RegisterTile(i, j, rows=2, vectors=columns // 4, width=4, unroll_factor=1)
    assert lines(tile.loops(packed), "prefetch") == expected


@pytest.mark.parametrize(
    ("size", "body", "supported", "streamed"),
    [
        (1 << 20, "y[i] = exp(x[i])", True, [True]),
        ((1 << 20) + 2, "y[i] = exp(x[i])", True, [True, False]),
        (1 << 20, "y[i] = exp(x[i])", False, [False]),
        (1 << 10, "y[i] = exp(x[i])", True, [False]),
        (1 << 20, "e[i] = exp(x[i])\ny[i] = log(e[i])", True, [False, True]),
    ],
    ids=["large", "not-the-tail", "other-processor", "small", "not-what-is-loaded"],
)
def test_large_outputs_are_stored_past_the_caches(size, body, supported, streamed, core):
    block = [s for one in nests(f"(x: f32[{size}]) -> y", body) for s in elementwise(one, core)]
    target = replace(TARGET, streams=supported)
    (kernel,) = with_nontemporal_stores(module(block, traverse.buffers(block)), target).kernels
    assert [line.endswith("streamed") for line in lines(kernel.body, " = ")] == streamed


@pytest.mark.parametrize(
    ("body", "expected"), [("y[i] = exp(x[i]) * w[0]", ["x"]), ("y[i < 1048576] = exp(x[0])", [])]
)
def test_a_streamed_store_knows_the_inputs_that_may_alias_it(body, expected):
    signature = "(x: f32[1048576], w: f32[1048576]) -> y"
    target = replace(TARGET, streams=True, vector_bytes=32)
    block = [s for one in nests(signature, body) for s in elementwise(one, Core(target))]
    (kernel,) = with_nontemporal_stores(module(block, traverse.buffers(block)), target).kernels
    store = next(s for s in traverse.statements(kernel.body) if isinstance(s, loops.Store))
    assert store.streams and [buffer.name for buffer in store.in_step] == expected
