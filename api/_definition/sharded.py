"""The definition of an op that does one device's part of another."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from einsmith._definition.base import Arguments, Derived
from einsmith.dsl.diagnostics import ShapeError
from einsmith.frontend.elaborate.sizes import Sizes
from einsmith.frontend.elaborate.values import Scalar, Value
from einsmith.frontend.ir import program as ir
from einsmith.frontend.ir.dtypes import I64
from einsmith.frontend.ir.nodes import Expr, Tensor, const
from einsmith.frontend.transforms.sharding import (
    Split,
    shard_along,
    splits,
    unread_inputs,
)

Cut = tuple[str, int]
"""Names a split by one of the axes that it cuts: the name of an input, and an axis from 0."""


@dataclass(frozen=True, eq=False)
class Sharded(Derived):
    """`base` on one device. It takes that device's shards, which may have any size, even 0."""

    shapes: tuple[tuple[str, tuple[int, ...]], ...]
    """Pairs of an input's name and its global shape."""
    cuts: tuple[Cut, ...]
    """One for each dimension of the mesh that cuts the op, in any order and with any repeats."""

    kind = "shard"

    def program(self, arguments: Arguments, sizes: Sizes) -> ir.Program:
        shards = {name: value for name, value in arguments.items() if isinstance(value, Tensor)}
        wholes = {name: self._whole(name, tensor, sizes) for name, tensor in shards.items()}
        attributes = {
            k: _fixed(v, sizes) for k, v in arguments.items() if not isinstance(v, Tensor)
        }
        program = self.base.program({**arguments, **attributes, **wholes}, sizes)
        names = list(shards)
        known = {cut: split for split in splits(program) for cut in cuts_of(split, names)}
        chosen: dict[Split, Expr] = {}
        for name, axis in self.cuts:
            if (name, axis) not in known:
                message = f"`{self.base.name}` cannot be cut along axis {axis} of `{name}`"
                others = ", ".join(f"axis {k} of `{other}`" for other, k in known)
                note = f"it can be cut along {others}" if others else "it can only be replicated"
                raise ShapeError(message, self.source.span, note=note)
            size = shards[name].shape[axis]
            if not sizes.holds(size <= wholes[name].shape[axis]):
                message = f"the shard of `{name}` is longer than the whole along axis {axis}"
                note = f"the whole has the shape {_numbers(wholes[name].shape, sizes)}"
                raise ShapeError(message, self.source.span, note=note)
            chosen.setdefault(known[name, axis], size)
        unread = unread_inputs(program)
        for name, tensor in shards.items():
            wanted = [
                chosen.get(known[name, axis], extent) if (name, axis) in known else extent
                for axis, extent in enumerate(wholes[name].shape)
            ]
            if wholes[name] not in unread and not all(map(sizes.equal, wanted, tensor.shape)):
                message = f"the shard of `{name}` must have the shape {_numbers(wanted, sizes)}"
                raise ShapeError(
                    f"{message}, not {_numbers(tensor.shape, sizes)}", self.source.span
                )
        return shard_along(program, chosen, list(shards.values()))

    def _whole(self, name: str, shard: Tensor, sizes: Sizes) -> Tensor:
        shape = dict(self.shapes).get(name)
        if shape is None:
            raise ShapeError(f"the global shape of `{name}` is not known", self.source.span)
        if len(shape) != len(shard.shape):
            message = f"`{name}` has the global shape {list(shape)}"
            found = _numbers(shard.shape, sizes)
            raise ShapeError(f"{message}, so {found} is no shard of it", self.source.span)
        return replace(shard, shape=tuple(map(const, shape)))


def cuts_of(split: Split, names: Sequence[str]) -> list[Cut]:
    return [(name, axis) for name, axis in zip(names, split.inputs) if axis is not None]


def _numbers(shape: Sequence[Expr], sizes: Sizes) -> list[int]:
    return [int(sizes.peek(extent)) for extent in shape]


def _fixed(attribute: Value, sizes: Sizes) -> Value:
    """`attribute` with its integers as constants, which is how `rules` sees them.

    An integer that stayed a parameter could connect other axes, and so give another split.
    """

    def fixed(number: Scalar) -> Scalar:
        return (
            replace(number, expr=const(sizes.fix(number.expr))) if number.dtype is I64 else number
        )

    if isinstance(attribute, tuple):
        return tuple(map(fixed, attribute))
    return fixed(attribute) if isinstance(attribute, Scalar) else attribute
