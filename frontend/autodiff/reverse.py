"""Reverse mode: appends to a program the statements that compute its gradients.

    t[i] = sin(x[i])          t[i] = sin(x[i])
    y = sum[i](t[i])     ->   y = sum[i](t[i])
                              d_t[i] = d_y
                              d_x[i] = mul_no_nan(d_t[i], cos(x[i]))

The sweep visits the statements from last to first. A tensor is written once, so by the time that
the sweep reaches its statement, all its readers have made their contributions. It then defines the
tensor's cotangent as their sum, and sends that on to the tensors that the statement reads.

There is no tape: every tensor keeps its value, at all steps of a scan too, and the new statements
just read it. Later passes choose what to store or compute again, and remove the copies made here.

In a scan a tensor is also read by later steps, so its cotangent is a recurrence in reverse:

    scan t { y[t] = y[t - 1] * 0.5 + x[t] }   ->   scan t reversed {
                                                       d[t] = d_y[t] + d[t + 1] * 0.5
                                                   }
                                                   d_x[t] = d[t]
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

from einsmith.dsl.diagnostics import Span
from einsmith.frontend.autodiff import stepwise_rules
from einsmith.frontend.autodiff.adjoint import Adjoint, Contribution
from einsmith.frontend.autodiff.invert import invert
from einsmith.frontend.autodiff.products import products_as_scans
from einsmith.frontend.autodiff.ragged_products import RaggedProduct, split_ragged_products
from einsmith.frontend.autodiff.replay import Replay
from einsmith.frontend.autodiff.rules import Instances, renamed
from einsmith.frontend.ir import algebra, build, reducers
from einsmith.frontend.ir import program as ir
from einsmith.frontend.ir.dtypes import I64
from einsmith.frontend.ir.nodes import TRUE, ZERO, Expr, Tensor, Var, any_ragged, const, product
from einsmith.frontend.transforms.activity import differentiable_reads
from einsmith.frontend.transforms.materialize import materialize
from einsmith.frontend.transforms.sinking import sink_sparse_reads


def reverse(program: ir.Program, wrt: Sequence[Tensor], span: Span) -> ir.Program:
    """The program with more inputs and outputs, after its own.

    The new inputs are a cotangent for each float output, and the new outputs the gradients by
    `wrt`. Nothing is pruned, as a gradient rule may yet need it.
    """
    # A partial that uses the value of a reduction then reads it, instead of reducing again.
    body = sink_sparse_reads(replace(program, body=materialize(program.body))).body
    body = products_as_scans(body, _active(body, program.rules, wrt))
    active = _active(body, program.rules, wrt)
    body, products = split_ragged_products(body, active)
    sweep = _Sweep(active, program.rules, products)
    cotangents = []
    for output in program.outputs:
        if output.dtype.is_float:
            cotangents.append(Tensor(f"d_{output.name}", output.dtype, output.shape))
            sweep.add(output, cotangents[-1])
    for statement in reversed(body):
        sweep.statement(statement)
    gradients = [Tensor(f"d_{tensor.name}", tensor.dtype, tensor.shape) for tensor in wrt]
    for tensor, gradient in zip(wrt, gradients):
        sweep.body.append(ir.copy(sweep.cotangent(tensor, span), gradient, span))
    inputs, outputs = (*program.inputs, *cotangents), (*program.outputs, *gradients)
    return ir.Program(inputs, (*body, *sweep.body), outputs, (*sweep.instances.new, *program.rules))


def _active(
    body: Iterable[ir.Statement], rules: Sequence[ir.GradientRule], wrt: Iterable[Tensor]
) -> set[Tensor]:
    """The tensors that vary with `wrt`."""
    readers = defaultdict(list)
    for stage in ir.stages(body):
        if stage.tensor.dtype.is_float:
            for tensor in differentiable_reads(*stage.expressions):
                readers[tensor].append(stage.tensor)
    for rule in rules:
        for tensor, _ in rule.gradients:
            readers[tensor] += rule.outputs
    active, pending = set(), list(wrt)
    while pending:
        if (tensor := pending.pop()) not in active:
            active.add(tensor)
            pending += readers[tensor]
    return active


def active_rules(program: ir.Program, wrt: Iterable[Tensor]) -> list[ir.GradientRule]:
    """The gradient rules that differentiating by `wrt` would use."""
    used = _active(program.body, program.rules, wrt) & ir.needed(program.body, program.outputs)
    return [rule for rule in program.rules if used.intersection(rule.outputs)]


def _cotangent_for(tensor: Tensor) -> Tensor:
    return Tensor(f"d_{tensor.name}", tensor.dtype.computed, tensor.shape)


def _element(tensor: Tensor, axes: Iterable[Var]) -> Expr:
    return build.read(tensor, (axis.value for axis in axes))


class _Sweep:
    def __init__(
        self,
        active: set[Tensor],
        rules: Sequence[ir.GradientRule],
        products: Mapping[Tensor, RaggedProduct],
    ) -> None:
        self.active, self.products = active, products
        self.rules = {output: rule for rule in rules for output in rule.outputs}
        self.instances = Instances(rules)
        self.pending: defaultdict[Tensor, list[ir.Update]] = defaultdict(list)
        """The contributions to each tensor whose statement the sweep has not reached."""
        self.body: list[ir.Statement] = []

    def add(self, tensor: Tensor, cotangent: Tensor) -> None:
        """Add all of `cotangent` to that of `tensor`."""
        axes = ir.axes_of(tensor)
        value = build.cast(_element(cotangent, axes), tensor.dtype.computed)
        self._record([(tensor, ir.Update(axes, tuple(a.value for a in axes), value))])

    def _record(self, contributions: Iterable[Contribution]) -> None:
        for tensor, update in contributions:
            if tensor in self.active and not update.empty:
                self.pending[tensor].append(update)

    def cotangent(self, tensor: Tensor, span: Span) -> Tensor:
        """Define the sum of all that has been contributed to `tensor`."""
        axes = ir.axes_of(tensor)
        result = _cotangent_for(tensor)
        total: Expr = const(0, result.dtype)
        scatters = []
        for update in self.pending.pop(tensor, []):
            if (gathered := invert(update, axes)) is None:
                scatters.append(_with_mask_as_guard(update))
            else:
                total = total + gathered
        if scatters:
            scattered = _cotangent_for(tensor)
            self.body.append(ir.Scatter(scattered, reducers.SUM, tuple(scatters), span))
            total = total + _element(scattered, axes)
        self.body.append(ir.Define(result, axes, total, span))
        return result

    def statement(self, statement: ir.Statement) -> None:
        if not any(tensor in self.pending for tensor in ir.written(statement)):
            return
        if isinstance(statement, ir.Scan):
            self._scan(self._without_stops(statement))
        elif rule := self.rules.get(statement.tensor):
            self._rule(rule)
        else:
            cotangent = self.cotangent(statement.tensor, statement.span)
            axes = ir.axes_of(cotangent)
            whole = ir.Define(cotangent, axes, _element(cotangent, axes), statement.span)
            self._record(self._contributions(statement, whole))

    def _contributions(self, stage: ir.Stage, cotangent: ir.Define) -> Iterator[Contribution]:
        """To the tensors that `stage` reads. `cotangent` says how to compute the stage's own."""
        adjoint = Adjoint(self.active, stage.span)
        if isinstance(stage, ir.Define):
            seed = cotangent.at([axis.value for axis in stage.axes])
            if ragged := self.products.get(stage.tensor):
                yield from ragged.contributions(adjoint, seed, stage.axes)
            else:
                yield from adjoint.contributions(stage.value, seed, stage.axes, TRUE)
            return
        assert isinstance(stage, ir.Scatter)
        updates = stage.updates if stage.reducer is reducers.SUM else _winners(stage, self.body)
        for update in updates:
            seed = cotangent.at(update.indices)
            yield from adjoint.contributions(update.value, seed, update.axes, update.guard)

    def _rule(self, rule: ir.GradientRule) -> None:
        """Copy in the body of a `grad` block, in place of the derivative of its op."""
        names = self.instances.names(rule, [self.cotangent(y, rule.span) for y in rule.outputs])
        self.body += renamed(rule.body, names)
        for tensor, gradient in rule.gradients:
            self.add(tensor, names[gradient])

    def _without_stops(self, nest: ir.Scan) -> ir.Scan:
        """A replay of `nest` in which no active scan stops early. It takes the contributions."""
        for scan, _ in ir.stopping_scans([nest]):
            if not self.active.isdisjoint(ir.written(scan)):
                replay = Replay(nest, scan, dict.fromkeys(self.rules.values()))
                self.instances.add(replay.rules)
                self.rules |= {output: rule for rule in replay.rules for output in rule.outputs}
                self.active |= {new for old, new in replay.names.items() if old in self.active}
                for old in [tensor for tensor in ir.written(nest) if tensor in self.pending]:
                    updates = [replay.contribution(old, u) for u in self.pending.pop(old)]
                    self.pending[replay.names[old]] = updates
                (copy,), products = split_ragged_products([replay.scan], self.active)
                assert isinstance(copy, ir.Scan)
                self.body += [replay.measure, copy]
                self.products = {**self.products, **products}
                return self._without_stops(copy)
        return nest

    def _scan(self, scan: ir.Scan) -> None:
        """Each cotangent starts from what the statements below the scan have contributed.

        Readers inside the scan add terms to its definition. A contribution that does not invert
        gets a scatter of its own, which stands in the reversed scan in the place of that reader.
        """
        active = {s.tensor: s for s in ir.stages([scan]) if s.tensor in self.active}
        stages = stepwise_rules.reached(self.rules, active, self.pending)
        rules = dict.fromkeys(self.rules[tensor] for tensor in stages if tensor in self.rules)
        totals = {}
        for tensor, stage in stages.items():
            axes = stage.axes if isinstance(stage, ir.Define) else ir.axes_of(tensor)
            outside = _element(self.cotangent(tensor, stage.span), axes)
            totals[tensor] = ir.Define(_cotangent_for(tensor), axes, outside, stage.span)
        scatters: defaultdict[Tensor, list[ir.Statement]] = defaultdict(list)
        for rule in rules:
            self.body += stepwise_rules.apply(rule, self.instances, totals, scatters)
        # No step owns an element of a scatter, so its cotangent is not stored, but inlined where
        # it is needed. It must be complete by then, which is why scatters come last.
        upwards = list(reversed(stages.values()))
        for stage in sorted(upwards, key=lambda s: isinstance(s, ir.Scatter)):
            own = totals[stage.tensor]
            if isinstance(stage, ir.Define):
                own = replace(own, value=own.element())
            for tensor, update in self._contributions(stage, own):
                if tensor not in stages:
                    self._record([(tensor, update)])
                elif not update.empty:
                    total = totals[tensor]
                    if (term := invert(update, total.axes)) is None:
                        added = _cotangent_for(tensor)
                        updates = (_with_mask_as_guard(update),)
                        scatter = ir.Scatter(added, reducers.SUM, updates, stage.span)
                        scatters[stage.tensor].append(scatter)
                        term = _element(added, total.axes)
                    totals[tensor] = replace(total, value=total.value + term)

        def backwards(statement: ir.Statement) -> list[ir.Statement]:
            """A scan runs its steps, and the statements in each, in the opposite order."""
            if isinstance(statement, ir.Scan):
                body = tuple(s for inner in reversed(statement.body) for s in backwards(inner))
                index, span = statement.index, statement.span
                return [ir.Scan(index, not statement.reverse, body, span)] if body else []
            defined = isinstance(statement, ir.Define) and statement.tensor in totals
            return [*([totals[statement.tensor]] if defined else []), *scatters[statement.tensor]]

        self.body += backwards(scan)


