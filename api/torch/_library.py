"""The custom ops that stand for any einsmith op in PyTorch's dispatcher, and so in its graphs.

A saved graph may hold any of them but `bind`, so their arguments are a format.

`call` is described in `_call`. Where it has a gradient, autograd replaces it by two others:

- `forward` also takes the positions of the tensors to differentiate by, and the size of a
  workspace. It gives the outputs and then the workspace.
- `backward` takes the call's tensors, the saved outputs and workspace, and the seeds. Three lists
  say which tensors to differentiate by, which values were saved, and which outputs have seeds.

`bind` is `call` for floats that may be symbolic. Only Dynamo's graphs hold it.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from einsmith.torch import _autocast, _backend, _flops
from einsmith.torch._autograd import apply_traced
from einsmith.torch._call import Call, read_call
from einsmith.torch._distributed import apply_distributed, is_distributed
from einsmith.torch._shapes import Traced
from einsmith.torch._tensors import hint, of_float
from einsmith.torch._transforms import apply_transformable, apply_with_fallbacks

TRANSFORMS_KEY = "FuncTorchDynamicLayerFrontMode"
"""The dispatch key that comes before all of `torch.func`."""

_LIBRARY = torch.library.Library("einsmith", "FRAGMENT")
_CALL = "Tensor[] tensors, str text, SymInt[] integers, float[] floats"
for _schema in (
    f"call({_CALL})",
    f"forward({_CALL}, int[] wrt, SymInt workspace)",
    f"backward({_CALL}, int[] wrt, int[] kept, int[] seeded)",
    "bind(Tensor[] tensors, str text, SymInt[] integers, Scalar[] floats)",
):
    _LIBRARY.define(f"{_schema} -> Tensor[]", tags=[torch.Tag.pt2_compliant_tag])

_Rule = Callable[..., list[Tensor]]


def _decoded(rule: _Rule) -> _Rule:
    """The kernel for a rule that takes a `Call`, the tensors, and the op's other arguments."""

    def kernel(tensors: Sequence[Tensor], *arguments: Any) -> list[Tensor]:
        return rule(read_call(*arguments[:3]), tensors, *arguments[3:])

    return kernel


def _has_tangent(tensors: Sequence[Tensor]) -> bool:
    return any(forward_ad.unpack_dual(tensor).tangent is not None for tensor in tensors)


def _register(name: str, real: _Rule, fake: _Rule, differentiable: _Rule) -> None:
    op = getattr(torch.ops.einsmith, name).default

    def autograd(keys: Any, tensors: Sequence[Tensor], *arguments: Any) -> list[Tensor]:
        recorded = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)
        if recorded or is_distributed(tensors) or _has_tangent(tensors):
            return _decoded(differentiable)(tensors, *arguments)
        below = keys.remove(keys.highestPriorityTypeId())
        return op.redispatch(below, tensors, *arguments)  # type: ignore[no-any-return]

    _LIBRARY.impl(name, real, "CompositeExplicitAutograd")
    _LIBRARY.impl(name, autograd, "Autograd", with_keyset=True)
    torch.library.register_fake(op, _decoded(fake), lib=_LIBRARY)


def _fake_call(call: Call, tensors: Sequence[Tensor]) -> list[Tensor]:
    return Traced(call, tensors).empty_outputs()


def _differentiable_call(call: Call, tensors: Sequence[Tensor]) -> list[Tensor]:
    if is_distributed(tensors):
        return apply_distributed(call, tensors)
    return (apply_transformable if _has_tangent(tensors) else apply_traced)(call, tensors)


def _under_autocast(device: str, call: Call, tensors: Sequence[Tensor]) -> list[Tensor]:
    lower = torch.get_autocast_dtype(device)
    torch.set_autocast_enabled(device, False)
    try:
        return call(*_autocast.reconciled(call, tensors, lower))
    finally:
        torch.set_autocast_enabled(device, True)


def _fake_forward(call: Call, tensors: Sequence[Tensor], wrt: Any, size: int) -> list[Tensor]:
    outputs = _fake_call(call, tensors)
    return [*outputs, outputs[0].new_empty([size], dtype=torch.uint8)]


def _forward_as_call(call: Call, tensors: Sequence[Tensor], wrt: Any, size: int) -> list[Tensor]:
    """For a graph that is differentiated again. A workspace of zeros has no stamp."""
    outputs = call(*tensors)
    return [*outputs, torch.zeros([size], dtype=torch.uint8, device=outputs[0].device)]


def _fake_backward(call: Call, tensors: Sequence[Tensor], wrt: Any, *_: Any) -> list[Tensor]:
    return [tensors[n].new_empty(tensors[n].shape) for n in wrt]


def _backward_as_call(
    call: Call, tensors: Sequence[Tensor], wrt: Any, kept: Any, seeded: Any
) -> list[Tensor]:
    return _backend.gradient(call, tensors, wrt, seeded)


def _bind(call: Call, tensors: Sequence[Tensor]) -> list[Tensor]:
    """PyTorch would compile anew for each value of a float, unless only tensors depend on it."""
    varying = {k: v for k, v in call.attributes.items() if isinstance(v, torch.SymFloat)}
    if not varying or is_distributed(tensors):
        return call(*tensors)
    Traced(call, tensors)  # It adds the guards under which the outputs' shapes stay the same.
    attributes = {**call.attributes, **{name: hint(value) for name, value in varying.items()}}
    bound = replace(call, names=(*call.names, *varying), attributes=attributes)
    return bound(*tensors, *map(of_float, varying.values()))


_register("call", _backend.call, _fake_call, _differentiable_call)
_register("forward", _backend.forward, _fake_forward, _forward_as_call)
_register("backward", _backend.backward, _fake_backward, _backward_as_call)
_LIBRARY.impl("call", _decoded(apply_transformable), TRANSFORMS_KEY)
_LIBRARY.impl("call", _decoded(apply_with_fallbacks), "Batched")
for _device in ("cpu", "cuda"):
    _kernel = _decoded(functools.partial(_under_autocast, _device))
    _LIBRARY.impl("call", _kernel, f"Autocast{_device.upper()}")
for _key in (TRANSFORMS_KEY, "Batched"):
    _LIBRARY.impl("forward", _decoded(_forward_as_call), _key)
    _LIBRARY.impl("backward", _decoded(_backward_as_call), _key)
for _key in (TRANSFORMS_KEY, "CompositeImplicitAutograd"):
    _LIBRARY.impl("bind", _decoded(_bind), _key)
_flops.register()
