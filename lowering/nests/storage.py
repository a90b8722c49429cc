"""Storage layout: the buffer of each tensor, and the offset of each element in it.

An argument has the strides that its caller gave. A temporary is row-major, with three changes:

- One that is private to a tile has only the tile's size.
- The axis of a scan goes outermost, so that the elements of one step are contiguous.
- If only the last few steps of a scan are read, they share a ring buffer. Halide calls this
  storage folding. Here `h` takes 6 elements in place of 300:

      scan t < 100 { h[i < 3, t] = h[i, t - 1] + x[i, t] }      h[i, t] is at i + (t % 2) * 3
      y[i] = h[i, 99] * 2

  A scatter into a ring clears its slot at the start of each step.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from einsmith.frontend.ir import algebra, build, rewrite
from einsmith.frontend.ir import program as ir
from einsmith.frontend.ir.nodes import ONE, ZERO, Const, Expr, Read, Tensor, const, product
from einsmith.frontend.transforms.stopping import final_step
from einsmith.lowering.loop_ir.loops import Buffer, load

_MAX_LAG = 64
"""A tensor that is read more steps back than this is kept whole."""
_ALIASING_BYTES = 1024
"""Rows that lie a multiple of this apart crowd into a few sets of a cache."""


@dataclass(frozen=True)
class View:
    """A tensor's place in a buffer."""

    buffer: Buffer
    strides: tuple[Expr, ...]
    base: Expr = ZERO
    """The offset of element zero. It is negative if the buffer holds only a later tile."""
    ring_sizes: Mapping[int, int] = field(default_factory=dict)
    """The size of the ring along each folded dimension."""

    def offset(self, indices: Sequence[Expr]) -> Expr:
        offset = ZERO
        for n, (index, stride) in enumerate(zip(indices, self.strides)):
            position = index % self.ring_sizes[n] if n in self.ring_sizes else index
            offset = offset + position * stride
        return self.base + algebra.recombine(offset)


def argument(tensor: Tensor, strides: tuple[Expr, ...] | None) -> View:
    """The view of an input or output, which is row-major unless it has `strides`."""
    buffer = Buffer(tensor.name, tensor.dtype, tensor.size, tensor.bounds)
    return View(buffer, _strides(tensor.shape, ()) if strides is None else strides)


def _strides(shape: Sequence[Expr], outermost: Sequence[int]) -> tuple[Expr, ...]:
    """Dense strides, with the dimensions `outermost` first and the others in their order."""
    strides: dict[int, Expr] = {}
    stride: Expr = ONE
    for n in reversed([*outermost, *(n for n in range(len(shape)) if n not in outermost)]):
        strides[n], stride = stride, stride * shape[n]
    return tuple(strides[n] for n in range(len(shape)))


class Layouts:
    """Lays out the temporaries of one program."""

    def __init__(self, program: ir.Program) -> None:
        self._scan_dimensions: dict[Tensor, list[int]] = {}
        self._ring_sizes: dict[Tensor, dict[int, int]] = {}
        located = list(ir.stages_in_scans(program.body))
        reads = [(read, scans) for stage, scans in located for read in ir.reads(stage)]
        for stage, scans in located:
            if dimensions := _step_dimensions(stage, scans):
                own = [(read, around) for read, around in reads if read.tensor is stage.tensor]
                self._ring_sizes[stage.tensor] = rings = _ring_sizes(scans, dimensions, own)
                if rings or isinstance(stage, ir.Define):
                    self._scan_dimensions[stage.tensor] = dimensions

    def temporary(
        self, tensor: Tensor, tile: Mapping[int, tuple[Expr, int]], padding: int = 0
    ) -> View:
        """A view of a new buffer for `tensor`.

        `tile` has the first position and the size of each dimension that is kept only in part.
        `padding` bytes follow each row, if rows would otherwise compete for the same cache sets.
        """
        ring_sizes = self._ring_sizes.get(tensor, {})
        sizes = {**{n: size for n, (_, size) in tile.items()}, **ring_sizes}
        shape = [const(sizes[n]) if n in sizes else extent for n, extent in enumerate(tensor.shape)]
        scanned = self._scan_dimensions.get(tensor, ())
        if padding and product(shape[:-1]) is not ONE and len(shape) - 1 not in scanned:
            if shape[-1] * tensor.dtype.size % _ALIASING_BYTES is ZERO:
                shape[-1] += padding // tensor.dtype.size
        strides = _strides(shape, scanned)
        base = sum((-origin * strides[n] for n, (origin, _) in tile.items()), start=ZERO)
        buffer = Buffer(tensor.name, tensor.dtype, product(shape), tensor.bounds)
        return View(buffer, strides, base, ring_sizes)


def _step_dimensions(stage: ir.Stage, scans: Sequence[ir.Scan]) -> list[int]:
    """Along each of `scans` in turn. A scatter may lack those of the inner scans, or of all."""
    dimensions = []
    for scan in scans:
        if (n := ir.dimension_along(stage, scan.index)) is None:
            break
        dimensions.append(n)
    return dimensions


def _ring_sizes(
    scans: Sequence[ir.Scan],
    dimensions: Sequence[int],
    reads: Sequence[tuple[Read, tuple[ir.Scan, ...]]],
) -> dict[int, int]:
    """How many steps to keep along each of the `dimensions` that can be folded.

    `scans` are those around the tensor's definition, outermost first, and each read comes with the
    scans around it. A size is a power of two, so that the remainder is a bit mask.
    """
    ring_sizes = {}
    for scan, n in zip(scans, dimensions):
        if scan.stop and any(scan not in around for _, around in reads):
            break
        last = final_step(scan.index, scan.reverse)
        lags = []
        for read, around in reads:
            now = scan.index.value if scan in around else last
            lags.append((now - read.args[n]) * (-1 if scan.reverse else 1))
        if not all(isinstance(lag, Const) and 0 <= lag.value <= _MAX_LAG for lag in lags):
            break
        size = 1 << max((lag.bounds[1] for lag in lags), default=0).bit_length()
        if size < scan.index.extent.bounds[1]:
            ring_sizes[n] = size
        # A later step of this scan reads the present one, and may want any inner step of it.
        if size > 1:
            break
    return ring_sizes


def with_loads(root: Expr, views: Mapping[Tensor, View]) -> Expr:
    """`root` with a load for each read, guarded unless it is provably in range."""

    def rule(e: Expr) -> Expr | None:
        if not isinstance(e, Read):
            return None
        view = views[e.tensor]
        return load(view.buffer, view.offset(e.args), build.in_range(e.args, e.tensor.shape))

    return rewrite.transform(root, rule)
