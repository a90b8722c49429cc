"""The statements of the tensor IR.

Each tensor is written by one statement. A statement inside a scan has the scan's index among its
axes, and the scan, not the statement, runs over it. Only an `Assert` can fail.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace

from einsmith.dsl.diagnostics import Span
from einsmith.frontend.ir import build, rewrite
from einsmith.frontend.ir.dtypes import BOOL
from einsmith.frontend.ir.nodes import (
    FALSE,
    TRUE,
    ZERO,
    DataSize,
    Expr,
    Read,
    Reducer,
    Tensor,
    Var,
    const,
    limits,
)
from einsmith.frontend.ir.sites import Site
from einsmith.frontend.lazy import lazy

Rewrite = Callable[[Expr], Expr]


class _Part:
    """One loop nest."""

    axes: tuple[Var, ...]

    @property
    def expressions(self) -> list[Expr]:
        raise NotImplementedError

    @lazy
    def sources(self) -> frozenset[Tensor]:
        """The tensors that it reads, and those that its sizes come from."""
        read = frozenset(read.tensor for read in rewrite.reads(*self.expressions))
        return read.union(*(e.measures for e in (*self.axes, *self.expressions)))


@dataclass(frozen=True, eq=False)
class Define(_Part):
    """`tensor[axes] = value`"""

    tensor: Tensor
    axes: tuple[Var, ...]
    value: Expr
    span: Span

    @property
    def expressions(self) -> list[Expr]:
        return [self.value]

    def map(self, change: Rewrite) -> Define:
        return replace(self, value=change(self.value))

    def element(self) -> Expr:
        """A read of the element that is being defined."""
        return build.read(self.tensor, (axis.value for axis in self.axes))

    def at(self, indices: Sequence[Expr]) -> Expr:
        """What a read at `indices` gives."""
        inside = build.in_range(indices, self.tensor.shape)
        return build.where(inside, rewrite.substitute(self.value, dict(zip(self.axes, indices))))


@dataclass(frozen=True, eq=False)
class Measure(Define):
    """Defines `size.tensor`, and so gives `size` its value. It stands outside every scan."""

    size: DataSize


def _mapped(axes: Sequence[Var], change: Rewrite) -> tuple[tuple[Var, ...], Rewrite]:
    """`axes` with a `change` to their limits, and that change for the expressions under them."""
    axes, renamed = rewrite.with_limits(axes, list(map(change, limits(axes))))
    return axes, (lambda e: rewrite.substitute(change(e), renamed)) if renamed else change


@dataclass(frozen=True, eq=False)
class Update(_Part):
    """Combine `value` into `indices` for all `axes` where `guard` holds and they are in range."""

    axes: tuple[Var, ...]
    indices: tuple[Expr, ...]
    value: Expr
    guard: Expr = TRUE

    @property
    def expressions(self) -> list[Expr]:
        return [*self.indices, self.value, self.guard, *limits(self.axes)]

    @property
    def empty(self) -> bool:
        return self.guard is FALSE or any(axis.bound is ZERO for axis in self.axes)

    def map(self, change: Rewrite) -> Update:
        axes, change = _mapped(self.axes, change)
        return Update(
            axes, tuple(map(change, self.indices)), change(self.value), change(self.guard)
        )


@dataclass(frozen=True, eq=False)
class Scatter:
    """`tensor` starts at the identity of `reducer` (sum, max or min), then takes the updates.

    In a scan it starts once, before the first step, and an element is read only after its last
    update.
    """

    tensor: Tensor
    reducer: Reducer
    updates: tuple[Update, ...]
    span: Span

    @property
    def expressions(self) -> list[Expr]:
        return [e for update in self.updates for e in update.expressions]

    def map(self, change: Rewrite) -> Scatter:
        return replace(self, updates=tuple(update.map(change) for update in self.updates))


@dataclass(frozen=True, eq=False)
class Stop(Scatter):
    """The early exit of the scan around it: a scatter that finds the last step to run.

        last[] min= t for t < L if (converged | t == L - 1)

    Its tensor has an axis for each outer scan, and one for each batch of examples that stop by
    themselves. The scan ends after the step at which all of its examples have stopped. Whether a
    step is past `last` may be asked at any time, since no update changes the answer.
    """

    @property
    def update(self) -> Update:
        (update,) = self.updates
        return update

    @property
    def last(self) -> Expr:
        """Its result, in terms of the axes of `update`."""
        return build.read(self.tensor, self.update.indices)


@dataclass(frozen=True, eq=False)
class Assert(_Part):
    """The run fails unless `0 <= index < extent` for all `axes` where `guard` holds.

        y[i] = where(keep[i], x[ids[i]], 0)   is   assert 0 <= ids[i] < N for i if keep[i]
                                                   y[i] = select(keep[i], x[clamp(ids[i], N)], 0)

    No statement's memory safety rests on it, and no pass removes it for want of a reader. A loop
    whose length comes from data must run after the assertions above it, though, as a range that
    they would refuse may be endless.
    """

    axes: tuple[Var, ...]
    index: Expr
    extent: Expr
    guard: Expr
    site: Site
    tensor: Tensor = field(default_factory=lambda: Tensor("assert", BOOL, ()))
    """A token that is never stored or read. Passes know a stage by its tensor."""

    @property
    def span(self) -> Span:
        return self.site.span

    @property
    def expressions(self) -> list[Expr]:
        return [self.index, self.extent, self.guard, *limits(self.axes)]

    @property
    def violated(self) -> Expr:
        return ~build.in_range([self.index], [self.extent])

    @property
    def empty(self) -> bool:
        """Whether it plainly cannot fail."""
        return self.guard & self.violated is FALSE or any(a.bound is ZERO for a in self.axes)

    def map(self, change: Rewrite) -> Assert:
        axes, change = _mapped(self.axes, change)
        index, extent, guard = map(change, (self.index, self.extent, self.guard))
        return replace(self, axes=axes, index=index, extent=extent, guard=guard)


@dataclass(frozen=True, eq=False)
class Scan:
    index: Var
    reverse: bool
    body: tuple[Statement, ...]
    span: Span

    @property
    def expressions(self) -> list[Expr]:
        return [e for statement in self.body for e in statement.expressions]

    @property
    def stop(self) -> Stop | None:
        return next((s for s in self.body if isinstance(s, Stop)), None)

    def map(self, change: Rewrite) -> Scan:
        return replace(self, body=tuple(statement.map(change) for statement in self.body))


Stage = Define | Scatter | Assert
Statement = Stage | Scan
Part = Define | Update | Assert


@dataclass(frozen=True, eq=False)
class GradientRule:
    """A `grad` block: given the `cotangents` of `outputs`, `body` defines the inputs' gradients."""

    outputs: tuple[Tensor, ...]
    cotangents: tuple[Tensor, ...]
    body: tuple[Statement, ...]
    gradients: tuple[tuple[Tensor, Tensor], ...]
    """Pairs of an input and its gradient."""
    name: str
    span: Span


