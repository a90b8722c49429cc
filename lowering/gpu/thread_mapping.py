"""Thread mapping: number the points of several axes, so that accesses to memory coalesce.

Adjacent threads take adjacent positions, and a position is a vector along the last axis. For
`i < 3, j < 8` and 4 lanes there are 6 positions, and `p` stands for

    i = p // 2,   j = p % 2 * 4 + lane

A GPU has no masked or unaligned vector accesses, so this also finds the widths that are safe.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from einsmith.frontend.ir import algebra, build
from einsmith.frontend.ir.nodes import ZERO, Apply, Expr, Var, product
from einsmith.lowering.loop_ir.loops import Lane, Load, Store
from einsmith.lowering.nests.nest import upper
from einsmith.lowering.target import Gpu

MAX_LANES = 8


class ThreadMapping:
    """Row-major positions in `axes`. The width of `lane` must divide the extent of the last."""

    def __init__(self, axes: Sequence[Var], lane: Lane) -> None:
        self.axes, self.lane = axes, lane
        self._extents = [axis.extent for axis in axes]
        if lane.width > 1:
            vectors = quotient(axes[-1].extent, lane.width)
            assert vectors is not None
            self._extents[-1] = vectors
        # The last tile may be shorter than the others. Numbering it like them keeps the divisors
        # the same in every tile, and so usually constant. `at` rules out the points that it lacks.
        self._shape = [*self._extents[:1], *map(upper, self._extents[1:])]
        self.count = product(self._shape)

    def at(self, position: Expr) -> tuple[dict[Var, Expr], Expr]:
        """For a position below `count`, the axes' values, and the condition that they exist."""
        indices = list(algebra.unravel(position, self._shape))
        dimensions = zip(indices, self._extents, self._shape)
        short = [(index, extent) for index, extent, bound in dimensions if extent is not bound]
        if indices:
            indices[-1] = indices[-1] * self.lane.width + self.lane.value
        return dict(zip(self.axes, indices)), build.all_of(i < n for i, n in short)


def quotient(e: Expr, divisor: int) -> Expr | None:
    """`e // divisor`, if the remainder is provably zero."""
    if isinstance(e, Apply) and e.op in ("minimum", "maximum"):
        a, b = (quotient(side, divisor) for side in e.args)
        return None if a is None or b is None else build.apply(e.op, a, b)
    return e // divisor if e % divisor is ZERO else None


def aligned_width(
    accesses: Iterable[Load | Store], axis: Var, target: Gpu, max_lanes: int = MAX_LANES
) -> int:
    """The widest vector along `axis` that is contiguous and aligned wherever an offset has it."""
    varying = [access for access in accesses if axis in access.offset.free]
    if not varying or any(axis in access.guard.free for access in varying):
        return 1
    width = min(max_lanes, target.vector_bytes // max(a.buffer.dtype.size for a in varying))
    for access in varying:
        parts = algebra.linear(access.offset, axis)
        if parts is None or not build.is_constant(parts[0], 1):
            return 1
        _, base = parts
        while width > 1 and base % width is not ZERO:
            width //= 2
    return max(1, width)


def whole_width(
    accesses: Iterable[Load | Store],
    axis: Var,
    target: Gpu,
    most: float,
    max_lanes: int = MAX_LANES,
) -> int:
    """An `aligned_width` that also divides the extent of `axis`, and does not exceed `most`."""
    width = aligned_width(accesses, axis, target, max_lanes)
    while width > 1 and (width > most or quotient(axis.extent, width) is None):
        width //= 2
    return width
