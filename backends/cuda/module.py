"""The loop IR as an NVVM module, with an entry point for each kernel.

An entry takes a pointer for each of its buffers, then one to the call's record of a failure, one to
the device's mailbox and the number that its sites start from there, then the parameters, and the
step if the host loops over it. Each is 64 bits wide. No symbol carries a user's name.
"""

from __future__ import annotations

import contextlib
from dataclasses import dataclass
from typing import Any

from llvmlite import ir

from einsmith.backends.cuda.expressions import GpuCode, GpuExpressions, Reports
from einsmith.backends.llvm.code import I8, I32, I64, memory_type
from einsmith.backends.llvm.failures import Sites
from einsmith.backends.llvm.statements import emit_block
from einsmith.frontend.ir import algebra
from einsmith.frontend.ir.nodes import ZERO, Param, Var
from einsmith.lowering.loop_ir import traverse
from einsmith.lowering.loop_ir.loops import Buffer, Kernel, Module
from einsmith.lowering.target import Gpu

MAX_BLOCKS = 2**31 - 1
_BLOCKS_PER_PROCESSOR = 8
"""The limit for a kernel with private buffers, which each block has in global memory."""

_RESIDENT_BLOCKS = 16
"""The most that every multiprocessor can hold."""

TRIPLE = "nvptx64-nvidia-cuda"
LAYOUT = (
    "e-p:64:64:64-i1:8:8-i8:8:8-i16:16:16-i32:32:32-i64:64:64-i128:128:128-f32:32:32-f64:64:64"
    "-v16:16:16-v32:32:32-v64:64:64-v128:128:128-n16:32:64"
)


@dataclass(frozen=True)
class Entry:
    """What a launch must know about a kernel's entry point."""

    name: str
    kernel: Kernel
    owner: Module
    """The module that has it, whose parameters it takes."""
    buffers: list[Buffer]
    """The buffers that it takes pointers to, in order."""
    threads: int
    max_blocks: int
    """If there are more tasks, a block takes several."""

    @property
    def parameters(self) -> tuple[Param, ...]:
        loop = self.kernel.loop
        return (*self.owner.parameters, loop.step) if loop else self.owner.parameters

    @property
    def argument_count(self) -> int:
        return len(self.buffers) + len(Reports._fields) + len(self.parameters)


class LlvmModule:
    """`text` is the LLVM IR, and `sites` are the checks that a recorded failure refers to."""

    def __init__(self, loop_module: Module, gpu: Gpu) -> None:
        self.loop_module, self.sites, self._gpu = loop_module, Sites(), gpu
        self._module = module = ir.Module("einsmith")
        module.triple, module.data_layout = TRIPLE, LAYOUT
        module.add_named_metadata("nvvmir.version", [I32(2), I32(0)])
        kernels = [(kernel, owner) for owner in loop_module.chain() for kernel in owner.kernels]
        self._asserts = any(traverse.asserts(kernel.body) for kernel, _ in kernels)
        self.entries = [self._entry(f"kernel{n}", *each) for n, each in enumerate(kernels)]
        self.text = str(module)

    def _entry(self, name: str, kernel: Kernel, owner: Module) -> Entry:
        assert kernel.thread is not None
        own = {*kernel.on_chip, *kernel.in_registers}
        buffers = [buffer for buffer in traverse.buffers(kernel.body) if buffer not in own]
        max_blocks = _BLOCKS_PER_PROCESSOR * self._gpu.processors if kernel.private else MAX_BLOCKS
        entry = Entry(name, kernel, owner, buffers, kernel.thread.extent.bounds[1], max_blocks)
        types = [memory_type(buffer.dtype).as_pointer() for buffer in buffers]
        types += [I64.as_pointer(), I64.as_pointer(), I64, *[I64] * len(entry.parameters)]
        function = ir.Function(self._module, ir.FunctionType(ir.VoidType(), types), name)
        max_resident = 1 if kernel.all_registers else _RESIDENT_BLOCKS
        resident = max(1, min(kernel.resident_threads // entry.threads, max_resident))
        for key, value in (("kernel", 1), ("maxntidx", entry.threads), ("minctasm", resident)):
            self._module.add_named_metadata("nvvm.annotations", [function, key, I32(value)])
        self._body(function, entry, kernel.thread)
        return entry

    def _body(self, function: Any, entry: Entry, thread: Var) -> None:
        code, kernel = GpuCode(function), entry.kernel
        b, pointers = code.b, dict(zip(entry.buffers, function.args))
        # On a written buffer, `noalias` would let accesses move across barriers. On any
        # other, it lets ptxas move a load down into the branch that stores what comes of it.
        for buffer in pointers.keys() - traverse.written(kernel.body) - kernel.loaded_early:
            pointers[buffer].add_attribute("noalias")
        failure, mailbox, first_site, *words = function.args[len(pointers) :]
        reports = Reports(failure, mailbox, first_site)
        emit = GpuExpressions(code, pointers, reports, self.sites, self._gpu, self._asserts)
        emit.bind(entry.parameters, words)
        block = Param("block", thread.dtype, 0, (0, entry.max_blocks - 1))
        # The emulator measures the frame at `gpu_thread`, so no effect may come before it.
        for index, name in ((thread, "gpu_thread"), (block, "gpu_block")):
            emit.bound[index] = b.sext(code.call(name, I32), I64)
        for buffer, offset in kernel.on_chip.items():
            start = b.gep(code.call("gpu_shared", I8.as_pointer()), [I64(offset)])
            pointers[buffer] = b.bitcast(start, memory_type(buffer.dtype).as_pointer())
        for buffer in kernel.in_registers:
            array = code.variable(ir.ArrayType(memory_type(buffer.dtype), buffer.size.bounds[1]))
            pointers[buffer] = b.gep(array, [I32(0), I32(0)])
        for buffer in (buffer for buffer in kernel.private if buffer in pointers):
            start = emit(block * entry.owner.private_bytes // buffer.dtype.size)
            pointers[buffer] = b.gep(pointers[buffer], [start])
        with contextlib.ExitStack() as loop:
            task = emit(block)
            if kernel.task.extent.bounds[1] > entry.max_blocks:
                # A grid-stride loop.
                turns = algebra.ceildiv(kernel.task.extent - block, entry.max_blocks)
                turn, _ = loop.enter_context(emit.counting(ZERO, turns))
                task = b.add(task, b.mul(turn, I64(entry.max_blocks)))
            emit.bound[kernel.task] = task
            emit_block(emit, kernel.body)
        b.ret_void()
