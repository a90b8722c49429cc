"""The routines that spell a call on tensors out as a key, and call what a table holds for it.

A key has the layouts of the tensors and the values of the attributes. Tensors are read through
DLPack's exchange API, so nothing here depends on how PyTorch was compiled.

The floats of the attributes come last in a key. If the table does not have it, `dispatch` tries the
part before them in a second table, whose functions take the floats as their first argument.
"""

from __future__ import annotations

import ctypes
import sys
from typing import Any

import numpy as np
import torch
from llvmlite import ir

from einsmith.backends.cpu import entry
from einsmith.backends.cpu.entry import TENSOR_BYTES
from einsmith.backends.dlpack import CUDA, DLTensor, type_code
from einsmith.backends.llvm.routines import WORD_BYTES, Routine, Word
from einsmith.torch._modes import PLAIN_TYPES

_KEY_WORDS = 1024
"""A call whose key would be longer has none."""
_WIDE_BYTES = 16
_TYPE_OF_OBJECT = object.__basicsize__ // WORD_BYTES - 1

OBJECTS: dict[str, Any] = {
    "tensor": PLAIN_TYPES[0],
    "parameter": PLAIN_TYPES[1],
    "size": torch.Size,
    "none": None,
    "requires_grad": sys.intern("requires_grad"),
    "is_neg": sys.intern("is_neg"),
    "is_conj": sys.intern("is_conj"),
    **{kind.__name__: kind for kind in (bool, int, float, str, tuple, list)},
    "float64": np.float64,
    "float32": np.float32,
}
"""The code knows the address of each as a symbol."""


def python_object(r: Routine, name: str) -> Word:
    return r.symbol(f"einsmith_object_{name}")


class _Key(ctypes.Structure):
    """A key while it is being written, and the arguments for whatever it leads to."""

    _fields_ = (
        ("length", ctypes.c_int64),
        ("count", ctypes.c_int64),
        ("float_count", ctypes.c_int64),
        ("words", ctypes.c_int64 * (2 * _KEY_WORDS + 1)),
        ("floats", ctypes.c_int64 * _KEY_WORDS),
        ("before_arguments", ctypes.c_void_p),
        ("arguments", ctypes.c_void_p * _KEY_WORDS),
    )


def _is_one_of(r: Routine, kind: Word, *names: str) -> Word:
    return sum((kind.equals(python_object(r, name)) for name in names), r.word(0))


def _append(key: Word, count: Any, items: Any, word: Word | int) -> None:
    (key + items.offset)[key[count]] = word
    key[count] = key[count] + 1


def _put(key: Word, word: Word | int) -> None:
    _append(key, _Key.length, _Key.words, word)


def _reserve(r: Routine, key: Word, words: Word | int) -> None:
    r.give_if(key[_Key.length] + words > _KEY_WORDS, 0)


def _singleton(r: Routine, result: Word) -> Word:
    """Drops the reference to a result of which only the identity matters, such as `True`."""
    with r.when(result.equals(0)):
        r.invoke("PyErr_Clear")
        r.give(0)
    r.invoke("Py_DecRef", result)
    return result


def _put_tensor(r: Routine, key: Word, value: Word) -> None:
    tensor, own = r.local(TENSOR_BYTES), r.local()
    with r.when(r.invoke("einsmith_describe_tensor", value, tensor, bits=32)):
        r.invoke("PyErr_Clear")
        r.give(0)
    rank = tensor[DLTensor.rank]
    _reserve(r, key, rank * 2 + 7)
    # These two words hold the device, the rank and the element type.
    _put(key, tensor[1])
    _put(key, tensor[2])
    with r.each(rank) as axis:
        _put(key, tensor[DLTensor.shape][axis])
        _put(key, tensor[DLTensor.strides][axis])
    _put(key, tensor[DLTensor.data].equals(0))
    # A GPU has kernels of their own for tensors that its wide accesses cannot read.
    narrow = (entry.address_of(tensor) & _WIDE_BYTES - 1).differs(0)
    _put(key, entry.misalignment(tensor) * 2 + (narrow & tensor[DLTensor.device_type].equals(CUDA)))
    own[0] = value
    _put(key, _singleton(r, r.invoke("PyObject_GetAttr", value, python_object(r, "requires_grad"))))
    negated = r.invoke("PyObject_VectorcallMethod", python_object(r, "is_neg"), own, 1, 0)
    _put(key, _singleton(r, negated))
    with r.when(tensor[DLTensor.code].equals(type_code("complex"))):
        conjugated = r.invoke("PyObject_VectorcallMethod", python_object(r, "is_conj"), own, 1, 0)
        _put(key, _singleton(r, conjugated))


