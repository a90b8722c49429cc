"""Memory-bound work on a GPU: the passes alone, and the loops that they lead to."""

import numpy as np
import pytest
from ir_support import assert_body, assert_equivalent, program, run
from support import TOUR, jobs, lower, shaped

import einsmith as es
from einsmith.backends.cuda.backend import TYPICAL
from einsmith.frontend.ir import rewrite
from einsmith.frontend.ir.dtypes import F32
from einsmith.frontend.ir.job import Job
from einsmith.frontend.ir.nodes import TRUE, Var, const
from einsmith.frontend.ir.printer import format_program
from einsmith.lowering.gpu import blockwise, rematerialize
from einsmith.lowering.gpu.thread_mapping import streaming_width
from einsmith.lowering.loop_ir import loops, traverse
from einsmith.lowering.loop_ir.loops import Buffer, Collective, For, Mode, Store, load
from einsmith.lowering.passes.inline import inline_cheap_stages
from einsmith.lowering.passes.materialize import materialize_reductions


@pytest.fixture
def at_any_size(monkeypatch):
    monkeypatch.setattr(rematerialize, "_MIN_BYTES", 0)
    monkeypatch.setattr(blockwise, "_MIN_POINTS", 0)
    for name in ("_MAX_ROW", "_MAX_COLUMN", "_ROW_BLOCK", "_COLUMN_BLOCK"):
        monkeypatch.setattr(blockwise, name, 4)


EXP = "e[i, j] = exp(x[i, j])\ns[i] = sum(e[i, k])\n"


def test_a_stream_is_recomputed_in_its_readers(at_any_size):
    before = program("(x: f32[3, 8]) -> y", EXP + "y[i, j] = e[i, j] / s[i]")
    after = rematerialize.rematerialize_streams(before)
    assert "e" not in [stage.tensor.name for stage in after.body]
    assert format_program(after).count("exp(x[") == 2
    assert_equivalent(before, after)


@pytest.mark.parametrize(
    "body",
    [
        EXP + "y[i, j, n < 9] = e[i, j] * s[i]",
        EXP + "y[i, n] = sum(e[i, k] * x[n, k]) * s[i]",
        EXP + "y[i, j] = e[i, j] * e[j, i] * s[i]",
        "e[i, j] = lgamma(x[i, j])\ns[i] = sum(e[i, k])\ny[i, j] = e[i, j] / s[i]",
        "e[i, j] = x[i, j] * x[j, i] * x[15 - i, j]\ns[i] = sum(e[i, k])\ny[i, j] = e[i, j] / s[i]",
    ],
    ids=["broadcast", "contraction", "two reads", "slow", "three operands"],
)
def test_other_stages_are_stored(at_any_size, body):
    before = program("(x: f32[16, 16]) -> y", body)
    assert "e" in [stage.tensor.name for stage in rematerialize.rematerialize_streams(before).body]


def normalized(signature, body):
    return inline_cheap_stages(materialize_reductions(program(signature, body)))


TOTAL = "top = max(x[j])\ny = sum(exp(x[j] - top))"


def test_exponentials_are_summed_in_blocks(at_any_size):
    assert_body(
        blockwise.reduce_in_blocks(normalized("(x: f32[12]) -> y", TOTAL)),
        """
        top'.block[block < 3]: f32 = max[j < 4](x[block * 4 + j])
        top'.block.1[block.1 < 3]: f32 = sum[j.1 < 4](exp(x[block.1 * 4 + j.1] - maximum(top'.block[block.1], -3.40282347e+38)))
        top'[]: f32 = max[block.2 < 3](top'.block[block.2])
        y'[]: f32 = sum[block.3 < 3](top'.block.1[block.3] * exp(maximum(top'.block[block.3], -3.40282347e+38) - top'[]))
        y[]: f32 = y'[]
        """,
    )


@pytest.mark.parametrize("length", [12, 13])
@pytest.mark.parametrize(
    "special", [{}, dict.fromkeys(range(5), -np.inf), {7: np.inf}, {7: np.nan}, {2: 3e4}], ids=str
)
def test_blocks_keep_masks_and_what_is_not_finite(at_any_size, length, special):
    x = np.linspace(-3, 3, length)
    x[list(special)] = list(special.values())
    for body in (TOTAL, "m = mean(x[j])\ny = sum((x[j] - m) ** 2)"):
        before = normalized(f"(x: f64[{length}]) -> y", body)
        after = blockwise.reduce_in_blocks(before)
        assert ".block" in format_program(after)
        np.testing.assert_allclose(run(after, x), run(before, x), rtol=1e-13)


