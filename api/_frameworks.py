"""Finds the bridge for a call's arrays. No bridge is imported before its framework."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

from einsmith._dispatch.dispatcher import Dispatcher
from einsmith._dispatch.lists import Lists
from einsmith.dsl.diagnostics import Span
from einsmith.frontend.ir.semantics import Array


class Bridge(Protocol):
    def owns(self, value: Any) -> bool: ...

    def stand_in(self, value: Any) -> Array:
        """An array without memory that has the shape and type of one of the framework's."""

    def through(self, function: Callable[..., Any], /, *args: Any, **keywords: Any) -> Any:
        """Calls a function of NumPy or device arrays, outside the framework's differentiation."""

    def call(
        self, dispatcher: Dispatcher, inputs: Sequence[Any], keywords: Mapping[str, Any], out: Any
    ) -> Any:
        """Runs an op as one of the framework's own."""

    def call_on_lists(self, lists: Lists) -> Any:
        """Runs all the items of `op.map` at once, or gives None if each must be a `call`."""

    def output_names(
        self, dispatcher: Dispatcher, inputs: Sequence[Any], keywords: Mapping[str, Any]
    ) -> tuple[str, ...]:
        """Those of the results of `call`."""

    def delivery(self, name: str, value: Any, span: Span, *, out: Any) -> Callable[[], object]:
        """Checks the `out` for a finished result, and gives the function that copies it there."""


def find(*values: Any) -> Bridge | None:
    """`torch.compile` traces this."""
    for value in values:
        if "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor):
            from einsmith.torch import _bridge as torch_bridge

            return torch_bridge
        if "jax" in sys.modules and isinstance(value, sys.modules["jax"].Array):
            from einsmith.jax import _bridge as jax_bridge

            return jax_bridge
    return None


def is_jax(bridge: Bridge) -> bool:
    """JAX has a convention of its own for complex gradients."""
    return bridge is sys.modules.get("einsmith.jax._bridge")


def is_dynamo_tracing() -> bool:
    """Whether `torch.compile` is reading the calling code, rather than running it."""
    torch = sys.modules.get("torch")
    return bool(torch and torch.compiler.is_dynamo_compiling())


def make(owner: object, label: str, method: str, *arguments: Any) -> Any:
    """Calls a method that makes an op. Dynamo cannot trace that, but it can read the op."""
    if is_dynamo_tracing():
        from einsmith.torch import _dynamo

        return getattr(owner, _dynamo.store(label, method, *arguments))
    return getattr(owner, method)(*arguments)
