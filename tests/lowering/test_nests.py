"""The parts of `lowering/nests`, each alone: a nest goes in, and loop IR comes out."""

import pytest
from ir_support import program
from nest_support import assert_loops, nest, nests, plain_loops, text

from einsmith.frontend.ir import program as ir
from einsmith.frontend.ir.dtypes import F32, F64, I64
from einsmith.frontend.ir.nodes import ONE, TRUE, Param, Var, const
from einsmith.frontend.ir.printer import Printer
from einsmith.lowering.loop_ir import loops
from einsmith.lowering.loop_ir.loops import Buffer, Lane, Store, load
from einsmith.lowering.nests import accumulate, ragged, siblings, storage, stores, vectors
from einsmith.lowering.nests.from_stage import Slice, fill
from einsmith.lowering.nests.nest import (
    block_sizes,
    flattened,
    in_blocks,
    operands,
    without_reduction,
)


def index(name, extent):
    return Var(name, const(extent))


def shown(*expressions):
    return Printer().listed(expressions)


# From a stage to a nest


@pytest.mark.parametrize(
    ("signature", "body", "statement"),
    [
        ("(a: f32[8, 16], b: f32[16, 4]) -> y", "y[i, j] = sum[k](a[i, k] * b[k, j])", "y[i * 4 + j] add= a[i * 16 + k] * b[j + k * 4]"),
        ("(x: f32[8]) -> y", "y[i < 8] = x[i - 1] ?? 0", "y[i] = x[i - 1 if i >= 1]"),
        ("(x: f32[8], ids: i64[8]) -> y: f32[4]", "y[ids[i]] += x[i]", "y[clamp(ids[i], 4)] scatter add= x[i]"),
    ],
    ids=["reduction", "guarded-load", "scatter"],
)  # fmt: skip
def test_reads_become_loads(signature, body, statement):
    (found,) = (line for line in text([nest(signature, body)]).splitlines() if "=" in line)
    assert found.strip() == statement


def test_a_tile_narrows_an_axis_and_its_loads_need_no_guard():
    tile = Slice(Var("tile", Param("tiles", I64, 8)) * 8, const(8))
    found = nest("(a: f32[64, 16]) -> y", "y[i] = sum[k](a[i, k])", lambda s: {s.axes[0]: tile})
    expected = """
        for i < 8 {
          for k < 16 {
            y[tile * 8 + i] add= a[tile * 128 + k + i * 16]
          }
        }"""
    assert_loops([found], expected)


def test_only_a_reduction_at_the_top_gives_reduced_axes():
    assert nest("(a: f32[4, 16]) -> y", "y[i] = exp(sum[k](a[i, k]))").reduced == ()


@pytest.mark.parametrize(("operator", "identity"), [("+=", "0"), ("max=", "-inf")])
def test_a_scatter_is_filled_with_its_identity(operator, identity):
    given = program("(x: f32[8], ids: i64[8]) -> y: f32[4]", f"y[ids[i]] {operator} x[i]")
    stage = given.body[-1]
    found = fill(stage, {0: Slice(const(2), const(2))}, storage.argument(stage.tensor, None))
    assert text([found]) == f"for i0 < 2 {{\n  y[i0 + 2] = {identity}\n}}"


# Splitting and fusing axes


@pytest.mark.parametrize(
    ("signature", "body", "kept", "reduced"),
    [
        ("(x: f32[3, 5]) -> y", "y[i, j] = x[i, j] * 2", [15], []),
        ("(x: f32[2, 3, 5]) -> y", "y[i] = sum[j, k](x[i, j, k])", [2], [15]),
        ("(x: f32[5, 3]) -> y", "y[i, j] = x[j, i]", [3, 5], []),
        ("(x: f32[3, 5], b: f32[5]) -> y", "y[i, j] = x[i, j] + b[j]", [3, 5], []),
    ],
    ids=["kept", "reduced", "not-a-transpose", "not-a-broadcast"],
)
def test_axes_fuse(signature, body, kept, reduced):
    found = flattened(nest(signature, body))
    assert [axis.extent.value for axis in found.kept] == kept
    assert [axis.extent.value for axis in found.reduced] == reduced


