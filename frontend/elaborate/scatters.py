"""Assignments with `+=`, `max=` and `min=`, whose subscripts may be any expressions.

    y[k[i]] max= x[i]   ->   assert 0 <= k[i] < 4 for i < 8
                             let y: f32[4]
                             y[clamp(k[i], 4)] max= x[i] for i < 8

The IR writes each tensor in one statement. All the scatters into a tensor therefore become the
updates of one `Scatter`, which stands where the last of them does. Nothing may read it in between.
"""

from __future__ import annotations

from dataclasses import replace

from einsmith.dsl import syntax as s
from einsmith.dsl.diagnostics import CompileError
from einsmith.frontend.elaborate import arithmetic, checks, expressions, reads
from einsmith.frontend.elaborate.checks import Checks
from einsmith.frontend.elaborate.frame import Frame
from einsmith.frontend.elaborate.inference import Use, uses_in
from einsmith.frontend.elaborate.ranges import checks_over
from einsmith.frontend.elaborate.scope import Scope
from einsmith.frontend.elaborate.values import check_holds, truth, weak
from einsmith.frontend.ir import build, reducers
from einsmith.frontend.ir import program as ir
from einsmith.frontend.ir.dtypes import BOOL, DType
from einsmith.frontend.ir.nodes import TRUE, Expr, Tensor, const
from einsmith.frontend.sema import indices


def scatter(frame: Frame, statement: s.Scatter) -> None:
    target, scope = statement.target.base, frame.scope
    assert isinstance(target, s.Name)
    name, declared = target.text, frame.declared.get(target.text)
    if declared is None:
        raise CompileError(f"`{name}` needs a declared type before a scatter", target.span)
    kind = "max" if declared.dtype is BOOL and statement.kind == "sum" else statement.kind
    reducer = reducers.BY_NAME[kind]
    # A 16-bit float accumulates in `f32`, and is rounded where it is read.
    dtype = declared.dtype.computed if declared.dtype.is_float else declared.dtype
    use = Use(name, declared, statement.target.subscripts, statement.target.span)
    update, left, needed = _update(statement, use, dtype, scope)
    earlier = frame.scatters.get(name)
    if name in scope.read and name not in scope.recurrent:
        raise CompileError(f"this adds to `{name}` after it has been read", target.span)
    if earlier is None:
        frame.mark_assigned(target)
        tensor = Tensor(name, dtype, declared.shape)
        value = replace(declared, tensor=tensor, rounds=dtype is not declared.dtype)
        earlier = ir.Scatter(frame.assign(name, value, left).tensor, reducer, (), target.span)
    elif earlier.reducer is reducer and _can_move_to_end(earlier, frame.body):
        frame.body.remove(earlier)
    else:
        note = "the scatters into a tensor are of one kind, in one scan or none, before any read"
        raise CompileError(f"`{name}` is assigned twice", target.span, note=note)
    frame.scatters[name] = replace(earlier, updates=(*earlier.updates, update))
    steps = [step.index for step in scope.steps]
    frame.body += [*frame.assertions.before(earlier.tensor, needed, steps), frame.scatters[name]]


def _can_move_to_end(scatter: ir.Scatter, body: list[ir.Statement]) -> bool:
    if scatter not in body:
        return False
    later = body[body.index(scatter) + 1 :]
    return not any(scatter.tensor in ir.sources(statement) for statement in later)


def _update(
    statement: s.Scatter, target: Use, dtype: DType, scope: Scope
) -> tuple[ir.Update, list[Expr | None], Checks]:
    """The update, the index of a scan for each axis that one runs along, and the checks."""
    parts = [*target.subscripts, statement.value, *([statement.guard] if statement.guard else [])]
    parts += [limit for binder in statement.binders for limit in binder.children()]
    named = {*scope.names, *scope.recurrent, *(binder.name for binder in statement.binders)}
    binders = [*indices.implicit_binders(parts, named), *statement.binders]
    bound = expressions.bind(binders, [target, *uses_in(parts, scope)], scope)
    guard = expressions.scalar(statement.guard, bound.scope) if statement.guard else weak(TRUE)
    inner = bound.scope.assuming([truth(guard)])
    at = reads.checked(target, expressions.subscripts(target.subscripts, inner), inner)
    element = expressions.scalar(statement.value, inner)
    check_holds(target.tensor.dtype, element, f"`{target.name}`", target.span)
    if statement.kind != "sum":
        arithmetic.refuse_order(f"{statement.kind}=", statement.span, weak(const(0, dtype)))
    value = element.to(target.tensor.dtype) if dtype.is_float else element.stored(dtype)
    axes = (*(step.index for step in scope.steps), *(index.axis for index in bound.all))
    left: list[Expr | None] = [
        scope.step_indices.get(item.text) if isinstance(item, s.Name) else None
        for _, item in expressions.spread(target.subscripts, inner)
    ]
    needed = checks.union(*(index.checks for index in at), element.checks_as(dtype))
    needed = checks.union(guard.checks, checks.under(truth(guard), needed))
    condition = build.all_of([*(index.guard for index in bound.all), truth(guard)])
    update = ir.Update(axes, tuple(index.expr for index in at), value, condition)
    return update, left, checks_over(bound.all, needed)
