"""What the bridges to PyTorch and JAX have in common. Neither is imported before its framework."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

from einsmith.backends.cuda.arrays import AnyArray, DeviceArray, row_major
from einsmith.frontend.semantics import Array

if TYPE_CHECKING:
    from einsmith._op import Op


class Bridge(Protocol):
    def owns(self, value: Any) -> bool: ...

    def stand_in(self, value: Any) -> Array:
        """`unread` with the shape and type of one of the framework's arrays."""

    def view(self, value: Any) -> AnyArray: ...

    def adopt(self, array: AnyArray) -> Any:
        """The inverse of `view`."""

    def call(self, op: Op, inputs: Sequence[Any], keywords: Mapping[str, Any], out: Any) -> Any:
        """Runs `op` as one of the framework's own."""


def find(*values: Any) -> Bridge | None:
    """`torch.compile` traces this."""
    for value in values:
        if "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor):
            from einsmith.torch import _bridge

            return _bridge
        if "jax" in sys.modules and isinstance(value, sys.modules["jax"].Array):
            from einsmith import _jax

            return _jax
    return None


def through(bridge: Bridge, function: Callable[..., Any], /, *args: Any, **keywords: Any) -> Any:
    """Calls a function of NumPy or device arrays on a framework's, outside its differentiation."""
    originals: dict[int, Any] = {}

    def view(value: Any) -> Any:
        if not bridge.owns(value):
            return value
        originals[id(array := bridge.view(value))] = value
        return array

    def adopt(value: Any) -> Any:
        if id(value) in originals:
            return originals[id(value)]
        return bridge.adopt(value) if isinstance(value, np.ndarray | DeviceArray) else value

    args, keywords = _mapped(view, (args, keywords))
    return _mapped(adopt, function(*args, **keywords))


def _mapped(change: Callable[[Any], Any], tree: Any) -> Any:
    if isinstance(tree, dict):
        return {key: _mapped(change, item) for key, item in tree.items()}
    if isinstance(tree, tuple | list):
        return getattr(tree, "_make", type(tree))(_mapped(change, item) for item in tree)
    return change(tree)


def unread(shape: Sequence[int], dtype: np.dtype[Any]) -> Array:
    """A row-major array without memory, to plan with, or to pass where a kernel does not look."""
    strides = row_major(tuple(shape), dtype.itemsize)
    return np.lib.stride_tricks.as_strided(np.empty(1, f"u{dtype.itemsize}"), shape, strides).view(
        dtype
    )


def by_name(
    bridge: Bridge, op: Op, inputs: Sequence[Any], keywords: Mapping[str, Any]
) -> tuple[dict[str, Any], dict[str, Any], list[str]]:
    """The framework's arrays, the other arguments, and the names of the outputs."""
    args, named = _mapped(
        lambda x: bridge.stand_in(x) if bridge.owns(x) else x, (inputs, dict(keywords))
    )
    floats = op._binder.floats(args, named)
    given = dict(zip(op._definition.inputs(floats), inputs)) | dict(keywords)
    arrays = {name: value for name, value in given.items() if bridge.owns(value)}
    others = {name: value for name, value in given.items() if name not in arrays}
    return arrays, others, op._definition.outputs(floats)
