"""Tensors as the arrays that kernels take, without copies."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from einsmith import _bridges
from einsmith._dispatch.plan import Kernel, Plan
from einsmith.backends.cuda.arrays import AnyArray, DeviceArray
from einsmith.dsl.diagnostics import ShapeError
from einsmith.frontend import dtypes
from einsmith.frontend.semantics import Array


def owns(value: Any) -> bool:
    return isinstance(value, Tensor)


def numpy_type(tensor: Tensor) -> np.dtype[Any]:
    name = str(tensor.dtype).removeprefix("torch.")
    if name not in dtypes.BY_NUMPY_NAME or tensor.layout is not torch.strided or tensor.is_nested:
        note = f"ops take dense tensors of {', '.join(dtypes.BY_NAME)}"
        raise ShapeError(f"this tensor is {tensor.dtype}, {tensor.layout}", note=note)
    return dtypes.BY_NUMPY_NAME[name].numpy


def torch_type(dtype: np.dtype[Any]) -> torch.dtype:
    found: torch.dtype = getattr(torch, dtype.name)
    return found


def stand_in(value: Any) -> Array:
    return _bridges.unread([n if isinstance(n, int) else 2 for n in value.shape], numpy_type(value))


def view(value: Any) -> AnyArray:
    dtype, tensor = numpy_type(value), value.detach().resolve_neg()
    if tensor.is_cpu:
        return np.from_dlpack(tensor.view(torch.int16) if dtype.itemsize == 2 else tensor).view(
            dtype
        )
    if not tensor.is_cuda:
        raise ShapeError(f"this tensor is on `{tensor.device}`, and ops run on `cpu` or `cuda`")
    from einsmith.backends.cuda import driver

    # Kernels run on the default stream, which no other stream of PyTorch's waits for.
    stream = torch.cuda.current_stream(tensor.device)
    if foreign := stream != torch.cuda.default_stream(tensor.device):
        stream.synchronize()
    strides = tuple(n * dtype.itemsize for n in tensor.stride())
    device = driver.device(tensor.device.index)
    return DeviceArray(
        tuple(tensor.shape), dtype, strides, device, tensor.data_ptr(), tensor, foreign
    )


def adopt(array: AnyArray) -> Any:
    if isinstance(array, np.ndarray) and array.dtype.itemsize == 2:
        return torch.from_numpy(array.view(np.int16)).view(torch_type(array.dtype))
    return torch.utils.dlpack.from_dlpack(array)


def run(plan: Plan, kernel: Kernel, arrays: Sequence[AnyArray]) -> list[Tensor]:
    """The outputs come from PyTorch's allocator."""
    device = "cpu" if plan.device is None else f"cuda:{plan.device.ordinal}"
    outputs = [torch.empty(s, dtype=torch_type(t), device=device) for s, t in kernel.outputs]
    kernel.launch((*arrays, *map(view, outputs)))
    return outputs
