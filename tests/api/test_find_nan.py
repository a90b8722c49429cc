import re

import numpy as np
import pytest
from support import ROOT, TOUR, normal, op

import einsmith as es
from einsmith._debug import blame, recording

MASKED = """op f(x: T[B, N], keep: bool[B, N]) -> y {
    s[b, i] = where(keep[b, i], x[b, i], -inf)
    y = std.softmax(s)
}"""
STOPS = """op f(a: T[N]) -> y {
    scan t < 2000000000 DIRECTION {
        x[t, i] = (x[t BEFORE, i] ?? 5) - 1.0
        r[t, i] = sqrt(x[t, i] + a[i])
        stop if x[t, 0] < 0.5
    }
    y[i] = r[LAST, i]
}"""
FORWARDS = STOPS.replace("DIRECTION", "").replace("BEFORE", "- 1").replace("LAST", "1999999999")
REVERSED = STOPS.replace("DIRECTION", "reversed").replace("BEFORE", "+ 1").replace("LAST", "0")


def f32(*values):
    return np.array(values, np.float32)


def found(f, *inputs, **attributes):
    """The line and the text that the error marks, and all that it says."""
    with pytest.raises(es.NumericError) as caught:
        (op(f) if isinstance(f, str) else f).find_nan(*inputs, **attributes)
    return caught.value._span.line, caught.value._span.text, str(caught.value)


