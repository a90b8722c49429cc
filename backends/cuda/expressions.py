"""Emits what one thread of a GPU does, in the subset of LLVM IR that libNVVM takes.

Functions named `gpu_*` are defined by `device.ll` for a GPU, and by `emulator.ll` for the host.
Those named `__nv_*` are libdevice's.
"""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from llvmlite import ir

from einsmith.backends.cuda import memory, warpgroups
from einsmith.backends.llvm.address import Address, Combine
from einsmith.backends.llvm.code import (
    I1,
    I8,
    I32,
    I64,
    Code,
    Type,
    Value,
    element,
    register_type,
    width,
)
from einsmith.backends.llvm.expressions import Emitted, Expressions
from einsmith.backends.llvm.failures import Sites
from einsmith.backends.llvm.maths import LIBM
from einsmith.backends.llvm.maths.floats import LN2, rounded_and_rest
from einsmith.frontend.ir import algebra, build, rewrite
from einsmith.frontend.ir.dtypes import BF16, F16, F32, DType
from einsmith.frontend.ir.nodes import MAX_RAGGED_EXTENT, ZERO, Apply, Const, Expr, Interval
from einsmith.frontend.ir.sites import Site
from einsmith.lowering.loop_ir.instructions import Instruction
from einsmith.lowering.loop_ir.loops import (
    BARRIER,
    Buffer,
    Collective,
    For,
    ForWhile,
    Load,
    Store,
    lane_of,
)
from einsmith.lowering.loop_ir.traverse import statements
from einsmith.lowering.target import Gpu

LIBDEVICE = (*LIBM, "fabs", "floor", "ceil", "rint", "sqrt")
_CONVERGENT = ("gpu_barrier", "gpu_shuffle", "gpu_load", "gpu_multiply")
"""The calls that threads must make together, so that LLVM may not move them into a branch."""
_MAX_EXP_ARGUMENT = 88.72283
"""The greatest `f32` whose exponential is finite."""
_LONG_LOOP = MAX_RAGGED_EXTENT // 2**12
"""A loop that can be this long comes from a range without a bound, perhaps cut into tiles."""


class GpuCode(Code):
    """A GPU has no vector arithmetic, so functions are called lane by lane, in libdevice."""

    def call(self, name: str, result: Type, *args: Value) -> Value:
        if name in LIBDEVICE or name.removesuffix("f") in LIBDEVICE:
            name = f"__nv_{name}"
        call = super().call(name, result, *args)
        if name.startswith(_CONVERGENT):
            call.callee.attributes.add("convergent")
        return call

    def intrinsic(self, name: str, *args: Value) -> Value:
        scalar = element(args[0])
        single = isinstance(scalar, ir.FloatType)
        function = f"llvm.fma.f{32 if single else 64}" if name == "fmuladd" else name + "f" * single
        lanes = [[self.lane(arg, n) for arg in args] for n in range(width(args[0]))]
        return self.vector([self.call(function, scalar, *lane) for lane in lanes])

    def any(self, condition: Value) -> Value:
        lanes = (self.lane(condition, n) for n in range(width(condition)))
        return functools.reduce(self.b.or_, lanes)


class Reports(NamedTuple):
    """Where a failed assertion is recorded."""

    failure: Value
    """For the threads of this call, in the GPU's memory."""
    mailbox: Value
    """For the host, in its memory."""
    first_site: Value
    """What the mailbox adds to the numbers of this module's sites."""


