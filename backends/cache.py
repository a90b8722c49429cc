"""The cache of compiled code on disk. It may be damaged, read-only or absent."""

from __future__ import annotations

import contextlib
import hashlib
import os
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path

_DIGEST_BYTES = 32


def _path(key: Iterable[str]) -> Path:
    import platformdirs

    folder = os.environ.get("EINSMITH_CACHE_DIR") or platformdirs.user_cache_dir("einsmith")
    return Path(folder, hashlib.sha256("\0".join(key).encode()).hexdigest() + ".o")


def cached(key: Iterable[str], make: Callable[[], bytes]) -> tuple[bytes, bool]:
    """What `make` gives, and whether it was in the cache. `key` is all that it depends on."""
    path = _path(key)
    with contextlib.suppress(OSError):
        stored = path.read_bytes()
        if hashlib.sha256(code := stored[_DIGEST_BYTES:]).digest() == stored[:_DIGEST_BYTES]:
            return code, True
    code = make()
    with contextlib.suppress(OSError):
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as file:
            file.write(hashlib.sha256(code).digest() + code)
        os.replace(file.name, path)
    return code, False
