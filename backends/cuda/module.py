"""A kernel as an NVVM module, with an entry point for each step.

An entry takes a pointer for each of its buffers, one to the record of a failure, and then the
parameters. Each is 64 bits wide. No symbol carries a user's name.
"""

from __future__ import annotations

import contextlib
from dataclasses import dataclass
from typing import Any

from llvmlite import ir

from einsmith.backends.cuda.expressions import GpuCode, GpuExpressions
from einsmith.backends.llvm.code import I8, I32, I64, memory_type
from einsmith.backends.llvm.failures import Sites
from einsmith.backends.llvm.statements import emit_block
from einsmith.frontend import algebra
from einsmith.frontend.nodes import ZERO, Param, Var
from einsmith.lowering import loops
from einsmith.lowering.loops import Buffer, Kernel, Step
from einsmith.lowering.target import Gpu

MOST_BLOCKS = 2**31 - 1
_BLOCKS_PER_PROCESSOR = 8
"""For a step whose blocks each need memory of their own off the chip."""

_RESIDENT_THREADS, _RESIDENT_BLOCKS = 512, 16
"""That leaves each thread 128 registers. Left to itself, ptxas spills to make room for more."""

TRIPLE = "nvptx64-nvidia-cuda"
LAYOUT = (
    "e-p:64:64:64-i1:8:8-i8:8:8-i16:16:16-i32:32:32-i64:64:64-i128:128:128-f32:32:32-f64:64:64"
    "-v16:16:16-v32:32:32-v64:64:64-v128:128:128-n16:32:64"
)


@dataclass(frozen=True)
class Entry:
    name: str
    step: Step
    buffers: list[Buffer]
    threads: int
    most_blocks: int
    """If there are more tasks, a block takes several."""


class KernelModule:
    def __init__(self, kernel: Kernel, gpu: Gpu) -> None:
        self.kernel, self.sites, self._gpu = kernel, Sites(), gpu
        self._module = module = ir.Module("einsmith")
        module.triple, module.data_layout = TRIPLE, LAYOUT
        module.add_named_metadata("nvvmir.version", [I32(2), I32(0)])
        self.entries = [self._entry(f"step{n}", step) for n, step in enumerate(kernel.steps)]
        self.text = str(module)

    def _entry(self, name: str, step: Step) -> Entry:
        assert step.thread is not None
        buffers = [buffer for buffer in loops.buffers(step.body) if buffer not in step.on_chip]
        most = _BLOCKS_PER_PROCESSOR * self._gpu.processors if step.private else MOST_BLOCKS
        entry = Entry(name, step, buffers, step.thread.extent.bounds[1], most)
        types = [memory_type(buffer.dtype).as_pointer() for buffer in buffers]
        types += [I64.as_pointer(), *[I64] * len(self.kernel.parameters)]
        function = ir.Function(self._module, ir.FunctionType(ir.VoidType(), types), name)
        most_resident = 1 if step.all_registers else _RESIDENT_BLOCKS
        resident = min(_RESIDENT_THREADS // entry.threads, most_resident)
        for key, value in (("kernel", 1), ("maxntidx", entry.threads), ("minctasm", resident)):
            self._module.add_named_metadata("nvvm.annotations", [function, key, I32(value)])
        self._body(function, entry, step.thread)
        return entry

    def _body(self, function: Any, entry: Entry, thread: Var) -> None:
        code, step = GpuCode(function), entry.step
        b, pointers = code.b, dict(zip(entry.buffers, function.args))
        # On a written buffer, `noalias` would let accesses move across barriers.
        for buffer in pointers.keys() - loops.written(step.body):
            pointers[buffer].add_attribute("noalias")
        failure, *words = function.args[len(pointers) :]
        emit = GpuExpressions(code, pointers, failure, self.sites, self._gpu)
        emit.bind(self.kernel.parameters, words)
        block = Param("block", thread.dtype, 0, (0, entry.most_blocks - 1))
        # The emulator measures the frame at `gpu_thread`, so no effect may come before it.
        for index, name in ((thread, "gpu_thread"), (block, "gpu_block")):
            emit.bound[index] = b.sext(code.call(name, I32), I64)
        for buffer, offset in step.on_chip.items():
            start = b.gep(code.call("gpu_shared", I8.as_pointer()), [I64(offset)])
            pointers[buffer] = b.bitcast(start, memory_type(buffer.dtype).as_pointer())
        for buffer in (buffer for buffer in step.private if buffer in pointers):
            own = emit(block * self.kernel.private_bytes // buffer.dtype.size)
            pointers[buffer] = b.gep(pointers[buffer], [own])
        with contextlib.ExitStack() as loop:
            task = emit(block)
            if step.task.extent.bounds[1] > entry.most_blocks:
                turns = algebra.ceildiv(step.task.extent - block, entry.most_blocks)
                turn, _ = loop.enter_context(emit.counting(ZERO, turns))
                task = b.add(task, b.mul(turn, I64(entry.most_blocks)))
            emit.bound[step.task] = task
            emit_block(emit, step.body)
        b.ret_void()
