"""Evaluates the tree of a random program, as the manual says that it must come out.

It imports nothing of einsmith. An expression is evaluated at all points of its indices at once,
each new index taking a new first axis. A range that varies is a mask on those points. Scans and
calls on slices are Python loops, and all derivatives are PyTorch's.
"""

import dataclasses
import math

import numpy as np
import torch
from operators import Operators
from samples import (
    SAMPLES,
    SURE,
    Whole,
    data,
    doubt,
    doubt_gradient,
    doubt_unless_finite,
    either_infinity,
    either_zero,
    exact,
    finite,
)
from trees import COMPARISONS, DTYPES, FLOATS, WRAPS, assigned, ranged, size_of

_MAX_POINTS = 400_000
_STORED = {"bool": bool, "int": np.int64, "u64": np.uint64}


class UndecidedError(Exception):
    """Rounding could change a subscript, a range or the step at which a scan stops."""


@dataclasses.dataclass(frozen=True)
class Scope:
    tensors: dict
    """By name, the axes and the elements in a row. A spare one at the end is out of range."""
    outputs: tuple = ()
    """Those of the program, which are needed whole. It is empty in a callee."""
    indices: dict = dataclasses.field(default_factory=dict)
    shape: tuple = ()
    live: np.ndarray = np.True_
    """The points that no range, guard or `where` leaves out."""
    repeats: int = 1
    """How many times the scans and the calls on slices around it run it."""
    in_sum: bool = False
    is_needed: bool = False

    @property
    def points(self):
        return math.prod(self.shape) * self.repeats

    @property
    def is_main(self):
        return bool(self.outputs)

    def but(self, **changes):
        return dataclasses.replace(self, **changes)


def _spare(x):
    """The elements of `x` in a row, and one more."""
    if isinstance(x, Whole):
        values, unsure = np.broadcast_arrays(*x)
        return Whole(np.append(values, values.dtype.type(1)), np.append(unsure, False))
    return torch.cat([x.reshape(-1, SAMPLES), exact([0.625])])


def _shaped(row, shape):
    if isinstance(row, Whole):
        return Whole(*(x[:-1].reshape(shape) for x in row))
    return row[:-1].reshape(*shape, SAMPLES)


