"""The loop IR: loops over flat buffers.

It has the expressions of the tensor IR, with `Load` in place of `Read`. An expression that depends
on a `Lane` is a vector, with one element for each value of the lane.
"""

from __future__ import annotations

import enum
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from einsmith.frontend.ir import rewrite
from einsmith.frontend.ir.dtypes import DType
from einsmith.frontend.ir.nodes import (
    FALSE,
    ONE,
    TRUE,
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
    name: str
    dtype: DType
    size: Expr
    """In elements."""
    bounds: Interval | None = None
    padded: bool = False
    """Whether whole vectors may be loaded from it, past the end of the data."""

    @property
    def usual_bytes(self) -> int:
        """Its size to tune for."""
        return rewrite.hint(self.size) * self.dtype.size


class Lane(Var):
    def __init__(self, width: int) -> None:
        super().__init__("lane", const(width))
        self.width = width


def lane_of(e: Expr) -> Lane | None:
    return next((index for index in e.free if isinstance(index, Lane)), None)


class Load(Expr):
    """An element of a buffer where `guard` holds, and zero elsewhere."""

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
    """A register that `Assign` changes."""

    def __init__(self, name: str, dtype: DType, lane: Lane) -> None:
        super().__init__(dtype)
        self.name = name
        self.free = lane.value.free
        self.reads_memory = True


class LaneReduce(Expr):
    """The lanes of a vector, combined by the operator `op`."""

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

    Unless `overwrite` holds, the operator `combine` joins the value to what the element holds.
    """

    buffer: Buffer
    offset: Expr
    value: Expr
    guard: Expr = TRUE
    combine: str = "add"
    overwrite: Expr = TRUE
    mode: Mode = Mode.EXCLUSIVE
    lanes: int = 1
    """How many times it happens at least, even if nothing in it depends on a lane."""
    streams: bool = False
    """Whether to write past the caches, which saves fetching what is about to be replaced."""

    @property
    def expressions(self) -> list[Expr]:
        return [self.offset, self.value, self.guard, self.overwrite]

    def map(self, change: Callable[[Expr], Expr]) -> Store:
        offset, value, guard, overwrite = map(change, self.expressions)
        return replace(self, offset=offset, value=value, guard=guard, overwrite=overwrite)


@dataclass(frozen=True, eq=False)
class Assert:
    """Records a failure at `site` if `guard` holds in a lane whose `index` is out of range."""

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
    """Evaluate all the values, then set the registers. `transposed` swaps register and lane."""

    values: Mapping[Local, Expr]
    transposed: bool = False

    @property
    def expressions(self) -> list[Expr]:
        return list(self.values.values())


@dataclass(frozen=True, eq=False)
class For:
    index: Var
    body: tuple[Statement, ...]
    reverse: bool = False
    unrolled: bool = False
    unroll_factor: int = 1
    """How many iterations to run between two branches."""

    @property
    def expressions(self) -> list[Expr]:
        return [self.index.extent]


@dataclass(frozen=True, eq=False)
class If:
    """The condition is no vector."""

    condition: Expr
    body: tuple[Statement, ...]

    @property
    def expressions(self) -> list[Expr]:
        return [self.condition]


@dataclass(frozen=True, eq=False)
class Collective:
    """What all the threads of a GPU's block, or of one of its warps, do together.

    barrier: waits for the block, and shows each thread what the others have stored.
    shuffle: gives the first operand of the thread whose number differs in the bits of the second.
    load_matrices, load_matrices_transposed: PTX's `ldmatrix.x4`, at the place of a `Load`.
    multiply_f16, multiply_bf16: PTX's `mma.m16n8k16`, on 4, 2 and 4 registers.
    """

    op: str
    results: tuple[Local, ...] = ()
    operands: tuple[Expr, ...] = ()

    @property
    def expressions(self) -> list[Expr]:
        return list(self.operands)


@dataclass(frozen=True, eq=False)
class Prefetch:
    """Asks for an element to be brought into the cache. It need not exist."""

    buffer: Buffer
    offset: Expr

    @property
    def expressions(self) -> list[Expr]:
        return [self.offset]


BARRIER = Collective("barrier")

Statement = Store | Assert | Assign | For | If | Collective | Prefetch
Block = list[Statement]


@dataclass(frozen=True, eq=False)
class Kernel:
    """Runs `body` once for each value of `task`, in any order, each on a core or a GPU's block."""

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
    """Whether a block may take those of a whole processor, rather than spill."""


@dataclass(frozen=True, eq=False)
class Module:
    parameters: tuple[Param, ...]
    arguments: tuple[Buffer, ...]
    kernels: tuple[Kernel, ...]
    offsets: Mapping[Buffer, Expr]
    """In bytes: of a temporary in the shared memory, or of a private buffer in its owner's."""
    shared_bytes: Expr
    private_bytes: Expr


def loop(
    index: Var, body: Iterable[Statement], reverse: bool = False, unrolled: bool = False
) -> Block:
    """A `For`. The body refers to the index as `index.value`."""
    body = tuple(body)
    if index.extent.bounds[1] <= 0 or not body:
        return []
    return list(body) if index.extent is ONE else [For(index, body, reverse, unrolled)]


def loops(indices: Iterable[Var], body: Block) -> Block:
    for index in reversed(list(indices)):
        body = loop(index, body)
    return body


def interleaved(blocks: Sequence[Block]) -> Block:
    """Blocks that may run in any order, inside the outer loops that they all have."""
    outer = [block[0] for block in blocks if len(block) == 1 and isinstance(block[0], For)]
    if len(outer) == len(blocks) > 1 and len({loop.index for loop in outer}) == 1:
        return [replace(outer[0], body=tuple(interleaved([list(loop.body) for loop in outer])))]
    return [statement for block in blocks for statement in block]


def in_innermost(statement: Statement, change: Callable[[For], For]) -> Statement:
    """`statement`, with a `change` to each of its loops that has no loop directly inside."""
    if not isinstance(statement, For):
        return statement
    if any(isinstance(inner, For) for inner in statement.body):
        return replace(statement, body=tuple(in_innermost(s, change) for s in statement.body))
    return change(statement)


def when(condition: Expr, body: Block) -> Block:
    if condition is FALSE or not body:
        return []
    return body if condition is TRUE else [If(condition, tuple(body))]


def statements(body: Iterable[Statement]) -> Iterator[Statement]:
    for statement in body:
        yield statement
        if isinstance(statement, For | If):
            yield from statements(statement.body)


def loads(*roots: Expr) -> list[Load]:
    return [e for e in rewrite.walk(*roots) if isinstance(e, Load)]


def asserts(body: Iterable[Statement]) -> bool:
    return any(isinstance(statement, Assert) for statement in statements(body))


def written(body: Iterable[Statement]) -> set[Buffer]:
    return {s.buffer for s in statements(body) if isinstance(s, Store)}


def buffers(body: Iterable[Statement]) -> list[Buffer]:
    """Those that `body` loads from or stores to."""
    found = list(statements(body))
    nodes = rewrite.walk(*(e for statement in found for e in statement.expressions))
    return list(dict.fromkeys(x.buffer for x in (*nodes, *found) if isinstance(x, Load | Store)))
