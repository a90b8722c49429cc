"""The manual's examples in Python and in the language run."""

import ast
import re
import sys
import types

import numpy as np
import pytest
from manual_support import PAGES, blocks, pages_with, prose
from support import ROOT, TARGET, integers, job_of, normal, op, shaped

import einsmith as es
from einsmith.backends.cuda import driver, emulator
from einsmith.backends.stages import lowering_stages
from einsmith.frontend.ir import dtypes


def test_every_block_has_a_language_that_is_tested():
    """The listings of the compiler's stages are compared with what it prints."""
    known = {
        "python",
        "ein",
        "sh",
        "c",
        "text",
        "elaborated",
        "ir",
        "schedule",
        "loops",
        "backward",
    }
    assert {kind for page in PAGES for kind, _ in blocks(page)} <= known


def on_any_machine(output):
    """All of an output, except that a report of `explain` keeps only its source and its labels."""
    if "GFLOP/s" not in output:
        return output
    labels = "speed|vectors|threads|reads|writes|outside the kernels"
    return set(re.findall(rf"(?m)^ *(<source>.*|(?:{labels}):)", output))


@pytest.mark.parametrize("page", pages_with("python"), ids=lambda page: page.name)
def test_python(page, monkeypatch, gpu, capsys):
    """A page's blocks run in order. A `text` block that comes next after one is what it prints."""
    if gpu == "cuda-sim":
        monkeypatch.setattr(driver, "device", lambda ordinal: emulator.emulator())
    module = types.ModuleType(f"page_{page.stem}")
    monkeypatch.setitem(sys.modules, module.__name__, module)  # Dynamo imports it by its name.
    previous = None
    for kind, text in blocks(page):
        if kind == "python":
            for framework in re.findall(r"(?m)^import (torch|jax|onnx)$", text):
                pytest.importorskip(framework)
            capsys.readouterr()
            exec(text, vars(module))
        elif kind == "text" and previous == "python":
            assert on_any_machine(capsys.readouterr().out) == on_any_machine(text)
        previous = kind


def test_the_schedule_on_the_command_lines_page():
    page = ROOT / "docs" / "cli.md"
    statement = "y[j] = sum(x[i, j])"
    assert f"`{statement}` for `x=f32[100000,16]`" in " ".join(prose(page).split())
    job = job_of(op(f"op f(x: T[M, N]) -> y {{ {statement} }}"), shaped(100000, 16))
    assert blocks(page, "text") == [lowering_stages(job, TARGET, None, {})["schedule"]()]


INPUT = re.compile(r"`(\w+): (\w+\[\w*\]) = ([^`]+)`")
RESULT = re.compile(r"`([^`]+)` (gives|raises) `([-\d[][^`]*|true|nan|\w+Error)`(?: as `(\w+)`)?")


def stated_results():
    """The examples inside sentences and tables, such as "`n + n` gives `200` as `i64`".

    They count on a page that declares their inputs, as in "`n: i8[] = 100`".
    """
    for page in PAGES:
        text = " ".join(prose(page).split())
        if inputs := INPUT.findall(text):
            for code, *result in RESULT.findall(text):
                yield pytest.param(inputs, code, *result, id=f"{page.stem}: {code}")


def check_stated_result(on, inputs, code, verb, value, type_name):
    signature = ", ".join(f"{name}: {declared}" for name, declared, _ in inputs)
    body = code if code.startswith("y[") else f"y = {code}"
    f = on(op(f"op f({signature}) -> y {{ {body} }}"))
    arguments = [ast.literal_eval(given) for *_, given in inputs]
    if verb == "raises":
        with pytest.raises(getattr(es, value)):
            np.asarray(f(*arguments))
        return
    y = np.asarray(f(*arguments))
    constants = {"true": True, "nan": np.nan, "-inf": -np.inf}
    np.testing.assert_equal(y.tolist(), constants.get(value) or ast.literal_eval(value))
    assert not type_name or y.dtype == dtypes.BY_NAME[type_name].numpy


STATED_RESULTS = list(stated_results())
each_stated_result = pytest.mark.parametrize("inputs, code, verb, value, type_name", STATED_RESULTS)


def test_both_pages_state_results():
    assert {case.id.partition(":")[0] for case in STATED_RESULTS} >= {"language", "numbers"}


@each_stated_result
def test_a_stated_result(inputs, code, verb, value, type_name):
    check_stated_result(lambda f: f.on("reference"), inputs, code, verb, value, type_name)


@pytest.mark.full
@each_stated_result
def test_every_backend_gives_it(on, inputs, code, verb, value, type_name):
    check_stated_result(on, inputs, code, verb, value, type_name)


def softmax(x):
    return np.exp(x) / np.exp(x).sum(-1, keepdims=True)


def windows(x, *shape):
    return np.lib.stride_tricks.sliding_window_view(x, shape, range(-len(shape), 0))


def dense(x, w, bias):
    from scipy.special import ndtr

    return (z := x @ w.T + bias) * ndtr(z)


def recurrence(x, u):
    h = np.zeros_like(x[0])
    return [h := np.tanh(step + h @ u) for step in x]


def cell(x, h, c, w):
    return np.sin(c := c / 2 + np.tanh(x + h @ w)), c


