"""Each op of the gallery against a plain PyTorch version, in `f64`, and the gallery's page."""

import inspect
import itertools
import re

import numpy as np
import pytest
from support import ROOT, integers, jobs, lower, normal, shaped

import einsmith as es
from einsmith.frontend.ir import rewrite

torch = pytest.importorskip("torch")
functional = torch.nn.functional
GALLERY = ROOT / "examples" / "gallery"
NAMES = sorted(path.stem for path in GALLERY.glob("*.ein"))
CASES = {}
"""For each op: its plain version, its inputs and its attributes."""


def load(name):
    return es.load(GALLERY / f"{name}.ein")[name]


def case(*inputs, **attributes):
    def register(plain):
        CASES[plain.__name__] = plain, [np.asarray(x) for x in inputs], attributes
        return plain

    return register


def uniform(*shape):
    return np.random.default_rng(shape).random(shape)


def boxes(count, spread, side):
    corners = spread * uniform(count, 2)
    return np.concatenate([corners, corners + side * (0.2 + uniform(1, count, 2)[0])], 1)


@case(normal(3, 4, 4, 5), 1 + integers(4, 3, 3), [4, 1, 3], [3, 2, 0])
def rnnt_loss(logits, labels, frames, lengths):
    """By enumerating the alignments."""

    def paths(b, t, u):
        logp = logits[b, t, u].log_softmax(0)
        if t == frames[b] - 1 and u == lengths[b]:
            yield logp[0]
        if t < frames[b] - 1:
            yield from (logp[0] + rest for rest in paths(b, t + 1, u))
        if u < lengths[b]:
            yield from (logp[labels[b, u]] + rest for rest in paths(b, t, u + 1))

    return -torch.stack([torch.stack([*paths(b, 0, 0)]).logsumexp(0) for b in range(len(logits))])


def all_paths(emissions, transitions):
    """Every sequence of tags, and its score for each sample."""
    _, length, count = emissions.shape
    paths = torch.tensor([*itertools.product(range(count), repeat=length)])
    moves = transitions[paths[:, :-1], paths[:, 1:]].sum(1)
    return paths, emissions[:, torch.arange(length), paths].sum(2) + moves


@case(normal(2, 5, 3), normal(3, 3), integers(3, 2, 5))
def crf_loss(emissions, transitions, tags):
    paths, scores = all_paths(emissions, transitions)
    return -scores.log_softmax(1)[(paths == tags[:, None]).all(2)]


@case(normal(6, 5, 4), normal(4, 4))
def viterbi(emissions, transitions):
    paths, scores = all_paths(emissions, transitions)
    return paths[scores.argmax(1)]


@case(normal(11, 10), normal(19, 10), integers(19, 11))
def linear_cross_entropy(x, w, labels):
    return functional.cross_entropy(x @ w.T, labels)


def bilinear(image, rows, cols, padding):
    """`image` and the result have their channels last."""
    height, width, _ = image.shape
    grid = torch.stack([2 * cols / (width - 1) - 1, 2 * rows / (height - 1) - 1], -1)
    planes = image.permute(2, 0, 1)[None]
    return functional.grid_sample(planes, grid[None], "bilinear", padding, True)[0].permute(1, 2, 0)


@case(normal(2, 6, 7, 3), boxes(5, 6, 4) - 1, integers(2, 5), bins=2, samples=2)
def roi_align(x, boxes, image, bins, samples):
    fractions, ys = (torch.arange(bins * samples).double() + 0.5) / (bins * samples), []
    for (left, top, right, bottom), n in zip(boxes - 0.5, image):
        along = top + (bottom - top) * fractions, left + (right - left) * fractions
        points = bilinear(x[n], *torch.meshgrid(*along, indexing="ij"), "border")
        ys.append(points.reshape(bins, samples, bins, samples, -1).mean((1, 3)))
    return torch.stack(ys)


@case(normal(2, 4, 5, 3), 2 * normal(2, 4, 5, 3, 3, 2), normal(4, 3, 3, 3))
def deform_conv(x, offset, w):
    i, j = torch.meshgrid(*map(torch.arange, x.shape[1:3]), indexing="ij")

    def tap(n, r, s):
        down, right = offset[n, :, :, r, s].unbind(2)
        return bilinear(x[n], i + r - 1 + down, j + s - 1 + right, "zeros") @ w[:, r, s].T

    return torch.stack([sum(tap(n, r, s) for r, s in np.ndindex(3, 3)) for n in range(len(x))])


