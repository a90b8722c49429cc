"""Blocked summation: a long reduction runs in blocks, for the cache and for accuracy.

The rounding error of a sum grows with the number of terms that are added in a row. So each block is
summed from zero in registers, and then added to a total in memory. If there are many blocks, that
total is an `f64` in a scratch buffer:

    y[0] = sum[k < 16384](x[k])

becomes

    for block < 64 {
      total[0] add= sum[k < 256](x[block * 256 + k]), overwrite if block == 0
    }
    y[0] = total[0]
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from einsmith.frontend.ir import algebra, reducers
from einsmith.frontend.ir.dtypes import F32, F64, I32
from einsmith.frontend.ir.nodes import TRUE, Apply, Var, product
from einsmith.lowering.cpu.core import Core
from einsmith.lowering.cpu.elementwise import elementwise
from einsmith.lowering.loop_ir.loops import Block, Dot, load
from einsmith.lowering.nests import vectors
from einsmith.lowering.nests.nest import Nest, Result, block_sizes, in_blocks, upper

_MAX_CHAIN_LENGTH = 32
"""How many blocks may be added one after the other in `f32`."""
_NARROW_CHAIN_FACTOR = 4
"""So many times more may be where the operands are `bf16`, which have a third of the digits."""
_MIN_EXACT_TERMS = 64
"""If an `i32` holds fewer products than this, it is no use as an accumulator."""


def in_exact_blocks(nest: Nest, body: Callable[[Nest], Block]) -> Block:
    """Runs `body`. An `i64` sum of `i32` products runs in `i32`, in blocks that cannot overflow."""
    result, *others = nest.results
    match result.store.value:
        case Apply("cast", (Apply("mul", factors) as term,)) if (
            term.dtype is I32 and result.reducer is reducers.SUM and not (others or nest.ragged)
        ):
            limit = I32.range[1] // math.prod(max(1, *map(abs, x.bounds)) for x in factors)
        case _:
            return body(nest)
    if limit < _MIN_EXACT_TERMS or not result.store.buffer.dtype.is_integer:
        return body(nest)
    # These go by the greatest extents, and not by the usual ones as `block_sizes` does.
    sizes = {}
    for axis in reversed(nest.reduced):
        if axis.extent.bounds[1] > limit:
            sizes[axis] = 1 << limit.bit_length() - 1
        limit //= sizes.get(axis, max(1, axis.extent.bounds[1]))
    narrow = replace(nest, results=(replace(result, store=replace(result.store, value=term)),))
    return in_blocks(narrow, dict(reversed(sizes.items())), lambda block, _: body(block))


def reduction_blocks(nest: Nest, limit: int, multiple: int = 1) -> dict[Var, int]:
    """Block sizes for the reduced axes, as `block_sizes` gives them.

    A ragged axis cannot be split, and the blocks of an argmax could not combine in one buffer.
    """
    if nest.ragged or any(result.positional for result in nest.results):
        return {}
    return block_sizes(nest.reduced, limit, multiple)


def with_scratch_totals(
    nest: Nest,
    sizes: Mapping[Var, int],
    core: Core,
    body: Callable[[Nest], Block],
    along: Sequence[Var] = (),
    transposes: bool = False,
) -> Block:
    """Runs `body`, which reduces in blocks of `sizes`, with its vectors `along` some kept axes.

    A result goes through a scratch buffer if it is an `f32` sum of many blocks, or if its vectors
    are not contiguous in the output, so that each block would gather and scatter them. If it
    `transposes`, they do so for a single block too.
    """
    blocks = math.prod(-(-axis.extent.bounds[1] // n) for axis, n in sizes.items())
    # Tiles along a reduced axis add to the same elements, which lengthens the chain.
    tiles = {tile for result in nest.results for tile in result.store.overwrite.free}
    chain = blocks * math.prod(tile.extent.bounds[1] for tile in tiles)
    limit = _MAX_CHAIN_LENGTH
    if isinstance(nest.results[0].store.value, Dot):
        limit *= _NARROW_CHAIN_FACTOR
    many = chain > limit and blocks > limit // 8
    axes = [*(axis for axis in nest.kept if axis not in along), *along]
    shape = [upper(axis.extent) for axis in axes]
    offset = algebra.ravel(axes, shape)
    results, copies = [], []
    for result in nest.results:
        dtype = result.store.buffer.dtype
        widens = many and result.reducer is reducers.SUM and dtype is F32
        scattered = (
            (blocks > 1 or transposes)
            and along
            and vectors.stride(result.store.offset, along[-1]) != 1
        )
        if widens or scattered:
            total = core.scratch("total", F64 if widens else dtype, product(shape))
            copies.append(Result(replace(result.store, value=load(total, offset))))
            partial = replace(result.store, buffer=total, offset=offset, overwrite=TRUE)
            result = replace(result, store=partial)
        results.append(result)
    block = body(replace(nest, results=tuple(results)))
    return block + elementwise(Nest(nest.kept, (), tuple(copies)), core) if copies else block
