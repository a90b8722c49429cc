"""Advice for syntax errors that come from the habits of other languages, or from pasting.

The parser knows only which token it did not expect, and that is often not the mistake: in
`return y` it is the `y`, as `return` is a good name for a tensor. So each habit is a pattern for
the whole statement. Nothing here runs on a file that parses, so no habit reserves a word.
"""

from __future__ import annotations

import re
import unicodedata
from typing import NamedTuple

from einsmith.dsl.diagnostics import CompileError, Span, add_note


class _Habit(NamedTuple):
    pattern: str
    """Searched for in the statement, in which `‸` stands before the unexpected token."""
    note: str
    """The fix. It may quote the pattern's named groups, as `{name}`."""
    message: str | None = None
    """What is wrong with the group `at`, if that and not the unexpected token is the mistake."""


_START = r"(?:^|[{}])\s*"
_SIGNATURE = r"\bop\s+\w+\s*\("
_ATTRIBUTE = r"(?P<name>\w+)\s*(?:‸=|:\s*(?:int|ints|float|number|bool|str|type)\s*‸[,)=;])"
_LOOP_FIX = (
    "an index on the left side covers its whole axis, as in `y[i] = 2 * x[i]`, and `sum(x[i])` adds"
    " along one; if a step reads an earlier one, write"
    " `scan t < N {{ y[t] = x[t] + (y[t - 1] ?? 0) }}`"
)
_CHOICE_FIX = "to choose between values, write `where(condition, a, b)`"

