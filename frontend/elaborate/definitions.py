"""Assignments with `=`, which give every element of a tensor one value.

    y[i, j] = a[i] * b[j]   ->   y[i < 4, j < 8]: f32 = a[i] * b[j]

An index takes its range from a declared type of the left side, or from the reads on the right. An
assignment without indices, like `y = x`, only gives a tensor another name, unless `y` is declared.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import replace

from einsmith.dsl import syntax as s
from einsmith.dsl.diagnostics import CompileError, ShapeError, Span
from einsmith.frontend.elaborate import checks, expressions
from einsmith.frontend.elaborate.frame import Frame
from einsmith.frontend.elaborate.inference import Use, uses_in
from einsmith.frontend.elaborate.linked_ranges import linked_extents
from einsmith.frontend.elaborate.scope import size_from_data
from einsmith.frontend.elaborate.sizes import Sizes
from einsmith.frontend.elaborate.values import (
    Scalar,
    TensorValue,
    Value,
    as_scalar,
    check_holds,
    describe,
)
from einsmith.frontend.ir import program as ir
from einsmith.frontend.ir.nodes import Expr, Tensor, Var
from einsmith.frontend.sema import indices


def define(frame: Frame, target: s.Name, binders: Sequence[s.Binder], node: s.Node) -> None:
    """`target[binders] = node`"""
    frame.mark_assigned(target)
    left = s.Target(target, tuple(binders), span=target.span)
    bound = bind_left_side(frame, [left], binders, node)
    groups = [indices_of(binder, bound) for binder in binders]
    packs = tuple(len(group) for group, binder in zip(groups, binders) if binder.pack)
    define_element(frame, left, groups, packs, bound, expressions.scalar(node, bound.scope))


def indices_of(binder: s.Binder, bound: expressions.Bound) -> list[Var]:
    """A binder stands for one axis, or for several if it is a pack."""
    step = bound.scope.step_indices.get(binder.name)
    return [index.axis for index in bound.ranges[binder.name]] if step is None else [step]


def define_element(
    frame: Frame,
    target: s.Target,
    groups: Sequence[Sequence[Var]],
    packs: tuple[int, ...],
    bound: expressions.Bound,
    element: Scalar,
) -> None:
    """Define `target` as `element`. `groups` has the indices that each subscript stands for."""
    name, scope, span = target.name.text, frame.scope, target.name.span
    axes = [axis for group in groups for axis in group]
    shape = tuple(axis.extent for axis in axes)
    if recurrent := scope.recurrent.get(name):
        left = indices.as_read(target).subscripts
        owners = [indices.bare_index(item) for item, group in zip(left, groups) for _ in group]
        guesses = {binder.name: binder in frame.without_range for binder in bound.guessed}
        guessed = frozenset(n for n, owner in enumerate(owners) if owner in guesses)
        unknown = frozenset(n for n, owner in enumerate(owners) if owner and guesses.get(owner))
        frame.converged &= (guessed, unknown) == (recurrent.guessed, recurrent.unknown)
        recurrent.guessed, recurrent.unknown = guessed, unknown
    if declared := frame.declared.get(name):
        _check_shape(target.name, shape, declared, scope.sizes)
        check_holds(declared.dtype, element, f"`{name}`", span)
    value, stored = _tensor_for(name, element, shape, declared)
    # What a scan's tensors hold depends on their own earlier steps.
    below_one = element.below_one and value.dtype.is_float and not scope.steps
    below_one &= not value.dtype.is_complex
    value = replace(value, packs=packs or value.packs, below_one=below_one)
    value = frame.assign(name, value, axes)
    definition = ir.Define(value.tensor, tuple(axes), stored, span)
    needed = checks.union(*(index.checks for index in bound.all), element.checks_as(value.dtype))
    # A read above the definition comes too early to learn of its checks.
    if deferred := frame.append(definition, needed, bool(recurrent and recurrent.read_early)):
        value = replace(value, deferred=deferred)
        scope.assign(name, value)
        if recurrent:
            recurrent.value = value


def bind_left_side(
    frame: Frame, targets: Sequence[s.Target], binders: Sequence[s.Binder], node: s.Node
) -> expressions.Bound:
    """Give ranges to the `binders` that are not indices of scans."""
    scope = frame.scope
    uses = [
        Use(target.name.text, declared, indices.as_read(target).subscripts, target.span)
        for target in targets
        if (declared := frame.declared.get(target.name.text))
    ]
    uses += uses_in([node], scope)
    own = [binder for binder in binders if binder.name not in scope.step_indices]
    bound = expressions.bind(own, uses, scope, functools.partial(_linked_extents, frame))
    for binder in own:
        if not all(index.is_static for index in bound.ranges[binder.name]):
            raise size_from_data(binder.span)
    return bound


def _linked_extents(frame: Frame, binder: s.Binder) -> tuple[Expr, ...] | None:
    extents = linked_extents(binder, frame.source, frame.declared, frame.scope)
    if extents is None:
        frame.without_range.append(binder)
    return extents


def assign_whole(frame: Frame, target: s.Name, value: TensorValue) -> None:
    """`target = value`"""
    frame.mark_assigned(target)
    if declared := frame.declared.get(target.text):
        _check_shape(target, value.shape, declared, frame.scope.sizes)
        value = frame.store(target.text, value, declared.dtype, target.span)
        value = replace(value, packs=declared.packs)
    frame.assign(target.text, value, ())


def as_tensor(frame: Frame, value: Value, name: str, span: Span) -> TensorValue:
    """`value` where a whole tensor is expected. A number is stored in one that has no axes."""
    if isinstance(value, TensorValue):
        return value
    if isinstance(value, tuple):
        note = f"to name it, write `const {name} = …`"
        raise CompileError(f"this is {describe(value)}, not a tensor", span, note=note)
    return temporary(frame, name, (), as_scalar(value, span), span)


def temporary(
    frame: Frame, name: str, axes: tuple[Var, ...], element: Scalar, span: Span
) -> TensorValue:
    """Append the definition of a tensor that the source does not name."""
    result, stored = _tensor_for(name, element, tuple(axis.extent for axis in axes), None)
    definition = ir.Define(result.tensor, axes, stored, span)
    deferred = frame.append(definition, element.checks_as(result.dtype), final=False)
    return replace(result, below_one=element.below_one, deferred=deferred)


def _tensor_for(
    name: str, element: Scalar, shape: tuple[Expr, ...], declared: TensorValue | None
) -> tuple[TensorValue, Expr]:
    """A tensor for elements like `element`, and that element as it is stored.

    Only a declaration rounds to a 16-bit float. Without one, `f16` values are kept as `f32`.
    """
    if declared:
        dtype = declared.dtype
        value = TensorValue(Tensor(name, dtype, shape), dtype, shape, declared.packs)
        return value, element.stored(dtype)
    dtype, is_weak = element.dtype, element.weak
    if element.single is not None:
        dtype, is_weak = element.settled, False
    stored = element.to(dtype) if dtype.is_float else element.stored(dtype)
    return TensorValue(Tensor(name, stored.dtype, shape), dtype, shape, weak=is_weak), stored


def _check_shape(
    target: s.Name, shape: tuple[Expr, ...], declared: TensorValue, sizes: Sizes
) -> None:
    if not sizes.equal_shapes(shape, declared.shape):
        message = f"`{target.text}` is declared {declared.describe(sizes)}"
        found = [sizes.peek(extent) for extent in shape]
        raise ShapeError(f"{message}, but this gives it the shape {found}", target.span)
