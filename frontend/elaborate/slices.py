"""Slices, which are the arguments of a call that is made for each value of some indices.

    h[t - 1, b, :] ?? h0   ->   h'[k < 8] = select(t >= 1, h[t - 1, b, k], h0[k])

Each `:` or `...` becomes indices, and the read is then evaluated like any other, checks included.
The callee sees a tensor with just those axes, in whose definition `t` and `b` are still free.
`sliced_calls` binds them afterwards.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from itertools import islice

from einsmith.dsl import syntax as s
from einsmith.dsl.diagnostics import CompileError, ShapeError, count
from einsmith.frontend.elaborate import definitions, expressions
from einsmith.frontend.elaborate.frame import Frame
from einsmith.frontend.elaborate.inference import Use, wrong_rank
from einsmith.frontend.elaborate.scope import Scope
from einsmith.frontend.elaborate.values import TensorValue, Value, as_scalar, describe, weak
from einsmith.frontend.ir import program as ir
from einsmith.frontend.ir.nodes import ZERO, Expr, Var
from einsmith.frontend.sema import indices

_Shape = tuple[Expr, ...]


class UnknownShapeError(CompileError):
    """A slice of a scan's tensor has no shape yet. A later pass over the scan may find one."""


def is_slice(node: s.Node, scope: Scope) -> bool:
    """A scan's tensor counts as one without any `:`, since its steps and its default matter."""
    match node:
        case s.Name(name) | s.Fallback(s.Subscript(s.Name(name))) if name in scope.recurrent:
            return True
    return bool(indices.slices_of(node))


def argument(frame: Frame, node: s.Node) -> TensorValue:
    """The tensor that a callee sees for the slice `node`."""
    node = _with_slices(node, frame.scope)
    name, shape = _name_of(_read_of(node)), _shape(frame, node)
    if shape is None:
        note = f"give it a tensor as its default, `?? {name}0`, or declare it: `let {name}: T[…]`"
        raise UnknownShapeError(f"cannot tell the shape of `{name}`", node.span, note=note)
    axes = tuple(Var(f"i{n}", extent) for n, extent in enumerate(shape))
    # No name in the source can have a colon.
    names = {f":{n}": weak(axis.value) for n, axis in enumerate(axes)}
    scope = frame.scope.with_names(names).inside(len(axes), node.span)
    indexed = _with_indices(frame, node, list(names))
    element = expressions.scalar(indexed, scope)
    if recurrent := scope.recurrent.get(name):
        if (declared := frame.declared.get(name)) and recurrent.value is None:
            # Only the type counts, as this pass is not the last.
            element = declared.read((ZERO,) * len(declared.shape))
        if isinstance(indexed, s.Fallback) and not _reads_scan(indexed.default, scope):
            default = expressions.scalar(indexed.default, scope)
            if recurrent.default is None and not default.weak:
                recurrent.default = default.dtype, indexed.default.span
    length = len(frame.body)
    value = definitions.temporary(frame, name, axes, element, node.span)
    *assertions, definition = frame.body[length:]
    assert isinstance(definition, ir.Define)
    # An assertion lives only as long as its tensor does, and a reduction should run once.
    if not (assertions or definition.value.reduces):
        frame.views.append(definition)
    return value


def _reads_scan(root: s.Node, scope: Scope) -> bool:
    return any(isinstance(node, s.Name) and node.text in scope.recurrent for node in s.walk(root))


def _read_of(node: s.Node) -> s.Subscript:
    read = node.read if isinstance(node, s.Fallback) else node
    assert isinstance(read, s.Subscript)
    return read


def _name_of(read: s.Subscript) -> str:
    assert isinstance(read.base, s.Name)
    return read.base.text


def _with_slices(node: s.Node, scope: Scope) -> s.Node:
    """`node` with `x[...]` for a whole tensor `x`, also where that is a default."""
    match node:
        case s.Fallback(_, default):
            return replace(node, default=_with_slices(default, scope))
        case s.Name(name) if name in scope.recurrent or isinstance(
            scope.names.get(name), TensorValue
        ):
            return s.Subscript(node, (s.Slice(True, span=node.span),), span=node.span)
        case s.Name():
            # An input that was not given is the mistake to report, not the shape that it lacks.
            expressions.scalar(node, scope)
    return node


