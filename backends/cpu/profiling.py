"""Two ways to watch a CPU's kernels: a stopwatch around each, and counters in their loops.

The stopwatch is a `Caller`, so the code that it times is the code that an ordinary call runs.
"""

from __future__ import annotations

import ctypes
import functools
import time
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from llvmlite import ir

from einsmith.backends.cpu import backend, jit
from einsmith.backends.cpu.runtime import Caller, runtime
from einsmith.backends.llvm.routines import WORD_BYTES, Routine
from einsmith.backends.state import STATE
from einsmith.frontend.ir.dtypes import I64
from einsmith.frontend.ir.nodes import FALSE, ONE, Number, const
from einsmith.frontend.ir.semantics import Array
from einsmith.lowering.loop_ir import traverse
from einsmith.lowering.loop_ir.loops import Block, Buffer, Kernel, Module, Statement, Store

_ENTRY_WORDS = 5
"""The number of tasks, and the `timespec`s of the start and the end."""


class _Log(ctypes.Structure):
    """The `state` of a stopwatch's caller. `parallel` does the work, and entries go to `next`."""

    _fields_ = tuple((name, ctypes.c_void_p) for name in ("parallel", "clock", "next", "end"))


def _text() -> str:
    module = ir.Module("stopwatch")
    r = Routine(module, "timed_parallel", 5)
    caller, _, _, count, _ = r.arguments
    log = caller[Caller.state]
    entry = log[_Log.next]
    r.give_if(entry >= log[_Log.end], 0)
    entry[0], log[_Log.next] = count, entry + _ENTRY_WORDS * WORD_BYTES
    r.invoke(log[_Log.clock], time.CLOCK_MONOTONIC, entry + WORD_BYTES)
    r.invoke(log[_Log.parallel], *r.arguments)
    r.invoke(log[_Log.clock], time.CLOCK_MONOTONIC, entry + 3 * WORD_BYTES)
    r.give(0)
    return str(module)


@functools.cache
def _timed_parallel() -> int:
    with STATE.compiling():
        return jit.load_for_good(_text, "timed_parallel")[0]


class Lap(NamedTuple):
    tasks: int
    seconds: float


class Stopwatch:
    """Times the launches of modules that have so many `kernels` in all, on einsmith's threads."""

    def __init__(self, kernels: int) -> None:
        self._entries = np.zeros((kernels, _ENTRY_WORDS), np.int64)
        self._caller = Caller.from_buffer_copy(runtime().caller)
        clock = ctypes.cast(ctypes.CDLL(None).clock_gettime, ctypes.c_void_p)
        end = self._entries.ctypes.data + self._entries.nbytes
        self._log = _Log(self._caller.parallel, clock, None, end)
        self._caller.parallel, self._caller.state = _timed_parallel(), ctypes.addressof(self._log)

    def running(self) -> AbstractContextManager[None]:
        self._log.next = self._entries.ctypes.data
        return runtime().called_by(self._caller)

    def laps(self) -> list[Lap]:
        """One for each kernel that has run since `running`."""
        assert self._log.next == self._log.end
        entries = self._entries.tolist()
        return [Lap(tasks, s1 - s0 + (ns1 - ns0) / 1e9) for tasks, s0, ns0, s1, ns1 in entries]


def kernels_of(module: Module) -> list[Kernel]:
    """In the order in which they run."""
    return [kernel for part in module.chain() for kernel in part.kernels]


class Executed(NamedTuple):
    block: Sequence[Statement]
    times: int


def executed_blocks(
    module: Module, values: Sequence[Number], arrays: Sequence[Array], most_tasks: int
) -> list[list[Executed]]:
    """For each kernel, how often each of its blocks runs in a call with these arguments.

    Masks, ranges from data and early exits are all counted as they are, since this makes the call.
    """
    blocks: list[Sequence[Statement]] = []
    starts = []
    counters = Buffer("counters", I64, const(2**40))

    def counted(kernel: Kernel) -> Kernel:
        def block(body: Sequence[Statement]) -> Block:
            if not body:
                return []
            # Each task has a counter of its own, so none is shared between threads.
            place = kernel.task.value + len(blocks) * most_tasks
            blocks.append(body)
            inner = [traverse.map_blocks(statement, block) for statement in body]
            return [Store(counters, place, ONE, overwrite=FALSE), *inner]

        starts.append(len(blocks))
        return replace(kernel, body=tuple(block(kernel.body)))

    def chain(part: Module) -> Module:
        kernels = tuple(map(counted, part.kernels))
        rest = part.rest and chain(part.rest)
        return replace(part, arguments=(*part.arguments, counters), kernels=kernels, rest=rest)

    with STATE.compiling():
        executable = backend.load(chain(module))
    counts = np.zeros((len(blocks), most_tasks), np.int64)
    executable(values)((*arrays, counts))
    executed = list(map(Executed, blocks, counts.sum(1).tolist()))
    return [executed[start:end] for start, end in zip(starts, [*starts[1:], len(blocks)])]
