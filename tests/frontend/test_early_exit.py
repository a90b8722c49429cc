"""`stop if`, against the same iterations as Python loops."""

import numpy as np
import pytest
from support import close, gradients, jobs, kernel, lower, normal, op, passes, same, shaped

import einsmith as es
from einsmith.frontend.ir import rewrite

HERON = """
op heron(a: T[N]; tolerance = 1e-9) -> root {
    scan t < 2000000000 {
        x[t, i] = ((x[t - 1, i] ?? 1) + a[i] / (x[t - 1, i] ?? 1)) / 2
        stop if max(abs(x[t, i] ** 2 - a[i])) < tolerance
    }
    root[i] = x[1999999999, i]
}
"""
heron = op(HERON)
ROWS = np.array([[2.0, 3.0, 5.0], [1.0, 1.0, 1.0], [9e4, 0.5, 7.0], [4.0, 30.0, 0.1]])


def heron_steps(a, tolerance):
    """The last state, and its derivative by `a`."""
    x, slope = np.ones_like(a), np.zeros_like(a)
    while True:
        x, slope = (x + a / x) / 2, (slope + 1 / x - a * slope / x**2) / 2
        if np.abs(x**2 - a).max() < tolerance:
            return x, slope


@pytest.mark.parametrize("tolerance", [1e9, 0.5, 1e-9])
def test_value_and_gradient_are_those_of_the_steps_that_ran(on, tolerance):
    root, slope = heron_steps(ROWS[0], tolerance)
    close(on(heron)(ROWS[0], tolerance=tolerance), root)
    close(gradients(on(heron), ROWS[0], tolerance=tolerance)["a"], slope)


def test_a_complex_state(on):
    a = np.array([[3 + 4j, -5 - 12j], [1 + 0j, 4 + 0j]])
    np.testing.assert_allclose(on(heron)(a[0]), np.sqrt(a[0]))
    np.testing.assert_allclose(on(heron.vmap())(a), np.sqrt(a))
    np.testing.assert_allclose(gradients(on(heron), a[0])["a"], np.conj(0.5 / np.sqrt(a[0])))


def test_it_has_every_derivative():
    es.check_grads(heron, ROWS[0], order=2)


@pytest.mark.parametrize("how", ["vmap", "slices"])
def test_each_example_stops_by_itself(on, how):
    sliced = "op rows(a: T[B, N]; tolerance = 1.0) -> y { y[b, :] = heron(a[b, :], tolerance = tolerance) }"
    f = on(heron.vmap() if how == "vmap" else op(HERON + sliced))
    roots, slopes = zip(*(heron_steps(row, 0.5) for row in ROWS))
    close(f(ROWS, tolerance=0.5), roots)
    close(gradients(f, ROWS, tolerance=0.5)["a"], slopes)


@pytest.mark.sampled(2)
def test_a_batch_of_gradients_and_of_batches(on):
    roots, slopes = map(np.array, zip(*(heron_steps(row, 0.5) for row in ROWS)))
    close(on(heron.grad("a").vmap())(ROWS, np.ones_like(ROWS), tolerance=0.5), slopes)
    twice = on(heron.vmap().vmap())
    close(twice(ROWS.reshape(2, 2, 3), tolerance=0.5), roots.reshape(2, 2, 3))


def test_a_batch_of_cotangents(on):
    jacobian = on(heron.grad("a").vmap((None, 0)))(ROWS[0], np.eye(3), tolerance=0.5)
    close(jacobian, np.diag(heron_steps(ROWS[0], 0.5)[1]))


def test_a_batch_has_every_derivative():
    es.check_grads(heron.vmap(), ROWS[[0, 1, 3]], order=2, tolerance=0.5)


@pytest.mark.parametrize("limit", [0.5, 4.0, 100.0])
@pytest.mark.parametrize("reverse", [False, True])
def test_later_steps_read_as_copies(on, reverse, limit):
    f = on(
        op(f"""
        op f(x: T[L]; limit: float) -> (h, y) {{
            scan t < L {"reversed" * reverse} {{
                h[t] = (h[t {"+" if reverse else "-"} 1] ?? 0) + x[t] ** 2
                stop if h[t] > limit
            }}
            y = h[2] + (h[L] ?? 7)
        }}""")
    )
    x = np.array([1.0, 0.5, 2.0, 1.5, 1.0, 0.9])
    order = slice(None, None, -1 if reverse else 1)
    totals = np.cumsum(x[order] ** 2)
    last = min([*np.flatnonzero(totals > limit), 5])
    step = np.minimum(np.arange(6), last)
    h, y = f(x, limit=limit)
    close(h, totals[step][order])
    close(y, totals[step][order][2] + 7)
    readers = (step[:, None] >= np.arange(6)).sum(0)
    close(f.vjp(x, limit=limit)[1]((1.0, 0.0))["x"], 2 * x * readers[order])


