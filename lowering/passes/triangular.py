"""Blocks the scans that multiply by their own history, as LAPACK blocks a factorization.

    scan j { s[i, j] = sum[k if k < j](l[i, k] * l[j, k])   ... defines l[i, j] ... }

is a product of a matrix and a vector at each step. With `j = block * 32 + step` it becomes

    scan block {
        far[block, t, i] = sum[k if k < block * 32](l[i, k] * l[block * 32 + t, k])
        scan step {
            near[block, step, i] = sum[k < 32 if k < step](the terms from this block)
            s[block, step, i] = far[block, step, i] + near[block, step, i]
            ...
        }
    }

so that most terms are in a matrix product. Triangular solves have this form too, and so do the
adjoints of both, in which the scan is reversed. Such a sum is also left out where no reader uses
it, as above the diagonal.

The scan's tensors become temporaries, whose steps are contiguous, and are copied out afterwards.
An input that a step would read down a column is transposed first. The last block may have steps
past the end, which compute values that nothing reads.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from einsmith.frontend.ir import algebra, build, reducers, rewrite
from einsmith.frontend.ir import program as ir
from einsmith.frontend.ir.nodes import (
    TRUE,
    ZERO,
    Expr,
    Read,
    Reduce,
    Tensor,
    Var,
    any_ragged,
    const,
)
from einsmith.frontend.transforms import paths
from einsmith.lowering import cost
from einsmith.lowering.contraction import Contraction

_BLOCK_STEPS = 32
_MIN_BLOCKS = 4
_MIN_ROWS = 16
"""With fewer, a step's product is too narrow for a register tile even in blocks."""


def block_triangular_scans(program: ir.Program) -> ir.Program:
    body: list[ir.Statement] = []
    for statement in program.body:
        if isinstance(statement, ir.Scan) and (sums := _history_sums(statement)):
            body += _Blocking(statement).statements(sums, program)
        else:
            body.append(statement)
    return program if body == list(program.body) else program.with_body(body)


def _history_sums(scan: ir.Scan) -> dict[Tensor, ir.Define]:
    """The stages to split, with their masks as guards, or none if the scan cannot be blocked."""
    stages = {s.tensor: s for s in scan.body if isinstance(s, ir.Define)}
    if len(stages) < len(scan.body) or cost.length(scan.index) < _MIN_BLOCKS * _BLOCK_STEPS:
        return {}
    if scan.index.measures:
        return {}
    found = {t: new for t, stage in stages.items() if (new := _history_sum(stage, scan, stages))}
    if not found:
        return {}
    # In a step past the end, a loop that data limits might not end.
    for e in rewrite.walk(*scan.expressions, enter=lambda e: e.reduces):
        if isinstance(e, Reduce) and (e.reducer.positional or any_ragged(e.axes)):
            return {}
    # A tensor that is read one step back loses its ring, so it must be no larger than a history.
    histories = (t for stage in found.values() for t in stage.sources if t in stages)
    largest = max(map(cost.size_in_bytes, histories))
    return found if all(cost.size_in_bytes(t) <= largest for t in stages) else {}


def _history_sum(
    stage: ir.Define, scan: ir.Scan, stages: Mapping[Tensor, ir.Define]
) -> ir.Define | None:
    e, step = stage.value, scan.index
    if not isinstance(e, Reduce) or len(e.axes) != 1 or any_ragged(e.axes):
        return None
    if not (found := Contraction.of(e)) or step not in found.rows | found.columns:
        return None
    if cost.points(found.columns if step in found.rows else found.rows) < _MIN_ROWS:
        return None
    (axis,), guard, operands = e.axes, e.guard, []
    own = [read for read in rewrite.reads(e) if read.tensor in stages]
    if not own or any(read.args[stages[read.tensor].axes.index(step)] is not axis for read in own):
        return None
    for operand in found.operands:
        if build.is_masked(operand) and {axis, step} <= operand.args[0].free:
            guard, operand = build.all_of([guard, operand.args[0]]), operand.args[1]
        operands.append(operand)
    if not build.implied(axis >= step if scan.reverse else axis <= step, build.conjuncts(guard)):
        return None
    return replace(stage, value=build.reduce(e.reducer, e.axes, operands[0] * operands[1], guard))


def _demand(stage: ir.Define, program: ir.Program) -> Expr:
    """A condition on the axes of `stage` that holds wherever a reader uses it."""
    uses = [] if stage.tensor in program.outputs else list(_uses(stage.tensor, program))

    def always_holds(condition: Expr) -> bool:
        return all(
            build.implied(rewrite.substitute(condition, dict(zip(stage.axes, read.args))), facts)
            for read, facts in uses
        )

    candidates: list[Expr] = []
    for read, facts in uses:
        axes = {i: axis.value for i, axis in zip(read.args, stage.axes) if isinstance(i, Var)}
        candidates += [rewrite.substitute(fact, axes) for fact in facts if fact.free <= axes.keys()]
    return build.all_of(filter(always_holds, candidates))


def _for_any(condition: Expr, step: Var) -> Expr:
    """A condition without `step` that holds if `condition` does at some step."""
    parts = build.conjuncts(condition)
    ends = (rewrite.substitute(p, {step: end}) for p in parts for end in (ZERO, step.extent - 1))
    return build.all_of(end for end in ends if build.implied(end, parts))


