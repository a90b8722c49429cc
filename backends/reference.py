"""Runs the tensor IR almost as it stands, with NumPy: slowly, and with nothing from `lowering`."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from einsmith.backends import Executable, Launch
from einsmith.frontend.ir import algebra, rewrite, semantics
from einsmith.frontend.ir import build as expressions
from einsmith.frontend.ir import program as ir
from einsmith.frontend.ir.dtypes import BOOL
from einsmith.frontend.ir.job import Job, Passes, recomputing
from einsmith.frontend.ir.nodes import (
    UNBOUNDED,
    Apply,
    Checked,
    Const,
    Expr,
    Number,
    Param,
    Poly,
    Read,
    Reduce,
    Tensor,
    Var,
)
from einsmith.frontend.ir.printer import format_program
from einsmith.frontend.ir.semantics import Array
from einsmith.frontend.transforms.materialize import materialize

_MAX_POINTS = 1 << 22
_FIRST_BLOCK = 64
_EVERYWHERE = np.asarray(True)
_UFUNCS: dict[str, np.ufunc] = {
    "sum": np.add,
    "prod": np.multiply,
    "max": np.maximum,
    "min": np.minimum,
    "any": np.logical_or,
    "all": np.logical_and,
}


def build(job: Job) -> Executable:
    program = job.program.with_body(materialize(job.program.body, _is_winner))

    def bind(numbers: Sequence[Number]) -> Launch:
        values = dict(zip(job.parameters, numbers))

        def launch(arrays: tuple[Array, ...]) -> None:
            machine = _Machine(values, dict(zip(program.inputs, arrays)))
            with np.errstate(all="ignore"):
                machine.run(program.body)
                for tensor, array in zip(program.outputs, arrays[len(program.inputs) :]):
                    adds = tensor in job.adds and values[job.adds[tensor]]
                    array[...] = array + machine.arrays[tensor] if adds else machine.arrays[tensor]

        return launch

    return bind


def _is_winner(e: Expr) -> bool:
    """A gradient has one in every subscript, so on too many paths if it can fail."""
    return e.fallible and isinstance(e, Reduce) and e.kind in ("argmax", "argmin")


def split(primal: ir.Program, joint: ir.Program) -> Passes:
    return Passes(primal, recomputing(primal, joint, primal.outputs))


def stages(job: Job, architecture: str | None) -> dict[str, Callable[[], str]]:
    return {"ir": lambda: format_program(job.program.with_body(job.program.body))}


@dataclass(frozen=True)
class _Grid:
    """Values of indices, which broadcast to `shape`. Checks apply only where `active`."""

    indices: Mapping[Var, Array]
    shape: tuple[int, ...] = ()
    active: Array = field(default_factory=lambda: _EVERYWHERE)
    known: dict[Expr, Array] = field(default_factory=dict)

    def over(self, axis: Var, values: range) -> _Grid:
        """This grid with one more axis, in front."""
        index = np.arange(values.start, values.stop).reshape(-1, *[1] * len(self.shape))
        return _Grid({**self.indices, axis: index}, (len(values), *self.shape), self.active)

    def where(self, condition: Array) -> _Grid:
        """A check that passed here passes on fewer points too, but not the other way round."""
        return _Grid(self.indices, self.shape, self.active & condition, dict(self.known))

    def full(self, value: Array) -> Array:
        return np.broadcast_to(value, self.shape)


class _Machine:
    def __init__(self, values: Mapping[Param, Number], arrays: dict[Tensor, Array]) -> None:
        self.values = values
        self.arrays = arrays

    def size(self, e: Expr) -> int:
        return int(rewrite.evaluate(e, self.values))

    def run(self, body: Sequence[ir.Statement]) -> None:
        for stage in ir.stages(body):
            kind, tensor = stage.kind if isinstance(stage, ir.Scatter) else "sum", stage.tensor
            start = expressions.identity(kind, tensor.dtype).value
            shape = [self.size(extent) for extent in tensor.shape]
            self.arrays[tensor] = np.full(shape, start, tensor.dtype.numpy)
        self._block(body, {})

    def _block(self, body: Iterable[ir.Statement], steps: Mapping[Var, Array]) -> None:
        for statement in body:
            if isinstance(statement, ir.Scan):
                order = range(self.size(statement.index.extent))
                for step in reversed(order) if statement.reverse else order:
                    self._block(statement.body, {**steps, statement.index: np.asarray(step)})
            elif isinstance(statement, ir.Define):
                for grid in self._grids(statement, steps):
                    at = tuple(grid.full(grid.indices[axis]) for axis in statement.axes)
                    self.arrays[statement.tensor][at] = self.value(statement.value, grid)
            else:
                for update in statement.updates:
                    for grid in self._grids(update, steps):
                        self._scatter(statement, update, grid)

    def _grids(self, part: ir.Define | ir.Update, steps: Mapping[Var, Array]) -> Iterator[_Grid]:
        """The points of a statement, in pieces that fit in memory."""
        inner = [
            math.prod(self.size(a.extent) for a in e.axes if a.extent is not UNBOUNDED)
            for e in rewrite.walk(*part.expressions)
            if isinstance(e, Reduce)
        ]
        room = _MAX_POINTS // max([1, *inner])
        axes = [a for a in reversed(part.axes) if a not in steps and a.extent is not UNBOUNDED]
        pieces = []
        for axis in axes:
            extent = self.size(axis.extent)
            step = max(1, min(extent, room))
            pieces.append([range(n, min(n + step, extent)) for n in range(0, extent, step)])
            room //= step
        for ranges in itertools.product(*pieces):
            grid = _Grid(steps)
            for axis, values in zip(axes, ranges):
                grid = grid.over(axis, values)
            for axis in part.axes:
                if isinstance(part, ir.Update) and axis.extent is UNBOUNDED:
                    grid = grid.over(axis, range(self._length(axis, part.guard, grid)))
            yield grid

    def _length(self, axis: Var, guard: Expr, grid: _Grid) -> int:
        """How far `axis` must run. The guard limits one that is unbounded, or holds nowhere."""
        if axis.extent is not UNBOUNDED:
            return self.size(axis.extent)
        for part in expressions.conjuncts(guard):
            if part.free <= grid.indices.keys():
                grid = grid.where(self.value(part, grid))
                if not grid.active.any():
                    return 0
            elif isinstance(part, Apply) and part.op == "nonneg":
                slope, rest = algebra.split(part.args[0], axis)
                if slope.bounds[1] < 0 and rest.free <= grid.indices.keys():
                    return int(
                        np.max(np.where(grid.active, self.value(rest, grid) + 1, 0), initial=0)
                    )
        raise AssertionError("nothing limits an unbounded index")

    def _scatter(self, scatter: ir.Scatter, update: ir.Update, grid: _Grid) -> None:
        grid = grid.where(self.value(update.guard, grid))
        array = self.arrays[scatter.tensor]
        at = [grid.full(self.value(index, grid)) for index in update.indices]
        taken = grid.full(grid.active & _inside(at, array.shape))
        values = grid.full(self.value(update.value, grid))[taken]
        flat = np.ravel_multi_index([index[taken] for index in at], array.shape) if at else 0
        _UFUNCS[scatter.kind].at(array.reshape(-1), np.broadcast_to(flat, values.shape), values)

    def value(self, root: Expr, grid: _Grid) -> Array:
        def plain(e: Expr) -> bool:
            return e not in grid.known and not (isinstance(e, Reduce) or _is_lazy(e))

        for e in rewrite.walk(root, enter=plain):
            if e not in grid.known:
                grid.known[e] = np.asarray(self._node(e, grid), e.dtype.numpy)
        return grid.known[root]

    def _node(self, e: Expr, grid: _Grid) -> Array | Number:
        match e:
            case Const(value):
                return value
            case Param():
                return rewrite.evaluate(e, self.values)
            case Var():
                return grid.indices[e]
            case Reduce():
                return self._reduce(e, grid)
            case Apply(op, (first, *rest)) if _is_lazy(e):
                test = self.value(first, grid)
                taken = [~test] if op == "or" else [test, ~test]
                sides = [self.value(side, grid.where(c)) for side, c in zip(rest, taken)]
                return semantics.compute(op, e.dtype, test, *sides)
        args = [grid.known[arg] for arg in e.args]
        match e:
            case Poly():
                total: Array = np.asarray(0)
                for monomial, coefficient in e.terms.items():
                    total = total + math.prod((grid.known[a] for a in monomial), start=coefficient)
                return total
            case Apply(op):
                return semantics.compute(op, e.dtype, *args)
            case Read(tensor):
                array = self.arrays[tensor]
                inside = _inside(args, array.shape)
                found = array[tuple(np.where(inside, index, 0) for index in args)]
                return np.where(inside, found, np.zeros((), array.dtype))
        assert isinstance(e, Checked)
        inside = (args[0] >= 0) & (args[0] < args[1])
        if (wrong := grid.full(grid.active & ~inside)).any():
            raise e.site.error(*(int(grid.full(arg)[wrong][0]) for arg in args))
        return np.where(inside, args[0], 0)

    def _reduce(self, e: Reduce, outer: _Grid) -> Array:
        if not outer.indices.keys().isdisjoint(e.axes):
            return self.value(rewrite.rebind(e, {}), outer)
        if e.kind == "first":
            return self._first(e, outer)
        grid = outer
        for axis in e.axes:
            grid = grid.over(axis, range(self._length(axis, e.guard, grid)))
        guard = self.value(e.guard, grid)
        neutral = np.asarray(expressions.identity(e.kind, e.body.dtype).value, e.body.dtype.numpy)
        body = np.where(guard, self.value(e.body, grid.where(guard)), neutral)
        count = len(e.axes)
        shape = np.broadcast_shapes(body.shape, (*grid.shape[:count], *[1] * len(outer.shape)))

        def flat(value: Array) -> Array:
            order = [*reversed(range(count)), *range(count, len(shape))]
            value = np.broadcast_to(value, shape).transpose(order)
            return value.reshape(math.prod(shape[:count]), *shape[count:])

        terms = flat(body)
        if e.kind in _UFUNCS:
            wide = np.float64 if e.dtype.is_float else e.dtype.numpy
            return np.asarray(_UFUNCS[e.kind].reduce(terms.astype(wide), 0, initial=neutral.item()))
        best = _UFUNCS[e.kind[3:]].reduce(terms, 0, initial=neutral.item())
        wins = flat(guard) & ((terms == best) | (terms != terms))
        return np.asarray(wins.argmax(0) if len(wins) else 0)

    def _first(self, e: Reduce, outer: _Grid) -> Array:
        """In blocks, as the limit of a rejection sampler is far beyond where it stops."""
        (axis,) = e.axes
        extent = self.size(axis.extent)
        length, found = self._length(axis, e.guard, outer), np.full(outer.shape, extent)
        step = 1 if e.fallible else _FIRST_BLOCK
        for start in range(0, length, step):
            if not (pending := outer.active & (found == extent)).any():
                break
            grid = outer.where(pending).over(axis, range(start, min(start + step, length)))
            hits = grid.full(pending & self.value(e.guard & e.body, grid))
            found = np.where(hits.any(0), start + hits.argmax(0), found)
        return found


def _is_lazy(e: Expr) -> bool:
    lazy = isinstance(e, Apply) and e.op in ("select", "and", "or")
    return lazy and e.fallible and e.args[0].dtype is BOOL


def _inside(indices: Sequence[Array], shape: Sequence[int]) -> Array:
    inside: Array = _EVERYWHERE
    for index, extent in zip(indices, shape):
        inside = inside & (index >= 0) & (index < extent)
    return inside
