"""Loading ops from the resources of a package."""

import importlib.resources
import io
import pickle
import sys
import zipfile

import pytest

import einsmith as es

FILES = {
    "zipped/__init__.py": "",
    "zipped/ops/main.ein": '\ufeffuse "./near.ein" as near\r\nuse "../lib/far.ein" as far\r\n'
    "op f(x: T[]) -> y {\r\n y = near.g(x) + far.h(x)\r\n}",
    "zipped/ops/near.ein": 'use "../ops/../lib/far.ein" as far\nfn g(x) = 2 * far.h(x)',
    "zipped/lib/far.ein": "fn h(x) = x + 1",
}


def archive(file, files):
    with zipfile.ZipFile(file, "w") as zipped:
        for name, text in files.items():
            zipped.writestr(name, text)
    return zipfile.Path(file)


def test_a_zipped_package_loads_and_pickles(tmp_path, monkeypatch):
    archive(tmp_path / "site.zip", FILES)
    monkeypatch.syspath_prepend(tmp_path / "site.zip")
    ops = es.load(importlib.resources.files("zipped") / "ops" / "main.ein")
    del sys.modules["zipped"]
    (tmp_path / "site.zip").unlink()
    assert ops.f(3.0) == pickle.loads(pickle.dumps(ops.f))(3.0) == 12


def test_an_archive_in_memory():
    assert es.load(archive(io.BytesIO(), FILES) / "zipped/ops/main.ein").f(3.0) == 12


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ('use "absent.ein" as b', r"cannot read .*ops\.zip/absent\.ein: No such file"),
        ('use "lib" as b', "Is a directory"),
        ('use "../b.ein" as b', "outside the archive"),
        ('use "lib/b.ein" as b', "a.ein -> b.ein -> a.ein"),
        ("\nop f(", r"ops\.zip/a\.ein:2"),
        (b"\n\xff", r"ops\.zip/a\.ein:2 is not UTF-8"),
    ],
)
def test_mistakes_in_an_archive_name_their_file(tmp_path, text, words):
    root = archive(tmp_path / "ops.zip", {"a.ein": text, "lib/b.ein": 'use "../a.ein" as a'})
    with pytest.raises(es.CompileError, match=words):
        es.load(root / "a.ein")


def test_a_damaged_archive(tmp_path):
    path = tmp_path / "ops.zip"
    archive(path, {"a.ein": "fn h(x) = x + 1"})
    path.write_bytes(path.read_bytes().replace(b"x + 1", b"x + 2"))
    with pytest.raises(es.CompileError, match=r"cannot read .*a\.ein: Bad CRC"):
        es.load(zipfile.Path(path, "a.ein"))


class Resource(importlib.resources.abc.Traversable):
    """A file with no more than the protocol asks for."""

    name, iterdir, is_dir, is_file = "a.ein", NotImplemented, NotImplemented, NotImplemented
    joinpath = NotImplemented

    def __init__(self, text):
        self.text = text

    def open(self, mode):
        return io.BytesIO(self.text.encode())


def test_a_resource_without_a_parent_loads_but_has_no_neighbours():
    assert es.load(Resource("op f(x: T[]) -> y { y = 2 * x }")).f(3.0) == 6
    with pytest.raises(es.CompileError, match="has no `parent`"):
        es.load(Resource('use "b.ein" as b'))
