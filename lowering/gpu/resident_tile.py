"""The code in which one thread takes its share of a tile through all the stages of a plane.

For `s[i] = sum(x[i, j])` and `y[i, j] = x[i, j] / s[i]`, with a warp for each row of 256:

    x = x[row * 256 + member * 4 + lane4]
    x.1 = x[row * 256 + member * 4 + lane4 + 128]
    s = reduce_add(x + x.1), and then five shuffles
    y[row * 256 + member * 4 + lane4] = x / s
    y[row * 256 + member * 4 + lane4 + 128] = x.1 / s

All loads come first, so they are in flight together. A reduction across a task's tiles, such as the
gradient of a norm's scale, stays in registers until the last of them. A point past the end of the
tile loads from one inside it, and neither counts nor is stored.
"""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from einsmith.frontend.ir import algebra, build, rewrite
from einsmith.frontend.ir.nodes import TRUE, ZERO, Expr, Var, product
from einsmith.lowering.gpu.planes import Member, Plane, Role
from einsmith.lowering.gpu.shares import Share
from einsmith.lowering.gpu.teams import Team
from einsmith.lowering.gpu.thread_block import ThreadBlock, substituted
from einsmith.lowering.gpu.thread_mapping import ThreadMapping, in_vectors
from einsmith.lowering.loop_ir import loops, traverse
from einsmith.lowering.loop_ir.loops import BARRIER, Assign, Block, Lane, Load, Local
from einsmith.lowering.nests.accumulate import Accumulator, start
from einsmith.lowering.nests.nest import Result, upper

_MAX_CHAIN_LENGTH = 512
"""How many terms a register takes before it is added to a partial result in memory."""

_Step = tuple[int, int]
"""One of a thread's rows, and one of its vectors in that row."""


class _Place(NamedTuple):
    """Where a step is along the rows, or along the columns."""

    values: Mapping[Var, Expr]
    inside: Expr
    nearest: Mapping[Var, Expr]
    """The `values` if they are `inside` the tile, and else others that are."""


