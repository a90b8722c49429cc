"""Elaborates an op on made-up arguments, to learn what its source alone does not say.

Shapes are worked out by elaboration, which needs element types, ranks and attributes. A trial makes
those up, and gives each size and integer attribute a parameter of its own name. So the shapes come
out in the user's words:

    op f(x: T[*B, N]; k = 2) -> y { y[*b, i < N // k] = x[*b, i * k] }   ->   y: f32[*B, N // k]

One trial takes one side of each `if`, and may break a `require`. So there are several, which differ
from the first in one choice or in two.
"""

from __future__ import annotations

import contextlib
import itertools
from collections import ChainMap
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from einsmith.dsl import syntax as s
from einsmith.dsl.diagnostics import Error, count, place_of
from einsmith.frontend.elaborate import expressions, signature
from einsmith.frontend.elaborate.assertions import Assertions
from einsmith.frontend.elaborate.frame import Frame
from einsmith.frontend.elaborate.scope import Scope
from einsmith.frontend.elaborate.sizes import Sizes
from einsmith.frontend.elaborate.statements import outputs_of
from einsmith.frontend.elaborate.values import Scalar, TensorValue, Value, literal, weak
from einsmith.frontend.ir import dtypes, rewrite
from einsmith.frontend.ir.nodes import ZERO, Expr, Param
from einsmith.frontend.ir.printer import Printer
from einsmith.frontend.sema.units import Unit

_MAX_PAIRS = 24
"""How many trials differ from the first in two choices."""
_LIMIT = 2**31
_SIZES = "the sizes"
"""The choice of their values. It is no name, and so clashes with none."""
_SIZE_VALUES = (range(240, 0, -12), range(12, 252, 12), (12,), (2,), (3,))
"""They differ and have many divisors, or else they are all the same."""
_ATTRIBUTE_VALUES: dict[str | None, tuple[Any, ...]] = {
    "int": (2, 1, 0),
    "ints": ((1, 0), (2,), (2, 2), (0,)),
    "float": (0.5,),
    "number": (2, 0.5),
    "bool": (False, True),
    "type": (dtypes.F32, dtypes.I64),
    None: (0,),
}
_DEFAULT = object()

Branches = frozenset[tuple[s.If, bool]]
"""Some `if`s, each with whether its condition holds."""


@dataclass(frozen=True)
class Shape:
    """The type of a tensor in one trial."""

    element: str
    axes: tuple[str, ...]
    """In the words of the signature, with `*B` for a whole pack."""
    assumed: tuple[str, ...]
    """The choices of the trial, such as "`T` is f32"."""

    def __str__(self) -> str:
        return f"{self.element}[{', '.join(self.axes)}]"


@dataclass
class _Outcome:
    tensors: dict[str, TensorValue] = field(default_factory=dict)
    packs: dict[str, tuple[Expr, ...]] = field(default_factory=dict)
    assumed: dict[str, str] = field(default_factory=dict)
    branches: set[tuple[s.If, bool]] = field(default_factory=set)
    error: Exception | None = None

    @property
    def merit(self) -> tuple[bool, bool, int]:
        """An empty pack is worse than an error, as a shape then does not show where it stands."""
        return all(self.packs.values()), self.error is None, len(self.tensors)


