"""The shapes of a node's outputs as formulas, where those of its inputs vary.

ONNX's own inference checks the node and gives the shapes for the run at hand, which the formulas
must agree with. A rule here also compares any sizes that have to fit each other, so that another
run is checked by the guards. Without a rule, the sizes that the node meets are fixed.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence

from einsmith.onnx import _elementwise, _layers, _reductions
from einsmith.onnx._node import Node
from einsmith.onnx._shapes import slices
from einsmith.onnx._sizes import Extent, Size, agreed, broadcast, peek
from einsmith.onnx._values import Shape, replaced

_Shapes = Sequence[Sequence[Extent]]


def generalize(node: Node, decisive: Sequence[Extent]) -> None:
    """Gives the outputs their formulas. `decisive` are the input elements that decide shapes."""
    sizes = [*decisive, *(n for x in node.inputs if x for n in x.shape)]
    if not any(isinstance(n, Size) for n in sizes):
        return
    rule = _RULES.get(node.proto.op_type)
    # Only a translation's reading of an attribute says that it is supported.
    read, shapes = set(node.read), rule(node) if rule else []
    node.read = read
    for position, output in enumerate(node.outputs):
        if output:
            if position >= len(shapes) or tuple(map(peek, shapes[position])) != output.shape:
                _fix(sizes)
            output.shape = tuple(shapes[position])
            if any(n < 0 for n in output.shape):
                _fix(sizes)


def _fix(sizes: Iterable[Extent]) -> None:
    for n in sizes:
        int(n)


def _fix_inputs(node: Node, first: int) -> None:
    _fix(n for x in node.inputs[first:] if x for n in x.shape)


def _agreed(a: Sequence[Extent], b: Sequence[Extent]) -> Shape:
    return tuple(map(agreed, a, b))


def _within(small: Sequence[Extent], large: Sequence[Extent]) -> None:
    if any(a > b for a, b in zip(small, large)):
        _fix([*small, *large])


def _broadcast(node: Node) -> _Shapes:
    return [broadcast(*(x.shape for x in node.inputs if x))]


def _unchanged(node: Node) -> _Shapes:
    _fix_inputs(node, 1)
    return [node.x.shape] * len(node.outputs)


def _inferred(node: Node) -> _Shapes:
    """For outputs whose shapes do not depend on any size."""
    return [y.shape if y else () for y in node.outputs]


def _by_channel(node: Node) -> _Shapes:
    _fix(node.x.shape[1:2] or node.x.shape)
    return [_unchanged(node)[0], *_inferred(node)[1:]]


def _layer_norm(node: Node) -> _Shapes:
    shape, axis = _agreed(node.x.shape, _broadcast(node)[0]), node.axis()
    return [shape, *[(*shape[:axis], *[1] * (len(shape) - axis))] * 2]


def _reduced(node: Node, axes: Iterable[int], keep: bool) -> _Shapes:
    gone = set(axes)
    return [[1 if a in gone else n for a, n in enumerate(node.x.shape) if keep or a not in gone]]


def _top_k(node: Node) -> _Shapes:
    (k,) = node.numbers(1) or [node.get("k")]
    return [replaced(node.x.shape, node.axis(), k)] * 2


def _matmul(node: Node) -> _Shapes:
    a, b = node[0].shape, node[1].shape
    agreed(a[-1], b[-2:][0])
    return [(*broadcast(a[:-2], b[:-2]), *a[-2:-1], *b[1:][-1:])]


def _gemm(node: Node) -> _Shapes:
    a, b = (
        (*x.shape[:-2], *x.shape[-2:][:: -1 if node.get(flag) else 1])
        for x, flag in ((node[0], "transA"), (node[1], "transB"))
    )
    agreed(a[-1], b[0])
    shape, bias = (*a[:-1], *b[1:]), node.optional(2)
    return [_agreed(shape, broadcast(shape, bias.shape)) if bias else shape]


def _einsum(node: Node) -> _Shapes:
    _, output, sizes = _layers.parse_equation(node)
    return [[sizes[index] for index in output]]


def _lstm(node: Node) -> _Shapes:
    order = (1, 0, 2) if node.get("layout") else (0, 1, 2)
    steps, samples, width = (node.x.shape[axis] for axis in order)
    _fix([width, *(n for k in (1, 2, 3, 7) if (x := node.optional(k)) for n in x.shape)])
    directions, _, units = node[2].shape
    state = [(directions, samples, units)[axis] for axis in order]
    for position, shape in ((4, [samples]), (5, state), (6, state)):
        if given := node.optional(position):
            _agreed(given.shape, shape)
    every = (samples, steps, directions) if node.get("layout") else (steps, directions, samples)
    return [(*every, units), state, state]


def _likelihood(node: Node) -> _Shapes:
    _fix(node.x.shape[1:2] if node.optional(2) else ())
    _fix_inputs(node, 2)
    shape = _agreed(node[1].shape, replaced(node.x.shape, 1))
    return [shape if node.get("reduction") == "none" else ()]


def _windows(node: Node) -> _Shapes:
    """The sizes along the windows vary only where the pads are given, and nothing rounds up."""
    _fix_inputs(node, 1)
    (samples, channels, *spatial), inferred = node.x.shape, node.y.shape
    if node.optional(1):
        _fix([channels])
        channels = inferred[1]
    plain = node.get("auto_pad") in ("NOTSET", "VALID") and not node.get("ceil_mode")
    if not plain or node.proto.op_type == "ConvTranspose":
        _fix(spatial)
        return [(samples, channels, *inferred[2:])] * 2
    ones = [1] * len(spatial)
    pads, window = node.get("pads") or [0, 0] * len(ones), node.get("kernel_shape")
    steps = (node.get(name) or ones for name in ("strides", "dilations"))
    parts = list(zip(spatial, window or node[1].shape[2:], pads, pads[len(ones) :], *steps))
    if any(n + before + after <= d * (k - 1) for n, k, before, after, _, d in parts):
        _fix(spatial)
    extents = [
        (n + before + after - d * (k - 1) - 1) // s + 1 for n, k, before, after, s, d in parts
    ]
    return [(samples, channels, *extents)] * 2


def _reshape(node: Node) -> _Shapes:
    copies, given = not node.get("allowzero"), node.numbers(1)
    shape = [node.x.shape[axis] if copies and n == 0 else n for axis, n in enumerate(given)]
    total, known = math.prod(node.x.shape), math.prod(n for n in shape if n != -1)
    if known == 0:
        return []
    shape = [total // known if n == -1 else n for n in shape]
    agreed(total, math.prod(shape))
    return [shape]


def _flatten(node: Node) -> _Shapes:
    shape, axis = node.x.shape, node.get("axis")
    return [(math.prod(shape[:axis]), math.prod(shape[axis:]))]


def _squeeze(node: Node) -> _Shapes:
    shape, given = node.x.shape, node.numbers(1, "axes")
    axes = [int(axis) % len(shape) for axis in given or ()]
    _fix(shape[axis] for axis in axes)
    return _reduced(node, axes or [axis for axis, n in enumerate(shape) if n == 1], keep=False)


def _unsqueeze(node: Node) -> _Shapes:
    sizes, axes = iter(node.x.shape), {int(a) % node.y.rank for a in node.numbers(1, "axes")}
    return [[1 if axis in axes else next(sizes) for axis in range(node.y.rank)]]


def _transpose(node: Node) -> _Shapes:
    return [[node.x.shape[axis] for axis in node.get("perm") or range(node.x.rank)[::-1]]]


def _concat(node: Node) -> _Shapes:
    axis, shapes = node.axis(), [x.shape for x in node.inputs if x]
    others = replaced(shapes[0], axis)
    for shape in shapes:
        others = list(_agreed(others, replaced(shape, axis)))
    return [(*others[:axis], sum(shape[axis] for shape in shapes), *others[axis:])]


def _split(node: Node) -> _Shapes:
    axis, count, given = node.axis(), len(node.outputs), node.numbers(1, "split")
    whole = node.x.shape[axis]
    if not given:
        each = (whole + count - 1) // count if node.get("num_outputs") else whole // count
        given = [
            *[each] * (count - 1),
            whole - each * (count - 1) if node.get("num_outputs") else each,
        ]
    agreed(whole, sum(given))
    return [replaced(node.x.shape, axis, n) for n in given]


def _slice(node: Node) -> _Shapes:
    cut = slices(node)
    return [[cut[axis][1] if axis in cut else n for axis, n in enumerate(node.x.shape)]]


def _pad(node: Node) -> _Shapes:
    _fix_inputs(node, 1)
    pads, shape = node.numbers(1, "pads"), list(node.x.shape)
    axes = node.numbers(3) or range(node.x.rank)
    for axis, before, after in zip(axes, pads, pads[len(axes) :]):
        shape[axis] += before + after
    return [shape]


def _blocks(node: Node) -> _Shapes:
    (samples, channels, *spatial), block = node.x.shape, node.get("blocksize")
    if node.proto.op_type == "DepthToSpace":
        return [(samples, channels // block**2, *(n * block for n in spatial))]
    return [(samples, channels * block**2, *(n // block for n in spatial))]


def _range(node: Node) -> _Shapes:
    if node.x.dtype.is_float:
        return _inferred(node)
    start, limit, step = (node.numbers(n)[0] for n in range(3))
    distance = limit - start if int(step) > 0 else start - limit
    return [[(distance + abs(step) - 1) // abs(step) if distance >= 0 else 0]]


def _one_hot(node: Node) -> _Shapes:
    _fix_inputs(node, 1)
    axis, (depth,) = node.axis(node.y.rank), node.numbers(1)
    count = depth if isinstance(depth, Size) else node.y.shape[axis]
    return [(*node.x.shape[:axis], count, *node.x.shape[axis:])]


def _gather_elements(node: Node) -> _Shapes:
    _within(*(replaced(node[n].shape, node.axis()) for n in (1, 0)))
    return [node[1].shape]


def _gather_nd(node: Node) -> _Shapes:
    (*rows, depth), batch = node[1].shape, node.get("batch_dims", 0)
    _agreed(rows[:batch], node.x.shape)
    return [(*rows, *node.x.shape[batch + int(depth) :])]


def _scatter_elements(node: Node) -> _Shapes:
    _agreed(_gather_elements(node)[0], node[2].shape)
    return [node.x.shape]


def _scatter_nd(node: Node) -> _Shapes:
    _agreed(_gather_nd(node)[0], node[2].shape)
    return [node.x.shape]


_RULES: dict[str, Callable[[Node], _Shapes]] = {
    **dict.fromkeys(_elementwise.RULES, _broadcast),
    **{
        name: lambda node: _reduced(node, _reductions.reduced_axes(node), node.get("keepdims"))
        for name in _reductions.RULES
        if name.startswith("Reduce")
    },
    **dict.fromkeys(["CumSum", "Dropout", "EyeLike", "LogSoftmax", "Softmax", "Trilu"], _unchanged),
    **dict.fromkeys(["LpNormalization", "MeanVarianceNormalization"], _unchanged),
    **dict.fromkeys(["RandomNormalLike", "RandomUniformLike"], _unchanged),
    **dict.fromkeys(["BatchNormalization", "GroupNormalization"], _by_channel),
    **dict.fromkeys(["LayerNormalization", "RMSNormalization"], _layer_norm),
    **dict.fromkeys(["AveragePool", "Conv", "ConvTranspose", "LpPool", "MaxPool"], _windows),
    **dict.fromkeys(["DepthToSpace", "SpaceToDepth"], _blocks),
    **dict.fromkeys(["Scatter", "ScatterElements"], _scatter_elements),
    **dict.fromkeys(["Shape", "Size"], _inferred),
    **dict.fromkeys(["ArgMax", "ArgMin"], lambda n: _reduced(n, [n.axis()], n.get("keepdims"))),
    **dict.fromkeys(
        ["GlobalAveragePool", "GlobalMaxPool"], lambda n: _reduced(n, range(2, n.x.rank), True)
    ),
    "CastLike": lambda node: [node.x.shape],
    "Concat": _concat,
    "ConstantOfShape": lambda node: [node.numbers(0)],
    "Einsum": _einsum,
    "Expand": lambda node: [broadcast(node.x.shape, tuple(node.numbers(1)))],
    "Flatten": _flatten,
    "Gather": lambda node: [replaced(node.x.shape, node.axis(), *node[1].shape)],
    "GatherElements": _gather_elements,
    "GatherND": _gather_nd,
    "Gemm": _gemm,
    "InstanceNormalization": _by_channel,
    "LSTM": _lstm,
    "MatMul": _matmul,
    "Multinomial": lambda node: [(node.x.shape[0], node.y.shape[1])],
    "NegativeLogLikelihoodLoss": _likelihood,
    "OneHot": _one_hot,
    "Pad": _pad,
    "Range": _range,
    "Reshape": _reshape,
    "ScatterND": _scatter_nd,
    "Slice": _slice,
    "Split": _split,
    "Squeeze": _squeeze,
    "Tile": lambda node: [[n * times for n, times in zip(node.x.shape, node.numbers(1))]],
    "TopK": _top_k,
    "Transpose": _transpose,
    "Unsqueeze": _unsqueeze,
}
