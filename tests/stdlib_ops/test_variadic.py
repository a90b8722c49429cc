"""`concat`, `stack` and `split` of any number of tensors."""

import pickle

import numpy as np
import pytest
from support import close, normal, op, same

import einsmith as es

A, B, C = normal(2, 3), normal(2, 1), normal(2, 4)
JOINED = np.concatenate([A, B, C], 1)


def all_same(found, expected):
    for ours, wanted in zip(found, expected, strict=True):
        same(np.asarray(ours), wanted)


@pytest.mark.sampled(4)
@pytest.mark.parametrize("backend", ["cpu", "reference", "cuda-sim"])
@pytest.mark.parametrize("widths", [[3], [0, 2, 0], [17, 1, 0, 9, 2], [2, 3] * 6])
def test_concat_and_split_undo_each_other(backend, widths):
    for more in (0, 1):
        parts = [normal(2 + more, w * (1 + more), seed=n) for n, w in enumerate(widths)]
        y, pull = es.std.concat.on(backend).vjp(*parts, axis=-1)
        same(y, np.concatenate(parts, -1))
        all_same(pull(y).values(), parts)
    cuts = np.cumsum([x.shape[1] for x in parts])[:-1]
    all_same(es.std.split.on(backend)(y, indices_or_sections=cuts, axis=1), parts)


@pytest.mark.sampled(6)
@pytest.mark.parametrize(("shape", "axis"), [((), 0), ((2, 3), -1), ((2, 0), 1)])
@pytest.mark.parametrize("count", [1, 5])
def test_stack(on, shape, axis, count):
    parts = [normal(*shape, seed=n) for n in range(count)]
    y, pull = on(es.std.stack).vjp(parts, axis=axis)
    same(y, np.stack(parts, axis))
    all_same(pull(y).values(), parts)


@pytest.mark.parametrize("cuts", [[], [3], (5, 2, -1), range(2, 14, 4)])
def test_split_cuts_as_numpy_does(cuts):
    parts = es.std.split(JOINED, indices_or_sections=cuts, axis=1)
    assert isinstance(parts, tuple)
    all_same(parts, np.split(JOINED, list(cuts), 1))


def test_the_calls_of_two_tensors_keep_their_meaning():
    same(es.std.concat([1, 2], [3]), [1, 2, 3])
    same(es.std.concat([1, 2], b=[3]), [1, 2, 3])
    all_same(es.std.concat.grad()(A, B, JOINED[:, :4], axis=1), [A, B])
    all_same(es.std.concat.grad()(A, B, axis=1), [0 * A, 0 * B])
    same(es.std.split(JOINED, indices_or_sections=2, axis=1), np.split(JOINED, 2, 1))
    f = op("op f(x: T[N]) -> y { y = std.split(std.stack(x, x), indices_or_sections = 2) }")
    same(f(A[0]), [[A[0]]] * 2)


def test_a_file_may_have_its_own_concat():
    with pytest.raises(es.ShapeError, match="takes 1 input, not 3"):
        op("op concat(x: T[N]) -> y { y = x }")(A, B, C)


def test_derived_ops_and_their_pickles_take_any_number():
    def pickled(f):
        return pickle.loads(pickle.dumps(f.on("reference")))

    concat, out = es.std.concat, np.empty_like(JOINED)
    assert pickle.loads(pickle.dumps(concat)) is concat
    assert pickled(concat)([A, B, C], axis=1, out=out) is out
    same(out, JOINED)
    same(pickled(concat.vmap((0, None, 0)))(A, B[0], C), np.hstack([A, B[[0, 0]], C]))
    same(pickled(concat.grad("x2"))(A, B, C, d_y=JOINED, axis=1), C)
    same(pickled(concat.grad().grad("d_y"))(A, B, C, JOINED, A, B, C, axis=1), JOINED)
    same(pickled(es.std.split.grad())(JOINED, A, B, C, indices_or_sections=[3, 4], axis=1), JOINED)
    same(concat.jvp((A, B, C), (None, None, C), axis=1)[1], np.hstack([0 * A, 0 * B, C]))
    same(concat.jvp(([A, B, C],), ([A, B, C],), axis=1)[1], JOINED)
    assert "x2" in concat.lower(A, B, C, axis=1).text("ir")
    es.check_grads(concat.on("reference"), A, B, C, axis=1, order=2)
    es.check_grads(es.std.split.on("reference"), C, indices_or_sections=[1], order=2)


@pytest.mark.parametrize(
    ("name", "inputs", "message"),
    [
        ("concat", (), "at least one"),
        ("stack", ([],), "at least one"),
        ("concat", (A, A, C), "x2"),
        ("stack", (A, A, A.astype("f4")), "x2"),
    ],
)
def test_mistakes(name, inputs, message):
    with pytest.raises(es.ShapeError, match=message):
        es.std[name](*inputs)


def energy(a, b, c):
    """The sum of b ** 2 and c ** 2 / 2."""
    parts = es.std.split(es.std.concat([a, b, c, b], axis=1), indices_or_sections=[3, 6], axis=1)
    return (es.std.stack(*parts)[1:] ** 2).sum() / 2


@pytest.mark.parametrize("compiled", [False, True])
def test_in_pytorch(compiled):
    torch = pytest.importorskip("torch")
    f = torch.compile(energy, fullgraph=True, backend="aot_eager") if compiled else energy
    tensors = [torch.tensor(x, requires_grad=True) for x in (A, B, C)]
    all_same(torch.autograd.grad(f(*tensors), tensors), [0 * A, 2 * B, C])


def test_in_jax():
    jax = pytest.importorskip("jax")
    found = jax.jit(jax.grad(energy, (0, 1, 2)))(*(x.astype("f4") for x in (A, B, C)))
    for ours, wanted in zip(found, [0 * A, 2 * B, C]):
        close(np.asarray(ours), wanted)


def test_map_joins_the_items_of_any_number_of_lists():
    lists = [[np.full(n, float(k)) for n in (1, 3)] for k in range(3)]
    joined = es.std.concat.map(*lists)
    assert [y.tolist() for y in joined] == [[0, 1, 2], [0, 0, 0, 1, 1, 1, 2, 2, 2]]
