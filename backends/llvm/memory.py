"""Loads and stores of vectors. A lane that is masked off touches nothing outside its buffer."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from llvmlite import ir

from einsmith.backends.llvm.code import I1, I32, I64, Code, Value, like, mangled, numbers, shaped
from einsmith.lowering.nests.vectors import WIDEST_STRIDE


@dataclass(frozen=True)
class Address:
    """Lane `n` is at `pointer + offset + n * stride`. With no stride, `offset` is a vector."""

    pointer: Value
    offset: Value
    stride: int | None
    lanes: int
    size: int
    """The bytes of an element."""

    def offsets(self, code: Code) -> Value:
        if not self.stride:
            return self.offset
        steps = numbers(I64, [n * self.stride for n in range(self.lanes)])
        return code.b.add(code.splat(self.offset, self.lanes), steps)

    def of_lane(self, code: Code, n: int) -> Value:
        if self.stride is None:
            return code.lane(self.offset, n)
        return code.b.add(self.offset, I64(n * self.stride))

    def span(self, code: Code, first: int, count: int) -> Value:
        """A pointer to `count` adjacent elements, which start `first` after lane 0."""
        start = code.b.gep(self.pointer, [code.b.add(self.offset, I64(first))])
        return code.b.bitcast(start, shaped(self.pointer.type.pointee, count).as_pointer())


def load(code: Code, at: Address, mask: Value | None) -> Value:
    """Masked lanes give zero."""
    b = code.b
    if at.stride and -1 <= at.stride <= WIDEST_STRIDE:
        return _load_span(code, at, at.stride, mask)
    if at.stride == 0:
        needed = None if mask is None else code.any(mask)
        offset = at.offset if needed is None else b.select(needed, at.offset, I64(0))
        value = b.load(b.gep(at.pointer, [offset]), align=at.size)
    else:
        # Every buffer has an element at offset 0, so masked lanes can load that one.
        offsets = [at.of_lane(code, n) for n in range(at.lanes)]
        if mask is not None:
            safe = code.select(mask, at.offsets(code), I64(0))
            offsets = [code.lane(safe, n) for n in range(at.lanes)]
        value = code.vector([b.load(b.gep(at.pointer, [x]), align=at.size) for x in offsets])
    return value if mask is None else code.select(mask, value, like(value, 0))


def _load_span(code: Code, at: Address, stride: int, mask: Value | None) -> Value:
    count = at.lanes * abs(stride)
    first = 1 - count if stride < 0 else 0
    order = [n * stride - first for n in range(at.lanes)]
    pointer = at.span(code, first, count)
    if mask is None and abs(stride) == 1:
        value = code.b.load(pointer, align=at.size)
    else:
        wanted = code.splat(I1(1) if mask is None else mask, at.lanes)
        if stride != 1:
            spread = [order.index(n) if n in order else at.lanes for n in range(count)]
            wanted = code.shuffle(wanted, like(wanted, 0), spread)
        type_ = pointer.type.pointee
        name = f"llvm.masked.load.{mangled(type_)}.p0"
        value = code.call(name, type_, pointer, I32(at.size), wanted, ir.Constant(type_, None))
    return value if stride == 1 else code.shuffle(value, value, order)


def store(
    code: Code,
    at: Address,
    value: Value,
    mask: Value | int | None,
    combine: Callable[[Value, Value], Value] | None,
) -> None:
    """An integer mask is a count of leading lanes. `combine` takes the old and the new value."""
    b = code.b
    value = code.splat(value, at.lanes)
    if isinstance(mask, int) and at.stride == 1:
        _store_leading(code, at, value, mask, combine)
    elif at.stride == 1:
        value = combine(load(code, at, mask), value) if combine else value
        pointer = at.span(code, 0, at.lanes)
        if mask is None:
            b.store(value, pointer, align=at.size)
        else:
            name = f"llvm.masked.store.{mangled(value.type)}.p0"
            code.call(name, ir.VoidType(), value, pointer, I32(at.size), mask)
    else:
        bin_ = code.variable(at.pointer.type.pointee)
        for n in range(mask if isinstance(mask, int) else at.lanes):
            pointer, new = b.gep(at.pointer, [at.of_lane(code, n)]), code.lane(value, n)
            if not isinstance(mask, int | None):
                pointer = b.select(code.lane(mask, n), pointer, bin_)
            b.store(combine(b.load(pointer), new) if combine else new, pointer)


def _store_leading(
    code: Code,
    at: Address,
    value: Value,
    count: int,
    combine: Callable[[Value, Value], Value] | None,
) -> None:
    """In pieces of powers of two: a masked store is slow on some processors."""
    done = 0
    while done < count:
        size = 1 << (count - done).bit_length() - 1
        piece, pointer = (
            code.shuffle(value, value, range(done, done + size)),
            at.span(code, done, size),
        )
        piece = combine(code.b.load(pointer, align=at.size), piece) if combine else piece
        code.b.store(piece, pointer, align=at.size)
        done += size
