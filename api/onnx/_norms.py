"""The p-norm, which reductions, pooling and normalisation share."""

from __future__ import annotations

from collections.abc import Sequence

from einsmith.frontend.ir.dtypes import F64
from einsmith.onnx._node import Node
from einsmith.onnx._sizes import Extent
from einsmith.onnx._values import Value, indices, literal, reduced


def norm(node: Node, shape: Sequence[Extent], bound: Sequence[str], element: str, p: int) -> Value:
    """The norm of `element` over the ranges `bound`. Its gradient at the zero vector is zero.

    The elements are divided by the largest, so that their powers neither overflow nor vanish.
    """
    own = indices(len(shape))
    if p == 1:
        return node.local("norm", shape).define(reduced("sum", bound, f"abs({element})"))
    # Kernels may multiply by the reciprocal of the scale, so both must be normal numbers.
    limit = 2.0 ** (1021 if node.x.dtype is F64 else 125)
    peak = reduced("max", bound, f"abs({element})")
    clamped = f"minimum(maximum({peak}, {literal(1 / limit)}), {literal(limit)})"
    scale = node.local("scale", shape).define(f"stop_gradient({clamped})").at(own)
    ratio = f"({element}) / {scale}"
    # This magnitude keeps the scale inside the sum, where a plain square would let the compiler
    # factor it out. Unlike `abs`, it also gives the square its second derivative at zero.
    power = f"where({ratio} < 0, -{ratio}, {ratio}) ** {p}"
    total = node.local("total", shape).define(reduced("sum", bound, power)).at(own)
    root = f"sqrt({total})" if p == 2 else f"{total} ** (1 / {p})"
    return node.local("norm", shape).define(f"where({total} == 0, 0, {scale} * {root})")
