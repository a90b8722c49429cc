"""The loop IR: loops over flat buffers, with explicit vectors, registers and threads.

A `Module` is a sequence of `Kernel`s, and a kernel is a block of statements that runs once for each
of its tasks. This kernel sums the rows of `x: f32[4, 64]` with vectors of eight lanes:

    parallel i < 4 {
      sum = 0
      for k < 8 {
        sum = sum + x[i * 64 + k * 8 + lane8]
      }
      y[i] = reduce_add(sum)
    }

Expressions are those of the tensor IR, and are as pure. `Load` takes the place of `Read`, and
`Lane`, `Local`, `LaneReduce`, `LazySelect`, `Word` and `Dot` are new. There is no vector type: an
expression that depends on a `Lane` is a vector, with one element for each value of the lane, and
any other operand is broadcast. A statement has at most one lane.

Statements have the effects. `Store` writes memory, `Assign` writes registers, `Assert` records a
failure, `Prefetch` warms the cache, `Collective` involves other threads, and `Matrix` works on a
CPU's matrix registers. `For`, `ForWhile` and `If` hold blocks. Each lists its own `expressions`,
which leave out those of its blocks.

`LazySelect`, `ForWhile` and the `otherwise` of an `If` are made by `loop_passes`, last of all. What
runs earlier need not handle them, but may meet a `Reduce` inside an expression.
"""

from __future__ import annotations

import enum
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from einsmith.frontend.ir import algebra, build, rewrite
from einsmith.frontend.ir import program as ir
from einsmith.frontend.ir.dtypes import BF16, F32, I32, U32, DType
from einsmith.frontend.ir.nodes import (
    FALSE,
    ONE,
    TRUE,
    ZERO,
    Const,
    Expr,
    Interval,
    Param,
    Var,
    const,
    intern,
)
from einsmith.frontend.ir.sites import Site


@dataclass(frozen=True, eq=False)
class Buffer:
    """A flat array. It has an element at offset 0 even if its size is zero."""

    name: str
    dtype: DType
    size: Expr
    """In elements."""
    bounds: Interval | None = None
    """The least and greatest value of an element, if they are known."""
    padded: bool = False
    """Whether whole vectors may be loaded from it, past the end of the data."""

    @property
    def usual_bytes(self) -> int:
        """Its size to tune for."""
        return rewrite.hint(self.size) * self.dtype.size


class Lane(Var):
    """The index of an element within a vector. No loop binds it: all its values run at once.

    `Lane(1)` stands for a scalar, as its `value` is the constant 0.
    """

    def __init__(self, width: int) -> None:
        super().__init__("lane", const(width))
        self.width = width


def lane_of(e: Expr) -> Lane | None:
    """The lane of a vector, or None for a scalar."""
    return next((index for index in e.free if isinstance(index, Lane)), None)


def split_guard(guard: Expr) -> tuple[Expr, Expr]:
    """The conjuncts of `guard` that all lanes share, and those that form a mask."""
    parts = build.conjuncts(guard)
    scalar = build.all_of(part for part in parts if not lane_of(part))
    return scalar, build.all_of(part for part in parts if lane_of(part))


class Load(Expr):
    """An element of a buffer where `guard` holds, and zero elsewhere.

    Unlike a `Read` it is not checked: where the guard holds, the offset must be inside the buffer.
    """

    def __init__(self, buffer: Buffer, offset: Expr, guard: Expr) -> None:
        super().__init__(buffer.dtype, (offset, guard), buffer.bounds)
        self.buffer, self.offset, self.guard = buffer, offset, guard
        self.reads_memory = True

    def with_args(self, args: tuple[Expr, ...]) -> Expr:
        return load(self.buffer, *args)


def load(buffer: Buffer, offset: Expr, guard: Expr = TRUE) -> Expr:
    if guard is FALSE:
        return const(0, buffer.dtype)
    return intern((buffer, offset, guard), lambda: Load(buffer, offset, guard))


class Local(Expr):
    """A register, which `Assign` changes. It is a vector unless its lane has a width of 1.

    Its value depends on when it is read, as that of a `Load` does, so it counts as reading memory.
    """

    def __init__(self, name: str, dtype: DType, lane: Lane, bounds: Interval | None = None) -> None:
        super().__init__(dtype, (), bounds)
        self.name = name
        self.free = lane.value.free
        self.reads_memory = True


