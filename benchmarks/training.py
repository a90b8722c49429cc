"""Races a whole training step of `examples/transformer.py`, optimiser included.

The contestants share a process, and so PyTorch's threads. They take turns, step by step.
"""

from __future__ import annotations

import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

from limit import limited
from race import ALLOCATOR

sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))

from transformer import EINSMITH, PyTorch, Sizes, trainer

ROUNDS = 40
MODELS = {
    "the example": Sizes(),
    "longer": Sizes(batch=2, length=1024),
    "wider": Sizes(batch=4, width=384, heads=6, hidden=1024),
}


def race(sizes: Sizes) -> tuple[list[float], float]:
    """The median seconds of each contestant's step, and how far apart their losses ever were."""
    steps = [
        trainer(ops, sizes, compiled) for ops in (EINSMITH, PyTorch) for compiled in (False, True)
    ]
    times: list[list[float]] = [[] for _ in steps]
    gap = 0.0
    for _ in range(ROUNDS):
        losses = []
        for step, own in zip(steps, times):
            start = time.perf_counter()
            losses.append(step())
            own.append(time.perf_counter() - start)
        gap = max(gap, max(losses) / min(losses) - 1)
    return [statistics.median(own[2:]) for own in times], gap


def main(name: str) -> None:
    seconds, gap = race(MODELS[name])
    cells = " | ".join(f"{1e3 * own:.0f}" for own in seconds)
    print(f"| {name} | {cells} | {min(seconds[2:]) / seconds[0]:.2f} | {gap:.0e} |")


if __name__ == "__main__":
    if sys.argv[1:]:
        main(sys.argv[1])
    else:
        heads = "einsmith", "einsmith, compiled", "eager", "torch.compile", "Best / einsmith", "Gap"
        print(f"| Model | {' | '.join(heads)} |\n|---|{'--:|' * len(heads)}", flush=True)
        for model in limited(MODELS):
            subprocess.run(
                [sys.executable, __file__, model], env=os.environ | ALLOCATOR, check=True
            )
