"""Runs all the items of `op.map` on the CPU, in one native call.

A `Batch` is to a list of items what a plan is to one call: all that follows from their layouts, as
tables. A later call with the same layouts only fills in the addresses and the attributes.
"""

from __future__ import annotations

import struct
from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from einsmith._dispatch.arguments import Attribute, adopt, element_type, float_names
from einsmith._dispatch.destinations import check_out, writeable
from einsmith._dispatch.dispatcher import Dispatcher
from einsmith._dispatch.item_kernels import ItemKernels, work
from einsmith._dispatch.lists import Lists
from einsmith._dispatch.outputs import result
from einsmith._dispatch.overlaps import Overlaps
from einsmith._dispatch.pieces import Item, Tables
from einsmith._dispatch.variants import Leeway, attribute_numbers, structure
from einsmith.backends.cpu import batch as native
from einsmith.backends.cpu.arrays import allocator
from einsmith.backends.cpu.host import host
from einsmith.backends.cpu.runtime import Caller, runtime
from einsmith.backends.cuda.arrays import is_row_major, reach
from einsmith.backends.state import STATE
from einsmith.dsl.diagnostics import Error
from einsmith.frontend.ir.dtypes import DType
from einsmith.frontend.ir.nodes import Number
from einsmith.frontend.ir.semantics import Array

_MAX_LAYOUTS = 32
_MAX_BATCHES = 4
"""For one layout. They differ in attributes that their programs depend on."""
_PIECE_WORK = 256
"""What starting a kernel costs. Work is counted in the elements that are loaded and stored."""
_MIN_TASK_WORK, _MAX_TASK_WORK = 1 << 16, 1 << 19
_TASKS_PER_THREAD = 16


def _assign(out: Any, value: Any) -> None:
    out[...] = value


@dataclass(frozen=True)
class Library:
    """What a batch needs of the library whose arrays it runs on. The default is NumPy."""

    tensors: native.Tensors = native.Tensors()  # noqa: RUF009  It is frozen.
    view: Callable[[Any], Any] = lambda value: value
    """Gives one of its arrays as NumPy's, and leaves other values alone."""
    allocator: Callable[[tuple[int, ...], np.dtype[Any]], Callable[[], Any]] = allocator
    assign: Callable[[Any, Any], None] = _assign
    caller: Callable[[], Caller] = lambda: runtime().caller
    will_write: Callable[[list[Any]], None] = lambda outs: None


class UnreadableError(Exception):
    """A kernel cannot read an input where it is."""


