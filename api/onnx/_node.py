"""A node of a graph, as the rule that translates it sees it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import onnx

from einsmith.frontend.ir.dtypes import DType
from einsmith.onnx._sizes import Extent
from einsmith.onnx._values import UnsupportedError, Value, Values, indices, literal


@dataclass
class Node:
    values: Values
    proto: Any
    version: int
    """The operator set that last changed the operator."""
    inputs: Sequence[Value | None]
    outputs: Sequence[Value | None]
    attributes: Mapping[str, Any]
    read: set[str] = field(default_factory=set)

    @property
    def x(self) -> Value:
        return self[0]

    @property
    def y(self) -> Value:
        assert self.outputs[0]
        return self.outputs[0]

    @property
    def i(self) -> list[str]:
        """The indices of the first output."""
        return indices(self.y.rank)

    def __getitem__(self, position: int) -> Value:
        value = self.inputs[position]
        assert value
        return value

    def optional(self, position: int) -> Value | None:
        return self.inputs[position] if position < len(self.inputs) else None

    def give(self, position: int, expression: str) -> None:
        """Defines an output, if the graph takes it."""
        if position < len(self.outputs) and (output := self.outputs[position]):
            output.define(expression)

    def get(self, name: str, default: Any = None) -> Any:
        """An attribute. A node with one that its rule does not read is refused."""
        self.read.add(name)
        if name not in self.attributes:
            return default
        value = onnx.helper.get_attribute_value(self.attributes[name])
        return value.decode(errors="replace") if isinstance(value, bytes) else value

    def coefficient(self, name: str) -> str:
        """A float attribute. Beside integers it avoids a plain float, which makes them `f32`."""
        value = self.get(name)
        if self.x.dtype.is_float:
            return literal(value)
        is_whole = value % 1 == 0 and abs(value) < 2**63
        return literal(int(value)) if is_whole else f"f64({literal(value)})"

    def choice(self, name: str, options: Mapping[Any, Any], default: Any = None) -> Any:
        if (value := self.get(name, default)) not in options:
            raise self.refusal(f"{name} = {value!r}")
        return options[value]

    def axis(self, rank: int | None = None, default: int = 0) -> int:
        return int(self.get("axis", default) % max(rank or self.x.rank, 1))

    def numbers(self, position: int, attribute: str = "") -> Any:
        """The elements of an input that decides shapes, or the attribute that it once was."""
        value = self.optional(position)
        return self.values.elements(value).ravel().tolist() if value else self.get(attribute)

    def local(self, hint: str, shape: Sequence[Extent], dtype: DType | None = None) -> Value:
        return self.values.new(hint, dtype or self.x.dtype.computed, shape)

    def refusal(self, what: str) -> UnsupportedError:
        return UnsupportedError(f"the operator {self.proto.op_type} is not supported with {what}")


Rule = Callable[[Node], object]
"""Gives the expression for the first output, or else defines the outputs itself."""
