"""What the bridges to PyTorch and JAX have in common."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from einsmith._dispatch.arguments import Attribute, float_names
from einsmith._dispatch.dispatcher import Dispatcher
from einsmith.backends.cuda.arrays import AnyArray, DeviceArray, row_major
from einsmith.frontend.ir.semantics import Array


@dataclass(frozen=True)
class Views:
    """How a framework's arrays become those that a plan takes, without copies."""

    owns: Callable[[Any], bool]
    view: Callable[[Any], AnyArray]
    adopt: Callable[[AnyArray], Any]
    """The inverse of `view`."""

    def through(self, function: Callable[..., Any], /, *args: Any, **keywords: Any) -> Any:
        """Calls a function of NumPy or device arrays on the framework's."""
        originals: dict[int, Any] = {}

        def view(value: Any) -> Any:
            if not self.owns(value):
                return value
            originals[id(array := self.view(value))] = value
            return array

        def adopt(value: Any) -> Any:
            if id(value) in originals:
                return originals[id(value)]
            return self.adopt(value) if isinstance(value, np.ndarray | DeviceArray) else value

        args, keywords = _mapped(view, (args, keywords))
        return _mapped(adopt, function(*args, **keywords))


def _mapped(change: Callable[[Any], Any], tree: Any) -> Any:
    if isinstance(tree, dict):
        return {key: _mapped(change, item) for key, item in tree.items()}
    if isinstance(tree, tuple | list):
        return getattr(tree, "_make", type(tree))(_mapped(change, item) for item in tree)
    return change(tree)


def unread(shape: Sequence[int], dtype: np.dtype[Any], strides: Sequence[int] = ()) -> Array:
    """An array without memory, to plan with. `strides` count elements; the default is row-major."""
    steps = [n * dtype.itemsize for n in strides] or row_major(tuple(shape), dtype.itemsize)
    one = np.empty(1, dtype if dtype.kind == "c" else f"u{dtype.itemsize}")
    return np.lib.stride_tricks.as_strided(one, shape, steps).view(dtype)


def by_name(
    dispatcher: Dispatcher,
    inputs: Sequence[Any],
    keywords: Mapping[str, Any],
    stand_in: Callable[[Any], Any],
) -> tuple[dict[str, Any], dict[str, AnyArray], dict[str, Attribute]]:
    """A call's arguments by name, and its inputs and attributes as the op takes them.

    `stand_in` replaces a framework's array by one from `unread`, and leaves other values alone.
    """
    binder, definition = dispatcher.binder, dispatcher.definition
    arrays, attributes = binder.bind(*_mapped(stand_in, (tuple(inputs), dict(keywords))))
    given = dict(zip(definition.inputs(float_names(arrays)), inputs)) | dict(keywords)
    return given, arrays, attributes
