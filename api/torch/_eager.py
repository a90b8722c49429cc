"""Ops in autograd. The backward pass uses what the forward one saved."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from einsmith._definition import cotangent_names
from einsmith._dispatch.plan import Names, Plan
from einsmith.backends.cuda.arrays import AnyArray
from einsmith.torch._tensors import owns, run, view

if TYPE_CHECKING:
    from einsmith._op import Op


@dataclass(frozen=True)
class _Call:
    op: Op
    plan: Plan
    names: Names
    """Of the arguments that are tensors."""
    others: Mapping[str, Any]
    constants: Mapping[str, AnyArray]
    """The inputs among the others."""


def call(op: Op, inputs: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
    plan, arrays = op._plan(
        tuple(view(x) if owns(x) else x for x in inputs),
        {name: view(x) if owns(x) else x for name, x in keywords.items()},
    )
    given = dict(zip(op._definition.inputs(plan.floats), inputs), **keywords)
    tensors = {name: x for name, x in given.items() if owns(x) and name in plan.variant.tensors}
    if not (torch.is_grad_enabled() and any(t.requires_grad for t in tensors.values())):
        return plan.result(run(plan, plan.call, arrays))
    others = {name: value for name, value in given.items() if name not in tensors}
    constants = {name: a for name, a in zip(plan.variant.tensors, arrays) if name not in tensors}
    own = _Call(op, plan, tuple(tensors), others, constants)
    return plan.result(_Function.apply(own, arrays, *tensors.values()))  # type: ignore[no-untyped-call]


class _Function(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, call: _Call, arrays: Sequence[AnyArray], *tensors: Tensor) -> Any:
        plan = call.plan
        wrt = tuple(
            name for name, needed in zip(call.names, context.needs_input_grad[2:]) if needed
        )
        kernel = plan.forward(wrt)
        outputs = run(plan, kernel, arrays)
        context.call, context.wrt = call, wrt
        context.layouts = [tensor.stride() for tensor in tensors]
        # An output that is not saved may be changed in place, as by `relu_`.
        context.save_for_backward(
            *tensors, *(y for y, kept in zip(outputs, kernel.compiled.kept) if kept)
        )
        context.set_materialize_grads(False)
        return tuple(outputs[: len(plan.output_names)])

    @staticmethod
    def backward(context: Any, *seeds: Tensor | None) -> Any:
        call, wrt, saved = context.call, context.wrt, context.saved_tensors
        tensors = dict(zip(call.names, saved))
        seeds = tuple(s if t.is_float else None for s, t in zip(seeds, call.plan.output_types))
        # Hooks that move saved tensors may hand them back in another layout.
        moved = [tensor.stride() for tensor in tensors.values()] != context.layouts
        if torch.is_grad_enabled() or moved:
            op = call.op.grad(wrt)
            names = cotangent_names(call.op._definition, call.plan.floats)
            found = op(**tensors, **call.others, **dict(zip(names, seeds)))
            gradients = found if len(wrt) > 1 else [found]
        else:
            gradients = _first_order(call, wrt, tensors, saved[len(tensors) :], seeds)
        return None, None, *map(dict(zip(wrt, gradients)).get, call.names)


def _first_order(
    call: _Call,
    wrt: Names,
    tensors: Mapping[str, Tensor],
    saved: Sequence[Tensor],
    seeds: Sequence[Tensor | None],
) -> list[Tensor]:
    plan, left = call.plan, iter(saved)
    given = [seed is not None for seed, t in zip(seeds, plan.output_types) if t.is_float]
    inputs = [
        plan.readable(name, view(tensors[name])) if name in tensors else call.constants[name]
        for name in plan.variant.tensors
    ]
    outputs = [
        view(next(left).contiguous()) if kept else inputs[0]
        for kept in plan.forward(wrt).compiled.kept
    ]
    cotangents = [view(seed.contiguous()) for seed in seeds if seed is not None]
    return run(
        plan, plan.backward(wrt, wrt, given, [False] * len(wrt)), [*inputs, *outputs, *cotangents]
    )
