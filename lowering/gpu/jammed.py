"""Lowers a stage that `overlap` finds, by unroll-and-jam: each thread takes a box of points.

    y[t] = sum[r < 3](x[t + r] * w[r])   ->   x0 = x[thread * 4 + lane4]
                                              x1 = x[thread * 4 + 4 + lane2]
                                              w0 = w[lane4]
                                              y[thread * 4 + lane4] = twelve products of their lanes

The points are written out before reads become loads. Equal reads are then one node, each has the
guard that its own subscripts need, and a box that hangs over the end of an axis reads zeros. Loads
of adjacent elements join into aligned vectors. The processor's cache serves the reuse between
threads, so there is no shared memory and no barrier.

A team of adjacent threads may share the terms of a box, and combines them by shuffles. If that
leaves too few threads, the terms are split into parts, which a second stage combines. Sizes that
decide alignment get two versions, as `multiples` explains.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from einsmith.frontend.ir import algebra, build, reducers, rewrite
from einsmith.frontend.ir import program as ir
from einsmith.frontend.ir.dtypes import BOOL, F32
from einsmith.frontend.ir.nodes import (
    ONE,
    TRUE,
    ZERO,
    Expr,
    Reduce,
    Tensor,
    Var,
    const,
    product,
)
from einsmith.lowering.gpu import jam_factors, parts, steps
from einsmith.lowering.gpu.jam_factors import Jam, Model, split_constant, vector_width
from einsmith.lowering.gpu.multiples import Multiples, worth_assuming
from einsmith.lowering.gpu.thread_block import ThreadBlock
from einsmith.lowering.loop_ir import loops, traverse
from einsmith.lowering.loop_ir.loops import (
    Assign,
    Block,
    Buffer,
    Collective,
    Kernel,
    Lane,
    Load,
    Local,
    Store,
    lane_at,
    load,
)
from einsmith.lowering.nests import accumulate, vectors
from einsmith.lowering.nests.accumulate import Accumulator
from einsmith.lowering.nests.from_stage import Sink
from einsmith.lowering.nests.nest import Result
from einsmith.lowering.nests.storage import View, with_loads
from einsmith.lowering.target import Gpu

_VECTOR = 4
"""The elements of which sizes are assumed to be multiples, in one version."""
_MAX_CHAIN_LENGTH = 2048
"""How many additions a thread may chain in `f32`. A longer sum is one of such chains, in
`f64` if there are more than this of them."""

Point = dict[Var, Expr]


class Jammed:
    def __init__(
        self, stage: ir.Define, views: Mapping[Tensor, View], sink: Sink, target: Gpu
    ) -> None:
        """`sink` is that of the stage's own tensor."""
        self.stage, self.views, self.target = stage, views, target
        self.reduction = e = next(iter(parts.reductions(stage.value)), None)
        self.body, self.guard = (
            (e.body, self._needed_guard(e)) if e is not None else (stage.value, TRUE)
        )
        term = [with_loads(x, views) for x in (self.body, self.guard)]
        store = Store(sink.view.buffer, sink.view.offset([a.value for a in stage.axes]), self.body)
        loads = traverse.loads(*term)
        self.kept = _thread_order([a for a in stage.axes if a.extent is not ONE], loads, store)
        self.reduced = list(e.axes if e is not None else ())
        if e is not None and not e.reducer.positional:
            self.reduced = vectors.in_loop_order(e.axes, loads)
        axes, offsets = [*self.kept, *self.reduced], [store.offset, *(x.offset for x in loads)]

        def model(multiples: Multiples) -> Model:
            kept, reduced = multiples.axes(self.kept), multiples.axes(self.reduced)
            own = [multiples.rewritten(x) for x in term]
            at = replace(store, offset=multiples.rewritten(store.offset))
            return Model(kept, reduced, own, e.reducer if e is not None else None, at, target)

        def alignment(multiples: Multiples) -> int:
            own = map(multiples.rewritten, offsets)
            slopes = [algebra.split(x, axis)[0] for x in own for axis in x.free]
            lengths = [axis.extent for axis in multiples.axes(self.reduced[-1:])]
            return sum(x % _VECTOR is ZERO for x in (*slopes, *lengths))

        aligned = worth_assuming(offsets, axes, _VECTOR, alignment)
        versions = [(aligned, aligned.condition)]
        versions += [(Multiples(), ~aligned.condition)] if aligned.parameters else []
        # The versions share their partial results, so the usual one decides how many there are.
        versions.sort(key=lambda version: not rewrite.hint(version[1]))
        self._versions: list[tuple[Multiples, Expr, Jam]] = []
        count = None
        for multiples, runs in versions:
            jam = model(multiples).best(count)
            factors = {a: jam.factors[own] for a, own in zip(axes, multiples.axes(axes))}
            self._versions.append((multiples, runs, replace(jam, factors=factors)))
            count = jam.parts
        self.parts = count or 1

    def _needed_guard(self, e: Reduce) -> Expr:
        """That of the reduction, without the conditions whose failure makes the term zero."""
        if e.reducer is not reducers.SUM:
            return e.guard
        body = with_loads(e.body, self.views)
        return build.all_of(c for c in build.conjuncts(e.guard) if not _vanishes(body, c))

    def split(self) -> tuple[Tensor, ir.Define] | None:
        """If the terms are split: the tensor of partial results, and the stage that joins them."""
        return parts.split(self.stage, const(self.parts))

    def kernels(self, sink: Sink) -> list[Kernel]:
        """`sink` is for the tensor that `split` gives, if it gives one."""
        return [_Version(self, *version).kernel(sink) for version in self._versions]


