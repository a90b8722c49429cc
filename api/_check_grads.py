"""Checks derived gradients against finite differences, along random directions."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from einsmith._definition import cotangent_names
from einsmith._dispatch.arguments import Attribute, element_type
from einsmith._op import Op
from einsmith.backends.cuda.arrays import AnyArray, DeviceArray
from einsmith.dsl.diagnostics import Error, ShapeError
from einsmith.frontend import dtypes
from einsmith.frontend.dtypes import F64, DType
from einsmith.frontend.semantics import Array

_STEPS = {
    "f64": (1e-5, 1e-6, 1e-4, 1e-7, 1e-8),
    "f32": (1e-2, 1e-3, 1e-4, 1e-1),
    "f16": (1e-1, 2e-2, 3e-1),
    "bf16": (1e-1, 3e-1),
}
"""Several, as a step may be too long for the curvature or a kink, or too short for the rounding."""
_TOLERANCES = {"f64": 1e-6, "f32": 5e-3, "f16": 5e-2, "bf16": 1e-1}


class GradientError(Error, AssertionError):
    """A gradient does not agree with finite differences."""

    __module__ = "einsmith"


def check_grads(
    op: Op,
    /,
    *inputs: Any,
    order: int = 1,
    wrt: str | Sequence[str] | None = None,
    **attributes: Any,
) -> None:
    """Raise `GradientError` unless the gradients of `op`, up to `order`, fit finite differences.

    Inputs whose type the op leaves open are widened to `f64` first.
    """
    if order < 1:
        raise ValueError(f"the order must be at least 1, not {order}")
    check_bound(op, *op._dispatcher.binder.bind(inputs, attributes), order, wrt)


def check_bound(
    op: Op,
    given: Mapping[str, AnyArray],
    attributes: Mapping[str, Attribute],
    order: int,
    wrt: str | Sequence[str] | None,
) -> None:
    if op._dispatcher.backend is None and any(
        isinstance(array, DeviceArray) for array in given.values()
    ):
        op = op.on("cuda")
    fixed = {*dtypes.BY_NAME, *op._dispatcher.binder.attributes}
    arrays = {
        name: np.asarray(array, np.float64)
        if element_type(array).is_float and op._dispatcher.binder.elements.get(name) not in fixed
        else np.asarray(array)
        for name, array in given.items()
    }
    keywords = {k: v.name if isinstance(v, DType) else v for k, v in attributes.items()}
    random = np.random.default_rng(0)
    for level in range(1, order + 1):
        plan, _ = op._dispatcher.plan((), {**arrays, **keywords})
        names = plan.wrt(wrt)
        if not names or not any(dtype.is_float for dtype in plan.output_types):
            missing = "output" if names else "input"
            raise ShapeError(f"`{op.__name__}` has no float {missing} to check", plan.span)
        check = _Check(op, arrays, keywords, names, random)
        for name in names:
            check.along(name, level)
        extra = cotangent_names(op._dispatcher.definition, plan.floats)
        op, wrt = op.grad(names), None
        arrays = {**arrays, **{k: c for k, c in zip(extra, check.cotangents) if c is not None}}


class _Check:
    def __init__(
        self,
        op: Op,
        arrays: Mapping[str, Array],
        keywords: Mapping[str, Any],
        wrt: Sequence[str],
        random: np.random.Generator,
    ) -> None:
        self.op, self.arrays, self.keywords, self.random = op, arrays, keywords, random
        result, pull = op.vjp(wrt=wrt, **arrays, **keywords)
        outputs = _listed(result)
        # Where an output is not finite, differences say nothing about the others.
        self.cotangents = [
            np.where(np.isfinite(y), random.standard_normal(y.shape), 0).astype(y.dtype)
            if element_type(y).is_float
            else None
            for y in outputs
        ]
        self.gradients = pull(*self.cotangents)
        floats = [t for a in (*arrays.values(), *outputs) if (t := element_type(a)).is_float]
        self.precision = max([F64, *floats], key=lambda t: _TOLERANCES[t.name]).name

    def _projection(self, name: str, value: Array) -> Array:
        """The terms of the outputs' inner product with the cotangents."""
        outputs = _listed(self.op(**{**self.arrays, name: value}, **self.keywords))
        pairs = [(y, c) for y, c in zip(outputs, self.cotangents) if c is not None]
        return np.concatenate(
            [(np.where(c != 0, y, 0) * c.astype(float)).ravel() for y, c in pairs]
        )

    def along(self, name: str, level: int) -> None:
        x, gradient = self.arrays[name], self.gradients[name].astype(float)
        finite = np.isfinite(x)
        direction = np.where(finite, self.random.standard_normal(x.shape), 0)
        tolerance, attempts = _TOLERANCES[self.precision], []
        typical = float(np.median(abs(x[finite].astype(float)))) if finite.any() else 0.0
        for step in (
            s * scale for scale in (1.0, typical) if scale for s in _STEPS[self.precision]
        ):
            high, low = (np.asarray(x + s * direction, x.dtype) for s in (step, -step))
            with np.errstate(all="ignore"):
                moved = np.where(finite, high.astype(float) - low.astype(float), 0)
                above, below = self._projection(name, high), self._projection(name, low)
                derived, measured = gradient * moved / (2 * step), (above - below) / (2 * step)
                size = np.linalg.norm(derived) + np.linalg.norm(measured)
                noise = 8 * np.finfo(float).eps * np.linalg.norm(above) / step
                error = abs(derived.sum() - measured.sum())
            if error <= tolerance * size + noise and np.isfinite(error):
                return
            attempts.append((np.nan_to_num(error, nan=np.inf), derived.sum(), measured.sum()))
        _, derived, measured = min(attempts)
        which = "gradient" if level == 1 else f"gradient of order {level}"
        source = self.op._dispatcher.definition.source
        raise GradientError(
            f"the {which} of `{source.name}` by `{name}` does not match finite differences",
            source.span,
            note=f"along a random direction it gives {derived:.8g}, and they give {measured:.8g}",
        )


def _listed(result: Any) -> list[Array]:
    return list(result) if isinstance(result, tuple) else [result]
