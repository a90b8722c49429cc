"""Keeps one of each set of equal kernels, and cuts an LLVM module into parts that compile apart.

A kernel's function knows its buffers only as arguments, so those of a model's layers have the same
text. Each part is a module of its own, which declares what it calls in the others.
"""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import Any

_REFERENCE = re.compile(r'@"([^"]+)"')
_MIN_PART_BYTES = 20_000
"""LLVM takes about as long to start on a module as to compile a tenth of this."""


class Parts:
    def __init__(self, module: Any) -> None:
        self._module = module
        self._by_body: dict[str, Any] = {}
        self._texts: dict[str, str] = {}
        """Of the kernels, by name. The module has only their declarations."""
        self._waiting: list[str] = []

    def shared(self, function: Any) -> Any:
        """Takes a finished kernel, and gives the first one that is equal to it."""
        text = str(function)
        function.blocks.clear()
        first = self._by_body.setdefault(text.replace(function.get_reference(), "", 1), function)
        if first is function:
            self._texts[function.name] = text
            self._waiting.append(function.name)
        return first

    def next(self) -> str | None:
        """A part with the kernels since the last one, if they are worth it."""
        if sum(len(self._texts[name]) for name in self._waiting) < _MIN_PART_BYTES:
            return None
        names, self._waiting = self._waiting, []
        return self._text(names, names)

    def last(self, entry: str) -> str:
        """The part with the function `entry`, and with all that it needs and no other part has."""
        return self._text([entry], self._waiting)

    def whole(self, entry: str) -> str:
        return self._text([entry], self._texts)

    def _text(self, roots: Iterable[str], kernels: Iterable[str]) -> str:
        known, found = self._module.globals, {name: self._texts[name] for name in kernels}
        pending, seen = list(roots), set()
        while pending:
            if (name := pending.pop()) not in seen:
                seen.add(name)
                if name not in found:
                    found[name] = str(known[name])
                pending += _REFERENCE.findall(found[name])
        ordered = (found[name] for name in known if name in seen)
        return "\n".join([*ordered, *map(str, self._module.metadata), ""])
