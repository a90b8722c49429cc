"""Assertions on a core, a vector of subscripts at a time."""

from __future__ import annotations

from einsmith.frontend.ir import algebra
from einsmith.frontend.ir.nodes import TRUE, ZERO, Var
from einsmith.lowering.cpu.core import Core
from einsmith.lowering.loop_ir import loops, traverse
from einsmith.lowering.loop_ir.loops import Block, Lane
from einsmith.lowering.nests import vectors
from einsmith.lowering.nests.assertions import AssertNest


def assertion(nest: AssertNest, core: Core) -> Block:
    if not nest.outer:
        return nest.innermost()
    lanes, loads = core.target.vector_bytes // 4, traverse.loads(nest.check.index)

    def cycles(axis: Var) -> float:
        width = vectors.width_for(axis, lanes)
        return (1 + vectors.load_cycles(loads, axis, width)) * vectors.per_element(axis, width)

    along = nest.outer[-1] if nest.outer[-1].is_ragged else min(reversed(nest.outer), key=cycles)
    lane = Lane(vectors.width_for(along, lanes))

    def vectorized(inside: AssertNest) -> Block:
        index, inside = inside.narrowed(along)

        # One loop, masked throughout, as a tail of its own would double the code and the branches.
        step = Var("step", algebra.ceildiv(index.extent, lane.width))
        at = step.value * lane.width + lane.value
        whole = index.extent % lane.width is ZERO
        return loops.loop(
            step, inside.at({index: at}, TRUE if whole else at < index.extent).innermost()
        )

    return nest.over([axis for axis in nest.outer if axis is not along], vectorized)
