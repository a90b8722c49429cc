"""Source locations, and the errors that users see."""

from __future__ import annotations

import difflib
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field


@dataclass(frozen=True, eq=False)
class Source:
    name: str
    text: str = field(repr=False)


@dataclass(frozen=True)
class Span:
    """The characters `start` to `end` of a source."""

    source: Source
    start: int
    end: int

    @property
    def text(self) -> str:
        return self.source.text[self.start : self.end]

    @property
    def line(self) -> int:
        return self.source.text.count("\n", 0, self.start) + 1

    @property
    def column(self) -> int:
        return self.start - self.source.text.rfind("\n", 0, self.start)

    def __str__(self) -> str:
        return f"{self.source.name}:{self.line}:{self.column}"


Label = tuple[Span, str]


class Error(Exception):
    """The base of every error that einsmith reports."""

    __module__ = "einsmith"

    def __init__(
        self,
        message: str,
        span: Span | None = None,
        *,
        labels: Sequence[Label] = (),
        note: str | None = None,
    ) -> None:
        super().__init__(message)
        self._span = span
        self._labels = list(labels) or ([(span, "")] if span else [])
        self._notes = [note] if note else []

    def __str__(self) -> str:
        lines = [f"error: {self.args[0]}"]
        gutter = " " * max((len(str(span.line)) for span, _ in self._labels), default=1)
        if self._labels:
            lines += [f"{gutter}--> {self._span or self._labels[0][0]}", f"{gutter} |"]
        shown = None
        for span, label in self._labels:
            text = span.source.text.split("\n")[span.line - 1]
            if shown != (span.source, span.line):
                shown = (span.source, span.line)
                lines.append(f"{span.line:>{len(gutter)}} | {text.expandtabs(4)}")
            start = _width(text[: span.column - 1])
            end = _width(text[: span.column - 1 + span.end - span.start])
            lines.append(f"{gutter} | {' ' * start}{'^' * max(1, end - start)} {label}".rstrip())
        lines += [f"{gutter} = {note}" for note in self._notes]
        return "\n".join(lines)


class CompileError(Error):
    """The source is wrong."""

    __module__ = "einsmith"


class ShapeError(Error, ValueError):
    """The arguments do not fit the op."""

    __module__ = "einsmith"


class TooLargeError(ShapeError, MemoryError):
    """No machine could hold a tensor."""


class BoundsError(Error, IndexError):
    """A subscript was out of range while the op ran."""

    __module__ = "einsmith"


class BackendError(Error):
    """The chosen backend cannot run the op."""

    __module__ = "einsmith"


def add_note(error: Error, note: str) -> None:
    """Append a line of explanation to `error`."""
    error._notes.append(note)


def suggest(name: str, known: Iterable[str]) -> str | None:
    """A "did you mean" note for a misspelt name."""
    close = difflib.get_close_matches(name, sorted(known), n=1)
    return f"did you mean `{close[0]}`?" if close else None


def count(number: int, singular: str, plural: str = "") -> str:
    return f"{number} {singular if number == 1 else plural or singular + 's'}"


def _width(text: str) -> int:
    """The terminal columns that `text` takes."""
    return sum(
        0 if unicodedata.combining(c) else 2 if unicodedata.east_asian_width(c) in "WF" else 1
        for c in text.expandtabs(4)
    )