_HABITS = (
    # Statements
    _Habit(
        r"(?:^|[{}=])\s*(?P<at>return)\s*(?:‸|\()",
        "an op assigns the outputs that follow its `->`, as in `y[i] = …`, and the last line of a"
        " `fn` is its value; remove `return`",
        "there is no `return`",
    ),
    _Habit(rf"{_START}‸?(?P<at>for)\b(?!\s*[=\[])", _LOOP_FIX, "there is no `for` loop"),
    _Habit(
        rf"{_START}(?P<at>while|loop|do|break|continue)\s*(?:‸|\()",
        "write `scan t < 1000 {{ … }}` with the most steps that may run, and end its body with"
        " `stop if condition`",
        "there is no `{at}`",
    ),
    _Habit(
        r"\bscan\s+(?P<index>\w+)\s*‸(?!<)",
        "a scan starts at 0: `scan {index} < N {{ … }}`, or `scan {index} < N reversed {{ … }}`",
    ),
    _Habit(
        r"\w\((?:[^()]|\([^()]*\))*‸for\b",
        "a reducer binds its indices itself: `sum(x[k])`, or with a range `sum[k < N](x[k])`",
    ),
    _Habit(r"‸for\b", "a range goes on the left side, as in `y[i < N] = …`; remove the `for`"),
    _Habit(r"‸elif\b|(?:^|\})\s*elif\b", "write `else if`"),
    _Habit(
        rf"{_START}(?P<at>assert)\b(?!\s*[=\[])",
        'write `require N > 0, "message"`',
        "there is no `assert`",
    ),
    _Habit(
        rf"{_START}(?:let|var|auto|float|int|double)\s+(?:\w+(?:\[[^\]]*\])?\s*‸=|‸\w+.*=)",
        "a local needs no keyword: `z[i] = …`; `let z: T[N]` only declares its type",
    ),
    _Habit(r"\blet\b.*\]\s*‸=", "`let` only declares; assign on the next line: `z[i] = …`"),
    _Habit(
        r"‸[-*/]=|\*‸=",
        "each tensor is assigned once, so give the new value a new name; the only scatters are"
        " `+=`, `max=` and `min=`",
    ),
    _Habit(r"\b(?:if|require)\b[^{]*‸=(?!=)", "to compare, write `==`"),
    # Definitions
    _Habit(
        r"^\s*‸(?:def|func|function|kernel)\b",
        "write `op name(x: T[N]) -> y {{ … }}` for tensors, or `fn name(x) = …` for numbers",
    ),
    _Habit(
        r"^\s*‸(?:import|from|include)\b",
        'write `use "other.ein" as other`; the built-in functions and `std` need no import',
    ),
    _Habit(r'^\s*use\s*(?:‸|"[^"]*"\s*‸)', 'write `use "other.ein" as other`'),
    _Habit(
        rf"{_SIGNATURE}[^;]*(?P<at>,)\s*{_ATTRIBUTE}",
        "`{name}` is an attribute: write `;` in place of this comma",
        "the attributes follow a `;`, not a comma",
    ),
    _Habit(
        rf"{_SIGNATURE}\s*{_ATTRIBUTE}",
        "`{name}` is an attribute, so it follows the inputs and a `;`, even if there are no inputs:"
        " `op f(; {name} …)`",
    ),
    _Habit(
        rf"{_SIGNATURE}[^)]*;.*?(?P<name>\w+)\s*(?:‸\?|:\s*\w+‸\[)",
        "`{name}` is an input: move it before the `;`",
    ),
    _Habit(rf"{_SIGNATURE}.*;.*‸;", "one `;` starts the attributes, and commas divide them"),
    _Habit(
        rf"{_SIGNATURE}[^)]*;(?:[^)]*,)?\s*(?P<name>\w+)\s*‸[,)]",
        "an attribute needs a default or a kind: `{name} = 1` or `{name}: int`",
    ),
    _Habit(
        rf"{_SIGNATURE}(?:[^);]*,)?\s*(?P<name>\w+)\s*(?::\s*\w+\s*)?‸[,;()=<]",
        "an input has an element type and sizes: `{name}: T[M, N]`, or `{name}: T[]` for one"
        " number; an attribute follows a `;`",
    ),
    _Habit(
        rf"{_SIGNATURE}[^{{]*\]\s*‸=",
        "an input has no default; make it optional, as in `bias?: T[N]`, and test `has(bias)`",
    ),
    _Habit(
        r":\s*\w+\[(?:[^\]]*,)?\s*(?:‸(?:\.\.\.|[:?])|\*\s*‸[,\]])",
        "a type names its axes: `T[M, N]`, or `T[*B, N]` for any number of them before the last",
    ),
    _Habit(
        rf"{_SIGNATURE}[^{{]*->\s*(?P<type>\w+)‸\[",
        "an output has a name, and then perhaps a type: `-> y` or `-> y: {type}[N]`",
    ),
    _Habit(rf"{_SIGNATURE}[^{{]*->[^{{(]*‸,", "several outputs go in parentheses: `-> (y, z)`"),
    _Habit(rf"{_SIGNATURE}(?:(?!->)[^{{])*\)\s*‸", "name the output: `op f(x: T[N]) -> y {{ … }}`"),
    _Habit(
        r"\bfn\s+\w+\s*\([^)]*(?:‸[:=;]|\)\s*‸-)",
        "a `fn` has no types or defaults: `fn f(x, y) = …`; for tensors, write an op",
    ),
    _Habit(r"(?:‸:|->\s*\w+\s*:\s*‸)\s*$", "a block goes in braces, with no colon: `{{ … }}`"),
    # Comments and line breaks
    _Habit(r'^\s*‸(?://|/\*|--|"")|‸(?://|"")\s*\w+ \w+|/‸\*', "a comment starts with `#`"),
    _Habit(r"\s//\s*\w+\s+‸\w", "`//` divides; a comment starts with `#`"),
    _Habit(
        r"^\s*‸(?P<at>\*\*|//|\?\?|[<>=!]=|<<|>>|[-+*/%&|^<>]|(?:and|or)\b)",
        "the line above has already ended its statement; move the `{at}` to the end of that line,"
        " or put the whole right side in parentheses",
        "a line cannot start with `{at}`",
    ),
    _Habit(
        r"^\s*(?P<at>and|or)\s+(?:‸|\()",
        "move the `{at}` to the end of the line above, or put the whole condition in parentheses",
        "a line cannot start with `{at}`",
    ),
    _Habit(r"=\s*‸\\|‸\\\s*$", "remove it: a line goes on after an operator, or inside brackets"),
    _Habit(
        r"\([^()]*‸;|\(.*‸;[^()]*\)", "a call passes attributes after a comma: `f(x, axis = 0)`"
    ),
    _Habit(r"‸;", "each statement takes a line of its own, with no `;`"),
    # Expressions
    _Habit(r"\((?:[^()]|\([^()]*\))*‸=(?!=)", "to compare, write `==`"),
    _Habit(r"‸[²³]", "write a power with `**`, as in `x[i] ** 2`"),
    _Habit(r"^\s*\w+\s*‸\(", "a statement names its result: `y = f(x)`; an op has no other effect"),
    _Habit(
        r"^\s*(?!(?:op|fn|grad)\s*‸)\w+(?:\[[^\]]*\])?\s*‸$",
        "a statement is `y[i] = …`, with `=` on its first line",
    ),
    _Habit(
        r"^\s*\w+\s*‸,.*=\s*\w+\.(?:shape|size)\b",
        "the signature names the sizes: with `x: T[M, N]`, write `M` or `N`",
    ),
    _Habit(
        rf"{_START}\w+(?:\[[^\]]*\])?\s*‸,.*=",
        "the results of a call go in parentheses: `(y, z) = f(x)`; other values take a line each",
    ),
    _Habit(r"‸@", "write a product with indices: `c[m, n] = sum(a[m, k] * b[k, n])`"),
    _Habit(r"‸\?(?!\?)|‸if\b", _CHOICE_FIX),
    _Habit(
        r"\blambda\s*(?:‸:|‸\w+\s*[:,])", "define a function at the top of the file: `fn f(x) = …`"
    ),
    _Habit(r"^\s*\w+\s*‸:", "write `z[i] = …`, after `let z: T[N]` if it needs a type"),
    _Habit(
        r"‸:|[\[,]\s*:\s*‸",
        "a slice is a whole axis; for a part, give an index a range: `y[i < N - 1] = x[i + 1]`",
    ),
    _Habit(
        r"‸\.\.\.",
        "`...` is a subscript in a call of an op, as in `f(x[b, ...])`; elsewhere, name the axes"
        " with a pack: `y[*i] = 2 * x[*i]` for `x: T[*S]`",
    ),
    _Habit(r"&‸&", "write `and`"),
    _Habit(r"\|‸\|", "write `or`"),
    _Habit(r"‸!(?!=)", "write `not`"),
    _Habit(r"‸~", "write `not` for a condition, or `x ^ -1` to flip the bits of an integer"),
    _Habit(r"‸'", "strings take double quotes"),
    _Habit(r'‸"[^"]*$', 'a string needs its closing `"` on the same line'),
    _Habit(
        r"[\])]‸\.\w",
        "there are no methods: write `exp(x[i])` for `x[i].exp()`, and `sum(x[i])` for `x.sum()`",
    ),
    _Habit(r"[=(,]\s*‸\[", "a tuple goes in parentheses: `(1, 2)`"),
    _Habit(r"\b\d[\d.]*‸j\b", "there is no imaginary literal: write `complex(0, 1)`"),
    _Habit(
        r"\b\d[\d.]*‸(?:[fFlLuU]|[fiu]\d+)\b", "a number takes the type that it meets: no suffix"
    ),
    _Habit(r"\b(?P<number>\d[\d.]*)‸(?P<name>[^\W\d]\w*)", "write `{number} * {name}`"),
)

