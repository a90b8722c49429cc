"""Threads, processes and processors."""

import contextlib
import itertools
import multiprocessing
import os
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from llvmlite import binding
from run_einsmith import find
from support import close, integers, jobs, normal, op, python, same
from workloads import STANDARD

import einsmith as es
from einsmith._dispatch.plan import Plan
from einsmith.backends.cpu import jit, runtime
from einsmith.backends.cpu.host import host
from einsmith.backends.cpu.module import LlvmModule
from einsmith.backends.state import quotas
from einsmith.dsl import grammar
from einsmith.lowering.pipeline import lower
from einsmith.lowering.target import Cpu, Machine


def work(_=None):
    x = normal(700, 300, dtype=np.float32)
    return es.std.layer_norm.vjp(x, x[0], x[1])[1](x)["gamma"]


@pytest.fixture
def threads():
    before = es.get_num_threads()
    yield es.set_num_threads
    es.set_num_threads(before)


def test_the_same_bits_at_any_thread_count_without_recompiling(threads):
    expected, before = work(), es.stats()
    for count in (1, 2, 7, 64, 3) * 4:
        threads(count)
        same(work(), expected)
    assert es.stats() == before
    with pytest.raises(ValueError, match="from 1"):
        threads(0)


def test_calls_from_several_threads():
    f = op("op f(x: T[N]) -> y { y = sum(sin(x[i])) }")
    inputs = [normal(100_000 + n) for n in range(60)]
    with ThreadPoolExecutor(6) as pool:
        for x, y in zip(inputs, pool.map(f, inputs)):
            close(y, np.sin(x).sum())


def test_a_failure_on_another_thread_is_reported_and_leaves_the_pool_usable():
    f, ids = op("op f(x: T[N], ids: I[M]) -> y { y[i] = x[ids[i]] }"), integers(9, 1_000_000)
    same(f(np.arange(9), ids), ids)
    for position in (0, 500_001, 999_999):
        with pytest.raises(es.BoundsError, match="index 77"):
            f(np.arange(9), np.where(np.arange(len(ids)) == position, 77, ids))
    same(f(np.arange(9), ids), ids)


def work_and_threads(_):
    return work(), len(os.listdir("/proc/self/task"))


@pytest.mark.filterwarnings("ignore:.*fork.*")
def test_after_fork(threads):
    threads(3)
    expected = work()
    with multiprocessing.get_context("fork").Pool(2) as pool:
        for found, running in pool.map_async(work_and_threads, range(4)).get(60):
            same(found, expected)
            assert running >= 3


def doubled(x):
    return op("op f(x: T[]) -> y { y = 2 * x }")(x)


@pytest.fixture
def slow_compiles(monkeypatch):
    """Gives a list of what begins and ends, and an event for the first beginning."""
    log, begun, parse = [], threading.Event(), grammar.tree

    def slowly(source):
        log.append("(")
        begun.set()
        time.sleep(0.2)
        log.append(")")
        return parse(source)

    monkeypatch.setattr(grammar, "tree", slowly)
    return log, begun


def test_threads_take_turns_to_compile(slow_compiles):
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(doubled, [1.0, 2.0, 3.0])) == [2, 4, 6]
    assert "".join(slow_compiles[0]) == "()()()"


def fork_during(task, begun):
    with ThreadPoolExecutor(1) as other:
        running = other.submit(task)
        assert begun.wait(30)
        with multiprocessing.get_context("fork").Pool(1) as pool:
            assert pool.apply_async(doubled, [2.0]).get(30) == 4
        running.result()


@pytest.mark.filterwarnings("ignore:.*fork.*")
def test_a_fork_while_another_thread_compiles(slow_compiles):
    fork_during(lambda: doubled(1.0), slow_compiles[1])


@pytest.mark.filterwarnings("ignore:.*fork.*")
def test_a_fork_while_another_thread_is_about_to_compile(monkeypatch):
    begun, make = threading.Event(), Plan._kernel

    def slowly(*args):
        begun.set()
        time.sleep(0.5)
        return make(*args)

    monkeypatch.setattr(Plan, "_kernel", slowly)
    fork_during(lambda: doubled(1.0), begun)