@case(boxes(40, 3, 4), uniform(40).round(1), threshold=0.3)
def nms(boxes, scores, threshold):
    def overlap(a, b):
        both = (torch.minimum(a[2:], b[2:]) - torch.maximum(a[:2], b[:2])).clamp(0).prod()
        return both / ((a[2:] - a[:2]).prod() + (b[2:] - b[:2]).prod() - both)

    keep = torch.zeros(len(boxes), dtype=torch.bool)
    for i in scores.argsort(descending=True, stable=True):
        keep[i] = all(overlap(boxes[i], other) <= threshold for other in boxes[keep])
    assert 3 < keep.sum() < 30
    return keep


@case(normal(2, 6, 7, 4), normal(2, 2, 7, 4), normal(2, 2, 7, 4, seed=1), base=100.0)
def rotary_gqa(q, k, v, base):
    length, width = q.shape[2:]
    angles = torch.arange(length)[:, None] * base ** (-torch.arange(0, width, 2).double() / width)
    turned = (torch.complex(*x.chunk(2, -1)) * (1j * angles).exp() for x in (q, k))
    q, k = (torch.cat([x.real, x.imag], -1) for x in turned)
    return functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)


@case(normal(9, 5), normal(4, 5), normal(4, 6, 5), normal(4, 5, 6), k=2)
def routed_experts(x, router, up, down, k):
    def token(row):
        best, chosen = (router @ row).topk(k)
        return best.softmax(0) @ torch.stack(
            [down[e] @ functional.silu(up[e] @ row) for e in chosen]
        )

    return torch.stack([token(row) for row in x])


@case(normal(24, 70), uniform(24), p=0.7, temperature=0.8)
def top_p(logits, draw, p, temperature):
    ranked, order = (logits / temperature).softmax(1).sort(descending=True)
    nucleus = ranked * (ranked.cumsum(1) - ranked < p)
    rank = (nucleus.cumsum(1) / nucleus.sum(1, keepdim=True) <= draw[:, None]).sum(1)
    return order[torch.arange(len(order)), rank]


@case(normal(2, 6, 4), normal(2, 6, 4, seed=1) / 2, normal(2, 6, 3), -uniform(2, 6), uniform(2, 6))
def gated_delta_rule(q, k, v, gate, beta):
    state, ys = torch.zeros(len(q), k.shape[2], v.shape[2]).double(), []
    for t in range(q.shape[1]):
        key, rate = k[:, t, :, None], beta[:, t, None, None]
        forget = gate[:, t, None, None].exp() * (torch.eye(k.shape[2]) - rate * key @ key.mT)
        state = forget @ state + rate * key @ v[:, t, None]
        ys.append(q[:, t, None] @ state)
    return torch.cat(ys, 1)


@case(normal(2, 9, 3), -uniform(3, 4) + 3j * normal(3, 4), normal(3, 4, 2) @ [1, 1j], uniform(3))
def diagonal_ssm(x, a, c, dt):
    """As a convolution with the impulse response."""
    lags = torch.arange(x.shape[1])[:, None] - torch.arange(x.shape[1])
    powers = (lags.clamp(0)[..., None, None] * dt[:, None] * a).exp()
    response = 2 * (c * (dt[:, None] * a).expm1() / a * powers).sum(3).real
    return torch.einsum("tsd,bsd->btd", response * (lags >= 0)[..., None], x)


@case(normal(7, 3), normal(60, 3), k=4)
def knn(queries, points, k):
    return tuple((queries[:, None] - points).square().sum(2).topk(k, largest=False))


# No edge leads to the last node, and the scores would overflow a plain `exp`.
@case(normal(20, 2) + 800, normal(6, 2, 3), integers(6, 20), integers(5, 20))
def edge_softmax(scores, values, source, target):
    into = [target == node for node in range(len(values))]
    return torch.stack([(scores[e].softmax(0)[..., None] * values[source[e]]).sum(0) for e in into])


