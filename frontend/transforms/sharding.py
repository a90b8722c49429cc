"""Sharding: the ways to cut a program among devices, and the program that one device then runs.

An index ties together the axes that it subscripts. Each class of connected axes gives one split:

    y[m, n] = sum(a[m, k] * b[k, n]) / K        a      b      y
                                          m:    0      None   0
                                          n:    None   1      1
                                          k:    1      0      partial

A device runs the same statements over shorter axes. Sizes that are used as numbers, like `K`
above, keep their global values, and so does every decision that elaboration took from them.

A class gives no split if a device would need another's elements, or its own position: if one of
its indices is used as a number or is a scan's, if one of its axes has any subscript but a plain
index of the same extent, or if a statement runs over two of its indices at once. A sum over the
class is partial, and may then be used only linearly, as `linearity` decides.

Gradients follow one convention, under which the gradient of a shard's program is right as it
stands. What is cut has its cotangent or gradient cut in the same way. Every device gets the whole
cotangent of a partial output, and the gradients of a replicated input are summed over the devices.
A replicated output would then count once for each device, so a split is refused if such an output
has a gradient. So is a split under which a `grad` block would not follow the convention.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from einsmith.frontend.ir import build, rewrite
from einsmith.frontend.ir import program as ir
from einsmith.frontend.ir.nodes import ONE, ZERO, Expr, Read, Reduce, Tensor, Var, const, limits
from einsmith.frontend.transforms.activity import differentiable_reads
from einsmith.frontend.transforms.linearity import Kind, Linearity, NotLinearError

Placement = int | Literal["partial"] | None
_Member = Var | tuple[Tensor, int]
"""An index, or an axis of a tensor."""


@dataclass(frozen=True)
class Split:
    """For each input and output, the axis that is cut, or None if the tensor is replicated.

    An output is "partial" if the devices' results must be summed. All the axes that are cut have
    one size, and are cut at the same places.
    """

    inputs: tuple[int | None, ...]
    outputs: tuple[Placement, ...]


def splits(program: ir.Program) -> list[Split]:
    """Every valid split that cuts an input and divides the work for an output.

    They are in the order of the first input axis that each cuts, and no two cut the same axis. An
    axis of size 0 or 1 is never cut, and nor is one of the `unread_inputs`.
    """
    return list(_classes(_origin(program)[0]))


def unread_inputs(program: ir.Program) -> set[Tensor]:
    """The inputs whose elements no output and no gradient needs, like `x` in a sum's gradient."""
    live = _live(_origin(program)[0])
    read = ir.readers(_statements(live))
    return {tensor for tensor, whole in zip(program.inputs, live.inputs) if whole not in read}


def shard(program: ir.Program, split: Split, size: Expr) -> ir.Program:
    """The program for a shard of `size`. Like any extent, that is 0, 1, or known to be at least 2.

    The result has the same splits as `program`, so it can be cut again, along any of them.
    """
    return shard_along(program, {split: size})


def shard_along(
    program: ir.Program, sizes: Mapping[Split, Expr], inputs: Sequence[Tensor] | None = None
) -> ir.Program:
    """`shard` for several splits at once. `inputs`, if given, are the inputs of the result."""
    whole, earlier = _origin(program)
    sizes = {**earlier, **sizes}
    live, classes = _live(whole), _classes(whole)
    if unknown := [split for split in sizes if split not in classes]:
        raise ValueError(f"{unknown[0]} is not a valid split of this program")
    extents = {member: size for split, size in sizes.items() for member in classes[split]}
    shrinker = _Shrinker(extents, dict(zip(whole.inputs, inputs or ())))
    result = _Shard(
        tuple(map(shrinker.tensor, live.inputs)),
        ir.expand(live.body, shrinker.stage),
        tuple(map(shrinker.tensor, live.outputs)),
        tuple(map(shrinker.rule, live.rules)),
    )
    object.__setattr__(result, "origin", (whole, sizes))
    return result


