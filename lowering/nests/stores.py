"""The parts from which a target builds the loops of a nest without a reduction.

`nested` makes the outer loops, `placed` moves a store to one vector of the innermost loop, and
`together` makes a loop body of several such stores. Two vectors of `y[i] = x[i] * 2` are:

    value = x[lane4 + step * 8] * 2
    value.1 = x[lane4 + step * 8 + 4] * 2
    y[lane4 + step * 8] = value
    y[lane4 + step * 8 + 4] = value.1
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from einsmith.frontend.ir import build, rewrite
from einsmith.frontend.ir.nodes import TRUE, Expr, Var
from einsmith.lowering.loop_ir import loops
from einsmith.lowering.loop_ir.loops import Assign, Block, Lane, Local, Store
from einsmith.lowering.nests import ragged, vectors


def placed(store: Store, values: Mapping[Var, Expr], inside: Expr) -> Store:
    """`store` at some `values` of its axes. It and its loads are masked by `inside`."""
    store = store.map(lambda e: rewrite.substitute(e, values))
    offset, value, guard = (
        vectors.guard_loads(e, inside) for e in (store.offset, store.value, store.guard)
    )
    return replace(store, offset=offset, value=value, guard=build.all_of([inside, guard]))


def evaluate_then_store(stores: Sequence[Store], lane: Lane) -> Block:
    """`stores`, after one statement that evaluates all their values.

    The values then share their loads, which could not be reused after a store.
    """
    if len(stores) == 1:
        return list(stores)
    registers = [Local("value", store.value.dtype, lane) for store in stores]
    assign = Assign({register: store.value for register, store in zip(registers, stores)})
    return [assign, *(replace(store, value=register) for register, store in zip(registers, stores))]


def nested(
    stores: Sequence[Store],
    axes: Sequence[Var],
    inner: Sequence[Var],
    body: Callable[[Sequence[Store]], Block],
) -> Block:
    """Loops over `axes`, outermost first, around `body`, which runs over `inner` itself.

    Each loop takes its bounds from the guards of `stores`, and `body` gets them with what is left.
    """
    if not axes:
        return body(stores)
    axis, *rest = axes
    value, index, guards = ragged.narrowed(
        [store.guard for store in stores], [TRUE] * len(stores), axis, [*rest, *inner]
    )
    stores = [replace(store, guard=guard) for store, guard in zip(stores, guards)]
    if index is not axis:
        stores = [store.map(lambda e: rewrite.substitute(e, {axis: value})) for store in stores]
    return loops.loop(index, nested(stores, rest, inner, body))
