"""Writes runtime routines, as one would in C, without needing a C compiler.

Every value is a 64-bit word, addresses included. A structure's layout is that of its ctypes class,
so Python and the routine share one definition of it:

    r = Routine(module, "rank_of", 1)
    (tensor,) = r.arguments
    r.give(tensor[DLTensor.rank])
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from llvmlite import ir

from einsmith.backends.llvm.code import I64, Code, Value

WORD_BYTES = 8


def _operator(name: str) -> Callable[[Word, Word | int], Word]:
    def method(self: Word, other: Word | int) -> Word:
        r = self.routine
        return Word(r, getattr(r.b, name)(self.value, r.word(other).value))

    return method


def _comparison(symbol: str) -> Callable[[Word, Word | int], Word]:
    def method(self: Word, other: Word | int) -> Word:
        r = self.routine
        return Word(r, r.b.zext(r.b.icmp_signed(symbol, self.value, r.word(other).value), I64))

    return method


class Word:
    """An integer or an address. A comparison gives 0 or 1.

    As an address it takes a subscript: the number of a word, or a field of a ctypes structure.
    """

    def __init__(self, routine: Routine, value: Value) -> None:
        self.routine, self.value = routine, value

    __add__, __sub__, __mul__ = map(_operator, ("add", "sub", "mul"))
    __and__, __or__, __rshift__ = map(_operator, ("and_", "or_", "lshr"))
    equals, differs, __lt__, __gt__, __ge__ = map(_comparison, ("==", "!=", "<", ">", ">="))

    def __getitem__(self, place: Any) -> Word:
        """A narrow field is extended with zeros."""
        r = self.routine
        return Word(r, r.resized(r.b.load(self.pointer(place)), 64, signed=False))

    def __setitem__(self, place: Any, word: Word | int) -> None:
        r, pointer = self.routine, self.pointer(place)
        r.b.store(r.resized(r.word(word).value, pointer.type.pointee.width, False), pointer)

    def pointer(self, place: Any) -> Value:
        """The LLVM pointer to a word or a field."""
        is_word = isinstance(place, Word | int)
        address = self + (place * WORD_BYTES if is_word else place.offset)
        bits = 8 * (WORD_BYTES if is_word else place.size)
        return self.routine.b.inttoptr(address.value, ir.IntType(bits).as_pointer())


class Routine(Code):
    """A function from words to a word. C may call it with pointers and 64-bit integers."""

    def __init__(self, module: Any, name: str, arity: int) -> None:
        super().__init__(ir.Function(module, ir.FunctionType(I64, [I64] * arity), name))
        self.arguments = [Word(self, argument) for argument in self.function.args]

    def word(self, value: Word | int) -> Word:
        return value if isinstance(value, Word) else Word(self, I64(value))

    def local(self, size: Word | int = WORD_BYTES) -> Word:
        """The address of that many bytes on the stack."""
        if isinstance(size, int):
            memory = self.variable(I64, -(-size // WORD_BYTES))
        else:
            memory = self.b.alloca(I64, ((size >> 3) + 1).value)
        return Word(self, self.b.ptrtoint(memory, I64))

    def symbol(self, name: str) -> Word:
        """The address of a function or a variable."""
        module = self.function.module
        found = module.globals.get(name) or ir.GlobalVariable(module, I64, name)
        return Word(self, self.b.ptrtoint(found, I64))

    def invoke(self, function: Word | str, *arguments: Word | int, bits: int = 64) -> Word:
        """Calls a function by its name or address. `bits` is the width of its signed result."""
        values, result = [self.word(argument).value for argument in arguments], ir.IntType(bits)
        if isinstance(function, str):
            found = self.call(function, result, *values)
        else:
            signature = ir.FunctionType(result, [I64] * len(values))
            found = self.b.call(self.b.inttoptr(function.value, signature.as_pointer()), values)
        return Word(self, self.resized(found, 64, signed=True))

    def item(self, python_tuple: Word, n: Word | int) -> Word:
        return self.invoke("PyTuple_GetItem", python_tuple, n)

    @contextlib.contextmanager
    def items(self, python_tuple: Word) -> Iterator[Word]:
        with self.each(self.invoke("PyTuple_Size", python_tuple)) as n:
            yield self.item(python_tuple, n)

    def give(self, result: Word | int) -> None:
        self.b.ret(self.word(result).value)

    def give_if(self, condition: Word, result: Word | int) -> None:
        with self.when(condition):
            self.give(result)

    @contextlib.contextmanager
    def when(self, condition: Word) -> Iterator[None]:
        with self.b.if_then(self.b.icmp_signed("!=", condition.value, I64(0))):
            yield

    @contextlib.contextmanager
    def each(self, count: Word) -> Iterator[Word]:
        """A loop from 0 up to `count`."""
        with self.counting(I64(0), count.value) as (index, _):
            yield Word(self, index)
