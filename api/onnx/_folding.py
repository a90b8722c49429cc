"""Works out the small integer tensors from which a graph builds shapes, with sizes as elements.

    Concat(Unsqueeze(Gather(Shape(x), 0)), [12, 32])   ->   [N, 12, 32]

An operator that has no rule here is run on the reference backend, for fixed sizes.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from einsmith.frontend.ir.dtypes import BOOL
from einsmith.onnx._creation import constant_of, filling_of
from einsmith.onnx._node import Node
from einsmith.onnx._shapes import slices
from einsmith.onnx._sizes import Extent


def fold(node: Node) -> Any:
    """The elements of the node's first output as an array of objects, or None."""
    y, rule = node.y, _RULES.get(node.proto.op_type)
    if rule is None or any(x and x.dtype.is_float for x in (y, *_read(node))):
        return None
    try:
        found = np.array(rule(node), object).reshape(tuple(map(int, y.shape)))
    except (IndexError, ZeroDivisionError):
        return None
    if y.dtype is BOOL:
        return _each(bool, found)
    found = _each(lambda n: int(n) if isinstance(n, bool) else n, found)
    low, high = y.dtype.range
    return found if all(low <= n <= high for n in found.flat) else None


def _read(node: Node) -> Any:
    return () if node.proto.op_type in ("Shape", "Size") else node.inputs


def _each(function: Callable[..., Any], *arrays: Any) -> Any:
    return np.array(np.frompyfunc(function, len(arrays), 1)(*arrays), object)


def _input(node: Node, position: int = 0) -> Any:
    return node.values.elements(node[position])


def _elementwise(function: Callable[..., Any], node: Node) -> Any:
    return _each(function, *(_input(node, n) for n in range(len(node.inputs))))


def _quotient(a: Extent, b: Extent) -> Extent:
    """It rounds towards zero."""
    return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)


def _remainder(node: Node) -> Any:
    like_c = node.get("fmod")
    return _elementwise(lambda a, b: a - _quotient(a, b) * b if like_c else a % b, node)


def _gather(node: Node) -> Any:
    return np.take(_input(node), _each(int, _input(node, 1)).astype(np.int64), node.axis())


def _slice(node: Node) -> Any:
    found = _input(node)
    for axis, (first, count, step) in slices(node).items():
        found = np.take(found, int(first) + int(step) * np.arange(int(count)), axis)
    return found


def _product(node: Node) -> Any:
    axes = node.numbers(1, "axes") or range(node.x.rank * (not node.get("noop_with_empty_axes")))
    return np.prod(_input(node), tuple(map(int, axes)))


def _spread(elements: Any, node: Node) -> Any:
    return np.broadcast_to(elements, tuple(map(int, node.y.shape)))


_ELEMENTWISE: dict[str, Callable[..., Any]] = {
    "Abs": abs,
    "Add": operator.add,
    "And": operator.and_,
    "Div": _quotient,
    "Equal": operator.eq,
    "Greater": operator.gt,
    "GreaterOrEqual": operator.ge,
    "Less": operator.lt,
    "LessOrEqual": operator.le,
    "Max": lambda *items: max(items),
    "Min": lambda *items: min(items),
    "Mul": operator.mul,
    "Neg": operator.neg,
    "Not": operator.not_,
    "Or": operator.or_,
    "Sub": operator.sub,
    "Where": lambda condition, a, b: a if condition else b,
}
_RULES: dict[str, Callable[[Node], Any]] = {
    **{name: functools.partial(_elementwise, f) for name, f in _ELEMENTWISE.items()},
    **dict.fromkeys(["Cast", "CastLike", "Flatten", "Identity", "Reshape"], _input),
    **dict.fromkeys(["Squeeze", "Unsqueeze"], _input),
    "Concat": lambda n: np.concatenate([_input(n, k) for k in range(len(n.inputs))], n.axis()),
    "Constant": lambda node: np.asarray(constant_of(node)).astype(object),
    "ConstantOfShape": lambda node: _spread(np.asarray(filling_of(node)).item(), node),
    "Expand": lambda node: _spread(_input(node), node),
    "Gather": _gather,
    "Mod": _remainder,
    "ReduceProd": _product,
    "Shape": lambda node: _objects(node.x.shape[node.get("start") : node.get("end")]),
    "Size": lambda node: _objects([math.prod(node.x.shape)]),
    "Slice": _slice,
    "Transpose": lambda node: np.transpose(_input(node), node.get("perm")),
}


def _objects(items: Any) -> Any:
    return np.fromiter(items, object)
