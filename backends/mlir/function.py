"""Writes a tensor program as one `func.func`.

Its arguments are the program's inputs, and then the scalars that no input's shape gives. Its
results are the outputs, and then `FAILURE` if anything can fail. A scan is an `scf.for` over what
`storage` says that it carries, or an `scf.while` if it may stop early.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from einsmith.backends.mlir import assertions, dispatch, generic, iterations, scatters
from einsmith.backends.mlir.scalars import Emitted, opaque
from einsmith.backends.mlir.storage import Storage
from einsmith.backends.mlir.target import Target
from einsmith.backends.mlir.tensors import FAILURE, Tensors, Window
from einsmith.backends.mlir.writer import Value, declared, symbol, types
from einsmith.dsl.diagnostics import Error, Span
from einsmith.frontend.ir import build, reducers
from einsmith.frontend.ir import program as ir
from einsmith.frontend.ir.dtypes import I32, I64
from einsmith.frontend.ir.nodes import FALSE, TRUE, ZERO, Expr, Param, Tensor, Var, const, product


class Failure(NamedTuple):
    span: Span
    error: Callable[[int, int], Error]
    """Takes the index and the extent."""


@dataclass(frozen=True)
class Function:
    text: str
    inputs: list[Tensor]
    scalars: list[Expr]
    """Expressions of the job's parameters."""
    outputs: list[Tensor]
    failures: list[Failure]
    sizes_in_bytes: list[Expr]
    """Of its tensors, as far as the parameters tell."""


def emit(program: ir.Program, target: Target, name: str = "main") -> Function:
    """`program` has been through `passes`."""
    return _Emitter(program, target).function(name)


