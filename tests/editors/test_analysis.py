"""The language server's analysis, without the protocol, on many more files than a client could send."""

import random
from pathlib import Path

import pytest
from support import ROOT

from einsmith._lsp import hover, symbols
from einsmith._lsp.analysis import Analysis
from einsmith._lsp.built_ins import BUILT_INS
from einsmith._lsp.completion import completions
from einsmith.backends.state import STATE
from einsmith.frontend.sema.builtins import FUNCTION_NAMES, VALUE_NAMES

PATHS = sorted([*ROOT.glob("examples/**/*.ein"), *ROOT.glob("stdlib_ops/*.ein")])


def test_every_built_in_is_described():
    assert set(BUILT_INS) == {*FUNCTION_NAMES, *VALUE_NAMES, "std"}


@pytest.mark.sampled(8)
@pytest.mark.parametrize("path", PATHS, ids=lambda path: path.name)
def test_a_sound_file_has_no_diagnostic(path):
    with STATE.compiling():
        assert [str(d) for d in Analysis(path, path.read_text("utf-8"), {}).diagnostics()] == []


@pytest.mark.sampled(32)
@pytest.mark.parametrize("seed", range(32))
def test_any_half_written_file_is_answered(seed):
    rng = random.Random(seed)
    for _ in range(10):
        text = rng.choice(PATHS).read_text("utf-8")[:1500]
        cursor = rng.randrange(len(text))
        rest = rng.choice([len(text), text.find("\n", cursor), cursor + rng.randrange(4)])
        typed = rng.choice(["", "", *'(){}[].,"#\n', "std.", "d."])
        text, cursor = text[:cursor] + typed + text[rest:], cursor + len(typed)
        with STATE.compiling():
            analysis = Analysis(Path("a.ein"), text, {})
            for diagnostic in analysis.diagnostics():
                assert diagnostic._labels, text
            assert all(item.label for item in completions(analysis, cursor))
            for offset in range(max(0, cursor - 40), cursor, 4):
                word = symbols.word_at(analysis, offset)
                if symbol := word and symbols.symbol_of(analysis, word):
                    assert symbol.name in hover.markdown(analysis, symbol), text


def hovered(text):
    """The Markdown for the name at `‸`, and the line that defines it."""
    with STATE.compiling():
        analysis = Analysis(Path("a.ein"), text.replace("‸", ""), {})
        symbol = symbols.symbol_of(analysis, symbols.word_at(analysis, text.index("‸")))
        return hover.markdown(analysis, symbol), symbol.span.line


BRANCHES = """op f(x: T[N]; wide = false) -> y {
    if wide {
        const K = 2 * N
        z[i < K] = x[i // 2]
    } else {
        const K = 3
        z[i < K] = x[0]
    }
    y = z
}"""


@pytest.mark.parametrize(
    ("place", "shown", "line"),
    [
        ("‸z[i < K] = x[i", "z: f32[N * 2]", 4),
        ("‸z[i < K] = x[0", "z: f32[3]", 7),
        ("‸K] = x[i", "const K = 2 * N", 3),
        ("‸K] = x[0", "const K = 3", 6),
    ],
)
def test_a_name_in_a_branch_is_that_branchs_own(place, shown, line):
    text, found = hovered(BRANCHES.replace(place[1:], place))
    assert text.splitlines()[1] == shown and found == line


def test_the_code_in_a_docstring_is_not_escaped():
    text, _ = hovered("## Gives a * b:\n##\n##     y = a * b\n##\n## <i>\nfn ‸g(a, b) = a * b")
    assert text.endswith("Gives a \\* b:\n\n    y = a * b\n\n\\<i\\>")


def test_a_keyword_of_a_broken_line_is_not_offered_as_a_name():
    text = "op f(x: T[N]) -> y { y[row] = "
    with STATE.compiling():
        labels = {item.label for item in completions(Analysis(Path("a.ein"), text, {}), len(text))}
    assert "row" in labels and "op" not in labels
