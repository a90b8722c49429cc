"""Finds the axes along which statements can run side by side, one tile at a time."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from einsmith.frontend import program as ir
from einsmith.frontend import rewrite
from einsmith.frontend.lazy import lazy
from einsmith.frontend.nodes import ONE, POSITIONAL, UNBOUNDED, Expr, Read, Reduce, Tensor, Var


@dataclass(frozen=True)
class Port:
    """How one stage runs along a shared axis."""

    indices: tuple[Var, ...]
    """Its index in each part of the stage."""
    dimension: int | None
    """The axis of the stage's tensor, or None if the stage reduces along it: it is carried."""


@dataclass(frozen=True, eq=False)
class SharedAxis:
    extent: Expr
    ports: Mapping[Tensor, Port]

    @property
    def carried(self) -> bool:
        return any(port.dimension is None for port in self.ports.values())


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
    def sources(self) -> set[Tensor]:
        return set().union(*map(ir.sources, self.statements))


def single(statement: ir.Statement) -> Group:
    """The group of one statement. A scan shares the axes that its steps do not look along."""
    group = Group((statement,), ())
    options = {
        stage.tensor: list(_ports(stage, {scan.index for scan in scans}))
        for stage, scans in ir.stages_in_scans([statement])
    }
    first, *others = options
    axes: list[SharedAxis] = []
    for extent, port in list(options[first]):
        if ports := _extended({first: port}, extent, others, options, group):
            axes.append(SharedAxis(extent, ports))
            for tensor, taken in ports.items():
                options[tensor].remove((extent, taken))
    return Group((statement,), tuple(axes))


def _ports(stage: ir.Stage, steps: set[Var]) -> Iterator[tuple[Expr, Port]]:
    def usable(index: Expr) -> bool:
        return (
            isinstance(index, Var) and index not in steps and index.extent not in (ONE, UNBOUNDED)
        )

    carried: Sequence[Var] = ()
    if isinstance(stage, ir.Define):
        yield from ((a.extent, Port((a,), n)) for n, a in enumerate(stage.axes) if usable(a))
        if isinstance(stage.value, Reduce) and stage.value.kind not in POSITIONAL:
            carried = stage.value.axes
    else:
        for n, extent in enumerate(stage.tensor.shape):
            indices = [
                index
                for update in stage.updates
                if isinstance(index := update.indices[n], Var) and index not in update.indices[:n]
                if usable(index) and index.extent is extent
            ]
            if len(indices) == len(stage.updates) and extent is not ONE:
                yield extent, Port(tuple(indices), n)
        if len(stage.updates) == 1:
            carried = [
                axis for axis in stage.updates[0].axes if axis not in stage.updates[0].indices
            ]
    if not steps:
        yield from ((axis.extent, Port((axis,), None)) for axis in carried if usable(axis))


def _extended(
    ports: dict[Tensor, Port],
    extent: Expr,
    missing: Sequence[Tensor],
    options: Mapping[Tensor, list[tuple[Expr, Port]]],
    group: Group,
) -> dict[Tensor, Port] | None:
    """`ports`, with one of the `options` for each `missing` stage, such that all reads agree."""
    if not _stays_in_tile(ports, group):
        return None
    if not missing:
        return ports
    tensor = missing[0]
    attempts = (
        _extended({**ports, tensor: port}, extent, missing[1:], options, group)
        for length, port in options[tensor]
        if length is extent
    )
    return next(filter(None, attempts), None)


def _stays_in_tile(ports: Mapping[Tensor, Port], readers: Group) -> bool:
    for reader, part, read in readers.reads:
        if reader in ports and (source := ports.get(read.tensor)):
            if (
                source.dimension is None
                or read.args[source.dimension] is not ports[reader].indices[part]
            ):
                return False
    return True


def merged(first: Group, second: Group) -> Group | None:
    """The two as one group, if they have an axis in common. `first` reads nothing of `second`."""
    feeds = not second.sources.isdisjoint(first.stages)
    axes, unused = [], list(second.axes)
    for axis in first.axes:
        for other in unused:
            ports = {**axis.ports, **other.ports}
            if axis.extent is other.extent and (
                _stays_in_tile(ports, second)
                if feeds
                else _scanned(axis, first) & _scanned(other, second)
            ):
                axes.append(SharedAxis(axis.extent, ports))
                unused.remove(other)
                break
    return Group(first.statements + second.statements, tuple(axes)) if axes else None


def _scanned(axis: SharedAxis, group: Group) -> set[tuple[Tensor, int]]:
    """The axes of other tensors that `axis` runs along."""
    return {
        (read.tensor, n)
        for reader, part, read in group.reads
        for n, index in enumerate(read.args)
        if index is axis.ports[reader].indices[part]
    }
