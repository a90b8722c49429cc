"""Overwrite hoisting: give the stores of a register tile one branch in place of one each.

A store that overwrites in the first block of a reduction, and combines in the others, needs a
branch. Adjacent stores with the same condition share it:

    y[0] add= a, overwrite if k == 0        if k == 0 {
    y[1] add= b, overwrite if k == 0   ->     y[0] = a
                                              y[1] = b
                                            } else {
                                              y[0] add= a
                                              y[1] add= b
                                            }

Both sides hold a copy of each value, so a store whose value loads from memory is left alone.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import replace

from einsmith.frontend.ir.nodes import FALSE, TRUE, Const, Expr
from einsmith.lowering.loop_ir import traverse
from einsmith.lowering.loop_ir.loops import Block, If, Module, Statement, Store


def hoist_overwrites(module: Module) -> Module:
    return module.map(_block)


def _block(body: Sequence[Statement]) -> Block:
    block: Block = []
    for condition, group in itertools.groupby(body, _condition):
        adjacent = list(group)
        if condition is None or len(adjacent) == 1:
            block += [traverse.map_blocks(statement, _block) for statement in adjacent]
            continue
        stores = [statement for statement in adjacent if isinstance(statement, Store)]
        overwriting = tuple(replace(store, overwrite=TRUE) for store in stores)
        combining = tuple(replace(store, overwrite=FALSE) for store in stores)
        block.append(If(condition, overwriting, combining))
    return block


def _condition(s: Statement) -> Expr | None:
    """For a store that may share a branch, the condition on which it overwrites."""
    if isinstance(s, Store) and not isinstance(s.overwrite, Const) and not traverse.loads(s.value):
        return s.overwrite
    return None
