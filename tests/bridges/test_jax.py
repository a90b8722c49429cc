import numpy as np
import pytest
from support import close, integers, normal, op, same

import einsmith as es

jax = pytest.importorskip("jax")
jnp = jax.numpy

gated = op("""
    op gated(x: T[*B, K], w: T[N, K], bias?: T[N]; scale = 1.0) -> (y, best) {
        z[*b, n] = scale * sum(x[*b, k] * w[n, k]) + where(has(bias), bias[n], 0)
        y[*b, n] = z[*b, n] * sigmoid(z[*b, n])
        best[*b] = argmax(z[*b, n])
    }""")
X, W, BIAS = (normal(*shape, dtype=np.float32) for shape in ((3, 6, 4), (5, 4), (5,)))


def ours(x, w):
    return (gated(x, w, BIAS, scale=0.5).y ** 2).sum()


def theirs(x, w):
    return (jax.nn.silu(0.5 * x @ w.T + BIAS) ** 2).sum()


def second(f):
    return jax.grad(lambda x, w: jnp.sin(jax.grad(f)(x, w)).sum(), (0, 1))


@pytest.mark.parametrize(
    "transform",
    [
        lambda f: f,
        jax.jit,
        lambda f: jax.grad(f, (0, 1)),
        lambda f: jax.jit(jax.value_and_grad(f, 1)),
        lambda f: jax.vmap(f, (1, None)),
        lambda f: jax.jit(jax.vmap(jax.grad(f, 1), (0, None))),
        lambda f: jax.grad(lambda x, w: jax.vmap(f, (0, None))(x, w).sum(), (0, 1)),
        lambda f: jax.grad(jax.checkpoint(jax.jit(f))),
        lambda f: jax.jit(second(f)),
    ],
)
def test_transformations(transform):
    found, expected = (
        jax.tree.leaves(transform(f)(jnp.array(X), jnp.array(W))) for f in (ours, theirs)
    )
    for a, b in zip(found, expected, strict=True):
        assert isinstance(a, jax.Array)
        close(np.asarray(a), b)


def test_no_python_runs_inside_a_jitted_step():
    text = jax.jit(jax.grad(ours)).lower(X, W).as_text()
    assert text.count("custom_call @einsmith") == 2 and "callback" not in text


@pytest.mark.parametrize("wide", [False, True])
def test_ctc_and_integers_of_either_width(wide):
    logits, labels = (
        normal(3, 9, 5, dtype=np.float64 if wide else np.float32),
        1 + integers(4, 3, 2),
    )
    with jax.enable_x64(wide):
        gradient = jax.jit(jax.grad(lambda x, i: es.std.ctc_loss(x, i).sum()))(logits, labels)
        best = jax.jit(lambda x: gated(x, W).best)(X)
        drawn = jax.jit(lambda x: es.std.dropout(x, 2**40 + 1))(X)
    close(np.asarray(gradient), es.std.ctc_loss.vjp(logits, labels)[1](1.0)["logits"])
    same(np.asarray(best), (X @ W.T).argmax(-1), np.int64 if wide else np.int32)
    same(np.asarray(drawn), es.std.dropout(X, 2**40 + 1))


def test_bf16_and_empty_arrays():
    y = jax.jit(es.std.softmax)(jnp.array(X, jnp.bfloat16))
    assert y.dtype == jnp.bfloat16
    close(np.asarray(y), jax.nn.softmax(X))
    same(np.asarray(es.std.batch_dot(jnp.ones((2, 0)), jnp.ones((0, 3)))), np.zeros((2, 3)))


def test_an_id_out_of_range_is_an_error_with_its_source():
    with pytest.raises(Exception, match=r"index 5 is out of range(.|\n)*table\[ids"):
        jax.jit(es.std.embedding)(W, jnp.array([1, 5])).block_until_ready()
    same(np.asarray(jax.jit(es.std.embedding)(W, jnp.array([1, 4]))), W[[1, 4]])


def test_what_cannot_be_traced_says_so():
    close(np.asarray(es.std.exp.on("reference")(jnp.array(X))), np.exp(X))
    with pytest.raises(es.BackendError, match="being traced"):
        jax.jit(es.std.exp.on("reference"))(X)
    with pytest.raises(es.ShapeError, match="jax_enable_x64"):
        es.std.cast(jnp.array(X), dtype="f64")
