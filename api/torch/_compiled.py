"""The custom op `einsmith::call`, which stands for any op in a traced graph.

It takes the tensors, and a text that names the op and holds its other arguments.
"""

from __future__ import annotations

import collections
import functools
import hashlib
import json
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from einsmith import _bridges
from einsmith._definition import cotangent_names, identity
from einsmith.backends.state import STATE
from einsmith.dsl.diagnostics import ShapeError
from einsmith.frontend import dtypes
from einsmith.torch import _shapes, _tensors

if TYPE_CHECKING:
    from einsmith._module import Module
    from einsmith._op import Op

_OPS: dict[str, Op] = {}
"""By a digest of their source, so that PyTorch's caches of graphs cannot go stale."""


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def look_up(module: Module, name: str) -> None:
    """Makes the op, which PyTorch cannot trace."""
    module[name]


def call(op: Op, inputs: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
    values = [*inputs, *keywords.values()]
    kinds = [x.dtype if isinstance(x, Tensor) else None for x in values]
    others = [None if isinstance(x, Tensor) else x for x in values]
    text, several = _describe(op, tuple(keywords), tuple(kinds), tuple(others))
    outputs = torch.ops.einsmith.call([x for x in values if isinstance(x, Tensor)], text)
    return _tuple_type(several)(*outputs) if len(several) > 1 else outputs[0]


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _describe(
    op: Op, keywords: Sequence[str], kinds: Sequence[Any], others: Sequence[Any]
) -> tuple[str, Any]:
    """The text for a call, and the names of its outputs."""
    from einsmith.torch import _bridge

    values = [
        x if kind is None else torch.empty((), dtype=kind, device="meta")
        for kind, x in zip(kinds, others)
    ]
    count = len(values) - len(keywords)
    tensors, rest, outputs = _bridges.by_name(
        _bridge, op, values[:count], dict(zip(keywords, values[count:]))
    )
    return _text(op, list(tensors), rest), tuple(outputs)


def _tuple_type(names: tuple[str, ...]) -> Any:
    make: Any = collections.namedtuple
    return make("Outputs", names, rename=True)


def _text(op: Op, names: Sequence[str], others: Mapping[str, Any]) -> str:
    digest = hashlib.sha256(ascii((identity(op._definition), op._backend)).encode()).hexdigest()
    key = f"{op.__name__}:{digest[:32]}"
    _OPS.setdefault(key, op)
    return json.dumps([key, names, others], default=_plain)


def _plain(value: Any) -> Any:
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, np.dtype | type):
        return dtypes.BY_NUMPY_NAME[np.dtype(value).name].name
    note = "pass a tensor, or Python's own numbers"
    raise ShapeError(f"a traced call cannot hold a {type(value).__name__}", note=note)


@functools.lru_cache(maxsize=1024)
def _read(text: str) -> tuple[Op, list[str], dict[str, Any]]:
    key, names, others = json.loads(text)
    return _OPS[key], names, others


@torch.library.custom_op("einsmith::call", mutates_args=())
def _call(tensors: list[Tensor], text: str) -> list[Tensor]:
    op, names, others = _read(text)
    plan, arrays = op._plan((), dict(zip(names, map(_tensors.view, tensors)), **others))
    return _tensors.run(plan, plan.call, arrays)


@_call.register_fake
def _(tensors: list[Tensor], text: str) -> list[Tensor]:
    op, names, others = _read(text)
    with STATE.compiling():
        outputs = _shapes.outputs(op, dict(zip(names, tensors)), others)
    first = next((tensor for tensor in tensors if not tensor.is_cpu), tensors[0])
    return [first.new_empty(shape, dtype=dtype) for shape, dtype in outputs]


def _save(ctx: Any, inputs: tuple[list[Tensor], str], output: list[Tensor]) -> None:
    ctx.text = inputs[1]
    ctx.save_for_backward(*inputs[0])


def _backward(context: Any, seeds: list[Tensor | None]) -> tuple[list[Tensor | None], None]:
    op, names, others = _read(context.text)
    tensors = dict(zip(names, context.saved_tensors))
    wrt = [name for name, needed in zip(names, context.needs_input_grad[0]) if needed]
    floats = op._binder.floats((), {k: _tensors.stand_in(t) for k, t in tensors.items()} | others)
    gradient = op.grad(wrt)
    cotangents = zip(cotangent_names(op._definition, floats), seeds)
    tensors |= {name: s for name, s in cotangents if s is not None and s.is_floating_point()}
    found = _call(list(tensors.values()), _text(gradient, list(tensors), others))
    return list(map(dict(zip(wrt, found)).get, names)), None


_call.register_autograd(_backward, setup_context=_save)
