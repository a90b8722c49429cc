"""Loads the native code between a call on tensors and its kernel, and gives it to Python.

`Shortcuts` finds what to call for some arguments, with the routines of `_keys`. That is most often
a `launcher`, which runs a kernel with those of `_launches`.
"""

from __future__ import annotations

import ctypes
import functools
import os
import sys
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from llvmlite import binding, ir
from torch import Tensor

from einsmith._dispatch.dispatcher import MAX_PLANS
from einsmith._dispatch.floats import MAX_CASES, Floats
from einsmith.backends.cpu import cpython, entry, jit
from einsmith.backends.cpu.entry import Record
from einsmith.backends.cpu.runtime import runtime
from einsmith.backends.dlpack import ExchangeAPI, capsule_pointer
from einsmith.backends.llvm.routines import WORD_BYTES
from einsmith.backends.state import STATE
from einsmith.frontend.ir.nodes import Number
from einsmith.torch import _keys, _launches
from einsmith.torch._modes import Probe

Case = tuple[Callable[[Floats], bool], Callable[..., Any]]
"""A test of a call's floats, and a function that takes those that pass, and then the inputs."""

_C_API = """
    PyBytes_FromStringAndSize PyDict_GetItem PyDict_Next PyErr_Clear
    PyEval_RestoreThread PyEval_SaveThread PyFloat_AsDouble PyFloat_FromDouble PyBytes_AsString
    PyLong_AsLongLongAndOverflow PyLong_AsVoidPtr PyLong_FromLongLong PyObject_CallNoArgs
    PyObject_GetAttr PyObject_Size PyObject_Vectorcall PyObject_VectorcallMethod PySequence_GetItem
    PySet_Contains PyTuple_GetItem PyTuple_New PyTuple_SetItem PyTuple_Size
    PyUnicode_AsUTF8AndSize Py_DecRef Py_IncRef
"""


def source() -> str:
    module = ir.Module("torch")
    _keys.define(module)
    _launches.define(module)
    return str(module)


class _Native:
    def __init__(self) -> None:
        entry.link()
        cpython.link(_C_API.split())
        self.caller, self._forked = runtime().borrowing(0, 0), ctypes.c_int64(0)
        capsule = Tensor.__dlpack_c_exchange_api__
        exchange = ExchangeAPI.from_address(capsule_pointer(capsule, b"dlpack_exchange_api"))
        self.describe: int = exchange.describe
        # Symbols are also looked up in the libraries that this one needs.
        library = ctypes.CDLL(sys.modules["torch._C"].__file__)
        symbols = {f"einsmith_object_{name}": id(value) for name, value in _keys.OBJECTS.items()}
        for name in ("torch_parallel_for", "torch_get_num_threads"):
            symbols[name] = ctypes.cast(library[name], ctypes.c_void_p).value or 0
        symbols["einsmith_describe_tensor"] = exchange.describe
        symbols["einsmith_forked"] = ctypes.addressof(self._forked)
        for name, address in symbols.items():
            binding.add_symbol(name, address)
        names = "key_of_call", "dispatch", "launch_on_tensors", "launch_with_values"
        *addresses, self.caller.threads, self.caller.team = jit.load_for_good(
            source, *names, "torch_threads", "torch_team"
        )
        self.key, self.dispatch, self.launch, self.launch_with_values = (
            cpython.Builtin(name.encode(), address, cpython.VECTOR_OF_ARGUMENTS)
            for name, address in zip(names, addresses)
        )
        # OpenMP's threads do not survive a fork, and the child would wait for them for ever.
        os.register_at_fork(after_in_child=lambda: setattr(self._forked, "value", 1))


_load = functools.cache(_Native)


def native() -> _Native:
    with STATE.lock:
        return _load()


class Shortcuts:
    """What to call for each layout of arguments that has been seen.

    `run(inputs, keywords)` takes a tuple and a dict. It calls the function that was remembered for
    arguments like these, with the tensors and numbers among the inputs, or else gives None.
    """

    def __init__(
        self,
        attributes: Collection[str],
        watchers: Sequence[tuple[Probe, object]],
        settings: Sequence[Probe],
    ) -> None:
        """The keywords that are `attributes`, and the answers of `settings`, are part of the key.

        There is no key while one of the `watchers` gives an unusual answer.
        """
        self._table: dict[bytes, Callable[..., Any]] = {}
        self._varying: dict[bytes, Callable[..., Any]] = {}
        self._cases: dict[bytes, tuple[Case, ...]] = {}
        own = self._table, frozenset(attributes), tuple(watchers), tuple(settings), self._varying
        self.run: Callable[[tuple[Any, ...], Mapping[str, Any]], Any] = native().dispatch.bound(own)
        self.key: Callable[[tuple[Any, ...], Mapping[str, Any]], Any] = native().key.bound(own)

    def remember(
        self,
        key: bytes | None,
        target: Callable[..., Any],
        for_any_floats: Callable[[], Case] | None = None,
    ) -> None:
        """`for_any_floats` is called if an earlier key differed only in its floats."""
        if len(self._table) >= MAX_PLANS:
            for table in (self._table, self._varying, self._cases):
                table.clear()
        if key is None:
            return
        self._table[key] = target
        count = int.from_bytes(key[-WORD_BYTES:], sys.byteorder)
        if count and for_any_floats:
            rest = key[: -(count + 1) * WORD_BYTES]
            if (cases := self._cases.get(rest)) is None:
                self._cases[rest] = ()
            else:
                self._cases[rest] = cases = (for_any_floats(), *cases[: MAX_CASES - 1])
                self._varying[rest] = _first_allowed(cases)


def _first_allowed(cases: Sequence[Case]) -> Callable[..., Any]:
    def run(floats: Floats, *inputs: Any) -> Any:
        for allows, target in cases:
            if allows(floats):
                return target(floats, *inputs)
        return None

    return run


def launcher(
    record: Record,
    caller: ctypes.Structure,
    allocators: Sequence[Callable[[], Tensor]],
    stamp: int,
    pack: Callable[[tuple[Tensor, ...]], Any] | None,
    fill: Callable[[Floats], Sequence[Number]] | None = None,
) -> Callable[..., Any]:
    """A built-in function from the first tensors of `record` to a tuple of the others.

    It makes those with `allocators`, and passes the tuple through `pack` if there is one. A `stamp`
    other than zero becomes the first word of the last result. With `fill`, which gives the values
    of the kernel's parameters, the function takes a call's floats before the tensors.
    """
    own: tuple[Any, ...] = ctypes.addressof(record), stamp, tuple(allocators), pack
    own += record.finish, ctypes.addressof(caller), record, caller
    if fill is None:
        function: Callable[..., Any] = native().launch.bound(own)
        return function
    launch, packed = native().launch_with_values.bound(own), record.executable.record
    return lambda floats, *tensors: launch(packed(fill(floats)), *tensors)