class GpuExpressions(Expressions):
    narrow_scalars = True

    def __init__(
        self,
        code: Code,
        pointers: Mapping[Buffer, Value],
        reports: Reports,
        sites: Sites,
        gpu: Gpu,
        asserts: bool,
    ) -> None:
        """`asserts` says whether any kernel of the module does, and so whether `reports` exist."""
        super().__init__(code, pointers)
        self._reports, self._sites, self._gpu = reports, sites, gpu
        self._asserts, self._failed = asserts, code.variable(I1)
        code.b.store(I1(0), self._failed)

    def _node(self, e: Expr) -> Value:
        if isinstance(e, Instruction):
            return self.code.call(f"gpu_{e.name}", register_type(e.dtype), *map(self, e.args))
        return super()._node(e)

    def address(self, buffer: Buffer, offset: Expr, lanes: int = 1) -> Address:
        """Adds the alignment that the offset can be proved to have, which a wide access needs."""
        at = super().address(buffer, offset, lanes)
        if at.stride != 1 or (lane := lane_of(offset)) is None:
            return at
        first, count = rewrite.substitute(offset, {lane: ZERO}), at.lanes
        while count > 1 and first % count is not ZERO:
            count //= 2
        return replace(at, alignment=min(count * at.size, self._gpu.vector_bytes))

    def load(self, at: Address, mask: Value | None) -> Value:
        return memory.load(self.code, at, mask)

    def store(
        self, at: Address, value: Value, mask: Value | int | None, combine: Combine | None
    ) -> None:
        memory.store(self.code, at, value, mask, combine)

    def update(self, store: Store, at: Address, value: Value, combine: Combine) -> None:
        dtype = store.buffer.dtype
        pointer = self.code.b.gep(at.pointer, [at.offset])
        if store.combine == "add" and dtype.bits >= 32:
            memory.add_atomically(self.code, pointer, self.cast(value, store.value.dtype, dtype))
        else:
            memory.change_atomically(self.code, pointer, at.size, lambda old: combine(old, value))

    def fail(self, site: Site, index: Value, extent: Value) -> None:
        """The thread goes on, as the others may be waiting for it."""
        failure, mailbox, first_site = self._reports
        # Only one thread of a call goes on to the mailbox, as the host's memory is far away.
        with self.code.b.if_then(self._sites.record(self.code, failure, site, index, extent)):
            self._sites.record(self.code, mailbox, site, index, extent, first_site)
        self.code.b.store(I1(1), self._failed)

    @contextlib.contextmanager
    def counting(
        self, start: Expr, stop: Expr, loop: For | ForWhile | None = None
    ) -> Iterator[tuple[Value, Any]]:
        """A loop whose length depends on data ends once a check has failed.

        A CPU stops at the failure, but a thread here goes on with the bad value, which as a limit
        could keep it busy for days. The record is read before the loop, and shows the failures of
        earlier kernels and, after a barrier, of this block. `_failed` adds the thread's own.
        Threads must leave a loop that holds a barrier together, so there they vote.
        """
        code, b = self.code, self.code.b
        may_be_endless = stop.reads_memory or stop.bounds[1] >= _LONG_LOOP
        may_be_endless |= isinstance(loop, For) and loop.until is not None
        stops_at_failure = self._asserts and may_be_endless
        if stops_at_failure:
            recorded = b.icmp_unsigned(
                "!=", code.call("gpu_failure", I64, self._reports.failure), I64(0)
            )
            b.store(recorded, self._failed)
        with super().counting(start, stop) as (index, after):
            if stops_at_failure:
                failed = b.load(self._failed)
                inside = statements(loop.body if isinstance(loop, For) else ())
                if any(isinstance(s, Collective) and s.op == BARRIER.op for s in inside):
                    failed = code.call("gpu_barrier_any", I1, failed)
                with b.if_then(failed):
                    b.branch(after)
            yield index, after

    def cast(
        self, value: Value, source: DType, target: DType, bounds: Interval | None = None
    ) -> Value:
        code, lanes = self.code, [self.code.lane(value, n) for n in range(width(value))]
        # The instructions for pairs, and any for `bf16`, came with the matrix units.
        if source is F32 and target in (F16, BF16) and self._gpu.matrix_units:
            pairs = zip(lanes[::2], [*lanes[1::2], lanes[-1]])
            words = [code.call(f"gpu_pair_to_{target}", I32, *pair) for pair in pairs]
            return memory.unpacked(code, words, 16, len(lanes))
        if {source, target} == {F16, F32}:
            name, result = f"gpu_{source}_to_{target}", register_type(target)
            return code.vector([code.call(name, result, lane) for lane in lanes])
        return super().cast(value, source, target, bounds)

    def _apply(self, e: Apply) -> Value:
        match e:
            case Apply("div", (Const(1), Apply("sqrt", (square,)))) if e.dtype is F32:
                return self._reciprocal_root(square)
            case Apply("maximum" | "minimum") if e.dtype is F32 and self._gpu.matrix_units:
                code, sides = self.code, self.code.alike(*map(self, e.args))
                pairs = ([code.lane(side, n) for side in sides] for n in range(width(sides[0])))
                return code.vector([code.call(f"gpu_{e.op}", a.type, a, b) for a, b in pairs])
        if e.op != "exp" or e.dtype is not F32:
            return super()._apply(e)
        # `ex2` takes `x / ln 2` rounded, which for a large `x` is wrong by many ulps of the result.
        # What the rounding lost is put back with fused multiply-adds, as `exp(lost) = 1 + lost`.
        code, x = self.code, Emitted(self(e.args[0]), F32)
        exponent = Emitted(self(x * (1 / math.log(2))), F32)
        lanes = (code.lane(exponent.value, n) for n in range(width(x.value)))
        power = Emitted(code.vector([code.call("gpu_exp2", n.type, n) for n in lanes]), F32)
        high, low = rounded_and_rest(LN2, F32)
        lost = exponent * -low + (exponent * -high + x)
        is_finite = build.apply("abs", x) <= _MAX_EXP_ARGUMENT
        return self(build.select(is_finite, power * lost + power, power))

    def _reciprocal_root(self, square: Expr) -> Value:
        """A step of Newton's method on the hardware's estimate. An exact root and an exact quotient
        would each branch around a call, and take three times the instructions."""
        code, x = self.code, Emitted(self(square), F32)
        lanes = (code.lane(x.value, n) for n in range(width(x.value)))
        y = Emitted(code.vector([code.call("gpu_rsqrt", n.type, n) for n in lanes]), F32)
        # It is NaN at zero and at infinity, where the estimate is exact.
        error = 1 - (x * y) * y
        return self(build.select(error.equals(error), y * 0.5 * error + y, y))

    def collective(self, statement: Collective) -> list[Value]:
        code, name, results = self.code, f"gpu_{statement.op}", statement.results
        match statement.op, statement.operands:
            case "shuffle", (sent, distance):
                value, bits = self(sent), I32(self(distance).constant)
                lanes = (code.lane(value, n) for n in range(width(value)))
                return [code.vector([self._shuffled(x, bits) for x in lanes])]
            case "uniform", (value,):
                word = code.call("gpu_shuffle_first", I32, code.b.trunc(self(value), I32))
                return [code.b.sext(word, I64)]
            case op, _ if op in warpgroups.OPERANDS:
                warpgroups.emit_collective(self, statement)
                return []
            case "copy", (Load() as target, Load() as source, Const(size)):
                # Added last and in 64 bits, a constant becomes part of the instruction.
                shift = algebra.terms(source.offset).get((), 0)
                pointer = code.b.gep(self.pointers[source.buffer], [self(source.offset - shift)])
                pointer = code.b.gep(pointer, [I64(shift)])
                start = code.b.bitcast(pointer, I8.as_pointer())
                args = [*self._on_chip(target), start, self(source.guard), I32(size)]
            case "copy", (Load() as target, Const(), Const(size)):
                # A guard that never holds has left a zero in place of the source.
                args = [*self._on_chip(target), I8.as_pointer()(None), I1(0), I32(size)]
            case "await_copies", (Const(groups),):
                args = [I32(groups)]
            case _, (Load() as place,):
                args = self._on_chip(place)
            case _, operands:
                args = [self(operand) for operand in operands]
        if not results:
            code.call(name, ir.VoidType(), *args)
            return []
        vector = code.call(name, ir.VectorType(register_type(results[0].dtype), 4), *args)
        return [code.lane(vector, n) for n in range(4)]

    def _on_chip(self, place: Load) -> list[Value]:
        """A buffer in shared memory, and an offset in bytes. Addresses there have 32 bits."""
        start = self.code.b.bitcast(self.pointers[place.buffer], I8.as_pointer())
        return [start, self.code.b.trunc(self(place.offset * place.dtype.size), I32)]

    def _shuffled(self, value: Value, distance: Value) -> Value:
        """A shuffle moves 32 bits, so other types are split or extended."""
        code, b = self.code, self.code.b
        if value.type in (I64, ir.DoubleType()):
            words = b.bitcast(value, ir.VectorType(I32, 2))
            halves = [self._shuffled(code.lane(words, n), distance) for n in (0, 1)]
            return b.bitcast(code.vector(halves), value.type)
        if isinstance(value.type, ir.FloatType):
            return b.bitcast(self._shuffled(b.bitcast(value, I32), distance), value.type)
        word = code.call("gpu_shuffle", I32, code.resized(value, 32, False), distance)
        return code.resized(word, value.type.width, False)
