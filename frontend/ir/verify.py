"""The invariants of the tensor IR. A failure here is a bug in the compiler.

Each tensor is written once, and is read only below that statement or in the same scan. Every index
is bound, the limits of a range use only the indices outside it, and types and ranks agree.
"""

from __future__ import annotations

from einsmith.frontend.ir import rewrite
from einsmith.frontend.ir.dtypes import BOOL, I64
from einsmith.frontend.ir.nodes import Reduce, Tensor, Var, limits
from einsmith.frontend.ir.printer import format_program
from einsmith.frontend.ir.program import (
    Assert,
    Define,
    Program,
    Stage,
    parts,
    reads,
    sources,
    stages,
    stages_in_scans,
    written,
)


class InvalidProgramError(AssertionError):
    pass


def verify(program: Program) -> None:
    try:
        _check_order(program)
        for stage, scans in stages_in_scans(program.body):
            _check_stage(stage, {scan.index for scan in scans})
    except InvalidProgramError as error:
        error.add_note(format_program(program))
        raise


def expect(condition: bool, problem: str) -> None:
    if not condition:
        raise InvalidProgramError(problem)


def _check_order(program: Program) -> None:
    known: set[Tensor] = set(program.inputs)
    for statement in program.body:
        own = written(statement)
        expect(len(set(own) - known) == len(own), "a tensor is written twice")
        for stage in stages([statement]):
            visible = known if stage is statement else known.union(own)
            for read in reads(stage):
                expect(read.tensor in visible, f"`{read.tensor.name}` is read but not defined")
                expect(all(i.dtype is I64 for i in read.args), "a subscript is not i64")
            expect(sources(stage) <= visible, "a size is used before it is measured")
        known.update(own)
    for output in program.outputs:
        expect(output in known - set(program.inputs), f"`{output.name}` is not defined")


def _check_ranges(axes: tuple[Var, ...], name: str) -> None:
    for n, axis in enumerate(axes):
        expect(not (axis.bound.free or axis.bound.reads_memory), f"a bound in {name} varies")
        ordered = all(e.free.isdisjoint(axes[n:]) for e in limits([axis]))
        expect(ordered, f"a range in {name} depends on an index inside it")


def _check_stage(stage: Stage, steps: set[Var]) -> None:
    name = f"`{stage.tensor.name}`"
    if isinstance(stage, Define):
        shape = tuple(axis.extent for axis in stage.axes)
        expect(shape == stage.tensor.shape, f"the axes of {name} do not span it")
    for part in parts(stage):
        axes = set(part.axes)
        expect(len(axes) == len(part.axes), f"{name} repeats an axis")
        expect(steps <= axes, f"{name} lacks the index of its scan")
        _check_ranges(part.axes, name)
        for e in rewrite.walk(*part.expressions, enter=lambda e: e.reduces):
            if isinstance(e, Reduce):
                _check_ranges(e.axes, name)
                if e.rank is not None:
                    bounded = len(e.axes) == 1 and e.axes[0].range.bound is not None
                    expect(bounded, f"a row that {name} orders is not one bounded axis")
                    expect(e.rank.free.isdisjoint(e.axes), f"a rank in {name} varies with its term")
        expect(all(e.free <= axes for e in part.expressions), f"{name} has an unbound index")
        if isinstance(part, Assert):
            types = part.index.dtype, part.extent.dtype, part.guard.dtype
            expect(types == (I64, I64, BOOL), "an assertion is ill-typed")
            continue
        expect(part.value.dtype is stage.tensor.dtype, f"{name} stores the wrong type")
        if not isinstance(part, Define):
            expect(part.guard.dtype is BOOL, f"a guard of {name} is not bool")
            expect(len(part.indices) == len(stage.tensor.shape), f"{name} has the wrong rank")
