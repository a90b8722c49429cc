"""Scans, ragged bounds and `first`."""

import numpy as np
import pytest
from support import close, integers, normal, op, same

import einsmith as es


def test_an_rnn(on):
    f = on(
        op("""
        op rnn(x: T[L, B, H], u: T[H, H]) -> h {
            scan t < L { h[t, b, j] = tanh(x[t, b, j] + sum((h[t - 1, b, k] ?? 0) * u[k, j])) }
        }""")
    )
    x, u, states = normal(6, 14, 19), normal(19, 19) / 4, [np.zeros((14, 19))]
    for step in x:
        states.append(np.tanh(step + states[-1] @ u))
    close(f(x, u), states[1:])
    es.check_grads(f, x, u)


@pytest.mark.parametrize("steps", [0, 1, 2, 23])
def test_a_reversed_scan_along_the_last_axis(on, steps):
    f = op("op f(x: T[B, L]) -> y { scan t < L reversed { y[b, t] = x[b, t] + y[b, t + 1] ?? 0 } }")
    x = normal(10, steps)
    y, pull = on(f).vjp(x)
    close(y, x[:, ::-1].cumsum(1)[:, ::-1])
    close(pull(x)["x"], x.cumsum(1))


def test_several_tensors_and_a_window_of_two(on):
    f = on(
        op("""
        op f(x: T[L, B]) -> last {
            scan t < L {
                a[t, i] = x[t, i] + (b[t - 1, i] ?? 1) * 0.5
                b[t, i] = sin(a[t, i]) - a[t - 2, i] ?? 0
            }
            last[i] = b[L - 1, i] + a[L - 2, i]
        }""")
    )
    x, a, b = normal(13, 9), [0, 0], 1
    for step in x:
        a.append(step + b * 0.5)
        b = np.sin(a[-1]) - a[-3]
    close(f(x), b + a[-2])
    es.check_grads(f, x, order=2)


def test_a_step_may_read_its_whole_history(on):
    f = on(
        op(
            "op solve(m: T[N, N], b: T[N]) -> x { scan i < N { x[i] = (b[i] - sum[j in 0..i](m[i, j] * x[j])) / m[i, i] } }"
        )
    )
    m, b = normal(20, 20) + 6 * np.eye(20), normal(20)
    close(f(m, b), np.linalg.solve(np.tril(m), b))
    es.check_grads(f, m, b, order=2)


def test_a_step_chosen_by_data(on):
    f = on(
        op(
            "op depth(w: T[N], parent: I[N]) -> y { scan i < N { y[i] = w[i] + y[parent[i]] ?? 0 } }"
        )
    )
    w = np.array([1.0, 2, 4, 8, 16])
    y, pull = f.vjp(w, [-1, 0, 0, 2, 3])
    same(y, [1, 3, 5, 13, 29])
    same(pull(1.0)["w"], [5, 1, 3, 2, 1])
    with pytest.raises(es.BoundsError, match="has not run yet"):
        f(w, [-1, 0, 3, 2, 3])


def test_an_integer_recurrence_in_nested_scans(on):
    f = op("""
        op edits(a: I[M], b: I[N]) -> distance {
            scan i < M + 1 {
                scan j < N + 1 {
                    d[i, j] = where(i == 0 or j == 0, i + j, minimum(
                        d[i - 1, j - 1] + (a[i - 1] != b[j - 1]),
                        1 + minimum(d[i - 1, j], d[i, j - 1]),
                    ))
                }
            }
            distance = d[M, N]
        }""")
    assert on(f)(list(b"intention"), list(b"execution")) == 5


def test_a_scatter_in_a_scan(on):
    f = on(
        op("""
        op flow(x: T[N], goes: I[L, N]) -> y {
            let arrived: T[L, N]
            scan t < L {
                arrived[t, goes[t, i]] += where(t == 0, x[i], kept[t - 1, i])
                kept[t, i] = sin(arrived[t, i])
            }
            y[i] = kept[L - 1, i]
        }""")
    )
    expected = x = normal(6)
    for row in (goes := integers(6, 4, 6)):
        expected = np.sin(np.bincount(row, expected, 6))
    close(f(x, goes), expected)
    es.check_grads(f, x, goes, order=2)


@pytest.mark.parametrize("kind", ["sum", "prod", "max", "mean", "logsumexp"])
def test_bounds_from_data(on, kind):
    f = on(
        op(
            f"op f(x: T[N, D], lo: I[M], hi: I[M]) -> y {{ y[m, d] = {kind}[p in lo[m]..hi[m]](x[p, d]) }}"
        )
    )
    x, lo, hi = normal(30, 5), np.array([0, 4, 29, 3, 9, 99]), np.array([30, 5, 30, 22, 9, -99])
    reduce = np.logaddexp.reduce if kind == "logsumexp" else getattr(np, kind)
    empty = {"sum": 0, "prod": 1, "mean": np.nan}.get(kind, -np.inf)
    close(f(x, lo, hi), [reduce(x[a:b], axis=0) if a < b else [empty] * 5 for a, b in zip(lo, hi)])
    es.check_grads(f, x, lo, hi)
    with pytest.raises(es.BoundsError, match="index 30"):
        f(x, lo, hi + 1)


