"""Materialization: move reductions out of expressions into tensors of their own.

    y[i] = x[i] / sum(x[j])   ->   y' = sum(x[j])
                                   y[i] = x[i] / y'

Equal subexpressions share one tensor. Fusion, which runs later, may shrink it to a register.

A reduction takes along, as its guard, conditions under which it was needed. One on indices lets it
skip work. One on data is taken only by a loop that data could make endless:

    y[i] = where(ok[i], sum[k in 0..n[i]](w[k]), 0)   ->   y'[i] = sum[k in 0..n[i] if ok[i]](w[k])
                                                           y[i] = where(ok[i], y'[i], 0)

No tensor can hold what depends on a ragged index, and a `first` would not stop early if its terms
were computed beforehand. A reduction in such a place stays there, but gets its guard all the same.
After this pass, then, evaluating both sides of any choice is harmless.

A `ranked` reduction takes no guard, and never stays in place. If only its rank cannot be moved, it
reads a table of the row's positions in order. If its row cannot, it becomes loops that count.
"""

from __future__ import annotations

from collections.abc import Callable, Container, Hashable, Iterable, Mapping
from dataclasses import dataclass, field, replace

from einsmith.frontend.ir import build, ordering, reducers, rewrite
from einsmith.frontend.ir import program as ir
from einsmith.frontend.ir.dtypes import narrowest
from einsmith.frontend.ir.nodes import TRUE, Expr, Read, Reduce, Tensor, Var, any_ragged, limits
from einsmith.frontend.transforms import paths
from einsmith.frontend.transforms.speculation import read_ahead


@dataclass
class _Known:
    """What earlier stages have stored, by fingerprint."""

    tensors: dict[Hashable, tuple[Tensor, list[int]]] = field(default_factory=dict)
    """The tensor that holds an expression, and which of the expression's indices each axis is."""
    guarded: dict[Hashable, list[tuple[list[Var], Expr, Expr]]] = field(default_factory=dict)
    """For a data-driven reduction: its indices, a guard, and a read that is right under that."""


def is_reduction(e: Expr) -> bool:
    return isinstance(e, Reduce)


def materialize(
    body: Iterable[ir.Statement], wanted: Callable[[Expr], bool] = is_reduction
) -> tuple[ir.Statement, ...]:
    """Replace each `wanted` subexpression by a read of a tensor that is defined just before."""
    known = _Known()
    body = tuple(body)
    unfinished: dict[Tensor, set[Tensor]] = {}
    for scan in (statement for statement in body if isinstance(statement, ir.Scan)):
        unfinished |= dict.fromkeys(ir.written(scan), read_ahead(scan))

    # Two copies of a scan may share an index and yet stop at different steps.
    apart: dict[Tensor, _Known] = {}
    for scan, _ in ir.stopping_scans(body):
        apart |= dict.fromkeys(ir.written(scan), _Known())

    def rule(stage: ir.Stage, steps: tuple[Var, ...]) -> list[ir.Statement]:
        # The guard of an assertion is seldom evaluated, so only its reductions are worth storing.
        own = (lambda e: is_reduction(e) and wanted(e)) if isinstance(stage, ir.Assert) else wanted
        shared = apart.get(stage.tensor, known)
        materializer = _Materializer(stage, steps, own, shared, unfinished.get(stage.tensor, ()))
        stage = materializer.rewritten()
        return [*materializer.new, stage]

    return ir.expand(body, rule)


@dataclass(frozen=True)
class _Place:
    """An expression is evaluated for all `axes` where `guard` holds."""

    axes: tuple[Var, ...]
    guard: Expr = TRUE
    searched: tuple[Var, ...] = ()
    """The axes of the reductions around it that stop early."""

    def where(self, condition: Expr) -> _Place:
        return replace(self, guard=build.all_of([self.guard, condition]))