class LaneReduce(Expr):
    """A horizontal reduction: the lanes of a vector, combined into a scalar by `op`."""

    def __init__(self, op: str, vector: Expr, lane: Lane) -> None:
        super().__init__(vector.dtype, (vector,), vector.bounds if op.endswith("imum") else None)
        self.op, self.lane = op, lane
        self.free -= {lane}

    def with_args(self, args: tuple[Expr, ...]) -> Expr:
        return lane_reduce(self.op, args[0], self.lane)


def lane_reduce(op: str, vector: Expr, lane: Lane) -> Expr:
    if lane.width == 1 or (lane not in vector.free and op not in ("add", "mul")):
        return vector
    return intern((op, vector, lane), lambda: LaneReduce(op, vector, lane))


class LaneAt(Expr):
    """One lane of a vector, as a scalar."""

    def __init__(self, vector: Expr, lane: Lane, number: int) -> None:
        super().__init__(vector.dtype, (vector,), vector.bounds)
        self.lane, self.number = lane, number
        self.free -= {lane}

    def with_args(self, args: tuple[Expr, ...]) -> Expr:
        return lane_at(args[0], self.lane, self.number)


def lane_at(vector: Expr, lane: Lane, number: int) -> Expr:
    if lane not in vector.free:
        return vector
    return intern((LaneAt, vector, lane, number), lambda: LaneAt(vector, lane, number))


class LazySelect(Expr):
    """`select(condition, chosen, other)`, with a branch around `condition` and `chosen`.

    They are evaluated only if `needed` holds in some lane. It must hold wherever `condition` does.
    """

    def __init__(self, needed: Expr, condition: Expr, chosen: Expr, other: Expr) -> None:
        bounds = min(chosen.bounds[0], other.bounds[0]), max(chosen.bounds[1], other.bounds[1])
        super().__init__(chosen.dtype, (needed, condition, chosen, other), bounds)

    def with_args(self, args: tuple[Expr, ...]) -> Expr:
        return lazy_select(*args)


def lazy_select(needed: Expr, condition: Expr, chosen: Expr, other: Expr) -> Expr:
    args = needed, condition, chosen, other
    return intern((LazySelect, args), lambda: LazySelect(*args))


class Part(Var):
    """The place of a narrow number within a `Word`, which binds it."""

    def __init__(self, count: int) -> None:
        super().__init__("part", const(count))
        self.count = count


class Word(Expr):
    """32 bits that hold `value` at each value of `part`: two numbers of 16 bits, or four of 8.

    The first is in the lowest bits, so `word(x[k * 4 + part])` is four bytes as they lie in memory.
    """

    def __init__(self, value: Expr, part: Part) -> None:
        assert value.dtype.bits * part.count == U32.bits
        super().__init__(U32, (value,))
        self.value, self.part = value, part
        self.free -= {part}

    def with_args(self, args: tuple[Expr, ...]) -> Expr:
        return word(args[0], self.part)

    def is_run(self, axis: Var | None) -> bool:
        """Whether the parts of successive words along `axis` load neighbouring elements."""

        def step(offset: Expr, index: Var | None) -> int | None:
            """None if it is irregular, as where two parts share a byte."""
            found = algebra.linear(offset, index) if index else (ZERO, offset)
            return found and (int(found[0].value) if isinstance(found[0], Const) else -1)

        loads = (e for e in rewrite.walk(self.value) if isinstance(e, Load))
        offsets = [load.offset for load in loads if self.part in load.offset.free]
        steps = {(step(offset, self.part), step(offset, axis)) for offset in offsets}
        count = self.part.count
        return all(
            (within == 1 and across in (0, count))
            or (within is None and (across is None or 0 <= across <= count))
            for within, across in steps
        )


def word(value: Expr, part: Part) -> Expr:
    return intern((Word, value, part), lambda: Word(value, part))


