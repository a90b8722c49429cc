"""Each mistake is marked where it is, and its note has a fix, which is then tried."""

import re

import numpy as np
import pytest
from support import ROOT, normal, op, same

import einsmith as es

X = normal(2, 3)


def body(statement):
    return f"op f(x: T[M, N]) -> y {{\n    {statement}\n}}\n"


def failure(source):
    with pytest.raises(es.Error) as caught:
        op(source).on("reference")(X)
    return caught.value._labels[0][0].text, "\n".join(caught.value._notes)


@pytest.mark.parametrize(
    ("statement", "marked", "fix", "expected"),
    [
        ("y = x.shape[1]", "x.shape[1]", "N", 3),
        ("y = sum(x[i, k] / x.shape[-2])", "x.shape[-2]", "M", X.sum() / 2),
        ("y[i < x.size(1)] = i", "x.size(1)", "N", np.arange(3)),
        ("y = x.ndim", "x.ndim", "rank(x)", 2),
        ("y = x.numel()", "x.numel()", "size(x)", 6),
        ("y = float(M)", "float", "f32", 2),
        ("y = np.int32(2.5)", "np.int32", "i32", 2),
        ('y = float("-inf")', 'float("-inf")', "-inf", -np.inf),
        ("y[i, j] = np.arctan(x[i, j])", "np.arctan", "atan", np.arctan(X)),
        ("y[i, j] = fabs(x[i, j])", "fabs", "abs", abs(X)),
        ("y = np.pi > 3", "np.pi", "pi", True),
        ("y = sum(x[i, k] * True)", "True", "true", X.sum()),
        ("y[i, j] = x[i, j] \u2212 1", "\u2212", "-", X - 1),
        ("y[i, j] = x[i, j] \u2264 0", "\u2264", "<=", X <= 0),
        ("let y: float64[M, N]\n y = x", "float64", "f64", X),
    ],
)
def test_the_fix_replaces_what_is_marked(statement, marked, fix, expected):
    found, note = failure(body(statement))
    assert found == marked and re.search(r"write `([^`]*?)(\(…\))?`", note)[1] == fix
    same(op(body(statement.replace(marked, fix))).on("reference")(X), expected)


