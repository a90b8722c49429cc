"""Chooses the form of each outermost scan, and moves into it the stages that can follow its steps.

    scan t {                                      scan t {
        h[t, e, n] = h[t - 1, e, n] + x[t, e]         h[t, e, n] = h[t - 1, e, n] + x[t, e]
    }                                        ->       y[t, e] = sum[n](h[t, e, n])
    y[i, j] = sum[k](h[i, j, k])                  }

The program means what it did. A scan with a form is of a subclass that builds its own kernels, and
any other is left to the scheduler: a short one, or one with a scatter, a stop or a scan inside.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import replace

from einsmith.frontend.ir import algebra, rewrite
from einsmith.frontend.ir import program as ir
from einsmith.frontend.ir.nodes import ONE, Expr, Read, Reduce, Tensor, Var
from einsmith.lowering import cost, recurrences
from einsmith.lowering.gpu.scans import stepwise
from einsmith.lowering.gpu.scans.composed import ComposedScan
from einsmith.lowering.gpu.scans.layouts import choose_layout
from einsmith.lowering.gpu.scans.members import Members, members_of, state_of
from einsmith.lowering.gpu.scans.resident import ResidentScan
from einsmith.lowering.gpu.scans.rounding import round_states
from einsmith.lowering.gpu.scans.stepwise import StepwiseScan
from einsmith.lowering.target import Gpu

_MIN_STEPS, _MIN_COMPOSED_STEPS = 16, 64
_MIN_ROW_POINTS = 1 << 14
"""Short rows are composed too from so many elements on, as a thread for each cannot coalesce."""
_ROWS_PER_PROCESSOR, _EXPANDED_ROWS_PER_PROCESSOR = 128, 16
"""With so many, threads that each take all the steps of one row keep the GPU busy. Fewer do if the
state is much larger than its operands, since composing would store all of it."""
_EXPANSION = 4
"""What counts as much larger."""
_MAX_MEMBERS = 24
_LEAN = 24
"""How many times the largest argument a long scan may hold, as segments would be much slower."""


def choose_scan_forms(program: ir.Program, target: Gpu) -> ir.Program:
    for scan in [s for s in program.body if isinstance(s, ir.Scan)]:
        if _is_plain(scan):
            program = _with_form(scan, program, target)
    return program.with_body(program.body)


def lean_scans(program: ir.Program, target: Gpu) -> set[Var]:
    """The indices of the scans whose forms take little enough memory that they need no segments."""
    largest, lean = _largest_argument(program), dict[Var, bool]()
    for scan in (s for s in choose_scan_forms(program, target).body if isinstance(s, ir.Scan)):
        match scan:
            case ComposedScan():
                held, room = list(scan.stored), _EXPANSION * largest
            case ResidentScan():
                held, room = [*scan.stored, *scan.checkpoints.values()], _LEAN * largest
            case StepwiseScan():
                held, room = list(scan.stored), _LEAN * largest
            case _:
                held, room = [], -1
        lean[scan.index] = lean.get(scan.index, True) and sum(map(cost.size_in_bytes, held)) <= room
    return {index for index, fits in lean.items() if fits}


def reductions_of_states(program: ir.Program) -> list[ir.Statement]:
    """The stages that reduce along a dimension of a large state, and so may become followers."""
    states = set()
    for scan in (s for s in program.body if isinstance(s, ir.Scan) and _is_plain(s)):
        stages = _definitions(scan.body)
        state = state_of(stages)
        inlined = list(map(_inliner(program, state), stages))
        if cost.length(scan.index) >= _MIN_STEPS and _is_expanded(state, inlined):
            states.add(state.tensor)

    def reduces_state(e: Expr) -> bool:
        if not isinstance(e, Reduce):
            return False
        return any(r.tensor in states and set(r.args).issuperset(e.axes) for r in rewrite.reads(e))

    stages = _definitions(program.body) if states else []
    return [stage for stage in stages if any(map(reduces_state, rewrite.walk(stage.value)))]


def _largest_argument(program: ir.Program) -> int:
    return max(map(cost.size_in_bytes, (*program.inputs, *program.outputs)))


def _is_plain(scan: ir.Scan) -> bool:
    if not all(isinstance(stage, ir.Define | ir.Assert) for stage in scan.body):
        return False
    extents = [n for stage in _definitions(scan.body) for n in stage.tensor.shape]
    return scan.index.extent is not ONE and bool(extents) and all(n.bounds[0] >= 1 for n in extents)


def _definitions(statements: Iterable[ir.Statement]) -> list[ir.Define]:
    return [statement for statement in statements if isinstance(statement, ir.Define)]


def _with_form(scan: ir.Scan, program: ir.Program, target: Gpu) -> ir.Program:
    if composed := _composed(scan, program, target):
        return composed
    before, rest = _hoisted(scan, program)
    if not rest.body:
        return _replaced(program, scan, before)
    if ir.assertions(rest.body):
        return program
    hoisted = _replaced(program, scan, [*before, rest])
    if cost.length(scan.index) >= _MIN_STEPS and (resident := _resident(rest, hoisted, target)):
        return resident
    if stepwise.pays(rest, target):
        if target.matrix_units:
            rest, hoisted = round_states(rest, hoisted)
        stored = _read_outside(ir.written(rest), hoisted)
        form = StepwiseScan(rest.index, rest.reverse, rest.body, rest.span, stored)
        return _replaced(hoisted, rest, [form])
    return program


def _replaced(
    program: ir.Program,
    old: ir.Statement,
    new: Sequence[ir.Statement],
    dropped: Collection[Tensor] = (),
) -> ir.Program:
    """Also without the stages of `dropped` that stand outside `new`."""
    kept = (s for s in program.body if not (isinstance(s, ir.Define) and s.tensor in dropped))
    return replace(program, body=tuple(t for s in kept for t in (new if s is old else [s])))


def _read_outside(tensors: Collection[Tensor], program: ir.Program) -> set[Tensor]:
    """Those of `tensors` that are outputs, or that a stage reads which is not among them."""
    readers = ir.readers(program.body)
    return {t for t in tensors if t in program.outputs or readers[t].keys() - tensors}


def _hoisted(scan: ir.Scan, program: ir.Program) -> tuple[list[ir.Statement], ir.Scan]:
    """What needs no earlier step and is better done for all at once, and the scan without it.

    That is an assertion, or a reduction or a small stage whose steps take little memory.
    """
    inside, width = set(ir.written(scan)), recurrences.step_width(scan) * cost.length(scan.index)
    stored = _read_outside(inside, program)
    room = _EXPANSION * _largest_argument(program)
    before: list[ir.Statement] = []
    for stage in scan.body:
        assert isinstance(stage, ir.Define | ir.Assert)
        moves = stage.sources.isdisjoint(inside)
        if isinstance(stage, ir.Define):
            moves &= stage.value.reduces or cost.points(stage.axes) < width
            moves &= stage.tensor in stored or cost.size_in_bytes(stage.tensor) <= room
        if moves:
            before.append(stage)
            inside.remove(stage.tensor)
        elif isinstance(stage, ir.Assert):
            break  # Assertions keep their order, and so does a loop that one of them guards.
    return before, replace(scan, body=tuple(stage for stage in scan.body if stage not in before))


def _is_expanded(state: ir.Define, stages: Sequence[ir.Define]) -> bool:
    """Whether `state` is much larger than all that the `stages` read from elsewhere."""
    sources = {t for stage in stages for t in stage.sources} - {stage.tensor for stage in stages}
    size = cost.elements(state.tensor.shape)
    return all(_EXPANSION * cost.elements(tensor.shape) <= size for tensor in sources)


def _followers(
    scan: ir.Statement,
    tensors: Collection[Tensor],
    program: ir.Program,
    accepts: Callable[[list[ir.Define]], bool],
    change: Callable[[ir.Define], ir.Define] = lambda stage: stage,
) -> list[ir.Define]:
    """The later stages that read one of `tensors`, or a follower, and could run within `scan`."""
    place = program.body.index(scan)
    ready = {*program.inputs, *(t for s in program.body[: place + 1] for t in ir.written(s))}
    found, followed = list[ir.Define](), set(tensors)
    for given in _definitions(program.body[place + 1 :]):
        if type(given) is not ir.Define or given.sources.isdisjoint(followed):
            continue
        stage = change(given)
        exists = all(extent.bounds[0] >= 1 for extent in stage.tensor.shape)
        if (
            exists
            and stage.sources <= ready
            and len(found) < _MAX_MEMBERS
            and accepts([*found, stage])
        ):
            found.append(stage)
            # A reduction may be complete only once a combiner has run.
            if not stage.value.reduces:
                ready.add(stage.tensor)
                followed.add(stage.tensor)
    return found


def _composed(scan: ir.Scan, program: ir.Program, target: Gpu) -> ir.Program | None:
    stages, steps = _definitions(scan.body), cost.length(scan.index)
    state, width = state_of(stages), recurrences.step_width(scan)
    if cost.points(state.axes[state.axes.index(scan.index) + 1 :]) == 1:
        pays = steps >= _MIN_COMPOSED_STEPS or steps * width >= _MIN_ROW_POINTS
    else:
        pays = steps >= _MIN_COMPOSED_STEPS and width < _ROWS_PER_PROCESSOR * target.processors
    if _is_expanded(state, list(map(_inliner(program, state), stages))):
        pays &= width < _EXPANDED_ROWS_PER_PROCESSOR * target.processors
    if not pays or (parts := recurrences.distribute(scan, program)) is None:
        return None
    loops = {s: replace(scan, body=(s,)) for s, recurrence in parts if recurrence}
    program = _replaced(program, scan, [loops.get(stage, stage) for stage, _ in parts])
    for stage, recurrence in parts:
        if recurrence:
            program = _with_composed(loops[stage], recurrence, program)
    return program


def _with_composed(
    scan: ir.Scan, recurrence: recurrences.Recurrence, program: ir.Program
) -> ir.Program:
    (state,) = _definitions(scan.body)
    point = _point(state.axes)

    def accepts(stages: list[ir.Define]) -> bool:
        members = members_of(scan, [state], stages)
        if members is None or (last := members.own[-1]).reducer or _point(last.axes) != point:
            return False
        reads = (read for read in rewrite.reads(last.term) if read.tensor in members.by_tensor)
        nested = any(at.reads_memory for read in rewrite.reads(last.term) for at in read.args)
        return not nested and all(read.args == point for read in reads)

    followers = _followers(scan, [state.tensor], program, accepts)
    members = members_of(scan, [state], followers) if followers else None
    body = (state, *(member.stage(scan.index) for member in (members.own[1:] if members else ())))
    stored = _read_outside([stage.tensor for stage in body], program)
    form = ComposedScan(scan.index, scan.reverse, body, scan.span, recurrence, stored)
    return _replaced(program, scan, [form], {stage.tensor for stage in followers})


def _point(axes: Iterable[Var]) -> tuple[Expr, ...]:
    return tuple(axis.value for axis in axes)


def _inliner(program: ir.Program, state: ir.Define) -> Callable[[ir.Define], ir.Define]:
    """What makes a stage recompute tensors as large as `state` that come from small ones."""
    size = cost.elements(state.tensor.shape)
    expanded = {
        stage.tensor: stage
        for stage in _definitions(program.body)
        if cost.elements(stage.tensor.shape) >= size and not stage.value.reduces
        if _is_expanded(stage, [stage])
    }

    def rule(e: Expr) -> Expr | None:
        is_expanded = isinstance(e, Read) and e.tensor in expanded
        return expanded[e.tensor].at(e.args) if is_expanded and isinstance(e, Read) else None

    return lambda stage: stage.map(lambda e: rewrite.transform(e, rule))


def _resident(scan: ir.Scan, program: ir.Program, target: Gpu) -> ir.Program | None:
    if len(scan.body) > _MAX_MEMBERS:
        return None
    earlier = [s for s in program.body if isinstance(s, ResidentScan) and not s.checkpoints]
    partners = [s for s in earlier if s.index is scan.index and s.reverse != scan.reverse]
    for partner, follows in [*((s, True) for s in reversed(partners)), (None, True), (None, False)]:
        if result := _with_resident(scan, program, target, partner, follows):
            return result
    return None


def _with_resident(
    scan: ir.Scan, program: ir.Program, target: Gpu, partner: ResidentScan | None, follows: bool
) -> ir.Program | None:
    """`partner` is an earlier scan to replay."""
    inlined = _inliner(program, state_of(_definitions(scan.body)))
    stages = list(map(inlined, _definitions(scan.body)))
    replayed = _replayable(partner) if partner else []
    if (partner and not replayed) or (alone := members_of(scan, stages, (), replayed)) is None:
        return None
    mixed, size = alone.mixed, cost.elements(state_of(stages).tensor.shape)
    large = [s.tensor for s in (*replayed, *stages) if cost.elements(s.tensor.shape) == size]

    def accepts(followers: list[ir.Define]) -> bool:
        members = members_of(scan, stages, followers, replayed)
        return members is not None and members.mixed == mixed

    followers = _followers(scan, large if follows else (), program, accepts, inlined)
    members = members_of(scan, stages, followers, replayed)
    assert members
    body = tuple(member.stage(scan.index) for member in members.own)
    joined = replace(scan, body=body)
    program = _replaced(program, scan, [joined], {stage.tensor for stage in followers})
    stored = _read_outside([stage.tensor for stage in body], program)
    if (layout := choose_layout(members, stored, target)) is None:
        return None
    as_written: list[ir.Statement] = [replace(scan, body=tuple(stages)), *followers]
    outputs = (stage.tensor for stage in ir.stages(as_written) if stage.tensor in stored)
    plain = ir.excerpt(as_written, outputs)
    fits = layout.fits(members)
    form = ResidentScan(
        scan.index, scan.reverse, body, scan.span, members, layout, stored, {}, fits, plain
    )
    program = _replaced(program, joined, [form])
    if partner:
        return _with_checkpoints(partner, form, program, target)
    return program


def _replayable(scan: ResidentScan) -> list[ir.Define]:
    """Its state and what that needs, if computing those again costs less than their history."""
    stages = _definitions(scan.body)
    state = state_of(stages)
    size = cost.elements(state.tensor.shape)
    large = [t for t in scan.stored if cost.elements(t.shape) == size]
    needed = ir.needed(stages, large)
    replayed = [stage for stage in stages if stage.tensor in needed]
    return replayed if large and not scan.members.mixed and _is_expanded(state, replayed) else []


def _with_checkpoints(
    first: ResidentScan, second: ResidentScan, program: ir.Program, target: Gpu
) -> ir.Program | None:
    """With checkpoints in place of the history that `second` replays, if nothing else needs it."""
    members: Members = second.members
    still_read = _read_outside([*ir.written(first), *ir.written(second)], program)
    operands = {read.tensor for read in ir.reads(second)} - members.by_tensor.keys()
    stored = {tensor for tensor in first.stored if tensor in still_read or tensor in operands}
    largest = max(cost.elements(tensor.shape) for tensor in first.stored)
    if any(cost.elements(tensor.shape) == largest for tensor in stored):
        return None
    layout = choose_layout(first.members, stored, target, second.layout.chunk)
    if layout is None:
        return None
    chunks, checkpoints = algebra.ceildiv(first.index.extent, layout.chunk), {}
    for member in (member for member in members.replayed if members.depths[member.tensor]):
        shape = tuple(chunks if axis is first.index else axis.extent for axis in member.axes)
        checkpoints[member.tensor] = Tensor("checkpoint", member.tensor.dtype, shape)
    fits = layout.fits(first.members) & second.fits
    saving = replace(first, layout=layout, stored=stored, checkpoints=checkpoints, fits=fits)
    program = _replaced(program, first, [saving])
    program = _replaced(program, second, [replace(second, checkpoints=checkpoints, fits=fits)])
    return program
