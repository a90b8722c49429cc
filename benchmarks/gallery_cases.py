"""The inputs on which the gallery's ops are measured, in the order of its page."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from optimizer import transformer
from torch import Tensor, rand, randint, randn
from torch.nn.functional import normalize


@dataclass(frozen=True)
class Case:
    sizes: str
    """The inputs, in words."""
    inputs: Callable[[], list[Any]]
    trainable: int
    """How many of the first inputs get a gradient. With none, only the forward pass runs."""
    attributes: dict[str, Any] = field(default_factory=dict)


def _boxes(count: int, side: float, least: float, most: float) -> Tensor:
    sizes = least + (most - least) * rand(count, 2)
    corners = rand(count, 2) * (side - sizes)
    return torch.cat([corners, corners + sizes], 1)


def _detections(count: int, objects: int) -> list[Tensor]:
    """A detector proposes many boxes around each object."""
    return [
        _boxes(objects, 800, 40, 200)[randint(objects, (count,))] + 6 * randn(count, 4),
        rand(count),
    ]


def _weights(*shape: int) -> Tensor:
    return randn(shape) * shape[-1] ** -0.5


def _offsets(*shape: int) -> Tensor:
    """None is near a whole pixel, where the gradient jumps and rounding would pick its side."""
    return (2 * randn(shape)).round() + 0.01 + 0.98 * rand(shape)


def _clouds(count: int) -> list[Tensor]:
    masses = torch.full((count,), 1 / count)
    return [torch.cdist(rand(count, 2), rand(count, 2) ** 2) ** 2, masses, masses]


def _parameters() -> list[list[Tensor]]:
    return [[randn(shape) for shape in transformer(256)] for _ in range(2)]


CASES = {
    "rnnt_loss": Case(
        "8 utterances of 150 frames and 40 labels, 256 symbols",
        lambda: [
            randn(8, 150, 41, 256),
            randint(1, 256, (8, 40)),
            randint(120, 151, (8,)),
            randint(30, 41, (8,)),
        ],
        1,
    ),
    "crf_loss": Case(
        "64 sequences of 256, 32 tags",
        lambda: [randn(64, 256, 32), randn(32, 32), randint(32, (64, 256))],
        2,
    ),
    "viterbi": Case(
        "128 sequences of 512, 48 tags", lambda: [randn(128, 512, 48), randn(48, 48)], 0
    ),
    "linear_cross_entropy": Case(
        "2,048 tokens of width 256, 8,192 words",
        lambda: [randn(2048, 256), _weights(8192, 256), randint(8192, (2048,))],
        2,
    ),
    "roi_align": Case(
        "512 boxes on images `[2,64,64,256]`, 7 bins a side",
        lambda: [randn(2, 64, 64, 256), _boxes(512, 64, 4, 32), randint(2, (512,))],
        1,
        {"bins": 7, "samples": 2},
    ),
    "deform_conv": Case(
        "images `[4,48,48,128]`, filters `[128,3,3,128]`",
        lambda: [randn(4, 48, 48, 128), _offsets(4, 48, 48, 3, 3, 2), _weights(128, 3, 3, 128)],
        3,
    ),
    "nms": Case(
        "6,000 boxes around 300 objects", lambda: _detections(6000, 300), 0, {"threshold": 0.5}
    ),
    "rotary_gqa": Case(
        "1,024 tokens, 16 heads of 64 in 4 groups",
        lambda: [randn(1, heads, 1024, 64) for heads in (16, 4, 4)],
        3,
    ),
    "routed_experts": Case(
        "1,024 tokens of width 256, 2 of 8 experts of width 512",
        lambda: [randn(1024, 256), _weights(8, 256), _weights(8, 512, 256), _weights(8, 256, 512)],
        4,
        {"k": 2},
    ),
    "top_p": Case(
        "128 rows of 32,000 logits of deviation 4, p = 0.9",
        lambda: [4 * randn(128, 32000), rand(128)],
        0,
        {"p": 0.9},
    ),
    "gated_delta_rule": Case(
        "16 heads of 64, 1,024 steps",
        lambda: [
            *(normalize(randn(16, 1024, 64), dim=2) for _ in range(3)),
            -0.1 * rand(16, 1024),
            rand(16, 1024),
        ],
        5,
    ),
    "diagonal_ssm": Case(
        "4 sequences of 1,024, 256 channels of 32 poles",
        lambda: [
            randn(4, 1024, 256),
            torch.complex(-0.1 - rand(256, 32), torch.pi * torch.arange(32.0)),
            randn(256, 32, dtype=torch.complex64),
            0.001 + 0.1 * rand(256),
        ],
        4,
    ),
    "knn": Case(
        "16 of 8,192 points in 3 dimensions, for 4,096 queries",
        lambda: [randn(4096, 3), randn(8192, 3)],
        0,
        {"k": 16},
    ),
    "edge_softmax": Case(
        "200,000 edges among 20,000 nodes, 8 heads of 16",
        lambda: [randn(200000, 8), randn(20000, 8, 16), *randint(20000, (2, 200000))],
        2,
    ),
    "kalman": Case(
        "128 series of 200 steps, 8 states, 4 observations",
        lambda: [
            randn(128, 200, 4),
            0.5 + rand(128, 200, 4),
            0.9 * torch.linalg.qr(randn(8, 8)).Q.contiguous(),
            0.1 + rand(8),
            _weights(4, 8),
        ],
        5,
    ),
    "sinkhorn": Case(
        "two clouds of 1,024 points, eps = 0.02",
        lambda: _clouds(1024),
        1,
        {"eps": 0.02, "tolerance": 1e-3},
    ),
    "adamw": Case("the 200 tensors of a transformer of width 256", _parameters, 0),
}
