"""What an op computes: either what its source says, or the gradient of another op."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

from einsmith.dsl import syntax as s
from einsmith.dsl.diagnostics import ShapeError, Span, suggest
from einsmith.frontend import program as ir
from einsmith.frontend.autodiff.reverse import reverse
from einsmith.frontend.elaborate.statements import elaborate
from einsmith.frontend.elaborate.values import Value
from einsmith.frontend.nodes import Tensor
from einsmith.frontend.sizes import Sizes
from einsmith.frontend.units import Unit

Arguments = Mapping[str, Tensor | Value]


class Definition(Protocol):
    @property
    def source(self) -> Written:
        """The op in the source that this one is, or derives from."""

    @property
    def name(self) -> str: ...

    def inputs(self, floats: Collection[str]) -> list[str]:
        """The names of the inputs, in order, if those in `floats` are given as floats."""

    def outputs(self, floats: Collection[str]) -> list[str]: ...

    def program(self, arguments: Arguments, sizes: Sizes) -> ir.Program:
        """Its inputs are the tensors among `arguments`, in their order."""


@dataclass(frozen=True, eq=False)
class Written:
    module: Any
    unit: Unit
    syntax: s.Operator

    @property
    def source(self) -> Written:
        return self

    @property
    def name(self) -> str:
        return self.syntax.name.text

    @property
    def span(self) -> Span:
        return self.syntax.name.span

    def inputs(self, floats: Collection[str]) -> list[str]:
        return [parameter.name.text for parameter in self.syntax.inputs]

    def outputs(self, floats: Collection[str]) -> list[str]:
        return [output.name.text for output in self.syntax.outputs]

    def program(self, arguments: Arguments, sizes: Sizes) -> ir.Program:
        return elaborate(self.unit, self.syntax, arguments, sizes)

    def __reduce__(self) -> tuple[Any, ...]:
        return _written, (self.module, self.name)


def _written(module: Any, name: str) -> Definition:
    definition: Definition = module[name]._definition
    return definition


@dataclass(frozen=True, eq=False)
class Gradient:
    """Takes the inputs of `base`, then a cotangent for each of its outputs."""

    base: Definition
    wrt: tuple[str, ...] | None

    @property
    def source(self) -> Written:
        return self.base.source

    @property
    def name(self) -> str:
        return f"{self.base.name}.grad"

    def inputs(self, floats: Collection[str]) -> list[str]:
        names = self.base.inputs(floats)
        attributes = [attribute.name.text for attribute in self.source.syntax.attributes]
        for output in self.base.outputs(floats):
            name = f"d_{output}"
            while name in names or name in attributes:
                name += "_"
            names.append(name)
        return names

    def _wrt(self, floats: Collection[str]) -> Sequence[str]:
        given = [name for name in self.base.inputs(floats) if name in floats]
        return given if self.wrt is None else self.wrt

    def outputs(self, floats: Collection[str]) -> list[str]:
        return [f"d_{name}" for name in self._wrt(floats)]

    def program(self, arguments: Arguments, sizes: Sizes) -> ir.Program:
        tensors = {name: value for name, value in arguments.items() if isinstance(value, Tensor)}
        floats = [name for name, tensor in tensors.items() if tensor.dtype.is_float]
        names = cotangent_names(self.base, floats)
        primal = self.base.program({k: v for k, v in arguments.items() if k not in names}, sizes)
        span = self.source.span
        wrt = [tensors[name] for name in differentiable(self.base, self._wrt(floats), tensors)]
        joint = reverse(primal, wrt, span)
        seeds = []
        cotangents = iter(joint.inputs[len(primal.inputs) :])
        for name, output in zip(names, primal.outputs):
            if not output.dtype.is_float:
                continue
            cotangent, given = next(cotangents), tensors.get(name)
            if given is None:
                seeds.append(ir.zeros(cotangent, span))
                continue
            if len(given.shape) != len(output.shape) or not all(
                map(sizes.equal, given.shape, output.shape)
            ):
                wanted, found = ([sizes.peek(n) for n in t.shape] for t in (output, given))
                raise ShapeError(f"`{name}` must have the shape {wanted}, not {found}", span)
            seeds.append(ir.copy(given, cotangent, span))
        gradients = joint.outputs[len(primal.outputs) :]
        inputs = tuple(tensors.values())
        return replace(joint, inputs=inputs, body=(*seeds, *joint.body), outputs=gradients)


def differentiable(
    definition: Definition, wrt: Iterable[str], tensors: Mapping[str, Tensor]
) -> tuple[str, ...]:
    """`wrt`, checked to name float inputs that were given."""
    wrt, span = tuple(wrt), definition.source.span
    known = definition.inputs([name for name, t in tensors.items() if t.dtype.is_float])
    for name in wrt:
        if name not in known:
            message = f"`{definition.name}` has no input `{name}`"
            raise ShapeError(message, span, note=suggest(str(name), known))
        if name not in tensors:
            raise ShapeError(f"`{name}` was not given, so it has no gradient", span)
        if not tensors[name].dtype.is_float:
            raise ShapeError(f"`{name}` is {tensors[name].dtype}, so it has no gradient", span)
    return wrt


def cotangent_names(definition: Definition, floats: Collection[str]) -> list[str]:
    """The names under which the gradient of an op takes a cotangent for each of its outputs."""
    return Gradient(definition, None).inputs(floats)[len(definition.inputs(floats)) :]


def identity(definition: Definition) -> Hashable:
    """All that an op was made from, the compiler and the standard library aside."""
    if isinstance(definition, Gradient):
        return identity(definition.base), definition.wrt
    return definition.source.unit.sources, definition.name
