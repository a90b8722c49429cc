"""Reads NumPy's files, and refuses one that is damaged.

`np.load` stops at the end of the data that the header announces. It would take a file whose header
was damaged into a smaller shape, and would not reach the checksum of a member of an archive.
"""

from __future__ import annotations

import contextlib
import zipfile
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import IO

from numpy.lib.format import MAGIC_PREFIX, read_array

from einsmith.dsl.diagnostics import Error
from einsmith.frontend.ir.semantics import Array

_ZIP_PREFIX = b"PK"
_DIRECTORY_ENTRY = b"PK\x01\x02"


def array(path: Path) -> Array:
    """The array in an .npy file."""
    with _reading(str(path)), path.open("rb") as file:
        if file.peek().startswith(_ZIP_PREFIX):
            raise Error(f"{path} holds several arrays", note=f"pass it as `-i {path}`")
        return _whole(file)


def archive(path: Path, names: Collection[str]) -> dict[str, Array]:
    """Those of `names` that an .npz file has."""
    arrays = {}
    with _reading(str(path)), path.open("rb") as file:
        if file.peek().startswith(MAGIC_PREFIX):
            raise Error(f"{path} holds one array, without a name", note=f"pass it as `NAME={path}`")
        with zipfile.ZipFile(file) as zipped:
            for member in zipped.infolist():
                if _DIRECTORY_ENTRY in member.comment:
                    raise ValueError("an entry of its directory runs into the next")
                name = member.filename.removesuffix(".npy")
                # Opening a member checks its name, whose damage would hide an optional input.
                with _reading(f"`{name}` in {path}"), zipped.open(member) as content:
                    if name in names:
                        arrays[name] = _whole(content)
    return arrays


def _whole(file: IO[bytes]) -> Array:
    found: Array = read_array(file)
    # Repeated calls of `np.save` on one file leave further arrays after the first.
    if file.read(len(MAGIC_PREFIX)) not in (b"", MAGIC_PREFIX):
        raise ValueError("it has more data than its header announces")
    return found


@contextlib.contextmanager
def _reading(what: str) -> Iterator[None]:
    try:
        yield
    except Error:
        raise
    except MemoryError as error:
        raise Error(f"cannot read {what}: out of memory", note=str(error)) from None
    # Damage surfaces as an error of Python's tokenizer, its parser, a decompressor, and others.
    except Exception as error:
        if isinstance(error, OSError) and error.strerror:
            raise Error(f"cannot read {what}: {error.strerror}") from None
        message = f"cannot read {what}: it is damaged, or not a NumPy file of numbers"
        raise Error(message, note=str(error)) from None
