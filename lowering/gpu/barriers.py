"""Barrier elimination: drop the barriers between statements that share no written buffer.

    a[thread] = x[thread]             a[thread] = x[thread]
    barrier()                         b[thread] = x[thread]
    b[thread] = x[thread]        ->   barrier()
    barrier()                         y[thread] = a[31 - thread]
    y[thread] = a[31 - thread]

It takes the body of a thread block that is correct as it is, with a barrier after every nest. A
barrier stays if something since the last one that stayed conflicts with what comes before the next.
Offsets are not compared, so any two accesses to one buffer conflict if either is a store. It does
not follow asynchronous copies, so a product places its own barriers.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

from einsmith.lowering.loop_ir import traverse
from einsmith.lowering.loop_ir.loops import BARRIER, Block, For, If, Statement


def eliminate_barriers(body: Iterable[Statement], repeats: bool = True) -> Block:
    """If `body` `repeats`, as a loop's does, a barrier at its end stays to guard the next run."""
    first, *others = _segments(body)
    result, unsynchronized = list(first), list(first)
    for segment in others:
        needed = _conflict(unsynchronized, segment) if segment else repeats
        if needed:
            result.append(BARRIER)
            unsynchronized = []
        result += segment
        unsynchronized += segment
    return result


def _segments(body: Iterable[Statement]) -> list[Block]:
    """The statements between barriers, with inner bodies done. Only the last can be empty."""
    segments: list[Block] = [[]]
    for s in body:
        if s is BARRIER:
            if segments[-1]:
                segments.append([])
        elif isinstance(s, For | If) and BARRIER in traverse.statements(s.body):
            segments[-1].append(replace(s, body=tuple(eliminate_barriers(s.body))))
        else:
            segments[-1].append(s)
    return segments


def _conflict(first: Block, second: Block) -> bool:
    # A range that an assertion refuses may be endless, so all threads must learn of it first.
    if traverse.asserts(first) and _loops_on_data(second):
        return True
    return _writes_to(first, second) or _writes_to(second, first)


def _writes_to(writer: Block, user: Block) -> bool:
    return not traverse.written(writer).isdisjoint(traverse.buffers(user))


def _loops_on_data(body: Block) -> bool:
    return any(
        (isinstance(s, For) and s.index.extent.reads_memory)
        or any(e.reduces for e in s.expressions)
        for s in traverse.statements(body)
    )
