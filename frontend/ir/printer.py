"""The tensor IR as text, for people and for tests. Nothing parses it.

Different things of one name get suffixes in the order of their appearance: `i`, `i.1`, `i.2`. An
expression is a DAG, whose tree may be exponentially larger. So a deep part that occurs twice is
printed as `%0`, and defined after a `with` at the end of the line.
"""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TypeVar

from einsmith.frontend.ir import rewrite
from einsmith.frontend.ir.nodes import (
    TRUE,
    Apply,
    Const,
    Expr,
    Monomial,
    Param,
    Poly,
    Read,
    Reduce,
    Tensor,
    Var,
)
from einsmith.frontend.ir.program import (
    Assert,
    Define,
    Measure,
    Program,
    Scan,
    Statement,
    Stop,
    Update,
)

_INFIX = {
    "add": "+",
    "sub": "-",
    "mul": "*",
    "div": "/",
    "floordiv": "//",
    "mod": "%",
    "lt": "<",
    "le": "<=",
    "eq": "==",
    "ne": "!=",
    "and": "&",
    "or": "|",
    "xor": "^",
    "shl": "<<",
    "shr": ">>",
}
_MAX_REPEATED_DEPTH = 5
_MAX_DEPTH = 40
_T = TypeVar("_T")


class Printer:
    """Prints expressions, and gives different things of one name a suffix each."""

    def __init__(self) -> None:
        self._names: dict[object, str] = {}
        self._taken: Counter[str] = Counter()
        self._shared: dict[Expr, str] = {}

    def name(self, thing: object, name: str) -> str:
        if thing not in self._names:
            self._names[thing] = f"{name}.{self._taken[name]}" if self._taken[name] else name
            self._taken[name] += 1
        return self._names[thing]

    def expression(self, root: Expr) -> str:
        return self.line([root], self.text, root)

    def line(self, roots: Iterable[Expr], show: Callable[[_T], str], thing: _T) -> str:
        """`thing`, with the parts of its `roots` that repeat or lie deep named after a `with`."""
        nodes = list(rewrite.walk(*roots))
        uses = Counter(arg for e in nodes for arg in e.args)
        self._shared = {}
        definitions: list[str] = []
        heights: dict[Expr, int] = {}
        for e in nodes:
            heights[e] = 1 + max((heights[arg] for arg in e.args), default=0)
            if (uses[e] > 1 and e.depth > _MAX_REPEATED_DEPTH) or heights[e] > _MAX_DEPTH:
                definitions.append(f"%{len(definitions)} = {self.text(e)}")
                self._shared[e], heights[e] = f"%{len(self._shared)}", 0
        text, self._shared = show(thing), {}
        return f"{text} with {'; '.join(definitions)}" if definitions else text

    def text(self, e: Expr) -> str:
        match e:
            case _ if e in self._shared:
                return self._shared[e]
            case Const(value):
                return f"{value:.9g}" if e.dtype.is_float else str(value).lower()
            case Var() | Param():
                return self.name(e, e.name)
            case Poly():
                return self._sum(e.terms)
            case Apply("nonneg", (a,)):
                is_open = a not in self._shared
                return self._order(a.terms if is_open and isinstance(a, Poly) else {(a,): 1})
            case Apply(op, (a, b)) if op in _INFIX:
                return f"{self._operand(a)} {_INFIX[op]} {self._operand(b)}"
            case Apply(op, args):
                return f"{e.dtype if op == 'cast' else op}({self.listed(args)})"
            case Read(tensor, indices):
                return f"{self.name(tensor, tensor.name)}[{self.listed(indices)}]"
            case Reduce(reducer, axes, body, guard):
                operands = [body] if e.rank is None else [body, e.rank]
                return f"{reducer}[{self.ranges(axes)}{self.guard(guard)}]({self.listed(operands)})"
        raise TypeError(type(e))

    def _sum(self, terms: Mapping[Monomial, int]) -> str:
        """What is added, then what is subtracted, then the constant."""
        text = ""
        for factors, c in sorted(terms.items(), key=lambda term: (not term[0], term[1] < 0)):
            scale = [str(abs(c))] if abs(c) != 1 or not factors else []
            sign = (" - " if text else "-") if c < 0 else " + " if text else ""
            text += sign + " * ".join([*map(self._operand, factors), *scale])
        return text or "0"

    def _order(self, terms: Mapping[Monomial, int]) -> str:
        """That a sum is not negative, as one would write it: `n - k - 1 >= 0` is `k < n`."""
        constant = terms.get((), 0)
        low = {m: -c for m, c in terms.items() if m and c < 0}
        high = {m: c for m, c in terms.items() if m and c > 0}
        if not low:
            return f"{self._sum(high)} >= {-constant}"
        strict = constant < 0 or not high
        if constant := constant + strict:
            high[()] = constant
        return f"{self._sum(low)} {'<' if strict else '<='} {self._sum(high)}"

    def _operand(self, e: Expr) -> str:
        infix = isinstance(e, Poly) or (isinstance(e, Apply) and e.op in (*_INFIX, "nonneg"))
        return f"({self.text(e)})" if infix and e not in self._shared else self.text(e)

    def listed(self, items: Iterable[Expr]) -> str:
        return ", ".join(map(self.text, items))

    def ranges(self, axes: Iterable[Var]) -> str:
        return ", ".join(map(self._range, axes))

    def _range(self, axis: Var) -> str:
        if not axis.is_ragged:
            return f"{self.text(axis)} < {self.text(axis.extent)}"
        limits = f"{self._operand(axis.range.lower)}..{self._operand(axis.range.upper)}"
        bound = "" if axis.range.bound is None else f" within {self.text(axis.bound)}"
        return f"{self.text(axis)} in {limits}{bound}"

    def guard(self, guard: Expr) -> str:
        return "" if guard is TRUE else f" if {self.text(guard)}"

    def declaration(self, tensor: Tensor) -> str:
        return f"{self.name(tensor, tensor.name)}: {tensor.dtype}[{self.listed(tensor.shape)}]"


