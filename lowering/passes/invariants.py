"""Loop-invariant code motion: a stage that is the same at every step moves before its scan.

    scan t < L {                                 e[d] = exp(a[d])
        e[t, d] = exp(a[d])                ->    scan t < L {
        h[t, d] = h[t - 1, d] * e[t, d]              h[t, d] = h[t - 1, d] * e[d]
    }                                            }

It takes a program in which expensive operations have stages of their own. A stage stays if it would
be large and larger than all that it reads, as `exp(x[i] * y[j])` would: inlining may yet spare that
matrix. So does a loop that data ends, which must follow the assertions in the scan.
"""

from __future__ import annotations

from dataclasses import replace

from einsmith.frontend.ir import build, rewrite
from einsmith.frontend.ir import program as ir
from einsmith.frontend.ir.nodes import Expr, Read, Tensor, Var
from einsmith.frontend.transforms.materialize import is_data_driven
from einsmith.lowering import cost

_SMALL_POINTS = 1 << 16


def hoist_invariants(program: ir.Program) -> ir.Program:
    hoister = _Hoister(program)
    body = [new for statement in program.body for new in hoister.statement(statement)]
    return replace(program, body=tuple(body)) if hoister.moved else program


class _Hoister:
    def __init__(self, program: ir.Program) -> None:
        self._outputs = set(program.outputs)
        self.moved: dict[Tensor, tuple[Tensor, list[int]]] = {}
        """The tensor that takes the place of each, and the dimensions that it keeps."""

    def statement(self, statement: ir.Statement) -> list[ir.Statement]:
        own, before = set(ir.written(statement)), list[ir.Statement]()

        def find(stage: ir.Stage, steps: tuple[Var, ...]) -> list[ir.Statement]:
            stage = self._reading_moved(stage)
            if not steps or not isinstance(stage, ir.Define) or stage.tensor in self._outputs:
                return [stage]
            kept = [n for n, axis in enumerate(stage.axes) if axis not in steps]
            axes = [stage.axes[n] for n in kept]
            is_invariant = stage.value.free.isdisjoint(steps) and stage.sources.isdisjoint(own)
            if not is_invariant or not _is_worth_moving(stage, cost.points(axes)):
                return [stage]
            tensor = replace(stage.tensor, shape=tuple(axis.extent for axis in axes))
            before.append(ir.Define(tensor, tuple(axes), stage.value, stage.span))
            self.moved[stage.tensor] = tensor, kept
            return []

        rest = ir.expand([statement], find)
        # A stage above the one that moved may read its earlier steps.
        return [
            *before,
            *(ir.expand(rest, lambda s, _: [self._reading_moved(s)]) if before else rest),
        ]

    def _reading_moved(self, stage: ir.Stage) -> ir.Stage:
        def rule(e: Expr) -> Expr | None:
            if not isinstance(e, Read) or e.tensor not in self.moved:
                return None
            tensor, kept = self.moved[e.tensor]
            element = build.read(tensor, (e.args[n] for n in kept))
            return build.where(build.in_range(e.args, e.tensor.shape), element)

        if not self.moved or self.moved.keys().isdisjoint(ir.sources(stage)):
            return stage
        return stage.map(lambda e: rewrite.transform(e, rule))


def _is_worth_moving(stage: ir.Define, points: int) -> bool:
    largest = max((cost.elements(tensor.shape) for tensor in stage.sources), default=0)
    loops = rewrite.walk(stage.value, enter=lambda e: e.reduces)
    return points <= max(_SMALL_POINTS, largest) and not any(map(is_data_driven, loops))
