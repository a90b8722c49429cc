"""A kernel as an LLVM module: a function for each step, and `run`, which calls them in order.

`run(arrays, parameters, failure, caller, threads)` gives a status. Its threads and its memory come
from the `Caller`. No symbol carries a user's name.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from llvmlite import ir

from einsmith.backends.cpu import memory
from einsmith.backends.cpu.executable import DONE, OUT_OF_MEMORY, OUT_OF_RANGE
from einsmith.backends.cpu.runtime import Caller
from einsmith.backends.llvm.address import Address, Combine
from einsmith.backends.llvm.code import I8, I64, Code, Value, memory_type
from einsmith.backends.llvm.expressions import Expressions
from einsmith.backends.llvm.failures import Sites
from einsmith.backends.llvm.statements import emit_block
from einsmith.frontend.nodes import Site
from einsmith.lowering import loops
from einsmith.lowering.loops import Buffer, Kernel, Step
from einsmith.lowering.memory import ALIGNMENT

_BYTES, _WORDS = I8.as_pointer(), I64.as_pointer()
_CONTEXT = ir.LiteralStructType([_BYTES.as_pointer(), _WORDS, _WORDS, _BYTES])
"""The arrays, the parameters, the record of a failure, and the temporaries."""


class _Expressions(Expressions):
    def __init__(
        self, code: Code, pointers: dict[Buffer, Value], failure: Value, sites: Sites
    ) -> None:
        super().__init__(code, pointers)
        self._failure, self._sites = failure, sites

    def load(self, at: Address, mask: Value | None) -> Value:
        return memory.load(self.code, at, mask)

    def store(
        self, at: Address, value: Value, mask: Value | int | None, combine: Combine | None
    ) -> None:
        memory.store(self.code, at, value, mask, combine)

    def fail(self, site: Site, index: Value, extent: Value) -> None:
        self._sites.record(self.code, self._failure, site, index, extent)
        self.code.b.ret_void()


class KernelModule:
    def __init__(self, kernel: Kernel, native_f16: bool) -> None:
        self.sites = Sites()
        self._kernel, self._native_f16 = kernel, native_f16
        self._module = ir.Module("einsmith")
        self._run([self._task(n, step) for n, step in enumerate(kernel.steps)])
        self.text = str(self._module)

    def _function(self, name: str, result: Any, *arguments: Any) -> Any:
        function = ir.Function(self._module, ir.FunctionType(result, arguments), name)
        function.linkage = "external" if name == "run" else "internal"
        function.attributes.add("nounwind")
        return function

    def _emitter(
        self, code: Code, parameters: Value, failure: Value, pointers: dict[Buffer, Value]
    ) -> Expressions:
        emit = _Expressions(code, pointers, failure, self.sites)
        emit.native_f16, wanted = self._native_f16, self._kernel.parameters
        emit.bind(
            wanted, (code.b.load(code.b.gep(parameters, [I64(n)])) for n in range(len(wanted)))
        )
        return emit

    def _step(self, number: int, step: Step, buffers: Sequence[Buffer]) -> Any:
        """Apart from its task, so that LLVM is told that no two buffers overlap."""
        types = [memory_type(buffer.dtype).as_pointer() for buffer in buffers]
        function = self._function(f"step{number}", ir.VoidType(), I64, _WORDS, _WORDS, *types)
        function.attributes.add("noinline")
        task, parameters, failure, *pointers = function.args
        for pointer in pointers:
            pointer.add_attribute("noalias")
        code = Code(function)
        emit = self._emitter(code, parameters, failure, dict(zip(buffers, pointers)))
        emit.bound[step.task] = task
        emit_block(emit, step.body)
        code.b.ret_void()
        return function

    def _task(self, number: int, step: Step) -> Any:
        kernel, buffers = self._kernel, loops.buffers(step.body)
        body = self._step(number, step, buffers)
        function = self._function(f"task{number}", ir.VoidType(), _CONTEXT.as_pointer(), I64, I64)
        context, task, thread = function.args
        code = Code(function)
        b = code.b
        arrays, parameters, failure, temporaries = (
            b.extract_value(b.load(context), n) for n in range(4)
        )
        emit = self._emitter(code, parameters, failure, {})
        own = b.add(emit(kernel.shared_bytes), b.mul(thread, emit(kernel.private_bytes)))
        pointers = []
        for buffer in buffers:
            if buffer in kernel.arguments:
                pointer = b.load(b.gep(arrays, [I64(kernel.arguments.index(buffer))]))
            else:
                offset = b.add(
                    emit(kernel.offsets[buffer]), own if buffer in step.private else I64(0)
                )
                pointer = b.gep(temporaries, [offset])
            pointers.append(b.bitcast(pointer, memory_type(buffer.dtype).as_pointer()))
        b.call(body, [task, parameters, failure, *pointers])
        b.ret_void()
        return function

    def _run(self, tasks: Sequence[Any]) -> None:
        kernel = self._kernel
        function = self._function("run", I64, _BYTES.as_pointer(), _WORDS, _WORDS, _BYTES, I64)
        arrays, parameters, failure, caller, threads = function.args
        code = Code(function)
        b, emit = code.b, self._emitter(code, parameters, failure, {})

        def ask(service: Any, result: Any, *arguments: Value) -> Value:
            signature = ir.FunctionType(result, [argument.type for argument in arguments])
            field = b.gep(caller, [I64(service.offset)])
            return b.call(b.load(b.bitcast(field, signature.as_pointer().as_pointer())), arguments)

        def finish(status: int) -> None:
            if kernel.offsets:
                ask(Caller.free, ir.VoidType(), allocation)
            b.ret(I64(status))

        temporaries = _BYTES(None)
        if kernel.offsets:
            size = b.add(
                emit(kernel.shared_bytes + ALIGNMENT), b.mul(threads, emit(kernel.private_bytes))
            )
            allocation = ask(Caller.allocate, _BYTES, size)
            with b.if_then(b.icmp_unsigned("==", allocation, _BYTES(None))):
                b.ret(I64(OUT_OF_MEMORY))
            temporaries = b.gep(
                allocation, [b.and_(b.neg(b.ptrtoint(allocation, I64)), I64(ALIGNMENT - 1))]
            )
        context, fields = code.variable(_CONTEXT), _CONTEXT(ir.Undefined)
        for n, field in enumerate((arrays, parameters, failure, temporaries)):
            fields = b.insert_value(fields, field, n)
        b.store(fields, context)
        for step, task in zip(kernel.steps, tasks):
            count = emit(step.task.extent)
            ask(Caller.parallel, ir.VoidType(), caller, task, context, count, threads)
            if self.sites:
                with b.if_then(b.icmp_unsigned("!=", b.load(failure), I64(0))):
                    finish(OUT_OF_RANGE)
        finish(DONE)
