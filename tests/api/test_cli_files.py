"""What the command line reads and writes: files, pipes, devices and standard output."""

import io
import os
import resource
import signal
import stat
import subprocess
import sys
import zipfile

import numpy as np
import pytest
from support import close, normal, same

import einsmith as es
from einsmith._cli import commands, reading

X = normal(400)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("x.npy", X)


def tanh(output):
    commands.run("std", "tanh", ["x=x.npy"], output=output, backend="reference")


def process(line, before="", **options):
    script = f"{before}\nfrom einsmith._cli import main\nmain()"
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | options
    return subprocess.run([sys.executable, "-c", script, *line.split()], timeout=100, **options)


TANH = "run std tanh x=x.npy --backend reference"


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}


def result(data):
    loaded = np.load(io.BytesIO(data))
    return loaded if isinstance(loaded, np.ndarray) else loaded["y"]


@pytest.mark.parametrize("name", ["y.npy", "y.npz"])
def test_a_full_disk_leaves_the_older_output(tmp_path, name):
    (tmp_path / name).write_bytes(b"older")
    before = contents(tmp_path)
    done = process(
        f"{TANH} -o {name}",
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (1024, 1024)),
    )
    assert (done.returncode, done.stderr.decode()) == (
        1,
        f"error: cannot write {name}: File too large\n",
    )
    assert contents(tmp_path) == before


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_during_the_write_leaves_only_the_older_output(tmp_path, number):
    (tmp_path / "y.npz").write_bytes(b"older")
    before = contents(tmp_path)
    interrupt = f"import os, numpy; numpy.save = lambda *_: os.kill(os.getpid(), {int(number)})"
    done = process(
        f"{TANH} -o y.npz", interrupt, preexec_fn=lambda: signal.signal(number, signal.SIG_DFL)
    )
    assert (done.returncode, done.stderr) == (-number, b"")
    assert contents(tmp_path) == before


def test_an_output_follows_links_and_keeps_its_mode(tmp_path):
    (tmp_path / "real.npy").touch()
    (tmp_path / "real.npy").chmod(0o640)
    for link, target in [("link.npy", "real.npy"), ("dangling.npy", "new.npy")]:
        os.symlink(target, link)
        tanh(link)
        assert os.readlink(link) == target
        close(np.load(target), np.tanh(X))
    assert stat.S_IMODE(os.stat("real.npy").st_mode) == 0o640
    assert os.stat("new.npy").st_mode == os.stat("x.npy").st_mode


@pytest.mark.parametrize(("name", "start"), [("Y.NPY", b"\x93N"), ("Y.NPZ", b"PK"), ("y", b"PK")])
def test_the_suffix_chooses_the_format_in_either_case(tmp_path, name, start):
    for _ in range(2):
        tanh(name)
    data = (tmp_path / name).read_bytes()
    assert data.startswith(start)
    close(result(data), np.tanh(X))


def test_inputs_with_suffixes_in_capitals(tmp_path):
    np.savez("x.npz", x=X)
    os.rename("x.npz", "X.NPZ")
    os.rename("x.npy", "X.NPY")
    commands.run("std", "tanh", ["x=X.NPY"], output="a.npy")
    commands.run("std", "tanh", inputs=tmp_path / "X.NPZ", output="b.npy")
    close(np.stack([np.load("a.npy"), np.load("b.npy")]), np.tanh([X, X]))


@pytest.mark.parametrize(
    ("output", "words"),
    [
        ("ops.ein", "`.ein` is not a known format"),
        ("y.csv", "`.csv` is not a known format"),
        ("Makefile", "other than arrays"),
        ("folder.npz", "folder"),
        ("absent/", "folder"),
        ("", "folder"),
        ("absent/y.npz", "No such file"),
        ("x.npy/y.npz", "Not a directory"),
        ("loop.npz", "symbolic links"),
        ("y.npy", "only one of y, d_x"),
    ],
)
def test_a_bad_output_is_refused_before_the_op_runs(tmp_path, output, words):
    (tmp_path / "ops.ein").write_text("op f(x: T[N], at: i64[]) -> y { y = x[at] }")
    (tmp_path / "Makefile").write_text("all:")
    os.mkdir("folder.npz")
    os.symlink("loop.npz", "loop.npz")
    before = contents(tmp_path)
    with pytest.raises(es.Error, match=words):  # Running it would raise a BoundsError.
        commands.run("ops.ein", "f", ["x=x.npy", "at=999"], output=output, grad=["x"])
    assert contents(tmp_path) == before