@dataclass(frozen=True, eq=False)
class Program:
    inputs: tuple[Tensor, ...]
    body: tuple[Statement, ...]
    outputs: tuple[Tensor, ...]
    rules: tuple[GradientRule, ...] = ()

    def with_body(self, body: Iterable[Statement]) -> Program:
        """This program with another body, less what no output and no assertion needs."""
        body = tuple(body)
        return replace(self, body=prune(body, [*self.outputs, *assertions(body)]))

    def computing(self, outputs: Sequence[Tensor]) -> Program:
        """This program with other outputs, less the assertions that do not concern those."""
        dropped = set(assertions(self.body)).difference(assertions_for(self.body, outputs))
        body = expand(self.body, lambda stage, _: [] if stage.tensor in dropped else [stage])
        return replace(self, body=body, outputs=tuple(outputs))


def define(name: str, axes: Iterable[Var], value: Expr, span: Span) -> Define:
    """The definition of a new tensor."""
    axes = tuple(axes)
    shape = tuple(axis.extent for axis in axes)
    bounds = min(0, value.bounds[0]), max(0, value.bounds[1])
    return Define(Tensor(name, value.dtype, shape, bounds), axes, value, span)


def axes_of(tensor: Tensor) -> tuple[Var, ...]:
    return tuple(Var(f"i{n}", extent) for n, extent in enumerate(tensor.shape))


def copy(source: Tensor, target: Tensor, span: Span) -> Define:
    """Define `target` as `source`, converted."""
    axes = axes_of(target)
    value = build.read(source, (axis.value for axis in axes))
    return Define(target, axes, build.cast(value, target.dtype), span)


def zeros(tensor: Tensor, span: Span) -> Define:
    return Define(tensor, axes_of(tensor), const(0, tensor.dtype), span)


def stages(body: Iterable[Statement]) -> Iterator[Stage]:
    for stage, _ in stages_in_scans(body):
        yield stage


def stages_in_scans(
    body: Iterable[Statement], scans: tuple[Scan, ...] = ()
) -> Iterator[tuple[Stage, tuple[Scan, ...]]]:
    """Each stage, with the scans around it, outermost first."""
    for statement in body:
        if isinstance(statement, Scan):
            yield from stages_in_scans(statement.body, (*scans, statement))
        else:
            yield statement, scans


def stopping_scans(body: Iterable[Statement]) -> Iterator[tuple[Scan, Stop]]:
    """The scans that may end early, each before those inside it."""
    for scan in (statement for statement in body if isinstance(statement, Scan)):
        if stop := scan.stop:
            yield scan, stop
        yield from stopping_scans(scan.body)


