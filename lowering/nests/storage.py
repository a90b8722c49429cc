"""Where the elements of each tensor live."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from einsmith.frontend.ir import algebra, build, rewrite
from einsmith.frontend.ir import program as ir
from einsmith.frontend.ir.nodes import ONE, ZERO, Const, Expr, Read, Tensor, const, product
from einsmith.lowering.loop_ir.loops import Buffer, load

_MAX_LAG = 64
_ALIASING_BYTES = 1024
"""Rows that lie a multiple of this apart crowd into a few sets of a cache."""


@dataclass(frozen=True)
class View:
    buffer: Buffer
    strides: tuple[Expr, ...]
    base: Expr = ZERO
    windows: Mapping[int, int] = field(default_factory=dict)
    """The axes of which only so many positions are kept, in a ring."""

    def offset(self, indices: Sequence[Expr]) -> Expr:
        offset = ZERO
        for n, (index, stride) in enumerate(zip(indices, self.strides)):
            offset = offset + (index % self.windows[n] if n in self.windows else index) * stride
        return self.base + algebra.recombine(offset)


def argument(tensor: Tensor, strides: tuple[Expr, ...] | None) -> View:
    buffer = Buffer(tensor.name, tensor.dtype, tensor.size, tensor.bounds)
    return View(buffer, _strides(tensor.shape, ()) if strides is None else strides)


def _strides(shape: Sequence[Expr], outermost: Sequence[int]) -> tuple[Expr, ...]:
    strides: dict[int, Expr] = {}
    stride: Expr = ONE
    for n in reversed([*outermost, *(n for n in range(len(shape)) if n not in outermost)]):
        strides[n], stride = stride, stride * shape[n]
    return tuple(strides[n] for n in range(len(shape)))


class Layouts:
    """Lays out temporaries. The steps of a scan go outermost, and only those still needed stay."""

    def __init__(self, program: ir.Program) -> None:
        self._steps: dict[Tensor, list[int]] = {}
        self._windows: dict[Tensor, dict[int, int]] = {}
        located = list(ir.stages_in_scans(program.body))
        reads = [(read, scans) for stage, scans in located for read in ir.reads(stage)]
        for stage, scans in located:
            if scans and isinstance(stage, ir.Define):
                steps = self._steps[stage.tensor] = [stage.axes.index(s.index) for s in scans]
                own = [(read, around) for read, around in reads if read.tensor is stage.tensor]
                self._windows[stage.tensor] = _windows(scans, steps, own)

    def temporary(
        self, tensor: Tensor, tile: Mapping[int, tuple[Expr, int]], padding: int = 0
    ) -> View:
        """`tile` has the first position and the size of each axis that is kept only in part."""
        windows = self._windows.get(tensor, {})
        sizes = {**{n: size for n, (_, size) in tile.items()}, **windows}
        shape = [const(sizes[n]) if n in sizes else extent for n, extent in enumerate(tensor.shape)]
        steps = self._steps.get(tensor, ())
        if padding and product(shape[:-1]) is not ONE and len(shape) - 1 not in steps:
            if shape[-1] * tensor.dtype.size % _ALIASING_BYTES is ZERO:
                shape[-1] += padding // tensor.dtype.size
        strides = _strides(shape, steps)
        base = sum((-origin * strides[n] for n, (origin, _) in tile.items()), start=ZERO)
        return View(
            Buffer(tensor.name, tensor.dtype, product(shape), tensor.bounds), strides, base, windows
        )


def _windows(
    scans: Sequence[ir.Scan],
    dimensions: Sequence[int],
    reads: Sequence[tuple[Read, tuple[ir.Scan, ...]]],
) -> dict[int, int]:
    """A scan inside another can forget steps only if the outer one keeps no earlier ones."""
    windows = {}
    for scan, n in zip(scans, dimensions):
        last = ZERO if scan.reverse else scan.index.extent - 1
        lags = [
            ((scan.index.value if scan in around else last) - read.args[n])
            * (-1 if scan.reverse else 1)
            for read, around in reads
        ]
        if not all(isinstance(lag, Const) and 0 <= lag.value <= _MAX_LAG for lag in lags):
            break
        window = 1 << max((lag.bounds[1] for lag in lags), default=0).bit_length()
        if window < scan.index.extent.bounds[1]:
            windows[n] = window
        if window > 1:
            break
    return windows


def with_loads(root: Expr, views: Mapping[Tensor, View]) -> Expr:
    """`root` with a load for each read, guarded unless it is provably in range."""

    def rule(e: Expr) -> Expr | None:
        if not isinstance(e, Read):
            return None
        view = views[e.tensor]
        return load(view.buffer, view.offset(e.args), build.in_range(e.args, e.tensor.shape))

    return rewrite.transform(root, rule)
