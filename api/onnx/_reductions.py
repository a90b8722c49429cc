"""Reductions, and the normalisations that are made of them."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Collection, Sequence

from einsmith.dsl.diagnostics import ShapeError
from einsmith.frontend.ir.dtypes import BOOL, I64, U64
from einsmith.onnx._node import Node, Rule
from einsmith.onnx._norms import norm
from einsmith.onnx._sizes import Extent
from einsmith.onnx._values import Value, indices, literal, quotient, reduced, replaced

# The reducer and its body.
_REDUCTIONS = {
    "ReduceL1": ("sum", "abs({})"),
    "ReduceMax": ("max", "{}"),
    "ReduceMin": ("min", "{}"),
    "ReduceProd": ("prod", "{}"),
    "ReduceSum": ("sum", "{}"),
    "ReduceSumSquare": ("sum", "{} ** 2"),
}


def _over(
    shape: Sequence[Extent], axes: Collection[int], keep: bool
) -> tuple[list[str], list[str]]:
    """The ranges of a reducer over `axes`, and the subscripts in its body."""
    kept = iter(indices(len(shape)))
    subscripts = [
        f"r{a}" if a in axes else f"i{a}" if keep else next(kept) for a in range(len(shape))
    ]
    return [f"r{a} < {shape[a]}" for a in sorted(axes)], subscripts


def reduced_axes(node: Node) -> set[int]:
    rank, every = node.x.rank, not node.get("noop_with_empty_axes")
    return {int(axis) % rank for axis in node.numbers(1, "axes") or range(rank * every)}


def _reduce(reducer: str, body: str, node: Node) -> str:
    bound, subscripts = _over(node.x.shape, reduced_axes(node), node.get("keepdims"))
    reducer = {"max": "any", "min": "all"}[reducer] if node.x.dtype is BOOL else reducer
    return reduced(reducer, bound, body.format(node.x.at(subscripts)))


def _reduce_as_floats(reducer: str, node: Node) -> str:
    """Integers are taken as `f64`, as they would lose digits in the language's default, `f32`."""
    return _reduce(reducer, "{}" if node.x.dtype.is_float else "f64({})", node)


def _reduce_mean(node: Node) -> str:
    if node.x.dtype.is_float:
        return _reduce("mean", "{}", node)
    total = node.local("total", node.y.shape, U64 if node.x.dtype is U64 else I64)
    total.define(_reduce("sum", "{}", node))
    return quotient(total.at(node.i), str(math.prod(node.x.shape[a] for a in reduced_axes(node))))


def _reduce_l2(node: Node) -> str:
    if not node.x.dtype.is_float:
        return f"sqrt({_reduce('sum', 'f64({}) ** 2', node)})"
    bound, subscripts = _over(node.x.shape, reduced_axes(node), node.get("keepdims"))
    return norm(node, node.y.shape, bound, node.x.at(subscripts), 2).at(node.i)


def _position(reducer: str, node: Node) -> str:
    axis = node.axis()
    bound, subscripts = _over(node.x.shape, [axis], node.get("keepdims"))
    if not node.get("select_last_index"):
        return reduced(reducer, bound, node.x.at(subscripts))
    end = node.x.shape[axis] - 1
    backwards = node.x.at(replaced(subscripts, axis, f"{end} - r{axis}"))
    return f"{end} - {reduced(reducer, bound, backwards)}"


def _top_k(node: Node) -> None:
    """The result is sorted even where it need not be. NaN counts as the greatest."""
    node.get("sorted")
    x, axis, largest = node.x, node.axis(), literal(bool(node.get("largest", 1)))
    (k,) = node.numbers(1) or [node.get("k")]
    values = node.local("values", replaced(x.shape, axis, k), x.dtype)
    positions = Value(node.values.beside(values, "indices"), I64, values.shape)
    call = f"std.top_k({x.name}, k = {k}, axis = {axis}, largest = {largest})"
    values.lines.append(f"({values.name}, {positions.name}) = {call}")
    for n, result in enumerate((values, positions)):
        node.give(n, result.at(indices(x.rank)))


