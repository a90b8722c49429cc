"""Drops the barriers between statements that share no written buffer."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

from einsmith.lowering.loop_ir import loops
from einsmith.lowering.loop_ir.loops import BARRIER, Block, For, If, Statement


def needed_barriers(body: Iterable[Statement], repeats: bool = True) -> Block:
    """A barrier at the very end stays if the body `repeats`."""
    runs: list[Block] = [[]]
    for s in body:
        if s is BARRIER:
            runs += [[]] if runs[-1] else []
        elif isinstance(s, For | If) and BARRIER in loops.statements(s.body):
            runs[-1].append(replace(s, body=tuple(needed_barriers(s.body))))
        else:
            runs[-1].append(s)
    done, pending = list(runs[0]), runs[0]
    for run in runs[1:]:
        if _conflict(pending, run) if run else repeats:
            done.append(BARRIER)
            pending = []
        done, pending = done + run, pending + run
    return done


def _conflict(first: Block, second: Block) -> bool:
    """All threads must learn of a failed assertion before any starts a loop that it refuses."""
    return (loops.asserts(first) and _loops_on_data(second)) or any(
        not loops.written(a).isdisjoint(loops.buffers(b))
        for a, b in ((first, second), (second, first))
    )


def _loops_on_data(body: Block) -> bool:
    return any(
        (isinstance(s, For) and s.index.extent.reads_memory)
        or any(e.reduces for e in s.expressions)
        for s in loops.statements(body)
    )
