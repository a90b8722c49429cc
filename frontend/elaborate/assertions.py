"""Decides where the checks of a statement are made: before it, by its readers, or not at all."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import replace

from einsmith.frontend.elaborate import checks
from einsmith.frontend.elaborate.checks import Checks
from einsmith.frontend.ir import program as ir
from einsmith.frontend.ir import rewrite
from einsmith.frontend.ir.nodes import Expr, Reduce, Tensor, Var, any_ragged, product

_MAX_DEFERRED_CHECKS = 64
_MAX_DEFERRED_TERMS = 9


def can_defer(value: Expr, needed: Checks) -> bool:
    """Whether the readers of a tensor, which is defined as `value`, should make its checks.

    Each reader repeats them, so they must be few and have no long loops.
    """
    if len(needed) > _MAX_DEFERRED_CHECKS:
        return False
    roots = [value, *needed.values(), *(e for c in needed for e in (c.index, c.extent, c.guard))]
    loops = [
        e.axes for e in rewrite.walk(*roots, enter=lambda e: e.reduces) if isinstance(e, Reduce)
    ]
    return all(map(_is_short, [*loops, *(check.axes for check in needed)]))


def _is_short(axes: Sequence[Var]) -> bool:
    count = product(axis.bound for axis in axes)
    return not any_ragged(axes) and count.bounds[1] <= _MAX_DEFERRED_TERMS and count.bounds[0] >= 0


class Assertions:
    """Makes the assertions of one program, and remembers the tensor that each is for."""

    def __init__(self) -> None:
        self._owners: dict[Tensor, Tensor] = {}

    def before(self, owner: Tensor, needed: Checks, axes: Sequence[Var]) -> list[ir.Assert]:
        statements = checks.assertions(needed, axes)
        self._owners |= {statement.tensor: owner for statement in statements}
        return statements

    def follow(self, body: Iterable[ir.Statement], renamed: Callable[[Tensor], Tensor]) -> None:
        """Keep the assertions of `body` with their tensors, which have been `renamed`."""
        self._owners |= {token: renamed(self._owners[token]) for token in ir.assertions(body)}

    def only_needed(self, program: ir.Program, results: Collection[Tensor]) -> ir.Program:
        """Drop those of unneeded tensors. A `grad` block takes those that only it needs.

        The outputs are copies of `results`, and the copy of an empty one reads nothing. A scatter
        into it must raise all the same.
        """
        if not self._owners:
            return program
        tokens = (token for token, owner in self._owners.items() if owner in results)
        live = self._live(program.body, [*program.outputs, *tokens])
        dead = self._owners.keys() - live
        unused = [stage for stage in ir.stages(program.body) if stage.tensor in dead]
        rules = []
        for rule in program.rules:
            own = self._live([*program.body, *rule.body], (g for _, g in rule.gradients))
            rules.append(replace(rule, body=self._without_dead([*unused, *rule.body], own)))
        return replace(program, body=self._without_dead(program.body, live), rules=tuple(rules))

    def _live(self, body: Sequence[ir.Statement], roots: Iterable[Tensor]) -> set[Tensor]:
        """What `roots` need, with its assertions and what those need."""
        live = ir.needed(body, roots)
        while more := [t for t, owner in self._owners.items() if owner in live and t not in live]:
            live = ir.needed(body, [*live, *more])
        return live

    def _without_dead(
        self, body: Iterable[ir.Statement], live: set[Tensor]
    ) -> tuple[ir.Statement, ...]:
        def rule(stage: ir.Stage, _: tuple[Var, ...]) -> list[ir.Statement]:
            return [] if isinstance(stage, ir.Assert) and stage.tensor not in live else [stage]

        return ir.expand(body, rule)
