"""What the caller of an op gets: one output alone, or several as a named tuple."""

from __future__ import annotations

import functools
from collections import namedtuple
from collections.abc import Sequence
from typing import Any

Names = tuple[str, ...]


@functools.cache
def result_type(names: Names) -> Any:
    def reduce(self: tuple[Any, ...]) -> tuple[Any, ...]:
        return result, (names, tuple(self))

    make: Any = namedtuple
    base = make("Outputs", names, rename=True)
    return type("Outputs", (base,), {"__slots__": (), "__reduce__": reduce})


def result(names: Names, outputs: Sequence[Any]) -> Any:
    """Pickles of named tuples name this function."""
    return outputs[0] if len(names) == 1 else result_type(names)(*outputs[: len(names)])
