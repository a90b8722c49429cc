"""Chooses how many neighbours a thread takes along each axis, and which threads share a result.

A box of points that one thread takes loads each element once, and computes each subexpression once
for the axes that it depends on. In `y[t] = sum[r < 7](x[t + r] * w[r])`, a box of 4 by 7 makes 28
products out of 10 elements of `x`. The model counts the instructions of a box and the lines that
its loads touch, and a search climbs from one box to a better.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from einsmith.frontend.ir import algebra, rewrite
from einsmith.frontend.ir.dtypes import F64, I64
from einsmith.frontend.ir.nodes import TRUE, ZERO, Apply, Const, Expr, Reducer, Var
from einsmith.lowering import cost
from einsmith.lowering.gpu import parts
from einsmith.lowering.gpu.thread_block import WARP
from einsmith.lowering.loop_ir import traverse
from einsmith.lowering.loop_ir.loops import Buffer, Load, Store
from einsmith.lowering.nests import vectors
from einsmith.lowering.target import Gpu

THREADS = 256
"""Those of a block, which share what their processor's cache holds."""
_FACTORS = (1, 2, 4, 8, 16)
_DIVISORS = (3, 7)
"""These too are weighed where they leave no rest."""
_TEAMS = (8, WARP)
_MAX_WHOLE = 40
"""An axis up to this long may be taken whole."""
_MAX_REGISTERS = 94
"""For results and operands, of the 128 that a thread has."""
_MAX_INSTRUCTIONS = 2500
"""In one box. A longer loop would not stay in the instruction cache."""
_MIN_TURNS_PER_PART = 4
_LINE_BYTES, _SECTOR_BYTES = 128, 32
"""A processor's cache serves one line in a cycle, and fetches sectors."""
_L2_BYTES_PER_CYCLE = 24
"""What one processor gets from the common cache."""
_SCHEDULERS = 4
_BUSY_WARPS = 16
"""With fewer on a processor, it waits for some of their latencies."""
_THREAD_INSTRUCTIONS, _LOOP_INSTRUCTIONS = 50, 6
_DIVISION_INSTRUCTIONS, _ADDRESS_INSTRUCTIONS, _SEARCH_INSTRUCTIONS = 8, 5, 6

Box = tuple[int, ...]


@dataclass(frozen=True)
class Jam:
    factors: Mapping[Var, int]
    """The size of a thread's box along each axis. That along a reduced axis divides its extent."""
    team: int
    """How many adjacent threads share the terms of one box of results."""
    parts: int
    """How many teams do, each of which stores partial results."""


@dataclass(frozen=True, eq=False)
class _Family:
    """Accesses whose offsets differ by constants."""

    size: int
    """The bytes of an element."""
    strides: Mapping[Var, int | None]
    """The usual one along each axis that moves it, or None where that varies."""
    alignments: Mapping[Var | None, int]
    """What is known to divide each stride, and under None the rest of the offset."""
    variable: frozenset[Var]
    """The axes whose strides are known only at run time, so that each step needs an address."""
    shifts: tuple[int, ...]
    is_guarded: bool


@dataclass
class _Work:
    """What a thread does, either once or in each turn of its loop over the terms."""

    instructions: float
    lines: float = 0
    """Those of the cache that its warp's accesses touch."""
    registers: float = 0


