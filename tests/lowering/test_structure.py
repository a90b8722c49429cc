"""The loops and buffers that the scheduler chooses, which is what speed and memory come from."""

import dataclasses
import math
import re

import numpy as np
import pytest
from support import TARGET, TOUR, jobs, kernel, lower, op, passes, shaped

import einsmith as es
from einsmith.backends.cpu import codegen
from einsmith.backends.cpu.host import host
from einsmith.backends.cpu.module import LlvmModule
from einsmith.frontend.ir import rewrite
from einsmith.lowering.loop_ir import loops, traverse
from einsmith.lowering.loop_ir.loops import Assign, For, If, Load, Store, lane_of


def executed(body, around=()):
    """Each store and assignment, with the indices of the loops around it."""
    for statement in body:
        if isinstance(statement, For | If):
            yield from executed(
                statement.body, (*around, statement.index) if isinstance(statement, For) else around
            )
        else:
            yield statement, around


def accesses(module, name=None):
    """About how many elements the module loads and stores, in all buffers or in one."""
    total = 0
    for each in module.kernels:
        for statement, around in executed(each.body, (each.task,)):
            nodes = [e for e in rewrite.walk(*statement.expressions) if isinstance(e, Load)]
            for access in [*nodes, *[statement] * isinstance(statement, Store)]:
                lane = lane_of(access.offset)
                times = math.prod(rewrite.hint(index.extent) for index in around)
                total += times * (lane.width if lane else 1) * (name in (None, access.buffer.name))
    return total


def temporary_bytes(module):
    return rewrite.hint(module.shared_bytes + 2 * module.private_bytes)


def all_bytes(module):
    return temporary_bytes(module) + sum(
        rewrite.hint(b.size) * b.dtype.size for b in module.arguments
    )


def kernels_that_touch(module, name):
    return [
        kernel
        for kernel in module.kernels
        if name in [b.name for b in traverse.buffers(kernel.body)]
    ]


def test_tasks_share_the_reduction_with_the_smaller_partial_results():
    f = op("op f(x: T[N, D], w: T[V, D]) -> y { y[n] = logsumexp[v](sum[c](x[n, c] * w[v, c])) }")
    x, w = shaped(4096, 256), shaped(64000, 256)
    assert temporary_bytes(passes(f, x, w)[1]) < w.nbytes


def test_batch_norm_goes_backward_in_two_passes():
    x = shaped(32, 64, 56, 56)
    forward, backward = passes(es.std.batch_norm, x, *[shaped(64)] * 4, wrt=("x", "gamma", "beta"))
    assert accesses(backward, "x") == accesses(backward, "d_y") == 2 * x.size
    assert len(kernels_that_touch(forward, "x")) == len(kernels_that_touch(backward, "x")) == 1
    assert temporary_bytes(forward) + temporary_bytes(backward) < x.nbytes / 1000


@pytest.mark.parametrize(
    ("f", "others"), [(es.std.softmax, 0), (TOUR.softmax, 0), (es.std.layer_norm, 2)]
)
def test_rows_are_normalised_in_one_parallel_pass(f, others):
    x = shaped(4096, 768)
    for lowered in passes(f, x, *[shaped(768)] * others):
        (only,) = kernels_that_touch(lowered, "x")
        assert rewrite.hint(only.task.extent) >= 2
        assert temporary_bytes(lowered) < x.nbytes / 20


def test_attention_never_holds_all_its_scores():
    q = shaped(2, 12, 512, 64)
    for lowered in passes(TOUR.causal_attention, q, q, q):
        assert all_bytes(lowered) < 9 * q.nbytes + 24 * 512 * 512


