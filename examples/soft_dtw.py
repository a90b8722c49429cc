"""Averages pulses that come at different times, by descending the gradient of soft-DTW.

The plain mean smears them out. No library kernel is involved, and no backward pass is written.
"""

from __future__ import annotations

from pathlib import Path

import numpy as np
from training import Adam, Array

import einsmith as es

LENGTH, SERIES, STEPS = 64, 32, 200


def plot(values: Array) -> str:
    return "".join(" ▁▂▃▄▅▆▇█"[round(8 * v)] for v in np.clip(values, 0, 1))


def main() -> tuple[float, float]:
    """Gives the height of the plain mean, and that of the soft-DTW average. The pulses have 1."""
    random = np.random.default_rng(0)
    mean_distance = es.load(Path(__file__).with_suffix(".ein")).mean_distance
    centres = random.uniform(16, 48, (SERIES, 1))
    series = np.exp(-(((np.arange(LENGTH) - centres) / 4) ** 2)).astype(np.float32)
    average = series.mean(0)
    adam = Adam({"x": average})
    for row in series[:3]:
        print(f"a pulse     |{plot(row)}|")
    print(f"plain mean  |{plot(average)}|")
    for step in range(1, STEPS + 1):
        distance, pull = mean_distance.vjp(average, series, gamma=0.1, wrt="x")
        adam.update(pull(1.0), 0.02)
        if step % 40 == 0:
            print(f"step {step:3}    |{plot(average)}| distance {distance:.3f}")
    return float(series.mean(0).max()), float(average.max())


if __name__ == "__main__":
    main()
