"""The names and facts in force at one point of an op."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace

from einsmith.dsl import syntax as s
from einsmith.dsl.diagnostics import CompileError, ShapeError, Span
from einsmith.dsl.limits import MAX_INDICES
from einsmith.frontend.elaborate import integers
from einsmith.frontend.elaborate.sizes import Sizes
from einsmith.frontend.elaborate.values import Scalar, TensorValue, Value, as_vector, literal
from einsmith.frontend.ir import build, dtypes
from einsmith.frontend.ir.dtypes import DType
from einsmith.frontend.ir.nodes import Expr, Var
from einsmith.frontend.sema import builtins
from einsmith.frontend.sema.units import Unit


@dataclass(frozen=True)
class Step:
    """A scan, seen from inside."""

    index: Var
    reverse: bool


@dataclass
class Recurrent:
    """A tensor of the scan that is being elaborated. The first pass finds its type and shape."""

    value: TensorValue | None = None
    steps: tuple[tuple[Step, int], ...] = ()
    """The scans around its definition, and the axis that each runs over."""
    defined: bool = False
    """Whether its definition stands above the current statement."""
    guessed: frozenset[int] = frozenset()
    """The axes to which its definition could give no range, so that their extents prove nothing."""
    unknown: frozenset[int] = frozenset()
    """Those of `guessed` for which no other statement had a range either."""
    read_early: bool = False
    """Whether a read may come too early to learn of its checks, as in its own definition."""
    default: tuple[DType, Span] | None = None
    """The type of the `??` default that it is passed to a call with, and where that stands."""


@dataclass(frozen=True)
class Scope:
    unit: Unit
    sizes: Sizes
    names: ChainMap[str, Value] = field(default_factory=ChainMap)
    facts: tuple[Expr, ...] = ()
    """Conditions that hold wherever the current expression is evaluated."""
    steps: tuple[Step, ...] = ()
    recurrent: dict[str, Recurrent] = field(default_factory=dict)
    read: set[str] = field(default_factory=set)
    """The names that have been looked up, so that a scatter can refuse to come after a read."""
    indices: int = 0
    """How many are bound around the current expression."""

    def __contains__(self, name: object) -> bool:
        return name in self.names or name in self.recurrent

    def lookup(self, name: s.Name) -> Value:
        if name.text in self.names:
            self.read.add(name.text)
            return self.names[name.text]
        if name.text in dtypes.BY_NAME:
            return dtypes.BY_NAME[name.text]
        if name.text in builtins.CONSTANTS:
            constant = builtins.CONSTANTS[name.text]
            return None if constant is None else literal(constant)
        note = "an `if` that was not taken defines it, or an optional input that was not given"
        raise CompileError(f"`{name.text}` has no value here", name.span, note=note)

    @property
    def step_indices(self) -> dict[str, Var]:
        """The indices of the scans around this point, by name."""
        return {step.index.name: step.index for step in self.steps}

    def assign(self, name: str, value: Value) -> None:
        """Give `name` a value in the whole op, so that it outlives the scans around this point."""
        self.names.maps[-1][name] = value

    def with_names(self, names: Mapping[str, Value]) -> Scope:
        return replace(self, names=self.names.new_child(dict(names)))

    def assuming(self, conditions: Iterable[Expr]) -> Scope:
        return replace(self, facts=(*self.facts, *build.conjuncts(build.all_of(conditions))))

    def inside(self, count: int, span: Span) -> Scope:
        """This scope under `count` more indices."""
        if self.indices + count > MAX_INDICES:
            raise ShapeError(f"more than {MAX_INDICES} indices would be in use here", span)
        return replace(self, indices=self.indices + count)

    def values_in(self, root: s.Node) -> str | None:
        """A note that says what the sizes and attributes in `root` are."""
        shown = {}
        for node in s.walk(root):
            value = self.names.get(node.text) if isinstance(node, s.Name) else None
            if isinstance(value, Scalar | tuple) and all(
                v.static for v in as_vector(value, node.span)
            ):
                numbers = tuple(self.sizes.peek(v.expr) for v in as_vector(value, node.span))
                shown[node.span.text] = repr(numbers if isinstance(value, tuple) else numbers[0])
            elif isinstance(value, str | DType):
                shown[node.span.text] = f'"{value}"' if isinstance(value, str) else value.name
        return ", ".join(f"`{name}` is {text}" for name, text in shown.items()) or None

    def checked(self, value: Scalar) -> Expr:
        """A static `value` that the program's structure depends on. Its checks are made now."""
        for check, condition in value.checks.items():
            if self.sizes.holds(condition & ~build.in_range([check.index], [check.extent])):
                raise check.site.error(*(int(self.sizes.peek(e)) for e in check[:2]))
        return value.expr

    def size(self, value: Scalar, span: Span) -> Expr:
        """`value` as the size of an axis."""
        if not value.static:
            raise size_from_data(span)
        size = self.checked(integer(value, span, "a size"))
        if self.sizes.holds(size < 0):
            raise ShapeError(f"this size is negative: {self.sizes.peek(size)}", span)
        return self.sizes.extent(size)


def size_from_data(span: Span) -> CompileError:
    note = "shapes depend on sizes and attributes, never on data or indices"
    return CompileError("this size is not known before the op runs", span, note=note)


def integer(value: Scalar, span: Span, role: str) -> Scalar:
    """`value` as an `i64`. A `u64` that is too large raises, instead of turning negative."""
    return integers.position(require_integer(value, span, role), span)


def require_integer(value: Scalar, span: Span, role: str) -> Scalar:
    if value.dtype.is_float:
        error = CompileError if value.weak else ShapeError
        note = "cast it with `i64(…)`, or divide with `//`"
        if not value.weak:
            note = "cast it: pass an integer array, or write `i64(…)`"
        raise error(f"{role} must be an integer, but this is {value.settled}", span, note=note)
    return value
