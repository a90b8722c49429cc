"""What `inspect.signature` and `help` show for an op."""

from __future__ import annotations

import keyword
from inspect import Parameter, Signature
from typing import Any

from einsmith._dispatch.arguments import Binder
from einsmith.backends.state import STATE
from einsmith.frontend.elaborate.signature import default_of
from einsmith.frontend.elaborate.values import Scalar, Value
from einsmith.frontend.ir import rewrite
from einsmith.frontend.ir.dtypes import DType


def signature(binder: Binder) -> Signature:
    """A name that Python reserves, such as `lambda`, shows as `lambda_` or as `**others`."""
    source = binder.definition.source
    required = [n for n, p in enumerate(source.syntax.inputs) if not p.optional]
    inputs = binder.definition.inputs(binder.elements)
    last_reserved = max((n for n, name in enumerate(inputs) if _is_reserved(name)), default=-1)
    parameters = []
    for n, name in enumerate(inputs):
        if _is_reserved(name):
            name = f"input{n}" if not name.isidentifier() else f"{name}_"
            while name in inputs or name in binder.attributes:
                name += "_"
        kind = Parameter.POSITIONAL_ONLY if n <= last_reserved else Parameter.POSITIONAL_OR_KEYWORD
        default = Parameter.empty if n <= max(required, default=-1) else None
        parameters.append(Parameter(name, kind, default=default))
    for name, attribute in binder.attributes.items():
        if not _is_reserved(name):
            with STATE.compiling():
                given = attribute.default is not None
                default = _plain(default_of(attribute, source.unit)) if given else Parameter.empty
            parameters.append(Parameter(name, Parameter.KEYWORD_ONLY, default=default))
    parameters.append(Parameter("out", Parameter.KEYWORD_ONLY, default=None))
    if any(map(_is_reserved, binder.attributes)):
        others = "others"
        while any(parameter.name == others for parameter in parameters):
            others += "_"
        parameters.append(Parameter(others, Parameter.VAR_KEYWORD))
    return Signature(parameters)


def _is_reserved(name: str) -> bool:
    return keyword.iskeyword(name) or not name.isidentifier()


def _plain(value: Value) -> Any:
    if isinstance(value, tuple):
        return tuple(map(_plain, value))
    if isinstance(value, Scalar):
        return rewrite.evaluate(value.expr, {})
    return value.name if isinstance(value, DType) else value
