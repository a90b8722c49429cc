"""Evaluates the operands of a contraction into small buffers, in the order that it loads them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from einsmith.frontend.ir import algebra, rewrite
from einsmith.frontend.ir.nodes import ONE, Expr, Var, const, product
from einsmith.lowering import cost
from einsmith.lowering.cpu.core import Core
from einsmith.lowering.cpu.elementwise import elementwise
from einsmith.lowering.loop_ir.loops import Block, Store, load
from einsmith.lowering.nests import vectors
from einsmith.lowering.nests.nest import Nest, Result, operands, upper


def reused(nest: Nest, along: Var, by: Var) -> list[Expr]:
    """The operands that vary `along` one axis, and are the same along another."""
    return operands((result.store.value for result in nest.results), nest.reduced, [along], [by])


def lasts(nest: Nest, packed: Sequence[Expr], core: Core) -> bool:
    """Whether operands may be packed whole, and once for many runs of the nest."""
    axes = [a for a in (*nest.kept, *nest.reduced) if any(a in e.free for e in packed)]
    size = cost.points(axes) * sum(e.dtype.size for e in packed)
    return core.lasts([*packed, *(axis.extent for axis in axes)], size)


def continuing(nest: Nest, column: Var, packed: Sequence[Expr]) -> Var | None:
    """An axis that, once operands are `packed`, can join the columns as a single long axis."""
    blank = _replaced(nest, {e: const(1, e.dtype) for e in packed})
    others = [e for r in blank.results for e in (r.store.value, r.guard, r.position, r.support)]
    for axis in nest.kept if not column.extent.free else ():
        slopes = [algebra.linear(r.store.offset, a) for r in nest.results for a in (axis, column)]
        if (
            [slope and slope[0] for slope in slopes] == [column.extent, ONE] * len(nest.results)
            and all(e.free >= {axis, column} for e in packed)
            and all(e.free.isdisjoint((axis, column)) for e in others)
        ):
            return axis
    return None


def panels(
    nest: Nest, chosen: Sequence[Expr], along: Var, width: int, core: Core
) -> tuple[Block, Nest]:
    """Pack operands as panels of `width` columns, each holding its terms one after the other."""
    block: Block = []
    packed = {}
    panel, column = Var("panel", algebra.ceildiv(along.extent, width)), Var("column", const(width))
    for operand in chosen:
        outer = [axis for axis in nest.kept if axis in operand.free and axis is not along]
        terms = [axis for axis in nest.reduced if axis in operand.free]
        axes = [*outer, panel, *terms, column]
        shape = [upper(axis.extent) for axis in axes]
        buffer = core.scratch("panels", operand.dtype, product(shape), padded=True)
        index = panel.value * width + column.value
        value = vectors.guard_loads(
            rewrite.substitute(operand, {along: index}), index < along.extent
        )
        store = Store(buffer, algebra.ravel((axis.value for axis in axes), shape), value)
        block += elementwise(Nest(tuple(axes), (), (Result(store),)).narrowed({})[0], core)
        place = [*outer, along // width, *terms, along % width]
        packed[operand] = load(buffer, algebra.ravel(place, shape))
    return block, _replaced(nest, packed)


def rows(
    nest: Nest, chosen: Sequence[Expr], along: Sequence[Var], core: Core
) -> tuple[Block, Nest]:
    """Pack operands as rows that run `along` some axes, and end in padding."""
    block: Block = []
    packed = {}
    for operand in chosen:
        outer = [a for a in (*nest.kept, *nest.reduced) if a in operand.free and a not in along]
        terms = [a for a in along if a in operand.free]
        inner = [upper(axis.extent) for axis in terms]
        # An odd number of cache lines keeps the rows of a tile in different sets.
        line = 64 // operand.dtype.size
        pitch = (algebra.ceildiv(product(inner), 2 * line) * 2 + 1) * line
        shape = [upper(axis.extent) for axis in outer]
        buffer = core.scratch("rows", operand.dtype, product(shape) * pitch, padded=True)
        offset = algebra.ravel(outer, shape) * pitch + algebra.ravel(terms, inner)
        block += elementwise(
            Nest((*outer, *terms), (), (Result(Store(buffer, offset, operand)),)), core
        )
        packed[operand] = load(buffer, offset)
    return block, _replaced(nest, packed)


def _replaced(nest: Nest, packed: dict[Expr, Expr]) -> Nest:
    results = (
        replace(r, store=replace(r.store, value=rewrite.replace(r.store.value, packed)))
        for r in nest.results
    )
    return replace(nest, results=tuple(results))