@pytest.mark.parametrize(
    ("f", "inputs", "least"),
    [
        (es.std.batch_dot, (shaped(512, 512), shaped(512, 512)), 12),
        (TOUR.max_plus, (shaped(256, 256), shaped(256, 256)), 8),
        (TOUR.conv, (shaped(8, 64, 34, 34), shaped(64, 64, 3, 3)), 12),
    ],
)
def test_contractions_get_a_packed_register_tile(f, inputs, least):
    *_, only = kernel(f, *inputs).kernels
    updates = [
        s
        for s, _ in executed(only.body)
        if isinstance(s, Assign) and any(e.reads_memory for e in s.expressions)
    ]
    tile = max((s for s in updates if not s.transposed), key=lambda s: len(s.values))
    assert len(tile.values) >= least and all(lane_of(local).width == 8 for local in tile.values)
    assert "panels" in [buffer.name for buffer in only.private]


def test_a_short_step_of_a_register_tile_is_unrolled():
    lowered = kernel(es.std.batch_dot, shaped(48, 512), shaped(512, 48))
    assembly = codegen.assembly(LlvmModule(lowered, host()).text, host())
    assert max(s.unroll_factor for s in found_in(lowered, For)) == 4
    assert len(re.findall("fmadd|fmla|mulps", assembly)) >= 4 * 12


def test_small_work_stays_on_the_calling_thread():
    assert [
        rewrite.hint(each.task.extent) for each in kernel(es.std.softmax, shaped(8, 100)).kernels
    ] == [1]


def test_a_gradient_that_is_not_asked_for_is_not_computed():
    a = shaped(256, 256)
    assert accesses(passes(es.std.batch_dot, a, a, wrt="a")[1], "a") == 0


def test_max_keeps_its_argmax_in_the_narrowest_type():
    forward, _ = passes(es.std.max_pool, shaped(8, 16, 64, 64), window=3, stride=2)
    assert [buffer.dtype.name for buffer in forward.arguments] == ["f32", "f32", "u8"]


def test_a_long_scan_keeps_only_its_window():
    f = op("""
        op last(x: T[B], u: T[B, B]; steps: int) -> y {
            scan t < steps { h[t, j] = tanh(x[j] + sum((h[t - 1, k] ?? 0) * u[k, j])) }
            y[j] = h[steps - 1, j]
        }""")
    sizes = [
        temporary_bytes(kernel(f, shaped(64), shaped(64, 64), steps=n))
        for n in (1000, 100_000, 10**7)
    ]
    assert sizes[0] == sizes[1] == sizes[2] < 2048
    x = np.float32([0.5, -0.25])
    np.testing.assert_allclose(f(x, np.zeros((2, 2), "f"), steps=100_000), np.tanh(x), 1e-6)


def test_a_large_cheap_history_is_recomputed_one_slice_at_a_time():
    x, b = shaped(4, 256, 256), shaped(4, 256, 16)
    history = x.nbytes * 16
    for lowered in passes(TOUR.selective_scan, x, x, shaped(256, 16), b, b):
        assert all_bytes(lowered) < history * 0.6
        (only,) = kernels_that_touch(lowered, "dt")
        assert rewrite.hint(only.task.extent) >= 2


def test_the_gradient_of_a_scan_runs_in_reverse():
    f = op("op f(x: T[L, B]) -> y { scan t < L { y[t, b] = x[t, b] * (y[t - 1, b] ?? 1) } }")
    for lowered, reverse in zip(passes(f, shaped(100, 64)), (False, True)):
        found = [
            s
            for each in lowered.kernels
            for s in traverse.statements(each.body)
            if isinstance(s, For)
        ]
        assert [s.reverse for s in found if s.index.name == "t"] == [reverse]


def test_ragged_loops_skip_what_is_outside_their_bounds():
    ids = shaped(1001, dtype=np.int64), shaped(9000, dtype=np.int64)
    for lowered in passes(TOUR.csr_matmul, *ids, shaped(9000), shaped(500, 64)):
        found = [
            s
            for each in lowered.kernels
            for s in traverse.statements(each.body)
            if isinstance(s, For)
        ]
        assert {s.index.extent.reads_memory for s in found if s.index.name == "p"} == {True}
    triangle = kernel(
        op("op f(x: T[N, N]) -> y { y[i] = sum[j in 0..i](x[i, j]) }"), shaped(999, 999)
    )
    found = [
        s for each in triangle.kernels for s in traverse.statements(each.body) if isinstance(s, For)
    ]
    assert found[-1].index.extent.free


