"""Places the temporaries of a kernel in one allocation."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from einsmith.frontend import algebra, build, rewrite
from einsmith.frontend.nodes import ZERO, Expr, Param
from einsmith.lowering import loops
from einsmith.lowering.loops import Buffer, Kernel, Step

ALIGNMENT = 64


def assign_buffers(
    parameters: Iterable[Param], arguments: Sequence[Buffer], steps: Sequence[Step]
) -> Kernel:
    """Temporaries that no step needs together share a slot."""
    placed = {*arguments, *(b for step in steps for b in (*step.private, *step.on_chip))}
    used = [[b for b in loops.buffers(step.body) if b not in placed] for step in steps]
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
    for step in steps:
        private = build.maximum(private, _place([[b] for b in step.private], offsets))
    return Kernel(tuple(parameters), tuple(arguments), tuple(steps), offsets, shared, private)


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
