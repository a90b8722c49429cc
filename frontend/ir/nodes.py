"""Expression nodes, shared by the tensor IR and the loop IR.

Nodes are immutable and interned, so `is` compares structure. Make them with `build`, which
simplifies; the operators here are shorthand for it. Evaluating an expression has no effect and
cannot fault, except for `Checked`, so anything that is not `fallible` may be run speculatively.
"""

from __future__ import annotations

import functools
import itertools
import math
import operator
import weakref
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, TypeVar

from einsmith.dsl.diagnostics import BoundsError, Span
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
    `Reduce`. `serial` orders nodes by age.
    """

    apply: ClassVar[staticmethod[..., Expr]]
    """What Python's operators call: `build.apply`, which the package supplies."""

    def __init__(
        self, dtype: DType, args: tuple[Expr, ...] = (), bounds: Interval | None = None
    ) -> None:
        self.dtype = dtype
        self.args = args
        self.serial = next(_serials)
        free, fallible, reads_memory, reduces, depth = _NO_INDICES, False, False, False, 0
        for arg in args:
            free = arg.free if free <= arg.free else free | arg.free
            fallible |= arg.fallible
            reads_memory |= arg.reads_memory
            reduces |= arg.reduces
            depth = arg.depth if arg.depth > depth else depth
        self.free: frozenset[Var] = free
        self.fallible: bool = fallible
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
    """A constant: integers wrap into `dtype` and floats round to it."""
    return _float(float(value).hex(), dtype) if dtype.is_float else _integer(value, dtype)


@functools.lru_cache(maxsize=1 << 10)
def _float(digits: str, dtype: DType) -> Const:
    value = round_to(float.fromhex(digits), dtype)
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


class Var(Expr):
    """An index that runs from 0 up to `extent`."""

    def __init__(self, name: str, extent: Expr) -> None:
        super().__init__(I64, (), (0, max(0, extent.bounds[1] - 1)))
        self.name = name
        self.extent = extent
        self.free = frozenset((self,))

    def __hash__(self) -> int:
        """So that a set of indices has the same order in every run."""
        return self.serial

    @property
    def value(self) -> Expr:
        """How expressions refer to this index: one that has a single value is that value."""
        return ZERO if self.extent is ONE else self

    def fresh(self) -> Var:
        return Var(self.name, self.extent)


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


@dataclass(frozen=True)
class Site:
    """What to tell the user when a check fails."""

    span: Span
    subject: str
    kind: int | Literal["step", "value", "i64", "u64"]
    """The axis of a subscript; or a read of a step that a scan has not run; or just a number; or
    the type that must hold an integer."""

    def error(self, index: int, extent: int) -> BoundsError:
        if self.kind == "step":
            return BoundsError(f"this step of `{self.subject}` has not run yet", self.span)
        if self.kind == "i64":
            message = f"`{self.subject}` has a u64 value of 2^63 or more, which i64 cannot hold"
            return BoundsError(message, self.span)
        if self.kind == "u64":
            message = f"`{self.subject}` is negative, which its type u64 cannot hold"
            return BoundsError(message, self.span, note="cast the u64 operand with `i64(…)`")
        if self.kind == "value":
            message = f"`{self.subject}` is {index}, but must be at least 0 and less than {extent}"
            return BoundsError(message, self.span)
        message = f"index {index} is out of range for axis {self.kind} of `{self.subject}`"
        note = "negative subscripts do not wrap" if index < 0 else None
        return BoundsError(f"{message}, which has size {extent}", self.span, note=note)


class Checked(Expr):
    """Its first operand, which must be at least 0 and less than the second, or the run fails."""

    def __init__(self, index: Expr, extent: Expr, site: Site) -> None:
        super().__init__(I64, (index, extent), (0, max(0, extent.bounds[1] - 1)))
        self.site = site
        self.fallible = True


class Reduce(Expr):
    """`body` combined over the values of `axes` for which `guard` holds.

    The kinds are sum, prod, max, min, any, all, argmax, argmin and first. The last three give a
    row-major position in `axes`; where there is none, `first` gives the number of positions and
    the others give 0.
    """

    __match_args__ = ("kind", "axes", "body", "guard")

    def __init__(self, kind: str, axes: tuple[Var, ...], body: Expr, guard: Expr) -> None:
        if kind in POSITIONAL:
            count = math.prod(axis.extent.bounds[1] for axis in axes)
            super().__init__(I64, (body, guard), (0, count - (kind != "first")))
        else:
            super().__init__(body.dtype, (body, guard))
        self.kind, self.axes, self.body, self.guard = kind, axes, body, guard
        self.free -= frozenset(axes)
        self.reduces = True


POSITIONAL = ("argmax", "argmin", "first")
ZERO: Expr = const(0)
ONE: Expr = const(1)
TRUE: Expr = const(True, BOOL)
FALSE: Expr = const(False, BOOL)

UNBOUNDED = Param("unbounded", I64, 64, (2**48, 2**48))
"""The extent of an index whose range is known only at run time. A guard always limits it.

No pass may cut or split such an index, or move it outside one that its guard reads.
"""


def product(factors: Iterable[Expr]) -> Expr:
    result: Expr = ONE
    for factor in factors:
        result = result * factor
    return result


def is_reduction(e: Expr) -> bool:
    return isinstance(e, Reduce) and e.kind != "first"
