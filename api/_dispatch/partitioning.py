"""The ways to cut a call among devices, which the bridges give to their frameworks."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from einsmith._definition import Definition
from einsmith._definition.sharded import Cut, cuts_of
from einsmith._dispatch.arguments import Attribute
from einsmith._dispatch.variants import Variants
from einsmith.backends.cuda.arrays import AnyArray
from einsmith.backends.state import STATE
from einsmith.frontend.transforms.sharding import Placement, splits, unread_inputs


@dataclass(frozen=True)
class Rule:
    """A split, by name. `frontend.transforms.sharding` has the convention for gradients."""

    cut: Cut
    """The first axis that it cuts, which is what `Sharded` takes."""
    inputs: Mapping[str, int | None]
    """For each input that was given, the axis that is cut, or None if it is replicated."""
    outputs: Mapping[str, Placement]
    """Likewise, or "partial" if the devices' results must be summed."""
    unread: frozenset[str]
    """The inputs of which only the global shape matters. They need not be gathered, though they
    are listed as replicated: `Sharded` takes any shard of them."""


@STATE.compiling()
def rules(
    definition: Definition, arrays: Mapping[str, AnyArray], attributes: Mapping[str, Attribute]
) -> list[Rule]:
    """The ways to cut a call. `arrays` have the global shapes, and their elements are not read.

    Replicating everything is always valid, and is not listed.
    """
    variant, _ = Variants(definition).find(arrays, attributes)
    outputs = definition.outputs([n for n, t in variant.tensors.items() if t.dtype.is_float])
    names, tensors = list(variant.tensors), unread_inputs(variant.program)
    unread = frozenset(name for name in names if variant.tensors[name] in tensors)
    return [
        Rule(
            cuts_of(split, names)[0],
            dict(zip(names, split.inputs)),
            dict(zip(outputs, split.outputs)),
            unread,
        )
        for split in splits(variant.program)
    ]