# Source, inputs, the line and the text that are marked, and other words of the error.
CASES = {
    "forward": (
        "op f(x: T[N]) -> y {\n a[i] = x[i] - 1\n b[i] = 3 + log(a[i])\n y = sum(b[i] * 2)\n}",
        [f32(2, 3, 0.5, 4)],
        (3, "log(a[i])", "makes NaN", "the output `y`", "i = 2", "`a[i]` is -0.5"),
    ),
    "backward": (
        "op f(x: T[B, N]) -> y {\n s[b] = sum(x[b, i] ** 2)\n n[b] = sqrt(s[b])\n y = sum(n[b])\n}",
        [f32([1, 2], [0, 0])],
        (3, "sqrt(s[b])", "the derivative of", "the gradient of `x`", "b = 1", "`s[b]` is 0"),
    ),
    "the earlier line, though at a later element": (
        "op f(x: T[N]) -> y {\n a[i] = log(x[i])\n y[i] = a[i] + sqrt(3 - x[i])\n}",
        [f32(4, 1, -1)],
        (2, "log(x[i])", "i = 2"),
    ),
    "not one that a `where` drops": (
        "op f(x: T[N]) -> y {\n a[i] = log(x[i])\n y[i] = where(i > 0, a[i], 0)\n}",
        [f32(-1, 1, -2)],
        (2, "log(x[i])", "i = 2"),
    ),
    "the earlier step, though on a later line": (
        "op f(x: T[L]) -> h {\n scan t < L {\n a[t] = log(x[t]) + (h[t - 1] ?? 0)\n h[t] = a[t] + sqrt(3 - x[t])\n }\n}",
        [f32(1, 4, -1, 1)],
        (4, "sqrt(3 - x[t])", "t = 1"),
    ),
    "backward in a scan": (
        "op f(x: T[L]) -> y {\n scan t < L {\n a[t] = x[t] * (h[t - 1] ?? 1)\n h[t] = sqrt(a[t]) + 1\n }\n y = h[L - 1]\n}",
        [f32(1, 0, 1, 1)],
        (4, "sqrt(a[t])", "the derivative of", "t = 1"),
    ),
    "an overflow that becomes NaN": (
        "op f(x: T[N]) -> y {\n e[i] = exp(x[i])\n y[i] = e[i] / sum(e[j])\n}",
        [f32(1, 100)],
        (2, "exp(x[i])", "exp(100) is inf", "it becomes NaN here"),
    ),
    "a row that is masked whole": (
        MASKED,
        [f32([1, 2], [3, 4]), np.array([[1, 0], [0, 0]], bool)],
        (2, "where(keep[b, i], x[b, i], -inf)", "b = 1", "it becomes NaN in"),
    ),
    "an input": (
        MASKED,
        [f32([1, np.nan], [3, np.nan]), np.array([[1, 0], [1, 1]], bool)],
        (2, "x[b, i]", "the input `x` already holds NaN", "x[1, 1]"),
    ),
    "a fn in a call on slices": (
        "fn g(u) = 1 / u\nop inner(v: T[N]) -> r { r[k] = g(v[k] - 2) }\nop f(x: T[B, N]) -> y {\n y[b, :] = inner(x[b, :])\n}",
        [f32([1, 3], [2, 4])],
        (1, "1 / u", "b = 1, k = 0", "`u` is 0", "`g(v[k] - 2)`", "`inner(x[b, :])` at <source>:4"),
    ),
    "the library": (
        "op f(x: T[N]) -> y {\n y = std.log(x)\n}",
        [f32(1, -1)],
        (2, "std.log(x)", "log(-1) is NaN", "std/elementwise.ein"),
    ),
    "an update": (
        "op f(x: T[N], k: i64[N]) -> y: T[4] {\n y[k[i]] += log(x[i])\n}",
        [f32(1, 0), np.array([0, 3])],
        (2, "log(x[i])", "-inf", "i = 1"),
    ),
    "an element without updates": (
        "op f(x: T[N], k: i64[N]) -> y: T[3] {\n y[k[i]] max= x[i]\n}",
        [f32(1, 2), np.array([0, 2])],
        (2, "y", "the max of no terms", "y[1]"),
    ),
    "a sum": ("op f(x: T[N]) -> y { y = 1 + sum(x[i]) }", [f32(3e38, 3e38)], (1, "sum(x[i])")),
    "an empty range": (
        "op f(x: T[N], n: i64[B]) -> y { y[b] = mean[i in 0..n[b]](x[i]) }",
        [f32(3, 3), np.array([1, 0])],
        (1, "mean[i in 0..n[b]](x[i])", "0 / 0", "b = 1"),
    ),
    "an index with an origin": (
        "op f(x: T[N]) -> y { y[i < N - 1] = sum[j in i..i + 2](log(x[j])) }",
        [f32(1, 1, 1, 1, 1, 1, 1, -1)],
        (1, "log(x[j])", "j = 7"),
    ),
    "a grad block": (
        "op r(x: T[N]) -> y { y[i] = x[i] }\ngrad r {\n d.x[i] = d.y[i] / x[i]\n}\nop f(x: T[N]) -> y { y = r(x) }",
        [f32(1, 0)],
        (3, "d.y[i] / x[i]", "the gradient of `x`", "i = 1"),
    ),
    "rounding to f16": (
        "op f(x: T[N]) -> y {\n y[i] = x[i] * 1000\n}",
        [np.array([1, 100], np.float16)],
        (2, "y", "rounding `y` to f16 makes inf", "100000 is inf as f16"),
    ),
    "rounding a gradient to f16": (
        "op f(x: T[N]) -> y { y[i] = log(x[i]) }",
        [np.array([1, 2**-20], np.float16)],
        (1, "f", "rounding the gradient of `x` to f16 makes inf", "at [1]"),
    ),
    "an operand that is one ulp out of the domain": (
        "op f(x: T[N]) -> y { y[i] = acos(  # of a cosine\n x[i]) }",
        [f32(1, 1 + 2**-23)],
        (1, "acos(  # of a cosine\n x[i])", "`acos(x[i])` makes", "acos(1.0000001) is NaN"),
    ),
    "an index that is named as the compiler names its own": (
        "op g(v: T[N]) -> r { r[k] = log(v[k]) }\nop f(x: T[B, N]) -> y { y[i1, :] = g(x[i1, :]) }",
        [f32([1, 1], [0, 1])],
        (1, "log(v[k])", "at i1 = 1, k = 0"),
    ),
    "complex": (
        "op f(z: T[N]) -> y { y[i] = log(z[i]) }",
        [np.array([1j, 0], "c8")],
        (1, "log(z[i])", "i = 1"),
    ),
    "early exit": (FORWARDS, [f32(1, -0.5)], (4, "sqrt(x[t, i] + a[i])", "t = 4, i = 1")),
    "early exit, backward": (
        FORWARDS,
        [f32(1, 0)],
        (4, "sqrt(x[t, i] + a[i])", "derivative", "t = 4, i = 1"),
    ),
    "early exit, of which the gradient needs only the step": (
        "op f(x: T[L]) -> y {\n scan t < L {\n y[t] = sqrt(x[t])\n stop if t >= 2\n }\n}",
        [f32(1, 0, 1, 1, 1)],
        (3, "sqrt(x[t])", "derivative", "t = 1"),
    ),
    "early exit, reversed": (
        REVERSED,
        [f32(1, -0.5)],
        (4, "sqrt(x[t, i] + a[i])", "t = 1999999995"),
    ),
    "early exit, reversed and backward": (
        REVERSED,
        [f32(1, 0)],
        (4, "sqrt(x[t, i] + a[i])", "t = 1999999995"),
    ),
}


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize("case", CASES)
def test_it_marks_the_first_cause(case, backend):
    source, inputs, (line, marked, *words) = CASES[case]
    *place, text = found(op(source).on(backend), *inputs)
    assert place == [line, marked], text
    assert [word for word in words if word not in text] == [], text


