"""Merges nests that run over the same points and load the same data, so that it is loaded once."""

from __future__ import annotations

from collections.abc import Iterable

from einsmith.frontend.ir import rewrite
from einsmith.lowering.loop_ir import loops
from einsmith.lowering.loop_ir.loops import Block, Buffer, Mode
from einsmith.lowering.nests.nest import Nest

_MAX_RESULTS = 4


def merge(items: Iterable[Nest | Block]) -> list[Nest | Block]:
    """Each nest moves up to a sibling, past what neither asserts nor shares a written buffer."""
    done: list[Nest | Block] = []
    for item in items:
        for n in reversed(range(len(done))):
            earlier = done[n]
            checks = not isinstance(earlier, Nest) and loops.asserts(earlier)
            if checks or _written(earlier) & _used(item) or _written(item) & _used(earlier):
                done.append(item)
                break
            if (
                isinstance(item, Nest)
                and isinstance(earlier, Nest)
                and (both := _merged(earlier, item))
            ):
                done[n] = both
                break
        else:
            done.append(item)
    return done


def _written(item: Nest | Block) -> set[Buffer]:
    if isinstance(item, Nest):
        return {result.store.buffer for result in item.results}
    return loops.written(item)


def _used(item: Nest | Block) -> set[Buffer]:
    if isinstance(item, Nest):
        return _written(item) | {load.buffer for load in item.loads}
    return set(loops.buffers(item))


def _merged(first: Nest, second: Nest) -> Nest | None:
    results = (*first.results, *second.results)
    if first.ragged or second.ragged:
        return None
    shapes = [
        [[axis.extent for axis in axes] for axes in (n.kept, n.reduced)] for n in (first, second)
    ]
    if shapes[0] != shapes[1] or len(results) > _MAX_RESULTS:
        return None
    if any(result.store.mode is not Mode.EXCLUSIVE for result in results):
        return None
    axes = (*first.kept, *first.reduced)
    same = dict(zip((*second.kept, *second.reduced), axes))
    second = second.map(lambda e: rewrite.substitute(e, same))
    common = set(first.loads).intersection(second.loads)
    # Contractions need all the registers, unless one only adds the position to the other.
    twins = any(r.positional for r in results) and len({r.store.value for r in results}) == 1
    if not twins and not any(load.free.issuperset(axes) for load in common):
        return None
    return Nest(first.kept, first.reduced, (*first.results, *second.results))
