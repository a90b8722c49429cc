"""Trains a small transformer in PyTorch to predict the bytes of Python's language reference.

Its attention, norms, gated perceptron and loss are in `transformer.ein`. The same model also trains
on PyTorch's own ops, from the same weights and on the same batches, to compare their losses.
"""

from __future__ import annotations

import argparse
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

import einsmith as es

EINSMITH = es.load(Path(__file__).with_suffix(".ein"))
BYTES = 256


class PyTorch:
    """The ops of `transformer.ein`, as one would write them with PyTorch's kernels."""

    @staticmethod
    def norm(x: Tensor, gain: Tensor) -> Tensor:
        return functional.rms_norm(x, gain.shape, gain, 1e-6)

    @staticmethod
    def attention(x: Tensor, gain: Tensor, *weights: Tensor) -> Tensor:
        *projections, wo = weights
        n = PyTorch.norm(x, gain)
        q, k, v = (
            functional.linear(n, w.flatten(0, 1)).unflatten(2, w.shape[:2]).transpose(1, 2)
            for w in projections
        )
        mixed = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        return x + functional.linear(mixed.transpose(1, 2).flatten(2), wo.flatten(1))

    @staticmethod
    def gated_mlp(x: Tensor, gain: Tensor, gate: Tensor, up: Tensor, down: Tensor) -> Tensor:
        n = PyTorch.norm(x, gain)
        hidden = functional.silu(functional.linear(n, gate)) * functional.linear(n, up)
        return x + functional.linear(hidden, down)

    @staticmethod
    def loss(x: Tensor, gain: Tensor, head: Tensor, following: Tensor) -> Tensor:
        logits = functional.linear(PyTorch.norm(x, gain), head)
        return functional.cross_entropy(logits.flatten(0, 1), following.flatten())


@dataclass(frozen=True)
class Sizes:
    batch: int = 8
    length: int = 256
    width: int = 128
    heads: int = 4
    hidden: int = 384
    layers: int = 4


class Transformer(nn.Module):
    def __init__(self, ops: Any, sizes: Sizes) -> None:
        super().__init__()
        self.ops, random = ops, torch.Generator().manual_seed(0)
        width, head = sizes.width, (sizes.heads, sizes.width // sizes.heads)

        def weights(*shapes: tuple[int, ...]) -> nn.ParameterList:
            """A gain for the norm, then a matrix of each shape."""
            matrices = (0.02 * torch.randn(shape, generator=random) for shape in shapes)
            return nn.ParameterList([torch.ones(width), *matrices])

        _, self.tokens, self.positions = weights((BYTES, width), (sizes.length, width))
        attention = *[(*head, width)] * 3, (width, *head)
        mlp = (sizes.hidden, width), (sizes.hidden, width), (width, sizes.hidden)
        self.attentions = nn.ModuleList(weights(*attention) for _ in range(sizes.layers))
        self.mlps = nn.ModuleList(weights(*mlp) for _ in range(sizes.layers))
        self.head = weights((BYTES, width))

    def forward(self, text: Tensor, following: Tensor) -> Any:
        x = functional.embedding(text, self.tokens) + self.positions
        for attention, mlp in zip(self.attentions, self.mlps):
            x = self.ops.gated_mlp(self.ops.attention(x, *attention), *mlp)
        return self.ops.loss(x, *self.head, following)


def batches(sizes: Sizes) -> Iterator[tuple[Tensor, Tensor]]:
    """Random passages, and the byte that follows each of their bytes."""
    text = torch.tensor(list("\n".join(topics.values()).encode()))
    random, places = torch.Generator().manual_seed(1), torch.arange(sizes.length)
    while True:
        starts = torch.randint(len(text) - sizes.length, (sizes.batch, 1), generator=random)
        yield text[starts + places], text[starts + places + 1]


def trainer(ops: Any, sizes: Sizes, compiled: bool = False) -> Callable[[], float]:
    """A function that takes a step of training, and gives its loss."""
    model, data = Transformer(ops, sizes), batches(sizes)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3, fused=True)
    forward = torch.compile(model, fullgraph=True) if compiled else model

    def step() -> float:
        optimizer.zero_grad()
        loss = forward(*next(data))
        loss.backward()
        optimizer.step()
        return float(loss.item())

    return step


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=300)
    steps = parser.parse_args().steps
    trainers = {"einsmith": trainer(EINSMITH, Sizes()), "PyTorch": trainer(PyTorch, Sizes())}
    for number in range(steps + 1):
        columns = []
        for name, step in trainers.items():
            start, loss = time.perf_counter(), step()
            columns.append(f"{name} {loss:.4f} in {1e3 * (time.perf_counter() - start):4.0f} ms")
        if number % 20 == 0:
            print(f"step {number:3}: loss on {', on '.join(columns)}")


if __name__ == "__main__":
    main()
