"""The loop IR as an LLVM module for a CPU.

    run(arrays, parameters, failure, caller, threads)   allocates, runs each kernel, gives a status
    taskN(context, task, thread)                        finds the buffers for one task of kernel N
    kernelN(task, parameters, failure, buffers...)      is the body of kernel N

If a kernel measures a size, `run` goes on in another such function, for the module's `rest`.
Only `run` is called from outside. Its threads and its memory come from the `Caller`, and no symbol
carries a user's name. Each task starts with a poll of the caller's watch, and a kernel with long
loops takes that as its last argument, to poll it too.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager
from typing import Any

from llvmlite import ir

from einsmith.backends.cpu import memory, polls, scaling
from einsmith.backends.cpu.executable import DONE, OUT_OF_MEMORY, OUT_OF_RANGE
from einsmith.backends.cpu.narrow import NarrowExpressions
from einsmith.backends.cpu.parts import Parts
from einsmith.backends.cpu.runtime import Caller
from einsmith.backends.cpu.watch import STOPPED
from einsmith.backends.llvm.address import Address, Combine
from einsmith.backends.llvm.code import I8, I64, Code, Value, memory_type
from einsmith.backends.llvm.failures import Sites
from einsmith.backends.llvm.statements import emit_block
from einsmith.frontend.ir.nodes import Apply, Expr
from einsmith.frontend.ir.sites import Site
from einsmith.lowering.loop_ir import traverse
from einsmith.lowering.loop_ir.loops import Buffer, For, ForWhile, Kernel, Module, Statement
from einsmith.lowering.loop_ir.memory import ALIGNMENT
from einsmith.lowering.target import Machine

_BYTES, _WORDS = I8.as_pointer(), I64.as_pointer()
_CONTEXT = ir.LiteralStructType([_BYTES.as_pointer(), _WORDS, _WORDS, _BYTES, _BYTES])
"""The arrays, the parameters, the record of a failure, the temporaries, and the watch."""


class _CpuExpressions(NarrowExpressions):
    def __init__(
        self,
        code: Code,
        pointers: dict[Buffer, Value],
        failure: Value,
        sites: Sites,
        machine: Machine,
    ) -> None:
        super().__init__(code, pointers, machine)
        self._failure, self._sites = failure, sites
        self.native_f16 = machine.native_f16
        self._meters: dict[polls.Loop, polls.Meter] = {}

    def metered_block(self, body: Sequence[Statement], plan: polls.Polls, watch: Value) -> None:
        self._meters, self._counter = plan.meters, polls.Counter(self.code, watch, self.matrix)
        emit_block(self, body)
        self._counter.report()

    def loop(self, loop: For | ForWhile, translate: Callable[[], None]) -> None:
        if not (meter := self._meters.get(loop)) or meter.is_short is None:
            translate()
            return
        with self.code.b.if_else(self(meter.is_short), likely=True) as sides:
            for side, own in zip(sides, (polls.Meter(meter.work), meter)):
                self._meters[loop] = own
                with side, self.region():
                    translate()

    def counting(
        self, start: Expr, stop: Expr, loop: For | ForWhile | None = None
    ) -> AbstractContextManager[tuple[Value, Any]]:
        if loop and (meter := self._meters.get(loop)):
            return self._counter.counting(loop, meter, self(start), self(stop), self(meter.work))
        return super().counting(start, stop, loop)

    def _apply(self, e: Apply) -> Value:
        scaled = scaling.exp(self, e.args[0], self._machine) if e.op == "exp" else None
        return super()._apply(e) if scaled is None else scaled

    def load(self, at: Address, mask: Value | None) -> Value:
        return memory.load(self.code, at, mask, self._machine)

    def store(
        self, at: Address, value: Value, mask: Value | int | None, combine: Combine | None
    ) -> None:
        memory.store(self.code, at, value, mask, combine, self._machine)

    def fail(self, site: Site, index: Value, extent: Value) -> None:
        self._sites.record(self.code, self._failure, site, index, extent)
        self.code.b.ret_void()


class LlvmModule:
    """`text` is the LLVM IR, and `sites` are the checks that a recorded failure refers to."""

    def __init__(
        self,
        loop_module: Module,
        machine: Machine,
        overlapping: Collection[Buffer] = (),
        take_part: Callable[[str], None] = lambda text: None,
        watched: bool = True,
    ) -> None:
        """`take_part` gets each part of the text but the last, as soon as it is written.

        Code that is not `watched` has no polls, and so needs nothing of Python.
        """
        self._watched = watched
        self.sites = Sites()
        self._machine, self._overlapping = machine, overlapping
        self._module = ir.Module("einsmith")
        self._parts, self._take_part = Parts(self._module), take_part
        numbers, rest = itertools.count(), None
        for depth, self._loops in reversed(list(enumerate(loop_module.chain()))):
            tasks = [self._task(next(numbers), kernel) for kernel in self._loops.kernels]
            rest = self._run(f"run{depth or ''}", tasks, rest)

    @property
    def text(self) -> str:
        return self._parts.whole("run")

    @property
    def last_part(self) -> str:
        return self._parts.last("run")

    def _function(self, name: str, result: Any, *arguments: Any) -> Any:
        function = ir.Function(self._module, ir.FunctionType(result, arguments), name)
        function.linkage = "external" if name == "run" or name.startswith("kernel") else "internal"
        function.attributes.add("nounwind")
        function.attributes.add("noinline")
        if not name.startswith("kernel"):
            # These only pass pointers on. Code with vectors must be optimised, or LLVM may abort.
            function.attributes.add("optnone")
        return function

    def _emitter(
        self, code: Code, parameters: Value, failure: Value, pointers: dict[Buffer, Value]
    ) -> _CpuExpressions:
        emit = _CpuExpressions(code, pointers, failure, self.sites, self._machine)
        numbers = range(len(self._loops.parameters))
        words = (code.b.load(code.b.gep(parameters, [I64(n)])) for n in numbers)
        emit.bind(self._loops.parameters, words)
        return emit

    def _kernel(
        self, number: int, kernel: Kernel, buffers: Sequence[Buffer], plan: polls.Polls | None
    ) -> Any:
        """A function of its own, since only arguments can be marked as not overlapping."""
        if part := self._parts.next():
            self._take_part(part)
        types = [memory_type(buffer.dtype).as_pointer() for buffer in buffers]
        types += [_BYTES] if plan else []
        function = self._function(f"kernel{number}", ir.VoidType(), I64, _WORDS, _WORDS, *types)
        task, parameters, failure, *pointers = function.args
        for buffer, pointer in zip(buffers, pointers):
            if buffer not in self._overlapping:
                pointer.add_attribute("noalias")
        code = Code(function)
        emit = self._emitter(code, parameters, failure, dict(zip(buffers, pointers)))
        emit.bound[kernel.task] = task
        if plan:
            emit.metered_block(kernel.body, plan, pointers[-1])
        else:
            emit_block(emit, kernel.body)
        code.b.ret_void()
        return self._parts.shared(function)

    def _task(self, number: int, kernel: Kernel) -> Any:
        loop_module, buffers = self._loops, traverse.buffers(kernel.body)
        plan = polls.Polls(kernel.body) if self._watched else None
        metered = plan if plan and plan.meters else None
        body = self._kernel(number, kernel, buffers, metered)
        function = self._function(f"task{number}", ir.VoidType(), _CONTEXT.as_pointer(), I64, I64)
        context, task, thread = function.args
        code = Code(function)
        b = code.b
        fields = b.load(context)
        arrays, parameters, failure, temporaries, watch = (
            b.extract_value(fields, n) for n in range(len(_CONTEXT))
        )
        emit = self._emitter(code, parameters, failure, {})
        if plan:
            with b.if_then(polls.must_stop(code, watch, emit(plan.work))):
                b.ret_void()
        shared_bytes, private_bytes = (
            emit(loop_module.shared_bytes),
            emit(loop_module.private_bytes),
        )
        private_start = b.add(shared_bytes, b.mul(thread, private_bytes))
        pointers = []
        for buffer in buffers:
            if buffer in loop_module.arguments:
                pointer = b.load(b.gep(arrays, [I64(loop_module.arguments.index(buffer))]))
            else:
                start = private_start if buffer in kernel.private else I64(0)
                pointer = b.gep(temporaries, [b.add(emit(loop_module.offsets[buffer]), start)])
            pointers.append(b.bitcast(pointer, memory_type(buffer.dtype).as_pointer()))
        b.call(body, [task, parameters, failure, *pointers, *([watch] if metered else [])])
        b.ret_void()
        return function

    def _run(self, name: str, tasks: Sequence[Any], rest: Any) -> Any:
        loop_module = self._loops
        function = self._function(name, I64, _BYTES.as_pointer(), _WORDS, _WORDS, _BYTES, I64)
        arrays, parameters, failure, caller, threads = function.args
        code = Code(function)
        b, emit = code.b, self._emitter(code, parameters, failure, {})

        def ask(service: Any, result: Any, *arguments: Value) -> Value:
            """Calls the function in a field of the `Caller`."""
            signature = ir.FunctionType(result, [argument.type for argument in arguments])
            field = b.gep(caller, [I64(service.offset)])
            return b.call(b.load(b.bitcast(field, signature.as_pointer().as_pointer())), arguments)

        def finish(status: Value) -> None:
            if loop_module.offsets:
                ask(Caller.free, ir.VoidType(), allocation, caller)
            b.ret(status)

        def address(buffer: Buffer) -> Value:
            if buffer in loop_module.arguments:
                return b.load(b.gep(arrays, [I64(loop_module.arguments.index(buffer))]))
            return b.gep(temporaries, [emit(loop_module.offsets[buffer])])

        def table(element: Any, values: Sequence[Value]) -> Value:
            start = b.bitcast(
                code.variable(ir.ArrayType(element, len(values))), element.as_pointer()
            )
            for n, value in enumerate(values):
                b.store(value, b.gep(start, [I64(n)]))
            return start

        temporaries = _BYTES(None)
        if loop_module.offsets:
            size = b.add(
                emit(loop_module.shared_bytes + ALIGNMENT),
                b.mul(threads, emit(loop_module.private_bytes)),
            )
            allocation = ask(Caller.allocate, _BYTES, size, caller)
            with b.if_then(b.icmp_unsigned("==", allocation, _BYTES(None))):
                b.ret(I64(OUT_OF_MEMORY))
            padding = b.and_(b.neg(b.ptrtoint(allocation, I64)), I64(ALIGNMENT - 1))
            temporaries = b.gep(allocation, [padding])
        context, fields = code.variable(_CONTEXT), _CONTEXT(ir.Undefined)
        watch = _BYTES(None)
        if self._watched:
            watch = b.load(
                b.bitcast(b.gep(caller, [I64(Caller.watch.offset)]), _BYTES.as_pointer())
            )
        for n, field in enumerate((arrays, parameters, failure, temporaries, watch)):
            fields = b.insert_value(fields, field, n)
        b.store(fields, context)
        for kernel, task in zip(loop_module.kernels, tasks):
            count = emit(kernel.task.extent)
            ask(Caller.parallel, ir.VoidType(), caller, task, context, count, threads)
            if traverse.asserts(kernel.body):
                with b.if_then(b.icmp_unsigned("!=", b.load(failure), I64(0))):
                    finish(I64(OUT_OF_RANGE))
        status = I64(DONE)
        if loop_module.rest and (measured := loop_module.kernels[-1].measures):
            if self._watched:
                # A task that was stopped may not have measured the size.
                with b.if_then(polls.must_stop(code, watch, I64(0))):
                    finish(I64(STOPPED))
            words = [b.gep(parameters, [I64(n)]) for n in range(len(loop_module.parameters))]
            words.append(b.bitcast(address(measured[1]), _WORDS))
            handed = table(_BYTES, [address(buffer) for buffer in loop_module.rest.arguments])
            known = table(I64, [b.load(word) for word in words])
            status = b.call(rest, [handed, known, failure, caller, threads])
        finish(status)
        return function
