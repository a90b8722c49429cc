"""A scan whose steps need the whole GPU. The host launches the kernels of one step in a loop.

    scan t < L {                                     for each step < L:
        g[t, n, j] = sum(h[t - 1, n, k] * w[j, k])       g[n, j] = sum(h[step - 1, n, k] * w[j, k])
        h[t, n, j] = tanh(g[t, n, j])           ->       h'[n, j] = tanh(g[n, j])
    }

One step is a program like any other, so its products get their own tiles and the tensor cores, and
its other stages fuse. `h'` is a view of one step of `h`. `g` needs memory for only one step.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Collection
from dataclasses import dataclass, replace

from einsmith.frontend.ir import build, reducers, rewrite
from einsmith.frontend.ir import program as ir
from einsmith.frontend.ir.dtypes import I64
from einsmith.frontend.ir.nodes import ZERO, Const, Expr, Param, Read, Reduce, Tensor, Var, const
from einsmith.lowering import cost
from einsmith.lowering.gpu import reuse
from einsmith.lowering.gpu.epilogues import fuse_epilogues
from einsmith.lowering.gpu.own_kernels import OwnKernels
from einsmith.lowering.gpu.thread_block import power_of_two_below
from einsmith.lowering.loop_ir.loops import HostLoop
from einsmith.lowering.nests.kernels import GroupCode, KernelBuilder
from einsmith.lowering.schedule import groups
from einsmith.lowering.schedule.groups import Group
from einsmith.lowering.target import Gpu

_LAUNCH_CYCLES = 5000
_TERMS_PER_CYCLE, _TILED_TERMS_PER_CYCLE = 12, 64
"""What one processor takes if it loads an operand for each term, and in the tiles of a product."""
_TILE_POINTS, _MIN_TERMS_PER_PART, _TERM_MULTIPLE = 64 * 64, 256, 16


@dataclass(frozen=True, eq=False)
class StepwiseScan(ir.Scan, OwnKernels):
    stored: Collection[Tensor]
    """The tensors that statements outside it read."""

    def code(self, builder: KernelBuilder[Gpu]) -> GroupCode:
        step = _Step(self)
        kept = {*self.stored, *(t for stage in step.body for t in stage.sources)}
        views, adds = {}, {}
        for tensor, (part, n) in step.slices.items():
            if tensor in kept:
                view = builder.view(tensor)
                at = [step.now if m == n else ZERO for m in range(len(tensor.shape))]
                strides = (*view.strides[:n], *view.strides[n + 1 :])
                views[part] = replace(view, strides=strides, base=view.offset(at), ring_sizes={})
            if tensor in builder.job.adds:
                adds[part] = builder.job.adds[tensor]
        body = tuple(part for stage in step.body for part in _in_parts(stage, builder.target))
        program = fuse_epilogues(ir.excerpt(body, views))
        loop = HostLoop(step.count, self.index.extent)
        kernels = builder.nested(program, views, adds)
        return GroupCode([replace(kernel, loop=loop) for kernel in kernels])


class _Step:
    """The stages of a scan at one step, each with a tensor for that step alone."""

    def __init__(self, scan: ir.Scan) -> None:
        length = scan.index.extent
        self.count = Param("step", I64, min(1, scan.index.bounds[1]), scan.index.bounds)
        self.now = build.clamp(length - 1 - self.count if scan.reverse else self.count, length)
        stages = [stage for stage in scan.body if isinstance(stage, ir.Define)]
        self.slices: dict[Tensor, tuple[Tensor, int]] = {}
        for stage in stages:
            tensor, n = stage.tensor, stage.axes.index(scan.index)
            shape = (*tensor.shape[:n], *tensor.shape[n + 1 :])
            self.slices[tensor] = Tensor(tensor.name, tensor.dtype, shape, tensor.bounds), n

        def rule(e: Expr) -> Expr | None:
            if isinstance(e, Read) and e.tensor in self.slices:
                part, n = self.slices[e.tensor]
                if e.args[n] is scan.index:
                    return build.read(part, (*e.args[:n], *e.args[n + 1 :]))
            return None

        self.body = [
            ir.Define(
                self.slices[stage.tensor][0],
                tuple(axis for axis in stage.axes if axis is not scan.index),
                rewrite.substitute(rewrite.transform(stage.value, rule), {scan.index: self.now}),
                stage.span,
            )
            for stage in stages
        ]


def _in_parts(stage: ir.Define, target: Gpu) -> list[ir.Define]:
    """Splits the terms of a product with few tiles, and adds up the parts in a stage that can fuse.

    The product would otherwise do so itself, with one more launch at each step.
    """
    e = stage.value
    if not isinstance(e, Reduce) or e.reducer is not reducers.SUM or not reuse.find(stage):
        return [stage]
    term, tiles = e.axes[0], cost.points(stage.axes) / _TILE_POINTS
    most = min(2 * target.processors / tiles, cost.points(e.axes) / _MIN_TERMS_PER_PART)
    count = power_of_two_below(most)
    if count == 1 or term.extent % (count * _TERM_MULTIPLE) is not ZERO:
        return [stage]
    part, inner = Var("part", const(count)), Var(term.name, term.extent // count)
    values = {term: part * inner.extent + inner}
    body, guard = (rewrite.substitute(each, values) for each in (e.body, e.guard))
    value = build.reduce(e.reducer, (inner, *e.axes[1:]), body, guard)
    parts = ir.define("parts", (part, *stage.axes), value, stage.span)
    each = (rewrite.substitute(parts.element(), {part: const(n)}) for n in range(count))
    return [parts, replace(stage, value=functools.reduce(operator.add, each))]


def pays(scan: ir.Scan, target: Gpu) -> bool:
    """Against one kernel, whose blocks share only the axes that the steps do not mix."""
    stages = [stage for stage in scan.body if isinstance(stage, ir.Define)]
    if len(stages) < len(scan.body) or not _looks_back(scan, stages):
        return False
    work = list(map(_work, stages))
    steps = cost.length(scan.index)
    tiles = cost.elements(axis.extent for axis in groups.single(scan).axes)
    inside = sum(work) / (steps * _TERMS_PER_CYCLE * min(tiles, target.processors))
    if inside <= _LAUNCH_CYCLES:
        return False
    outside = 0.0
    for terms, stage in zip(work, _Step(scan).body):
        is_product = reuse.find(stage) is not None
        rate = _TILED_TERMS_PER_CYCLE if is_product else _TERMS_PER_CYCLE
        outside += terms / (steps * rate * target.processors) + _LAUNCH_CYCLES * stage.value.reduces
    return outside + _LAUNCH_CYCLES < inside


def _work(stage: ir.Define) -> int:
    reductions = (e for e in rewrite.walk(stage.value) if isinstance(e, Reduce))
    return cost.points(stage.axes) * max((cost.points(e.axes) for e in reductions), default=1)


def _looks_back(scan: ir.Scan, stages: list[ir.Define]) -> bool:
    """Whether each read of the scan's tensors is a fixed number of steps back, in plain loops."""
    places = {stage.tensor: stage.axes.index(scan.index) for stage in stages}
    if Group((scan,), ()).loops_on_data:
        return False
    above: set[Tensor] = set()
    for stage in stages:
        for read in (read for read in ir.reads(stage) if read.tensor in places):
            lag = (scan.index - read.args[places[read.tensor]]) * (-1 if scan.reverse else 1)
            if not isinstance(lag, Const) or lag.value < (read.tensor not in above):
                return False
        above.add(stage.tensor)
    return True
