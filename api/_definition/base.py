"""The interface of a definition, and the one that is written in a source file."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Iterable, Mapping
from dataclasses import dataclass, fields
from typing import Any, ClassVar, Protocol

from einsmith.dsl import syntax as s
from einsmith.dsl.diagnostics import Span
from einsmith.frontend.elaborate.sizes import Sizes
from einsmith.frontend.elaborate.statements import elaborate
from einsmith.frontend.elaborate.values import Value
from einsmith.frontend.ir import program as ir
from einsmith.frontend.ir.nodes import Tensor
from einsmith.frontend.sema.units import Unit

Arguments = Mapping[str, Tensor | Value]
Step = tuple[Any, ...]
"""The kind of a transform, then its options. They are strings, integers, None and tuples.

Pickles and saved graphs hold steps, so a kind never changes its meaning.
"""


class Definition(Protocol):
    @property
    def source(self) -> Written:
        """The op in the source that this one is, or derives from."""

    @property
    def name(self) -> str: ...

    @property
    def steps(self) -> tuple[Step, ...]:
        """The transforms that lead from `source` to this op."""

    def inputs(self, floats: Collection[str]) -> list[str]:
        """The names of the inputs, in order, if those in `floats` are given as floats."""

    def outputs(self, floats: Collection[str]) -> list[str]: ...

    def program(self, arguments: Arguments, sizes: Sizes) -> ir.Program:
        """Its inputs are the tensors among `arguments`, in their order."""


@dataclass(frozen=True, eq=False)
class Written:
    module: Any
    """The `Module` that it belongs to, if a user may hold it."""
    unit: Unit
    syntax: s.Operator

    @property
    def source(self) -> Written:
        return self

    @property
    def name(self) -> str:
        return self.syntax.name.text

    @property
    def steps(self) -> tuple[Step, ...]:
        return ()

    @property
    def span(self) -> Span:
        return self.syntax.name.span

    def inputs(self, floats: Collection[str]) -> list[str]:
        return [parameter.name.text for parameter in self.syntax.inputs]

    def outputs(self, floats: Collection[str]) -> list[str]:
        return [output.name.text for output in self.syntax.outputs]

    def program(self, arguments: Arguments, sizes: Sizes) -> ir.Program:
        return elaborate(self.unit, self.syntax, arguments, sizes)


@dataclass(frozen=True, eq=False)
class Derived:
    """A transform of another op. By default it has the same inputs and outputs."""

    base: Definition

    kind: ClassVar[str]
    """What names the transform in an op's name, and in a `Step`."""

    @property
    def source(self) -> Written:
        return self.base.source

    @property
    def name(self) -> str:
        return f"{self.base.name}.{self.kind}"

    @property
    def steps(self) -> tuple[Step, ...]:
        options = (getattr(self, field.name) for field in fields(self)[1:])
        return (*self.base.steps, (self.kind, *options))

    def inputs(self, floats: Collection[str]) -> list[str]:
        return self.base.inputs(floats)

    def outputs(self, floats: Collection[str]) -> list[str]:
        return self.base.outputs(floats)

    def _inputs_and(self, wanted: Iterable[str], floats: Collection[str]) -> list[str]:
        """The inputs of `base`, then the `wanted` names, with underscores added until unique."""
        names = self.base.inputs(floats)
        attributes = [attribute.name.text for attribute in self.source.syntax.attributes]
        for name in wanted:
            while name in names or name in attributes:
                name += "_"
            names.append(name)
        return names


def identity(definition: Definition) -> Hashable:
    """All that an op was made from, the compiler and the standard library aside."""
    return definition.source.unit.sources, definition.source.name, definition.steps
