"""`op.map` on NumPy arrays."""

import threading

import numpy as np
import pytest
from support import afresh

import einsmith as es
from einsmith.backends.cpu import batch

OPS = es.compile("""
op axpy(x: T[*S], y: T[*S], a: T[]; b = 1.0) -> z { z[*s] = a * x[*s] + b * y[*s] }
op swap(x: T[*S], y: T[*S]) -> (u, v) {
    u[*s] = y[*s]
    v[*s] = x[*s]
}
op centre(x: T[*S]; b = 0.0) -> y { y[*s] = x[*s] - mean(x[*t]) + b }
op flip(x: T[N]) -> y { y[i < N] = x[N - 1 - i] }
op pick(x: T[N], ids: i64[M]) -> y { y[m] = x[ids[m]] }
op dense(x: T[B, K], w: T[N, K], bias?: T[N]) -> y {
    y[b, n] = sum(x[b, k] * w[n, k]) + where(has(bias), bias[n], 0)
}
op sided(x: T[*S]; c: float, k = 2) -> y {
    require c < 100, "`c` is too large"
    if c > 0 { y[*s] = x[*s] * c + k } else { y[*s] = x[*s] - c * k }
}
op head(x: T[N]; k: int) -> y { y[i < k] = x[i] }
op ranked(x: T[*S]) -> y { y[*s] = x[*s] * rank(S) }
op sized(x: T[N]) -> y { y[i] = x[i] * N }
op counted(x: T[N]) -> y { y[i] = x[i] + i }
op widen(x: f32[*S]) -> y: f64[*S] { y[*s] = x[*s] + 1 }
""")
SHAPES = [(5,), (3, 7), (), (0, 2), (2, 1, 9), (37,)]


def arrays(shapes, seed=0, dtype="f4"):
    random = np.random.default_rng(seed)
    return [np.asarray(random.normal(size=shape), dtype) for shape in shapes]


def wide(items):
    return [item.astype("f8") for item in items]


def assert_items(found, expected):
    assert type(found) is list
    for a, b in zip(found, expected, strict=True):
        assert a.shape == np.shape(b)
        np.testing.assert_allclose(a, b, 1e-5, 1e-5)


def kernels():
    return es.stats().compiles + es.stats().cache_hits


@pytest.fixture
def native_calls(monkeypatch):
    """For each native call, its tasks' first pieces and its count of pieces."""
    calls, run = [], batch.run

    def recording(starts, pieces, *rest):
        calls.append((starts, len(pieces)))
        return run(starts, pieces, *rest)

    monkeypatch.setattr(batch, "run", recording)
    return calls


def test_lists_and_shared_inputs(on):
    xs, ys = arrays(SHAPES), arrays(SHAPES, 1)
    expected = [3 * x + 0.5 * y for x, y in zip(wide(xs), ys)]
    assert_items(on(OPS.axpy).map(xs, ys, 3, b=0.5), expected)
    assert_items(on(OPS.axpy).map(xs, a=np.float32(3), y=ys, b=0.5), expected)
    expected = [n * x + y for n, (x, y) in enumerate(zip(wide(xs), ys))]
    assert_items(on(OPS.axpy).map(xs, ys, list(range(len(xs))), b=1.0), expected)


def test_an_optional_input_may_be_missing_from_some_items(on):
    xs, (w, bias) = arrays([(2, 3), (5, 3)]), arrays([(4, 3), (4,)], 1)
    found = on(OPS.dense).map(xs, w, [bias, None])
    assert_items(found, [wide(xs)[0] @ w.T + bias, wide(xs)[1] @ w.T])


