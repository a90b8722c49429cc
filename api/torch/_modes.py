"""Tells whether a call may go straight to its kernel, without PyTorch's dispatcher.

It may unless something is watching: a tracer, a transform or a mode. PyTorch has no public test for
some of those, so this file alone uses private names. Nothing depends on them but speed. Where a
release lacks one, every call goes through the dispatcher, which is right in any state.
"""

from __future__ import annotations

import functools
from collections.abc import Callable

import torch
from torch import Tensor
from torch.autograd import forward_ad

Probe = Callable[[], object]

PLAIN_TYPES = (Tensor, torch.nn.Parameter)


def _private(owner: object, name: str) -> Probe:
    probe: Probe = getattr(owner, name, lambda: True)
    return probe


WATCHERS: tuple[tuple[Probe, object], ...] = (
    (functools.partial(torch.overrides.has_torch_function, (0,)), False),
    (_private(torch._C, "_is_tracing"), False),
    (_private(torch._C, "_len_torch_dispatch_stack"), 0),
    (_private(torch._C, "_are_functorch_transforms_active"), False),
    (functools.partial(vars(forward_ad).get, "_current_level"), -1),
)
"""Pairs of a test, and the object that it gives while nothing is watching."""

is_profiling = _private(torch.autograd, "_profiler_enabled")


def is_watched() -> bool:
    return any(probe() is not usual for probe, usual in WATCHERS)
