"""Packing: evaluate an operand of matrix units once, into rows that can be copied asynchronously.

An operand that is computed, or whose rows are not aligned, goes through registers in every tile
that uses it. If many tiles do, a kernel before the product writes it to memory. For `a[M, 45]`:

    packed[m < M, k < 48] = where(k < 45, a[m, k])

The temporary keeps the operand's layout, with each row padded to whole chunks of 16 bytes.
"""

from __future__ import annotations

from collections.abc import Sequence

from einsmith.frontend.ir import algebra, build, rewrite
from einsmith.frontend.ir.nodes import Expr, Var, product
from einsmith.lowering import cost
from einsmith.lowering.gpu.elementwise import across_blocks
from einsmith.lowering.gpu.matrix_panels import CHUNK_BYTES, Source, guarded, placed_at
from einsmith.lowering.loop_ir import traverse
from einsmith.lowering.loop_ir.loops import Buffer, Kernel, Store, load
from einsmith.lowering.nests.nest import Nest, Result
from einsmith.lowering.target import Gpu

_MIN_USES = 128
"""How many products each element must take part in."""
_MIN_PRODUCTS = 2**29
"""Fewer take about as long as the launch that packing adds."""


def is_reused(elements: int, products: int) -> bool:
    """Whether a product is worth a kernel that first copies so many elements."""
    return products >= max(_MIN_PRODUCTS, _MIN_USES * elements)


def pays(source: Source, products: int, target: Gpu) -> bool:
    """Windows, such as a convolution's, are left, as they are larger than what they read."""
    if source.copied_bytes == CHUNK_BYTES or target.vector_bytes < CHUNK_BYTES:
        return False
    elements = cost.points({*source.value.free, *source.side, *source.terms})
    read = sum(rewrite.hint(b.size) for b in {x.buffer for x in traverse.loads(source.value)})
    is_gathered = any(x.offset.reads_memory for x in traverse.loads(source.value))
    return is_reused(elements, products) and (is_gathered or elements <= 2 * read)


def packed(
    source: Source, batch: Sequence[Var], runs: Expr, target: Gpu
) -> tuple[Source, list[Kernel]]:
    """The operand as a load from a temporary, and the kernels that fill that where `runs` holds."""
    dtype, along_terms = source.value.dtype, source.along_terms
    outer, inner = (source.side, source.terms) if along_terms else (source.terms, source.side)
    count, chunk = product(axis.extent for axis in inner), CHUNK_BYTES // dtype.size
    row = Var("row", product(axis.extent for axis in outer))
    column = Var("column", algebra.ceildiv(count, chunk) * chunk)
    axes = (*(axis for axis in batch if axis in source.value.free), row, column)
    shape = [axis.extent for axis in axes]
    buffer = Buffer("packed", dtype, build.where(runs, product(shape)))
    offset = algebra.ravel((axis.value for axis in axes), shape)

    values: dict[Var, Expr] = {}
    for flat, own in ((row, outer), (column, inner)):
        values |= zip(own, algebra.unravel(flat.value, (axis.extent for axis in own)))
    value = placed_at(guarded(source.value, column.value < count, frozenset(inner)), values)
    nest = Nest(axes, (), (Result(Store(buffer, offset, value)),))
    side, term = (row, column) if along_terms else (column, row)
    copy = Source(load(buffer, offset), [side], [term], along_terms, chunk)
    return copy, across_blocks(nest, target, runs)
