"""Matches arguments against a signature, which binds its sizes and type variables.

    (x: T[*B, K], w: T[K, 2 * K]) with f32[5, 6, 3] and f32[3, 6]   ->   T = f32, B = (5, 6), K = 3

Attributes are bound first, as types may use them, and then the element types. Each shape is then
divided among the dimensions of its type, which binds the sizes that stand alone. A type with two
packs waits until another input has given the length of one. Expressions like `2 * K` bind nothing,
and are checked last.
"""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Mapping, Sequence
from dataclasses import replace

from einsmith.dsl import syntax as s
from einsmith.dsl.diagnostics import CompileError, ShapeError, Span, count
from einsmith.frontend.elaborate import tuples
from einsmith.frontend.elaborate.expressions import evaluate, scalar
from einsmith.frontend.elaborate.scope import Scope, integer
from einsmith.frontend.elaborate.sizes import Sizes
from einsmith.frontend.elaborate.values import (
    Scalar,
    TensorValue,
    Value,
    as_scalar,
    as_vector,
    depends_on_data,
    describe,
    weak,
)
from einsmith.frontend.ir import dtypes
from einsmith.frontend.ir.dtypes import BOOL, F64, I64, U64, DType
from einsmith.frontend.ir.nodes import ONE, Expr, Tensor
from einsmith.frontend.sema.units import Unit

_EXPECTED = {
    "int": "an integer or a tuple of integers",
    "ints": "a tuple of integers",
    "float": "a number",
    "number": "a number",
    "bool": "true or false",
    "str": "a string",
    "type": "a type",
}
_ALSO_TAKES = {
    "int": ("ints",),
    "ints": ("int",),
    "float": ("int",),
    "number": ("int", "float", "bool"),
    "tuple": ("ints",),
}


def default_of(attribute: s.Attribute, unit: Unit) -> Value:
    assert attribute.default
    return evaluate(attribute.default, Scope(unit, Sizes({})))


def attribute_kind(attribute: s.Attribute, unit: Unit) -> str | None:
    """One of the language's kinds, or None where the default is `none`, which allows any."""
    return attribute.kind.text if attribute.kind else _kind(default_of(attribute, unit))


def _kind(value: Value) -> str | None:
    match value:
        case Scalar(dtype=dtype):
            return "float" if dtype.is_float else "bool" if dtype is BOOL else "int"
        case tuple():
            return "ints" if all(item.dtype.is_integer for item in value) else "tuple"
        case str():
            return "str"
        case DType():
            return "type"
    return None


def _attribute(attribute: s.Attribute, given: Mapping[str, Value], unit: Unit) -> Value:
    name, span = attribute.name.text, attribute.name.span
    value = given[name] if name in given else default_of(attribute, unit)
    wanted, found = attribute_kind(attribute, unit), _kind(value)
    if depends_on_data(value):
        raise CompileError(f"the attribute `{name}` cannot depend on data", span)
    if any(
        isinstance(item, Scalar) and item.dtype.is_complex
        for item in (value if isinstance(value, tuple) else [value])
    ):
        note = "pass it as an input, or pass its two parts"
        raise CompileError(f"the attribute `{name}` cannot be complex", span, note=note)
    if value is None and attribute.default and default_of(attribute, unit) is None:
        return None
    if isinstance(value, Scalar):
        value = weak(value.to(F64)).after(value.checks) if wanted == "float" else _weakened(value)
    if wanted is None or found in (wanted, *_ALSO_TAKES.get(wanted, ())):
        return tuple(map(_weakened, value)) if isinstance(value, tuple) else value
    expected = _EXPECTED.get(wanted or "", "a tuple")
    shown = describe(given.get(name, value))
    raise ShapeError(f"the attribute `{name}` must be {expected}, not {shown}", span)


def _weakened(value: Scalar) -> Scalar:
    return weak(value.expr).after(value.checks_as(value.dtype))


def bind(unit: Unit, op: s.Operator, arguments: Mapping[str, Value], sizes: Sizes) -> Scope:
    """The scope in which the body of `op` starts."""
    names: ChainMap[str, Value] = ChainMap()
    scope = Scope(unit, sizes, names)
    for attribute in op.attributes:
        names[attribute.name.text] = _attribute(attribute, arguments, unit)
    given: dict[s.Input, TensorValue] = {}
    for parameter in op.inputs:
        value = names[parameter.name.text] = arguments.get(parameter.name.text)
        if isinstance(value, TensorValue):
            given[parameter] = value
        elif not parameter.optional:
            raise ShapeError(f"the input `{parameter.name.text}` is missing", parameter.name.span)
    _Matcher(scope, given).match()
    return scope


