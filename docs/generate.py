"""Writes stdlib.md from the docstrings of the standard library."""

from itertools import groupby
from pathlib import Path

from einsmith._definition.units import standard_unit
from einsmith._module import std

PAGE = Path(__file__).with_name("stdlib.md")
INTRODUCTION = """# The standard library

These ops are `es.std.NAME` in Python, `std.NAME` in a `.ein` file, and `einsmith run std NAME` on
the command line. They are written in the language, in [`stdlib_ops/`](../stdlib_ops), and
`docs/generate.py` makes this page from their docstrings.
"""


def page() -> str:
    parts = [INTRODUCTION]
    ops = (standard_unit().operator(name) for name in std)
    for file, family in groupby(ops, lambda op: op.span.source.name):
        parts.append(f"## {Path(file).stem.replace('_', ' ').capitalize()}\n")
        parts += [f"### {op.name.text}\n\n`{op.signature}`\n\n{op.doc}\n" for op in family]
    return "\n".join(parts)


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")
