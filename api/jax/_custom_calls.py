"""The attributes of a custom call, which the lowering writes and the partitioner reads."""

from __future__ import annotations

import re

from einsmith._dispatch.workspace import fingerprint
from einsmith.jax._passes import Pass, restore


def attributes(pass_: Pass) -> tuple[str, int]:
    """Its `description` and its `key`."""
    description = pass_.text()
    return description, fingerprint(description)


def printed(pass_: Pass) -> str:
    """The attributes in MLIR's syntax, in which a byte of a string may be written as `\\22`."""
    description, key = attributes(pass_)
    escaped = re.sub(r'["\\]', lambda match: f"\\{ord(match[0]):02X}", description)
    return f'{{description = "{escaped}", key = {key} : i64}}'


def parsed(text: str) -> Pass:
    """The inverse of `printed`. MLIR itself writes a backslash as two."""
    found = re.search(r'description = "([^"]*)"', text)
    assert found, text
    unescape = r"\\(\\|[0-9A-F]{2})"
    return restore(
        re.sub(unescape, lambda m: m[1] if m[1] == "\\" else chr(int(m[1], 16)), found[1])
    )
