"""How much arithmetic and memory one tile of a stage takes."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from einsmith.frontend import algebra, rewrite
from einsmith.frontend import program as ir
from einsmith.frontend.nodes import Expr, Reduce, Tensor, Var
from einsmith.lowering import cost
from einsmith.lowering.target import Target

_NEST_CYCLES = 25
_RUN_CYCLES = 5
_PACK_CYCLES = 0.4
_LEAST_REUSE = 8


@dataclass(frozen=True)
class Touch:
    """What a tile reads or writes of one tensor, in bytes."""

    tensor: Tensor
    size: int
    run: int
    """How much of it is contiguous."""


class _Access:
    def __init__(
        self, tensor: Tensor, indices: Sequence[Expr], strides: Sequence[Expr] | None
    ) -> None:
        self.tensor = tensor
        self.free = frozenset[Var]().union(*(index.free for index in indices))
        order = list(reversed(range(len(indices))))
        if strides:
            order.sort(key=lambda n: abs(rewrite.hint(strides[n])) or math.inf)
        self.dimensions = [(cost.elements([tensor.shape[n]]), _slopes(indices[n])) for n in order]

    def touch(self, lengths: Mapping[Var, int]) -> Touch:
        size, run, contiguous = 1, 1, True
        for extent, slopes in self.dimensions:
            counts = [lengths.get(axis) or cost.length(axis) for axis in slopes]
            affine = None not in slopes.values()
            reach = 1 + sum((s or 0) * (n - 1) for s, n in zip(slopes.values(), counts))
            span = min(extent, reach if affine else math.prod(counts))
            size *= span
            run *= span if contiguous and (affine or span == extent) else 1
            contiguous &= span == extent
        return Touch(self.tensor, size * self.tensor.dtype.size, run * self.tensor.dtype.size)


def _slopes(index: Expr) -> dict[Var, int | None]:
    found = {axis: algebra.linear(index, axis) for axis in index.free}
    return {axis: abs(rewrite.hint(parts[0])) if parts else None for axis, parts in found.items()}


class Footprint:
    """The costs of one part of a stage."""

    def __init__(
        self,
        stage: ir.Stage,
        part: ir.Define | ir.Update,
        steps: Sequence[Var],
        strides: Mapping[Tensor, tuple[Expr, ...]],
        target: Target,
    ) -> None:
        reduction = part.value if isinstance(part.value, Reduce) else None
        roots = [*reduction.args] if reduction is not None else part.expressions
        written = part.indices if isinstance(part, ir.Update) else [a.value for a in part.axes]
        reads = rewrite.reads(*roots)
        self.accesses = [_Access(r.tensor, r.args, strides.get(r.tensor)) for r in reads]
        self.accesses.append(_Access(stage.tensor, written, None))
        self.kept = [axis for axis in part.axes if axis not in steps]
        self.reduced = reduction.axes if reduction is not None else ()
        self.whole = {axis: cost.length(axis) for axis in (*self.kept, *self.reduced)}
        self.steps = cost.points(steps)
        self.lanes = target.vector_bytes // max(4, stage.tensor.dtype.size)
        self.arithmetic = max(cost.OPERATION, cost.arithmetic(*roots))
        self._known: dict[tuple[int, ...], tuple[float, list[Touch]]] = {}

    def of(self, tile: Mapping[Var, int]) -> tuple[float, list[Touch]]:
        """The cycles that a tile computes for, and what it touches."""
        key = tuple(tile.get(axis, n) for axis, n in self.whole.items())
        if key not in self._known:
            lengths = dict(zip(self.whole, key))
            touches = [access.touch(lengths) for access in self.accesses]
            largest: dict[Tensor, Touch] = {}
            for touch in sorted(touches, key=lambda touch: touch.size):
                largest[touch.tensor] = touch
            self._known[key] = self._cycles(lengths, touches), list(largest.values())
        return self._known[key]

    def _cycles(self, lengths: Mapping[Var, int], touches: Sequence[Touch]) -> float:
        points = math.prod(lengths.values())
        widest = max(touches, key=lambda touch: touch.size // touch.tensor.dtype.size)
        run = min(points, widest.run // widest.tensor.dtype.size)
        run = max(run, min(max(lengths.values(), default=1), self.lanes) // 2)
        filled = run / -(-run // self.lanes)
        plain = (self.arithmetic + cost.OPERATION * len(touches)) / filled + _RUN_CYCLES / run
        return self.steps * (_NEST_CYCLES + min(points * plain, self._as_contraction(lengths)))

    def _as_contraction(self, lengths: Mapping[Var, int]) -> float:
        """The cycles with a register tile, which needs each operand to be reused."""
        operands = [a.free for a in self.accesses[:-1] if not a.free.isdisjoint(self.reduced)]
        reuse = [math.prod(lengths[a] for a in self.kept if a not in free) for free in operands]
        if len(reuse) < 2 or min(reuse) < 2 or max(reuse) < _LEAST_REUSE:
            return math.inf
        points, terms = math.prod(lengths.values()), math.prod(lengths[a] for a in self.reduced)
        columns = max(lengths[self.kept[-1]], min(self.lanes, max(reuse)))
        waste = max(1, 2 * self.lanes / columns, 4 / min(reuse))
        packing = _PACK_CYCLES * (sum(1 / n for n in reuse) + 1 / terms)
        return points * (waste * self.arithmetic / self.lanes + packing)
