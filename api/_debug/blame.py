"""Follows NaNs and infinities from a program's outputs back to the expressions that make them.

An element or a node that is not finite blames those of its operands that made it so, and these in
turn blame theirs. What has no operand to blame is a fault, and the first fault is the result:

    a NaN           blames its operands that are NaN, or if there are none, the infinite ones
    an infinity     blames its infinite operands
    `select`        blames only the side that it takes, and a maximum only the terms that equal it

Whatever is finite blames nothing, so the `-inf` of a mask is never reached through `exp(-inf)`.

Each stage handles all its blamed elements at once, with NumPy. Blame is an array of numbers: zero
for none, and else the number of a `Path`. If a stage has more elements than its budget allows, it
follows the earliest and a sample of the others. The fault then still reaches an output, though
another may come before it.
"""

from __future__ import annotations

import functools
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from einsmith._debug.faults import Fault, Kind, Path
from einsmith._debug.names import copied
from einsmith._debug.recording import Recording
from einsmith.backends.reference import Grid
from einsmith.frontend.ir import build, reducers, rewrite
from einsmith.frontend.ir import program as ir
from einsmith.frontend.ir.marks import Marked, is_gradient
from einsmith.frontend.ir.nodes import Apply, Expr, Read, Reduce, Reducer, Tensor, Var
from einsmith.frontend.ir.semantics import Array

_BUDGET, _STEP_BUDGET = 1 << 24, 1 << 20
"""How many nodes a stage may evaluate, and one in a scan at each visit."""
_MAX_SEEDS = 1 << 20
_EXACT_ROUNDS = 64
"""For how many steps blame goes back through a scan one at a time. After those it leaps."""


@dataclass(frozen=True)
class _Place:
    """Where a stage stands."""

    stage: ir.Stage
    scans: tuple[ir.Scan, ...]
    positions: tuple[int, ...]
    """Of the outermost statement in the program, and then of each in the one around it."""


@dataclass(frozen=True)
class _Terms:
    """Of a reduction or an update. The last axis of `grid` runs over the results."""

    value: Expr
    grid: Grid
    counts: Array


@dataclass(frozen=True)
class _Suspect:
    """A node of a stage, and the blame on it at each point of `grid`."""

    place: _Place
    node: Expr
    mark: Marked | None
    """The innermost one around `node`."""
    grid: Grid
    blame: Array

    def only(self, where: Array) -> _Suspect:
        return replace(self, blame=np.where(where, self.blame, 0))


def _places(
    body: Sequence[ir.Statement], scans: tuple[ir.Scan, ...] = (), positions: tuple[int, ...] = ()
) -> Iterator[_Place]:
    for n, statement in enumerate(body):
        if isinstance(statement, ir.Scan):
            yield from _places(statement.body, (*scans, statement), (*positions, n))
        else:
            yield _Place(statement, scans, (*positions, n))


def _any_of(conditions: Iterable[Array]) -> Array:
    found = np.asarray(False)
    for condition in conditions:
        found = found | condition
    return found


def _sample(count: int, room: int) -> Array:
    """At most `room` positions below `count`: the first ones, and others spread over the rest."""
    if count <= room:
        return np.arange(count)
    first = (room + 1) // 2
    return np.concatenate(
        [np.arange(first), np.linspace(first, count - 1, room - first, dtype=int)]
    )


def first_fault(
    program: ir.Program, recording: Recording, results: Mapping[Tensor, str]
) -> Fault | None:
    """`results` has the words for each output that is to be followed."""
    blame = _Blame(program, recording)
    with np.errstate(all="ignore"):
        for tensor, words in results.items():
            blame.seed(tensor, words)
        for statement in reversed(program.body):
            blame.statement(statement)
    return blame.fault


