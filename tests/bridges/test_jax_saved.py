"""Graphs that outlive a process: `jax.export`, and JAX's persistent compilation cache."""

import json

import numpy as np
import pytest
from support import close, normal, op, python, same

import einsmith as es

jax = pytest.importorskip("jax")
jnp = jax.numpy

SOURCE = """op swish(x: T[B, K], w: T[N, K]; scale = 1.0) -> (y, best) {
    z[b, n] = scale * sum(x[b, k] * w[n, k])
    y[b, n] = z[b, n] * sigmoid(z[b, n])
    best[b] = argmax(z[b, n])
}"""
swish = op(SOURCE)
W = normal(5, 4, dtype=np.float32)


def plain(x):
    return jax.nn.silu(0.5 * x @ W.T)


def exported(function, *shapes, constraints=()):
    scope = jax.export.SymbolicScope(constraints)
    specs = [jax.ShapeDtypeStruct(jax.export.symbolic_shape(s, scope=scope), "f4") for s in shapes]
    checks = [jax.export.DisabledSafetyCheck.custom_call("einsmith")]
    return jax.export.export(jax.jit(function), disabled_checks=checks)(*specs)


def test_an_export_runs_and_is_differentiated_in_another_process(tmp_path):
    pytest.importorskip("flatbuffers")
    for name, shape in (("fixed", "3, 4"), ("symbolic", "b, 4")):
        graph = exported(lambda x: swish(x, W, scale=0.5).y, shape)
        (tmp_path / name).write_bytes(graph.serialize(vjp_order=2))
    script = """
import json, jax, einsmith.jax
found = []
for name, rows in (("fixed", 3), ("symbolic", 1), ("symbolic", 7)):
    f = jax.export.deserialize(open(name, "rb").read()).call
    x = np.linspace(-1, 1, 4 * rows, dtype="f4").reshape(rows, 4)
    first = jax.grad(lambda x: f(x).sum())
    found.append([y.tolist() for y in (x, f(x), first(x), jax.grad(lambda x: first(x).sum())(x))])
print(json.dumps(found))
# The process must be able to end while a kernel is still to be compiled.
unfinished = jax.jit(lambda a: f((a @ a @ a)[:9] @ a[:, :4]))(np.ones((1000, 1000), "f4"))"""
    first = jax.grad(lambda x: plain(x).sum())
    for results in json.loads(python(script, tmp_path)):
        x, *found = (np.array(result, "f4") for result in results)
        expected = plain(x), first(x), jax.grad(lambda x: first(x).sum())(x)
        for a, b in zip(found, expected, strict=True):
            close(a, b)


def test_a_second_process_hits_the_persistent_cache(tmp_path):
    script = f"""
import json, jax
from einsmith.backends.cpu.runtime import runtime
jax.config.update("jax_compilation_cache_dir", "graphs")
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
swish, x = es.compile({SOURCE!r}).swish, np.ones((2048, 4), "f4")
step = jax.jit(jax.grad(lambda x, w: swish(x, w, scale=0.5).y.sum()))
mesh = jax.make_mesh((2,), ("rows",), (jax.sharding.AxisType.Auto,))
rows, w = jax.device_put(x, jax.NamedSharding(mesh, jax.P("rows"))), np.array({W.tolist()}, "f4")
print(json.dumps([[np.asarray(step(x, w))[-1].tolist() for x in (x, rows)], runtime()._started]))"""
    expected, entries = jax.grad(lambda x: plain(x).sum())(np.ones((2, 4), "f4")), []
    for _ in range(2):
        gradients, threads = json.loads(python(script, tmp_path, JAX_NUM_CPU_DEVICES="2"))
        close(np.array(gradients, "f4"), expected)
        assert threads == 1, "the kernels run on XLA's threads"
        entries.append(sorted((tmp_path / "graphs").glob("*-cache")))
    assert len(entries[0]) >= 2 and entries[0] == entries[1]


def test_symbolic_sizes_pass_through_formulas_vmap_and_einsum():
    pairs = op("op f(x: T[N]) -> y { y[n < N // 2] = x[2 * n] * x[2 * n + 1] * N }")

    def function(x):
        return jax.vmap(pairs)(x), es.einsum("ij,kj->ik", x, x), es.std.dropout(x, 2**40)

    graph = exported(function, "b, n", constraints=["b <= 3"])
    assert str(graph.out_avals[0].shape) == "(b, floordiv(n, 2))"
    for shape in ((1, 2), (3, 7)):
        x = normal(*shape, dtype=np.float32)
        y, gram, dropped = map(np.asarray, graph.call(x))
        close(y, x[:, :-1:2] * x[:, 1::2] * shape[1])
        close(gram, x @ x.T)
        same(dropped, es.std.dropout(x, 2**40))
    x = normal(6, 4, dtype=np.float32)
    same(np.asarray(exported(lambda x: swish(x, W).best, "b, 4").call(x)), (x @ W.T).argmax(1))


def test_symbolic_sizes_that_cannot_be_right_are_refused():
    with pytest.raises(es.ShapeError, match="symbolic"):
        exported(swish, "b, k", "n, 4")
    with pytest.raises(es.ShapeError, match="`shape` is a symbolic size"):
        exported(lambda x: es.std.reshape(x, shape=(x.size,)), "b, 4")
    capped = op("op f(x: T[N]) -> y { if N > 4 { y[n < 4] = x[n] } else { y[n] = x[n] } }")
    graph = exported(capped, "n")
    same(np.asarray(graph.call(np.arange(6, dtype="f4"))), [0, 1, 2, 3])
    with pytest.raises(jax.errors.JaxRuntimeError, match="symbolic sizes does not hold"):
        graph.call(np.arange(3, dtype="f4")).block_until_ready()


def custom_call(description, key, results, *operands):
    import einsmith.jax  # noqa: F401

    types = [jax.ShapeDtypeStruct(*result) for result in results]
    call = jax.ffi.ffi_call("einsmith", types)
    return call(*operands, description=json.dumps(description), key=np.int64(key))


FIRST_VERSION = {
    "version": 1,
    "op": {
        "version": 1,
        "sources": ["s.ein", SOURCE, []],
        "name": "swish",
        "steps": [],
        "backend": None,
    },
    "attributes": {"scale": 0.5},
    "inputs": [["x", "float32"], ["w", "float32"]],
    "narrow": True,
    "kind": "forward",
    "wrt": ["x"],
    "wanted": [],
    "absent": [],
    "outputs": [],
    "workspace": True,
    "cotangents": [],
    "devices": 1,
}


@pytest.mark.parametrize("room", [8, 4096])
def test_the_first_format_runs_whatever_room_it_left_for_residuals(room):
    x = normal(3, 4, dtype=np.float32)
    results = [((3, 5), "f4"), ((3, 2), "u4"), ((room,), "u1")]
    y, _, workspace = custom_call(FIRST_VERSION, 1, results, x, W)
    backward = FIRST_VERSION | {"kind": "backward", "wanted": ["x"], "cotangents": [0]}
    (gradient,) = custom_call(backward, 3, [((3, 4), "f4")], x, W, workspace, y)
    close(np.asarray(y), plain(x))
    close(np.asarray(gradient), jax.vjp(plain, x)[1](y)[0])


def test_a_later_format_is_refused():
    with pytest.raises(jax.errors.JaxRuntimeError, match="saved by a later einsmith"):
        custom_call({"version": 2}, 5, [((3,), "f4")], W)[0].block_until_ready()
