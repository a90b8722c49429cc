"""A thread's loads, stores and atomic changes. A wide access must be aligned, and has no mask."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import replace

from llvmlite import ir

from einsmith.backends.llvm.address import Address, Combine, gather
from einsmith.backends.llvm.code import I8, I32, I64, Code, Value, like, mangled, shaped, width


def _words(at: Address) -> int:
    """How many 32-bit words to pack the lanes into, or 0 to leave them as they are.

    NVVM moves at most four elements at once, and gives each a register of its own.
    """
    return at.lanes * at.size // 4 if at.size < 4 <= at.alignment else 0


def unpacked(code: Code, words: Sequence[Value], bits: int, lanes: int) -> Value:
    """The first `lanes` numbers of `bits` bits in `words`, from the lowest bits up."""
    places = (divmod(n * bits, 32) for n in range(lanes))
    parts = (code.b.lshr(words[word], I32(shift)) for word, shift in places)
    return code.vector([code.resized(part, bits, False) for part in parts])


def _load_wide(code: Code, at: Address, mask: Value | None = None) -> Value:
    b, pointer, count = code.b, at.span(code, 0, at.lanes), _words(at)
    at = replace(at, alignment=max(at.size, at.alignment))
    if count:
        pointer = b.bitcast(pointer, shaped(I32, count).as_pointer())
    if mask is None:
        value = b.load(pointer, align=at.alignment)
    else:
        before = b.block
        with b.if_then(mask):
            loaded, inside = b.load(pointer, align=at.alignment), b.block
        value = b.phi(loaded.type)
        value.add_incoming(like(loaded, 0), before)
        value.add_incoming(loaded, inside)
    if not count:
        return value
    return unpacked(code, [code.lane(value, n) for n in range(count)], 8 * at.size, at.lanes)


def _store_wide(code: Code, at: Address, value: Value) -> None:
    b, pointer = code.b, at.span(code, 0, at.lanes)
    if count := _words(at):
        words, per_word, bits = [I32(0)] * count, 4 // at.size, 8 * at.size
        for n in range(at.lanes):
            word, part = divmod(n, per_word)
            shifted = b.shl(code.resized(code.lane(value, n), 32, False), I32(part * bits))
            words[word] = b.or_(words[word], shifted)
        value = code.vector(words)
    b.store(value, b.bitcast(pointer, value.type.as_pointer()), align=at.alignment)


def load(code: Code, at: Address, mask: Value | None) -> Value:
    if (at.lanes > 1 and at.alignment <= at.size) or (mask is not None and width(mask) > 1):
        return gather(code, at, mask)
    return _load_wide(code, at, mask)


def store(
    code: Code, at: Address, value: Value, mask: Value | int | None, combine: Combine | None
) -> None:
    b, value = code.b, code.splat(value, at.lanes)
    if at.alignment > at.size and mask is None:
        _store_wide(code, at, combine(_load_wide(code, at), value) if combine else value)
        return
    for n in range(mask if isinstance(mask, int) else at.lanes):
        always = isinstance(mask, int | None)
        with contextlib.nullcontext() if always else b.if_then(code.lane(mask, n)):
            pointer, new = b.gep(at.pointer, [at.of_lane(code, n)]), code.lane(value, n)
            b.store(combine(b.load(pointer), new) if combine else new, pointer)


def add_atomically(code: Code, pointer: Value, value: Value) -> None:
    if isinstance(value.type, ir.IntType):
        code.b.atomic_rmw("add", pointer, value, "monotonic")
    else:
        code.call(f"gpu_add_{mangled(value.type)}", ir.VoidType(), pointer, value)


def change_atomically(
    code: Code, pointer: Value, size: int, change: Callable[[Value], Value]
) -> None:
    """Applies `change` by compare and swap. A short element is swapped within its aligned word."""
    b, word, bits = code.b, I64 if size == 8 else I32, ir.IntType(8 * size)
    byte = b.and_(b.ptrtoint(pointer, I64), I64(3 if size < 4 else 0))
    start = b.gep(b.bitcast(pointer, I8.as_pointer()), [b.neg(byte)])
    place, shift = b.bitcast(start, word.as_pointer()), b.shl(b.trunc(byte, word), word(3))
    first, before = b.load(place), b.block
    attempt, done = b.append_basic_block(), b.append_basic_block()
    b.branch(attempt)
    b.position_at_end(attempt)
    seen = b.phi(word)
    seen.add_incoming(first, before)
    old = b.trunc(b.lshr(seen, shift), bits)
    new = b.bitcast(change(b.bitcast(old, pointer.type.pointee)), bits)
    wanted = b.xor(seen, b.shl(b.zext(b.xor(old, new), word), shift))
    swap = b.cmpxchg(place, seen, wanted, "monotonic")
    seen.add_incoming(b.extract_value(swap, 0), b.block)
    b.cbranch(b.extract_value(swap, 1), done, attempt)
    b.position_at_end(done)
