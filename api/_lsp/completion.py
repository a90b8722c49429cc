"""The names that may be written at a place in a file. The editor filters and ranks them."""

from __future__ import annotations

import re
from collections.abc import Iterator

from lsprotocol import types

from einsmith._lsp import hover, symbols
from einsmith._lsp.analysis import Analysis
from einsmith._lsp.built_ins import BUILT_INS
from einsmith._lsp.symbols import NAME, Symbol
from einsmith.dsl import syntax as s
from einsmith.frontend.ir import dtypes
from einsmith.frontend.sema.builtins import ATTRIBUTE_KINDS, CONSTANTS

Kind = types.CompletionItemKind

_KINDS = {
    **dict.fromkeys(("op", "function", "built-in"), Kind.Function),
    **dict.fromkeys(("size", "pack of sizes", "constant"), Kind.Constant),
    "attribute": Kind.Property,
    "type variable": Kind.TypeParameter,
    "module": Kind.Module,
}
_BUILT_IN_KINDS = {
    **dict.fromkeys(dtypes.BY_NAME, Kind.TypeParameter),
    **dict.fromkeys(CONSTANTS, Kind.Constant),
    "std": Kind.Module,
}
_DEFINITIONS = ("op", "fn", "grad", "use")
_STATEMENTS = ("let", "const", "if", "else", "require", "scan", "stop if")
_OPERATORS = ("and", "or", "not", "in", "for", "if", "reversed")
_TYPED = re.compile(rf"(?:(?P<owner>{NAME})\.)?(?P<word>{NAME})?$")


def completions(analysis: Analysis, offset: int) -> list[types.CompletionItem]:
    """In order of nearness: the callee's parameters, the op's names, the file's, the language's."""
    start = analysis.code.rfind("\n", 0, offset) + 1
    line = analysis.code[start:offset]
    in_comment = re.match(r'(?:[^"#]|"[^"]*")*#', analysis.source.text[start:offset])
    if in_comment or line.count('"') % 2:
        return []
    items: dict[str, types.CompletionItem] = {}
    for item in _candidates(analysis, offset, line):
        item.sort_text = f"{len(items):04}"
        items.setdefault(item.label, item)
    return list(items.values())


def _candidates(analysis: Analysis, offset: int, line: str) -> Iterator[types.CompletionItem]:
    typed = _TYPED.search(line, max(0, len(line) - 200))
    assert typed
    before, unit = line[: typed.start()].rstrip(), analysis.unit
    names = symbols.names_at(analysis, offset)
    if owner := typed["owner"]:
        yield from _members(analysis, owner, names)
        return
    if line.endswith("."):  # That of a number or a range, which must not open a list.
        return
    above = analysis.code[: offset - len(line)]
    in_body = above.count("{") + line.count("{") > above.count("}") + line.count("}")
    if not before and not in_body and not names:
        yield from _keywords(_DEFINITIONS)
        return
    if before.endswith(":") and not in_body:
        yield from _keywords(ATTRIBUTE_KINDS)
    if not before or before[-1] in "(,":
        for name, symbol in symbols.keywords_at(analysis, offset).items():
            if symbol.role == "attribute" or getattr(symbol.node, "optional", False):
                yield _item(analysis, symbol, f"{name} = ")
    yield from (_item(analysis, symbol) for symbol in names.values())
    if analysis.is_damaged(offset - 1):
        # What a statement binds is in no syntax tree until the statement parses.
        for word in re.findall(rf"(?<![\w.]){NAME}(?![\w.(])", before):
            if word not in BUILT_INS and word not in (*_DEFINITIONS, *_STATEMENTS, *_OPERATORS):
                yield types.CompletionItem(word, kind=Kind.Variable)
    for definition in (*unit.callables.values(), *unit.uses.values()):
        yield _item(analysis, symbols.definition_symbol(definition))
    yield from (_item(analysis, Symbol(name, "built-in")) for name in BUILT_INS)
    yield from _keywords(_STATEMENTS if not before or before[-1] in "{}" else _OPERATORS)


def _members(
    analysis: Analysis, owner: str, names: dict[str, Symbol]
) -> Iterator[types.CompletionItem]:
    if owner == "d":
        for name, symbol in names.items():
            if name.startswith("d."):
                yield _item(analysis, symbol, name.removeprefix("d."))
    elif unit := symbols.module(analysis, owner):
        for name in unit.callables:
            definition = unit.callables[name]
            is_public = isinstance(definition, s.Operator) and not name.startswith("_")
            if is_public or owner != "std":
                yield _item(analysis, symbols.definition_symbol(definition))


def _item(analysis: Analysis, symbol: Symbol, label: str | None = None) -> types.CompletionItem:
    line, text = hover.describe(analysis, symbol)
    kind = _BUILT_IN_KINDS.get(symbol.name) if symbol.role == "built-in" else None
    return types.CompletionItem(
        label or symbol.name,
        kind=kind or _KINDS.get(symbol.role, Kind.Variable),
        detail=line,
        documentation=types.MarkupContent(types.MarkupKind.Markdown, text),
    )


def _keywords(words: tuple[str, ...]) -> Iterator[types.CompletionItem]:
    return (types.CompletionItem(word, kind=Kind.Keyword) for word in words)