@pytest.mark.parametrize("length", [0, 1, 2])
def test_short_scans(on, length):
    f = op("op f(x: T[L]) -> h { scan t < L { h[t] = x[t] * 2\n stop if x[t] > 0 } }")
    same(on(f)(np.arange(1.0, length + 1)), [2.0] * length)


def test_the_length_may_vary(on):
    f = on(
        op("""
        op f(a: T[]; steps: int) -> y {
            scan t < steps {
                x[t] = (x[t - 1] ?? 1) * a
                stop if x[t] > 1e5
            }
            y = x[steps - 1]
        }""")
    )
    for steps in (10, 12, 14, 40, 2_000_000_000, 1_900_000_000):
        n = min(steps, 17)
        close(f(np.array(2.0), steps=steps), 2.0**n)
        close(gradients(f, np.array(2.0), steps=steps)["a"], n * 2.0 ** (n - 1))


FOLLOW = """
op follow(links: i64[N], w: T[N], start: i64[]) -> total {
    let at: i64[1000]
    scan t < 1000 {
        at[t] = links[at[t - 1] ?? start]
        seen[t] = w[at[t - 1] ?? start]
        s[t] = (s[t - 1] ?? 0) + seen[t] + sum[k in 0..at[t]](0 * w[k])
        stop if at[t] < 0
    }
    total = s[999] + seen[998]
}
"""


@pytest.mark.pitfall
def test_a_step_that_never_runs_raises_nothing(on):
    links, w = np.array([2, -1, 3, 1, 9]), np.array([1.0, 10.0, 100.0, 1000.0, 5.0])
    f = on(op(FOLLOW))
    same(f(links, w, 0), 1121.0)
    same(gradients(f, links, w, 0)["w"], [1, 2, 1, 1, 0])
    same(f.vmap((None, None, 0))(links, w, np.array([1, 0, 3])), [20.0, 1121.0, 1020.0])
    with pytest.raises(es.BoundsError):
        f(links, w, 4)


def test_an_input_may_be_shorter_than_the_scan(on):
    f = op("""
    op f(x: T[N]) -> y {
        scan t < 2000000000 {
            v[t] = x[t]
            stop if v[t] < 0
        }
        y = v[1999999999]
    }""")
    same(on(f)(np.array([1.0, -2.0, 3.0])), -2.0)
    with pytest.raises(es.BoundsError):
        on(f)(np.array([1.0, 2.0]))


def test_the_last_step_keeps_its_bits_and_its_type(on):
    f = op("""
    op f(x: T[N]) -> y {
        let h: T[100, N]
        scan t < 100 {
            h[t, i] = h[t - 1, i] ?? x[i]
            stop if t == 3
        }
        y[i] = h[99, i]
    }""")
    for x in (
        np.array([-0.0, np.nan, -np.inf, 1.5], "f2"),
        np.array([-0.0, np.nan, -np.inf, 1.5], "f4"),
        np.array([-128, 5], "i1"),
        np.array([True, False]),
    ):
        y = on(f)(x)
        same(y, x, x.dtype)
        assert np.signbit(y[0]) == np.signbit(x[0])


RANK = """
op rank(source: i64[E], target: i64[E], weight: T[E], start: T[N]) -> y {
    let pushed: T[2000000000, N]
    scan t < 2000000000 {
        pushed[t, target[e]] += weight[e] * (r[t - 1, source[e]] ?? start[source[e]])
        r[t, n] = start[n] + pushed[t, n]
        stop if all(abs(r[t, n] - (r[t - 1, n] ?? start[n])) < 1e-12)
    }
    y[n] = r[1999999999, n] + pushed[1999999999, n]
}
"""
GRAPH = np.array([0, 1, 2, 2, 3]), np.array([1, 2, 0, 3, 0]), np.full(5, 0.3), normal(4)


def test_a_scan_with_a_scatter(on):
    source, target, weight, start = GRAPH
    matrix = np.zeros((4, 4))
    matrix[target, source] = weight
    inverse = np.linalg.inv(np.eye(4) - matrix)
    close(on(op(RANK))(*GRAPH), 2 * inverse @ start - start)
    close(gradients(on(op(RANK)), *GRAPH)["start"], 2 * inverse.sum(0) - 1)


