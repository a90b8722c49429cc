"""An op as a node of autograd's graph, whose backward pass uses what its forward pass saved."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from einsmith._dispatch import workspace
from einsmith._dispatch.floats import Floats, refilled
from einsmith.torch._call import Call
from einsmith.torch._kernels import Run
from einsmith.torch._shapes import Traced
from einsmith.torch._shield import shielded


class Node:
    """What autograd's node needs to know of a call. It holds no tensor.

    The values of a call are numbered: its tensors, its outputs, and then the workspace. This class
    runs the backward pass as a custom op, which any tracer or mode can see.
    """

    def __init__(self, call: Call, tensors: Sequence[Tensor], kept: Sequence[int]) -> None:
        """`kept` are the values to save."""
        self.call, self.kept, self.wrt = call, list(kept), differentiated(tensors)
        self._types = [(tensor.shape, tensor.dtype, tensor.device) for tensor in tensors]
        self.output_count = len(call.dispatcher.definition.outputs(call.floats(tensors)))

    @shielded
    def backward(
        self, saved: Sequence[Tensor], seeds: Sequence[Tensor | None], floats: Floats = ()
    ) -> Any:
        """The gradients by `wrt`. Any `floats` take the place of those in the call's attributes."""
        call = self.call
        if floats:
            call = replace(call, attributes=refilled(call.attributes, floats))
        known = dict(zip(self.kept, saved))
        # Of a tensor that the gradient does not need, the op sees only the type.
        tensors = [
            known[n] if n in known else torch.zeros((), dtype=dtype, device=device).expand(shape)
            for n, (shape, dtype, device) in enumerate(self._types)
        ]
        others = [value for n, value in known.items() if n >= len(tensors)]
        seeded = [n for n, seed in enumerate(seeds) if seed is not None]
        tensors += [*others, *(seed for seed in seeds if seed is not None)]
        backward = torch.ops.einsmith.backward.default
        return tuple(backward(tensors, *call.arguments, self.wrt, self.kept, seeded))

    def function(self, run: Run, shortcut: Run = lambda *_: None, with_floats: bool = False) -> Any:
        """The `autograd.Function`. It has the op's name, which the profiler and anomaly mode show.

        `run` gives the values that follow the tensors. `shortcut` takes the saved values and then
        the seeds as `Shortcuts.run` does, and is tried before `backward`. `with_floats`, the
        function and `run` take a call's floats first, and `shortcut` gets them as a keyword.
        """
        several, count = self.output_count > 1, len(self._types)
        outputs = operator.itemgetter(slice(self.output_count) if several else 0)
        keep, no_keywords = _picker(self.kept), dict[str, Any]()
        places = [self.wrt.index(n) if n in self.wrt else -1 for n in range(count)]
        spread = _picker(places) if -1 in places else None

        def forward(context: Any, *tensors: Tensor) -> Any:
            results = run(*tensors)
            # An output that is not saved may be changed in place, as by `relu_`.
            context.save_for_backward(*keep(tensors + results))
            if several:
                context.set_materialize_grads(False)
            return outputs(results)

        def backward(context: Any, *seeds: Tensor | None) -> Any:
            saved = context.saved_tensors
            gradients = not is_dynamo_compiling() and shortcut(saved + seeds, no_keywords)
            gradients = gradients or self.backward(saved, seeds)
            return spread((*gradients, None)) if spread else gradients

        def forward_with_floats(context: Any, floats: Floats, *tensors: Tensor) -> Any:
            results, context.floats = run(floats, *tensors), floats
            context.save_for_backward(*keep(tensors + results))
            if several:
                context.set_materialize_grads(False)
            return outputs(results)

        def backward_with_floats(context: Any, *seeds: Tensor | None) -> Any:
            saved, floats = context.saved_tensors, context.floats
            gradients = not is_dynamo_compiling() and shortcut(saved + seeds, {"floats": floats})
            gradients = gradients or self.backward(saved, seeds, floats)
            return None, *(spread((*gradients, None)) if spread else gradients)

        passes = (forward_with_floats, backward_with_floats) if with_floats else (forward, backward)
        methods = {"forward": staticmethod(passes[0]), "backward": staticmethod(passes[1])}
        return type(self.call.dispatcher.definition.name, (torch.autograd.Function,), methods)


def differentiated(tensors: Sequence[Tensor]) -> list[int]:
    return [n for n, tensor in enumerate(tensors) if tensor.requires_grad]


def _picker(positions: Sequence[int]) -> Callable[[Sequence[Any]], Any]:
    """Like `itemgetter`, but it always gives a tuple."""
    if len(positions) > 1:
        return operator.itemgetter(*positions)
    return operator.itemgetter(slice(positions[0], positions[0] + 1) if positions else slice(0))


def apply_traced(call: Call, tensors: Sequence[Tensor]) -> list[Tensor]:
    """The outputs of a call that has a gradient, on tensors of any kind."""
    traced, wrt = Traced(call, tensors), differentiated(tensors)
    training = traced.training(tuple(call.names[n] for n in wrt))
    count = len(traced.program.outputs)
    residuals = training.passes.forward.outputs[count:]
    size = workspace.offsets(traced.value(t.size) * t.dtype.size for t in residuals)[-1]
    names = [tensor.name for tensor in traced.program.inputs]
    needed = dict(zip(names, training.kept))
    flags = [needed.get(name, True) for name in call.names]
    flags += [*training.kept[len(names) : len(names) + count], bool(residuals)]

    def forward(*given: Tensor) -> tuple[Tensor, ...]:
        return tuple(torch.ops.einsmith.forward.default(list(given), *call.arguments, wrt, size))

    node = Node(call, tensors, [n for n, flag in enumerate(flags) if flag])
    outputs = node.function(forward).apply(*tensors)
    return list(outputs) if count > 1 else [outputs]