class _Materializer:
    """Rewrites one stage. The stages that it makes collect in `new`."""

    def __init__(
        self,
        stage: ir.Stage,
        steps: tuple[Var, ...],
        wanted: Callable[[Expr], bool],
        known: _Known,
        unfinished: Container[Tensor],
    ) -> None:
        self.stage, self.steps, self.wanted, self.known = stage, steps, wanted, known
        self.new: list[ir.Statement] = []
        self.done: dict[tuple[Expr, _Place], Expr] = {}
        self.relevant: set[Expr] = set()
        """What holds a reduction, or something else that is wanted."""
        self.data_driven: set[Expr] = set()
        """What holds a loop that data ends, or a reduction under a ragged index."""
        self.speculative: set[Expr] = set()
        """What may read a step that has not run, and so has no meaning outside its guard."""
        self.subscripts: set[Expr] = set()
        """The data in the subscripts of such reads."""
        for e in rewrite.walk(*stage.expressions):
            if e.reduces or wanted(e) or not self.relevant.isdisjoint(e.args):
                self.relevant.add(e)
            if e.reduces and (is_data_driven(e) or not self.data_driven.isdisjoint(e.args)):
                self.data_driven.add(e)
            if isinstance(e, Read) and e.tensor in unfinished:
                self.speculative.add(e)
                self.subscripts.update(rewrite.reads(*e.args))
            elif not self.speculative.isdisjoint(e.args):
                self.speculative.add(e)

    def rewritten(self) -> ir.Stage:
        stage = self.stage
        if not self.relevant:
            return stage
        if isinstance(stage, ir.Define):
            return replace(stage, value=self._visit(stage.value, _Place(stage.axes)))
        if isinstance(stage, ir.Assert):
            return stage.map(self._under(stage.axes, stage.guard, _Place(())))
        updates = (u.map(self._under(u.axes, u.guard, _Place(()))) for u in stage.updates)
        return replace(stage, updates=tuple(updates))

    def _under(self, axes: tuple[Var, ...], guard: Expr, outer: _Place) -> ir.Rewrite:
        """Rewrites the operands of what binds `axes`: their limits, `guard`, and then the rest."""
        # The same reduction may stand around itself in a gradient; the inner axes shadow.
        kept = (part for part in build.conjuncts(outer.guard) if part.free.isdisjoint(axes))
        around = tuple(axis for axis in outer.axes if axis not in axes)
        place = _Place((*around, *axes), build.all_of(kept), outer.searched)
        done: dict[Expr, Expr] = {}
        for axis in (axis for axis in axes if axis.is_ragged):
            done |= {e: self._visit(e, place) for e in limits([axis]) if e not in done}
            place = place.where(axis.range.map(done.__getitem__).contains(axis))
        done[guard] = self._visit(guard, place)
        place = place.where(done[guard])
        return lambda e: done[e] if e in done else self._visit(e, place)

    def _visit(self, root: Expr, place: _Place) -> Expr:
        if root not in self.relevant:
            return root
        if (root, place) in self.done:
            return self.done[root, place]
        needed = paths.conditions(root, place.guard, self._takes_a_guard, self._keeps)
        done: dict[Expr, Expr] = {}
        for e in rewrite.walk(root, enter=lambda e: e in self.relevant and not is_reduction(e)):
            if isinstance(e, Reduce):
                guard = _available(needed[e], needed, done)
                done[e] = self._reduction(e, replace(place, guard=guard))
            elif e in self.relevant:
                done[e] = new = rewrite.rebuild(e, tuple(done.get(x, x) for x in e.args))
                if self._is_stored(new, place) and not is_reduction(new):
                    guard = _available(needed.get(e, TRUE), needed, done)
                    value = build.where(guard, new) if e in self.speculative else new
                    done[e] = self._stored(new, value, place)
        return self.done.setdefault((root, place), done[root])

    def _takes_a_guard(self, e: Expr) -> bool:
        return e.reduces or e in self.speculative

    def _keeps(self, e: Expr, condition: Expr) -> bool:
        """Whether `condition` is of use in a guard of `e`, or of something in it."""
        if e in self.data_driven:
            return True
        if e in self.speculative:
            # It could be what keeps a read to the steps that have run.
            on_steps = self.subscripts.issuperset(rewrite.reads(condition))
            return on_steps and condition.free <= e.free.union(self.steps)
        return not condition.reads_memory and condition.free <= e.free

    def _is_stored(self, e: Expr, place: _Place) -> bool:
        return self.wanted(e) and not (place.searched or any_ragged(e.free))

    def _reduction(self, e: Reduce, place: _Place) -> Expr:
        is_stored, guard = self._is_stored(e, place), place.guard
        if e.rank is not None and self.wanted(e) and not is_stored:
            row = ordering.row_indices(e)
            if not any_ragged(row) and row.isdisjoint(place.searched):
                return self._from_table(e, e.rank, place)
        if is_stored and e in self.data_driven:
            guard = self._projected(place, e)
            shape, indices = rewrite.fingerprint(e, self.steps)
            earlier = self.known.guarded.setdefault((shape, self.steps), [])
            for others, condition, read in earlier:
                renamed = dict(zip(others, indices))
                if build.implied(rewrite.substitute(condition, renamed), build.conjuncts(guard)):
                    return rewrite.substitute(read, renamed)
        elif not is_stored:
            parts = build.conjuncts(guard) if e in self.data_driven else []
            guard = build.all_of(part for part in parts if _is_worth_repeating(part, e))
        searched = (*place.searched, *e.axes) if e.reducer.stops_early else place.searched
        inside = _Place(place.axes, guard if is_stored else place.guard, searched)
        new = rewrite.rebuild(e, tuple(map(self._under(e.axes, e.guard, inside), e.args)))
        if not isinstance(new, Reduce):
            return new
        if not is_stored and new.rank is not None:
            return ordering.by_counting(new) if self.wanted(e) else new
        if not is_stored:
            return _guarded(new, guard, copy=not guard.free.isdisjoint(new.axes))
        read = self._stored(new, _guarded(new, guard), place)
        if e in self.data_driven:
            earlier.append((indices, guard, read))
        return read

    def _from_table(self, e: Reduce, rank: Expr, place: _Place) -> Expr:
        column = ordering.rank_index([e])
        whole = ordering.at_rank(e, column)
        # The table serves all the steps of a search, so no condition on those may limit it.
        kept = (p for p in build.conjuncts(place.guard) if p.free.isdisjoint(place.searched))
        inside = _Place((*place.axes, column), build.all_of(kept))
        operands = tuple(map(self._under(whole.axes, whole.guard, inside), whole.args))
        table = rewrite.rebuild(whole, operands)
        if isinstance(table, Reduce):
            table = self._stored(table, rewrite.rebind(table, {}), inside)
        return rewrite.substitute(table, {column: self._visit(rank, place)})

    def _projected(self, place: _Place, e: Expr) -> Expr:
        """The guard without the indices that `e` lacks: it is needed if any of their values is."""
        own, parts = e.free.union(self.steps), build.conjuncts(place.guard)
        foreign = build.all_of(p for p in parts if not p.free <= own and not any_ragged(p.free))
        others = [axis for axis in place.axes if axis in foreign.free - own]
        somewhere = build.reduce(reducers.ANY, others, foreign)
        if isinstance(somewhere, Reduce):
            somewhere = self._stored(somewhere, rewrite.rebind(somewhere, {}), place)
        return build.all_of([*(p for p in parts if p.free <= own), somewhere])

    def _stored(self, e: Expr, value: Expr, place: _Place) -> Expr:
        """A read of the tensor that holds `value`, which is `e` under a guard."""
        domain = [axis for axis in place.axes if axis in value.free or axis in self.steps]
        if isinstance(e, Reduce) and e.reducer.positional:
            value = build.cast(value, narrowest(*e.bounds))
        shape, order = rewrite.fingerprint(value, self.steps)
        order += self.steps
        key = (shape, self.steps)
        if key not in self.known.tensors:
            name = self.stage.tensor.name.rstrip("'") + "'"
            stage = ir.define(name, domain, value, self.stage.span)
            if self.steps:
                # Steps that have not run hold anything, and may be read speculatively.
                stage = replace(stage, tensor=replace(stage.tensor, bounds=None))
            self.new.append(stage)
            self.known.tensors[key] = stage.tensor, [order.index(axis) for axis in domain]
        tensor, positions = self.known.tensors[key]
        return build.cast(build.read(tensor, (order[n].value for n in positions)), e.dtype)


