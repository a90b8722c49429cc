"""Runs a kernel into arrays that the caller supplies."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from einsmith._dispatch.arguments import element_type
from einsmith._dispatch.plan import Kernel, Plan
from einsmith.backends.cuda.arrays import AnyArray, DeviceArray, borrowed, is_row_major, may_overlap
from einsmith.dsl.diagnostics import ShapeError, Span, count, suggest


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


def writeable(name: str, out: Any, span: Span) -> AnyArray:
    if isinstance(out, np.ndarray) and out.flags.writeable:
        return out
    with contextlib.suppress(ValueError, TypeError, BufferError, RuntimeError):
        if (resident := borrowed(out)) and resident._writeable:
            return resident
    message = f"the `out` for `{name}` must be a writeable NumPy array, or an array on a GPU"
    raise ShapeError(message, span)


def check_out(
    name: str, out: AnyArray, shape: tuple[int, ...], dtype: np.dtype[Any], span: Span
) -> None:
    if out.shape != shape or out.dtype.name != dtype.name:
        wanted = f"{element_type(np.empty(0, dtype))}{list(shape)}"
        message = f"the `out` for `{name}` must be {wanted}"
        found = f"{out.dtype.name}{list(out.shape)}"
        raise ShapeError(f"{message}, not {found}", span)


def delivery(name: str, value: AnyArray, span: Span, *, out: Any) -> Callable[[], object]:
    """Checks the `out` for a finished result, and gives the function that copies it there."""
    target = writeable(name, out, span)
    check_out(name, target, value.shape, value.dtype, span)
    return lambda: _move(target, value, False)


def _move(out: AnyArray, array: AnyArray, add: bool) -> None:
    if isinstance(out, DeviceArray):
        from einsmith.backends.cuda import copies

        copies.assign(out, array, add)
    else:
        out[...] = out + np.asarray(array) if add else np.asarray(array)


class Destinations:
    """Arrays for a kernel's outputs. It writes straight into those that it safely can."""

    def __init__(
        self, outs: Sequence[Any], names: Sequence[str], inputs: Sequence[AnyArray], plan: Plan
    ) -> None:
        self._given, self._names, self._inputs, self._plan = outs, names, inputs, plan
        self._outs = [
            None if out is None else writeable(n, out, plan.span) for n, out in zip(names, outs)
        ]
        self.direct = [self._is_direct(n) for n in range(len(outs))]

    def _is_direct(self, position: int) -> bool:
        out = self._outs[position]
        if out is None or not is_row_major(out):
            return False
        if isinstance(out, DeviceArray):
            reachable = out._device is self._plan.device
        else:
            reachable = out.flags.aligned and out.dtype.isnative
        others = [a for n, a in enumerate(self._outs) if n != position and a is not None]
        return reachable and not any(may_overlap(out, a) for a in (*self._inputs, *others))

    def run(self, kernel: Kernel) -> list[AnyArray]:
        arrays = []
        for n, (shape, dtype) in enumerate(kernel.outputs):
            out = self._outs[n] if n < len(self._outs) else None
            if out is not None:
                check_out(self._names[n], out, shape, dtype, self._plan.span)
            arrays.append(out if out is not None and self.direct[n] else kernel.allocators[n]())
        kernel.launch((*self._inputs, *arrays))
        return arrays

    def deliver(self, arrays: Sequence[AnyArray], adds: Sequence[bool] = ()) -> list[Any]:
        """Move what `run` gave into the arrays that it could not write itself."""
        for out, array, add in zip(self._outs, arrays, adds or itertools.repeat(False)):
            if out is not None and out is not array:
                _move(out, array, add)
        return [array if out is None else out for out, array in zip(self._given, arrays)]
