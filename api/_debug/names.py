"""Tells what a user wrote from what the library or the compiler has added to it."""

from __future__ import annotations

import functools
import re

from einsmith.dsl.diagnostics import Span
from einsmith.dsl.layout import join_lines, one_line
from einsmith.frontend.ir import program as ir
from einsmith.frontend.ir.marks import calls_of
from einsmith.frontend.ir.nodes import Apply, Read, Tensor, Var

_joined = functools.lru_cache(maxsize=8)(join_lines)


def statement_at(span: Span) -> str:
    """The text of the statement around `span`, on one line however many it takes in the source."""
    text = _joined(span.source)
    return one_line(text[text.rfind("\n", 0, span.start) + 1 : text.index("\n", span.start)])


def is_library(span: Span) -> bool:
    return span.source.name.startswith("std/")


def written_by_user(span: Span) -> Span:
    """`span`, or if it is in the standard library, the user's call that leads there, if any."""
    return next((place for place in (span, *calls_of(span)) if not is_library(place)), span)


def is_generated(axis: Var, span: Span) -> bool:
    """Whether the compiler has named an index that is seen at `span`. A user may write `i1` too."""
    statements = " ".join(map(statement_at, (span, *calls_of(span))))
    return bool(re.fullmatch(r"i\d+", axis.name)) and axis.name not in re.findall(
        r"\w+", statements
    )


def user_name(tensor: Tensor) -> str:
    """Its name without what passes add, as in `y'` and `y.partial`."""
    match = re.match(r"(d\.)?[^'.]*", tensor.name)
    assert match
    return match[0]


def copied(stage: ir.Stage) -> Tensor | None:
    """The tensor that `stage` does no more than copy or convert, if any."""
    if not isinstance(stage, ir.Define):
        return None
    value = stage.value
    while isinstance(value, Apply) and value.op in ("cast", "stop_gradient"):
        value = value.args[0]
    same = isinstance(value, Read) and value.args == tuple(axis.value for axis in stage.axes)
    return value.tensor if same and isinstance(value, Read) else None
