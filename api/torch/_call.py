"""A call of an op, less its tensors, and the arguments that stand for it in a graph.

    einsmith::call(Tensor[] tensors, str text, SymInt[] integers, float[] floats) -> Tensor[]

Saved `torch.export` programs hold these, so they are a format that later releases must read. The
text is JSON: the op's recipe, the names of the tensors, and the attributes. Each number in those is
written as 0 or 0.0, and its value is the next one in `integers` or `floats`, so it may be symbolic.

    {"op": {…}, "tensors": ["x"], "attributes": [["shape", [0, 0]], ["mode", "clip"]]}

A tensor that has the name of a float attribute overrides it. That is how a float may vary from run
to run of one graph. The number that it overrides has the same effect on the shapes of the outputs.
"""

from __future__ import annotations

import functools
import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from einsmith._dispatch import recipes
from einsmith._dispatch.dispatcher import Dispatcher
from einsmith._dispatch.outputs import Names
from einsmith.frontend.lazy import lazy
from einsmith.torch._shield import shielded
from einsmith.torch._tensors import is_float

_MAX_TEXTS = 4096
_DISPATCHERS: dict[str, Dispatcher] = {}
"""By the texts that this process wrote, so that a graph shares its kernels with eager calls."""


@dataclass(frozen=True, eq=False)
class Call:
    dispatcher: Dispatcher
    names: Names
    """Of its tensors."""
    attributes: Mapping[str, Any]
    """Numbers, which may be symbolic, strings, None, and tuples of numbers."""

    def __call__(self, *tensors: Tensor) -> list[Tensor]:
        """Runs it through PyTorch's dispatcher."""
        outputs: list[Tensor] = torch.ops.einsmith.call.default(list(tensors), *self.arguments)
        return outputs

    @lazy
    def arguments(self) -> tuple[str, list[Any], list[Any]]:
        """Those of `einsmith::call` that follow the tensors."""
        template, integers, floats = split_numbers(tuple(self.attributes.items()))
        return text_of(self.dispatcher, self.names, json.dumps(template)), integers, floats

    def inputs(self, tensors: Iterable[Any]) -> dict[str, Any]:
        """By name, without the tensors that stand for attributes."""
        attributes = self.dispatcher.binder.attributes
        return {name: t for name, t in zip(self.names, tensors) if name not in attributes}

    def floats(self, tensors: Iterable[Tensor]) -> list[str]:
        return [name for name, t in self.inputs(tensors).items() if is_float(t.dtype)]

    def derive(self, *step: Any) -> Call:
        return replace(self, dispatcher=self.dispatcher.derive(*step))

    @shielded
    def derivative(
        self, kind: str, wrt: Names, tensors: Sequence[Tensor], seeds: Sequence[Tensor | None]
    ) -> list[Tensor]:
        """Runs the gradient or the tangent, with a seed or None for each of its further inputs."""
        derived, floats = self.derive(kind, wrt), self.floats(tensors)
        own = len(self.dispatcher.definition.inputs(floats))
        names = derived.dispatcher.definition.inputs(floats)[own:]
        given = {name: seed for name, seed in zip(names, seeds) if seed is not None}
        return replace(derived, names=(*self.names, *given))(*tensors, *given.values())


def split_numbers(value: Any) -> tuple[Any, list[Any], list[Any]]:
    """`value` with zeros for its numbers, then its integers and its floats. Dynamo traces this."""
    if isinstance(value, tuple | list):
        template, integers, floats = [], [], []
        for item in value:
            own = split_numbers(item)
            template.append(own[0])
            integers += own[1]
            floats += own[2]
        return tuple(template), integers, floats
    if isinstance(value, int | torch.SymInt) and not isinstance(value, bool):
        return 0, [value], []
    if isinstance(value, float | torch.SymFloat):
        return 0.0, [], [value]
    return value, [], []


@functools.lru_cache(maxsize=_MAX_TEXTS)
def text_of(dispatcher: Dispatcher, names: Names, template: str) -> str:
    """`template` is JSON, as a cache would not tell 0 from 0.0 and from False."""
    fields = {
        "op": recipes.recipe(dispatcher),
        "tensors": names,
        "attributes": json.loads(template),
    }
    text = json.dumps(fields)
    if len(_DISPATCHERS) >= _MAX_TEXTS:
        _DISPATCHERS.clear()
    _DISPATCHERS.setdefault(text, dispatcher)
    return text


@functools.lru_cache(maxsize=_MAX_TEXTS)
def _parse(text: str) -> tuple[Dispatcher, Names, Any]:
    fields = json.loads(text)
    dispatcher = _DISPATCHERS.get(text) or recipes.restore(fields["op"])
    return dispatcher, tuple(fields["tensors"]), fields["attributes"]


def read_call(text: str, integers: Iterable[Any], floats: Iterable[Any]) -> Call:
    """The inverse of `Call.arguments`."""
    dispatcher, names, template = _parse(text)
    numbers = {int: iter(integers), float: iter(floats)}

    def filled(value: Any) -> Any:
        if isinstance(value, list):
            return tuple(map(filled, value))
        return next(numbers[type(value)]) if type(value) in numbers else value

    return Call(dispatcher, names, dict(filled(template)))