def declared(name: str, type_: s.Type, scope: Scope) -> TensorValue:
    """The tensor that the type of a local or an output describes."""
    dtype = dtypes.RESERVED.get(type_.element.text) or scope.lookup(type_.element)
    if not isinstance(dtype, DType):
        raise CompileError(f"`{type_.element.text}` is {describe(dtype)}, not a type", type_.span)
    shape: list[Expr] = []
    packs = []
    for dimension in type_.dimensions:
        value, span = evaluate(dimension.size, scope), dimension.size.span
        items = as_vector(value, span) if dimension.pack else (as_scalar(value, span),)
        shape += [scope.size(item, span) for item in items]
        packs += [len(items)] * dimension.pack
    return TensorValue(Tensor(name, dtype, tuple(shape)), dtype, tuple(shape), tuple(packs))


class _Matcher:
    def __init__(self, scope: Scope, given: dict[s.Input, TensorValue]) -> None:
        self.scope = scope
        self.sizes = scope.sizes
        self.given = given
        self.origins: dict[str, tuple[s.Input, Span]] = {}
        """Where each size and type variable was bound."""

    def match(self) -> None:
        # A number adopts the type of the tensors beside it, so those bind type variables first.
        for parameter in sorted(self.given, key=lambda p: self.given[p].weak):
            self._element_type(parameter)
        partitions: dict[s.Input, list[tuple[Expr, ...]]] = {}
        while waiting := [parameter for parameter in self.given if parameter not in partitions]:
            for parameter in waiting:
                if (partition := self._partition(parameter)) is not None:
                    partitions[parameter] = partition
                    self._bind_names(parameter, partition)
                    break
            else:
                message = "cannot tell where these packs divide"
                note = "mark an axis between them with `@`, or bind one in another input"
                raise CompileError(message, waiting[0].span, note=note)
        for parameter, partition in partitions.items():
            self._check_expressions(parameter, partition)
            self.scope.names[parameter.name.text] = self._view(parameter, partition)

    def _element_type(self, parameter: s.Input) -> None:
        element, value = parameter.type.element, self.given[parameter]
        wanted = dtypes.RESERVED.get(element.text) or self.scope.names.get(element.text)
        found = value.settled
        if wanted is None:
            # For a real argument `c64` is a type variable, as it was in the first release.
            named = dtypes.COMPLEX.get(element.text) if found.is_complex else None
            self.scope.names[element.text] = wanted = named or found
            if named is None:
                self.origins[element.text] = parameter, element.span
        if not isinstance(wanted, DType):
            raise CompileError(f"`{element.text}` is {describe(wanted)}, not a type", element.span)
        adopts = value.weak and (wanted.is_float or not found.is_float)
        adopts &= wanted.is_complex or not found.is_complex
        if adopts or (element.text == "i64" and found.is_integer):
            narrowed = parameter.name.span if (found, wanted) == (U64, I64) else value.narrowed
            self.given[parameter] = replace(value, dtype=wanted, weak=False, narrowed=narrowed)
        elif wanted is not found and element.text in self.origins:
            raise self._conflict(
                element.text, "different types", parameter, element.span, wanted, found
            )
        elif wanted is not found:
            message = f"`{parameter.name.text}` must be {wanted}, but it is {found}"
            raise ShapeError(message, element.span, note=f"cast it to {wanted}")

    def _partition(self, parameter: s.Input) -> list[tuple[Expr, ...]] | None:
        """The axes that each dimension of the type covers, if that can be told yet."""
        dimensions, shape = parameter.type.dimensions, self.given[parameter].shape
        lengths: list[int | None] = [None if d.pack else 1 for d in dimensions]
        if len(shape) < lengths.count(1):
            raise self._wrong_rank(parameter, lengths.count(1), None in lengths)
        # Dimensions with an `@` are pinned. Each run between them has a known number of axes.
        segments, start, first = [], 0, 0
        for n, dimension in enumerate(dimensions):
            if dimension.position:
                where = scalar(dimension.position, self.scope)
                axis = tuples.position(where, len(shape), dimension.position.span, self.scope)
                segments.append((range(first, n), axis - start))
                start, first = axis + 1, n + 1
        segments.append((range(first, len(dimensions)), len(shape) - start))
        for members, room in segments:
            packs = [n for n in members if dimensions[n].pack]
            for n in packs if len(packs) > 1 else ():
                lengths[n] = self._known_length(dimensions[n])
            unknown = [n for n in packs if lengths[n] is None]
            spare = room - sum(lengths[n] or 0 for n in members)
            if len(unknown) > 1:
                return None
            if spare < 0 or (spare and not unknown):
                if len(segments) == 1:
                    raise self._wrong_rank(parameter, len(shape) - spare, bool(unknown))
                message = f"the axes of `{parameter.name.text}` do not fit around the one at `@`"
                raise ShapeError(message, parameter.type.span, note=self._describe(parameter))
            for n in unknown:
                lengths[n] = spare
        axes = iter(shape)
        return [tuple(next(axes) for _ in range(length or 0)) for length in lengths]

    def _known_length(self, dimension: s.Dimension) -> int | None:
        names = (node.text for node in s.walk(dimension.size) if isinstance(node, s.Name))
        if dimension.broadcast or not all(name in self.scope for name in names):
            return None
        return len(as_vector(evaluate(dimension.size, self.scope), dimension.span))

    def _bind_names(self, parameter: s.Input, partition: Sequence[tuple[Expr, ...]]) -> None:
        for dimension, extents in zip(parameter.type.dimensions, partition):
            if not isinstance(dimension.size, s.Name):
                continue
            name = dimension.size.text
            if name not in self.scope:
                self.origins[name] = parameter, dimension.span
            elif dimension.broadcast and name in self.origins:
                extents = self._broadcast(parameter, dimension, name, extents)
            else:
                continue
            values = tuple(map(weak, extents))
            self.scope.names[name] = values if dimension.pack else values[0]

    def _broadcast(
        self, parameter: s.Input, dimension: s.Dimension, name: str, extents: tuple[Expr, ...]
    ) -> tuple[Expr, ...]:
        bound = self._expected(dimension)
        rank = max(len(bound), len(extents))
        pairs = list(zip(*((ONE,) * (rank - len(e)) + e for e in (bound, extents))))
        if not all(a is ONE or b is ONE or self.sizes.equal(a, b) for a, b in pairs):
            found = [self._show(e, dimension) for e in (bound, extents)]
            problem = "shapes that do not broadcast"
            raise self._conflict(name, problem, parameter, dimension.span, *found)
        return tuple(b if a is ONE else a for a, b in pairs)

    def _expected(self, dimension: s.Dimension) -> tuple[Expr, ...]:
        value = evaluate(dimension.size, self.scope)
        span = dimension.span
        items = as_vector(value, span) if dimension.pack else (as_scalar(value, span),)
        return tuple(self.scope.checked(integer(n, span, "a size")) for n in items)

    def _check_expressions(self, parameter: s.Input, partition: Sequence[tuple[Expr, ...]]) -> None:
        for dimension, extents in zip(parameter.type.dimensions, partition):
            expected = self._expected(dimension)
            if dimension.broadcast or self.sizes.equal_shapes(expected, extents):
                continue
            text = dimension.size.span.text
            wanted, found = self._show(expected, dimension), self._show(extents, dimension)
            if text in self.origins:
                raise self._conflict(
                    text, "different sizes", parameter, dimension.span, wanted, found
                )
            message = f"this axis of `{parameter.name.text}` must have size {wanted}, not {found}"
            raise ShapeError(message, dimension.span, note=self._describe(parameter))

    def _view(self, parameter: s.Input, partition: Sequence[tuple[Expr, ...]]) -> TensorValue:
        """The argument as the body sees it, broadcast and with its packs."""
        value = self.given[parameter]
        shape: list[Expr] = []
        follows: list[int | None] = []
        packs = []
        for dimension, extents in zip(parameter.type.dimensions, partition):
            seen = self._expected(dimension) if dimension.broadcast else extents
            shape += seen
            first = len(shape) - len(extents)
            follows += [None if n is ONE else first + k for k, n in enumerate(extents)]
            packs += [len(seen)] * dimension.pack
        if tuple(shape) != value.shape:
            inner = range(len(follows)) if value.axes is None else value.axes
            value = replace(value, axes=tuple(None if n is None else follows[n] for n in inner))
        return replace(value, shape=tuple(shape), packs=tuple(packs))

    # Messages

    def _show(self, extents: Sequence[Expr], dimension: s.Dimension) -> str:
        numbers = [self.sizes.peek(extent) for extent in extents]
        return str(numbers if dimension.pack else numbers[0])

    def _describe(self, *parameters: s.Input) -> str:
        return " and ".join(
            f"`{p.name.text}` is {self.given[p].describe(self.sizes)}"
            for p in dict.fromkeys(parameters)
        )

    def _conflict(
        self, name: str, what: str, parameter: s.Input, span: Span, first: object, second: object
    ) -> ShapeError:
        origin, origin_span = self.origins[name]
        message = f"`{name}` has two {what}"
        labels = [(origin_span, f"{first} here"), (span, f"{second} here")]
        return ShapeError(message, labels=labels, note=self._describe(origin, parameter))

    def _wrong_rank(self, parameter: s.Input, rank: int, at_least: bool) -> ShapeError:
        wanted = "at least " * at_least + count(rank, "axis", "axes")
        message = f"`{parameter.name.text}` must have {wanted}"
        return ShapeError(message, parameter.type.span, note=self._describe(parameter))
