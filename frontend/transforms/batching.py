"""Batching: turns the program for one example into the program for a batch of them.

With the batch along axis 1 of `x`, and `w` the same for every example:

    norm = sum(w[k] * w[k])            norm = sum(w[k] * w[k])
    y[k] = x[k] * w[k] / norm     ->   y[b, k] = x[k, b] * w[k] / norm

A tensor that depends on a batched input gets a leading axis, and the others are computed once.
Every output gets one. Values and gradients are those of a loop over the examples, so the gradient
of an input that they share is the sum of theirs. For that, the outputs of a gradient rule that is
not linear in its cotangents also get the axis, whatever they depend on.

The batch index is the first index of each statement, which keeps it outside every ragged index
whose limits come to read it. Assertions keep their sites, so an error names an axis of the example.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace

from einsmith.dsl.diagnostics import ShapeError, Span
from einsmith.dsl.limits import MAX_INDICES
from einsmith.frontend.ir import build, reducers, rewrite
from einsmith.frontend.ir import program as ir
from einsmith.frontend.ir.nodes import ZERO, Expr, Read, Reduce, Tensor, Var
from einsmith.frontend.transforms.linearity import Kind, Linearity, NotLinearError


def batch(
    program: ir.Program, inputs: Mapping[Tensor, tuple[Tensor, int]], size: Expr, span: Span
) -> ir.Program:
    """The program for `size` examples. Like any extent, that is 0, 1, or known to be at least 2.

    `inputs` maps some inputs of `program` to the tensors that take their places, each with the
    position of its batch axis.
    """
    for output in program.outputs:
        _check_rank(output, span)
    batcher = _Batcher(inputs, _batched_tensors(program, inputs), size)
    arguments = tuple(batcher.tensor(tensor) for tensor in program.inputs)
    if size is ZERO:
        # No example runs, so none of the checks may fail.
        empty = tuple(_with_batch_axis(output, size) for output in program.outputs)
        return ir.Program(arguments, tuple(ir.zeros(output, span) for output in empty), empty)
    body = list(ir.expand(program.body, batcher.stage))
    outputs = tuple(
        batcher.broadcast(output, ir.axes_of(output), body, span) for output in program.outputs
    )
    return ir.Program(arguments, tuple(body), outputs, tuple(map(batcher.rule, program.rules)))


def _batched_tensors(program: ir.Program, inputs: Mapping[Tensor, object]) -> set[Tensor]:
    """The tensors that differ among the examples, in the body and in the gradient rules."""
    dependents: defaultdict[Tensor, list[Tensor]] = defaultdict(list)
    for body in (program.body, *(rule.body for rule in program.rules)):
        for tensor, stages in ir.readers(body).items():
            # A size is the same for all examples.
            dependents[tensor] += (t for t, s in stages.items() if not isinstance(s, ir.Measure))
    pending = list(inputs)
    for rule in program.rules:
        # A rule runs once for each example if anything that it touches is batched.
        per_example = [*rule.outputs, *rule.cotangents]
        for tensor in (*rule.outputs, *(t for pair in rule.gradients for t in pair)):
            dependents[tensor] += per_example
        if not _is_linear(rule):
            pending += per_example
    batched: set[Tensor] = set()
    while pending:
        if (tensor := pending.pop()) not in batched:
            batched.add(tensor)
            pending += dependents[tensor]
    return batched


def _is_linear(rule: ir.GradientRule) -> bool:
    """Whether the rule may run once, on the sum of the examples' cotangents.

    One that clips its cotangent may not, even where the examples share all of its inputs.
    """
    cotangents = dict.fromkeys(rule.cotangents, Kind.PARTIAL)
    try:
        linearity = Linearity(list(ir.stages(rule.body)), cotangents)
    except NotLinearError:
        return False
    return all(linearity.adds_up(gradient) for _, gradient in rule.gradients)


def _check_rank(tensor: Tensor, span: Span) -> None:
    if len(tensor.shape) >= MAX_INDICES:
        message = f"with the batch axis, `{tensor.name}` would have more than {MAX_INDICES} axes"
        raise ShapeError(message, span)


def _with_batch_axis(tensor: Tensor, size: Expr) -> Tensor:
    return replace(tensor, shape=(size, *tensor.shape))


def _indices_in_use(part: ir.Part) -> int:
    """The most indices that are bound around any expression of `part`."""
    inner: dict[Expr, int] = {}
    for e in rewrite.walk(*part.expressions, enter=lambda e: e.reduces):
        own = len(e.axes) if isinstance(e, Reduce) else 0
        inner[e] = own + max(inner[arg] for arg in e.args) if e.reduces else 0
    return len(part.axes) + max(inner.values())


class _Batcher:
    def __init__(
        self, inputs: Mapping[Tensor, tuple[Tensor, int]], batched: set[Tensor], size: Expr
    ) -> None:
        self.size = size
        self.example = Var("example", size)
        """All statements share it, so that sharding sees one batch axis in all the outputs."""
        self.places = {t: (_with_batch_axis(t, size), 0) for t in batched} | dict(inputs)
        """For each tensor that is batched, the new tensor and its batch axis."""

    def tensor(self, tensor: Tensor) -> Tensor:
        return self.places[tensor][0] if tensor in self.places else tensor

    def expression(self, root: Expr, example: Var) -> Expr:
        def rule(e: Expr) -> Expr | None:
            if not isinstance(e, Read) or e.tensor not in self.places:
                return None
            tensor, axis = self.places[e.tensor]
            return build.read(tensor, (*e.args[:axis], example.value, *e.args[axis:]))

        return rewrite.transform(root, rule)

    def stage(self, stage: ir.Stage, _: tuple[Var, ...]) -> list[ir.Statement]:
        if isinstance(stage, ir.Measure):
            example = self.example.fresh()
            if (each := self.expression(stage.value, example)) is not stage.value:
                most = build.reduce(reducers.MAX, [example], each)
                return [replace(stage, value=build.maximum(most, 1))]
        if stage.tensor not in self.places:
            return [stage]
        _check_rank(stage.tensor, stage.span)
        if any(_indices_in_use(part) >= MAX_INDICES for part in ir.parts(stage)):
            message = f"with that of the batch, more than {MAX_INDICES} indices would be in use"
            raise ShapeError(f"{message} here", stage.span)
        tensor, example = self.tensor(stage.tensor), self.example
        stage = stage.map(lambda e: self.expression(e, example))
        if isinstance(stage, ir.Assert):
            return [replace(stage, axes=(example, *stage.axes))]
        if isinstance(stage, ir.Define):
            return [replace(stage, tensor=tensor, axes=(example, *stage.axes))]
        updates = tuple(
            replace(update, axes=(example, *update.axes), indices=(example.value, *update.indices))
            for update in stage.updates
        )
        return [replace(stage, tensor=tensor, updates=updates)]

    def broadcast(
        self, tensor: Tensor, axes: tuple[Var, ...], body: list[ir.Statement], span: Span
    ) -> Tensor:
        """`tensor` with a leading batch axis. If it has none, `body` takes a copy that does."""
        if tensor in self.places:
            return self.tensor(tensor)
        result = _with_batch_axis(tensor, self.size)
        element = build.read(tensor, (axis.value for axis in axes))
        body.append(ir.Define(result, (self.example, *axes), element, span))
        return result

    def total(
        self, tensor: Tensor, axes: tuple[Var, ...], body: list[ir.Statement], span: Span
    ) -> Tensor:
        """The sum of `tensor` over the examples, whose definition `body` takes."""
        result, example = replace(tensor), self.example.fresh()
        term = self.expression(build.read(tensor, (axis.value for axis in axes)), example)
        body.append(ir.Define(result, axes, build.reduce(reducers.SUM, [example], term), span))
        return result

    def rule(self, rule: ir.GradientRule) -> ir.GradientRule:
        body, gradients = list(ir.expand(rule.body, self.stage)), []
        if not any(output in self.places for output in rule.outputs):
            return replace(rule, body=tuple(body))
        # In a scan, every statement of a rule must have the scan's index among its axes.
        defined = {s.tensor: s.axes for s in rule.body if isinstance(s, ir.Define)}
        for tensor, gradient in rule.gradients:
            axes = defined.get(gradient) or ir.axes_of(gradient)
            fitted = self.broadcast if tensor in self.places else self.total
            gradients.append((self.tensor(tensor), fitted(gradient, axes, body, rule.span)))
        return replace(
            rule,
            outputs=tuple(map(self.tensor, rule.outputs)),
            cotangents=tuple(map(self.tensor, rule.cotangents)),
            body=tuple(body),
            gradients=tuple(gradients),
        )
