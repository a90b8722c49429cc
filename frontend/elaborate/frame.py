"""The state of one call of an op while its statements are elaborated."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace

from einsmith.dsl import syntax as s
from einsmith.dsl.diagnostics import CompileError, Error, ShapeError, Span
from einsmith.dsl.limits import MAX_INDICES
from einsmith.frontend.elaborate.assertions import Assertions, can_defer
from einsmith.frontend.elaborate.checks import Checks, Deferred
from einsmith.frontend.elaborate.scope import Scope, Step
from einsmith.frontend.elaborate.values import TensorValue, check_holds
from einsmith.frontend.ir import program as ir
from einsmith.frontend.ir import reducers
from einsmith.frontend.ir.dtypes import DType
from einsmith.frontend.ir.nodes import Expr, Tensor


@dataclass(eq=False)
class Frame:
    """Calls are inlined, so a frame shares `body`, `rules` and `assertions` with its caller's."""

    scope: Scope
    body: list[ir.Statement]
    rules: list[ir.GradientRule]
    assertions: Assertions
    source: Sequence[s.Node] = ()
    """The op's body, or its `grad` block's."""
    declared: dict[str, TensorValue] = field(default_factory=dict)
    """The types of outputs and of `let`."""
    assigned: set[str] = field(default_factory=set)
    scatters: dict[str, ir.Scatter] = field(default_factory=dict)
    """For each name, the statement of `body` that holds its updates so far."""
    scattered: set[str] = field(default_factory=set)
    """The names that some statement scatters into, even in a branch that is not taken."""
    steps: dict[s.Scan, Step] = field(default_factory=dict)
    """The index of each scan, which is the same in every pass over it."""
    converged: bool = True
    """Whether this pass over a scan has found its tensors as the last pass left them."""
    without_range: list[s.Binder] = field(default_factory=list)
    """The indices for which this pass over a scan has found no range."""
    postponed: list[Error] = field(default_factory=list)
    """Why this pass over a scan could not make some calls. A later pass may know enough."""
    hoisted: list[ir.Statement] = field(default_factory=list)
    """What the calls in a scan compute alike at every step. It goes before the outermost scan."""
    stepped: set[Tensor] = field(default_factory=set)
    """The other tensors of those calls, which stay in the scan."""
    views: list[ir.Define] = field(default_factory=list)
    """The slices that are passed to a call, which need no tensors of their own."""

    def tensor(self, name: s.Name) -> TensorValue:
        value = self.scope.lookup(name)
        assert isinstance(value, TensorValue)
        return value

    def declare(self, name: str, value: TensorValue, span: Span) -> None:
        _check_rank(name, value, span)
        self.declared[name] = value
        if name in self.scattered and name not in self.scope.recurrent:
            # It reads as zero until something is scattered into it.
            zeros = ir.Scatter(replace(value.tensor), reducers.SUM, (), span)
            self.body.append(zeros)
            self.scope.assign(name, replace(value, tensor=zeros.tensor))

    def mark_assigned(self, target: s.Name) -> None:
        if target.text in self.assigned:
            raise CompileError(f"`{target.text}` is assigned twice", target.span)
        self.assigned.add(target.text)

    def assign(self, name: str, value: TensorValue, left: Sequence[Expr | None]) -> TensorValue:
        """Give `name` its value. `left` has, for each axis, the index that runs along it.

        In a scan, statements above have read the tensor of the last pass. If the type is the same,
        that tensor is kept, and the value that is returned is the one to write to.
        """
        if recurrent := self.scope.recurrent.get(name):
            last = recurrent.value
            if last and replace(value, tensor=last.tensor) == last:
                value = replace(last, deferred=None)
            else:
                self.converged = False
            recurrent.value, recurrent.defined = value, True
            recurrent.steps = tuple((step, left.index(step.index)) for step in self.scope.steps)
        self.scope.assign(name, value)
        return value

    def append(self, definition: ir.Define, needed: Checks, final: bool) -> Deferred | None:
        """Add a definition after the assertions that it needs, or else leave those to its readers.

        A `final` definition leaves none.
        """
        deferred = None
        if needed and not final and can_defer(definition.value, needed):
            deferred = Deferred(definition.axes, needed, bool(self.scope.steps))
        else:
            self.body += self.assertions.before(definition.tensor, needed, definition.axes)
        self.body.append(definition)
        return deferred

    def store(
        self, name: str, value: TensorValue, dtype: DType, span: Span, final: bool = False
    ) -> TensorValue:
        """Append a copy of `value`, converted to `dtype`."""
        _check_rank(name, value, span)
        check_holds(dtype, value, f"`{name}`", span)
        tensor = Tensor(name, dtype, value.shape)
        axes = ir.axes_of(tensor)
        element = value.read(tuple(axis.value for axis in axes))
        definition = ir.Define(tensor, axes, element.stored(dtype), span)
        deferred = self.append(definition, element.checks_as(dtype), final)
        return TensorValue(tensor, dtype, tensor.shape, deferred=deferred)


ElaborateBlock = Callable[[Frame, Iterable[s.Node]], None]
"""Given to the modules for statements that hold other statements."""


def _check_rank(name: str, value: TensorValue, span: Span) -> None:
    if len(value.shape) > MAX_INDICES:
        raise ShapeError(f"`{name}` would have more than {MAX_INDICES} axes", span)
