"""Packing: copies an operand of a register tile to a buffer, in the order that the tile loads it.

The rhs is what varies along the tile's columns and is shared by its rows. The lhs is the reverse,
and is broadcast. Packing gives a block that fills the buffer, and the nest that loads from it. For
`y[i, j] = sum[k](a[i, k] * b[k, j])` with 16 terms and 8 columns, in panels of 4:

    for panel < 2, k < 16 {
      panels[panel * 64 + k * 4 + lane4] = b[k * 8 + panel * 4 + lane4]
    }
    y[i * 8 + j] = sum of a[i * 16 + k] * panels[(j // 4) * 64 + k * 4 + (j % 4)]

An operand is any expression, and packing evaluates it. So a convolution's window is gathered here
(im2col), and the `exp` of `exp(a[i, k]) * b[k, j]` is not computed again for each tile. The buffers
are padded, so that a tile loads whole vectors from them without masks.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from einsmith.frontend.ir import algebra, rewrite
from einsmith.frontend.ir.dtypes import DType
from einsmith.frontend.ir.nodes import ONE, TRUE, ZERO, Expr, Var, const, product
from einsmith.lowering import cost
from einsmith.lowering.cpu.core import Core
from einsmith.lowering.cpu.elementwise import elementwise
from einsmith.lowering.loop_ir.loops import Block, Load, Part, Store, Word, load
from einsmith.lowering.nests import vectors
from einsmith.lowering.nests.nest import Nest, Result, flattened, operands, upper

_LINE_BYTES = 64
_MAX_TERM_STRIDE_BYTES = 512
_MIN_RUN_LENGTH = 16


class Operands(NamedTuple):
    lhs: list[Expr]
    rhs: list[Expr]


def lhs_of(nest: Nest, row: Var, column: Var) -> list[Expr]:
    """The operands that vary along `row`, and that all columns share."""
    return _operands(nest, row, column)


def rhs_of(nest: Nest, row: Var, column: Var) -> list[Expr]:
    """The operands that vary along `column`, and that all rows share."""
    return _operands(nest, column, row)


def _operands(nest: Nest, along: Var, reused_by: Var) -> list[Expr]:
    found = operands((r.store.value for r in nest.results), nest.reduced, [along], [reused_by])
    # What depends on a part cannot leave its word.
    return [e for e in found if not any(isinstance(index, Part) for index in e.free)]


def axes_in(chosen: Sequence[Expr], axes: Iterable[Var]) -> list[Var]:
    """Those of `axes` on which one of the `chosen` operands depends."""
    return [axis for axis in axes if any(axis in e.free for e in chosen)]


def reuse(nest: Nest, chosen: Sequence[Expr]) -> int:
    """How many times the nest uses each element of the `chosen` operands."""
    own = axes_in(chosen, nest.kept)
    return cost.points(axis for axis in nest.kept if axis not in own)


def can_hoist(nest: Nest, chosen: Sequence[Expr], core: Core) -> bool:
    """Whether operands may be packed whole, once for all tiles or for all steps of a scan."""
    axes = axes_in(chosen, (*nest.kept, *nest.reduced))
    size = cost.points(axes) * sum(e.dtype.size for e in chosen)
    return core.can_hoist([*chosen, *(axis.extent for axis in axes)], size)


def lhs_needs_packing(operand: Expr, nest: Nest, core: Core) -> bool:
    """Whether an lhs is too expensive to evaluate in the tile, or too scattered to load there.

    Unlike in BLIS, a plain row-major lhs stays in place: a broadcast loads one element anyway.
    """
    if isinstance(operand, Word) and operand.is_run(None):
        operand = operand.value
    if not isinstance(operand, Load) or operand.guard is not TRUE:
        return True
    strides = [vectors.stride(operand.offset, a) for a in nest.reduced if a in operand.free]
    if None in strides:
        return True
    stride_bytes = min(abs(stride or 0) for stride in strides) * operand.dtype.size
    # The rows of a private buffer are in cache, and do not evict each other if they are padded.
    stays_in_cache = operand.buffer in core.private and stride_bytes % (2 * _LINE_BYTES) != 0
    if stride_bytes > _MAX_TERM_STRIDE_BYTES and not stays_in_cache:
        return True
    # Packing lets reduced axes fuse into one loop, which pays if the innermost is short.
    alone = Nest((), nest.reduced, (Result(Store(operand.buffer, ZERO, operand)),))
    terms = flattened(alone).reduced
    is_short = len(terms) > 1 and cost.length(terms[-1]) < _MIN_RUN_LENGTH
    return is_short and not _is_window(operand, nest)


def _is_window(operand: Load, nest: Nest) -> bool:
    """Whether a kept and a reduced axis reach the same elements, which packing would repeat."""

    def steps(axes: Iterable[Var]) -> list[tuple[int, int]]:
        strides = ((vectors.stride(operand.offset, axis), cost.length(axis)) for axis in axes)
        return [(abs(stride), length) for stride, length in strides if stride]

    pairs = map(sorted, itertools.product(steps(nest.kept), steps(nest.reduced)))
    return any(long < short * length for (short, length), (long, _) in pairs)


def fusable_with(nest: Nest, column: Var, rhs: Sequence[Expr]) -> Var | None:
    """A kept axis that can fuse with `column` once `rhs` is packed.

    The height of a convolution's output is one: its rows follow each other in the result, and only
    the windows of the input keep the two axes apart.
    """
    blank = _with_replaced(nest, {e: const(1, e.dtype) for e in rhs})
    others = [e for r in blank.results for e in (r.store.value, r.guard, r.position, r.support)]
    if column.extent.free:
        return None
    for axis in nest.kept:
        parts = [algebra.linear(r.store.offset, a) for r in nest.results for a in (axis, column)]
        strides = [part and part[0] for part in parts]
        if (
            strides == [column.extent, ONE] * len(nest.results)
            and all(e.free >= {axis, column} for e in rhs)
            and all(e.free.isdisjoint((axis, column)) for e in others)
        ):
            return axis
    return None


def as_panels(
    nest: Nest, chosen: Sequence[Expr], along: Var, width: int, core: Core
) -> tuple[Block, Nest]:
    """Packs operands as panels of `width` values of `along`, with one term after the other."""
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
        copy, _ = Nest(tuple(axes), (), (Result(store),)).narrowed({})  # Drops axes of extent 1.
        block += elementwise(copy, core)
        place = [*outer, along // width, *terms, along % width]
        packed[operand] = load(buffer, algebra.ravel(place, shape))
    return block, _with_replaced(nest, packed)


def as_rows(
    nest: Nest,
    chosen: Sequence[Expr],
    along: Sequence[Var],
    core: Core,
    spare: Mapping[Var, int] | None = None,
) -> tuple[Block, Nest]:
    """Packs operands as padded rows, each of which is contiguous `along` some axes.

    Some other axes may get room for `spare` values past their end.
    """
    block: Block = []
    packed = {}
    for operand in chosen:
        outer = [a for a in (*nest.kept, *nest.reduced) if a in operand.free and a not in along]
        terms = [a for a in along if a in operand.free]
        inner = [upper(axis.extent) for axis in terms]
        pitch = odd_lines(product(inner), operand.dtype)
        shape = [upper(axis.extent) + (spare or {}).get(axis, 0) for axis in outer]
        buffer = core.scratch("rows", operand.dtype, product(shape) * pitch, padded=True)
        offset = algebra.ravel(outer, shape) * pitch + algebra.ravel(terms, inner)
        copy = Nest((*outer, *terms), (), (Result(Store(buffer, offset, operand)),))
        block += elementwise(copy, core)
        packed[operand] = load(buffer, offset)
    return block, _with_replaced(nest, packed)


def odd_lines(length: Expr, dtype: DType) -> Expr:
    """A pitch for rows of `length`. An odd number of cache lines keeps them in different sets."""
    line = _LINE_BYTES // dtype.size
    return (algebra.ceildiv(length, 2 * line) * 2 + 1) * line


def _with_replaced(nest: Nest, packed: dict[Expr, Expr]) -> Nest:
    results = (
        replace(r, store=replace(r.store, value=rewrite.replace(r.store.value, packed)))
        for r in nest.results
    )
    return replace(nest, results=tuple(results))
