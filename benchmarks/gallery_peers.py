"""The gallery's ops as an expert writes them in PyTorch, without a kernel of their own.

`PEERS` has each op's formulations, by the words that the gallery's page uses for them.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

Function = Callable[..., Any]
IMPOSSIBLE = -1e30
"""A log-probability. With `-inf`, the gradient of `logaddexp` would be NaN."""


def compiled(function: Function) -> Function:
    """`torch.compile`, put off until the first call so that other processes do not import it."""
    made = functools.cache(lambda: torch.compile(function))
    return lambda *inputs, **attributes: made()(*inputs, **attributes)


def _rnnt_moves(logits: Tensor, labels: Tensor) -> tuple[Tensor, ...]:
    symbols = torch.stack([labels.new_zeros(logits.shape[::2]), functional.pad(labels, (0, 1))], 2)
    symbols = symbols[:, None].expand(-1, logits.shape[1], -1, -1)
    return logits.log_softmax(3).gather(3, symbols).unbind(3)


def _rnnt_loss(
    logits: Tensor, labels: Tensor, frames: Tensor, lengths: Tensor, moves: Function = _rnnt_moves
) -> Tensor:
    batch, steps, width, _ = logits.shape
    u = torch.arange(width)
    t = torch.arange(steps + width - 1)[:, None] - u
    outside = (t < 0) | (t >= steps)
    # Row `d` of each is the anti-diagonal `t + u == d`.
    blanks, emits = (
        each[:, t.clamp(0, steps - 1), u].masked_fill(outside, IMPOSSIBLE)
        for each in moves(logits, labels)
    )
    alphas = [functional.pad(logits.new_zeros(batch, 1), (0, width - 1), value=IMPOSSIBLE)]
    for blank, emit in zip(blanks.unbind(1)[:-1], emits.unbind(1)):
        moved = functional.pad(alphas[-1] + emit, (1, -1), value=IMPOSSIBLE)
        alphas.append(torch.logaddexp(alphas[-1] + blank, moved))
    return -(torch.stack(alphas, 1) + blanks)[torch.arange(batch), frames - 1 + lengths, lengths]


def _crf_loss(emissions: Tensor, transitions: Tensor, tags: Tensor) -> Tensor:
    """Probabilities that are rescaled at each step make the step one matrix product."""
    peaks = emissions.detach().amax(2, keepdim=True)
    first, *others = (emissions - peaks).exp().unbind(1)
    alpha, matrix, scales = first, transitions.exp(), [peaks.new_ones(len(peaks), 1)]
    for emission in others:
        scales.append(alpha.detach().sum(1, keepdim=True))
        alpha = alpha @ matrix * (emission / scales[-1])
    total = alpha.sum(1).log() + torch.cat(scales, 1).log().sum(1) + peaks.sum((1, 2))
    moves = transitions[tags[:, :-1], tags[:, 1:]].sum(1)
    return total - emissions.gather(2, tags[..., None]).sum((1, 2)) - moves


def _viterbi(emissions: Tensor, transitions: Tensor) -> Tensor:
    """`amax` is vectorised and `max` is not, so this too keeps scores and no pointers."""
    first, *others = emissions.unbind(1)
    bests, columns = [first], transitions.T.contiguous()
    for emission in others:
        bests.append(emission + (bests[-1][:, :, None] + transitions).amax(1))
    tags = [bests.pop().argmax(1)]
    for best in reversed(bests):
        tags.append((best + columns.index_select(0, tags[-1])).argmax(1))
    return torch.stack(tags[::-1], 1)


def _linear_cross_entropy(x: Tensor, w: Tensor, labels: Tensor) -> Tensor:
    return functional.cross_entropy(functional.linear(x, w), labels)


def _chunked_cross_entropy(x: Tensor, w: Tensor, labels: Tensor) -> Tensor:
    options = torch.nn.LinearCrossEntropyOptions(batch_chunk_size=256, chunking_method=None)
    return functional.linear_cross_entropy(x, w, labels, options=options)


def _neighbours(position: Tensor, size: int) -> tuple[Tensor, Tensor]:
    """The two pixels of a linear interpolation and their weights, which are zero off the image."""
    low = position.floor()
    pixels, part = torch.stack([low, low + 1], -1).long(), position - low
    weights = torch.stack([1 - part, part], -1) * ((pixels >= 0) & (pixels < size))
    return pixels.clamp(0, size - 1), weights


def _roi_taps(x: Tensor, boxes: Tensor, image: Tensor, bins: int, samples: int) -> list[Tensor]:
    """For each bin, the numbers of the pixels that it reads, and their weights."""
    _, height, width, _ = x.shape
    fractions = (torch.arange(bins * samples, dtype=x.dtype) + 0.5) / (bins * samples)
    at = torch.lerp(boxes[:, :2, None], boxes[:, 2:, None], fractions) - 0.5
    (cols, across), (rows, down) = (
        [each.view(len(boxes), bins, -1) for each in _neighbours(own.clamp(0, size - 1), size)]
        for own, size in zip(at.unbind(1), (width, height))
    )
    rows = (image[:, None, None] * height + rows) * width
    pixels = rows[:, :, None, :, None] + cols[:, None, :, None, :]
    weights = down[:, :, None, :, None] * across[:, None, :, None, :] / samples**2
    return [pixels.flatten(3), weights.flatten(3)]


def _bagged(x: Tensor, pixels: Tensor, weights: Tensor) -> Tensor:
    """The weighted sum of the pixels along their last axis, in one native kernel."""
    bags, weights = pixels.flatten(0, -2), weights.flatten(0, -2)
    sums = functional.embedding_bag(bags, x.flatten(0, 2), per_sample_weights=weights, mode="sum")
    return sums.view(*pixels.shape[:-1], -1)


def _gathered(x: Tensor, pixels: Tensor, weights: Tensor) -> Tensor:
    return (x.flatten(0, 2)[pixels] * weights[..., None]).sum(-2)


def _roi_align(
    x: Tensor, boxes: Tensor, image: Tensor, bins: int, samples: int, read: Function = _bagged
) -> Tensor:
    return read(x, *_roi_taps(x, boxes, image, bins, samples))


def _deformed(offset: Tensor) -> tuple[Tensor, Tensor]:
    """The row and the column of each tap."""
    height, width, tall, wide = offset.shape[1:5]
    i, j, r, s = torch.meshgrid(*map(torch.arange, (height, width, tall, wide)), indexing="ij")
    down, right = offset.unbind(-1)
    return i + r - tall // 2 + down, j + s - wide // 2 + right


def _deform_conv(x: Tensor, offset: Tensor, w: Tensor) -> Tensor:
    batch, height, width, _ = x.shape
    (rows, down), (cols, across) = map(_neighbours, _deformed(offset), (height, width))
    rows = (torch.arange(batch).view(-1, 1, 1, 1, 1, 1) * height + rows) * width
    pixels = rows[..., None] + cols[..., None, :]
    weights = down[..., None] * across[..., None, :]
    taps = _bagged(x, pixels.flatten(5), weights.flatten(5))
    return functional.linear(taps.flatten(3), w.flatten(1))


def _deform_conv_by_grid(x: Tensor, offset: Tensor, w: Tensor) -> Tensor:
    batch, height, width, _ = x.shape
    rows, cols = _deformed(offset)
    grid = torch.stack([2 * cols / (width - 1) - 1, 2 * rows / (height - 1) - 1], -1)
    grid = grid.flatten(3, 4).flatten(1, 2).transpose(1, 2)
    taps = functional.grid_sample(x.permute(0, 3, 1, 2).contiguous(), grid, align_corners=True)
    y = w.permute(0, 3, 1, 2).flatten(1).expand(batch, -1, -1) @ taps.flatten(1, 2)
    return y.mT.unflatten(1, (height, width))


def _overlaps(boxes: Tensor, threshold: float) -> Tensor:
    left, top, right, bottom = boxes.T.contiguous()
    wide = (torch.minimum(right[:, None], right) - torch.maximum(left[:, None], left)).clamp(0)
    tall = (torch.minimum(bottom[:, None], bottom) - torch.maximum(top[:, None], top)).clamp(0)
    both, area = wide * tall, (right - left) * (bottom - top)
    return both > threshold * (area[:, None] + area - both)


def _nms(boxes: Tensor, scores: Tensor, threshold: float, overlaps: Function = _overlaps) -> Tensor:
    """As on a GPU: a matrix of overlaps, and then a loop on the host over the boxes that stay."""
    order = scores.argsort(descending=True, stable=True)
    matrix, kept = overlaps(boxes[order], threshold).numpy(), []
    suppressed = torch.zeros(len(boxes), dtype=torch.bool).numpy()
    for i in range(len(boxes)):
        if not suppressed[i]:
            kept.append(i)
            suppressed |= matrix[i]
    return torch.zeros(len(boxes), dtype=torch.bool).index_fill_(0, order[kept], True)


def _rotary_gqa(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    length, pairs = q.shape[2], q.shape[3] // 2
    angle = torch.arange(length)[:, None] * 1e4 ** (-torch.arange(pairs, dtype=q.dtype) / pairs)
    cos, sin = angle.cos(), angle.sin()
    q, k = (
        torch.cat([low * cos - high * sin, high * cos + low * sin], -1)
        for low, high in (q.chunk(2, -1), k.chunk(2, -1))
    )
    return functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)


def _routed_experts(x: Tensor, router: Tensor, up: Tensor, down: Tensor, k: int) -> Tensor:
    best, chosen = functional.linear(x, router).topk(k)
    order, counts = chosen.flatten().argsort(), chosen.flatten().bincount(minlength=len(router))
    tokens, gate = order // k, best.softmax(1).flatten()[order, None]
    groups = zip(x.index_select(0, tokens).split(counts.tolist()), up.unbind(), down.unbind())
    ys = [functional.linear(functional.silu(functional.linear(g, a)), b) for g, a, b in groups]
    return torch.zeros_like(x).index_add(0, tokens, torch.cat(ys) * gate)


def _top_p(logits: Tensor, draw: Tensor, p: float) -> Tensor:
    """The nucleus is usually small, so this ranks more tokens only if it must."""
    probability, count = logits.softmax(1), 1024
    while True:
        ranked, order = probability.topk(min(count, logits.shape[1]))
        mass = ranked.cumsum(1)
        if count >= logits.shape[1] or (mass[:, -1] >= p).all():
            break
        count *= 4
    last = (mass[:, :-1] < p).sum(1, keepdim=True)
    rank = torch.searchsorted(mass, draw[:, None] * mass.gather(1, last), right=True)
    return order.gather(1, rank)[:, 0]


def _gated_delta_rule(*inputs: Tensor, chunk: int = 64) -> Tensor:
    """The chunked form of Yang et al.: a triangular solve within chunks, and a loop over them."""
    q, k, v, gate, beta = (x.unflatten(1, (-1, chunk)) for x in inputs)
    total = gate.cumsum(2)[..., None]
    decay = (total - total.mT).tril().exp().tril()
    k_beta = k * beta[..., None]
    sides = torch.cat([v * beta[..., None], k_beta * total.exp()], 3)
    solved = torch.linalg.solve_triangular(
        k_beta @ k.mT * decay, sides, upper=False, unitriangular=True
    )
    u, w = solved.split([v.shape[3], k.shape[3]], 3)
    last = total[:, :, -1:]
    state, states, errors = q.new_zeros(len(q), k.shape[3], v.shape[3]), [], []
    parts = u, w, k * (last - total).exp(), last.exp()
    for own_u, own_w, keys, fade in zip(*(x.unbind(1) for x in parts)):
        states.append(state)
        errors.append(torch.baddbmm(own_u, own_w, state, alpha=-1))
        state = torch.baddbmm(state * fade, keys.mT, errors[-1])
    y = q * total.exp() @ torch.stack(states, 1) + q @ k.mT * decay @ torch.stack(errors, 1)
    return y.flatten(1, 2)


def _diagonal_ssm(x: Tensor, a: Tensor, c: Tensor, dt: Tensor, block: int = 32) -> Tensor:
    """S4D's convolution by FFT. The powers of the poles are products of two short tables."""
    length, rate = x.shape[1], dt[:, None] * a
    gain = c * (rate.exp() - 1) / a
    fine = (rate[..., None] * torch.arange(block)).exp()
    coarse = (rate[:, None] * torch.arange(0, length, block)[:, None]).exp()
    kernel = 2 * (gain[:, None] * coarse @ fine).real.flatten(1)
    spectrum = torch.fft.rfft(x.mT, 2 * length) * torch.fft.rfft(kernel, 2 * length)
    return torch.fft.irfft(spectrum)[..., :length].mT


