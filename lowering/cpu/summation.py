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
from einsmith.frontend.ir.dtypes import F32, F64
from einsmith.frontend.ir.nodes import TRUE, Var, product
from einsmith.lowering.cpu.core import Core
from einsmith.lowering.cpu.elementwise import elementwise
from einsmith.lowering.loop_ir.loops import Block, load
from einsmith.lowering.nests import vectors
from einsmith.lowering.nests.nest import Nest, Result, block_sizes, upper

_MAX_CHAIN_LENGTH = 32
"""How many blocks may be added one after the other in `f32`."""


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
) -> Block:
    """Runs `body`, which reduces in blocks of `sizes`, with its vectors `along` some kept axes.

    A result goes through a scratch buffer if it is an `f32` sum of many blocks, or if its vectors
    are not contiguous in the output, so that each block would gather and scatter them.
    """
    blocks = math.prod(-(-axis.extent.bounds[1] // n) for axis, n in sizes.items())
    # Tiles along a reduced axis add to the same elements, which lengthens the chain.
    tiles = {tile for result in nest.results for tile in result.store.overwrite.free}
    chain = blocks * math.prod(tile.extent.bounds[1] for tile in tiles)
    many = chain > _MAX_CHAIN_LENGTH and blocks > _MAX_CHAIN_LENGTH // 8
    axes = [*(axis for axis in nest.kept if axis not in along), *along]
    shape = [upper(axis.extent) for axis in axes]
    offset = algebra.ravel(axes, shape)
    results, copies = [], []
    for result in nest.results:
        dtype = result.store.buffer.dtype
        widens = many and result.reducer is reducers.SUM and dtype is F32
        scattered = blocks > 1 and along and vectors.stride(result.store.offset, along[-1]) != 1
        if widens or scattered:
            total = core.scratch("total", F64 if widens else dtype, product(shape))
            copies.append(Result(replace(result.store, value=load(total, offset))))
            partial = replace(result.store, buffer=total, offset=offset, overwrite=TRUE)
            result = replace(result, store=partial)
        results.append(result)
    block = body(replace(nest, results=tuple(results)))
    return block + elementwise(Nest(nest.kept, (), tuple(copies)), core) if copies else block
