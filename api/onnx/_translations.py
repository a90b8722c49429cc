"""Decides which sizes of a model's inputs a translation keeps as symbols.

The first is for the exact sizes of its run. In the second, those that have changed are symbols,
unless they are 1. In the third, all that the model leaves open are, whether they are 1 or not. So
three serve any run, unless the graph asks about a size or an operator needs it fixed.
"""

from __future__ import annotations

import contextlib
import re
from collections.abc import Hashable, Mapping
from typing import Any

from einsmith.backends.state import STATE
from einsmith.dsl.diagnostics import Error
from einsmith.frontend.ir.dtypes import I64
from einsmith.frontend.ir.nodes import Param
from einsmith.onnx._graph import Axis, Translation
from einsmith.onnx._sizes import NarrowedError

_MAX_TRANSLATIONS = 64
_MIN_LIMIT = 1 << 20
_GROWTH = 16
_MIN_HINT = 64
"""Of any size but an input's first. That is most often a batch, which need not fill the threads."""


class Translations:
    def __init__(self, model: Any, weights: Mapping[str, Any]) -> None:
        self._model, self._weights = model, weights
        self._open: dict[Axis, str] = {
            (value.name, axis): dimension.dim_param
            for value in model.graph.input
            for axis, dimension in enumerate(value.type.tensor_type.shape.dim)
            if not dimension.HasField("dim_value") or dimension.dim_value < 0
        }
        """The axes whose sizes the model does not give, and its names for those."""
        self._all: list[Translation] = []

    def find(self, fed: Mapping[str, Any]) -> Translation:
        for translation in self._all:
            if translation.serves(fed):
                return translation
        with STATE.compiling():
            translation = self._translate(fed)
        # The earlier of two that serve a run knows more about its sizes.
        self._all = [*self._all[1 - _MAX_TRANSLATIONS :], translation]
        return translation

    def _translate(self, fed: Mapping[str, Any]) -> Translation:
        symbols = self._symbols(fed)
        # An error is raised by the exact translation, whose message has numbers.
        with contextlib.suppress(Error):
            while symbols:
                try:
                    return Translation(self._model, self._weights, fed, symbols)
                except NarrowedError as narrowed:
                    new = {axis: narrowed.replacements.get(p, p) for axis, p in symbols.items()}
                    symbols = {axis: p for axis, p in new.items() if isinstance(p, Param)}
        return Translation(self._model, self._weights, fed, {})

    def _symbols(self, fed: Mapping[str, Any]) -> dict[Axis, Param]:
        sizes = {(name, axis): fed[name].shape[axis] for name, axis in self._open if name in fed}
        changed = {
            (name, axis)
            for (name, axis), n in sizes.items()
            if any(name in t.shapes and t.shapes[name][axis] != n for t in self._all)
        }
        if not changed:
            return {}
        is_last = len({frozenset(t.shapes.items()) for t in self._all}) > 1
        least, shared, symbols = 1 if is_last else 2, dict[Hashable, Param](), {}
        for place, n in sizes.items():
            if n >= least and (is_last or place in changed):
                label = re.sub("[^A-Za-z0-9]+", "_", self._open[place]).strip("_")[:40]
                hint = max(n, _MIN_HINT if place[1] else 2)
                bounds = least, max(_GROWTH * n, _MIN_LIMIT)
                own = Param(f"s{len(shared)}_{label}", I64, hint, bounds)
                symbols[place] = shared.setdefault((self._open[place] or place, n), own)
        return symbols