@pytest.mark.filterwarnings("ignore:.*fork.*")
def test_a_fork_while_another_thread_frees_an_object_of_llvm():
    begun = threading.Event()

    def inside_llvm():
        if not begun.is_set():
            begun.set()
            time.sleep(0.5)

    def free():
        module, callbacks = binding.parse_assembly(""), (inside_llvm, lambda: None)
        binding.ffi.register_lock_callback(*callbacks)
        module.close()
        binding.ffi.unregister_lock_callback(*callbacks)

    fork_during(free, begun)


@pytest.mark.parametrize("slow", ["/lark/", "/backends/reference"])
def test_a_fork_while_another_thread_first_imports(tmp_path, slow):
    script = f"""
import os, signal, sys, threading, time, warnings
warnings.simplefilter("ignore")
sys.stderr, begun = sys.stdout, threading.Event()
def delay(event, args):
    if event == "exec" and {slow!r} in args[0].co_filename and not begun.is_set():
        begun.set()
        time.sleep(0.5)
def run():
    return es.compile("op f(x: T[]) -> y {{ y = 2 * x }}").f.on("reference")(2.0)
sys.addaudithook(delay)
threading.Thread(target=run).start()
assert begun.wait(30)
if not os.fork():
    signal.alarm(30)
    os._exit(int(run()))
print(os.waitstatus_to_exitcode(os.wait()[1]))"""
    assert python(script, tmp_path) == "4"


def test_a_fork_waits_for_every_late_import(tmp_path):
    script = """
import sys
from einsmith.backends.state import STATE
unguarded, x = [], np.ones((3, 4))
sys.addaudithook(lambda e, args: e != "import" or STATE.lock._is_owned() or unguarded.append(args[0]))
for backend in ("cpu", "reference", "cuda-sim"):
    es.std.softmax.on(backend).vjp([1.0, 2.0])[1](1.0)
es.einsum("ij,kj,kl->il", x, x, x)
print(unguarded)"""
    assert python(script, tmp_path) == "[]"


def test_temporaries_that_do_not_fit_are_a_memory_error():
    steps = "scan t < n { h[t, j < n] = sin(h[t // 2 - 1, n - 1 - j] ?? 1.0) }"
    f = op(f"op f(; n: int) -> y {{\n{steps}\ny = h[n - 1, 0] }}")
    with pytest.raises(MemoryError):
        f(n=2**24)


def test_ctrl_c_stops_a_loop_of_calls_and_the_next_one_works(tmp_path):
    script = """
import os, signal, threading
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
x = np.ones((500, 500), "f4")
es.std.batch_dot(x, x)
threading.Timer(0.05, os.kill, (os.getpid(), signal.SIGINT)).start()
try:
    while True:
        es.std.batch_dot(x, x)
except KeyboardInterrupt:
    print(es.std.batch_dot(x, x).min())"""
    assert python(script, tmp_path) == "500.0"


def test_an_interrupted_compile_leaves_the_op_usable(monkeypatch):
    f, limit = op("op f(x: T[N]) -> y { y = sum(x[i] * 1.75) }"), sys.getrecursionlimit()
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(jit, "object_code", lambda text: signal.default_int_handler(0, None))
        f([4.0])
    assert f([4.0]) == 7 and sys.getrecursionlimit() == limit


def test_ctrl_c_at_each_point_of_a_call_and_its_gradient():
    f, x = op("op f(x: T[N]) -> y { y[i] = x[i] * sum(x[k]) }"), normal(5)

    def step():
        return f.vjp(x)[1](1.0)["x"]

    def interrupt(frame, event, argument):
        """Python runs a signal's handler as a function begins, or after a built-in."""
        if event in ("call", "c_return") and next(events) == point:
            raise KeyboardInterrupt

    step()
    for point in itertools.count():
        events = itertools.count()
        with contextlib.suppress(KeyboardInterrupt):
            sys.setprofile(interrupt)
            step()
            sys.setprofile(None)
        close(step(), np.full(5, 2 * x.sum()))
        if next(events) <= point:
            break
    assert point > 10


