"""`op.find_nan`.

The op first runs as it always does, so a clean op costs one forward and one backward pass. Only if
a result is not finite is it elaborated again with marks, recorded, and searched.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from einsmith._debug import blame, faults
from einsmith._debug.errors import NumericError
from einsmith._debug.names import is_generated
from einsmith._debug.recording import Recording
from einsmith._dispatch.dispatcher import Dispatcher
from einsmith._dispatch.pull import Pull
from einsmith._dispatch.variants import Variants
from einsmith.backends.cuda.arrays import AnyArray
from einsmith.backends.state import STATE
from einsmith.dsl.diagnostics import Error
from einsmith.frontend.autodiff.reverse import reverse
from einsmith.frontend.elaborate.tracing import traced
from einsmith.frontend.ir import program as ir
from einsmith.frontend.ir import rewrite
from einsmith.frontend.ir.job import Job
from einsmith.frontend.ir.marks import Marked, marked
from einsmith.frontend.ir.nodes import Expr, Var, age
from einsmith.frontend.ir.semantics import Array
from einsmith.frontend.transforms.materialize import materialize


def find_nan(
    dispatcher: Dispatcher,
    inputs: tuple[Any, ...],
    keywords: dict[str, Any],
    wrt: str | Sequence[str] | None,
    cotangents: Mapping[str, Any] | None = None,
) -> None:
    """`cotangents` are by the name of the output, and one that is left out is ones."""
    plan, arrays = dispatcher.plan(inputs, keywords)
    names = plan.wrt(wrt)
    if not any(dtype.is_float for dtype in plan.output_types):
        names = ()
    kernel = plan.forward(names) if names else plan.call
    saved = kernel.allocate()
    kernel.launch((*arrays, *saved))
    if spoilt := _not_finite((f"the output `{n}`" for n in plan.output_names), saved):
        raise _search(dispatcher, inputs, keywords, spoilt)
    if names:
        given = {name: (cotangents or {}).get(name, 1) for name in plan.output_names}
        gradients = Pull(plan, names, arrays, saved)(*given.values())
        if spoilt := _not_finite((f"the gradient of `{n}`" for n in names), gradients.values()):
            seeds = [
                np.asarray(plan.seed(name, 0 if seed is None else seed, y.shape, dtype))
                for (name, seed), y, dtype in zip(given.items(), saved, plan.output_types)
                if dtype.is_float
            ]
            raise _search(dispatcher, inputs, keywords, spoilt, names, seeds)


def _not_finite(words: Iterable[str], arrays: Iterable[AnyArray]) -> dict[int, str]:
    """By its position, the words for each array that has a NaN or an infinity."""
    pairs = enumerate(zip(words, map(np.asarray, arrays)))
    return {n: own for n, (own, array) in pairs if not np.isfinite(array).all()}


def _search(
    dispatcher: Dispatcher,
    inputs: tuple[Any, ...],
    keywords: dict[str, Any],
    spoilt: Mapping[int, str],
    wrt: Sequence[str] = (),
    seeds: Sequence[Array] = (),
) -> Error:
    """`spoilt` has outputs, or with `wrt` gradients. Whatever the op's device, this is the host."""
    named, attributes = dispatcher.binder.bind(inputs, keywords)
    arrays = {name: np.asarray(array) for name, array in named.items()}
    span = dispatcher.definition.source.span
    with STATE.compiling(span):
        with traced(marks=True):
            variant, values = Variants(dispatcher.definition).find(arrays, attributes)
        program = _with_outer_indices(variant.program)
        results = program.outputs
        if wrt:
            program = reverse(program, [variant.tensors[name] for name in wrt], span)
            results = program.outputs[len(results) :]
        followed = {results[n]: words for n, words in spoilt.items()}
        program = ir.Program(program.inputs, (), tuple(followed)).with_body(program.body)
        program = program.with_body(materialize(program.body))
        job = Job(program, variant.parameters, variant.strides)
        backend = "reference" if dispatcher.backend == "reference" else "cpu"
        recording = Recording(job, values, [*arrays.values(), *seeds], backend, span)
        if fault := blame.first_fault(program, recording, followed):
            return faults.error(fault, recording)
    message = f"{next(iter(spoilt.values()))} is not finite, but no one expression makes it so"
    note = "it is finite when the CPU computes each statement by itself, so the cause is the order "
    return NumericError(
        message, span, note=note + "or the precision of a fused kernel's arithmetic"
    )


def _with_outer_indices(program: ir.Program) -> ir.Program:
    """Adds to the marks the indices that `vmap` and the calls on slices have put around them."""

    def rule(e: Expr) -> Expr | None:
        if not isinstance(e, Marked) or e.is_derivative:
            return None
        unnamed = e.free.difference(*(index.free for index in e.indices))
        outer = sorted((axis for axis in unnamed if not is_generated(axis, e.span)), key=age)
        names = (*(axis.name for axis in outer), *e.names)
        return marked((e.value, *outer, *e.indices), e.span, names)

    def change(stage: ir.Stage, _: tuple[Var, ...]) -> list[ir.Statement]:
        return [stage.map(lambda e: rewrite.transform(e, rule))]

    rules = tuple(replace(own, body=ir.expand(own.body, change)) for own in program.rules)
    return replace(program, body=ir.expand(program.body, change), rules=rules)
