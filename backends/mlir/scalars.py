"""Translates expressions to operations on scalars.

Each node is emitted once, and its value is kept for as long as its region lasts. Both sides of a
`select` are evaluated. A read is a `tensor.extract`, and a reduction a nest of `scf` loops, unless
`generic` has already given them values.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Protocol

import numpy as np

from einsmith.backends.mlir import operators
from einsmith.backends.mlir.maths import Lookup, Repeated
from einsmith.backends.mlir.target import Target
from einsmith.backends.mlir.writer import Value, Writer, names
from einsmith.frontend.ir import algebra, build, reducers, rewrite
from einsmith.frontend.ir.dtypes import BOOL, F32, I64, U8, U32, U64, DType
from einsmith.frontend.ir.nodes import (
    ZERO,
    Apply,
    Const,
    Expr,
    Interval,
    Number,
    Param,
    Poly,
    Read,
    Reduce,
    Tensor,
    Var,
    const,
)
from einsmith.lowering.loop_ir.loops import LazySelect

_FLOAT_ARITHMETIC = ("arith.addf", "arith.subf", "arith.mulf", "arith.divf")
HIDDEN_ZERO = Param("zero", I64, 0)
"""A parameter that is always 0."""


def opaque(value: Expr) -> Expr:
    """`value`, in a form that IREE cannot simplify to it, and so has to compute."""
    return build.where(HIDDEN_ZERO.equals(0), value)


class Surroundings(Protocol):
    """Where the leaves of an expression come from."""

    writer: Writer
    target: Target

    def tensor(self, tensor: Tensor) -> Value: ...

    def is_given(self, e: Expr) -> bool:
        """Whether `e` is computed before the function is called, as a parameter is."""

    def scalar(self, e: Expr) -> Value:
        """The value of what is given, of a size from data, or of the index of a scan."""

    @property
    def failed(self) -> Expr:
        """Whether an assertion above has failed."""


class Emitted(Expr):
    """An MLIR value as a leaf, so that expressions can be built over it."""

    def __init__(self, value: Value, dtype: DType, bounds: Interval | None = None) -> None:
        super().__init__(dtype, (), bounds)
        self.value = value


Step = Callable[[list[Value], Expr], Sequence[Value]]
"""Takes what a nest carries and whether this point counts, and gives what it carries on."""


class Scalars:
    def __init__(self, around: Surroundings) -> None:
        self._around, self._writer, self._target = around, around.writer, around.target
        self.known: dict[Expr, Value] = {}
        self.overrides: dict[Tensor, Value] = {}
        """The tensors that a loop in here carries."""

    @contextlib.contextmanager
    def region(self, indices: Mapping[Var, Value] | None = None) -> Iterator[None]:
        """Code whose values are not known after it. Its `indices` hide any outer ones."""
        before, indices = self.known, indices or {}
        self.known = {e: v for e, v in before.items() if e.free.isdisjoint(indices)}
        self.known.update(indices.items())
        yield
        self.known = before

    def __call__(self, root: Expr) -> Value:
        # Operators are walked without recursion, as a chain of them can be very long.
        def is_plain(e: Expr) -> bool:
            is_known = e in self.known or self._around.is_given(e)
            return isinstance(e, Apply | Poly) and not is_known

        for e in rewrite.walk(root, enter=is_plain):
            if e not in self.known:
                value = self._node(e)
                self.known[e] = value
        return self.known[root]

    def stored(self, e: Expr) -> Value:
        """`e` as an element of a tensor."""
        return self(build.cast(e, U8) if e.dtype is BOOL else e)

    def loaded(self, element: Value, dtype: DType) -> Value:
        return self(Emitted(element, U8).differs(0)) if dtype is BOOL else element

    def subscripts(self, indices: Sequence[Expr], inside: Expr) -> str:
        """Where `inside` does not hold, they are those of the first element."""
        kept = [build.where(inside, index) for index in indices]
        if self._target.is_vulkan:
            # IREE folds one that is 0 or 1 to a cast from `i1`, which it cannot write in SPIR-V.
            kept = [index + HIDDEN_ZERO if index.bounds == (0, 1) else index for index in kept]
        return names(self._writer.index(self(index)) for index in kept)

    def nest(
        self,
        axes: Sequence[Var],
        guard: Expr,
        carried: Sequence[Value],
        step: Step,
        goes_on: Callable[[Sequence[Value]], Expr] | None = None,
    ) -> list[Value]:
        """Loops over `axes`. One is skipped where a part of `guard` fails before it starts."""
        if not axes:
            return list(step(list(carried), guard))
        axis, parts = axes[0], build.conjuncts(guard)
        runs = build.all_of(part for part in parts if part.free.isdisjoint(axes))
        rest = build.all_of(part for part in parts if not part.free.isdisjoint(axes))
        if goes_on or axis.range.bound is None:
            # The loop could be endless for data that an assertion has refused.
            runs &= ~self._around.failed
        limits = self(axis.range.lower), self(build.where(runs, axis.range.upper))

        def body(index: Value, state: list[Value]) -> Sequence[Value]:
            with self.region({axis: index}):
                state = self.nest(axes[1:], rest, state, step)
                return [self(goes_on(state)), *state] if goes_on else state

        return (self._writer.loop_while if goes_on else self._writer.loop)(*limits, carried, body)

    def _type(self, dtype: DType) -> str:
        return operators.register_type(dtype, self._target)

    def _node(self, e: Expr) -> Value:
        if isinstance(e, Param | Var) or self._around.is_given(e):
            return self._around.scalar(e)
        match e:
            case Const(value):
                return self._constant(value, e.dtype)
            case Emitted():
                return e.value
            case Poly():
                return self._polynomial(e)
            case Read():
                return self._read(e)
            case Reduce():
                return self._reduction(e)
            case Repeated():
                return self._repeated(e)
            case Lookup():
                return self._lookup(e)
            case LazySelect():
                return self._lazy_select(*e.args[1:])
        assert isinstance(e, Apply), e
        return self._apply(e)

    def _constant(self, value: Number, dtype: DType) -> Value:
        type_ = self._type(dtype)
        if dtype is BOOL:
            return self._writer.value(f"arith.constant {str(bool(value)).lower()}", type_)
        number = np.asarray(value, dtype.numpy)
        if type_.startswith("i"):
            text = str(number.view(f"i{dtype.size}"))
        elif np.isfinite(value):
            text = np.format_float_scientific(float(value), trim="0")
        else:
            text = f"0x{int(number.view(f'u{dtype.size}')):X}"
        return self._writer.value(f"arith.constant {text} : {type_}", type_)

    def _polynomial(self, e: Poly) -> Value:
        def join(name: str, a: Value, b: Value) -> Value:
            return self._writer.value(f"arith.{name} {a.name}, {b.name} : i64", "i64")

        terms = []
        for monomial, coefficient in e.terms.items():
            factors = monomial if monomial and coefficient == 1 else (*monomial, const(coefficient))
            terms.append(functools.reduce(functools.partial(join, "muli"), map(self, factors)))
        return functools.reduce(functools.partial(join, "addi"), terms)

    def _read(self, e: Read) -> Value:
        tensor = self.overrides.get(e.tensor) or self._around.tensor(e.tensor)
        inside = build.in_range(e.args, e.tensor.shape)
        text = f"tensor.extract {tensor.name}[{self.subscripts(e.args, inside)}] : {tensor.type}"
        element = self._writer.value(text, operators.element_type(e.dtype, self._target))
        return self(build.where(inside, Emitted(self.loaded(element, e.dtype), e.dtype)))

    def _reduction(self, e: Reduce) -> Value:
        reducer = e.reducer
        is_flat = reducer.positional and len(e.axes) > 1
        position = algebra.ravel(e.axes, [a.bound for a in e.axes]) if is_flat else e.axes[0]
        term = reducer.lift(e.body, position)
        dtypes = [part.dtype for part in term]

        def state(values: Sequence[Value]) -> tuple[Expr, ...]:
            return tuple(map(Emitted, values, dtypes))

        def step(values: list[Value], counts: Expr) -> list[Value]:
            old = state(values)
            return [
                self(build.select(counts, *pair)) for pair in zip(reducer.combine(old, term), old)
            ]

        def goes_on(values: Sequence[Value]) -> Expr:
            return state(values)[0].equals(reducers.nowhere(I64))

        start = [self(part) for part in reducer.identity(dtypes)]
        results = self.nest(e.axes, e.guard, start, step, goes_on if reducer.stops_early else None)
        return self(reducer.finish(state(results)))

    def _repeated(self, e: Repeated) -> Value:
        def body(index: Value, values: list[Value]) -> list[Value]:
            with self.region():
                return [self(e.step(Emitted(values[0], e.dtype), Emitted(index, I64)))]

        count, start = map(self, e.args)
        return self._writer.loop(self(ZERO), count, [start], body)[0]

    def _lookup(self, e: Lookup) -> Value:
        type_, index = f"tensor<{len(e.table)}xi32>", self._writer.index(self(e.args[0]))
        table = self._writer.value(f"arith.constant dense<{list(e.table)}> : {type_}", type_)
        return self._writer.value(f"tensor.extract {table.name}[{index.name}] : {type_}", "i32")

    def _lazy_select(self, condition: Expr, chosen: Expr, other: Expr) -> Value:
        def branch(e: Expr) -> str:
            with self.region():
                return self._writer.region("scf.yield", lambda: [self(e)])

        default, holds = self(other), self(condition)
        text = f"scf.if {holds.name} -> ({default.type}) {branch(chosen)} else {branch(other)}"
        return self._writer.value(text, default.type)

    def _apply(self, e: Apply) -> Value:
        values, type_ = [self(arg) for arg in e.args], self._type(e.dtype)
        leaves = [
            arg if isinstance(arg, Const) else Emitted(value, arg.dtype, arg.bounds)
            for arg, value in zip(e.args, values)
        ]
        name: str | None
        if e.op == "select":
            name = "arith.select"
        elif e.op in ("cast", "bitcast", "arith.fptosi", "arith.fptoui"):
            return self._conversion(e, leaves[0], values[0])
        elif (name := operators.operation(e.op, e.args[0].dtype, self._target)) is None:
            return self(operators.expansion(e.op, self._target, *leaves))
        if self._target.is_vulkan and name in _FLOAT_ARITHMETIC:
            # A driver may take `x - x` and `0 * x` for zero, which they are not if `x` is NaN.
            if (n := _cancelling_operand(e)) is not None:
                values[n] = self._hidden(values[n], e.dtype)
        result = self._writer.value(f"{name} {names(values)} : {values[-1].type}", type_)
        if self._target.is_vulkan and name in ("arith.addf", "arith.subf"):
            # A driver may turn `(x + 1) - 1` into `x`, unless it cannot see what the sum is.
            return self._hidden(result, e.dtype)
        return result

    def _hidden(self, value: Value, dtype: DType) -> Value:
        """The same float, of which a driver knows nothing."""
        word = U32 if dtype is F32 else U64
        bits = build.bitcast(Emitted(value, dtype), word) ^ build.cast(HIDDEN_ZERO, word)
        return self(build.bitcast(bits, dtype))

    def _conversion(self, e: Apply, leaf: Expr, value: Value) -> Value:
        how: Expr | str = "arith.bitcast" if e.op == "bitcast" else e.op
        if how == "cast":
            how = (
                leaf if leaf.dtype is e.dtype else operators.conversion(leaf, e.dtype, self._target)
            )
        if isinstance(how, Expr):
            return self(how)
        if (type_ := self._type(e.dtype)) == value.type:
            return value
        return self._writer.value(f"{how} {value.name} : {value.type} to {type_}", type_)


def _cancelling_operand(e: Apply) -> int | None:
    """The position of an operand that would make `e` a constant if the other were finite."""
    a, b = e.args
    if e.op in ("mul", "div"):
        zeros = (n for n, arg in enumerate(e.args) if build.is_constant(arg, 0))
        return 1 if e.op == "div" and a is b else next(zeros, None)
    return 1 if (a is b if e.op == "sub" else a is -b or b is -a) else None
