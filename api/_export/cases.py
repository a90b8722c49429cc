"""Finds the programs that an op needs for all the values of its dynamic sizes.

The JIT elaborates an op again when a call fails its guards. An exported op cannot, so such calls
are looked for now. From each point that has given a case, one size at a time is set to other
values: small ones, those near the guards' constants, and powers of two. A point that no case fits
gives a new case.

    if N > 8 { … } else { … }   ->   N from 1 with N > 8,  N from 1 with N <= 8,  N = 0

Where the op raises an error, as for a failed `require`, the case is a refusal. The search may miss
a case, such as `N * N == 1002001`. A call that needs it is refused, and never runs another's code.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping, Sequence

from einsmith.backends.export.interface import Case, Kind, Refusal, Size, place
from einsmith.dsl.diagnostics import BoundsError, Error, ShapeError, Span, place_of
from einsmith.frontend.elaborate.sizes import Sizes
from einsmith.frontend.ir import rewrite
from einsmith.frontend.ir.dtypes import I64
from einsmith.frontend.ir.job import Job
from einsmith.frontend.ir.nodes import Const, Expr, Number, Param, Poly, const
from einsmith.frontend.ir.program import Program

Point = Mapping[Size, int]
Elaborate = Callable[[Sequence[Expr], Sizes], Program]
"""Takes an expression for each dynamic size."""

MAX_CASES = 48
"""Of those in which no size is zero, and as many again of the others."""
_SMALL = range(34)
_MIN_HINT = 32


def find(elaborate: Elaborate, example: Point, span: Span) -> list[Case]:
    """The first case is that of `example`, for which an error is raised."""
    try:
        found = [(_case(elaborate, example, 1), example)]
    except Error:
        found = [(_case(elaborate, example, 2), example)]
    for least in (1, 0):
        limit = len(found) + MAX_CASES
        for case, point in found:
            for other in _neighbours(case, point, example, least):
                if any(_fits(known, other) for known, _ in found):
                    continue
                if len(found) < limit:
                    found.append((_case_or_refusal(elaborate, other, found[0][0]), other))
                elif least:
                    raise _too_many([point for _, point in found], span)
    return [case for case, _ in found]


def _too_many(points: Sequence[Point], span: Span) -> Error:
    worst = max(points[0], key=lambda size: len({point[size] for point in points}))
    message = f"this op would need more than {MAX_CASES} versions to serve its dynamic sizes"
    return Error(
        message, span, note=f"its program changes with `{worst.name}`, so leave that fixed"
    )


def _case(elaborate: Elaborate, point: Point, least: int, refuses: bool = False) -> Case:
    """A size below `least` is a constant.

    A parameter that may be 1 does not broadcast, so an op may fail with it and work without.
    """
    parameters = {
        size: Param(size.name, I64, min(max(n, _MIN_HINT), size.limit), (least, size.limit))
        for size, n in point.items()
        if n >= least and size.limit > least
    }
    ranges = {s: parameters[s].bounds if s in parameters else (n, n) for s, n in point.items()}
    sizes = Sizes(_values(parameters, point))
    outcome: Job | Refusal
    try:
        program = elaborate([parameters.get(s, const(n)) for s, n in point.items()], sizes)
        outcome = Job(program, tuple(parameters.values()))
    except Error as error:
        if not refuses:
            raise
        outcome = _refusal(error)
    return Case(ranges, parameters, sizes.guards, outcome)


def _case_or_refusal(elaborate: Elaborate, point: Point, first: Case) -> Case:
    case = _case(elaborate, point, 1, refuses=True)
    if isinstance(case.outcome, Refusal):
        case = _case(elaborate, point, 2, refuses=True)
    if isinstance(case.outcome, Job) and _output_types(case) != _output_types(first):
        message = "at these sizes an output would have another type or rank"
        return Case(
            case.ranges, case.parameters, case.guards, Refusal(Kind.UNSUPPORTED_SIZES, message)
        )
    return case


def _output_types(case: Case) -> object:
    assert isinstance(case.outcome, Job)
    program = case.outcome.program
    return [(t.dtype, len(t.shape)) for t in (*program.inputs, *program.outputs)]


def _refusal(error: Error) -> Refusal:
    """Only a `require` keeps its message, as any other may have the numbers of just one point."""
    span = place_of(error)
    where = f"{place(span)}: " if span else ""
    if span and re.search(r"\brequire[\s(]*\Z", span.source.text[: span.start]):
        return Refusal(Kind.FAILED_REQUIREMENT, f"{where}{error.args[0]}")
    subject = f"`{span.text.splitlines()[0]}`" if span and span.text else "the op"
    if isinstance(error, BoundsError):
        return Refusal(Kind.OUT_OF_BOUNDS, f"{where}at these sizes, {subject} is out of range")
    kind = Kind.WRONG_SHAPE if isinstance(error, ShapeError) else Kind.UNSUPPORTED_SIZES
    return Refusal(kind, f"{where}these sizes do not fit {subject}")


def _values(parameters: Mapping[Size, Param], point: Point) -> dict[Param, Number]:
    return {parameter: point[size] for size, parameter in parameters.items()}


def _fits(case: Case, point: Point) -> bool:
    if not all(low <= point[size] <= high for size, (low, high) in case.ranges.items()):
        return False
    values = _values(case.parameters, point)
    return all(bool(rewrite.evaluate(e, values)) == holds for e, holds in case.guards.items())


def _neighbours(case: Case, point: Point, example: Point, least: int) -> Iterator[Point]:
    """Those nearest the example come first, so that a new case is tuned for sizes like its own."""
    numbers = {*point.values(), *example.values()}
    for e in rewrite.walk(*case.guards):
        if isinstance(e, Poly):
            numbers |= set(map(abs, e.terms.values()))
        elif isinstance(e, Const) and abs(e.value) < I64.range[1]:
            numbers.add(abs(int(e.value)))
    near = {n + step for n in numbers for step in range(-2, 3)}
    in_guards = set(rewrite.walk(*case.guards))
    for size in point:
        values = {0, 1, 2, example[size]}
        if case.parameters.get(size) in in_guards:
            values |= {*_SMALL, *near, *(1 << n for n in range(size.limit.bit_length()))}
        allowed = (n for n in values if least <= n <= size.limit)
        for n in sorted(allowed, key=lambda n: (abs(n - example[size]), n)):
            yield {**point, size: n}
