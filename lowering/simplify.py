"""The rewrites of the tensor IR that come before any loop is chosen."""

from __future__ import annotations

from collections.abc import Callable, Collection

from einsmith.frontend.ir import program as ir
from einsmith.frontend.ir import rewrite
from einsmith.frontend.ir.job import Job
from einsmith.frontend.ir.nodes import Apply, Expr, Tensor
from einsmith.frontend.transforms.materialize import is_reduction, materialize
from einsmith.lowering import cost
from einsmith.lowering.passes.assertions import simplify_assertions
from einsmith.lowering.passes.factor import factor_sums
from einsmith.lowering.passes.inline import inline_cheap_stages
from einsmith.lowering.passes.masks import skip_masked
from einsmith.lowering.passes.outputs import write_outputs_in_place
from einsmith.lowering.passes.phases import split_phases
from einsmith.lowering.passes.unroll import unroll_short_reductions

Pass = Callable[[ir.Program], ir.Program]


def _drop_stop_gradients(program: ir.Program) -> ir.Program:
    def rule(e: Expr) -> Expr | None:
        return e.args[0] if isinstance(e, Apply) and e.op == "stop_gradient" else None

    program = program.with_body(program.body)
    return program.with_body(s.map(lambda e: rewrite.transform(e, rule)) for s in program.body)


def _separate_reductions(program: ir.Program) -> ir.Program:
    return program.with_body(materialize(program.body))


def _separate_expensive(program: ir.Program) -> ir.Program:
    """Inlining then puts back those that are neither repeated nor invariant."""

    def wanted(e: Expr) -> bool:
        return is_reduction(e) or (cost.is_expensive(e) and (bool(e.free) or e.reads_memory))

    return program.with_body(materialize(program.body, wanted))


NORMALIZE: tuple[Pass, ...] = (
    _drop_stop_gradients,
    simplify_assertions,
    _separate_reductions,
    inline_cheap_stages,
    factor_sums,
    _separate_expensive,
    inline_cheap_stages,
)
"""After these each reduction is a stage of its own, and nothing dear is computed twice."""

SIMPLIFY: tuple[Pass, ...] = (
    *NORMALIZE,
    skip_masked,
    unroll_short_reductions,
    split_phases,
    inline_cheap_stages,
    simplify_assertions,
)


def run(
    passes: tuple[Pass, ...], program: ir.Program, added: Collection[Tensor] = ()
) -> ir.Program:
    for rewrite_program in passes:
        program = rewrite_program(program)
    return write_outputs_in_place(program, added)


def simplified(job: Job) -> ir.Program:
    return run(SIMPLIFY, job.program, job.adds)