@pytest.mark.parametrize("name", ["pipe", "pipe.npy", "pipe.npz"])
def test_a_named_pipe_is_written_in_place(name):
    os.mkfifo(name)
    with open(os.open(name, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        tanh(name)
        close(result(reader.read()), np.tanh(X))
    assert stat.S_ISFIFO(os.stat(name).st_mode)


def test_a_device_is_written_in_place():
    try:
        for name in ("null", "full"):
            os.mknod(name, stat.S_IFCHR | 0o600, os.stat(f"/dev/{name}").st_rdev)
            open(name, "wb").close()
    except PermissionError:
        pytest.skip("device nodes cannot be made here")
    tanh("null")
    with pytest.raises(es.Error, match="cannot write full: No space"):
        tanh("full")
    assert all(stat.S_ISCHR(os.stat(name).st_mode) for name in ("null", "full"))


def test_standard_output_takes_the_archive_and_nothing_else(tmp_path):
    os.symlink("/proc/self/fd/1", "stdout")  # This is what /dev/stdout is.
    piped = process(f"{TANH} -o stdout", check=True).stdout
    close(result(piped), np.tanh(X))
    (tmp_path / "log").write_bytes(b"older")
    with open("log", "ab") as log:
        process(f"{TANH} -o stdout", stdout=log, check=True)
    assert (tmp_path / "log").read_bytes() == b"older" + piped


@pytest.mark.parametrize("line", [TANH, "--help"])
@pytest.mark.parametrize("reason", ["No space left on device", "Broken pipe", "it is closed"])
def test_a_standard_output_that_takes_nothing_is_an_error(line, reason):
    reader, writer = os.pipe()
    os.close(reader)
    with open("/dev/full", "wb") as full, open(writer, "wb") as broken:
        options = {
            "No space left on device": {"stdout": full},
            "Broken pipe": {"stdout": broken},
            "it is closed": {"preexec_fn": lambda: os.close(1)},
        }
        done = process(line, **options[reason])
    assert done.returncode == 1
    assert done.stderr.decode() == f"error: cannot write to standard output: {reason}\n"


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (b")", b" "),
        (b"400", b"399"),
        (b"400", b"401"),
        (b"<f8", b"<f4"),
        (b"'<f8'", b"[(1)]"),
        (b"NUMPY", b"NUMBY"),
    ],
)
def test_a_damaged_header_is_refused(tmp_path, old, new):
    damaged = (tmp_path / "x.npy").read_bytes().replace(old, new, 1)
    (tmp_path / "x.npy").write_bytes(damaged)
    with pytest.raises(es.Error, match=r"cannot read .*x\.npy: it is damaged"):
        reading.array(tmp_path / "x.npy")
    with zipfile.ZipFile("x.npz", "w") as archive:
        archive.writestr("x.npy", damaged)
    with pytest.raises(es.Error, match=r"cannot read `x` in .*x\.npz: it is damaged"):
        reading.archive(tmp_path / "x.npz", ["x"])


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_damage_to_any_byte_of_an_archive_is_refused_or_harmless(tmp_path, save):
    path = tmp_path / "data.npz"
    save(path, x=X[:3], bias=X[:2])
    whole = path.read_bytes()
    for at in range(len(whole)):
        for damaged in (whole[:at], whole[:at] + bytes([whole[at] ^ 0x41]) + whole[at + 1 :]):
            path.write_bytes(damaged)
            try:
                found = reading.archive(path, ["x", "bias"])
            except es.Error as error:
                assert "data.npz" in str(error)
            else:
                same(found["x"], X[:3])
                same(found["bias"], X[:2])
