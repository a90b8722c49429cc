"""The `Matrix` statements as AMX's instructions, or as a model of those on a machine without them.

`emit` is the same for both, and decides every operand, down to the bytes of the configuration.
`_Model` follows the pseudocode in Intel's manual, and traps where the processor would fault, so
that tests on any machine check all but the instructions themselves.

The configuration belongs to the thread. PyTorch's kernels run on the same threads, and some of them
remember the one that they last loaded. So `acquire` saves it, and `release` puts it back.
"""

from __future__ import annotations

import struct
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol

from llvmlite import ir

from einsmith.backends.cpu import dots
from einsmith.backends.llvm.code import I8, I32, I64, Code, Value, numbers, shaped
from einsmith.backends.llvm.expressions import Expressions
from einsmith.frontend.ir import dtypes
from einsmith.frontend.ir.dtypes import DType
from einsmith.lowering.loop_ir.loops import MATRIX_ROWS, Matrix
from einsmith.lowering.target import DotProducts, Machine

_REGISTERS = 8
_ROW_BYTES = 4 * MATRIX_ROWS
_LAYOUT = struct.Struct("<BB14x8H16x8B8x")
"""The palette, the row at which to resume, and each register's bytes in a row and its rows."""
_CONFIGURATION = _LAYOUT.pack(1, 0, *[_ROW_BYTES] * _REGISTERS, *[MATRIX_ROWS] * _REGISTERS)
_BYTES = I8.as_pointer()
_MULTIPLY = {
    (dtypes.U8, dtypes.I8): "tdpbusd",
    (dtypes.I8, dtypes.U8): "tdpbsud",
    (dtypes.BF16, dtypes.BF16): "tdpbf16ps",
}


class Registers(Protocol):
    saved: Value
    """Room for the configuration that the thread had."""

    def run(self, instruction: str, *operands: Value) -> None:
        """The name and the operands are those of LLVM's intrinsic."""


def registers(code: Code, machine: Machine) -> Registers:
    return _Hardware(code) if machine.dot_products & DotProducts.AMX else _Model(code)


def emit(unit: Registers, statement: Matrix, value_of: Expressions) -> None:
    code, b = value_of.code, value_of.code.b
    numbered = [I8(n) for n in statement.registers]
    match statement.op:
        case "acquire":
            unit.run("sttilecfg", unit.saved)
            own = _bytes(code, _LAYOUT.size)
            _store(code, numbers(I8, list(_CONFIGURATION)), own)
            unit.run("ldtilecfg", own)
        case "release":
            # With no palette the thread was not using the registers, and Linux need not save them.
            with b.if_else(b.icmp_unsigned("==", b.load(unit.saved), I8(0))) as (idle, in_use):
                with idle:
                    unit.run("tilerelease")
                with in_use:
                    unit.run("ldtilecfg", unit.saved)
        case "zero":
            unit.run("tilezero", *numbered)
        case "multiply":
            lhs, rhs = statement.types
            unit.run(_MULTIPLY[lhs, rhs], *numbered)
        case _:
            assert statement.buffer
            start = b.gep(value_of.pointers[statement.buffer], [value_of(statement.offset)])
            stride = value_of(statement.stride * statement.buffer.dtype.size)
            name = {"load": "tileloadd64", "store": "tilestored64"}[statement.op]
            unit.run(name, *numbered, b.bitcast(start, _BYTES), stride)


def _bytes(code: Code, count: int) -> Value:
    return code.variable(I8, count)


def _store(code: Code, value: Value, pointer: Value) -> None:
    code.b.store(value, code.b.bitcast(pointer, value.type.as_pointer()), align=1)


def _load(code: Code, type_: Any, pointer: Value) -> Value:
    return code.b.load(code.b.bitcast(pointer, type_.as_pointer()), align=1)


class _Hardware:
    def __init__(self, code: Code) -> None:
        self._code, self.saved = code, _bytes(code, _LAYOUT.size)

    def run(self, instruction: str, *operands: Value) -> None:
        self._code.call(f"llvm.x86.{instruction}", ir.VoidType(), *operands)