class Batch:
    """The table of a call has the addresses of its values, of its outputs, and of its numbers."""

    def __init__(
        self,
        lists: Lists,
        values: Sequence[Any],
        attributes: Mapping[str, Attribute],
        kernels: ItemKernels,
        library: Library,
    ) -> None:
        self._attributes, self._attribute_numbers = attributes, attribute_numbers(attributes)
        self._leeway = Leeway(self._attribute_numbers)
        self._types = [value.dtype for value in values if isinstance(value, np.ndarray)]
        """The key of this batch holds their addresses."""
        views = [library.view(value) for value in values]
        inputs, outs = lists.numbered()
        self._literals: dict[tuple[int, DType], tuple[int, str, int]] = {}
        """By the position and type of a Python number: its own position, its input and its item."""
        self._value_count = len(values)
        items: list[Item] = []
        for n in range(lists.count):
            try:
                items.append(self._item(lists, n, views, inputs, kernels))
                lists.check_outputs(items[n].plan.output_names, items[0].plan.output_names)
            except Error as error:
                raise lists.blamed(error, n) from None
        self._names = items[0].plan.output_names
        self._place_outputs(lists, items, views, lists.by_output(outs, self._names), library)
        self._divide(lists, items)

    def _item(
        self,
        lists: Lists,
        n: int,
        views: Sequence[Any],
        inputs: Mapping[int | str, Sequence[int]],
        kernels: ItemKernels,
    ) -> Item:
        dispatcher, positions = lists.dispatcher, {k: column[n] for k, column in inputs.items()}
        positional, keywords = lists.call({k: views[p] for k, p in positions.items()})
        arrays, _ = dispatcher.binder.bind(positional, keywords)
        names, slots = dispatcher.definition.inputs(float_names(arrays)), []
        for name, array in arrays.items():
            position = positions[name if name in positions else names.index(name)]
            if type(views[position]) in (bool, int, float):
                new = len(self._literals), name, n
                # These count from the end of the table.
                slots.append(~self._literals.setdefault((position, element_type(array)), new)[0])
            elif array is views[position]:
                slots.append(position)
            else:
                raise UnreadableError
        plan = kernels.plan(arrays, self._attributes)
        shapes = [array.shape for array in arrays.values()]
        shapes += map(plan.shape, plan.variant.program.outputs)
        flat = kernels.flat(plan.variant, self._attributes)
        return Item(arrays, plan, slots, shapes, flat, work(plan, shapes))

    def _place_outputs(
        self,
        lists: Lists,
        items: Sequence[Item],
        views: Sequence[Any],
        outs: Sequence[Sequence[int] | None],
        library: Library,
    ) -> None:
        """Outputs are numbered item after item, which is the order in which they are delivered."""
        self._allocators, self._outs = [], []
        """For each output, where its `out` is among the values, or -1."""
        writable, twins = [], []
        for n, item in enumerate(items):
            shapes = item.shapes[len(item.slots) :]
            for name, shape, dtype, column in zip(
                self._names, shapes, item.plan.output_types, outs
            ):
                self._allocators.append(library.allocator(shape, dtype.numpy))
                if column is None or (out := views[column[n]]) is None:
                    self._outs.append(-1)
                    writable.append(False)
                    continue
                try:
                    check_out(
                        name, writeable(name, out, lists.span), shape, dtype.numpy, lists.span
                    )
                except Error as error:
                    raise lists.blamed(error, n) from None
                self._outs.append(column[n])
                writable.append(is_row_major(out) and out.dtype.isnative)
                if item.flat and item.flat.in_place:
                    twins += [
                        (column[n], slot)
                        for slot, tensor in zip(item.slots, item.flat.program.inputs)
                        if tensor.shape and tensor.dtype.size == dtype.size
                    ]
        # An input that several items share must keep its values until all have read it.
        readers = Counter(slot for item in items for slot in item.slots)
        twins = [(out, slot) for out, slot in twins if readers[slot] == 1]
        reaches = [reach(view) if isinstance(view, np.ndarray) else (0, 0) for view in views]
        self._overlaps = Overlaps(reaches, twins)
        self._out_positions, self._writable = np.array(self._outs), np.array(writable)

    def _divide(self, lists: Lists, items: Sequence[Item]) -> None:
        """Cuts the items into pieces, and gathers those into tasks of about equal work."""
        threads, total = host().target.threads, sum(item.work for item in items)
        grain = min(max(_MIN_TASK_WORK, total // (threads * _TASKS_PER_THREAD)), _MAX_TASK_WORK)
        # An item that cannot be cut, and would keep the other threads waiting, gets them all.
        limit = max(grain, total // (2 * threads)) if threads > 1 else total
        alone = {n for n, item in enumerate(items) if not item.flat and item.work > limit}
        tables, starts, load = Tables(), [0], 0
        for n in [*(n for n in range(len(items)) if n not in alone), *sorted(alone)]:
            item, first = items[n], self._value_count + n * len(self._names)
            slots = [*item.slots, *range(first, first + len(self._names))]
            try:
                if n in alone:
                    item.plan = lists.dispatcher.plan_for(item.arrays, self._attributes)
                self._leeway.add(item.plan.variant, item.plan.values)
                if item.flat:
                    loads = tables.add_ranges(n, item, item.flat, slots, grain)
                else:
                    loads = [tables.add_whole(n, item, slots, len(self._attribute_numbers))]
            except Error as error:
                raise lists.blamed(error, n) from None
            for end, piece in enumerate(
                () if n in alone else loads, len(tables.owners) - len(loads)
            ):
                load += piece + _PIECE_WORK
                if load >= grain:
                    starts.append(end + 1)
                    load = 0
        if load:
            starts.append(len(tables.owners) - len(alone))
        self._owners, self._starts = tables.owners, np.array(starts, np.int64)
        self._pieces, self._records = (
            np.array(t, np.int64) for t in (tables.pieces, tables.records)
        )
        self._slots, self._offsets = (np.array(t, np.int64) for t in (tables.slots, tables.offsets))
        self._patched, self._patches = np.array(tables.patches, np.intp).reshape(-1, 2).T

    def accepts(self, numbers: Sequence[Number]) -> bool:
        """Whether its kernels are right for these numbers in the attributes."""
        return self._leeway.allows(numbers)

    def run(
        self,
        lists: Lists,
        values: list[Any],
        addresses: Array,
        numbers: Sequence[Number],
        library: Library,
    ) -> Any:
        literals = []
        for (position, dtype), (_, name, n) in self._literals.items():
            try:
                literals.append(adopt(name, values[position], dtype, lists.span))
            except Error as error:
                raise lists.blamed(error, n) from None
        direct = self._writable
        if lists.outs:
            direct = direct & ~self._overlaps.find(addresses)[self._out_positions]
        targets, outputs = addresses[self._out_positions], list(map(values.__getitem__, self._outs))
        fresh = np.flatnonzero(~direct)
        made = [self._allocators[k]() for k in fresh.tolist()]
        if made:
            surveyed = native.survey(made, library.tensors)
            assert surveyed is not None, "a new array cannot be read"
            targets[fresh] = surveyed[1]
        own = np.array([native.address(array) for array in reversed(literals)], np.int64)
        pointers = np.concatenate((addresses, targets, own))[self._slots] + self._offsets
        records = self._records.copy()
        records[self._patched] = _words(numbers)[self._patches]
        if lists.outs:
            library.will_write(values[len(values) - lists.count * len(lists.outs) :])
        reports = native.run(self._starts, self._pieces, records, pointers, library.caller())
        if reports[:, 0].any():
            piece = min(np.flatnonzero(reports[:, 0]), key=lambda piece: self._owners[piece][0])
            n, executable = self._owners[piece]
            status, failure = int(reports[piece, 0]), reports[piece, 1:]
            raise lists.blamed(executable.error(status, native.address(failure)), n)
        for k, array in zip(fresh.tolist(), made):
            if self._outs[k] < 0:
                outputs[k] = array
            else:
                library.assign(outputs[k], array)
        count = len(self._names)
        return result(self._names, [outputs[k::count] for k in range(count)])


def _words(numbers: Sequence[Number]) -> Array:
    layout = "".join("d" if isinstance(number, float) else "q" for number in numbers)
    return np.frombuffer(struct.pack(layout, *numbers), np.int64)


class _Batches:
    """Those of one op, by the layouts of their values."""

    def __init__(self, dispatcher: Dispatcher) -> None:
        self.kernels = ItemKernels(dispatcher)
        self.known: dict[Hashable, list[Batch]] = {}


def run(lists: Lists, library: Library) -> Any:
    """The results of `op.map`, or None if a kernel cannot read all the values where they are."""
    dispatcher, values = lists.dispatcher, lists.values()
    if (surveyed := native.survey(values, library.tensors)) is None:
        return None
    attributes = {k: dispatcher.binder.attribute(k, v) for k, v in lists.attributes.items()}
    attributes = dict(sorted(attributes.items()))
    numbers, (layouts, addresses) = attribute_numbers(attributes), surveyed
    columns = tuple((place, isinstance(column, list)) for place, column in lists.inputs.items())
    key = library.allocator, columns, tuple(lists.outs), structure({}, attributes), layouts
    batches: _Batches = dispatcher.batches or _Batches(dispatcher)
    dispatcher.batches, known = batches, batches.known.get(key, [])
    if (batch := next((batch for batch in known if batch.accepts(numbers)), None)) is None:
        try:
            with STATE.compiling(lists.span):
                batch = Batch(lists, values, attributes, batches.kernels, library)
        except UnreadableError:
            return None
        if len(batches.known) >= _MAX_LAYOUTS:
            batches.known.clear()
        batches.known[key] = [batch, *known[: _MAX_BATCHES - 1]]
    return batch.run(lists, values, addresses, numbers, library)
