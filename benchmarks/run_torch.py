"""The workloads on PyTorch, with its own kernel wherever it has one."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from workloads import Array, Workload


def _ctc(logits: Tensor, labels: Tensor, lengths: Tensor) -> Tensor:
    frames = torch.full_like(lengths, logits.shape[1])
    logp = logits.log_softmax(-1).transpose(0, 1)
    return functional.ctc_loss(logp, labels, frames, lengths, reduction="none")


def _selective_scan(x: Tensor, dt: Tensor, a: Tensor, b: Tensor, c: Tensor) -> Tensor:
    h, ys = x.new_zeros(x.shape[0], *a.shape), []
    for xt, dtt, bt, ct in zip(*(tensor.unbind(1) for tensor in (x, dt, b, c))):
        h = torch.exp(dtt[..., None] * a) * h + (dtt * xt)[..., None] * bt[:, None]
        ys.append((h * ct[:, None]).sum(-1))
    return torch.stack(ys, 1)


def _cost_volume(a: Tensor, b: Tensor, radius: int) -> Tensor:
    padded, (n, _, h, w), side = functional.pad(b, [radius] * 4), a.shape, 2 * radius + 1
    shifts = [padded[..., u : u + h, v : v + w] for u in range(side) for v in range(side)]
    return torch.stack([(a * shift).mean(1) for shift in shifts], 1).view(n, side, side, h, w)


FUNCTIONS: dict[str, Callable[..., Tensor]] = {
    "batch_dot": lambda a, b, transpose_b=False: a @ (b.mT if transpose_b else b),
    "dense_gelu": lambda x, w, bias: functional.gelu(functional.linear(x, w, bias)),
    "conv": lambda x, w, pad: functional.conv2d(x, w, padding=pad),
    "causal_attention": lambda q, k, v: functional.scaled_dot_product_attention(
        q, k, v, is_causal=True
    ),
    "batch_norm": lambda x, gamma, beta, mean, var: functional.batch_norm(
        x, mean, var, gamma, beta, True
    ),
    "layer_norm": lambda x, gamma, beta: functional.layer_norm(x, x.shape[-1:], gamma, beta),
    "softmax": lambda x: x.softmax(-1),
    "softmax_cross_entropy": lambda x, labels: functional.cross_entropy(
        x, labels, reduction="none"
    ),
    "global_avg_pool": lambda x: functional.adaptive_avg_pool2d(x, 1),
    "max_pool": lambda x, window, stride, pad: functional.max_pool2d(x, window, stride, pad),
    "embedding": lambda table, ids: functional.embedding(ids, table),
    "ctc": _ctc,
    "selective_scan": _selective_scan,
    "gaussian_sum": lambda x, y, w: (w * torch.exp(-((x[:, None] - y) ** 2).sum(-1))).sum(-1),
    "max_plus": lambda a, b: (a[:, :, None] + b).max(1).values,
    "cost_volume": _cost_volume,
}


synchronize = torch.cuda.synchronize


def on_host(tensor: Tensor) -> Array:
    return tensor.cpu().to(torch.promote_types(tensor.dtype, torch.float32)).numpy()


def prepare(workload: Workload, compiled: bool = False) -> Callable[[], list[Any]]:
    def place(array: Array) -> Tensor:
        half = array.dtype.name == "bfloat16"
        tensor = (
            torch.tensor(array.view("i2")).view(torch.bfloat16) if half else torch.tensor(array)
        )
        return tensor.cuda() if workload.gpu else tensor

    torch.compiler.reset()
    # It would round the operands of f32 convolutions to 11 bits.
    torch.backends.cudnn.allow_tf32 = False
    inputs = [place(array) for array in workload.inputs()]
    trained = [tensor.requires_grad_() for tensor in inputs[: workload.trainable]]
    function = torch.compile(FUNCTIONS[workload.kind]) if compiled else FUNCTIONS[workload.kind]
    seed = place(workload.cotangent(function(*inputs, **workload.attributes).shape))

    def step() -> list[Any]:
        y = function(*inputs, **workload.attributes)
        gradients = torch.autograd.grad(y, trained, seed) if trained else ()
        # A broadcast view would leave the writing of the gradient to whoever reads it.
        return [y.detach(), *(g.contiguous() if 0 in g.stride() else g for g in gradients)]

    return step
