"""Writes maps and reductions as `linalg.generic`.

    y[i] = 1 + sum[k](a[i, k] * b[k])   ->   t = generic ["parallel", "reduction"] ins(a, b)
                                             y = generic ["parallel"] ins(t)

A reduction that data limits or ends has no rectangle to iterate over, so it stays in the body of
its reader, as `scf` loops.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from einsmith.backends.mlir import dispatch
from einsmith.backends.mlir.operands import Operand, indexing_map, operand
from einsmith.backends.mlir.scalars import Emitted, Scalars, opaque
from einsmith.backends.mlir.tensors import Tensors
from einsmith.backends.mlir.writer import Value, declared, typed, types
from einsmith.frontend.ir import algebra, build, reducers, rewrite
from einsmith.frontend.ir.dtypes import BOOL, F32, F64, U32
from einsmith.frontend.ir.nodes import Expr, Read, Reduce, State, Tensor, Var, any_ragged, const

_MAX_TERMS = 4096
"""IREE would add a longer sum term by term in `f32`, and lose too many digits."""
_BLOCK_TERMS = 1024

Body = Callable[[Scalars, list[Value]], Sequence[Value]]
"""Takes the elements that the results hold so far, and gives their new ones."""


def define(at: Tensors, axes: Sequence[Var], value: Expr, name: str = "") -> Value:
    """The tensor that has `value` at each point of `axes`."""
    value = with_reductions_done(at, axes, value, name)
    shape = tuple(axis.extent for axis in axes)
    match value:
        case Read(tensor, args) if tensor.shape == shape and args == tuple(a.value for a in axes):
            return at.tensor(tensor)
        case Read() if at.target.is_vulkan:
            # IREE would reduce a copy to a load and a store, for which it has no shader.
            value = opaque(value)

    def body(scalars: Scalars, _: list[Value]) -> list[Value]:
        return [scalars.stored(value)]

    return generic(at, axes, (), [value], [at.empty(shape, value.dtype)], body, name)[0]


def with_reductions_done(at: Tensors, axes: Sequence[Var], value: Expr, name: str) -> Expr:
    """`value` in terms of new tensors, which hold its reductions at each point of `axes`."""
    found = rewrite.walk(value, enter=lambda e: e.reduces and not isinstance(e, Reduce))
    results = {e: _reduced(at, axes, e, name) for e in found if isinstance(e, Reduce)}
    return rewrite.replace(value, {e: new for e, new in results.items() if new is not e})


def _element(at: Tensors, axes: Sequence[Var], result: Value, like: Expr) -> Expr:
    tensor = Tensor("", like.dtype, tuple(axis.extent for axis in axes))
    at.values[tensor] = result
    return build.read(tensor, axes)


def _reduced(at: Tensors, around: Sequence[Var], e: Reduce, name: str) -> Expr:
    """What stands for `e` once it has been computed, or `e` if it must stay in its reader."""
    reducer, target = e.reducer, at.target
    if any_ragged(e.axes) or reducer.stops_early:
        return e
    if any(axis in around or axis in at.bound for axis in e.axes):
        return with_reductions_done(at, around, rewrite.rebind(e, {}), name)
    if e.dtype is BOOL:
        extreme = reducers.MAX if reducer.operator in ("or", "maximum") else reducers.MIN
        words = build.reduce(extreme, e.axes, build.cast(e.body, U32), e.guard)
        return with_reductions_done(at, around, words, name).differs(0)
    is_long = math.prod(axis.extent.bounds[1] for axis in e.axes) > _MAX_TERMS
    if target.is_iree and is_long and not reducer.positional:
        if target.is_vulkan:
            return _in_blocks(at, around, e, name)
        if reducer is reducers.SUM and e.dtype is F32:
            wide = build.reduce(reducer, e.axes, build.cast(e.body, F64), e.guard)
            return build.cast(with_reductions_done(at, around, wide, name), F32)

    axes = [axis for axis in around if axis in e.free]
    term = reducer.lift(e.body, algebra.ravel(e.axes, [axis.extent for axis in e.axes]))
    identity = reducer.identity([part.dtype for part in term])
    term = tuple(build.select(e.guard, *pair) for pair in zip(term, identity))
    if target.is_iree and _unspanned(e.axes, _operands(at, [*axes, *e.axes], term)):
        # It would allocate the empty tensors that upstream takes such extents from.
        return e

    def body(scalars: Scalars, elements: list[Value]) -> list[Value]:
        state: State = tuple(
            Emitted(scalars.loaded(v, part.dtype), part.dtype) for v, part in zip(elements, term)
        )
        return [scalars.stored(part) for part in reducer.combine(state, term)]

    starts = [at.filled([axis.extent for axis in axes], part) for part in identity]
    results = generic(at, axes, e.axes, term, starts, body, name)
    return reducer.finish(tuple(_element(at, axes, *pair) for pair in zip(results, term)))


def _in_blocks(at: Tensors, around: Sequence[Var], e: Reduce, name: str) -> Expr:
    """Blocks keep a long sum accurate without `f64`, and give a GPU more threads."""
    extents = [axis.extent for axis in e.axes]
    count = math.prod(extents, start=const(1))
    block = Var("block", build.maximum(algebra.ceildiv(count, _BLOCK_TERMS), 2))
    term = Var("term", const(_BLOCK_TERMS))
    position = block * _BLOCK_TERMS + term
    place = dict(zip(e.axes, algebra.unravel(build.clamp(position, count), extents)))
    body, guard = (rewrite.substitute(part, place) for part in (e.body, e.guard))
    axes = [*(axis for axis in around if axis in e.free), block]
    inner = build.reduce(e.reducer, [term], body, guard & (position < count))
    partial = with_reductions_done(at, axes, inner, name)
    if partial.reduces:
        partial = _element(at, axes, define(at, axes, partial, name), partial)
    return with_reductions_done(at, around, build.reduce(e.reducer, [block], partial), name)


def _operands(at: Tensors, axes: Sequence[Var], roots: Sequence[Expr]) -> dict[Read, Operand]:
    fixed = [index for index in at.bound if index not in axes]
    hidden = {a for e in rewrite.walk(*roots) if isinstance(e, Reduce) for a in e.axes}
    reads = (read for read in rewrite.reads(*roots) if read.free.isdisjoint(hidden))
    return {read: found for read in reads if (found := operand(read, axes, fixed, at.target))}


def _unspanned(axes: Sequence[Var], operands: dict[Read, Operand]) -> list[Var]:
    return [axis for axis in axes if not any(axis in o.spanned for o in operands.values())]


def generic(
    at: Tensors,
    kept: Sequence[Var],
    reduced: Sequence[Var],
    roots: Sequence[Expr],
    starts: Sequence[Value],
    body: Body,
    name: str = "",
) -> list[Value]:
    """One operation, whose `body` evaluates nothing but `roots`. Its results span `kept`."""
    writer, axes = at.writer, [*kept, *reduced]
    for read in rewrite.reads(*roots):
        at.tensor(read.tensor)
    operands = _operands(at, axes, roots)
    unspanned = _unspanned(reduced, operands)
    inputs = [at.slice(read.tensor, found.windows) for read, found in operands.items()]
    inputs += [at.empty([axis.extent], BOOL) for axis in unspanned]
    results = [found.results for found in operands.values()] + [[{a: 1}] for a in unspanned]
    results += [[{axis: 1} for axis in kept]] * len(starts)
    elements = [writer.fresh(v.type[:-1].split("<")[1].split("x")[-1]) for v in (*inputs, *starts)]

    def inside() -> Sequence[Value]:
        scalars = Scalars(at)
        for read, element in zip(operands, elements):
            scalars.known[read] = scalars.loaded(element, read.dtype)
        used = set(rewrite.walk(*roots, enter=lambda e: e not in operands))
        for n, axis in enumerate(axes):
            if axis in used:
                index = writer.value(f"linalg.index {n} : index", "index")
                scalars.known[axis] = writer.integer(index)
        return body(scalars, elements[len(inputs) :])

    maps = ", ".join(indexing_map(axes, each) for each in results)
    iterators = ", ".join(['"parallel"'] * len(kept) + ['"reduction"'] * len(reduced))
    head = f"linalg.generic {{indexing_maps = [{maps}], iterator_types = [{iterators}]}}"
    head += f" ins({typed(inputs)})" * bool(inputs) + f" outs({typed(starts)})"
    region = writer.region("linalg.yield", inside, f"^bb0({declared(elements)}):")
    text, result_types = f"{head} {region} -> ({types(starts)})", [v.type for v in starts]
    if at.target.is_iree:
        return dispatch.alone(at, text, result_types, [axis.extent for axis in kept])
    return writer.operation(text, result_types, name)
