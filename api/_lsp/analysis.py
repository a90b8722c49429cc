"""One version of one file: its definitions, and its diagnostics.

The compiler stops at the first error of a file. Here each definition is checked by itself, so that
a half-written op neither hides the mistakes of another nor adds to them.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from pathlib import Path

from einsmith._definition.units import standard_unit
from einsmith._lsp.recovery import only_code, recover
from einsmith._lsp.trials import Trials
from einsmith.dsl import syntax as s
from einsmith.dsl.diagnostics import CompileError, Diagnostic, Error, Source, Span, place_of
from einsmith.frontend.sema.calls import check_calls
from einsmith.frontend.sema.check import check, check_definition
from einsmith.frontend.sema.lint import lint_definition
from einsmith.frontend.sema.units import Loader, Location, Unit, normalized


class _BufferLoader(Loader):
    """Prefers the editor's text of a file to the disk's."""

    def __init__(self, buffers: Mapping[Path, str]) -> None:
        super().__init__(standard_unit, check)
        self._buffers = buffers

    def _read(self, file: Location, span: Span | None) -> str:
        path = file.identity
        if isinstance(path, Path) and path in self._buffers:
            return self._buffers[path]
        return file.read(span)


class Analysis:
    """`buffers` has the text of each file that the editor has open, by its resolved path."""

    def __init__(self, path: Path, text: str, buffers: Mapping[Path, str]) -> None:
        self.location = Location.of(path)
        self.source = Source(self.location.name, normalized(text))
        self.code = only_code(self.source.text)
        self.definitions, self.damages = recover(self.source)
        self._errors: list[Error] = [damage.error for damage in self.damages]
        self._trials: dict[s.Operator, Trials] = {}
        self.unit = Unit((), standard_unit)
        for definition in self.definitions:
            try:
                self.unit.add(definition)
                if isinstance(definition, s.Use):
                    self.unit.imports[definition.name.text] = self._used(definition, buffers)
            except Error as error:
                self._errors.append(error)

    def _used(self, use: s.Use, buffers: Mapping[Path, str]) -> Unit:
        try:
            return _BufferLoader(buffers).from_file(self.location.beside(use), use.span)
        except Error as error:
            if (place := place_of(error)) is None or place == use.span:
                raise
            labels = [(use.span, ""), (place, error.args[0])]
            raise CompileError(f"{use.path} has an error: {error.args[0]}", labels=labels) from None

    def is_damaged(self, offset: int) -> bool:
        return any(damage.start <= offset < damage.end for damage in self.damages)

    def trials(self, op: s.Operator) -> Trials:
        if op not in self._trials:
            self._trials[op] = Trials(self.unit, op)
        return self._trials[op]

    def diagnostics(self) -> list[Diagnostic]:
        found = [*self._errors, *self._of_definitions()]
        if any(isinstance(diagnostic, Error) for diagnostic in found):
            return found
        try:
            check_calls(self.unit)
        except Error as error:
            return [*found, error]
        ops = (self.unit.operator(name) for name in self.unit.operators)
        return [*found, *filter(None, (self.trials(op).certain_error() for op in ops))]

    def _of_definitions(self) -> Iterator[Diagnostic]:
        # What could not be parsed or loaded is reported once, and not again wherever it is named.
        lost = {damage.name for damage in self.damages} | {*self.unit.uses} - {*self.unit.imports}
        for definition in (*self.unit.callables.values(), *self.unit.gradients.values()):
            if definition.name.text in lost or self.is_damaged(definition.span.start):
                continue
            try:
                check_definition(self.unit, definition)
            except Error as error:
                if not (place := place_of(error)) or place.text.partition(".")[0] not in lost:
                    yield error
            else:
                if not isinstance(definition, s.Gradient):
                    yield from lint_definition(self.unit, definition)
