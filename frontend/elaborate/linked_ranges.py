"""Finds the range of an index that only a scan's own tensors are subscripted with.

    scan t < L {
        p[b, t] = (v[b, t - 1] ?? 1) + 1
        v[b, t] = p[b, t] / 2
        h[b, t] = x[b, t] / p[b, t]
    }

Neither `p` nor `v` can tell the other how long its first axis is. An index links all the axes where
it is the whole subscript, so a search along those links leads through `h` to the first axis of `x`.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from einsmith.dsl import syntax as s
from einsmith.dsl.diagnostics import Error
from einsmith.frontend.elaborate import expressions
from einsmith.frontend.elaborate.inference import Use
from einsmith.frontend.elaborate.scope import Scope
from einsmith.frontend.elaborate.values import TensorValue
from einsmith.frontend.ir.nodes import Expr
from einsmith.frontend.sema import indices


@dataclass(frozen=True)
class _Index:
    """An index, and the tensors with subscripts in the expression or statement that binds it."""

    binder: s.Binder
    accesses: Sequence[s.Subscript]

    @property
    def axes(self) -> set[tuple[str, int, int]]:
        """Each as a tensor, its number of subscripts, and the position of this index among them."""
        return {
            (access.base.span.text, len(access.subscripts), position)
            for access in self.accesses
            for position, item in enumerate(access.subscripts)
            if indices.bare_index(item) == self.binder.name
        }


def linked_extents(
    binder: s.Binder, body: Sequence[s.Node], declared: Mapping[str, TensorValue], scope: Scope
) -> tuple[Expr, ...] | None:
    """The extents of an index on the left of a statement in `body`, if its links agree on some."""
    unvisited = list(_indices(_taken(body, scope), scope))
    pending = [index for index in unvisited if index.binder is binder]
    found: list[tuple[Expr, ...]] = []
    while pending:
        index = pending.pop()
        if (extents := _own_extents(index, declared, scope)) is not None:
            found.append(extents)
            continue
        axes = index.axes
        pending += [other for other in unvisited if not axes.isdisjoint(other.axes)]
        unvisited = [other for other in unvisited if axes.isdisjoint(other.axes)]
    agree = all(scope.sizes.equal_shapes(other, found[0]) for other in found)
    return found[0] if found and agree else None


def _own_extents(
    index: _Index, declared: Mapping[str, TensorValue], scope: Scope
) -> tuple[Expr, ...] | None:
    """From an explicit range, or from the tensors whose shapes are known by now."""
    uses = []
    for access in index.accesses:
        name = access.base.span.text
        tensor = declared.get(name) or (None if name in scope.recurrent else scope.names.get(name))
        if isinstance(tensor, TensorValue):
            uses.append(Use(name, tensor, access.subscripts, access.span))
    # A later statement may need names that have no value yet. It reports its own mistakes.
    with contextlib.suppress(Error):
        bound = expressions.bind([index.binder], uses, scope)
        if not bound.guessed and all(index.is_static for index in bound.all):
            return tuple(r.stop for r in bound.all)
    return None


def _taken(body: Iterable[s.Node], scope: Scope) -> Iterator[s.Node]:
    """The statements of the branches that are known to be taken, scans opened."""
    for statement in body:
        if isinstance(statement, s.Scan):
            yield from _taken(statement.body, scope)
        elif isinstance(statement, s.If):
            with contextlib.suppress(Error):
                holds = expressions.decide(statement.condition, scope)
                yield from _taken(statement.then if holds else statement.otherwise, scope)
        else:
            yield statement


def _indices(
    nodes: Iterable[s.Node], scope: Scope, outer: frozenset[str] = frozenset()
) -> Iterator[_Index]:
    """All that `nodes` bind. Those named in `outer` are bound around them."""
    for node in nodes:
        binders: Sequence[s.Binder] = ()
        left = []
        if isinstance(node, s.Assign) and node.binders:
            binders = node.binders
            subscripts = tuple(map(indices.as_subscript, binders))
            left = [s.Subscript(node.target, subscripts, span=node.span)]
        elif isinstance(node, s.SlicedCall):
            binders, left = node.binders, list(map(indices.as_read, node.targets))
        elif isinstance(node, s.Reducer) and node.binders is not None:
            binders = node.binders
        elif isinstance(node, s.Reducer | s.Scatter):
            explicit = node.binders or ()
            named = outer.union(binder.name for binder in explicit)
            binders = [*indices.implicit_binders(node.children(), named), *explicit]
        for binder in (binder for binder in binders if binder.name not in scope):
            yield _Index(binder, [*left, *indices.subscripted([node])])
        yield from _indices(node.children(), scope, outer.union(b.name for b in binders))
