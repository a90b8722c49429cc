"""Gets an operand into 16-bit numbers, and tiles of those into shared memory.

The tensor cores multiply 16-bit floats. An `f32` is the exact sum of three `bf16`s, its planes, and
six products of planes then give a product to the accuracy of `f32`:

    (a0 + a1 + a2) (b0 + b1 + b2)   ->   a0 b0 + (a0 b1 + a1 b0 + a1 b1 + a0 b2 + a2 b0)

An operand that is a 16-bit tensor with aligned rows is copied straight from it. Any other is first
written to a temporary that is.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Hashable, Mapping
from dataclasses import dataclass

from einsmith.frontend.ir import algebra, build, rewrite
from einsmith.frontend.ir.dtypes import BF16, F16, F32, U32, DType
from einsmith.frontend.ir.nodes import (
    FALSE,
    ONE,
    TRUE,
    ZERO,
    Expr,
    Monomial,
    Tensor,
    Var,
    const,
    product,
)
from einsmith.lowering.gpu.chains import terms
from einsmith.lowering.gpu.elementwise import across_blocks
from einsmith.lowering.loop_ir import traverse
from einsmith.lowering.loop_ir.loops import Block, Buffer, Collective, Kernel, Load, Store, load
from einsmith.lowering.nests.nest import Nest, Result
from einsmith.lowering.nests.storage import View, with_loads
from einsmith.lowering.target import Gpu

CHUNK_BYTES = 16
CHUNK = CHUNK_BYTES // 2
"""The numbers in 16 bytes, which is one copy, and one row of a square that `ldmatrix` reads."""
LINE = 8 * CHUNK
"""The numbers that cover all the banks of shared memory once."""
STEP = 16
"""The terms that the tensor cores take at once."""


@dataclass(frozen=True)
class Precision:
    """How two operands are multiplied."""

    dtype: DType
    planes: tuple[int, int] = (1, 1)
    order: int = 1
    """Planes `p` and `q` are multiplied if `p + q` is less than this."""

    @staticmethod
    def of(a: Expr, b: Expr, result: DType) -> Precision:
        """As in a plain product, one is rounded only to the type of the other and of `result`."""
        types = terms.half_type(a), terms.half_type(b)
        for half in (BF16, F16):
            if types == (half, half) or (half in types and result is half):
                return Precision(half)
        order = 2 if result in (BF16, F16) else 3
        first, second = (1 if t is BF16 else 2 if t is F16 else order for t in types)
        return Precision(BF16, (first, second), order)

    @property
    def phases(self) -> list[list[tuple[int, int]]]:
        """The pairs of planes. The small ones go first, as the tensor cores truncate their sums."""
        pairs = [(p, q) for q in range(self.planes[1]) for p in range(self.planes[0])]
        small = [pair for pair in pairs[1:] if sum(pair) < self.order]
        return [small, pairs[:1]] if small else [pairs[:1]]


@dataclass(frozen=True)
class Operand:
    """An `f32` of the tensor IR, as so many `planes` of `dtype`."""

    value: Expr
    side: Var
    feature: Var
    dtype: DType
    planes: int


@dataclass(frozen=True)
class Source:
    """An operand in global memory. It has whole chunks up to `features`."""

    planes: tuple[Expr, ...]
    features: Expr


def only_if(value: Expr, condition: Expr, index: Var) -> Expr:
    """`value`, which loads nothing along `index` unless `condition` holds."""

    def guard(e: Expr) -> Expr | None:
        if isinstance(e, Load) and index in e.free:
            return load(e.buffer, e.offset, build.all_of([condition, e.guard]))
        return None

    return value if condition is TRUE else rewrite.transform(value, guard)


def has_whole_chunks(e: Load, index: Var, extent: Expr, target: Gpu) -> Expr:
    """The condition on sizes and strides under which `e` is aligned chunks along `index`."""
    parts = algebra.linear(e.offset, index)
    if not parts or parts[0].free or parts[0].reads_memory or target.vector_bytes < CHUNK_BYTES:
        return FALSE
    strides: defaultdict[Monomial, Expr] = defaultdict(lambda: ZERO)
    for monomial, coefficient in algebra.terms(parts[1]).items():
        moving = tuple(atom for atom in monomial if atom.free or atom.reads_memory)
        strides[moving] += product(atom for atom in monomial if atom not in moving) * coefficient
    chunk = CHUNK_BYTES // e.dtype.size
    whole = ((n % chunk).equals(0) for n in (extent, *strides.values()))
    return build.all_of([parts[0].equals(1), *whole])


class Sources:
    """Finds or makes the source of each operand. All the kernels of a program share one."""

    def __init__(self, views: Mapping[Tensor, View], target: Gpu) -> None:
        self._views, self._target = views, target
        self._temporaries: dict[Hashable, Buffer] = {}
        self._unfilled: dict[Buffer, list[Kernel]] = {}

    def _as_it_is(self, operand: Operand) -> Expr | None:
        half = terms.as_half(operand.value)
        if half is None or half.dtype is not operand.dtype:
            return None
        return with_loads(half, self._views)

    def is_direct(self, operand: Operand) -> Expr:
        """The condition on sizes and strides under which it needs no temporary."""
        e, feature = self._as_it_is(operand), operand.feature
        if not isinstance(e, Load) or feature in e.guard.free:
            return FALSE
        return has_whole_chunks(e, feature, feature.extent, self._target)

    def direct(self, operand: Operand) -> Source:
        e = self._as_it_is(operand)
        assert e is not None
        return Source((e,), operand.feature.extent)

    def staged(self, operand: Operand, runs: Expr) -> Source:
        """A temporary that has the operand in the calls where `runs` holds."""
        side, feature = operand.side, operand.feature
        key, indices = rewrite.fingerprint(operand.value)
        roles = tuple((index is side, index is feature) for index in indices)
        key = key, roles, feature.extent, operand.dtype, operand.planes, runs
        padded = Var(feature.name, algebra.ceildiv(feature.extent, CHUNK) * CHUNK)
        axes = (*(index for index in indices if index not in (side, feature)), side, padded)
        shape = [const(operand.planes), *(axis.extent for axis in axes)]
        place = [axis.value for axis in axes]
        offsets = [algebra.ravel([const(n), *place], shape) for n in range(operand.planes)]
        if key not in self._temporaries:
            buffer = Buffer("operand", operand.dtype, build.where(runs, product(shape)))
            self._temporaries[key] = buffer
            values = _planes(with_loads(operand.value, self._views), operand)
            inside = padded < feature.extent
            values = [
                only_if(rewrite.substitute(e, {feature: padded}), inside, padded) for e in values
            ]
            stores = (Store(buffer, at, build.where(inside, e)) for at, e in zip(offsets, values))
            nest = Nest(axes, (), tuple(map(Result, stores)))
            self._unfilled[buffer] = across_blocks(nest, self._target, runs)
        offsets = [rewrite.substitute(offset, {padded: feature.value}) for offset in offsets]
        planes = tuple(load(self._temporaries[key], offset) for offset in offsets)
        return Source(planes, padded.extent)

    def filling(self, kernel: Kernel) -> list[Kernel]:
        """The kernels that fill the temporaries which `kernel` is the first to read."""
        return [
            k for buffer in traverse.buffers(kernel.body) for k in self._unfilled.pop(buffer, ())
        ]


def _planes(x: Expr, operand: Operand) -> list[Expr]:
    """Numbers whose sum is `x`, largest first.

    What is not finite goes in the last plane, which meets only the first of the other operand. In
    any other it would meet a zero or the wrong sign, and an infinity would become NaN.
    """
    if operand.planes == 1:
        return [build.cast(x, operand.dtype)]
    size = build.apply("abs", x)
    cut = build.bitcast(build.bitcast(x, U32) & 0xFFFF0000, F32)
    # Rounding could take the very largest numbers to infinity.
    first = build.select(size < 2.0**127, build.cast(build.cast(x, BF16), F32), cut)
    planes = [first]
    for _ in range(operand.planes - 1):
        rest = x
        for plane in planes:
            rest -= plane
        planes.append(build.cast(build.cast(rest, BF16), F32))
    sign = build.select(x < 0, const(-1, F32), const(1, F32))
    others = [sign, *[const(0, F32)] * (operand.planes - 2), x]
    return [build.cast(build.select(size < math.inf, *pair), BF16) for pair in zip(planes, others)]


@dataclass(frozen=True)
class Panel:
    """Slots of shared memory, each for `lines` positions and `capacity` features of an operand.

    A slot has a block for each plane and each 64 features. Chunk `c` of line `r` of a block is at
    `c ^ (r % 8)`, so that neither the copies nor the tensor cores' reads meet in a bank.
    """

    operand: Operand
    source: Source
    lines: int
    capacity: int
    buffer: Buffer
    start: int

    @staticmethod
    def slot_size(planes: int, lines: int, capacity: int) -> int:
        return planes * lines * -(-capacity // LINE) * LINE

    def _block(self, slot: Expr, plane: int, feature: int) -> Expr:
        """The offset of the block that has `feature`."""
        planes = slot * self.operand.planes + plane
        whole = self.slot_size(1, self.lines, self.capacity)
        return self.start + planes * whole + feature // LINE * self.lines * LINE

    def corner(self, slot: Expr, plane: int, line: Expr, feature: int) -> Expr:
        """A load of where `feature` would be without the swizzle, which `wgmma` applies itself."""
        return load(self.buffer, self._block(slot, plane, feature) + line * LINE + feature % LINE)

    def place(self, slot: Expr, plane: int, line: Expr, feature: int, chunk: Expr) -> Expr:
        """A load of the chunk that is so many after that of `feature`."""
        # The last remainder changes nothing, but gives the algebra the bounds.
        swizzled = ((chunk + feature % LINE // CHUNK) ^ line % 8) % 8
        return load(self.buffer, self._block(slot, plane, feature) + line * LINE + swizzled * CHUNK)

    def copy(
        self, thread: Var, slot: Expr, origin: Expr, end: Expr | None, first_feature: Expr = ZERO
    ) -> Block:
        """Starts the copies of the positions from `origin` on. From `end` on they are zeros."""
        row, chunk = algebra.unravel(thread, [ONE, const(LINE // CHUNK)])
        rows = thread.extent.bounds[1] * CHUNK // LINE
        block: Block = []
        for plane, value in enumerate(self.source.planes):
            assert isinstance(value, Load)
            for feature in range(0, self.capacity, LINE):
                at = first_feature + feature + chunk * CHUNK
                for line in (row + n for n in range(0, self.lines, rows)):
                    wanted = at < self.source.features
                    wanted &= TRUE if end is None else line < end - origin
                    values = {self.operand.side: origin + line, self.operand.feature: at}
                    offset, guard = (rewrite.substitute(e, values) for e in value.args)
                    # `load` would fold this away if its guard never held.
                    read = Load(value.buffer, offset, build.all_of([wanted, guard]))
                    place = self.place(slot, plane, line, feature, chunk)
                    block.append(Collective("copy", (), (place, read, const(CHUNK_BYTES))))
        return block