class Dot(Expr):
    """The sum of the products of the parts of two words, which hold numbers of the two `types`.

    Each is `u8` or `i8`, or both are `i16`, for an `i32` that wraps. Or both are `bf16`, for an
    `f32`.
    """

    def __init__(self, lhs: Expr, rhs: Expr, types: tuple[DType, DType]) -> None:
        super().__init__(F32 if BF16 in types else I32, (lhs, rhs))
        self.types = types

    def with_args(self, args: tuple[Expr, ...]) -> Expr:
        return dot(args[0], args[1], self.types)


def dot(lhs: Expr, rhs: Expr, types: tuple[DType, DType]) -> Expr:
    return intern((Dot, lhs, rhs, types), lambda: Dot(lhs, rhs, types))


class Mode(enum.Enum):
    """Who else may be storing to the element of a `Store`."""

    EXCLUSIVE = enum.auto()
    """No other lane or thread, so a vector of elements is read and written at once."""
    SCATTER = enum.auto()
    """Other lanes and iterations of this task, which take their turns in order."""
    ATOMIC = enum.auto()
    """Other threads too."""


@dataclass(frozen=True, eq=False)
class Store:
    """Where `guard` holds, convert `value` and put it in the buffer, lane after lane.

    Unless `overwrite` holds, the operator `combine` joins the value to what the element holds. A
    reduction that is cut into blocks, for example, overwrites in the first and adds in the others.
    `overwrite` is a scalar.
    """

    buffer: Buffer
    offset: Expr
    value: Expr
    guard: Expr = TRUE
    combine: str = "add"
    overwrite: Expr = TRUE
    mode: Mode = Mode.EXCLUSIVE
    lanes: int = 1
    """The least number of lanes. `y[0] += 1` in eight lanes adds 8, though it mentions no lane."""
    streams: bool = False
    """Whether it is non-temporal: it bypasses the caches, so the old contents are not fetched."""
    in_step: tuple[Buffer, ...] = ()
    """Buffers that are loaded at the same offset. It streams only if none of them aliases it."""

    @property
    def expressions(self) -> list[Expr]:
        return [self.offset, self.value, self.guard, self.overwrite]

    def map(self, change: Callable[[Expr], Expr]) -> Store:
        offset, value, guard, overwrite = map(change, self.expressions)
        return replace(self, offset=offset, value=value, guard=guard, overwrite=overwrite)


@dataclass(frozen=True, eq=False)
class Assert:
    """Records a failure at `site` if `guard` holds in a lane where `0 <= index < extent` does not.

    A CPU's task then ends. A GPU's thread goes on, since others may wait for it at a barrier.
    """

    index: Expr
    extent: Expr
    guard: Expr
    site: Site

    @property
    def expressions(self) -> list[Expr]:
        return [self.index, self.extent, self.guard]

    def map(self, change: Callable[[Expr], Expr]) -> Assert:
        return Assert(change(self.index), change(self.extent), change(self.guard), self.site)


@dataclass(frozen=True, eq=False)
class Assign:
    """Evaluates all the values, and then sets all the registers."""

    values: Mapping[Local, Expr]
    transposed: bool = False
    """Whether lane `m` of register `n` gets lane `n` of value `m`. They must form a square."""

    @property
    def expressions(self) -> list[Expr]:
        return list(self.values.values())

    def map(self, change: Callable[[Expr], Expr]) -> Assign:
        return replace(self, values={local: change(e) for local, e in self.values.items()})


@dataclass(frozen=True, eq=False)
class For:
    """Runs `body` for each value of `index`, whose extent is a scalar and is evaluated once."""

    index: Var
    body: tuple[Statement, ...]
    reverse: bool = False
    unrolled: bool = False
    """Whether the body is repeated in place of a loop. The extent is then a constant."""
    unroll_factor: int = 1
    """How many iterations to run between two branches."""
    until: Local | None = None
    """A scalar register that the body sets. The loop ends after an iteration in which it holds."""

    @property
    def expressions(self) -> list[Expr]:
        return [self.index.extent]