class Trials:
    """The trials of one op. Each runs when it is first needed."""

    def __init__(self, unit: Unit, op: s.Operator) -> None:
        self._unit, self._op = unit, op
        self._outcomes: dict[int, _Outcome] = {}
        options = _options(unit, op)
        first = {name: values[0] for name, values in options.items()}
        others = [{name: value} for name, values in options.items() for value in values[1:]]
        pairs = (a | b for a, b in itertools.combinations(others, 2) if a.keys() != b.keys())
        changes = [{}, *others, *itertools.islice(pairs, _MAX_PAIRS)]
        self._singles = len(others)
        self._choices = [first | change for change in changes]

    def _all(self) -> Iterator[_Outcome]:
        for n, choices in enumerate(self._choices):
            if n not in self._outcomes:
                self._outcomes[n] = _run(self._unit, self._op, choices)
            yield self._outcomes[n]

    def shape(self, name: str, branches: Branches) -> Shape | None:
        """From the first trial that takes `branches` and succeeds, or else that gets furthest."""
        best = None
        for n, outcome in enumerate(self._all()):
            tensor = outcome.tensors.get(name) if branches <= outcome.branches else None
            # An axis that is empty for the made-up sizes has lost its formula.
            if tensor and not any(e is ZERO for e in tensor.shape):
                best = max(best or outcome, outcome, key=lambda outcome: outcome.merit)
            if best and (all(best.merit) or n >= self._singles):
                break
        if best is None:
            return None
        tensor = best.tensors[name]
        shown = {e.name for e in rewrite.walk(*tensor.shape) if isinstance(e, Param)}
        assumed = tuple(text for key, text in best.assumed.items() if key not in shown)
        return Shape(tensor.settled.name, tuple(_in_words(tensor.shape, best.packs)), assumed)

    def certain_error(self) -> Error | None:
        """An error in the op's own text that every trial meets word for word.

        No argument would then avoid it, except that one may satisfy a `require`.
        """
        outcomes = self._all()
        error = next(outcomes).error
        if not isinstance(error, Error) or not (span := place_of(error)):
            return None
        own = self._op.span
        required = [n.condition.span for n in s.walk(self._op) if isinstance(n, s.Require)]
        if span.source is not own.source or not own.start <= span.start < own.end:
            return None
        if span in required or any(str(other.error) != str(error) for other in outcomes):
            return None
        return error


def _options(unit: Unit, op: s.Operator) -> dict[str, Sequence[Any]]:
    """What a trial may choose for each name of the signature, with the likeliest first."""
    options: dict[str, Sequence[Any]] = {}
    nodes = list(s.walk(op))
    strings = [n.value for n in nodes if isinstance(n, s.Literal) and isinstance(n.value, str)]
    for attribute in op.attributes:
        try:
            kind = signature.attribute_kind(attribute, unit)
        except Error:
            kind = None
        values = (
            dict.fromkeys(strings or [""]) if kind == "str" else _ATTRIBUTE_VALUES.get(kind, ())
        )
        options[attribute.name.text] = [*([_DEFAULT] if attribute.default else []), *values] or [0]
    subscripts = (n.subscripts for n in nodes if isinstance(n, s.Subscript))
    bounds = (tuple(n.children()) for n in nodes if isinstance(n, s.Binder))
    roots = itertools.chain(*subscripts, *bounds)
    positions = {n.text for root in roots for n in s.walk(root) if isinstance(n, s.Name)}
    for parameter in op.inputs:
        if parameter.optional:
            options[parameter.name.text] = (True, False)
        if (element := parameter.type.element.text) not in dtypes.BY_NAME:
            users = {p.name.text for p in op.inputs if p.type.element.text == element}
            types = [dtypes.F32, dtypes.I64][:: -1 if users <= positions else 1]
            options.setdefault(element, [*types, dtypes.BOOL, dtypes.C64])
        for dimension in parameter.type.dimensions:
            if dimension.pack and isinstance(dimension.size, s.Name):
                options.setdefault(dimension.size.text, (2, 1, 3, 0))
    return {**options, _SIZES: _SIZE_VALUES}


def _run(unit: Unit, op: s.Operator, choices: Mapping[str, Any]) -> _Outcome:
    outcome, sizes, frame = _Outcome(), Sizes({}), None
    try:
        arguments = _arguments(op, choices, Scope(unit, sizes, ChainMap()), outcome)
        scope = signature.bind(unit, op, arguments, sizes)
        # An `@` may divide the axes otherwise than they were named.
        for name, pack in outcome.packs.items():
            bound = scope.names[name]
            if not isinstance(bound, tuple) or len(bound) != len(pack):
                return outcome
        frame = Frame(scope, [], [], Assertions())
        outputs_of(frame, op)
    # Elaboration assumes an op that has passed its checks, which one that is being typed has not.
    except Exception as error:
        outcome.error = error
    if frame:
        # If a scan was interrupted, its tensors have not reached their types.
        names = frame.scope.names.maps[-1].items()
        settled = ((name, v) for name, v in names if name not in frame.scope.recurrent)
        outcome.tensors = {name: v for name, v in settled if isinstance(v, TensorValue)}
        outcome.branches = set(_branches(unit, op, frame.scope))
    return outcome


