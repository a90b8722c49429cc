"""Times ResNet-18, exported from PyTorch, in `einsmith.onnx` and in ONNX Runtime."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import onnxruntime
import torch
from limit import limited
from torch import nn

import einsmith as es

ROUNDS = 7


def _layer(inputs: int, outputs: int, window: int, stride: int) -> nn.Module:
    convolution = nn.Conv2d(inputs, outputs, window, stride, window // 2, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs))


class Block(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        stride = outputs // inputs
        self.first, self.second = _layer(inputs, outputs, 3, stride), _layer(outputs, outputs, 3, 1)
        self.shortcut = _layer(inputs, outputs, 1, stride) if stride > 1 else nn.Identity()

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return (self.second(self.first(x).relu()) + self.shortcut(x)).relu()


def exported(x: Any) -> Any:
    """The network with random weights, for inputs like `x`."""
    torch.manual_seed(0)
    widths = [64, 64, 64, 128, 128, 256, 256, 512, 512]
    network = nn.Sequential(
        *(_layer(3, 64, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)),
        *map(Block, widths, widths[1:]),
        *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, 1000)),
    )
    return torch.onnx.export(network.eval(), (torch.from_numpy(x),), verbose=False).model_proto


def _seconds(step: Callable[[], object]) -> float:
    start = time.perf_counter()
    step()
    return time.perf_counter() - start


def race(batch: int) -> None:
    x = np.random.default_rng(0).standard_normal((batch, 3, 224, 224), np.float32)
    model, options = exported(x), onnxruntime.SessionOptions()
    options.intra_op_num_threads = es.get_num_threads()
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    prepared, feed = es.onnx.prepare(model), {model.graph.input[0].name: x}
    steps = [lambda: prepared.run(feed)[0], lambda: session.run(None, feed)[0]]
    first = _seconds(steps[0])
    np.testing.assert_allclose(*(step() for step in steps), rtol=1e-4, atol=1e-5)
    times: list[list[float]] = [[], []]
    for _ in range(ROUNDS):
        for step, own in zip(steps, times):
            time.sleep(0.2)
            own.append(statistics.median(_seconds(step) for _ in range(7)))
    ours, theirs = map(statistics.median, times)
    print(
        f"| {batch} | {1e3 * ours:.1f} | {1e3 * theirs:.1f} | {theirs / ours:.2f} | {first:.1f} |"
    )


if __name__ == "__main__":
    print(
        "| Batch | einsmith, ms | ONNX Runtime, ms | Ratio | First run, s |\n|--:|--:|--:|--:|--:|"
    )
    for batch in limited((1, 16)):
        race(batch)