class ResidentTile:
    def __init__(self, plane: Plane, share: Share, block: ThreadBlock) -> None:
        self._share, self._lane = share, Lane(share.width)
        if plane.columns:
            plane = replace(plane, nest=in_vectors(plane.nest, plane.columns[-1], self._lane)[0])
        self._plane, self._block = plane, block
        self._results = dict(zip(plane.members, plane.nest.results))
        self._members = {member.register: member for member in plane.members}
        self._read = {load.buffer for load in plane.nest.loads}
        self._teams = {
            (False, True): (row := Team(block, share.team, 1)),
            (True, False): (column := Team(block, block.size // share.team, share.team)),
            (True, True): Team(block, block.size, 1),
        }
        """By whether they reduce along the rows, and along the columns."""
        self._first = column.member.equals(0), row.member.equals(0)
        self.fits: Expr = TRUE
        """Whether the threads cover the tile."""
        self._places: list[list[_Place]] = []
        sides = (plane.rows, column, share.rows), (plane.columns, row, share.vectors)
        for axes, team, count in sides:
            mapping = ThreadMapping(axes, Lane(1))
            self.fits &= upper(mapping.count) <= count * team.size
            positions = (team.member + n * team.size for n in range(count))
            self._places.append([_place(mapping, position) for position in positions])
        self._registers: dict[tuple[Member, _Step], Expr] = {}
        self._loaded: dict[Expr, Expr] = {}
        self._accumulators = {
            member: self._new_accumulators(member) for member in plane.members if member.reduces
        }

    def tiles(self, counters: Mapping[Var, bool]) -> Block:
        """All the tiles of a task. `counters` says of each whether it runs along the rows."""
        longest = max(1, _MAX_CHAIN_LENGTH // (self._share.rows * self._share.vectors))
        spanned = list(counters)
        if product(counter.extent for counter in spanned).bounds[1] > longest:
            spanned = spanned[-1:]
        lasting = [
            member
            for member in self._accumulators
            if spanned
            and all(
                (member.rows if counters[c] else member.columns) is Role.REDUCED for c in spanned
            )
        ]
        tile = self._tile(lasting)
        if not lasting:
            return loops.loops(counters, tile)
        outer = [counter for counter in counters if counter not in spanned]
        firsts: dict[Var, Expr] = dict.fromkeys(spanned, ZERO)
        if (last := spanned[-1]).extent.bounds[1] > longest:
            outer.append(run := Var("run", algebra.ceildiv(last.extent, longest)))
            firsts[last] = run.value * longest
            spanned = [Var(last.name, build.minimum(last.extent - firsts[last], longest))]
            tile = substituted(tile, {last: firsts[last] + spanned[0].value})
        begin = start([a for member in lasting for a in self._accumulators[member].values()])
        end = substituted([*self._finished(lasting), BARRIER], firsts)
        return loops.loops(outer, [begin, *loops.loops(spanned, tile), *end])

    def _tile(self, lasting: Sequence[Member]) -> Block:
        """One tile. The `lasting` members only take in its terms."""
        block = self._loads()
        members = sorted(self._plane.members, key=lambda member: member.level)
        for _, level in itertools.groupby(members, lambda member: member.level):
            ending = []
            for member in level:
                if not member.reduces:
                    block += self._elementwise(member)
                    continue
                if member not in lasting:
                    block.append(start(list(self._accumulators[member].values())))
                    ending.append(member)
                block += self._accumulated(member)
            block += self._finished(ending)
        return block + [BARRIER] * (BARRIER in traverse.statements(block))

    def _steps(self, member: Member, roles: Sequence[Role]) -> list[_Step]:
        """The steps along the sides on which the member has one of `roles`."""
        rows = self._share.rows if member.rows in roles else 1
        vectors = self._share.vectors if member.columns in roles else 1
        return list(itertools.product(range(rows), range(vectors)))

    def _point(self, step: _Step) -> dict[Var, Expr]:
        rows, columns = self._places
        return {**rows[step[0]].nearest, **columns[step[1]].nearest}

    def _loads(self) -> Block:
        """All that move with the rows, unless their place depends on a member.

        Those along the columns alone are the same in every row, and so come from the cache.
        """
        plane, block = self._plane, Block()
        for step in itertools.product(range(self._share.rows), range(self._share.vectors)):
            for load in plane.loads:
                is_early = load in plane.streams or not load.free.isdisjoint(plane.rows)
                if is_early and not any(x.buffer in self._members for x in traverse.loads(load)):
                    own = rewrite.substitute(load, self._point(step))
                    if isinstance(own, Load) and own not in self._loaded:
                        lane = loops.lane_of(own) or Lane(1)
                        register = Local(own.buffer.name, own.dtype, lane, own.bounds)
                        block.append(Assign({register: rewrite.replace(own, self._loaded)}))
                        self._loaded[own] = register
                        self._block.loaded_early.add(own.buffer)
        return block

    def _at(self, member: Member, step: _Step) -> Result:
        """The member's result at one step, over the registers."""

        def from_register(e: Expr) -> Expr | None:
            source = self._members.get(e.buffer) if isinstance(e, Load) else None
            return None if source is None else self._registers[source, _kept(source, step)]

        def placed(e: Expr) -> Expr:
            e = rewrite.replace(rewrite.substitute(e, self._point(step)), self._loaded)
            return rewrite.transform(e, from_register)

        return self._results[member].map(placed)

    def _elementwise(self, member: Member) -> Block:
        block: Block = []
        for step in self._steps(member, [Role.KEPT]):
            block += self._produced(member, step, self._at(member, step).store.value)
        return block

    def _produced(self, member: Member, step: _Step, value: Expr) -> Block:
        """Puts a value of the member in a register, and in memory if other groups need it."""
        lane = self._lane if member.columns is Role.KEPT else Lane(1)
        register = Local(member.tensor.name, value.dtype, lane, value.bounds)
        self._registers[member, step] = build.cast(register, member.tensor.dtype)
        block: Block = [Assign({register: value})]
        if member.is_stored:
            sides = zip((member.rows, member.columns), self._places, step, self._first)
            guard = build.all_of(
                p[n].inside if role is Role.KEPT else first for role, p, n, first in sides
            )
            store = replace(self._results[member].store, value=register, guard=guard)
            values = {**self._places[0][step[0]].values, **self._places[1][step[1]].values}
            block.append(replace(store, offset=rewrite.substitute(store.offset, values)))
        return block

    def _new_accumulators(self, member: Member) -> dict[_Step, Accumulator]:
        lane = Lane(1) if member.columns is Role.ABSENT else self._lane
        steps = self._steps(member, [Role.KEPT])
        return {step: Accumulator(self._results[member], lane, False) for step in steps}

    def _accumulated(self, member: Member) -> Block:
        block: Block = []
        for step in self._steps(member, [Role.KEPT, Role.REDUCED]):
            term, accumulator = (
                self._at(member, step),
                self._accumulators[member][_kept(member, step)],
            )
            sides = zip((member.rows, member.columns), self._places, step)
            counts = build.all_of(
                [term.guard, *(p[n].inside for role, p, n in sides if role is Role.REDUCED)]
            )
            lifted = accumulator.reducer.lift(term.store.value, term.position)
            state = [
                build.select(counts, build.cast(e, x.dtype), accumulator.start[x])
                for e, x in zip(lifted, accumulator.state)
            ]
            block.append(Assign(accumulator.merged(state)))
        return block

    def _finished(self, members: Sequence[Member]) -> Block:
        """Combines the accumulators of `members` across lanes and threads, all at once."""
        block: Block = []
        totals: dict[Team, dict[tuple[Member, _Step], Accumulator]] = {}
        for member in members:
            team = self._teams[member.rows is Role.REDUCED, member.columns is Role.REDUCED]
            for step, total in self._accumulators[member].items():
                if member.columns is Role.REDUCED and self._lane.width > 1:
                    vector, total = total, Accumulator(self._results[member], Lane(1), False)
                    block.append(Assign(dict(zip(total.state, vector.across_lanes([])))))
                totals.setdefault(team, {})[member, step] = total
        for team, own in totals.items():
            block += team.combine(list(own.values()), any(m.register in self._read for m, _ in own))
            for (member, step), total in own.items():
                block += self._produced(member, step, total.lanes())
        return block


def _kept(member: Member, step: _Step) -> _Step:
    """The step of the member's own result that a step of the plane belongs to."""
    return step[0] * (member.rows is Role.KEPT), step[1] * (member.columns is Role.KEPT)


def _place(mapping: ThreadMapping, position: Expr) -> _Place:
    values, _ = mapping.at(position)
    # No axis is empty. To say so keeps this arithmetic within 32 bits.
    last = {axis: build.maximum(axis.extent - 1, 0) for axis in values}
    inside = build.all_of(values[a] <= last[a] for a in values) if values else position.equals(0)
    return _Place(values, inside, {a: build.minimum(values[a], last[a]) for a in values})
