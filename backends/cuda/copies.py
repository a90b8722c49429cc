"""Copies between arrays of which one at least is on a GPU."""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np

from einsmith.backends.cuda import arrays, backend
from einsmith.backends.cuda.arrays import DeviceArray
from einsmith.backends.cuda.launches import Executable
from einsmith.backends.state import STATE
from einsmith.dsl.diagnostics import Source, Span
from einsmith.frontend.ir import dtypes
from einsmith.frontend.ir import program as ir
from einsmith.frontend.ir.dtypes import I64, DType
from einsmith.frontend.ir.job import Job
from einsmith.frontend.ir.nodes import Param, Tensor


@functools.cache
def _copier(source: DType, target: DType, rank: int) -> Executable:
    shape = tuple(Param("size", I64, 1024, (2, 2**40)) for _ in range(rank))
    strides = tuple(Param("stride", I64, 1024**n, (-(2**40), 2**40)) for n in range(rank)[::-1])
    x, y = Tensor("x", source, shape), Tensor("y", target, shape)
    program = ir.Program((x,), (ir.copy(x, y, Span(Source("<copy>", ""), 0, 0)),), (y,))
    return backend.build(Job(program, (*shape, *strides), {x: strides}))


def row_major(array: DeviceArray, dtype: DType) -> DeviceArray:
    """`array`, or if that will not do, a row-major copy of type `dtype`."""
    if array.dtype == dtype.numpy and arrays.is_row_major(array):
        return array
    copy = arrays.empty(array._device, array.shape, dtype.numpy)
    if math.prod(array.shape):
        axes = [n for n, extent in enumerate(array.shape) if extent > 1]
        strides = [array.strides[n] // array.dtype.itemsize for n in axes]
        with STATE.lock:
            copier = _copier(dtypes.BY_NUMPY_NAME[array.dtype.name], dtype, len(axes))
        copier([*(array.shape[n] for n in axes), *strides])((array, copy))
    return copy


def assign(target: DeviceArray, source: Any, add: bool) -> None:
    """`source` is row-major. Unless it is a plain copy, this goes by way of the host."""
    device, (low, high) = target._device, arrays.reach(target)
    if not high:
        return
    with device.active():
        near = isinstance(source, DeviceArray) and source._device is device
        if near and arrays.is_row_major(target) and not add:
            device.copy(target._address, source._address, high)
        else:
            held = np.asarray(target)
            held[...] = held + np.asarray(source) if add else np.asarray(source)
            device.upload(target._address + low, arrays.host_bytes(held))
        if target._foreign:
            device.synchronize()
