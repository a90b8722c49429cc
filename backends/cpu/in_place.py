"""Compiles a flat element-wise program for one thread, so that an output may be one of its inputs.

Lowering assumes that arguments do not overlap, so the finished loops are checked. These may run in
place, with `b` as `x` and `a` as `y`. They could not if each output had a loop of its own:

    for step < n // 8 {
      value = b[lane8 + step * 8]
      value.1 = a[lane8 + step * 8]
      x[lane8 + step * 8] = value
      y[lane8 + step * 8] = value.1
    }
"""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace

from einsmith.backends import PASS_HOOKS
from einsmith.backends.cpu import backend
from einsmith.backends.cpu.executable import Executable
from einsmith.backends.cpu.host import host
from einsmith.frontend.ir.job import Job
from einsmith.frontend.ir.nodes import ONE, ZERO
from einsmith.lowering import pipeline
from einsmith.lowering.loop_ir import loops, traverse
from einsmith.lowering.loop_ir.loops import Assign, Buffer, For, Module, Prefetch, Store


def build(job: Job) -> tuple[Executable, bool]:
    """The kernel, and whether an output may be the very same elements as an input with an axis."""
    module = pipeline.lower(job, replace(host().target, threads=1), None, PASS_HOOKS)
    tensors = (*job.program.inputs, *job.program.outputs)
    vectors = {buffer for buffer, tensor in zip(module.arguments, tensors) if tensor.shape}
    safe = loads_before_storing(module, vectors)
    return backend.load(module, vectors if safe else ()), safe


def loads_before_storing(module: Module, buffers: Collection[Buffer]) -> bool:
    """Whether, at each offset of `buffers`, every load comes before every store.

    From the first loop that stores, one iteration must make all the accesses to an offset.
    """
    start, storing = ZERO, False
    for kernel in module.kernels:
        for loop in kernel.body:
            storing = storing or not traverse.written([loop]).isdisjoint(buffers)
            if not storing or not any(buffer in buffers for buffer in traverse.buffers([loop])):
                continue
            if not isinstance(loop, For) or kernel.task.extent is not ONE:
                return False
            offsets, stored = set(), False
            for statement in loop.body:
                if not isinstance(statement, Assign | Store | Prefetch):
                    return False
                read = {
                    e.offset for e in traverse.loads(*statement.expressions) if e.buffer in buffers
                }
                if read and stored:
                    return False
                offsets |= read
                if isinstance(statement, Store) and statement.buffer in buffers:
                    offsets.add(statement.offset)
                    stored = True
            # Each loop must go on from where the one before it ended.
            lane = loops.lane_of(next(iter(offsets))) or loops.Lane(1)
            if offsets != {start + loop.index * lane.width + lane.value}:
                return False
            start = start + loop.index.extent * lane.width
    return True
