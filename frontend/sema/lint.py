"""Warnings: what compiles, but is probably a mistake. They never change what a file means."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from einsmith.dsl import syntax as s
from einsmith.dsl.diagnostics import CompileWarning
from einsmith.frontend.ir import dtypes
from einsmith.frontend.sema import advice, indices
from einsmith.frontend.sema.builtins import RESERVED
from einsmith.frontend.sema.units import Unit


def lint(unit: Unit) -> Iterator[CompileWarning]:
    for definition in unit.callables.values():
        yield from lint_definition(unit, definition)


def lint_definition(unit: Unit, definition: s.Operator | s.Function) -> Iterator[CompileWarning]:
    if isinstance(definition, s.Function):
        yield from _hidden_by_a_built_in(definition)
        yield from _unused_values(definition)
        return
    yield from _variables_named_like_types(definition)
    gradient = unit.gradients.get(definition.name.text)
    yield from _unused_locals(definition, [*definition.body, *(gradient.body if gradient else ())])


def _hidden_by_a_built_in(function: s.Function) -> Iterator[CompileWarning]:
    if (name := function.name.text) in RESERVED:
        message = f"`{name}(…)` still means the built-in, which cannot be hidden"
        yield CompileWarning(message, function.name.span, note="give this `fn` another name")


def _variables_named_like_types(op: s.Operator) -> Iterator[CompileWarning]:
    """`x: float32[N]` makes a type variable, and so takes an array of any type."""
    known = {*dtypes.BY_NAME, *(attribute.name.text for attribute in op.attributes)}
    for element in (parameter.type.element for parameter in op.inputs):
        if element.text not in known and advice.looks_like_a_type(element.text):
            known.add(element.text)
            meant = advice.meant_type(element.text)
            fix = f"`{meant}` for that type" if meant else f"one of {' '.join(dtypes.BY_NAME)}"
            message = f"`{element.text}` is a type variable, so it accepts any element type"
            yield CompileWarning(message, element.span, note=f"write {fix}, or `T` for any")


def _unused_locals(op: s.Operator, body: Sequence[s.Node]) -> Iterator[CompileWarning]:
    nodes = [node for statement in body for node in s.walk(statement)]
    declared = [node.name for node in nodes if isinstance(node, s.Let | s.Const)]
    written = {*declared, *indices.assigned_names(body)}
    used = {output.name.text for output in op.outputs}
    for statement in nodes:
        match statement:
            case s.Assign() | s.Unpack() | s.SlicedCall() | s.Scatter():
                # A scan's state that only its own later steps read is unused too.
                targets = {name.text for name in indices.assigned_names([statement])}
                used |= _names(statement, written) - (targets if len(targets) == 1 else set())
            case s.If(part) | s.Scan(_, part):
                used |= _names(part, written)
            case s.Let() | s.Const() | s.Require() | s.Stop():
                used |= _names(statement, written)
    # A call's results must all be named, so it is enough that one of them is used.
    for call in (node for node in nodes if isinstance(node, s.Unpack | s.SlicedCall)):
        results = {name.text for name in indices.assigned_names([call])}
        used |= results if results & used else set()
    for name in sorted(written, key=lambda name: name.span.start):
        if name.text not in used and not name.text.startswith(("_", "d.")):
            used.add(name.text)
            yield _unused(name)


def _names(root: s.Node, written: set[s.Name]) -> set[str]:
    return {n.text for n in s.walk(root) if isinstance(n, s.Name) and n not in written}


def _unused_values(function: s.Function) -> Iterator[CompileWarning]:
    roots = [function.result, *function.locals]
    used = {name for root in roots for name in _names(root, set())}
    sign = function.result.span.text[0]
    for local in function.locals:
        if local.name in used or local.name.startswith("_"):
            continue
        note = None
        if local is function.locals[-1] and sign in "+-":
            note = f"the next line starts with `{sign}`, but is the whole value of the `fn`; to"
            note += f" continue this one, move the `{sign}` to its end"
        yield _unused(s.Name(local.name, span=local.span), note)


def _unused(name: s.Name, note: str | None = None) -> CompileWarning:
    note = note or f"use it or remove it; if it is meant to be unused, call it `_{name.text}`"
    return CompileWarning(f"the local `{name.text}` is never used", name.span, note=note)
