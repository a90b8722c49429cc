"""Polls: the places where a kernel asks whether it must stop, as it must after Ctrl-C.

A task counts its work in a register, and calls `einsmith_poll` of `watch.ll` each time that the
count passes `BUDGET`, which takes about a millisecond. Work is counted in operations, roughly.

A loop that the bounds of its sizes keep within the budget is left alone. A longer one is
strip-mined, so that its own iterations gain no instruction:

    for t < n {            for start in 0, 500000, ... {
      h = sin(h)     ->      for t in start..minimum(start + 500000, n) {
    }                          h = sin(h)
                             }
                             spend 16 * (steps in this strip), and poll if the budget is gone
                           }

If one iteration may take the whole budget, each starts with a poll. An innermost loop that may
also be short, such as that over a row of a sparse matrix, keeps its plain form for when it is.

The count follows the real lengths of loops and not their bounds, or a small call of a size-generic
kernel would poll all the time. Where it can, it comes from the parameters, outside the loops.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from llvmlite import ir

from einsmith.backends.cpu.watch import BUDGET
from einsmith.backends.llvm.code import I1, I64, Code, Value
from einsmith.frontend.ir import build, rewrite
from einsmith.frontend.ir.nodes import TRUE, ZERO, Apply, Expr, const
from einsmith.frontend.ir.semantics import SLOW, TRANSCENDENTAL
from einsmith.lowering.loop_ir.loops import For, ForWhile, If, Matrix, Statement
from einsmith.lowering.loop_ir.traverse import statements

_NEGLIGIBLE = BUDGET >> 9
"""A loop with no more work than this counts as if it always ran to its bound."""
_WORK = {**dict.fromkeys((*TRANSCENDENTAL, "threefry"), 16), **dict.fromkeys(SLOW, 256)}
"""Of the operators that count for more than 1. The slow ones call the C library for each lane."""
_MATRIX_WORK = 16

Loop = For | ForWhile


@dataclass(frozen=True)
class Meter:
    """How a loop counts its own work."""

    work: Expr
    """Of one iteration, without the loops in it that have meters."""
    strip: int | None = None
    """The iterations from one poll to the next. With None it only counts, as it is short."""
    holds_matrices: bool = False
    """Whether it lies between an `acquire` and a `release` of the matrix registers."""
    is_short: Expr | None = None
    """Whether one strip is enough, if the loop has a version without strips for that case."""


class _Work(NamedTuple):
    unmetered: Expr
    """What no meter counts. It depends only on parameters."""
    most: int
    """A bound on all of it."""


class Polls:
    """The plan for one kernel: `meters` for some loops, and the `work` of a task outside those."""

    def __init__(self, body: Sequence[Statement]) -> None:
        self.meters: dict[Loop, Meter] = {}
        self._holds_matrices = False
        self.work = self._block(body, conditional=False, may_poll=True).unmetered

    def _block(self, body: Sequence[Statement], conditional: bool, may_poll: bool) -> _Work:
        # A signal's handler may use the matrix registers, so it must not run while they hold sums.
        may_poll &= not any(isinstance(s, Matrix) and s.registers for s in body)
        nodes = rewrite.walk(*(e for statement in body for e in statement.expressions))
        own = len(body) + sum(_WORK.get(e.op, 1) if isinstance(e, Apply) else 1 for e in nodes)
        parts = []
        for statement in body:
            match statement:
                case For() | ForWhile():
                    parts.append(self._loop(statement, conditional, may_poll))
                case If():
                    sides = statement.body, statement.otherwise
                    parts += [self._block(side, True, may_poll) for side in sides]
                case Matrix("acquire" | "release"):
                    self._holds_matrices = statement.op == "acquire"
                case Matrix():
                    own += _MATRIX_WORK
        unmetered = sum((part.unmetered for part in parts), start=ZERO) + own
        return _Work(unmetered, own + sum(part.most for part in parts))

    def _loop(self, loop: Loop, conditional: bool, may_poll: bool) -> _Work:
        length = loop.index.extent if isinstance(loop, For) else loop.stop - loop.start
        body, longest = self._block(loop.body, False, may_poll), max(length.bounds[1], 0)
        most = longest * body.most
        if most <= _NEGLIGIBLE:
            return _Work(const(most), most)
        if isinstance(loop, For) and loop.unrolled:
            return _Work(body.unmetered * longest, most)
        if most > BUDGET and may_poll:
            strip = max(BUDGET // body.most, 1)
            is_innermost = all(
                isinstance(s, For) and s.unrolled
                for s in statements(loop.body)
                if isinstance(s, For | ForWhile)
            )
            is_short = length <= strip if is_innermost and length.bounds[0] <= strip else None
            self.meters[loop] = Meter(body.unmetered, strip, self._holds_matrices, is_short)
        elif conditional or ends_early(loop) or length.free or length.reads_memory:
            self.meters[loop] = Meter(body.unmetered)
        else:
            return _Work(build.maximum(length, 0) * body.unmetered, most)
        return _Work(ZERO, most)


def ends_early(loop: Loop) -> bool:
    return loop.until is not None if isinstance(loop, For) else loop.condition is not TRUE


def must_stop(code: Code, watch: Value, work: Value) -> Value:
    """A call of `einsmith_poll`, which is told of the `work` since the last one."""
    return code.call("einsmith_poll", I1, watch, work)


class Counter:
    """Emits the loops that have meters. `matrices` acquires or releases the matrix registers."""

    def __init__(self, code: Code, watch: Value, matrices: Callable[[Matrix], None]) -> None:
        self._code, self._watch, self._matrices = code, watch, matrices
        self._left = code.variable(I64)
        """Of the budget. It counts down, so that a subtraction and a branch make a poll."""
        code.b.store(I64(BUDGET), self._left)

    @contextlib.contextmanager
    def counting(
        self, loop: Loop, meter: Meter, start: Value, stop: Value, work: Value
    ) -> Iterator[tuple[Value, Any]]:
        """Like `Code.counting`. `work` is the value of the meter's."""
        code, b = self._code, self._code.b
        if meter.strip == 1:
            with code.counting(start, stop) as counted:
                self._spend(work)
                self._poll(meter)
                yield counted
            return
        before, strip, after = b.block, b.append_basic_block(), b.append_basic_block()
        b.cbranch(b.icmp_signed("<", start, stop), strip, after)
        b.position_at_end(strip)
        first, end = b.phi(I64), stop
        first.add_incoming(start, before)
        if meter.strip:
            end = b.add(first, code.intrinsic("umin", b.sub(stop, first), I64(meter.strip)))
        early = b.append_basic_block() if ends_early(loop) else None
        with code.repeating(first, end) as index:
            if meter.strip:
                # LLVM simplifies subscripts by the range of the index, which strips hide from it.
                for order, limit in ((">=", start), ("<", stop)):
                    code.call("llvm.assume", ir.VoidType(), b.icmp_signed(order, index, limit))
            yield index, early
        self._spend(b.mul(b.sub(end, first), work))
        if meter.strip:
            self._poll(meter)
            first.add_incoming(end, b.block)
            b.cbranch(b.icmp_signed("<", end, stop), strip, after)
        else:
            b.branch(after)
        if early:
            b.position_at_end(early)
            self._spend(b.mul(b.sub(index, first), work))
            b.branch(after)
        b.position_at_end(after)

    def report(self) -> None:
        """Tells the watch of the work since the last poll, at the end of a task."""
        b = self._code.b
        must_stop(self._code, self._watch, b.sub(I64(BUDGET), b.load(self._left)))

    def _spend(self, work: Value) -> None:
        b = self._code.b
        b.store(b.sub(b.load(self._left), work), self._left)

    def _poll(self, meter: Meter) -> None:
        b = self._code.b
        with b.if_then(b.icmp_signed("<", b.load(self._left), I64(0)), likely=False):
            if meter.holds_matrices:
                self._matrices(Matrix("release"))
            with b.if_then(must_stop(self._code, self._watch, I64(BUDGET)), likely=False):
                b.ret_void()
            if meter.holds_matrices:
                self._matrices(Matrix("acquire"))
            b.store(I64(BUDGET), self._left)