@case(normal(2, 4, 2), 0.5 + uniform(2, 4, 2), normal(3, 3) / 2, 0.1 + uniform(3), normal(2, 3))
def kalman(z, noise, f, q, h):
    """The textbook's filter, which takes all of a step's observations at once."""

    def series(z, noise):
        mu, cov, loss = torch.zeros(len(f)).double(), torch.eye(len(f)).double(), 0
        for observed, r in zip(z, noise):
            mu, cov = f @ mu, f @ cov @ f.T + q.diag()
            error, spread = observed - h @ mu, h @ cov @ h.T + r.diag()
            gain = cov @ h.T @ spread.inverse()
            mu, cov = mu + gain @ error, cov - gain @ h @ cov
            loss = loss + (spread.logdet() + error @ spread.inverse() @ error) / 2
        return loss

    return torch.stack([series(*pair) for pair in zip(z, noise)])


# The tolerance is so loose that one step more or fewer would show.
@case(uniform(5, 7), np.full(5, 1 / 5), np.full(7, 1 / 7), eps=0.1, tolerance=0.01)
def sinkhorn(cost, a, b, eps, tolerance):
    kernel, v = (-cost / eps).exp(), torch.ones_like(b)
    while True:
        u = a / (kernel @ v)
        before, v = v, b / (u @ kernel)
        if (v / before).log().abs().max() < tolerance:
            return u @ (cost * kernel) @ v


def agree(found, expected):
    assert found.shape == expected.shape
    np.testing.assert_allclose(found, expected.detach().resolve_conj().numpy(), 1e-8, 1e-10)


def check(op, plain, inputs, attributes):
    tensors = [torch.tensor(x, requires_grad=x.dtype.kind in "fc") for x in inputs]
    expected = plain(*tensors, **attributes)
    expected = expected if isinstance(expected, tuple) else (expected,)
    if expected[0].requires_grad:
        found, pull = op.vjp(*inputs, **attributes)
        seed = normal(*expected[0].shape, seed=7)
        expected[0].backward(torch.tensor(seed))
        gradients, names = pull(seed, *[None] * len(expected[1:])), inspect.signature(op).parameters
        for name, tensor in zip(names, tensors):
            if tensor.requires_grad:
                agree(gradients[name], tensor.grad)
    else:
        found = op(*inputs, **attributes)
    for pair in zip(found if isinstance(found, tuple) else (found,), expected, strict=True):
        agree(*pair)


@pytest.mark.parametrize("name", sorted(set(NAMES) - {"adamw"}))
def test_values_and_gradients_on_the_reference(name):
    check(load(name).on("reference"), *CASES[name])


@pytest.mark.sampled(5)
@pytest.mark.parametrize("name", CASES)
def test_values_and_gradients(on, name):
    check(on(load(name)), *CASES[name])


def test_adamw_updates_a_list_in_place():
    weights, op = [normal(3), normal(4, 5), normal(2, 3, 7)], load("adamw")
    m, v = ([np.zeros_like(w) for w in weights] for _ in range(2))
    tensors = [torch.tensor(w) for w in weights]
    optimizer = torch.optim.AdamW(tensors, lr=0.1)
    for step in (1, 2, 3):
        gradients = [normal(*w.shape, seed=step) for w in weights]
        op.map(weights, gradients, m, v, step, lr=0.1, out=(weights, m, v))
        for tensor, gradient in zip(tensors, gradients):
            tensor.grad = torch.tensor(gradient)
        optimizer.step()
    for pair in zip(weights, tensors):
        agree(*pair)


def test_linear_cross_entropy_does_not_hold_the_logits():
    x, w, labels = shaped(8192, 1024), shaped(128000, 1024), shaped(8192, dtype=np.int64)
    for module in map(lower, jobs(load("linear_cross_entropy"), x, w, labels)):
        assert max(rewrite.hint(buffer.size) for buffer in module.arguments) == w.size
        held = rewrite.hint(module.shared_bytes + 2 * module.private_bytes)
        assert held < len(x) * len(w) * x.itemsize / 5


def test_the_page_lists_each_op_with_its_lines():
    from gallery import count_lines

    page = (ROOT / "docs" / "gallery.md").read_text("utf-8")
    listed = sorted(re.findall(r"^\| \[`(\w+)`\]\S+ \| (\d+) \|", page, re.MULTILINE))
    assert listed == [(name, str(count_lines(name))) for name in NAMES], "run benchmarks/gallery.py"
    assert count_lines("knn") == 4
