"""The shapes of an op's outputs, for inputs whose sizes may be symbolic, as in `jax.export`.

The op is elaborated for sample values of the symbols, which gives each output size as a formula:

    x: f32[n], window = 3   ->   y: f32[n - 2]

A formula may rest on an assumption that holds for the samples, here that `n` is at least 3. That
cannot give a wrong number. The kernel is compiled later, for the real sizes, and `_kernels` refuses
to run it if its outputs do not have the shapes of XLA's buffers.
"""

from __future__ import annotations

import functools
import math
import operator
import zlib
from collections.abc import Callable
from typing import Any

import jax

from einsmith._dispatch.variants import symbolic
from einsmith.backends.state import STATE
from einsmith.dsl.diagnostics import ShapeError, add_note
from einsmith.frontend.ir.nodes import Apply, Expr, Param, Poly
from einsmith.jax import _private
from einsmith.jax._passes import Buffer, Call, Shape, Shapes

_OPERATORS: dict[str, Callable[[Any, Any], Any]] = {
    "floordiv": operator.floordiv,
    "mod": operator.mod,
    "minimum": jax.core.min_dim,
    "maximum": jax.core.max_dim,
}
_SAMPLE_FACTOR = 24
"""Samples are multiples of this, in case the op divides an axis into groups."""


def is_symbolic(shapes: Shapes) -> bool:
    return any(jax.export.is_symbolic_dim(size) for shape in shapes for size in shape)


def outputs(call: Call, shapes: Shapes) -> tuple[Buffer, ...]:
    if not is_symbolic(shapes):
        return _concrete(call, shapes)
    found, again = (_formulas(call, shapes, scale) for scale in (1, 2))
    if found != again:
        source = call.op.definition.source
        message = f"the output shapes of `{source.name}` are no formula in the symbolic sizes"
        raise ShapeError(message, source.span, note="export it for fixed sizes")
    return found


def sample(shape: Shape, scale: int = 1) -> tuple[int, ...]:
    """`shape` for some values of its symbols. A symbol has the same value in every shape."""

    def value(size: Any) -> int:
        names = _private.variables(size)
        return _private.evaluate(size, {n: _sample(n, size.scope, scale) for n in names})

    return tuple(value(size) if jax.export.is_symbolic_dim(size) else size for size in shape)


def _sample(name: str, scope: Any, scale: int) -> int:
    """A value within the bounds that the user's constraints put on a symbol."""
    (symbol,) = jax.export.symbolic_shape(name, scope=scope)
    wanted = scale * _SAMPLE_FACTOR * (2 + zlib.crc32(name.encode()) % 13)
    while _is_provable(operator.gt, symbol, wanted):
        wanted *= 2
    while _is_provable(operator.lt, symbol, wanted):
        wanted -= 1
    return wanted


def _is_provable(compare: Callable[[Any, int], Any], symbol: Any, number: int) -> bool:
    try:
        return bool(compare(symbol, number))
    except jax.errors.InconclusiveDimensionOperation:
        return False


@functools.lru_cache(maxsize=1024)
def _concrete(call: Call, shapes: Shapes) -> tuple[Buffer, ...]:
    plan = call.plan(shapes)
    return tuple(Buffer(plan.shape(t), t.dtype.numpy) for t in plan.variant.program.outputs)


def _formulas(call: Call, shapes: Shapes, scale: int) -> tuple[Buffer, ...]:
    samples = tuple(sample(shape, scale) for shape in shapes)
    symbols = {
        (name, axis): size
        for name, shape in zip(call.names, shapes)
        for axis, size in enumerate(shape)
        if jax.export.is_symbolic_dim(size)
    }
    arrays, attributes = call.op.binder.bind((), call.arguments(samples))
    try:
        with STATE.compiling(call.op.binder.span):
            program, sizes, places = symbolic(call.op.definition, arrays, attributes, symbols)
    except ShapeError as error:
        pairs = zip(call.names, shapes, samples)
        tried = ", ".join(f"`{name}` {list(own)} as {list(n)}" for name, own, n in pairs)
        add_note(error, f"the op must accept any symbolic sizes, and was tried with {tried}")
        raise

    def formula(e: Expr) -> Any:
        match e:
            case Param() if e in places:
                return symbols[places[e]]
            case Poly():
                return sum(math.prod(map(formula, m), start=c) for m, c in e.terms.items())
            case Apply("select", (condition, a, b)):
                return formula(a if sizes.peek(condition) else b)
            case Apply(name, (a, b)) if name in _OPERATORS:
                return _OPERATORS[name](formula(a), formula(b))
        # This is right for a constant. Anything else makes the two samples disagree.
        return int(sizes.peek(e))

    return tuple(Buffer(tuple(map(formula, t.shape)), t.dtype.numpy) for t in program.outputs)
