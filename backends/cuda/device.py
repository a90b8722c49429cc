"""What launching a kernel needs of a GPU, or of the emulator."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, Protocol, SupportsInt

from einsmith.lowering.target import Gpu

if TYPE_CHECKING:
    from einsmith.backends.cuda.module import LlvmModule

Function = Callable[[int, Sequence[int]], None]
"""Queues an entry, on so many blocks, with its arguments."""


class Device(Protocol):
    """Work is done in the order in which it is asked for. All of it is asked for while `active`."""

    ordinal: int
    target: Gpu

    def __hash__(self) -> int: ...

    def active(self) -> AbstractContextManager[None]:
        """It admits one thread at a time."""

    def allocate(self, size: int) -> SupportsInt:
        """Memory, which is freed when nothing refers to it. `int` gives its address."""

    def upload(self, address: int, data: Any) -> None: ...

    def download(self, data: Any, address: int) -> None: ...

    def copy(self, target: int, source: int, size: int) -> None: ...

    def synchronize(self) -> None:
        """Wait for all the work on the device, that of other libraries too."""

    def load(self, module: LlvmModule) -> list[Function]: ...