@pytest.mark.parametrize(
    ("extents", "limit", "multiple", "expected"),
    [
        ([256], 256, 1, [None]),
        ([300], 256, 1, [150]),
        ([300], 256, 16, [160]),
        ([100, 9], 256, 1, [25, None]),
        ([4, 1000], 256, 1, [1, 250]),
    ],
)
def test_blocks_are_even_and_keep_the_last_axes_whole(extents, limit, multiple, expected):
    axes = [index("k", extent) for extent in extents]
    sizes = block_sizes(axes, limit, multiple)
    assert [sizes.get(axis) for axis in axes] == expected


def test_the_first_block_of_a_reduction_overwrites():
    whole = nest("(x: f32[10]) -> y", "y[] = sum[k](x[k])")

    def body(block, _):
        return loops.loops(block.reduced, [result.store for result in block.results])

    expected = """
        for block < 3 {
          for k < minimum(-block * 4 + 10, 4) {
            y[0] add= x[block * 4 + k], overwrite if block < 1
          }
        }"""
    assert_loops(in_blocks(whole, {whole.reduced[0]: 4}, body), expected)


def test_a_reduction_of_one_term_is_a_store():
    whole = nest("(x: f32[10]) -> y", "y[] = max[k](x[k])")
    single, _ = whole.narrowed({whole.reduced[0]: (const(3), ONE)})
    assert_loops([without_reduction(single)], "y[0] = x[3]")


def test_operands_are_the_largest_reused_parts():
    body = "y[i, j] = max[k](exp(a[i, k]) + b[k, j] + c[i])"
    found = nest("(a: f32[4, 8], b: f32[8, 4], c: f32[4]) -> y", body)
    (i, j), term = found.kept, found.results[0].store.value
    (lhs,) = operands([term], found.reduced, [i], [j])
    (rhs,) = operands([term], found.reduced, [j], [i])
    assert (lhs.op, lhs.args[0].buffer.name, rhs.buffer.name) == ("exp", "a", "b")


# Loop bounds from guards


@pytest.mark.parametrize(
    ("guard", "expected"),
    [
        (lambda i, k: k <= i, "0, i + 1, true"),
        (lambda i, k: k >= i, "i, 32, true"),
        (lambda i, k: 2 * k <= i, "0, 32, k * 2 <= i"),
        (lambda i, k: i >= 4, "0, select(i >= 4, 32, 0), true"),
    ],
    ids=["stop", "start", "not-with-a-slope-of-2", "invariant"],
)
def test_conditions_become_bounds(guard, expected):
    i, k = index("i", 32), index("k", 32)
    assert shown(*ragged.bounds(guard(i, k), k, ())) == expected


def test_a_condition_on_an_inner_index_is_no_bound():
    i, k = index("i", 32), index("k", 32)
    assert shown(*ragged.bounds(k <= i, k, [i])) == "0, 32, k <= i"


def test_one_loop_covers_the_hull_of_its_guards_which_stay():
    i, k = index("i", 30), index("k", 32)
    guards = [k <= i, k <= i + 1]
    _, loop, left = ragged.narrowed(guards, [TRUE, TRUE], k, ())
    assert (shown(loop.extent), left) == ("i + 2", guards)


def test_the_overlap_of_guards_tests_none():
    i, k = index("i", 30), index("k", 32)
    guards = [k <= i, k <= i + 1]
    parts = [(shown(p.start, p.extent), p.guards) for p in ragged.split_at_overlap(guards, k)]
    assert parts == [("0, 0", guards), ("0, i + 1", [TRUE, TRUE]), ("i + 1, -i + 31", guards)]
    assert not ragged.split_at_overlap([k <= i, k <= i], k)


def test_a_guarded_store_bounds_its_loop():
    i, k = index("i", 32), index("k", 32)
    store = Store(Buffer("y", F32, const(1024)), i * 32 + k, const(1, F32), k <= i)
    expected = """
        for i < 32 {
          for k < i + 1 {
            y[i * 32 + k] = 1
          }
        }"""
    assert_loops(stores.nested([store], [i, k], [], list), expected)