def test_in_place(on):
    xs, ys = arrays([(5,), (3, 7), (70,)]), arrays([(5,), (3, 7), (70,)], 1)
    old = wide(xs), wide(ys)
    found = on(OPS.swap).map(xs, ys, out=(xs, ys))
    assert found._fields == ("u", "v")
    assert all(a is b for a, b in zip([*found.u, *found.v], [*xs, *ys], strict=True))
    assert_items(xs, old[1])
    assert_items(ys, old[0])
    lines = [xs[0], xs[2]]
    on(OPS.flip).map(lines, out=lines)
    assert_items(lines, [old[1][0][::-1], old[1][2][::-1]])


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_items_that_alias_read_old_values_and_write_in_order(backend):
    op, random = OPS.axpy.on(backend), np.random.default_rng(0)
    for _ in range(60):
        memory = random.normal(size=300).astype("f4")
        old, expected = memory.astype("f8"), memory.astype("f8")
        places = [
            [slice(start, start + 40) for start in random.choice([0, 1, 40, 80, 120, 160, 200], 3)]
            for _ in range(3)
        ]
        if random.random() < 0.3:
            places[2][0] = slice(279, 199, -2)
        scale = random.choice([5, 299])
        for x, y, z in zip(*places):
            expected[z] = old[scale] * old[x] + old[y]
        xs, ys, zs = ([memory[place] for place in column] for column in places)
        op.map(xs, ys, memory[scale, ...], out=zs)
        np.testing.assert_allclose(memory, expected, 1e-5, 1e-5)


def test_an_out_that_is_a_shared_input_is_written_last():
    xs, (y,) = arrays([(50,)] * 2), arrays([(50,)], 1)
    expected = [2 * x + y for x in wide(xs)]
    assert_items(OPS.axpy.map(xs, y, 2, out=[y, None]), expected)


def test_an_out_of_a_wider_type_at_the_address_of_its_input():
    out = np.zeros(100)
    x = out.view("f4")[:100]
    x[:] = range(100)
    assert_items(OPS.widen.map([x], out=[out]), [np.arange(100) + 1])


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_forms_of_out(backend):
    op, xs, ys = OPS.swap.on(backend), arrays([(4,), (6,)]), arrays([(4,), (6,)], 1)
    for form in (lambda o: (None, o), lambda o: {"v": o}, lambda o: [[None, None], o]):
        outs = [np.zeros(4, ">f4"), np.zeros(12, "f4")[::2]]
        found = op.map(xs, ys, out=form(outs))
        assert_items(outs, xs)
        assert_items(found.u, ys)
        assert found.v[0] is outs[0]


def test_any_layout():
    x, y = arrays([(6, 8), (6, 8)])
    unaligned = np.ndarray(x.shape, "f4", bytearray(x.nbytes + 1), 1)
    unaligned[...] = x
    for odd in (np.asfortranarray(x), x.astype(">f4"), unaligned, x.tolist()):
        assert_items(OPS.axpy.map([x, odd], y, 2), [2 * x.astype("f8") + y] * 2)


def test_items_of_different_types():
    xs = [np.arange(9, dtype=dtype) for dtype in ("f4", "i4", "f2")]
    found = OPS.swap.map(xs, xs).u
    assert [a.dtype for a in found] == [x.dtype for x in xs]
    assert_items(found, xs)


def test_what_depends_on_the_shape_is_not_lost():
    xs = arrays([(6,), (2, 3), (70_000,), (9,)])
    assert_items(OPS.ranked.map(xs), [x * x.ndim for x in wide(xs)])
    del xs[1]
    assert_items(OPS.sized.map(xs), [x * x.size for x in wide(xs)])
    assert_items(OPS.counted.map(xs), [x + np.arange(x.size) for x in wide(xs)])


def test_one_kernel_and_one_native_call_for_all_shapes(native_calls, monkeypatch):
    random = np.random.default_rng(0)
    shapes = [(*random.integers(1, 7, random.integers(0, 3)), n + 2) for n in range(60)]
    shapes[7] = (1000, 1001)
    op, xs, ys, before = afresh(OPS.axpy), arrays(shapes), arrays(shapes, 1), kernels()
    expected = wide(xs)
    for step in range(1, 4):
        op.map(xs, [y.copy() for y in ys], 0.5, b=step / 4, out=xs)
        expected = [0.5 * x + step / 4 * y for x, y in zip(expected, ys)]
        # A later step neither binds the items nor allocates their results.
        monkeypatch.setattr(op._dispatcher.binder, "bind", None)
        for (known,) in op._dispatcher.batches.known.values():
            known._allocators = None
    assert_items(xs, expected)
    assert (kernels() - before, len(native_calls)) == (1, 3)
    starts, pieces = native_calls[0]
    assert starts[-1] == pieces > len(shapes) + 8, "the large item is cut, in the same region"
    assert 8 < len(starts) < pieces