class _Emitter:
    def __init__(self, program: ir.Program, target: Target) -> None:
        self._program, self._storage, self._at = program, Storage(program), Tensors(target)
        self._failures: list[Failure] = []
        for stage in ir.stages(program.body):
            if isinstance(stage, ir.Scatter):
                for lags, view in self._storage.views[stage.tensor].by_lags.items():
                    if not any(lags):
                        self._at.initial[view] = stage.reducer.neutral(view.dtype)

    def function(self, name: str) -> Function:
        at, program = self._at, self._program
        # IREE cannot pass a tensor without elements.
        inputs, outputs = (
            [t for t in tensors if ZERO not in t.shape or not at.target.is_iree]
            for tensors in (program.inputs, program.outputs)
        )
        arguments = [at.writer.fresh(at.type_of(t.shape, t.dtype), t.name) for t in inputs]
        results: list[Value] = []

        def body() -> list[Value]:
            at.values.update(zip(inputs, arguments))
            for tensor in inputs:
                self._bind_sizes(tensor)
            self._block(program.body)
            outputs.extend([FAILURE] * bool(self._failures))
            for n, tensor in enumerate(outputs):
                if at.tensor(tensor) in map(at.tensor, outputs[:n]):
                    at.values[tensor] = self._apart(tensor)
            results.extend(dispatch.with_sizes(at, tensor, are_hidden=True) for tensor in outputs)
            return results

        region = at.writer.region("return", body)
        head = f"func.func {symbol(name)}({declared([*arguments, *at.arguments.values()])})"
        head += f" -> ({types(results)})"
        if at.target.is_iree:
            # Without this, IREE copies all that a loop carries in each of its steps.
            head += " attributes {stream.affinity = #hal.device.affinity<@device>}"
        aliases = (f"{alias} = loc({place})" for place, alias in at.writer.locations.items())
        lines = [*aliases, at.target.device, f"{head} {region}\n"]
        text = "\n".join(filter(None, lines))
        sizes = (product(shape) * dtype.size for shape, dtype in at.shapes)
        known = [size for size in sizes if not size.measures]
        return Function(text, inputs, [*at.arguments], outputs, self._failures, known)

    def _apart(self, tensor: Tensor) -> Value:
        """The value of `tensor`. IREE may fail on one that is returned twice, so it gets a copy."""
        if not self._at.target.is_iree:
            return self._at.tensor(tensor)
        axes = ir.axes_of(tensor)
        element = build.read(tensor, (axis.value for axis in axes))
        return generic.define(self._at, axes, opaque(element))

    def _bind_sizes(self, tensor: Tensor) -> None:
        at, value = self._at, self._at.values[tensor]
        for n, extent in enumerate(tensor.shape):
            if isinstance(extent, Param) and extent not in at.bound:
                text = f"tensor.dim {value.name}, {at.writer.index(n).name} : {value.type}"
                at.bound[extent] = at.writer.integer(at.writer.value(text, "index"))

    def _block(self, body: Iterable[ir.Statement]) -> None:
        for statement in body:
            if isinstance(statement, ir.Scan):
                with self._at.writer.at(statement.index.name, statement.span):
                    self._scan(statement)
            elif ZERO not in statement.tensor.shape:
                with self._at.writer.at(statement.tensor.name, statement.span):
                    self._stage(self._storage.stages[statement.tensor])

    def _own(self, axes: Iterable[Var]) -> tuple[Var, ...]:
        """Those that are not the indices of the scans around this place."""
        return tuple(axis for axis in axes if axis not in self._at.bound)

    def _stage(self, stage: ir.Stage) -> None:
        at = self._at
        if isinstance(stage, ir.Assert):
            axes, fails = self._own(stage.axes), stage.guard & stage.violated
            if not stage.empty:
                ragged = [axis for axis in axes if axis.is_ragged]
                self._limit(axes, build.reduce(reducers.ANY, ragged, TRUE, fails), stage.span)
                self._failures.append(Failure(stage.span, stage.site.error))
                assertions.record(at, len(self._failures), axes, fails, stage.index, stage.extent)
            return

        def define(axes: Sequence[Var], value: Expr, name: str) -> Value:
            self._limit(axes, value, stage.span)
            return generic.define(at, axes, value, name)

        views = self._storage.views[stage.tensor]
        if isinstance(stage, ir.Define):
            at.values[views.step] = define(self._own(stage.axes), stage.value, stage.tensor.name)
        else:
            if at.target.is_iree and len(stage.updates) > 1:
                # What is updated in place must start from a fill of its own.
                at.tensor(views.step)
            for update in (update for update in stage.updates if not update.empty):
                indices = tuple(views.without(update.indices))
                update = replace(update, axes=self._own(update.axes), indices=indices)
                scatters.apply(at, define, views.step, stage.reducer, update)
        if isinstance(stage, ir.Measure):
            at.bound[stage.size] = at.element(at.values[stage.tensor], I64)

        steps = {n: scan.index.value for n, scan in zip(views.dimensions, views.scans)}
        windows = [
            Window(steps[n], None) if n in steps else Window(ZERO, extent)
            for n, extent in enumerate(stage.tensor.shape)
        ]
        for lags, view in views.by_lags.items():
            if not any(lags) and view is not views.step:
                at.write(view, views.without(windows, len(lags)), at.tensor(views.step))

    def _limit(self, axes: Sequence[Var], value: Expr, span: Span) -> None:
        """Makes the run fail if the device would cut the loops in `value` short."""
        if (most := self._at.target.max_iterations) is not None:
            count = iterations.count(value)
            if (fails := count > most) is not FALSE:
                self._failures.append(Failure(span, functools.partial(iterations.error, span)))
                own = [axis for axis in axes if axis in count.free]
                assertions.record(self._at, len(self._failures), own, fails, count, const(most))

    def _scan(self, scan: ir.Scan) -> None:
        at, index = self._at, scan.index
        if index.extent is ZERO:
            return
        pairs = [pair for pair in self._storage.carried(scan) if ZERO not in pair[0].shape]
        if ir.assertions(scan.body) or at.target.max_iterations:
            pairs.append((FAILURE, FAILURE))
        carried = [view for view, _ in pairs]
        handed_on = [view for view, source in pairs if source is not view and source in carried]
        if any(isinstance(statement, ir.Scan) for statement in scan.body):
            # An inner loop hands on whatever it carries.
            handed_on = carried

        def take(values: list[Value]) -> None:
            at.values.update(zip(carried, values))
            at.values.update((view, dispatch.with_sizes(at, view)) for view in handed_on)

        def body(counter: Value, values: list[Value]) -> list[Value]:
            with at.region():
                take(values)
                step = Emitted(at.writer.integer(counter), I64)
                at.bound[index] = at.scalars(index.extent - 1 - step if scan.reverse else step)
                self._block(scan.body)
                following = [at.tensor(source) for _, source in pairs]
                return [self._goes_on(scan, scan.stop), *following] if scan.stop else following

        limits = at.writer.index(0), at.writer.index(at.scalars(index.extent))
        loop = at.writer.loop_while if scan.stop else at.writer.loop
        take(loop(*limits, [dispatch.sealed(at, view) for view in carried], body))

    def _goes_on(self, scan: ir.Scan, stop: ir.Stop) -> Value:
        """Whether any example has yet to stop. After a failure, none may ever."""
        at = self._at
        is_running = stop.last < scan.index if scan.reverse else stop.last > scan.index
        examples = [axis for axis in self._own(stop.update.axes) if axis in is_running.free]
        goes_on = build.reduce(reducers.ANY, examples, is_running) & ~at.failed
        flag = at.element(generic.define(at, (), build.cast(goes_on, I32), "goes_on"), I32)
        return at.scalars(Emitted(flag, I32).differs(0))
