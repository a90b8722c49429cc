"""A fault, which is where a NaN or an infinity is made, and the error that describes it."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

import numpy as np

from einsmith._debug.errors import NumericError
from einsmith._debug.names import is_generated, is_library, written_by_user
from einsmith._debug.recording import Recording
from einsmith.backends.reference import Grid
from einsmith.dsl.diagnostics import Error, Span, add_note
from einsmith.dsl.layout import one_line
from einsmith.frontend.ir import program as ir
from einsmith.frontend.ir import rewrite
from einsmith.frontend.ir.marks import Marked, calls_of, is_gradient
from einsmith.frontend.ir.nodes import Apply, Const, Expr, Read, Reducer
from einsmith.frontend.ir.semantics import Array

_SYMBOLS = {"add": "+", "sub": "-", "mul": "*", "mul_no_nan": "*", "div": "/", "pow": "**"}
_SYMBOLS |= {"mod": "%", "floordiv": "//"}
_MAX_QUOTE_LENGTH = 60

Kind = Literal["input", "made", "reordered"]
"""The last is an element that a kernel made so, though its expression gives a finite value."""


@dataclass(frozen=True)
class Path:
    """How a fault's value leaves the op."""

    result: str
    """Such as "the output `y`"."""
    nan_at: Marked | ir.Stage | None = None
    """What turns it into NaN on the way, if it is an infinity."""


@dataclass(frozen=True)
class Fault:
    key: tuple[float, ...]
    """Orders faults by when they happen."""
    kind: Kind
    stage: ir.Stage
    node: Expr
    mark: Marked | None
    """The innermost one around `node`."""
    around: Marked | None
    """What stands in for `mark`, such as the one that a reduction was moved out of."""
    point: Grid
    path: Path
    terms: tuple[Reducer, bool] | None
    """If `node` is the result of a reduction or a scatter: its reducer, and whether it is empty."""


def error(fault: Fault, run: Recording) -> Error:
    with np.errstate(all="ignore"):
        return _Wording(fault, run).error()


def _number(value: Array) -> str:
    """With the digits that tell it from its neighbours: `acos(1.0000001)` is NaN, not `acos(1)`."""
    if value.dtype.kind not in "iub" and value.itemsize == 2:
        value = value.astype(np.float32)
    text = str(value.reshape(())[()]).lower().strip("()").removesuffix(".0")
    return text.replace("nan", "NaN")


def _quoted(span: Span) -> str:
    text = one_line(span.text)
    return f"`{text if len(text) <= _MAX_QUOTE_LENGTH else text[: _MAX_QUOTE_LENGTH - 1] + '…'}`"


def _subject(place: Marked | ir.Stage) -> str:
    if isinstance(place, Marked):
        return "the derivative of " * place.is_derivative + _quoted(place.span)
    name = place.tensor.name.rstrip("'")
    return f"the gradient of `{name[2:]}`" if is_gradient(place) else f"`{name}`"


