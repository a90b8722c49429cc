"""Windows: the columns that a block of rows needs under a mask, as later passes see them.

`passes/bands` gives each block of rows a window, by tables that it computes at run time:

    s[d < 4096, i < 4096] = sum[c if d < minimum(lengths[i // 64], 4096 - origins[i // 64])](
        q[i, c] * k[origins[i // 64] + d, c])

Within a block the tables are constants, so this is a matrix product of few columns. The scheduler
therefore makes each block a tile, and a nest ends the axis `d` where its window does. Both are only
for speed, as the program means the same without them. They rely on one promise: a stage that has a
window's limit as its guard is read only under that limit, so it need not be stored beyond it.
"""

from __future__ import annotations

import functools
from typing import NamedTuple

from einsmith.frontend.ir import build, rewrite
from einsmith.frontend.ir import program as ir
from einsmith.frontend.ir.nodes import TRUE, Apply, Const, Expr, Read, Reduce, Tensor, Var


class Table(Tensor):
    """It has a number for the window of each block."""


class Lengths(Table):
    """How many columns each window has, which is at least one."""


class Limit(NamedTuple):
    axis: Var
    condition: Expr
    """It holds for the values of `axis` that are in the window."""


class Windows(NamedTuple):
    """What one loop nest has to do with windows."""

    tables: tuple[Read, ...]
    blocks: dict[Var, int]
    """For each axis along which the window moves, how many of its values share one."""
    limit: Limit | None


@functools.lru_cache(maxsize=1 << 8)
def windows_of(part: ir.Part) -> Windows | None:
    if not any(isinstance(tensor, Table) for tensor in part.sources):
        return None
    if isinstance(part, ir.Define) and isinstance(part.tensor, Table):
        return None
    tables = tuple(r for r in rewrite.reads(*part.expressions) if isinstance(r.tensor, Table))
    blocks: dict[Var, int] = {}
    for index in (index for read in tables for index in read.args):
        match index:
            case Var():
                blocks[index] = 1
            case Apply("floordiv", (Var() as row, Const(size))):
                blocks.setdefault(row, int(size))
    return Windows(tables, blocks, _limit(part))


def _limit(part: ir.Part) -> Limit | None:
    for condition in build.conjuncts(_guard(part)):
        reads = [r for r in rewrite.reads(condition) if isinstance(r.tensor, Lengths)]
        if len(reads) == 1 and len(axes := condition.free - reads[0].free) == 1:
            return Limit(next(iter(axes)), condition)
    return None


def _guard(part: ir.Part) -> Expr:
    if not isinstance(part, ir.Define):
        return part.guard
    e = part.value
    if isinstance(e, Apply) and e.op == "cast":
        e = e.args[0]
    if isinstance(e, Reduce):
        return e.guard
    return e.args[0] if build.is_masked(e) else TRUE
