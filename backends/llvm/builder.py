"""llvmlite's builder, with the commonest instructions written straight to text.

llvmlite makes each instruction an object in a reference cycle, and prints it later. For a kernel
that took longer than all the rest of emitting it, and as long again in the cycle collector. The
instructions here can be operands of any other, but cannot be changed once they are written.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir

_I1 = ir.IntType(1)
_ORDERS = {"<": "lt", "<=": "le", ">": "gt", ">=": "ge", "==": "eq", "!=": "ne"}
_vectors: dict[tuple[str, int], Any] = {}


def vector_type(scalar: Any, lanes: int) -> Any:
    """Always the same object, since llvmlite prints each only once."""
    key = str(scalar), lanes
    if key not in _vectors:
        _vectors[key] = ir.VectorType(scalar, lanes)
    return _vectors[key]


class _Result(ir.Value):  # type: ignore[misc]
    callee: Any

    def __init__(self, type_: Any, reference: str) -> None:
        self.type, self._reference = type_, reference

    def get_reference(self) -> str:
        return self._reference


def _typed(value: Any) -> str:
    return f"{value.type} {value.get_reference()}"


def _pair(a: Any, b: Any) -> str:
    assert a.type is b.type or a.type == b.type, (a.type, b.type)
    return f"{a.type} {a.get_reference()}, {b.get_reference()}"


def _binary(opcode: str) -> Callable[..., Any]:
    def method(self: Builder, a: Any, b: Any, name: str = "", flags: Sequence[str] = ()) -> Any:
        return self._result(a.type, f"{' '.join([opcode, *flags])} {_pair(a, b)}")

    return method


def _cast(opcode: str) -> Callable[..., Any]:
    def method(self: Builder, value: Any, type_: Any, name: str = "") -> Any:
        if value.type == type_:
            return value
        return self._result(type_, f"{opcode} {_typed(value)} to {type_}")

    return method


def _comparison(opcode: str, prefix: str) -> Callable[..., Any]:
    @functools.cache
    def spelled(order: str) -> str:
        is_bare = order not in _ORDERS or (opcode == "icmp" and order in ("==", "!="))
        return f"{opcode} {'' if is_bare else prefix}{_ORDERS.get(order, order)}"

    def method(self: Builder, order: str, a: Any, b: Any) -> Any:
        type_ = vector_type(_I1, a.type.count) if isinstance(a.type, ir.VectorType) else _I1
        return self._result(type_, f"{spelled(order)} {_pair(a, b)}")

    return method


def _aligned(align: int | None) -> str:
    return "" if align is None else f", align {align}"


class Builder(ir.IRBuilder):  # type: ignore[misc]
    """A function may have only one, as it numbers its results. It ignores their names."""

    def __init__(self, block: Any) -> None:
        super().__init__(block)
        self._numbers = itertools.count()

    def _result(self, type_: Any, text: str) -> _Result:
        reference = f"%v{next(self._numbers)}"
        self._insert(f"{reference} = {text}")
        return _Result(type_, reference)

    add, sub, mul, shl, lshr, ashr = map(_binary, ("add", "sub", "mul", "shl", "lshr", "ashr"))
    and_, or_, xor = map(_binary, ("and", "or", "xor"))
    fadd, fsub, fmul, fdiv = map(_binary, ("fadd", "fsub", "fmul", "fdiv"))
    bitcast, trunc, sext, zext = map(_cast, ("bitcast", "trunc", "sext", "zext"))
    icmp_signed, icmp_unsigned = _comparison("icmp", "s"), _comparison("icmp", "u")
    fcmp_ordered, fcmp_unordered = _comparison("fcmp", "o"), _comparison("fcmp", "u")

    def select(self, condition: Any, a: Any, b: Any) -> Any:
        return self._result(a.type, f"select {_typed(condition)}, {_typed(a)}, {_typed(b)}")

    def gep(self, pointer: Any, indices: Sequence[Any]) -> Any:
        if len(indices) > 1:
            return super().gep(pointer, indices)
        operands = f"{pointer.type.pointee}, {_typed(pointer)}, {_typed(indices[0])}"
        return self._result(pointer.type, f"getelementptr {operands}")

    def load(self, pointer: Any, align: int | None = None) -> Any:
        type_ = pointer.type.pointee
        return self._result(type_, f"load {type_}, {_typed(pointer)}{_aligned(align)}")

    def store(self, value: Any, pointer: Any, align: int | None = None) -> None:
        assert value.type == pointer.type.pointee, (value.type, pointer.type)
        self._insert(f"store {_typed(value)}, {_typed(pointer)}{_aligned(align)}")

    def call(self, function: Any, arguments: Sequence[Any], *name: str) -> Any:
        if isinstance(function, ir.InlineAsm):
            return super().call(function, arguments, *name)
        signature = function.type.pointee
        assert [a.type for a in arguments] == [*signature.args], signature
        type_ = signature.return_type
        text = f"call {type_} {function.get_reference()}({', '.join(map(_typed, arguments))})"
        if isinstance(type_, ir.VoidType):
            self._insert(text)
            result = _Result(type_, "")
        else:
            result = self._result(type_, text)
        result.callee = function
        return result

    def extract_element(self, vector: Any, index: Any) -> Any:
        text = f"extractelement {_typed(vector)}, {_typed(index)}"
        return self._result(vector.type.element, text)

    def insert_element(self, vector: Any, value: Any, index: Any) -> Any:
        text = f"insertelement {_typed(vector)}, {_typed(value)}, {_typed(index)}"
        return self._result(vector.type, text)

    def shuffle_vector(self, a: Any, b: Any, order: Any) -> Any:
        text = f"shufflevector {_typed(a)}, {_typed(b)}, {_typed(order)}"
        return self._result(vector_type(a.type.element, order.type.count), text)
