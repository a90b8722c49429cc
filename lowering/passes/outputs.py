"""Copy elision: where an output is a copy of a temporary, compute the temporary in the output.

    t[i] = sum(x[i, j])   ->   y[i] = sum(x[i, j])
    y[i] = t[i]

Elaboration copies every output, and inlining cannot remove the copy of a reduction, a scatter or a
scan. Other readers of the temporary then read the output. A copy of an input or of another output
stays, as does one that converts or permutes.
"""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace

from einsmith.frontend.ir import program as ir
from einsmith.frontend.ir import reducers, rewrite
from einsmith.frontend.ir.nodes import Read, Reduce, Tensor, Var


def write_outputs_in_place(program: ir.Program, added: Collection[Tensor] = ()) -> ir.Program:
    """An output in `added` may be added to what its array holds, so nothing can read it back."""
    for output in program.outputs:
        stages = {stage.tensor: stage for stage in ir.stages(program.body)}
        copy = stages[output]
        if not isinstance(copy, ir.Define) or copy not in program.body:
            continue
        temporary = _copied_tensor(copy)
        if temporary is None or temporary not in stages or temporary in program.outputs:
            continue
        if output in added:
            has_other_readers = len(ir.readers(program.body)[temporary]) > 1
            if has_other_readers or not _can_accumulate(stages[temporary]):
                continue
        program = _stored_in_output(program, temporary, copy)
    return program


def _copied_tensor(stage: ir.Define) -> Tensor | None:
    """The tensor that `stage` copies whole, element for element."""
    read = stage.value
    if not isinstance(read, Read) or read.tensor.shape != stage.tensor.shape:
        return None
    return read.tensor if read.args == tuple(axis.value for axis in stage.axes) else None


def _can_accumulate(stage: ir.Stage) -> bool:
    """A reduction keeps partial results in its tensor. Only a sum's can share it with old data."""
    if isinstance(stage, ir.Scatter):
        return stage.reducer is reducers.SUM
    assert isinstance(stage, ir.Define)
    return not isinstance(stage.value, Reduce) or stage.value.reducer is reducers.SUM


def _stored_in_output(program: ir.Program, source: Tensor, copy: ir.Define) -> ir.Program:
    def rule(stage: ir.Stage, _: tuple[Var, ...]) -> list[ir.Statement]:
        if stage is copy:
            return []
        if source in ir.sources(stage):
            stage = stage.map(lambda e: rewrite.rename_tensors(e, {source: copy.tensor}))
        return [replace(stage, tensor=copy.tensor) if stage.tensor is source else stage]

    return replace(program, body=ir.expand(program.body, rule))
