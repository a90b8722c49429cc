"""Builds the code for one tile of a group: a nest for each stage, over the tile's part of it.

Neighbouring nests over the same points are merged first. The worker turns each nest into loops.
"""

from __future__ import annotations

import functools
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from einsmith.frontend.ir import build, ordering, reducers, rewrite
from einsmith.frontend.ir import program as ir
from einsmith.frontend.ir.dtypes import BOOL
from einsmith.frontend.ir.nodes import ONE, ZERO, Expr, Tensor, Var
from einsmith.frontend.transforms.speculation import read_ahead
from einsmith.frontend.transforms.stopping import is_running
from einsmith.lowering.loop_ir import loops
from einsmith.lowering.loop_ir.loops import Block
from einsmith.lowering.mask_analysis import StoredMasks
from einsmith.lowering.nests import assertions, siblings, sorting
from einsmith.lowering.nests.from_stage import Sink, Slice, fill, nest_of
from einsmith.lowering.nests.nest import Nest
from einsmith.lowering.nests.storage import View, with_loads
from einsmith.lowering.nests.tasks import TiledAxis
from einsmith.lowering.nests.worker import Worker


@dataclass(frozen=True)
class TileBody:
    axes: Sequence[TiledAxis]
    views: Mapping[Tensor, View]
    """Where each tensor is read."""
    sinks: Mapping[Tensor, Sink]
    """Where each stage writes."""
    masks: StoredMasks
    worker: Worker

    def block(self, statements: Sequence[ir.Statement], steps: tuple[Var, ...] = ()) -> Block:
        """`steps` has the indices of the scans around the statements."""
        items: list[Nest | Block] = []
        if steps:
            items += (
                self._fill(s, steps)
                for s in ir.stages(statements)
                if self._starts_anew(s, steps[-1])
            )
        for statement in statements:
            if not steps:
                whole = (s for s in _needing_a_fill(statement) if not self._is_folded(s))
                items += map(self._fill, whole)
            if isinstance(statement, ir.Scan):
                items.append(self._scan(statement, steps))
            else:
                items += self._stage(statement, steps)
        block: Block = []
        for item in siblings.merge(items):
            block += self.worker.loops(item) if isinstance(item, Nest) else item
        return block

    def _scan(self, scan: ir.Scan, steps: tuple[Var, ...]) -> Block:
        body = functools.partial(self.block, scan.body, (*steps, scan.index))
        written = [self.sinks[t].view.buffer for t in ir.written(scan) if t in self.sinks]
        if scan.stop is None:
            return self.worker.scan(scan, written, body)
        stopped = loops.Local("stopped", BOOL, loops.Lane(1))
        ask = loops.Assign({stopped: self._all_stopped(scan, scan.stop, steps)})
        *hoisted, loop = self.worker.scan(scan, written, lambda: [*body(), ask])
        assert isinstance(loop, loops.For)
        return [*hoisted, replace(loop, until=stopped)]

    def _all_stopped(self, scan: ir.Scan, stop: ir.Stop, steps: Collection[Var]) -> Expr:
        """Whether no example of this tile needs another step. It looks until it finds one."""
        following = scan.index + (-1 if scan.reverse else 1)
        runs = with_loads(is_running(following, scan.reverse, stop.last), self.views)
        tiles = {t.axis.mappings[stop.tensor].indices[0]: t.range for t in self.axes}
        for axis in (a for a in stop.update.axes if a is not scan.index and a not in steps):
            start, extent = tiles.get(axis, Slice(ZERO, axis.extent))
            own = Var(axis.name, extent)
            runs = rewrite.substitute(runs, {axis: start + own.value})
            runs = build.reduce(reducers.FIRST, [own], runs) < extent
        return ~runs

    def _stage(self, stage: ir.Stage, steps: tuple[Var, ...]) -> Iterator[Nest | Block]:
        for n, part in enumerate(ir.parts(stage)):
            ranges = {t.axis.mappings[stage.tensor].indices[n]: t.range for t in self.axes}
            ranges |= {step: Slice(step.value, ONE) for step in steps}
            if isinstance(part, ir.Assert):
                yield self.worker.assertion(assertions.nest_of(part, ranges, self.views))
            elif isinstance(part, ir.Define) and ordering.ranked_value(part):
                view = self.sinks[stage.tensor].view
                yield self.worker.sort(sorting.nest_of(part, ranges, self.views, view))
            else:
                sink = self.sinks[stage.tensor]
                yield nest_of(stage, part, ranges, self.views, sink, self.masks)

    def _is_folded(self, stage: ir.Stage) -> bool:
        return isinstance(stage, ir.Scatter) and bool(self.sinks[stage.tensor].view.ring_sizes)

    def _starts_anew(self, stage: ir.Stage, step: Var) -> bool:
        """Whether it is a scatter into a ring, whose slot each such step must first clear."""
        if not self._is_folded(stage):
            return False
        *_, innermost = self.sinks[stage.tensor].view.ring_sizes
        return ir.dimension_along(stage, step) == innermost

    def _fill(self, stage: ir.Stage, steps: Iterable[Var] = ()) -> Block:
        """Of this tile, at the present `steps`."""
        ranges = {n: t.range for n, t in tiled_dimensions(stage.tensor, self.axes).items()}
        for step in steps:
            n = ir.dimension_along(stage, step)
            assert n is not None
            ranges[n] = Slice(step.value, ONE)
        sink = self.sinks[stage.tensor]
        return loops.when(sink.overwrite, self.worker.loops(fill(stage, ranges, sink.view)))


def tiled_dimensions(tensor: Tensor, axes: Iterable[TiledAxis]) -> dict[int, TiledAxis]:
    """The dimensions of `tensor` of which a tile has only a part."""
    dimensions = ((tiled.axis.mappings[tensor].dimension, tiled) for tiled in axes)
    return {n: tiled for n, tiled in dimensions if n is not None}


def _needing_a_fill(statement: ir.Statement) -> list[ir.Stage]:
    """Scatters, and the tensors of a scan that may be read at a step that has not run yet."""
    early = read_ahead(statement) if isinstance(statement, ir.Scan) else ()
    return [s for s in ir.stages([statement]) if isinstance(s, ir.Scatter) or s.tensor in early]
