"""Helpers for testing what works on nests and loops: a nest goes in, and loop IR is compared."""

import inspect
from dataclasses import replace

import ir_support

from einsmith.frontend.ir import program as ir
from einsmith.frontend.ir.nodes import FALSE, ONE, TRUE, ZERO, Var
from einsmith.lowering.loop_ir.loops import For, Kernel, Module
from einsmith.lowering.loop_ir.printer import format_module
from einsmith.lowering.mask_analysis import StoredMasks
from einsmith.lowering.nests import storage
from einsmith.lowering.nests.from_stage import Sink, nest_of
from einsmith.lowering.nests.nest import Nest


def nests(signature, body, tile=lambda part: {}):
    """A nest for each statement of an op, over row-major buffers. `tile` may narrow its axes."""
    program = ir_support.program(signature, body)
    stages = [stage for stage in ir.stages(program.body) if not isinstance(stage, ir.Assert)]
    tensors = [*program.inputs, *(stage.tensor for stage in stages)]
    views, masks = {t: storage.argument(t, None) for t in tensors}, StoredMasks(program)
    return [
        nest_of(stage, part, tile(part), views, Sink(views[stage.tensor], TRUE), masks)
        for stage in stages
        for part in ir.parts(stage)
    ]


def nest(signature, body, tile=lambda part: {}):
    (only,) = nests(signature, body, tile)
    return only


def plain_loops(nest):
    """A nest as scalar loops, in which a reduction is a store that combines, such as `add=`.

    Its axes must not be ragged.
    """
    body = tuple(
        replace(r.store, guard=r.store.guard & r.guard, overwrite=FALSE) if r.reducer else r.store
        for r in nest.results
    )
    for axis in reversed((*nest.kept, *nest.reduced)):
        body = (For(axis, body),)
    return list(body)


def module(body, arguments=()):
    return Module(
        (), tuple(arguments), (Kernel(Var("task", ONE), tuple(body), ()),), {}, ZERO, ZERO
    )


def text(items):
    """Statements and nests, as printed loop IR."""
    body = [s for item in items for s in (plain_loops(item) if isinstance(item, Nest) else [item])]
    lines = format_module(module(body)).splitlines()
    return "\n".join(line[2:] for line in lines if line.startswith("  "))


def assert_loops(items, expected):
    assert text(items) == inspect.cleandoc(expected)
