"""The shapes of an op's outputs, for tensors whose sizes may be PyTorch's symbols."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guarding_hint_or_throw

from einsmith import _bridges
from einsmith._dispatch.variants import symbolic
from einsmith.frontend import rewrite
from einsmith.frontend.nodes import Apply, Expr, Param, Poly
from einsmith.torch._tensors import numpy_type, torch_type

if TYPE_CHECKING:
    from einsmith._op import Op

_OPERATORS: dict[str, Callable[..., Any]] = {
    "floordiv": operator.floordiv,
    "mod": operator.mod,
    "minimum": torch.sym_min,
    "maximum": torch.sym_max,
    "eq": operator.eq,
    "nonneg": lambda a: a >= 0,
    "not": lambda a: not a,
    "and": lambda a, b: bool(a) and bool(b),
    "or": lambda a, b: bool(a) or bool(b),
    "select": lambda condition, a, b: a if condition else b,
}


def outputs(
    op: Op, tensors: Mapping[str, Tensor], others: Mapping[str, Any]
) -> list[tuple[list[Any], torch.dtype]]:
    """Each question that the op asks of a symbolic size becomes one of PyTorch's guards."""
    arrays = {
        name: _bridges.unread(list(map(guarding_hint_or_throw, t.shape)), numpy_type(t))
        for name, t in tensors.items()
    }
    varying = [
        (name, axis)
        for name, t in tensors.items()
        for axis, n in enumerate(t.shape)
        if not isinstance(n, int)
    ]
    program, sizes, places = symbolic(
        op._definition, *op._binder.bind((), {**arrays, **others}), varying
    )
    symbols = {parameter: tensors[name].shape[axis] for parameter, (name, axis) in places.items()}

    def value(e: Expr) -> Any:
        match e:
            case Param() if e in symbols:
                return symbols[e]
            case Poly():
                return sum(math.prod(map(value, m), start=c) for m, c in e.terms.items())
            case Apply(name, args) if name in _OPERATORS and _is_plain(e):
                return _OPERATORS[name](*map(value, args))
        # Anything else fixes the sizes in it.
        for part in rewrite.walk(e):
            int(symbols.get(part, 0))  # type: ignore[call-overload]
        return sizes.peek(e)

    for guard in sizes.guards:
        bool(value(guard))
    return [([value(n) for n in t.shape], torch_type(t.dtype.numpy)) for t in program.outputs]


def _is_plain(e: Apply) -> bool:
    """Whether Python's operator means the same."""
    if e.op in ("and", "or"):
        return not e.dtype.is_integer
    return e.op not in ("floordiv", "mod") or e.args[1].bounds[0] > 0