# Accumulators


def scalar_reduction(given):
    term = accumulate.term(given.results[0], given, {}, TRUE)
    accumulator = accumulate.Accumulator(term.result, Lane(1), wide=False)
    steps = accumulate.reduction_loops(
        [term], given.reduced, [], lambda terms: [accumulate.step([(accumulator, terms[0].result)])]
    )
    return [accumulate.start([accumulator]), *steps, term.store(accumulator.lanes(), TRUE)]


@pytest.mark.parametrize(
    ("size", "reduction", "loop", "term"),
    [
        (32, "sum[k](where(k <= i, x[i, k], 0))", "k < i + 1", "x[i * 32 + k]"),
        (32, "sum[k in i..32](x[i, k])", "k < -i + 32", "x[i * 33 + k]"),
        (8, "sum[k](where(k <= i, x[i, k], 0))", "k < 8", "select(k <= i, x[i * 8 + k], 0)"),
        (3, "sum[k](x[i, k])", "k < 3 unrolled", "x[i * 3 + k]"),
    ],
    ids=["mask", "range", "short-keeps-its-mask", "unrolled"],
)  # fmt: skip
def test_a_reduction_loops_over_the_terms_that_count(size, reduction, loop, term):
    expected = f"""
        sum = 0
        for {loop} {{
          sum = {term} + sum
        }}
        y[i] = sum"""
    given = nest(f"(x: f32[{size}, {size}]) -> y", f"y[i] = {reduction}")
    assert_loops(scalar_reduction(given), expected)


def test_argmax_keeps_a_value_and_a_position():
    wins = "not(x[k] <= argmax) & (argmax == argmax)"
    expected = f"""
        argmax = -inf
        position = 2147483647
        for k < 32 {{
          argmax = select({wins}, x[k], argmax)
          position = select({wins}, i32(k), position)
        }}
        y[0] = select(position != 2147483647, position, 0)"""
    assert_loops(scalar_reduction(nest("(x: f32[32]) -> y", "y[] = argmax[k](x[k])")), expected)


@pytest.mark.parametrize(("reducer", "dtype"), [("sum", F64), ("max", F32)])
def test_only_a_sum_is_widened(reducer, dtype):
    (result,) = nest("(x: f32[32]) -> y", f"y[] = {reducer}[k](x[k])").results
    assert accumulate.Accumulator(result, Lane(4), wide=True).state[0].dtype is dtype


# Siblings


def test_siblings_share_their_loops():
    body = "s[i] = sum[k](x[i, k])\nq[i] = sum[k](x[i, k] * x[i, k])"
    expected = """
        for i < 4 {
          for k < 8 {
            s[i] add= x[i * 8 + k]
            q[i] add= x[i * 8 + k] * x[i * 8 + k]
          }
        }"""
    assert_loops(siblings.merge(nests("(x: f32[4, 8]) -> (s, q)", body)), expected)


@pytest.mark.parametrize(
    "body",
    [
        "s[i] = sum[k](x[i, k])\nq[i] = sum[k](x[i, k] - s[i])",
        "s[i] = sum[k](x[i, k])\nq[i] = sum[k](w[i, k])",
        "s[i] = sum[k](x[i, k])\nq[i] = sum[k < 4](x[i, k])",
        "s[i, j] = sum[k](x[i, k] * w[k, j])\nq[i, j] = sum[k](x[i, k] * w[j, k])",
    ],
    ids=["dependent", "no-common-load", "other-shape", "contractions"],
)
def test_nests_stay_apart(body):
    given = nests("(x: f32[8, 8], w: f32[8, 8]) -> (s, q)", body)
    assert siblings.merge(given) == given


