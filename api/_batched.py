"""The definition of an op that runs another on each example of a batch."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

from einsmith._definition import Arguments, Definition, Written
from einsmith.dsl.diagnostics import Error, ShapeError, add_note, count
from einsmith.frontend import program as ir
from einsmith.frontend.nodes import Expr, Tensor
from einsmith.frontend.sizes import Sizes
from einsmith.frontend.transforms.batching import batch

_Places = Mapping[str, tuple[Tensor, int]]
"""The batched inputs of a call, each with its batch axis."""


@dataclass(frozen=True, eq=False)
class Batched:
    """`base`, with one more axis on some inputs and a leading one on each output."""

    base: Definition
    axes: tuple[tuple[str, int], ...]
    """Pairs of an input's name and its batch axis, which counts from the end if it is negative.

    The name of an input that a call leaves out is ignored.
    """

    @property
    def source(self) -> Written:
        return self.base.source

    @property
    def name(self) -> str:
        return f"{self.base.name}.vmap"

    def inputs(self, floats: Collection[str]) -> list[str]:
        return self.base.inputs(floats)

    def outputs(self, floats: Collection[str]) -> list[str]:
        return self.base.outputs(floats)

    def program(self, arguments: Arguments, sizes: Sizes) -> ir.Program:
        places = self._places(arguments, sizes)
        size = self._size(places, sizes)
        examples = {
            name: replace(tensor, shape=tensor.shape[:axis] + tensor.shape[axis + 1 :])
            for name, (tensor, axis) in places.items()
        }
        try:
            program = self.base.program({**arguments, **examples}, sizes)
        except Error as error:
            axes = " and ".join(f"axis {axis} of `{name}`" for name, (_, axis) in places.items())
            add_note(error, f"this concerns one example of the batch, without {axes}")
            raise
        inputs = {examples[name]: place for name, place in places.items()}
        return batch(program, inputs, size, self.source.span)

    def _places(self, arguments: Arguments, sizes: Sizes) -> _Places:
        places = {}
        for name, axis in self.axes:
            if isinstance(tensor := arguments.get(name), Tensor):
                rank = len(tensor.shape)
                if not -rank <= axis < rank:
                    message = f"the batch axis of `{name}` is {axis}"
                    message += f", but it has {count(rank, 'axis', 'axes')}"
                    note = f"its shape is {[sizes.peek(extent) for extent in tensor.shape]}"
                    raise ShapeError(message, self.source.span, note=note)
                places[name] = tensor, axis % rank
        if not places:
            note = "at least one of the inputs that are given needs a batch axis"
            raise ShapeError(f"no input of `{self.name}` is batched", self.source.span, note=note)
        return places

    def _size(self, places: _Places, sizes: Sizes) -> Expr:
        (first, size), *others = ((name, t.shape[axis]) for name, (t, axis) in places.items())
        for name, other in others:
            if not sizes.equal(size, other):
                found = (
                    f"{sizes.peek(extent)} along axis {places[owner][1]} of `{owner}`"
                    for owner, extent in ((first, size), (name, other))
                )
                message = f"the batch has two different sizes: {' and '.join(found)}"
                raise ShapeError(message, self.source.span)
        return size
