"""Sorts rows on a CPU, in time linear in their length.

A row is read in chunks, a vector of keys at a time. The terms that may still be among the `wanted`
least join a list of candidates. When that grows to a few times `wanted`, it is sorted and cut, and
its last key becomes the threshold that later terms must beat. Most vectors then cost one
comparison. If all ranks are wanted, every term is a candidate and there is one sort, at the end.

A long list gets a radix sort, least significant byte first. A short one is sorted by counting, for
a vector of terms at once, how many come before each. Both are stable, and candidates join in order,
so equal keys stay in the order of their positions. A row that fits one chunk needs no list.
"""

from __future__ import annotations

from einsmith.frontend.ir import algebra, build
from einsmith.frontend.ir.dtypes import BOOL, I32, I64
from einsmith.frontend.ir.nodes import ONE, TRUE, ZERO, Const, Expr, Var, const
from einsmith.lowering.cpu.core import Core
from einsmith.lowering.loop_ir import loops
from einsmith.lowering.loop_ir.loops import (
    Assign,
    Block,
    Buffer,
    For,
    Lane,
    Local,
    Store,
    lane_reduce,
    load,
)
from einsmith.lowering.nests.sorting import SortNest

_DIGIT_BITS = 8
_BUCKETS = 1 << _DIGIT_BITS
_MAX_COUNTED = _BUCKETS // 2
"""Up to here, comparing all pairs is quicker than clearing and summing the buckets."""
_CHUNK = 64
"""How many terms are read between two looks at the length of the list."""
_GROWTH = 4
"""The list is cut when it is this many times as long as it needs to be."""


def sort_rows(nest: SortNest, core: Core) -> Block:
    sorter = _Sorter(nest, core)
    is_short = isinstance(nest.length, Const) and nest.length.value <= _CHUNK
    is_plain = nest.start is ZERO and nest.guard is TRUE
    return loops.loops(nest.rows, sorter.short_row() if is_short and is_plain else sorter.row())


def _register(name: str, highest: int) -> Local:
    return Local(name, I64, Lane(1), (0, highest))


def _unrolled(index: Var, body: Block) -> Block:
    block = loops.loop(index, body)
    is_loop = block and isinstance(block[0], For) and block[0].index is index
    return [For(index, tuple(body), unroll_factor=4)] if is_loop else block


