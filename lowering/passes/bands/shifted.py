"""A skewed band that is made from far less than it holds is computed again along its diagonals.

    t[d, i] = tanh(x[i] * x[i + d])         t[d, i] = tanh(x[i] * x[i + d])
    y[i] = sum[d](t[d, i])             ->   y[i] = sum[d](t[d, i])
    z[j] = sum[d](t[d, j - d])              z[j] = sum[d](tanh(x[j - d] * x[j]))

A reader of other rows cannot share a tile with `t`, which would then have to be in memory whole.
"""

from __future__ import annotations

import functools
from collections.abc import Container

from einsmith.frontend.ir import program as ir
from einsmith.frontend.ir import rewrite
from einsmith.frontend.ir.nodes import Expr, Read, Reduce, Tensor, Var
from einsmith.lowering import cost

_MIN_BYTES = 1 << 20
"""A smaller band stays in a cache, from which it is read faster than it is computed."""
_MIN_GROWTH = 8


def recompute_shifted(program: ir.Program, bands: Container[Tensor]) -> ir.Program:
    body = list(program.body)
    for n, stage in reversed(list(enumerate(body))):
        if isinstance(stage, ir.Define) and stage.tensor in bands and not stage.value.reduces:
            size = cost.size_in_bytes(stage.tensor)
            sources = max(map(cost.size_in_bytes, stage.sources), default=0)
            if size >= max(_MIN_BYTES, _MIN_GROWTH * sources):
                body[n + 1 :] = [_recomputing(stage, reader) for reader in body[n + 1 :]]
    return program.with_body(body)


def _recomputing(band: ir.Define, reader: ir.Statement) -> ir.Statement:
    """Unless `reader` takes each element many times, as a matrix product does."""
    if not isinstance(reader, ir.Define) or band.tensor not in reader.sources:
        return reader
    reduced = reader.value.axes if isinstance(reader.value, Reduce) else ()
    if cost.points((*reader.axes, *reduced)) > 2 * cost.points(band.axes):
        return reader

    def rule(e: Expr) -> Expr | None:
        if not isinstance(e, Read) or e.tensor is not band.tensor:
            return None
        is_shifted = any(index.free and not isinstance(index, Var) for index in e.args)
        return band.at(e.args) if is_shifted else None

    return reader.map(functools.partial(rewrite.transform, rule=rule))
