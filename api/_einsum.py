"""`einsum`, for the arrays of any framework."""

from __future__ import annotations

from typing import Any

from einsmith import _frameworks
from einsmith._dispatch.arguments import as_array, element_type
from einsmith._subscripts import einsum_op
from einsmith.dsl.diagnostics import Source, Span


def einsum(subscripts: str, /, *operands: Any, out: Any = None) -> Any:
    """Like `numpy.einsum`, compiled, with the operands contracted in a cheap order."""
    bridge = _frameworks.find(*operands)
    if bridge and out is None and _frameworks.is_dynamo_tracing():
        import torch

        if all(map(bridge.owns, operands)):
            return torch.ops.einsmith.einsum.default(subscripts, list(operands))
    span = Span(Source("<einsum>", subscripts), 0, len(subscripts))
    arrays = [
        as_array(f"operand {n}", bridge.stand_in(x) if bridge and bridge.owns(x) else x, span)
        for n, x in enumerate(operands)
    ]
    types = tuple(map(element_type, arrays))
    op = einsum_op(subscripts, tuple(array.shape for array in arrays), types)
    given = (x if bridge and bridge.owns(x) else array for x, array in zip(operands, arrays))
    return op(*given, out=out)