def _branches(unit: Unit, op: s.Operator, scope: Scope) -> Iterator[tuple[s.If, bool]]:
    for definition in filter(None, (op, unit.gradients.get(op.name.text))):
        for node in (node for node in s.walk(definition) if isinstance(node, s.If)):
            # An `if` that the trial did not reach may name what it has not defined.
            with contextlib.suppress(Exception):
                yield node, expressions.decide(node.condition, scope)


def _arguments(
    op: s.Operator, choices: Mapping[str, Any], scope: Scope, outcome: _Outcome
) -> dict[str, Value]:
    names, assumed = scope.names, outcome.assumed
    attributes = {attribute.name.text: attribute for attribute in op.attributes}
    numbers = itertools.cycle(choices[_SIZES])

    def parameter(name: str, value: int) -> Scalar:
        # With these bounds, a size that happens to be 1 is not replaced by the constant.
        made = Param(name, dtypes.I64, value, (1 if value > 0 else -_LIMIT, _LIMIT))
        scope.sizes.values[made] = value
        return weak(made)

    positions = {}
    for type_ in (parameter.type for parameter in op.inputs):
        if (element := type_.element.text) in choices and element not in attributes:
            names[element] = choices[element]
            assumed[element] = f"`{element}` is {choices[element]}"
        before = 0
        for dimension in type_.dimensions:
            name = dimension.size.text if isinstance(dimension.size, s.Name) else None
            if name and name not in names and name not in attributes:
                if dimension.pack:
                    pack = [parameter(f"{name}[{n}]", next(numbers)) for n in range(choices[name])]
                    names[name], outcome.packs[name] = tuple(pack), tuple(n.expr for n in pack)
                    assumed[name] = f"`{name}` has {count(len(pack), 'axis', 'axes')}"
                else:
                    names[name] = parameter(name, next(numbers))
            # The default of `axis` in `*A, K @ axis, *B` may leave a pack empty, and so unseen.
            if isinstance(dimension.position, s.Name):
                positions[dimension.position.text] = before
            before += len(outcome.packs.get(name or "", ())) if dimension.pack else 1
    for name, attribute in attributes.items():
        choice = positions.get(name, choices[name])
        value = (
            signature.default_of(attribute, scope.unit) if choice is _DEFAULT else _value(choice)
        )
        if name not in positions:
            text = attribute.default.span.text if attribute.default else ""
            assumed[name] = f"`{name} = {text if choice is _DEFAULT else _source(choice)}`"
        if isinstance(value, Scalar) and value.dtype is dtypes.I64:
            value = parameter(name, int(scope.sizes.peek(value.expr)))
        names[name] = value
    arguments = {name: names[name] for name in attributes}
    for given in op.inputs:
        name = given.name.text
        if given.optional:
            assumed[name] = f"`{name}` is {'given' if choices[name] else 'absent'}"
        if not given.optional or choices[name]:
            arguments[name] = signature.declared(name, given.type, scope)
    return arguments


def _value(choice: Any) -> Value:
    if isinstance(choice, tuple):
        return tuple(map(literal, choice))
    return choice if isinstance(choice, str | dtypes.DType) else literal(choice)


def _source(choice: Any) -> str:
    return f'"{choice}"' if isinstance(choice, str) else str(choice).lower()


def _in_words(shape: Sequence[Expr], packs: Mapping[str, Sequence[Expr]]) -> Iterator[str]:
    """The axes `B[0], B[1]` are written `*B`, if that is the whole of `B`."""
    while shape:
        for name, pack in packs.items():
            if 0 < len(pack) <= len(shape) and all(a is b for a, b in zip(pack, shape)):
                yield f"*{name}"
                shape = shape[len(pack) :]
                break
        else:
            yield Printer().expression(shape[0])
            shape = shape[1:]
