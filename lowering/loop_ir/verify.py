"""The invariants of the loop IR. A failure here is a bug in the compiler.

Every buffer has a place, every index is bound by a loop, and every register is set before it is
read. A statement has at most one lane, and no branch or loop limit depends on it.
"""

from __future__ import annotations

from collections.abc import Iterable

from einsmith.frontend.ir import rewrite
from einsmith.frontend.ir.dtypes import BOOL, I64
from einsmith.frontend.ir.nodes import Read, Var
from einsmith.frontend.ir.verify import InvalidProgramError, expect
from einsmith.lowering.loop_ir import loops, traverse
from einsmith.lowering.loop_ir.loops import (
    Assign,
    Collective,
    For,
    ForWhile,
    If,
    Lane,
    Local,
    Module,
    Store,
    lane_of,
)
from einsmith.lowering.loop_ir.printer import format_module


def verify(module: Module, expanded: bool = False) -> None:
    """`expanded` is for a module after `expand_reductions`, which may hold no `Reduce`."""
    try:
        for own, kernel in ((m, k) for m in module.chain() for k in m.kernels):
            for buffer in traverse.buffers(kernel.body):
                places = own.arguments, own.offsets, kernel.on_chip, kernel.in_registers
                expect(any(buffer in place for place in places), "a buffer has no place")
                expect(not buffer.size.free, f"the size of `{buffer.name}` varies")
            _check(kernel.body, {kernel.task, kernel.thread or kernel.task}, set())
            if expanded:
                roots = (e for s in traverse.statements(kernel.body) for e in s.expressions)
                expect(not any(e.reduces for e in roots), "a reduction was not expanded")
    except InvalidProgramError as error:
        error.add_note(format_module(module))
        raise


def _check(body: Iterable[loops.Statement], bound: set[Var], assigned: set[Local]) -> None:
    for s in body:
        free = {index for e in s.expressions for index in e.free} - bound
        if isinstance(s, ForWhile):
            expect((s.start.free | s.stop.free) <= bound, "the limit of a loop is no bound scalar")
            free -= {s.index}
        expect(all(isinstance(index, Lane) for index in free), "an index is unbound")
        expect(len(free) <= 1, "a statement mixes two lanes")
        for e in rewrite.walk(*s.expressions):
            expect(not isinstance(e, Read), "a read was not lowered")
            expect(not isinstance(e, Local) or e in assigned, "a register is read before it is set")
        match s:
            case For(index):
                expect(not free, "control flow depends on a lane")
                _check(s.body, bound | {index}, set(assigned))
            case ForWhile(index):
                pure = all(isinstance(inner, Assign | ForWhile) for inner in s.body)
                expect(pure, "the loop of a reduction changes more than registers")
                _check(s.body, bound | {index}, set(assigned))
            case If():
                expect(not free, "control flow depends on a lane")
                for side in (s.body, s.otherwise):
                    _check(side, bound, set(assigned))
            case Assign(values):
                for local, value in values.items():
                    expect(local.dtype is value.dtype, "a register gets the wrong type")
                    expect(lane_of(value) in (None, lane_of(local)), "a register gets another lane")
                assigned.update(values)
            case Collective():
                assigned.update(s.results)
            case Store():
                expect(s.offset.dtype is I64 and s.guard.dtype is BOOL, "a store is ill-typed")
                expect(lane_of(s.overwrite) is None, "only some lanes of a store overwrite")