def dimension_along(stage: Stage, index: Var) -> int | None:
    """The dimension of the stage's tensor that has an element for each value of `index`."""
    if isinstance(stage, Define):
        return stage.axes.index(index) if index in stage.axes else None
    updates = stage.updates if isinstance(stage, Scatter) else ()
    dimensions = range(len(stage.tensor.shape) if updates else 0)
    return next((n for n in dimensions if all(u.indices[n] is index for u in updates)), None)


def expand(
    body: Iterable[Statement],
    rule: Callable[[Stage, tuple[Var, ...]], Iterable[Statement]],
    steps: tuple[Var, ...] = (),
) -> tuple[Statement, ...]:
    """Replace each stage by what `rule` gives for it and the indices of the scans around it."""
    result: list[Statement] = []
    for statement in body:
        if not isinstance(statement, Scan):
            result += rule(statement, steps)
        elif inner := expand(statement.body, rule, (*steps, statement.index)):
            result.append(replace(statement, body=inner))
    return tuple(result)


def parts(stage: Stage) -> Sequence[Part]:
    """The loop nests of a stage."""
    return stage.updates if isinstance(stage, Scatter) else [stage]


def assertions(body: Iterable[Statement]) -> list[Tensor]:
    """Their tokens, which count among the results of a program."""
    return [stage.tensor for stage in stages(body) if isinstance(stage, Assert)]


def written(statement: Statement) -> list[Tensor]:
    return [stage.tensor for stage in stages([statement])]


def reads(statement: Statement) -> list[Read]:
    return rewrite.reads(*statement.expressions)


def sources(statement: Statement) -> set[Tensor]:
    found: set[Tensor] = set()
    for stage in stages([statement]):
        found.update(*(part.sources for part in parts(stage)))
        if isinstance(stage, Scatter):
            found.update(*(extent.measures for extent in stage.tensor.shape))
    return found


def excerpt(body: Sequence[Statement], outputs: Iterable[Tensor]) -> Program:
    """Some statements as a program of their own, whose inputs are what they need from the rest."""
    own = (tensor for statement in body for tensor in written(statement))
    inputs = {tensor for statement in body for tensor in sources(statement)}.difference(own)
    return Program(tuple(inputs), tuple(body), tuple(outputs))


def readers(body: Iterable[Statement]) -> defaultdict[Tensor, dict[Tensor, Stage]]:
    """For each tensor, the stages that read it, in order and by their own tensors."""
    found: defaultdict[Tensor, dict[Tensor, Stage]] = defaultdict(dict)
    for stage in stages(body):
        for tensor in sources(stage):
            found[tensor][stage.tensor] = stage
    return found


def needed(
    body: Iterable[Statement], roots: Iterable[Tensor], given: Iterable[Tensor] = ()
) -> set[Tensor]:
    """The tensors that `roots` depend on, themselves included. It does not look behind `given`."""
    body, leaves = tuple(body), set(given)
    stops: defaultdict[Tensor, list[Tensor]] = defaultdict(list)
    for scan, stop in stopping_scans(body):
        for tensor in written(scan):
            stops[tensor].append(stop.tensor)
    producers = {stage.tensor: stage for stage in stages(body) if stage.tensor not in leaves}
    found: set[Tensor] = set()
    pending = list(roots)
    while pending:
        tensor = pending.pop()
        if tensor not in found:
            found.add(tensor)
            if tensor in producers:
                pending += (*sources(producers[tensor]), *stops.get(tensor, ()))
    return found


def assertions_for(
    body: Sequence[Statement], roots: Iterable[Tensor], given: Sequence[Tensor] = ()
) -> list[Tensor]:
    """The assertions that share data with `roots`, or that read none.

    The gradient of `y[i] = x[ids[i]] + w[i]` by `x` must check `ids`. That by `w` need not have it.
    """
    checks = [stage for stage in stages(body) if isinstance(stage, Assert)]
    if not checks:
        return []
    related = needed(body, roots, given)
    # A scan's stage may read a later one, so it can take several passes.
    count = 0
    while count < (count := len(related)):
        derived = (stage for stage in stages(body) if stage.tensor not in given)
        related.update(s.tensor for s in derived if not related.isdisjoint(sources(s)))
    return [check.tensor for check in checks if check.tensor in related or not check.sources]


def prune(
    body: Sequence[Statement], roots: Iterable[Tensor], given: Sequence[Tensor] = ()
) -> tuple[Statement, ...]:
    """The statements that compute `roots` from `given`."""
    live = needed(body, roots, given).difference(given)
    return expand(body, lambda stage, _: [stage] if stage.tensor in live else [])
