"""Complex arrays in JAX, whose gradients are the conjugates of PyTorch's."""

import numpy as np
import pytest

import einsmith as es

jax = pytest.importorskip("jax")
jnp = jax.numpy

op = es.compile("op f(z: T[N], x: R[N]) -> y { y[i] = z[i] ** 2 * conj(z[i]) * x[i] }").f
parts = np.random.default_rng(0).standard_normal((5, 3), np.float32)
Z, G, X = parts[0] + 1j * parts[1], parts[2] + 1j * parts[3], parts[4]


def plain(z, x):
    return z**2 * z.conj() * x


def pulled(f):
    return lambda z, x, g: jax.vjp(f, z, x)[1](g)


def close(found, wanted):
    for a, b in zip(jax.tree.leaves(found), jax.tree.leaves(wanted), strict=True):
        assert a.dtype == b.dtype
        np.testing.assert_allclose(a, b, rtol=2e-5, atol=2e-5)


def test_every_way_to_a_gradient_follows_jax():
    z, x, g = map(jnp.asarray, (Z, X, G))
    wanted = jax.jit(pulled(plain))(z, x, g)
    close(jax.jit(pulled(op))(z, x, g), wanted)
    close(tuple(op.vjp(z, x)[1](g).values()), wanted)
    close(tuple(op.grad()(z, x, g)), wanted)
    close(tuple(op.grad().on("reference")(z, x, g)), wanted)
    close(op.grad()(Z, X, G.conj()).d_z.conj(), wanted[0])


SECOND_ORDER = {
    "reverse": lambda f: lambda z, x, g: jax.vjp(f, z, x, g)[1]((g, x)),
    "forward": lambda f: lambda z, x, g: jax.jvp(f, (z, x, g), (g, x, z)),
    "batched": lambda f: lambda *a: jax.vmap(f)(*(jnp.stack([t, 2 * t]) for t in a)),
}


@pytest.mark.sampled(3)
@pytest.mark.parametrize("transform", SECOND_ORDER.values(), ids=SECOND_ORDER)
@pytest.mark.parametrize("first", ["jax", "op"])
def test_transforms_of_a_gradient_follow_jax(transform, first):
    gradient = pulled(op) if first == "jax" else lambda *given: tuple(op.grad()(*given))
    close(*(jax.jit(transform(f))(Z, X, G) for f in (gradient, pulled(plain))))


@pytest.mark.full
def test_the_methods_of_a_gradient_follow_jax():
    z, x, g = map(jnp.asarray, (Z, X, G))
    wanted = [SECOND_ORDER[mode](pulled(plain))(z, x, g) for mode in ("reverse", "forward")]
    close(tuple(op.grad().vjp(z, x, g)[1](g, x).values()), wanted[0])
    close(op.grad().jvp((z, x, g), (g, x, z)), wanted[1])
    close(op.grad().map([z, z], x, g).d_z[1], pulled(plain)(z, x, g)[0])
    close(op.grad().vmap((0, None, None))(z[None], x, g).d_z[0], pulled(plain)(z, x, g)[0])
    with pytest.raises(es.ShapeError, match="cannot go to an `out`"):
        op.vjp(z, x)[1](g, out={"z": np.empty_like(Z)})


@pytest.mark.full
def test_a_linear_op_has_jaxs_transpose():
    def transposed(multiply):
        return jax.linear_transpose(lambda z: multiply(z, jnp.asarray(G)), Z)(jnp.asarray(Z))

    close(transposed(es.std.multiply), transposed(jnp.multiply))


@pytest.mark.full
def test_c128_needs_64_bits():
    with jax.enable_x64(True):
        given = [jnp.asarray(a * np.float64(1)) for a in (Z, X, G)]
        close(pulled(op)(*given), pulled(plain)(*given))
    with pytest.raises(es.ShapeError, match="c128, which needs `jax_enable_x64`"):
        op(Z.astype(complex), jnp.asarray(X))
    close(op.grad()(jnp.asarray(Z), X, G.astype(complex)).d_z, pulled(plain)(Z, X, G)[0])


@pytest.mark.full
def test_a_weak_complex_number_keeps_its_imaginary_part():
    close(jax.jit(es.std.multiply)(Z, 2j), Z * 2j)
    close(jax.jit(es.std.multiply)(Z, 2.0), Z * 2)
    with pytest.raises(es.ShapeError, match="two different types"):
        jax.jit(es.std.multiply)(X, 2j)
