"""Parses as much as it can of a file that is being typed.

The file is cut before each line that starts a definition. In a part that does not parse, the
statement at the error is overwritten with spaces, and the part is parsed again:

    op f(x: T[N]) -> y {              op f(x: T[N]) -> y {
        z[i] = 2 * x[i]        ->         z[i] = 2 * x[i]
        y[i] = sum(z[                 }

So every offset stays as it was. Only the first error of a part counts, as the rest may follow from
the repair.
"""

from __future__ import annotations

import re
from dataclasses import dataclass

from einsmith.dsl import syntax as s
from einsmith.dsl.diagnostics import CompileError, Source, labels_of
from einsmith.dsl.limits import MAX_CHARACTERS
from einsmith.dsl.parser import parse

_HEAD = re.compile(
    r'^(?:[ \t]*##.*\n)*[ \t]*(?:(?:op|fn|grad)[ \t]+(\w+)|use[ \t]*")', re.MULTILINE
)
_UNFINISHED = re.compile(r"(?:[-+*/%<>=&|^?,]|\b(?:and|or|not))$")
_MAX_REPAIRS = 12


@dataclass(frozen=True)
class Damage:
    """A part of the file that does not parse as it stands."""

    start: int
    end: int
    name: str | None
    """What it was to define."""
    error: CompileError


def recover(source: Source) -> tuple[list[s.Definition], list[Damage]]:
    try:
        return list(parse(source).definitions), []
    except CompileError as error:
        if len(source.text) > MAX_CHARACTERS:
            return [], [Damage(0, 0, None, error)]
        whole = Damage(0, 0, None, error)
    names = {0: None} | {head.start(): head[1] for head in _HEAD.finditer(source.text)}
    definitions: list[s.Definition] = []
    damages = []
    for (start, name), end in zip(names.items(), [*list(names)[1:], len(source.text)]):
        text: str | None = "\n".rjust(start)[:start] + source.text[start:end]
        for attempt in range(_MAX_REPAIRS):
            if text is None:
                break
            try:
                definitions += parse(Source(source.name, text)).definitions
                break
            except CompileError as error:
                if attempt == 0:
                    damages.append(Damage(start, end, name, error))
                text = _repaired(text, error)
    return definitions, damages or [whole]


def only_code(text: str) -> str:
    """`text` with spaces for its comments, and for what its strings hold."""

    def blank(found: re.Match[str]) -> str:
        return " " * len(found[0]) if found[0][0] == "#" else '"'.ljust(len(found[0]) - 1) + '"'

    return re.sub(r'"[^"\n]*"|#.*', blank, text)


def _repaired(text: str, error: CompileError) -> str | None:
    """None if the error is not in a body."""
    code = only_code(text)
    first, last = labels_of(error)[0][0], labels_of(error)[-1][0]
    at = first.start
    if first.text == "{" and "never closed" in error.args[0]:
        if first is last:
            return text + "\n}"
        at = last.start
    if not 0 <= code.find("{") < at:
        return None
    start, end = _statement(code, at)
    # After `z[i] = x[i] +` the error shows only in the next statement, which is not to blame.
    above = code[:start].rstrip()
    if _UNFINISHED.search(above[-5:]):
        start, end = _statement(code, len(above) - 1)
    elif not code[start:end].strip():
        start, end = at, at + 1
    # The head of a block that is broken gives way to another, so that the braces still pair.
    filler = "\nif 1" if code[end : end + 1] == "{" and end - start >= 5 else ""
    return text[:start] + filler.ljust(end - start) + text[end:]


def _statement(code: str, at: int) -> tuple[int, int]:
    """The text around `at`, up to a brace or the end of the line on each side."""
    ends = [end for stop in "{}\n" if (end := code.find(stop, at)) >= 0]
    return max(code.rfind(stop, 0, at) for stop in "{}\n") + 1, min(ends, default=len(code))
