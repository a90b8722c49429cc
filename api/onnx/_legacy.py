"""Rewrites a node of operator sets 1 to 6 as one of set 7, which the rules translate.

    Add<broadcast = 1, axis = 1>(x: [2, 3, 4], b: [3])   ->   Add(x, b: [3, 1])

`onnx.version_converter` needs the shapes of a model, which are known only once it has inputs.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper

from einsmith.dsl.diagnostics import ShapeError
from einsmith.onnx._values import UnsupportedError, Value, Values

OLDEST_SET = 7

_WITHOUT_EFFECT = ("broadcast", "consumed_inputs", "is_test", "output_sequence")
_BINARY = ("Add", "And", "Div", "Equal", "Greater", "Less", "Mul", "Or", "Pow", "Sub", "Xor")
_FIRST_DEFAULTS: dict[str, dict[str, float]] = {
    "Clip": {"min": -math.inf, "max": math.inf},
    "Concat": {"axis": 1},
    "Selu": {"alpha": 1.6732, "gamma": 1.0507},
}
"""Where version 1 of an operator has other defaults than the next."""


def check(proto: Any, version: int) -> None:
    """Refuses a node that has no counterpart in set 7."""
    name, attributes = proto.op_type, _attributes(proto)
    is_first = onnx.defs.get_schema(name, version).since_version == 1
    if name in ("BatchNormalization", "Dropout") and not attributes.get("is_test"):
        what, note = f"{name} in training mode", "set `is_test = 1` for inference"
    elif is_first and (
        name in ("Pad", "Tile")
        or (name == "Split" and len(proto.input) > 1)
        or (name == "LpPool" and attributes.get("p", 2) % 1)
    ):
        what, note = f"this form of {name}", f"convert the model to operator set {OLDEST_SET}"
    else:
        return
    raise UnsupportedError(f"{what} is not supported in operator set {version}", note=note)


def upgraded(
    proto: Any, version: int, inputs: Sequence[Value | None], values: Values
) -> tuple[Any, list[Value | None]]:
    """The node of set 7, and its inputs."""
    name, attributes, inputs = proto.op_type, _attributes(proto), list(inputs)
    if onnx.defs.get_schema(name, version).since_version == 1:
        attributes = _FIRST_DEFAULTS.get(name, {}) | attributes
        if name == "Cast":
            attributes["to"] = _type_code(attributes["to"].decode(errors="replace"))
        elif name == "LpPool" and "p" in attributes:
            attributes["p"] = int(attributes["p"])
        elif name == "Reshape":
            inputs.append(values.given("shape", np.array(attributes.pop("shape", []), np.int64)))
    if name in (*_BINARY, "PRelu"):
        a, b = inputs
        assert a and b
        axis = attributes.pop("axis", None)
        if name == "PRelu" and b.shape == a.shape[1:2]:  # It has a slope for each channel.
            inputs[1] = _aligned(name, a, b, 1, values)
        elif attributes.get("broadcast") and math.prod(b.shape) != 1:
            inputs[1] = _aligned(name, a, b, a.rank - b.rank if axis is None else axis, values)
    names = [value.name if value else "" for value in inputs]
    node = helper.make_node(name, names, proto.output, proto.name)
    declared = onnx.defs.get_schema(name, OLDEST_SET).attributes
    for key, value in attributes.items():
        if key not in _WITHOUT_EFFECT:
            kind: Any = declared[key].type
            node.attribute.append(helper.make_attribute(key, value, attr_type=kind.value))
    return node, inputs


def _aligned(operator: str, a: Value, b: Value, axis: int, values: Values) -> Value:
    """`b` with trailing axes of size 1, so that it broadcasts against `a` from `axis` on."""
    start = axis + a.rank if axis < 0 and b.rank <= a.rank else axis
    if not 0 <= start <= a.rank - b.rank:
        message = f"{operator} cannot broadcast {b.type} to {a.type} from axis {axis}"
        raise ShapeError(message)
    shape = b.shape + (1,) * (a.rank - b.rank - start)
    return values.new("aligned", b.dtype, shape).call("reshape", b, shape=shape)


def _attributes(proto: Any) -> dict[str, Any]:
    return {attribute.name: helper.get_attribute_value(attribute) for attribute in proto.attribute}


def _type_code(name: str) -> int:
    codes = dict(onnx.TensorProto.DataType.items())
    if name.upper() not in codes:
        raise UnsupportedError(f"the operator Cast is not supported with to = {name!r}")
    return int(codes[name.upper()])
