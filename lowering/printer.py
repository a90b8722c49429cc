"""The loop IR as text."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from einsmith.frontend.nodes import FALSE, ONE, TRUE, Expr
from einsmith.frontend.printer import Printer
from einsmith.lowering import loops
from einsmith.lowering.loops import (
    Across,
    Assign,
    Buffer,
    Collective,
    For,
    If,
    Kernel,
    Lane,
    Load,
    Local,
    Prefetch,
    Store,
)


class _Printer(Printer):
    def text(self, e: Expr) -> str:
        match e:
            case Lane():
                return f"lane{e.width}"
            case Load():
                return self._element(e)
            case Local():
                return self.name(e, e.name)
            case Across():
                return f"across_{e.op}({self.text(e.args[0])})"
        return super().text(e)

    def _element(self, access: Load | Store) -> str:
        name = self.name(access.buffer, access.buffer.name)
        return f"{name}[{self.text(access.offset)}{self.guard(access.guard)}]"

    def buffer(self, buffer: Buffer) -> str:
        return f"{self.name(buffer, buffer.name)}: {buffer.dtype}[{self.text(buffer.size)}]"

    def lines(self, body: Iterable[loops.Statement], indent: str) -> Iterator[str]:
        for s in body:
            match s:
                case For() | If():
                    yield f"{indent}{self.line(s.expressions, self._header, s)} {{"
                    yield from self.lines(s.body, indent + "  ")
                    yield f"{indent}}}"
                case Assign(values):
                    yield from (
                        f"{indent}{self.text(k)} = {self.expression(v)}" for k, v in values.items()
                    )
                    if s.transposed:
                        yield f"{indent}transpose {self.listed(values)}"
                case Collective():
                    results = f"{self.listed(s.results)} = " if s.results else ""
                    yield f"{indent}{results}{s.op}({self.listed(s.operands)})"
                case Prefetch(buffer, offset):
                    yield f"{indent}prefetch {self.name(buffer, buffer.name)}[{self.text(offset)}]"
                case Store():
                    yield indent + self.line(s.expressions, self._store, s)

    def _store(self, s: Store) -> str:
        operator = "=" if s.fresh is TRUE else f"{'atomic ' * s.atomic}{s.combine}="
        fresh = "" if s.fresh in (TRUE, FALSE) else f", fresh if {self.text(s.fresh)}"
        return (
            f"{self._element(s)} {operator} {self.text(s.value)}{fresh}{', streamed' * s.streams}"
        )

    def _header(self, s: For | If) -> str:
        if isinstance(s, If):
            return f"if {self.text(s.condition)}"
        unrolled = f" unrolled by {s.together}" if s.together > 1 else " unrolled" * s.unrolled
        return f"for {self.ranges([s.index])}{' reversed' * s.reverse}{unrolled}"


def format_kernel(kernel: Kernel) -> str:
    printer = _Printer()
    private = {buffer for step in kernel.steps for buffer in step.private}
    lines = [
        f"kernel({', '.join(map(printer.buffer, kernel.arguments))})",
        f"memory: {printer.text(kernel.shared_bytes)} bytes shared, "
        f"{printer.text(kernel.private_bytes)} private",
        *(f"shared {printer.buffer(b)}" for b in kernel.offsets if b not in private),
    ]
    for step in kernel.steps:
        indices = [i for i in (step.task, step.thread) if i and i.extent is not ONE]
        lines.append(f"parallel {printer.ranges(indices)} {{" if indices else "serial {")
        lines += [f"  on chip {printer.buffer(buffer)}" for buffer in step.on_chip]
        lines += [f"  private {printer.buffer(buffer)}" for buffer in step.private]
        lines += [*printer.lines(step.body, "  "), "}"]
    return "\n".join(lines) + "\n"
