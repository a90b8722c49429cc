"""The kernel of a product on `sm_90a`: one warpgroup fetches, and two multiply (`wgmma`).

There is one block for each processor, and it takes tile after tile (a persistent kernel). The
panels are a ring of slots, each with one mbarrier that says it is full and one that it is empty:

    producer, for each turn:              consumer, for each turn:
        await the slot's emptiness            await the slot's fullness
        start boxes or copies into it         start its products
                                              await those of the turn before, and free their slot

The producer so runs ahead into the next tile while the consumers finish this one. They either share
each tile, which reads the least from L2, or take whole tiles alternately, so that one multiplies
while the other is in its epilogue. A third kind of mbarrier then hands the ring from one to the
other.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from einsmith.frontend.ir import algebra, build, rewrite
from einsmith.frontend.ir.dtypes import I64, U8
from einsmith.frontend.ir.nodes import TRUE, ZERO, Expr, Var, const
from einsmith.lowering.gpu import sm_90a
from einsmith.lowering.gpu.matrix_panels import STEP_BYTES, Source
from einsmith.lowering.gpu.matrix_results import (
    BUFFER_BYTES,
    PAIR,
    STRIP_ROWS,
    Epilogue,
    ResultWriter,
    Strips,
)
from einsmith.lowering.gpu.sm_90a import BLOCK, ROW_BYTES, WARPGROUP
from einsmith.lowering.gpu.tensor_maps import MAP_BYTES
from einsmith.lowering.gpu.thread_block import WARP
from einsmith.lowering.gpu.tile_grid import Tile, TileGrid
from einsmith.lowering.gpu.warpgroup_panels import WarpgroupPanel
from einsmith.lowering.loop_ir import loops, traverse
from einsmith.lowering.loop_ir.loops import (
    BARRIER,
    Assign,
    Block,
    Buffer,
    Collective,
    If,
    Kernel,
    Lane,
    Local,
    load,
)
from einsmith.lowering.target import Gpu

_CONSUMERS, _WARPS = 2, WARPGROUP // WARP
_THREADS = (1 + _CONSUMERS) * WARPGROUP
_USUAL_REGISTERS = 168
"""What each thread has at the start: its share of a processor's 65536, in multiples of 8."""
_BOX_REGISTERS, _COPY_REGISTERS = 40, 88
"""What the producer keeps if the consumers need more. For copies it holds many addresses."""
_MAX_SLOTS, _MIN_RESULT_BUFFERS, _MAX_RESULT_BUFFERS = 8, 2, 8
_SMALL_BYTES = 1024
"""Room for the mbarriers, and for the drafts of tensor maps."""


@dataclass(frozen=True)
class WarpgroupShape:
    height: int
    width: int
    alternates: bool
    """Whether each consumer takes whole tiles, or else half of every tile."""

    @property
    def share(self) -> tuple[int, int]:
        """The rows and the columns of one consumer."""
        if self.alternates:
            return self.height, self.width
        if self.height % (_CONSUMERS * BLOCK) == 0:
            return self.height // _CONSUMERS, self.width
        return self.height, self.width // _CONSUMERS

    @property
    def sums_per_thread(self) -> int:
        return self.share[0] * self.share[1] // WARPGROUP


