"""Refuses calls that cannot be inlined: recursive ones, and those that are too deep or too many."""

from __future__ import annotations

from dataclasses import dataclass

from einsmith.dsl import syntax as s
from einsmith.dsl.diagnostics import CompileError
from einsmith.dsl.limits import MAX_INLINED_NODES, MAX_NESTING
from einsmith.frontend.sema.units import Unit

_Callable = s.Operator | s.Function


@dataclass
class _Size:
    """Of a definition in which every call has been inlined."""

    nodes: int = 0
    depth: int = 0


def call_on_elements(statement: s.Node, unit: Unit) -> s.SlicedCall | None:
    """`y[i] = f(x[i])` as a call on slices without axes, if `f` is an op.

    The parser cannot tell this from a call of a `fn`. An op hides no built-in here.
    """
    match statement:
        case s.Assign(name, tuple() as binders, s.Call() as call):
            found = _callee(unit, call.callee, whole=False)
            if found and isinstance(found[1], s.Operator):
                target = s.Target(name, binders, span=name.span)
                return s.SlicedCall((target,), call, span=statement.span)
    return None


def check_calls(unit: Unit) -> None:
    sizes: dict[_Callable, _Size] = {}
    for definition in unit.callables.values():
        _measure(unit, definition, {definition: definition.name.text}, 0, sizes)


def _measure(
    unit: Unit,
    definition: _Callable,
    path: dict[_Callable, str],
    above: int,
    sizes: dict[_Callable, _Size],
) -> _Size:
    """`path` has the calls that lead here, which take `above` levels."""
    if definition in sizes:
        return sizes[definition]
    size, gradient = _Size(), unit.gradients.get(definition.name.text)
    pending: list[tuple[s.Node, int]] = [(root, 1) for root in (definition, gradient) if root]
    whole: set[s.Node] = set()  # The places where an op may be called.
    while pending:
        node, depth = pending.pop()
        if isinstance(node, s.Unpack) or (isinstance(node, s.Assign) and node.binders is None):
            whole.add(node.value)
        elif isinstance(node, s.SlicedCall):
            whole.add(node.call)
        pending += [(child, depth + 1) for child in node.children()]
        size.nodes += 1
        if isinstance(node, s.Call) and above + depth <= MAX_NESTING:
            if found := _callee(unit, node.callee, node in whole):
                owner, callee = found
                if isinstance(callee, s.Operator):
                    whole.update(node.arguments, (keyword.value for keyword in node.keywords))
                if callee in path:
                    cycle = [*list(path.values())[list(path).index(callee) :], node.callee.text]
                    message = f"calls cannot be recursive: {' -> '.join(cycle)}"
                    raise CompileError(message, node.callee.span)
                inner = _measure(
                    owner, callee, {**path, callee: node.callee.text}, above + depth, sizes
                )
                size.nodes, depth = size.nodes + inner.nodes, depth + inner.depth
        size.depth = max(size.depth, depth)
        if above + depth > MAX_NESTING:
            raise CompileError(f"calls nest this more than {MAX_NESTING} levels deep", node.span)
        if size.nodes > MAX_INLINED_NODES:
            message = f"with its calls inlined, this has more than {MAX_INLINED_NODES:,} terms"
            raise CompileError(
                message, definition.name.span, note="a `scan` repeats without copies"
            )
    return sizes.setdefault(definition, size)


def _callee(unit: Unit, name: s.Name, whole: bool) -> tuple[Unit, _Callable] | None:
    """None for a built-in or a cast."""
    is_own = name.text in unit.callables and not unit.is_builtin(name.text, whole)
    return unit.resolve(name) if is_own or "." in name.text else None
