"""Runs Lark on `grammar.lark`, and explains what it refuses."""

from __future__ import annotations

import functools
import json
from collections.abc import Callable
from importlib import resources
from typing import Any

from einsmith.dsl import habits
from einsmith.dsl.diagnostics import CompileError, Source, Span
from einsmith.dsl.layout import join_lines

Keep = Callable[[tuple[str, ...], Callable[[], bytes]], bytes]

keep: Keep = lambda key, make: make()  # noqa: E731
"""Where Lark's tables, which take longer to make than a file does to parse, may be kept."""

_TERMINALS = {
    "_NL": "the end of the line",
    "$END": "the end of the file",
    "NAME": "a name",
    "STRING": "a string",
    "COMBINE": "`+=`",
}
_ALSO_NAMES = {"LET", "CONST", "SCAN", "STOP", "OP", "FN", "GRAD", "USE"}


def tree(source: Source) -> Any:
    import lark

    text = join_lines(source)
    try:
        return _parser().parse(text)
    except (lark.UnexpectedCharacters, lark.UnexpectedToken) as error:
        raise _syntax_error(source, text, error) from None


@functools.cache
def _parser() -> Any:
    import lark

    grammar = resources.files("einsmith.dsl").joinpath("grammar.lark").read_text("utf-8")

    def tables() -> bytes:
        """What `Lark.save` would pickle."""
        parser = lark.Lark(grammar, parser="lalr", propagate_positions=True)
        data, memo = parser.memo_serialize([lark.lexer.TerminalDef, lark.grammar.Rule])
        return json.dumps({"data": data, "memo": memo}).encode()

    def numbered(items: dict[str, Any]) -> dict[str | int, Any]:
        return {int(key) if key.isdecimal() else key: value for key, value in items.items()}

    return lark.Lark.load(
        json.loads(keep((lark.__version__, grammar), tables), object_hook=numbered)
    )


def _syntax_error(source: Source, joined: str, error: Any) -> CompileError:
    if hasattr(error, "token"):
        start, text = error.token.start_pos or 0, str(error.token)
        expected = error.accepts or error.expected
    else:
        start, text, expected = error.pos_in_stream or 0, error.char, set()
    found = f"`{text}`" if text.strip() else "end of line"
    if text.strip() and not text.isprintable():
        found = f"character U+{ord(text[0]):04X}"
    if "NUMBER" in expected:
        wanted = ["a value"]
    # At some tokens the parser has already ended every operation but `or`, the loosest.
    elif expected & {"PLUS", "OR"}:
        closers = expected & {"RPAR", "RSQB", "LBRACE", "COMMA", "_NL"}
        wanted = ["an operator", *sorted(map(_describe, closers))]
    else:
        keywords = _ALSO_NAMES if "NAME" in expected else set()
        wanted = sorted(map(_describe, expected - keywords))
    start = min(start, len(source.text))
    span = Span(source, start, start + len(text))
    label = f"expected {' or '.join(wanted)}" if wanted else ""
    return habits.explained(span, joined, f"unexpected {found}", label)


def _describe(terminal: str) -> str:
    return _TERMINALS.get(terminal) or f"`{_parser().get_terminal(terminal).pattern.value}`"
