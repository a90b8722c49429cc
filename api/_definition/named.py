"""The definition behind `op.locals`: an op whose outputs are all the tensors that another names."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

from einsmith._definition.base import Arguments, Definition, Derived, Written
from einsmith._definition.batched import Batched
from einsmith._definition.gradient import Gradient, cotangent_names
from einsmith.frontend.autodiff.probes import can_probe, with_probes
from einsmith.frontend.elaborate.sizes import Sizes
from einsmith.frontend.elaborate.statements import elaborate
from einsmith.frontend.ir import program as ir
from einsmith.frontend.ir.nodes import Tensor


@dataclass(frozen=True, eq=False)
class Named(Derived):
    """Its outputs depend on the branches that a call takes, so only their tensors name them."""

    kind = "locals"

    @property
    def name(self) -> str:
        return self.base.name

    def program(self, arguments: Arguments, sizes: Sizes) -> ir.Program:
        match self.base:
            case Written(_, unit, syntax):
                return elaborate(unit, syntax, arguments, sizes, with_locals=True)
            case Batched(inner):
                return replace(self.base, base=Named(inner)).program(arguments, sizes)
            case Gradient():
                return _with_gradients(self.base, arguments, sizes)
        return self.base.program(arguments, sizes)


def _with_gradients(gradient: Gradient, arguments: Arguments, sizes: Sizes) -> ir.Program:
    """The tensors of the forward pass, then the gradients of its locals and of its inputs."""
    base, span = gradient.base, gradient.source.span
    tensors = {name: value for name, value in arguments.items() if isinstance(value, Tensor)}
    floats = [name for name, tensor in tensors.items() if tensor.dtype.is_float]
    cotangents = cotangent_names(base, floats)
    own = {name: value for name, value in arguments.items() if name not in cotangents}
    forward = Named(base).program(own, sizes)
    probes = {}
    # A `grad` block replaces the derivative of the whole body, so no gradient reaches a local.
    if isinstance(base, Written) and base.name not in base.unit.gradients:
        # The cotangents of the outputs are arguments, and keep their names.
        locals_ = (t for t in forward.outputs if t.name not in base.outputs(floats))
        probes = {f"probe {t.name}": replace(t) for t in locals_ if can_probe(forward, t)}
    wrt = [name for name in base.inputs(floats) if name in floats]
    wrt = [*probes, *(wrt if gradient.wrt is None else gradient.wrt)]
    probed = replace(gradient, base=_Probed(base, probes), wrt=tuple(wrt))
    backward = probed.program({**arguments, **probes}, sizes)
    zeros = (ir.zeros(probe, span) for probe in probes.values())
    body = (*forward.body, *zeros, *backward.body)
    return ir.Program(tuple(tensors.values()), body, (*forward.outputs, *backward.outputs))


@dataclass(frozen=True, eq=False)
class _Probed(Derived):
    """`base`, with more inputs that are added to the locals of their tensors' names."""

    probes: Mapping[str, Tensor]

    @property
    def name(self) -> str:
        return self.base.name

    def inputs(self, floats: Collection[str]) -> list[str]:
        return [*self.base.inputs(floats), *self.probes]

    def program(self, arguments: Arguments, sizes: Sizes) -> ir.Program:
        own = {name: value for name, value in arguments.items() if name not in self.probes}
        if not self.probes:
            return self.base.program(own, sizes)
        return _probed(self.base, own, self.probes.values(), sizes)


def _probed(
    base: Definition, arguments: Arguments, probes: Collection[Tensor], sizes: Sizes
) -> ir.Program:
    program = Named(base).program(arguments, sizes)
    named = {tensor.name: tensor for tensor in program.outputs}
    program = with_probes(program, {named[probe.name]: probe for probe in probes})
    return program.computing([named[name] for name in base.outputs(())])
