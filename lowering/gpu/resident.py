"""Builds the kernel of a group whose tile fits the registers, so that each element is loaded once.

`resident_tile.py` has the code for a tile. The number of registers is fixed, so where sizes vary
the kernel has up to three versions, of which a call takes the first that suits its sizes:

    if N % 4 == 0 and N <= 1024    in registers, 16 bytes at a time
    if N <= 1024                   in registers, an element at a time
    otherwise                      a nest at a time, as for a group without a plane

Element-wise work on contiguous tensors needs no versions. It is cut along their memory, into tiles
of about the size that the schedule asks for, and the first task takes what fills no vector.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from einsmith.frontend.ir import algebra, build, rewrite
from einsmith.frontend.ir import program as ir
from einsmith.frontend.ir.nodes import FALSE, ONE, TRUE, ZERO, Expr, Var, const
from einsmith.lowering import cost
from einsmith.lowering.gpu.multiples import Multiples, worth_assuming
from einsmith.lowering.gpu.planes import Plane, plane_of
from einsmith.lowering.gpu.resident_tile import ResidentTile
from einsmith.lowering.gpu.shares import Share, Shares, widest_vector
from einsmith.lowering.gpu.thread_block import ThreadBlock
from einsmith.lowering.gpu.thread_mapping import MAX_LANES
from einsmith.lowering.loop_ir import loops, traverse
from einsmith.lowering.loop_ir.loops import Block, Kernel
from einsmith.lowering.nests.nest import flattened
from einsmith.lowering.nests.tile_body import TileBody
from einsmith.lowering.schedule.groups import Group


def resident_kernel(group: Group, task: Var, body: TileBody, block: ThreadBlock) -> Kernel | None:
    """The group's kernel, if it has a plane whose usual tile fits the registers."""
    private = {t for t, sink in body.sinks.items() if sink.view.buffer in block.private}
    plane = plane_of(group, private, body.views.__getitem__, body.sinks.__getitem__, body.masks)
    if plane is None:
        return None
    sizes = {tiled.axis: tiled.size for tiled in body.axes}
    usual = [sizes.get(axis) or cost.elements([axis.extent]) for axis in group.axes]
    rows, columns = (plane.points(side, usual) for side in (plane.rows, plane.columns))
    if plane.is_flat and not group.asserts and all(t.counter.extent is ONE for t in body.axes):
        return _flat_kernel(plane, columns, block)

    shared = dict(zip(group.axes, plane.shared))
    turns = {t: rewrite.hint(algebra.ceildiv(t.axis.extent, t.tasks * t.size)) for t in body.axes}
    looped = sorted((t for t in body.axes if t.counter.extent is not ONE), key=turns.__getitem__)
    counters = {tiled.counter: shared[tiled.axis] in plane.rows for tiled in looped}
    tile, _ = plane.nest.narrowed({shared[tiled.axis]: tiled.range for tiled in body.axes})
    assertions = [statement for statement in group.statements if isinstance(statement, ir.Assert)]
    shares, repeats = Shares(plane, block.target), any(n > 1 for n in turns.values())
    statements: Block = []
    chosen: list[Share] = []
    left: Expr = TRUE
    for condition, version in _versions(replace(plane, nest=flattened(tile)), block):
        width = widest_vector(version, block.target)
        if share := shares.best(rows, columns, width, block.size, repeats):
            code = ResidentTile(version, share, block)
            checks = loops.loops(counters, body.block(assertions))
            statements += loops.when(left & condition & code.fits, checks + code.tiles(counters))
            left &= ~(condition & code.fits)
            chosen.append(share)
    if not chosen:
        return None
    if left is not FALSE:
        statements += loops.when(left, loops.loops(counters, body.block(group.statements)))
    return _launch(task, statements, chosen, block)


def _versions(plane: Plane, block: ThreadBlock) -> Iterator[tuple[Expr, Plane]]:
    """The plane as it is, and before that one for aligned rows, if sizes that vary decide that."""

    def aligned(multiples: Multiples) -> Plane:
        return replace(plane, nest=multiples.nest(plane.nest))

    def width(multiples: Multiples) -> int:
        return widest_vector(aligned(multiples), block.target)

    axes = [*plane.rows, *plane.columns]
    widest = worth_assuming([access.offset for access in plane.accesses], axes, MAX_LANES, width)
    if widest.parameters:
        multiples = Multiples(widest.parameters, width(widest), axes)
        yield multiples.condition, aligned(multiples)
    yield TRUE, plane


def _flat_kernel(plane: Plane, points: int, block: ThreadBlock) -> Kernel | None:
    shares, plane = Shares(plane, block.target), replace(plane, nest=flattened(plane.nest))
    widest = widest_vector(plane, block.target, whole=False)
    if not (share := shares.best(1, points, widest, block.size, False)):
        return None
    (axis,), width = plane.columns, share.width
    vectors, each = axis.extent // width, share.vectors * share.team
    task = Var("task", build.maximum(algebra.ceildiv(vectors, each), 1))

    def part(start: Expr, extent: Expr, own: Share) -> Block:
        nest, _ = plane.nest.narrowed({axis: (start, extent)})
        return ResidentTile(replace(plane, nest=nest), own, block).tiles({})

    start, rest = task.value * each, axis.extent % width
    count = (
        const(each)
        if vectors % each is ZERO and vectors.bounds[0]
        else build.minimum(vectors - start, each)
    )
    body: Block = []
    if vectors is not ZERO:
        body += loops.when(vectors > 0, part(start * width, count * width, share))
    if rest is not ZERO:
        single = share._replace(team=block.size, vectors=1, width=1)
        body += loops.when(task.value.equals(0) & (rest > 0), part(vectors * width, rest, single))
    return _launch(task, body, [share], block)


def _launch(task: Var, body: Block, shares: Sequence[Share], block: ThreadBlock) -> Kernel:
    # Only the nests keep the group's own tensors in buffers.
    used = traverse.buffers(body)
    block.private[:] = [buffer for buffer in block.private if buffer in used]
    threads = min(share.resident_threads for share in shares)
    return replace(block.launch(task, body), resident_threads=threads)