def test_what_reaches_no_result_is_no_error():
    assert op(MASKED).find_nan(f32([1, np.nan]), np.array([[1, 0]], bool)) is None
    guarded = op("op f(x: T[N]) -> y { a[i] = sqrt(x[i])\n y[i] = where(x[i] > 0, a[i], 0) }")
    assert guarded.find_nan(f32(-1, 0, 4)) is None
    assert op("op f(x: T[N]) -> y { y = argmax[i](log(x[i])) }").find_nan(f32(-1, 0)) is None


def test_wrt_chooses_the_gradients():
    f = op("op f(a: T[], b: T[]) -> y { y = sqrt(a) + b }")
    assert f.find_nan(0.0, 1.0, wrt="b") is f.find_nan(0.0, 1.0, wrt=()) is None
    assert "`a` is 0" in found(f, 0.0, 1.0, wrt="a")[2]


def test_a_subnormal_counts_as_the_zero_that_a_kernel_makes_of_it():
    assert (
        "log(0) is -inf" in found("op f(x: T[N]) -> y { y[i] = log(exp(x[i])) }", f32(1, -100))[2]
    )


def test_derived_ops_and_other_backends(gpu):
    root = op("op f(x: T[N]; shift = 0.0) -> y { y[i] = sqrt(x[i] + shift) }")
    assert "example = 1, i = 0" in found(root.vmap(), f32([1, 1], [-1, 1]))[2]
    assert "the output `d_x`" in found(root.grad(), f32(1, 0), f32(1, 1))[2]
    assert "i = 1" in found(root.on(gpu), f32(2, 1), shift=-1.5)[2]
    assert "`x2` already holds inf" in found(es.std.concat, [f32(1), f32(2), f32(np.inf)])[2]
    # The first derivative of x ** 1.5 is finite at 0, and the second is not.
    power = op("op f(x: T[N]) -> y {\n y[i] = x[i] ** 1.5\n}")
    assert power.find_nan(f32(0, 1)) is None
    assert found(power.grad(), f32(0, 1), f32(1, 1))[:2] == (2, "x[i] ** 1.5")


@pytest.mark.parametrize("direction", ["", "reversed"])
def test_a_long_scan_is_not_followed_step_by_step(direction, monkeypatch):
    visits, visit = [], blame._Blame._stage
    monkeypatch.setattr(blame._Blame, "_stage", lambda *a, **k: visits.append(visit(*a, **k)))
    before, last = ("t + 1", "0") if direction else ("t - 1", "L - 1")
    x = np.ones(100_000, np.float32)
    x[40_000] = -1
    source = f"op f(x: T[L]) -> y {{ scan t < L {direction} {{ h[t] = tanh((h[{before}] ?? 0) + sqrt(x[t])) }}\n y = h[{last}] }}"
    assert "t = 40000" in found(source, x)[2] and len(visits) < 100


def test_large_tensors_are_evaluated_where_they_are_read(monkeypatch):
    runs, record = [], recording.Recording._record
    monkeypatch.setattr(recording, "_LARGE_BYTES", 0)
    monkeypatch.setattr(blame, "_BUDGET", 1 << 12)
    monkeypatch.setattr(
        recording.Recording, "_record", lambda run, body: runs.append(run) or record(run, body)
    )
    q, k, v = (normal(64, 4, dtype=np.float32, seed=seed) for seed in range(3))
    q[40, 2] = k[9, 2] = 1e30
    _, marked, text = found(TOUR.causal_attention, q, k, v)
    assert marked == "q[*b, i, c] * k[*b, j, c]" and "i = 40, j = 9, c = 2" in text
    assert max(array.size for array in runs[0].arrays.values()) < 64 * 64


def test_the_page_shows_what_it_prints(capsys):
    page = (ROOT / "docs" / "debugging.md").read_text("utf-8")
    examples = re.findall(r"```python\n([^`]*find_nan[^`]*)```\s*```text\n(.*?)```", page, re.S)
    assert len(examples) == 2
    for code, printed in examples:
        exec(code, {"es": es, "np": np})
        assert capsys.readouterr().out == printed