@pytest.mark.parametrize(
    ("statement", "marked", "words"),
    [
        ("y[i, j] = x[i, j] ^ 2", "x[i, j] ^ 2", "write `**`"),
        ("y[i, j] = x[i, j] > 0 & x[i, j] < 1", "0 & x[i, j]", "write `and`"),
        ("y[i, j] = x[i, j]²", "²", "`**`"),
        ("y[i, j] = pow(x[i, j], 2)", "pow", "`a ** b`"),
        ("y[i, j] = clamp(x[i, j], 0, 1)", "clamp", "minimum(maximum(x[i], low), high)"),
        ("y[i, j] = torch.clamp(x[i, j], 0, 1)", "torch.clamp", "minimum(maximum("),
        ("y[i, j] = relu(x[i, j])", "relu", "maximum(x[i], 0)"),
        ("y = len(x)", "len", "the signature names the sizes"),
        ("y = x.shape", "x.shape", "`x: T[M, N]`"),
        ("z = x\n y = z.shape[0]", "z.shape[0]", "the signature names the sizes"),
        ("y = x.T", "x.T", "y[j, i] = x[i, j]"),
        ("y = x.sum()", "x.sum()", "sum(x[i])"),
        ("y = x.reshape(6)", "x.reshape(6)", "std.reshape"),
        ("y = sum(x, axis = 0)", "sum(x, axis = 0)", "indices choose the axes"),
        ("y[i, j] = x[i, j].exp()", ".", "no methods"),
        ("y[i, j] = x[i][j]", "x[i]", "write `x[i, j]`"),
        ("y[i < P] = 1", "P", "; P: int"),
        ("return x", "return", "assigns the outputs"),
        ("y = x\n return (y)", "return", "remove `return`"),
        ("y = x\n return y[0]", "return", "remove `return`"),
        ("y = x\n return -y", "return", "remove `return`"),
        ("for i in range(M):\n y[i] = x[i, 0]", "for", "scan t < N { y[t] = x[t] + (y[t - 1] ?? 0) }"),
        ("for (int i = 0; i < M; i++) { y[i] = 1 }", "for", "covers its whole axis"),
        ("y[i] = sum(x[i, k] for k in range(N))", "for", "sum[k < N](x[k])"),
        ("y[i] = 1 for i < N", "for", "y[i < N]"),
        ("while N > 0 { y = x }", "while", "stop if"),
        ("scan t in 0..M { y[t] = 1 }", "in", "scan t < N"),
        ("y[...] = 2 * x[...]", "...", "y[*i] = 2 * x[*i]"),
        ("y[i] = ...", "...", "y[*i] = 2 * x[*i]"),
        *((f"y[i] = x[i, 0]  # one\n\n {sign} x[i, 1]", sign, f"move the `{sign}` to the end") for sign in ("+", "-", "*", "/", "**", "??", "<=", "and")),
        ("y[i] = x[i, 0] \\\n + 1", "\\", "after an operator"),
        ("y[i] = x[i, 0] > 0 ? 1 : 0", "?", "where("),
        ("y = M > 0 && N > 0", "&", "`and`"),
        ("y = !true", "!", "`not`"),
        ("y[i] = 2x[i, 0]", "x", "2 * x"),
        ("y = 2.0f", "f", "no suffix"),
        ("y[i] -= x[i, 0]", "-", "assigned once"),
        ("if N = 3 { y = x }", "=", "`==`"),
        ("y[i] = where(x[i, 0] = 0, 1, 2)", "=", "`==`"),
        ("if N > 1:\n y = x", ":", "braces"),
        ("if N > 1 { y = x } elif M > 1 { y = x }", "elif", "else if"),
        ("assert N > 1", "assert", "require"),
        ("let z = x", "=", "needs no keyword"),
        ("y = x  // a copy", "copy", "`#`"),
        ("/* a copy */", "/", "`#`"),
        ("y = std.softmax(x; axis = 0)", ";", "after a comma"),
        ("y = std.sum(x, axis = [0, 1])", "[", "parentheses"),
        ("y, z = std.top_k(x, k = 1)", ",", "`(y, z) = f(x)`"),
        ("y[i, :], z[i, :] = std.top_k(x[i, :], k = 1)", ",", "`(y, z) = f(x)`"),
        ("rows, columns = x.shape", ",", "the signature names the sizes"),
        ("g = lambda v: 2 * v", "v", "`fn f(x) = …`"),
        ("y\u200b = x", "\u200b", "do not show it"),
        ("<<<<<<< HEAD", "<<<<<<<", "keep one side"),
    ],
)  # fmt: skip
def test_a_habit_in_a_statement(statement, marked, words):
    found, note = failure(body(statement))
    assert found == marked and words in note


@pytest.mark.parametrize(
    ("head", "marked", "words"),
    [
        ("op f(x: T[M, N], eps = 1e-5) -> y", ",", "`eps` is an attribute: write `;`"),
        ("op f(\n x: T[M, N],  # rows\n k: int,\n) -> y", ",", "`k` is an attribute: write `;`"),
        ("op f(eps = 1) -> y", "=", "op f(; eps"),
        ("op f(; k = 1, x: T[M, N]) -> y", "[", "move it before the `;`"),
        ("op f(x: T[M, N]; a = 1; b = 2) -> y", ";", "commas divide them"),
        ("op f(x: T[M, N]; k) -> y", ")", "`k: int`"),
        ("op f(x: T[M, N]; eps: f32) -> y", "f32", "write `float`"),
        ("op f(x) -> y", ")", "x: T[M, N]"),
        ("op f(x: T[M, N], b: T[N] = none) -> y", "=", "bias?: T[N]"),
        ("op f(x: T[..., N]) -> y", "...", "T[*B, N]"),
        ("op f(x: T[*B, N], w: T[x.shape[0]]) -> y", "x.shape[0]", "`B[0]`"),
        ("op f(w: T[x.shape[-1]], x: T[*B, N]) -> y", "x.shape[-1]", "write `N`"),
        ("op f(x: T[M, P * P]) -> y", "P", "; P: int"),
        ("op f(x: T[M, N]) -> T[M, N]", "[", "-> y: T[N]"),
        ("op f(x: T[M, N]) -> y, z", ",", "-> (y, z)"),
        ("op f(x: T[M, N])", "{", "-> y"),
        ("def f(x)", "def", "op name("),
        ("import numpy as np\nop f(x: T[M, N]) -> y", "import", "use "),
        ("fn g(v) = return v\nop f(x: T[M, N]) -> y", "return", "remove `return`"),
        ("fn g(v) { return (v) }\nop f(x: T[M, N]) -> y", "return", "remove `return`"),
        ("fn g(v) = v\n + 1\nop f(x: T[M, N]) -> y", "+", "move the `+`"),
        ("```ein\nop f(x: T[M, N]) -> y", "```", "between the fences"),
    ],
)
def test_a_habit_in_a_definition(head, marked, words):
    with pytest.raises(es.CompileError) as caught:
        es.compile(f"{head} {{ y = x }}")
    assert caught.value._labels[0][0].text == marked and words in "\n".join(caught.value._notes)


