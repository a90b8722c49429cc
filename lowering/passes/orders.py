"""Sharing orders: stages that take different ranks of the same rows read one sorted table.

    a[i] = ranked[j](key[i, j], 2)        order[i, rank < 8] = ranked[j](key[i, j], rank)
    b[i] = ranked[j](key[i, j], 7)   ->   a[i] = order[i, 2]
                                          b[i] = order[i, 7]

The table ends at the highest rank that they may ask for. A row that is the same in all the steps
of a scan also gets one, before the scan.

Two kinds of row are left to be ordered for each stage. A few ranks of a short row are quicker as
sorting networks. And where data ends the rows, a table would need the longest possible for each.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import NamedTuple

from einsmith.frontend.ir import build, ordering, rewrite
from einsmith.frontend.ir import program as ir
from einsmith.frontend.ir.nodes import ZERO, Reduce, Tensor, Var
from einsmith.lowering import cost
from einsmith.lowering.passes.networks import fits_a_network

_MAX_NETWORKS = 4
"""For one row."""
_MAX_RAGGED_WASTE = 64
"""How many times as large as the stages that read it a table of ragged rows may be."""


class _Use(NamedTuple):
    stage: ir.Define
    ranked: Reduce
    row: list[Var]
    """The indices that choose the row, in an order that all the uses of that row agree on."""
    steps: tuple[Var, ...]
    """The indices of the scans in which the row has to be ordered."""
    scan: ir.Statement | None
    """The outermost scan around the stage, if the row can be ordered before that."""


def share_orders(program: ir.Program) -> ir.Program:
    before: defaultdict[ir.Statement, list[ir.Statement]] = defaultdict(list)
    readers: dict[Tensor, ir.Define] = {}
    for uses in _uses_by_row(program):
        first, rank = uses[0], ordering.rank_index([use.ranked for use in uses])
        if not _is_worth_a_table(uses, rank):
            continue
        axes = [axis for axis in first.stage.axes if axis in (*first.row, *first.steps)]
        value = build.cast(ordering.at_rank(first.ranked, rank), first.stage.tensor.dtype)
        table = ir.define("order", [*axes, rank], value, first.stage.span)
        if first.steps:
            # Steps that have not run hold anything, and may be read speculatively.
            table = replace(table, tensor=replace(table.tensor, bounds=None))
        before[first.scan or first.stage].append(table)
        for use in uses:
            own = dict(zip(first.row, use.row))
            at = [*(own.get(axis, axis).value for axis in axes), use.ranked.args[-1]]
            position = build.cast(build.read(table.tensor, at), use.stage.tensor.dtype)
            readers[use.stage.tensor] = replace(use.stage, value=position)
    if not readers:
        return program

    def rule(stage: ir.Stage, _: tuple[Var, ...]) -> list[ir.Statement]:
        return [*before.pop(stage, []), readers.get(stage.tensor, stage)]

    body = [s for statement in program.body for s in (*before.pop(statement, []), statement)]
    return program.with_body(ir.expand(body, rule))


def _uses_by_row(program: ir.Program) -> list[list[_Use]]:
    found: defaultdict[Hashable, list[_Use]] = defaultdict(list)
    for stage, scans in ir.stages_in_scans(program.body):
        if isinstance(stage, ir.Define) and (e := ordering.ranked_value(stage)):
            row, steps = ordering.at_rank(e, ZERO), tuple(scan.index for scan in scans)
            scan = scans[0] if scans else None
            if scan and row.free.isdisjoint(steps):
                if {read.tensor for read in rewrite.reads(row)}.isdisjoint(ir.written(scan)):
                    steps = ()
            shape, indices = rewrite.fingerprint(row, steps)
            # Two scans may share an index, as a scan and its adjoint do.
            key = shape, scans if steps else ()
            found[key].append(_Use(stage, e, indices, steps, None if steps else scan))
    return list(found.values())


def _is_worth_a_table(uses: Sequence[_Use], rank: Var) -> bool:
    if any(use.scan for use in uses):
        return True
    as_networks = len(uses) <= _MAX_NETWORKS and all(fits_a_network(use.stage) for use in uses)
    if len(uses) == 1 or as_networks:
        return False
    wanted = sum(cost.points(ordering.rank_axes(use.stage)) for use in uses)
    return not uses[0].ranked.axes[0].is_ragged or cost.length(rank) <= _MAX_RAGGED_WASTE * wanted
