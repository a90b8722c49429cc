"""Assertions in a thread block, with adjacent threads on adjacent subscripts."""

from __future__ import annotations

from collections.abc import Sequence

from einsmith.frontend.ir.nodes import TRUE, Expr
from einsmith.lowering.gpu.thread_block import ThreadBlock, distribute
from einsmith.lowering.gpu.thread_mapping import ThreadMapping
from einsmith.lowering.loop_ir import loops
from einsmith.lowering.loop_ir.loops import Block, Lane
from einsmith.lowering.nests.assertions import AssertNest


def assertion(nest: AssertNest, block: ThreadBlock) -> Block:
    mapping = ThreadMapping([axis for axis in nest.outer if not axis.is_ragged], Lane(1))

    def body(positions: Sequence[Expr]) -> Block:
        values, inside = mapping.at(*positions)
        own = nest.at(values, TRUE)
        return loops.when(inside, own.over(own.outer, AssertNest.innermost))

    return distribute(mapping.count, block.thread, block.size, 1, body)
