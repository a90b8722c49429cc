"""What a target must supply for loops to be built."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from typing import Protocol

from einsmith.frontend.ir import program as ir
from einsmith.frontend.ir.nodes import Var
from einsmith.lowering.loop_ir.loops import Block, Buffer, Kernel
from einsmith.lowering.nests.assertions import AssertNest
from einsmith.lowering.nests.nest import Nest
from einsmith.lowering.nests.sorting import SortNest
from einsmith.lowering.schedule.choices import NestSchedule


class Worker(Protocol):
    """What runs one task: a core, or a block of threads. Each kernel is built with a new one."""

    private: list[Buffer]
    """The buffers of which each worker has its own."""

    def loops(self, nest: Nest) -> Block: ...

    def assertion(self, nest: AssertNest) -> Block: ...

    def sort(self, nest: SortNest) -> Block: ...

    def scan(self, scan: ir.Scan, written: Collection[Buffer], body: Callable[[], Block]) -> Block:
        """The loop of a scan that changes `written`, around what `body` gives."""

    def kernel(
        self,
        task: Var,
        tiles: Sequence[Var],
        written: Collection[Buffer],
        body: Callable[[], Block],
    ) -> Kernel:
        """Each task runs what `body` gives, which changes `written`, for all `tiles`."""

    def nest_schedules(self) -> tuple[NestSchedule, ...]:
        """The forms that the kernel's nests were given."""
