"""Turns the statements of an op, and of the ops that it calls, into a tensor program."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from einsmith.dsl import syntax as s
from einsmith.dsl.diagnostics import CompileError, Error, ShapeError, Span, add_note
from einsmith.dsl.limits import MAX_INDICES
from einsmith.frontend.elaborate import checks, expressions, reads, signature
from einsmith.frontend.elaborate.assertions import Assertions, can_defer
from einsmith.frontend.elaborate.checks import Checks, Deferred
from einsmith.frontend.elaborate.inference import Use, uses_in
from einsmith.frontend.elaborate.linked_ranges import linked_extents
from einsmith.frontend.elaborate.ranges import checks_over
from einsmith.frontend.elaborate.scope import Recurrent, Scope, Step
from einsmith.frontend.elaborate.sizes import Sizes
from einsmith.frontend.elaborate.values import (
    Scalar,
    TensorValue,
    Value,
    as_scalar,
    depends_on_data,
    describe,
    truth,
    weak,
)
from einsmith.frontend.ir import build, reducers
from einsmith.frontend.ir import program as ir
from einsmith.frontend.ir.dtypes import BOOL, F32, DType
from einsmith.frontend.ir.nodes import TRUE, ZERO, Expr, Tensor, Var
from einsmith.frontend.sema import indices
from einsmith.frontend.sema.check import no_range
from einsmith.frontend.sema.units import Unit

_MAX_PASSES = 12


def elaborate(
    unit: Unit, op: s.Operator, arguments: Mapping[str, Tensor | Value], sizes: Sizes
) -> ir.Program:
    """The program for `op`. Its inputs are the tensors among `arguments`, in their order."""
    inputs = tuple(value for value in arguments.values() if isinstance(value, Tensor))
    values = {
        name: TensorValue(v, v.dtype, v.shape) if isinstance(v, Tensor) else v
        for name, v in arguments.items()
    }
    frame = _Frame(signature.bind(unit, op, values, sizes), [], [], Assertions())
    outputs = []
    for output, value in zip(op.outputs, frame.run(op)):
        dtype = F32 if value.weak and value.dtype.is_float else value.dtype
        outputs.append(frame.store(output.name.text, value, dtype, output.span, final=True).tensor)
    program = ir.Program(inputs, tuple(frame.body), tuple(outputs), tuple(frame.rules))
    return frame.assertions.only_needed(program)


class _Frame:
    """One call of an op. It appends to `body` and `rules`, which its caller shares."""

    def __init__(
        self,
        scope: Scope,
        body: list[ir.Statement],
        rules: list[ir.GradientRule],
        assertions: Assertions,
    ) -> None:
        self.scope = scope
        self.body = body
        self.rules = rules
        self.assertions = assertions
        self.declared: dict[str, TensorValue] = {}
        self.scatters: dict[str, ir.Scatter] = {}
        self.assigned: set[str] = set()
        self.scattered: set[str] = set()
        """The names that some statement scatters into, be it in a branch that is not taken."""
        self.steps: dict[s.Scan, Step] = {}
        self.settled = True
        """Whether this pass over a scan has found its tensors as the last pass left them."""
        self.source: Sequence[s.Node] = ()
        """The op's body, or its `grad` block's."""
        self.unranged: list[s.Binder] = []
        """The indices for which this pass over a scan has found no range."""

    def run(self, op: s.Operator) -> list[TensorValue]:
        gradient = self.scope.unit.gradients.get(op.name.text)
        for node in s.walk(op) if not gradient else [*s.walk(op), *s.walk(gradient)]:
            if isinstance(node, s.Scatter):
                self.scattered.add(node.target.base.span.text)
        # Preconditions come first, as an output's type may not make sense without them.
        leading = next((n for n, x in enumerate(op.body) if not isinstance(x, s.Require)), 0)
        self.source = op.body
        self._block(op.body[:leading])
        for output in op.outputs:
            if output.type:
                name = output.name.text
                self._declare(name, signature.declared(name, output.type, self.scope), output.span)
        self._block(op.body[leading:])
        if gradient:
            self._gradient_rule(op, gradient)
        return [self._tensor(output.name) for output in op.outputs]

    def _tensor(self, name: s.Name) -> TensorValue:
        value = self.scope.lookup(name)
        assert isinstance(value, TensorValue)
        return value

    def store(
        self, name: str, value: TensorValue, dtype: DType, span: Span, final: bool = False
    ) -> TensorValue:
        """A copy of `value`, converted to `dtype`. A `final` one leaves no checks to its readers."""
        _check_rank(name, value, span)
        tensor = Tensor(name, dtype, value.shape)
        axes = ir.axes_of(tensor)
        element = value.read(tuple(axis.value for axis in axes))
        definition = ir.Define(tensor, axes, element.stored(dtype), span)
        deferred = self._append(definition, element.checks_as(dtype), final)
        return TensorValue(tensor, dtype, tensor.shape, deferred=deferred)

    def _append(self, definition: ir.Define, needed: Checks, final: bool) -> Deferred | None:
        """Add a definition after the assertions that it needs, or else defer those."""
        deferred = None
        if needed and not final and can_defer(definition.value, needed):
            deferred = Deferred(definition.axes, needed, bool(self.scope.steps))
        else:
            self.body += self.assertions.before(definition.tensor, needed, definition.axes)
        self.body.append(definition)
        return deferred

    # Statements

    def _block(self, body: Iterable[s.Node]) -> None:
        for statement in body:
            self._statement(statement)

    def _statement(self, statement: s.Node) -> None:
        scope = self.scope
        match statement:
            case s.Assign(target, tuple() as binders, value):
                self._define(target, binders, value)
            case s.Assign(target, None, value):
                self._assign_whole(target, self._whole(value, target.text)[0])
            case s.Unpack(targets, value):
                for target, result in zip(targets, self._whole(value, targets[0].text)):
                    self._assign_whole(target, result)
            case s.Scatter():
                self._scatter(statement)
            case s.Let(name, type_) if name.text not in self.assigned:
                self._declare(name.text, signature.declared(name.text, type_, scope), name.span)
            case s.Let(name):
                raise CompileError(f"`{name.text}` is declared after it is assigned", name.span)
            case s.Const(name, value):
                scope.names.maps[-1][name.text] = self._constant(value)
            case s.If(condition, then, otherwise):
                self._block(then if expressions.decide(condition, scope) else otherwise)
            case s.Require(condition, message) if not expressions.decide(condition, scope):
                message = message or f"the requirement `{condition.span.text}` does not hold"
                raise ShapeError(message, condition.span, note=scope.values_in(condition))
            case s.Scan():
                (self._pass_over if scope.steps else self._scan)(statement)

    def _constant(self, node: s.Node) -> Value:
        value = expressions.evaluate(node, self.scope)
        if depends_on_data(value):
            note = "without `const`, it is a tensor"
            raise CompileError("a constant cannot depend on data", node.span, note=note)
        return value

    def _declare(self, name: str, value: TensorValue, span: Span) -> None:
        _check_rank(name, value, span)
        self.declared[name] = value
        if name in self.scattered and name not in self.scope.recurrent:
            # It reads as zero until something is scattered into it.
            zeros = ir.Scatter(replace(value.tensor), reducers.SUM, (), span)
            self.body.append(zeros)
            self.scope.names.maps[-1][name] = replace(value, tensor=zeros.tensor)

    def _claim(self, target: s.Name) -> None:
        if target.text in self.assigned:
            raise CompileError(f"`{target.text}` is assigned twice", target.span)
        self.assigned.add(target.text)

    def _publish(self, name: str, value: TensorValue, left: Sequence[Expr | None]) -> TensorValue:
        """Give `name` its value. `left` has, for each axis, the index that runs along it."""
        if recurrent := self.scope.recurrent.get(name):
            last = recurrent.value
            if last and replace(value, tensor=last.tensor) == last:
                value = replace(last, deferred=None)
            else:
                self.settled = False
            recurrent.value, recurrent.defined = value, True
            recurrent.steps = tuple((step, left.index(step.index)) for step in self.scope.steps)
        self.scope.names.maps[-1][name] = value
        return value

    def _define(self, target: s.Name, binders: Sequence[s.Binder], node: s.Node) -> None:
        name, scope = target.text, self.scope
        self._claim(target)
        uses = uses_in([node], scope)
        declared = self.declared.get(name)
        if declared:
            left = tuple(map(indices.as_subscript, binders))
            uses.insert(0, Use(name, declared, left, target.span))
        steps = {step.index.name: step.index for step in scope.steps}
        own = [binder for binder in binders if binder.name not in steps]
        bound = expressions.bind(own, uses, scope, self._linked_extents)
        for binder in binders:
            if not all(index.is_static for index in bound.ranges.get(binder.name, ())):
                note = "shapes depend on sizes and attributes, never on data or indices"
                raise CompileError(
                    "this size is not known before the op runs", binder.span, note=note
                )
        groups = [
            [steps[b.name]] if b.name in steps else [r.axis for r in bound.ranges[b.name]]
            for b in binders
        ]
        axes = [axis for group in groups for axis in group]
        shape = tuple(axis.extent for axis in axes)
        packs = tuple(len(group) for group, binder in zip(groups, binders) if binder.pack)
        element = expressions.scalar(node, bound.scope)
        if recurrent := scope.recurrent.get(name):
            owners = (binder for binder, group in zip(binders, groups) for _ in group)
            guessed = frozenset(n for n, binder in enumerate(owners) if binder in bound.guessed)
            self.settled &= guessed == recurrent.guessed
            recurrent.guessed = guessed
        if declared:
            self._check_shape(target, shape, declared)
        value, stored = _holder(name, element, shape, declared)
        # What a scan's tensors hold depends on their own earlier steps.
        below_one = element.below_one and value.dtype.is_float and not scope.steps
        value = replace(value, packs=packs or value.packs, below_one=below_one)
        value = self._publish(name, value, axes)
        definition = ir.Define(value.tensor, tuple(axes), stored, target.span)
        needed = checks.union(*(r.checks for r in bound.all), element.checks_as(value.dtype))
        # A read above the definition comes too early to learn of its checks.
        if deferred := self._append(definition, needed, bool(recurrent and recurrent.read_early)):
            scope.names.maps[-1][name] = value = replace(value, deferred=deferred)
            if recurrent:
                recurrent.value = value

    def _linked_extents(self, binder: s.Binder) -> tuple[Expr, ...] | None:
        extents = linked_extents(binder, self.source, self.declared, self.scope)
        self.unranged += [binder] * (extents is None)
        return extents

    def _check_shape(self, target: s.Name, shape: tuple[Expr, ...], declared: TensorValue) -> None:
        sizes = self.scope.sizes
        if len(shape) != len(declared.shape) or not all(map(sizes.equal, shape, declared.shape)):
            message = f"`{target.text}` is declared {declared.describe(sizes)}"
            found = [sizes.peek(extent) for extent in shape]
            raise ShapeError(f"{message}, but this gives it the shape {found}", target.span)

    def _scatter(self, statement: s.Scatter) -> None:
        target, scope = statement.target.base, self.scope
        assert isinstance(target, s.Name)
        name, declared = target.text, self.declared.get(target.text)
        if declared is None:
            raise CompileError(f"`{name}` needs a declared type before a scatter", target.span)
        kind = "max" if declared.dtype is BOOL and statement.kind == "sum" else statement.kind
        reducer = reducers.BY_NAME[kind]
        dtype = declared.dtype.computed if declared.dtype.is_float else declared.dtype
        update, left, needed = self._update(
            statement, Use(name, declared, (), statement.target.span), dtype
        )
        earlier = self.scatters.get(name)
        if name in scope.read and name not in scope.recurrent:
            raise CompileError(f"this adds to `{name}` after it has been read", target.span)
        if earlier is None:
            self._claim(target)
            tensor = Tensor(name, dtype, declared.shape)
            value = replace(declared, tensor=tensor, rounds=dtype is not declared.dtype)
            earlier = ir.Scatter(self._publish(name, value, left).tensor, reducer, (), target.span)
        elif (
            earlier.reducer is not reducer
            or earlier not in self.body
            or _read_since(earlier, self.body)
        ):
            note = (
                "the scatters into a tensor are of one kind, in one scan or none, before any read"
            )
            raise CompileError(f"`{name}` is assigned twice", target.span, note=note)
        else:
            self.body.remove(earlier)
        self.scatters[name] = replace(earlier, updates=(*earlier.updates, update))
        steps = [step.index for step in scope.steps]
        self.body += [*self.assertions.before(earlier.tensor, needed, steps), self.scatters[name]]

    def _update(
        self, statement: s.Scatter, target: Use, dtype: DType
    ) -> tuple[ir.Update, list[Expr | None], Checks]:
        scope = self.scope
        target = replace(target, subscripts=statement.target.subscripts)
        parts = [
            *target.subscripts,
            statement.value,
            *([statement.guard] if statement.guard else []),
        ]
        limits = [limit for binder in statement.binders for limit in binder.children()]
        named = {*scope.names, *scope.recurrent, *(binder.name for binder in statement.binders)}
        binders = [*indices.implicit_binders([*parts, *limits], named), *statement.binders]
        bound = expressions.bind(binders, [target, *uses_in([*parts, *limits], scope)], scope)
        guard = expressions.scalar(statement.guard, bound.scope) if statement.guard else weak(TRUE)
        inner = bound.scope.assuming([truth(guard)])
        at = reads.checked(target, expressions.subscripts(target.subscripts, inner), inner)
        element = expressions.scalar(statement.value, inner)
        value = element.to(target.tensor.dtype) if dtype.is_float else element.stored(dtype)
        axes = (*(step.index for step in scope.steps), *(r.axis for r in bound.all))
        steps = {step.index.name: step.index for step in scope.steps}
        left: list[Expr | None] = [
            steps.get(item.text) if isinstance(item, s.Name) else None
            for _, item in expressions.spread(target.subscripts, inner)
        ]
        needed = checks.union(*(index.checks for index in at), element.checks_as(dtype))
        needed = checks.union(guard.checks, checks.under(truth(guard), needed))
        condition = build.all_of([*(index.guard for index in bound.all), truth(guard)])
        update = ir.Update(axes, tuple(index.expr for index in at), value, condition)
        return update, left, checks_over(bound.all, needed)

    # Scans

    def _scan(self, statement: s.Scan) -> None:
        """A scan's tensors are read before they are defined, so repeat until their types settle."""
        outside = self.scope
        names = [name.text for name in indices.assigned_names(statement.body)]
        self.scope = replace(outside, recurrent={name: Recurrent() for name in names})
        length, assigned, scatters = len(self.body), self.assigned, self.scatters
        for _ in range(_MAX_PASSES):
            del self.body[length:]
            self.assigned, self.scatters, self.settled = set(assigned), dict(scatters), True
            self.unranged = []
            for tensor in self.scope.recurrent.values():
                tensor.defined = False
            self._pass_over(statement)
            # Those that no branch defines are not tensors of this scan after all.
            for name in [n for n, tensor in self.scope.recurrent.items() if not tensor.defined]:
                del self.scope.recurrent[name]
            if self.settled and self.unranged:
                raise no_range(self.unranged[0])
            if self.settled:
                self.scope = outside
                return
        raise CompileError("the types and shapes of this scan depend on themselves", statement.span)

    def _pass_over(self, statement: s.Scan) -> None:
        outside, body = self.scope, self.body
        extent = outside.size(expressions.scalar(statement.stop, outside), statement.stop.span)
        step = Step(Var(statement.index.text, extent), statement.reverse)
        step = self.steps.setdefault(statement, step)
        inside = outside.with_names({statement.index.text: weak(step.index.value)})
        inside = inside.inside(1, statement.index.span)
        if extent is ZERO:
            inside = inside.assuming([~TRUE])
        self.scope, self.body = replace(inside, steps=(*outside.steps, step)), []
        self._block(statement.body)
        body.append(ir.Scan(step.index, step.reverse, tuple(self.body), statement.span))
        self.scope, self.body = outside, body

    # Whole tensors

    def _whole(self, node: s.Node, name: str) -> list[TensorValue]:
        """The tensors that `node` gives: the outputs of a call, or one tensor."""
        values = self._argument(node)
        return [self._as_tensor(value, name, node.span) for value in values]

    def _argument(self, node: s.Node) -> Sequence[Value]:
        if isinstance(node, s.Call) and not self.scope.unit.is_builtin(
            node.callee.text, whole=True
        ):
            if not isinstance(self.scope.names.get(node.callee.text), DType):
                unit, callee = self.scope.unit.resolve(node.callee)
                if isinstance(callee, s.Operator):
                    return self._call(unit, callee, node)
        return [expressions.evaluate(node, self.scope)]

    def _as_tensor(self, value: Value, name: str, span: Span) -> TensorValue:
        if isinstance(value, TensorValue):
            return value
        if isinstance(value, tuple):
            note = f"to name it, write `const {name} = …`"
            raise CompileError(f"this is {describe(value)}, not a tensor", span, note=note)
        element = as_scalar(value, span)
        holder, stored = _holder(name, element, (), None)
        definition = ir.Define(holder.tensor, (), stored, span)
        deferred = self._append(definition, element.checks_as(holder.dtype), final=False)
        return replace(holder, below_one=element.below_one, deferred=deferred)

    def _assign_whole(self, target: s.Name, value: TensorValue) -> None:
        self._claim(target)
        if declared := self.declared.get(target.text):
            self._check_shape(target, value.shape, declared)
            value = self.store(target.text, value, declared.dtype, target.span)
            value = replace(value, packs=declared.packs)
        self._publish(target.text, value, ())

    def _call(self, unit: Unit, op: s.Operator, call: s.Call) -> list[TensorValue]:
        inputs = [parameter.name.text for parameter in op.inputs]
        nodes = dict(zip(inputs, call.arguments)) | {k.name: k.value for k in call.keywords}
        arguments: dict[str, Value] = {}
        for name, node in nodes.items():
            (value,) = self._argument(node)
            tensor = name in inputs and value is not None
            arguments[name] = self._as_tensor(value, name, node.span) if tensor else value
        try:
            scope = signature.bind(unit, op, arguments, self.scope.sizes)
            return _Frame(scope, self.body, self.rules, self.assertions).run(op)
        except Error as error:
            add_note(error, f"in the call of `{call.callee.text}` at {call.span}")
            raise

    def _gradient_rule(self, op: s.Operator, gradient: s.Gradient) -> None:
        """Cut the outputs off from the body's own derivative, and record the rule instead."""
        names, span = self.scope.names, gradient.name.span
        outputs, cotangents, inputs = [], [], {}
        for parameter in op.inputs:
            name = parameter.name.text
            if isinstance(value := names[name], TensorValue):
                dtype = value.dtype.computed
                inputs[f"d.{name}"] = self.store(name, value, dtype, span).tensor
                shape = value.shape
                self.declared[f"d.{name}"] = TensorValue(
                    Tensor(f"d.{name}", dtype, shape), dtype, shape, value.packs
                )
        for output in op.outputs:
            name, value = output.name.text, self._tensor(output.name)
            if value.dtype.is_float:
                copy = self.store(name, value, value.dtype.computed, span)
                tensor, value = copy.tensor, replace(value, axes=None, deferred=None)
                self.body[-1] = self.body[-1].map(lambda e: build.apply("stop_gradient", e))
                outputs.append(tensor)
                cotangents.append(replace(tensor, name=f"d.{name}"))
                names[name] = replace(value, tensor=tensor, deferred=copy.deferred)
                names[f"d.{name}"] = replace(value, tensor=cotangents[-1], rounds=False)
        body, self.body = self.body, []
        self.source = gradient.body
        self._block(gradient.body)
        gradients = []
        for name, tensor in inputs.items():
            if name in self.assigned and tensor.dtype.is_float:
                result = self._tensor(s.Name(name, span=span))
                result = self.store(name, result, tensor.dtype, span, final=True)
                gradients.append((tensor, result.tensor))
        rule = ir.GradientRule(
            tuple(outputs),
            tuple(cotangents),
            tuple(self.body),
            tuple(gradients),
            op.name.text,
            span,
        )
        self.rules.append(rule)
        self.body = body


def _check_rank(name: str, value: TensorValue, span: Span) -> None:
    if len(value.shape) > MAX_INDICES:
        raise ShapeError(f"`{name}` would have more than {MAX_INDICES} axes", span)


def _holder(
    name: str, element: Scalar, shape: tuple[Expr, ...], declared: TensorValue | None
) -> tuple[TensorValue, Expr]:
    """A tensor for elements like `element`, and that element as it is stored."""
    if declared:
        tensor = Tensor(name, declared.dtype, shape)
        return TensorValue(tensor, tensor.dtype, shape, declared.packs), element.stored(
            tensor.dtype
        )
    dtype, is_weak = element.dtype, element.weak
    if element.single is not None:
        dtype, is_weak = element.settled, False
    stored = element.to(dtype) if dtype.is_float else element.stored(dtype)
    return TensorValue(Tensor(name, stored.dtype, shape), dtype, shape, weak=is_weak), stored


def _read_since(scatter: ir.Scatter, body: list[ir.Statement]) -> bool:
    later = body[body.index(scatter) + 1 :]
    return any(scatter.tensor in ir.sources(statement) for statement in later)
