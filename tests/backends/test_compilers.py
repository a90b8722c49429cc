"""Equal kernels are compiled once, and the parts of a module on several threads and processes."""

import re
import signal
import subprocess
import sys
import threading
import time

import numpy as np
import pytest
from support import close, normal, op

import einsmith as es
from einsmith.backends.cpu import backend, codegen, compilers, jit, parts
from einsmith.backends.state import STATE

LAYERS = """
op layer(x: T[N], w: T[N, N]) -> y { y[i] = tanh(sum(w[i, k] * x[k])) }
op f(x: T[N], a: T[N, N], b: T[N, N], c: T[N, N], ids: i64[N]) -> y {
    h = layer(layer(layer(x, a), b), c)
    y[i] = h[ids[i]] * sum(h[k])
}"""
X, IDS = normal(24), np.arange(24)[::-1].copy()
WEIGHTS = [normal(24, 24, seed=n) for n in range(3)]


def check():
    f, h = es.compile(LAYERS).f, X
    for w in WEIGHTS:
        h = np.tanh(w @ h)
    close(f(X, *WEIGHTS, IDS), h[IDS] * h.sum())
    with pytest.raises(es.BoundsError):
        f(X, *WEIGHTS, IDS + 1)


@pytest.fixture
def workers(monkeypatch, tmp_path):
    """The processes that are started, now that each kernel is a part and any part is a backlog."""
    started, start = [], subprocess.Popen
    op("op f(x: T[]) -> y { y = x }")(1.0)  # The thread pool is compiled once in a process.
    monkeypatch.setenv("EINSMITH_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(parts, "_MIN_PART_BYTES", 1)
    monkeypatch.setattr(compilers, "_BACKLOG_BYTES", 0)
    monkeypatch.setattr(STATE, "chosen_threads", 2)
    monkeypatch.setattr(
        subprocess, "Popen", lambda *a, **k: started.append(start(*a, **k)) or started[-1]
    )
    interval = sys.getswitchinterval()
    yield started
    assert all(worker.returncode is not None for worker in started)
    assert not any(thread.name == "einsmith-compiler" for thread in threading.enumerate())
    assert sys.getswitchinterval() == interval


def test_equal_layers_share_a_kernel():
    """The first and the last layers may fuse with their neighbours, so it takes more."""
    deep = LAYERS.replace("layer(x, a)", "layer(layer(layer(layer(x, a), b), c), a)")
    text = es.compile(deep).f.lower(X, *WEIGHTS, IDS).text("llvm")
    called = re.findall(r'call void @"(kernel\d+)"', text)
    assert len(re.findall(r'define .*@"kernel', text)) == len(set(called)) < len(called)


def test_a_worker_compiles_parts_and_the_cache_keeps_them(workers, monkeypatch):
    answered, receive, compile = threading.Semaphore(0), codegen.receive, jit.object_code

    def counted(pipe):
        if (message := receive(pipe))[1:4] == b"ELF" or len(message) > 100:
            answered.release(100)
        return message

    def after_the_worker(text):
        assert answered.acquire(timeout=60)
        return compile(text)

    monkeypatch.setattr(codegen, "receive", counted)
    monkeypatch.setattr(jit, "object_code", after_the_worker)
    check()
    before = es.stats().compiles
    check()
    assert len(workers) == 1 and es.stats().compiles == before


@pytest.mark.parametrize(
    "script", ["", "import sys; sys.stdout.write('nonsense')", "import time; time.sleep(999)"]
)
def test_a_worker_that_fails_or_never_starts(workers, monkeypatch, script):
    monkeypatch.setattr(compilers, "_WORKER", script)
    check()


def test_a_worker_that_dies_with_a_part(workers, monkeypatch):
    died, compile = threading.Event(), jit.object_code
    monkeypatch.setattr(codegen, "send", lambda *_: (workers[0].kill(), died.set()))
    monkeypatch.setattr(jit, "object_code", lambda text: died.wait(60) and compile(text))
    check()


def test_no_thread_can_be_started(workers, monkeypatch):
    def refuse(self):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(threading.Thread, "start", refuse)
    check()


def test_ctrl_c_while_the_parts_compile(workers, monkeypatch, request):
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # Background jobs ignore it.
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))

    def interrupted(text):
        while not workers:
            time.sleep(0.01)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        monkeypatch.setattr(jit, "object_code", compile)
        return compile(text)

    compile = jit.object_code
    monkeypatch.setattr(jit, "object_code", interrupted)
    with pytest.raises(KeyboardInterrupt):
        check()
    check()


def test_the_backward_pass_is_lowered_once_and_only_ahead_of_a_sure_use(workers, monkeypatch):
    lowered, lower = [], backend.lower
    monkeypatch.setattr(backend, "lower", lambda job: lowered.append(job) or lower(job))
    _, pull = op("op f(x: T[N], w: T[N]) -> y { y[i] = x[i] * w[i] }").vjp(X, 2 * X)
    assert len(lowered) == 2
    close(pull(X)["w"], X * X)
    assert len(lowered) == 2
    close(pull(X, req={"x": "write", "w": "null"})["x"], 2 * X * X)
    op("op f(x: T[N]) -> (y, z) { y[i] = x[i] * x[i]\n z = x }").vjp(X)
    assert len(lowered) == 4