GROWING = {
    "scan": (
        "op f(x: T[L, B]) -> y { scan t < L { y[t, b] = tanh(x[t, b] + y[t - 1, b] ?? 0) } }",
        lambda n: (shaped(n, 64),),
    ),
    "gather": (
        "op f(x: T[V, D], ids: I[N]) -> y { y[i, d] = x[ids[i], d] }",
        lambda n: (shaped(n, 64), shaped(n, dtype=np.int64)),
    ),
    "strided convolution": (
        "op f(x: T[C, S], w: T[K, C, R]) -> y { y[k, o < (S - R) // 3 + 1] = sum(x[c, 3 * o + r] * w[k, c, r]) }",
        lambda n: (shaped(32, 3 * n), shaped(32, 32, 6)),
    ),
    "max": ("op f(x: T[M, N]) -> y { y[m] = max(x[m, n]) }", lambda n: (shaped(64, n),)),
    "prod": ("op f(x: T[M, N]) -> y { y[m] = prod(x[m, n]) }", lambda n: (shaped(64, n),)),
}


@pytest.mark.parametrize("name", GROWING)
def test_a_gradient_grows_as_its_forward_pass_does(name):
    source, inputs = GROWING[name]
    ratios = []
    for size in (2000, 20_000):
        plain, both = kernel(op(source), *inputs(size)), passes(op(source), *inputs(size))
        ratios.append(
            [sum(map(measure, both)) / measure(plain) for measure in (accesses, all_bytes)]
        )
    assert np.all(np.array(ratios[1]) < 1.25 * np.array(ratios[0]))
    assert np.max(ratios) < 12


def found_in(lowered, kind):
    return [
        s for each in lowered.kernels for s in traverse.statements(each.body) if isinstance(s, kind)
    ]


@pytest.mark.parametrize("f", [TOUR.causal_attention, es.std.attention])
def test_every_product_of_causal_attention_skips_the_dead_half(f):
    q, causal = shaped(2, 512, 64), {"is_causal": True} if f is es.std.attention else {}
    for lowered in passes(f, q, q, q, **causal):
        products = [
            loop
            for loop in found_in(lowered, For)
            if isinstance(loop.body[0], Assign) and len(loop.body[0].values) >= 8
            if any(x.buffer.name == "panels" for x in traverse.loads(*loop.body[0].expressions))
        ]
        assert products and all(loop.index.extent.free for loop in products)


@pytest.mark.full
def test_pairs_of_many_points_are_never_all_held():
    x = shaped(100_000, 3)
    for length in (8192, 32768):
        for lowered in passes(TOUR.causal_attention, *[shaped(1, length, 64)] * 3):
            assert all_bytes(lowered) < length * 4096 * 4
    for lowered in passes(TOUR.gaussian_sum, x, x, shaped(100_000)):
        assert all_bytes(lowered) < 32 << 20


def test_a_scan_packs_its_weights_once():
    f = op(
        "op f(x: T[L, B, H], u: T[H, H]) -> h { scan t < L { h[t, b, j] = x[t, b, j] + sum((h[t - 1, b, k] ?? 0) * u[j, k]) } }"
    )
    (only,) = kernel(f, shaped(64, 26, 288), shaped(288, 288)).kernels
    packs = [
        s
        for s, around in executed(only.body)
        if isinstance(s, Store)
        and s.buffer.name == "panels"
        and "t" not in [i.name for i in around]
    ]
    assert packs


def test_attention_packs_its_keys_once_for_all_queries_and_never_its_scores():
    q = shaped(8, 512, 64)
    lowered, _ = passes(TOUR.causal_attention, q, q, q)
    (only,) = lowered.kernels
    guarded = [s for s in found_in(lowered, If) if s.condition.free and not s.otherwise]
    assert [b.name for s in guarded for b in traverse.written(s.body)] == ["panels"] * 2
    assert "rows" not in [buffer.name for buffer in only.private]


