"""Arrays in a GPU's memory."""

from __future__ import annotations

import ctypes
import functools
import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from einsmith.backends.cuda import dlpack
from einsmith.backends.cuda.device import LEGACY_STREAM, Device
from einsmith.backends.dlpack import CUDA, CUDA_MANAGED
from einsmith.frontend.ir import dtypes
from einsmith.frontend.ir.semantics import Array

Shape = tuple[int, ...]

# As DLPack and the CUDA array interface number streams.
_NO_STREAM, _PER_THREAD_STREAM = -1, 2


@functools.lru_cache(maxsize=1024)
def row_major(shape: Shape, itemsize: int) -> Shape:
    return tuple(itemsize * math.prod(shape[n + 1 :]) for n in range(len(shape)))


@dataclass(eq=False, repr=False)
class DeviceArray:
    """An array on a GPU. Other libraries take it by DLPack or `__cuda_array_interface__`.

    `numpy.asarray` copies it to the host.
    """

    __module__ = "einsmith"

    shape: Shape
    dtype: np.dtype[Any]
    strides: Shape
    """In bytes."""
    _device: Device
    _address: int
    _owner: Any
    _foreign: bool = False
    """Whether a stream that does not wait for ours may touch its memory."""
    _writeable: bool = True
    _pooled: bool = False

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise ValueError("an array on a GPU reaches the host only as a copy")
        low, high = reach(self)
        data = np.empty(high - low, np.uint8)
        if data.size:
            with self._device.active():
                self._device.download(data, self._address + low)
                self._device.mailbox.check()
        return np.asarray(np.ndarray(self.shape, self.dtype, data, -low, self.strides), dtype)

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        return {
            "version": 3,
            "shape": self.shape,
            "strides": self.strides,
            "typestr": self.dtype.str,
            "data": (self._address if math.prod(self.shape) else 0, not self._writeable),
            "stream": self._device.stream(),
        }

    def __dlpack_device__(self) -> tuple[int, int]:
        return CUDA, self._device.ordinal

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: Any = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        if copy or dl_device not in (None, self.__dlpack_device__()):
            raise BufferError("a DeviceArray is exported only in place")
        own = self._device.stream()
        # These two wait for the legacy stream of their own accord.
        follow = (None, _PER_THREAD_STREAM) if own == LEGACY_STREAM else ()
        if stream not in (_NO_STREAM, own, *follow):
            self._foreign = True
            self._wait()
        layout = dlpack.Layout(self._address, self.shape, self.strides, self.dtype)
        return dlpack.export(layout, self.__dlpack_device__(), self)

    def _wait(self) -> None:
        with self._device.active():
            self._device.synchronize()

    def __del__(self) -> None:
        # The pool would hand the memory to our stream while the other may still be using it.
        if self._foreign and self._pooled:
            self._wait()

    def __reduce__(self) -> tuple[Any, ...]:
        raise TypeError("a DeviceArray does not pickle; `numpy.asarray` copies it to the host")

    def __repr__(self) -> str:
        return f"<DeviceArray {self.dtype.name}{list(self.shape)} on cuda:{self._device.ordinal}>"


AnyArray = Array | DeviceArray


def reach(array: AnyArray) -> tuple[int, int]:
    """The bytes that an array spans, from its first element."""
    if 0 in array.shape:
        return 0, 0
    ends = [(n - 1) * stride for n, stride in zip(array.shape, array.strides)]
    return sum(min(0, end) for end in ends), sum(max(0, end) for end in ends) + array.dtype.itemsize


def is_row_major(array: AnyArray) -> bool:
    if isinstance(array, np.ndarray):
        return array.flags.c_contiguous
    axes = zip(array.shape, array.strides, row_major(array.shape, array.dtype.itemsize))
    return 0 in array.shape or all(n == 1 or stride == wanted for n, stride, wanted in axes)


def may_overlap(a: AnyArray, b: AnyArray) -> bool:
    if not isinstance(a, DeviceArray) or not isinstance(b, DeviceArray):
        return isinstance(a, np.ndarray) and isinstance(b, np.ndarray) and np.may_share_memory(a, b)
    (low, high), (start, end) = reach(a), reach(b)
    return low < b._address - a._address + end and b._address - a._address + start < high


def empty(device: Device, shape: Shape, dtype: np.dtype[Any]) -> DeviceArray:
    with device.active():
        memory = device.allocate(math.prod(shape) * dtype.itemsize)
    strides = row_major(shape, dtype.itemsize)
    return DeviceArray(shape, dtype, strides, device, int(memory), memory, _pooled=True)


def host_bytes(array: Array) -> Any:
    """The memory that an array spans, as a buffer. It does not keep the array alive."""
    low, high = reach(array)
    return (ctypes.c_char * (high - low)).from_address(array.ctypes.data + low)


def uploaded(device: Device, array: Array) -> DeviceArray:
    """A copy with the same strides."""
    low, high = reach(array)
    with device.active():
        memory = device.allocate(high - low)
        if high:
            device.upload(int(memory), host_bytes(array))
    start = int(memory) - low
    return DeviceArray(array.shape, array.dtype, array.strides, device, start, memory, _pooled=True)


def borrowed(value: Any) -> DeviceArray | None:
    """Another library's array, in place and ready for our stream, if it is on a GPU."""
    if isinstance(value, DeviceArray):
        return value
    kind, ordinal = value.__dlpack_device__() if hasattr(value, "__dlpack__") else (None, 0)
    if kind not in (CUDA, CUDA_MANAGED, None):
        return None
    if kind is None and not hasattr(value, "__cuda_array_interface__"):
        return None
    from einsmith.backends.cuda import driver

    if kind is not None:
        capsule = value.__dlpack__(stream=LEGACY_STREAM)
        address, shape, strides, dtype = dlpack.layout(capsule)
        strides = strides or row_major(shape, dtype.itemsize)
        return DeviceArray(shape, dtype, strides, driver.device(ordinal), address, capsule, True)
    interface = value.__cuda_array_interface__
    if interface.get("mask") is not None:
        raise ValueError("its mask would be lost")
    (address, read_only), dtype = interface["data"], np.dtype(interface["typestr"])
    shape = tuple(interface["shape"])
    strides = tuple(interface.get("strides") or row_major(shape, dtype.itemsize))
    if dtype.name not in dtypes.BY_NUMPY_NAME or not dtype.isnative:
        raise TypeError(f"the element types are {', '.join(dtypes.BY_NAME)}, not {dtype}")
    if any(n % dtype.itemsize for n in (address, *strides)):
        raise ValueError("its elements are not aligned")
    device = driver.device(driver.owner(address))
    foreign = interface.get("stream") != LEGACY_STREAM
    array = DeviceArray(shape, dtype, strides, device, address, value, foreign, not read_only)
    if foreign:
        array._wait()
    return array
