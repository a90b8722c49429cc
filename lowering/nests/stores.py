"""Places the stores of a nest without a reduction."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from einsmith.frontend.ir import build, rewrite
from einsmith.frontend.ir.nodes import TRUE, Expr, Var
from einsmith.lowering.loop_ir import loops
from einsmith.lowering.loop_ir.loops import Assign, Block, Lane, Local, Store
from einsmith.lowering.nests import ragged, vectors


def placed(store: Store, values: Mapping[Var, Expr], inside: Expr) -> Store:
    """`store` at some values of its axes, which exist only where `inside` holds."""
    store = store.map(lambda e: rewrite.substitute(e, values))
    offset, value, guard = (vectors.guard_loads(e, inside) for e in store.expressions[:3])
    return replace(store, offset=offset, value=value, guard=build.all_of([inside, guard]))


def together(stores: Sequence[Store], lane: Lane) -> Block:
    """Evaluate all the values first, so that they share what they have in common."""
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
    """Loops over what the guards leave of `axes`, around `body`, which runs over `inner` itself."""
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