class _Model:
    """The registers of palette 1, on the stack. Each kernel starts with them unconfigured."""

    _WIDTHS, _HEIGHTS = 16, 48
    """Where the configuration has `colsb` and `rows` of register 0."""
    _RESERVED = (*range(2, 16), *range(32, 48), *range(56, 64))
    _BLANK = numbers(I8, [0] * _LAYOUT.size)

    def __init__(self, code: Code) -> None:
        self._code, self.saved = code, _bytes(code, _LAYOUT.size)
        self._configuration = _bytes(code, _LAYOUT.size)
        self._data = _bytes(code, _REGISTERS * MATRIX_ROWS * _ROW_BYTES)
        with code.b.goto_entry_block():
            _store(code, self._BLANK, self._configuration)

    def run(self, instruction: str, *operands: Value) -> None:
        code, b = self._code, self._code.b
        types = {name: pair for pair, name in _MULTIPLY.items()}
        match instruction, operands:
            case "sttilecfg", (pointer,):
                _store(code, _load(code, self._BLANK.type, self._configuration), pointer)
            case "ldtilecfg", (pointer,):
                self._configure(_load(code, self._BLANK.type, pointer))
            case "tilerelease", ():
                self._configure(self._BLANK)
            case "tilezero", (register,):
                self._shape(register)
                self._clear(register)
            case "tileloadd64" | "tilestored64", (register, pointer, stride):
                rows, size = self._shape(register)
                if instruction == "tileloadd64":
                    self._clear(register)
                with self._count(rows) as (row, _):
                    ends = [self._row(register, row), b.gep(pointer, [b.mul(row, stride)])]
                    target, source = ends if instruction == "tileloadd64" else ends[::-1]
                    code.call("memcpy", _BYTES, target, source, size)
            case _:
                self._multiply(*operands, types=types[instruction])

    def _configure(self, given: Value) -> None:
        code, b = self._code, self._code.b
        _store(code, given, self._configuration)
        self._require("<=", self._field(0), I64(1))
        for place in self._RESERVED:
            self._require("==", self._field(place), I64(0))
        for register in map(I8, range(_REGISTERS)):
            rows, size = self._fields(register)
            self._require("<=", rows, I64(MATRIX_ROWS))
            self._require("<=", size, I64(_ROW_BYTES))
            self._require("==", *(b.icmp_unsigned("==", x, I64(0)) for x in (rows, size)))
            self._clear(register)

    def _multiply(self, *registers: Value, types: Sequence[DType]) -> None:
        code, b = self._code, self._code.b
        assert len({register.constant for register in registers}) == len(registers)
        total, lhs, rhs = registers
        (rows, size), (lhs_rows, lhs_size), (terms, rhs_size) = map(self._shape, registers)
        for first, second in ((rows, lhs_rows), (size, rhs_size), (lhs_size, b.mul(terms, I64(4)))):
            self._require("==", first, second)
        words = shaped(I32, MATRIX_ROWS)
        sums = shaped(ir.FloatType(), MATRIX_ROWS) if dtypes.BF16 in types else words
        with self._count(rows) as (m, _), self._count(terms) as (k, _):
            x = code.splat(
                _load(code, I32, b.gep(self._row(lhs, m), [b.mul(k, I64(4))])), MATRIX_ROWS
            )
            y, place = _load(code, words, self._row(rhs, k)), self._row(total, m)
            _store(code, dots.emulated(code, _load(code, sums, place), x, y, types), place)

    def _shape(self, register: Value) -> tuple[Value, Value]:
        """The rows and their bytes, of a register that must be configured."""
        rows, size = self._fields(register)
        self._require("==", self._field(0), I64(1))
        self._require("!=", rows, I64(0))
        self._require("==", self._code.b.urem(size, I64(4)), I64(0))
        return rows, size

    def _fields(self, register: Value) -> tuple[Value, Value]:
        n = register.constant
        assert 0 <= n < _REGISTERS
        return self._field(self._HEIGHTS + n), self._field(self._WIDTHS + 2 * n, bits=16)

    def _field(self, place: int, bits: int = 8) -> Value:
        b = self._code.b
        value = _load(self._code, ir.IntType(bits), b.gep(self._configuration, [I64(place)]))
        return b.zext(value, I64)

    def _row(self, register: Value, row: Value) -> Value:
        b = self._code.b
        number = b.add(row, I64(register.constant * MATRIX_ROWS))
        return b.gep(self._data, [b.mul(number, I64(_ROW_BYTES))])

    def _clear(self, register: Value) -> None:
        start = self._row(register, I64(0))
        self._code.call("memset", _BYTES, start, I32(0), I64(MATRIX_ROWS * _ROW_BYTES))

    def _count(self, stop: Value) -> AbstractContextManager[tuple[Value, Any]]:
        return self._code.counting(I64(0), stop)

    def _require(self, order: str, first: Value, second: Value) -> None:
        code = self._code
        with code.b.if_then(code.negated(code.b.icmp_unsigned(order, first, second)), likely=False):
            code.call("llvm.trap", ir.VoidType())
