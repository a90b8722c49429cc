"""Writes a region as one scan over segments, in which step `t` is `segment * size + step`.

The segments run in the direction of the region's last scan. What a stage reads beyond its own
segment comes from one of three places:

    the segment that ran just before    the same tensor, which therefore keeps two segments
    the other side, of a scan's tensor  checkpoints, which the scan as it was now writes
    the other side, of any other        a copy of its stage, shifted by that many steps

A scan that runs with the segments has no other side yet. A stage that reads it there, as
`d_x[t] = d[t - 1]` does after a reversed scan, is delayed: it runs that many steps behind.

The statements of the region all stay, and whatever cannot read a segment goes on reading them. So
the result is right whatever the region is. It is smaller only if they then die or fold into rings.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import replace

from einsmith.frontend.ir import algebra, build, reducers, rewrite
from einsmith.frontend.ir import program as ir
from einsmith.frontend.ir.dtypes import BOOL, F32, F64, I64
from einsmith.frontend.ir.nodes import (
    ZERO,
    Const,
    Expr,
    Read,
    Reduce,
    Tensor,
    Var,
    const,
)
from einsmith.lowering.passes.checkpoints.region import Region, reduction_of
from einsmith.lowering.schedule import groups


def in_segments(
    program: ir.Program, region: Region, size: int
) -> tuple[ir.Program, ir.Scan] | None:
    """The program with a scan over segments of `size` steps or more, and that scan."""
    members = [s for s in program.body if not region.clocks.keys().isdisjoint(ir.written(s))]
    reverse = [s for s in members if isinstance(s, ir.Scan)][-1].reverse
    results = _results(program, region, reverse)
    while results:
        segments = _Segments(members, region, size, reverse, results)
        old = ir.expand(program.body, segments.with_checkpoints)
        new = segments.statements
        # What the segments read whole, such as a sum over all steps, cannot be a result of theirs.
        early = ir.needed(old, set().union(*map(ir.sources, new)))
        if early.isdisjoint(results):
            body = _placed(old, new, early, results)
            return None if body is None else _pruned(program, body, segments.index)
        results -= early
    return None


def _pruned(
    program: ir.Program, body: Sequence[ir.Statement], index: Var
) -> tuple[ir.Program, ir.Scan] | None:
    program = program.with_body(body)
    found = (s for s in program.body if isinstance(s, ir.Scan) and s.index is index)
    return next(((program, scan) for scan in found), None)


def _results(program: ir.Program, region: Region, reverse: bool) -> set[Tensor]:
    """The tensors of the region that the rest of the program needs whole.

    A scan that runs against the segments must sweep all its steps anyway, and gives its own.
    """
    wanted = set(program.outputs)
    for stage in ir.stages(program.body):
        wanted.update(read.tensor for read, offset in region.reads(stage) if offset is None)
    against = {tensor for tensor, scan in region.scans.items() if scan.reverse != reverse}
    return {t for t in wanted - against if t in region.clocks and t.dtype is not BOOL}


def _placed(
    old: Sequence[ir.Statement],
    new: Sequence[ir.Statement],
    early: Collection[Tensor],
    results: Collection[Tensor],
) -> list[ir.Statement] | None:
    """`new` takes over the `results`, before their readers, if assertions can keep their order."""
    old = ir.expand(old, lambda stage, _: [] if stage.tensor in results else [stage])
    late, before, after, waiting = set(results), list[ir.Statement](), list[ir.Statement](), False
    for statement in old:
        is_early = any(tensor in early for tensor in ir.written(statement))
        if not late.isdisjoint(ir.sources(statement)) or (
            waiting and groups.Group((statement,), ()).waits_for_assertions
        ):
            if is_early:
                return None
            after.append(statement)
            late.update(ir.written(statement))
            waiting |= bool(ir.assertions([statement]))
        else:
            before.append(statement)
    return [*before, *new, *after]


class _Segments:
    """Makes the `statements` that compute the `results` of a region."""

    def __init__(
        self,
        members: Sequence[ir.Statement],
        region: Region,
        size: int,
        reverse: bool,
        results: Collection[Tensor],
    ) -> None:
        self._region, self._reverse = region, reverse
        self._stages = {s.tensor: s for s in ir.stages(members) if s.tensor in region.clocks}
        self._reach: defaultdict[Tensor, int] = defaultdict(int)
        """How many steps of each tensor are read from the segment that runs next."""
        self._delays = self._least_delays()
        delay = max(self._delays.values(), default=0)
        for read, offset in (pair for s in self._stages.values() for pair in region.reads(s)):
            if offset is not None:
                self._reach[read.tensor] = max(self._reach[read.tensor], self._ahead(offset))
                size = max(size, max(map(abs, offset.bounds)) + delay)
        self._size = size
        clocks = (clock for own in region.clocks.values() for clock in own)
        excess = max((clock.extent - region.length).bounds[1] for clock in clocks)
        count = algebra.ceildiv(region.length + excess + delay, size)
        self.index, self._step = Var("segment", build.maximum(count, 1)), Var("step", const(size))
        self._start = -delay if reverse else 0
        """The first step of segment 0. The segments run on until the latest stage has finished."""
        self._time = self.index.value * size + self._step + self._start
        self._tensors: dict[tuple[Tensor, int], Tensor] = {}
        """The segments of each tensor, shifted by so many steps."""
        self._checkpoints: defaultdict[Tensor, dict[int, ir.Scatter]] = defaultdict(dict)
        self._body: list[ir.Statement] = []
        self._after: list[ir.Statement] = []
        for member in members:
            if isinstance(member, ir.Scan):
                body = ir.expand(member.body, lambda stage, _: self._in_scan(stage))
                self._body.append(replace(member, index=self._step, body=body))
            elif isinstance(member, ir.Define) and member.tensor in region.dimensions:
                self._body.append(self._definition(member, self._shift(member.tensor)))
            for tensor in (tensor for tensor in ir.written(member) if tensor in results):
                self._body += self._result(self._stages[tensor])
        scan = ir.Scan(self.index, reverse, tuple(self._body), members[0].span)
        self.statements = ir.prune([scan, *self._after], results)

    def with_checkpoints(self, stage: ir.Stage, _: tuple[Var, ...]) -> list[ir.Statement]:
        return [stage, *self._checkpoints[stage.tensor].values()]

    def _least_delays(self) -> dict[Tensor, int]:
        """For the stages that depend on a scan that runs with the segments."""
        region = self._region
        delays = {t: 0 for t, scan in region.scans.items() if scan.reverse == self._reverse}
        for tensor, stage in self._stages.items():
            for read, offset in () if tensor in region.scans else region.reads(stage):
                if offset is not None and read.tensor in delays:
                    delay = self._ahead(offset + delays[read.tensor] * (-1 if self._reverse else 1))
                    delays[tensor] = max(delay, delays.get(tensor, 0))
        return delays

    def _shift(self, tensor: Tensor) -> int:
        """The step that its stage is at, less that of the scans."""
        return self._delays.get(tensor, 0) * (1 if self._reverse else -1)

    def _ahead(self, offset: Expr) -> int:
        """How far a read can reach into the segment that has yet to run."""
        return max(0, -offset.bounds[0] if self._reverse else offset.bounds[1])

    def _in_scan(self, stage: ir.Stage) -> list[ir.Statement]:
        return [self._definition(stage, 0)] if isinstance(stage, ir.Define) else []

    def _axes(self, axes: Sequence[Var], clock: Var) -> tuple[Var, ...]:
        return (self.index, *(self._step if axis is clock else axis for axis in axes))

    def _exists(self, clock: Var, shift: int) -> Expr:
        """Whether `clock` takes this step. The segments may have more."""
        return build.in_range([self._time + shift], [clock.extent])

    def _tensor(self, tensor: Tensor, shift: int) -> Tensor:
        if (tensor, shift) not in self._tensors:
            stage, (clock,) = self._stages[tensor], self._region.clocks[tensor]
            assert isinstance(stage, ir.Define)
            shape = tuple(axis.extent for axis in self._axes(stage.axes, clock))
            self._tensors[tensor, shift] = Tensor(tensor.name, tensor.dtype, shape)
            if shift != self._shift(tensor):
                self._body.append(self._definition(stage, shift))
        return self._tensors[tensor, shift]

    def _definition(self, stage: ir.Define, shift: int) -> ir.Define:
        """A step that does not exist holds zeros, which is what a read out of range gives."""
        (clock,) = self._region.clocks[stage.tensor]
        value, exists = self._moved(stage.value, clock, shift), self._exists(clock, shift)
        if isinstance(value, Reduce) and value.reducer is reducers.SUM:
            value = build.reduce(reducers.SUM, value.axes, value.body, exists & value.guard)
        else:
            value = build.where(exists, value)
        axes = self._axes(stage.axes, clock)
        return ir.Define(self._tensor(stage.tensor, shift), axes, value, stage.span)

    def _moved(self, root: Expr, clock: Var, shift: int) -> Expr:
        """`root` for the present step of the present segment."""

        def rule(e: Expr) -> Expr | None:
            if isinstance(e, Read) and (offset := self._region.offset(e, clock)) is not None:
                return self._read(e, offset + shift)
            return None

        return rewrite.substitute(rewrite.transform(root, rule), {clock: self._time + shift})

    def _read(self, read: Read, offset: Expr) -> Expr | None:
        """What `read` gives, which is `offset` steps from here, or None if no segment has it."""
        tensor, size, n = read.tensor, self._size, self._region.dimensions[read.tensor]
        before, after = read.args[:n], read.args[n + 1 :]
        scan, shift = self._region.scans.get(tensor), self._shift(tensor)
        offset = offset - shift
        ahead = self._ahead(offset)

        def element(source: Tensor, segment: Expr, step: Expr) -> Expr:
            return build.read(source, (segment, *before, step, *after))

        if ahead and scan is None and isinstance(offset, Const):
            shifted = self._tensor(tensor, shift + int(offset.value))
            return element(shifted, self.index.value, self._step)
        is_swept = scan is not None and scan.reverse != self._reverse
        if max(map(abs, offset.bounds)) > size or (ahead and not is_swept):
            return None
        own, step = self._tensor(tensor, shift), self._step + offset
        below, above = step < 0, step >= size
        in_last, in_next = (above, below) if self._reverse else (below, above)
        back = 1 if self._reverse else -1
        value = element(own, self.index.value, step)
        value = build.select(
            in_last, element(own, self.index.value + back, step - back * size), value
        )
        if ahead:
            count = max(ahead, self._reach[tensor])
            kept = self._checkpoint(tensor, count)
            saved = element(kept, self.index.value, step + count if self._reverse else step - size)
            value = build.select(in_next, build.cast(saved, tensor.dtype), value)
        return value

    def _checkpoint(self, tensor: Tensor, count: int) -> Tensor:
        """For each segment, the last `count` steps of `tensor` that its scan takes before it."""
        if count not in self._checkpoints[tensor]:
            stage, (clock,) = self._stages[tensor], self._region.clocks[tensor]
            assert isinstance(stage, ir.Define)
            place = clock.value - self._start + (count if self._reverse else -self._size)
            step = place % self._size
            indices = (place // self._size, *(step if a is clock else a.value for a in stage.axes))
            shape = (
                self.index.extent,
                *(const(count) if a is clock else a.extent for a in stage.axes),
            )
            dtype = tensor.dtype.computed if tensor.dtype.is_float else I64
            update = ir.Update(
                stage.axes, indices, build.cast(stage.element(), dtype), step < count
            )
            kept = Tensor(f"{tensor.name}.checkpoint", dtype, shape)
            self._checkpoints[tensor][count] = ir.Scatter(kept, reducers.SUM, (update,), stage.span)
        return self._checkpoints[tensor][count].tensor

    def _result(self, stage: ir.Stage) -> list[ir.Statement]:
        """The stages that add one segment's share to the whole tensor of `stage`."""
        clocks = self._region.clocks[stage.tensor]
        if isinstance(stage, ir.Define):
            if stage.tensor not in self._region.dimensions:
                return self._reduction(stage, clocks[0])
            indices = tuple(axis.value for axis in stage.axes)
            update = ir.Update(stage.axes, indices, stage.element())
            stage = ir.Scatter(stage.tensor, reducers.SUM, (update,), stage.span)
        assert isinstance(stage, ir.Scatter)
        shift = self._shift(stage.tensor)
        updates = (self._update(u, clock, shift) for u, clock in zip(stage.updates, clocks))
        return [replace(stage, updates=tuple(updates))]

    def _update(self, update: ir.Update, clock: Var, shift: int) -> ir.Update:
        moved = update.map(lambda e: self._moved(e, clock, shift))
        guard = build.all_of([self._exists(clock, shift), moved.guard])
        return replace(moved, axes=self._axes(moved.axes, clock), guard=guard)

    def _reduction(self, stage: ir.Define, clock: Var) -> list[ir.Statement]:
        """A reduction along the steps is a recurrence over the results of the segments."""
        e, name, span = reduction_of(stage), f"{stage.tensor.name}'", stage.span
        assert e is not None
        axes, shift = (self.index, *stage.axes), self._shift(stage.tensor)
        guard = build.all_of([self._exists(clock, shift), self._moved(e.guard, clock, shift)])
        term = self._moved(e.body, clock, shift)
        value = build.reduce(e.reducer, self._axes(e.axes, clock)[1:], term, guard)
        shape = tuple(axis.extent for axis in axes)
        share = ir.Define(Tensor(name, e.dtype, shape), axes, value, span)
        # Hundreds of additions in a row would cost an `f32` sum some of its digits.
        dtype = F64 if e.dtype is F32 and e.reducer is reducers.SUM else e.dtype
        total, rest = Tensor(name, dtype, shape), [axis.value for axis in stage.axes]
        last = self.index.value + (1 if self._reverse else -1)
        started = build.in_range([last], [self.index.extent])
        so_far = build.select(started, build.read(total, (last, *rest)), e.reducer.neutral(dtype))
        (combined,) = e.reducer.combine((so_far,), (build.cast(share.element(), dtype),))
        end = build.read(total, (ZERO if self._reverse else self.index.extent - 1, *rest))
        result = build.cast(build.cast(end, e.dtype), stage.tensor.dtype)
        self._after.append(replace(stage, value=result))
        return [share, ir.Define(total, axes, combined, span)]
