"""An op as Python sees it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from einsmith import _bridges, backends
from einsmith._arguments import Binder
from einsmith._definition import Definition, Gradient
from einsmith._destinations import Destinations, by_name
from einsmith._plan import Plan
from einsmith._pull import Pull
from einsmith._variants import Variants
from einsmith.backends.cuda.arrays import AnyArray, DeviceArray
from einsmith.backends.state import STATE
from einsmith.dsl.diagnostics import BackendError, ShapeError, count
from einsmith.frontend.job import Job

_MOST_PLANS = 1024
_NATIVE = frozenset([np.ndarray])
_SIMPLE = frozenset([int, float, bool, str, tuple, type(None)])


class Lowered:
    """An op on its way to machine code, for given argument types."""

    __module__ = "einsmith"

    def __init__(self, backend: str, job: Job) -> None:
        self._backend, self._job = backend, job

    def text(self, stage: str, arch: str | None = None) -> str:
        """The form that `stage` names: "ir", "loops", "llvm", and "asm" or on a GPU "ptx".

        `arch` names a GPU architecture. The default is "sm_80".
        """
        stages = backends.find(self._backend).stages(self._job, arch)
        if stage not in stages:
            note = f"its stages are {', '.join(stages)}"
            raise BackendError(f"the {self._backend} backend has no stage `{stage}`", note=note)
        with STATE.compiling():
            return stages[stage]()


class Op:
    """A compiled operator. Get one from a `Module`."""

    __module__ = "einsmith"

    def __init__(self, definition: Definition, backend: str | None = None) -> None:
        """Without a backend, it runs where its inputs are."""
        self._definition, self._backend = definition, backend
        with STATE.compiling():
            self._binder = Binder(definition)
        self._variants = Variants(definition)
        self._plans: dict[Hashable, Plan] = {}
        self._related: dict[Hashable, Op] = {}
        self.__name__ = definition.name
        self.__doc__ = (
            f"{definition.source.syntax.signature}\n\n{definition.source.syntax.doc}".strip()
        )

    def __call__(self, /, *inputs: Any, out: Any = None, **attributes: Any) -> Any:
        """Run the op. Several outputs come as a named tuple."""
        if attributes or not _NATIVE.issuperset(map(type, inputs)):
            if bridge := _bridges.find(*inputs, *attributes.values()):
                return bridge.call(self, inputs, attributes, out)
        plan, arrays = self._plan(inputs, attributes)
        if out is None:
            outputs = plan.call.allocate()
            plan.call.launch((*arrays, *outputs))
            return plan.result(outputs)
        targets = self._destinations(plan, out, arrays)
        return plan.result(targets.deliver(targets.run(plan.call)))

    def vjp(
        self, /, *inputs: Any, wrt: str | Sequence[str] | None = None, **attributes: Any
    ) -> tuple[Any, Callable[..., dict[str, Any]]]:
        """Run the op, and give its outputs and the function that pulls cotangents back."""
        if bridge := _bridges.find(*inputs, *attributes.values()):
            outputs, pull = _bridges.through(bridge, self.vjp, *inputs, wrt=wrt, **attributes)
            return outputs, functools.partial(_bridges.through, bridge, pull)
        plan, arrays = self._plan(inputs, attributes)
        names = plan.wrt(wrt)
        kernel = plan.forward(names)
        saved = kernel.allocate()
        kernel.launch((*arrays, *saved))
        return plan.result(saved), Pull(plan, names, arrays, saved)

    def jvp(
        self, inputs: Sequence[Any], tangents: Sequence[Any], /, **attributes: Any
    ) -> tuple[Any, Any]:
        """The outputs and their tangents. A tangent that is None or left out is zero."""
        span = self._definition.source.span
        if not isinstance(inputs, tuple | list) or not isinstance(tangents, tuple | list):
            raise ShapeError("`jvp` takes a tuple of inputs and a tuple of tangents", span)
        if bridge := _bridges.find(*inputs, *tangents):
            both: tuple[Any, Any] = _bridges.through(
                bridge, self.jvp, inputs, tangents, **attributes
            )
            return both
        if len(tangents) > len(inputs):
            raise ShapeError(f"{len(tangents)} tangents for {count(len(inputs), 'input')}", span)
        plan, arrays = self._plan(tuple(inputs), attributes)
        names = self._definition.inputs(plan.floats)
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
        if names not in self._related:
            self._related[names] = Op(Gradient(self._definition, names), self._backend)
        return self._related[names]

    def on(self, backend: str) -> Op:
        """This op on the backend "cpu", "cuda", "cuda-sim" or "reference"."""
        backends.find(backend)
        if backend != self._backend and backend not in self._related:
            self._related[backend] = other = Op(self._definition, backend)
            other._variants = self._variants
        return self._related.get(backend, self)

    def lower(self, /, *inputs: Any, **attributes: Any) -> Lowered:
        """What the compiler makes of the op for arguments like these."""
        if bridge := _bridges.find(*inputs, *attributes.values()):
            lowered: Lowered = _bridges.through(bridge, self.lower, *inputs, **attributes)
            return lowered
        plan, _ = self._plan(inputs, attributes)
        return Lowered(plan.backend, plan.job(plan.variant.program))

    def __repr__(self) -> str:
        return f"<einsmith op {self.__name__}{f' on {self._backend}' if self._backend else ''}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return _restore, (self._definition, self._backend)

    def _plan(
        self, inputs: tuple[Any, ...], keywords: dict[str, Any]
    ) -> tuple[Plan, Sequence[AnyArray]]:
        """The plan for a call, and its arrays. A call like an earlier one costs one lookup."""
        key: list[Hashable] | None = None
        if _SIMPLE.issuperset(map(type, keywords.values())):
            key = [repr(keywords) if keywords else ""]
            for a in inputs:
                if type(a) is np.ndarray and a.flags.aligned:
                    key += (a.dtype, a.shape, a.strides)
                elif type(a) is DeviceArray:
                    key += (a.dtype, a.shape, a.strides, a._device)
                else:
                    key = None
                    break
        if key and (plan := self._plans.get(tuple(key))):
            return plan, inputs
        named, attributes = self._binder.bind(inputs, keywords)
        device = next((a._device for a in named.values() if isinstance(a, DeviceArray)), None)
        backend = self._backend or ("cuda" if device else "cpu")
        if device and backend != "cuda":
            device, named = None, {name: np.asarray(array) for name, array in named.items()}
        exact = (
            device,
            repr(attributes),
            *((k, a.dtype, a.shape, a.strides) for k, a in named.items()),
        )
        if (plan := self._plans.get((exact,))) is None:
            with STATE.compiling(self._binder.span):
                plan = Plan(
                    self._definition, backend, device, *self._variants.find(named, attributes)
                )
            if len(self._plans) >= _MOST_PLANS:
                self._plans.clear()
            self._plans[(exact,)] = plan
        arrays = [plan.readable(f"`{name}`", array) for name, array in named.items()]
        if key and len(arrays) == len(inputs) and all(a is b for a, b in zip(arrays, inputs)):
            self._plans[tuple(key)] = plan
        return plan, arrays

    def _destinations(self, plan: Plan, out: Any, arrays: Sequence[AnyArray]) -> Destinations:
        out = tuple(out) if isinstance(out, list) else out
        outs = by_name("`out`", out, plan.output_names, plan.span)
        return Destinations(outs, plan.output_names, arrays, plan)


def _restore(definition: Definition, backend: str | None) -> Op:
    if isinstance(definition, Gradient):
        return _restore(definition.base, backend).grad(definition.wrt)
    op: Op = definition.source.module[definition.name]
    return op.on(backend) if backend else op
