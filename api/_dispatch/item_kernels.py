"""Chooses the CPU kernel for each item of `op.map`, so that few serve many shapes."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from einsmith._dispatch.arguments import Attribute
from einsmith._dispatch.dispatcher import Dispatcher
from einsmith._dispatch.plan import Plan
from einsmith._dispatch.variants import Variant, Variants, attribute_numbers
from einsmith.backends.cpu.executable import Executable
from einsmith.backends.cuda.arrays import AnyArray
from einsmith.frontend.ir import rewrite
from einsmith.frontend.ir.dtypes import I64
from einsmith.frontend.ir.job import Job
from einsmith.frontend.ir.nodes import Expr, Param
from einsmith.frontend.ir.program import Program
from einsmith.frontend.transforms.flattening import Flattener
from einsmith.frontend.transforms.flops import contraction_flops

MAX_RANGE = 1 << 16
"""The most elements that a flat kernel takes at once."""
_USUAL_RANGE = 1 << 11
_FLOPS_PER_ELEMENT = 32
"""About how many operations of a contraction take as long as one element takes to load."""


@dataclass(frozen=True)
class Flat:
    """The kernel of an element-wise program. It takes a length and the attributes' numbers."""

    program: Program
    executable: Executable
    in_place: bool


class ItemKernels:
    """Those of one op. Its methods must be called while compiling."""

    def __init__(self, dispatcher: Dispatcher) -> None:
        self._definition = dispatcher.definition
        self._variants = Variants(dispatcher.definition, any_size=True)
        self._flattener = Flattener(Param("length", I64, _USUAL_RANGE, (2, MAX_RANGE)))
        self._numbers: dict[object, Param] = {}
        self._flat: dict[tuple[Program, tuple[Param, ...]], Flat] = {}

    def plan(self, arrays: Mapping[str, AnyArray], attributes: Mapping[str, Attribute]) -> Plan:
        """A plan whose kernel serves other sizes from the first."""
        return Plan(self._definition, "cpu", None, *self._variants.find(arrays, attributes))

    def flat(self, variant: Variant, attributes: Mapping[str, Attribute]) -> Flat | None:
        count = len(attribute_numbers(attributes))
        return variant.derived("flat", lambda: self._flattened(variant, count))

    def _flattened(self, variant: Variant, count: int) -> Flat | None:
        if variant.strides:
            return None
        first = len(variant.slots) - count
        sizes, slots = variant.slots[:first], variant.slots[first:]
        parameters = tuple(self._number(k, slot) for k, slot in enumerate(slots))
        numbers: dict[Expr, Expr] = {
            slot: own
            for slot, own in zip(slots, parameters)
            if isinstance(slot, Param) and slot not in sizes
        }
        if (program := self._flattener.flatten(variant.program, numbers)) is None:
            return None
        if (program, parameters) not in self._flat:
            job = Job(program, (self._flattener.length, *parameters))
            # Late, as it imports the scheduler, which a process with a warm cache never needs.
            from einsmith.backends.cpu import in_place

            self._flat[program, parameters] = Flat(program, *in_place.build(job))
        return self._flat[program, parameters]

    def _number(self, position: int, slot: Expr) -> Param:
        """The parameter that stands for a number of the attributes in all flat programs."""
        name, hint = (slot.name, slot.hint) if isinstance(slot, Param) else ("unread", 0)
        bounds = slot.bounds if isinstance(slot, Param) and slot.dtype is I64 else None
        parameter = Param(name, slot.dtype, hint, bounds)
        return self._numbers.setdefault((position, slot.dtype, bounds), parameter)


def work(plan: Plan, shapes: Sequence[tuple[int, ...]]) -> int:
    """An estimate of an item's time, as a count of elements. `shapes` are its arguments'."""
    flops = plan.variant.derived("flops", lambda: contraction_flops(plan.variant.program))
    arithmetic = int(rewrite.evaluate(flops, plan.values)) // _FLOPS_PER_ELEMENT
    return sum(map(math.prod, shapes)) + max(arithmetic, 0)