def unrolled(x, *state_and_w):
    *state, w = state_and_w
    return [(state := cell(step, *state, w))[0] for step in x]


def compare_rows(x):
    length = np.linalg.norm(x, axis=1)
    y = x / length[:, None]
    return y, length, y @ y.T, x[:, 0] / (1 + abs(x[:, 0])), softmax(np.maximum(x[0], 0))


def capped_attention(q, k, v, slope):
    gap = np.arange(5) - np.arange(5)[:, None]
    raw = 30 * np.tanh(q @ k.mT / np.sqrt(q.shape[2]) / 30)
    return softmax(np.where(gap <= 0, raw + slope[:, None, None] * gap, -np.inf)) @ v


def neighbours(x):
    return np.triu(np.tril(np.tanh(np.outer(x, x)), 20), -20).sum(1)


def normals(*shapes):
    return [normal(*shape, seed=n) for n, shape in enumerate(shapes)]


OPS = {
    "dense": (normals((2, 3), (4, 3), (4,)), dense),
    "gate": (normals((2, 6)), lambda x: x[:, :3] / (1 + np.exp(-x[:, 3:]))),
    "group_sums": (
        [normal(4), np.array([2, -1, 0, 2])],
        lambda x, _: [x[2], 0, x[0] + x[3]],
    ),
    "top": (normals((2, 7)), lambda x: (-np.sort(-x)[:, :3], np.argsort(-x)[:, :3])),
    "median_filter": (normals((6, 6)), lambda x: np.median(windows(x, 5, 5), (2, 3))),
    "segment_medians": (
        [normal(8), np.array([0, 3, 8])],
        lambda x, _: [np.median(x[:3]), np.median(x[3:])],
    ),
    "neighbours": (normals((50,)), neighbours),
    "max_pool": (normals((2, 4, 6)), lambda x: windows(x, 2, 2)[:, ::2, ::2].max((3, 4))),
    "spectrum": (normals((6,)), np.fft.fft),
    "rnn": (normals((3, 2, 4), (4, 4)), recurrence),
    "square_root": ([np.array([2.0, 0.3, 11.0])], np.sqrt),
    "unit": (normals((4,)), lambda x: (x / np.linalg.norm(x), np.linalg.norm(x))),
    "cosine": (normals((4,), (4,)), lambda a, b: a @ b / np.linalg.norm(np.outer(a, b))),
    "compare_rows": (normals((3, 4)), compare_rows),
    "cell": (normals((2, 3), (2, 3), (2, 3), (3, 3)), cell),
    "unrolled": (normals((3, 2, 3), (2, 3), (2, 3), (3, 3)), unrolled),
    "round_through": (normals((5,)), np.round),
    "pool": (normals((2, 6)), lambda x: softmax(x[:, ::2] + x[:, 1::2])),
    "capped_attention": (normals((2, 5, 3), (2, 5, 3), (2, 5, 3), (2,)), capped_attention),
    "normalize": (
        [abs(normal(5, 3)), integers(5, 4)],
        lambda x, ids: x[ids] / x[ids].sum(1, keepdims=True),
    ),
}
SOURCES = [text for page in PAGES for text in blocks(page, "ein")]


@pytest.fixture
def manual(monkeypatch):
    """Gives an op of the manual by its name."""
    monkeypatch.chdir(ROOT / "examples")
    return lambda name: es.compile(next(s for s in SOURCES if f"op {name}(" in s))[name]


def test_every_op_has_a_case(monkeypatch):
    monkeypatch.chdir(ROOT / "examples")
    assert sorted(name for source in SOURCES for name in es.compile(source)) == sorted(OPS)


@pytest.mark.parametrize("name", OPS)
def test_an_op_gives_what_numpy_does(manual, name):
    inputs, oracle = OPS[name]
    both = manual(name)(*inputs), oracle(*inputs)
    for pair in zip(*(each if isinstance(each, tuple) else [each] for each in both), strict=True):
        np.testing.assert_allclose(*pair, rtol=1e-9, atol=1e-12)


DIFFERENTIABLE = [name for name in OPS if name != "round_through"]


@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_it_has_two_derivatives(manual, name):
    es.check_grads(manual(name).on("reference"), *OPS[name][0], order=2)


@pytest.mark.full
@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_every_backend_has_them(on, manual, name):
    es.check_grads(on(manual(name)), *OPS[name][0], order=2)


def test_the_lengths_at_which_an_op_compiles():
    f, compiled = es.compile("op f(x: T[N]) -> y { y = sum(x[i] * 3) }").f, []
    for length in (100, 120, 7, 500, 1900, 5000, 80_000):
        before = es.stats()
        assert f(np.ones(length)) == 3 * length
        compiled += [length] * (es.stats() != before)
    assert compiled == [100, 120, 5000]


def test_the_values_of_a_small_attribute_at_which_an_op_compiles():
    f, compiled = op("op f(x: T[N]; window = 2) -> y { y = sum[r < window](x[r] * 5) }"), []
    for window in (2, 3, 4, 5, 20, 1):
        before = es.stats()
        assert f(np.ones(30), window=window) == 5 * window
        compiled += [window] * (es.stats() != before)
    assert compiled == [2, 3, 4, 1]
