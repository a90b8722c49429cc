"""Which indices a reducer or a scatter binds, read off the syntax.

    y[i] = sum(a[i, k] * max(b[k, j]))   is   y[i] = sum[k](a[i, k] * max[j](b[k, j]))

A reducer binds the names in its body that are not bound outside it, and that stand outside any
inner reducer. The checker and elaboration share this rule, and its errors.
"""

from __future__ import annotations

from collections.abc import Container, Iterable, Iterator

from einsmith.dsl import syntax as s
from einsmith.dsl.diagnostics import CompileError
from einsmith.frontend.ir import dtypes
from einsmith.frontend.sema.builtins import VALUE_NAMES


def implicit_binders(roots: Iterable[s.Node], bound: Container[str]) -> list[s.Binder]:
    """The names in `roots`, outside any reducer, that are not yet bound."""
    roots = list(roots)
    starred = {
        node.operand.text
        for root in roots
        for node in s.walk(root)
        if isinstance(node, s.Star) and isinstance(node.operand, s.Name)
    }
    found: dict[str, s.Binder] = {}
    for name in (name for root in roots for name in _value_names(root)):
        if name.text not in bound and not _is_built_in(name.text, roots):
            found.setdefault(name.text, s.Binder(name.text, name.text in starred, span=name.span))
    return list(found.values())


def _is_built_in(name: str, roots: Iterable[s.Node]) -> bool:
    """A complex type's name is an index if it stands as a subscript, as in the first release."""
    if name in dtypes.COMPLEX:
        return all(bare_index(i) != name for read in subscripted(roots) for i in read.subscripts)
    return name in VALUE_NAMES


def _value_names(node: s.Node) -> Iterator[s.Name]:
    match node:
        case s.Name():
            yield node
        case s.Subscript(s.Name(), children):
            yield from (name for child in children for name in _value_names(child))
        case s.Call(_, arguments, keywords):
            yield from (name for child in (*arguments, *keywords) for name in _value_names(child))
        case s.Reducer():
            pass
        case _:
            yield from (name for child in node.children() for name in _value_names(child))


def bare_index(subscript: s.Node) -> str | None:
    """The index or pack that a subscript consists of, if that is all it is."""
    match subscript:
        case s.Name(name) | s.Star(s.Name(name)):
            return name
    return None


def as_subscript(binder: s.Binder | s.Slice) -> s.Node:
    if isinstance(binder, s.Slice):
        return binder
    name = s.Name(binder.name, span=binder.span)
    return s.Star(name, span=binder.span) if binder.pack else name


def as_read(target: s.Target) -> s.Subscript:
    return s.Subscript(target.name, tuple(map(as_subscript, target.subscripts)), span=target.span)


def slices_of(node: s.Node) -> list[s.Slice]:
    """The `:` and `...` of a read, which may have a default."""
    match node:
        case s.Subscript(s.Name(), items) | s.Fallback(s.Subscript(s.Name(), items)):
            return [item for item in items if isinstance(item, s.Slice)]
    return []


def is_pack(subscript: s.Node) -> bool:
    """Whether it may stand for any number of axes."""
    return isinstance(subscript, s.Star) or (isinstance(subscript, s.Slice) and subscript.remaining)


def subscripted(roots: Iterable[s.Node]) -> list[s.Subscript]:
    """Every `name[…]` in `roots`, nested reducers included."""
    nodes = (node for root in roots for node in s.walk(root))
    return [n for n in nodes if isinstance(n, s.Subscript) and isinstance(n.base, s.Name)]


def assigned_names(body: Iterable[s.Node]) -> Iterator[s.Name]:
    """The tensors that statements write, in any branch."""
    for node in (node for statement in body for node in s.walk(statement)):
        match node:
            case s.Assign(name) | s.Target(name) | s.Scatter(s.Subscript(s.Name() as name)):
                yield name
            case s.Unpack(names):
                yield from names


def no_range(binder: s.Binder) -> CompileError:
    star = "*" * binder.pack
    note = f"use it as a bare subscript, or give it one: `{star}{binder.name} < N`"
    return CompileError(f"the index `{binder.name}` has no range", binder.span, note=note)


def binds_nothing(node: s.Reducer) -> CompileError:
    note = "it binds the indices in its body that nothing outside it has bound"
    if node.rank and node.kind in ("max", "min"):
        note = f"for the {node.kind}imum of two values, write `{node.kind}imum(a, b)`"
    return CompileError(f"this `{node.kind}` binds no index", node.span, note=note)
