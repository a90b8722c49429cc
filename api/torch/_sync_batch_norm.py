"""Batch normalisation over the batches of several processes."""

from __future__ import annotations

import functools
from importlib import resources
from typing import Any, cast

import torch
from torch import Tensor, distributed

from einsmith._module import Module, compile, std


@functools.cache
def _ops() -> Module:
    return compile(resources.files(__package__).joinpath("sync_batch_norm.ein").read_text("utf-8"))


class _SumOverProcesses(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, own: Tensor, group: Any) -> Tensor:
        context.group, total = group, own.clone(memory_format=torch.contiguous_format)
        distributed.all_reduce(total, group=group)
        return total

    @staticmethod
    def backward(context: Any, *seeds: Tensor) -> Any:
        return _SumOverProcesses.apply(*seeds, context.group), None  # type: ignore[no-untyped-call]


class SyncBatchNorm(torch.nn.BatchNorm1d):
    """PyTorch's batch norm for inputs `[N, C, *spatial]`, with statistics from all processes.

    Their batches may differ in size, and may be empty. Without a process group it runs alone.
    """

    __module__ = "einsmith.torch"

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        process_group: Any = None,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        super().__init__(num_features, eps, momentum, affine, track_running_stats, device, dtype)
        self.process_group = process_group
        self._ops = _ops()

    def forward(self, input: Tensor) -> Tensor:
        mean, variance = self.running_mean, self.running_var
        if not self.training and mean is not None:
            weight = torch.ones_like(mean) if self.weight is None else self.weight
            bias = torch.zeros_like(mean) if self.bias is None else self.bias
            y, *_ = std.batch_norm(
                input, weight, bias, mean, variance, eps=self.eps, training=False
            )
            return cast(Tensor, y)
        sums = self._ops.moments(input)
        if self.training and distributed.is_available() and distributed.is_initialized():
            sums = _SumOverProcesses.apply(sums, self.process_group)  # type: ignore[no-untyped-call]
        y, *batch = self._ops.normalize(input, sums, self.weight, self.bias, eps=self.eps)
        if mean is not None and variance is not None and self.num_batches_tracked is not None:
            seen = self.num_batches_tracked.add_(1)
            share = 1 / float(seen) if self.momentum is None else self.momentum
            # An empty batch has no mean, and one of a single element has no variance.
            for least, running, new in zip((1, 2), (mean, variance), batch):
                moved = running.lerp(new.detach().to(running.dtype), share)
                running.copy_(torch.where(sums[0].detach() >= least, moved, running))
        return cast(Tensor, y)
