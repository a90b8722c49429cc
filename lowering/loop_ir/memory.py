"""Places the temporaries of a module in one allocation."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from einsmith.frontend.ir import algebra, build, rewrite
from einsmith.frontend.ir.nodes import ZERO, Expr, Param
from einsmith.lowering.loop_ir import loops
from einsmith.lowering.loop_ir.loops import Buffer, Kernel, Module

ALIGNMENT = 64


def assign_buffers(
    parameters: Iterable[Param], arguments: Sequence[Buffer], kernels: Sequence[Kernel]
) -> Module:
    """Temporaries that no kernel needs together share a slot."""
    placed = {*arguments, *(b for kernel in kernels for b in (*kernel.private, *kernel.on_chip))}
    used = [[b for b in loops.buffers(kernel.body) if b not in placed] for kernel in kernels]
    last_use = {buffer: n for n, buffers in enumerate(used) for buffer in buffers}
    slots: list[list[Buffer]] = []
    sizes: dict[int, int] = {}
    for n, buffers in enumerate(used):
        for buffer in (b for b in buffers if b not in placed):
            placed.add(buffer)
            free = (k for k, slot in enumerate(slots) if last_use[slot[-1]] < n)
            wanted = rewrite.hint(_room([buffer]))
            k = min(free, key=lambda k: abs(sizes[k] - wanted), default=len(slots))
            if k == len(slots):
                slots.append([])
            slots[k].append(buffer)
            sizes[k] = max(wanted, sizes.get(k, 0))
    offsets: dict[Buffer, Expr] = {}
    shared = _place(slots, offsets)
    private: Expr = ZERO
    for kernel in kernels:
        private = build.maximum(private, _place([[b] for b in kernel.private], offsets))
    return Module(tuple(parameters), tuple(arguments), tuple(kernels), offsets, shared, private)


def _room(slot: Iterable[Buffer]) -> Expr:
    """One line more than it takes, so that equal powers of two start in different cache sets."""
    room: Expr = ZERO
    for buffer in slot:
        lines = algebra.ceildiv(buffer.size * buffer.dtype.size, ALIGNMENT)
        room = build.maximum(room, (lines + 1) * ALIGNMENT)
    return room


def _place(slots: Iterable[list[Buffer]], offsets: dict[Buffer, Expr]) -> Expr:
    end: Expr = ZERO
    for slot in slots:
        offsets |= dict.fromkeys(slot, end)
        end = end + _room(slot)
    return end
