"""Checks derived gradients against finite differences, along random directions.

The outputs are projected on random cotangents, and one input at a time is moved along a random
direction. The slope of the projection is then known twice: from the gradient, and from a central
difference. Agreement counts only where the difference could have shown a mistake. A
complex element counts as its two parts, each with a gradient and a direction of its own.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from einsmith import _frameworks
from einsmith._definition import cotangent_names
from einsmith._dispatch.arguments import Attribute, element_type
from einsmith._op import Op
from einsmith._variadic import for_call
from einsmith.backends.cuda.arrays import AnyArray, DeviceArray
from einsmith.dsl.diagnostics import Error, ShapeError
from einsmith.frontend.ir import dtypes
from einsmith.frontend.ir.dtypes import F64, DType
from einsmith.frontend.ir.semantics import Array

_STEPS = {
    "f64": (1e-5, 1e-6, 1e-4, 1e-7, 1e-8),
    "f32": (1e-2, 1e-3, 1e-4, 1e-1),
    "f16": (1e-1, 2e-2, 3e-1),
    "bf16": (1e-1, 3e-1),
}
"""Several, as a step may be too long for the curvature or a kink, or too short for the rounding."""
_TOLERANCES = {"f64": 1e-6, "f32": 5e-3, "f16": 5e-2, "bf16": 1e-1}
_DIRECTIONS = {"f64": 1, "f32": 2, "f16": 4, "bf16": 4}
"""The wider the tolerance, the likelier it is that mistakes cancel along one direction."""
_EPSILONS = {"f64": 2.0**-52, "f32": 2.0**-23, "f16": 2.0**-10, "bf16": 2.0**-7}


class GradientError(Error, AssertionError):
    """A gradient does not agree with finite differences, or they cannot check it."""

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

    Inputs whose type the op leaves open are widened to `f64` or `c128` first. Inputs that leave
    nothing to compare, such as empty ones or those that make an output NaN throughout, raise too.
    """
    if order < 1:
        raise ValueError(f"the order must be at least 1, not {order}")
    op, given = for_call(op, inputs, attributes)
    if bridge := _frameworks.find(*given, *attributes.values()):
        bridge.through(check_grads, op, *given, order=order, wrt=wrt, **attributes)
    else:
        check_bound(op, *op._dispatcher.binder.bind(given, attributes), order, wrt)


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
    arrays = {name: _widened(op, name, array) for name, array in given.items()}
    keywords = {k: v.name if isinstance(v, DType) else v for k, v in attributes.items()}
    random = np.random.default_rng(0)
    for level in range(1, order + 1):
        plan, _ = op._dispatcher.plan((), {**arrays, **keywords})
        names = plan.wrt(wrt)
        if not names or not any(dtype.is_float for dtype in plan.output_types):
            missing = "output" if names else "input"
            raise ShapeError(f"`{op.__name__}` has no float {missing} to check", plan.span)
        check = _Check(op, arrays, keywords, names, level, random)
        check.require_elements(plan.output_names)
        for name in names:
            for _ in range(_DIRECTIONS[check.precision] if arrays[name].size else 0):
                check.along(name)
        extra = cotangent_names(op._dispatcher.definition, plan.floats)
        op, wrt = op.grad(names), None
        arrays = {**arrays, **{k: c for k, c in zip(extra, check.cotangents) if c is not None}}


def _widened(op: Op, name: str, array: AnyArray) -> Array:
    binder, dtype = op._dispatcher.binder, element_type(array)
    fixed = {*(dtypes.BY_NAME if dtype.is_complex else dtypes.RESERVED), *binder.attributes}
    is_open = dtype.is_float and binder.elements.get(name) not in fixed
    return np.asarray(array, (dtypes.wider_float(dtype, F64) if is_open else dtype).numpy)