def _uses(tensor: Tensor, program: ir.Program) -> Iterator[tuple[Read, Sequence[Expr]]]:
    """Each read of `tensor`, and the conditions on indices under which its value is used."""
    for reader in ir.readers(program.body)[tensor].values():
        for root in reader.expressions:
            needed = paths.conditions(
                root, TRUE, lambda e: e.reads_memory, lambda _, part: not part.reads_memory
            )
            for read in (read for read in rewrite.reads(root) if read.tensor is tensor):
                yield read, () if root.reduces else build.conjuncts(needed.get(read, TRUE))


class _Blocking:
    def __init__(self, scan: ir.Scan) -> None:
        self.scan = scan
        self.stages = {s.tensor: s for s in scan.body if isinstance(s, ir.Define)}
        self.block = Var("block", algebra.ceildiv(scan.index.extent, _BLOCK_STEPS))
        self.step = Var("step", const(_BLOCK_STEPS))
        self.start = self.block.value * _BLOCK_STEPS
        self.blocked = {t: self._tensor(t.name, stage) for t, stage in self.stages.items()}
        self.transposed: dict[Tensor, ir.Define] = {}

    def statements(
        self, sums: Mapping[Tensor, ir.Define], program: ir.Program
    ) -> list[ir.Statement]:
        outer: list[ir.Statement] = []
        inner: list[ir.Statement] = []
        for tensor, stage in self.stages.items():
            if tensor in sums:
                far, near = self._halves(sums[tensor], _demand(stage, program))
                outer.append(far)
                inner.append(near)
                value = build.read(far.tensor, (axis.value for axis in near.axes)) + near.element()
            else:
                value = self._at(stage.value, self.step)
            inner.append(self._define(self.blocked[tensor], stage, self.step, value))
        scan = replace(self.scan, index=self.step, body=tuple(inner))
        scan = replace(self.scan, index=self.block, body=(*outer, scan))
        copies = []
        for tensor, stage in self.stages.items():
            axes = ir.axes_of(tensor)
            value = self._read(tensor, [axis.value for axis in axes])
            copies.append(ir.Define(tensor, axes, value, stage.span))
        return [*self.transposed.values(), scan, *copies]

    def _halves(self, stage: ir.Define, demand: Expr) -> tuple[ir.Define, ir.Define]:
        """The stages for the terms from earlier blocks, and for those from this one.

        They need to be right only where `demand` holds.
        """
        e = stage.value
        assert isinstance(e, Reduce)
        (axis,), later = e.axes, self.step.fresh()
        is_far = axis >= self.start + _BLOCK_STEPS if self.scan.reverse else axis < self.start
        parts = build.conjuncts(self._at(e.guard, later))
        kept = (part for part in parts if not build.implied(part, [is_far]))
        guard = build.all_of([is_far, *kept, _for_any(self._at(demand, later), later)])
        far = build.reduce(reducers.SUM, e.axes, self._at(e.body, later), guard)

        offset = Var(axis.name, const(_BLOCK_STEPS))
        term, guard = (
            rewrite.substitute(self._at(part, self.step), {axis: self.start + offset})
            for part in (e.body, build.all_of([e.guard, demand]))
        )
        guard = build.all_of([guard, self.start + offset < axis.extent])
        near = build.reduce(reducers.SUM, [offset], term, guard)
        return (
            self._define(self._tensor("far", stage), stage, later, far),
            self._define(self._tensor("near", stage), stage, self.step, near),
        )

    def _others(self, stage: ir.Define) -> list[Var]:
        return [axis for axis in stage.axes if axis is not self.scan.index]

    def _tensor(self, name: str, stage: ir.Define) -> Tensor:
        axes = (self.block, self.step, *self._others(stage))
        return Tensor(name, stage.tensor.dtype, tuple(axis.extent for axis in axes))

    def _define(self, tensor: Tensor, stage: ir.Define, step: Var, value: Expr) -> ir.Define:
        return ir.Define(tensor, (self.block, step, *self._others(stage)), value, stage.span)

    def _at(self, root: Expr, step: Var) -> Expr:
        """An expression of the scan, at a `step` of the block."""

        def rule(e: Expr) -> Expr | None:
            if not isinstance(e, Read):
                return None
            return self._read(e.tensor, e.args) if e.tensor in self.blocked else self._by_rows(e)

        place = {self.scan.index: self.start + step}
        return rewrite.substitute(rewrite.transform(root, rule), place)

    def _read(self, tensor: Tensor, subscripts: Sequence[Expr]) -> Expr:
        others = list(subscripts)
        step = others.pop(self.stages[tensor].axes.index(self.scan.index))
        read = build.read(
            self.blocked[tensor], [step // _BLOCK_STEPS, step % _BLOCK_STEPS, *others]
        )
        return build.where(build.in_range([step], [self.scan.index.extent]), read)

    def _by_rows(self, read: Read) -> Expr | None:
        """`read` from a transposed copy, if a step takes a long column of its tensor."""
        if len(read.args) < 2 or read.args[-1] is not self.scan.index:
            return None
        if cost.points(read.args[-2].free - {self.scan.index}) < _MIN_ROWS:
            return None
        if read.tensor not in self.transposed:
            *outer, row, column = axes = ir.axes_of(read.tensor)
            value = build.read(read.tensor, (axis.value for axis in axes))
            copy = ir.define("transposed", [*outer, column, row], value, self.scan.span)
            self.transposed[read.tensor] = copy
        *rest, row_index, column_index = read.args
        return build.read(self.transposed[read.tensor].tensor, [*rest, column_index, row_index])
