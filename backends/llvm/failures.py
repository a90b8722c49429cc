"""The record of the first check that fails in a call."""

from __future__ import annotations

import ctypes

from einsmith.backends.llvm.code import I64, Code, Value
from einsmith.dsl.diagnostics import BoundsError
from einsmith.frontend.ir.sites import Site

Failure = ctypes.c_int64 * 3
"""The number of the site, counted from 1, then the index and the extent."""


class Sites(list[Site]):
    """The checks of a module, in the order of their numbers."""

    def record(
        self,
        code: Code,
        failure: Value,
        site: Site,
        index: Value,
        extent: Value,
        first: Value | None = None,
    ) -> Value:
        """Emits code that fills the record at `failure`, unless another thread has claimed it.

        It gives whether this thread has. `first` is added to the number of the site.
        """
        if site not in self:
            self.append(site)
        b, number = code.b, I64(self.index(site) + 1)
        number = number if first is None else b.add(first, number)
        claimed = b.extract_value(b.cmpxchg(failure, I64(0), number, "monotonic"), 1)
        with b.if_then(claimed):
            b.store(index, b.gep(failure, [I64(1)]))
            b.store(extent, b.gep(failure, [I64(2)]))
        return claimed

    def error(self, number: int, index: int, extent: int) -> BoundsError:
        return self[number - 1].error(index, extent)
