"""Sibling fusion: nests of one shape that load the same data merge, so that it is loaded once.

    s[i] = sum[k](x[i, k])               for i, k {
    q[i] = sum[k](x[i, k] * x[i, k])  ->   s[i] add= x[i, k]
                                           q[i] add= x[i, k] * x[i, k]
                                         }

The input is the work of one tile in order: nests, and blocks that already have their loops. A nest
moves up to an earlier sibling, but never past an assertion or an item with which it has a
dependence. Blocks stay where they are. Nests that write the even and the odd elements of a buffer,
as the parts of a complex output do, merge too, so that each cache line is written once.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from einsmith.frontend.ir import rewrite
from einsmith.frontend.ir.nodes import ONE, ZERO, Expr
from einsmith.lowering.loop_ir import traverse
from einsmith.lowering.loop_ir.loops import Block, Buffer, Mode
from einsmith.lowering.nests.nest import Nest

_MAX_RESULTS = 4
"""Each result of a nest needs accumulators of its own, and registers are few."""


def merge(items: Iterable[Nest | Block]) -> list[Nest | Block]:
    done: list[Nest | Block] = []
    for item in items:
        if isinstance(item, Nest) and (found := _merge_with_earlier(done, item)):
            position, both = found
            done[position] = both
        else:
            done.append(item)
    return done


def _merge_with_earlier(items: Sequence[Nest | Block], nest: Nest) -> tuple[int, Nest] | None:
    """The position of the last of `items` that `nest` can merge with, and the merged nest."""
    for position, earlier in reversed(list(enumerate(items))):
        if _must_precede(earlier, nest) and not _alternate(earlier, nest):
            break
        if isinstance(earlier, Nest) and (both := _merged(earlier, nest)):
            return position, both
    return None


def _must_precede(earlier: Nest | Block, nest: Nest) -> bool:
    if not isinstance(earlier, Nest) and traverse.asserts(earlier):
        return True
    return bool(_written(earlier) & _used(nest) or _written(nest) & _used(earlier))


def _alternate(first: Nest | Block, second: Nest) -> bool:
    """Whether they write the even and the odd elements of one buffer, and neither reads it."""
    if not isinstance(first, Nest) or first.reduced or second.reduced:
        return False
    stores = [result.store for result in (*first.results, *second.results)]
    if len(stores) != 2 or stores[0].buffer is not stores[1].buffer:
        return False
    is_read = any(load.buffer is stores[0].buffer for load in (*first.loads, *second.loads))
    return not is_read and {store.offset % 2 for store in stores} == {ZERO, ONE}


def _written(item: Nest | Block) -> set[Buffer]:
    if isinstance(item, Nest):
        return {result.store.buffer for result in item.results}
    return traverse.written(item)


def _used(item: Nest | Block) -> set[Buffer]:
    if isinstance(item, Nest):
        return _written(item) | {load.buffer for load in item.loads}
    return set(traverse.buffers(item))


def _merged(first: Nest, second: Nest) -> Nest | None:
    results = (*first.results, *second.results)
    if first.ragged or second.ragged:
        return None
    if _shape(first) != _shape(second) or len(results) > _MAX_RESULTS:
        return None
    if any(result.store.mode is not Mode.EXCLUSIVE for result in results):
        return None
    axes = (*first.kept, *first.reduced)
    same = dict(zip((*second.kept, *second.reduced), axes))
    second = second.map(lambda e: rewrite.substitute(e, same))
    # A load that some axis does not move is an operand of a contraction, whose register tile
    # needs all the registers. So only a load that is new at every point is worth sharing. The
    # exception is a max with its argmax, which share the whole term.
    common = set(first.loads).intersection(second.loads)
    same_term = any(r.positional for r in results) and len({r.store.value for r in results}) == 1
    shares = any(load.free.issuperset(axes) for load in common)
    if not (same_term or shares or _alternate(first, second)):
        return None
    return Nest(first.kept, first.reduced, (*first.results, *second.results))


def _shape(nest: Nest) -> tuple[list[Expr], list[Expr]]:
    return [axis.extent for axis in nest.kept], [axis.extent for axis in nest.reduced]
