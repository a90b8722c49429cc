"""Where kernels poll for signals, and that the polls change no result."""

import re
from dataclasses import replace

import numpy as np
import pytest
from loop_support import buffer, module_of
from support import TARGET, afresh, integers, job_of, lower, normal, op, same, shaped

import einsmith as es
from einsmith._dispatch import plan
from einsmith.backends.cpu import backend, codegen, polls
from einsmith.backends.cpu.host import host
from einsmith.backends.cpu.module import LlvmModule
from einsmith.backends.cpu.polls import Polls
from einsmith.backends.cpu.watch import BUDGET
from einsmith.frontend.ir import rewrite
from einsmith.frontend.ir.dtypes import I64
from einsmith.frontend.ir.nodes import ZERO, Param, Var
from einsmith.lowering.loop_ir import traverse
from einsmith.lowering.loop_ir.loops import For, Matrix, Store, load
from einsmith.lowering.target import DotProducts

X, LENGTHS = buffer("x"), buffer("lengths", I64)
STEP = Store(X, ZERO, load(X, ZERO) * 0.5)
AMX = replace(TARGET, vector_bytes=64, registers=32, dot_products=DotProducts.AMX)
MATMUL = "op f(a: A[M, K], b: B[K, N]) -> y { y[m, n] = sum(i32(a[m, k]) * i32(b[k, n])) }"


def nest(*extents):
    """Loops around `STEP`, from the outermost in."""
    found = [STEP]
    for extent in reversed(extents):
        found.insert(0, For(Var("i", extent + ZERO), (found[0],)))
    return found[:-1]


def test_a_short_nest_is_left_alone():
    outer, _ = nest(100, 100)
    assert not Polls([outer]).meters
    text = LlvmModule(module_of(outer), host()).text
    assert text.count('call i1 @"einsmith_poll"') == 1, "only the task's own"


def test_of_a_long_nest_only_the_loop_that_passes_the_budget_is_cut():
    outer, middle, inner = nest(1000, 10_000, 1000)
    meters = Polls([outer]).meters
    assert inner not in meters and meters[outer].strip == 1
    assert BUDGET / 2 < meters[middle].strip * meters[middle].work.value <= BUDGET


def test_the_work_of_a_generic_loop_follows_its_size_and_not_its_bound():
    size = Param("n", I64, 32, (2, 100_000))
    found = Polls(nest(size)[:1])
    small, large = (rewrite.evaluate(found.work, {size: n}) for n in (10, 100_000))
    assert not found.meters and small < 100 and large > 100_000


def test_a_loop_that_data_limits_keeps_a_plain_version():
    outer, inner = nest(1000, load(LENGTHS, ZERO))
    meters = Polls([outer]).meters
    assert meters[outer].strip == 1 and meters[inner].strip > 1000
    assert meters[inner].is_short is (inner.index.extent <= meters[inner].strip)


def test_a_loop_in_strips_gains_no_instruction():
    x, i = buffer("x", size=2_000_000_000), Var("i", ZERO + 2_000_000_000)
    lowered = module_of(For(i, (Store(x, i, load(x, i) * 0.5),)))

    def shortest_loop(watched):
        assembly = codegen.assembly(LlvmModule(lowered, host(), watched=watched).text, host())
        assert ("einsmith_poll" in assembly) == watched
        found = re.findall(r"^(\.?LBB\w+):\n((?:\t.*\n)*?\t.*\s\1\n)", assembly, re.M)
        return min((body for _, body in found), key=len)

    plain, polled = shortest_loop(False), shortest_loop(True)
    assert polled.count("\n") <= plain.count("\n") and "call" not in polled


def test_no_poll_falls_where_matrix_registers_hold_sums(monkeypatch):
    monkeypatch.setattr(polls, "BUDGET", 1)
    monkeypatch.setattr(polls, "_NEGLIGIBLE", 0)
    a, b = shaped(512, 4096, dtype=np.uint8), shaped(4096, 512, dtype=np.int8)
    kernels = lower(job_of(op(MATMUL), a, b), AMX).kernels
    (product,) = (
        k for k in kernels if any(isinstance(s, Matrix) for s in traverse.statements(k.body))
    )
    polled = {loop: m for loop, m in Polls(product.body).meters.items() if m.strip}

    def direct(loop):
        return {s.op for s in loop.body if isinstance(s, Matrix)}

    around = [s for s in traverse.statements(product.body) if isinstance(s, For)]
    (sums,) = (loop for loop in around if "multiply" in direct(loop))
    (tile,) = (loop for loop in around if "zero" in direct(loop))
    assert sums not in polled and polled[tile].holds_matrices


@pytest.fixture(params=[7, 300])
def tiny_budget(request, monkeypatch):
    """Cuts almost every loop into strips, and gives an op that is compiled so."""
    monkeypatch.setattr(polls, "BUDGET", request.param)
    monkeypatch.setattr(polls, "_NEGLIGIBLE", 0)
    monkeypatch.setattr(plan, "stored", lambda definition, variant, key, make: make())
    return lambda source: afresh(op(source) if isinstance(source, str) else source, "cpu")


CASES = {
    "sort": (es.std.sort, normal(3, 700)),
    "ragged": (
        "op f(x: T[N], n: I[M]) -> y { y[i] = sum[k in 0..n[i]](x[k]) }",
        normal(900),
        integers(900, 40),
    ),
    "first": ("op f(x: T[M, N]) -> y { y[i] = first(x[i, k] > 2.5) }", normal(9, 500)),
    "reversed": (
        "op f(x: T[N]) -> h { scan t < N reversed { h[t] = sin(h[t + 1] ?? 0) + x[t] } }",
        normal(301),
    ),
    "stop": (
        "op f(x: T[]) -> y { scan t < 1000 { h[t] = abs(h[t - 1] ?? x) + 1\n"
        "stop if h[t] > 123 }\ny = h[999] }",
        normal(),
    ),
}


@pytest.mark.sampled(2)
@pytest.mark.parametrize("name", CASES)
def test_strips_change_no_result(tiny_budget, name):
    source, *inputs = CASES[name]
    f = tiny_budget(source)
    np.testing.assert_allclose(f(*inputs), f.on("reference")(*inputs), 1e-12, 1e-12)


@pytest.mark.parametrize("tiny_budget", [300], indirect=True)
def test_a_poll_gives_up_the_matrix_registers_and_takes_them_again(tiny_budget, monkeypatch):
    """The model of AMX traps on an instruction that comes without a configuration."""
    machine = replace(host(), target=AMX)
    monkeypatch.setattr(backend, "host", lambda: machine)
    a, b = integers(255, 96, 256).astype(np.uint8), integers(127, 256, 96).astype(np.int8)
    kernels = lower(job_of(op(MATMUL), a, b), AMX).kernels
    assert any(m.holds_matrices for k in kernels for m in Polls(k.body).meters.values())
    same(tiny_budget(MATMUL)(a, b), a.astype(np.int32) @ b.astype(np.int32))
