"""Expression nodes, shared by the tensor IR and the loop IR.

Nodes are immutable and interned, so `is` compares structure. Make them with `build`, which
simplifies; the operators here are shorthand for it. Expressions are pure: evaluating one has no
effect and cannot fault, so any pass may move, copy or drop one. Bounds checks are statements.
"""

from __future__ import annotations

import functools
import itertools
import math
import operator
import weakref
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, TypeVar

from einsmith.frontend.ir.dtypes import BOOL, I64, DType
from einsmith.frontend.ir.semantics import round_to

Number = int | float | bool
Interval = tuple[int, int]
_E = TypeVar("_E", bound="Expr")

_serials = itertools.count()
_interned: weakref.WeakValueDictionary[Hashable, Any] = weakref.WeakValueDictionary()
_NO_INDICES: frozenset[Var] = frozenset()

age = operator.attrgetter("serial")


def intern(key: Hashable, make: Callable[[], _E]) -> _E:
    node: _E | None = _interned.get(key)
    if node is None:
        node = _interned[key] = make()
    return node


def _operator(op: str, swap: bool = False) -> Callable[[Expr, Expr | Number], Expr]:
    def method(self: Expr, other: Expr | Number) -> Expr:
        right = other if isinstance(other, Expr) else const(other, self.dtype)
        return self.apply(op, right, self) if swap else self.apply(op, self, right)

    return method


