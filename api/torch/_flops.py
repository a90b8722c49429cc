"""Lets `FlopCounterMode` count the contractions in an op."""

from __future__ import annotations

import gc
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils import flop_counter

from einsmith.backends.state import STATE
from einsmith.frontend.transforms.flops import contraction_flops
from einsmith.torch._call import read_call
from einsmith.torch._shapes import Traced


def _forward(tensors: Sequence[Tensor], *arguments: Any, **_: Any) -> Any:
    traced = Traced(read_call(*arguments[:3]), tensors)
    with STATE.compiling():
        return traced.value(contraction_flops(traced.program))


def _backward(tensors: Sequence[Tensor], *arguments: Any, **_: Any) -> Any:
    call = read_call(*arguments[:3])
    traced = Traced(call, tensors[: len(call.names)])
    backward = traced.training(tuple(call.names[n] for n in arguments[3])).passes.backward
    with STATE.compiling():
        return traced.value(contraction_flops(backward))


def register() -> None:
    ops = torch.ops.einsmith
    flop_counter.register_flop_formula([ops.call, ops.forward], get_raw=True)(_forward)
    flop_counter.register_flop_formula(ops.backward, get_raw=True)(_backward)
    # A counter copies the formulas when it is made, which may be before the first call of any op.
    counter = flop_counter.FlopCounterMode
    for made in (thing for thing in gc.get_referrers(counter) if type(thing) is counter):
        for op in (ops.call, ops.forward, ops.backward):
            made.flop_registry.setdefault(op, flop_counter.flop_registry[op])
