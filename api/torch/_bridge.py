"""The way from a call on tensors to autograd, or to the custom op where PyTorch is tracing."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from einsmith import _bridges
from einsmith.dsl.diagnostics import ShapeError
from einsmith.torch import _compiled, _eager
from einsmith.torch._tensors import adopt, owns, stand_in, view

if TYPE_CHECKING:
    from einsmith._op import Op

__all__ = ["adopt", "call", "owns", "stand_in", "view"]

_PLAIN = (Tensor, torch.nn.Parameter)


def call(op: Op, inputs: Sequence[Any], keywords: Mapping[str, Any], out: Any) -> Any:
    tensors = [value for value in (*inputs, *keywords.values()) if isinstance(value, Tensor)]
    if out is not None:
        return _into(op, inputs, keywords, out, tensors)
    if torch.compiler.is_compiling() or any(type(t) not in _PLAIN or t.is_meta for t in tensors):
        return _compiled.call(op, inputs, keywords)
    return _eager.call(op, inputs, keywords)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _into(
    op: Op, inputs: Sequence[Any], keywords: Mapping[str, Any], out: Any, tensors: list[Tensor]
) -> Any:
    from einsmith.torch import _bridge

    outs = (
        out.values() if isinstance(out, dict) else out if isinstance(out, tuple | list) else [out]
    )
    changed = list(filter(owns, outs))
    if torch.is_grad_enabled() and any(t.requires_grad for t in (*tensors, *changed)):
        raise ShapeError("a call with `out` has no gradient", note="put it under `torch.no_grad()`")
    torch.autograd.graph.increment_version(changed)
    return _bridges.through(_bridge, op, *inputs, out=out, **keywords)
