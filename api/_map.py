"""`op.map`: one native call where that is possible, and otherwise a plain call for each item."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from einsmith import _frameworks
from einsmith._dispatch import destinations
from einsmith._dispatch.arguments import float_names
from einsmith._dispatch.lists import Lists
from einsmith._dispatch.outputs import Names, result
from einsmith.backends.state import STATE
from einsmith.dsl.diagnostics import Error


def run(call: Callable[..., Any], lists: Lists) -> Any:
    """`call` is the op."""
    if not lists.count:
        names = lists.likely_outputs()
        lists.by_output(lists.outs, names)
        return result(names, [[] for _ in names])
    if lists.dispatcher.backend in (None, "cpu") and not _frameworks.is_dynamo_tracing():
        if (found := _together(lists)) is not None:
            return found
    return _one_by_one(call, lists)


def _together(lists: Lists) -> Any:
    columns = (*lists.inputs.values(), *lists.outs.values())
    # If another framework's array comes later in a list, the batch declines.
    if bridge := _frameworks.find(*(c[0] if isinstance(c, list) else c for c in columns)):
        return bridge.call_on_lists(lists)
    with STATE.lock:
        # It brings in LLVM, which `import einsmith` must not wait for.
        from einsmith._dispatch import batch
    return batch.run(lists, batch.Library())


def _one_by_one(call: Callable[..., Any], lists: Lists) -> Any:
    """No `out` is written until every item has run, as a later item may read it."""
    rows: list[list[Any]] = []
    names: Names = ()
    for n in range(lists.count):
        inputs, keywords = lists.item(n)
        try:
            found = call(*inputs, **keywords)
            own = _names(lists, inputs, keywords)
            lists.check_outputs(own, names if n else own)
        except Error as error:
            raise lists.blamed(error, n) from None
        rows.append(list(found) if len(own) > 1 else [found])
        names = own
    outs = lists.by_output(lists.outs, names) if lists.outs else []
    deliveries = []
    for n, row in enumerate(rows):
        for k, column in enumerate(outs):
            if column is not None and (out := column[n]) is not None:
                bridge = _frameworks.find(out, row[k])
                delivery = bridge.delivery if bridge else destinations.delivery
                try:
                    deliveries.append(delivery(names[k], row[k], lists.span, out=out))
                except Error as error:
                    raise lists.blamed(error, n) from None
                row[k] = out
    for deliver in deliveries:
        deliver()
    columns = [[row[k] for row in rows] for k in range(len(names))]
    return type(found)(*columns) if len(names) > 1 else columns[0]


def _names(lists: Lists, inputs: tuple[Any, ...], keywords: dict[str, Any]) -> Names:
    """Those of an item's outputs. A gradient's depend on which of its inputs are floats."""
    dispatcher = lists.dispatcher
    if not dispatcher.definition.steps:
        return tuple(dispatcher.definition.outputs(()))
    if bridge := _frameworks.find(*inputs, *keywords.values()):
        return bridge.output_names(dispatcher, inputs, keywords)
    floats = float_names(dispatcher.binder.bind(inputs, keywords)[0])
    return tuple(dispatcher.definition.outputs(floats))
