"""Ops on several devices. JAX fixes their number when it starts, so one child runs all the checks."""

import collections
import functools
import json
import os
import re
import subprocess
import sys
import traceback

import numpy as np
import pytest
from support import close, integers, normal, same

import einsmith as es

jax = pytest.importorskip("jax")
jnp, P, AxisType = jax.numpy, jax.P, jax.sharding.AxisType

OPS = es.compile(r"""
# A backslash, \22 and "quotes" in the source pass through the partitioner: é
op product(a: T[M, K], b: T[K, N]) -> y { y[m, n] = sum(a[m, k] * b[k, n]) }
op layer(a: T[M, K], b: T[K, N]) -> y { y[m, n] = tanh(sum(a[m, k] * b[k, n])) }
op swish(a: T[M, K], b: T[K, N]) -> y {
    z[m, n] = sum(a[m, k] * b[k, n])
    y[m, n] = z[m, n] * sigmoid(z[m, n])
}
op average(a: T[M, K], b: T[M, K]) -> y { y = sum[m, k](a[m, k] * b[m, k]) / (M * K) }
op shift(a: T[M, K], b: T[M, K]) -> y { y[m < M, k] = a[(m + 1) % M, k] * b[m, k] }
op chained(a: T[M, K], b: T[M]) -> (total, y) {
    total[m] = sum(a[m, k] * a[m, k])
    y[m] = total[m] * b[m]
}
op tally(a: T[M, K], b: T[K]) -> (y, count, signs, best) {
    y[m, k] = a[m, k] * b[k]
    count = sum[m, k](where(a[m, k] > 0, 1, -1))
    signs[k] = b[k] > 0
    best[m] = argmax(a[m, k])
}
op scaled_by_size(a: T[M, K], b: T[N]) -> y { y[n] = b[n] * M }
op clipped(a: T[M, K], b: T[K]) -> y { y[m, k] = a[m, k] * b[k] }
grad clipped {
    d.a[m, k] = minimum(d.y[m, k], 0.5) * b[k]
    d.b[k] = sum(minimum(d.y[m, k], 0.5) * a[m, k])
}
""")


@jax.custom_vjp
def clip_cotangent(y):
    return y


clip_cotangent.defvjp(lambda y: (y, None), lambda _, d: (jnp.minimum(d, 0.5),))

PLAIN = {
    "product": lambda a, b: a @ b,
    "layer": lambda a, b: jnp.tanh(a @ b),
    "swish": lambda a, b: jax.nn.silu(a @ b),
    "average": lambda a, b: (a * b).mean(),
    "shift": lambda a, b: jnp.roll(a, -1, 0) * b,
    "chained": lambda a, b: ((a * a).sum(1), (a * a).sum(1) * b),
    "tally": lambda a, b: (a * b, jnp.where(a > 0, 1, -1).sum(), b > 0, a.argmax(1)),
    "scaled_by_size": lambda a, b: b * len(a),
    "clipped": lambda a, b: clip_cotangent(a * b),
}
A = normal(8, 12, dtype=np.float32) / 2
SECOND = {"average": (8, 12), "shift": (8, 12), "chained": (8,), "tally": (12,), "clipped": (12,)}
SECOND["scaled_by_size"] = (4,)
LINE, SQUARE = {"x": 4}, {"x": 2, "y": 2}
CHECKS = {}


def check(function):
    CHECKS[function.__name__] = function
    return function


