"""A scan whose state stays in registers: each thread owns some points of it for all the steps.

A step then waits for no global memory:

- A member reads its own points of another from registers. It reads other points, as a stencil does,
  from a ring in shared memory. A reduction adds a thread's points, and then shuffles.
- Operands go through shared memory in chunks of steps. The loads for the next chunk are issued
  before the steps of this one, and what no step changes is loaded once.
- A member is stored only if something outside reads it. A reduction that crosses blocks, or runs
  over the steps, leaves partial results for a combiner.
- The adjoint of a large state does not read its history. The first scan leaves a checkpoint for
  each chunk, and the second replays a chunk into shared memory before it goes back over it.

If a size that must fit a tile varies, the calls in which it does not fit run the plain statements.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from einsmith.frontend.ir import algebra, build, rewrite
from einsmith.frontend.ir import program as ir
from einsmith.frontend.ir.dtypes import BOOL, F32, F64, I64
from einsmith.frontend.ir.nodes import (
    ONE,
    TRUE,
    ZERO,
    Const,
    Expr,
    Param,
    Read,
    Tensor,
    Var,
    const,
    product,
)
from einsmith.lowering.gpu.own_kernels import OwnKernels, keep_row_major, sink_of
from einsmith.lowering.gpu.scans import finite
from einsmith.lowering.gpu.scans.layouts import Layout
from einsmith.lowering.gpu.scans.members import Member, Members
from einsmith.lowering.gpu.scans.stores import joined
from einsmith.lowering.gpu.scans.threads import VECTOR, Point, Threads
from einsmith.lowering.gpu.thread_block import WARP, power_of_two_above
from einsmith.lowering.loop_ir import loops, traverse
from einsmith.lowering.loop_ir.loops import (
    BARRIER,
    Assign,
    Block,
    Buffer,
    Collective,
    For,
    HostLoop,
    Kernel,
    Lane,
    Local,
    Store,
    load,
)
from einsmith.lowering.nests import storage, vectors
from einsmith.lowering.nests.from_stage import Sink
from einsmith.lowering.nests.kernels import GroupCode, KernelBuilder
from einsmith.lowering.target import Gpu

_MAX_CHAIN_LENGTH = 512
"""A sum over more steps than this is moved into an `f64` after each chunk."""
_UNROLL_FACTOR = 2
_MIN_PLAIN_PRODUCTS = 16
"""How many products of a thread's step must gain from a version for finite factors."""


@dataclass(frozen=True, eq=False)
class ResidentScan(ir.Scan, OwnKernels):
    members: Members
    layout: Layout
    stored: Collection[Tensor]
    checkpoints: Mapping[Tensor, Tensor]
    """For the members that it leaves to be replayed, or that it replays."""
    fits: Expr
    plain: ir.Program
    """What runs unless it `fits`: the scan, and then its followers."""

    def code(self, builder: KernelBuilder[Gpu]) -> GroupCode:
        self._place(builder)
        sweep = _Sweep(self, builder)
        kernel = sweep.kernel()
        if self.fits is TRUE:
            return GroupCode([kernel], combiners=sweep.combiners)
        fast = [kernel]
        for stage in sweep.combiners:
            fast += builder.nested(ir.excerpt([stage], [stage.tensor]), {}, {})
        slow = builder.nested(self.plain, {}, {})
        return GroupCode([*_only_if(self.fits, fast), *_only_if(~self.fits, slow)])

    def _place(self, builder: KernelBuilder[Gpu]) -> None:
        """Keeps whole the tensors that a statement outside the scan would find in a ring."""
        followers = self.plain.body[1:]
        outside = {tensor for stage in followers for tensor in ir.written(stage)}
        if self.fits is not TRUE:
            outside.update(*map(ir.sources, followers))
        for tensor in self.plain.outputs:
            if tensor not in self.stored:
                whole = storage.argument(tensor, None)
                size = build.where(~self.fits, tensor.size)
                builder.views[tensor] = replace(whole, buffer=replace(whole.buffer, size=size))
            elif tensor in outside:
                keep_row_major(tensor, builder)


def _only_if(condition: Expr, kernels: Iterable[Kernel]) -> list[Kernel]:
    once = HostLoop(Param("turn", I64, 0, (0, 1)), build.where(condition, ONE))
    return [replace(kernel, loop=once) for kernel in kernels]


