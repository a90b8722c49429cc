"""The routines that allocate the results of a call on tensors, and call the op's C entry.

It runs on PyTorch's threads or stream. The threads come through PyTorch's stable C interface, so
nothing here depends on how PyTorch was compiled.
"""

from __future__ import annotations

import ctypes
from typing import Any

from einsmith.backends.cpu import entry
from einsmith.backends.cpu.entry import TENSOR_BYTES, Record
from einsmith.backends.cpu.watch import STOPPED
from einsmith.backends.llvm.routines import WORD_BYTES, Routine, Word
from einsmith.torch._keys import python_object


def _launch_with_values(module: Any) -> None:
    """Like `launch`, with a copy of the record that has the first argument as its kernel."""
    r = Routine(module, "launch_with_values", 3)
    own, inputs, given = r.arguments
    record = r.local(ctypes.sizeof(Record))
    r.invoke("memcpy", record, r.invoke("PyLong_AsVoidPtr", r.item(own, 0)), ctypes.sizeof(Record))
    record[Record.kernel] = r.invoke("PyBytes_AsString", inputs[0])
    r.give(r.invoke("launch_record", own, inputs + WORD_BYTES, given - 1, record))


def _launch(module: Any) -> None:
    """The built-in that `_native.launcher` describes."""
    r = Routine(module, "launch_on_tensors", 3)
    record = r.invoke("PyLong_AsVoidPtr", r.item(r.arguments[0], 0))
    r.give(r.invoke("launch_record", *r.arguments, record))


def _launch_record(module: Any) -> None:
    r = Routine(module, "launch_record", 4)
    own, inputs, given, record = r.arguments
    stamp = r.invoke("PyLong_AsVoidPtr", r.item(own, 1))
    caller = r.invoke("PyLong_AsVoidPtr", r.item(own, 5))
    allocators, pack, finish = (r.item(own, n) for n in (2, 3, 4))
    wanted = r.invoke("PyTuple_Size", allocators)
    count, results = given + wanted, r.invoke("PyTuple_New", wanted)
    r.give_if(results.equals(0), 0)
    tensors, failure = r.local(count * TENSOR_BYTES), r.local(3 * WORD_BYTES)
    passed = r.local(3 * WORD_BYTES)

    def raise_if(condition: Word) -> None:
        with r.when(condition):
            r.invoke("Py_DecRef", results)
            r.give(0)

    def describe(value: Word, n: Word) -> None:
        raise_if(r.invoke("einsmith_describe_tensor", value, tensors + n * TENSOR_BYTES, bits=32))

    with r.each(wanted) as n:
        result = r.invoke("PyObject_CallNoArgs", r.item(allocators, n))
        raise_if(result.equals(0))
        r.invoke("PyTuple_SetItem", results, n, result, bits=32)
        describe(result, given + n)
    with r.each(given) as n:
        describe(inputs[n], n)
    thread = r.invoke("PyEval_SaveThread")
    status = r.invoke("einsmith_call", record, tensors, count, caller, failure)
    r.invoke("PyEval_RestoreThread", thread)
    # A signal's handler has raised the exception already.
    raise_if(status.equals(STOPPED))
    with r.when(status):
        for place, number in enumerate((status, failure, tensors)):
            passed[place] = r.invoke("PyLong_FromLongLong", number)
        finished = r.invoke("PyObject_Vectorcall", finish, passed, 3, 0)
        for place in range(3):
            r.invoke("Py_DecRef", passed[place])
        raise_if(finished.equals(0))
        r.invoke("Py_DecRef", finished)
    with r.when(stamp):
        entry.address_of(tensors + (count - 1) * TENSOR_BYTES)[0] = stamp
    r.give_if(pack.equals(python_object(r, "none")), results)
    passed[0] = results
    packed = r.invoke("PyObject_Vectorcall", pack, passed, 1, 0)
    r.invoke("Py_DecRef", results)
    r.give(packed)


def _threads(module: Any) -> None:
    """The `threads` and `team` of a `Caller`."""
    r = Routine(module, "torch_threads", 1)
    r.give_if(r.symbol("einsmith_forked")[0], 1)
    count = r.local()
    count[0] = 0
    r.invoke("torch_get_num_threads", count, bits=32)
    r.give(count[0])
    r = Routine(module, "torch_team", 4)
    _, size, member, job = r.arguments
    r.give(r.invoke("torch_parallel_for", 0, size, 1, member, job, bits=32))


def define(module: Any) -> None:
    _launch_record(module)
    _launch(module)
    _launch_with_values(module)
    _threads(module)
