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
    used = [
        [b for b in loops.buffers(s.body) if b not in (*arguments, *s.private, *s.on_chip)]
        for s in steps
    ]
    last_use = {buffer: n for n, buffers in enumerate(used) for buffer in buffers}
    slots: list[list[Buffer]] = []
    for n, buffers in enumerate(used):
        for buffer in (b for b in buffers if not any(b in slot for slot in slots)):
            free = [slot for slot in slots if last_use[slot[-1]] < n]
            wanted = rewrite.hint(_room([buffer]))
            if free:
                min(free, key=lambda slot: abs(rewrite.hint(_room(slot)) - wanted)).append(buffer)
            else:
                slots.append([buffer])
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
