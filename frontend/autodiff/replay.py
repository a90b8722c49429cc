"""Replays a scan that stops early as a plain one, whose length is the number of steps that ran.

    scan t < 2000000000 {                  size steps = last + 1
        x[t] = f(x[t - 1])           ->    scan t < steps { x'[t] = f(x'[t - 1]) }
        stop at last
    }

The original stays, and keeps only the few steps that it reads. The sweep differentiates the copy,
so histories and cotangents take memory for `steps` steps, and higher derivatives need nothing new.

If `last` has several elements, for a batch or for the steps of an outer scan, `steps` is the most
that any of them took, and the statements' masks cover the rest. The copy of a reversed scan has the
final `steps` steps, so its subscripts are shifted.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace

from einsmith.frontend.ir import build, reducers, rewrite
from einsmith.frontend.ir import program as ir
from einsmith.frontend.ir.nodes import ZERO, DataSize, Expr, Read, Tensor, Var


class Replay:
    """A copy of the outermost scan `nest`, in which `scan`, which has a `Stop`, has none."""

    def __init__(self, nest: ir.Scan, scan: ir.Scan, rules: Collection[ir.GradientRule]) -> None:
        assert scan.stop
        self._old, length = scan.index, scan.index.extent
        hint = min(rewrite.hint(length), rewrite.TYPICAL_DATUM)
        size = DataSize("steps", hint, (1, length.bounds[1]))
        self._new = Var(scan.index.name, size)
        self._shift = length - size if scan.reverse else ZERO
        self.measure = ir.Measure(size.tensor, (), _most_steps(scan), scan.stop.span, size)

        # The original has made the assertions, and its `last` serves the copy too.
        skipped = {scan.stop.tensor, *ir.assertions([nest])}
        body = ir.expand([nest], lambda stage, _: [] if stage.tensor in skipped else [stage])
        called = _rules_in(body, rules)
        stages = list(ir.stages([*body, *(s for rule in called for s in rule.body)]))
        self._dimensions = {s.tensor: ir.dimension_along(s, self._old) for s in stages}
        for rule in called:
            self._dimensions |= {
                d: self._dimensions[y] for y, d in zip(rule.outputs, rule.cotangents)
            }
        self.names = {
            t: replace(t, shape=tuple(size if k == n else e for k, e in enumerate(t.shape)))
            for t, n in self._dimensions.items()
        }
        """For each tensor of `nest` and of its rules, that of the copy."""
        (copy,) = self._block(body)
        assert isinstance(copy, ir.Scan)
        self.scan, self.rules = copy, [self._rule(rule) for rule in called]

    def contribution(self, tensor: Tensor, update: ir.Update) -> ir.Update:
        """One to the cotangent of `tensor`, as one to that of its copy."""
        return replace(update, indices=self._shifted(tensor, update.indices))

    def _shifted(self, tensor: Tensor, subscripts: Sequence[Expr]) -> tuple[Expr, ...]:
        n = self._dimensions[tensor]
        return tuple(e - self._shift if k == n else e for k, e in enumerate(subscripts))

    def _expression(self, root: Expr) -> Expr:
        def rule(e: Expr) -> Expr | None:
            if isinstance(e, Read) and e.tensor in self.names:
                return build.read(self.names[e.tensor], self._shifted(e.tensor, e.args))
            return None

        return rewrite.substitute(
            rewrite.transform(root, rule), {self._old: self._new + self._shift}
        )

    def _axes(self, axes: Iterable[Var]) -> tuple[Var, ...]:
        return tuple(self._new if axis is self._old else axis for axis in axes)

    def _block(self, body: Iterable[ir.Statement]) -> tuple[ir.Statement, ...]:
        return tuple(map(self._statement, body))

    def _statement(self, statement: ir.Statement) -> ir.Statement:
        if isinstance(statement, ir.Scan):
            (index,) = self._axes([statement.index])
            return replace(statement, index=index, body=self._block(statement.body))
        old, stage = statement.tensor, statement.map(self._expression)
        if not isinstance(stage, ir.Scatter):
            return replace(stage, tensor=self.names[old], axes=self._axes(stage.axes))
        updates = (
            replace(self.contribution(old, u), axes=self._axes(u.axes)) for u in stage.updates
        )
        return replace(stage, tensor=self.names[old], updates=tuple(updates))

    def _rule(self, rule: ir.GradientRule) -> ir.GradientRule:
        names = self.names
        return replace(
            rule,
            outputs=tuple(names[t] for t in rule.outputs),
            cotangents=tuple(names[t] for t in rule.cotangents),
            body=self._block(rule.body),
            gradients=tuple((names.get(t, t), names[g]) for t, g in rule.gradients),
        )


def _most_steps(scan: ir.Scan) -> Expr:
    assert scan.stop
    axes = ir.axes_of(scan.stop.tensor)
    last = build.read(scan.stop.tensor, (axis.value for axis in axes))
    steps = scan.index.extent - last if scan.reverse else last + 1
    return build.maximum(build.reduce(reducers.MAX, axes, steps), 1)


def _rules_in(
    body: Iterable[ir.Statement], rules: Collection[ir.GradientRule]
) -> list[ir.GradientRule]:
    """Those of the calls in `body`, each after those of the calls in its own body."""
    written = {stage.tensor for stage in ir.stages(body)}
    own = [rule for rule in rules if not written.isdisjoint(rule.outputs)]
    return [found for rule in own for found in (*_rules_in(rule.body, rules), rule)]