def test_nothing_outside_the_bounds_leaks_in(on):
    f = op("op f(p: T[L, L], v: T[L, E]) -> y { y[i, e] = sum[j in 0..i + 1](p[i, j] * v[j, e]) }")
    p, v = np.where(np.tri(37), normal(37, 37), np.nan), normal(37, 21)
    expected = np.tril(p) @ v
    v[-1] = expected[-1] = np.nan
    close(on(f)(p, v), expected)


def test_a_sliding_window_and_its_argmax(on):
    f = op(
        "op f(x: T[N]) -> (y, at) {\n y[i < N] = sum[j in maximum(i - 11, 0)..i + 1](x[j])\n at[i < N] = argmax[j in i..N](x[j]) }"
    )
    x = normal(50)
    y, at = on(f)(x)
    close(y, np.convolve(x, np.ones(12))[:50])
    same(at, [i + x[i:].argmax() for i in range(50)])


def test_a_reduction_inside_a_ragged_one(on):
    f = on(
        op("op f(x: T[N, D], n: I[M]) -> y { y[m] = sum[p in 0..n[m]](tanh(sum(x[p, d]) * m)) }")
    )
    x, n = normal(9, 12), np.array([9, 0, 4, 7])
    close(f(x, n), [np.tanh(x[:k].sum(1) * m).sum() for m, k in enumerate(n)])
    es.check_grads(f, x, n)


def test_first_stops_at_the_first_true(on):
    f = op("""
        op f(x: T[M, N], ids: I[N]) -> (at, late, safe) {
            at[m] = first(x[m, n] > 1)
            late[m] = first[n in m..N](x[m, n] > 1)
            safe = first[n < N](x[0, ids[n]] > 1)
        }""")
    x = normal(19, 7)
    x[0, 2] = 5
    at, late, safe = on(f)(x, np.array([2, 99, 99, 99, 99, 99, 99]))
    same(at, [next((n for n in range(7) if row[n] > 1), 7) for row in x])
    same(late, [next((n for n in range(m, 7) if row[n] > 1), 7) for m, row in enumerate(x)])
    assert safe == 0


@pytest.mark.parametrize(
    "body",
    [
        "y[m] += x[p] for m < M, p in at[m]..at[m]",
        "y[m] += x[p] for m < M, p in at[m]..at[m] if x[at[m]] > 0",
        "y[m] += x[p] for m < M, p in at[m]..at[m] + 1 if false",
        "y[m] += x[p] for m < M, q in 0..at[at[m]], p in at[m]..at[m]",
        "y[m] = sum[q in 0..at[at[m]], p in at[m]..at[m]](x[p])",
    ],
)
@pytest.mark.sampled(2)
def test_a_range_from_data_that_is_plainly_empty(on, body):
    y, pull = on(op(f"op f(x: T[N], at: I[M]) -> y: T[M] {{ {body} }}")).vjp(normal(4), [2, 0, 1])
    same(y, [0, 0, 0])
    same(pull(1.0)["x"], [0, 0, 0, 0])


@pytest.mark.parametrize(("kind", "neutral"), [("sum", 0), ("prod", 1)])
@pytest.mark.parametrize("over", ["k in 1..ends[ids[i]]", "j < 2, k in 0..ends[ids[i] + j]"])
def test_a_reduction_of_its_neutral_element_still_checks_its_range(on, kind, neutral, over):
    body = f"y[i] = x[i] + {kind}[{over}](T({neutral}))"
    f, x = on(op(f"op f(x: T[N], ends: I[M], ids: I[N]) -> y {{ {body} }}")), normal(2)
    y, pull = f.vjp(x, [3, 0, 5], [0, 1])
    same(y, x + neutral)
    same(pull(x)["x"], x)
    with pytest.raises(es.BoundsError):
        f(x, [3, 0, 5], [0, 7])


@pytest.mark.parametrize("shape", [(3, 5, 5), (4, 12, 12), (2, 37, 37)])
@pytest.mark.pitfall
def test_the_gradient_of_cholesky_uses_no_step_that_has_not_run(on, shape):
    f = op("""
        op cholesky(a: T[B, N, N]) -> l {
            scan j < N {
                rest[b, i, j] = a[b, i, j] - sum[k in 0..j](l[b, i, k] * l[b, j, k])
                l[b, i, j] = where(i < j, 0, rest[b, i, j] * rsqrt(rest[b, j, j]))
            }
        }""")
    m, seed = normal(*shape), normal(*shape, seed=1)
    a = m @ m.mT + shape[1] * np.eye(shape[1])
    factor = np.linalg.cholesky(a)
    y, pull = on(f).vjp(a)
    close(y, factor)
    # The usual formula is for a symmetric input, and the op reads only the lower triangle.
    inverse, lower = np.linalg.inv(factor), np.tri(shape[1]) - np.eye(shape[1]) / 2
    full = inverse.mT @ (factor.mT @ np.tril(seed) * lower) @ inverse
    close(pull(seed)["a"], (full + full.mT) * lower)