def test_a_hundred_thousand_calls_keep_nothing(tmp_path):
    script = """
import contextlib, resource
f = es.compile("op f(x: T[N], at: I[]) -> y { y[i] = x[at] * sum(x[j] * exp(x[j] - x[i])) }").f
x, good, bad = np.ones(40), np.array(3), np.array(99)
def peak(count):
    for _ in range(count):
        f(x, good), f.vjp(x, good)[1](x)
        with contextlib.suppress(es.BoundsError):
            f(x, bad)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
before = peak(1000)
print(peak(25_000) - before < 500, x.sum())"""
    assert python(script, tmp_path) == "True 40.0"


def test_the_environment_sets_the_threads(tmp_path):
    assert python("print(es.get_num_threads())", tmp_path, EINSMITH_NUM_THREADS="3") == "3"
    assert "EINSMITH_NUM_THREADS must be" in python(
        "es.std.softmax([1.0])", tmp_path, EINSMITH_NUM_THREADS="x"
    )


@pytest.mark.skipif(not host().x86, reason="the level is one of x86's")
def test_the_oldest_processor(tmp_path):
    script = """
x = np.linspace(-9, 9, 1200).reshape(30, 40).astype("f2")
f = es.compile("op f(x: T[M, K]) -> y { y[m, n] = sum(floor(x[m, k]) * tanh(x[n, k])) }").f
print(np.allclose(f(x), f.on("reference")(x), 2e-3), "ymm" in f.lower(x).text("asm"))"""
    assert python(script, tmp_path, EINSMITH_CPU="x86-64") == "True False"


def for_arm(text):
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    machine = binding.Target.from_triple("aarch64-linux-gnu").create_target_machine(opt=1)
    return machine.emit_assembly(binding.parse_assembly(text))


def test_the_runtime_compiles_for_arm():
    assert "FPCR" in for_arm(runtime.source(x86=False)).upper()


@pytest.mark.sampled(8)
@pytest.mark.parametrize("name", STANDARD)
def test_the_workloads_compile_for_arm(name):
    workload, neon = STANDARD[name], Cpu(16, 32, 64 << 10, 1 << 20, 32 << 20, threads=8)
    machine = Machine("aarch64-linux-gnu", "", "", True, 16, neon)
    for job in jobs(find(workload), *workload.inputs(), **workload.attributes):
        assert ".4s" in for_arm(LlvmModule(lower(job, neon), machine).text) or name == "embedding"


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        (
            {
                "proc/self/cgroup": "0::/a/b\n",
                "sys/fs/cgroup/a/b/cpu.max": "max 100000\n",
                "sys/fs/cgroup/a/cpu.max": "250000 100000\n",
            },
            [3],
        ),
        (
            {
                "proc/self/cgroup": "4:cpu,cpuacct:/\n3:cpuset:/\n",
                "sys/fs/cgroup/cpu/cpu.cfs_quota_us": "50000\n",
                "sys/fs/cgroup/cpu/cpu.cfs_period_us": "100000\n",
            },
            [1],
        ),
        (
            {
                "proc/self/cgroup": "4:cpu:/\n",
                "sys/fs/cgroup/cpu/cpu.cfs_quota_us": "-1\n",
                "sys/fs/cgroup/cpu/cpu.cfs_period_us": "100000\n",
            },
            [],
        ),
        ({}, []),
    ],
)
def test_the_limits_of_control_groups(tmp_path, files, expected):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert list(quotas(tmp_path)) == expected


def test_the_threads_follow_affinity(tmp_path):
    script = "import os; os.sched_setaffinity(0, [min(os.sched_getaffinity(0))]); print(es.get_num_threads())"
    assert python(script, tmp_path) == "1"


def test_idle_workers_go_to_sleep(threads):
    threads(2)
    work()
    states, asleep = runtime.runtime()._workers, 3
    deadline = time.monotonic() + 60
    while states[16] != asleep and time.monotonic() < deadline:
        time.sleep(0.01)
    assert states[16] == asleep


def test_many_lengths_cost_few_compiles():
    f, x, before = (
        op("op f(x: T[L, D]) -> y { y = std.softmax(x, axis = 0) }"),
        normal(500, 3),
        es.stats(),
    )
    for length in range(1, 501):
        close(f(x[:length]).sum(0), np.ones(3))
    assert es.stats().compiles + es.stats().cache_hits - before.compiles - before.cache_hits <= 4
