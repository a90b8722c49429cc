"""`einsum` in Dynamo's graphs. Its op depends on sizes, which only a later stage may look at."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from einsmith._subscripts import einsum_op
from einsmith.torch._library import TRANSFORMS_KEY
from einsmith.torch._tensors import element_type, stand_in

_LIBRARY = torch.library.Library("einsmith", "FRAGMENT")


def _einsum(subscripts: str, operands: list[Tensor]) -> Any:
    shapes = tuple(stand_in(operand).shape for operand in operands)
    types = tuple(element_type(operand.dtype) for operand in operands)
    return einsum_op(subscripts, shapes, types)(*operands)


_LIBRARY.define(
    "einsum(str subscripts, Tensor[] operands) -> Tensor", tags=[torch.Tag.pt2_compliant_tag]
)
for _key in (TRANSFORMS_KEY, "CompositeImplicitAutograd"):
    _LIBRARY.impl("einsum", _einsum, _key)
