"""`op.map` on JAX arrays."""

import numpy as np
import pytest

import einsmith as es

jax = pytest.importorskip("jax")
jnp = jax.numpy

OPS = es.compile("""
op both(x: T[*S], a: T[]) -> (total, product) {
    total[*s] = x[*s] + a
    product[*s] = x[*s] * a
}
op best(x: T[N]) -> i { i = argmax[n](x[n]) }
""")
XS = [np.arange(5, dtype="f4"), np.arange(6, dtype="f4").reshape(2, 3)]


@pytest.mark.parametrize("transform", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_results_are_those_of_plain_calls(transform):
    xs = list(map(jnp.asarray, XS))
    found = transform(lambda xs: OPS.both.map(xs, 3))(xs)
    for x, total, product in zip(XS, found.total, found.product, strict=True):
        assert isinstance(total, jax.Array)
        np.testing.assert_array_equal(total, x + 3)
        np.testing.assert_array_equal(product, x * 3)
    (index,) = transform(OPS.best.map)(xs[:1])
    assert (index, index.dtype) == (4, OPS.best(xs[0]).dtype)


def test_the_gradient_of_a_shared_input_is_summed():
    gradient = jax.grad(lambda a: sum(y.sum() for y in OPS.both.map(XS, a).product))
    assert gradient(jnp.float32(2)) == 25


def test_there_is_no_out():
    xs = list(map(jnp.asarray, XS))
    for op in (OPS.both, OPS.both.on("reference")):
        with pytest.raises(es.ShapeError, match="do not change"):
            op.map(xs, 3, out=xs)