def _running_sum(node: Node) -> str:
    x, axis = node.x, int(node.numbers(1)[0]) % node.x.rank
    step, order = ("+ 1", " reversed") if node.get("reverse") else ("- 1", "")
    total, before = node.local("total", x.shape), replaced(node.i, axis, f"i{axis} {step}")
    statement = f"{total.at(node.i)} = ({total.at(before)} ?? 0) + {x.at(node.i)}"
    total.lines.append(f"scan i{axis} < {x.shape[axis]}{order} {{ {statement} }}")
    return f"{total.at(before)} ?? 0" if node.get("exclusive") else total.at(node.i)


def _along_rows(define: Callable[[Node, Value, Value, int], object], node: Node) -> None:
    """Before operator set 13, a row is made of all the axes from `axis` on."""
    x, axis = node.x, node.axis()
    if node.version >= 13:
        define(node, node.y, x, axis)
        return
    shape = (*x.shape[:axis], math.prod(x.shape[axis:]))
    rows, result = node.local("rows", shape).call("reshape", x, shape=shape), node.local("y", shape)
    define(node, result, rows, axis)
    node.y.call("reshape", result, shape=x.shape)


def _softmax(node: Node, y: Value, x: Value, axis: int) -> object:
    return y.call("softmax", x, axis=axis)


def _log_softmax(node: Node, y: Value, x: Value, axis: int) -> object:
    """The greatest term, 1, stays out of the sum. Logarithms near 0 then keep their digits."""
    shape, i = replaced(x.shape, axis, 1), indices(x.rank)
    bound, subscripts = _over(x.shape, [axis], keep=True)
    best = node.local("best", shape, I64).define(reduced("argmax", bound, x.at(subscripts)))
    peak = f"stop_gradient({_statistic(node, x, [axis], 'max').spread(i)})"
    z = f"{x.at(subscripts)} - {peak}"
    term = f"where(r{axis} == {best.spread(i)}, expm1({z}), exp({z}))"
    rest = node.local("log_total", shape).define(f"log1p({reduced('sum', bound, term)})")
    return y.define(f"{x.at(i)} - {peak} - {rest.spread(i)}")


def _statistic(
    node: Node,
    x: Value,
    axes: Collection[int],
    reducer: str,
    body: str = "{x}",
    centre: Value | None = None,
) -> Value:
    """A reduction that keeps its axes. `body` has an element of `x` and one of `centre`."""
    bound, subscripts = _over(x.shape, axes, keep=True)
    term = body.format(x=x.at(subscripts), centre=centre and centre.spread(subscripts))
    shape = [1 if axis in axes else n for axis, n in enumerate(x.shape)]
    return node.local(reducer, shape).define(reduced(reducer, bound, term))


def _moments(node: Node, x: Value, axes: Collection[int]) -> tuple[Value, Value]:
    node.get("stash_type")
    centre = _statistic(node, x, axes, "mean")
    return centre, _statistic(node, x, axes, "mean", "({x} - {centre}) ** 2", centre)


def _inverse_deviation(node: Node, variance: str) -> str:
    return f"rsqrt({variance} + {literal(node.get('epsilon'))})"


def _batch_norm(node: Node) -> str:
    x, momentum = node.x, node.get("momentum")
    channel = ["i1" if x.rank > 1 else "0"]
    centre, variance = node[3].at(channel), node[4].at(channel)
    if node.get("training_mode"):
        batch = _moments(node, x, [axis for axis in range(x.rank) if axis != 1])
        centre, variance = (moment.spread(node.i) for moment in batch)
        for n, moment in enumerate(batch):
            new = moment.spread(["i0"] * x.rank)
            node.give(1 + n, f"{momentum} * {node[3 + n].at(['i0'])} + {1 - momentum} * {new}")
    gain = f"{_inverse_deviation(node, variance)} * {node[1].at(channel)}"
    return f"({x.at(node.i)} - {centre}) * ({gain}) + {node[2].at(channel)}"


