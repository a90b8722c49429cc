"""Finds the element-wise stages of scans that are better computed again than kept for every step.

    scan t          { e[t, i, j] = exp(f[t, i] + s[i, j])  ... }
    scan t reversed { ... sum[j](d[t, j] * e[t, i, j]) }

As another statement reads `e`, its scan would keep a matrix for every step, though a vector for
each is enough to compute it. Inlining takes such a stage even if it is expensive.
"""

from __future__ import annotations

from einsmith.frontend.ir import program as ir
from einsmith.frontend.ir.nodes import Tensor
from einsmith.lowering import cost
from einsmith.lowering.schedule import groups

_MIN_BYTES = 32 << 20
"""Of the history in the smallest tile. Fusion with its readers cannot shrink it below that."""
_MIN_RATIO = 4
"""How many times larger it must be than each tensor that it is computed from."""


def wasteful_histories(program: ir.Program) -> set[Tensor]:
    found: set[Tensor] = set()
    for scan in (statement for statement in program.body if isinstance(statement, ir.Scan)):
        if large := [stage.tensor for stage in ir.stages([scan]) if _expands(stage)]:
            elsewhere = set().union(*(ir.sources(s) for s in program.body if s is not scan))
            tiles = cost.elements([axis.extent for axis in groups.single(scan).axes])
            kept = elsewhere.intersection(large)
            found.update(t for t in kept if cost.size_in_bytes(t) >= tiles * _MIN_BYTES)
    return found


def _expands(stage: ir.Stage) -> bool:
    if not isinstance(stage, ir.Define) or (size := cost.size_in_bytes(stage.tensor)) < _MIN_BYTES:
        return False
    return all(size >= _MIN_RATIO * cost.size_in_bytes(source) for source in stage.sources)
