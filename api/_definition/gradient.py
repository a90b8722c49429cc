"""The derivatives of an op, as ops: its gradient, and its tangent."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from einsmith._definition.base import Arguments, Definition, Derived
from einsmith.dsl.diagnostics import ShapeError, Span, suggest
from einsmith.frontend.autodiff.forward import forward
from einsmith.frontend.autodiff.reverse import reverse
from einsmith.frontend.elaborate.sizes import Sizes
from einsmith.frontend.ir import build
from einsmith.frontend.ir import program as ir
from einsmith.frontend.ir.nodes import Tensor


@dataclass(frozen=True, eq=False)
class Gradient(Derived):
    """Takes the inputs of `base`, then a cotangent for each of its outputs."""

    wrt: tuple[str, ...] | None

    kind = "grad"

    def inputs(self, floats: Collection[str]) -> list[str]:
        return self._inputs_and((f"d_{name}" for name in self.base.outputs(floats)), floats)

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
        given = [name for name, output in zip(names, primal.outputs) if output.dtype.is_float]
        seeds = _seeds(dict(zip(given, joint.inputs[len(primal.inputs) :])), tensors, sizes, span)
        seeded = replace(joint, inputs=tuple(tensors.values()), body=(*seeds, *joint.body))
        return seeded.computing(joint.outputs[len(primal.outputs) :])


@dataclass(frozen=True, eq=False)
class Transposed(Gradient):
    """The gradient in JAX's convention, which conjugates complex cotangents and gradients."""

    kind = "transpose"

    def program(self, arguments: Arguments, sizes: Sizes) -> ir.Program:
        tensors = {name: value for name, value in arguments.items() if isinstance(value, Tensor)}
        names = cotangent_names(self.base, [k for k, t in tensors.items() if t.dtype.is_float])
        seeds = {k: self._conjugate(t) for k, t in tensors.items() if k in names}
        plain = super().program({**arguments, **{k: s.tensor for k, s in seeds.items()}}, sizes)
        results = [self._conjugate(gradient) for gradient in plain.outputs]
        body, outputs = (*seeds.values(), *plain.body, *results), tuple(s.tensor for s in results)
        return replace(plain, inputs=tuple(tensors.values()), body=body, outputs=outputs)

    def _conjugate(self, tensor: Tensor) -> ir.Define:
        return ir.copy(tensor, replace(tensor), self.source.span).map(build.conj)


@dataclass(frozen=True, eq=False)
class Tangent(Derived):
    """Takes the inputs of `base`, then a tangent for each of `wrt`.

    It gives a tangent for each output of `base`, which is zero for one that is not a float.
    """

    wrt: tuple[str, ...]

    kind = "tangent"

    def inputs(self, floats: Collection[str]) -> list[str]:
        return self._inputs_and((f"t_{name}" for name in self.wrt), floats)

    def outputs(self, floats: Collection[str]) -> list[str]:
        return [f"t_{name}" for name in self.base.outputs(floats)]

    def program(self, arguments: Arguments, sizes: Sizes) -> ir.Program:
        tensors = {name: value for name, value in arguments.items() if isinstance(value, Tensor)}
        floats = [name for name, tensor in tensors.items() if tensor.dtype.is_float]
        names, span = self.inputs(floats)[len(self.base.inputs(floats)) :], self.source.span
        primal = self.base.program({k: v for k, v in arguments.items() if k not in names}, sizes)
        wrt = [tensors[name] for name in differentiable(self.base, self.wrt, tensors)]
        joint = forward(primal, wrt, span)
        seeds = _seeds(dict(zip(names, joint.inputs[len(primal.inputs) :])), tensors, sizes, span)
        pushed = iter(joint.outputs[len(primal.outputs) :])
        outputs = tuple(next(pushed) if y.dtype.is_float else replace(y) for y in primal.outputs)
        zeros = (ir.zeros(y, span) for y in outputs if not y.dtype.is_float)
        body = (*seeds, *joint.body, *zeros)
        return ir.Program(tuple(tensors.values()), body, ()).computing(outputs)


def _seeds(
    seeds: Mapping[str, Tensor], arguments: Mapping[str, Tensor], sizes: Sizes, span: Span
) -> list[ir.Define]:
    """Defines each tangent or cotangent as the argument of its name, or else as zero."""
    statements = []
    for name, seed in seeds.items():
        if (given := arguments.get(name)) is None:
            statements.append(ir.zeros(seed, span))
            continue
        if len(given.shape) != len(seed.shape) or not all(
            map(sizes.equal, given.shape, seed.shape)
        ):
            wanted, found = ([sizes.peek(n) for n in t.shape] for t in (seed, given))
            raise ShapeError(f"`{name}` must have the shape {wanted}, not {found}", span)
        if given.dtype.is_complex and not seed.dtype.is_complex:
            message = f"`{name}` must be {seed.dtype}, which cannot hold complex numbers"
            raise ShapeError(message, span)
        statements.append(ir.copy(given, seed, span))
    return statements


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
