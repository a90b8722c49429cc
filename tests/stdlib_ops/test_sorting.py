"""`sort`, `argsort` and `top_k`, against NumPy and PyTorch."""

import numpy as np
import pytest
from support import close, integers, normal, same

import einsmith as es


def with_ties(*shape):
    x = np.round(normal(*shape, dtype=np.float32), 1)
    return np.where(integers(9, *shape) == 0, np.float32(np.nan), x)


def stable_order(x, axis, descending):
    """NumPy puts NaN last. The reverse of a stable sort of the reverse is stable too."""
    if not descending:
        return np.argsort(x, axis, kind="stable")
    return x.shape[axis] - 1 - np.flip(np.argsort(np.flip(x, axis), axis, kind="stable"), axis)


@pytest.mark.sampled(6)
@pytest.mark.parametrize("descending", [False, True])
@pytest.mark.parametrize(
    ("shape", "axis"), [((200,), -1), ((2, 70, 3), 1), ((5, 4), 0), ((3, 1), 1), ((2, 0), 1)]
)
def test_sort_and_argsort(on, shape, axis, descending):
    x = with_ties(*shape)
    expected = stable_order(x, axis, descending)
    same(on(es.std.argsort)(x, axis=axis, descending=descending), expected, np.int64)
    found, taken = (
        on(es.std.sort)(x, axis=axis, descending=descending),
        np.take_along_axis(x, expected, axis),
    )
    same(found, taken)
    same(np.signbit(found), np.signbit(taken))


@pytest.mark.sampled(6)
@pytest.mark.parametrize("largest", [False, True])
@pytest.mark.parametrize(("k", "dtype"), [(0, "f4"), (1, "f4"), (6, "f8"), (300, "f4"), (9, "i4")])
def test_top_k(on, k, dtype, largest):
    x = (integers(50, 300, 2) if dtype == "i4" else with_ties(300, 2)).astype(dtype).T
    expected = stable_order(x, 1, largest)[:, :k]
    values, indices = on(es.std.top_k)(x, k=k, largest=largest)
    same(indices, expected, np.int64)
    same(values, np.take_along_axis(x, expected, 1), dtype)


@pytest.mark.parametrize("k", [-1, 5])
def test_top_k_of_too_few(k):
    with pytest.raises(es.ShapeError, match="`k` must be from 0"):
        es.std.top_k(normal(4), k=k)


@pytest.mark.sampled(2)
@pytest.mark.parametrize(("name", "attributes"), [("sort", {"axis": 0}), ("top_k", {"k": 3})])
def test_gradients(on, name, attributes):
    es.check_grads(on(es.std[name]), normal(4, 6), order=2, **attributes)


def test_in_pytorch():
    torch = pytest.importorskip("torch")
    x, weights = (torch.tensor(normal(3, 2, n), requires_grad=True) for n in (90, 4))
    ours, theirs = torch.vmap(lambda row: es.std.top_k(row, k=4))(x), x.topk(4)
    same(ours[1].numpy(), theirs[1].numpy())
    found, expected = (torch.autograd.grad(y[0], x, weights)[0].numpy() for y in (ours, theirs))
    close(found, expected)


def test_in_jax():
    jax = pytest.importorskip("jax")
    x, weights = normal(3, 70, dtype=np.float32), normal(70, dtype=np.float32)
    found = jax.jit(jax.vmap(jax.grad(lambda row: es.std.sort(row) @ weights)))(x)
    close(np.asarray(found), weights[np.argsort(np.argsort(x))])