@pytest.mark.parametrize(
    "body",
    [
        "m = minimum(mean(x[j]), 1)\ny = sum((x[j] - m) ** 2)",
        "m = mean(x[j])\ny = sum(abs(x[j] - m))",
        "top = max(x[j]) + 1\ny = sum(exp(x[j] - top))",
        "top = max(x[j])\ny = sum(exp((x[j] - top) * x[j]))",
    ],
    ids=["another centre", "another function", "another shift", "a scale that varies"],
)
def test_other_reductions_stay_whole(at_any_size, body):
    before = normalized("(x: f32[12]) -> y", body)
    assert blockwise.reduce_in_blocks(before) is before


@pytest.mark.parametrize(
    ("offset", "guard", "width"),
    [
        (lambda j: j, lambda j: j < 64, 4),
        (lambda j: j % 64, lambda j: TRUE, 4),
        (lambda j: j // 8, lambda j: TRUE, 4),
        (lambda j: j % 6, lambda j: TRUE, 2),
        (lambda j: j, lambda j: j < 63, 1),
        (lambda j: j + 1, lambda j: TRUE, 1),
    ],
)
def test_guards_and_remainders_that_keep_vectors_whole(offset, guard, width):
    j = Var("j", const(128))
    access = load(Buffer("x", F32, const(256)), offset(j), guard(j))
    assert streaming_width([access], j, TYPICAL) == width


def kernels(n, *arguments, **attributes):
    """Those of the forward pass, or with `n` of 1 those of the backward pass."""
    return lower(jobs(*arguments, **attributes)[n], TYPICAL).kernels


def loads_of(kernel, name):
    found = traverse.loads(*(e for s in traverse.statements(kernel.body) for e in s.expressions))
    return [x for x in found if x.buffer.name == name]


def elements_loaded(kernel, name):
    """By all threads, in a kernel that has no loop."""
    assert not any(isinstance(s, For) and not s.unrolled for s in traverse.statements(kernel.body))
    lanes = sum(loops.lane_of(x).width for x in loads_of(kernel, name))
    return lanes * rewrite.hint(kernel.task.extent * kernel.thread.extent)


def test_softmax_loads_each_element_once():
    for (kernel,) in (kernels(n, TOUR.softmax, shaped(8192, 1024)) for n in (0, 1)):
        assert elements_loaded(kernel, "x") == 8192 * 1024
        assert kernel.on_chip_bytes <= 256 and not kernel.private
        assert "x" in [buffer.name for buffer in kernel.loaded_early]


def test_the_gradients_of_a_scale_and_a_shift_stay_in_registers_and_share_a_combiner():
    main, combiner = kernels(1, es.std.layer_norm, shaped(8192, 768), shaped(768), shaped(768))
    (tiles,) = (s for s in main.body if isinstance(s, For) and traverse.written([s]))
    assert {b.name for b in traverse.written([tiles]) if b not in main.on_chip} == {"d_x"}
    assert {b.name for b in traverse.written(combiner.body) if b not in combiner.on_chip} == {
        "d_gamma",
        "d_beta",
    }


def test_the_statistics_of_a_batch_take_one_pass():
    channels = [shaped(16)] * 4
    forward = kernels(0, es.std.batch_norm, shaped(64, 16, 32, 32), *channels, wrt=["x"])
    assert [bool(loads_of(kernel, "x")) for kernel in forward] == [True, False, True]


def test_odd_rows_of_contiguous_tensors_move_in_vectors():
    (kernel,) = lower(
        Job(program("(x: f32[701, 603]) -> y", "y[i, j] = x[i, j] * 2")), TYPICAL
    ).kernels
    *whole, rest = (loops.lane_of(x) for x in loads_of(kernel, "x"))
    assert {lane.width for lane in whole} == {4} and rest is None


def test_a_block_clears_the_slice_that_it_scatters_to():
    (kernel,) = kernels(1, es.std.max_pool, shaped(16, 64, 32, 32), window=3, stride=2, pad=1)
    statements = list(traverse.statements(kernel.body))
    atomic = next(s for s in statements if isinstance(s, Store) and s.mode is Mode.ATOMIC)
    before = statements[: statements.index(atomic)]
    assert atomic.buffer in traverse.written(before)
    assert any(isinstance(s, Collective) and s.op == "barrier" for s in before)


def test_a_histogram_collects_in_shared_memory():
    given = program("(x: u8[1000000]) -> h: i32[256]", "h[x[n]] += 1")
    *_, kernel = lower(Job(given), TYPICAL).kernels
    assert kernel.on_chip_bytes == 1024 and len(traverse.written(kernel.body)) == 2