def _encode(module: Any) -> None:
    """`encode(key, value, is_input)` adds a value to a key, and gives whether it could.

    Tensors become arguments. So do numbers that are inputs, whose values stay out of the key.
    """
    r = Routine(module, "encode", 3)
    key, value, is_input = r.arguments
    kind, word = value[_TYPE_OF_OBJECT], r.local()
    _reserve(r, key, 2)
    _put(key, kind)
    with r.when(_is_one_of(r, kind, "tensor", "parameter") & is_input):
        _put_tensor(r, key, value)
        _append(key, _Key.count, _Key.arguments, value)
        r.give(1)
    with r.when(_is_one_of(r, kind, "float", "float64", "float32") & is_input.equals(0)):
        real = r.call("PyFloat_AsDouble", ir.DoubleType(), value.value)
        _append(key, _Key.float_count, _Key.floats, Word(r, r.b.bitcast(real, value.value.type)))
        r.give(1)
    with r.when(_is_one_of(r, kind, "int", "float")):
        word[0] = 0
        with r.when(_is_one_of(r, kind, "int")):
            number = r.invoke("PyLong_AsLongLongAndOverflow", value, word)
            r.give_if(word[0], 0)
            word[0] = number
        with r.when(is_input):
            _append(key, _Key.count, _Key.arguments, value)
            r.give(1)
        _put(key, word[0])
        r.give(1)
    r.give_if(value.equals(python_object(r, "none")), 1)
    r.give_if(is_input, 0)
    with r.when(_is_one_of(r, kind, "bool")):
        _put(key, value)
        r.give(1)
    with r.when(_is_one_of(r, kind, "str")):
        text = r.invoke("PyUnicode_AsUTF8AndSize", value, word)
        with r.when(text.equals(0)):
            r.invoke("PyErr_Clear")
            r.give(0)
        words = (word[0] >> 3) + 1
        _reserve(r, key, words + 1)
        _put(key, word[0])
        start = key + _Key.words.offset + key[_Key.length] * WORD_BYTES
        start[words - 1] = 0
        r.invoke("memcpy", start, text, word[0])
        key[_Key.length] = key[_Key.length] + words
        r.give(1)
    r.give_if(_is_one_of(r, kind, "tuple", "list", "size").equals(0), 0)
    length = r.invoke("PyObject_Size", value)
    _put(key, length)
    with r.each(length) as n:
        item = r.invoke("PySequence_GetItem", value, n)
        fits = r.invoke("encode", key, item, 0)
        r.invoke("Py_DecRef", item)
        r.give_if(fits.equals(0), 0)
    r.give(1)


