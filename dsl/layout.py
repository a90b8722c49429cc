"""Decides which line ends finish a statement, and puts code that spans lines on one."""

import re

from einsmith.dsl.diagnostics import CompileError, Source, Span
from einsmith.dsl.habits import stray_characters
from einsmith.dsl.limits import MAX_NESTING, too_deep

_TOKEN = re.compile(r'"[^"\n]*"|#[^\n]*|\w+|\.\.|\n|\S')
_STRING_OR_GAP = re.compile(r'(?P<string>"[^"\n]*")|(?:\s|#.*)+')
_CLOSER = {"(": ")", "[": "]", "{": "}"}
_OPENER = {closer: opener for opener, closer in _CLOSER.items()}
_CONTINUES = {*"+-*/%<>=&|^?,", "..", "and", "or", "not"}


def one_line(code: str) -> str:
    """`code` without its comments and line breaks, for quoting it. Strings stay as they are."""

    def tidied(found: re.Match[str]) -> str:
        before, after = code[found.start() - 1 : found.start()], code[found.end() : found.end() + 1]
        return found["string"] or ("" if before in "([" or after in ")]" else " ")

    return _STRING_OR_GAP.sub(tidied, code)


def join_lines(source: Source) -> str:
    """Blank the comments, and the line ends inside a statement. Offsets stay as they were."""
    text = list(source.text)
    brackets: list[Span] = []
    line_ends: list[int] = []
    previous = ""
    for match in _TOKEN.finditer(source.text):
        token, span = match.group(), Span(source, *match.span())
        if token.startswith("#"):
            text[span.start : span.end] = " " * len(token)
            continue
        if token == "\n":
            line_ends.append(span.start)
            continue
        # Before the brackets are matched, as the `[` of a colour code is never closed.
        if not token[0].isalnum() and (error := stray_characters(span)):
            raise error
        enclosed = bool(brackets) and brackets[-1].text != "{"
        if enclosed or previous in _CONTINUES or token in ("else", "{"):
            for offset in line_ends:
                text[offset] = " "
        line_ends, previous = [], token
        if token in _CLOSER:
            brackets.append(span)
            if len(brackets) > MAX_NESTING:
                raise too_deep(span)
        elif token in _CLOSER.values():
            if not brackets:
                note = f"remove it, or add the `{_OPENER[token]}` that it is meant to close"
                raise CompileError(f"this `{token}` closes nothing", span, note=note)
            opener = brackets.pop()
            if _CLOSER[opener.text] != token:
                labels = [(opener, "opened here"), (span, f"expected `{_CLOSER[opener.text]}`")]
                raise CompileError(f"this `{opener.text}` is never closed", labels=labels)
    if brackets:
        raise CompileError(f"this `{brackets[-1].text}` is never closed", brackets[-1])
    return "".join(text) + "\n"
