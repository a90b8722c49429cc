"""Splitting: each complex tensor becomes two real ones, and each statement that writes it two.

    y[i] = a[i] * b[i]   ->   y.re[i] = a.re[i] * b.re[i] - a.im[i] * b.im[i]
                              y.im[i] = a.re[i] * b.im[i] + a.im[i] * b.re[i]

It takes a normalized program and gives one, with no complex type left. The parts of a temporary are
stored apart, so vectors need no shuffles. Those of an argument are views of its array, whose
strides `with_parts` puts in the job. A recurrence that is an output keeps its last steps apart too,
and copies each step out, as a load would wait for the masked stores of the step before.

A sum in the shape of a matrix product becomes four real ones, which a register tile can take. A
`prod` becomes a scan, as its parts depend on each other.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import replace

from einsmith.frontend.autodiff.products import as_scan
from einsmith.frontend.ir import build, reducers, rewrite
from einsmith.frontend.ir import program as ir
from einsmith.frontend.ir.job import Job
from einsmith.frontend.ir.nodes import (
    Apply,
    Const,
    Expr,
    Read,
    Reduce,
    Tensor,
    Var,
    any_ragged,
    const,
    product,
)
from einsmith.lowering.contraction import Contraction
from einsmith.lowering.passes.complex_formulas import FORMULAS, Parts, magnitude
from einsmith.lowering.passes.factor import factor_sums
from einsmith.lowering.passes.inline import inline_cheap_stages
from einsmith.lowering.passes.materialize import materialize_expensive
from einsmith.lowering.passes.outputs import write_outputs_in_place

_Pairs = Mapping[Tensor, tuple[Tensor, Tensor]]


def _pairs(tensors: Iterable[Tensor]) -> dict[Tensor, tuple[Tensor, Tensor]]:
    def part(tensor: Tensor, name: str) -> Tensor:
        return Tensor(f"{tensor.name}.{name}", tensor.dtype.real, tensor.shape, part_of=tensor)

    return {t: (part(t, "re"), part(t, "im")) for t in tensors if t.dtype.is_complex}


def with_parts(job: Job) -> Job:
    """`job`, which also says how the parts of its complex arguments arrive."""
    pairs = _pairs([*job.program.inputs, *job.program.outputs])
    strides, adds = dict(job.strides), dict(job.adds)
    for tensor, parts in pairs.items():
        row_major = (product(tensor.shape[n + 1 :]) for n in range(len(tensor.shape)))
        strides |= dict.fromkeys(parts, tuple(n * 2 for n in strides.pop(tensor, row_major)))
        if tensor in adds:
            adds |= dict.fromkeys(parts, adds[tensor])
    return replace(job, strides=strides, adds=adds, parts=pairs) if pairs else job


def split_complex(program: ir.Program, job: Job) -> ir.Program:
    """`job` is what `with_parts` gave."""
    arguments = job.parts
    roots = (e for statement in program.body for e in statement.expressions)
    if not arguments and not any(e.dtype.is_complex for e in rewrite.walk(*roots)):
        return program
    program = _with_states_apart(write_outputs_in_place(program, job.adds))
    body = ir.expand(program.body, _product_as_scan)
    splitter = _Splitter({**_pairs(stage.tensor for stage in ir.stages(body)), **arguments})
    inputs, outputs = (
        tuple(part for tensor in tensors for part in arguments.get(tensor, [tensor]))
        for tensors in (program.inputs, program.outputs)
    )
    program = ir.Program(inputs, ir.expand(body, splitter.stages), outputs)
    # Both parts of a result hold the same `exp` or `sqrt`, and a sum may have become several.
    return inline_cheap_stages(materialize_expensive(factor_sums(program)))


def _with_states_apart(program: ir.Program) -> ir.Program:
    """Each complex output that only its own scan reads becomes a copy of a temporary, in there."""
    readers, states = ir.readers(program.body), {}
    for scan in (statement for statement in program.body if isinstance(statement, ir.Scan)):
        own = set(ir.written(scan))
        for stage in ir.stages([scan]):
            y = stage.tensor
            if isinstance(stage, ir.Define) and y.dtype.is_complex and y in program.outputs:
                if readers[y] and own.issuperset(readers[y]):
                    states[y] = replace(y, name=f"{y.name}.state")

    def rule(stage: ir.Stage, _: tuple[Var, ...]) -> list[ir.Statement]:
        stage = stage.map(lambda e: rewrite.rename_tensors(e, states))
        if not isinstance(stage, ir.Define) or stage.tensor not in states:
            return [stage]
        state = replace(stage, tensor=states[stage.tensor])
        return [state, replace(stage, value=state.element())]

    return replace(program, body=ir.expand(program.body, rule)) if states else program


def _product_as_scan(stage: ir.Stage, _: tuple[Var, ...]) -> list[ir.Statement]:
    match stage:
        case ir.Define(value=Reduce(reducers.PROD, axes) as e):
            if e.dtype.is_complex and not any_ragged(axes):
                return as_scan(stage, e)
    return [stage]


class _Splitter:
    def __init__(self, pairs: _Pairs) -> None:
        self._pairs = pairs
        self._real: dict[Expr, Expr] = {}
        self._parts: dict[Expr, Parts] = {}

    def stages(self, stage: ir.Stage, _: tuple[Var, ...]) -> list[ir.Statement]:
        self._visit(stage.expressions)
        if stage.tensor not in self._pairs:
            return [stage.map(self._real.__getitem__)]
        return [
            replace(stage.map(self._part(n)), tensor=tensor)
            for n, tensor in enumerate(self._pairs[stage.tensor])
        ]

    def _part(self, n: int) -> ir.Rewrite:
        return lambda e: self._parts[e][n] if e.dtype.is_complex else self._real[e]

    def _visit(self, roots: Iterable[Expr]) -> None:
        for e in rewrite.walk(*roots, enter=lambda e: not self._is_done(e)):
            if not self._is_done(e):
                result = self._node(e)
                if isinstance(result, Parts):
                    self._parts[e] = result
                else:
                    self._real[e] = result

    def _is_done(self, e: Expr) -> bool:
        return e in self._real or e in self._parts

    def _node(self, e: Expr) -> Expr | Parts:
        if isinstance(e, Reduce):
            return self._reduction(e)
        if isinstance(e, Apply) and any(x.dtype.is_complex for x in (e, *e.args)):
            return FORMULAS[e.op](*(self._parts.get(x) or self._real[x] for x in e.args))
        args = tuple(self._real[arg] for arg in e.args)
        match e:
            case Const(value) if e.dtype.is_complex:
                return Parts(const(value, e.dtype.real), const(0, e.dtype.real))
            case Read(tensor) if e.dtype.is_complex:
                return Parts(*(build.read(part, args) for part in self._pairs[tensor]))
        return rewrite.rebuild(e, args)

    def _reduction(self, e: Reduce) -> Expr | Parts:
        others = tuple(self._real[arg] for arg in e.args[1:])

        def over(body: Expr) -> Expr:
            return rewrite.rebuild(e, (body, *others))

        if not e.body.dtype.is_complex:
            body = self._real[e.body]
            is_new = body is not e.body and e.reducer is reducers.SUM
            return _distributed(over(body)) if is_new else over(body)
        term = self._parts[e.body]
        if e.reducer is reducers.SUM:
            return Parts(_distributed(over(term.re)), _distributed(over(term.im)))
        # A ragged product has no shape for a scan. Its angles add, and its magnitudes multiply.
        as_sum = Reduce(reducers.SUM, e.axes, e.body, e.guard, None)
        angle = rewrite.rebuild(as_sum, (build.apply("atan2", term.im, term.re), *others))
        size = over(magnitude(term))
        return Parts(size * build.apply("cos", angle), size * build.apply("sin", angle))


def _distributed(total: Expr) -> Expr:
    """A sum of sums and differences, with a sum of its own for each matrix product among them."""
    if not isinstance(total, Reduce):
        return total

    def without_zeros(e: Expr) -> Expr:
        """A real operand's imaginary part adds only a sign to a zero, which no sum keeps."""
        match e:
            case Apply("add" | "sub" | "neg", args):
                return rewrite.rebuild(e, tuple(map(without_zeros, args)))
            case Apply("mul", args) if any(build.is_constant(x, 0) for x in args):
                return const(0, e.dtype)
        return e

    def summed(e: Expr) -> Expr | None:
        """None unless every term of `e` is that of a matrix product."""
        if isinstance(e, Apply) and e.op in ("add", "sub", "neg"):
            terms = [term for x in e.args if (term := summed(x)) is not None]
            return build.apply(e.op, *terms) if len(terms) == len(e.args) else None
        if build.is_constant(e, 0):
            return e
        found = Contraction.match(total.reducer, total.axes, e)
        return over(e) if found and found.rows and found.columns else None

    def over(body: Expr) -> Expr:
        return rewrite.rebuild(total, (body, *total.args[1:]))

    body = without_zeros(total.body)
    return over(body) if (separate := summed(body)) is None else separate
