"""Source text to a syntax tree."""

from __future__ import annotations

import functools
import re
import unicodedata
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from einsmith.dsl import grammar
from einsmith.dsl import syntax as s
from einsmith.dsl.diagnostics import CompileError, Source, Span
from einsmith.dsl.layout import one_line
from einsmith.dsl.limits import MAX_CHARACTERS, MAX_NESTING, too_deep


def parse(source: Source) -> s.File:
    if len(source.text) > MAX_CHARACTERS:
        message = f"{source.name} has more than {MAX_CHARACTERS:,} characters"
        raise CompileError(message, note="split it, and join the parts with `use`")
    return s.File(source, _Builder(source).build(grammar.tree(source), 0))


def _present(items: Sequence[Any]) -> tuple[Any, ...]:
    """Without the placeholder that Lark leaves for an empty list."""
    return tuple(item for item in items if item is not None)


class _Builder:
    """A method for each rule of the grammar, called with the rule's span and children."""

    def __init__(self, source: Source) -> None:
        self.source = source
        self.parenthesised: set[s.Node] = set()
        self.last_slice = -1
        """Where the latest `:` or `...` starts, which tells a statement whether it has one."""

    def build(self, tree: Any, depth: int) -> Any:
        if isinstance(tree, str | None):
            return tree
        start, end = (0, 0) if tree.meta.empty else (tree.meta.start_pos, tree.meta.end_pos)
        rule: Callable[..., Any] = getattr(self, tree.data)
        span = Span(self.source, start, end)
        if depth > MAX_NESTING:
            raise too_deep(span, note="each operator in a row is a level; name a part of it")
        return rule(span, *[self.build(child, depth + 1) for child in tree.children])

    def _sequence(self, span: Span, *items: Any) -> tuple[Any, ...]:
        return _present(items)

    start = inputs = attributes = outputs = block = ranges = _sequence
    function_body = _sequence

    # Definitions

    def use(self, span: Span, path: str, name: s.Name) -> s.Use:
        return s.Use(name, path[1:-1], span=span)

    def function(self, span: Span, name: s.Name, *rest: Any) -> s.Function:
        *parameters, (*assignments, result) = rest
        doc = self._docstring(span)
        return s.Function(name, _present(parameters), tuple(assignments), result, doc, span=span)

    def operator(self, span: Span, name: s.Name, *parts: Any) -> s.Operator:
        inputs, attributes, outputs, body = parts
        header = one_line(self.source.text[name.span.start : outputs[-1].span.end])
        # A comma that ends the parameters goes, and several outputs get their closing parenthesis.
        signature = re.sub(r'("[^"]*")|[ ,]+(?=;|\) ?->)', r"\1", header)
        signature += ")" * header.rpartition("->")[2].lstrip().startswith("(")
        doc = self._docstring(span)
        return s.Operator(name, inputs, attributes, outputs, body, signature, doc, span=span)

    def _docstring(self, span: Span) -> str:
        """The lines that start with `##`, just above a definition."""
        text, doc = self.source.text, list[str]()
        end = text.rfind("\n", 0, span.start)
        while end > 0 and (line := text[text.rfind("\n", 0, end) + 1 : end]).lstrip().startswith(
            "##"
        ):
            doc.insert(0, line.strip().removeprefix("##").removeprefix(" "))
            end -= len(line) + 1
        return "\n".join(doc)

    def input(self, span: Span, name: s.Name, optional: str | None, type_: s.Type) -> s.Input:
        return s.Input(name, type_, optional is not None, span=span)

    def attribute(self, span: Span, name: s.Name, default: s.Node) -> s.Attribute:
        return s.Attribute(name, None, default, span=span)

    def typed_attribute(self, span: Span, *parts: Any) -> s.Attribute:
        return s.Attribute(*parts, span=span)

    def output(self, span: Span, name: s.Name, type_: s.Type | None) -> s.Output:
        return s.Output(name, type_, span=span)

    def type(self, span: Span, element: s.Name, *dimensions: s.Dimension | None) -> s.Type:
        return s.Type(element, _present(dimensions), span=span)

    def dimension(self, span: Span, size: s.Node, position: s.Node | None) -> s.Dimension:
        return s.Dimension(size, position=position, span=span)

    def pack_dimension(self, span: Span, star: s.Star) -> s.Dimension:
        return s.Dimension(star.operand, pack=True, span=span)

    def broadcast_dimension(self, span: Span, name: s.Name) -> s.Dimension:
        return s.Dimension(name, pack=True, broadcast=True, span=span)

    def gradient(self, span: Span, name: s.Name, body: tuple[s.Node, ...]) -> s.Gradient:
        return s.Gradient(name, body, span=span)

    # Statements

    def target(self, span: Span, name: s.Name, member: s.Name | None, items: Any) -> s.Node:
        if member:
            name = self.member(replace(name.span, end=member.span.end), name, member)
        return name if items is None else s.Subscript(name, items, span=span)

    def assign(self, span: Span, target: Any, value: s.Node) -> s.Assign | s.SlicedCall:
        if self.last_slice >= span.start and isinstance(value, s.Call):
            return s.SlicedCall((_target(target),), value, span=span)
        if isinstance(target, s.Name):
            return s.Assign(target, None, value, span=span)
        left = _target(target)
        for item in left.subscripts:
            if isinstance(item, s.Slice):
                raise s.misplaced(item)
        return s.Assign(left.name, tuple(left.binders), value, span=span)

    def unpack(self, span: Span, *parts: Any) -> s.Unpack | s.SlicedCall:
        *targets, value = parts
        if self.last_slice < span.start and all(isinstance(t, s.Name) for t in targets):
            return s.Unpack(tuple(targets), value, span=span)
        if not isinstance(value, s.Call):
            raise CompileError("only a call of an op can be unpacked", value.span)
        return s.SlicedCall(tuple(map(_target, targets)), value, span=span)

    def scatter(self, span: Span, target: s.Node, combine: str, *rest: Any) -> s.Scatter:
        value, ranges, guard = rest
        if not isinstance(target, s.Subscript):
            target = s.Subscript(target, (), span=target.span)
        kind = "sum" if combine == "+=" else combine[:-1]
        binders = tuple(map(_binder, ranges or ()))
        return s.Scatter(_no_ranges(target), kind, value, binders, guard, span=span)

    def let(self, span: Span, name: s.Name, type_: s.Type) -> s.Let:
        return s.Let(name, type_, span=span)

    def const(self, span: Span, name: s.Name, value: s.Node) -> s.Const:
        return s.Const(name, value, span=span)

    def conditional(self, span: Span, condition: s.Node, then: Any, otherwise: Any) -> s.If:
        rest = (otherwise,) if isinstance(otherwise, s.If) else otherwise or ()
        return s.If(condition, then, rest, span=span)

    def require(self, span: Span, condition: s.Node, message: str | None) -> s.Require:
        return s.Require(condition, message[1:-1] if message else None, span=span)

    def scan(self, span: Span, index: s.Name, stop: s.Node, reverse: Any, body: Any) -> s.Scan:
        return s.Scan(index, stop, reverse is not None, body, span=span)

    def stop(self, span: Span, condition: s.Node) -> s.Stop:
        return s.Stop(condition, span=span)

    # Expressions

    def name(self, span: Span, token: str) -> s.Name:
        return s.Name(unicodedata.normalize("NFC", str(token)), span=span)

    def member(self, span: Span, owner: s.Name, name: s.Name) -> s.Name:
        return s.Name(f"{owner.text}.{name.text}", span=span)

    def number(self, span: Span, token: str) -> s.Literal:
        hexadecimal = token[:2].lower() == "0x"
        if not hexadecimal and not token.replace("_", "").isdigit():
            return s.Literal(float(token), span=span)
        if len(token) > 40 or (value := int(token, 16 if hexadecimal else 10)) >= 2**64:
            raise CompileError("this integer does not fit in 64 bits", span)
        return s.Literal(value, span=span)

    def string(self, span: Span, token: str) -> s.Literal:
        return s.Literal(unicodedata.normalize("NFC", token[1:-1]), span=span)

    def group(self, span: Span, inner: s.Node) -> s.Node:
        self.parenthesised.add(inner)
        return inner

    def unary(self, span: Span, operator: str, operand: s.Node) -> s.Unary:
        return s.Unary(str(operator), operand, span=span)

    def binary(self, span: Span, left: s.Node, operator: str, right: s.Node) -> s.Binary:
        for side in (left, right) if operator == "**" else ():
            if isinstance(side, s.Fallback) and side not in self.parenthesised:
                raise CompileError("`??` beside `**` needs parentheses", side.span)
        return s.Binary(str(operator), left, right, span=span)

    def relation(self, span: Span, *tokens: str) -> str:
        return " ".join(tokens)

    def comparison(self, span: Span, *parts: Any) -> s.Node:
        links = [
            s.Binary(parts[i], parts[i - 1], parts[i + 1], span=span)
            for i in range(1, len(parts), 2)
        ]
        return functools.reduce(lambda a, b: s.Binary("and", a, b, span=span), links)

    def fallback(self, span: Span, read: s.Node, default: s.Node) -> s.Fallback:
        if not isinstance(read, s.Subscript):
            raise CompileError("the left side of `??` must be a read, as in `x[i - 1]`", read.span)
        return s.Fallback(read, default, span=span)

    def star(self, span: Span, _: str, operand: s.Node) -> s.Star:
        return s.Star(operand, span=span)

    def bounded_star(self, span: Span, star: s.Star, stop: s.Node) -> s.Binder:
        return replace(_binder(star), stop=stop)

    def interval(self, span: Span, head: s.Node, stop: s.Node) -> s.Binder:
        match head:
            case s.Binary("in", s.Name() as name, start):
                return s.Binder(name.text, False, start, stop, span=name.span)
        raise CompileError("bounds are written `p in lo..hi`", span)

    def slice(self, span: Span, token: str) -> s.Slice:
        self.last_slice = span.start
        return s.Slice(token == "...", span=span)

    def subscripts(self, span: Span, *items: s.Node | None) -> tuple[s.Node, ...]:
        for extra in [item for item in items if isinstance(item, s.Slice) and item.remaining][1:]:
            note = "the first takes all the remaining axes; write `:` for a single one"
            raise CompileError(
                "there can be only one `...` among subscripts", extra.span, note=note
            )
        return _present(items)

    def subscript(self, span: Span, base: s.Node, items: tuple[s.Node, ...]) -> s.Subscript:
        return s.Subscript(base, items, span=span)

    def keyword(self, span: Span, name: s.Name, value: s.Node) -> s.Keyword:
        return s.Keyword(name.text, value, span=name.span)

    local = keyword

    def call(self, span: Span, callee: s.Node, *parts: s.Node | None) -> s.Node:
        arguments = tuple(p for p in _present(parts) if not isinstance(p, s.Keyword))
        keywords = tuple(p for p in parts if isinstance(p, s.Keyword))
        match callee:
            case s.Name(kind) if kind in s.REDUCERS:
                binders = None
            case s.Subscript(s.Name(kind), items) if kind in s.REDUCERS:
                binders = tuple(map(_binder, items))
            case s.Name():
                return s.Call(callee, arguments, keywords, span=span)
            case _:
                raise CompileError(f"`{callee.span.text}` cannot be called", callee.span)
        takes_rank = kind in s.ORDER_STATISTICS
        if not 1 <= len(arguments) <= 1 + takes_rank or keywords:
            note = f"a reducer runs over indices, as in `{kind}(x[i, k])`"
            if keywords:
                note = f"indices choose the axes: `y[i] = {kind}(x[i, k])` reduces the second"
            elif kind in ("max", "min"):
                note = f"for the {kind}imum of two values, write `{kind}imum(a, b)`"
            message = f"`{kind}` takes one expression{', and perhaps a rank' * takes_rank}"
            raise CompileError(message, span, note=note)
        return s.Reducer(kind, binders, *arguments, span=span)

    def elements(self, span: Span, *elements: s.Node | None) -> s.Tuple:
        return s.Tuple(_present(elements), span=span)


