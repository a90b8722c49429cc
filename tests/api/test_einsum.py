import numpy as np
import pytest
from support import close, normal, same

import einsmith as es


@pytest.mark.parametrize(
    ("subscripts", "shapes"),
    [
        ("bij,bjk,bk->bi", [(3, 4, 15), (3, 15, 6), (3, 6)]),
        ("ij,jk", [(4, 5), (5, 6)]),
        ("ba", [(4, 5)]),
        ("aB", [(4, 5)]),
        ("ii", [(5, 5)]),
        ("iji->ij", [(3, 2, 3)]),
        ("...ij, ...jk -> ...ik", [(2, 1, 3, 4), (5, 4, 2)]),
        ("i...,i", [(3, 4, 5), (3,)]),
        ("ij,ij->j", [(1, 4), (3, 4)]),
        (",i->i", [(), (3,)]),
        ("i,j,k->kji", [(2,), (3,), (4,)]),
        ("ab,bc,cd,de,ea", [(3, 3)] * 5),
        ("ij,jk->ik", [(2, 0), (0, 3)]),
    ],
)
def test_it_agrees_with_numpy(subscripts, shapes):
    operands = [normal(*shape, seed=n) for n, shape in enumerate(shapes)]
    close(es.einsum(subscripts, *operands), np.einsum(subscripts, *operands))


@pytest.mark.parametrize(
    ("a", "b"), [("int8", "int8"), ("bool", "bool"), ("uint8", "float32"), ("float16", "float16")]
)
def test_types_follow_numpy(a, b):
    x, y = (np.arange(12).reshape(3, 4) * 5).astype(a), (np.arange(4) % 3).astype(b)
    expected = np.einsum("ij,j", x, y)
    same(es.einsum("ij,j", x, y), expected, expected.dtype)


def test_a_chain_is_contracted_from_its_thin_end():
    """From the other end it would take 10^15 operations."""
    wide, vector = np.ones((100_000, 1)), np.ones(100_000)
    same(es.einsum("ia,ja,jb,kb,k->i", wide, wide, wide, wide, vector), np.full(100_000, 1e10))


@pytest.mark.parametrize(
    "subscripts", ["ij,jk->il", "ij,jk->ii", "ij", "ijk,jk", "ij,ij", "i.j,jk", "i],jk"]
)
def test_bad_subscripts(subscripts):
    with pytest.raises(es.ShapeError, match="<einsum>"):
        es.einsum(subscripts, normal(2, 3), normal(3, 4))
