"""An op as JSON, from which any process can make it again.

Graphs that PyTorch and JAX save hold recipes, so this is a format: later releases must read it.

    {"version": 1, "sources": ["ops.ein", "op f(…) …", []], "name": "f",
     "steps": [["grad", ["x"]]], "backend": null}

`sources` is a file's name, its text, and pairs of an alias and the sources of a file that it uses.
The standard library is `["std", "", []]`.
"""

from __future__ import annotations

import functools
import json
from typing import Any

from einsmith._definition import Written
from einsmith._definition.units import restored_unit
from einsmith._dispatch.dispatcher import Dispatcher
from einsmith.dsl.diagnostics import BackendError
from einsmith.frontend.units import Sources

_VERSION = 1


def recipe(dispatcher: Dispatcher) -> dict[str, Any]:
    definition = dispatcher.definition
    return {
        "version": _VERSION,
        "sources": definition.source.unit.sources,
        "name": definition.source.name,
        "steps": definition.steps,
        "backend": dispatcher.backend,
    }


def restore(recipe: dict[str, Any]) -> Dispatcher:
    """The inverse of `recipe`, also after a trip through JSON."""
    if recipe["version"] > _VERSION:
        raise BackendError("this graph was saved by a later einsmith", note="upgrade einsmith")
    dispatcher = _written(json.dumps(recipe["sources"]), recipe["name"])
    for step in recipe["steps"]:
        dispatcher = dispatcher.derive(*frozen(step))
    return dispatcher.on(recipe["backend"]) if recipe["backend"] else dispatcher


def frozen(value: Any) -> Any:
    """A value from JSON, with tuples in place of its lists."""
    return tuple(map(frozen, value)) if isinstance(value, list | tuple) else value


@functools.lru_cache(maxsize=256)
def _written(sources: str, name: str) -> Dispatcher:
    unit = restored_unit(_sources(*json.loads(sources)))
    return Dispatcher(Written(None, unit, unit.operator(name)))


def _sources(name: str, text: str, imports: list[Any]) -> Sources:
    return Sources(name, text, tuple((alias, _sources(*used)) for alias, used in imports))
