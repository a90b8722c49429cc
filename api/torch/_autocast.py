"""Under autocast, brings the floats of a call to types that the op's signature accepts.

Inputs that already fit are left alone, so an op never loses digits that its caller gave it. Where
the inputs of one type variable differ, an op with a contraction takes autocast's type, as a matrix
product does, and any other op the wider type, as an addition does.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

from einsmith.backends.state import STATE
from einsmith.frontend.ir import dtypes
from einsmith.frontend.ir.nodes import ZERO
from einsmith.frontend.transforms.flops import contraction_flops
from einsmith.torch._call import Call
from einsmith.torch._shapes import Traced
from einsmith.torch._tensors import torch_type


def conflicts(call: Call, tensors: Sequence[Tensor]) -> dict[str, set[torch.dtype]]:
    """The float types that meet at each name of a type in the signature, where they differ.

    Autocast leaves `f64` alone.
    """
    elements, found = call.dispatcher.binder.elements, defaultdict(set)
    for name, tensor in zip(call.names, tensors):
        if name in elements and tensor.is_floating_point():
            found[elements[name]].add(tensor.dtype)
    for element, types in found.items():
        if (fixed := dtypes.RESERVED.get(element)) is not None:
            types.add(torch_type(fixed.numpy) if fixed.is_float else torch.float64)
    return {k: types for k, types in found.items() if len(types) > 1 and torch.float64 not in types}


def reconciled(call: Call, tensors: Sequence[Tensor], lower: torch.dtype) -> list[Tensor]:
    found, elements = conflicts(call, tensors), call.dispatcher.binder.elements

    def cast(variable: torch.dtype) -> list[Tensor]:
        types = {
            k: torch_type(dtypes.RESERVED[k].numpy) if k in dtypes.RESERVED else variable
            for k in found
        }
        wanted = [types.get(elements.get(name, "")) for name in call.names]
        return [
            t.to(own) if own and t.is_floating_point() else t for t, own in zip(tensors, wanted)
        ]

    if not found:
        return list(tensors)
    lowered = cast(lower)
    with STATE.compiling():
        contracts = contraction_flops(Traced(call, lowered).program) is not ZERO
    return lowered if contracts else cast(torch.float32)