@pytest.mark.parametrize(("read", "results"), [("x[i]", [2]), ("x[i] + b[i]", [1, 1])])
def test_a_nest_moves_past_a_block_unless_it_reads_its_result(read, results):
    body = f"a[i] = exp(x[i])\nb[i] = w[i] * 2\nc[i] = log({read})"
    a, b, c = nests("(x: f32[8], w: f32[8]) -> (a, b, c)", body)
    merged = siblings.merge([a, plain_loops(b), c])
    assert [len(item.results) for item in merged if not isinstance(item, list)] == results


# Storage


@pytest.mark.parametrize(
    ("lag", "reader", "size", "offset"),
    [
        (1, "y[i] = h[i, 99] * 2", 6, "i + (t % 2) * 3"),
        (2, "y[i] = h[i, 99] * 2", 12, "i + (t % 4) * 3"),
        (1, "y[i] = h[i, 95] * 2", 24, "i + (t % 8) * 3"),
        (1, "y[i] = sum[t](h[i, t])", 300, "i + t * 3"),
    ],
    ids=["ring", "power-of-two", "read-after-the-scan", "all-steps-are-read"],
)
def test_a_scan_keeps_the_steps_that_are_read(lag, reader, size, offset):
    scan = f"scan t < 100 {{ h[i, t] = (h[i, t - {lag}] ?? 0) + x[i, t] }}"
    given = program("(x: f32[3, 100]) -> y", f"{scan}\n{reader}")
    view = storage.Layouts(given).temporary(next(ir.stages(given.body)).tensor, {})
    assert view.buffer.size.value == size
    assert shown(view.offset([index("i", 3), index("t", 100)])) == offset


@pytest.mark.parametrize(("length", "pitch"), [(250, 250), (256, 272)])
def test_a_tile_has_its_own_rows_which_are_padded_if_they_would_alias(length, pitch):
    given = program(f"(x: f32[64, {length}]) -> y", "y[i, j] = exp(x[i, j])")
    view = storage.Layouts(given).temporary(given.outputs[0], {0: (const(16), 8)}, padding=64)
    assert view.buffer.size.value == 8 * pitch
    assert view.offset([const(17), const(5)]).value == pitch + 5


# Vectors


def copy_in_vectors(extent, count, padded=False):
    x, y, lane = Buffer("x", F32, extent, padded=padded), Buffer("y", F32, extent), Lane(4)
    i = Var("i", extent)
    store = Store(y, i, load(x, i))
    return vectors.sweep(
        extent, lane, count, lambda places: [stores.placed(store, {i: at}, m) for at, m in places]
    )


@pytest.mark.parametrize(
    ("extent", "padded", "tail"),
    [
        (8, False, ""),
        (10, False, "y[lane4 + 8 if lane4 < 2] = x[lane4 + 8 if lane4 < 2]"),
        (10, True, "y[lane4 + 8 if lane4 < 2] = x[lane4 + 8]"),
    ],
    ids=["none", "masked", "padded-buffer"],
)
def test_the_tail_of_a_vector_loop(extent, padded, tail):
    loop, *rest = copy_in_vectors(const(extent), 1, padded)
    assert text([loop]) == "for step < 2 {\n  y[lane4 + step * 4] = x[lane4 + step * 4]\n}"
    assert text(rest) == tail


def test_the_tail_of_an_unknown_extent_is_a_loop_of_single_vectors():
    main, tail = copy_in_vectors(Param("N", I64, 100, (1, 1000)), 2)
    assert [store.guard is TRUE for store in main.body] == [True, True]
    assert [store.guard is TRUE for store in tail.body] == [False]


def test_rows_past_the_end_repeat_the_last():
    seen = []
    vectors.row_groups(Param("N", I64, 100, (1, 1000)), 2, lambda rows: seen.extend(rows) or [])
    assert [shown(*row) for row in seen] == [
        "rows * 2, true",
        "minimum(rows * 2 + 1, N - 1), rows * 2 < N - 1",
    ]


def test_long_strides_go_outside():
    given = nest("(x: f32[4, 5, 6]) -> y", "y[k, j, i] = x[i, j, k]")
    assert [axis.name for axis in vectors.in_loop_order(given.kept, given.loads)] == ["i", "j", "k"]