def is_data_driven(e: Expr) -> bool:
    """Whether `e` is a reduction whose length, or whose place, depends on data."""
    return isinstance(e, Reduce) and (e.reducer.stops_early or any_ragged([*e.axes, *e.free]))


def _is_worth_repeating(condition: Expr, e: Reduce) -> bool:
    """Whether `condition` belongs in the guard of `e`, though its reductions then run again.

    They may not be guarded by reductions themselves, or a chain of them would grow exponentially.
    """
    nodes = rewrite.walk(condition, enter=lambda x: x.reduces)
    inner = [x for x in nodes if isinstance(x, Reduce)]
    may_be_endless = e.reducer.stops_early or any(axis.range.bound is None for axis in e.axes)
    simple = all(x.axes != e.axes and not x.guard.reduces for x in inner)
    return not inner or (may_be_endless and simple and not e.guard.reduces)


def _guarded(e: Reduce, guard: Expr, copy: bool = True) -> Expr:
    """`e` where `guard` holds. Elsewhere it is anything, and does no work."""
    own = rewrite.rebind(e, {}) if copy else e
    if not isinstance(own, Reduce):
        return build.where(guard, own)
    if own.rank is not None:
        # It always ends, and a guard on the rank would make each rank a row of its own.
        return own
    return build.reduce(own.reducer, own.axes, own.body, build.all_of([guard, own.guard]))


def _available(condition: Expr, nodes: Container[Expr], done: Mapping[Expr, Expr]) -> Expr:
    """`condition` as rewritten, less the conjuncts that need a reduction which comes later."""
    parts = []
    for part in build.conjuncts(condition):
        inside = rewrite.walk(part, enter=lambda e: e not in done and not is_reduction(e))
        found = [e for e in inside if e in done or (is_reduction(e) and e in nodes)]
        if all(e in done for e in found):
            parts.append(rewrite.replace(part, {e: done[e] for e in found}) if found else part)
    return build.all_of(parts)