NESTED = """
op f(a: T[S]) -> y {
    scan s < S {
        scan t < 2000000000 {
            x[s, t] = (x[s, t - 1] ?? ((x[s - 1, 1999999999] ?? 0) + a[s])) * 0.5
            stop if x[s, t] < 1
        }
        total[s] = (total[s - 1] ?? 0) + x[s, 1999999999] ** 2
        STOP
    }
    y = total[S - 1] + x[S - 1, 1999999999]
}
"""


@pytest.mark.sampled(2)
@pytest.mark.parametrize("limit", [None, 0.9])
def test_scans_nest(on, limit):
    a = np.array([100.0, 0.3, 7.0, 1000.0, 2.5])
    x, total, slope, d_total = 0, 0, np.zeros(5), np.zeros(5)
    for s in range(5):
        x, slope = (x + a[s]) / 2, (slope + np.eye(5)[s]) / 2
        while x >= 1:
            x, slope = x / 2, slope / 2
        total, d_total = total + x**2, d_total + 2 * x * slope
        if limit and total > limit:
            break
    f = on(op(NESTED.replace("STOP", f"stop if total[s] > {limit}" if limit else "")))
    close(f(a), total + x)
    close(gradients(f, a)["a"], d_total + slope)


def test_a_solver_is_called_at_each_step(on):
    f = op(f"""{HERON}
    op f(a: T[L, N]) -> h {{
        scan t < L {{
            u[t, i] = a[t, i] + (h[t - 1, i] ?? 0)
            h[t, :] = heron(u[t, :], tolerance = 0.5)
        }}
    }}""")
    states, slopes = [np.zeros(3)], []
    for row in ROWS:
        root, slope = heron_steps(row + states[-1], 0.5)
        states.append(root)
        slopes.append(slope)
    close(on(f)(ROWS), states[1:])
    cotangent, expected = 0, []
    for slope in reversed(slopes):
        expected.append(cotangent := (1 + cotangent) * slope)
    close(gradients(on(f), ROWS)["a"], expected[::-1])


@pytest.mark.parametrize("reverse", [False, True])
def test_a_rule_runs_at_each_step_that_ran(on, reverse):
    f = op(f"""
    op halve(x: T[N]) -> y {{ y[i] = x[i] / 2 }}
    grad halve {{ d.x[i] = d.y[i] * 3 + x[i] }}
    op f(a: T[N]) -> y {{
        scan t < 2000000000 {"reversed" * reverse} {{
            h[t, :] = halve(h[t {"+" if reverse else "-"} 1, :] ?? a)
            stop if max(h[t, i]) < 1
        }}
        y[i] = h[{0 if reverse else 1999999999}, i]
    }}""")
    a = np.array([[3.0, 1.0], [1.5, 0.5]])
    expected = [(3 + a[0] / 2) * 3 + a[0], 3 + a[1]]
    close(gradients(on(f), a[0])["a"], expected[0])
    close(gradients(on(f.vmap()), a)["a"], expected)


def test_a_grad_block_may_iterate(on):
    f = op("""
    op solve(a: T[N], b: T[N]) -> y {
        scan t < 2000000000 {
            x[t, i] = a[i] * (x[t - 1, i] ?? 0) + b[i]
            stop if all(abs(x[t, i] - (x[t - 1, i] ?? 0)) < 1e-13)
        }
        y[i] = x[1999999999, i]
    }
    grad solve {
        scan s < 2000000000 {
            u[s, i] = a[i] * (u[s - 1, i] ?? 0) + d.y[i]
            stop if all(abs(u[s, i] - (u[s - 1, i] ?? 0)) < 1e-13)
        }
        d.b[i] = u[1999999999, i]
        d.a[i] = u[1999999999, i] * x[1999999999, i]
    }""")
    a, b = np.array([0.5, -0.25]), np.array([2.0, 3.0])
    found = gradients(on(f), a, b)
    close(found["a"], b / (1 - a) ** 2)
    close(found["b"], 1 / (1 - a))


