"""An op on `DTensor`s. Its indices say how it may be cut, and each process runs its own shard.

    y[m, n] = sum(a[m, k] * b[k, n])       a           b           y
                                           Shard(0)    Replicate   Shard(0)
                                           Shard(1)    Shard(0)    Partial
                                           Shard(0)    Shard(0)    one of them is moved first

For each dimension of the mesh, the cut is chosen that moves the fewest elements.
"""

from __future__ import annotations

import functools
import math
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from einsmith._definition import Sharded
from einsmith._dispatch import bridges
from einsmith._dispatch.dispatcher import Dispatcher
from einsmith._dispatch.partitioning import Rule, rules
from einsmith.backends.cuda.arrays import row_major
from einsmith.dsl.diagnostics import ShapeError
from einsmith.torch._call import Call
from einsmith.torch._shapes import Traced
from einsmith.torch._tensors import element_type, is_symbolic

_MODULE = "torch.distributed.tensor"


def is_distributed(tensors: Sequence[Tensor]) -> bool:
    """The module is slow to import, and there is no `DTensor` without it."""
    return _MODULE in sys.modules and any(
        isinstance(tensor, sys.modules[_MODULE].DTensor) for tensor in tensors
    )


def apply_distributed(call: Call, tensors: Sequence[Tensor]) -> list[Tensor]:
    from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

    mesh = next(tensor.device_mesh for tensor in tensors if isinstance(tensor, DTensor))
    inputs = {k: _on_mesh(call, k, tensor, mesh) for k, tensor in call.inputs(tensors).items()}
    # The shard's program is made from the whole one, so the global sizes become constants.
    shapes = tuple((name, tuple(map(int, tensor.shape))) for name, tensor in inputs.items())
    types = tuple(tensor.dtype for tensor in inputs.values())
    attributes = tuple((name, _fixed(value)) for name, value in call.attributes.items())
    known = _rules(call.dispatcher, shapes, types, attributes, repr(attributes))
    chosen = [_cheapest(known, inputs, dimension) for dimension in range(mesh.ndim)]

    def local(name: str) -> Tensor:
        tensor, axes = inputs[name], [rule.inputs[name] if rule else None for rule in chosen]
        wanted = [Replicate() if axis is None else Shard(axis) for axis in axes]
        if any(chosen) and name in known[0].unread:
            return tensor.to_local()  # type: ignore[no-any-return]
        # Each process holds a term of the gradient of an input that it has whole.
        summed = [Partial() if r and p.is_replicate() else p for r, p in zip(chosen, wanted)]
        # `redistribute` would reduce that gradient at once, even where it has nothing to move.
        moved = tensor if tuple(wanted) == tensor.placements else tensor.redistribute(mesh, wanted)
        return moved.to_local(grad_placements=summed)  # type: ignore[no-any-return]

    cuts = tuple(rule.cut for rule in chosen if rule)
    shard = call.derive(Sharded.kind, shapes, cuts) if cuts else call
    results = shard(*(local(k) if k in inputs else t for k, t in zip(call.names, tensors)))
    whole = Traced(call, tensors)
    names = call.dispatcher.definition.outputs(call.floats(tensors))
    outputs = []
    for name, result, output in zip(names, results, whole.program.outputs):
        places = [rule.outputs[name] if rule else None for rule in chosen]
        placements = [
            Replicate() if p is None else Partial() if p == "partial" else Shard(p) for p in places
        ]
        shape = tuple(map(int, whole.shape(output)))
        layout: dict[str, Any] = {"shape": shape, "stride": row_major(shape, 1)}
        outputs.append(DTensor.from_local(result, mesh, placements, run_check=False, **layout))
    return list(outputs)


def _on_mesh(call: Call, name: str, tensor: Tensor, mesh: Any) -> Any:
    """A plain tensor counts as replicated only if it is a single number, as in PyTorch's ops."""
    from torch.distributed.tensor import DTensor

    span = call.dispatcher.definition.source.span
    if not isinstance(tensor, DTensor):
        if tensor.ndim:
            note = "make it one with `distribute_tensor` or `DTensor.from_local`"
            raise ShapeError(f"`{name}` is not a DTensor, but another input is", span, note=note)
        return DTensor.from_local(tensor, mesh, run_check=False)
    if tensor.device_mesh != mesh:
        raise ShapeError(f"`{name}` is on another mesh than the other inputs", span)
    return tensor


def _fixed(value: Any) -> Any:
    if isinstance(value, tuple):
        return tuple(map(_fixed, value))
    return value.node.pytype(value) if is_symbolic(value) else value


@functools.lru_cache(maxsize=1024)
def _rules(
    dispatcher: Dispatcher, shapes: Any, types: Any, attributes: Any, spelled: str
) -> list[Rule]:
    """`spelled` tells the cache that the attribute 1 is not 1.0."""
    arrays = {k: bridges.unread(s, element_type(t).numpy) for (k, s), t in zip(shapes, types)}
    return rules(dispatcher.definition, *dispatcher.binder.bind((), arrays | dict(attributes)))


def _cheapest(known: Sequence[Rule], inputs: Mapping[str, Any], dimension: int) -> Rule | None:
    """Among the rules that keep some input as it is cut. With None, all are replicated."""
    from torch.distributed.tensor import Shard

    def keeps(rule: Rule | None, name: str) -> bool:
        placement = inputs[name].placements[dimension]
        return bool(rule and type(placement) is Shard and placement.dim == rule.inputs[name])

    def moved(rule: Rule | None) -> int:
        return sum(
            math.prod(map(int, tensor.shape))
            for name, tensor in inputs.items()
            if not (tensor.placements[dimension].is_replicate() or keeps(rule, name))
        )

    fitting = [rule for rule in known if any(keeps(rule, name) for name in inputs)]
    return min(fitting, key=moved, default=None)