@pytest.mark.parametrize(
    "term",
    [
        "sum[s in 0..t, k](w[j, k] * h[s, k]) / L",
        "sum[s in 0..t, k](w[j, k] * x[t, s] * rsqrt(h[s, k])) / L",
        "sum[s in 0..t](x[j, s] * sum(w[j, k] * log(h[s, k]))) / L",
        "sum[s in 0..t](sin(sum((h[t - 1, (j + k) % L] ?? 1) * log(h[s, k])) / L)) / L",
        "where(up[t] < t and up[t] >= 0, sum(w[j, k] * log(h[up[t], k])), 0)",
        "where(up[t] < t and up[t] >= 0, sum(w[j, k] * tanh(sum[n](w[k, n] * h[up[t], n]))), 0)",
    ],
)
@pytest.mark.pitfall
def test_gradients_through_the_whole_history(on, term):
    f = op(f"""
        op f(x: T[L, L], w: T[L, L], up: i64[L]) -> h {{
            scan t < L {{ h[t, j] = 2 + sin(x[t, j] + {term}) }}
        }}""")
    es.check_grads(on(f), normal(12, 12), normal(12, 12, seed=1) / 4, integers(12, 12))


@pytest.mark.parametrize("key", ["log(h[s, k])", "h[s, k] * rsqrt(sum[n](h[s, n] ** 2))"])
@pytest.mark.pitfall
def test_gradients_of_attention_to_earlier_steps(on, key):
    f = op(f"""
        op f(x: T[L, J, K]) -> h {{
            scan t < L {{
                q[t, j, k] = x[t, j, k] + (h[t - 1, k] ?? 0)
                score[t, j, s < L] = where(s < t, sum(q[t, j, k] * {key}), 0)
                h[t, k] = 2 + sin(x[t, 0, k] + mean(sin(score[t, j, s])))
            }}
        }}""")
    es.check_grads(on(f), normal(12, 10, 11), order=2)


HALVING = """
    p[{b}, t] = (v[{b}, t - 1] ?? 1) + 1
    {inside}
    v[{b}, t] = p[{b}, t] / 2
"""
"""Neither tensor gives the other a range. Every `p` is 2, and every `v` is 1."""


@pytest.mark.parametrize("rows", [1, 3])
@pytest.mark.parametrize(
    ("b", "inside", "after"),
    [
        ("b", "h[b, t] = x[b, t] / p[b, t]", ""),
        ("b", "h[c, t] = x[c, t] / (2 * (v[c, t - 1] ?? 1))", ""),
        ("b", "w[b, t] = 2 * p[b, t]", "h[b, t] = 2 * x[b, t] / w[b, t]"),
        ("b", "n[t] = sum(p[c, t] + 0 * x[c, t])", "h[b, t] = x[b, t] * B / n[t]"),
        ("b", "", "if B > 9 { h[b < 7, t] = p[b, t] } else { h[b, t] = x[b, t] / p[b, t] }"),
        ("b", "", "let h: T[B, L]\n h[b, t] += x[b, t] / p[b, t]"),
        ("*b", "h[*b, t] = x[*b, t] / p[*b, t]", ""),
    ],
)
def test_an_index_takes_its_range_from_a_reader_of_the_scan(on, b, inside, after, rows):
    body = HALVING.format(b=b, inside=inside)
    f = op(f"op f(x: T[{b.upper()}, L]) -> h {{ scan t < L {{ {body} }}\n {after} }}")
    x = normal(rows, 2, 4) if b == "*b" else normal(rows, 4)
    y, pull = on(f).vjp(x)
    close(y, x / 2)
    close(pull(x)["x"], x / 2)


def test_a_definition_gives_the_range_before_a_reader_does(on):
    f = op("""
        op f(x: T[B, L]) -> (p, h) {
            scan t < L {
                p[b, t] = v[b, t - 1] ?? 0
                h[b < 2, t] = p[b, t]
                v[b, t] = p[b, t] + x[b, t]
            }
        }""")
    x = normal(5, 4)
    p, h = on(f)(x)
    close(p, x.cumsum(1) - x)
    same(h, p[:2])


@pytest.mark.parametrize(
    ("inside", "after"),
    [
        ("h[b, t] = v[b, t - 1] ?? x[0, t]", ""),
        ("", "h[t] = sum(v[b, t]) + sum(x[b, t])"),
        ("g[b < 2, t] = p[b, t]", "h[b, t] = x[b, t] * v[b, t]"),
    ],
)
def test_an_index_of_a_scan_without_one_range_is_refused(inside, after):
    body = HALVING.format(b="b", inside=inside)
    with pytest.raises(es.CompileError, match="`b` has no range"):
        op(f"op f(x: T[B, L]) -> h {{ scan t < L {{ {body} }}\n {after} }}")(normal(3, 4))
