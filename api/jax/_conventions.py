"""JAX's convention for complex gradients, which are the conjugates of PyTorch's and the compiler's.

The compiler pulls a cotangent back through the conjugate transpose of a Jacobian, and JAX through
the plain transpose. Conjugating both what goes in and what comes out turns one into the other.
Tangents are the same in both.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from einsmith._definition import Definition, Gradient, Transposed
from einsmith._definition.base import Derived
from einsmith._dispatch.dispatcher import Dispatcher
from einsmith.dsl.diagnostics import ShapeError


def _any_complex(tree: Any) -> bool:
    return any(map(np.iscomplexobj, jax.tree.leaves(tree)))


def conjugated(tree: Any) -> Any:
    return jax.tree.map(lambda x: x.conjugate() if np.iscomplexobj(x) else x, tree)


def dispatcher_for(op: Dispatcher, values: Iterable[Any]) -> Dispatcher:
    """`op`, in which each `grad` follows JAX's convention if that matters for these arguments."""
    has_gradient = any(step[0] == Gradient.kind for step in op.definition.steps)
    return _transposed(op) if has_gradient and _any_complex(list(values)) else op


@functools.lru_cache(maxsize=1024)
def _transposed(op: Dispatcher) -> Dispatcher:
    def changed(definition: Definition) -> Definition:
        if isinstance(definition, Gradient):
            return Transposed(changed(definition.base), definition.wrt)
        if isinstance(definition, Derived):
            return replace(definition, base=changed(definition.base))
        return definition

    return Dispatcher(changed(op.definition), op.backend)


def pull_back(pull: Callable[..., dict[str, Any]], /, *cotangents: Any, **options: Any) -> Any:
    """Calls what `Op.vjp` gives, in JAX's convention."""
    if _any_complex(options.get("out")):
        note = "the arrays that it gives follow JAX's convention"
        raise ShapeError("a complex gradient of JAX arrays cannot go to an `out`", note=note)
    gradients = pull(*conjugated(cotangents), **options)
    return {name: conjugated(gradient) for name, gradient in gradients.items()}
