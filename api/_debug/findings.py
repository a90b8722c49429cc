"""Says what in a kernel is not vectorised or not parallel, and why.

Whether it is so comes from the run: the lanes of the instructions, and the number of tasks. The
reason comes from the statements, by the rules that the scheduler goes by.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

from einsmith._debug.names import is_generated, user_name
from einsmith._debug.work import Work
from einsmith.backends.cpu.host import host
from einsmith.dsl.diagnostics import count
from einsmith.frontend.ir import ordering, rewrite
from einsmith.frontend.ir import program as ir
from einsmith.frontend.ir.nodes import ONE, Reduce
from einsmith.lowering import cost
from einsmith.lowering.schedule import groups

_NOTABLE_SHARE = 0.3
"""Of a kernel's instructions."""
_MIN_INSTRUCTIONS = 256
"""In a kernel with fewer, vectors would make no difference."""


def _listed(names: Iterable[str]) -> str:
    return ", ".join(f"`{name}`" for name in dict.fromkeys(names))


def not_vectorised(work: Work) -> list[str]:
    total, found = work.instructions.total(), []
    if total < _MIN_INSTRUCTIONS:
        return []
    if (scalar := work.instructions[1] / total) >= _NOTABLE_SHARE:
        located = ir.stages_in_scans(work.kernel.computes)
        reasons = dict.fromkeys(reason for pair in located for reason in _why_scalar(*pair))
        why = "; ".join(reasons) or "its axes are short or not contiguous, so scalars cost less"
        found.append(f"{scalar:.0%} of its instructions are scalar: {why}")
    for (buffer, verb, stride), elements in work.by_lane.most_common():
        if elements >= _NOTABLE_SHARE * total:
            why = f"the lanes lie {abs(stride or 0)} elements apart"
            why = "its subscript is not linear, or comes from data" if stride is None else why
            found.append(f"it {verb}s `{buffer.name}` one lane at a time: {why}")
    found += (f"`{name}` is computed one lane at a time" for name in work.library_calls)
    return list(dict.fromkeys(found))


def _why_scalar(stage: ir.Stage, scans: Sequence[ir.Scan]) -> Iterator[str]:
    if isinstance(stage, ir.Assert | ir.Stop):
        return
    name, steps = f"`{user_name(stage.tensor)}`", {scan.index for scan in scans}
    if isinstance(stage, ir.Define) and ordering.ranked_value(stage):
        yield f"{name} orders its terms, which moves them one at a time"
        return
    for part in ir.parts(stage):
        reduced = [
            a for e in rewrite.walk(*part.expressions) if isinstance(e, Reduce) for a in e.axes
        ]
        own = [a for a in (*part.axes, *reduced) if a not in steps and a.bound is not ONE]
        if scans and not own:
            yield f"{name} has one element in each step, and each step needs the one before"
        elif isinstance(part, ir.Update) and any(i.reads_memory for i in part.indices[-1:]):
            yield f"data decides where each update of {name} goes, so two may collide"
        elif any(axis.is_ragged for axis in own):
            ragged = _listed(axis.name for axis in own if axis.is_ragged)
            yield f"data decides the range of {ragged} in {name}"
        elif own and cost.points(own) < 4:
            yield f"{name} has only {cost.points(own)} elements{' in each step' * bool(scans)}"


def not_parallel(work: Work, tasks: int, threads: int) -> list[str]:
    """`threads` is how many there are. If there is one, the report says so only once."""
    if tasks >= threads or threads == 1:
        return []
    if threads > (cores := host().target.threads) and (tasks > 1 or cores == 1):
        return [f"kernels are divided for {count(cores, 'processor')}, which is all there are"]
    statements = work.kernel.computes
    alone = [statement for statement in statements if not groups.single(statement).axes]
    if reasons := dict.fromkeys(reason for own in alone for reason in _why_serial(own)):
        return list(reasons)
    if tasks > 1:
        return [f"it has only {tasks} tiles, as smaller ones would cost more than they gain"]
    axes = (axis for statement in statements for axis in groups.single(statement).axes)
    longest = max((cost.elements([axis.extent]) for axis in axes), default=0)
    if work.instructions.total() > 1 << 20 and longest < 64:
        return [f"the longest axis that it can be cut along has only {longest} elements"]
    return ["the compiler expects that starting threads would cost more than they save"]


def _why_serial(statement: ir.Statement) -> Iterator[str]:
    """For a statement that has no axis to cut."""
    if isinstance(statement, ir.Scan):
        scan = f"the steps of the scan at line {statement.span.line} run in order"
        steps = {s.index for _, scans in ir.stages_in_scans([statement]) for s in scans}
        if statement.stop and not statement.stop.tensor.shape:
            yield f"{scan}, and its `stop` is one decision for all elements. Call it on slices"
        elif mixed := [reason for s in ir.stages([statement]) for reason in _mixes(s, statement)]:
            yield f"{scan}, and {mixed[0]}"
        elif all(set(p.axes) <= steps for s in ir.stages([statement]) for p in ir.parts(s)):
            yield f"{scan}, and have no other axis to divide"
        else:
            yield f"{scan}, and its statements have no axis in common that they keep apart"
    elif isinstance(statement, ir.Scatter):
        yield f"the updates of `{user_name(statement.tensor)}` may collide along every axis"
    elif isinstance(statement, ir.Define) and ordering.ranked_value(statement):
        yield f"`{user_name(statement.tensor)}` orders one row, which is never split among cores"
    elif isinstance(statement, ir.Define) and isinstance(e := statement.value, Reduce):
        kind = "a position" if e.reducer.positional else "over a range from data"
        name = user_name(statement.tensor)
        yield f"`{name}` is one `{e.reducer.name}`, {kind}, which is not split among cores"


def _mixes(stage: ir.Stage, scan: ir.Scan) -> Iterator[str]:
    """How `stage` reads the scan's tensors at other elements than its own."""
    written = set(ir.written(scan))
    for part in ir.parts(stage):
        for read in (read for read in rewrite.reads(*part.expressions) if read.tensor in written):
            others = [a for a in read.args if a not in part.axes and a.free - {scan.index}]
            if others:
                axes = {axis for a in others for axis in a.free} - {scan.index}
                names = sorted(axis.name for axis in axes if not is_generated(axis, stage.span))
                along = f" along {_listed(names)}" if names else ""
                yield f"each reads other elements of `{user_name(read.tensor)}`{along}"