class Model:
    def __init__(
        self,
        kept: Sequence[Var],
        reduced: Sequence[Var],
        term: Sequence[Expr],
        reducer: Reducer | None,
        store: Store,
        target: Gpu,
    ) -> None:
        """The axes are in loop order. `term` is the body, and then any guard."""
        self.kept, self.reduced, self.reducer, self.target = kept, reduced, reducer, target
        self.axes = [*kept, *reduced]
        self._lengths = {axis: cost.length(axis) for axis in self.axes}
        self._loads = _families(traverse.loads(*term), target)
        (self._store,) = _families([store], target)
        self._operations: defaultdict[frozenset[Var], float] = defaultdict(float)
        self._choices: defaultdict[frozenset[Var], float] = defaultdict(float)
        for e in rewrite.walk(*term, enter=lambda e: e.reads_memory and not isinstance(e, Load)):
            if isinstance(e, Apply) and e.reads_memory:
                if e.op == "select" and not e.args[0].reads_memory:
                    self._choices[e.args[0].free] += 1
                self._operations[e.free] += _instructions(e)
        self._result_bytes = term[0].dtype.size
        self._state = -(-self._result_bytes // 4) + bool(reducer and reducer.positional)
        if reducer:
            update = _SEARCH_INSTRUCTIONS if reducer.positional else not _is_product(term[0])
            self._operations[frozenset(self._lengths)] += update

    def best(self, count: int | None = None) -> Jam:
        """With a `count`, only that number of parts is weighed."""
        teams = [1, *(n for n in _TEAMS if cost.points(self.reduced) >= 2 * n)]
        options = [self.options(axis) for axis in self.axes]

        @functools.cache
        def rate(team: int, box: Box) -> tuple[float, Jam]:
            return self.rate(dict(zip(self.axes, box)), team, count)

        def steps(box: Box) -> Iterator[Box]:
            for n, own in enumerate(options):
                yield from ((*box[:n], factor, *box[n + 1 :]) for factor in own)

        def trades(box: Box) -> Iterator[Box]:
            """Registers limit a good box, so one side may grow only while another shrinks."""
            for smaller in (other for other in steps(box) if other < box):
                sizes = ((other, math.prod(other) / math.prod(box)) for other in steps(smaller))
                yield from (other for other, ratio in sizes if 0.7 < ratio <= 2)

        def climb(team: int, box: Box, moves: Callable[[Box], Iterator[Box]]) -> tuple[int, Box]:
            while (best := min((box, *moves(box)), key=lambda x: rate(team, x)[0])) != box:
                box = best
            return team, box

        peaks = [climb(team, (1,) * len(options), steps) for team in teams]
        peaks.sort(key=lambda peak: rate(*peak)[0])
        peaks = [climb(*climb(*peak, trades), steps) for peak in peaks[:2]]
        return min((rate(*peak) for peak in peaks), key=lambda rated: rated[0])[1]

    def options(self, axis: Var) -> list[int]:
        length = self._lengths[axis]
        factors = {n for n in (*_FACTORS, *_DIVISORS) if axis.extent % n is ZERO}
        # Only a kept axis can leave a last box that is not full.
        factors |= {n for n in _FACTORS if axis in self.kept}
        factors = {n for n in factors if n <= length}
        whole = [length] if isinstance(axis.extent, Const) and length <= _MAX_WHOLE else []
        return sorted({*factors, *whole})

    def rate(self, factors: Mapping[Var, int], team: int, count: int | None) -> tuple[float, Jam]:
        """The cycles that the stage takes in `count` parts, or else in the best number of them."""
        counts = {axis: -(-n // factors[axis]) for axis, n in self._lengths.items()}
        results = math.prod(factors[axis] for axis in self.kept)
        is_huge = results > _MAX_REGISTERS or math.prod(factors.values()) > _MAX_INSTRUCTIONS
        if is_huge or self._breaks_order(factors, counts):
            return math.inf, Jam(factors, team, 1)
        looped = {axis for axis in self.reduced if counts[axis] > 1}
        turn, once = self._work(factors, counts, looped, team)
        once.instructions += results * (2 + 2 * self._state * math.log2(team))
        # A value that is loaded near its uses takes a register for only a part of the box.
        registers = once.registers * 0.7
        if looped:
            registers = results * self._state + once.registers + turn.registers * 0.5
        length = turn.instructions + once.instructions
        excess = max(1, registers / _MAX_REGISTERS, length / _MAX_INSTRUCTIONS) ** 4
        boxes, turns = (math.prod(counts[a] for a in axes) for axes in (self.kept, self.reduced))
        reach, sharing = self._reach_of_block(factors, counts, team)
        fetched = sum(_footprint(family, reach) for family in self._loads) * WARP / sharing

        def cycles(count: int) -> float:
            own = -(-turns // (team * count))
            divisions = _DIVISION_INSTRUCTIONS * max(0, len(looped) - 1) * (team * count > 1)
            issue = (own * (turn.instructions + divisions) + once.instructions) / _SCHEDULERS
            cache = max(own * turn.lines + once.lines, fetched / count / _L2_BYTES_PER_CYCLE)
            warps = max(boxes * team * count / WARP / self.target.processors, 1)
            # The last blocks leave a processor partly idle.
            warps *= max(1, _BUSY_WARPS / warps) ** 0.7 * (1 + 2 / max(warps, _BUSY_WARPS))
            total: float = warps * (max(issue, cache) + 0.3 * min(issue, cache)) * excess
            size = boxes * results * self._result_bytes
            return total + parts.combining_cycles(count, size, self.target)

        if count is None:
            # Positions cannot be combined without the values at them.
            is_search = self.reducer is not None and self.reducer.positional
            most = 1 if is_search else turns // (team * _MIN_TURNS_PER_PART)
            threads = self.target.processors * _BUSY_WARPS * WARP
            filling = {max(1, min(most, n * threads // (boxes * team))) for n in (0, 1, 2, 4)}
            count = min(sorted(filling), key=cycles)
        return cycles(count), Jam(factors, team, count)

    def _work(
        self, factors: Mapping[Var, int], counts: Mapping[Var, int], looped: set[Var], team: int
    ) -> tuple[_Work, _Work]:
        """That of a turn of the loop over the `looped` axes, and that outside it."""
        turn, once = _Work(_LOOP_INSTRUCTIONS * bool(looped)), _Work(_THREAD_INSTRUCTIONS)
        for axes, count in self._operations.items():
            work = once if looped.isdisjoint(axes) else turn
            work.instructions += count * math.prod(factors[axis] for axis in axes)
        for axes, count in self._choices.items():
            # A choice by the place in the box is made while compiling.
            if all(counts[axis] == 1 for axis in axes):
                (turn if looped else once).instructions -= count * math.prod(factors.values())
        lanes = [(axis, counts[axis]) for axis in (self.axes if team > 1 else self.kept)]
        for family in (*self._loads, self._store):
            box = tuple((factors[axis], counts[axis] > 1) for axis in family.strides)
            accesses, width, addresses = _accesses(family, box)
            work = once if looped.isdisjoint(family.strides) else turn
            overhangs = any(self._lengths[axis] % factors[axis] for axis in family.strides)
            # A load with a guard first clears its registers.
            each = 2 + width / 2 if family.is_guarded or overhangs else 1
            work.instructions += accesses * each + addresses * _ADDRESS_INSTRUCTIONS
            work.lines += accesses * _lines(family, width, factors, lanes, team, self.reduced)
            if family is not self._store:
                work.registers += accesses * width * family.size / 4 + 2 * addresses * (
                    work is turn
                )
        return turn, once

    def _reach_of_block(
        self, factors: Mapping[Var, int], counts: Mapping[Var, int], team: int
    ) -> tuple[dict[Var, float], float]:
        """How far the threads of one block reach along each axis, and how many they are."""
        reach: dict[Var, float] = {axis: self._lengths[axis] for axis in self.reduced}
        left = THREADS / team
        for axis in reversed(self.kept):
            boxes = min(left, counts[axis])
            reach[axis], left = boxes * factors[axis], left / boxes
        return reach, THREADS / left

    def _breaks_order(self, factors: Mapping[Var, int], counts: Mapping[Var, int]) -> bool:
        """The first of equal terms wins an `argmax`, so a box must hold consecutive ones."""
        if not (self.reducer and self.reducer.positional):
            return False
        outer = [n for n, axis in enumerate(self.reduced) if factors[axis] > 1]
        return bool(outer) and any(counts[axis] > 1 for axis in self.reduced[outer[0] + 1 :])


def _instructions(e: Apply) -> float:
    """For this one operation. A sign costs nothing, and a sum with a product is one with that."""
    is_fused = e.op in ("add", "sub") and any(map(_is_product, e.args))
    if e.op in ("neg", "abs") or is_fused:
        return 0
    cycles = cost.arithmetic(e) - cost.arithmetic(*e.args)
    count = 1 if _is_product(e) else cycles if cost.is_expensive(e) else cycles / cost.OPERATION
    return count * (2 if e.dtype in (F64, I64) else 1)


def _is_product(e: Expr) -> bool:
    return isinstance(e, Apply) and e.op in ("mul", "mul_no_nan")


def split_constant(offset: Expr) -> tuple[Expr, int]:
    shift = algebra.terms(offset).get((), 0)
    return offset - shift, shift


def vector_width(buffer: Buffer, base: Expr, target: Gpu) -> int:
    """The widest vector of which `base` is known to be a multiple."""
    width = max(1, target.vector_bytes // buffer.dtype.size)
    while width > 1 and base % width is not ZERO:
        width //= 2
    return width


def _families(accesses: Sequence[Load | Store], target: Gpu) -> list[_Family]:
    found: defaultdict[tuple[Buffer, Expr], list[tuple[int, bool]]] = defaultdict(list)
    for access in accesses:
        base, shift = split_constant(access.offset)
        found[access.buffer, base].append((shift, access.guard is not TRUE))
    families = []
    for (buffer, base), members in found.items():
        strides = {axis: vectors.stride(base, axis) for axis in base.free}
        slopes: dict[Var | None, Expr] = {a: algebra.split(base, a)[0] for a in base.free}
        slopes[None] = rewrite.substitute(base, dict.fromkeys(base.free, ZERO))
        alignments = {a: vector_width(buffer, slope, target) for a, slope in slopes.items()}
        shifts, guarded = zip(*members)
        variable = frozenset(a for a in base.free if not isinstance(slopes[a], Const))
        families.append(
            _Family(buffer.dtype.size, strides, alignments, variable, shifts, any(guarded))
        )
    return families


@functools.lru_cache(maxsize=1 << 12)
def _accesses(family: _Family, box: tuple[tuple[int, bool], ...]) -> tuple[int, int, int]:
    """How many instructions a box takes for a family, the elements in each, and the addresses.

    `box` has its size along each axis of the family, and whether there are several along that.
    """
    offsets, rows, width, copies = set(family.shifts), {0}, family.alignments[None], 1
    for (axis, stride), (factor, moves) in zip(family.strides.items(), box):
        if stride is None:
            width, copies = 1, copies * factor
            continue
        offsets = {offset + n * stride for offset in offsets for n in range(factor)}
        if axis in family.variable:
            rows = {row + n * stride for row in rows for n in range(factor)}
            width = math.gcd(width, family.alignments[axis])
        elif moves:
            width = math.gcd(width, stride * factor)
    count = len({offset // width for offset in offsets})
    while width > 1 and len({offset // (width // 2) for offset in offsets}) == count:
        width //= 2
    return count * copies, width, len(rows) * copies


def _footprint(family: _Family, reach: Mapping[Var, float]) -> float:
    """The bytes that a box of that `reach` takes from the common cache, in whole sectors."""
    span, rows = 1.0, 1.0
    steps = sorted((abs(stride or _LINE_BYTES), reach[a]) for a, stride in family.strides.items())
    for step, same in itertools.groupby(steps, key=lambda pair: pair[0]):
        count = 1 + sum(length - 1 for _, length in same)
        if step <= span:
            span += step * (count - 1)
        else:
            rows *= count
    return rows * max(span * family.size, _SECTOR_BYTES)


def _lines(
    family: _Family,
    width: int,
    factors: Mapping[Var, int],
    lanes: Sequence[tuple[Var, int]],
    team: int,
    reduced: Sequence[Var],
) -> float:
    """How many lines of the cache a warp touches with one instruction."""
    span, rows = float(width * family.size), 1.0
    left = {True: float(team), False: WARP / team}
    for axis, count in reversed(lanes):
        n = min(left[axis in reduced], count)
        left[axis in reduced] /= n
        stride = family.strides.get(axis, 0)
        step = _LINE_BYTES if stride is None else abs(stride) * factors[axis] * family.size
        if step < max(span, _LINE_BYTES):
            span += step * (n - 1)
        else:
            rows *= n
    if family.is_guarded and span > width * family.size:
        # A window starts anywhere, and so its run often crosses into one more line.
        span += 0.75 * min(span, _LINE_BYTES)
    return max(rows * max(1, span / _LINE_BYTES), 2 if width * family.size >= 16 else 1)