class _Sorter:
    """The list is in one half of `keys` and `positions`, and each pass moves it to the other."""

    def __init__(self, nest: SortNest, core: Core) -> None:
        self.nest, self.core = nest, core
        self.longest = longest = nest.term.bound.bounds[1]
        # Two registers at a time halve the branches, if the row can fill them.
        width = core.target.vector_bytes // nest.key.dtype.size
        self.lane = Lane(min(2 * width if longest > width else width, _CHUNK))
        self.half = nest.term.bound + self.lane.width
        self.keys = core.scratch("keys", nest.key.dtype, self.half * 2)
        self.positions = core.scratch("positions", nest.position_type, self.half * 2)
        self.first = _register("first", self.half.bounds[1])
        """Where the list starts."""
        self.count = _register("count", longest)
        self.threshold = Local("threshold", nest.key.dtype, Lane(1))
        """The greatest key that may join the list."""

    def row(self) -> Block:
        nest, first, count, threshold = self.nest, self.first, self.count, self.threshold
        wanted = _register("wanted", self.longest)
        everything = const(threshold.dtype.range[1], threshold.dtype)
        state = {first: ZERO, count: ZERO, wanted: ONE, threshold: everything}
        start, length = nest.start, nest.length
        if start.reads_memory or length.reads_memory:
            start, length = _register("start", self.longest), _register("length", self.longest)
            state |= {start: nest.start, length: nest.length}
        needed = build.clamp(nest.rank, nest.term.bound) + 1
        body: Block = [Assign(state)]
        body += loops.loops(nest.ranks, [Assign({wanted: build.maximum(wanted, needed)})])

        chunk = Var("chunk", build.maximum(algebra.ceildiv(length, _CHUNK), 1))
        done = chunk.value * _CHUNK
        is_last = done + _CHUNK >= length
        # A later term with the last key loses the tie. If that key is 0, letting it in is harmless.
        last_key = build.maximum(load(self.keys, first + wanted - 1), 1) - 1
        cut = [Assign({count: wanted, threshold: last_key})]
        sort = [*self._sort(), *loops.when(~is_last, list(cut))]
        filtered = self._chunk(start + done, build.minimum(length - done, _CHUNK))
        is_full = count // _GROWTH >= wanted
        body += loops.loop(chunk, [*filtered, *loops.when(is_last | is_full, sort)])

        found = load(self.positions, first + nest.rank, build.in_range([nest.rank], [count]))
        return body + loops.loops(nest.ranks, [Store(nest.buffer, nest.offset, found)])

    def short_row(self) -> Block:
        """Every term is a candidate, so all the loops have constant lengths."""
        nest, lane, length = self.nest, self.lane, self.nest.length
        step, rest = Var("step", length // lane.width), Var("rest", length % lane.width)
        body: Block = []
        for index, at in (
            (step, step.value * lane.width + lane),
            (rest, step.extent * lane.width + rest.value),
        ):
            body += loops.loop(index, [Store(self.keys, at, nest.at(at)[0])])
        places, counting = self._places(ZERO, length)
        n = Var("n", length)
        place = build.cast(load(places, n.value), I64)
        body += [*counting, *_unrolled(n, [Store(self.positions, place, n.value)])]
        found = load(self.positions, build.clamp(nest.rank, length))
        return body + loops.loops(nest.ranks, [Store(nest.buffer, nest.offset, found)])

    def _chunk(self, start: Expr, length: Expr) -> Block:
        """Adds the candidates among `length` terms to the list."""
        lane, count, end = self.lane, self.count, self.first + self.count
        step, rest = Var("step", length // lane.width), Var("rest", length % lane.width)
        origin = start + step.value * lane.width
        key, guard = self.nest.at(origin + lane)
        keys, joins = Local("key", key.dtype, lane), Local("joins", BOOL, lane)
        flags = self.core.scratch("joins", I32, const(lane.width))
        written, n = _register("written", 2 * self.half.bounds[1]), Var("n", const(lane.width))
        is_whole = lane_reduce("and", joins, lane)
        whole: Block = [
            Store(self.positions, written + lane, self._position(origin, lane)),
            Assign({count: count + lane.width}),
        ]
        # Each term is written, and then kept or overwritten, as a branch would be mispredicted.
        one: Block = [
            Store(self.keys, end, load(self.keys, written + n)),
            Store(self.positions, end, origin + n),
            Assign({count: count + build.cast(load(flags, n), I64)}),
        ]
        some = [Store(flags, lane, build.cast(joins, I32)), *loops.loop(n, one, unrolled=True)]
        append: Block = [Assign({written: end}), Store(self.keys, written + lane, keys)]
        append += [*loops.when(is_whole, whole), *loops.when(~is_whole, some)]
        vector: Block = [Assign({keys: key}), Assign({joins: guard & (keys <= self.threshold)})]
        vector += loops.when(lane_reduce("or", joins, lane), append)

        position = start + step.extent * lane.width + rest.value
        key, guard = self.nest.at(position)
        single = Local("key", key.dtype, Lane(1))
        scalar: Block = [
            Assign({single: key}),
            Store(self.keys, end, single),
            Store(self.positions, end, position),
            Assign({count: count + build.cast(guard & (single <= self.threshold), I64)}),
        ]
        return loops.loop(step, vector) + loops.loop(rest, scalar)

    def _position(self, origin: Expr, lane: Lane) -> Expr:
        """`origin + lane`, added in the type of the list."""
        dtype = self.positions.dtype
        return build.cast(origin, dtype) + build.cast(lane, dtype)

    def _sort(self) -> Block:
        is_short = self.count <= _MAX_COUNTED
        counting = loops.when(is_short, self._by_counting())
        return counting if is_short is TRUE else counting + loops.when(~is_short, self._by_radix())

    def _move(self, n: Expr, place: Expr) -> Block:
        """Copies a candidate to its place in the other half."""
        source, target = self.first + n, self.half - self.first + place
        return [Store(b, target, load(b, source)) for b in (self.keys, self.positions)]

    def _change_halves(self) -> Assign:
        return Assign({self.first: self.half - self.first})

    def _by_counting(self) -> Block:
        places, counting = self._places(self.first, self.count)
        n, target = Var("n", self.count), _register("target", self.longest)
        move = [Assign({target: build.cast(load(places, n), I64)}), *self._move(n, target)]
        return [*counting, *loops.loop(n, move), self._change_halves()]

    def _places(self, first: Expr, count: Expr) -> tuple[Buffer, Block]:
        """For each of `count` keys, how many come before it, and the loops that find that."""
        lane, dtype = self.lane, self.keys.dtype
        places = self.core.scratch("places", dtype, const(_MAX_COUNTED + lane.width))
        step = Var("step", algebra.ceildiv(count, lane.width))
        origin = step.value * lane.width
        own, place = Local("own", dtype, lane), Local("place", dtype, lane)
        earlier = Var("earlier", origin)
        beside = Var("beside", build.minimum(count - origin, lane.width))
        later = Var("later", build.maximum(count - origin - lane.width, 0))

        def key(n: Expr) -> Expr:
            return load(self.keys, first + n)

        near = key(origin + beside.value)
        wins_ties = build.cast(beside.value, dtype) < build.cast(lane, dtype)
        precedes = {
            earlier: key(earlier.value) <= own,
            beside: (near < own) | (near.equals(own) & wins_ties),
            later: key(origin + lane.width + later.value) < own,
        }
        vector: Block = [Assign({own: key(origin + lane), place: const(0, dtype)})]
        for index, condition in precedes.items():
            vector += _unrolled(index, [Assign({place: place + build.cast(condition, dtype)})])
        vector.append(Store(places, origin + lane, place))
        return places, loops.loop(step, vector)

    def _by_radix(self) -> Block:
        dtype, first, count = self.positions.dtype, self.first, self.count
        digits = max(1, -(-self.nest.key.bounds[1].bit_length() // _DIGIT_BITS))
        buckets = self.core.scratch("buckets", dtype, const(digits * _BUCKETS))
        key, digit = Local("key", self.keys.dtype, Lane(1)), Var("digit", const(digits))

        def bucket_of(value: Expr, digit: Expr) -> Expr:
            shifted = build.cast(value, I64) >> (digit * _DIGIT_BITS)
            return digit * _BUCKETS + (shifted & (_BUCKETS - 1))

        step = Var("step", buckets.size // self.lane.width)
        clear = Store(buckets, step * self.lane.width + self.lane, const(0, dtype))
        n = Var("n", count)
        tally: Block = [Assign({key: load(self.keys, first + n)})]
        for own in (bucket_of(key, const(d)) for d in range(digits)):
            tally.append(Store(buckets, own, load(buckets, own) + 1))

        bucket = Var("bucket", const(_BUCKETS))
        total, size = Local("total", dtype, Lane(1)), Local("size", dtype, Lane(1))
        at = digit.value * _BUCKETS + bucket
        running: Block = [Assign({size: load(buckets, at)}), Store(buckets, at, total)]
        running.append(Assign({total: total + size}))

        m, target = Var("m", count), _register("target", self.longest)
        chosen = _register("chosen", digits * _BUCKETS - 1)
        move: Block = [
            Assign({chosen: bucket_of(load(self.keys, first + m), digit.value)}),
            Assign({target: build.cast(load(buckets, chosen), I64)}),
            *self._move(m, target),
            Store(buckets, chosen, target + 1),
        ]
        one_pass: Block = [Assign({total: const(0, dtype)}), *_unrolled(bucket, running)]
        one_pass += [*loops.loop(m, move), self._change_halves()]
        # A digit that all the keys share needs no pass, like the high bytes of small integers.
        alike = load(buckets, bucket_of(load(self.keys, first), digit.value))
        passes = loops.loop(digit, loops.when(build.cast(alike, I64) < count, one_pass))
        return [*loops.loop(step, [clear]), *loops.loop(n, tally), *passes]
