"""Makes a failure to print an error of the command.

Left alone, Python drops what is printed to a closed standard output, and meets a full one only as
it exits.
"""

from __future__ import annotations

import contextlib
import io
import sys
from collections.abc import Iterator
from typing import TextIO

from einsmith.dsl.diagnostics import Error


class _Checked(io.TextIOBase):
    def __init__(self, stream: TextIO | None) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        if self._stream is None:
            raise Error("cannot write to standard output: it is closed")
        try:
            self._stream.write(text)
            self._stream.flush()
        except OSError as error:
            raise Error(f"cannot write to standard output: {error.strerror}") from None
        return len(text)


@contextlib.contextmanager
def checked_standard_output() -> Iterator[None]:
    stream = sys.stdout
    if isinstance(stream, io.TextIOWrapper):
        stream.reconfigure(errors="backslashreplace")
    try:
        with contextlib.redirect_stdout(_Checked(stream)):
            yield
    finally:
        try:
            if stream:
                stream.flush()
        except OSError:
            # Closing drops the unwritten text, over which Python would fail again as it exits.
            with contextlib.suppress(OSError):
                stream.close()
