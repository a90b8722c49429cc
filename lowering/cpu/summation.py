"""Cuts a reduction into blocks, for the cache and so that long sums stay accurate."""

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
    if nest.ragged or any(result.positional for result in nest.results):
        return {}
    return block_sizes(nest.reduced, limit, multiple)


def accurately(
    nest: Nest,
    sizes: Mapping[Var, int],
    core: Core,
    body: Callable[[Nest], Block],
    along: Sequence[Var] = (),
) -> Block:
    """Run `body`, which reduces in blocks of `sizes`, with its vectors `along` some kept axes.

    The blocks combine in a buffer of their own if they are many, and then in `f64`, or if the
    vectors would be scattered.
    """
    blocks = math.prod(-(-axis.extent.bounds[1] // n) for axis, n in sizes.items())
    # The chain goes on from tile to tile, where they add to the same elements.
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
        if widens or (blocks > 1 and along and vectors.stride(result.store.offset, along[-1]) != 1):
            wide = core.scratch("total", F64 if widens else dtype, product(shape))
            copies.append(Result(replace(result.store, value=load(wide, offset))))
            partial = replace(result.store, buffer=wide, offset=offset, overwrite=TRUE)
            result = replace(result, store=partial)
        results.append(result)
    block = body(replace(nest, results=tuple(results)))
    return block + elementwise(Nest(nest.kept, (), tuple(copies)), core) if copies else block
