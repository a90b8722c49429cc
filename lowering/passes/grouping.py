"""Grouping: rows that gather the same matrix are multiplied by it together.

    y[n, o] = sum[c](w[e[n], o, c] * x[n, c])

becomes, after the tables of `routing.py`, which put rows with the same `e[n]` in blocks:

    blocks[b, r, o] = sum[c if r < used[b]](x[row[b, r], c] * w[group[b], o, c])
    y[n, o] = blocks[slot[n] // 64, slot[n] % 64, o]

The gradient by `w` scatters an outer product for each row. It becomes a product for each block:

    d_w[e[n], o, c] += d_y[n, o] * x[n, c]
        ->   blocks[b, o, c] = sum[r if r < used[b]](d_y[row[b, r], o] * x[row[b, r], c])
             d_w[group[b], o, c] += blocks[b, o, c] if used[b] > 0

Both are now matrix products with a batch axis, and a nest leaves out the places that a block does
not use. A scatter whose own terms are a matrix product needs no tables, and only gets a stage for
their sum. A product stays as it is if its groups have few rows or its matrices are tiny, at the
sizes to tune for. So do those in a scan.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Mapping
from dataclasses import replace

from einsmith.frontend.ir import build, reducers, rewrite
from einsmith.frontend.ir import program as ir
from einsmith.frontend.ir.nodes import Expr, Reduce, Var, const
from einsmith.lowering import cost
from einsmith.lowering.contraction import Contraction
from einsmith.lowering.passes import terms
from einsmith.lowering.passes.factor import factored
from einsmith.lowering.passes.gathered_products import GatheredProduct, gathering, scattering
from einsmith.lowering.passes.inline import inline_cheap_stages
from einsmith.lowering.passes.routing import Routing
from einsmith.lowering.passes.terms import Factor

_MIN_GROUP_ROWS = 4
"""On average. With fewer, packing a matrix costs more than reusing it saves."""
_MIN_SIDE = 8
_MIN_MATRIX_ELEMENTS = 256
"""With fewer, sorting a row costs more than multiplying it."""
_MIN_GROUP_TERMS = 1 << 15
_MIN_TERMS = 1 << 20
_MIN_REUSE = 16
"""A matrix that so many rows share already is in a matrix product."""
_CHEAP_CYCLES = 2
_BLOCK_ROWS = range(16, 385, 16)
_SMALL_ELEMENTS = 1 << 26
_MAX_GROWTH = 16
"""A temporary that is not small may be this many times the largest tensor of its stage."""


def group_rows(program: ir.Program) -> ir.Program:
    grouping = _Grouping(program)
    body = ir.expand(program.body, lambda stage, steps: [stage] if steps else grouping.rule(stage))
    # What was a product is now a plain gather, which its readers can make themselves.
    return inline_cheap_stages(replace(program, body=body)) if grouping.changed else program


class _Blocks:
    """The indices of the places in a routing's blocks, and a product's parts in terms of those."""

    def __init__(self, found: GatheredProduct, routing: Routing) -> None:
        self.block, self.place = Var("block", routing.blocks), Var("place", const(routing.size))
        self.used = routing.used(self.block)
        self.is_used = self.place.value < self.used
        self.keys = found.keys.of_group(routing.group(self.block))
        self._found = found
        self._rows = dict(zip(found.rows, routing.rows_at(self.block, self.place)))

    def at(self, e: Expr) -> Expr:
        """`e` for the row at a place. What only its keys decide depends on the block alone."""
        return rewrite.substitute(self._found.keys.replaced(e, self.keys), self._rows)


class _Grouping:
    """Rewrites one stage after the other. Products with the same keys share their tables."""

    def __init__(self, program: ir.Program) -> None:
        self.changed = False
        self.defined = {s.tensor: s for s in program.body if isinstance(s, ir.Define)}
        self.routings: dict[Hashable, Routing] = {}

    def rule(self, stage: ir.Stage) -> list[ir.Statement]:
        self.stage = stage
        self.new: list[ir.Statement] = []
        if isinstance(stage, ir.Define) and (found := self._gathering(stage.value)):
            assert isinstance(stage.value, Reduce)
            stage = replace(stage, value=self._gathered(found, stage.value))
        elif isinstance(stage, ir.Scatter) and stage.reducer is reducers.SUM:
            stage = replace(stage, updates=tuple(map(self._update, stage.updates)))
        self.changed |= bool(self.new)
        return [*self.new, stage]

    def _update(self, update: ir.Update) -> ir.Update:
        found = scattering(update, self.stage.tensor.shape)
        if found and _pays(found):
            kept = [axis for axis in update.axes if axis not in found.rows]
            blocks = cost.points(found.rows) // _block_rows(found) + _groups(found)
            if self._fits(blocks * cost.points(kept)):
                return self._outer_products(found, update, kept)
        if (summed := terms.with_inner_sum(update)) is update:
            return update
        if found := self._gathering(summed.value):
            return self._scattered(found, summed)
        if _is_matrix_product(total := factored(summed.value) or summed.value):
            if self._fits(cost.points(total.free)):
                return replace(summed, value=self._stored(total, summed.axes))
        return update

    def _gathering(self, e: Expr) -> GatheredProduct | None:
        for found in gathering(e):
            reuse = cost.points(set(found.rows) - found.keys.axes)
            if reuse < _MIN_REUSE and _pays(found):
                operands = found.lhs.value.free | found.rhs.value.free
                if self._fits(cost.points(operands - found.matrix[1])):
                    return found
        return None

    def _fits(self, elements: int) -> bool:
        tensors = (self.stage.tensor, *ir.sources(self.stage))
        largest = max(cost.elements(tensor.shape) for tensor in tensors)
        return elements <= max(_SMALL_ELEMENTS, _MAX_GROWTH * largest)

    def _gathered(self, found: GatheredProduct, e: Reduce) -> Expr:
        """`e`, from the products of the blocks."""
        routing = self._routing(found)
        blocks = _Blocks(found, routing)
        products, guard = self._products(found, blocks, e)
        place = dict(zip((blocks.block, blocks.place), routing.place_of(found.rows)))
        term = _completed(found, rewrite.substitute(products, place), found.outside)
        rest = [axis for axis in e.axes if axis not in found.matrix[1]]
        return build.reduce(reducers.SUM, rest, term, guard)

    def _scattered(self, found: GatheredProduct, update: ir.Update) -> ir.Update:
        """`update` in the order of the blocks, so that their products need not all be kept."""
        e = update.value
        assert isinstance(e, Reduce)
        blocks = _Blocks(found, self._routing(found))
        products, guard = self._products(found, blocks, e)
        outside = [replace(factor, value=blocks.at(factor.value)) for factor in found.outside]
        others = [a for a in (*update.axes, *e.axes) if a not in (*found.rows, *found.matrix[1])]
        return ir.Update(
            (blocks.block, blocks.place, *others),
            tuple(map(blocks.at, update.indices)),
            _completed(found, products, outside),
            build.all_of([blocks.is_used, blocks.at(update.guard), blocks.at(guard)]),
        )

    def _products(self, found: GatheredProduct, blocks: _Blocks, e: Reduce) -> tuple[Expr, Expr]:
        """A read of a place's row times its block's matrix, and the guard that is left to test."""
        contracted = [axis for axis in e.axes if axis in found.matrix[1]]
        inner = [c for c in found.conditions if not c.free.isdisjoint(contracted)]
        guard = build.all_of([blocks.is_used, *map(blocks.at, inner)])
        term = self._operand(found.lhs.value, blocks) * blocks.at(found.rhs.value)
        total = build.reduce(reducers.SUM, contracted, term, guard)
        assert not isinstance(self.stage, ir.Assert)
        around = (axis for part in ir.parts(self.stage) for axis in part.axes)
        others = dict.fromkeys((*around, *e.axes))
        products = self._stored(total, [blocks.block, blocks.place, *others])
        return products, build.all_of(c for c in found.conditions if c not in inner)

    def _outer_products(
        self, found: GatheredProduct, update: ir.Update, kept: list[Var]
    ) -> ir.Update:
        blocks = _Blocks(found, self._routing(found))
        # A guard would cost a choice for every term, and a mask costs one for each element.
        on_rows = build.all_of(c for c in found.conditions if c.free.issubset(found.rows))
        rest = [c for c in found.conditions if not c.free.issubset(found.rows)]
        masked = (build.where(on_rows, side.value) for side in (found.lhs, found.rhs))
        lhs, rhs = (self._operand(side, blocks) for side in masked)
        guard = build.all_of([blocks.is_used, *map(blocks.at, rest)])
        total = build.reduce(reducers.SUM, [blocks.place], lhs * rhs, guard)
        products = self._stored(total, [blocks.block, *kept])
        outside = [replace(factor, value=blocks.at(factor.value)) for factor in found.outside]
        indices = tuple(blocks.keys.get(index, index) for index in update.indices)
        value = _completed(found, products, outside)
        return ir.Update((blocks.block, *kept), indices, value, blocks.used > 0)

    def _operand(self, e: Expr, blocks: _Blocks) -> Expr:
        """`e` at a place. Packing evaluates it, so a cheap stage that it reads need not be kept."""
        values: dict[Expr, Expr] = {}
        for read in rewrite.reads(e):
            stage = self.defined.get(read.tensor)
            if stage and not stage.value.reduces and cost.arithmetic(stage.value) <= _CHEAP_CYCLES:
                values[read] = stage.at(read.args)
        return blocks.at(rewrite.replace(e, values))

    def _stored(self, value: Expr, axes: Iterable[Var]) -> Expr:
        """A read of a new stage that holds `value`, for those of `axes` that it depends on."""
        own = [axis for axis in axes if axis in value.free]
        fresh: Mapping[Var, Var] = {axis: axis.fresh() for axis in own}
        value = rewrite.substitute(value, fresh)
        stage = ir.define(f"{self.stage.tensor.name}'", fresh.values(), value, self.stage.span)
        self.new.append(stage)
        return build.read(stage.tensor, own)

    def _routing(self, found: GatheredProduct) -> Routing:
        keys = found.keys
        key = rewrite.fingerprint(keys.group)[0], keys.groups, *(a.extent for a in found.rows)
        if key not in self.routings:
            size = _block_rows(found)
            routing = Routing(found.rows, keys.group, keys.groups, size, self.stage.span)
            self.routings[key] = routing
            self.new += routing.statements
        return self.routings[key]


def _completed(found: GatheredProduct, products: Expr, outside: Iterable[Factor]) -> Expr:
    """The sum of the `products` of both operands, times the factors that were left `outside`."""
    both = replace(terms.multiplied([found.lhs, found.rhs]), value=products)
    return terms.multiplied([both, *outside]).value


def _groups(found: GatheredProduct) -> int:
    return cost.elements([found.keys.groups])


def _pays(found: GatheredProduct) -> bool:
    rows, (height, width) = cost.points(found.rows), map(cost.points, found.matrix)
    count = cost.points(found.lhs.value.free | found.rhs.value.free)
    return (
        # The length of a scan that stopped early has no hint worth sorting for.
        not any(axis.measures for axis in found.rows)
        and rows >= _MIN_GROUP_ROWS * _groups(found)
        and min(height, width) >= _MIN_SIDE
        and height * width >= _MIN_MATRIX_ELEMENTS
        and count >= max(_MIN_TERMS, _MIN_GROUP_TERMS * _groups(found))
    )


def _block_rows(found: GatheredProduct) -> int:
    """Enough for a group that is a little above the average, so that its matrix is packed once."""
    wanted = 1.25 * cost.points(found.rows) / _groups(found)
    return next((rows for rows in _BLOCK_ROWS if rows >= wanted), _BLOCK_ROWS[-1])


def _is_matrix_product(e: Expr) -> bool:
    if not (found := Contraction.of(e)):
        return False
    shortest = min(map(cost.points, (found.rows, found.columns, found.reduction_axes)))
    return shortest >= _MIN_SIDE and cost.points(e.free | found.reduction_axes) >= _MIN_TERMS