_Origin = tuple[ir.Program, Mapping[Split, Expr]]


@dataclass(frozen=True, eq=False)
class _Shard(ir.Program):
    """A program that remembers what it was cut from, so that a further cut can start from there.

    The shard itself will not do, as an index of extent 0 or 1 simplifies away and takes the
    connections between axes with it.
    """

    origin: _Origin | None = field(default=None, init=False)
    """Not an argument of the constructor, so that a changed copy of the program forgets it."""


def _origin(program: ir.Program) -> _Origin:
    return program.origin if isinstance(program, _Shard) and program.origin else (program, {})


def _statements(program: ir.Program) -> list[ir.Statement]:
    """Those of the body, and then those of the gradient rules."""
    return [*program.body, *(statement for rule in program.rules for statement in rule.body)]


def _live(program: ir.Program) -> ir.Program:
    """`program`, less the statements and rules that no output and no gradient needs."""
    statements = _statements(program)
    rules: list[ir.GradientRule] = []
    while True:
        roots = [*program.outputs, *ir.assertions(program.body)]
        for rule in rules:
            roots += [*rule.outputs, *(tensor for pair in rule.gradients for tensor in pair)]
            roots += ir.assertions(rule.body)
        needed = ir.needed(statements, roots)
        if rules == (found := [r for r in program.rules if needed.intersection(r.outputs)]):
            break
        rules = found
    pruned = tuple(replace(rule, body=ir.prune(rule.body, needed)) for rule in rules)
    return ir.Program(program.inputs, ir.prune(program.body, needed), program.outputs, pruned)


def _classes(program: ir.Program) -> dict[Split, set[_Member]]:
    """The valid splits, in order, each with the indices and axes that it cuts.

    Classes that are refused one by one get a second try together, if statements that no output
    needs connect them. The gradient of `sum(a[m, k] * b[k, n])` has one class for the `k` of `a`
    and `d_b`, and another for that of `b` and `d_a`. Each alone would leave a gradient replicated.
    """
    live, everything = _live(program), _Connections(program)
    found: dict[Split, set[_Member]] = {}
    refused: defaultdict[tuple[_Member, Expr], list[set[_Member]]] = defaultdict(list)
    for tensor, axis, members in _Connections(live).candidates():
        if split := _split(live, members):
            found[split] = members
        else:
            refused[everything.root((tensor, axis)), tensor.shape[axis]].append(members)
    for first, *others in refused.values():
        if others and (split := _split(live, members := first.union(*others))):
            found[split] = members

    def first_cut(split: Split) -> tuple[int, int]:
        return next((n, axis) for n, axis in enumerate(split.inputs) if axis is not None)

    return {split: found[split] for split in sorted(found, key=first_cut)}


