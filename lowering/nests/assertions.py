"""The loops of an assertion.

The indices that the subscript reads go outside. The guard, which may be expensive and have more
indices, is looked at only where a subscript is out of range:

    assert 0 <= ids[i] < V for i, d if keep[i, d]   ->   for i {
                                                           if not 0 <= ids[i] < V {
                                                             for d { assert ... if keep[i, d] }
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from einsmith.frontend.ir import build, rewrite
from einsmith.frontend.ir import program as ir
from einsmith.frontend.ir.nodes import TRUE, Expr, Tensor, Var, any_ragged
from einsmith.lowering.loop_ir import loops, traverse
from einsmith.lowering.loop_ir.loops import Assert, Block, lane_of, lane_reduce
from einsmith.lowering.nests import ragged, vectors
from einsmith.lowering.nests.from_stage import Slice
from einsmith.lowering.nests.storage import View, with_loads


@dataclass(frozen=True)
class AssertNest:
    check: Assert
    outer: tuple[Var, ...]
    """The axes that always run, the ragged ones last."""
    inner: tuple[Var, ...]
    """The axes that run only where the index is out of range."""

    def over(self, axes: Sequence[Var], body: Callable[[AssertNest], Block]) -> Block:
        """Loops over what the guard leaves of the first `outer` axes, around `body`."""
        if not axes:
            return body(self)
        index, nest = self.narrowed(axes[0])
        return loops.loop(index, nest.over(axes[1:], body))

    def narrowed(self, axis: Var) -> tuple[Var, AssertNest]:
        """An index for the values of `axis` that the guard leaves, and the nest inside its loop."""
        outer = tuple(other for other in self.outer if other is not axis)
        value, index, (guard,) = ragged.narrowed(
            [self.check.guard], [TRUE], axis, [*outer, *self.inner]
        )
        nest = AssertNest(replace(self.check, guard=guard), outer, self.inner)
        return index, nest.at({axis: value if index is not axis else axis.value}, TRUE)

    def at(self, values: Mapping[Var, Expr], inside: Expr) -> AssertNest:
        """The nest at some values of `outer` axes, which exist only where `inside` holds."""
        check = self.check.map(lambda e: vectors.guard_loads(rewrite.substitute(e, values), inside))
        check = replace(check, guard=build.all_of([inside, check.guard]))
        return AssertNest(check, tuple(a for a in self.outer if a not in values), self.inner)

    def innermost(self) -> Block:
        """What is left inside the loops over `outer`."""
        if not self.inner:
            return [self.check]
        parts = (p for p in build.conjuncts(self.check.guard) if p.free.isdisjoint(self.inner))
        suspect = ~build.in_range([self.check.index], [self.check.extent])
        suspect = build.all_of([suspect, *(part for part in parts if not part.reads_memory)])
        if lane := lane_of(suspect):
            suspect = lane_reduce("or", suspect, lane)
        rest = AssertNest(self.check, self.inner, ())
        return loops.when(suspect, rest.over(self.inner, AssertNest.innermost))


def nest_of(
    stage: ir.Assert, slices: Mapping[Var, Slice], views: Mapping[Tensor, View]
) -> AssertNest:
    """The nest for the tile that `slices` cut from some axes."""
    new = {axis: Var(axis.name, own.extent) for axis, own in slices.items()}
    values = {axis: own.start + new[axis].value for axis, own in slices.items()}
    check = Assert(stage.index, stage.extent, build.domain(stage.axes, stage.guard), stage.site)
    check = check.map(lambda e: rewrite.substitute(with_loads(e, views), values))
    axes = [new.get(axis, axis) for axis in stage.axes]
    axes = [axis for axis in axes if axis.value is axis]
    read = check.index.free | check.extent.free
    # The limits of a ragged axis may depend on any axis before it.
    outer = axes if any_ragged(read) else [axis for axis in axes if axis in read]
    outer = vectors.in_loop_order(outer, traverse.loads(check.index))
    return AssertNest(check, tuple(outer), tuple(axis for axis in axes if axis not in outer))