def format_program(program: Program) -> str:
    printer = Printer()
    inputs = ", ".join(map(printer.declaration, program.inputs))
    outputs = ", ".join(map(printer.declaration, program.outputs))
    lines = [f"program({inputs}) -> ({outputs}) {{", *_lines(printer, program.body, "    "), "}"]
    return "\n".join(lines) + "\n"


def _lines(printer: Printer, body: Iterable[Statement], indent: str) -> Iterator[str]:
    for statement in body:
        if isinstance(statement, Scan):
            direction = " reversed" * statement.reverse
            yield f"{indent}scan {printer.ranges([statement.index])}{direction} {{"
            yield from _lines(printer, statement.body, indent + "    ")
            yield f"{indent}}}"
            continue
        if isinstance(statement, Assert):
            check = functools.partial(_assertion, printer)
            yield indent + printer.line(statement.expressions, check, statement)
            continue
        if isinstance(statement, Measure):
            size = printer.text(statement.size)
            yield f"{indent}size {size} = {printer.expression(statement.value)}"
            continue
        name = printer.name(statement.tensor, statement.tensor.name)
        if isinstance(statement, Define):
            left = f"{name}[{printer.ranges(statement.axes)}]: {statement.tensor.dtype}"
            yield f"{indent}{left} = {printer.expression(statement.value)}"
            continue
        keyword = "stop at" if isinstance(statement, Stop) else "let"
        yield f"{indent}{keyword} {printer.declaration(statement.tensor)}"
        operator = "+" if statement.reducer.operator == "add" else statement.reducer.name
        show = functools.partial(_update, printer, f"{indent}{name}", operator)
        yield from (printer.line(update.expressions, show, update) for update in statement.updates)


def _assertion(printer: Printer, statement: Assert) -> str:
    ranges = f" for {printer.ranges(statement.axes)}" if statement.axes else ""
    index, extent = printer.text(statement.index), printer.text(statement.extent)
    return f"assert 0 <= {index} < {extent}{ranges}{printer.guard(statement.guard)}"


def _update(printer: Printer, name: str, operator: str, update: Update) -> str:
    return (
        f"{name}[{printer.listed(update.indices)}] {operator}= {printer.text(update.value)} "
        f"for {printer.ranges(update.axes)}{printer.guard(update.guard)}"
    )
