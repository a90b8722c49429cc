"""Finds the axes along which statements can run side by side, one tile at a time."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from einsmith.frontend.ir import program as ir
from einsmith.frontend.ir import rewrite
from einsmith.frontend.ir.nodes import ONE, Expr, Read, Reduce, Tensor, Var, any_ragged
from einsmith.frontend.lazy import lazy


@dataclass(frozen=True)
class AxisMapping:
    """How one stage runs along a shared axis."""

    indices: tuple[Var, ...]
    """Its index in each part of the stage."""
    dimension: int | None
    """The axis of the stage's tensor, if it has one there."""
    reduces: bool = False


@dataclass(frozen=True, eq=False)
class SharedAxis:
    extent: Expr
    mappings: Mapping[Tensor, AxisMapping]

    @property
    def is_reduction(self) -> bool:
        return any(mapping.reduces for mapping in self.mappings.values())


@dataclass(frozen=True, eq=False)
class Group:
    """Statements of which a tile of one needs only the same tile of the others."""

    statements: tuple[ir.Statement, ...]
    axes: tuple[SharedAxis, ...]

    @lazy
    def stages(self) -> dict[Tensor, ir.Stage]:
        return {stage.tensor: stage for stage in ir.stages(self.statements)}

    @lazy
    def reads(self) -> list[tuple[Tensor, int, Read]]:
        """Each read, after the tensor and the part of the stage that it stands in."""
        return [
            (tensor, n, read)
            for tensor, stage in self.stages.items()
            for n, part in enumerate(ir.parts(stage))
            for read in rewrite.reads(*part.expressions)
        ]

    @lazy
    def asserts(self) -> bool:
        return any(isinstance(stage, ir.Assert) for stage in self.stages.values())

    @lazy
    def loops_on_data(self) -> bool:
        """Whether it has a loop that data ends, and so must follow the assertions above it."""
        parts = [part for stage in self.stages.values() for part in ir.parts(stage)]
        nodes = rewrite.walk(*(e for p in parts for e in p.expressions), enter=lambda e: e.reduces)
        loops = [e for e in nodes if isinstance(e, Reduce)]
        ragged = any(any_ragged(binder.axes) for binder in (*parts, *loops))
        return ragged or any(loop.reducer.stops_early for loop in loops)

    def must_follow(self, earlier: Group) -> bool:
        """Assertions keep their order, so that the one that is reported is the cause."""
        reads_it = not self.sources.isdisjoint(earlier.stages)
        return reads_it or (earlier.asserts and (self.asserts or self.loops_on_data))

    @lazy
    def sources(self) -> set[Tensor]:
        return set().union(*map(ir.sources, self.statements))


def single(statement: ir.Statement) -> Group:
    """The group of one statement. A scan shares the axes that its steps do not look along."""
    group = Group((statement,), ())
    options = {
        stage.tensor: list(_mappings(stage, {scan.index for scan in scans}))
        for stage, scans in ir.stages_in_scans([statement])
    }
    first, *others = options
    axes: list[SharedAxis] = []
    for extent, mapping in list(options[first]):
        if mappings := _extended({first: mapping}, extent, others, options, group):
            axes.append(SharedAxis(extent, mappings))
            for tensor, taken in mappings.items():
                options[tensor].remove((extent, taken))
    return Group((statement,), tuple(axes))


def _mappings(stage: ir.Stage, steps: set[Var]) -> Iterator[tuple[Expr, AxisMapping]]:
    def usable(index: Expr) -> bool:
        splittable = isinstance(index, Var) and not index.is_ragged and index.extent is not ONE
        return splittable and index not in steps

    reduced: Sequence[Var] = ()
    if isinstance(stage, ir.Define):
        yield from ((a.extent, AxisMapping((a,), n)) for n, a in enumerate(stage.axes) if usable(a))
        if isinstance(stage.value, Reduce) and not stage.value.reducer.positional:
            reduced = stage.value.axes
    elif isinstance(stage, ir.Assert):
        yield from ((a.extent, AxisMapping((a,), None)) for a in stage.axes if usable(a))
    else:
        for n, extent in enumerate(stage.tensor.shape):
            indices = [
                index
                for update in stage.updates
                if isinstance(index := update.indices[n], Var) and index not in update.indices[:n]
                if usable(index) and index.extent is extent
            ]
            if len(indices) == len(stage.updates) and extent is not ONE:
                yield extent, AxisMapping(tuple(indices), n)
        if len(stage.updates) == 1:
            reduced = [
                axis for axis in stage.updates[0].axes if axis not in stage.updates[0].indices
            ]
    if not steps:
        yield from (
            (axis.extent, AxisMapping((axis,), None, reduces=True))
            for axis in reduced
            if usable(axis)
        )


def _extended(
    mappings: dict[Tensor, AxisMapping],
    extent: Expr,
    missing: Sequence[Tensor],
    options: Mapping[Tensor, list[tuple[Expr, AxisMapping]]],
    group: Group,
) -> dict[Tensor, AxisMapping] | None:
    """`mappings`, with one of the `options` for each `missing` stage, such that all reads agree."""
    if not _stays_in_tile(mappings, group):
        return None
    if not missing:
        return mappings
    tensor = missing[0]
    attempts = (
        _extended({**mappings, tensor: mapping}, extent, missing[1:], options, group)
        for length, mapping in options[tensor]
        if length is extent
    )
    return next(filter(None, attempts), None)


def _stays_in_tile(mappings: Mapping[Tensor, AxisMapping], readers: Group) -> bool:
    for reader, part, read in readers.reads:
        if reader in mappings and (source := mappings.get(read.tensor)):
            if (
                source.dimension is None
                or read.args[source.dimension] is not mappings[reader].indices[part]
            ):
                return False
    return True


def merged(first: Group, second: Group) -> Group | None:
    """The two as one group, if they have an axis in common. `first` reads nothing of `second`."""
    feeds = not second.sources.isdisjoint(first.stages)
    axes, unused = [], list(second.axes)
    for axis in first.axes:
        for other in unused:
            mappings = {**axis.mappings, **other.mappings}
            if axis.extent is other.extent and (
                _stays_in_tile(mappings, second)
                if feeds
                else _scanned(axis, first) & _scanned(other, second)
            ):
                axes.append(SharedAxis(axis.extent, mappings))
                unused.remove(other)
                break
    return Group(first.statements + second.statements, tuple(axes)) if axes else None


def _scanned(axis: SharedAxis, group: Group) -> set[tuple[Tensor, int]]:
    """The axes of other tensors that `axis` runs along."""
    return {
        (read.tensor, n)
        for reader, part, read in group.reads
        for n, index in enumerate(read.args)
        if index is axis.mappings[reader].indices[part]
    }