def _knn(queries: Tensor, points: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Chunks stay in the cache, and only the neighbours' distances are differentiated."""
    with torch.no_grad():
        norms = points.square().sum(1)
        # This is the product inside `cdist`, without its root and the constant of each row.
        rows = (torch.addmm(norms, part, points.T, alpha=-2) for part in queries.split(128))
        neighbours = torch.cat([each.topk(k, largest=False).indices for each in rows])
    return (queries[:, None] - points[neighbours]).square().sum(2), neighbours


def _edge_weights(scores: Tensor, target: Tensor, nodes: int) -> Tensor:
    zeros, index = scores.new_zeros(nodes, scores.shape[1]), target[:, None].expand_as(scores)
    peak = zeros.scatter_reduce(0, index, scores.detach(), "amax", include_self=False)
    weight = (scores - peak.index_select(0, target)).exp()
    return weight / zeros.scatter_add(0, index, weight).index_select(0, target)


def _edge_softmax(scores: Tensor, values: Tensor, source: Tensor, target: Tensor) -> Tensor:
    weights = _edge_weights(scores, target, len(values))[..., None]
    return torch.zeros_like(values).index_add(0, target, weights * values.index_select(0, source))


def _edge_bags(scores: Tensor, values: Tensor, source: Tensor, target: Tensor) -> Tensor:
    """With the edges sorted by target, each head is a sparse product, and holds no messages."""
    order, degrees = target.argsort(), target.bincount(minlength=len(values))
    weights = _edge_weights(scores, target, len(values)).index_select(0, order).T.contiguous()
    source, starts = source[order], degrees.cumsum(0) - degrees
    heads = [
        functional.embedding_bag(source, table, starts, per_sample_weights=own, mode="sum")
        for table, own in zip(values.unbind(1), weights.unbind())
    ]
    return torch.stack(heads, 1)


def _kalman(z: Tensor, noise: Tensor, f: Tensor, q: Tensor, h: Tensor) -> Tensor:
    mu, cov = z.new_zeros(len(z), len(f)), torch.eye(len(f), dtype=z.dtype).expand(len(z), -1, -1)
    q, roots, errors = q.diag(), [], []
    for observed, r in zip(z.unbind(1), noise.diag_embed().unbind(1)):
        mu, cov = mu @ f.T, f @ cov @ f.T + q
        cross = h @ cov
        root = torch.linalg.cholesky_ex(cross @ h.T + r).L
        sides = torch.cat([cross, (observed - mu @ h.T)[..., None]], 2)
        gain, error = torch.linalg.solve_triangular(root, sides, upper=False).split(len(f), 2)
        mu, cov = mu + (gain * error).sum(1), torch.baddbmm(cov, gain.mT, gain, alpha=-1)
        roots.append(root)
        errors.append(error)
    diagonals = torch.stack(roots, 1).diagonal(0, 2, 3)
    return diagonals.log().sum((1, 2)) + torch.cat(errors, 2).square().sum((1, 2)) / 2


def _sinkhorn_step(
    scores: Tensor, log_a: Tensor, log_b: Tensor, g: Tensor
) -> tuple[Tensor, Tensor]:
    f = log_a - (scores + g).logsumexp(1)
    return f, log_b - (scores + f[:, None]).logsumexp(0)


def _sinkhorn(
    cost: Tensor, a: Tensor, b: Tensor, eps: float, tolerance: float, step: Function
) -> Tensor:
    # A start that needs a gradient, as the later steps do, spares `step` a second compile.
    fixed, g = (-cost / eps, a.log(), b.log()), torch.zeros_like(b, requires_grad=True)
    while True:
        before, (f, g) = g, step(*fixed, g)
        if (g - before).abs().max() < tolerance:
            return (cost * (f[:, None] + g + fixed[0]).exp()).sum()


def _sinkhorn_by_scaling(
    cost: Tensor, a: Tensor, b: Tensor, eps: float, tolerance: float
) -> Tensor:
    """It takes no `exp` in a step, and is right only while the kernel does not underflow."""
    kernel, v = (-cost / eps).exp(), torch.ones_like(b)
    while True:
        u = a / (kernel @ v)
        before, v = v, b / (u @ kernel)
        if (v / before).log().abs().max() < tolerance:
            return u @ (cost * kernel) @ v


def _adamw(*lists: list[Tensor]) -> Callable[[], None]:
    weights, gradients = lists
    for weight, gradient in zip(weights, gradients):
        weight.grad = gradient
    return torch.optim.AdamW(weights, fused=True).step


PEERS: dict[str, dict[str, Function]] = {
    "rnnt_loss": {
        "a loop over anti-diagonals": _rnnt_loss,
        "a loop over anti-diagonals, with the softmax compiled": functools.partial(
            _rnnt_loss, moves=compiled(_rnnt_moves)
        ),
    },
    "crf_loss": {"a loop of rescaled matrix products": _crf_loss},
    "viterbi": {"a loop of `amax`": _viterbi},
    "linear_cross_entropy": {
        "`linear` and `cross_entropy`, compiled": compiled(_linear_cross_entropy),
        "the chunked `linear_cross_entropy`": _chunked_cross_entropy,
    },
    "roi_align": {
        "`embedding_bag`": _roi_align,
        "a gather, compiled": functools.partial(_roi_align, read=compiled(_gathered)),
    },
    "deform_conv": {
        "`embedding_bag` and a product": _deform_conv,
        "`grid_sample` and a product": _deform_conv_by_grid,
    },
    "nms": {
        "a compiled matrix of overlaps, and a loop": functools.partial(
            _nms, overlaps=compiled(_overlaps)
        ),
    },
    "rotary_gqa": {
        "`scaled_dot_product_attention`": _rotary_gqa,
        "`scaled_dot_product_attention`, compiled": compiled(_rotary_gqa),
    },
    "routed_experts": {"sorted tokens, and products for each expert": _routed_experts},
    "top_p": {"`topk`, widened until it holds the nucleus": _top_p},
    "gated_delta_rule": {
        f"chunks of {chunk}, with a triangular solve": functools.partial(
            _gated_delta_rule, chunk=chunk
        )
        for chunk in (32, 64)
    },
    "diagonal_ssm": {"a convolution by FFT": _diagonal_ssm},
    "knn": {"`addmm` and `topk` in chunks": _knn},
    "edge_softmax": {
        "scatters": _edge_softmax,
        "sorted edges and `embedding_bag`": _edge_bags,
        "scatters, compiled": compiled(_edge_softmax),
    },
    "kalman": {"a loop of batched Cholesky updates": _kalman},
    "sinkhorn": {
        "a loop on logarithms, with its step compiled": functools.partial(
            _sinkhorn, step=compiled(_sinkhorn_step)
        ),
        "a loop of matrix-vector products, without logarithms": _sinkhorn_by_scaling,
    },
    "adamw": {"`AdamW(fused=True)`": _adamw},
}
