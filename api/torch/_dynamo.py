"""A call as Dynamo traces it. Only this file imports Dynamo, which takes seconds."""

from __future__ import annotations

import collections
import json
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from einsmith._dispatch.dispatcher import Dispatcher
from einsmith._dispatch.labels import labelled
from einsmith.torch._arguments import as_tensor, binding, kind_of, sort
from einsmith.torch._call import split_numbers, text_of


def call(dispatcher: Dispatcher, inputs: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
    values, named, attributes = sort(dispatcher, inputs, keywords)
    template, integers, floats = split_numbers(tuple(attributes.items()))
    kinds = tuple([kind_of(value) for value in values])
    text, names, positions, types, outputs = describe(dispatcher.label, kinds, named, template)
    tensors = [as_tensor(dispatcher, k, values[n], t) for k, n, t in zip(names, positions, types)]
    ops = torch.ops.einsmith
    op = ops.bind if floats and not torch.compiler.is_exporting() else ops.call
    results = op.default(tensors, text, integers, floats)
    if len(outputs) == 1:
        return results[0]
    named_tuple: Any = collections.namedtuple
    return named_tuple("Outputs", outputs, rename=True)(*results)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def describe(label: str, kinds: Any, named: Any, template: Any) -> Any:
    dispatcher = labelled(label)
    found = binding(dispatcher, tuple(kinds), tuple(named), json.dumps(template))
    return text_of(dispatcher, found.names, json.dumps(template)), *found


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def store(label: str, method: str, *arguments: Any) -> str:
    """Keeps what a method gives as an attribute of its object, and gives the name of that."""
    owner = labelled(label)
    made = getattr(owner, method)(*arguments)
    setattr(owner, name := f"_made_{id(made)}", made)
    return name
