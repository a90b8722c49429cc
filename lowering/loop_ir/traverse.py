"""Searches and rewrites the blocks of the loop IR."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace

from einsmith.frontend.ir import rewrite
from einsmith.frontend.ir.nodes import Expr
from einsmith.lowering.loop_ir.loops import (
    Assert,
    Block,
    Buffer,
    Collective,
    For,
    ForWhile,
    If,
    Load,
    Matrix,
    Statement,
    Store,
)


def statements(body: Iterable[Statement]) -> Iterator[Statement]:
    """The statements at every depth, each before those that it holds."""
    for statement in body:
        yield statement
        if isinstance(statement, For | ForWhile | If):
            yield from statements(statement.body)
        if isinstance(statement, If) and statement.otherwise:
            yield from statements(statement.otherwise)


def loads(*roots: Expr) -> list[Load]:
    return [e for e in rewrite.walk(*roots) if isinstance(e, Load)]


def asserts(body: Iterable[Statement]) -> bool:
    return any(isinstance(statement, Assert) for statement in statements(body))


def written(body: Iterable[Statement]) -> set[Buffer]:
    found = list(statements(body))
    stores = (
        s for s in found if isinstance(s, Store) or (isinstance(s, Matrix) and s.op == "store")
    )
    changed = (buffer for s in found if isinstance(s, Collective) for buffer in s.writes)
    return {*changed, *(s.buffer for s in stores if s.buffer)}


def buffers(body: Iterable[Statement]) -> list[Buffer]:
    """The buffers that `body` loads from or stores to."""
    found = list(statements(body))
    nodes = rewrite.walk(*(e for statement in found for e in statement.expressions))
    accesses = (x for x in (*nodes, *found) if isinstance(x, Load | Store | Matrix))
    return list(dict.fromkeys(x.buffer for x in accesses if x.buffer))


def map_blocks(statement: Statement, change: Callable[[Sequence[Statement]], Block]) -> Statement:
    """`statement`, with a `change` to each block that it holds directly."""
    match statement:
        case If(condition, body, otherwise):
            return If(condition, tuple(change(body)), tuple(change(otherwise)))
        case For() | ForWhile():
            return replace(statement, body=tuple(change(statement.body)))
    return statement


def in_innermost(statement: Statement, change: Callable[[For], For]) -> Statement:
    """`statement`, with a `change` to each of its loops that has no loop directly inside."""
    if not isinstance(statement, For):
        return statement
    if any(isinstance(inner, For) for inner in statement.body):
        return replace(statement, body=tuple(in_innermost(s, change) for s in statement.body))
    return change(statement)