def test_the_comma_that_is_marked_is_the_one_before_the_attributes():
    source = "op f(x: T[M, N], w?: T[N], a = 1, b = 2) -> y { y = a + b }"
    with pytest.raises(es.CompileError) as caught:
        es.compile(source)
    at = caught.value._labels[0][0].start
    same(op(f"{source[:at]};{source[at + 1 :]}").on("reference")(X), 3)


@pytest.mark.parametrize(
    ("size", "length"), [("2 * P", 10), ("P * 3 + 1", 16), ("2 * (P - M)", 6), ("(M + 1) * P", 15)]
)
def test_the_fix_for_a_size_that_no_axis_binds_gives_it_its_value(size, length):
    with pytest.raises(es.CompileError, match="axis that is `P` alone") as caught:
        es.compile(f"op f(x: T[M, {size}]) -> y {{ y = P }}")
    axis, const, require, attribute = re.findall("`([^`]*)`", caught.value._notes[-1])
    f = op(f"op f(x: T[M, {axis}]) -> y {{ {const}\n{require}\ny = P }}").on("reference")
    same(f(normal(2, length)), 5)
    with pytest.raises(es.ShapeError):
        f(normal(2, length + 1))
    same(op(f"op f(x: T[M, {size}]{attribute}) -> y {{ y = P }}").on("reference")(normal(2, length), P=5), 5)  # fmt: skip


@pytest.mark.parametrize(
    ("before", "code"), [("", "\x1b[38;5;28m"), ("op f(x: T[", "\x1b[0m"), ("op ", "^[[1m")]
)
def test_colour_codes_are_named_and_never_reach_the_terminal(before, code):
    with pytest.raises(es.CompileError, match="terminal colour code") as caught:
        es.compile(f"{before}{code}op\x1b[39m f(x: T[N]) -> y {{ y = x }}")
    assert caught.value._labels[0][0].text == code and "\x1b" not in str(caught.value)


def test_no_habit_reserves_a_word_or_a_character_of_a_comment():
    source = """# \x1b[1m ``` \u2212
    fn clamp(v) = v + 1
    fn float(v) = 2 * v
    op f(x: T[M, N]; s = "\x1b[0m") -> y {
        return[i, j] = clamp(x[i, j])
        while[i, j] = float(return[i, j])
        e\u0301 = while
        y = e\u0301
    }"""
    same(op(source).on("reference")(X), 2 * (X + 1))


@pytest.mark.parametrize("statement", ["y[i] = lambda * x[i, 0] x[i, 1]", "assert = 1 x"])
def test_a_name_is_not_taken_for_a_habit(statement):
    assert failure(body(statement)) == ("x", "")


@pytest.mark.parametrize("statement", ["y = x @ x", "y = 1 if N > 1 else 2"])
def test_any_operator_is_expected_after_a_value(statement):
    with pytest.raises(es.CompileError, match="expected an operator or"):
        op(body(statement))


@pytest.mark.parametrize("name", ["op", "fn", "grad", "use"])
def test_a_word_that_starts_a_definition_may_name_a_local(name):
    source = f"fn g(v) {{\n {name} = 2 * v\n {name}\n}}\n"
    source += body(f"{name}[i, j] = g(x[i, j])\n y = {name}")
    same(op(source).on("reference")(X), 2 * X)


def test_the_manuals_table_of_tuples():
    page = (ROOT / "docs" / "language.md").read_text("utf-8")
    table = page.partition("With `S = (4, 5, 6)`:\n\n")[2].partition("\n\n")[0]
    rows = re.findall(r"^\| `(.*?)` \| `(.*?)` \|", table, re.MULTILINE)
    checks = "\n".join(f"require all(({form}) == {value})" for form, value in rows)
    assert len(rows) == 10
    same(op(f"op f(x: T[*S]) -> y {{ {checks}\n y = 1 }}").on("reference")(normal(4, 5, 6)), 1)
