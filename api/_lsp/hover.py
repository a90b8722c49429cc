"""Describes a symbol: a line of source such as `e: f32[*B, K]`, and some Markdown about it."""

from __future__ import annotations

import re

from einsmith._lsp.analysis import Analysis
from einsmith._lsp.built_ins import BUILT_INS
from einsmith._lsp.symbols import Symbol, names_at
from einsmith._lsp.trials import Shape
from einsmith.dsl import syntax as s
from einsmith.dsl.layout import one_line
from einsmith.frontend.sema import indices


def markdown(analysis: Analysis, symbol: Symbol) -> str:
    line, text = describe(analysis, symbol)
    return f"```ein\n{line}\n```\n\n{text}".rstrip()


def describe(analysis: Analysis, symbol: Symbol) -> tuple[str, str]:
    name, node, role = symbol.name, symbol.node, symbol.role
    kind = f"{'An' if role[0] in 'aeiou' else 'A'} {role}."
    match node:
        case None:
            return BUILT_INS[name]
        case s.Operator():
            return f"op {node.signature}", _escaped(node.doc)
        case s.Function():
            head = f"fn {name}({', '.join(parameter.text for parameter in node.parameters)})"
            return head if node.locals else f"{head} = {_one_line(node.result)}", _escaped(node.doc)
        case s.Use():
            ops = unit.operators if (unit := analysis.unit.imports.get(name)) else []
            return _one_line(node), ", ".join(f"`{op}`" for op in ops)
        case s.Binder():
            return _index(analysis, symbol, node), "A pack of indices." if node.pack else kind
        case s.Input() if role in ("size", "pack of sizes", "type variable"):
            return name, f"{kind[:-1]}, bound by `{_one_line(node)}`."
        case s.Input() if role == "input":
            return _one_line(node), "An optional input." if node.optional else kind
        case s.Attribute() | s.Const():
            return _one_line(node), kind
        case s.Keyword():
            return f"{name} = {_one_line(node.value)}", kind
    if type_ := _declared_type(symbol):
        return f"{name}: {_one_line(type_)}", kind
    if shape := _derived(analysis, symbol):
        assumed = f" Derived for this case: {', '.join(shape.assumed)}." if shape.assumed else ""
        return f"{name}: {shape}", kind + assumed
    return name, kind


def _declared_type(symbol: Symbol) -> s.Type | None:
    return symbol.node.type if isinstance(symbol.node, s.Input | s.Output | s.Let) else None


def _derived(analysis: Analysis, symbol: Symbol) -> Shape | None:
    if not isinstance(symbol.owner, s.Operator):
        return None
    return analysis.trials(symbol.owner).shape(symbol.name.removeprefix("d."), symbol.branches)


def _index(analysis: Analysis, symbol: Symbol, binder: s.Binder) -> str:
    """With its range, if that is written or is an axis that the index runs along."""
    index = "*" * binder.pack + binder.name
    if binder.start and binder.stop:
        return f"{index} in {_one_line(binder.start)}..{_one_line(binder.stop)}"
    if binder.stop:
        return f"{index} < {_one_line(binder.stop)}"
    assert symbol.owner
    names = names_at(analysis, binder.span.start)
    for read in indices.subscripted([symbol.owner]):
        subscripts = [indices.bare_index(item) for item in read.subscripts]
        if binder.name in subscripts and (tensor := names.get(read.base.span.text)):
            axes = _axes(analysis, tensor)
            if [axis[0] == "*" for axis in axes] == list(map(indices.is_pack, read.subscripts)):
                return f"{index} < {axes[subscripts.index(binder.name)].removeprefix('*')}"
    return index


def _axes(analysis: Analysis, tensor: Symbol) -> tuple[str, ...]:
    if type_ := _declared_type(tensor):
        return tuple("*" * axis.pack + _one_line(axis.size) for axis in type_.dimensions)
    shape = _derived(analysis, tensor)
    return shape.axes if shape else ()


def _one_line(node: s.Node) -> str:
    return one_line(node.span.text)


def _escaped(docstring: str) -> str:
    """Only its code is Markdown, so that `[N, *S]` or `a <b> c` shows as it was written.

    Code is in backticks, or is an indented paragraph. There Markdown would show an escape.
    """
    return re.sub(
        r"(`[^`\n]+`|(?:\A|\n\n)(?: {4}.*\n)* {4}.*)|[!-/:-@\[-`{-~]",
        lambda found: found[0] if found[1] or found[0] in ".,;:'\"/?" else f"\\{found[0]}",
        docstring,
    )
