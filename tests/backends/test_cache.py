"""The kernel cache on disk, when all is well and when it is not."""

import dataclasses
import errno
import itertools
import os
import stat
import subprocess
import sys

import pytest
from support import close, normal, op, python

import einsmith as es
from einsmith._dispatch import plan
from einsmith.backends import cache
from einsmith.backends.cpu import jit

SOURCE = "op f(x: T[M, N]) -> y { y[m, n] = x[m, n] * sum(x[m, k]) }"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    op(SOURCE)(normal(1, 1))  # The thread pool is compiled once in a process.
    monkeypatch.setenv("EINSMITH_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def compiles():
    """Of a new copy of an op, which must be right."""
    before, x = es.stats().compiles, normal(3, 5)
    close(op(SOURCE)(x), x * x.sum(1, keepdims=True))
    return es.stats().compiles - before


@pytest.mark.pitfall
def test_a_change_in_a_used_file_is_seen_by_a_new_process(tmp_path, gpu):
    (tmp_path / "main.ein").write_text('use "lib.ein" as lib\nop f(x: T[]) -> y { y = lib.g(x) }')
    script = f"""
f = es.load('main.ein').f
print(f(2.0), es.stats().compiles, es.stats().cache_hits, f.on('reference')(2.0), f.on('{gpu}')(2.0))"""
    for body, printed in [
        ("x * 3", "6.0 1 0 6.0 6.0"),
        ("x * 3", "6.0 0 1 6.0 6.0"),
        ("x * 4", "8.0 1 0 8.0 8.0"),
    ]:
        (tmp_path / "lib.ein").write_text(f"fn g(x) = {body}")
        assert python(script, tmp_path) == printed


@pytest.mark.parametrize(
    "damage",
    [
        lambda path: path.write_bytes(path.read_bytes()[:-9]),
        lambda path: path.write_bytes(b""),
        lambda path: path.write_bytes(path.read_bytes()[:-300] + bytes(300)),
        lambda path: path.chmod(0o666),
    ],
    ids=["truncated", "empty", "overwritten", "writable by others"],
)
def test_an_entry_that_cannot_be_trusted_is_replaced(folder, damage):
    assert [compiles(), compiles()] == [1, 0]
    for path in folder.iterdir():
        damage(path)
    assert [compiles(), compiles()] == [1, 0]


@pytest.mark.parametrize("part", ["compiler", "llvmlite", "processor"])
def test_other_tools_do_not_share_entries(monkeypatch, part):
    assert compiles() == 1
    other = dataclasses.replace(jit.host(), features=f"{jit.host().features},")
    changes = {
        "compiler": (jit, "own_version", lambda: "another"),
        "llvmlite": (jit.llvmlite, "__version__", "another"),
        "processor": (jit, "host", lambda: other),
    }
    monkeypatch.setattr(*changes[part])
    assert compiles() == 1


def test_a_stored_kernel_serves_only_its_own_types_layouts_and_attributes():
    source, x = "op f(x: T[M, N]; k = 0) -> y { y[m, n] = x[m, n] ** k }", normal(3, 3)
    for array, k in [(x, 2), (x, 3), (x.T, 3), (x[:2], 3), (x.astype("f4"), 3)]:
        close(op(source)(array, k=k), array.astype(float) ** k)


def test_a_second_process_makes_no_parser_and_imports_no_scheduler(tmp_path):
    call = "import sys; print(es.std.negative(2.0), 'einsmith.lowering.schedule' in sys.modules)"
    assert python(call, tmp_path) == "-2.0 True"
    assert python(f"import lark; lark.Lark.__init__ = None; {call}", tmp_path) == "-2.0 False"


def test_it_is_private(folder):
    compiles()
    assert not any(stat.S_IMODE(p.stat().st_mode) & 0o077 for p in [folder, *folder.iterdir()])


@pytest.mark.parametrize(("call", "code"), [("open", errno.EROFS), ("replace", errno.ENOSPC)])
def test_a_disk_that_takes_nothing(folder, monkeypatch, call, code):
    def refuse(*args, **keywords):
        raise OSError(code, os.strerror(code))

    with monkeypatch.context() as patch:
        patch.setattr(os, call, refuse)
        assert [compiles(), compiles()] == [1, 1]
    assert not list(folder.iterdir())


def test_a_folder_that_is_a_file(folder):
    folder.write_text("mine")
    assert compiles() == 1 and folder.read_text() == "mine"


def test_the_entries_used_longest_ago_make_room(folder, monkeypatch):
    monkeypatch.setattr(cache, "MAX_BYTES", 2500)
    for n, key in enumerate("abc"):
        cache.write(key, bytes(1000))
        os.utime(cache._path(key), (n, n))
    (folder / "notes.txt").write_bytes(bytes(9000))
    cache.read("a")
    monkeypatch.setattr(cache, "_writes", itertools.count())
    cache.write("d", b"")
    assert [key for key in "abcd" if cache.read(key) is not None] == ["a", "c", "d"]
    assert (folder / "notes.txt").exists()


def test_a_reader_keeps_a_whole_entry_while_another_replaces_it():
    cache.write("a", b"old")
    with cache._path("a").open("rb") as reader:
        cache.write("a", b"new")
        assert reader.read().endswith(b"old") and cache.read("a") == b"new"


def test_eight_processes_race_on_a_cold_cache():
    script = f"import einsmith as es; print(es.compile({SOURCE!r}).f([[1.0, 2]]).tolist())"
    racers = [
        subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE) for _ in range(8)
    ]
    assert {racer.communicate()[0] for racer in racers} == {b"[[3.0, 6.0]]\n"}


def test_a_stored_forward_pass_that_saved_other_things(monkeypatch):
    x = normal(3, 5)
    op(SOURCE).vjp(x)
    monkeypatch.setattr(plan, "digest", lambda program: "another")
    close(op(SOURCE).vjp(x)[1](1.0)["x"], 2 * x.sum(1, keepdims=True) + 0 * x)
