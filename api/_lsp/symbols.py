"""What the names at a place in a file stand for.

A name is found in the text and not in the syntax tree, as the line under the cursor is the one that
is least likely to parse. The tree says only what is in scope there.
"""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass, replace

from einsmith._definition.units import standard_unit
from einsmith._lsp.analysis import Analysis
from einsmith._lsp.trials import Branches
from einsmith.dsl import syntax as s
from einsmith.dsl.diagnostics import Span
from einsmith.frontend.ir import dtypes
from einsmith.frontend.sema import indices
from einsmith.frontend.sema.builtins import FUNCTION_NAMES, RESERVED, VALUE_NAMES
from einsmith.frontend.sema.units import Unit

NAME = r"[^\W\d][\w\u0300-\u036f]*"
_QUALIFIED = re.compile(rf"(?<!\w)(?P<first>{NAME})(?:\.{NAME})?")
_CALLED = re.compile(r"[ \t]*\(")
_REDUCING = re.compile(r"(?:\[(?:[^\[\]]|\[[^\[\]]*\])*\])?[ \t]*\(")


@dataclass(frozen=True)
class Symbol:
    name: str
    role: str
    """Such as "input", "size", "index", "op" or "built-in"."""
    span: Span | None = None
    """Where it is defined."""
    node: s.Node | None = None
    """What defines it."""
    owner: s.Node | None = None
    """The op that it belongs to, or for an index the statement or reducer that binds it."""
    branches: Branches = frozenset()
    """Those around the place that it is seen from, as each may have a local of this name."""


def word_at(analysis: Analysis, offset: int) -> Span | None:
    """On the `std` of `std.sum` that is `std`, and on its `sum` the whole."""
    code = analysis.code
    for found in _QUALIFIED.finditer(code, code.rfind("\n", 0, offset) + 1):
        if found.start() > offset:
            break
        if offset <= found.end():
            on_owner = offset < found.end("first") and found["first"] != "d"
            return Span(analysis.source, *found.span("first" if on_owner else 0))
    return None


def symbol_of(analysis: Analysis, word: Span) -> Symbol | None:
    code, name = analysis.code, unicodedata.normalize("NFC", word.text)
    for definition in analysis.definitions:
        if definition.name.span.start == word.start and not isinstance(definition, s.Gradient):
            return definition_symbol(definition)
    if re.compile(r"[ \t]*=(?!=)").match(code, word.end):
        if keyword := keywords_at(analysis, word.start).get(name):
            return keyword
    own = names_at(analysis, word.start).get(name)
    called = (_REDUCING if name in s.REDUCERS else _CALLED).match(code, word.end)
    if own and (not called or own.role in ("type variable", "attribute", "constant")):
        return own
    if found := _callable(analysis, name, word.start):
        return found
    if name in analysis.unit.uses:
        return definition_symbol(analysis.unit.uses[name])
    return Symbol(name, "built-in") if name in VALUE_NAMES or name == "std" else own


def definition_symbol(definition: s.Operator | s.Function | s.Use) -> Symbol:
    role = {s.Operator: "op", s.Function: "function", s.Use: "module"}[type(definition)]
    return Symbol(definition.name.text, role, definition.name.span, definition)


def module(analysis: Analysis, name: str) -> Unit | None:
    return standard_unit() if name == "std" else analysis.unit.imports.get(name)


def _callable(analysis: Analysis, name: str, start: int) -> Symbol | None:
    owner, _, last = name.rpartition(".")
    unit = module(analysis, owner) if owner else analysis.unit
    # An op hides a built-in only as a whole right side, or as an argument of another op.
    is_whole = bool(
        re.search(r"(?:[^\]\s]\s*=|\bgrad)\s*$", analysis.code[max(0, start - 80) : start])
    )
    if name in s.REDUCERS or name in RESERVED or analysis.unit.is_builtin(name, is_whole):
        return Symbol(name, "built-in")
    if unit and last in unit.callables:
        return definition_symbol(unit.callables[last])
    return Symbol(name, "built-in") if name in FUNCTION_NAMES else None


