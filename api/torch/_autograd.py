"""An op as a node of autograd's graph, whose backward pass uses what its forward pass saved."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from einsmith.torch._call import Call
from einsmith.torch._kernels import Run, workspace_offsets
from einsmith.torch._shapes import Traced


class Node:
    """What autograd's node needs to know of a call. It holds no tensor.

    The values of a call are numbered: its tensors, its outputs, and then the workspace. This class
    runs both passes as custom ops, which any tracer or mode can see.
    """

    def __init__(
        self, call: Call, tensors: Sequence[Tensor], kept: Sequence[int], forward: Run
    ) -> None:
        """`kept` are the values to save, and `forward` gives those that follow the tensors."""
        self.call, self.kept, self.forward = call, list(kept), forward
        self.wrt = differentiated(tensors)
        self._types = [(tensor.shape, tensor.dtype, tensor.device) for tensor in tensors]
        count = len(call.dispatcher.definition.outputs(call.floats(tensors)))
        self.outputs = operator.itemgetter(slice(count) if count > 1 else 0)
        self.saved = _picker(self.kept)
        numbers = range(-1, len(tensors))
        self.gradients = _picker([self.wrt.index(n) if n in self.wrt else -1 for n in numbers])
        """Takes the gradients and then None, and gives one of them for each argument of `apply`."""

    def shortcut(self, tensors: tuple[Tensor | None, ...], keywords: Any) -> Any:
        """A quicker way to the result of `backward`, from the saved values and then the seeds."""
        return None

    def backward(self, saved: Sequence[Tensor], seeds: Sequence[Tensor | None]) -> Any:
        known = dict(zip(self.kept, saved))
        # Of a tensor that the gradient does not need, the op sees only the type.
        tensors = [
            known[n] if n in known else torch.empty((), dtype=dtype, device=device).expand(shape)
            for n, (shape, dtype, device) in enumerate(self._types)
        ]
        others = [value for n, value in known.items() if n >= len(tensors)]
        seeded = [n for n, seed in enumerate(seeds) if seed is not None]
        return torch.ops.einsmith.backward.default(
            [*tensors, *others, *(seeds[n] for n in seeded)],
            *self.call.arguments,
            self.wrt,
            self.kept,
            seeded,
        )


def differentiated(tensors: Sequence[Tensor]) -> list[int]:
    return [n for n, tensor in enumerate(tensors) if tensor.requires_grad]


def _picker(positions: Sequence[int]) -> Callable[[Sequence[Any]], Any]:
    """Like `itemgetter`, but it always gives a tuple."""
    if len(positions) > 1:
        return operator.itemgetter(*positions)
    return operator.itemgetter(slice(positions[0], positions[0] + 1) if positions else slice(0))


def _forward(context: Any, node: Node, *tensors: Tensor) -> Any:
    results = node.forward(*tensors)
    context.node = node
    # An output that is not saved may be changed in place, as by `relu_`.
    context.save_for_backward(*node.saved((*tensors, *results)))
    context.set_materialize_grads(False)
    return node.outputs(results)


def _backward(context: Any, *seeds: Tensor | None) -> Any:
    node, saved = context.node, context.saved_tensors
    gradients = node.shortcut(saved + seeds, _NO_KEYWORDS) or node.backward(saved, seeds)
    return node.gradients((*gradients, None))


_NO_KEYWORDS: dict[str, Any] = {}


@functools.cache
def function(name: str) -> Any:
    """A class for each name of an op, as the profiler and anomaly mode show that of the class."""
    methods = {"forward": staticmethod(_forward), "backward": staticmethod(_backward)}
    return type(name, (torch.autograd.Function,), methods)


def apply_traced(call: Call, tensors: Sequence[Tensor]) -> list[Tensor]:
    """The outputs of a call that has a gradient, on tensors of any kind."""
    traced, wrt = Traced(call, tensors), differentiated(tensors)
    training = traced.training(tuple(call.names[n] for n in wrt))
    count = len(traced.program.outputs)
    residuals = training.passes.forward.outputs[count:]
    size = workspace_offsets(traced.value(t.size) * t.dtype.size for t in residuals)[-1]
    names = [tensor.name for tensor in traced.program.inputs]
    needed = dict(zip(names, training.kept))
    flags = [needed.get(name, True) for name in call.names]
    flags += [*training.kept[len(names) : len(names) + count], bool(residuals)]

    def forward(*given: Tensor) -> tuple[Tensor, ...]:
        return tuple(torch.ops.einsmith.forward.default(list(given), *call.arguments, wrt, size))

    node = Node(call, tensors, [n for n, flag in enumerate(flags) if flag], forward)
    outputs = function(call.dispatcher.definition.name).apply(node, *tensors)
    return list(outputs) if count > 1 else [outputs]
