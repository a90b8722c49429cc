"""Checks become assertions, which are then made cheap. What is left is pure."""

import numpy as np
import pytest
from ir_support import assert_body, program
from support import close, normal, op

import einsmith as es
from einsmith.frontend.ir import program as ir
from einsmith.lowering.passes.assertions import simplify_assertions

SIGNATURE = "(x: f32[8], w: f32[8, 3], ids: i64[4], ok: bool[4], n: u8[4]) -> y"


def assertions(given):
    return ir.Program(given.inputs, tuple(s for s in given.body if isinstance(s, ir.Assert)), ())


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        (
            "y[i] = where(ok[i], x[ids[i]], 0)",
            """
            y[i < 4]: f32 = select(ok[i], x[clamp(ids[i], 8)], 0)
            assert 0 <= ids[i0] < 8 for i0 < 4 if ok[i0]
            """,
        ),
        (
            "y[i] = sum[k in 0..n[i]](x[k])",
            """
            assert 0 <= k < 8 for i < 4, k in 0..i64(n[i]) within 255
            y[i < 4]: f32 = sum[k in 0..i64(n[i]) within 255](x[k])
            """,
        ),
        (
            "y[i] = sum[k in 0..minimum(n[i], 8)](x[k])",
            "y[i < 4]: f32 = sum[k in 0..minimum(i64(n[i]), 8) within 8](x[k])",
        ),
    ],
)
def test_a_read_is_split_from_its_check(body, expected):
    assert_body(program(SIGNATURE, body), expected)


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("y[i, d] = w[ids[i], d]", "assert 0 <= ids[i0] < 8 for i0 < 4"),
        ("y[i] = x[ids[i]] + w[ids[i], 0]", "assert 0 <= ids[i0] < 8 for i0 < 4"),
        ("y[i] = where(ok[i], x[ids[i]], -x[ids[i]])", "assert 0 <= ids[i0] < 8 for i0 < 4 if ok[i0]\nassert 0 <= ids[i0] < 8 for i0 < 4 if not(ok[i0])"),
        ("e[i] = x[ids[i]]\ny[i] = where(ok[i], e[i], 0)", "assert 0 <= ids[i0] < 8 for i0 < 4 if ok[i0]"),
        ("e[i] = x[ids[i]]\ny[i] = where(ok[i], e[i], -e[i])", "assert 0 <= ids[i0] < 8 for i0 < 4"),
        ("e[i] = x[ids[i]]\ny = e[2]", "assert 0 <= ids[2] < 8"),
        ("e[i] = sum[k in 0..n[i]](x[k])\ny = x[0]", ""),
        ("y[i] = x[ids[i]] ?? 0", ""),
        ("y[i, d] = where(d > 1, w[ids[i], d], 0)", "assert 0 <= ids[i0] < 8 for i0 < 4"),
        ("y[i, d] = where(d > i, w[ids[i], d], 0)", "assert 0 <= ids[i0] < 8 for i0 < 4, i1 < 3 if i0 < i1"),
        ("y[i] = sum[k in 0..n[i]](x[k])", "assert 0 <= minimum(i64(n[i]) - 1, 8) < 8 for i < 4 if i64(n[i]) >= 1"),
        ("scan t < 4 { y[t, d] = w[ids[t], d] + (y[t - 1, d] ?? 0) }", "assert 0 <= ids[t] < 8 for t < 4"),
    ],
)  # fmt: skip
def test_only_the_assertions_that_decide_are_left(body, expected):
    assert_body(assertions(simplify_assertions(program(SIGNATURE, body))), expected)


def test_an_assertion_on_the_state_of_a_scan_stays_in_it():
    body = "scan t < 5 { y[t] = ids[y[t - 1] ?? 0] }"
    assert_body(
        simplify_assertions(program(SIGNATURE, body)),
        """
        scan t < 5 {
            assert 0 <= y[t - 1] < 4 for t < 5
            y[t < 5]: i64 = ids[clamp(y[t - 1], 4)]
        }
        """,
    )


def test_a_gradient_keeps_the_assertions_on_what_it_reads():
    f = op("op f(x: T[N], w: T[M], ids: i64[M]) -> y { y[i] = x[ids[i]] + w[i] }")
    arguments = normal(3), normal(2), np.array([0, 7]), np.ones(2)
    close(f.grad("w")(*arguments), [1, 1])
    with pytest.raises(es.BoundsError, match="index 7"):
        f.grad("x")(*arguments)


@pytest.mark.parametrize("gather", ["e[i] = x[ids[i]]", "e = std.embedding(table, ids)"])
def test_a_masked_gather_in_an_earlier_statement_raises_nothing_in_a_gradient(on, gather):
    read = "e[i]" if "x[" in gather else "e[i, 0]"
    body = f"table[n, d < 1] = x[n]\n{gather}\ny[i] = where(ids[i] >= 0, {read}, 0)"
    f = on(op(f"op f(x: T[N], ids: i64[M]) -> y {{\n{body}\n}}"))
    y, pull = f.vjp(np.array([np.nan, 2, 3]), np.array([2, -1, 1, 2]))
    close(y, [3, 0, 2, 3])
    close(pull(1.0)["x"], [0, 1, 2])


@pytest.mark.parametrize("term", ["x[k]", "x[2 * k]", "x[ids[k % M] + k // 2]", "x[k] * w[j]"])
@pytest.mark.parametrize("rows", [3, 40_000])
@pytest.mark.parametrize("backend", ["cpu", "cuda-sim"])
def test_an_endless_range_is_refused_before_it_runs(backend, term, rows):
    head = "op f(x: T[N], w: T[J], ids: i64[M], ends: i64[M]) -> y"
    f = op(f"{head} {{ y[i, j < J] = sum[k in 0..ends[i]]({term}) }}").on(backend)
    ends = np.ones(rows, np.int64)
    ends[-2] = 2**45
    with pytest.raises(es.BoundsError, match="axis 0 of `x`"):
        f(normal(9), normal(2), np.zeros(rows, np.int64), ends)


def test_a_size_is_checked_when_compiling():
    f = op("op f(x: T[N]; k: int) -> y { y[i < bounded(k, N)] = x[i] }")
    close(f(np.arange(4.0), k=2), [0, 1])
    with pytest.raises(es.BoundsError, match="`k` is 4, but must be at least 0 and less than 4"):
        f(np.arange(4.0), k=4)
