"""Copies the body of a `grad` block into a program, each time that its rule is applied.

The copy has fresh tensors, as a higher derivative applies the same rule again. If the block calls
ops that have rules of their own, those are copied with it, or the next derivative would find only
the `stop_gradient` on their outputs.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from einsmith.frontend.ir import program as ir
from einsmith.frontend.ir import rewrite
from einsmith.frontend.ir.nodes import Tensor, Var


class Instances:
    """Makes the copies for one program. `new` collects the rules of the calls in them."""

    def __init__(self, rules: Sequence[ir.GradientRule]) -> None:
        self._rules = list(rules)
        self.new: list[ir.GradientRule] = []

    def add(self, rules: Sequence[ir.GradientRule]) -> None:
        """Those of calls that were copied by other means."""
        self._rules += rules
        self.new += rules

    def names(self, rule: ir.GradientRule, cotangents: Iterable[Tensor]) -> dict[Tensor, Tensor]:
        """What the tensors of `rule` are called in a copy that takes these `cotangents`."""
        names, pending = dict(zip(rule.cotangents, cotangents)), [rule]
        called: list[ir.GradientRule] = []
        while pending:
            own = {stage.tensor: replace(stage.tensor) for stage in ir.stages(pending.pop().body)}
            inner = [other for other in self._rules if not own.keys().isdisjoint(other.outputs)]
            names |= own | {t: replace(t) for other in inner for t in other.cotangents}
            called, pending = [*inner, *called], [*pending, *inner]
        self.new += (
            replace(
                other,
                outputs=tuple(names[t] for t in other.outputs),
                cotangents=tuple(names[t] for t in other.cotangents),
                body=renamed(other.body, names),
                gradients=tuple((names.get(t, t), names[g]) for t, g in other.gradients),
            )
            for other in called
        )
        return names


def renamed(
    body: Iterable[ir.Statement], names: Mapping[Tensor, Tensor]
) -> tuple[ir.Statement, ...]:
    def rule(stage: ir.Stage, _: tuple[Var, ...]) -> list[ir.Statement]:
        stage = stage.map(lambda e: rewrite.rename_tensors(e, names))
        return [replace(stage, tensor=names[stage.tensor])]

    return ir.expand(body, rule)