class _Connections:
    """A union-find over indices and axes, and those among them that must stay whole."""

    def __init__(self, program: ir.Program) -> None:
        self.inputs = program.inputs
        self.parents: dict[_Member, _Member] = {}
        self.pinned: set[_Member] = set()
        for stage, scans in ir.stages_in_scans(_statements(program)):
            self.pinned.update(scan.index for scan in scans)
            for part in ir.parts(stage):
                if isinstance(part, ir.Define):
                    self._access(stage.tensor, part.axes)
                    self._expressions([part.value])
                elif isinstance(part, ir.Assert):
                    self._expressions(part.expressions)
                else:
                    self._access(stage.tensor, part.indices)
                    compound = [index for index in part.indices if not isinstance(index, Var)]
                    self._expressions([*compound, part.value, part.guard, *limits(part.axes)])
        for rule in program.rules:
            for tensor, dual in (*zip(rule.outputs, rule.cotangents), *rule.gradients):
                for axis in range(len(tensor.shape)):
                    self._join((tensor, axis), (dual, axis))

    def candidates(self) -> Iterator[tuple[Tensor, int, set[_Member]]]:
        """The classes that hold nothing pinned, each after the first axis of an input in it."""
        classes: defaultdict[_Member, set[_Member]] = defaultdict(set)
        for member in list(self.parents):
            classes[self.root(member)].add(member)
        for tensor in self.inputs:
            for axis, extent in enumerate(tensor.shape):
                members = classes.pop(self.root((tensor, axis)), None)
                if members and members.isdisjoint(self.pinned) and extent not in (ZERO, ONE):
                    yield tensor, axis, members

    def _expressions(self, roots: Sequence[Expr]) -> None:
        """Only a read may have an index as an operand. Anywhere else its value matters."""
        self.pinned.update(root for root in roots if isinstance(root, Var))
        for e in rewrite.walk(*roots):
            if isinstance(e, Read):
                self._access(e.tensor, e.args)
            else:
                self.pinned.update(arg for arg in e.args if isinstance(arg, Var))

    def _access(self, tensor: Tensor, subscripts: Iterable[Expr]) -> None:
        for axis, (subscript, extent) in enumerate(zip(subscripts, tensor.shape)):
            if isinstance(subscript, Var):
                self._join(subscript, (tensor, axis))
            if (
                not isinstance(subscript, Var)
                or subscript.is_ragged
                or subscript.extent is not extent
            ):
                self.pinned.add((tensor, axis))

    def root(self, member: _Member) -> _Member:
        while (parent := self.parents.setdefault(member, member)) != member:
            self.parents[member] = self.parents[parent]
            member = self.parents[member]
        return member

    def _join(self, a: _Member, b: _Member) -> None:
        self.parents[self.root(a)] = self.root(b)


def _split(program: ir.Program, members: set[_Member]) -> Split | None:
    """The split that cuts `members`, if it is valid."""
    axes = [member for member in members if not isinstance(member, Var)]
    cut = dict(axes)
    if len(cut) < len(axes):
        return None
    indices = {member for member in members if isinstance(member, Var)}
    try:
        linearity = _linearity(program, cut, indices)
    except NotLinearError:
        return None
    for tensor, gradient in (pair for rule in program.rules for pair in rule.gradients):
        if _dual(tensor, cut, linearity) is Kind.PARTIAL:
            if not linearity.adds_up(gradient):
                return None
        elif linearity.kind(gradient) is Kind.PARTIAL:
            return None
    outputs: list[Placement] = []
    for output in program.outputs:
        if output in cut:
            outputs.append(cut[output])
        elif linearity.kind(output) is Kind.PARTIAL:
            if not linearity.adds_up(output):
                return None
            outputs.append("partial")
        elif _has_gradient(output, program):
            return None
        else:
            outputs.append(None)
    if all(placement is None for placement in outputs):
        return None
    return Split(tuple(cut.get(tensor) for tensor in program.inputs), tuple(outputs))


def _linearity(program: ir.Program, cut: Mapping[Tensor, int], indices: set[Var]) -> Linearity:
    """The kinds of all tensors, with the cotangents of the rules as the convention has them."""
    stages = list(ir.stages(program.body))
    given: dict[Tensor, Kind] = {}
    linearity = Linearity(stages, given, indices)
    # A rule that is called in a `grad` block stands before the rule that defines its outputs.
    waiting = list(program.rules)
    while waiting:
        known = {stage.tensor for stage in stages}
        ready = [rule for rule in waiting if known.issuperset(rule.outputs)]
        assert ready, "a rule has an output that nothing defines"
        for rule in ready:
            waiting.remove(rule)
            stages = [*stages, *ir.stages(rule.body)]
            for output, cotangent in zip(rule.outputs, rule.cotangents):
                given[cotangent] = _dual(output, cut, linearity)
                if linearity.kind(output) is Kind.ZERO:
                    # A zero may be added to a partial sum, but not one that has a gradient.
                    given[output] = Kind.WHOLE
        linearity = Linearity(stages, given, indices)
    return linearity


