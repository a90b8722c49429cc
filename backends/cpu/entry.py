"""The C entry of a compiled op, which PyTorch and JAX share.

    int64_t einsmith_call(const Record *, const DLTensor *tensors, int64_t count,
                          Caller *, int64_t failure[3]);

The record says which kernel to run, and holds its guards: the type, shape and strides that each
tensor must have. A size-generic kernel has a record for each shape that it has met. The caller
supplies the threads and the memory for temporaries. The result is a status from `executable`.
"""

from __future__ import annotations

import ctypes
import functools
import math
from collections.abc import Sequence
from typing import Any

from llvmlite import binding, ir

from einsmith.backends.cpu import jit
from einsmith.backends.cpu.executable import WRONG_ARGUMENTS, Executable
from einsmith.backends.cpu.runtime import runtime
from einsmith.backends.dlpack import CPU, DLTensor, type_code
from einsmith.backends.llvm.routines import WORD_BYTES, Routine, Word
from einsmith.frontend.ir.dtypes import numpy_name
from einsmith.frontend.ir.nodes import Number
from einsmith.frontend.ir.semantics import Array

Place = tuple[int, int] | None
"""Where a kernel's argument is: the number of a tensor, and bytes into it. None if it is unread."""

TENSOR_BYTES = ctypes.sizeof(DLTensor)


class Record(ctypes.Structure):
    """It is valid, along with its kernel, for as long as this object lives."""

    _fields_ = (
        ("kernel", ctypes.c_char_p),
        ("tensor_count", ctypes.c_int64),
        ("tensors", ctypes.POINTER(DLTensor)),
        ("argument_count", ctypes.c_int64),
        ("places", ctypes.POINTER(ctypes.c_int64)),
    )

    def __init__(
        self,
        executable: Executable,
        values: Sequence[Number],
        tensors: Sequence[Array],
        places: Sequence[Place],
    ) -> None:
        """`tensors` are laid out as those of every call must be. Their elements are not read."""
        expected = (DLTensor * len(tensors))(*map(_expected, tensors))
        flat = _words([n for place in places for n in place or (-1, 0)])
        super().__init__(executable.record(values), len(tensors), expected, len(places), flat)
        self.executable = executable


def _words(numbers: Sequence[int]) -> Any:
    return (ctypes.c_int64 * len(numbers))(*numbers)


def _expected(array: Array) -> DLTensor:
    """Null strides here mean an empty tensor, whose strides and address do not matter."""
    strides = _words([n // array.itemsize for n in array.strides] + [0])
    code, bits = type_code(numpy_name(array.dtype)), 8 * array.itemsize
    layout = _words(array.shape), strides if math.prod(array.shape) else None
    return DLTensor(0, CPU, 0, array.ndim, code, bits, 1, *layout)


def address_of(tensor: Word) -> Word:
    return tensor[DLTensor.data] + tensor[DLTensor.offset]


def misalignment(tensor: Word) -> Word:
    return address_of(tensor) & (tensor[DLTensor.bits] >> 3) - 1


def _guard(r: Routine, given: Word, expected: Word) -> None:
    for field in (
        DLTensor.device_type,
        DLTensor.rank,
        DLTensor.code,
        DLTensor.bits,
        DLTensor.lanes,
    ):
        r.give_if(given[field].differs(expected[field]), WRONG_ARGUMENTS)
    rank, strides, filled = (
        given[DLTensor.rank],
        given[DLTensor.strides],
        expected[DLTensor.strides],
    )
    with r.when(filled):
        r.give_if(given[DLTensor.data].equals(0) | misalignment(given), WRONG_ARGUMENTS)
    row_major, stride = r.local(), r.local()
    row_major[0] = 1
    with r.each(rank) as n:
        axis = rank - 1 - n
        extent = given[DLTensor.shape][axis]
        r.give_if(extent.differs(expected[DLTensor.shape][axis]), WRONG_ARGUMENTS)
        with r.when(filled.differs(0) & (extent > 1)):
            stride[0] = row_major[0]
            with r.when(strides):
                stride[0] = strides[axis]
            r.give_if(stride[0].differs(filled[axis]), WRONG_ARGUMENTS)
        row_major[0] = row_major[0] * extent


def source() -> str:
    module = ir.Module("entry")
    r = Routine(module, "einsmith_call", 5)
    record, tensors, count, caller, failure = r.arguments
    r.give_if(count.differs(record[Record.tensor_count]), WRONG_ARGUMENTS)
    with r.each(count) as n:
        _guard(r, tensors + n * TENSOR_BYTES, record[Record.tensors] + n * TENSOR_BYTES)
    pointers = r.local(record[Record.argument_count] * WORD_BYTES)
    with r.each(record[Record.argument_count]) as n:
        tensor, offset = record[Record.places][n * 2], record[Record.places][n * 2 + 1]
        pointers[n] = 0
        with r.when(tensor >= 0):
            pointers[n] = address_of(tensors + tensor * TENSOR_BYTES) + offset
    r.give(r.invoke("einsmith_run", record[Record.kernel], pointers, caller, failure))
    return str(module)


@functools.cache
def link() -> int:
    """Makes `einsmith_call` known to code that is loaded later, and gives its address."""
    runtime()
    (address,) = jit.load_for_good(source, "einsmith_call")
    binding.add_symbol("einsmith_call", address)
    return address