class _Blame:
    def __init__(self, program: ir.Program, recording: Recording) -> None:
        self.fault: Fault | None = None
        self._run = recording
        self._places = {place.stage.tensor: place for place in _places(program.body)}
        self._paths: dict[Path | None, int] = {None: 0}
        self._pending: defaultdict[Tensor, list[tuple[Array, Array]]] = defaultdict(list)
        """For each tensor, elements by their row-major positions, and the blame on them."""
        self._followed: defaultdict[Tensor, set[int]] = defaultdict(set)
        self._around: dict[Tensor, Marked] = {}
        """For a reduction that has been moved out of an expression, the mark that it was in."""

    def _number(self, path: Path) -> int:
        return self._paths.setdefault(path, len(self._paths))

    def _path(self, number: int) -> Path:
        path = list(self._paths)[number]
        assert path
        return path

    def _mark_around(self, stage: ir.Stage) -> Marked | None:
        """For a node in no mark. The sum of a gradient's terms takes that of its last term."""
        nodes = reversed(list(rewrite.walk(*stage.expressions)))
        terms = (e for e in nodes if isinstance(e, Marked) and e.is_derivative)
        return self._around.get(stage.tensor) or next(terms, None)

    def seed(self, tensor: Tensor, words: str) -> None:
        elements = self._run.arrays[tensor].reshape(-1)
        blocks = range(0, elements.size, _MAX_SEEDS)
        for start in blocks:
            found = start + np.flatnonzero(~np.isfinite(elements[start : start + _MAX_SEEDS]))
            if len(found := found[_sample(len(found), _MAX_SEEDS // len(blocks))]):
                blame = np.full(len(found), self._number(Path(words)), np.int32)
                self._pending[tensor].append((found, blame))

    def statement(self, statement: ir.Statement) -> None:
        """A scan's stages blame each other's earlier steps, so they take turns until none does."""
        tensors, rounds = ir.written(statement)[::-1], 0
        while any(tensor in self._pending for tensor in tensors):
            rounds += 1
            for tensor in (tensor for tensor in tensors if tensor in self._pending):
                self._stage(self._places[tensor], leaps=rounds > _EXACT_ROUNDS)

    def _stage(self, place: _Place, leaps: bool) -> None:
        stage, run = place.stage, self._run
        shape = run.shape(stage.tensor) or (1,)
        flat, blame = map(np.concatenate, zip(*self._pending.pop(stage.tensor)))
        flat, first = np.unique(flat, return_index=True)
        at, blame = np.array(np.unravel_index(flat, shape)), blame[first]
        steps = [
            (s, n) for s in place.scans if (n := ir.dimension_along(stage, s.index)) is not None
        ]
        order = np.lexsort([flat, *(-at[n] if s.reverse else at[n] for s, n in reversed(steps))])
        room = (_STEP_BUDGET if place.scans else _BUDGET) // self._cost(stage)
        chosen = order[_sample(len(order), max(room, 1))]
        at, blame = at[:, chosen], blame[chosen]
        for scan, n in steps if leaps else ():
            at[n] = self._start_of_run(stage.tensor, at, n, scan.reverse)
        if place.scans:
            followed, flat = self._followed[stage.tensor], np.ravel_multi_index(tuple(at), shape)
            new = np.array([position not in followed for position in flat.tolist()])
            followed.update(flat.tolist())
            at, blame = at[:, new], blame[new]
        if len(blame):
            self._elements(place, at[: len(stage.tensor.shape)], blame)

    def _cost(self, stage: ir.Stage) -> int:
        if not isinstance(stage, ir.Scatter):
            return self._run.cost(*stage.expressions)
        return 1 + sum(
            self._run.points([a for a in u.axes if a not in u.indices])
            * self._run.cost(*u.expressions)
            for u in stage.updates
        )

    def _start_of_run(self, tensor: Tensor, at: Array, axis: int, reverse: bool) -> Array:
        """The step since which each element has been NaN, or infinite, without a break.

        A state that stays so for a million steps would otherwise take a million rounds. This takes
        for granted that each of those steps has it from the one before.
        """
        array, origin = self._run.arrays[tensor], np.array(self._run.origins[tensor])
        starts: Array = at[axis].copy()
        for n, place in enumerate((at.T - origin).tolist()):
            if all(0 <= index < extent for index, extent in zip(place, array.shape)):
                line = array[(*place[:axis], slice(None), *place[axis + 1 :])]
                earlier = line[place[axis] :] if reverse else line[place[axis] :: -1]
                alike = np.isnan if np.isnan(earlier[0]) else np.isinf
                length = 64
                while length < len(earlier) and alike(earlier[:length]).all():
                    length *= 16
                length = int(np.append(alike(earlier[:length]), False).argmin())
                starts[n] += max(length - 1, 0) * (1 if reverse else -1)
        return starts

    def _elements(self, place: _Place, at: Array, blame: Array) -> None:
        """`at` has a row for each axis of the stage's tensor."""
        stage, run = place.stage, self._run
        axes = stage.axes if isinstance(stage, ir.Define) else ir.axes_of(stage.tensor)
        grid = Grid(dict(zip(axes, at)), blame.shape)
        element = build.read(stage.tensor, (axis.value for axis in axes))
        suspect = _Suspect(place, element, None, grid, blame)
        if isinstance(stage, ir.Scatter):
            terms = [self._updates(update, at, len(blame)) for update in stage.updates]
            self._reduction(suspect, stage.reducer, run.value(element, grid), terms)
        elif isinstance(stage, ir.Define):
            is_finite = np.isfinite(run.value(stage.value, grid))
            self._expression(replace(suspect.only(~is_finite), node=stage.value))
            self._report(suspect.only(is_finite), (), is_reproduced=False)

    def _updates(self, update: ir.Update, at: Array, count: int) -> _Terms:
        """Those that go to the elements `at`."""
        known = {i: row for i, row in zip(update.indices, at) if isinstance(i, Var)}
        domain = build.domain(update.axes, update.guard)
        grid = self._over(Grid(known, (count,)), [a for a in update.axes if a not in known], domain)
        hits = (self._run.value(index, grid) == row for index, row in zip(update.indices, at))
        counts = functools.reduce(np.logical_and, hits, self._run.value(domain, grid))
        return _Terms(update.value, grid, counts)

    def _over(self, grid: Grid, axes: Sequence[Var], domain: Expr) -> Grid:
        for axis in axes:
            grid = grid.over(axis, range(self._run.length(axis, domain, grid)))
        return grid

    def _expression(self, root: _Suspect) -> None:
        """Its node has been evaluated on its grid."""
        grid, nodes = root.grid, list(rewrite.walk(root.node, enter=lambda e: isinstance(e, Apply)))
        blames, marks = {root.node: grid.full(root.blame)}, {root.node: root.mark}
        for order, e in reversed(list(enumerate(nodes))):
            if (own := blames.pop(e, None)) is None or not own.any():
                continue
            suspect = _Suspect(root.place, e, e if isinstance(e, Marked) else marks[e], grid, own)
            if isinstance(e, Read):
                self._read(suspect, e)
            elif isinstance(e, Reduce):
                self._reduce(suspect, e)
            else:
                culprits, from_nan = _culprits(e, grid)
                passed = _any_of(guilty for _, guilty in culprits)
                suspect = self._noting_nan(suspect, np.isnan(grid.known[e]) & ~from_nan & passed)
                for arg, guilty in culprits:
                    if (share := suspect.only(guilty).blame).any():
                        blames[arg] = np.maximum(blames.get(arg, 0), share)
                        marks.setdefault(arg, suspect.mark)
                self._report(suspect.only(~passed), (order,))

    def _noting_nan(self, suspect: _Suspect, turns: Array) -> _Suspect:
        """It gets other paths where it `turns` an infinite operand into NaN."""
        blame, stage = suspect.blame, suspect.place.stage
        for number in filter(None, np.unique(suspect.only(turns).blame).tolist()):
            nan_at = suspect.mark or self._mark_around(stage) or stage
            path = replace(self._path(number), nan_at=nan_at)
            blame = np.where(turns & (blame == number), self._number(path), blame)
        return replace(suspect, blame=blame.astype(np.int32))

    def _read(self, suspect: _Suspect, e: Read) -> None:
        if e.tensor not in self._places:
            self._report(suspect, ())
            return
        grid, where = suspect.grid, suspect.blame != 0
        at = tuple(grid.full(self._run.value(index, grid))[where] for index in e.args)
        shape = self._run.shape(e.tensor)
        flat = np.ravel_multi_index(at, shape) if at else np.zeros(where.sum(), int)
        self._pending[e.tensor].append((flat, suspect.blame[where]))
        mark = suspect.mark or self._around.get(suspect.place.stage.tensor)
        if mark and e.tensor.name.endswith("'"):
            self._around.setdefault(e.tensor, mark)

    def _reduce(self, suspect: _Suspect, e: Reduce) -> None:
        outer, where = suspect.grid, suspect.blame != 0
        indices = {v: outer.full(at)[where] for v, at in outer.indices.items() if v not in e.axes}
        grid, domain = Grid(indices, (int(where.sum()),)), build.domain(e.axes, e.guard)
        inner = self._over(grid, e.axes, domain)
        terms = [_Terms(e.body, inner, self._run.value(domain, inner))]
        result = outer.full(outer.known[e])[where]
        blamed = replace(suspect, grid=grid, blame=suspect.blame[where])
        self._reduction(blamed, e.reducer, result, terms)

    def _reduction(
        self, suspect: _Suspect, reducer: Reducer, result: Array, parts: Sequence[_Terms]
    ) -> None:
        """The rules for operands, applied to terms."""

        def anywhere(conditions: Sequence[Array]) -> Array:
            found = np.zeros(suspect.blame.shape, bool)
            for part, condition in zip(parts, conditions):
                found |= part.grid.full(condition).any(tuple(range(len(part.grid.shape) - 1)))
            return found

        values = [self._run.value(part.value, part.grid) for part in parts]
        from_nan = anywhere([p.counts & np.isnan(v) for p, v in zip(parts, values)])
        is_extreme = reducer in (reducers.MAX, reducers.MIN)
        guilty = [
            p.counts & np.where(from_nan, np.isnan(v), v == result if is_extreme else np.isinf(v))
            for p, v in zip(parts, values)
        ]
        passed = anywhere(guilty)
        suspect = self._noting_nan(suspect, np.isnan(result) & ~from_nan & passed)
        for part, own in zip(parts, guilty):
            self._expression(replace(suspect.only(own), node=part.value, grid=part.grid))
        has_terms = anywhere([part.counts for part in parts])
        for is_empty in (False, True):
            rest = suspect.only(~passed & (has_terms != is_empty))
            self._report(rest, (math.inf,), terms=(reducer, is_empty))

    def _report(
        self,
        suspect: _Suspect,
        order: tuple[float, ...],
        is_reproduced: bool = True,
        terms: tuple[Reducer, bool] | None = None,
    ) -> None:
        """Takes the earliest of the blamed points, if it comes before the fault so far."""
        place, e, grid, blame = suspect.place, suspect.node, suspect.grid, suspect.blame
        if not (where := grid.full(blame) != 0).any():
            return
        indices = {axis: grid.full(at)[where] for axis, at in grid.indices.items()}
        never = np.zeros(where.sum(), int)
        times = [indices.get(s.index, never) * (-1 if s.reverse else 1) for s in place.scans]
        is_input = isinstance(e, Read) and e.tensor not in self._places
        keys = [grid.full(grid.known[i])[where] for i in e.args] if is_input else times
        keys = [*keys, *indices.values(), never]
        first = int(np.lexsort(keys[::-1])[0])
        when: list[float] = [place.positions[0]]
        for time, position in zip(times, place.positions[1:]):
            when += [int(time[first]), position]
        # An input comes before all that is computed, and a fault that is not understood after it.
        rank = 0 if is_input else 1 if is_reproduced else 2
        key = (rank, *(() if is_input else (*when, *order)), *(int(k[first]) for k in keys))
        if self.fault is None or key < self.fault.key:
            point = Grid({axis: at[first] for axis, at in indices.items()})
            path = self._path(int(grid.full(blame)[where][first]))
            around = self._mark_around(place.stage)
            kind: Kind = "input" if is_input else "made" if is_reproduced else "reordered"
            stage = place.stage
            # The conversion into an output stands at the signature. Its statement says more.
            if (source := copied(stage)) in self._places and source and not is_gradient(stage):
                if source.name == stage.tensor.name and isinstance(stage, ir.Define):
                    stage = replace(stage, span=self._places[source].stage.span)
            self.fault = Fault(key, kind, stage, e, suspect.mark, around, point, path, terms)


def _culprits(e: Expr, grid: Grid) -> tuple[list[tuple[Expr, Array]], Array]:
    """The operands that `e` blames and where it does, and where one of those is NaN."""
    known, result = grid.known, grid.known[e]
    match e:
        case Marked():
            return [(e.value, np.asarray(True))], np.isnan(result)
        case Apply("select", (condition, a, b)):
            return [(a, known[condition]), (b, ~known[condition])], np.isnan(result)
    floats = [arg for arg in e.args if arg.dtype.is_float]
    from_nan = _any_of(np.isnan(known[arg]) for arg in floats)
    is_extreme = isinstance(e, Apply) and e.op in ("maximum", "minimum")
    infinite = [known[a] == result if is_extreme else np.isinf(known[a]) for a in floats]
    guilty = [np.where(from_nan, np.isnan(known[a]), inf) for a, inf in zip(floats, infinite)]
    return list(zip(floats, guilty)), from_nan
