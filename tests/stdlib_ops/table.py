"""A call of each standard op that computes a function, and the same in PyTorch.

Float inputs are cast to the type under test. Oracles get them as `f64` tensors. Without PyTorch
the calls are still there, but no oracle may be used.
"""

import dataclasses
import importlib.util
import math
from collections.abc import Callable
from unittest import mock

import numpy as np
from support import integers, normal

HAS_ORACLES = importlib.util.find_spec("torch") is not None
torch = importlib.import_module("torch") if HAS_ORACLES else mock.MagicMock()
F = torch.nn.functional


@dataclasses.dataclass
class Case:
    op: str
    oracle: Callable
    inputs: tuple
    attributes: dict


CASES = []


def case(op, oracle, *inputs, **attributes):
    CASES.append(Case(op, oracle, inputs, attributes))


def positive(*shape, seed=0):
    return np.abs(normal(*shape, seed=seed)) + 0.25


def distinct(*shape):
    """No two are equal, even in `bf16`."""
    size = math.prod(shape)
    return (np.random.default_rng(shape).permutation(size).reshape(shape) - size // 2) / 16


X, Y, ROW = normal(3, 5, 19), normal(3, 5, 19, seed=1), normal(19)
IMAGE, GAMMA, BETA = normal(2, 6, 7, 9), normal(6), normal(6, seed=1)

# Creation
case("zeros", lambda: torch.zeros(2, 3), shape=(2, 3))
case("ones", lambda: torch.ones(4, dtype=torch.int8), shape=4, dtype="i8")
case("full", lambda: torch.full((2, 3), 2**40 + 1), shape=(2, 3), fill_value=2**40 + 1)
case("full", lambda: torch.full((), 1.5), shape=(), fill_value=1.5)
case("arange", lambda: torch.arange(9, -3, -2), start=9, stop=-3, step=-2)
case("arange", lambda: torch.arange(0.5, 3, 0.25), start=0.5, stop=3, step=0.25)
case("arange", lambda: torch.arange(0), stop=-2)
case("one_hot", lambda i: F.one_hot(i, 7).float(), integers(7, 3, 4), num_classes=7)
case("cast", lambda x: x.to(torch.int32), 9 * X, dtype="i32")

# Element-wise
for name in ("add", "subtract", "multiply", "divide", "logaddexp"):
    case(name, getattr(torch, name), X, ROW)
for name in ("maximum", "minimum"):
    case(name, getattr(torch, name), distinct(5, 1), distinct(19) + 1 / 32)
case("power", torch.pow, positive(3, 1, 19), normal(5, 1))
case("where", torch.where, X > 0, Y, ROW)
case("clip", torch.clamp, distinct(5, 19), np.array(-0.53), positive(19) + 0.01)
for name in (
    "negative",
    "abs",
    "sign",
    "floor",
    "ceil",
    "round",
    "exp",
    "expm1",
    "sin",
    "cos",
    "erf",
):
    case(name, getattr(torch, name), X)
for name in ("sqrt", "rsqrt", "log", "log1p", "lgamma"):
    case(name, getattr(torch, name), positive(5, 19))
case("isnan", torch.isnan, np.where(X > 0, X, np.nan))
case("stop_gradient", lambda x: x.detach() + 0 * x, X)

# Activations
for name in (
    "relu",
    "sigmoid",
    "tanh",
    "softsign",
    "softplus",
    "leaky_relu",
    "elu",
    "selu",
    "gelu",
    "silu",
):
    case(name, getattr(F, name), 3 * X)
case("softplus", lambda x: F.softplus(x, 2, 3), 3 * X, beta=2, threshold=3)
case("gelu", lambda x: F.gelu(x, approximate="tanh"), 3 * X, approximate="tanh")
case("prelu", F.prelu, X, normal(5))
case("prelu", F.prelu, X, normal(1))
case("rrelu", F.rrelu, X)

# Shape
case("reshape", lambda x: x.reshape(19, -1, 3), X, shape=(19, -1, 3))
case("transpose", lambda x: x.permute(2, 1, 0), X)
case("transpose", lambda x: x.permute(1, 2, 0), X, axes=(1, -1, 0))
case("expand_dims", lambda x: x[:, None, :, :, None], X, axis=(1, -1))
case("squeeze", torch.squeeze, normal(1, 5, 1, 3))
case("squeeze", lambda x: x.squeeze(2), normal(1, 5, 1, 3), axis=-2)
case("broadcast_to", lambda x: x.expand(2, 5, 19), normal(5, 1), shape=(2, 5, 19))
case("broadcast_like", lambda x, y: x.expand_as(y), ROW, integers(2, 4, 19))
case("tile", lambda x: x.tile(2, 3), X, reps=(2, 3))
case("tile", lambda x: x.tile(2, 1, 2), ROW, reps=(2, 1, 2))
case("flip", lambda x: x.flip(0, 2), X, axis=(0, -1))
case("flip", lambda x: x.flip(0, 1, 2), X)
case("pad", lambda x: F.pad(x, (1, 2) * 3, value=1.5), X, pad_width=(1, 2), constant_values=1.5)
for mode in ("edge", "reflect", "symmetric", "wrap"):
    WIDTHS = ((0, 1), (7, 2), (3, 25))
    at = np.pad(np.arange(3 * 4).reshape(3, 4, 1), WIDTHS, mode)
    case("pad", lambda x, at=at: x.flatten()[at], normal(3, 4, 1), pad_width=WIDTHS, mode=mode)
case("concat", lambda a, b: torch.cat([a, b], 1), X, normal(3, 2, 19), axis=1)
case("concat", lambda a, b: torch.cat([a, b], -1), normal(3, 5, 0), X, axis=-1)
case("stack", lambda a, b: torch.stack([a, b], -2), X, Y, axis=-2)
case("repeat", lambda x: x.repeat_interleave(3, 1), X, repeats=3, axis=-2)
case("repeat", lambda x: x.repeat_interleave(2), X, repeats=2)
case("split", lambda x: torch.stack(x.chunk(3, 1)), IMAGE, indices_or_sections=3, axis=1)
case("depth_to_space", lambda x: F.pixel_shuffle(x, 2), normal(2, 8, 3, 5), block=2, mode="CRD")
case(
    "depth_to_space",
    lambda x: x.view(2, 2, 2, 2, 3, 5).permute(0, 3, 4, 1, 5, 2).reshape(2, 2, 6, 10),
    normal(2, 8, 3, 5),
    block=2,
)
case("space_to_depth", lambda x: F.pixel_unshuffle(x, 2), normal(2, 3, 4, 6), block=2, mode="CRD")
case(
    "space_to_depth",
    lambda x: x.view(2, 3, 2, 2, 3, 2).permute(0, 3, 5, 1, 2, 4).reshape(2, 12, 2, 3),
    normal(2, 3, 4, 6),
    block=2,
)
case("slice", lambda x: x[1:, -4:99], X, start=(1, -4), stop=(3, 99))
case("slice", lambda x: x.flip(2)[..., 2::3], X, start=-3, step=-3, axes=-1)
case("slice", lambda x: x[2:1], X, start=2, stop=1)
case(
    "slice_assign",
    lambda x, v: x.slice_scatter(v.expand(3, 5, 4), 2, 2, 13, 3),
    X,
    normal(5, 1),
    start=2,
    stop=13,
    step=3,
    axes=2,
)

# Reductions
for name, oracle in {
    "sum": torch.sum,
    "mean": torch.mean,
    "max": torch.amax,
    "min": torch.amin,
}.items():
    case(name, lambda x, f=oracle: f(x, (0, 1, 2)), distinct(3, 4, 19))
    case(
        name,
        lambda x, f=oracle: f(x, (0, 2), True),
        distinct(3, 4, 19),
        axis=(-1, 0),
        keepdims=True,
    )
case("sum", lambda x: x, X, axis=())
case("sum", lambda x: x.sum(1), integers(256, 3, 70).astype(np.uint8), axis=1)
case("prod", lambda x: x.prod(1), X, axis=1)
case("argmax", torch.argmax, distinct(3, 4, 19))
case("argmin", lambda x: x.argmin(1, True), distinct(3, 4, 19), axis=1, keepdims=True)
case("sort", lambda x: x.sort(1).values, distinct(3, 4, 19), axis=1)
case("argsort", lambda x: x.argsort(descending=True), distinct(3, 4, 19), descending=True)
case("top_k", lambda x: tuple(x.topk(5)), distinct(3, 4, 19), k=5)
case("norm", torch.linalg.vector_norm, X)
case("norm", lambda x: x.abs().sum((0, 2), True), X, ord=1, axis=(0, -1), keepdims=True)
case("cumsum", lambda x: x.cumsum(1), X, axis=1)
case("cumsum", lambda x: x.flatten().cumsum(0), X)

# Indexing
IDS = integers(5, 2, 4)
case("embedding", lambda t, i: t[i], normal(5, 19), IDS)
case("take", lambda x, i: x[:, i], X, IDS - 2, axis=1)
case("take", lambda x, i: x[i.clamp(0, 2)], X, IDS - 1, mode="clip")
case("take", lambda x, i: x[..., i % 19], X, 9 * IDS - 9, axis=-1, mode="wrap")
case("pick", lambda x, i: x.gather(1, i[:, None])[:, 0], X, integers(5, 3, 19), axis=1)
COORDINATES = integers(6, 2, 4, 3) - 3
case("gather_nd", lambda x, i: x[tuple(i)], X, COORDINATES)
case(
    "scatter_nd",
    lambda x, i: x.new_zeros(3, 5, 19).index_put(tuple(i), x, accumulate=True),
    normal(4, 3, 19),
    COORDINATES,
    shape=(3, 5, 19),
)
for k in (-2, 0, 3):
    case("diag", lambda x, k=k: x.diag(k), normal(5, 7), k=k)
    case("diag", lambda x, k=k: x.diag(k), normal(5), k=k)
case(
    "ravel_multi_index",
    lambda i: (i[0] * 2**33 + i[1]) * 7 + i[2],
    integers(5, 3, 9),
    dims=(5, 2**33, 7),
)
case(
    "unravel_index",
    lambda i: torch.stack(torch.unravel_index(i, (4, 2**33, 7))),
    integers(2**37, 2, 9),
    shape=(4, 2**33, 7),
)
case(
    "scatter_add",
    lambda x, i, s: x.scatter_add(1, i, s),
    X,
    integers(5, 2, 7, 19),
    normal(2, 7, 19),
    axis=1,
)
case(
    "segment_sum",
    lambda x, i: x.new_zeros(6, 19).index_add(0, i, x),
    normal(11, 19),
    integers(5, 11),
    num_segments=6,
)

# Layers
case("batch_dot", lambda a, b: a @ b.mT, X, normal(1, 7, 19), transpose_b=True)
case("dot", lambda a, b: torch.tensordot(a, b, ([2], [1])), X, normal(2, 19, 4))
case("dot", torch.matmul, X, ROW)
case("dot", torch.mul, np.array(1.5), X)
case("fully_connected", F.linear, X, normal(7, 19), normal(7))
case(
    "conv",
    lambda x, w, b: F.conv2d(x, w, b, (2, 1), (1, 2), (1, 2), 2),
    IMAGE,
    normal(4, 3, 3, 2),
    normal(4),
    stride=(2, 1),
    pad=(1, 2),
    dilation=(1, 2),
    groups=2,
)
case(
    "conv",
    lambda x, w: F.conv2d(x, w, padding=1, groups=6),
    IMAGE,
    normal(6, 1, 3, 3),
    pad=1,
    groups=6,
)
case("conv", F.conv1d, X, normal(4, 5, 3))
case("conv", F.conv3d, normal(1, 2, 4, 5, 6), normal(3, 2, 2, 3, 2))
case(
    "conv_transpose",
    lambda x, w, b: F.conv_transpose2d(x, w, b, 2, 1, (1, 0), 2, (1, 2)),
    IMAGE,
    normal(6, 2, 3, 2),
    normal(4),
    stride=2,
    pad=1,
    output_padding=(1, 0),
    dilation=(1, 2),
    groups=2,
)
QKV = normal(2, 5, 8), normal(2, 7, 8), normal(2, 7, 3)
case("attention", F.scaled_dot_product_attention, *QKV)
case(
    "attention",
    lambda *x: F.scaled_dot_product_attention(*x, is_causal=True, scale=0.5),
    *QKV,
    is_causal=True,
    scale=0.5,
)
case("attention", F.scaled_dot_product_attention, *QKV, normal(5, 7) > 0.9)
case("attention", F.scaled_dot_product_attention, *QKV, normal(2, 1, 7))


def lstm(x, *weights):
    zeros = x.new_zeros(1, 3, 4)
    y, h, c = torch.lstm(x, (zeros, zeros), weights, False, 1, 0, False, False, False)
    return y, h[0], c[0]


case("lstm", lstm, normal(4, 3, 5), normal(16, 5), normal(16, 4))


def gru(x, w_ih, w_hh, b_ih=None, b_hh=None, h_0=None):
    weights = [w for w in (w_ih, w_hh, b_ih, b_hh) if w is not None]
    h_0 = x.new_zeros(3, 4) if h_0 is None else h_0
    y, h = torch.gru(x, h_0[None], weights, b_ih is not None, 1, 0, False, False, False)
    return y, h[0]


GRU = normal(4, 3, 5), normal(12, 5) / 2, normal(12, 4) / 2
case("gru", gru, *GRU)
case("gru", gru, *GRU, normal(12), normal(12, seed=1), normal(3, 4))

# Sequences
LENGTHS = np.array([2, 5, 1])
case(
    "sequence_mask",
    lambda x, n: torch.where((torch.arange(5) < n[:, None])[..., None], x, -1.5),
    X,
    LENGTHS,
    value=-1.5,
    axis=1,
)
case("sequence_last", lambda x, n: x[n - 1, torch.arange(3)], normal(5, 3, 19), LENGTHS)
case(
    "sequence_reverse",
    lambda x, ns: torch.stack(
        [torch.cat([x[:n, b].flip(0), x[n:, b]]) for b, n in enumerate(ns)], 1
    ),
    normal(5, 3, 19),
    LENGTHS,
)

# Pooling
WINDOWS = {"window": (3, 2), "stride": 2, "pad": 1, "ceil_mode": True}
case("global_avg_pool", lambda x: x.mean((2, 3), True), IMAGE)
case(
    "max_pool",
    lambda x: F.max_pool2d(x, (3, 2), 2, 1, ceil_mode=True),
    distinct(1, 3, 8, 9),
    **WINDOWS,
)
case(
    "sum_pool", lambda x: F.avg_pool2d(x, (3, 2), 2, 1, True, divisor_override=1), IMAGE, **WINDOWS
)
for include in (False, True):
    case(
        "avg_pool",
        lambda x, i=include: F.avg_pool2d(x, (3, 2), 2, 1, True, i),
        normal(2, 3, 8, 9),
        **WINDOWS,
        count_include_pad=include,
    )
case("lp_pool", lambda x: F.lp_pool2d(x, 2, 3, 2), IMAGE, window=3, stride=2)
case("lp_pool", lambda x: F.lp_pool2d(x.abs(), 1.5, 2, 1), IMAGE, window=2, p=1.5)


# Normalisation and losses
def batch_norm(x, gamma, beta, running_mean, running_var):
    variance, mean = torch.var_mean(x, (0, 2, 3), correction=0)
    y = F.batch_norm(x, None, None, gamma, beta, True)
    return (
        y,
        mean,
        (variance + 1e-5).rsqrt(),
        running_mean.lerp(mean, 0.1),
        running_var.lerp(variance, 0.1),
    )


case("batch_norm", batch_norm, IMAGE, GAMMA, BETA, normal(6, seed=2), positive(6))
case("layer_norm", lambda x, *p: F.layer_norm(x, [19], *p), X, ROW, normal(19, seed=1))
case("rms_norm", lambda x, g: F.rms_norm(x, [19], g, 1e-5), X, ROW)
case("group_norm", lambda x, *p: F.group_norm(x, 2, *p), IMAGE, GAMMA, BETA, num_groups=2)
case("instance_norm", lambda x, *p: F.instance_norm(x, None, None, *p), IMAGE, GAMMA, BETA)
for mode, axes in {"instance": (1, 2, 3), "channel": 1, "spatial": (2, 3)}.items():
    case(
        "l2_normalization",
        lambda x, a=axes: x / ((x * x).sum(a, True) + 1e-10).sqrt(),
        IMAGE,
        mode=mode,
    )
case("softmax", lambda x: (x / 2).softmax(1), X, axis=1, temperature=2)
case("log_softmax", lambda x: x.log_softmax(-1), X)
case("softmin", lambda x: F.softmin(x / 2, 1), X, axis=1, temperature=2)
case(
    "masked_softmax",
    lambda x, m: (x / 2).masked_fill(~m, -math.inf).softmax(-1),
    X,
    normal(5, 19) > 0,
    temperature=2,
)
LABELS = integers(5, 3, 19)
case(
    "softmax_cross_entropy", lambda x, i: F.cross_entropy(x, i, reduction="none"), X, LABELS, axis=1
)
case(
    "ctc_loss",
    lambda x, i: F.ctc_loss(
        x.log_softmax(2).transpose(0, 1), i, [5] * 3, [2] * 3, reduction="none"
    ),
    X,
    1 + integers(18, 3, 2),
)


# Output layers
def with_gradient(x, y, gradient):
    """`y`, whose gradient by `x` is `gradient` whatever the cotangent."""
    result = y.detach() + 0 * x
    x.register_hook(lambda _: gradient.detach())
    return result


case(
    "softmax_output",
    lambda x, i: with_gradient(
        x, x.softmax(1), 2 * (x.softmax(1) - F.one_hot(i).mT) * (i != 3)[:, None]
    ),
    X,
    LABELS,
    axis=1,
    grad_scale=2,
    ignore_label=3,
)
case(
    "linear_regression_output",
    lambda x, t: with_gradient(x, x, 2 * (x - t) / 95),
    X,
    Y,
    grad_scale=2,
)
case(
    "logistic_regression_output",
    lambda x, t: with_gradient(x, x.sigmoid(), (x.sigmoid() - t) / 95),
    X,
    Y,
)

# Sparse
SPARSE = normal(6, 9) * (normal(6, 9, seed=1) > 0.5) * (np.arange(6) != 2)[:, None]
ROWS, COLUMNS = np.nonzero(SPARSE)
CSR = SPARSE[ROWS, COLUMNS], COLUMNS, np.searchsorted(ROWS, np.arange(7))


def dense(data, *_):
    return data.new_zeros(6, 9).index_put((torch.tensor(ROWS), torch.tensor(COLUMNS)), data)


def to_row_sparse(x):
    (kept,) = torch.where(x.any(1))
    return (
        F.pad(x[kept], (0, 0, 0, 6 - len(kept))),
        F.pad(kept, (0, 6 - len(kept))),
        torch.tensor(len(kept)),
    )


case(
    "to_csr", lambda x: (x[ROWS, COLUMNS], *map(torch.tensor, CSR[1:])), SPARSE, capacity=len(ROWS)
)
case("from_csr", dense, *CSR, shape=(6, 9))
case("to_row_sparse", to_row_sparse, SPARSE)
case(
    "csr_where",
    lambda d, i, p, a, b: torch.where(dense(d) != 0, a, b),
    *CSR,
    normal(6, 9),
    normal(6, 9, seed=2),
)
case("csr_matmul", lambda d, i, p, b: dense(d) @ b, *CSR, normal(9, 19))


# Optimizers
def adam(weight, gradient, average, square, step):
    gradient = gradient + 0.1 * weight
    average, square = average.lerp(gradient, 0.2), square.lerp(gradient**2, 0.001)
    step = int(step)
    change = average / (1 - 0.8**step) / ((square / (1 - 0.999**step)).sqrt() + 1e-8)
    return weight - 0.5 * change, average, square


case("sgd_update", lambda w, g: w - 0.5 * (g + 0.1 * w), X, Y, lr=0.5, weight_decay=0.1)
case(
    "adam_update",
    adam,
    X,
    Y,
    normal(3, 5, 19, seed=2),
    positive(3, 5, 19),
    np.array(3),
    lr=0.5,
    betas=(0.8, 0.999),
    weight_decay=0.1,
)