def _make_key(module: Any) -> None:
    """`make_key(self, arguments, key)` gives bytes, or null. `Shortcuts` makes its `self`."""
    r = Routine(module, "make_key", 3)
    own, arguments, key = r.arguments
    attributes, watchers, settings = (r.item(own, n) for n in (1, 2, 3))
    inputs, keywords = arguments[0], arguments[1]
    key[_Key.length] = key[_Key.count] = key[_Key.float_count] = 0
    with r.items(watchers) as watcher:
        answer = _singleton(r, r.invoke("PyObject_CallNoArgs", r.item(watcher, 0)))
        r.give_if(answer.differs(r.item(watcher, 1)), 0)
    with r.items(settings) as setting:
        _put(key, _singleton(r, r.invoke("PyObject_CallNoArgs", setting)))
    with r.items(inputs) as value:
        r.give_if(r.invoke("encode", key, value, 1).equals(0), 0)
    position, name, value = r.local(), r.local(), r.local()
    position[0] = 0
    with r.each(r.invoke("PyObject_Size", keywords)):
        r.invoke("PyDict_Next", keywords, position, name, value, bits=32)
        is_input = r.invoke("PySet_Contains", attributes, name[0], bits=32).equals(0)
        r.give_if(r.invoke("encode", key, name[0], 0).equals(0), 0)
        r.give_if(r.invoke("encode", key, value[0], is_input).equals(0), 0)
    with r.each(key[_Key.float_count]) as n:
        _put(key, (key + _Key.floats.offset)[n])
    _put(key, key[_Key.float_count])
    r.give(_as_bytes(r, key, key[_Key.length]))


def _as_bytes(r: Routine, key: Word, words: Word) -> Word:
    return r.invoke("PyBytes_FromStringAndSize", key + _Key.words.offset, words * WORD_BYTES)


def _give_none_if(r: Routine, condition: Word) -> None:
    with r.when(condition):
        r.invoke("Py_IncRef", python_object(r, "none"))
        r.give(python_object(r, "none"))


def _call_with_floats(r: Routine, table: Word, key: Word) -> None:
    count = key[_Key.float_count]
    _give_none_if(r, count.equals(0))
    rest = _as_bytes(r, key, key[_Key.length] - count - 1)
    r.give_if(rest.equals(0), 0)
    target = r.invoke("PyDict_GetItem", table, rest)
    r.invoke("Py_DecRef", rest)
    _give_none_if(r, target.equals(0))
    r.invoke("Py_IncRef", target)
    floats = key[_Key.before_arguments] = r.invoke("PyTuple_New", count)

    def raise_if_null(made: Word) -> None:
        with r.when(made.equals(0)):
            r.invoke("Py_DecRef", floats)
            r.invoke("Py_DecRef", target)
            r.give(0)

    raise_if_null(floats)
    with r.each(count) as n:
        real = r.b.bitcast((key + _Key.floats.offset)[n].value, ir.DoubleType())
        number = Word(r, r.call("PyFloat_FromDouble", count.value.type, real))
        raise_if_null(number)
        r.invoke("PyTuple_SetItem", floats, n, number, bits=32)
    values = key + _Key.before_arguments.offset
    found = r.invoke("PyObject_Vectorcall", target, values, key[_Key.count] + 1, 0)
    r.invoke("Py_DecRef", floats)
    r.invoke("Py_DecRef", target)
    r.give(found)


def _dispatch(module: Any, name: str, calls: bool) -> None:
    """A built-in that gives a call's key, or `calls` what the key leads to. Otherwise None."""
    r = Routine(module, name, 3)
    own, arguments, _ = r.arguments
    key = r.local(ctypes.sizeof(_Key))
    found = r.invoke("make_key", own, arguments, key)
    _give_none_if(r, found.equals(0))
    if calls:
        target = r.invoke("PyDict_GetItem", r.item(own, 0), found)
        r.invoke("Py_DecRef", found)
        with r.when(target.equals(0)):
            _call_with_floats(r, r.item(own, 4), key)
        # Another thread may empty the table during the call.
        r.invoke("Py_IncRef", target)
        values = key + _Key.arguments.offset
        found = r.invoke("PyObject_Vectorcall", target, values, key[_Key.count], 0)
        r.invoke("Py_DecRef", target)
    r.give(found)


def define(module: Any) -> None:
    _encode(module)
    _make_key(module)
    _dispatch(module, "key_of_call", calls=False)
    _dispatch(module, "dispatch", calls=True)
