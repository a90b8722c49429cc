import html
import io
import pickle
import sys
import threading

import numpy as np
import pytest
from support import normal, op

import einsmith as es
from einsmith._debug import explain
from einsmith._dispatch import progress
from einsmith.backends import PASS_HOOKS
from einsmith.backends.cpu.host import host

LAYER = """op f(x: T[B, K], w: T[N, K]) -> y {
    h[b, n] = sum(x[b, k] * w[n, k])
    a[b, n] = where(h[b, n] < 0, 0, h[b, n])  # <b>&
    y = std.softmax(a)
}"""


@pytest.fixture(autouse=True)
def briefly(monkeypatch):
    monkeypatch.setattr(explain, "_SECONDS", 0)
    monkeypatch.setattr(explain, "_EFFORT", 1 / 1024)


def f32(*shape):
    return normal(*shape, dtype=np.float32)


def kernels(source, *inputs, **attributes):
    return op(source).explain(*inputs, **attributes)._report.kernels


def flops(found):
    return sum(kernel.flops.reached * kernel.seconds for kernel in found)


def test_each_line_has_a_kernel_in_each_pass():
    found = kernels(LAYER, f32(64, 32), f32(48, 32), wrt=("x", "w"))
    lines = {(k.owner, line.number, line.is_derivative) for k in found for line in k.lines}
    for number in (2, 3, 4):
        assert {("forward", number, False), ("backward", number, True)} <= lines
    assert {number for _, number, _ in lines} == {2, 3, 4}
    (last,) = (k for k in found if "d_w" in dict(k.buffers["writes"]))
    assert 2 in [line.number for line in last.lines if line.is_derivative]


def test_the_work_is_that_of_the_call():
    (kernel,) = kernels(
        "op f(a: T[N], b: T[N]) -> y { y[i] = a[i] * b[i] + 1 }", f32(4096), f32(4096)
    )
    assert flops([kernel]) == pytest.approx(2 * 4096)
    assert kernel.traffic.reached * kernel.seconds == pytest.approx(3 * 4 * 4096)
    assert kernel.buffers["writes"] == [("y", 4 * 4096)]
    assert kernel.lanes == host().target.vector_bytes // 4 and not kernel.findings["not vectorised"]
    product = "op f(a: T[M, K], b: T[K, N]) -> c { c[m, n] = sum(a[m, k] * b[k, n]) }"
    assert flops(kernels(product, f32(96, 128), f32(128, 192))) == pytest.approx(
        2 * 96 * 128 * 192, 0.1
    )


def test_narrow_numbers_count_in_full_where_they_are_read_as_words():
    product = "op f(a: i8[M, K], b: i8[N, K]) -> c: i32[M, N] { c[m, n] = sum(a[m, k] * b[n, k]) }"
    a = np.ones((64, 96), np.int8)
    reads = dict(read for k in kernels(product, a, a) for read in k.buffers["reads"])
    assert reads["a"] == reads["b"] == a.nbytes


def test_a_statement_is_quoted_whole_and_safely():
    source = 'op f(x: T[N]; s = "") -> y {\r\n y[i] = where(  # \x1b[1m\r\n s == "\x1b[0m",\r\n 1, x[i])\r\n}'
    text = op(source).explain(f32(4))
    assert '<source>:2  y[i] = where(s == "␛[0m", 1, x[i])\n' in text and "\x1b" not in text


def test_steps_and_rows_that_are_skipped_do_not_count():
    halves = "op f(a: T[]) -> y { scan t < 1000000 { x[t] = (x[t - 1] ?? a) * 0.5\n stop if x[t] < 1.5 }\n y = x[999999] }"
    short, long = (flops(kernels(halves, np.float32(2**steps))) for steps in (10, 30))
    assert 10 <= short < 50 and long == pytest.approx(3 * short)
    lookup = "op f(table: T[V, D], ids: i64[N]) -> y { y[i, d] = table[ids[i], d] }"
    reads = dict(
        read for k in kernels(lookup, f32(1000, 64), np.arange(4)) for read in k.buffers["reads"]
    )
    assert reads["table"] == 4 * 64 * 4


