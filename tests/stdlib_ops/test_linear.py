import itertools

import numpy as np
import pytest
from support import close, normal, same

import einsmith as es


@pytest.mark.parametrize("batch", [(), (3,), (2, 3), (2, 1, 3)])
@pytest.mark.parametrize(("ta", "tb"), list(itertools.product([False, True], repeat=2)))
def test_batch_dot(on, batch, ta, tb):
    a, b, dy = (
        normal(*batch, *shape, dtype=np.float32) for shape in ((14, 21), (21, 19), (14, 19))
    )
    stored = [np.ascontiguousarray(x.mT) if t else x for x, t in ((a, ta), (b, tb))]
    y, pull = on(es.std.batch_dot).vjp(*stored, transpose_a=ta, transpose_b=tb)
    found, (a, b, dy) = pull(dy), (x.astype(float) for x in (a, b, dy))
    close(y, a @ b)
    close(found["a"].mT if ta else found["a"], dy @ b.mT)
    close(found["b"].mT if tb else found["b"], a.mT @ dy)


def test_leading_axes_broadcast(on):
    a, b, dy = normal(3, 1, 13, 5), normal(4, 5, 17), normal(3, 4, 13, 17)
    y, pull = on(es.std.batch_dot).vjp(a, b)
    close(y, a @ b)
    close(pull(dy)["a"], (dy @ b.mT).sum(1, keepdims=True))
    close(pull(dy)["b"], (a.mT @ dy).sum(0))


@pytest.mark.parametrize(("m", "k", "n"), [(2, 0, 3), (0, 4, 3), (2, 4, 0)])
def test_empty_matrices(on, m, k, n):
    y, pull = on(es.std.batch_dot).vjp(np.ones((m, k)), np.ones((k, n)))
    same(y, np.zeros((m, n)))
    same(pull(y)["a"], np.zeros((m, k)))


@pytest.mark.parametrize(
    ("m", "k", "n"), [(203, 531, 617), (1, 700, 300), (301, 70_001, 2), (13, 40_000, 17)]
)
@pytest.mark.parametrize("dtype", ["float32", "float16", "int8"])
def test_sizes_that_need_several_blocks(m, k, n, dtype):
    a, b = (normal(*shape).astype(dtype) for shape in ((k, m), (n, k)))
    y, expected = (
        es.std.batch_dot(a, b, transpose_a=True, transpose_b=True),
        a.T.astype(float) @ b.T,
    )
    same(y, expected, np.int64) if dtype == "int8" else close(y, expected)
