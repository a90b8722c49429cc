"""Prefetching for packing: while a product runs on one block, it fetches the source of the next.

Packing waits for memory and computes nothing, and the register tiles that follow do the reverse.
The next block is some rows of a matrix, and each tile sweeps a few of them as it takes its terms:

    for k < 256 {
      prefetch b[block * 262144 + step * 1024 + k + 262144] into L2
      sum = (a[block * 256 + step * 1024 + k] * panels[k * 16 + lane16]) + sum
    }

The next block is that of the next iteration of the loops around the nest. After the last it is that
of the next task, as a thread usually takes tasks in order. A wrong guess only costs time.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from einsmith.frontend.ir import algebra, build, rewrite
from einsmith.frontend.ir.nodes import ONE, TRUE, ZERO, Expr, Var, age, const
from einsmith.lowering import cost
from einsmith.lowering.cpu.core import Core
from einsmith.lowering.loop_ir import traverse
from einsmith.lowering.loop_ir.loops import Block, Buffer, Part, Prefetch
from einsmith.lowering.nests.nest import Nest

_MAX_ROWS_PER_TILE = 4
"""Each takes a register, and a load in every step."""
_MAX_LINES_PER_STEP = 6
"""About what memory can deliver in that time."""
_LINE_BYTES = 64


@dataclass(frozen=True)
class NextBlock:
    """So many `rows` of `length` adjacent elements, of which the first is at `start`."""

    buffer: Buffer
    start: Expr
    stride: Expr
    rows: int
    length: int

    @staticmethod
    def of(nest: Nest, operands: Sequence[Expr], column: Var, core: Core) -> NextBlock | None:
        """For the block after `nest`, if `operands` come from a matrix that is too large for L2."""
        loads = traverse.loads(*operands)
        plain = all(r.guard is TRUE and r.support is TRUE for r in nest.results)
        if not plain or len(loads) != 1 or len(nest.reduced) != 1:
            return None
        (load,), (term,) = loads, nest.reduced
        if load.buffer in core.private or load.buffer.usual_bytes <= core.target.l2_bytes:
            return None
        # The parts of a word are terms too.
        part = next((index for index in load.offset.free if isinstance(index, Part)), None)
        across, along = (algebra.linear(load.offset, axis) for axis in (column, part or term))
        columns, terms = cost.length(column), cost.length(term) * (part.count if part else 1)
        own = [column, term, *([part] if part else [])]
        start = rewrite.substitute(load.offset, dict.fromkeys(own, ZERO))
        if not (across and along and start.free) or not start.free.isdisjoint(nest.kept):
            return None
        start = rewrite.substitute(start, _following(sorted(start.free, key=age)))
        if across[0] is ONE and not along[0].free:
            return NextBlock(load.buffer, start, along[0], terms, columns)
        if along[0] is ONE and not across[0].free:
            return NextBlock(load.buffer, start, across[0], columns, terms)
        return None

    def fetches(self, tile: Expr, tiles: int, term: Var) -> Block:
        """For one step along `term`, in the register tile of that number."""
        count = min(-(-self.rows // tiles), _MAX_ROWS_PER_TILE)
        place = self.start + term.value * -(-self.length // cost.length(term))
        rows = ((tile * count + n) % self.rows for n in range(count))
        return [Prefetch(self.buffer, place + row * self.stride, distant=True) for row in rows]

    def lines(self, indices: Sequence[Var]) -> Block:
        """For one step of matrix registers in loops over `indices`. It has time for whole lines."""
        steps = cost.points(indices)
        step = algebra.ravel((x.value for x in indices), (const(cost.length(x)) for x in indices))
        line = _LINE_BYTES // self.buffer.dtype.size
        per_row = -(-self.length // line)
        count = min(-(-self.rows * per_row // steps), _MAX_LINES_PER_STEP)
        numbers = (step * count + n for n in range(count))
        offsets = (n // per_row % self.rows * self.stride + n % per_row * line for n in numbers)
        return [Prefetch(self.buffer, self.start + offset, distant=True) for offset in offsets]


def _following(indices: Sequence[Var]) -> dict[Var, Expr]:
    """The next values of the indices of nested loops, outermost first."""
    values, carry = {}, ONE
    for index in reversed(indices[1:]):
        wraps = index + carry >= index.bound
        values[index] = build.select(wraps, ZERO, index + carry)
        carry = build.select(wraps, ONE, ZERO)
    return {indices[0]: indices[0] + carry, **values}
