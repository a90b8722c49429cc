"""Inlines a model's own functions.

ONNX's inliner drops an attribute that a call leaves out, although the function may give it a
default. So each call first gets its own copy of the function, with the attributes filled in.
"""

from __future__ import annotations

import copy
from collections.abc import Iterable, Mapping
from typing import Any

import onnx.inliner


def inlined(model: Any) -> Any:
    if not model.functions:
        return model
    functions = {(f.domain, f.name, f.overload): f for f in model.functions}
    result = copy.deepcopy(model)
    del result.functions[:]

    def specialise(nodes: Iterable[Any]) -> None:
        for call in nodes:
            if function := functions.get((call.domain, call.op_type, call.overload)):
                own = result.functions.add()
                own.CopyFrom(function)
                own.overload = call.overload = f"call{len(result.functions)}"
                arguments = {a.name: a for a in (*function.attribute_proto, *call.attribute)}
                for node in own.node:
                    _substitute(node, arguments)
                specialise(own.node)

    specialise(result.graph.node)
    return onnx.inliner.inline_local_functions(result)


def _substitute(node: Any, arguments: Mapping[str, Any]) -> None:
    """Replaces references such as `alpha = @slope`, and drops those that have no value."""
    for attribute in list(node.attribute):
        name, reference = attribute.name, attribute.ref_attr_name
        if reference in arguments:
            attribute.CopyFrom(arguments[reference])
            attribute.name = name
        elif reference:
            node.attribute.remove(attribute)