class Oracle:
    def __init__(self, program, arithmetic):
        self.program, self.arithmetic, self.operators = program, arithmetic, Operators(arithmetic)
        self.may_raise = self.must_raise = False
        """Whether a subscript is out of range, and whether an output needs that one."""
        self._has_unsure_guard = False
        self.leaves, inputs = {}, {}
        for tensor in program.inputs:
            value = program.arrays.get(tensor.name, np.zeros(()))
            value = exact(value) if tensor.kind in FLOATS else Whole(value)
            if tensor.kind in FLOATS and tensor.name in program.arrays:
                self.leaves[tensor.name] = value.requires_grad_()
            inputs[tensor.name] = tensor.axes, _spare(value)
        scope = Scope(inputs, program.op.data.outputs)
        self.outputs = self._run(program.op, scope)
        self.must_raise &= not self._has_unsure_guard

    def pull(self, outputs, cotangents, inputs, graph=False):
        """The gradients by `inputs` of those `outputs` that have a cotangent."""
        pairs = [(y, g) for y, g in zip(outputs, cotangents) if g is not None and y.requires_grad]
        if not (pairs and inputs):
            return [torch.zeros_like(x) for x in inputs]
        outputs, cotangents = zip(*pairs)
        return torch.autograd.grad(
            outputs, inputs, cotangents, True, graph, allow_unused=True, materialize_grads=True
        )

    # Statements.

    def _run(self, op, scope):
        self._block(op.args[0], self._with_locals(op.args[0], scope))
        results = (scope.tensors[name] for name in op.data.outputs)
        return [_shaped(row, self.program.shape(axes)) for axes, row in results]

    def _with_locals(self, block, scope):
        for tensor in assigned(block).values():
            zeros = np.zeros(
                math.prod(self.program.shape(tensor.axes)) + 1,
                _STORED.get(tensor.kind, complex if tensor.kind == "complex" else float),
            )
            row = exact(zeros) if tensor.kind in FLOATS else Whole(zeros, zeros.astype(bool))
            scope.tensors[tensor.name] = tensor.axes, row
        return scope

    def _block(self, block, scope):
        for statement in block.args:
            getattr(self, f"_{statement.op}")(statement, scope)

    def _define(self, node, scope):
        tensor, is_output = node.data, node.data.name in scope.outputs
        inner = self._bind([ranged(i) for i in tensor.axes if i not in scope.indices], scope)
        inner = inner.but(is_needed=is_output)
        value = self._full(self.value(node.args[0], inner), inner)
        if scope.indices and tensor.kind == "float" and self.arithmetic.scaled_infinity:
            value = either_infinity(value.clone())
        self._store(tensor, value, inner)

    def _store(self, tensor, value, scope):
        """`value` has an element for each point of `scope`, which has the tensor's indices."""
        if tensor.dtype:
            value = self.operators.cast(value, self.program.numpy(tensor.dtype))
        at, _ = self._place(tensor.axes, [scope.indices[i] for i in tensor.axes])
        at, (_, row) = np.broadcast_to(at, scope.shape).flatten(), scope.tensors[tensor.name]
        if isinstance(row, Whole):
            for stored, given in zip(row, value):
                stored[at] = np.broadcast_to(given, scope.shape).ravel()
        else:
            value = value.reshape(-1, SAMPLES)
            row = row.index_copy(0, torch.from_numpy(at), value)
        scope.tensors[tensor.name] = tensor.axes, row

    def _scatter(self, node, scope):
        tensor, combine = node.data
        shape = self.program.shape(tensor.axes)
        count, places, terms = math.prod(shape), [], []
        dtype = self.program.numpy(tensor.dtype)
        for ranges, subscripts, value, guard in (update.args for update in node.args):
            inner = self._bind(ranges.args, scope).but(is_needed=tensor.name in scope.outputs)
            inner = inner.but(live=inner.live & self._decided(guard, inner), in_sum=True)
            at, inside = self._place(
                tensor.axes, [self._decided(s, inner) for s in subscripts.args]
            )
            self._check(inside, inner)
            places.append(np.broadcast_to(np.where(inner.live & inside, at, -1), inner.shape))
            term = self.value(value, inner)
            if tensor.kind not in FLOATS:
                term = self.operators.cast(term, dtype)
            terms.append(_shaped(_spare(self._full(term, inner)), [-1 if inner.points else 0]))
        groups = np.concatenate([at.ravel() for at in places])
        if tensor.kind in FLOATS:
            terms = torch.cat(terms)
        else:
            terms = Whole(*map(np.concatenate, zip(*terms)))
        if combine == "+=":
            result = self._totals(terms, groups, count)
        else:
            result = self._extremes(terms, groups, count, combine == "max=", ties_are_open=True)
        # In a scan, the updates of one step make just the elements of that step.
        inner = self._bind([ranged(i) for i in tensor.axes if i not in scope.indices], scope)
        whole = inner.but(tensors={tensor.name: (tensor.axes, _spare(result))})
        value, _ = self._gather(tensor.name, [inner.indices[i] for i in tensor.axes], whole)
        self._store(tensor, self._full(value, inner), inner)

    def _scan(self, node, scope):
        (index, reverse), (block, stop) = node.data, node.args
        steps = range(self.program.size(size_of(index)))[:: -1 if reverse else 1]
        for step in steps:
            indices = scope.indices | {index: np.asarray(step)}
            inner = scope.but(indices=indices, repeats=scope.repeats * len(steps))
            self._block(block, inner)
            if self._decided(stop, inner):
                return self._repeat_step(block, index, step, reverse, scope)

    def _repeat_step(self, block, index, step, reverse, scope):
        """Every step after `step` reads as a copy of it."""
        for tensor in assigned(block).values():
            inner = self._bind([ranged(i) for i in tensor.axes if i not in scope.indices], scope)
            last = (np.maximum if reverse else np.minimum)(inner.indices[index], step)
            at = [last if i == index else inner.indices[i] for i in tensor.axes]
            value, _ = self._gather(tensor.name, at, inner)
            self._store(tensor._replace(dtype=None), self._full(value, inner), inner)

    def _if(self, node, scope):
        condition, then, otherwise = node.args
        self._block(then if self._decided(condition, scope) else otherwise, scope)

    def _call(self, node, scope):
        (results, sliced), (callee, *arguments) = node.data, node.args
        free = [index for index in sliced if index not in scope.indices]
        shape = self.program.shape(free)
        for point in np.ndindex(*shape):
            indices = scope.indices | dict(zip(free, map(np.asarray, point)))
            outer = scope.but(indices=indices, repeats=scope.repeats * math.prod(shape))
            inputs = {}
            for parameter, argument in zip(callee.data.inputs, arguments, strict=True):
                inner = self._bind([ranged(i) for i in parameter.axes], outer)
                value = self._full(self.value(argument, inner), inner)
                inputs[parameter.name] = parameter.axes, _spare(value)
            called = Scope(inputs, repeats=outer.repeats)
            if callee.args[1].args:
                values = [_WithRule.apply(self, callee, called, *(x for _, x in inputs.values()))]
            else:
                values = self._run(callee, called)
            for tensor, value in zip(results, values, strict=True):
                whole = [ranged(i) for i in tensor.axes if i not in sliced]
                self._store(tensor, value, self._bind(whole, outer))

    # Indices and reads.

    def _bind(self, ranges, scope):
        """The first of `ranges` takes the first axis."""
        indices, live, extents = dict(scope.indices), scope.live, [1] * len(ranges)
        for n, each in enumerate(ranges):
            inner = scope.but(indices=indices, live=live, shape=(*extents, *scope.shape))
            bounds = [self._decided(bound, inner).astype(np.int64) for bound in each.args]
            low, high = bounds or (0, self.program.size(size_of(each.data)))
            some = live & (low < high)
            start, stop = low, high
            if bounds:
                starts, stops = (np.broadcast_to(x, some.shape)[some] for x in bounds)
                start, stop = (int(starts.min()), int(stops.max())) if some.any() else (0, 0)
            extents[n] = stop - start
            if math.prod([*extents, *scope.shape]) > _MAX_POINTS or extents[n] > _MAX_POINTS:
                raise UndecidedError("too many points")
            later = len(ranges) - n - 1 + len(scope.shape)
            indices[each.data] = index = np.arange(start, stop).reshape(-1, *[1] * later)
            live = live & (low <= index) & (index < high) if bounds else live
        return scope.but(indices=indices, live=live, shape=(*extents, *scope.shape))

    def _decided(self, node, scope):
        values, unsure = self.value(node, scope)
        if np.any(unsure & scope.live):
            raise UndecidedError(node.op)
        return np.asarray(values)

    def _place(self, axes, subscripts):
        """The row-major position, which is the spare one's out of range, and where it is in range."""
        at, inside, shape = np.int64(0), np.True_, self.program.shape(axes)
        for index, size in zip(subscripts, shape, strict=True):
            at, inside = at * size + index.astype(np.int64), inside & (index >= 0) & (index < size)
        return np.where(inside, at, math.prod(shape)), inside

    def _check(self, holds, scope):
        if np.broadcast_to(scope.live & ~holds, scope.shape).any():
            self.may_raise, self.must_raise = True, self.must_raise or scope.is_needed

    def _gather(self, name, subscripts, scope):
        axes, row = scope.tensors[name]
        at, inside = self._place(axes, subscripts)
        if isinstance(row, Whole):
            return Whole(np.asarray(row.values[at]), row.unsure[at]), inside
        value = row.index_select(0, torch.from_numpy(at.flatten())).reshape(*at.shape, SAMPLES)
        # A scan's step reads only its own elements, unless `at` does not depend on the step.
        uses = np.bincount(at.ravel())[at] * scope.points / max(at.size, 1)
        return self.arithmetic.copied(value, uses), inside

    def _read(self, node, scope):
        return self._gather(node.data, [self._decided(s, scope) for s in node.args], scope)

    def _full(self, x, scope):
        """With an element for each point."""
        if isinstance(x, Whole) and x.values.dtype.kind != "f":
            return Whole(*(np.broadcast_to(part, scope.shape) for part in x))
        return self.arithmetic.broadcast(self.operators.as_float(x), scope.shape, scope.points)

    # Expressions.

    def value(self, node, scope):
        op, args, operators = node.op, node.args, self.operators
        match op:
            case "literal":
                return Whole(np.asarray(node.data))
            case "name" | "whole":
                return Whole(np.asarray(self._named(node.data, scope)))
            case "read":
                value, inside = self._read(node, scope)
                self._check(inside, scope)
                return value
            case "??":
                value, inside = self._read(args[0], scope)
                default = self.value(args[1], scope.but(live=scope.live & ~inside))
                return operators.select(Whole(np.asarray(inside)), value, default, scope.points)
            case "where" | "and" | "or":
                return self._lazy(node, scope)
            case "spelled":
                return self.value(node.data.meaning(*args), scope)
            case "reduce":
                return self._reduce(node, scope)
        operands = [self.value(arg, scope) for arg in args]
        if op == "cast":
            is_weak = args[0].kind == "weak"
            x = operators.as_float(operands[0]) if is_weak else operands[0]
            return operators.cast(x, self.program.numpy(node.data))
        if op == "not":
            return Whole(~operands[0].values, operands[0].unsure)
        if op in COMPARISONS:
            return operators.compare(op, *operands)
        if op in ("isnan", "isinf", "isfinite", "bitcast"):
            return operators.inspect(op, *operands)
        if op in ("uniform", "normal"):
            return operators.draw(op, operands)
        if node.kind in FLOATS:
            return operators.on_floats(node, operands, scope)
        return operators.on_integers(node, operands)

    def _named(self, name, scope):
        if name == "has(bias)":
            return "bias" in self.program.arrays
        if name == WRAPS:
            return self.program.attributes["mode"] == "wrap"
        if name.isupper():
            return self.program.size(name)
        return (scope.indices | self.program.attributes)[name]

    def _lazy(self, node, scope):
        first, *sides = node.args
        holds, unsure = condition = self.value(first, scope)
        self._has_unsure_guard |= bool(np.any(unsure))
        then, otherwise = (scope.but(live=scope.live & (x | unsure)) for x in (holds, ~holds))
        if node.op == "where":
            a, b = self.value(sides[0], then), self.value(sides[1], otherwise)
        elif node.op == "and":
            a, b = self.value(sides[0], then), Whole(np.asarray(False))
        else:
            a, b = Whole(np.asarray(True)), self.value(sides[0], otherwise)
        return self.operators.select(condition, a, b, scope.points)

    def _reduce(self, node, scope):
        (name, _, dtype), (ranges, body, *rank) = node.data, node.args
        inner = self._bind(ranges.args, scope).but(in_sum=True)
        # These may stop before a term that is out of range.
        inner = inner.but(is_needed=scope.is_needed and name not in ("first", "any", "all"))
        terms, count = self.value(body, inner), math.prod(scope.shape)
        terms = self.operators.cast(terms, DTYPES[dtype]) if dtype else terms
        terms = _shaped(_spare(self._full(terms, inner)), [math.prod(inner.shape)])
        numbers = np.arange(count).reshape(scope.shape)
        groups = np.broadcast_to(np.where(inner.live, numbers, -1), inner.shape).ravel()
        ranks = np.zeros(count, int)
        if rank:
            ranks = np.broadcast_to(self._decided(rank[0], scope), scope.shape).astype(int).ravel()
            exists = (ranks >= 0) & (ranks < np.bincount(groups + 1, minlength=count + 1)[1:])
            self._check(exists.reshape(scope.shape), scope)
        if name in ("max", "min"):
            result = self._extremes(terms, groups, count, name == "max", ranks)
        elif name in ("argmax", "argmin", "first"):
            if name == "first":
                groups = np.where(terms.values | terms.unsure, groups, -1)
            (at, unsure), (_, open_) = self._first(terms, groups, ranks, name)
            (only,) = ranges.args
            size = self.program.size(size_of(only.data))
            low, high = [self.value(x, scope).values for x in only.args] or (0, size)
            index = np.append(np.broadcast_to(inner.indices[only.data], inner.shape), 0)[at]
            none = np.broadcast_to(high if name == "first" else low, scope.shape).ravel()
            result = Whole(np.where(at >= 0, index, none).astype(np.int64), unsure | open_)
        else:
            result = getattr(self, f"_{name}")(terms, groups, count)
        return _shaped(_spare(result), scope.shape)

    def _first(self, terms, groups, ranks, name):
        """The position of the term that is picked, and whether that term itself is unsure."""
        if name == "first":
            keys = Whole(np.zeros(len(groups), int))
            positions, _ = self.arithmetic.pick(keys, groups, ranks, False)
            return positions, Whole(None, np.append(terms.unsure, False)[positions.values])
        return self.arithmetic.pick(terms, groups, ranks, name == "argmax")[0], Whole(None)

    # Each of these reduces the terms of `count` groups. A term of the group -1 is left out.

    def _extremes(self, terms, groups, count, descending, ranks=None, ties_are_open=False):
        ranks = np.zeros(count, int) if ranks is None else ranks
        (at, _), value = self.arithmetic.pick(terms, groups, ranks, descending, ties_are_open)
        if isinstance(terms, Whole):
            limits = np.iinfo(terms.values.dtype)
            identity = np.asarray(limits.min if descending else limits.max, terms.values.dtype)
        else:
            identity = np.asarray(-np.inf if descending else np.inf)
        return self.operators.select(Whole(at >= 0), value, Whole(identity), 1)

    def _on_integers(self, combine, terms, groups, count):
        totals, estimates = (np.full(count + 1, combine.identity, t) for t in (np.int64, float))
        combine.at(totals, groups, terms.values.astype(np.int64))
        combine.at(estimates, groups, abs(terms.values.astype(float)))
        unsure = np.bincount(groups[terms.unsure] + 1, minlength=count + 1)[1:] > 0
        return Whole(totals[:-1], unsure | ~(estimates[:-1] < 9.2e18))

    def _totals(self, terms, groups, count):
        if isinstance(terms, Whole):
            return self._on_integers(np.add, terms, groups, count)
        lengths = np.bincount(groups + 1)[groups + 1]
        terms = self.arithmetic.jitter(terms, self.arithmetic.sum_error(lengths)[:, None])
        totals = torch.zeros(count + 1, SAMPLES, dtype=terms.dtype)
        totals = totals.index_add(0, torch.from_numpy(groups + 1), terms)[1:]
        totals = either_zero(self.arithmetic.rounded(totals))
        if totals.is_complex():
            return doubt(totals, ~finite(data(totals)))
        return either_infinity(totals) if self.arithmetic.scaled_infinity else totals

    _sum = _totals

    def _any(self, terms, groups, count):
        trues, unsure = self._totals(terms, groups, count)
        return Whole(trues > 0, unsure)

    def _all(self, terms, groups, count):
        falses, unsure = self._totals(Whole(~terms.values, terms.unsure), groups, count)
        return Whole(falses == 0, unsure)

    def _mean(self, terms, groups, count):
        lengths = exact(np.bincount(groups + 1, minlength=count + 1)[1:])
        totals = self._totals(terms, groups, count)
        return self.arithmetic.function(torch.div, [totals, lengths.to(totals.dtype)])

    def _logsumexp(self, terms, groups, count):
        peaks = data(self._extremes(terms.detach(), groups, count, True))
        regular, terms = finite(peaks), self.arithmetic.rounded(terms)
        shift = exact(np.append(np.where(regular, peaks[:, 0], 0), 0))
        # Nothing but -inf has a gradient of zero. Nothing is promised of inf and NaN.
        is_odd = ~regular & (peaks != -np.inf).any(-1)
        terms = doubt_gradient(terms, np.append(is_odd, False)[groups])
        kept = torch.from_numpy(np.append(regular, False)[groups, None])
        shifted = torch.where(kept, terms - shift[torch.from_numpy(groups.copy())], 0)
        totals = self._totals(self.operators.smooth("exp", shifted), groups, count)
        value = self.arithmetic.rounded(self.operators.smooth("log", totals) + shift[:-1])
        return self.operators.select(Whole(regular), value, torch.from_numpy(peaks), 1)

    def _prod(self, terms, groups, count):
        if isinstance(terms, Whole):
            return self._on_integers(np.multiply, terms, groups, count)
        samples, shape = data(terms), (len(groups) // max(count, 1), count)
        is_live = groups >= 0
        # In some order of the factors, a partial product would overflow or vanish.
        logs = np.nan_to_num(np.log(abs(samples[:, 0])), nan=0, posinf=0, neginf=0) * is_live
        reach = np.maximum(*(np.maximum(side * logs, 0).reshape(shape).sum(0) for side in (1, -1)))
        is_far = reach > -math.log(self.arithmetic.tiny) * 1.5
        is_odd = (~finite(samples) & is_live).reshape(shape).any(0)
        terms = doubt_gradient(terms, np.tile(is_odd | is_far, shape[0]) & is_live)
        terms = self.arithmetic.jitter(terms, self.arithmetic.sum_error(shape[0]))
        factors = torch.where(torch.from_numpy(is_live[:, None]), terms, 1)
        value = self.arithmetic.rounded(factors.reshape(*shape, SAMPLES).prod(0))
        # Each factor's partial derivative may be zero, and may then hide a NaN or not.
        value = doubt_unless_finite(value)
        return doubt(either_zero(value), is_far | (is_odd & value.is_complex()) | SURE)


class _WithRule(torch.autograd.Function):
    """A call of an op that has a `grad` block, one output and only floats for inputs."""

    @staticmethod
    def forward(context, oracle, callee, scope, *rows):
        scope = scope.but(tensors={k: (axes, x.detach()) for k, (axes, x) in scope.tensors.items()})
        context.call = oracle, callee, scope
        return oracle._run(callee, scope)[0].clone()

    @staticmethod
    def backward(context, cotangent):
        oracle, callee, scope = context.call
        (output,), rule = callee.data.outputs, callee.args[1]
        scope.tensors[f"d.{output}"] = scope.tensors[output][0], _spare(cotangent)
        with np.errstate(all="ignore"):
            oracle._block(rule, oracle._with_locals(rule, scope))
        rows = (scope.tensors.get(f"d.{t.name}", (None, None))[1] for t in callee.data.inputs)
        return None, None, None, *rows