@pytest.mark.parametrize(
    ("source", "shapes", "kind", "reason"),
    [
        (
            "op f(x: T[L]) -> h { scan t < L { h[t] = tanh((h[t - 1] ?? 0) + x[t]) } }",
            [(999,)],
            "not vectorised",
            "`h` has one element in each step",
        ),
        (
            "op f(x: T[N]) -> y { y[i < N] = x[i * i % N] }",
            [(4999,)],
            "not vectorised",
            "loads `x` one lane at a time",
        ),
        ("op f(x: T[N]) -> y { y[i] = lgamma(x[i]) }", [(999,)], "not vectorised", "`lgamma`"),
        (
            "op f(x: T[N]) -> y { y[r < N] = min[j](x[j], r) }",
            [(999,)],
            "not parallel",
            "orders one row",
        ),
        (
            "op f(x: T[L, H], u: T[H, H]) -> h { scan t < L { h[t, j] = sum((h[t - 1, k] ?? 0) * u[k, j]) + x[t, j] } }",
            [(9, 32), (32, 32)],
            "not parallel",
            "other elements of `h` along `k`",
        ),
        (
            "op f(x: T[N]) -> y { y[i] = x[i] + 1 }",
            [(99,)],
            "not parallel",
            "starting threads would cost more",
        ),
    ],
)
def test_it_says_what_holds_a_kernel_back(source, shapes, kind, reason):
    if kind == "not parallel" and min(es.get_num_threads(), host().target.threads) == 1:
        pytest.skip("there is one thread")
    text = op(source).explain(*(f32(*shape) for shape in shapes))
    assert any(kind in line and reason in line for line in text.splitlines()), text


def test_it_is_text_and_in_a_notebook_a_table():
    f = op("## Scales <i>rows</i>.\n" + LAYER)
    text = f.explain(f32(8, 4), f32(8, 4))
    assert isinstance(text, str) and repr(text) == text == pickle.loads(pickle.dumps(text))
    assert all(word in text for word in ("GFLOP/s of", "GB/s of", "lanes", "threads", "n] < 0"))
    table, source = text._repr_html_(), f._repr_html_()
    assert table.count("<tr>") == 1 + len(text._report.kernels) and "width:" in table
    assert html.escape("n] < 0") in table and html.escape("# <b>&") in source
    assert "<i>" not in source and "Scales" in source and "<span style=" in source


def test_derived_ops_and_varying_sizes():
    f = op(LAYER)
    assert "the derivative of  h[b, n]" in f.grad("w").explain(f32(8, 4), f32(8, 4), f32(8, 8))
    assert "f.vmap takes" in f.vmap((0, None)).explain(f32(2, 8, 4), f32(8, 4))
    assert "x2 (" in es.std.concat.explain([f32(4)] * 3)
    f(f32(20, 4), f32(8, 4))
    assert "x.size0 at run time" in f.explain(f32(30, 4), f32(8, 4))
    assert "0 kernels" in f.explain(f32(0, 4), f32(8, 4))


@pytest.mark.parametrize("backend", ["reference", "cuda-sim"])
def test_other_backends_are_refused(backend):
    with pytest.raises(es.BackendError, match=f"runs on {backend}"):
        op(LAYER).on(backend).explain(f32(8, 4), f32(8, 4))


class Stream(io.StringIO):
    def __init__(self, is_terminal):
        super().__init__()
        self.isatty, self.written = lambda: is_terminal, threading.Event()

    def flush(self):
        self.written.set()


@pytest.mark.parametrize(
    ("is_terminal", "patience", "shows"), [(True, 0, True), (False, 0, False), (True, 600, False)]
)
def test_a_long_compile_shows_progress_on_a_terminal(is_terminal, patience, shows, monkeypatch):
    f, x = op(f"op slow(x: T[]) -> y {{ y = x + {patience + is_terminal} }}"), np.float32(1)
    f.lower(x)
    monkeypatch.setattr(sys, "stderr", stream := Stream(is_terminal))
    monkeypatch.setattr(progress, "_PATIENCE", patience)
    hooks, threads = list(PASS_HOOKS), threading.active_count()
    PASS_HOOKS.append(lambda *_: shows and stream.written.wait(60))
    try:
        f(x)
    finally:
        del PASS_HOOKS[len(hooks)]
    assert (PASS_HOOKS, threading.active_count()) == (hooks, threads)
    if shows:
        _, first, *_, erased, after = stream.getvalue().split("\r")
        assert first.startswith("einsmith: compiling slow, ") and erased.isspace() and not after
    else:
        assert not stream.getvalue()
