"""Reads and makes DLPack capsules. NumPy does so only for the host, and not for `bf16`."""

from __future__ import annotations

import ctypes
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from einsmith.frontend import dtypes

CPU, CUDA, CUDA_MANAGED = 1, 2, 13
_CODES = {"int": 0, "uint": 1, "float": 2, "bfloat": 4, "bool": 6}


class Layout(NamedTuple):
    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    """In bytes. Empty if the array is row-major."""
    dtype: np.dtype[Any]


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_size_t),
        ("device", ctypes.c_int32 * 2),
        ("rank", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("offset", ctypes.c_uint64),
    )


def _tensor(capsule: Any) -> _Tensor:
    signature = ctypes.PYFUNCTYPE(ctypes.c_size_t, ctypes.py_object, ctypes.c_char_p)
    pointer = signature(("PyCapsule_GetPointer", ctypes.pythonapi))
    return _Tensor.from_address(pointer(capsule, b"dltensor"))


def _code(name: str) -> int:
    return _CODES[name.rstrip("0123456789")]


def layout(capsule: Any) -> Layout:
    """The capsule is not consumed, so the memory lives as long as it does."""
    tensor = _tensor(capsule)
    for name, dtype in dtypes.BY_NUMPY_NAME.items():
        if (_code(name), dtype.bits, 1) == (tensor.code, tensor.bits, tensor.lanes):
            steps = tensor.strides[: tensor.rank] if tensor.strides else ()
            shape = tuple(tensor.shape[: tensor.rank])
            strides = tuple(s * dtype.size for s in steps)
            return Layout(tensor.data + tensor.offset, shape, strides, dtype.numpy)
    raise TypeError(f"the element types are {', '.join(dtypes.BY_NAME)}")


def view(layout: Layout, owner: Any) -> Any:
    """A NumPy array of unsigned integers at that address, which keeps `owner` alive."""
    interface = {
        "version": 3,
        "data": (layout.address, False),
        "shape": layout.shape,
        "strides": layout.strides or None,
        "typestr": f"<u{layout.dtype.itemsize}",
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface, owner=owner))


def export(layout: Layout, device: tuple[int, int], owner: Any) -> Any:
    """NumPy makes the capsule, with a deleter that works on any thread. It never reads the data."""
    capsule = view(layout, owner).__dlpack__()
    tensor = _tensor(capsule)
    tensor.device, tensor.code = device, _code(layout.dtype.name)
    return capsule