class Expr:
    """A scalar expression.

    `free` holds the indices that it depends on, and `bounds` the least and greatest value of an
    integer. `reads_memory` says whether it depends on data, and `reduces` whether it holds a
    `Reduce`. `measures` has the tensors of its `DataSize`s. `serial` orders nodes by age.
    """

    measures: frozenset[Tensor] = frozenset()

    apply: ClassVar[staticmethod[..., Expr]]
    """What Python's operators call: `build.apply`, which the package supplies."""

    def __init__(
        self, dtype: DType, args: tuple[Expr, ...] = (), bounds: Interval | None = None
    ) -> None:
        self.dtype = dtype
        self.args = args
        self.serial = next(_serials)
        free, reads_memory, reduces, depth = _NO_INDICES, False, False, 0
        for arg in args:
            free = arg.free if free <= arg.free else free | arg.free
            reads_memory |= arg.reads_memory
            reduces |= arg.reduces
            if arg.measures:
                self.measures |= arg.measures
            depth = arg.depth if arg.depth > depth else depth
        self.free: frozenset[Var] = free
        self.reads_memory: bool = reads_memory
        self.reduces: bool = reduces
        self.depth: int = depth + 1
        low, high = dtype.range
        fits = bounds is not None and low <= bounds[0] and bounds[1] <= high
        self.bounds: Interval = bounds if bounds and fits else (low, high)

    def with_args(self, args: tuple[Expr, ...]) -> Expr:
        """This node over other operands, for the kinds of node that `build` does not know."""
        raise NotImplementedError

    __add__, __radd__ = _operator("add"), _operator("add", swap=True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", swap=True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", swap=True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", swap=True)
    __floordiv__, __mod__ = _operator("floordiv"), _operator("mod")
    __and__, __or__, __xor__ = _operator("and"), _operator("or"), _operator("xor")
    __lshift__, __rshift__ = _operator("shl"), _operator("shr")
    __lt__, __gt__ = _operator("lt"), _operator("lt", swap=True)
    __le__, __ge__ = _operator("le"), _operator("le", swap=True)
    equals, differs = _operator("eq"), _operator("ne")

    def __neg__(self) -> Expr:
        return self.apply("neg", self)

    def __invert__(self) -> Expr:
        return self.apply("not", self)

    def __bool__(self) -> bool:
        if self.dtype is BOOL:
            raise TypeError("a condition has no truth value at compile time")
        return True


class Const(Expr):
    __match_args__ = ("value",)

    def __init__(self, value: Number, dtype: DType) -> None:
        super().__init__(dtype, (), None if dtype.is_float else (int(value), int(value)))
        self.value = value


def const(value: Number, dtype: DType = I64) -> Const:
    """A constant: integers wrap into `dtype` and floats round to it. A complex one is real."""
    return _float(float(value).hex(), dtype) if dtype.is_float else _integer(value, dtype)


@functools.lru_cache(maxsize=1 << 10)
def _float(digits: str, dtype: DType) -> Const:
    value = round_to(float.fromhex(digits), dtype.real)
    return intern((dtype, value.hex()), lambda: Const(value, dtype))


@functools.lru_cache(maxsize=1 << 10)
def _integer(value: Number, dtype: DType) -> Const:
    low, high = dtype.range
    value = bool(value) if dtype is BOOL else (int(value) - low) % (high - low + 1) + low
    return intern((dtype, value), lambda: Const(value, dtype))


class Param(Expr):
    """A scalar that is fixed for one run of a kernel: a size, stride, attribute or flag.

    Schedules are tuned for the value `hint`, and are right for any value within `bounds`.
    """

    def __init__(
        self, name: str, dtype: DType, hint: Number, bounds: Interval | None = None
    ) -> None:
        super().__init__(dtype, (), bounds)
        self.name = name
        self.hint = hint


class DataSize(Param):
    """A size that is known only once the `Measure` that defines `tensor` has run."""

    def __init__(self, name: str, hint: int, bounds: Interval) -> None:
        super().__init__(name, I64, hint, bounds)
        self.tensor = Tensor(name, I64, ())
        self.measures = frozenset((self.tensor,))


MAX_RAGGED_EXTENT = 2**48
"""A longer range is cut here, so that the algebra on its index cannot wrap. No loop gets so far."""


@dataclass(frozen=True)
class Range:
    """The values from `lower` up to, not including, `upper`.

    `bound` is what `upper` never exceeds, if that is known. In the tensor IR it depends on sizes
    alone, while the limits may also depend on data and on the indices around this one:

        i < N                                 Range(0, N, N)
        k in 0..minimum(lengths[i], N)        Range(0, minimum(lengths[i], N), N)
        k in 0..lengths[i]                    Range(0, lengths[i], None)
    """

    lower: Expr
    upper: Expr
    bound: Expr | None

    @property
    def is_ragged(self) -> bool:
        """Whether it may leave out some of the values below its bound."""
        return self.lower is not ZERO or self.upper is not self.bound

    def contains(self, index: Expr) -> Expr:
        return (index >= self.lower) & (index < self.upper)

    def map(self, change: Callable[[Expr], Expr]) -> Range:
        return Range(change(self.lower), change(self.upper), self.bound) if self.is_ragged else self


class Var(Expr):
    """An index, which is never negative. An `Expr` in place of its range is its extent.

    Expressions that use it rely on its `bound` alone. They stay valid where a vector or a register
    tile evaluates them outside a ragged range, and only what binds the index reads the limits.
    """

    def __init__(self, name: str, values: Range | Expr) -> None:
        self.range = values if isinstance(values, Range) else Range(ZERO, values, values)
        self.bound = const(MAX_RAGGED_EXTENT) if self.range.bound is None else self.range.bound
        self.is_ragged = self.range.is_ragged
        super().__init__(I64, (), (0, max(0, self.bound.bounds[1] - 1)))
        self.name = name
        self.free = frozenset((self,))
        self.measures = self.bound.measures

    def __hash__(self) -> int:
        """So that a set of indices has the same order in every run."""
        return self.serial

    @property
    def extent(self) -> Expr:
        """How many values it takes. A pass that cuts, joins or counts axes must ask this."""
        assert not self.is_ragged, f"the ragged index `{self.name}` has no one extent"
        return self.bound

    @property
    def value(self) -> Expr:
        """How expressions refer to this index: one that has a single value is that value."""
        return ZERO if self.bound is ONE else self

    def fresh(self) -> Var:
        """Another index with the same extent. `rewrite.fresh_axes` also takes ragged ones."""
        return Var(self.name, self.extent)


def any_ragged(axes: Iterable[Var]) -> bool:
    return any(axis.is_ragged for axis in axes)


def limits(axes: Iterable[Var]) -> list[Expr]:
    """The lower and upper limit of each ragged axis, which are operands of what binds it."""
    return [e for axis in axes if axis.is_ragged for e in (axis.range.lower, axis.range.upper)]


Monomial = tuple[Expr, ...]


class Poly(Expr):
    """An `i64` sum of products in normal form. The constant term has the empty monomial."""

    def __init__(self, terms: dict[Monomial, int]) -> None:
        low = high = 0
        for monomial, coefficient in terms.items():
            least = most = coefficient
            for atom in monomial:
                a, b = atom.bounds
                least, _, _, most = sorted((least * a, least * b, most * a, most * b))
            low, high = low + least, high + most
        atoms = tuple(dict.fromkeys(itertools.chain.from_iterable(terms)))
        super().__init__(I64, atoms, (low, high))
        self.terms = terms
        self.unwrapped = (low, high)


class Apply(Expr):
    """An operator of `semantics` applied to operands."""

    __match_args__ = ("op", "args")

    def __init__(
        self, op: str, args: tuple[Expr, ...], dtype: DType, bounds: Interval | None
    ) -> None:
        super().__init__(dtype, args, bounds)
        self.op = op


def node(op: str, args: tuple[Expr, ...], dtype: DType, bounds: Interval | None = None) -> Apply:
    """An `Apply` exactly as given."""
    return intern((op, args, dtype), lambda: Apply(op, args, dtype, bounds))


@dataclass(frozen=True, eq=False)
class Tensor:
    """An array of a program. `bounds`, if given, holds for every element and includes 0."""

    name: str
    dtype: DType
    shape: tuple[Expr, ...]
    bounds: Interval | None = None
    part_of: Tensor | None = None
    """The complex tensor whose real or imaginary part this is, once lowering has split that."""

    @property
    def size(self) -> Expr:
        return product(self.shape)


class Read(Expr):
    """An element of a tensor, or zero where the subscripts are out of range."""

    __match_args__ = ("tensor", "args")

    def __init__(self, tensor: Tensor, indices: tuple[Expr, ...]) -> None:
        super().__init__(tensor.dtype, indices, tensor.bounds)
        self.tensor = tensor
        self.reads_memory = True


State = tuple[Expr, ...]


@dataclass(frozen=True, eq=False)
class Reducer:
    """A way to reduce terms to one result. `reducers` has the instances.

    A state stands for a set of terms. `argmax`, for example, keeps their greatest value and its
    position. `lift` makes the state of one term from its value and its position, `combine` that of
    a union, and `finish` the result. `combine` is associative and commutative, up to rounding, so
    lanes, tiles and threads may each take any of the terms.
    """

    name: str
    identity: Callable[[Sequence[DType]], State]
    """The state of no terms, with elements of the given types."""
    combine: Callable[[State, State], State]
    finish: Callable[[State], Expr]
    lift: Callable[[Expr, Expr], State]
    operator: str
    """What `combine` does to the first element of the state."""
    positional: bool = False
    """Whether the result is a position. Any other is its own state, so results combine too."""
    stops_early: bool = False
    """Whether, as terms come in order, the first state that is not the identity is the last."""
    takes_rank: bool = False
    """Whether it picks a term by its place in order, which no `combine` of states can do."""

    def neutral(self, dtype: DType) -> Expr:
        """The value that `operator` leaves its other operand unchanged by."""
        return self.identity([dtype, I64])[0]

    def empty(self, dtype: DType) -> Expr:
        """The result for no terms, of type `dtype`."""
        types = [e.dtype for e in self.lift(const(0, dtype), ZERO)]
        return self.finish(self.identity(types))

    def __repr__(self) -> str:
        return self.name


class Reduce(Expr):
    """`body` reduced over the values of `axes` that are in their ranges and satisfy `guard`.

    The position of a term is its row-major position in the bounds of `axes`. Only the reducer
    `ranked` has a `rank`, which is an operand that does not depend on `axes`.
    """

    __match_args__ = ("reducer", "axes", "body", "guard")

    def __init__(
        self, reducer: Reducer, axes: tuple[Var, ...], body: Expr, guard: Expr, rank: Expr | None
    ) -> None:
        args = (body, guard, *limits(axes), *([] if rank is None else [rank]))
        if reducer.positional:
            last = math.prod(axis.bound.bounds[1] for axis in axes) - 1
            super().__init__(I64, args, (0, max(last, reducer.empty(body.dtype).bounds[1])))
        else:
            super().__init__(body.dtype, args)
        self.reducer, self.axes, self.body, self.guard = reducer, axes, body, guard
        self.rank = rank
        self.free -= frozenset(axes)
        self.measures = self.measures.union(*(axis.measures for axis in axes))
        self.reduces = True


ZERO: Expr = const(0)
ONE: Expr = const(1)
TRUE: Expr = const(True, BOOL)
FALSE: Expr = const(False, BOOL)


def product(factors: Iterable[Expr]) -> Expr:
    result: Expr = ONE
    for factor in factors:
        result = result * factor
    return result
