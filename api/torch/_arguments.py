"""Sorts the arguments of a call into tensors and attributes. Dynamo traces most of this."""

from __future__ import annotations

import functools
import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from einsmith._dispatch import arguments, bridges
from einsmith._dispatch.dispatcher import Dispatcher
from einsmith._dispatch.outputs import Names
from einsmith.dsl.diagnostics import ShapeError
from einsmith.frontend.ir import dtypes
from einsmith.torch import _tensors

_NUMBERS = (int, float, torch.SymInt, torch.SymFloat)
_LITERALS = (*_NUMBERS, complex, list, tuple, range)
_KINDS = {"bool": False, "int": 0, "uint": 2**63, "float": 0.0, "complex": 0j}
"""A Python number of each kind. A list is of the last kind that any of its numbers has."""


class Binding(NamedTuple):
    """What a call's inputs are to its op, which depends only on their types."""

    names: Names
    """Of the inputs that are given, in the op's order."""
    positions: tuple[int, ...]
    """Where each of those is among the inputs as they were passed."""
    types: tuple[torch.dtype, ...]
    outputs: Names


def sort(
    dispatcher: Dispatcher, inputs: Sequence[Any], keywords: Mapping[str, Any]
) -> tuple[list[Any], Names, dict[str, Any]]:
    """The inputs as tensors or literals, the names of the last of them, and the attributes."""
    known = dispatcher.binder.attributes
    attributes = {k: _attribute(dispatcher, k, v) for k, v in keywords.items() if k in known}
    named = {k: v for k, v in keywords.items() if k not in known}
    values = [_input(dispatcher, n, value) for n, value in enumerate(inputs)]
    values += [_input(dispatcher, name, value) for name, value in named.items()]
    return values, tuple(named), attributes


def _attribute(dispatcher: Dispatcher, name: str, value: Any) -> Any:
    if value is None or isinstance(value, (str, *_NUMBERS)):
        return value
    if isinstance(value, list | tuple | range):
        return tuple([_attribute(dispatcher, name, item) for item in value])
    if isinstance(value, torch.dtype):
        return str(value).removeprefix("torch.")
    if isinstance(value, type):
        return value.__name__ if issubclass(value, np.generic) else np.dtype(value).name
    found = dispatcher.binder.attribute(name, value)
    return found.name if isinstance(found, dtypes.DType) else found


def _input(dispatcher: Dispatcher, place: int | str, value: Any) -> Any:
    """Another library's array is copied if a gradient may need it, as it could change unseen."""
    if isinstance(value, Tensor):
        _tensors.check_dense(value)
        return value
    if torch.compiler.is_dynamo_compiling() and isinstance(value, np.ndarray):
        return torch.from_numpy(value).clone()
    if not isinstance(value, np.generic) and (
        value is None or isinstance(value, (str, *_LITERALS))
    ):
        return value
    names: Mapping[Any, str] = dict(enumerate(dispatcher.definition.inputs(())))
    array = arguments.as_array(names.get(place, str(place)), value, dispatcher.binder.span)
    if not isinstance(array, np.ndarray):
        return _tensors.adopt(array).clone() if torch.is_grad_enabled() else _tensors.adopt(array)
    in_place = array.flags.writeable and all(stride >= 0 for stride in array.strides)
    return _tensors.adopt(array if in_place and not torch.is_grad_enabled() else array.copy())


def kind_of(value: Any) -> Any:
    """What `binding` needs to know of an input."""
    if isinstance(value, Tensor):
        return value.dtype
    if value is None:
        return None
    if isinstance(value, list | tuple | range):
        kinds = [kind_of(item) for item in value] or ["float"]
        return [kind for kind in _KINDS if kind in kinds or kind == "bool"][-1]
    if isinstance(value, bool | np.bool_):
        return "bool"
    if isinstance(value, int | np.integer | torch.SymInt):
        return "uint" if not isinstance(value, torch.SymInt) and value >= 2**63 else "int"
    return "complex" if isinstance(value, complex | np.complexfloating) else "float"


@functools.lru_cache(maxsize=4096)
def binding(dispatcher: Dispatcher, kinds: tuple[Any, ...], named: Names, template: str) -> Binding:
    """`named` are the last inputs, and `template` is the JSON of the attributes."""
    values = [
        bridges.unread((), _tensors.element_type(kind).numpy)
        if isinstance(kind, torch.dtype)
        else _KINDS.get(kind)
        for kind in kinds
    ]
    count = len(values) - len(named)
    keywords = dict(zip(named, values[count:])) | dict(json.loads(template))
    arrays, _ = dispatcher.binder.bind(values[:count], keywords)
    floats = arguments.float_names(arrays)
    passed = [*dispatcher.definition.inputs(floats)[:count], *named]
    return Binding(
        tuple(arrays),
        tuple(map(passed.index, arrays)),
        tuple(_tensors.torch_type(array.dtype) for array in arrays.values()),
        tuple(dispatcher.definition.outputs(floats)),
    )


def as_tensor(dispatcher: Dispatcher, name: str, value: Any, dtype: torch.dtype) -> Tensor:
    """An input that may be a number or a list."""
    if isinstance(value, Tensor):
        return value
    if not (torch.compiler.is_dynamo_compiling() or _tensors.is_symbolic(value)):
        element = _tensors.element_type(dtype)
        tensor: Tensor = _tensors.adopt(
            arguments.adopt(name, value, element, dispatcher.binder.span)
        )
        return tensor
    kind = kind_of(value)
    if not _tensors.is_float(dtype) and (
        kind == "float" or (kind != "bool" and dtype is torch.bool)
    ):
        raise ShapeError(f"`{name}` must be {dtype}, which cannot hold its values")
    if kind == "float" and isinstance(value, _NUMBERS):
        return _tensors.of_float(value).to(dtype)
    return torch.tensor(value, dtype=dtype, device="cpu")
