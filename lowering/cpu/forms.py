"""Gives each reduction nest of a kernel its form: the one in the schedule, or else the cheapest.

A nest exists only while loops are built, so a schedule knows it by its position in the kernel, and
its axes by their names. A given form is legal if the cost model offers one with the same axes,
width and packing. The size of its register tile and its unrolling are free, within limits.

A contraction of narrow numbers is offered twice: as it is, and with its terms in words.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

from einsmith.dsl.diagnostics import count
from einsmith.frontend.ir.nodes import Var
from einsmith.lowering import cost
from einsmith.lowering.cpu import inner_loop, matrix_tiles, outer_loop, words
from einsmith.lowering.cpu.core import Core, max_vector_width
from einsmith.lowering.cpu.inner_loop import InnerLoopVectorized
from einsmith.lowering.cpu.matrix_tiles import MatrixTiled
from einsmith.lowering.cpu.outer_loop import OuterLoopVectorized
from einsmith.lowering.loop_ir.loops import Block
from einsmith.lowering.nests.nest import Nest
from einsmith.lowering.schedule.binding import misfit
from einsmith.lowering.schedule.choices import (
    GroupSchedule,
    InnerLoop,
    MatrixTiles,
    NestForm,
    NestSchedule,
    OuterLoop,
    distinct_names,
)
from einsmith.lowering.schedule.printer import format_nest_form
from einsmith.lowering.target import DotProducts

_Option = InnerLoopVectorized | OuterLoopVectorized | MatrixTiled

_MAX_ROWS, _MAX_VECTORS, _MAX_UNROLL_FACTOR = 16, 8, 8
_CHOOSE_AGAIN = "with `nests=None` the group's nests are chosen again"


class _Offer(NamedTuple):
    option: _Option
    nest: Nest
    """What the option runs."""


class NestForms:
    def __init__(self, plan: GroupSchedule) -> None:
        self._plan = plan
        self._taken: list[NestSchedule] = []

    def loops(self, nest: Nest, core: Core) -> Block:
        """The kernel's next reduction nest, in its form."""
        offers = dict(_offers(nest, core))
        results = tuple(result.store.buffer.name for result in nest.results)

        def cycles(form: NestForm) -> float:
            return offers[form].option.cycles * cost.points(offers[form].nest.reduced)

        if self._plan.nests is None:
            form = min(offers, key=cycles)
            chosen = offers[form]
        else:
            form, chosen = self._replayed(results, offers)
        self._taken.append(NestSchedule(results, form, tuple(offers)))
        return chosen.option.loops(chosen.nest, core)

    def taken(self) -> tuple[NestSchedule, ...]:
        """To be called once the kernel is built."""
        if (given := self._plan.nests) is not None and len(given) > len(self._taken):
            reason = f"it has {count(len(given), 'nest')}, and the kernel {len(self._taken)}"
            raise misfit(self._plan, reason, _CHOOSE_AGAIN)
        return tuple(self._taken)

    def _replayed(
        self, results: tuple[str, ...], offers: Mapping[NestForm, _Offer]
    ) -> tuple[NestForm, _Offer]:
        given, position = self._plan.nests or (), len(self._taken)
        name = f"`{', '.join(results)}`"
        if position == len(given) or given[position].results != results:
            raise misfit(self._plan, f"nest {position} must be that of {name}", _CHOOSE_AGAIN)
        form = given[position].form
        for offered, (option, nest) in offers.items():
            if offered == form:
                return form, offers[form]
            if isinstance(option, OuterLoopVectorized) and isinstance(form, OuterLoop):
                if _untiled(offered) == _untiled(form):
                    self._check_register_tile(form, name)
                    tile = replace(option, rows=form.rows, vectors=form.vectors)
                    return form, _Offer(replace(tile, unroll_factor=form.unroll_factor), nest)
        examples = {_untiled(offered): format_nest_form(offered) for offered in offers}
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


def _offers(nest: Nest, core: Core) -> Iterator[tuple[NestForm, _Offer]]:
    axes = (*nest.kept, *nest.reduced)
    names = dict(zip(axes, distinct_names(axis.name for axis in axes)))
    for option in _vector_options(nest, core):
        yield _described(option, names), _Offer(option, nest)
    if grouped := words.in_words(nest, core.target.dot_products):
        name = names[grouped.word_axis] = names[grouped.axis]
        options = []
        if grouped.instructions & ~DotProducts.AMX:
            options += _vector_options(grouped.nest, core)
        if grouped.instructions & DotProducts.AMX:
            options += matrix_tiles.options(grouped.nest)
        for option in options:
            yield replace(_described(option, names), words=name), _Offer(option, grouped.nest)


def _vector_options(nest: Nest, core: Core) -> list[_Option]:
    width = max_vector_width(nest, core.target)
    inner = inner_loop.options(nest, width, core.target.registers)
    return [*inner, *outer_loop.options(nest, width, core)]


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
    if isinstance(option, MatrixTiled):
        return MatrixTiles(names[option.column])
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