def _layer_norm(node: Node) -> str:
    centre, variance = (
        m.spread(node.i) for m in _moments(node, node.x, range(node.axis(), node.x.rank))
    )
    inverse = _inverse_deviation(node, variance)
    node.give(1, centre)
    node.give(2, inverse)
    bias = f" + {given.spread(node.i)}" if (given := node.optional(2)) else ""
    return f"({node.x.at(node.i)} - {centre}) * {inverse} * {node[1].spread(node.i)}{bias}"


def _rms_norm(node: Node) -> str:
    node.get("stash_type")
    square = _statistic(node, node.x, range(node.axis(), node.x.rank), "mean", "{x} ** 2")
    inverse = _inverse_deviation(node, square.spread(node.i))
    return f"{node.x.at(node.i)} * {inverse} * {node[1].spread(node.i)}"


def _group_norm(node: Node) -> object:
    node.get("stash_type")
    if node.version < 21:
        raise node.refusal("an operator set before 21")
    groups, eps = node.get("num_groups"), node.get("epsilon")
    return node.y.call("group_norm", *node.inputs, num_groups=groups, eps=eps)


def _standardize(node: Node) -> str:
    """The standard's graph subtracts two mean squares, which cancel where the mean is large."""
    x = node.x
    axes = node.get("axes") or range(x.rank)
    if not all(-x.rank <= axis < x.rank for axis in axes):
        raise ShapeError(f"MeanVarianceNormalization of {x.type} cannot have the axes {axes}")
    centre, variance = (m.spread(node.i) for m in _moments(node, x, {a % x.rank for a in axes}))
    deviation = f"where({variance} == 0, 0, sqrt({variance}))"
    return f"({x.at(node.i)} - {centre}) / ({deviation} + {literal(node.get('epsilon', 1e-9))})"


def _lp_norm(node: Node) -> str:
    x, axis, p = node.x, node.axis(), node.choice("p", {1: 1, 2: 2})
    bound, subscripts = _over(x.shape, [axis], keep=True)
    length = norm(node, replaced(x.shape, axis, 1), bound, x.at(subscripts), p).spread(node.i)
    return f"where({length} == 0, 0, {x.at(node.i)} / {length})"


def _global_pool(reducer: str, node: Node) -> str:
    bound, subscripts = _over(node.x.shape, range(2, node.x.rank), keep=True)
    return reduced(reducer, bound, node.x.at(subscripts))


RULES: dict[str, Rule] = {
    **{name: functools.partial(_reduce, *parts) for name, parts in _REDUCTIONS.items()},
    "ArgMax": functools.partial(_position, "argmax"),
    "ArgMin": functools.partial(_position, "argmin"),
    "BatchNormalization": _batch_norm,
    "CumSum": _running_sum,
    "GlobalAveragePool": functools.partial(_global_pool, "mean"),
    "GlobalMaxPool": functools.partial(_global_pool, "max"),
    "GroupNormalization": _group_norm,
    "InstanceNormalization": lambda n: n.y.call("instance_norm", *n.inputs, eps=n.get("epsilon")),
    "LayerNormalization": _layer_norm,
    "LogSoftmax": functools.partial(_along_rows, _log_softmax),
    "LpNormalization": _lp_norm,
    "MeanVarianceNormalization": _standardize,
    "RMSNormalization": _rms_norm,
    "ReduceL2": _reduce_l2,
    "ReduceLogSum": lambda node: f"log({_reduce_as_floats('sum', node)})",
    "ReduceLogSumExp": functools.partial(_reduce_as_floats, "logsumexp"),
    "ReduceMean": _reduce_mean,
    "Softmax": functools.partial(_along_rows, _softmax),
    "TopK": _top_k,
}
