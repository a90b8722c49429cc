"""An op as Python sees it."""

from __future__ import annotations

import functools
import operator
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from einsmith import _frameworks, _map, backends
from einsmith._definition import Batched, Definition, Gradient, Named, Step
from einsmith._dispatch.dispatcher import Dispatcher
from einsmith._dispatch.labels import new_label
from einsmith._dispatch.lists import Lists
from einsmith._dispatch.pull import Pull
from einsmith._dispatch.variants import Variants
from einsmith._signature import signature
from einsmith.backends.state import STATE
from einsmith.dsl.diagnostics import BackendError, ShapeError, count, printable
from einsmith.frontend.ir.job import Job

_NUMPY = frozenset([np.ndarray])


class Lowered:
    """An op on its way to machine code, for given argument types."""

    __module__ = "einsmith"

    def __init__(self, backend: str, job: Job, mlir: Callable[[bool], str]) -> None:
        self._backend, self._job, self._mlir = backend, job, mlir

    def text(self, stage: str, arch: str | None = None) -> str:
        """The form that `stage` names: "ir", "loops", "llvm", and "asm" or on a GPU "ptx".

        "mlir" is the op in upstream dialects, for any sizes, and "mlir-static" for these sizes.
        "elaborated" is the program before any pass, and the name of a pass gives its result.
        "schedule" shows the choices that were made, and "times" how long each pass takes.
        `arch` names a GPU architecture. The default is "sm_80".
        """
        backend = backends.find(self._backend)
        with STATE.compiling():
            stages = {"mlir": lambda: self._mlir(True), "mlir-static": lambda: self._mlir(False)}
            stages |= backend.stages(self._job, arch)
            if stage not in stages:
                note = f"its stages are {', '.join(stages)}"
                raise BackendError(f"the {self._backend} backend has no stage `{stage}`", note=note)
            return stages[stage]()


