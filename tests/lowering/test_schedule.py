"""A schedule prints and replays. An edit keeps the numbers right, or is refused."""

import pickle
from dataclasses import replace

import numpy as np
import pytest
from ir_support import program
from support import TARGET, TOUR, close, jobs, lower, normal, shaped

import einsmith as es
from einsmith.backends.cpu import backend
from einsmith.backends.cuda import emulator, launches
from einsmith.frontend.ir.job import Job
from einsmith.lowering import pipeline
from einsmith.lowering.loop_ir.printer import format_module
from einsmith.lowering.schedule.choices import (
    AxisSchedule,
    GroupSchedule,
    InnerLoop,
    NestSchedule,
    OuterLoop,
    Schedule,
    ScheduleError,
    distinct_names,
)
from einsmith.lowering.schedule.printer import format_schedule
from einsmith.lowering.schedule.tiling import Tiler
from einsmith.lowering.target import Gpu

GPU = Gpu(processors=4)
X = normal(37, 50, dtype=np.float32)
WIDE = X.astype(float)


def job(body, signature="(x: f32[37, 50]) -> y"):
    return Job(program(signature, body))


# Materialization moves a sum `s` into a stage named `s'`.
ROWS = job("s[i] = sum(x[i, k] * x[i, k])\ny[i, j] = x[i, j] / s[i]")
GRAM = job("y[m, n] = sum(x[m, k] * x[n, k])")
COLUMNS = job("y[j] = sum(x[i, j])")
EXPECTED = {
    ROWS: WIDE / (WIDE * WIDE).sum(1, keepdims=True),
    GRAM: WIDE @ WIDE.T,
    COLUMNS: WIDE.sum(0),
}


@pytest.fixture(autouse=True)
def on_the_usual_target(monkeypatch):
    host = replace(backend.host(), target=TARGET)
    monkeypatch.setattr(backend, "host", lambda: host)


def only_group(given, target=TARGET):
    (group,) = pipeline.schedule_of(given, target).groups
    return group


def with_axis(group, n, **changes):
    axes = [replace(axis, **changes) if m == n else axis for m, axis in enumerate(group.axes)]
    return replace(group, axes=tuple(axes))


def with_form(group, form):
    return replace(group, nests=(replace(group.nests[0], form=form),))


def check(given, *groups, gpu=False):
    """The schedule gives the right numbers. Returns its loops as text."""
    schedule, y = Schedule(groups), np.full(EXPECTED[given].shape, np.nan, "f")
    if gpu:
        executable = launches.Executable(emulator.build(given).default, given, schedule)
    else:
        executable = backend.build(given, schedule)
    executable(())((X, y))
    close(y, EXPECTED[given])
    return format_module(lower(given, GPU if gpu else TARGET, schedule))


def test_it_prints():
    tile = OuterLoop("n", "m", 8, 3, 4, True, unroll_factor=4)
    combiner = GroupSchedule(("y",), nests=(NestSchedule(("y",), InnerLoop("task", 4)),))
    axes = (
        AxisSchedule(("m", "i"), 16, None, "64"),
        AxisSchedule(("n", "n"), None, 1, "N"),
        AxisSchedule(("k", "k"), 8, 4, "99", is_reduction=True),
    )
    group = GroupSchedule(("p", "y"), axes, True, 64, (NestSchedule(("p",), tile),), (combiner,))
    assert format_schedule(Schedule((GroupSchedule(("assert",)), group))).splitlines() == [
        "serial group assert",
        "parallel group p, y {",
        "  blocks of 64 threads",
        "  m/i < 64: tiles of 16, a task each",
        "  n < N: whole",
        "  reduced k < 99: tiles of 8 in up to 4 tasks",
        "  nest p: outer-loop vectorized along n, 8 lanes, register tile 4 (m) x 3 vectors, packed, unrolled by 4",
        "}",
        "serial combiner of y {",
        "  nest y: inner-loop vectorized along task, 4 lanes",
        "}",
    ]


def test_names_are_made_distinct():
    assert distinct_names(["y", "y.1", "y", "x", "y"]) == ["y", "y.1", "y.2", "x", "y.3"]


@pytest.mark.parametrize("target", [TARGET, GPU], ids=["cpu", "gpu"])
@pytest.mark.parametrize(
    ("f", "inputs"),
    [
        (es.std.layer_norm, (shaped(4096, 768), shaped(768), shaped(768))),
        (es.std.batch_dot, (shaped(64, 512), shaped(512, 48))),
        (TOUR.embedding, (shaped(100, 16), shaped(8, 8, dtype=np.int64))),
    ],
    ids=["layer_norm", "product", "embedding"],
)
def test_a_replay_makes_no_search_and_gives_the_same_loops(f, inputs, target, monkeypatch):
    _, backward = jobs(f, *inputs)
    built = pipeline.run(pipeline.passes(backward, target), backward.program, until="build_loops")
    expected = format_module(lower(backward, target))
    schedule = pickle.loads(pickle.dumps(built.schedule))
    monkeypatch.delattr(Tiler, "best")
    assert format_module(lower(backward, target, schedule)) == expected


def test_another_tile_size_and_not_parallel(monkeypatch):
    group = replace(with_axis(only_group(ROWS), 0, tile=5, tasks=3), parallel=True)
    monkeypatch.delattr(Tiler, "best")
    text = check(ROWS, group)
    assert "parallel task < 3 {" in text and "private s': f32[5]" in text
    text = check(ROWS, replace(group, parallel=False))
    assert "parallel" not in text and "for tile < 8 {" in text