class _Sweep:
    """The kernel of one scan."""

    def __init__(self, scan: ResidentScan, builder: KernelBuilder[Gpu]) -> None:
        self.scan, self.builder, self.members = scan, builder, scan.members
        self.threads = threads = Threads(scan.members, scan.layout, builder.target)
        self.block, self.size = threads.block, scan.layout.chunk
        self.combiners: list[ir.Define] = []
        self._index = index = scan.index
        self._chunks = algebra.ceildiv(index.extent, self.size)
        # The first round only loads, and the last loads the last chunk again.
        self._round = Var("round", self._chunks + 1)
        self._chunk = self._in_order(build.maximum(self._round - 1, 0))
        self._next = self._in_order(build.minimum(self._round, self._chunks - 1))
        self._is_even = index.extent % self.size is ZERO
        left = build.minimum(index.extent - self._chunk * self.size, self.size)
        self._slot = Var("step", const(self.size) if self._is_even else left)
        self._step = self._chunk * self.size + self._slot.value
        self._now = Local(index.name, I64, Lane(1), index.bounds)
        """The step again. A choice on a register is never a branch, which would part the code."""
        self._start: dict[Local, Expr] = {}
        self._invariants: dict[Expr, Local] = {}
        self._fetch: dict[Local, Expr] = {}
        self._publish: Block = []
        self._after_chunk: Block = []
        self._end: Block = []
        self._registers: dict[tuple[Tensor, int], dict[Point, Local]] = {}
        self._fetched: dict[Expr, list[Local]] = {}
        self._factors = self._factors_to_check()
        self._finite: set[Expr] = set()
        """What the `_factors` have become at the thread's points."""
        self._staged = {read: self._stage(read) for read in self.members.operands}
        self._rings = {
            tensor: self.block.scratch(
                tensor.name, tensor.dtype, self._ring(tensor) * self._tile(tensor)
            )
            for tensor in self.members.exchanged
        }
        self._depths = self.members.depths | {
            tensor: max(1, self.members.depths[tensor]) for tensor in scan.checkpoints
        }

    def kernel(self) -> Kernel:
        chunk, recall = self._checkpoints(), Block()
        passes = Local("finite", BOOL, Lane(1))
        if self.members.replayed:
            before, after, recall = self._histories()
            factors = {e.tensor for e in self._factors if isinstance(e, Read)}
            checked = [tensor for tensor in self.members.recalled if tensor in factors]
            for tensor in checked:
                # The state before the chunk is one of the factors too.
                first = self._held(tensor, self.members.recalled[tensor]).values()
                if self.members.recalled[tensor]:
                    chunk.append(Assign({passes: passes & finite.all_finite(first)}))
                after.append(
                    Assign({passes: passes & finite.all_finite(self._held(tensor, 0).values())})
                )
            steps = self._members(self.members.replayed, before, after)
            chunk += self._loop(steps, not self.scan.reverse)
        step = self._members(self.members.own, recall, [])
        turn, steps = list(self._publish), self._loop(step, self.scan.reverse)
        if self._factors:
            fetched = [local for read in self._factors for local in self._fetched.get(read, ())]
            constant = [e for e in self._invariants.values() if e in self._finite]
            turn.append(Assign({passes: finite.all_finite([*fetched, *constant])}))
            quick = self._loop(finite.with_plain_products(step, self._finite), self.scan.reverse)
            chunk += finite.in_whole_warp(passes)
            careful = self._loop(step, self.scan.reverse, unrolls=False)
            steps = loops.when(passes, quick) + loops.when(~passes, careful)
        chunk += steps
        turn += [BARRIER, Assign(self._fetch)]
        turn += [*loops.when(self._round >= 1, chunk + self._after_chunk), BARRIER]
        start = self._start | {local: const(0, local.dtype) for local in self._fetch}
        start |= {local: e for e, local in self._invariants.items()}
        body = [Assign(start), *loops.loop(self._round, turn), *self._end]
        return replace(self.block.launch_as_it_is(self.threads.task, body), all_registers=True)

    def _factors_to_check(self) -> list[Expr]:
        """The second factors of `mul_no_nan` that are known before a chunk, if a check pays."""
        members, found, products = self.members, dict[Expr, None](), 0
        for member in members.own:
            for factor in map(finite.second_factor, rewrite.walk(member.term)):
                is_recalled = isinstance(factor, Read) and factor.tensor in members.recalled
                if factor is not None and factor.reads_memory:
                    if is_recalled or factor in members.operands or self._index not in factor.free:
                        found[factor] = None
                        products += len(self.threads.points((*member.axes, *member.reduced)))
        # A larger block would have to agree through shared memory.
        return list(found) if products >= _MIN_PLAIN_PRODUCTS and self.block.size == WARP else []

    def _in_order(self, number: Expr) -> Expr:
        return self._chunks - 1 - number if self.scan.reverse else number

    def _loop(self, body: Block, reverse: bool, unrolls: bool = True) -> Block:
        body = [Assign({self._now: self._step}), *body]
        # LLVM does not unroll a loop with shuffles in it unless there is no remainder.
        factor = _UNROLL_FACTOR if unrolls and self._is_even else 1
        return [For(self._slot, tuple(body), reverse, unroll_factor=factor)]

    def _stage(self, read: Read) -> tuple[Buffer, dict[Var, int]]:
        """The shared buffer for a chunk of an operand, and its strides."""
        threads, index = self.threads, self._index
        sizes = {axis: threads.splits[axis].tile for axis in self.members.along(read.free)}
        source = storage.with_loads(read, self.builder.views)
        order = vectors.in_loop_order(
            [index, *sizes], [e for e in [source] if isinstance(e, loops.Load)]
        )
        strides = {axis: math.prod(list(sizes.values())[n + 1 :]) for n, axis in enumerate(sizes)}
        strides[index] = tile = math.prod(sizes.values())
        if order[-1] is index and tile % WARP == 0:
            strides[index] += VECTOR  # Neighbouring steps then lie in different banks.
        buffer = self.block.scratch(read.tensor.name, read.dtype, self.size * strides[index])
        sizes[index], count = self.size, self.size * tile
        for first in range(0, count, self.block.size):
            number = build.minimum(self.block.thread + first, count - 1)
            at = dict(zip(order, algebra.unravel(number, [const(sizes[a]) for a in order])))
            step = self._next * self.size + at[index]
            values = {a: threads.clamped(a, at[a]) for a in order if a is not index}
            values[index] = step if self._is_even else build.minimum(step, index.extent - 1)
            local = Local(read.tensor.name, read.dtype, Lane(1))
            self._fetched.setdefault(read, []).append(local)
            self._fetch[local] = self._with_subscripts_held(rewrite.substitute(source, values))
            self._publish.append(
                Store(buffer, sum((at[a] * strides[a] for a in order), ZERO), local)
            )
        return buffer, strides

    def _with_subscripts_held(self, e: Expr) -> Expr:
        held = {x: self._invariant(x) for x in traverse.loads(e) if self._round not in x.free}
        return rewrite.replace(e, dict(held.items()))

    def _invariant(self, e: Expr) -> Expr:
        if isinstance(e, Const) or not (e.reads_memory or (e.free and e.dtype is BOOL)):
            return e
        if e not in self._invariants:
            self._invariants[e] = Local("invariant", e.dtype, Lane(1), e.bounds)
        return self._invariants[e]

    def _held(self, tensor: Tensor, lag: int) -> dict[Point, Local]:
        """The registers for the thread's points of a member, so many steps ago."""
        if (tensor, lag) not in self._registers:
            points = self.threads.points(self.members.by_tensor[tensor].axes)
            held = {p: Local(tensor.name, tensor.dtype, Lane(1), tensor.bounds) for p in points}
            self._start |= dict.fromkeys(held.values(), const(0, tensor.dtype))
            self._registers[tensor, lag] = held
        return self._registers[tensor, lag]

    def _ring(self, tensor: Tensor) -> int:
        return power_of_two_above(self.members.exchanged[tensor] + 1)

    def _tile(self, tensor: Tensor) -> int:
        axes = self.members.along(self.members.by_tensor[tensor].axes)
        return math.prod(self.threads.splits[axis].tile for axis in axes)

    def _in_ring(self, tensor: Tensor, step: Expr, within: Mapping[Var, Expr]) -> Expr:
        shape = [const(self.threads.splits[axis].tile) for axis in within]
        return step % self._ring(tensor) * self._tile(tensor) + algebra.ravel(
            within.values(), shape
        )

    def _value(self, root: Expr, point: Point) -> Expr:
        """An expression of a member, at one of the thread's points and the present step."""
        members, threads, index = self.members, self.threads, self._index
        within = {axis: threads.within(axis, n) for axis, n in point}
        positions = {axis: threads.clamped(axis, at) for axis, at in within.items()}
        done: dict[Expr, Expr] = {index: self._now}

        def is_leaf(e: Expr) -> bool:
            is_member = isinstance(e, Read) and e.tensor in members.by_tensor
            return index not in e.free or e in self._staged or is_member

        for e in rewrite.walk(root, enter=lambda e: not is_leaf(e)):
            if index not in e.free:
                lowered = storage.with_loads(e, self.builder.views)
                done[e] = self._invariant(rewrite.substitute(lowered, positions))
            elif isinstance(e, Read) and e in self._staged:
                buffer, strides = self._staged[e]
                at = within | {index: self._slot.value}
                done[e] = load(buffer, sum((at[a] * n for a, n in strides.items()), ZERO))
            elif isinstance(e, Read) and e.tensor in members.by_tensor:
                done[e] = self._of_member(e, point, within)
            elif isinstance(e, Read):
                view, inside = self.builder.views[e.tensor], build.in_range(e.args, e.tensor.shape)
                offset = view.offset([done[at] for at in e.args])
                done[e] = load(view.buffer, offset, self._value(inside, point))
            elif e is not index:
                done[e] = rewrite.rebuild(e, tuple(done[arg] for arg in e.args))
        self._finite.update(done[e] for e in self._factors if e in done and done[e].reads_memory)
        return done[root]

    def _of_member(self, read: Read, point: Point, within: Mapping[Var, Expr]) -> Expr:
        members, tensor = self.members, read.tensor
        axes, crossed = members.by_tensor[tensor].axes, members.crossed(read)
        if not crossed:
            return self._held(tensor, members.lag(read))[tuple(p for p in point if p[0] in axes)]
        place, args = {}, dict(zip(axes, read.args))
        for axis in members.along(axes):
            at = build.clamp(args[axis], axis.extent)
            place[axis] = self._value(at, point) if axis in crossed else within[axis]
        step = rewrite.substitute(args[self._index], {self._index: self._step})
        value = load(self._rings[tensor], self._in_ring(tensor, step, place))
        return build.where(self._value(build.in_range(read.args, tensor.shape), point), value)

    def _members(self, members: Sequence[Member], before: Block, after: Block) -> Block:
        """One step. Its stores come last, as a guard on one would part the code around it."""
        body, stores = list(before), Block()
        needed = {read.tensor for read in self.members.reads} | set(self.scan.checkpoints)
        unseen: set[Tensor] = set()
        for member in members:
            tensor = member.tensor
            reads = (read for read in rewrite.reads(member.term) if read.tensor in unseen)
            if any(self.members.crossed(read) and not self.members.lag(read) for read in reads):
                body.append(BARRIER)
                unseen.clear()
            values = self._own_terms(member)
            if self._index in member.reduced:
                body.append(self._accumulate(member, values))
            elif member.reducer and tensor not in needed:
                stores += self._reduce_and_store(member, values, body)
            else:
                body += self._define(member, values)
                unseen |= {tensor} & self._rings.keys()
                if tensor in self.scan.stored:
                    held = self._held(tensor, 0)
                    sink = sink_of(tensor, self.builder)
                    stores += self._stores(
                        member, sink, held.items(), self.threads.is_first(member.axes)
                    )
        older: dict[Local, Expr] = {}
        for tensor in (member.tensor for member in members):
            for lag in range(self._depths[tensor]):
                older |= zip(self._held(tensor, lag + 1).values(), self._held(tensor, lag).values())
        shares = any(member.tensor in self._rings for member in members)
        return [*body, *after, *stores, Assign(older), *[BARRIER] * shares]

    def _own_terms(self, member: Member) -> dict[Point, Expr]:
        """For each of the member's points, the reduction of the terms that this thread has."""
        threads, values = self.threads, {}
        for point in threads.points(member.axes):
            terms = []
            for inner in threads.points(member.reduced):
                at = dict((*point, *inner))
                term = self._value(
                    member.term, tuple((a, at[a]) for a in self.members.along(list(at)))
                )
                if member.reducer:
                    exists = self._invariant(build.all_of(threads.exists(*each) for each in inner))
                    term = build.select(exists, term, member.reducer.neutral(term.dtype))
                terms.append(term)
            # Two chains halve the latency, and all but one addition can still fuse with a product.
            chains = [terms[::2], terms[1::2]] if len(terms) > VECTOR else [terms]
            values[point] = _combined(member, [_combined(member, chain) for chain in chains])
        return values

    def _define(self, member: Member, values: Mapping[Point, Expr]) -> Block:
        """Every thread gets the member's values at its own points."""
        body: Block = []
        tensor = member.tensor
        for axis, bit in self._lane_bits(member):
            held = _assigned(values, body)
            theirs = _shuffled(held, self.threads.distance[axis] << bit, body)
            values = {point: _combined(member, [held[point], theirs[point]]) for point in held}
        own = self._held(tensor, 0)
        body.append(
            Assign({own[point]: build.cast(e, tensor.dtype) for point, e in values.items()})
        )
        for point, local in own.items() if tensor in self._rings else ():
            within = {axis: self.threads.within(axis, n) for axis, n in point}
            body.append(
                Store(self._rings[tensor], self._in_ring(tensor, self._step, within), local)
            )
        return body

    def _lane_bits(self, member: Member) -> list[tuple[Var, int]]:
        axes, splits = self.members.along(member.reduced), self.threads.splits
        return [(axis, n) for axis in axes for n in range(splits[axis].lanes.bit_length() - 1)]

    def _reduce_and_store(self, member: Member, values: Mapping[Point, Expr], body: Block) -> Block:
        """The stores of a reduction that no member reads. Its shuffles are added to `body`.

        While a thread has several points, it gives half of them to its partner and takes the other
        half, so that `n` sums across `n` lanes take `n - 1` shuffles.
        """
        threads = self.threads
        counts = {axis: threads.splits[axis].registers for axis in self.members.along(member.axes)}
        shifts = dict.fromkeys(counts, ZERO)
        guard = threads.is_first((*member.axes, *member.reduced))
        for axis, bit in self._lane_bits(member):
            held, distance = _assigned(values, body), threads.distance[axis] << bit
            is_upper = threads.lane[axis] // (1 << bit) % 2
            kept = sent = held
            if halved := next((a for a, count in counts.items() if count % 2 == 0), None):
                counts[halved] = half = counts[halved] // 2
                shifts[halved] += is_upper * half
                lower = [point for point in held if dict(point)[halved] < half]
                upper = {p: held[tuple((a, n + half * (a is halved)) for a, n in p)] for p in lower}
                kept = {p: build.select(is_upper.equals(1), upper[p], held[p]) for p in lower}
                sent = {p: build.select(is_upper.equals(1), held[p], upper[p]) for p in lower}
            else:
                guard &= is_upper.equals(0)
            theirs = _shuffled(sent, distance, body)
            values = {point: _combined(member, [kept[point], theirs[point]]) for point in kept}
        results = _assigned(values, body).items()
        places = [(tuple((a, shifts[a] + n) for a, n in point), e) for point, e in results]
        return self._stores(member, self._partial_sink(member, places[0][1]), places, guard)

    def _partial_sink(self, member: Member, value: Expr) -> Sink:
        """Where a warp leaves its result of a reduction."""
        threads, tensor, axes = self.threads, member.tensor, self.members.along(member.reduced)
        counts = [threads.tiles[axis] * threads.splits[axis].warps for axis in axes]
        if product(counts) is ONE:
            return sink_of(tensor, self.builder)
        assert member.reducer
        part, indices = Var("part", product(counts)), ir.axes_of(tensor)
        partial = Tensor(f"{tensor.name}.partial", value.dtype, (part.extent, *tensor.shape))
        element = build.read(partial, [index.value for index in (part, *indices)])
        total = build.cast(build.reduce(member.reducer, [part], element), tensor.dtype)
        self.combiners.append(ir.Define(tensor, indices, total, member.span))
        keep_row_major(tensor, self.builder)
        own = (threads.tile[a] * threads.splits[a].warps + threads.warp[a] for a in axes)
        rows = self.builder.view(partial)
        base = algebra.ravel(own, counts) * rows.strides[0]
        return Sink(replace(rows, strides=rows.strides[1:], base=base), TRUE)

    def _accumulate(self, member: Member, values: Mapping[Point, Expr]) -> Assign:
        """Adds a step to a sum over all of them, which is stored at the end."""
        dtype = member.term.dtype
        totals = sums = {point: Local("sum", dtype, Lane(1)) for point in values}
        zeros: dict[Local, Expr] = dict.fromkeys(sums.values(), const(0, dtype))
        self._start |= zeros
        if dtype is F32 and self._index.extent.bounds[1] > _MAX_CHAIN_LENGTH:
            totals = {point: Local("total", F64, Lane(1)) for point in values}
            self._start |= dict.fromkeys(totals.values(), const(0, F64))
            moved = {
                totals[point]: totals[point] + build.cast(sums[point], F64) for point in values
            }
            self._after_chunk.append(Assign(moved | zeros))
        stores = self._reduce_and_store(member, totals, self._end)
        self._end += stores
        return Assign({sums[point]: sums[point] + e for point, e in values.items()})

    def _stores(
        self,
        member: Member,
        sink: Sink,
        values: Iterable[tuple[Sequence[tuple[Var, Expr | int]], Expr]],
        guard: Expr,
        step: Expr | None = None,
    ) -> Block:
        threads, (view, overwrite), stores = self.threads, sink, []
        step = self._step if step is None else step
        for ring in view.ring_sizes.values():
            guard &= step < ring if self.scan.reverse else step >= self._index.extent - ring
        for point, value in values:
            at = {axis: threads.position(axis, threads.within(axis, n)) for axis, n in point}
            offset = view.offset(
                [(at | {self._index: step}).get(axis, ZERO) for axis in member.axes]
            )
            exists = build.all_of([guard, *(threads.exists(*each) for each in point)])
            stores.append(Store(view.buffer, offset, value, exists, overwrite=overwrite))
        return joined(stores, self.builder.target)

    def _checkpoints(self) -> Block:
        """Saves the state before each chunk, or arranges to load it along with the operands."""
        threads, saves = self.threads, Block()
        for tensor, checkpoint in self.scan.checkpoints.items():
            member, held = self.members.by_tensor[tensor], self._held(tensor, 1)
            view = self.builder.view(checkpoint)
            if member in self.members.own:
                first = threads.is_first(member.axes)
                saves += self._stores(member, Sink(view, TRUE), held.items(), first, self._chunk)
                continue
            fetched = {point: Local(tensor.name, tensor.dtype, Lane(1)) for point in held}
            for point, local in fetched.items():
                at = {axis: threads.clamped(axis, threads.within(axis, n)) for axis, n in point}
                indices = [(at | {self._index: self._next}).get(axis, ZERO) for axis in member.axes]
                self._fetch[local] = load(view.buffer, view.offset(indices))
            self._publish.append(Assign({held[point]: fetched[point] for point in held}))
        return saves

    def _histories(self) -> tuple[Block, Block, Block]:
        """What a replayed step stores before and after its work, and what then recalls that.

        Of a member that is wanted one step back, the value before each step is kept. That after it
        is then still in registers, from the replay or from the last recall.
        """
        before, after, recall = Block(), Block(), Block()
        thread, threads = self.block.thread, self.block.size
        for tensor, lag in self.members.recalled.items():
            held = list(self._held(tensor, lag).values())
            vector = math.gcd(VECTOR, len(held))
            buffer = self.block.scratch(tensor.name, tensor.dtype, self.size * threads * len(held))
            first = self._slot.value * (threads * len(held)) + thread * vector
            offsets = [
                first + n // vector * vector * threads + n % vector for n in range(len(held))
            ]
            stores = [Store(buffer, offset, local) for offset, local in zip(offsets, held)]
            (before if lag else after).extend(joined(stores, self.builder.target))
            values = {local: load(buffer, offset) for offset, local in zip(offsets, held)}
            recall.append(Assign(dict(zip(self._held(tensor, 0).values(), held)) | values))
        return before, after, recall


def _combined(member: Member, terms: Sequence[Expr]) -> Expr:
    operator = member.reducer.operator if member.reducer else "add"
    return functools.reduce(functools.partial(build.apply, operator), terms)


def _assigned(values: Mapping[Point, Expr], body: Block) -> dict[Point, Expr]:
    held = {point: Local("part", e.dtype, Lane(1)) for point, e in values.items()}
    body.append(Assign({held[point]: e for point, e in values.items()}))
    return dict(held.items())


def _shuffled(values: Mapping[Point, Expr], distance: int, body: Block) -> dict[Point, Expr]:
    theirs = {point: Local("theirs", e.dtype, Lane(1)) for point, e in values.items()}
    body += [Collective("shuffle", (theirs[p],), (e, const(distance))) for p, e in values.items()]
    return dict(theirs.items())