def test_an_example_that_has_stopped_makes_no_nan():
    """One more step of conjugate gradients would divide zero by zero."""
    f = op("""
    op solve(a: T[N], b: T[N]) -> y {
        scan t < 1000 {
            before[t] = sum((r[t - 1, i] ?? b[i]) ** 2)
            alpha[t] = before[t] / sum(a[i] * (p[t - 1, i] ?? b[i]) ** 2)
            x[t, i] = (x[t - 1, i] ?? 0) + alpha[t] * (p[t - 1, i] ?? b[i])
            r[t, i] = (r[t - 1, i] ?? b[i]) - alpha[t] * a[i] * (p[t - 1, i] ?? b[i])
            p[t, i] = r[t, i] + sum(r[t, j] ** 2) / before[t] * (p[t - 1, i] ?? b[i])
            stop if sum(r[t, i] ** 2) < 1e-20
        }
        y[i] = x[999, i]
    }""")
    a, b = np.array([[2.0, 2.0], [1.0, 3.0]]), np.ones((2, 2))
    close(f.vmap()(a, b), b / a)
    slopes = f.grad("b")
    alone = [gradients(slopes, *row, np.ones(2)) for row in zip(a, b)]
    close(gradients(f.vmap(), a, b)["b"], [slopes(*row, np.ones(2)) for row in zip(a, b)])
    close(gradients(slopes.vmap(), a, b, b)["a"], [each["a"] for each in alone])


def bytes_held(module, steps):
    total = 0
    for part in module.chain():
        values = dict.fromkeys(part.parameters, steps)
        total += rewrite.evaluate(part.shared_bytes + 2 * part.private_bytes, values)
    return total


SQUARES = """
op f(a: T[N]) -> y {
    x = states(a)
    norm[t] = sum(x[t, i] ** 2)
    y = norm[1999999999]
}
"""


@pytest.mark.parametrize(
    "f, inputs",
    [
        (heron, [shaped(1000)]),
        (heron.vmap(), [shaped(10, 100)]),
        (heron.grad("a"), [shaped(1000), shaped(1000)]),
        (op(HERON.replace("heron", "states").replace("root {", "h {").replace("root[i] = x[1999999999, i]", "h = x") + SQUARES), [shaped(1000)]),
        (op(RANK), [shaped(50, dtype="i8"), shaped(50, dtype="i8"), shaped(50), shaped(1000)]),
    ],
    ids=["plain", "batch", "second", "read later", "scatter"],
)  # fmt: skip
def test_memory_follows_the_steps_that_ran(f, inputs):
    step = 4 * 1000
    for module in passes(f, *inputs):
        assert bytes_held(module, 20) < 20 * 12 * step


def test_a_plain_call_keeps_two_steps_and_allocates_once():
    module = kernel(heron, shaped(1000))
    assert module.rest is None
    assert bytes_held(module, 0) < 3 * 2 * 4 * 1000


def test_the_backward_pass_runs_the_steps_once_more_and_tests_no_mask():
    backward = jobs(heron, shaped(1000))[1]
    text = es.lowering.hooks.format_form(lower(backward))
    assert "until" not in text
    assert "<= last" not in text


def test_examples_stop_on_cores_of_their_own():
    (scan, *_) = kernel(heron.vmap(), shaped(64, 4096)).kernels
    assert rewrite.hint(scan.task.extent) > 1


def test_stop_is_still_a_name():
    f = op("""
    op stop(x: T[L]; stopped = 1) -> y: T[L] {
        scan t < L {
            stop[t] = x[t]
            y[t] += stop[t] if stop[t] > stopped
            stop if stop[t] > 2
        }
    }""")
    same(f(np.array([1.0, 2.0, 3.0, 4.0])), [0, 2, 3, 3])
    same(op("op f(stop: T[]) -> y: T[] { y[] += stop if stop > 0 }")(np.array(2.0)), 2.0)


@pytest.mark.parametrize(
    "body, message",
    [
        ("y[t, i] = x[t, i]\nstop if x[0, 0] > 0", "must be the last statement of a scan"),
        ("scan t < L { stop if x[t, 0] > 0\ny[t, i] = x[t, i] }", "must be the last statement"),
        ("scan t < L { y[t, i] = x[t, i]\nif L > 2 { stop if true } }", "write `stop if flag and"),
        ("scan t < L { y[t, i] = x[t, i]\nstop if y[t, i] > 0 }", "cannot depend on `i`"),
        ("scan t < L { y[t, i] = x[t, i]\nstop if y[t, 0] > limt }", "did you mean `limit`"),
        ("scan t < L { y[t, i] = x[t, i]\nstop if y[t + 1, 0] > 0 }", "has not run yet"),
    ],
)
def test_mistakes(body, message):
    with pytest.raises(es.CompileError, match=message):
        op(f"op f(x: T[L, N]; limit = 1) -> y {{\n{body}\n}}")(normal(3, 2))
