"""Reduction expansion: turn each `Reduce` that is still inside an expression into a loop.

Materialization leaves two kinds in place: a `first`, and a reduction under a ragged index. Each
becomes registers and a `ForWhile` before the statement that uses it, and no `Reduce` is left:

    y[i] = max[k in 0..n[i]](x[k])   ->   max = -inf
                                          for k in 0..n[i] {
                                            max = maximum(select(k < n[i], x[k], -inf), max)
                                          }
                                          y[i] = max

That is safe even for one side of a `select`, since expressions are pure and such a reduction
carries the condition under which it is needed as its guard. The guard gives the loop its limits.
Each lane of a vector runs a reduction of its own, and the loop lasts as long as any lane needs it.
The loop of a `first` ends early, once every lane has found its term.

A statement that skips some of its operands still does. The loops for a `Store` go under the scalar
part of its guard, and those for the guard of an `Assert` run only if an index is out of range.

A result is reused, also by later statements, until something that the reduction reads is written.
"""

from __future__ import annotations

import functools
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field, replace

from einsmith.frontend.ir import algebra, build, rewrite
from einsmith.frontend.ir.nodes import TRUE, ZERO, Expr, Reduce, Var
from einsmith.lowering.loop_ir import loops, traverse
from einsmith.lowering.loop_ir.loops import (
    Assert,
    Assign,
    Block,
    Buffer,
    Collective,
    For,
    ForWhile,
    Lane,
    Load,
    Local,
    Module,
    Statement,
    Store,
    lane_of,
    lane_reduce,
)
from einsmith.lowering.nests import ragged
from einsmith.lowering.nests.accumulate import Accumulator
from einsmith.lowering.nests.nest import Result


def expand_reductions(module: Module) -> Module:
    def expand(body: Sequence[Statement]) -> Block:
        if not any(e.reduces for s in traverse.statements(body) for e in s.expressions):
            return list(body)
        return _Scope().block(body)

    return module.map(expand)


@dataclass(frozen=True)
class _Computed:
    """The result of a reduction, and the buffers, registers and indices that it depends on."""

    register: Local
    inputs: frozenset[Buffer | Expr]