@dataclass(frozen=True)
class _Trial:
    """The slope of the projection, as the gradient gives it and as one step measures it."""

    step: float
    derived: float
    measured: float
    size: float
    """The norm of the terms of both, which may cancel in their sums."""
    noise: float
    """What the rounding of the outputs can add to `measured`."""
    moving_noise: float
    """The same for just the outputs that the step changed."""

    @property
    def error(self) -> float:
        return abs(self.derived - self.measured)

    @property
    def is_finite(self) -> bool:
        return math.isfinite(self.error + self.size + self.noise)

    def agrees(self, tolerance: float, noise: float) -> bool:
        return self.is_finite and self.error <= tolerance * self.size + noise

    def confirms(self, tolerance: float) -> bool:
        """Whether the slopes agree, and stand well clear of the noise."""
        is_clear = self.moving_noise < math.sqrt(tolerance) * self.size
        return is_clear and self.agrees(tolerance, self.moving_noise)


class _Check:
    """The check of one order."""

    def __init__(
        self,
        op: Op,
        arrays: Mapping[str, Array],
        keywords: Mapping[str, Any],
        wrt: Sequence[str],
        level: int,
        random: np.random.Generator,
    ) -> None:
        self.op, self.arrays, self.keywords, self.wrt = op, arrays, keywords, wrt
        self.level, self.random = level, random
        result, pull = op.vjp(wrt=wrt, **arrays, **keywords)
        self.outputs = _listed(result)
        # Where an output is not finite, differences say nothing about the others.
        self.cotangents = [
            _joined(self._direction(_parts(y)), y) if element_type(y).is_float else None
            for y in self.outputs
        ]
        self.gradients = {name: _parts(x) for name, x in pull(*self.cotangents).items()}
        floats = [t for a in (*arrays.values(), *self.outputs) if (t := element_type(a)).is_float]
        self.precision = max(
            [F64, *(t.real for t in floats)], key=lambda t: _TOLERANCES[t.name]
        ).name
        self.float_outputs = [_parts(y) for y in self.outputs if element_type(y).is_float]
        self.spacing = max(
            _EPSILONS[element_type(y).name] * float(_magnitudes(y).max(initial=0))
            for y in self.float_outputs
        )
        """The least change that the coarsest element of the outputs can show."""

    def _direction(self, x: Array) -> Array:
        return np.where(np.isfinite(x), self.random.standard_normal(x.shape), 0)

    def require_elements(self, output_names: Sequence[str]) -> None:
        """Refuses tensors that leave nothing to compare."""
        inputs = [(name, self.arrays[name]) for name in self.wrt]
        if not any(x.size for _, x in inputs):
            raise self._failure("cannot be checked", "the inputs to differentiate by are empty")
        if not any(y.size for y in self.float_outputs):
            raise self._failure("cannot be checked", "the float outputs are empty")
        for name, array in (*inputs, *zip(output_names, self.outputs)):
            if array.size and not np.isfinite(array).any():
                raise self._failure("cannot be checked", f"no element of `{name}` is finite")

    def along(self, name: str) -> None:
        """Checks the gradient by one input, along a new random direction."""
        x, tolerance = _parts(self.arrays[name]), _TOLERANCES[self.precision]
        direction = self._direction(x)
        trials = []
        for step, weights in self._steps(x):
            trials.append(self._trial(name, step, weights * direction))
            if trials[-1].confirms(tolerance):
                return
        finite = [trial for trial in trials if trial.is_finite]
        if any(self._confirms_flatness(trial, finite) for trial in finite):
            if all(np.isfinite(y).all() for y in self.float_outputs):
                return
            reason = "no finite element of the outputs depends on it, and the others tell nothing"
        elif wrong := [t for t in finite if not t.agrees(tolerance, t.noise)]:
            raise self._mismatch(name, min(wrong, key=lambda trial: trial.error / trial.size))
        elif finite:
            reason = "every step is lost in the rounding of the outputs"
        elif not np.isfinite(self.gradients[name]).all():
            raise self._mismatch(name, trials[0])
        else:
            reason = "no step gives a finite difference"
        raise self._failure(f"by `{name}` cannot be checked", reason)

    def _confirms_flatness(self, trial: _Trial, trials: Sequence[_Trial]) -> bool:
        """Whether the slopes agree on next to nothing, in a step that would have shown more."""
        tolerance = _TOLERANCES[self.precision]
        if self.spacing > 10 * tolerance * trial.step or not trial.agrees(tolerance, trial.noise):
            return False
        # Every bounded function looks flat over a long step, so the others must find no slope.
        is_long = trial.step > max(_STEPS[self.precision])
        if is_long and any(abs(t.measured) > 100 * t.moving_noise for t in trials):
            return False
        # The noise of a short step must not cover a mismatch that another shows clearly.
        return all(t.agrees(tolerance, 100 * t.noise) or t.error > 2 * trial.noise for t in trials)

    def _steps(self, x: Array) -> Iterator[tuple[float, Array | float]]:
        """The lengths of the steps to try, each with a weight for the elements of `x`."""
        steps, magnitudes = _STEPS[self.precision], _magnitudes(x)
        yield from ((step, 1.0) for step in steps)
        if magnitudes.any():
            typical = float(np.quantile(magnitudes[magnitudes > 0], 0.5, method="lower"))
            yield from ((step * typical, 1.0) for step in steps)
            # Elements of very different sizes each need a step in proportion.
            with np.errstate(over="ignore"):
                weights = np.where(magnitudes > 0, magnitudes / typical, 1)
            yield from ((step * typical, weights) for step in steps)
        # Large outputs absorb all of those.
        needed = self.spacing / _TOLERANCES[self.precision]
        yield from ((needed / n, 1.0) for n in (1000, 100, 10, 1) if needed / n > max(steps))

    def _trial(self, name: str, step: float, direction: Array) -> _Trial:
        x = _parts(self.arrays[name])
        with np.errstate(all="ignore"):
            # Each element moves by at least its last digit, so that none escapes the check.
            least = _EPSILONS[element_type(x).name] * _magnitudes(x)
            offset = np.sign(direction) * np.maximum(abs(step * direction), least)
            ends = [np.asarray(x.astype(float) + sign * offset, x.dtype) for sign in (1, -1)]
            high, low = (np.where(np.isfinite(end), end, x) for end in ends)
            moved = np.where(np.isfinite(x), high.astype(float) - low.astype(float), 0)
            above, below = self._projection(name, high), self._projection(name, low)
            derived = self.gradients[name].astype(float) * (moved / (2 * step))
            measured = (above - below) / (2 * step)
            rounding = 8 * _EPSILONS["f64"] * np.maximum(abs(above), abs(below)) / step
            return _Trial(
                step,
                float(derived.sum()),
                float(measured.sum()),
                _norm(derived) + _norm(measured),
                _norm(rounding),
                _norm(rounding[above != below]),
            )

    def _projection(self, name: str, value: Array) -> Array:
        """The terms of the outputs' inner product with the cotangents."""
        moved = {**self.arrays, name: _joined(value, self.arrays[name])}
        outputs = _listed(self.op(**moved, **self.keywords))
        pairs = [(_parts(y), _parts(c)) for y, c in zip(outputs, self.cotangents) if c is not None]
        return np.concatenate(
            [(np.where(c != 0, y, 0) * c.astype(float)).ravel() for y, c in pairs]
        )

    def _mismatch(self, name: str, trial: _Trial) -> GradientError:
        return self._failure(
            f"by `{name}` does not match finite differences",
            f"along a random direction it gives {trial.derived:.8g}, "
            f"and they give {trial.measured:.8g}",
        )

    def _failure(self, verdict: str, note: str) -> GradientError:
        which = "gradient" if self.level == 1 else f"gradient of order {self.level}"
        source = self.op._dispatcher.definition.source
        return GradientError(f"the {which} of `{source.name}` {verdict}", source.span, note=note)


def _parts(array: Array) -> Array:
    """A complex array as a real one with a last axis of two. Any other stays as it is."""
    return np.stack([array.real, array.imag], -1) if array.dtype.kind == "c" else array


def _joined(parts: Array, like: Array) -> Array:
    """The inverse of `_parts`, in the type of `like`."""
    if like.dtype.kind != "c":
        return parts.astype(like.dtype)
    return parts.astype(like.real.dtype, order="C").view(like.dtype)[..., 0]


def _magnitudes(array: Array) -> Array:
    """The absolute values in `f64`, with zeros for those that are not finite."""
    return np.where(np.isfinite(array), abs(array.astype(float)), 0)


def _norm(terms: Array) -> float:
    """Unlike `np.linalg.norm` it forms no squares, which could overflow."""
    return float(np.hypot.reduce(np.ravel(terms), initial=0))


def _listed(result: Any) -> list[Array]:
    return list(result) if isinstance(result, tuple) else [result]
