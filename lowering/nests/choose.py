"""Picks the loops for a nest."""

from __future__ import annotations

from dataclasses import replace

from einsmith.frontend import build
from einsmith.frontend.nodes import POSITIONAL, ZERO
from einsmith.lowering.loops import Block
from einsmith.lowering.nests import across, along, vectors
from einsmith.lowering.nests.elementwise import elementwise
from einsmith.lowering.nests.nest import Context, Nest, Result, flattened


def nest_loops(nest: Nest, context: Context) -> Block:
    if any(axis.extent is ZERO for axis in nest.kept):
        return []
    if not nest.reduced:
        return elementwise(without_reduction(nest), context)
    nest = flattened(nest)
    most = vectors.widest(nest, context.target)
    options: list[along.Along | across.Across] = [
        *along.options(nest, most),
        *across.options(nest, most, context.target),
    ]
    return min(options, key=lambda option: option.cycles).loops(nest, context)


def without_reduction(nest: Nest) -> Nest:
    """A tile may leave a reduction a single term."""

    def single(result: Result) -> Result:
        if not result.kind:
            return result
        assert result.kind not in POSITIONAL
        neutral = build.identity(result.kind, result.store.value.dtype)
        return Result(
            replace(result.store, value=build.select(result.guard, result.store.value, neutral))
        )

    return replace(nest, results=tuple(map(single, nest.results)))