def _with_indices(frame: Frame, node: s.Node, names: Sequence[str]) -> s.Node:
    """`node` with the indices `names` in the place of its slices."""
    if isinstance(node, s.Fallback):
        read = _with_indices(frame, node.read, names)
        assert isinstance(read, s.Subscript)
        # A default without axes is a number, which serves for every element.
        own = names if _shape(frame, node.default) != () else ()
        return replace(node, read=read, default=_with_indices(frame, node.default, own))
    if not (isinstance(node, s.Subscript) and (slices := indices.slices_of(node))):
        return node
    unused, items = iter(names), list[s.Node]()
    for item in node.subscripts:
        if isinstance(item, s.Slice):
            length = len(names) - len(slices) + 1 if item.remaining else 1
            items += [s.Name(name, span=item.span) for name in islice(unused, max(length, 0))]
        else:
            items.append(item)
    return replace(node, subscripts=tuple(items))


def _shape(frame: Frame, node: s.Node) -> _Shape | None:
    """None for a scan's tensor whose shape is not yet known, unless its default tells."""
    if not (slices := indices.slices_of(node)):
        if isinstance(node, s.Fallback) and _shape(frame, node.default):
            raise _mismatch(frame, node, "is a single number")
        return ()
    if not isinstance(node, s.Fallback):
        return _shape_of_read(frame, _read_of(node))
    own, default = _shape_of_read(frame, node.read), _shape(frame, node.default)
    least = sum(not item.remaining for item in slices)
    if not default:
        return default if own is None and not least and indices.slices_of(node.default) else own
    if own is not None and not frame.scope.sizes.equal_shapes(own, default):
        raise _mismatch(frame, node, f"has the shape {[frame.scope.sizes.peek(n) for n in own]}")
    if len(default) < least or len(default) > least == len(slices):
        at_least = "at least " * (least < len(slices))
        raise _mismatch(frame, node, f"has {at_least}{count(least, 'axis', 'axes')}")
    return default


def _shape_of_read(frame: Frame, read: s.Subscript) -> _Shape | None:
    scope, name = frame.scope, _name_of(read)
    unknown = frozenset[int]()
    if recurrent := scope.recurrent.get(name):
        tensor: Value = recurrent.value or frame.declared.get(name)
        unknown = recurrent.unknown
        if tensor is None:
            return None
    else:
        tensor = expressions.evaluate(read.base, scope)
    if not isinstance(tensor, TensorValue):
        if tensor is None:
            as_scalar(tensor, read.base.span)
        raise CompileError(f"`{name}` is {describe(tensor)}, not a tensor", read.base.span)
    lengths = [_length(item, scope) for item in read.subscripts]
    given, rank = sum(length or 0 for length in lengths), len(tensor.shape)
    if given > rank or (given < rank and None not in lengths):
        raise wrong_rank(Use(name, tensor, read.subscripts, read.span), given, scope)
    items = [
        item
        for item, length in zip(read.subscripts, lengths)
        for _ in range(rank - given if length is None else length)
    ]
    sliced = [axis for axis, item in enumerate(items) if isinstance(item, s.Slice)]
    return tuple(tensor.shape[axis] for axis in sliced) if unknown.isdisjoint(sliced) else None


def _length(item: s.Node, scope: Scope) -> int | None:
    """How many axes a subscript covers. `...` covers those that the others leave."""
    if isinstance(item, s.Star):
        return len(expressions.spread([item], scope))
    return None if indices.is_pack(item) else 1


def _mismatch(frame: Frame, node: s.Fallback, what: str) -> ShapeError:
    shape = [frame.scope.sizes.peek(extent) for extent in _shape(frame, node.default) or ()]
    message = f"this default has the shape {shape}, but `{node.read.span.text}` {what}"
    note = "the default of a slice is a number, or a tensor or a slice of the same shape"
    return ShapeError(message, node.default.span, note=note)