@dataclass(frozen=True, eq=False)
class ForWhile:
    """Runs `body` for `start <= index < stop`, while `condition` holds in some lane.

    The limits are scalars and are evaluated once, and the condition before each iteration. The body
    changes only registers. This is the loop of a reduction whose length depends on data.
    """

    index: Var
    start: Expr
    stop: Expr
    condition: Expr
    body: tuple[Statement, ...]

    @property
    def expressions(self) -> list[Expr]:
        return [self.start, self.stop, self.condition]

    def map(self, change: Callable[[Expr], Expr]) -> ForWhile:
        start, stop, condition = map(change, self.expressions)
        return replace(self, start=start, stop=stop, condition=condition)


@dataclass(frozen=True, eq=False)
class If:
    """Runs `body` if `condition`, which is a scalar, holds."""

    condition: Expr
    body: tuple[Statement, ...]
    otherwise: tuple[Statement, ...] = ()

    @property
    def expressions(self) -> list[Expr]:
        return [self.condition]

    def map(self, change: Callable[[Expr], Expr]) -> If:
        return replace(self, condition=change(self.condition))


@dataclass(frozen=True, eq=False)
class Collective:
    """What all the threads of a GPU's block, or of one of its warps, do together.

    barrier: waits for the block, and shows each thread what the others have stored.
    shuffle: gives the first operand of the thread whose number differs in the bits of the second.
    load_matrices, load_matrices_transposed: PTX's `ldmatrix.x4`, at the place of a `Load`.
    load_bytes_transposed: the latter, with the even and odd bytes of each two results parted.
    multiply_A_B: PTX's `mma.m16n8` for operands of the types A and B, on 4, 2 and 4 registers.
    multiply_f64_f64, multiply_f64_in_halves: it on 2, 1 and 4, as one instruction or as two.
    copy: starts `cp.async` to the place of one `Load` from that of another, for so many bytes.
    commit_copies, await_copies: close a thread's group of copies; wait for all but so many groups.
    barrier_of_warp: as `barrier`, for one warp.
    uniform: gives its operand, which the whole warp must share, and tells the assembler that.

    `gpu/sm_90a.py` lists those of `sm_90a`.
    """

    op: str
    results: tuple[Local, ...] = ()
    operands: tuple[Expr, ...] = ()
    writes: tuple[Buffer, ...] = ()
    """The buffers in global memory that it changes."""

    @property
    def expressions(self) -> list[Expr]:
        return list(self.operands)

    def map(self, change: Callable[[Expr], Expr]) -> Collective:
        return replace(self, operands=tuple(map(change, self.operands)))


@dataclass(frozen=True, eq=False)
class Prefetch:
    """Asks for an element to be brought into the cache. It need not exist."""

    buffer: Buffer
    offset: Expr
    distant: bool = False
    """Whether it is not needed soon, and so should stay out of L1."""

    @property
    def expressions(self) -> list[Expr]:
        return [self.offset]

    def map(self, change: Callable[[Expr], Expr]) -> Prefetch:
        return replace(self, offset=change(self.offset))


MATRIX_ROWS = 16
"""A matrix register has so many rows, each of so many words."""


@dataclass(frozen=True, eq=False)
class Matrix:
    """An instruction on a CPU's eight matrix registers, which Intel's AMX calls tiles.

    acquire, release: enclose all the others. The registers hold nothing before or after.
    zero: clears a register.
    load, store: moves a register's rows, which start at `offset` and lie `stride` elements apart.
    multiply: adds `Dot(a[m, k], b[k, n], types)` to `c[m, n]`, for the registers `c`, `a` and `b`.
    """

    op: str
    registers: tuple[int, ...] = ()
    buffer: Buffer | None = None
    offset: Expr = ZERO
    stride: Expr = ZERO
    types: tuple[DType, ...] = ()

    @property
    def expressions(self) -> list[Expr]:
        return [self.offset, self.stride]

    def map(self, change: Callable[[Expr], Expr]) -> Matrix:
        return replace(self, offset=change(self.offset), stride=change(self.stride))


BARRIER = Collective("barrier")

Statement = Store | Assert | Assign | For | ForWhile | If | Collective | Prefetch | Matrix
Block = list[Statement]


@dataclass(frozen=True, eq=False)
class HostLoop:
    """Launches some neighbouring kernels of a GPU `count` times over, which may be never."""

    step: Param
    """Counts the rounds from zero. The kernels' bodies may depend on it, but not their tasks."""
    count: Expr


