"""Large programs compile, and those past a limit are refused before any work."""

import sys
import threading

import numpy as np
import pytest
from support import close, kernel, normal, op

import einsmith as es
from einsmith.lowering.schedule import tiling

OP = "op f(x: T[N]) -> y {{\n{}\n}}"


def chain(count, step):
    lines = (f"t{n + 1}[i] = {step.format(f't{n}')}" for n in range(count))
    return op(OP.format("\n".join(["t0 = x", *lines, f"y = t{count}"])))


def functions(count, body):
    calls = "".join(f"fn g{n + 1}(a) = {body.format(f'g{n}')}\n" for n in range(count))
    return f"fn g0(a) = a + 1\n{calls}{OP.format(f'y[i] = g{count}(x[i])')}"


@pytest.mark.full
def test_two_thousand_statements():
    x = expected = normal(16)
    for _ in range(2000):
        expected = expected * 0.999 + x
    close(chain(2000, "{}[i] * 0.999 + x[i]")(x), expected)


def test_the_search_for_fusions_grows_linearly(monkeypatch):
    counts, best = [], tiling.Tiler.best
    monkeypatch.setattr(tiling.Tiler, "best", lambda *args: counts.append(1) or best(*args))
    totals = []
    for count in (40, 120):
        kernel(chain(count, "{0}[i] - mean({0}[j] * x[j])"), normal(40))
        totals.append(len(counts))
        counts.clear()
    assert totals[1] < 4 * totals[0]


def test_deep_nesting_compiles_from_a_deep_stack_on_any_thread():
    found, limit = [], sys.getrecursionlimit()

    def descend(levels):
        if levels:
            return descend(levels - 1)
        found.append(op(OP.format("y[i] = " + "abs(1 + " * 240 + "x[i]" + ")" * 240))([1.0]))
        found.append(op(functions(200, "{}(a)"))([1.0]))

    thread = threading.Thread(target=descend, args=(limit - 100,))
    thread.start()
    thread.join()
    assert np.ravel(found).tolist() == [241, 2] and sys.getrecursionlimit() == limit


def test_an_index_that_shares_its_parts_is_not_expanded():
    steps = "".join(f"a{n + 1} = (a{n} * a{n} + a{n} // 2) % {n + 50}\n" for n in range(40))
    f, at = op(f"fn g(a0) {{\n{steps}a40\n}}\n" + OP.format("y[i < N] = x[g(i)]")), np.arange(99)
    for n in range(40):
        at = (at * at + at // 2) % (n + 50)
    close(f(normal(99)), normal(99)[at])


@pytest.mark.parametrize(
    ("source", "words"),
    [
        (lambda: "#" * 5_000_000, "more than 4,194,304 characters"),
        (
            lambda: OP.format("y = " + "(" * 100_000 + "x" + ")" * 100_000),
            r"500 levels deep\n.*:2:504",
        ),
        (lambda: OP.format("y[i] = x[i]" + " + 1" * 600), "each operator in a row is a level"),
        (lambda: functions(600, "{}(a)"), "more than 500 levels"),
        (lambda: functions(40, "{0}({0}(a))"), "more than 2,000,000 terms"),
        (lambda: "fn a(x) = b(x)\nfn b(x) = a(x)", "recursive: a -> b -> a"),
        (lambda: OP.format("y[*s < 0 * range(70) + 1] = x[0]"), "more than 32 indices"),
        (lambda: OP.format("let z: T[" + "1, " * 70 + "]\ny = x"), "more than 32 axes"),
        (
            lambda: OP.format("const a = range(1000)\nconst b = (*a, *a)\ny = x"),
            "at most 1024 elements",
        ),
    ],
)
def test_past_a_limit(source, words):
    with pytest.raises(es.Error, match=words):
        es.compile(source()).f(normal(3))