class Op:
    """A compiled operator. Get one from a `Module`."""

    __module__ = "einsmith"

    def __init__(self, dispatcher: Dispatcher) -> None:
        self._dispatcher, definition = dispatcher, dispatcher.definition
        self._related: dict[Dispatcher, Op] = {dispatcher: self}
        self._label = new_label(self)
        self.__signature__ = signature(dispatcher.binder)
        self.__name__ = definition.name
        self.__doc__ = printable(
            f"{definition.source.syntax.signature}\n\n{definition.source.syntax.doc}".strip()
        )

    def __call__(self, /, *inputs: Any, out: Any = None, **attributes: Any) -> Any:
        """Run the op. Several outputs come as a named tuple."""
        torch = sys.modules.get("torch")
        if torch and out is None and not torch.compiler.is_dynamo_compiling():
            shortcuts = self._dispatcher.shortcuts
            if shortcuts and (result := shortcuts.run(inputs, attributes)) is not None:
                return result
        if attributes or out is not None or not _NUMPY.issuperset(map(type, inputs)):
            if bridge := _frameworks.find(*inputs, *attributes.values(), out):
                return bridge.call(self._dispatcher, inputs, attributes, out)
        return self._dispatcher.run(inputs, attributes, out)

    def map(self, /, *inputs: Any, out: Any = None, **attributes: Any) -> Any:
        """Run the op on each item of the inputs that are lists. All items share the other inputs.

        It gives a list, or a named tuple of lists, and `out` is a list or a tuple of lists. Every
        item reads its inputs as they were before the call, so `out` may be those very lists.
        """
        return _map.run(self, Lists(self._dispatcher, inputs, attributes, out))

    def vjp(
        self, /, *inputs: Any, wrt: str | Sequence[str] | None = None, **attributes: Any
    ) -> tuple[Any, Callable[..., dict[str, Any]]]:
        """Run the op, and give its outputs and the function that pulls cotangents back."""
        if bridge := _frameworks.find(*inputs, *attributes.values()):
            op = self._for(bridge, *inputs, *attributes.values())
            outputs, pull = bridge.through(op.vjp, *inputs, wrt=wrt, **attributes)
            pull = functools.partial(bridge.through, pull)
            if _frameworks.is_jax(bridge):
                from einsmith.jax import _conventions

                pull = functools.partial(_conventions.pull_back, pull)
            return outputs, pull
        plan, arrays = self._dispatcher.plan(inputs, attributes)
        names = plan.wrt(wrt)
        kernel = plan.forward(names)
        saved = kernel.allocate()
        kernel.launch((*arrays, *saved))
        return plan.result(saved), Pull(plan, names, arrays, saved)

    def jvp(
        self, inputs: Sequence[Any], tangents: Sequence[Any], /, **attributes: Any
    ) -> tuple[Any, Any]:
        """The outputs and their tangents. A tangent that is None or left out is zero."""
        span = self._dispatcher.definition.source.span
        if not isinstance(inputs, tuple | list) or not isinstance(tangents, tuple | list):
            raise ShapeError("`jvp` takes a tuple of inputs and a tuple of tangents", span)
        if bridge := _frameworks.find(*inputs, *tangents):
            op = self._for(bridge, *inputs, *attributes.values())
            both: tuple[Any, Any] = bridge.through(op.jvp, inputs, tangents, **attributes)
            return both
        if len(tangents) > len(inputs):
            raise ShapeError(f"{len(tangents)} tangents for {count(len(inputs), 'input')}", span)
        plan, arrays = self._dispatcher.plan(tuple(inputs), attributes)
        names = self._dispatcher.definition.inputs(plan.floats)
        given = {name: tangent for name, tangent in zip(names, tangents) if tangent is not None}
        wrt, tensors = plan.wrt(list(given)), plan.variant.tensors
        shapes = {name: array.shape for name, array in zip(tensors, arrays)}
        seeds = [
            plan.seed(f"the tangent of `{name}`", given[name], shapes[name], tensors[name].dtype)
            for name in wrt
        ]
        kernel = plan.tangent(wrt)
        outputs = kernel.allocate()
        kernel.launch((*arrays, *seeds, *outputs))
        pushed = iter(outputs[len(plan.output_types) :])
        results = [next(pushed) if dtype.is_float else None for dtype in plan.output_types]
        return plan.result(outputs), plan.result(results)

    def grad(self, wrt: str | Sequence[str] | None = None) -> Op:
        """The op from these inputs and a cotangent for each output to the gradients by `wrt`."""
        names = (
            None if wrt is None else tuple(dict.fromkeys([wrt] if isinstance(wrt, str) else wrt))
        )
        return self._relative("derive", Gradient.kind, names)

    def vmap(self, in_axes: int | Sequence[int | None] | None = 0) -> Op:
        """This op on each example of a batch, as one kernel. Each output gets a leading axis.

        `in_axes` is the batch axis of all inputs, or one for each input. With None, or beyond the
        end of the tuple, an input has no batch axis and all examples share it.
        """
        axes: Any
        if in_axes is None or isinstance(in_axes, Sequence):
            given = enumerate(in_axes or ())
            axes = tuple((n, operator.index(axis)) for n, axis in given if axis is not None)
        else:
            axes = operator.index(in_axes)
        return self._relative("derive", Batched.kind, axes)

    def on(self, backend: str) -> Op:
        """This op on the backend "cpu", "cuda", "cuda-sim", "mlir", "vulkan" or "reference"."""
        return self._relative("on", backend)

    def lower(self, /, *inputs: Any, **attributes: Any) -> Lowered:
        """What the compiler makes of the op for arguments like these."""
        if bridge := _frameworks.find(*inputs, *attributes.values()):
            lowered: Lowered = bridge.through(self.lower, *inputs, **attributes)
            return lowered
        plan, _ = self._dispatcher.plan(inputs, attributes)
        mlir = functools.partial(self._mlir, *self._dispatcher.binder.bind(inputs, attributes))
        return Lowered(plan.backend, plan.job(plan.variant.program), mlir)

    def locals(self, /, *inputs: Any, **attributes: Any) -> dict[str, Any]:
        """Run the op, and give every tensor that it names: its inputs, locals and outputs.

        On `op.grad(wrt)` it also gives `d_NAME`, the gradient of each float local.
        """
        if bridge := _frameworks.find(*inputs, *attributes.values()):
            op = self._for(bridge, *inputs, *attributes.values())
            named: dict[str, Any] = bridge.through(op.locals, *inputs, **attributes)
            return named
        plan, arrays = self._dispatcher.derive(Named.kind).plan(inputs, attributes)
        outputs = plan.call.allocate()
        plan.call.launch((*arrays, *outputs))
        named = dict(zip(plan.variant.tensors, arrays))
        for tensor, array in zip(plan.variant.program.outputs, outputs):
            name = tensor.name
            while name in named:
                name += "_"
            named[name] = array
        return named

    def find_nan(
        self, /, *inputs: Any, wrt: str | Sequence[str] | None = None, **attributes: Any
    ) -> None:
        """Raise `NumericError` if a NaN or an infinity reaches an output or a gradient.

        The error marks the first expression that makes one, with its indices and operands. The
        gradients are those by `wrt`, by default every float input, for cotangents of ones.
        """
        if bridge := _frameworks.find(*inputs, *attributes.values()):
            op = self._for(bridge, *inputs, *attributes.values())
            bridge.through(op.find_nan, *inputs, wrt=wrt, **attributes)
            return
        from einsmith._debug.nans import find_nan

        find_nan(self._dispatcher, inputs, attributes, wrt)

    def explain(self, /, *inputs: Any, wrt: str | Sequence[str] = (), **attributes: Any) -> str:
        """Time the op's kernels, and say for each what it computes and what holds it back.

        With `wrt`, they are those of the forward and the backward pass for these gradients.
        """
        if bridge := _frameworks.find(*inputs, *attributes.values()):
            op = self._for(bridge, *inputs, *attributes.values())
            text: str = bridge.through(op.explain, *inputs, wrt=wrt, **attributes)
            return text
        from einsmith._debug.explain import explain

        return explain(self._dispatcher, inputs, attributes, wrt)

    def _mlir(self, arrays: Any, attributes: Any, any_size: bool) -> str:
        """It does not depend on the calls that the op has had."""
        from einsmith.backends.mlir import upstream

        variant, _ = Variants(self._dispatcher.definition, any_size).find(arrays, attributes)
        return upstream.text(variant.program, variant.guards, self.__name__)

    def __repr__(self) -> str:
        backend = self._dispatcher.backend
        return f"<einsmith op {self.__name__}{f' on {backend}' if backend else ''}>"

    def _repr_html_(self) -> str:
        """A notebook shows this."""
        from einsmith._debug.notebook import highlighted

        return highlighted(repr(self), self._dispatcher.definition.source)

    def __reduce__(self) -> tuple[Any, ...]:
        definition = self._dispatcher.definition
        source = definition.source
        return _rebuild, (source.module, source.name, definition.steps, self._dispatcher.backend)

    def _for(self, bridge: _frameworks.Bridge, *values: Any) -> Op:
        """This op as it is meant for these arguments of a framework."""
        if not _frameworks.is_jax(bridge):
            return self
        from einsmith.jax import _conventions

        dispatcher = _conventions.dispatcher_for(self._dispatcher, values)
        return self if dispatcher is self._dispatcher else Op(dispatcher)

    def _relative(self, method: str, *arguments: Any) -> Op:
        """The op for what that method of the dispatcher gives."""
        op: Op = _frameworks.make(self, self._label, "_make_relative", method, *arguments)
        return op

    def _make_relative(self, method: str, *arguments: Any) -> Op:
        dispatcher = getattr(self._dispatcher, method)(*arguments)
        if dispatcher not in self._related:
            self._related.setdefault(dispatcher, Op(dispatcher))
        return self._related[dispatcher]


def _rebuild(module: Any, name: str, steps: Iterable[Step], backend: str | None) -> Op:
    """Pickles name this function."""
    op: Op = module[name]
    for step in steps:
        op = op._relative("derive", *step)
    return op.on(backend) if backend else op


def _restore(definition: Definition, backend: str | None) -> Op:
    """Older pickles, which hold a definition, name this function."""
    return _rebuild(definition.source.module, definition.source.name, definition.steps, backend)
