import numpy as np
import pytest
from support import close, normal, op, same

import einsmith as es

F = op("""
op clipped(x: T[N]) -> y { y[i] = x[i] }
grad clipped { half[i] = d.y[i] / 2
               d.x[i] = half[i] }
op f(x: T[L], k: i64[L]; flag = false) -> y {
    e[i] = x[k[i]]
    c = clipped(x)
    let s: T[2]
    s[i % 2] += c[i] * 3
    if flag { _extra = x }
    scan t < L { h[t] = (h[t - 1] ?? 0) * 2 + where(k[t] >= 0, e[t], 0) }
    y = h[L - 1] + s[0] ** 2
}""")
X, K = np.array([1.0, 2, 3]), np.array([0, -1, 2])
VALUES = {"e": [1, np.nan, 3], "c": X, "s": [12, 6], "h": [1, 2, 7], "y": 151}


def test_every_named_tensor(on):
    tensors = on(F).locals(X, K)
    assert list(tensors) == ["x", "k", *VALUES] and tensors["x"] is X
    for name, expected in VALUES.items():
        same(tensors[name], expected, np.float64)


def test_only_the_branch_that_is_taken_has_locals():
    same(F.locals(X, K, flag=True)["_extra"], X)


def test_the_gradient_op_has_the_gradients_of_the_locals():
    tensors = F.grad("x").locals(X, K, 1.0)
    gradients = {
        "d_e": [4, 0, 1],
        "d_c": [72, 0, 72],
        "d_s": [24, 0],
        "d_h": [4, 2, 1],
        "d_x": [40, 0, 37],
    }
    assert list(tensors) == ["x", "k", "d_y", *VALUES, *gradients]
    for name, expected in (VALUES | gradients).items():
        same(tensors[name], expected, np.float64)


def test_a_scan_that_stops_has_all_its_steps():
    f = op(
        "op f(a: T[]) -> y { scan t < 5 { x[t] = (x[t - 1] ?? a) / 2\n stop if x[t] < 2 }\n y = x[4] }"
    )
    tensors = f.grad().locals(np.float32(8), np.float32(1))
    same(tensors["x"], [4, 2, 1, 1, 1])
    same(tensors["d_x"], [0.25, 0.5, 1, 0, 0])


def test_types_are_those_that_the_op_holds():
    f = op(
        "op f(x: T[N]) -> y { wide[i] = x[i] * 1000\n let _narrow: T[N]\n _narrow[i] += x[i]\n _big[i] = x[i] > 1\n y[i] = wide[i] / 1000 }"
    )
    tensors = f.locals(np.array([100], np.float16))
    assert [t.dtype.name for t in tensors.values()] == [
        "float16",
        "float32",
        "float16",
        "bool",
        "float16",
    ]
    same(tensors["wide"], [100_000])


def test_the_tensors_of_an_ops_own_grad_block_are_left_out():
    f = op(
        "op f(x: T[N]) -> y { a[i] = x[i] * 2\n y[i] = a[i] }\ngrad f { b[i] = d.y[i]\n d.x[i] = b[i] }"
    )
    assert list(f.locals(X)) == ["x", "a", "y"]
    # The block replaces the derivative of the body, so `a` has no gradient, not one of zero.
    tensors = f.grad().locals(X, X)
    assert list(tensors) == ["x", "d_y", "a", "y", "d_x"]
    same(tensors["d_x"], X)


def test_batches_and_any_number_of_tensors():
    x = normal(4, 3)
    close(F.vmap((0, None)).locals(x, K)["h"][:, 1], 2 * x[:, 0])
    same(es.std.concat.locals([X, X, X])["y"], np.tile(X, 3))


def test_a_mistake_names_the_op():
    with pytest.raises(es.ShapeError, match="`f` takes 2 inputs"):
        F.locals(X, K, X)
