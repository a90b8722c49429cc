"""Evaluates the operands of a contraction into small buffers, in the order that it loads them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from einsmith.frontend import algebra, rewrite
from einsmith.frontend.nodes import Expr, Reduce, Var, const, product
from einsmith.lowering.loops import Block, Load, Store, load
from einsmith.lowering.nests import vectors
from einsmith.lowering.nests.elementwise import elementwise
from einsmith.lowering.nests.nest import Context, Nest, Result, upper


def operands(nest: Nest, along: Var, reused_by: Var) -> list[Expr]:
    """The largest parts of the terms that vary `along` one axis, and are the same along another."""

    def whole(e: Expr) -> bool:
        return reused_by not in e.free and not e.fallible

    def enter(e: Expr) -> bool:
        return not whole(e) and not isinstance(e, Load | Reduce)

    nodes = rewrite.walk(*(result.store.value for result in nest.results), enter=enter)
    varying = (e for e in nodes if along in e.free and not e.free.isdisjoint(nest.reduced))
    return [e for e in varying if whole(e) and e.reads_memory]


def panels(
    nest: Nest, chosen: Sequence[Expr], along: Var, width: int, context: Context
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
        buffer = context.scratch("panels", operand.dtype, product(shape), padded=True)
        index = panel.value * width + column.value
        value = vectors.guard_loads(
            rewrite.substitute(operand, {along: index}), index < along.extent
        )
        store = Store(buffer, algebra.ravel((axis.value for axis in axes), shape), value)
        block += elementwise(Nest(tuple(axes), (), (Result(store),)).narrowed({})[0], context)
        place = [*outer, along // width, *terms, along % width]
        packed[operand] = load(buffer, algebra.ravel(place, shape))
    return block, _replaced(nest, packed)


def rows(nest: Nest, chosen: Sequence[Expr], context: Context) -> tuple[Block, Nest]:
    """Pack operands as rows, each holding its terms one after the other."""
    block: Block = []
    packed = {}
    for operand in chosen:
        outer, terms = (
            [a for a in axes if a in operand.free] for axes in (nest.kept, nest.reduced)
        )
        inner = [upper(axis.extent) for axis in terms]
        # An odd number of cache lines keeps the rows of a tile in different sets.
        line = 64 // operand.dtype.size
        pitch = (algebra.ceildiv(product(inner), 2 * line) * 2 + 1) * line
        shape = [upper(axis.extent) for axis in outer]
        buffer = context.scratch("rows", operand.dtype, product(shape) * pitch)
        offset = algebra.ravel(outer, shape) * pitch + algebra.ravel(terms, inner)
        block += elementwise(
            Nest((*outer, *terms), (), (Result(Store(buffer, offset, operand)),)), context
        )
        packed[operand] = load(buffer, offset)
    return block, _replaced(nest, packed)


def _replaced(nest: Nest, packed: dict[Expr, Expr]) -> Nest:
    results = (
        replace(r, store=replace(r.store, value=rewrite.replace(r.store.value, packed)))
        for r in nest.results
    )
    return replace(nest, results=tuple(results))
