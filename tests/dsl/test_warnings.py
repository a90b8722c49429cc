import importlib.metadata
import pickle
import pydoc
import re
import warnings

import numpy as np
import pytest
from support import ROOT, normal, same
from typer.testing import CliRunner

import einsmith as es
from einsmith._cli.commands import app
from einsmith._module import compile_generated


def marks(source):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        es.compile(source)
    assert all(w.category is es.CompileWarning and w.filename == __file__ for w in caught)
    return [w.message._span.text for w in caught]


@pytest.mark.parametrize(
    ("body", "unused"),
    [
        ("z[i] = x[i]\n y = x", ["z"]),
        ("_z[i] = x[i]\n y = x", []),
        ("const K = 2\n let z: T[N]\n y = x", ["K", "z"]),
        ("const K = 2\n let z: T[K]\n z[0] += 1\n y = x", ["z"]),
        ("const U = f32\n y[i] = U(x[i])", []),
        ("if N > 1 { z = x } else { z = x }\n y = x", ["z"]),
        ("z = x\n if N > 1 { y = x } else { y = z }", []),
        ("const K = 2\n const J = 2\n if K > 1 { scan t < J { y[t] = 1 } } else { y = x }", []),
        ("scan t < N { h[t] = x[t] + (h[t - 1] ?? 0) }\n y = x", ["h"]),
        ("scan t < N { y[t] = h[t - 1] ?? 0\n h[t] = x[t] }", []),
        ("scan t < N { y[t] = x[t]\n e[t] = abs(y[t])\n stop if e[t] < 1 }", []),
        ("(y, at) = std.top_k(x, k = 1)", []),
        ("(top, at) = std.top_k(x, k = 1)\n y = x", ["top", "at"]),
        ("z = x\n y = x }\ngrad f { w = z\n d.x = z", ["w"]),
        ("y = x }\nfn g(v) { a = v\n b = v\n b", ["a"]),
    ],
)
def test_an_unused_local(body, unused):
    assert marks(f"op f(x: T[N]) -> y {{ {body} }}") == unused


def test_a_last_line_that_was_meant_to_continue_the_one_above():
    with pytest.warns(es.CompileWarning, match="the next line starts with `-`"):
        es.compile("fn g(v) {\n a = v * v\n - v\n}")


@pytest.mark.parametrize(
    ("name", "meant"),
    [("float32", "f32"), ("double", "f64"), ("int", "i64"), ("F16", "f16"), ("uint8_t", "u8"), ("f8", "bf16")],
)  # fmt: skip
def test_a_type_variable_named_like_a_type_warns_once_and_is_still_a_variable(name, meant):
    with pytest.warns(
        es.CompileWarning, match=rf"(?s)`{name}` is a type variable.*write.*{meant}"
    ) as caught:
        f = es.compile(f"op f(a: {name}[N], b: {name}[N]) -> y {{ y = b }}").f  # fmt: skip
    assert len(caught) == 1
    assert f.on("reference")(np.ones(2, "i1"), np.ones(2, "i1")).dtype == np.int8


def test_other_type_variables_do_not_warn():
    inputs = "a: T[N], b: I1[N], c: F2[N], d: c64[N], e: Index[N], g: half[N]"
    assert marks(f"op f({inputs}; half = f16) -> y {{ y = a }}") == []


def test_a_fn_that_a_built_in_hides():
    assert marks("fn exp(v) = v\nfn atan(v) = v\nop log(x: T[N]) -> y { y = x }") == ["exp"]


UNUSED = "op f(x: T[N]) -> y {\n    z = x\n    y = x\n}\n"


def test_a_used_file_warns_but_a_pickle_and_generated_source_do_not(tmp_path):
    (tmp_path / "a.ein").write_text('use "b.ein" as b\nuse "b.ein" as again\n')
    (tmp_path / "b.ein").write_text(UNUSED)
    with pytest.warns(es.CompileWarning, match=r"b\.ein:2:5") as caught:
        es.load(tmp_path / "a.ein")
        pickled = pickle.dumps(es.load(tmp_path / "b.ein").f)
    assert len(caught) == 2
    with warnings.catch_warnings(action="error"):
        same(pickle.loads(pickled).on("reference")(normal(3)), normal(3))
        assert list(compile_generated(UNUSED)) == ["f"]


@pytest.mark.filterwarnings("default")
def test_check_shows_a_warning_and_succeeds(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.ein").write_text(UNUSED)
    result = CliRunner().invoke(app, ["check", "a.ein"])
    assert (result.exit_code, result.stdout) == (0, "a.ein: ok, 1 op\n")
    assert result.stderr.startswith("warning: the local `z` is never used\n --> a.ein:2:5\n")


@pytest.mark.filterwarnings("error::einsmith.CompileWarning")
def test_check_passes_on_each_file_of_the_library_and_the_examples():
    files = [
        str(p) for folder in ("stdlib_ops", "examples") for p in (ROOT / folder).rglob("*.ein")
    ]
    result = CliRunner().invoke(app, ["check", *files], catch_exceptions=False)
    assert result.stdout.count(": ok") == len(files) > 20 and not result.stderr


def test_the_ops_of_the_manual_give_no_warning():
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        text = page.read_text("utf-8")
        blocks = re.findall(r'(?s)es\.compile\("""(.*?)"""', text)
        blocks += re.findall(r"(?ms)^```(?:ein)?\n((?:op|fn|##) .*?)```", text)
        for block in blocks:
            assert marks(block) == [], page.name


@pytest.mark.parametrize(
    ("written", "listed"),
    [
        ('f(x: T[N]; s = "a  #(, )") -> y', None),
        ("f(x: T[N]; window = (2,)) -> y", None),
        ("f(\n x: T[N],  # (rows\n ; k = 1,\n) -> (\n y,\n)", "f(x: T[N]; k = 1) -> (y)"),
    ],
)
def test_a_signature_is_listed_on_one_line_and_means_the_same(written, listed):
    assert es.compile(f"op {written} {{ y = x }}").f.__doc__ == (listed or written)


def test_no_listing_sends_a_docstrings_control_codes_to_the_terminal(tmp_path):
    (path := tmp_path / "a.ein").write_text("## \x1b[31mRed.\nop f(x: T[N]) -> y { y = x }")
    ops = es.load(path)
    for text in (ops.__doc__, ops.f.__doc__, CliRunner().invoke(app, ["list", str(path)]).stdout):
        assert "␛[31mRed." in text


def test_version():
    result = CliRunner().invoke(app, ["--version"])
    assert result.stdout == f"einsmith {importlib.metadata.version('einsmith')}\n"


def test_help_lists_the_ops_of_a_module():
    ops = es.compile("## Copies.\nop f(x: T[N]) -> y { y = x }\nop g(; k = 1) -> y { y = k }")
    text = pydoc.render_doc(ops, renderer=pydoc.plaintext)
    assert re.search(r"f\(x: T\[N\]\) -> y\s+Copies\.\s+g\(; k = 1\) -> y", text)
    assert "softmax(x: " in es.std.__doc__ and "_below_peak" not in es.std.__doc__
    assert es.Module.__doc__.startswith("The ops of a source file")
