"""The sources of a unit, as pickles hold them. They name this module, so it must not move."""

from __future__ import annotations

from typing import NamedTuple


class Sources(NamedTuple):
    """The text of a file and of all that it uses, by alias: enough to load it anywhere."""

    name: str
    text: str
    imports: tuple[tuple[str, Sources], ...]
