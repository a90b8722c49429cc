"""The workloads on JAX, with both passes in one `jit`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax
from workloads import Workload


def _normalized(x: Array, axes: tuple[int, ...]) -> Array:
    return (x - x.mean(axes, keepdims=True)) * lax.rsqrt(x.var(axes, keepdims=True) + 1e-5)


def _attention(q: Array, k: Array, v: Array) -> Array:
    scores = jnp.where(jnp.tri(q.shape[-2], dtype=bool), q @ k.mT / q.shape[-1] ** 0.5, -jnp.inf)
    return jax.nn.softmax(scores) @ v


def _max_pool(x: Array, window: int, stride: int, pad: int) -> Any:
    padding = [(0, 0), (0, 0), (pad, pad), (pad, pad)]
    return lax.reduce_window(
        x, -jnp.inf, lax.max, (1, 1, window, window), (1, 1, stride, stride), padding
    )


def _ctc(logits: Array, labels: Array, lengths: Array) -> Any:
    padding = (jnp.arange(labels.shape[1]) >= lengths[:, None]).astype(jnp.float32)
    return optax.ctc_loss(logits, jnp.zeros(logits.shape[:2], logits.dtype), labels, padding)


def _selective_scan(x: Array, dt: Array, a: Array, b: Array, c: Array) -> Array:
    def step(h: Array, inputs: list[Array]) -> tuple[Array, Array]:
        xt, dtt, bt, ct = inputs
        h = jnp.exp(dtt[..., None] * a) * h + (dtt * xt)[..., None] * bt[:, None]
        return h, (h * ct[:, None]).sum(-1)

    start = jnp.zeros((x.shape[0], *a.shape), x.dtype)
    return lax.scan(step, start, [array.swapaxes(0, 1) for array in (x, dt, b, c)])[1].swapaxes(
        0, 1
    )


def _cost_volume(a: Array, b: Array, radius: int) -> Array:
    (n, _, h, w), side = a.shape, 2 * radius + 1
    padded = jnp.pad(b, [(0, 0), (0, 0), (radius, radius), (radius, radius)])
    shifts = [padded[..., u : u + h, v : v + w] for u in range(side) for v in range(side)]
    return jnp.stack([(a * shift).mean(1) for shift in shifts], 1).reshape(n, side, side, h, w)


FUNCTIONS: dict[str, Callable[..., Any]] = {
    "batch_dot": lambda a, b, transpose_b=False: a @ (b.mT if transpose_b else b),
    "dense_gelu": lambda x, w, bias: jax.nn.gelu(x @ w.T + bias, approximate=False),
    "conv": lambda x, w, pad: lax.conv(x, w, (1, 1), "SAME" if pad else "VALID"),
    "causal_attention": _attention,
    "batch_norm": lambda x, gamma, beta, *_: (
        _normalized(x, (0, 2, 3)) * gamma[:, None, None] + beta[:, None, None]
    ),
    "layer_norm": lambda x, gamma, beta: _normalized(x, (-1,)) * gamma + beta,
    "softmax": jax.nn.softmax,
    "softmax_cross_entropy": optax.softmax_cross_entropy_with_integer_labels,
    "global_avg_pool": lambda x: x.mean((2, 3), keepdims=True),
    "max_pool": _max_pool,
    "embedding": lambda table, ids: table[ids],
    "ctc": _ctc,
    "selective_scan": _selective_scan,
    "gaussian_sum": lambda x, y, w: (w * jnp.exp(-((x[:, None] - y) ** 2).sum(-1))).sum(-1),
    "max_plus": lambda a, b: (a[:, :, None] + b).max(1),
    "cost_volume": _cost_volume,
}


on_host = np.asarray


def prepare(workload: Workload) -> Callable[[], list[Any]]:
    jax.config.update("jax_enable_x64", workload.dtype == "float64")
    inputs, count = [jnp.asarray(array) for array in workload.inputs()], workload.trainable

    def function(*inputs: Array) -> Any:
        return FUNCTIONS[workload.kind](*inputs, **workload.attributes)

    @jax.jit
    def both(seed: Array, *inputs: Array) -> list[Array]:
        y, pull = jax.vjp(lambda *trained: function(*trained, *inputs[count:]), *inputs[:count])
        return [y, *pull(seed)]

    seed = jnp.asarray(workload.cotangent(jax.eval_shape(function, *inputs).shape))
    return lambda: jax.block_until_ready(both(seed, *inputs))
