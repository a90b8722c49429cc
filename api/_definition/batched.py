"""The definition of an op that runs another on each example of a batch."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace

from einsmith._definition.base import Arguments, Derived
from einsmith.dsl.diagnostics import Error, ShapeError, add_note, count
from einsmith.frontend.elaborate.sizes import Sizes
from einsmith.frontend.ir import program as ir
from einsmith.frontend.ir.nodes import Expr, Tensor
from einsmith.frontend.transforms.batching import batch

_Places = Mapping[str, tuple[Tensor, int]]
"""The batched inputs of a call, each with its batch axis."""


@dataclass(frozen=True, eq=False)
class Batched(Derived):
    """`base`, with one more axis on some inputs and a leading one on each output."""

    axes: int | tuple[tuple[str | int, int], ...]
    """The batch axis of all inputs, or pairs of an input's name or position and its batch axis.

    A negative axis counts from the end. An input that a call leaves out is ignored.
    """

    kind = "vmap"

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
        floats = [k for k, v in arguments.items() if isinstance(v, Tensor) and v.dtype.is_float]
        inputs, places = self.inputs(floats), {}
        axes = [(name, self.axes) for name in inputs] if isinstance(self.axes, int) else self.axes
        for key, axis in axes:
            if isinstance(key, int) and key >= len(inputs):
                message = f"`in_axes` is too long for {count(len(inputs), 'input')}"
                raise ShapeError(message, self.source.span)
            name = inputs[key] if isinstance(key, int) else key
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