def test_the_gradient_of_a_strided_convolution_lays_out_its_weights_once_and_pads_no_tap():
    w = shaped(64, 32, 3, 3)
    _, lowered = passes(es.std.conv, shaped(8, 32, 56, 56), w, pad=1, stride=2, wrt="x")
    assert accesses(lowered, "w") < 2 * w.size
    tiles = [
        around
        for s in lowered.kernels
        for a, around in executed(s.body)
        if isinstance(a, Assign) and len(a.values) > 8
    ]
    assert any(i.name == "phase" for index in max(tiles, key=len) for i in index.extent.free)


def test_a_function_of_a_scalar_is_called_outside_the_loop():
    f = op("op f(x: T[N], t: T[]) -> y { y[i] = x[i] * 0.9 ** t }")
    text = str(codegen.optimized(f.lower(shaped(999), shaped()).text("llvm"), host()))
    (block,) = [block for block in text.split("\n\n") if re.search("call .*@pow", block)]
    assert " phi " not in block


def test_the_pieces_of_a_row_are_written_together():
    (only,) = kernel(es.std.concat, shaped(100, 64), shaped(100, 32), axis=1).kernels
    assert len({around[0] for _, around in executed(only.body)}) == 1


def test_a_concatenation_needs_no_masks():
    lowered = kernel(es.std.concat, shaped(100, 64), shaped(100, 32), axis=1)
    assert {type(store.value) for store in found_in(lowered, Store)} <= {Load, loops.Local}
    loaded = traverse.loads(*(e for s in found_in(lowered, Store | Assign) for e in s.expressions))
    assert loaded and not any(x.guard.free for x in loaded)


def test_large_rows_are_prefetched_and_their_results_streamed():
    target = dataclasses.replace(TARGET, streams=True)
    for rows, wanted in ((8192, {"x"}), (64, set())):
        lowered = lower(jobs(es.std.softmax, shaped(rows, 1024))[0], target)
        assert {s.buffer.name for s in found_in(lowered, loops.Prefetch)} == wanted
        assert any(s.streams for s in found_in(lowered, Store)) == bool(wanted)


def test_a_register_tile_prefetches_packed_rows_but_not_panels():
    rows = kernel(TOUR.conv, shaped(1, 64, 10, 10), shaped(64, 64, 3, 3), pad=1)
    panels = kernel(es.std.batch_dot, shaped(256, 256), shaped(256, 256))
    assert {s.buffer.name for s in found_in(rows, loops.Prefetch)} == {"rows"}
    assert not found_in(panels, loops.Prefetch)


def test_the_rows_that_ids_name_are_prefetched_from_a_large_table():
    ids = shaped(64, 256, dtype=np.int64)
    for rows, wanted in ((30_000, [{"table"}, {"d_table"}]), (100, [set(), set()])):
        found = [
            found_in(k, loops.Prefetch) for k in passes(TOUR.embedding, shaped(rows, 256), ids)
        ]
        assert [{s.buffer.name for s in own if s.offset.reads_memory} for own in found] == wanted
        nodes = rewrite.walk(*(s.offset for own in found for s in own))
        assert "clamp" not in [getattr(e, "op", None) for e in nodes]


def test_work_is_divided_for_many_threads():
    target = dataclasses.replace(TARGET, threads=64)
    for job in jobs(es.std.layer_norm, shaped(4096, 768), shaped(768), shaped(768)):
        (only,) = kernels_that_touch(lower(job, target), "x")
        assert rewrite.hint(only.task.extent) >= 64


def test_a_slow_function_is_saved_only_while_it_is_small():
    f = op("op f(x: T[N], w: T[N]) -> y { y[n] = exp(x[n]) * w[n] }")
    saved = [len(jobs(f, shaped(n), shaped(n))[0].program.outputs) - 1 for n in (1000, 100_000)]
    assert saved == [1, 0]
