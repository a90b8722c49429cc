"""Gives each reduction nest of a kernel its form: the one in the schedule, or else the cheapest.

A nest exists only while loops are built, so a schedule knows it by its position in the kernel, and
its axes by their names. A given form is legal if the cost model offers one with the same axes,
width and packing. The size of its register tile and its unrolling are free, within limits.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from einsmith.dsl.diagnostics import count
from einsmith.frontend.ir.nodes import Var
from einsmith.lowering.cpu import inner_loop, outer_loop
from einsmith.lowering.cpu.core import Core, max_vector_width
from einsmith.lowering.cpu.inner_loop import InnerLoopVectorized
from einsmith.lowering.cpu.outer_loop import OuterLoopVectorized
from einsmith.lowering.nests.nest import Nest
from einsmith.lowering.schedule.binding import misfit
from einsmith.lowering.schedule.choices import (
    GroupSchedule,
    InnerLoop,
    NestForm,
    NestSchedule,
    OuterLoop,
    distinct_names,
)
from einsmith.lowering.schedule.printer import format_nest_form

_Option = InnerLoopVectorized | OuterLoopVectorized

_MAX_ROWS, _MAX_VECTORS, _MAX_UNROLL_FACTOR = 16, 8, 8
_CHOOSE_AGAIN = "with `nests=None` the group's nests are chosen again"


class NestForms:
    def __init__(self, plan: GroupSchedule) -> None:
        self._plan = plan
        self._taken: list[NestSchedule] = []

    def take(self, nest: Nest, core: Core) -> _Option:
        """The form of the kernel's next reduction nest."""
        width = max_vector_width(nest, core.target)
        offered: list[_Option] = [
            *inner_loop.options(nest, width),
            *outer_loop.options(nest, width, core),
        ]
        axes = (*nest.kept, *nest.reduced)
        names = dict(zip(axes, distinct_names(axis.name for axis in axes)))
        options = {_described(option, names): option for option in offered}
        results = tuple(result.store.buffer.name for result in nest.results)
        if self._plan.nests is None:
            chosen = min(offered, key=lambda option: option.cycles)
        else:
            chosen = self._replayed(results, options)
        self._taken.append(NestSchedule(results, _described(chosen, names), tuple(options)))
        return chosen

    def taken(self) -> tuple[NestSchedule, ...]:
        """To be called once the kernel is built."""
        if (given := self._plan.nests) is not None and len(given) > len(self._taken):
            reason = f"it has {count(len(given), 'nest')}, and the kernel {len(self._taken)}"
            raise misfit(self._plan, reason, _CHOOSE_AGAIN)
        return tuple(self._taken)

    def _replayed(self, results: tuple[str, ...], options: Mapping[NestForm, _Option]) -> _Option:
        given, position = self._plan.nests or (), len(self._taken)
        name = f"`{', '.join(results)}`"
        if position == len(given) or given[position].results != results:
            raise misfit(self._plan, f"nest {position} must be that of {name}", _CHOOSE_AGAIN)
        form = given[position].form
        for offered, option in options.items():
            if offered == form:
                return option
            if isinstance(option, OuterLoopVectorized) and isinstance(form, OuterLoop):
                if _untiled(offered) == _untiled(form):
                    self._check_register_tile(form, name)
                    tile = replace(option, rows=form.rows, vectors=form.vectors)
                    return replace(tile, unroll_factor=form.unroll_factor)
        examples = {_untiled(offered): format_nest_form(offered) for offered in options}
        note = f"{_CHOOSE_AGAIN}. This one can be: {'; '.join(examples.values())}"
        raise misfit(self._plan, f"the nest of {name} cannot be {form}", note)

    def _check_register_tile(self, form: OuterLoop, name: str) -> None:
        for field, value, limit in (
            ("rows", form.rows, _MAX_ROWS if form.row else 1),
            ("vectors", form.vectors, _MAX_VECTORS if form.column else 1),
            ("unroll_factor", form.unroll_factor, _MAX_UNROLL_FACTOR if form.packs else 1),
        ):
            if type(value) is not int or not 1 <= value <= limit:
                reason = f"`{field}` in the nest of {name} must be from 1 to {limit}, not {value!r}"
                raise misfit(self._plan, reason)


def _untiled(form: NestForm) -> NestForm:
    """The part of a form that decides whether it is legal."""
    if isinstance(form, OuterLoop):
        return replace(form, rows=1, vectors=1, unroll_factor=1)
    return form


def _described(option: _Option, names: Mapping[Var, str]) -> NestForm:
    def name(axis: Var | None) -> str | None:
        return None if axis is None else names[axis]

    if isinstance(option, InnerLoopVectorized):
        return InnerLoop(names[option.axis], option.width)
    return OuterLoop(
        column=name(option.column),
        row=name(option.row),
        width=option.width,
        vectors=option.vectors,
        rows=option.rows,
        packs=option.packs,
        fused_with=name(option.fused_with),
        unroll_factor=option.unroll_factor,
    )
