"""Runs a kernel into arrays that the caller supplies."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from einsmith._arguments import element_type
from einsmith._plan import Kernel
from einsmith.dsl.diagnostics import ShapeError, Span, count, suggest
from einsmith.frontend.semantics import Array


def by_name(what: str, given: Any, names: Sequence[str], span: Span) -> list[Any]:
    """One value for each of `names`, from a dict, a tuple, or a lone value for the first."""
    if isinstance(given, Mapping):
        for name in given:
            if name not in names:
                note = suggest(str(name), names) or f"the names are {', '.join(names)}"
                raise ShapeError(f"`{name}` in {what} is not known here", span, note=note)
        return [given.get(name) for name in names]
    values = list(given) if isinstance(given, tuple) else [] if given is None else [given]
    if len(values) > len(names):
        raise ShapeError(f"{what} takes at most {count(len(names), 'array')}", span)
    return values + [None] * (len(names) - len(values))


class Destinations:
    """Arrays for a kernel's outputs. It writes straight into those that it safely can."""

    def __init__(
        self, outs: Sequence[Any], names: Sequence[str], inputs: Sequence[Array], span: Span
    ) -> None:
        for name, out in zip(names, outs):
            if out is not None and not (isinstance(out, np.ndarray) and out.flags.writeable):
                raise ShapeError(f"the `out` for `{name}` must be a writeable NumPy array", span)
        self.outs, self.names, self.inputs, self.span = outs, names, inputs, span
        self.direct = [out is not None and self._is_direct(n) for n, out in enumerate(outs)]

    def _is_direct(self, position: int) -> bool:
        out = self.outs[position]
        others = [a for n, a in enumerate(self.outs) if n != position and a is not None]
        plain = out.flags.c_contiguous and out.flags.aligned and out.dtype.isnative
        return plain and not any(np.may_share_memory(out, a) for a in (*self.inputs, *others))

    def run(self, kernel: Kernel) -> list[Array]:
        arrays = []
        for n, (shape, dtype) in enumerate(kernel.outputs):
            out = self.outs[n] if n < len(self.outs) else None
            if out is not None and (out.shape != shape or out.dtype.name != dtype.name):
                wanted = f"{element_type(np.empty(0, dtype))}{list(shape)}"
                message = f"the `out` for `{self.names[n]}` must be {wanted}"
                raise ShapeError(f"{message}, not {out.dtype.name}{list(out.shape)}", self.span)
            arrays.append(out if out is not None and self.direct[n] else np.empty(shape, dtype))
        kernel.launch((*self.inputs, *arrays))
        return arrays

    def deliver(self, arrays: Sequence[Array], adds: Sequence[bool] = ()) -> list[Array]:
        """Move what `run` gave into the arrays that it could not write itself."""
        for n, (out, array) in enumerate(zip(self.outs, arrays)):
            if out is not None and out is not array:
                out[...] = out + array if adds and adds[n] else array
        return [array if out is None else out for out, array in zip(self.outs, arrays)]
