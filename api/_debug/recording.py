"""Runs a program once more and keeps its tensors, so that any expression can then be evaluated.

The program is compiled as usual, but with an output for each tensor. Two kinds would be too large:

- A tensor such as the scores of attention, which the op itself never holds whole, is not kept. A
  read of it evaluates its definition, for just the elements that are asked for.
- A scan that stops early is replayed with the number of steps that ran, and only those are kept.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from einsmith import backends
from einsmith._dispatch.progress import shown
from einsmith.backends.reference import Grid, Machine
from einsmith.backends.state import STATE
from einsmith.dsl.diagnostics import Span
from einsmith.frontend.autodiff.replay import Replay
from einsmith.frontend.ir import program as ir
from einsmith.frontend.ir import rewrite
from einsmith.frontend.ir.dtypes import F32, F64
from einsmith.frontend.ir.job import Job
from einsmith.frontend.ir.marks import unmarked
from einsmith.frontend.ir.nodes import Apply, Expr, Number, Param, Read, Reduce, Tensor, Var, const
from einsmith.frontend.ir.semantics import Array

_LARGE_BYTES, _LARGE_RATIO = 1 << 25, 4
"""A tensor is large from this size, if it is also this many times the size of every argument."""
_MAX_COST = 1 << 14
"""A large tensor is kept all the same if one of its elements takes more nodes to evaluate."""


class Recording(Machine):
    """The run of a job whose reductions are stages, and which may have marks."""

    def __init__(
        self,
        job: Job,
        values: Mapping[Param, Number],
        inputs: Sequence[Array],
        backend: str,
        span: Span,
    ) -> None:
        super().__init__(values, dict(zip(job.program.inputs, inputs)))
        self._job, self._backend, self._span = job, backend, span
        self._unkept: dict[Tensor, tuple[ir.Define, int]] = {}
        """The definition of each tensor that has no array, and the cost of one element."""
        with STATE.compiling(span):
            self._record(ir.expand(job.program.body, lambda stage, _: [stage.map(unmarked)]))

    def _record(self, plain: Sequence[ir.Statement]) -> None:
        body, copies, reversed_sizes = _with_replays(plain)
        if sizes := [stage.size for stage in body if isinstance(stage, ir.Measure)]:
            copies_of_sizes = [ir.define(size.name, (), size, self._span) for size in sizes]
            found = self._run([*body, *copies_of_sizes], [copy.tensor for copy in copies_of_sizes])
            self.values |= {size: int(value) for size, value in zip(sizes, found)}
        program = self._job.program
        largest = max(map(self._bytes, (*program.inputs, *program.outputs)))
        for stage in program.body:
            if isinstance(stage, ir.Define) and stage.tensor not in program.outputs:
                is_large = self._bytes(stage.tensor) > max(_LARGE_BYTES, _LARGE_RATIO * largest)
                if is_large and (cost := self.cost(stage.value)) <= _MAX_COST:
                    self._unkept[stage.tensor] = stage, cost
        stages = (
            stage for stage in ir.stages(plain) if not isinstance(stage, ir.Assert | ir.Measure)
        )
        kept = {s.tensor: copies.get(s.tensor, s.tensor) for s in stages}
        kept = {tensor: copy for tensor, copy in kept.items() if tensor not in self._unkept}
        self.arrays |= dict(zip(kept, self._run(body, list(kept.values()))))
        for tensor, copy in kept.items():
            # The replay of a reversed scan has the final steps.
            self.origins[tensor] = [
                self.size(whole - part) if part in reversed_sizes else 0
                for whole, part in zip(tensor.shape, copy.shape)
            ]

    def _bytes(self, tensor: Tensor) -> int:
        return math.prod(self.shape(tensor)) * tensor.dtype.size

    def shape(self, tensor: Tensor) -> tuple[int, ...]:
        return tuple(map(self.size, tensor.shape))

    def _run(self, body: Sequence[ir.Statement], tensors: Sequence[Tensor]) -> list[Array]:
        outputs = [Tensor(t.name, t.dtype, tuple(map(const, self.shape(t)))) for t in tensors]
        copies = (ir.copy(tensor, output, self._span) for tensor, output in zip(tensors, outputs))
        program = ir.Program(self._job.program.inputs, (), tuple(outputs))
        job = replace(self._job, program=program.with_body([*body, *copies]))
        with shown(f"{self._span.text} with all its tensors"):
            executable = backends.find(self._backend).build(job)
        arrays = [np.empty(self.shape(output), output.dtype.numpy) for output in outputs]
        launch = executable([self.values[parameter] for parameter in job.parameters])
        launch((*(self.arrays[tensor] for tensor in program.inputs), *arrays))
        return arrays

    def cost(self, *roots: Expr) -> int:
        """About how many nodes it takes to evaluate `roots` at one point."""
        total = 0
        for e in rewrite.walk(*roots, enter=lambda e: not isinstance(e, Reduce)):
            if isinstance(e, Reduce):
                total += self.points(e.axes) * self.cost(*e.args)
            elif isinstance(e, Read) and e.tensor in self._unkept:
                total += self._unkept[e.tensor][1]
            total += 1
        return total

    def points(self, axes: Sequence[Var]) -> int:
        lengths = (rewrite.typical_extent(a) if a.is_ragged else self.size(a.extent) for a in axes)
        return math.prod(lengths)

    def node(self, e: Expr, grid: Grid) -> Array | Number:
        if isinstance(e, Read) and e.tensor in self._unkept:
            stage, _ = self._unkept[e.tensor]
            subscripts = [grid.known[arg] for arg in e.args]
            inside: Array = np.asarray(True)
            for index, extent in zip(subscripts, self.shape(e.tensor)):
                inside = inside & (index >= 0) & (index < extent)
            own = {axis: np.where(inside, at, 0) for axis, at in zip(stage.axes, subscripts)}
            value = self.value(stage.value, Grid(own, grid.shape))
            return np.where(inside, value, np.zeros((), value.dtype))
        result = super().node(e, grid)
        if self._backend != "reference" and e.dtype in (F32, F64) and isinstance(e, Apply | Read):
            # Kernels flush subnormals, so `log(exp(-100))` is -inf in `f32`.
            return np.where(abs(result) < np.finfo(e.dtype.numpy).tiny, result * 0, result)
        return result


def _with_replays(
    body: Sequence[ir.Statement],
) -> tuple[list[ir.Statement], dict[Tensor, Tensor], set[Expr]]:
    """`body` and its replays, each tensor's copy in those, and the lengths of the reversed ones."""
    result, copies, reversed_sizes = list(body), dict[Tensor, Tensor](), set[Expr]()
    for nest in (statement for statement in body if isinstance(statement, ir.Scan)):
        own = {tensor: tensor for tensor in ir.written(nest)}
        for scan, replay in _replays(nest):
            result += [replay.measure, replay.scan]
            own = {tensor: replay.names.get(copy, copy) for tensor, copy in own.items()}
            reversed_sizes.update([replay.measure.size] * scan.reverse)
        copies |= own
    return result, copies, reversed_sizes


def _replays(nest: ir.Scan) -> Iterator[tuple[ir.Scan, Replay]]:
    """Each copies the one before it, and has one scan fewer that stops."""
    while stopping := next(ir.stopping_scans([nest]), None):
        # A gradient may need only the step at which a scan stopped, and so none of its history.
        if all(isinstance(stage, ir.Stop | ir.Assert) for stage in ir.stages([nest])):
            return
        replay = Replay(nest, stopping[0], ())
        yield stopping[0], replay
        nest = replay.scan
