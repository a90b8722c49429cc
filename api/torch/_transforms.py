"""An op under `torch.func` and in forward mode. Each rule is a call of a transformed op."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from einsmith._definition import Batched, Gradient, Tangent
from einsmith.torch._call import Call
from einsmith.torch._tensors import is_float


class _Transformable(torch.autograd.Function):
    @staticmethod
    def forward(call: Call, *tensors: Tensor) -> tuple[Tensor, ...]:
        return tuple(call(*tensors))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Sequence[Tensor]) -> None:
        ctx.call, *tensors = inputs
        ctx.floats = [is_float(y.dtype) for y in output]
        ctx.mark_non_differentiable(*(y for y in output if not is_float(y.dtype)))
        ctx.save_for_backward(*tensors)
        ctx.save_for_forward(*tensors)
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, *seeds: Tensor | None) -> Any:
        call = ctx.call
        wrt = tuple(name for name, needed in zip(call.names, ctx.needs_input_grad[1:]) if needed)
        gradients = call.derivative(Gradient.kind, wrt, ctx.saved_tensors, seeds)
        return None, *map(dict(zip(wrt, gradients)).get, call.names)

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor | None) -> Any:
        given = {k: t for k, t in zip(ctx.call.names, tangents[1:]) if t is not None}
        pushed = ctx.call.derivative(Tangent.kind, (*given,), ctx.saved_tensors, [*given.values()])
        return tuple(tangent if wanted else None for tangent, wanted in zip(pushed, ctx.floats))

    @staticmethod
    def vmap(info: Any, in_dims: Sequence[int | None], call: Call, *tensors: Tensor) -> Any:
        axes = tuple((k, axis) for k, axis in zip(call.names, in_dims[1:]) if axis is not None)
        outputs = call.derive(Batched.kind, axes)(*tensors)
        return tuple(outputs), (0,) * len(outputs)


@functools.cache
def _function(name: str) -> Any:
    return type(name, (_Transformable,), {})


def apply_transformable(call: Call, tensors: Sequence[Tensor]) -> list[Tensor]:
    try:
        return list(_function(call.dispatcher.definition.name).apply(call, *tensors))
    except RuntimeError as error:
        # `functionalize` has no rule for an `autograd.Function`, and needs none for a pure op.
        if "Functionalize rule" not in str(error):
            raise
    return apply_with_fallbacks(call, tensors)


def apply_with_fallbacks(call: Call, tensors: Sequence[Tensor]) -> list[Tensor]:
    """Runs a call as an op that has no rules, and no lists, so that PyTorch's fallbacks take it.

    The older vmap behind `is_grads_batched` has no public way to a rule, but will loop over this.
    """
    count = len(call.dispatcher.definition.outputs(call.floats(tensors)))
    outputs = _op_without_lists(len(tensors), count)(*call.arguments, *tensors)
    return list(outputs) if count > 1 else [outputs]


_LIBRARY = torch.library.Library("einsmith", "FRAGMENT")


@functools.cache
def _op_without_lists(inputs: int, outputs: int) -> Any:
    def kernel(text: str, integers: list[int], floats: list[float], *tensors: Tensor) -> Any:
        results = torch.ops.einsmith.call.default(list(tensors), text, integers, floats)
        return tuple(results) if outputs > 1 else results[0]

    name = f"call_{inputs}_to_{outputs}"
    tensors = ", ".join(f"Tensor tensor{n}" for n in range(inputs))
    results = ", ".join(["Tensor"] * outputs)
    _LIBRARY.define(
        f"{name}(str text, SymInt[] integers, float[] floats, {tensors}) -> ({results})"
    )
    _LIBRARY.impl(name, kernel, "CompositeImplicitAutograd")
    return getattr(torch.ops.einsmith, name).default
