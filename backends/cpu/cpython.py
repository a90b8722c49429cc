"""Makes generated code a built-in function of Python. One from ctypes costs a microsecond more."""

from __future__ import annotations

import ctypes
from collections.abc import Iterable
from typing import Any

from llvmlite import binding

ONE_ARGUMENT, VECTOR_OF_ARGUMENTS = 0x8, 0x80
"""`METH_O`, for `f(self, argument)`, and `METH_FASTCALL`, for `f(self, arguments, count)`."""


def link(names: Iterable[str]) -> None:
    """Makes functions of CPython's C API known to code that is loaded later."""
    for name in names:
        binding.add_symbol(name, ctypes.cast(ctypes.pythonapi[name], ctypes.c_void_p).value)


class Builtin(ctypes.Structure):
    """CPython's `PyMethodDef`. It is never freed, as its functions do not own it."""

    _fields_ = (
        ("name", ctypes.c_char_p),
        ("function", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_char_p),
    )

    def __init__(self, name: bytes, function: int, flags: int) -> None:
        super().__init__(name, function, flags, None)
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))

    def bound(self, own: object) -> Any:
        """The function, with `own` as its `self`."""
        return _new_function(ctypes.addressof(self), own, None)


_new_function = ctypes.PYFUNCTYPE(
    ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p
)(("PyCFunction_NewEx", ctypes.pythonapi))
