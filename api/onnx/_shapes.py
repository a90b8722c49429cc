"""Operators that move elements about."""

from __future__ import annotations

import itertools

from einsmith.onnx._node import Node, Rule
from einsmith.onnx._sizes import Extent
from einsmith.onnx._values import literal, replaced


def _reshape(node: Node) -> object:
    node.read |= {"allowzero", "axes", "axis"}
    return node.y.call("reshape", node.x, shape=node.y.shape)


def _transpose(node: Node) -> str:
    order = node.get("perm") or range(node.x.rank)[::-1]
    return node.x.at([node.i[order.index(axis)] for axis in range(node.x.rank)])


def _tile(node: Node) -> str:
    return node.x.at([f"{index} % {n}" for index, n in zip(node.i, node.x.shape)])


def _concat(node: Node) -> str:
    axis, parts = node.axis(), [value for value in node.inputs if value]
    starts = [0, *itertools.accumulate(part.shape[axis] for part in parts)]

    def among(low: int, high: int) -> str:
        if high - low == 1:
            return parts[low].at(replaced(node.i, axis, f"i{axis} - {starts[low]}"))
        middle = (low + high) // 2
        return f"where(i{axis} < {starts[middle]}, {among(low, middle)}, {among(middle, high)})"

    return among(0, len(parts))


def _split(node: Node) -> None:
    node.read |= {"num_outputs", "split"}
    axis = node.axis()
    start: Extent = 0
    for part in node.outputs:
        if part is None:
            raise node.refusal("an unnamed output")
        part.define(node.x.at(replaced(node.i, axis, f"i{axis} + {start}")))
        start += part.shape[axis]


def slices(node: Node) -> dict[int, tuple[Extent, Extent, int]]:
    """For each axis that a Slice cuts, the first position, the count and the step."""
    starts, ends, found = node.numbers(1, "starts"), node.numbers(2, "ends"), {}
    axes, steps = node.numbers(3, "axes") or range(len(starts)), node.numbers(4)
    for axis, start, end, step in zip(axes, starts, ends, map(int, steps or [1] * len(starts))):
        extent = node.x.shape[axis]
        last = extent - (step < 0)
        first, stop = _within(start, extent, 0, last), _within(end, extent, -(step < 0), last)
        distance, stride = stop - first if step > 0 else first - stop, abs(step)
        count = (distance + stride - 1) // stride if distance >= 0 and extent else 0
        found[int(axis) % node.x.rank] = first, count, step
    return found


def _within(position: Extent, extent: Extent, low: int, high: Extent) -> Extent:
    """A position that may count from the end, clamped. It asks only what it must about sizes."""
    if position < 0:
        return min(low if extent < low - position else position + extent, high)
    return min(position, high)


def _slice(node: Node) -> str:
    subscripts = node.i
    for axis, (first, _, step) in slices(node).items():
        subscripts[axis] = f"{first} + {literal(step)} * {subscripts[axis]}"
    return node.x.at(subscripts)


_PADDINGS = {
    "constant": "{i}",
    "edge": "minimum(maximum({i}, 0), {n} - 1)",
    "reflect": "minimum(({i}) % (2 * {n} - 2), -({i}) % (2 * {n} - 2))",
    "wrap": "({i}) % {n}",
}


def _pad(node: Node) -> str:
    """Negative amounts crop, before the other ends are padded."""
    pads, subscripts, form = node.numbers(1, "pads"), node.i, node.choice("mode", _PADDINGS)
    axes = node.numbers(3) or range(node.x.rank)
    for axis, before, after in zip(axes, pads, pads[len(axes) :]):
        left = node.x.shape[axis] + min(before, 0) + min(after, 0)
        inner = form.format(i=f"{subscripts[axis]} - {max(before, 0)}", n=left)
        subscripts[axis] = f"{inner} + {-before}" if before < 0 else inner
    if node.get("mode") != "constant" or not subscripts:
        return node.x.at(subscripts)
    given = node.optional(2)
    filling = given.spread(node.i) if given else literal(node.get("value", 0))
    return f"{node.x.at(subscripts)} ?? {node.x.dtype}({filling})"


def _blocks(op: str, node: Node) -> object:
    mode = node.choice("mode", {"DCR": "DCR", "CRD": "CRD"}, "DCR")
    return node.y.call(op, node.x, block=node.get("blocksize"), mode=mode)


def _triangle(node: Node) -> str:
    k = given.spread(node.i) if (given := node.optional(1)) else 0
    kept = f"{node.i[-1]} - {node.i[-2]} {'>=' if node.get('upper') else '<='} {k}"
    return f"where({kept}, {node.x.at(node.i)}, {node.x.dtype}(0))"


RULES: dict[str, Rule] = {
    **dict.fromkeys(["Flatten", "Reshape", "Squeeze", "Unsqueeze"], _reshape),
    "Concat": _concat,
    "DepthToSpace": lambda node: _blocks("depth_to_space", node),
    "Expand": lambda node: node.x.spread(node.i),
    "Pad": _pad,
    "Slice": _slice,
    "SpaceToDepth": lambda node: _blocks("space_to_depth", node),
    "Split": _split,
    "Tile": _tile,
    "Transpose": _transpose,
    "Trilu": _triangle,
}
