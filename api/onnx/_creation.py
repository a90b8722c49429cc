"""Constants, ranges and random numbers."""

from __future__ import annotations

import math
import struct
from typing import Any

import numpy as np
from onnx import numpy_helper

from einsmith.frontend.ir.dtypes import F64
from einsmith.onnx._node import Node, Rule
from einsmith.onnx._values import listed, literal

_MAX_WRITTEN_OUT = 16


def _tensor(node: Node, array: Any) -> str:
    array = np.asarray(array, node.y.dtype.numpy)
    if array.size == 1:
        return literal(array.item())
    if array.dtype == np.int64 and array.ndim == 1 and 0 < array.size <= _MAX_WRITTEN_OUT:
        return f"{literal(array.tolist())}[i0]"
    return node.values.given("constant", array).at(node.i)


def constant_of(node: Node) -> Any:
    if (tensor := node.get("value")) is not None:
        return numpy_helper.to_array(tensor)
    given = (node.get(f"value_{kind}") for kind in ("float", "floats", "int", "ints"))
    return next((value for value in given if value is not None), 0)


def filling_of(node: Node) -> Any:
    tensor = node.get("value")
    return 0 if tensor is None else numpy_helper.to_array(tensor)


def _shape(node: Node) -> str:
    sizes = node.x.shape[node.get("start") : node.get("end")]
    return f"{literal(sizes)}[i0]" if sizes[1:] else literal(sum(sizes))


def _range(node: Node) -> str:
    node.get("stash_type")
    return f"{node[0].spread(node.i)} + i0 * {node[2].spread(node.i)}"


def _eye(node: Node) -> str:
    node.get("dtype")
    return f"i1 - i0 == {literal(node.get('k'))}"


def _one_hot(node: Node) -> str:
    axis = node.axis(node.y.rank)
    index = f"i64({node.x.at(node.i[:axis] + node.i[axis + 1 :])})"
    hit = f"{index} == i{axis} or {index} == i{axis} - {node.y.shape[axis]}"
    return f"where({hit}, {node[2].at([1])}, {node[2].at([0])})"


def _draw(node: Node, function: str) -> str:
    """A node without a seed gets a new one at each run."""
    node.read |= {"dtype", "shape", "sample_size"}
    if (given := node.get("seed")) is None:
        value = node.values.given("seed", np.zeros((), np.int64))
        node.values.seeds.append(value)
        seed = value.name
    else:
        seed = literal(struct.unpack("q", struct.pack("d", given))[0])
    return f"{function}({listed([seed, *node.i])})"


def _uniform(node: Node) -> str:
    low, high = node.get("low"), node.get("high")
    return f"{literal(low)} + {literal(high - low)} * {_draw(node, 'uniform')}"


def _normal(node: Node) -> str:
    return f"{literal(node.get('mean'))} + {literal(node.get('scale'))} * {_draw(node, 'normal')}"


def _multinomial(node: Node) -> str:
    shares = node.local("shares", node.x.shape).call("softmax", node.x)
    wide = node.local("wide", node.x.shape, F64).define(shares.at(node.i))
    up_to = node.local("up_to", node.x.shape, F64).call("cumsum", wide, axis=1)
    last = node.x.shape[1] - 1
    reached = f"{_draw(node, 'uniform')} * {up_to.at(['i0', last])}"
    return f"first[k < {last}]({up_to.at(['i0', 'k'])} > {reached})"


def _dropout(node: Node) -> str:
    node.read |= {"ratio", "seed"}
    x = node.x.at(node.i)
    if not any(node.numbers(2) or ()):
        node.give(1, "true")
        return x
    ratio = given.name if (given := node.optional(1)) else 0.5
    kept = f"{_draw(node, 'uniform')} >= f32({ratio})"
    node.give(1, kept)
    return f"where({kept}, {x} / (1 - {node.x.dtype.computed}({ratio})), 0)"


RULES: dict[str, Rule] = {
    "Constant": lambda node: _tensor(node, constant_of(node)),
    "ConstantOfShape": lambda node: _tensor(node, filling_of(node)),
    "Dropout": _dropout,
    "EyeLike": _eye,
    "Multinomial": _multinomial,
    "OneHot": _one_hot,
    "RandomNormal": _normal,
    "RandomNormalLike": _normal,
    "RandomUniform": _uniform,
    "RandomUniformLike": _uniform,
    "Range": _range,
    "Shape": _shape,
    "Size": lambda node: literal(math.prod(node.x.shape)),
}
