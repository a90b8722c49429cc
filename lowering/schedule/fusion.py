"""Merges statements into groups that run tile by tile, where the model sees a gain."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from einsmith.frontend.ir import program as ir
from einsmith.frontend.ir.nodes import Tensor, any_ragged
from einsmith.lowering import cost
from einsmith.lowering.schedule import groups
from einsmith.lowering.schedule.groups import Group
from einsmith.lowering.schedule.tiling import Tiler, Tiling

_MAX_STAGES = 32
_MAX_PRECONDITION_POINTS = 1 << 14
_WINDOW = 80
"""This many statements in a row are searched together, so long programs take linear time."""
_NEAR = 10
"""How far apart groups may stand that only read the same tensor."""


class Privacy:
    """Tells which tensors nothing outside a group needs."""

    def __init__(self, program: ir.Program) -> None:
        self._outputs = set(program.outputs)
        self._readers = ir.readers(program.body)

    def of(self, group: Group) -> set[Tensor]:
        own = group.stages.keys()
        return {t for t in own if t not in self._outputs and self._readers[t].keys() <= own}


def fuse_shared_loops(program: ir.Program, tiler: Tiler) -> list[Tiling]:
    """The groups with their tiles, in an order in which they can run."""
    privacy, inputs = Privacy(program), set(program.inputs)
    checks = (statement for statement in program.body if ir.assertions([statement]))
    first = list(itertools.takewhile(lambda check: _is_precondition(check, inputs), checks))
    body = [statement for statement in program.body if statement not in first]
    windows = (body[start : start + _WINDOW] for start in range(0, len(body), _WINDOW))
    tilings = [tiling for window in windows for tiling in _fuse(window, tiler, privacy)]
    return [Tiling(Group(tuple(first), ()), (), False, 0.0), *tilings] if first else tilings


def _is_precondition(statement: ir.Statement, inputs: set[Tensor]) -> bool:
    """Small assertions on the inputs gain nothing from fusion, so they all run first."""
    return (
        isinstance(statement, ir.Assert)
        and statement.sources <= inputs
        and not any_ragged(statement.axes)
        and not any(e.reduces for e in statement.expressions)
        and cost.points(statement.axes) <= _MAX_PRECONDITION_POINTS
    )


def _fuse(statements: Sequence[ir.Statement], tiler: Tiler, privacy: Privacy) -> list[Tiling]:
    """A merge may pay only once others follow it, as when a temporary's last reader joins.

    So merge the best pair until none is left, then keep of each merge the whole or its parts.
    """

    def tiled(group: Group) -> Tiling:
        return tiler.best(group, privacy.of(group))

    order = [tiler.single(statement) for statement in statements]
    plans = {group: [tiled(group)] for group in order}
    merges: dict[tuple[Group, Group], Tiling | None] = {}
    while True:
        before = _ancestors(order)
        indirect = {g: set().union(*(before[between] for between in before[g])) for g in order}
        options: list[tuple[float, Group, Group, Tiling]] = []
        for (m, first), (n, second) in itertools.combinations(enumerate(order), 2):
            if first in indirect[second] or (n - m > _NEAR and first not in before[second]):
                continue
            if (first, second) not in merges:
                both = groups.merged(first, second) if _are_related(first, second) else None
                merges[first, second] = tiled(both) if both else None
            if merge := merges[first, second]:
                gain = sum(part.cycles for part in plans[first] + plans[second]) - merge.cycles
                options.append((gain, first, second, merge))
        if not options:
            return [tiling for group in order for tiling in plans[group]]
        gain, first, second, merge = max(options, key=lambda option: option[0])
        plans[merge.group] = [merge] if gain > 0 else plans[first] + plans[second]
        rest = [group for group in order if group not in (first, second)]
        early = [g for g in rest if g in before[second] or order.index(g) < order.index(first)]
        order = [*early, merge.group, *(group for group in rest if group not in early)]


def _are_related(first: Group, second: Group) -> bool:
    linked = not second.sources.isdisjoint([*first.sources, *first.stages])
    return linked and len(first.stages) + len(second.stages) <= _MAX_STAGES


def _ancestors(order: Sequence[Group]) -> dict[Group, set[Group]]:
    """For each group, those that must run before it."""
    before: dict[Group, set[Group]] = {}
    for group in order:
        parents = [other for other in before if group.must_follow(other)]
        before[group] = set(parents).union(*(before[parent] for parent in parents))
    return before
