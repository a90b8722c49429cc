"""Convolutions and pooling."""

from __future__ import annotations

import math
from collections.abc import Sequence

from einsmith.onnx._node import Node, Rule
from einsmith.onnx._norms import norm
from einsmith.onnx._sizes import Extent
from einsmith.onnx._values import indices, listed, literal, ranges, reduced

_SAME = ("SAME_UPPER", "SAME_LOWER")


class _Window:
    def __init__(self, node: Node, small: Sequence[Extent], large: Sequence[Extent]) -> None:
        """It has `small` positions along the spatial axes of the sizes `large`."""
        count = len(small)
        self.shape = node.get("kernel_shape") or list(node[1].shape[2:])
        self.strides = node.get("strides") or [1] * count
        self.dilations = node.get("dilations") or [1] * count
        pads = node.get("pads") or [0] * 2 * count
        self.before, self.after = pads[:count], pads[count:]
        mode = node.get("auto_pad")
        if mode in _SAME or node.get("output_shape"):
            extra = node.get("output_padding") or [0] * count
            parts = zip(small, self.strides, self.shape, self.dilations, extra, large)
            totals = [max((o - 1) * s + (k - 1) * d + 1 + e - n, 0) for o, s, k, d, e, n in parts]
            self.before = [(total + (mode != "SAME_UPPER")) // 2 for total in totals]
            self.after = [total - before for total, before in zip(totals, self.before)]
        self.offsets = indices(count, "r")
        self.ranges = ranges(self.offsets, self.shape)

    def positions(self, offsets: Sequence[str]) -> list[str]:
        parts = enumerate(zip(self.strides, offsets, self.dilations, self.before), 2)
        return [f"{s} * i{axis} + {d} * {r} - {p}" for axis, (s, r, d, p) in parts]


def _resize(node: Node, extents: Sequence[Extent]) -> None:
    """Corrects the spatial sizes that ONNX's shape inference gave the outputs."""
    for output in filter(None, node.outputs):
        output.shape = (*output.shape[:2], *extents)


def _convolve(node: Node) -> object:
    x, window = node.x, _Window(node, node.y.shape[2:], node.x.shape[2:])
    pad = window.before
    if window.before != window.after:
        pairs = [(0, 0), (0, 0), *zip(window.before, window.after)]
        padded = node.local("padded", [n + sum(pair) for n, pair in zip(x.shape, pairs)])
        x, pad = padded.call("pad", x, pad_width=[n for pair in pairs for n in pair]), 0
    steps = {"stride": window.strides, "dilation": window.dilations, "groups": node.get("group")}
    return node.y.call("conv", x, *node.inputs[1:], pad=pad, **steps)


def _deconvolve(node: Node) -> str:
    node.read |= {"output_padding", "output_shape"}
    if node.get("auto_pad") in _SAME and not node.get("output_shape"):
        # ONNX's shape inference lets `output_padding` take a size beyond the one that is defined.
        strides = node.get("strides") or [1] * (node.x.rank - 2)
        parts = zip(node.y.shape[2:], node.x.shape[2:], strides)
        _resize(node, [min(inferred, n * stride) for inferred, n, stride in parts])
    window = _Window(node, node.x.shape[2:], node.y.shape[2:])
    steps = {"stride": window.strides, "dilation": window.dilations, "groups": node.get("group")}
    whole = node.local("uncropped", ()).call("conv_transpose", node.x, node[1], **steps)
    inner = [f"{index} + {before}" for index, before in zip(node.i[2:], window.before)]
    bias = f" + {given.at(['i1'])}" if (given := node.optional(2)) else ""
    return f"{whole.at(['i0', 'i1', *inner])} ?? 0{bias}"


def _pooling(node: Node) -> tuple[_Window, str]:
    """And the read of an element, which may be out of range."""
    if node.get("ceil_mode"):
        # No window starts in the far padding. Before operator set 22 the inference counts some.
        count = node.x.rank - 2
        strides, pads = node.get("strides") or [1] * count, node.get("pads") or [0] * count
        parts = zip(node.y.shape[2:], node.x.shape[2:], pads, strides)
        _resize(node, [min(o, (n + before - 1) // s + 1) for o, n, before, s in parts])
    window = _Window(node, node.y.shape[2:], node.x.shape[2:])
    return window, node.x.at(["i0", "i1", *window.positions(window.offsets)])


def _max_pool(node: Node) -> str:
    (window, element), x = _pooling(node), node.x

    def positions(flat: str) -> list[str]:
        offsets = f"unravel({flat}, {literal(window.shape)})"
        return window.positions([f"{offsets}[{axis}]" for axis in range(x.rank - 2)])

    inside = " and ".join(f"0 <= {p} < {n}" for p, n in zip(positions("p"), x.shape[2:]))
    other, best = x.at(["i0", "i1", *positions("p")]), node.y.at(node.i)
    found = (
        f"first[p < {math.prod(window.shape)}]({inside} and ({other} == {best} or isnan({other})))"
    )
    order = slice(None, None, -1 if node.get("storage_order") else 1)
    at = positions(node.local("winner", node.y.shape).define(found, cast=False).at(node.i))
    shape = x.shape[2:]
    node.give(1, f"ravel((i0, i1, {listed(at[order])}), {literal(x.shape[:2] + shape[order])})")
    return reduced("max", window.ranges, f"{element} ?? {x.dtype}(-inf)")


def _average_pool(node: Node) -> str:
    (window, element), padding = _pooling(node), node.get("count_include_pad")
    if padding and node.get("ceil_mode") and max(window.dilations) > 1:
        # ONNX's tests count the overhang of these windows, and ONNX Runtime does not.
        raise node.refusal("dilations, ceil_mode and count_include_pad together")
    parts = zip(
        window.ranges,
        window.positions(window.offsets),
        node.x.shape[2:],
        window.before,
        window.after,
    )
    counts = (
        reduced("sum", [bound], f"{-before * padding} <= {p} < {n + after * padding}")
        for bound, p, n, before, after in parts
    )
    return f"{reduced('sum', window.ranges, f'{element} ?? 0')} / ({' * '.join(counts)})"


def _lp_pool(node: Node) -> str:
    (window, element), p = _pooling(node), node.get("p")
    if p < 1:
        raise node.refusal(f"p = {p}")
    return norm(node, node.y.shape, window.ranges, f"{element} ?? 0", p).at(node.i)


RULES: dict[str, Rule] = {
    "AveragePool": _average_pool,
    "Conv": _convolve,
    "ConvTranspose": _deconvolve,
    "LpPool": _lp_pool,
    "MaxPool": _max_pool,
}