_CONTEXT = 1000
"""The characters on each side of an error that are searched. A generated line may be very long."""


def explained(unexpected: Span, joined: str, message: str, label: str) -> CompileError:
    """The error for a token that does not parse. `joined` has each statement on one line."""
    position = unexpected.start
    start = max(joined.rfind("\n", 0, position) + 1, position - _CONTEXT)
    end = min(joined.find("\n", position), position + _CONTEXT)
    # Quoted text is blanked, so that its words match nothing.
    line = re.sub(r'"[^"]*"', lambda text: f'"{" " * (len(text[0]) - 2)}"', joined[start:end])
    before, after = line[: position - start], line[position - start :]
    for habit in _HABITS:
        if found := re.search(habit.pattern, f"{before}‸{after}"):
            note = habit.note.format_map(found.groupdict())
            if habit.message is None:
                return CompileError(message, labels=[(unexpected, label)], note=note)
            first = start + found.start("at") - (found.start("at") > len(before))
            span = Span(unexpected.source, first, first + len(found["at"]))
            return CompileError(habit.message.format_map(found.groupdict()), span, note=note)
    return CompileError(message, labels=[(unexpected, label)])


_COLOUR_CODE = re.compile(r"(?:\x1b\[|\x9b|␛\[|\^\[\[|\\(?:e|033|x1b)\[)[0-9;]*[A-Za-z]|\x1b")
_PASTED = re.compile(r"(?P<fence>```+)|(?P<prompt>>>> )|(?P<conflict><{7}|={7}|>{7})")
_PASTED_ERRORS = {
    "fence": ("this is a Markdown fence", "keep only the lines between the fences"),
    "prompt": ("this is Python's prompt", "remove `>>>` and `...` from the start of each line"),
    "conflict": ("this marks a merge conflict", "keep one side of it, and remove the marks"),
}
_LOOKALIKES = {
    **dict.fromkeys("\u2018\u2019\u201c\u201d\u201e", '"'),
    **dict.fromkeys("\u2010\u2011\u2012\u2013\u2014\u2212", "-"),
    **dict.fromkeys("\u00d7\u00b7\u2217\u22c5", "*"),
    **{"÷": "/", "≤": "<=", "≥": ">=", "≠": "!=", "→": "->", "∞": "inf", "√": "sqrt(…)"},
    "∑": "sum(…)",
}


def stray_characters(token: Span) -> CompileError | None:
    """The error for what a terminal, a web page or a word processor has left at `token`."""
    source, start = token.source, token.start
    character = source.text[start]
    if found := _COLOUR_CODE.match(source.text, start):
        note = "it was probably saved from coloured output; get it again without colour"
        error = CompileError(
            "this is a terminal colour code", Span(source, *found.span()), note=note
        )
        add_note(error, r"or remove the codes: `perl -pi -e 's/\e\[[0-9;]*[A-Za-z]//g' FILE`")
        return error
    if found := _PASTED.match(source.text, start):
        message, note = _PASTED_ERRORS[str(found.lastgroup)]
        return CompileError(message, Span(source, *found.span()), note=note)
    if character == "\0":
        return CompileError("unexpected character U+0000", token, note="save the file as UTF-8")
    # An accent may be saved apart from its letter, and is then part of the name.
    if " " <= character <= "~" or "\u0300" <= character <= "\u036f":
        return None
    plain = _LOOKALIKES.get(character, unicodedata.normalize("NFKC", character))
    note = f"write `{plain}`" if plain != character else "remove it"
    if not character.isprintable():
        note = "remove it; most editors do not show it"
    name = unicodedata.name(character, "a control character").lower()
    return CompileError(f"unexpected character U+{ord(character):04X}, {name}", token, note=note)
