"""AdamW through `op.map`, against PyTorch's fused AdamW on the same 200 tensors.

    python benchmarks/optimizer.py [--threads N] [--rounds N] [--width N]

It first checks that both give the same parameters. The learning rate changes at every step.
"""

from __future__ import annotations

import argparse
import math
import random
import statistics
import time

import torch

import einsmith as es

SOURCE = """
op adamw(
    weight: T[*S], grad: T[*S], exp_avg: T[*S], exp_avg_sq: T[*S], step: i64[];
    lr: float, betas = (0.9, 0.999), eps = 1e-8, weight_decay = 0.01,
) -> (new_weight: T[*S], new_exp_avg: T[*S], new_exp_avg_sq: T[*S]) {
    m[*s] = betas[0] * exp_avg[*s] + (1 - betas[0]) * grad[*s]
    v[*s] = betas[1] * exp_avg_sq[*s] + (1 - betas[1]) * grad[*s] ** 2
    stride = lr / (1 - betas[0] ** step)
    correction = rsqrt(1 - betas[1] ** step)
    decayed[*s] = (1 - lr * weight_decay) * weight[*s]
    new_weight[*s] = decayed[*s] - stride * m[*s] / (sqrt(v[*s]) * correction + eps)
    new_exp_avg = m
    new_exp_avg_sq = v
}
"""
COUNT = 200
Shape = tuple[int, ...]


def mostly_small() -> list[Shape]:
    """Ranks from 1 to 4 and up to about 4,000 elements, and four matrices of 65,536 or so."""
    draw = random.Random(0)
    ranks = [draw.randint(1, 4) for _ in range(COUNT - 4)]
    small = [tuple(draw.randint(1, round(4096 ** (1 / r))) for _ in range(r)) for r in ranks]
    return [*small, (256, 256), (512, 128), (300, 200), (1000, 64)]


def transformer(width: int) -> list[Shape]:
    """Sixteen blocks, two embeddings, two norms and a head."""
    layers = [(3 * width, width), (width, width), (4 * width, width), (width, 4 * width)]
    block = [*layers, *((rows,) for rows, _ in layers), *[(width,)] * 4]
    ends = [(16000, width), (1024, width), *[(width,)] * 4, (1000, width), (1000,)]
    return [*ends, *block * 16]


def rate(step: int) -> float:
    return 1e-3 * (1 + math.cos(step / 100)) / 2 + 1e-5


class Mapped:
    def __init__(self, op: es.Op, parameters: list[torch.Tensor]) -> None:
        self.op, self.parameters, self.steps = op, parameters, 0
        self.averages = [[torch.zeros_like(p) for p in parameters] for _ in range(2)]

    @torch.no_grad()
    def step(self) -> None:
        self.steps += 1
        weights, (m, v) = self.parameters, self.averages
        gradients = [p.grad for p in weights]
        self.op.map(weights, gradients, m, v, self.steps, lr=rate(self.steps), out=(weights, m, v))


class Fused:
    def __init__(self, parameters: list[torch.Tensor]) -> None:
        self.optimizer, self.steps = torch.optim.AdamW(parameters, fused=True), 0

    def step(self) -> None:
        self.steps += 1
        self.optimizer.param_groups[0]["lr"] = rate(self.steps)
        self.optimizer.step()


def kernels_so_far() -> int:
    return es.stats().compiles + es.stats().cache_hits


def race(name: str, shapes: list[Shape], rounds: int) -> None:
    assert len(shapes) == COUNT
    torch.manual_seed(0)
    ours = [torch.nn.Parameter(torch.randn(shape)) for shape in shapes]
    theirs = [torch.nn.Parameter(p.detach().clone()) for p in ours]
    mapped, fused = Mapped(es.compile(SOURCE).adamw, ours), Fused(theirs)
    before, first = kernels_so_far(), []
    for _ in range(4):
        for a, b in zip(ours, theirs):
            a.grad = b.grad = torch.randn_like(a)
        start = time.perf_counter()
        mapped.step()
        first.append(time.perf_counter() - start)
        fused.step()
    torch.testing.assert_close(ours, theirs, rtol=1e-6, atol=1e-6)
    # They take turns, as a shared machine's speed drifts.
    times: list[list[float]] = [[], []]
    for _ in range(rounds):
        for optimizer, own in zip((mapped, fused), times):
            start = time.perf_counter()
            optimizer.step()
            own.append(1e3 * (time.perf_counter() - start))
    kernels = kernels_so_far() - before
    elements = sum(map(math.prod, shapes))
    print(f"{name}: {elements:,} elements, {kernels} kernels, first step {first[0]:.2f} s")
    for title, summary in (("least", min), ("median", statistics.median)):
        a, b = map(summary, times)
        print(f"  {title:6}  op.map {a:8.3f} ms   fused {b:8.3f} ms   speed-up {b / a:.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--rounds", type=int, default=40)
    parser.add_argument("--width", type=int, default=384, help="of the transformer")
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    race("mostly small", mostly_small(), options.rounds)
    race("transformer", transformer(options.width), options.rounds)


if __name__ == "__main__":
    main()