class _Version:
    """The kernel for the calls in which `runs` holds, which implies `multiples`."""

    def __init__(self, owner: Jammed, multiples: Multiples, runs: Expr, jam: Jam) -> None:
        self.owner, self.multiples, self.jam = owner, multiples, jam
        self.thread_block = ThreadBlock(owner.target, jam_factors.THREADS)
        grid = [const(jam.parts), *self._counts(owner.kept)]
        threads = product(grid) * jam.team
        self.task = Var("task", build.where(runs, algebra.ceildiv(threads, jam_factors.THREADS)))
        number = self.task.value * jam_factors.THREADS + self.thread_block.thread
        self.member, self.exists = number % jam.team, TRUE
        if threads % jam_factors.THREADS is not ZERO:
            # Spare threads repeat the last box, as they must take part in shuffles.
            self.exists, number = number < threads, build.minimum(number, threads - 1)
        part, *box = algebra.unravel(number // jam.team, grid)
        # The remainder changes nothing, but gives the algebra the bounds.
        self.part = part % jam.parts
        self.results = self._points(owner.kept, box)

    def _counts(self, axes: Iterable[Var]) -> list[Expr]:
        """The number of boxes along each of `axes`."""
        extents = ((self.multiples.rewritten(a.extent), self.jam.factors[a]) for a in axes)
        return [algebra.ceildiv(extent, factor) for extent, factor in extents]

    def _points(self, axes: Sequence[Var], box: Sequence[Expr]) -> list[Point]:
        factors = [self.jam.factors[axis] for axis in axes]
        ranges = ([at * size + n for n in range(size)] for at, size in zip(box, factors))
        return [dict(zip(axes, point)) for point in itertools.product(*ranges)]

    def _at(self, e: Expr, point: Point) -> Expr:
        """An expression of the tensor IR at one point, with loads."""
        placed = rewrite.substitute(e, point)
        return self.multiples.rewritten(with_loads(placed, self.owner.views))

    def kernel(self, sink: Sink) -> Kernel:
        owner, e, stage = self.owner, self.owner.reduction, self.owner.stage
        body, totals = self._reduce(e) if e is not None else ([], [ZERO] * len(self.results))
        values, stores = [], []
        for point, total in zip(self.results, totals):
            indices = [point.get(axis, ZERO) for axis in stage.axes]
            inside = self.multiples.rewritten(build.in_range(indices, stage.tensor.shape))
            if self.jam.parts > 1:
                indices, value = [self.part, *indices], total
            else:
                value = self._at(
                    rewrite.replace(stage.value, {e: total} if e is not None else {}), point
                )
            offset = self.multiples.rewritten(sink.view.offset(indices))
            values.append(value)
            stores.append(Store(sink.view.buffer, offset, value, inside, overwrite=sink.overwrite))
        fetched, values = _with_vectors(values, owner.target)
        registers = [Local("value", value.dtype, Lane(1)) for value in values]
        stores = [replace(store, value=register) for store, register in zip(stores, registers)]
        finish = [*_assigned(fetched), Assign(dict(zip(registers, values)))]
        finish += _joined_stores(stores, owner.target)
        body += loops.when(self.exists & self.member.equals(0), finish)
        return self.thread_block.launch_as_it_is(self.task, body)

    def _reduce(self, e: Reduce) -> tuple[Block, list[Expr]]:
        """The loops over this thread's terms, and then the total of each of its results."""
        owner, jam = self.owner, self.jam
        position = algebra.ravel(e.axes, (axis.extent for axis in e.axes))
        term = Result(Store(Buffer("", e.dtype, ONE), ZERO, owner.body), e.reducer, TRUE, position)
        if owner.guard is not TRUE or jam.team > 1:
            # An accumulator must know whether it may get no terms, as a member of a team may.
            term = replace(term, guard=Local("counts", BOOL, Lane(1)))
        counts = self._counts(owner.reduced)
        count, shares = product(counts), jam.team * jam.parts
        turns = algebra.ceildiv(count, shares)
        chain = max(1, _MAX_CHAIN_LENGTH // len(self._points(owner.reduced, counts)))
        is_long = e.reducer is reducers.SUM and e.dtype is F32 and turns.bounds[1] > chain
        wide = is_long and turns.bounds[1] > chain * _MAX_CHAIN_LENGTH
        totals = [Accumulator(term, Lane(1), wide) for _ in self.results]
        sums = [Accumulator(term, Lane(1), wide=False) for _ in totals] if is_long else totals
        if shares == 1 and not is_long:
            indices = [Var(axis.name, n) for axis, n in zip(owner.reduced, counts)]
            before, step = self._step([i.value for i in indices], indices, sums, position)
            main = loops.loops(indices, step)
        else:
            first = self.part * turns * jam.team + self.member
            own = turns
            if count % shares is not ZERO:
                own = build.minimum(algebra.ceildiv(count - first, jam.team), turns)
            run = Var("run", algebra.ceildiv(own, chain) if is_long else ONE)
            turn = Var("turn", build.minimum(own - run.value * chain, chain) if is_long else own)
            at = first + (run.value * chain + turn.value) * jam.team
            box = algebra.unravel(at, counts)
            before, step = self._step(box, [run, turn], sums, position)
            main = loops.loop(turn, step)
            if is_long:
                merges = (a.step(b.state[0], TRUE, ZERO) for a, b in zip(totals, sums))
                merge = Assign({x: value for each in merges for x, value in each.items()})
                main = loops.loop(run, [accumulate.start(sums), *main, merge])
        block: Block = [accumulate.start(totals), *before, *main]
        for distance in (1 << n for n in range(jam.team.bit_length() - 1)):
            for total in totals:
                theirs = [Local("theirs", x.dtype, total.lane) for x in total.state]
                pairs = zip(total.state, theirs)
                block += [Collective("shuffle", (b,), (a, const(distance))) for a, b in pairs]
                block.append(Assign(total.merged(theirs)))
        return block, [build.cast(total.lanes(), e.dtype) for total in totals]

    def _step(
        self,
        box: Sequence[Expr],
        indices: Sequence[Var],
        sums: Sequence[Accumulator],
        position: Expr,
    ) -> tuple[Block, Block]:
        """The loads that no loop over `indices` changes, and the update by one box of terms."""
        owner = self.owner
        # The loops keep each index within its count, which these tell the algebra.
        known = [Var("box", n) for n in self._counts(owner.reduced)]
        term = owner.body, owner.guard, position if sums[0].reducer.positional else ZERO
        terms = [
            self._at(e, result | point)
            for point in self._points(owner.reduced, [index.value for index in known])
            for result in self.results
            for e in term
        ]
        fetched, terms = _with_vectors(terms, owner.target)
        values = dict(zip(known, box))
        fetched = {x: _recombined(rewrite.substitute(e, values)) for x, e in fetched.items()}
        states: list[tuple[Expr, ...]] = [accumulator.state for accumulator in sums]
        placed = (rewrite.substitute(e, values) for e in terms)
        for n, (value, guard, at) in enumerate(zip(placed, placed, placed)):
            own = n % len(sums)
            states[own] = steps.stepped(sums[own], states[own], value, guard, at)
        update = Assign({x: e for a, state in zip(sums, states) for x, e in zip(a.state, state)})
        fixed = {x: e for x, e in fetched.items() if e.free.isdisjoint(indices)}
        moving: dict[Expr, Expr] = {x: e for x, e in fetched.items() if x not in fixed}
        # Each of these is loaded where it is first used, so that few are held at once.
        return _assigned(fixed), [update.map(lambda e: rewrite.replace(e, moving))]


def _thread_order(axes: Sequence[Var], loads: Sequence[Load], store: Store) -> list[Var]:
    """Adjacent threads access adjacent elements, and the threads of a block share what they can."""
    loads = list({(x.buffer, split_constant(x.offset)[0]): x for x in loads}.values())
    order = vectors.in_loop_order(vectors.in_loop_order(axes, [store]), loads)
    last = vectors.in_loop_order(order, [*loads, store])[-1:]
    return [axis for axis in order if axis not in last] + last


def _vanishes(term: Expr, condition: Expr) -> bool:
    """Whether `term` is zero where `condition` fails, as the loads that it guards are."""
    guarded = [x for x in traverse.loads(term) if condition in build.conjuncts(x.guard)]
    return build.is_constant(rewrite.replace(term, {x: const(0, x.dtype) for x in guarded}), 0)


def _recombined(e: Expr) -> Expr:
    return load(e.buffer, algebra.recombine(e.offset), e.guard) if isinstance(e, Load) else e


def _assigned(values: Mapping[Local, Expr]) -> Block:
    """One statement for each register, as their lanes differ."""
    return [Assign({register: value}) for register, value in values.items()]


def _aligned_groups(
    accesses: Iterable[Load | Store], target: Gpu
) -> dict[tuple[Buffer, Expr, Expr], dict[int, Load | Store]]:
    """The accesses of one guard in each widest aligned vector, by their places in it."""
    groups: defaultdict[tuple[Buffer, Expr, Expr], dict[int, Load | Store]] = defaultdict(dict)
    for access in accesses:
        base, shift = split_constant(access.offset)
        place = shift % vector_width(access.buffer, base, target)
        groups[access.buffer, access.offset - place, access.guard][place] = access
    return groups


def _with_vectors(roots: Sequence[Expr], target: Gpu) -> tuple[dict[Local, Expr], list[Expr]]:
    """Registers for the loads of `roots`, and `roots` in terms of those.

    A vector may hold elements that nothing needs. They lie in the same aligned 16 bytes as one
    that exists, so loading them cannot fault.
    """
    plain = [
        x for x in traverse.loads(*roots) if not (x.offset.reads_memory or x.guard.reads_memory)
    ]
    fetched: dict[Local, Expr] = {}
    replacements: dict[Expr, Expr] = {}
    for (buffer, offset, guard), members in _aligned_groups(plain, target).items():
        lane = Lane(1 << (min(members) ^ max(members)).bit_length())
        first = min(members) // lane.width * lane.width
        register = Local(buffer.name, buffer.dtype, lane, buffer.bounds)
        fetched[register] = load(buffer, offset + first + lane.value, guard)
        for place, member in members.items():
            assert isinstance(member, Load)
            replacements[member] = lane_at(register, lane, place - first)
    return fetched, [rewrite.replace(root, replacements) for root in roots]


def _joined_stores(stores: Sequence[Store], target: Gpu) -> Block:
    """`stores` of registers, with one in place of those that fill an aligned vector."""
    block: Block = []
    for members in _aligned_groups(stores, target).values():
        lane = Lane(1 << (min(members) ^ max(members)).bit_length())
        own = [store for _, store in sorted(members.items()) if isinstance(store, Store)]
        if len(own) < lane.width:
            block += own
            continue
        value = own[-1].value
        for n, store in reversed(list(enumerate(own[:-1]))):
            value = build.select(lane < n + 1, store.value, value)
        block.append(replace(own[0], offset=own[0].offset + lane.value, value=value))
    return block
