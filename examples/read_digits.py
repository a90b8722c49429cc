"""Learns to read strips of handwritten digits with CTC, whose backward recurrence is derived."""

from __future__ import annotations

import itertools
from pathlib import Path

import numpy as np
from training import Adam, Array, digits

import einsmith as es

LONGEST, COLUMNS, WINDOW, HIDDEN = 5, 56, 11, 128
STEPS, BATCH, RATE = 1500, 32, 0.01


def strips(
    images: Array, labels: Array, count: int, random: np.random.Generator
) -> tuple[Array, Array]:
    """One to five digits side by side, with random gaps. Labels are 1 to 10, padded with -1."""
    columns, targets = np.full((count, COLUMNS, 8), -1, np.float32), np.full((count, LONGEST), -1)
    for strip, target in zip(columns, targets):
        chosen = random.integers(len(images), size=random.integers(1, LONGEST + 1))
        target[: len(chosen)] = labels[chosen] + 1
        for image, end in zip(images[chosen], np.cumsum(8 + random.integers(4, size=len(chosen)))):
            strip[end - 8 : end] = image.T
    return columns, targets


def text(classes: Array) -> str:
    return "".join(str(c - 1) for c in classes if c > 0)


def decoded(best: Array) -> str:
    """Merge repeats, then drop blanks."""
    return text(np.array([c for c, _ in itertools.groupby(best)]))


def main(steps: int = STEPS) -> float:
    """Gives the share of strips of held-out digits that are read without a mistake."""
    random = np.random.default_rng(0)
    reader = es.load(Path(__file__).with_suffix(".ein")).reader
    training, held_out = digits(random)
    held_strips, held_targets = strips(*held_out, 256, random)
    shapes = {"w1": (WINDOW, 8, HIDDEN), "b1": (HIDDEN,), "w2": (HIDDEN, 11), "b2": (11,)}
    weights = {name: random.normal(0, 0.05, s).astype(np.float32) for name, s in shapes.items()}
    adam, accuracy = Adam(weights), 0.0
    for step in range(1, steps + 1):
        result, pull = reader.vjp(*strips(*training, BATCH, random), wrt=list(weights), **weights)
        adam.update(pull(1.0), RATE * (1 - step / steps))
        if step % (steps // 10) == 0:
            read = list(map(decoded, reader(held_strips, held_targets, **weights).best))
            accuracy = float(np.mean([r == text(t) for r, t in zip(read, held_targets)]))
            sample = f"{text(held_targets[0])} reads as {read[0] or 'nothing'}"
            print(
                f"step {step:4}  loss {result.loss:6.3f}  strips right {accuracy:5.1%}  {sample}",
                flush=True,
            )
    return accuracy


if __name__ == "__main__":
    main()
