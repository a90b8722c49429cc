"""Gathers and scatters."""

from __future__ import annotations

from collections.abc import Sequence

from einsmith.frontend.ir.dtypes import I64
from einsmith.onnx._node import Node, Rule
from einsmith.onnx._sizes import Extent
from einsmith.onnx._values import indices, listed, literal, ranges, replaced


def _from_either_end(index: str, extent: Extent) -> str:
    return f"{index} + where({index} < 0, {extent}, 0)"


def _along_axis(node: Node) -> list[str]:
    """The subscripts of the data, where the second input gives the one of `axis`."""
    axis = node.axis()
    index = _from_either_end(node[1].at(node.i), node.x.shape[axis])
    return replaced(node.i, axis, index)


def _coordinates(node: Node, own: Sequence[str], batch: int = 0) -> list[str]:
    """The subscripts of the data that the last axis of the second input picks, at `own`."""
    row, depth = own[: node[1].rank - 1], node[1].shape[-1]
    picked = (
        _from_either_end(node[1].at([*row, k]), node.x.shape[batch + k]) for k in range(depth)
    )
    return [*own[:batch], *picked, *own[len(row) :]]


def _scatter(node: Node, subscripts: Sequence[str]) -> str:
    """`subscripts` is where each of the updates goes."""
    x, updates = node.x, node[2]
    own = indices(updates.rank)
    loop = f" for {listed(ranges(own, updates.shape))}" if own else ""
    combine = node.choice(
        "reduction", {"none": "", "add": "+=", "max": "max=", "min": "min="}, "none"
    )
    target = node.local("scattered", x.shape, x.dtype.computed if combine else I64)
    target.lines.append(f"let {target.name}: {target.type}")
    if combine:
        target.lines.append(f"{target.at(node.i)} {combine} {x.at(node.i)}")
        target.lines.append(f"{target.at(subscripts)} {combine} {updates.at(own)}{loop}")
        return target.at(node.i)
    # Of updates that collide, the last one wins.
    shape, last = literal(updates.shape), target.at(node.i)
    target.lines.append(
        f"{target.at(subscripts)} max= {f'ravel(({listed(own)},), {shape})' if own else 0}{loop}"
    )
    winner = updates.at([f"*(unravel({last}, {shape}))"] if own else [])
    return f"where({last} >= 0, {winner}, {x.at(node.i)})"


def _scatter_elements(node: Node) -> str:
    return _scatter(node, _along_axis(node))


RULES: dict[str, Rule] = {
    "Gather": lambda node: node.y.call("take", node.x, node[1], axis=node.axis()),
    "GatherElements": lambda node: node.x.at(_along_axis(node)),
    "GatherND": lambda node: node.x.at(_coordinates(node, node.i, node.get("batch_dims", 0))),
    "Scatter": _scatter_elements,
    "ScatterElements": _scatter_elements,
    "ScatterND": lambda node: _scatter(node, _coordinates(node, indices(node[2].rank))),
}