def _dual(tensor: Tensor, cut: Mapping[Tensor, int], linearity: Linearity) -> Kind:
    """The kind of the cotangent of `tensor`, which is partial just if `tensor` is replicated."""
    replicated = tensor not in cut and linearity.kind(tensor) is not Kind.PARTIAL
    return Kind.PARTIAL if replicated else Kind.WHOLE


def _has_gradient(output: Tensor, program: ir.Program) -> bool:
    """Whether a cotangent of `output` could reach an input, or a rule."""
    producers = {stage.tensor: stage for stage in ir.stages(program.body)}
    ends = {*program.inputs, *(tensor for rule in program.rules for tensor in rule.outputs)}
    seen: set[Tensor] = set()
    pending = [output] if output.dtype.is_float else []
    while pending:
        if (tensor := pending.pop()) in ends:
            return True
        if tensor not in seen:
            seen.add(tensor)
            pending += differentiable_reads(*producers[tensor].expressions)
    return False


class _Shrinker:
    """Gives some indices and axes new `extents`."""

    def __init__(self, extents: Mapping[_Member, Expr], tensors: dict[Tensor, Tensor]) -> None:
        self.extents, self.tensors = extents, tensors
        self.indices = {m: Var(m.name, n) for m, n in extents.items() if isinstance(m, Var)}

    def tensor(self, tensor: Tensor) -> Tensor:
        if tensor not in self.tensors:
            shape = tuple(self.extents.get((tensor, k), n) for k, n in enumerate(tensor.shape))
            self.tensors[tensor] = replace(tensor, shape=shape)
        return self.tensors[tensor]

    def axes(self, axes: Iterable[Var]) -> tuple[Var, ...]:
        return tuple(self.indices.get(axis, axis) for axis in axes)

    def expression(self, root: Expr) -> Expr:
        done: dict[Expr, Expr] = {}
        for e in rewrite.walk(root):
            args = tuple(done[arg] for arg in e.args)
            match e:
                case Var() if e in self.indices:
                    done[e] = self.indices[e].value
                case Read(tensor):
                    done[e] = build.read(self.tensor(tensor), args)
                case Reduce(reducer, axes):
                    axes, renamed = rewrite.with_limits(self.axes(axes), args[2:])
                    body, guard = (rewrite.substitute(arg, renamed) for arg in args[:2])
                    rank = None if e.rank is None else args[-1]
                    done[e] = build.reduce(reducer, axes, body, guard, rank)
                case _:
                    done[e] = rewrite.rebuild(e, args)
        return done[root]

    def stage(self, stage: ir.Stage, _: tuple[Var, ...]) -> list[ir.Statement]:
        """Work over an empty axis is dropped, or a check on the zeros that it reads might fail."""
        tensor, stage = self.tensor(stage.tensor), stage.map(self.expression)
        if isinstance(stage, ir.Define):
            value = const(0, tensor.dtype) if ZERO in tensor.shape else stage.value
            return [replace(stage, tensor=tensor, axes=self.axes(stage.axes), value=value)]
        if isinstance(stage, ir.Assert):
            stage = replace(stage, axes=self.axes(stage.axes))
            return [] if stage.empty else [stage]
        updates = (replace(update, axes=self.axes(update.axes)) for update in stage.updates)
        return [replace(stage, tensor=tensor, updates=tuple(u for u in updates if not u.empty))]

    def rule(self, rule: ir.GradientRule) -> ir.GradientRule:
        return replace(
            rule,
            outputs=tuple(map(self.tensor, rule.outputs)),
            cotangents=tuple(map(self.tensor, rule.cotangents)),
            body=ir.expand(rule.body, self.stage),
            gradients=tuple((self.tensor(t), self.tensor(g)) for t, g in rule.gradients),
        )
