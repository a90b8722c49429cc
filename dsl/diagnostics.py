"""Source locations, and the errors and warnings that users see."""

from __future__ import annotations

import difflib
import re
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

# A source may be generated, with a line or a name of any length. These are in characters.
_MAX_LINE_LENGTH = 150
_MAX_WORD_LENGTH = 200
_MAX_MESSAGE_LENGTH = 600
_MAX_LISTING_LENGTH = 4000
_MAX_NOTES = 7

_CONTROLS = {
    **{code: 0x2400 + code for code in range(0x20) if chr(code) not in "\t\n"},
    **dict.fromkeys((*range(0x7F, 0xA0), *range(0x2028, 0x202F), *range(0x2066, 0x206A)), 0xFFFD),
}
"""What a terminal would obey rather than show, and a picture for each: `␛` for an escape."""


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


class Diagnostic(Exception):
    """A message, with the places in the source that it marks and notes on what to do."""

    _prefix = ""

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
        # Without a place in a source, the text is often a list that is wanted in full.
        room = _MAX_MESSAGE_LENGTH if self._labels else _MAX_LISTING_LENGTH
        lines = [f"{self._prefix}{_shortened(str(self.args[0]), room)}"]
        gutter = " " * max((len(str(span.line)) for span, _ in self._labels), default=1)
        if self._labels:
            place = _elided(str(place_of(self)), _MAX_WORD_LENGTH)
            lines += [f"{gutter}--> {place}", f"{gutter} |"]
        shown = None
        for span, label in self._labels:
            before, marked, after = _excerpt(span)
            text = before + marked + after
            if shown != (span.source, span.line, text):
                shown = (span.source, span.line, text)
                lines.append(f"{span.line:>{len(gutter)}} | {text.expandtabs(4)}")
            start = _width(before)
            carets = "^" * max(1, _width(before + marked) - start)
            label = _shortened(label, _MAX_WORD_LENGTH)
            lines.append(f"{gutter} | {' ' * start}{carets} {label}".rstrip())
        notes = self._notes
        if len(notes) > _MAX_NOTES:
            kept = _MAX_NOTES // 2
            notes = [*notes[:kept], f"… {len(notes) - 2 * kept} more …", *notes[-kept:]]
        lines += [f"{gutter} = {_shortened(note, room)}" for note in notes]
        return printable("\n".join(lines))


class CompileWarning(Diagnostic, UserWarning):
    """The source compiles, but probably does not say what was meant."""

    __module__ = "einsmith"


class Error(Diagnostic):
    """The base of every error that einsmith reports."""

    __module__ = "einsmith"
    _prefix = "error: "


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


# These are functions, as a method of an error would be part of the public API.


def place_of(diagnostic: Diagnostic) -> Span | None:
    """The place that it is reported at."""
    return diagnostic._span or next((span for span, _ in diagnostic._labels), None)


def labels_of(diagnostic: Diagnostic) -> Sequence[Label]:
    return diagnostic._labels


def notes_of(diagnostic: Diagnostic) -> Sequence[str]:
    return diagnostic._notes


def add_note(error: Error, note: str) -> None:
    """Append a line of explanation to `error`."""
    error._notes.append(note)


def suggest(name: str, known: Iterable[str]) -> str | None:
    """A "did you mean" note for a misspelt name."""
    close = difflib.get_close_matches(name, sorted(known), n=1)
    return f"did you mean `{close[0]}`?" if close else None


def printable(text: str) -> str:
    """A user's text, safe to write to a terminal."""
    return text.translate(_CONTROLS)


def count(number: int, singular: str, plural: str = "") -> str:
    return f"{number} {singular if number == 1 else plural or singular + 's'}"


def _width(text: str) -> int:
    """The terminal columns that `text` takes."""
    return sum(
        0 if unicodedata.combining(c) else 2 if unicodedata.east_asian_width(c) in "WF" else 1
        for c in text.expandtabs(4)
    )


def _excerpt(span: Span) -> tuple[str, str, str]:
    """The first line of `span`, and what stands before and after it, clipped if that is long."""
    line, start = span.source.text.split("\n")[span.line - 1], span.column - 1
    end = start + span.end - span.start
    before, marked, after = line[:start], line[start:end], line[end:]
    if len(line) <= _MAX_LINE_LENGTH:
        return before, marked, after
    room = _MAX_LINE_LENGTH // 3
    before = before if len(before) <= room else "…" + before[1 - room :]
    after = after if len(after) <= room else after[: room - 1] + "…"
    return before, _elided(marked, room), after


def _elided(text: str, room: int) -> str:
    """`text`, without its middle if it is longer than `room`."""
    return text if len(text) <= room else f"{text[: room // 2]}…{text[1 - room // 2 :]}"


def _shortened(text: str, room: int) -> str:
    """Long quotations and words go first, so that the sentence around them survives."""
    text = re.sub(r"`[^`]*`|[^\s`]+", lambda found: _elided(found[0], _MAX_WORD_LENGTH), text)
    return _elided(text, room)