class _Wording:
    def __init__(self, fault: Fault, run: Recording) -> None:
        self._fault, self._run = fault, run

    def _value(self, e: Expr) -> str:
        return _number(self._run.value(e, self._fault.point))

    def _element(self, e: Read) -> str:
        name = e.tensor.name.rstrip("'")
        return f"{name}[{', '.join(map(self._value, e.args))}]" if e.args else name

    def error(self) -> Error:
        fault = self._fault
        place = fault.mark or fault.around or fault.stage
        value, subject = self._value(fault.node), _subject(place)
        if fault.kind == "input":
            assert isinstance(fault.node, Read)
            message = f"the input `{fault.node.tensor.name}` already holds {value}"
        elif isinstance(fault.node, Apply) and fault.node.op == "cast" and place is fault.stage:
            message = f"rounding {subject} to {fault.node.dtype} makes {value}"
        elif isinstance(fault.node, Apply) or fault.terms or fault.kind == "reordered":
            message = f"{subject} makes {value}"
        else:
            message = f"{subject} gives {value}"
        # A user's call of the standard library is the line that the user can change.
        shown, label = written_by_user(place.span), self._operation(value)
        labels, notes = [(shown, label)], [*self._circumstances()]
        if shown is not place.span:
            notes.append(f"in the library, that is {_quoted(place.span)} at {place.span}")
        if turn := fault.path.nan_at:
            there = written_by_user(turn.span)
            if there.source is shown.source and there is turn.span:
                in_derivative = (
                    is_gradient(turn) if isinstance(turn, ir.Stage) else turn.is_derivative
                )
                labels.append(
                    (there, "it becomes NaN " + ("here", "in this derivative")[in_derivative])
                )
            else:
                notes.append(f"it becomes NaN in {_subject(turn)} at {turn.span}")
        calls = [call for call in calls_of(place.span) if not is_library(call) and call != shown]
        notes += (f"in the call {_quoted(call)} at {call}" for call in calls)
        result = NumericError(f"{message}, which reaches {fault.path.result}", shown, labels=labels)
        for note in notes:
            add_note(result, note)
        return result

    def _operation(self, value: str) -> str:
        """What the node computes, in numbers."""
        e = self._fault.node
        if terms := self._fault.terms:
            reducer, is_empty = terms
            which = "no terms" if is_empty else "finite terms"
            return f"the {reducer.name} of {which} is {value}"
        match e:
            case Read():
                return f"{self._element(e)} is {value}"
            case Apply("cast" | "bitcast", (operand,)):
                return f"{self._value(operand)} is {value} as {e.dtype}"
            case Apply(op, args) if op in _SYMBOLS:
                sides = (f"({x})" if x[0] == "-" or "j" in x else x for x in map(self._value, args))
                return f"{f' {_SYMBOLS[op]} '.join(sides)} is {value}"
            case Apply(op, args):
                return f"{op}({', '.join(map(self._value, args))}) is {value}"
            case Const():
                return f"it has the constant {value}"
        return f"it is {value}"

    def _circumstances(self) -> Iterator[str]:
        fault, mark = self._fault, self._fault.mark
        if fault.kind == "reordered":
            assert isinstance(fault.stage, ir.Define)
            yield f"evaluated as it is written, it is {self._value(fault.stage.value)}"
            yield "a kernel may reorder a sum or hoist a reciprocal, and so overflow"
            return
        if fault.kind == "input":
            return
        if mark:
            indices = list(zip(mark.names, mark.indices))
        else:
            # The names of the reader's indices are those of the source, unlike a gradient's own.
            own = (axis for axis in fault.point.indices if not is_gradient(fault.stage))
            indices = [
                (axis.name, axis) for axis in own if not is_generated(axis, fault.stage.span)
            ]
        if indices:
            yield "at " + ", ".join(f"{name} = {self._value(index)}" for name, index in indices)
        elif isinstance(fault.stage, ir.Define) and fault.stage.axes and not mark:
            yield f"at [{', '.join(self._value(axis.value) for axis in fault.stage.axes)}]"
        elif isinstance(fault.node, Read) and fault.node.args:
            yield f"at {self._element(fault.node)}"
        if mark and (operands := dict.fromkeys(self._operands(mark))):
            yield ", ".join(operands)

    def _operands(self, mark: Marked) -> Iterator[str]:
        """The values of the outermost parts of `mark` that the source names."""
        taken = {mark.value}

        def is_inside(e: Expr) -> bool:
            same = isinstance(e, Marked) and (e.span, e.is_derivative) == (mark.span, True)
            return same or (isinstance(e, Apply) and not isinstance(e, Marked))

        nodes = list(rewrite.walk(mark.value, enter=is_inside))
        for e in (e for e in reversed(nodes) if e in taken and is_inside(e)):
            if isinstance(e, Apply) and e.op == "select":
                taken.add(e.args[1 if self._run.value(e.args[0], self._fault.point) else 2])
            else:
                taken.update(e.args[:1] if isinstance(e, Marked) else e.args)
        for e in (e for e in nodes if e in taken and not is_inside(e)):
            if isinstance(e, Marked) and not e.is_derivative:
                yield f"{_quoted(e.span)} is {self._value(e)}"
            elif mark.is_derivative and (
                isinstance(e, Marked) or (isinstance(e, Read) and e.tensor.name.startswith("d_"))
            ):
                yield f"its cotangent is {self._value(e)}"
            elif isinstance(e, Read) and not e.tensor.name.endswith("'"):
                yield f"`{self._element(e)}` is {self._value(e)}"
