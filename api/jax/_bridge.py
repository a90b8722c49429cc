"""Ops on JAX arrays, inside `jit`, `grad` and `vmap`."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero

from einsmith._definition import cotangent_names
from einsmith._dispatch import bridges
from einsmith._dispatch.arguments import as_array
from einsmith._dispatch.dispatcher import Dispatcher
from einsmith._dispatch.outputs import Names, result
from einsmith._dispatch.plan import Kernel, Plan
from einsmith.backends.cuda.arrays import AnyArray
from einsmith.dsl.diagnostics import BackendError, ShapeError
from einsmith.frontend.semantics import Array
from einsmith.jax import _xla


def owns(value: Any) -> bool:
    return isinstance(value, jax.Array)


def stand_in(value: Any) -> Array:
    return bridges.unread(value.shape, np.dtype(value.dtype))


def view(value: Any) -> AnyArray:
    if isinstance(value, jax.core.Tracer):
        note = "inside `jit`, `grad` and `vmap`, just call an op, on the backend `cpu`"
        raise BackendError("this needs the values of a JAX array that is being traced", note=note)
    return np.asarray(value) if _on_host(value) else as_array("a JAX array", value, None)


def adopt(array: AnyArray) -> Any:
    return jnp.asarray(array) if isinstance(array, np.ndarray) else jnp.from_dlpack(array)


through = bridges.Views(owns, view, adopt).through


def _on_host(value: Any) -> bool:
    return isinstance(value, jax.core.Tracer) or all(d.platform == "cpu" for d in value.devices())


def call(op: Dispatcher, inputs: Sequence[Any], keywords: Mapping[str, Any], out: Any) -> Any:
    if out is not None:
        raise ShapeError("JAX arrays do not change, so there can be no `out`")
    given, _, outputs = bridges.by_name(
        op, inputs, keywords, lambda x: stand_in(x) if owns(x) else x
    )
    arrays = {name: value for name, value in given.items() if owns(value)}
    others = {name: value for name, value in given.items() if name not in arrays}
    if op.backend not in (None, "cpu") or not all(map(_on_host, arrays.values())):
        return through(op.run, tuple(inputs), dict(keywords))
    found = _apply(_Call(op, tuple(arrays), others), *arrays.values())
    return result(tuple(outputs), found)


@dataclass(frozen=True, eq=False)
class _Call:
    op: Dispatcher
    names: Names
    """Of the arguments that are JAX's."""
    others: Mapping[str, Any]

    def plan(self, arrays: Sequence[Any]) -> tuple[Plan, list[Any]]:
        """And the inputs of its kernels, among which the other arguments are constants."""
        own = dict(zip(self.names, arrays))
        others = {
            k: np.asarray(v, order="C") if isinstance(v, np.ndarray) else v
            for k, v in self.others.items()
        }
        plan, found = self.op.plan((), others | {k: stand_in(v) for k, v in own.items()})
        inputs = zip(plan.variant.tensors, found)
        return plan, [own[name] if name in own else _constant(array) for name, array in inputs]

    def gradient(
        self, arrays: Sequence[Any], wrt: Names, seeds: Sequence[Any]
    ) -> tuple[_Call, list[Any]]:
        """The call of the gradient, and its arrays. `seeds` has a cotangent for each output."""
        op, floats = self.op.derive("grad", tuple(wrt)), self.plan(arrays)[0].floats
        names = cotangent_names(self.op.definition, floats)
        given = {name: seed for name, seed in zip(names, seeds) if _is_given(seed)}
        return _Call(op, (*self.names, *given), self.others), [*arrays, *given.values()]


def _constant(array: AnyArray) -> Array:
    """As bytes, which JAX does not narrow."""
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def _is_given(seed: Any) -> bool:
    return not isinstance(seed, SymbolicZero) and seed.dtype != jax.dtypes.float0


def _visible(plan: Plan, kernel: Kernel, outputs: Sequence[Any]) -> list[Any]:
    """The op's outputs among the kernel's. Integers narrow as JAX's own do."""
    found = []
    for name, (_, dtype), output in zip(plan.output_names, kernel.outputs, outputs):
        if not _xla.fits(dtype) and dtype.kind == "f":
            raise ShapeError(f"`{name}` is f64, which needs `jax_enable_x64`", plan.span)
        narrow = jax.dtypes.canonicalize_dtype(dtype)
        found.append(output if _xla.fits(dtype) else output[..., 0].astype(narrow))
    return found


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _apply(call: _Call, *arrays: Any) -> list[Any]:
    plan, inputs = call.plan(arrays)
    return _visible(plan, plan.call, _xla.run(plan.call, inputs))


@jax.tree_util.register_static
@dataclass(frozen=True)
class _Wrt:
    names: Names


def _wrt(call: _Call, primals: Sequence[Any]) -> tuple[_Wrt, list[Any]]:
    varying = (p.perturbed and jnp.issubdtype(p.value.dtype, jnp.floating) for p in primals)
    names = tuple(name for name, varies in zip(call.names, varying) if varies)
    return _Wrt(names), [primal.value for primal in primals]


def _placed(call: _Call, wrt: _Wrt, gradients: Sequence[Any]) -> tuple[Any, ...]:
    return tuple(map(dict(zip(wrt.names, gradients)).get, call.names))


def _forward(call: _Call, *primals: Any) -> tuple[list[Any], Any]:
    wrt, arrays = _wrt(call, primals)
    plan, inputs = call.plan(arrays)
    kernel = plan.forward(wrt.names)
    saved = _xla.run(kernel, inputs)
    return _known(call, _visible(plan, kernel, saved), *arrays), (wrt, arrays, saved)


def _backward(call: _Call, residuals: Any, seeds: Sequence[Any]) -> tuple[Any, ...]:
    wrt, arrays, saved = residuals
    plan, inputs = call.plan(arrays)
    if not wrt.names:
        return _placed(call, wrt, ())
    given = [_is_given(seed) for seed, dtype in zip(seeds, plan.output_types) if dtype.is_float]
    kernel = plan.backward(wrt.names, wrt.names, given, [False] * len(wrt.names))
    gradients = _xla.run(kernel, [*inputs, *saved, *filter(_is_given, seeds)])
    gradient, arrays = call.gradient(arrays, wrt.names, seeds)
    return _placed(call, wrt, _known(gradient, gradients, *arrays))


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _known(call: _Call, outputs: list[Any], *arrays: Any) -> list[Any]:
    """`outputs`, which a kernel has given for `call`, with derivatives for the higher orders."""
    return outputs


def _known_forward(call: _Call, outputs: list[Any], *primals: Any) -> tuple[list[Any], Any]:
    wrt, arrays = _wrt(call, primals)
    return _known(call, [output.value for output in outputs], *arrays), (wrt, arrays)


def _known_backward(call: _Call, residuals: Any, seeds: Sequence[Any]) -> tuple[Any, ...]:
    wrt, arrays = residuals
    gradient, arrays = call.gradient(arrays, wrt.names, seeds)
    return None, *_placed(call, wrt, _apply(gradient, *arrays) if wrt.names else ())


_apply.defvjp(_forward, _backward, symbolic_zeros=True)
_known.defvjp(_known_forward, _known_backward, symbolic_zeros=True)
