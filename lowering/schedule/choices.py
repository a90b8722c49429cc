"""A schedule: the choices that lowering makes for a program, as plain data.

It holds names and numbers, and no node of the IR, so it still applies when the same job is lowered
again. Edit one with `dataclasses.replace` and give it to `pipeline.lower`. It then changes the
loops and the order of rounding, and nothing else: one that does not fit is refused.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

from einsmith.dsl.diagnostics import BackendError
from einsmith.frontend.ir.program import Program


class ScheduleError(BackendError):
    """A schedule does not fit the program or the target."""


@dataclass(frozen=True)
class AxisSchedule:
    """An axis that all the stages of a group share."""

    indices: tuple[str, ...]
    """The index that runs along it in each stage."""
    tile: int | None = None
    """The size of a tile along it. With None a tile takes the whole axis."""
    tasks: int | None = 1
    """Among how many tasks at most its tiles are divided. With None each has a task."""
    extent: str = field(default="", compare=False)
    """Only for printing, like `is_reduction`."""
    is_reduction: bool = field(default=False, compare=False)


@dataclass(frozen=True)
class InnerLoop:
    """The vector runs along the reduced `axis`, and its lanes are combined at the end."""

    axis: str
    width: int
    words: str | None = None
    """A reduced axis whose terms go to a dot-product instruction, a word of them at a time."""


@dataclass(frozen=True)
class OuterLoop:
    """The vector runs along the kept axis `column`, in a register tile of `rows` by `vectors`.

    The fields are those of `OuterLoopVectorized`, with names for its axes.
    """

    column: str | None
    row: str | None
    width: int
    vectors: int
    rows: int
    packs: bool
    fused_with: str | None = None
    unroll_factor: int = 1
    words: str | None = None
    """As in `InnerLoop`."""


@dataclass(frozen=True)
class MatrixTiles:
    """The product runs in matrix registers, whose rows lie along the kept axis `column`."""

    column: str
    words: str | None = None
    """As in `InnerLoop`."""


NestForm = InnerLoop | OuterLoop | MatrixTiles


@dataclass(frozen=True)
class NestSchedule:
    """How a CPU runs one reduction nest."""

    results: tuple[str, ...]
    """The names of the buffers that it stores to."""
    form: NestForm
    options: tuple[NestForm, ...] = field(default=(), compare=False, repr=False)
    """The forms that the cost model offers for it. Any of them can take the place of `form`."""


@dataclass(frozen=True)
class GroupSchedule:
    """Stages that run as one kernel, tile by tile."""

    stages: tuple[str, ...]
    """In the order in which they run, by the names of their tensors."""
    axes: tuple[AxisSchedule, ...] = ()
    parallel: bool = False
    """Without it one task runs every tile, whatever the axes say."""
    threads: int | None = None
    """Of a GPU's block. None on a CPU, and for a statement that lays out its own blocks."""
    nests: tuple[NestSchedule, ...] | None = None
    """Its reduction nests, in the order in which they are built. None leaves them to be chosen.

    The tiles decide which nests there are: tiles of 1 along a sum, for one, leave no sum.
    """
    combiners: tuple[GroupSchedule, ...] = ()
    """The kernels that then combine its tasks' partial results, each named for its tensor.

    One that proves unnecessary is ignored, and one that is missing is chosen.
    """


@dataclass(frozen=True)
class Schedule:
    groups: tuple[GroupSchedule, ...]
    """In the order in which they run."""


@dataclass(frozen=True)
class Scheduled:
    program: Program
    schedule: Schedule


def distinct_names(names: Iterable[str]) -> list[str]:
    """`names` with a suffix on each repeat, as the IR's printer adds: y, y.1, y.2."""
    result: dict[str, None] = {}
    repeats: Counter[str] = Counter()
    for name in names:
        unique = name
        while unique in result:
            repeats[name] += 1
            unique = f"{name}.{repeats[name]}"
        result[unique] = None
    return list(result)
