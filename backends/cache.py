"""The cache of compiled code on disk. It may be damaged, read-only, full or absent."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import importlib
import itertools
import os
import stat
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path

import numpy as np

MAX_BYTES = 256 << 20
_WRITES_PER_PRUNING = 200
_DIGEST_BYTES = 32
_SUFFIX = ".einsmith"

_writes = itertools.count()


@functools.cache
def own_version() -> str:
    """Changes with any file of the compiler or of the standard library, and with NumPy."""
    packages = ("", ".backends", ".dsl", ".frontend", ".lowering", ".stdlib_ops")
    folders = (Path(importlib.import_module(f"einsmith{name}").__path__[0]) for name in packages)
    files = {path for folder in folders for path in folder.rglob("*.*")}
    digest = hashlib.sha256(np.__version__.encode())
    for path in sorted(path for path in files if path.suffix in (".py", ".ll", ".lark", ".ein")):
        digest.update(path.read_bytes())
    return digest.hexdigest()


def _path(key: Iterable[str]) -> Path:
    import platformdirs

    folder = os.environ.get("EINSMITH_CACHE_DIR") or platformdirs.user_cache_dir("einsmith")
    return Path(folder, hashlib.sha256("\0".join(key).encode()).hexdigest() + _SUFFIX)


def _checksum(path: Path, content: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + content).digest()


def read(key: Iterable[str]) -> bytes | None:
    """An entry is code that will run, so it must be whole, and nobody else's to change."""
    path = _path(key)
    with contextlib.suppress(OSError), path.open("rb") as file:
        status, checksum, content = os.fstat(file.fileno()), file.read(_DIGEST_BYTES), file.read()
        private = status.st_uid == os.getuid() and not status.st_mode & (
            stat.S_IWGRP | stat.S_IWOTH
        )
        if private and checksum == _checksum(path, content):
            with contextlib.suppress(OSError):
                os.utime(path)
            return content
    return None


def write(key: Iterable[str], content: bytes) -> None:
    path = _path(key)
    with contextlib.suppress(OSError):
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        if next(_writes) % _WRITES_PER_PRUNING == 0:
            _prune(path.parent)
        descriptor, draft = tempfile.mkstemp(_SUFFIX, dir=path.parent)
        try:
            with open(descriptor, "wb") as file:
                file.write(_checksum(path, content) + content)
            os.replace(draft, path)
        finally:
            Path(draft).unlink(missing_ok=True)


def _prune(folder: Path) -> None:
    """Keeps the entries that were used last."""
    entries = sorted(
        ((p.stat(), p) for p in folder.glob(f"*{_SUFFIX}")), key=lambda e: -e[0].st_mtime
    )
    for total, (_, path) in zip(itertools.accumulate(e[0].st_size for e in entries), entries):
        if total > MAX_BYTES:
            path.unlink(missing_ok=True)


def cached(key: Iterable[str], make: Callable[[], bytes]) -> tuple[bytes, bool]:
    """What `make` gives, and whether it was in the cache. `key` is all that it depends on."""
    if (content := read(key := tuple(key))) is not None:
        return content, True
    write(key, content := make())
    return content, False