def mesh_of(sizes, *kinds):
    return jax.make_mesh(tuple(sizes.values()), tuple(sizes), kinds * (len(sizes) // len(kinds)))


def second(name):
    return normal(*SECOND.get(name, (12, 4)), dtype=np.float32, seed=1)


def placed(mesh, *pairs):
    return [jax.device_put(array, jax.NamedSharding(mesh, spec)) for array, spec in pairs]


def collectives(compiled):
    """How many arrays each kind of collective moves. XLA may combine several in one instruction."""
    kinds = "all-reduce|all-gather|all-to-all|collective-permute|reduce-scatter"
    found = collections.Counter()
    for kind, operands in re.findall(rf" ({kinds})(?:-start)?\(([^)]*)\)", compiled.as_text()):
        found[kind] += operands.count("%")
    return dict(found)


def agree(found, expected):
    for a, b in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        (close if jnp.issubdtype(a.dtype, jnp.floating) else same)(np.asarray(a), b)


def with_gradients(f):
    def both(a, b):
        outputs, pull = jax.vjp(
            lambda *x: [y for y in jax.tree.leaves(f(*x)) if y.dtype == jnp.float32], a, b
        )
        return outputs, pull([jnp.cos(y) for y in outputs])

    return both


def partitioned(kind, sizes, name, specs, forward, training):
    """Values and gradients are right, and the collectives are those expected."""
    mesh, b = mesh_of(sizes, kind), second(name)
    arrays = placed(mesh, *zip((A, b), specs))
    for transform, expected in ((lambda f: f, forward), (with_gradients, training)):
        compiled = jax.jit(transform(OPS[name])).lower(*arrays).compile()
        agree(compiled(*arrays), jax.jit(transform(PLAIN[name]))(A, b))
        found = collectives(compiled)
        assert found == expected or expected is None, f"{found} instead of {expected}"


def reduces(count):
    return {"all-reduce": count} if count else {}


ROWS, COLUMNS = P("x"), P(None, "x")
GATHER = {"all-gather": 1}
CASES = {
    "rows_pass_through": (LINE, "swish", (ROWS, P()), {}, reduces(1)),
    "a_summed_axis_is_reduced": (LINE, "product", (COLUMNS, ROWS), reduces(1), reduces(1)),
    "rows_and_columns": (SQUARE, "layer", (ROWS, P(None, "y")), {}, reduces(2)),
    "rows_and_a_sum": (SQUARE, "product", (P("y", "x"), ROWS), reduces(1), reduces(2)),
    "two_mesh_axes_on_one": (SQUARE, "layer", (P(("y", "x")), P()), {}, reduces(1)),
    "two_sums_are_one_reduction": (SQUARE, "average", (P("x", "y"),) * 2, reduces(1), reduces(1)),
    "a_sum_under_tanh_is_gathered": (LINE, "layer", (COLUMNS, P()), GATHER, None),
    "a_shifted_axis_is_gathered": (SQUARE, "shift", (P("x", "y"), P(None, "y")), GATHER, None),
    "a_partial_output_is_reused": (LINE, "chained", (COLUMNS, P()), reduces(2), None),
    "integer_outputs": (SQUARE, "tally", (ROWS, P()), reduces(1), None),
    "only_a_shape_is_read": (SQUARE, "scaled_by_size", (ROWS, P("y")), {}, {}),
    "a_grad_block": (LINE, "clipped", (ROWS, P()), {}, reduces(1)),
    "conflicting_shardings": (LINE, "product", (ROWS, COLUMNS), GATHER, None),
}
for kind in (AxisType.Auto, AxisType.Explicit):
    for label, case in CASES.items():
        CHECKS[f"{kind.name}_{label}"] = functools.partial(partitioned, kind, *case)


def loss(f):
    return lambda a, b: jnp.sin(f(a, b)).sum()


def transformed(kind):
    mesh, b = mesh_of(SQUARE, kind), second("swish")
    batch = np.stack([A, -A])

    def per_example(f):
        return jax.vmap(jax.grad(loss(f), 1), (0, None))

    def pushed(f):
        return lambda *primals: jax.jvp(f, primals, primals)

    for transform, a, spec in (
        (lambda f: jax.grad(loss(jax.vmap(f, (0, None))), (0, 1)), batch, P("x", "y")),
        (per_example, batch, P("x", "y")),
        (pushed, A, ROWS),
        (lambda f: jax.grad(loss(jax.grad(loss(f))), 1), A, ROWS),
    ):
        with jax.set_mesh(mesh):
            arrays = placed(mesh, (a, spec), (b, P()))
            compiled = jax.jit(transform(OPS.swish)).lower(*arrays).compile()
            found = compiled(*arrays)
        agree(found, jax.jit(transform(PLAIN["swish"]))(a, b))
        assert set(collectives(compiled)) <= {"all-reduce"}


def awkward(kind):
    mesh, b = mesh_of(SQUARE, kind), second("product")
    batch = np.stack([A, A / 2])

    def gradient(f):
        return jax.grad(loss(lambda batch, b: jax.vmap(lambda a: f(a, b))(batch)), (0, 1))

    with jax.set_mesh(mesh):
        # The batch and the shared operand compete for one axis of the mesh.
        found = jax.jit(gradient(OPS.product))(*placed(mesh, (batch, ROWS), (b, ROWS)))
        halves = [np.sign(x).astype(jnp.bfloat16) for x in (A, b)]
        y = jax.jit(OPS.product)(*placed(mesh, *zip(halves, (COLUMNS, ROWS))))
        (rows,) = placed(mesh, (A, ROWS))
        dropped = jax.jit(lambda x: es.std.dropout(x, 2**40))(rows)
        empty = jax.jit(OPS.product)(*placed(mesh, (A, ROWS), (b[:, :0], P())))
    agree(found, gradient(PLAIN["product"])(batch, b))
    same(np.asarray(y), np.sign(A) @ np.sign(b), jnp.bfloat16)
    # Random numbers depend on an element's position in the whole array.
    same(np.asarray(dropped), es.std.dropout(A, 2**40))
    assert empty.shape == (8, 0)


def eager(kind):
    mesh, b = mesh_of(LINE, kind), second("swish")
    with jax.set_mesh(mesh):
        arrays = placed(mesh, (A, ROWS), (b, P()))
        y, gradients = OPS.swish(*arrays), jax.grad(loss(OPS.swish), (0, 1))(*arrays)
    assert y.sharding.shard_shape(y.shape) == (2, 4)
    agree([y, gradients], [jax.nn.silu(A @ b), jax.grad(loss(PLAIN["swish"]), (0, 1))(A, b)])


for kind in (AxisType.Auto, AxisType.Explicit):
    CHECKS[f"{kind.name}_other_transforms"] = functools.partial(transformed, kind)
    CHECKS[f"{kind.name}_awkward_operands"] = functools.partial(awkward, kind)
    CHECKS[f"{kind.name}_outside_jit"] = functools.partial(eager, kind)


@check
def shardings_that_only_jit_knows():
    mesh, b = mesh_of(LINE, AxisType.Auto), second("swish")
    shardings = tuple(jax.NamedSharding(mesh, spec) for spec in (ROWS, P()))
    step = jax.jit(with_gradients(OPS.swish), in_shardings=shardings).lower(A, b).compile()
    agree(step(A, b), with_gradients(PLAIN["swish"])(A, b))
    assert collectives(step) == reduces(1)


@check
def an_axis_that_does_not_divide_evenly():
    sharding = jax.NamedSharding(mesh_of(LINE, AxisType.Auto), ROWS)
    table, ids = jax.device_put(A, sharding), 1 + integers(7, 6).astype(np.int32)

    def total(table):
        return es.std.embedding(table, jax.lax.with_sharding_constraint(ids, sharding)).sum()

    agree(jax.jit(total)(table), A[ids].sum())


@check
def a_mesh_with_both_kinds_of_axes():
    mesh, b = mesh_of(SQUARE, AxisType.Explicit, AxisType.Auto), second("product")
    for specs in ((P("x", "y"), P("y")), (P("y", "x"), P("x")), (P("y"), P())):
        with jax.set_mesh(mesh):
            found = jax.jit(with_gradients(OPS.product))(*placed(mesh, *zip((A, b), specs)))
        agree(found, with_gradients(PLAIN["product"])(A, b))


@check
def the_older_partitioner():
    jax.config.update("jax_use_shardy_partitioner", False)
    try:
        partitioned(AxisType.Auto, *CASES["rows_and_a_sum"])
    finally:
        jax.config.update("jax_use_shardy_partitioner", True)


@check
def shard_map_sums_the_gradient_of_a_replicated_operand():
    mesh, b = mesh_of(SQUARE, AxisType.Auto), second("swish")
    expected = jax.grad(loss(PLAIN["swish"]), (0, 1))(A, b)
    for checked, wrap in ((True, jax.jit), (True, lambda f: f), (False, jax.jit)):
        mapped = jax.shard_map(
            OPS.swish,
            mesh=mesh,
            in_specs=(ROWS, P(None, "y")),
            out_specs=P("x", "y"),
            check_vma=checked,
        )
        agree(wrap(jax.grad(loss(mapped), (0, 1)))(A, b), expected)
    mapped = jax.shard_map(OPS.swish, mesh=mesh, in_specs=(ROWS, P()), out_specs=ROWS)
    agree(*(jax.jit(jax.hessian(loss(f), 1))(A, b) for f in (mapped, PLAIN["swish"])))
    agree(*(jax.jvp(f, (A, b), (A, b)) for f in (mapped, PLAIN["swish"])))


@check
def shard_map_over_a_part_of_the_mesh():
    b = second("swish")
    for kind in (AxisType.Auto, AxisType.Explicit):
        with jax.set_mesh(mesh := mesh_of(SQUARE, kind)):
            mapped = jax.shard_map(
                OPS.swish, in_specs=(ROWS, P()), out_specs=ROWS, axis_names={"x"}
            )
            found = jax.jit(jax.grad(loss(mapped), (0, 1)))(
                *placed(mesh, (A, ROWS), (b, P(None, "y")))
            )
        agree(found, jax.grad(loss(PLAIN["swish"]), (0, 1))(A, b))


@check
def a_result_varies_as_its_inputs_do():
    mesh, b = mesh_of(LINE, AxisType.Auto), normal(12, 12, dtype=np.float32) / 4

    def network(f):
        def twice(a, b):
            carried = jax.lax.scan(lambda a, _: (f(a, b), None), a, length=2)[0]
            return jax.lax.psum(carried, "x") + f(b[:2], b)

        return loss(jax.shard_map(twice, mesh=mesh, in_specs=(ROWS, P()), out_specs=P()))

    agree(
        *(
            jax.jit(jax.value_and_grad(network(f), (0, 1)))(A, b)
            for f in (OPS.swish, PLAIN["swish"])
        )
    )


@check
def large_kernels_share_the_pool_with_all_devices():
    mesh, a = mesh_of(LINE, AxisType.Auto), normal(1024, 256, dtype=np.float32) / 16
    b = normal(256, 256, dtype=np.float32)
    arrays, step = placed(mesh, (a, ROWS), (b, P())), jax.jit(jax.grad(loss(OPS.layer), 1))
    results = [step(*arrays) for _ in range(20)]
    agree(results, [jax.grad(loss(PLAIN["layer"]), 1)(a, b)] * 20)


@check
def a_sharded_graph_holds_no_address_and_exports():
    mesh, b = mesh_of(LINE, AxisType.Auto), second("product")
    arrays, step = placed(mesh, (A, COLUMNS), (b, ROWS)), jax.jit(OPS.product)
    assert set(re.findall(r"custom_call @(\w+)", step.lower(*arrays).as_text())) == {"einsmith"}
    checks = [jax.export.DisabledSafetyCheck.custom_call("einsmith")]
    saved = jax.export.export(step, disabled_checks=checks)(*arrays).serialize()
    compiled = jax.jit(jax.export.deserialize(saved).call).lower(*arrays).compile()
    agree(compiled(*arrays), A @ b)
    assert collectives(compiled) == reduces(1)


@pytest.fixture(scope="module")
def failures():
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": "4", "PYTHONPATH": os.pathsep.join(sys.path)}
    done = subprocess.run(
        [sys.executable, __file__], env=environment, capture_output=True, text=True, timeout=600
    )
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


@pytest.mark.parametrize("name", CHECKS)
def test_on_four_devices(failures, name):
    assert failures[name] is None, failures[name]


def failure(function):
    try:
        function()
    except Exception:
        return traceback.format_exc()
    return None


if __name__ == "__main__":
    print(json.dumps({name: failure(CHECKS[name]) for name in sys.argv[1:] or CHECKS}))
