"""Calls on slices, which are made once for each value of the left side's indices.

    y[b, :] = softmax(x[b, :])   ->   peak[b] = max[k](x[b, k])
                                      ...
                                      y[b, k] = e[b, k] / sum[j](e[b, j])

The callee is inlined as for a single call, with `slices` as its arguments, into a body of its own.
The indices are free there, until `lifting` makes them axes. Each target is then defined as a copy
of its result, so that declarations, scans and checks treat it like any other definition.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from einsmith.dsl import syntax as s
from einsmith.dsl.diagnostics import ShapeError, count
from einsmith.frontend.elaborate import arithmetic, checks, definitions, expressions
from einsmith.frontend.elaborate.frame import Frame
from einsmith.frontend.elaborate.slices import UnknownShapeError
from einsmith.frontend.elaborate.values import Scalar, TensorValue, Value
from einsmith.frontend.ir import program as ir
from einsmith.frontend.ir.dtypes import BOOL
from einsmith.frontend.ir.nodes import Var
from einsmith.frontend.transforms.lifting import Lifting

Inline = Callable[[Frame, s.Node], Sequence[Value]]


def call(frame: Frame, statement: s.SlicedCall, inline: Inline) -> None:
    for target in statement.targets:
        frame.mark_assigned(target.name)
    bound = definitions.bind_left_side(frame, statement.targets, statement.binders, statement.call)
    inner = Frame(bound.scope, [], [], frame.assertions, declared=frame.declared)
    try:
        values = inline(inner, statement.call)
    except (ShapeError, UnknownShapeError) as error:
        if not frame.scope.steps:
            raise
        frame.postponed.append(error)
        for target in statement.targets:
            frame.scope.recurrent[target.name.text].defined = True
        return
    results = [value for value in values if isinstance(value, TensorValue)]
    # In the first target's order, so that its copy does not transpose and can be elided.
    binders = statement.targets[0].binders
    indices = [index for binder in binders for index in definitions.indices_of(binder, bound)]
    returned = {result.tensor for result in results}
    views = [view for view in inner.views if view.tensor not in returned]
    lifting = Lifting(indices, [step.index for step in frame.scope.steps], views)
    _append(frame, inner, lifting)
    for target, result in zip(statement.targets, results, strict=True):
        groups, own = _layout(frame, target, result, bound)
        element = _lifted(result, lifting, indices).read(tuple(i.value for i in (*indices, *own)))
        element = _as_state(frame, target.name, element)
        packs = tuple(_packs(target, groups, result))
        definitions.define_element(frame, target, groups, packs, bound, element)


def _append(frame: Frame, inner: Frame, lifting: Lifting) -> None:
    """Move what the call has added to `inner` into `frame`."""
    states = (tensor.value for tensor in frame.scope.recurrent.values())
    in_scan = frame.stepped.union(value.tensor for value in states if value)
    before, in_place, rules = lifting.lift(inner.body, inner.rules, in_scan)
    for body in (inner.body, *(rule.body for rule in inner.rules)):
        frame.assertions.follow(body, lifting.tensor)
    frame.hoisted += before
    frame.body += in_place
    frame.rules += rules
    if frame.scope.steps:
        frame.stepped.update(stage.tensor for stage in ir.stages(in_place))


def _layout(
    frame: Frame, target: s.Target, result: TensorValue, bound: expressions.Bound
) -> tuple[list[list[Var]], list[Var]]:
    """The indices that each subscript of `target` stands for, and those along `result`."""
    slices = [item for item in target.subscripts if isinstance(item, s.Slice)]
    least = sum(not item.remaining for item in slices)
    spare = len(result.shape) - least
    if spare < 0 or (spare and least == len(slices)):
        room = "at least " * (least < len(slices)) + count(least, "axis", "axes")
        message = f"the call gives {result.describe(frame.scope.sizes)}, but this slice has {room}"
        note = "write `:` for each axis of the result, or `...` for all of them"
        raise ShapeError(message, target.span, note=note)
    bound.scope.inside(len(result.shape), target.span)
    own = [Var(f"i{n}", extent) for n, extent in enumerate(result.shape)]
    unused = iter(own)
    groups = [
        definitions.indices_of(item, bound)
        if isinstance(item, s.Binder)
        else [next(unused) for _ in range(spare if item.remaining else 1)]
        for item in target.subscripts
    ]
    return groups, own


def _packs(target: s.Target, groups: Sequence[Sequence[Var]], result: TensorValue) -> Iterator[int]:
    """The lengths of the target's packs. `...` is one, unless the result has several."""
    for item, group in zip(target.subscripts, groups):
        if isinstance(item, s.Slice) and item.remaining:
            divides = len(result.packs) > 1 and len(group) == len(result.shape)
            yield from result.packs if divides else [len(group)]
        elif isinstance(item, s.Binder) and item.pack:
            yield len(group)


def _lifted(result: TensorValue, lifting: Lifting, indices: Sequence[Var]) -> TensorValue:
    """The results of all the calls, with a leading axis for each of `indices`."""
    added = lifting.added(result.tensor)
    own = range(len(result.shape)) if result.axes is None else result.axes
    axes = (*map(indices.index, added), *(None if n is None else len(indices) + n for n in own))
    shape = (*(index.extent for index in indices), *result.shape)
    if deferred := result.deferred:
        needed = checks.rewritten(deferred.checks, lifting.expression)
        deferred = replace(deferred, axes=(*added, *deferred.axes), checks=needed)
    tensor = lifting.tensor(result.tensor)
    return replace(result, tensor=tensor, shape=shape, axes=axes, deferred=deferred)


def _as_state(frame: Frame, name: s.Name, element: Scalar) -> Scalar:
    """`element` in the type of the default that a scan's tensor has, unless that is declared."""
    state = frame.scope.recurrent.get(name.text)
    if state is None or state.default is None or name.text in frame.declared:
        return element
    dtype, span = state.default
    if dtype is element.dtype and not element.weak:
        return element
    if (
        (element.dtype.is_float and not dtype.is_float)
        or (element.dtype.is_complex and not dtype.is_complex)
        or (dtype is BOOL and element.dtype is not BOOL)
    ):
        message = f"`{name.text}` has the type of its default, which cannot hold the call's result"
        labels = [(name.span, f"{element.settled} here"), (span, f"{dtype} here")]
        note = f"cast the default, or declare the type: `let {name.text}: T[…]`"
        raise ShapeError(message, labels=labels, note=note)
    return arithmetic.convert(dtype, span, element)
