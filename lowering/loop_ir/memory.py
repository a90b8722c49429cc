"""Buffer assignment: place the temporaries of some kernels in one allocation, to make a module.

A temporary is live from the first kernel that uses it to the last. Temporaries that are never live
together may share a slot, which is as large as the largest of them:

    kernel 0 writes a                  a at offset 0
    kernel 1 reads a, writes b    ->   b after a
    kernel 2 reads b, writes c         c at offset 0

Private buffers live for one kernel, so those of each kernel start again at offset 0 of the private
part. Sizes and offsets may depend on parameters, and all are multiples of `ALIGNMENT`.

The kernels after one that measures a size become a module of their own, which allocates once that
size is known.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence

from einsmith.frontend.ir import algebra, build, rewrite
from einsmith.frontend.ir.nodes import ZERO, Expr, Param
from einsmith.lowering.loop_ir import traverse
from einsmith.lowering.loop_ir.loops import Buffer, Kernel, Module

ALIGNMENT = 64
"""The bytes of a cache line, and of the widest vector."""


def assign_buffers(
    parameters: Iterable[Param], arguments: Sequence[Buffer], kernels: Sequence[Kernel]
) -> Module:
    parameters, rest = tuple(parameters), None
    end = next((n + 1 for n, kernel in enumerate(kernels) if kernel.measures), len(kernels))
    kernels, later = kernels[:end], kernels[end:]
    # The next round of a loop on the host may read what any of its kernels has written.
    rounds = itertools.groupby(kernels, lambda kernel: kernel.loop or kernel)
    used = [traverse.buffers(s for kernel in group for s in kernel.body) for _, group in rounds]
    if later and (measured := kernels[-1].measures):
        known = {*arguments, *(buffer for buffers in used for buffer in buffers)}
        handed = [b for b in traverse.buffers(s for k in later for s in k.body) if b in known]
        rest = assign_buffers((*parameters, measured[0]), handed, later)
        used.append(handed)
    placed = {*arguments, *(b for k in kernels for b in (*k.private, *k.on_chip, *k.in_registers))}
    slots = _slots([[b for b in buffers if b not in placed] for buffers in used])
    offsets: dict[Buffer, Expr] = {}
    shared = _place(slots, offsets)
    private: Expr = ZERO
    for kernel in kernels:
        private = build.maximum(private, _place([[b] for b in kernel.private], offsets))
    return Module(parameters, tuple(arguments), tuple(kernels), offsets, shared, private, rest)


def _slots(used: Sequence[Sequence[Buffer]]) -> list[list[Buffer]]:
    """Groups the temporaries that each kernel uses. Each takes the free slot nearest in size."""
    last_use = {buffer: n for n, buffers in enumerate(used) for buffer in buffers}
    slots: list[list[Buffer]] = []
    sizes: dict[int, int] = {}
    placed: set[Buffer] = set()
    for n, buffers in enumerate(used):
        for buffer in (b for b in buffers if b not in placed):
            placed.add(buffer)
            free = (k for k, slot in enumerate(slots) if last_use[slot[-1]] < n)
            wanted = rewrite.hint(_slot_bytes([buffer]))
            k = min(free, key=lambda k: abs(sizes[k] - wanted), default=len(slots))
            if k == len(slots):
                slots.append([])
            slots[k].append(buffer)
            sizes[k] = max(wanted, sizes.get(k, 0))
    return slots


def _slot_bytes(slot: Iterable[Buffer]) -> Expr:
    """One line more than is needed, so that equal powers of two start in different cache sets."""
    room: Expr = ZERO
    for buffer in slot:
        lines = algebra.ceildiv(buffer.size * buffer.dtype.size, ALIGNMENT)
        room = build.maximum(room, (lines + 1) * ALIGNMENT)
    return room


def _place(slots: Iterable[list[Buffer]], offsets: dict[Buffer, Expr]) -> Expr:
    """Adds the offsets of `slots`, laid end to end, to `offsets`, and gives their total size."""
    end: Expr = ZERO
    for slot in slots:
        offsets |= dict.fromkeys(slot, end)
        end = end + _slot_bytes(slot)
    return end