def _target(node: Any) -> s.Target:
    if isinstance(node, s.Name):
        return s.Target(node, (s.Slice(True, span=node.span),), span=node.span)
    note = "`=` defines every element; to write to computed positions, scatter with `+=`"
    items = (item if isinstance(item, s.Slice) else _binder(item, note) for item in node.subscripts)
    target = s.Target(node.base, tuple(items), span=node.span)
    if ragged := next((binder for binder in target.binders if binder.start), None):
        raise CompileError("an axis starts at 0: write `i < N`", ragged.span)
    return target


def _binder(node: s.Node, note: str | None = None) -> s.Binder:
    match node:
        case s.Binder():
            return node
        case s.Name(name):
            return s.Binder(name, False, span=node.span)
        case s.Star(s.Name(name) as pack):
            return s.Binder(name, True, span=pack.span)
        case s.Binary("<", s.Name(name) as index, stop):
            return s.Binder(name, False, stop=stop, span=index.span)
    raise CompileError("expected an index: `i`, `*b` or `i < N`", node.span, note=note)


def _no_ranges(target: s.Subscript) -> s.Subscript:
    for item in target.subscripts:
        if isinstance(item, s.Binder) or (isinstance(item, s.Binary) and item.operator == "<"):
            note = "write it after the value: `h[i] += v for i < N`"
            raise CompileError("a scatter's subscript cannot carry a range", item.span, note=note)
    return target
