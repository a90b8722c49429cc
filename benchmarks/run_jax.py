"""The workloads on JAX, with both passes in one `jit`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax
from workloads import Workload, first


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


def _batch_norm(x: Array, gamma: Array, beta: Array, *_: Array, axis: int = 1) -> Array:
    others = tuple(n for n in range(x.ndim) if n != axis % x.ndim)
    return _normalized(x, others) * jnp.expand_dims(gamma, others) + jnp.expand_dims(beta, others)


def _group_norm(x: Array, gamma: Array, beta: Array, num_groups: int) -> Array:
    y = _normalized(x.reshape(len(x), num_groups, -1), (2,)).reshape(x.shape)
    return y * gamma[:, None, None] + beta[:, None, None]


def _conv(x: Array, w: Array, pad: int, stride: int = 1, groups: int = 1) -> Array:
    return lax.conv_general_dilated(
        x, w, [stride] * 2, [(pad, pad)] * 2, feature_group_count=groups
    )


def _avg_pool(x: Array, window: int, stride: int) -> Any:
    sizes = (1, 1, window, window), (1, 1, stride, stride)
    return lax.reduce_window(x, 0.0, lax.add, *sizes, "VALID") / window**2


def _rope(x: Array, cosine: Array, sine: Array) -> Array:
    low, high = jnp.split(x, 2, -1)
    return jnp.concatenate([low * cosine - high * sine, high * cosine + low * sine], -1)


def _lstm(x: Array, weight_ih: Array, weight_hh: Array) -> Array:
    def step(state: tuple[Array, Array], drive: Array) -> tuple[tuple[Array, Array], Array]:
        i, f, g, o = jnp.split(drive + state[0] @ weight_hh.T, 4, -1)
        c = jax.nn.sigmoid(f) * state[1] + jax.nn.sigmoid(i) * jnp.tanh(g)
        h = jax.nn.sigmoid(o) * jnp.tanh(c)
        return (h, c), h

    zeros = jnp.zeros((x.shape[1], weight_hh.shape[1]), x.dtype)
    return lax.scan(step, (zeros, zeros), x @ weight_ih.T)[1]


def _adam(weight: Array, grad: Array, m: Array, v: Array, step: Array) -> tuple[Array, ...]:
    m, v = 0.9 * m + 0.1 * grad, 0.999 * v + 0.001 * grad * grad
    change = m / (1 - 0.9**step) / (jnp.sqrt(v / (1 - 0.999**step)) + 1e-8)
    return weight - 1e-3 * change, m, v


def _window_attention(q: Array, k: Array, v: Array, window: int) -> Array:
    """Each block of `window` queries attends to itself and to the block before it."""

    def blocks(x: Array) -> Array:
        return x.reshape(len(x), -1, window, x.shape[-1])

    def pairs(x: Array) -> Array:
        before = jnp.pad(x[:, :-window], [(0, 0), (window, 0), (0, 0)])
        return jnp.concatenate([blocks(before), blocks(x)], 2)

    i = jnp.arange(q.shape[1]).reshape(-1, window, 1)
    j = i[:, :1] + jnp.arange(-window, window)
    mask = (j >= 0) & (j <= i) & (i - j < window)
    scores = jnp.where(mask, blocks(q) @ pairs(k).mT / q.shape[-1] ** 0.5, -jnp.inf)
    return (jax.nn.softmax(scores) @ pairs(v)).reshape(v.shape)


def _packed_attention(q: Array, k: Array, v: Array, _: Array, lengths: list[int]) -> Array:
    sequences = zip(*(lax.split(x, lengths, 1) for x in (q, k, v)))
    return jnp.concatenate([_attention(*each) for each in sequences], 1)


def _experts(x: Array, w: Array, gate: Array, chosen: Array, counts: list[int]) -> Array:
    order = chosen.ravel().argsort()
    tokens = order // chosen.shape[1]
    groups = lax.split(x[tokens], counts)
    ys = jnp.concatenate([group @ own.T for group, own in zip(groups, jnp.unstack(w))])
    return jnp.zeros((len(x), w.shape[1]), x.dtype).at[tokens].add(ys * gate.ravel()[order, None])


def _delta_rule(q: Array, k: Array, v: Array, beta: Array) -> Array:
    def step(state: Array, inputs: list[Array]) -> tuple[Array, Array]:
        qt, kt, vt, bt = inputs
        error = bt[:, None] * (vt - (state * kt[..., None]).sum(1))
        state += kt[..., None] * error[:, None]
        return state, (state * qt[..., None]).sum(1)

    start = jnp.zeros((len(q), k.shape[2], v.shape[2]), q.dtype)
    return lax.scan(step, start, [x.swapaxes(0, 1) for x in (q, k, v, beta)])[1].swapaxes(0, 1)


FUNCTIONS: dict[str, Callable[..., Any]] = {
    "batch_dot": lambda a, b, transpose_b=False: a @ (b.mT if transpose_b else b),
    "dense_gelu": lambda x, w, bias: jax.nn.gelu(x @ w.T + bias, approximate=False),
    "conv": _conv,
    "attention": lambda q, k, v, is_causal: _attention(q, k, v),
    "avg_pool": _avg_pool,
    "group_norm": _group_norm,
    "rope": _rope,
    "lstm": _lstm,
    "adam_update": _adam,
    "causal_attention": _attention,
    "batch_norm": _batch_norm,
    "layer_norm": lambda x, gamma, beta: _normalized(x, (-1,)) * gamma + beta,
    "softmax": jax.nn.softmax,
    "softmax_cross_entropy": optax.softmax_cross_entropy_with_integer_labels,
    "global_avg_pool": lambda x, channels_last=False: x.mean(
        (1, 2) if channels_last else (2, 3), keepdims=True
    ),
    "max_pool": _max_pool,
    "embedding": lambda table, ids: table[ids],
    "ctc": _ctc,
    "selective_scan": _selective_scan,
    "gaussian_sum": lambda x, y, w: (w * jnp.exp(-((x[:, None] - y) ** 2).sum(-1))).sum(-1),
    "max_plus": lambda a, b: (a[:, :, None] + b).max(1),
    "cost_volume": _cost_volume,
    "window_attention": _window_attention,
    "packed_attention": _packed_attention,
    "experts": _experts,
    "int8_dense": lambda x, w, scale: jnp.dot(x, w.T, preferred_element_type=jnp.int32) * scale,
    "delta_rule": _delta_rule,
    "cholesky": lambda a: jnp.linalg.cholesky(a, symmetrize_input=False),
    "sort": jnp.sort,
    "top_k": lambda x, k: tuple(lax.top_k(x, k)),
}


on_host = np.asarray


def prepare(workload: Workload, contestant: str) -> Callable[[], list[Any]]:
    jax.config.update("jax_enable_x64", workload.dtype == "float64")
    inputs, count = [jnp.asarray(array) for array in workload.inputs()], workload.trainable

    def function(*inputs: Array) -> Any:
        return FUNCTIONS[workload.kind](*inputs, **workload.attributes, **workload.known)

    if not count:
        forward = jax.jit(function)
        return lambda: [first(jax.block_until_ready(forward(*inputs)))]

    @jax.jit
    def both(seed: Array, *inputs: Array) -> list[Array]:
        y, pull = jax.vjp(lambda *trained: function(*trained, *inputs[count:]), *inputs[:count])
        return [y, *pull(seed)]

    seed = jnp.asarray(workload.cotangent(jax.eval_shape(function, *inputs).shape))
    return lambda: jax.block_until_ready(both(seed, *inputs))