class WarpgroupKernel:
    def __init__(
        self,
        sources: Sequence[Source],
        epilogue: Epilogue,
        grid: TileGrid,
        shape: WarpgroupShape,
        target: Gpu,
    ) -> None:
        self._grid, self._shape, self._target = grid, shape, target
        slot_bytes = (shape.height + shape.width) * ROW_BYTES
        room, per_buffer = target.max_block_bytes - _SMALL_BYTES, _CONSUMERS * _WARPS * BUFFER_BYTES
        self._slots = min(_MAX_SLOTS, (room - _MIN_RESULT_BUFFERS * per_buffer) // slot_bytes)
        buffers = min(_MAX_RESULT_BUFFERS, (room - self._slots * slot_bytes) // per_buffer)
        self._writer = ResultWriter(epilogue, grid, target, _CONSUMERS * _WARPS, buffers)
        self._panels = [
            WarpgroupPanel(source, positions, self._slots, target)
            for source, positions in zip(sources, (shape.height, shape.width))
        ]
        self._boxed = [panel for panel in self._panels if panel.map]
        self._copies = len(self._boxed) < len(self._panels)
        self._sums = Buffer("sums", epilogue.total.dtype, const(shape.sums_per_thread))
        self._mbarriers = Buffer("mbarriers", I64, const(2 * self._slots + _CONSUMERS))
        self._drafts = Buffer("drafts", U8, const((2 + len(self._writer.maps)) * MAP_BYTES))
        self._thread = Var("thread", const(_THREADS))
        self._warp = Local("warp", I64, Lane(1), (0, _THREADS // WARP - 1))
        self._slot = Local("slot", I64, Lane(1), (0, self._slots - 1))
        self._parity = Local("parity", I64, Lane(1), (0, 1))

    def kernel(self, runs: Expr) -> Kernel:
        """It has tasks in the calls in which `runs` holds."""
        count, processors = self._grid.count, self._target.processors
        task = Var("task", build.where(runs, build.minimum(count, processors)))
        visit = Var("visit", algebra.ceildiv(count - task.value, processors))
        number = build.minimum(task.value + visit.value * processors, count - 1)
        tile = self._grid.tile(number, self._panels[0].depth)
        producer, consumer = self._producer(visit, tile), self._consumer(visit, tile)
        if self._shape.sums_per_thread > _USUAL_REGISTERS // 2:
            kept = _COPY_REGISTERS if self._copies else _BOX_REGISTERS
            taken = _USUAL_REGISTERS + (_USUAL_REGISTERS - kept) // _CONSUMERS
            producer.insert(0, sm_90a.set_registers(kept, _USUAL_REGISTERS))
            consumer.insert(0, sm_90a.set_registers(taken, _USUAL_REGISTERS))
        roles = If(self._warp < _WARPS, tuple(producer), tuple(consumer))
        maps = [panel.map for panel in self._panels] + [each for each, _ in self._writer.maps]
        on_chip, size = self._layout()
        return Kernel(
            task,
            (*self._start(), roles),
            tuple(each.storage for each in maps if each),
            self._thread,
            on_chip,
            size,
            all_registers=True,
            in_registers=(self._sums,),
        )

    def _layout(self) -> tuple[dict[Buffer, int], int]:
        """What is swizzled comes first, and so keeps the alignment of shared memory."""
        on_chip, end = dict.fromkeys(self._writer.on_chip.values(), 0), self._writer.size
        for buffer in (*(panel.buffer for panel in self._panels), self._drafts, self._mbarriers):
            on_chip[buffer], end = end, end + buffer.usual_bytes
        return on_chip, end

    def _full(self, slot: Expr) -> Expr:
        return load(self._mbarriers, slot)

    def _empty(self, slot: Expr) -> Expr:
        return load(self._mbarriers, self._slots + slot)

    def _handed_to(self, consumer: Expr) -> Expr:
        return load(self._mbarriers, 2 * self._slots + consumer)

    def _start(self) -> Block:
        """Each tensor map is written by a warp of its own, and the last thread sets mbarriers."""
        block: Block = [Collective("uniform", (self._warp,), (self._thread // WARP,))]
        maps = [(panel.map, panel.box_rows, TRUE) for panel in self._panels if panel.map]
        maps += [(each, STRIP_ROWS, condition) for each, condition in self._writer.maps]
        for n, (each, box_rows, condition) in enumerate(maps):
            describe = each.describe(load(self._drafts, const(n * MAP_BYTES)), box_rows)
            block += loops.when(self._warp.equals(n) & condition, [describe])
        fillers = bool(self._boxed) + WARPGROUP * self._copies
        readers = _WARPS * (1 if self._shape.alternates else _CONSUMERS)
        counts = {self._handed_to(const(n)): _WARPS for n in range(_CONSUMERS)}
        for slot in map(const, range(self._slots)):
            counts |= {self._full(slot): fillers, self._empty(slot): readers}
        setting: Block = [sm_90a.init_mbarrier(*each) for each in counts.items()]
        block += loops.when(self._thread.equals(_THREADS - 1), [*setting, sm_90a.FENCE_ASYNC])
        return [*block, BARRIER, Assign({self._slot: ZERO, self._parity: ZERO})]

    def _advance(self) -> Assign:
        stays = self._slot < self._slots - 1
        parity = build.select(stays, self._parity, 1 - self._parity)
        return Assign({self._slot: build.where(stays, self._slot + 1), self._parity: parity})

    def _skip(self, turns: Expr) -> Assign:
        laps, slot = algebra.unravel(self._slot + turns, (ZERO, const(self._slots)))
        return Assign({self._slot: slot, self._parity: (self._parity + laps) % 2})

    def _producer(self, visit: Var, tile: Tile) -> Block:
        slot, full, leads = self._slot, self._full(self._slot), self._thread < 1
        # Parts are whole turns, and no turn is fetched past the last.
        terms = replace(tile.terms(tile.turn.value), wanted=TRUE)
        boxes, fetches = [], []
        for panel, side in zip(self._panels, (tile.rows, tile.columns)):
            if panel.map:
                boxes += panel.load_boxes(side, terms, slot, full)
            else:
                fetches += panel.copy(side, terms, slot, self._thread % WARPGROUP)
        boxes, fetches = ([s.map(tile.placed) for s in block] for block in (boxes, fetches))
        before, copies = _without_invariant_loads(fetches, tile.turn)
        if boxes:
            size = sum(panel.slot_bytes for panel in self._boxed)
            boxes.insert(0, sm_90a.arrive_expecting(full, size))
        filling = [*loops.when(leads, [*boxes]), *copies, sm_90a.arrive_after_copies(full)]
        turn: Block = [sm_90a.await_phase(self._empty(slot), 1 - self._parity)]
        turn += [*(filling if copies else boxes), self._advance()]
        block = loops.loop(visit, before + loops.loop(tile.turn, turn))
        if not copies:
            return loops.when(leads, block)
        return [*block, Collective("commit_copies"), Collective("await_copies", (), (ZERO,))]

    def _consumer(self, visit: Var, tile: Tile) -> Block:
        shape, member = self._shape, self._thread % WARP
        own, warp = (self._warp // _WARPS + 1) % _CONSUMERS, self._warp % _WARPS
        height, width = shape.share
        top = own * height if height < shape.height else ZERO
        left = own * width if width < shape.width else ZERO

        def arrive(mbarrier: Expr, condition: Expr = TRUE) -> Block:
            return loops.when((member < 1) & condition, [sm_90a.arrive(mbarrier)])

        previous = Local("previous", I64, Lane(1), self._slot.bounds)
        turn: Block = [sm_90a.await_phase(self._full(self._slot), self._parity)]
        turn += [sm_90a.FENCE_ASYNC] * self._copies
        turn += self._products(top, left, tile.turn.value)
        turn += [sm_90a.await_products(1), *arrive(self._empty(previous), tile.turn.value > 0)]
        turn += [Assign({previous: self._slot}), self._advance()]
        work = [Assign({previous: ZERO}), *loops.loop(tile.turn, turn)]
        if shape.alternates:
            handed = sm_90a.await_phase(self._handed_to(own), (visit.value + 3) // 2 % 2)
            work = [handed, *work, *arrive(self._handed_to(1 - own))]
        work += [sm_90a.await_products(0, self._sums), *arrive(self._empty(previous))]
        strips = self._strips(top + warp * STRIP_ROWS, left, member)
        work += self._writer.write(tile, strips, own * _WARPS + warp, member)
        if shape.alternates:
            is_own = (visit.value % _CONSUMERS).equals(own)
            work = [If(is_own, tuple(work), (self._skip(tile.turn.extent),))]
        return [*self._writer.start(), *loops.loop(visit, work), *self._writer.finish()]

    def _products(self, top: Expr, left: Expr, turn: Expr) -> Block:
        (height, width), (lhs, rhs) = self._shape.share, self._panels
        transposed = [not panel.source.along_terms for panel in self._panels]
        products = [
            sm_90a.multiply_panels(
                load(self._sums, const(row * width // WARPGROUP)),
                TRUE if step else turn > 0,
                width,
                [lhs.place(self._slot, top + row, step)],
                rhs.place(self._slot, left, step),
                transposed,
            )
            for step in range(ROW_BYTES // STEP_BYTES)
            for row in range(0, height, BLOCK)
        ]
        return [sm_90a.fence_sums(), *products, sm_90a.COMMIT_PRODUCTS]

    def _strips(self, top: Expr, left: Expr, member: Expr) -> Strips:
        """The strips lie in the registers one after another, and so do the pairs of each."""
        (height, width), (row, pair) = self._shape.share, (member // 4, member % 4)
        places = [(row + r, pair * 2 + c) for c in range(0, BLOCK, 8) for r in (0, 8)]
        corners = [(r, c) for r in range(0, height, BLOCK) for c in range(0, width, BLOCK)]
        sums = [load(self._sums, const(n)) for n in range(self._shape.sums_per_thread)]
        pairs = [build.select(PAIR < 1, *each) for each in zip(sums[::2], sums[1::2])]
        return Strips(
            BLOCK,
            places,
            [(top + r, left + c) for r, c in corners],
            [pairs[n : n + len(places)] for n in range(0, len(pairs), len(places))],
        )


def _without_invariant_loads(copies: Sequence[Collective], turn: Var) -> tuple[Block, Block]:
    """Loads the ids of a gather once for each tile. LLVM would not move them past the copies."""
    sources = (copy.operands[1] for copy in copies)
    ids = traverse.loads(*(e for source in sources for e in source.args))
    registers: dict[Expr, Local] = {
        x: Local("id", x.dtype, Lane(1), x.bounds) for x in ids if turn not in x.free
    }
    before: Block = [Assign({register: x for x, register in registers.items()})]
    changed: Block = [copy.map(lambda e: rewrite.replace(e, registers)) for copy in copies]
    return before if registers else [], changed
