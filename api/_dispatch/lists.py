"""The arguments of `op.map`, and its items."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from einsmith._dispatch.destinations import by_name
from einsmith._dispatch.dispatcher import Dispatcher
from einsmith._dispatch.outputs import Names
from einsmith.dsl.diagnostics import Error, ShapeError, add_note, count
from einsmith.frontend.ir import dtypes


class Lists:
    """A column is an input or an `out`. It is a list with a value for each item, or is shared."""

    def __init__(
        self, dispatcher: Dispatcher, inputs: Sequence[Any], keywords: Mapping[str, Any], out: Any
    ) -> None:
        self.dispatcher, self.span = dispatcher, dispatcher.binder.span
        known = dispatcher.binder.attributes
        self.attributes = {k: v for k, v in keywords.items() if k in known}
        self.inputs: dict[int | str, Any] = dict(enumerate(inputs))
        """By position or by name."""
        self.inputs.update({k: v for k, v in keywords.items() if k not in known})
        self.outs = self._outs(out)
        """Likewise."""
        self.count = self._count()

    def _outs(self, out: Any) -> dict[int | str, Any]:
        if out is None:
            return {}
        if isinstance(out, list) and not (out and isinstance(out[0], list)):
            out = (out,)
        outs: dict[int | str, Any] = {0: out}
        if isinstance(out, Mapping):
            outs = dict(out)
        elif isinstance(out, tuple | list):
            outs = dict(enumerate(out))
        for column in outs.values():
            if column is not None and not isinstance(column, list):
                message = "the `out` of `map` must be a list, or a tuple or a dict of lists"
                raise ShapeError(message, self.span)
        return {place: column for place, column in outs.items() if column is not None}

    def _count(self) -> int:
        lengths = []
        for place, column in self.inputs.items():
            if isinstance(column, list):
                lengths.append((place, len(column)))
            elif isinstance(column, tuple) and any(getattr(x, "ndim", 0) for x in column):
                note = "pass a list to map over them, or one array for all items to share"
                raise ShapeError(f"{self._title(place)} is a tuple of arrays", self.span, note=note)
        if not lengths:
            raise ShapeError("`map` needs a list among its inputs", self.span)
        first, wanted = lengths[0]
        for place, length in [*lengths, *(("out", len(out)) for out in self.outs.values())]:
            if length != wanted:
                message = f"{self._title(first)} has {count(wanted, 'item')}"
                raise ShapeError(f"{message}, but {self._title(place)} has {length}", self.span)
        return wanted

    def _title(self, place: int | str) -> str:
        names = self.dispatcher.definition.inputs(self._likely_floats())
        if isinstance(place, int):
            return f"`{names[place]}`" if place < len(names) else f"input {place}"
        return f"`{place}`"

    def _likely_floats(self) -> list[str]:
        elements = self.dispatcher.binder.elements
        return [k for k, t in elements.items() if dtypes.BY_NAME.get(t, dtypes.F32).is_float]

    def likely_outputs(self) -> Names:
        """Without an item, the outputs of a gradient are as if every type variable were a float."""
        return tuple(self.dispatcher.definition.outputs(self._likely_floats()))

    def values(self) -> list[Any]:
        """All the inputs and then the `out`s, column after column."""
        found: list[Any] = []
        for column in (*self.inputs.values(), *self.outs.values()):
            if isinstance(column, list):
                found += column
            else:
                found.append(np.asarray(column) if isinstance(column, np.generic) else column)
        return found

    def numbered(self) -> tuple[dict[int | str, Sequence[int]], dict[int | str, Sequence[int]]]:
        """For each input and each `out`, where in `values` each item finds it."""
        found: tuple[dict[int | str, Sequence[int]], ...] = {}, {}
        start = 0
        for columns, numbers in zip((self.inputs, self.outs), found):
            for place, column in columns.items():
                own = isinstance(column, list)
                numbers[place] = range(start, start + self.count) if own else [start] * self.count
                start += self.count if own else 1
        return found[0], found[1]

    def call(self, inputs: Mapping[int | str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The positional and the keyword arguments of a plain call on these inputs."""
        named = {place: value for place, value in inputs.items() if isinstance(place, str)}
        positional = [value for place, value in inputs.items() if isinstance(place, int)]
        return tuple(positional), {**named, **self.attributes}

    def item(self, n: int) -> tuple[tuple[Any, ...], dict[str, Any]]:
        return self.call({k: v[n] if isinstance(v, list) else v for k, v in self.inputs.items()})

    def by_output(self, outs: Mapping[Any, Any], names: Names) -> list[Any]:
        """For each output, what `outs` has at its position or its name, or None."""
        if outs and all(isinstance(place, int) for place in outs):
            given = tuple([outs.get(n) for n in range(max(outs) + 1)])
            return by_name("`out`", given, names, self.span)
        return by_name("`out`", outs, names, self.span)

    def check_outputs(self, names: Names, first: Names) -> None:
        """Which outputs a gradient has depends on which of its inputs are floats."""
        if names != first:
            message = f"the outputs are {', '.join(names)}, but those of item 0 are"
            raise ShapeError(f"{message} {', '.join(first)}", self.span)

    def blamed(self, error: Exception, n: int) -> Exception:
        if isinstance(error, Error):
            add_note(error, f"in item {n} of the lists")
        return error
