"""The workloads on einsmith."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from workloads import Workload

import einsmith as es

on_host = np.asarray


def prepare(workload: Workload) -> Callable[[], list[Any]]:
    tour = es.load(Path(__file__).parents[1] / "examples" / "tour.ein")
    op = (es.std if workload.op.startswith("std.") else tour)[workload.kind]
    inputs, attributes = workload.inputs(), workload.attributes
    place = es.to_gpu if workload.gpu else np.asarray
    inputs = [place(array) for array in inputs]
    if not workload.trainable:
        return lambda: [op(*inputs, **attributes)]

    def first(outputs: Any) -> Any:
        return outputs[0] if isinstance(outputs, tuple) else outputs

    y, pull = op.vjp(*inputs, **attributes)
    seed = place(workload.cotangent(first(y).shape))
    wrt = tuple(pull(seed))[: workload.trainable]

    def step() -> list[Any]:
        y, pull = op.vjp(*inputs, wrt=wrt, **attributes)
        return [first(y), *pull(seed).values()]

    return step