@dataclass
class _Scope:
    """Rewrites one block, whose new statements collect in `body`."""

    computed: dict[Hashable, _Computed] = field(default_factory=dict)
    """The results that are in registers at the end of `body`, by `_key`."""
    renamed: dict[Var, Expr] = field(default_factory=dict)
    """An index holds its extent, so a loop whose extent is rewritten gets a new index."""
    body: Block = field(default_factory=list)

    def nested(self) -> _Scope:
        """The scope of an inner block. It may be skipped, so its results are lost at its end."""
        return _Scope(dict(self.computed), dict(self.renamed))

    def block(self, body: Iterable[Statement]) -> Block:
        for statement in body:
            if isinstance(statement, For):
                self._for(statement)
            else:
                self._statement(statement.map(lambda e: rewrite.substitute(e, self.renamed)))
                self._invalidate(statement)
        return self.body

    def _for(self, loop: For) -> None:
        extent = self.expression(rewrite.substitute(loop.index.extent, self.renamed))
        # What one iteration writes is stale at the top of the next.
        self._invalidate(loop)
        inner, index = self.nested(), loop.index
        if extent is not index.extent:
            index = Var(index.name, extent)
            inner.renamed[loop.index] = index.value
        self.body.append(replace(loop, index=index, body=tuple(inner.block(loop.body))))

    def _statement(self, s: Statement) -> None:
        assert not isinstance(s, For | ForWhile)
        match s:
            case Store() if any(e.reduces for e in s.expressions):
                scalar, mask = loops.split_guard(s.guard)
                self._under(self.expression(scalar), replace(s, guard=mask))
            case Assert() if s.guard.reduces:
                index, extent = self.expression(s.index), self.expression(s.extent)
                outside = ~build.in_range([index], [extent])
                suspect = lane_reduce("or", outside, lane_of(outside) or Lane(1))
                self._under(suspect, replace(s, index=index, extent=extent))
            case _:
                s = s.map(self.expression)
                self.body.append(traverse.map_blocks(s, lambda body: self.nested().block(body)))

    def _under(self, condition: Expr, s: Store | Assert) -> None:
        """Adds `s`, and the loops that it needs, to run only if `condition` holds."""
        if condition is TRUE:
            self.body.append(s.map(self.expression))
        else:
            inner = self.nested()
            s = s.map(inner.expression)
            self.body += loops.when(condition, [*inner.body, s])

    def _invalidate(self, statement: Statement) -> None:
        """Drops the results that `statement` may make stale."""
        if not self.computed:
            return
        changed: set[Buffer | Expr] = set()
        for s in traverse.statements([statement]):
            match s:
                case Store():
                    changed.add(s.buffer)
                case Assign():
                    changed.update(s.values)
                case For():
                    changed.add(s.index)
                case Collective():
                    # After a barrier, what other threads have stored shows.
                    self.computed.clear()
        self.computed = {k: c for k, c in self.computed.items() if c.inputs.isdisjoint(changed)}

    def expression(self, root: Expr) -> Expr:
        """`root` with a register in place of each reduction, whose loops are added to `body`."""
        if not root.reduces:
            return root
        nodes = rewrite.walk(root, enter=lambda e: e.reduces and not isinstance(e, Reduce))
        results: dict[Expr, Expr] = {e: self._result(e) for e in nodes if isinstance(e, Reduce)}
        return rewrite.replace(root, results)

    def _result(self, e: Reduce) -> Local:
        key = _key(e)
        if key not in self.computed:
            register = self._reduction(e)
            self.computed[key] = _Computed(register, _inputs(e))
        return self.computed[key].register

    def _reduction(self, e: Reduce) -> Local:
        # New indices, since a loop around this one may have the same axes, as in a gradient.
        axes = [Var(axis.name, axis.bound) for axis in e.axes]
        term, guard = _over(e, axes)
        lane = lane_of(e) or Lane(1)
        if e.reducer.stops_early:
            found, nowhere = Local("first", e.dtype, lane, e.bounds), e.reducer.empty(term.dtype)
            searching = found.equals(nowhere)
            step = Assign({found: build.select(searching & guard & term, axes[0], found)})
            self.body.append(Assign({found: nowhere}))
            self._loops(axes, guard, searching, step)
            return found
        position = algebra.ravel(axes, (axis.bound for axis in axes))
        unstored = Store(Buffer("", e.dtype, ZERO), ZERO, term)
        accumulator = Accumulator(Result(unstored, e.reducer, guard, position), lane, wide=True)
        self.body.append(Assign(accumulator.start))
        self._loops(axes, guard, TRUE, Assign(accumulator.step(term, guard, position)))
        value = build.cast(accumulator.lanes(), e.dtype)
        if isinstance(value, Local):
            return value
        # The bounds of a position let later index arithmetic stay in 32 bits.
        result = Local("result", e.dtype, lane, e.bounds)
        self.body.append(Assign({result: value}))
        return result

    def _loops(self, axes: Sequence[Var], guard: Expr, searching: Expr, step: Assign) -> None:
        """Adds loops around `step` that cover `guard`, and end once no lane is `searching`."""
        if not axes:
            self.body.append(step.map(self.expression))
            return
        index, *others = axes
        bounds = ragged.bounds(guard, index, others)
        start, stop = self.expression(bounds.start), self.expression(bounds.stop)
        condition = searching
        if searching is not TRUE and lane_of(stop):
            # A lane that is past its own limit will find nothing, and must not keep the loop going.
            condition = searching & (index < stop)
        start = lane_reduce("minimum", start, lane_of(start) or Lane(1))
        stop = lane_reduce("maximum", stop, lane_of(stop) or Lane(1))
        inner = self.nested()
        inner._loops(others, guard, searching, step)
        self.body.append(ForWhile(index, start, stop, condition, tuple(inner.body)))


def _over(e: Reduce, axes: Sequence[Var]) -> tuple[Expr, Expr]:
    """The term of `e`, and its guard together with its ranges, over other `axes`."""
    values = dict(zip(e.axes, axes))
    guard = build.domain(e.axes, e.guard)
    return rewrite.substitute(e.body, values), rewrite.substitute(guard, values)


@functools.lru_cache(maxsize=1 << 8)
def _key(e: Reduce) -> Hashable:
    """What is equal for copies of `e`. Each substitution makes one, with axes of its own.

    That includes the substitution here, of the reductions inside `e`, hence the cache.
    """
    axes = [_placeholder(n, axis.bound) for n, axis in enumerate(e.axes)]
    return e.reducer, tuple(axes), *_over(e, axes)


@functools.lru_cache(maxsize=1 << 8)
def _placeholder(position: int, bound: Expr) -> Var:
    return Var(f"axis{position}", bound)


def _inputs(e: Reduce) -> frozenset[Buffer | Expr]:
    nodes = list(rewrite.walk(e, enter=lambda x: x.reads_memory))
    buffers = [x.buffer for x in nodes if isinstance(x, Load)]
    return frozenset([*buffers, *(x for x in nodes if isinstance(x, Local)), *e.free])