def test_few_kernels_for_an_op_that_reduces(native_calls):
    shapes = [*((n,) for n in range(2, 30)), *((n, 40 - n) for n in range(2, 30)), (600, 700)]
    op, xs, before = afresh(OPS.centre), arrays(shapes), kernels()
    for b in (1.0, 2.0):
        assert_items(op.map(xs, b=b), [x - x.mean() + b for x in wide(xs)])
    assert kernels() - before <= 3
    assert len(native_calls) == 2


def test_attributes_that_change_the_program():
    xs = arrays([(5,), (9,)])
    for c, k in [(1.0, 2), (2.0, 2), (-1.0, 2), (3.0, 20), (3.0, 30), (3.0, 40), (-2.0, 5000)]:
        expected = [x * c + k if c > 0 else x - c * k for x in wide(xs)]
        assert_items(OPS.sided.map(xs, c=c, k=k), expected)
    with pytest.raises(es.ShapeError, match="too large"):
        OPS.sided.map(xs, c=200.0, k=2)
    for k in (2, 3, 4, 5, 4):
        assert_items(OPS.head.map(xs, k=k), [x[:k] for x in xs])


def test_a_gradient(on):
    xs, seeds = arrays([(4,), (9,)]), arrays([(4,), (9,)], 1)
    found = on(OPS.axpy).grad().map(xs, xs, 3, seeds)
    assert found._fields == ("d_x", "d_y", "d_a")
    assert_items(found.d_x, [3 * seed for seed in wide(seeds)])
    assert_items(found.d_a, [seed @ x for seed, x in zip(wide(seeds), xs)])


def test_empty_lists():
    assert OPS.flip.map([]) == OPS.flip.map([], out=[]) == []
    assert OPS.swap.map([], [], out=([], []))._asdict() == {"u": [], "v": []}


def test_a_bounds_error_names_its_item(on):
    ids = [np.array([0, 1]), np.array([2, 7, 1]), np.array([9, 0])]
    with pytest.raises(es.BoundsError, match=r"(?s)\b7\b.*in item 1 of"):
        on(OPS.pick).map(np.ones(3, "f4"), ids)


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda op, x: op.map(x, x[:1], 1), "`x` has 2 items, but `y` has 1"),
        (lambda op, x: op.map(x, x, 1, out=x[:1]), "`x` has 2 items, but `out` has 1"),
        (lambda op, x: op.map(x[0], x[0], 1), "needs a list"),
        (lambda op, x: op.map(x, tuple(x), 1), "`y` is a tuple of arrays"),
        (lambda op, x: op.map(x, x, 1, out=x[0]), "must be a list"),
        (lambda op, x: op.map(x, x, 1, out=(x, x)), "at most 1"),
        (lambda op, x: op.map(x, x, 1, out={"w": x}), "`w` in `out`"),
        (lambda op, x: op.map(x, x, 1, c=2), "no input or attribute `c`"),
        (lambda op, x: op.map(x, x[0], 1, out=x), "in item 1 of"),
        (lambda op, x: op.map(x, [x[0], "a"], 1), "in item 1 of"),
        (lambda op, x: op.map(x, x, 1, out=[x[0], x[0]]), r"(?s)must be f32\[6\].*item 1"),
        (lambda op, x: op.map(x, x, 1, out=[x[0], 3]), "(?s)writeable.*item 1"),
        (lambda op, x: op.map(x, x, 1, out=[x[0], np.broadcast_to(x[1], 6)]), "writeable"),
    ],
)
def test_mistakes_change_nothing(backend, call, message):
    xs = arrays([(4,), (6,)])
    with pytest.raises(es.ShapeError, match=message):
        call(OPS.axpy.on(backend), xs)
    assert_items(xs, arrays([(4,), (6,)]))


def test_several_threads_with_their_own_attributes():
    xs, found = arrays([(90_000,), (7,)]), {}

    def work(b):
        found[b] = [OPS.axpy.map(xs, xs, 1, b=b) for _ in range(10)]

    threads = [threading.Thread(target=work, args=(float(b),)) for b in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    for b in range(3):
        for items in found[b]:
            assert_items(items, [x * (1 + b) for x in wide(xs)])