@pytest.mark.parametrize("changes", [{"threads": 128}, {"parallel": False}])
def test_another_block_on_a_gpu(changes):
    group = replace(with_axis(only_group(ROWS, GPU), 0, tile=5, tasks=None), threads=32)
    expected = "task < 8, thread < 128" if "threads" in changes else "parallel thread < 32"
    assert expected in check(ROWS, replace(group, **changes), gpu=True)


def test_other_groups():
    apart = [GroupSchedule(("s'",)), GroupSchedule(("y",), (AxisSchedule(("j",), 16),))]
    assert "shared s': f32[37]" in check(ROWS, *apart)


@pytest.mark.parametrize("gpu", [False, True])
def test_tasks_that_come_to_share_a_sum_get_a_combiner(gpu):
    group = with_axis(only_group(COLUMNS, GPU if gpu else TARGET), 1, tile=4, tasks=3)
    text = check(COLUMNS, replace(group, parallel=True, nests=None), gpu=gpu)
    assert "y.partial: f32[150]" in text


def test_each_kind_of_form_that_a_nest_offers():
    group = only_group(GRAM)
    kinds = {(type(f), getattr(f, "row", None)): f for f in group.nests[0].options}
    assert len({check(GRAM, with_form(group, form)) for form in kinds.values()}) == len(kinds) == 4


def test_a_register_tile_that_the_model_did_not_offer():
    group = only_group(GRAM)
    form = replace(group.nests[0].form, rows=2, vectors=1, unroll_factor=3)
    assert form not in group.nests[0].options
    assert "unrolled by 3" in check(GRAM, with_form(group, form))


def group(stages, *axes, **fields):
    shared = (AxisSchedule(tuple(axis.split()), 4) for axis in axes)
    return GroupSchedule(tuple(stages.split()), tuple(shared), **fields)


def nests(*forms, results=("y",)):
    return [group("y", nests=tuple(NestSchedule(results, form) for form in forms))]


SQUARE = "(x: f32[32, 32]) -> y"
SHIFTED = job("s[i] = sum(x[i, k])\ny[i < 32] = s[31 - i]", SQUARE)
TOTAL = job("s = sum(x[i, k])\ny[i, j] = x[i, j] / s", SQUARE)
SCAN = job("scan t < 32 { s[t] = sum(x[t, k] + (y[t - 1] ?? 0))\ny[t] = s[t] * 2 }", SQUARE)
RAGGED = job("y[i] = sum[k in 0..n[i]](x[k])", "(x: f32[32], n: i64[8]) -> y")
TILE = OuterLoop("n", "m", 8, 2, 4, True)
SHARED_SUM = replace(group("y"), axes=(AxisSchedule(("i",), 4, 3),), parallel=True)


@pytest.mark.parametrize(
    ("given", "groups", "reason"),
    [
        (ROWS, [group("s'")], "leaves out `y`"),
        (ROWS, [group("s'"), group("s' y")], "runs `s'` twice"),
        (ROWS, [group("y s'")], "`y` before `s'`, which it reads"),
        (ROWS, [group("s' z")], "no stage `z`"),
        (ROWS, [group(""), group("s' y")], "no stages"),
        (ROWS, [group("s' y", "i")], "one index for each stage"),
        (ROWS, [group("s' y", "i j")], "differ in extent"),
        (ROWS, [group("s' y", "i i", "i i")], "`s'` has no index `i`"),
        (ROWS, [group("s' y", "k j")], "`y` needs more than one tile of `s'` along `j`"),
        (ROWS, [group("s' y", threads=64)], "a CPU has no blocks"),
        (SHIFTED, [group("s' y", "i i")], "more than one tile"),
        (TOTAL, [group("s' y", "i i")], "more than one tile"),
        (SCAN, [group("s'"), group("y")], "those of a scan all together"),
        (SCAN, [group("s' y", "t t")], "no index `t` that can be tiled"),
        (RAGGED, [group("y"), group("assert")], "`y` before the assertion"),
        (RAGGED, [group("assert"), group("y", "k")], "no index `k` that can be tiled"),
        (COLUMNS, [with_axis(group("y", "j"), 0, tile=0)], "size of a tile must be a positive"),
        (COLUMNS, [with_axis(group("y", "j"), 0, tasks=1.5)], "number of tasks must be a positive"),
        (COLUMNS, [replace(SHARED_SUM, combiners=(group("y", "task"),))], "a combiner cannot"),
        (GRAM, nests(), "nest 0 must be that of `y`"),
        (GRAM, nests(TILE, results=("x",)), "nest 0 must be that of `y`"),
        (GRAM, nests(TILE, TILE), "it has 2 nests, and the kernel 1"),
        (GRAM, nests(InnerLoop("m", 8)), "can be: inner-loop vectorized along k"),
        (GRAM, nests(replace(TILE, width=3)), "cannot be"),
        (GRAM, nests(replace(TILE, rows=0)), "`rows` in the nest of `y` must be from 1 to 16"),
    ],
)
def test_a_misfit_is_refused(given, groups, reason):
    with pytest.raises(ScheduleError, match=reason):
        lower(given, TARGET, Schedule(tuple(groups)))


@pytest.mark.parametrize(
    ("given", "groups", "reason"),
    [
        (ROWS, [group("s' y")], "cannot have None threads"),
        (ROWS, [group("s' y", threads=48)], "cannot have 48 threads"),
        (GRAM, nests(TILE), "only a CPU's nests have forms"),
        (GRAM, [group("y", "m", parallel=True)], "lays out its own blocks"),
    ],
)
def test_a_misfit_for_a_gpu_is_refused(given, groups, reason):
    with pytest.raises(ScheduleError, match=reason):
        lower(given, GPU, Schedule(tuple(groups)))