def _with_mask_as_guard(update: ir.Update) -> ir.Update:
    """Skip the updates that would add a zero, where the subscripts come from data.

    In the gradient of `where(ok[i], x[ids[i]], 0)`, every `ids[i]` that is out of range is clamped
    to one element, which would take all those updates.
    """
    while build.is_masked(update.value) and any(i.reads_memory for i in update.indices):
        mask, value, _ = update.value.args
        update = replace(update, value=value, guard=build.all_of([update.guard, mask]))
    return update


def _winners(scatter: ir.Scatter, body: list[ir.Statement]) -> list[ir.Update]:
    """The updates of a `max=` or `min=`, narrowed to the first that reached each result.

    Only that one gets a gradient. It is found by a scatter of positions, which `body` takes:

        y[k[i]] max= x[i]   ->   y'[k[i]] min= i if x[i] == y[k[i]]
                                 y[k[i]] max= x[i] if y'[k[i]] == i
    """
    winners = list(scatter.updates)
    for key in _sort_keys(scatter.updates):
        first, candidates = Tensor(f"{scatter.tensor.name}'", I64, scatter.tensor.shape), []
        for n, (update, position) in enumerate(zip(winners, key)):
            result = build.read(scatter.tensor, update.indices)
            reached = update.value.equals(result) | update.value.differs(update.value)
            candidates.append(replace(update, value=position, guard=update.guard & reached))
            won = build.read(first, update.indices).equals(position)
            winners[n] = replace(update, guard=update.guard & won)
        body.append(ir.Scatter(first, reducers.MIN, tuple(candidates), scatter.span))
    return winners


def _sort_keys(updates: Sequence[ir.Update]) -> list[Sequence[Expr]]:
    """Keys that put all the points of all `updates` in lexicographic order.

    Each key has an expression for each update. One key is enough unless an axis is ragged.
    """
    if any(any_ragged(update.axes) for update in updates):
        # A row-major position would overflow.
        places = ([const(n), *(axis.value for axis in u.axes)] for n, u in enumerate(updates))
        return list(itertools.zip_longest(*places, fillvalue=ZERO))
    positions, start = [], ZERO
    for update in updates:
        extents = [axis.extent for axis in update.axes]
        positions.append(start + algebra.ravel((axis.value for axis in update.axes), extents))
        start = start + product(extents)
    return [positions]