def keywords_at(analysis: Analysis, offset: int) -> dict[str, Symbol]:
    """The parameters of the op or function whose parentheses are open at `offset`."""
    code, depth = analysis.code, 0
    while offset > 0 and depth >= 0 and code[offset - 1] not in "{}":
        offset -= 1
        depth += (code[offset] in ")]") - (code[offset] in "([")
    word = word_at(analysis, offset) if depth < 0 and code[offset] == "(" else None
    callee = word and _callable(analysis, word.text, word.start)
    if not (word and callee and callee.node) or (callee.span and callee.span.start == word.start):
        return {}
    wanted = ("input", "attribute", "parameter")
    return {found.name: found for found in _declared(callee.node) if found.role in wanted}


def names_at(analysis: Analysis, offset: int) -> dict[str, Symbol]:
    """The names of the definition around `offset`, and the indices that are bound there."""
    around = [d for d in analysis.definitions if d.span.start <= offset <= d.span.end]
    names: dict[str, Symbol] = {}
    for definition in around[-1:]:
        branches = _branches(definition, offset)
        others = {(node, not holds) for node, holds in branches}
        for symbol in _of_definition(analysis.unit, definition):
            assert symbol.span
            if not others or others.isdisjoint(_branches(definition, symbol.span.start)):
                names.setdefault(symbol.name, replace(symbol, branches=branches))
        for node in s.walk(definition):
            if node.span.start <= offset <= node.span.end:
                for binder in _binders(node, names):
                    names.setdefault(
                        binder.name, Symbol(binder.name, "index", binder.span, binder, node)
                    )
    return names


def _branches(definition: s.Definition, offset: int) -> Branches:
    """Those that lead to `offset`."""
    return frozenset(
        (node, holds)
        for node in s.walk(definition)
        if isinstance(node, s.If)
        for holds, body in ((True, node.then), (False, node.otherwise))
        if body and body[0].span.start <= offset <= body[-1].span.end
    )


def _of_definition(unit: Unit, definition: s.Definition) -> Iterator[Symbol]:
    if not isinstance(definition, s.Gradient):
        yield from _declared(definition)
    elif isinstance(op := unit.callables.get(definition.name.text), s.Operator):
        yield from _declared(op)
        tensors: list[s.Input | s.Output] = [*op.inputs, *op.outputs]
        for tensor in tensors:
            role = "gradient" if isinstance(tensor, s.Input) else "cotangent"
            yield Symbol(f"d.{tensor.name.text}", role, tensor.name.span, tensor, op)
        yield from _locals(definition.body, op)


def _declared(definition: s.Node) -> Iterator[Symbol]:
    def symbol(name: s.Name, role: str, node: s.Node) -> Symbol:
        return Symbol(name.text, role, name.span, node, definition)

    if isinstance(definition, s.Function):
        yield from (symbol(name, "parameter", name) for name in definition.parameters)
        yield from (Symbol(v.name, "value", v.span, v, definition) for v in definition.locals)
    if not isinstance(definition, s.Operator):
        return
    yield from (symbol(given.name, "input", given) for given in definition.inputs)
    yield from (symbol(given.name, "attribute", given) for given in definition.attributes)
    yield from (symbol(output.name, "output", output) for output in definition.outputs)
    for given in definition.inputs:
        if given.type.element.text not in dtypes.BY_NAME:
            yield symbol(given.type.element, "type variable", given)
        for dimension in given.type.dimensions:
            if isinstance(dimension.size, s.Name):
                yield symbol(dimension.size, "pack of sizes" if dimension.pack else "size", given)
    yield from _locals(definition.body, definition)


def _locals(body: tuple[s.Node, ...], op: s.Operator) -> Iterator[Symbol]:
    for node in (node for statement in body for node in s.walk(statement)):
        if isinstance(node, s.Let | s.Const):
            role = "local" if isinstance(node, s.Let) else "constant"
            yield Symbol(node.name.text, role, node.name.span, node, op)
    yield from (Symbol(n.text, "local", n.span, n, op) for n in indices.assigned_names(body))


def _binders(node: s.Node, bound: dict[str, Symbol]) -> list[s.Binder]:
    match node:
        case s.Scan(index, stop):
            return [s.Binder(index.text, False, stop=stop, span=index.span)]
        case s.Reducer(_, None, body):
            return indices.implicit_binders([body], bound)
        case s.Assign() | s.Reducer() | s.SlicedCall():
            return list(node.binders or ())
        case s.Scatter(target, _, value, binders):
            return [*binders, *indices.implicit_binders([target, value], bound)]
    return []