@dataclass(frozen=True, eq=False)
class Kernel:
    """Runs `body` once for each value of `task`, in any order, each on a core or a GPU's block.

    The fields from `thread` to `loaded_early` are for a GPU.
    """

    task: Var
    body: tuple[Statement, ...]
    private: tuple[Buffer, ...]
    """The buffers of which each core or block has its own."""
    thread: Var | None = None
    """Numbers the threads of a block. All of them run `body`."""
    on_chip: Mapping[Buffer, int] = field(default_factory=dict)
    """The buffers in a block's shared memory, with their offsets in bytes."""
    on_chip_bytes: int = 0
    all_registers: bool = False
    """Whether a block may take the registers of a whole multiprocessor, rather than spill."""
    resident_threads: int = 512
    """Otherwise, how many threads must fit a multiprocessor. Left to itself, ptxas spills."""
    loaded_early: frozenset[Buffer] = frozenset()
    """The buffers whose loads must stay above later stores, and so be in flight together."""
    measures: tuple[Param, Buffer] | None = None
    """A size that later kernels have, and the buffer of one element that this kernel puts it in."""
    loop: HostLoop | None = None
    in_registers: tuple[Buffer, ...] = ()
    """The buffers of which each thread of a GPU has its own. Every offset in them is a constant."""
    computes: tuple[ir.Statement, ...] = ()
    """The statements of the tensor IR that it was built from, where a profiler may ask."""


@dataclass(frozen=True, eq=False)
class Module:
    """A compiled program. Each kernel starts when the one before it has finished.

    All buffers but the arguments and those on chip lie in one allocation: `shared_bytes` for the
    temporaries, which every task sees, and then `private_bytes` for each core or block.
    """

    parameters: tuple[Param, ...]
    """The scalars that a call supplies, such as sizes and strides."""
    arguments: tuple[Buffer, ...]
    """The inputs, and then the outputs."""
    kernels: tuple[Kernel, ...]
    offsets: Mapping[Buffer, Expr]
    """In bytes: of a temporary within the shared part, or of a private buffer within its part."""
    shared_bytes: Expr
    private_bytes: Expr
    rest: Module | None = None
    """What runs next, if the last kernel `measures` a size. It has that size as one more parameter,
    and an allocation of its own. Its arguments are some of this module's buffers."""

    def chain(self) -> Iterator[Module]:
        """This module, its `rest`, the `rest` of that, and so on."""
        yield self
        if self.rest:
            yield from self.rest.chain()

    def map(self, change: Callable[[Sequence[Statement]], Block]) -> Module:
        """The module with a `change` to the body of each kernel."""
        kernels = (replace(kernel, body=tuple(change(kernel.body))) for kernel in self.kernels)
        return replace(self, kernels=tuple(kernels), rest=self.rest and self.rest.map(change))


def loop(
    index: Var, body: Iterable[Statement], reverse: bool = False, unrolled: bool = False
) -> Block:
    """A `For`, unless it would run once or never. The body refers to the index as `index.value`."""
    body = tuple(body)
    if index.extent.bounds[1] <= 0 or not body:
        return []
    return list(body) if index.extent is ONE else [For(index, body, reverse, unrolled)]


def loops(indices: Iterable[Var], body: Block) -> Block:
    """A nest of loops, with the first index outermost."""
    for index in reversed(list(indices)):
        body = loop(index, body)
    return body


def interleaved(blocks: Sequence[Block]) -> Block:
    """Joins blocks that may run in any order, and fuses the outer loops that they all have."""
    outer = [block[0] for block in blocks if len(block) == 1 and isinstance(block[0], For)]
    if len(outer) == len(blocks) > 1 and len({loop.index for loop in outer}) == 1:
        return [replace(outer[0], body=tuple(interleaved([list(loop.body) for loop in outer])))]
    return [statement for block in blocks for statement in block]


def when(condition: Expr, body: Block) -> Block:
    """An `If`, unless the condition is a constant."""
    if condition is FALSE or not body:
        return []
    return body if condition is TRUE else [If(condition, tuple(body))]
