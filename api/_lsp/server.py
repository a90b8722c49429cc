"""The language server protocol, on standard input and output."""

from __future__ import annotations

import asyncio
import importlib.metadata
import sys
from importlib import resources
from pathlib import Path
from typing import BinaryIO, cast

from lsprotocol import types
from pygls.lsp.server import LanguageServer
from pygls.uris import to_fs_path

from einsmith._lsp import hover, symbols
from einsmith._lsp.analysis import Analysis
from einsmith._lsp.completion import completions
from einsmith._lsp.positions import Positions
from einsmith.backends.state import STATE
from einsmith.dsl import syntax as s
from einsmith.dsl.diagnostics import Diagnostic, Error, Span, labels_of, notes_of, place_of

_PAUSE = 0.15
"""The seconds without a keystroke after which a file is checked."""


class _Server(LanguageServer):
    def __init__(self) -> None:
        # Whole texts, as pygls misplaces an edit below a form feed or U+2028.
        sync = types.TextDocumentSyncKind.Full
        super().__init__("einsmith", importlib.metadata.version("einsmith"), sync)
        self._analyses: dict[str, Analysis] = {}
        self._unchecked: set[str] = set()
        self._changes = 0

    def analysis(self, uri: str) -> Analysis:
        if uri not in self._analyses:
            documents = self.workspace.text_documents.values()
            buffers = {_path(document.uri).resolve(): document.source for document in documents}
            self._analyses[uri] = Analysis(_path(uri), self._text(uri), buffers)
        return self._analyses[uri]

    def _text(self, uri: str) -> str:
        return self.workspace.get_text_document(uri).source

    def positions(self, uri: str) -> Positions:
        return Positions(self._text(uri), self.workspace.position_codec)

    def location(self, span: Span, uri: str) -> types.Location:
        """Where `span` is, as seen from the document `uri`."""
        name = span.source.name
        if name == self.analysis(uri).source.name:
            return types.Location(uri, self.positions(uri).range(span.start, span.end))
        if name.startswith("std/"):
            name = str(resources.files("einsmith.stdlib_ops") / name.removeprefix("std/"))
        positions = Positions(span.source.text, self.workspace.position_codec)
        return types.Location(Path(name).resolve().as_uri(), positions.range(span.start, span.end))

    def changed(self, uri: str) -> None:
        """Forget what is known of `uri`, and of each file that might use it."""
        self._changes += 1
        users = [other for other, analysis in self._analyses.items() if analysis.unit.uses]
        for stale in (uri, *users):
            self._analyses.pop(stale, None)
            self._unchecked.add(stale)
        asyncio.get_running_loop().call_later(_PAUSE, self._publish, self._changes)

    def _publish(self, change: int) -> None:
        while self._unchecked and change == self._changes:
            uri = self._unchecked.pop()
            found, version = [], None
            for document in self.workspace.text_documents.values():
                if document.uri == uri:
                    with STATE.compiling():
                        found = [self._diagnostic(d, uri) for d in self.analysis(uri).diagnostics()]
                    version = document.version
            self.text_document_publish_diagnostics(
                types.PublishDiagnosticsParams(uri, found, version)
            )

    def _diagnostic(self, found: Diagnostic, uri: str) -> types.Diagnostic:
        main = place_of(found)
        labels = [label for span, label in labels_of(found) if span == main and label]
        related = [
            types.DiagnosticRelatedInformation(self.location(span, uri), label)
            for span, label in labels_of(found)
            if span != main
        ]
        severity = types.DiagnosticSeverity
        return types.Diagnostic(
            self.positions(uri).range(*((main.start, main.end) if main else (0, 0))),
            "\n".join([found.args[0], *labels, *notes_of(found)]),
            severity.Error if isinstance(found, Error) else severity.Warning,
            source="einsmith",
            related_information=related or None,
        )


def _path(uri: str) -> Path:
    """A buffer that was never saved counts as a file in the working directory."""
    return Path(to_fs_path(uri) or Path.cwd() / uri.replace("/", "_"))


def _changed(ls: _Server, params: types.DidOpenTextDocumentParams) -> None:
    ls.changed(params.text_document.uri)


@STATE.compiling()
def _hover(ls: _Server, params: types.HoverParams) -> types.Hover | None:
    uri = params.text_document.uri
    analysis, positions = ls.analysis(uri), ls.positions(uri)
    word = symbols.word_at(analysis, positions.offset(params.position))
    if not word or not (symbol := symbols.symbol_of(analysis, word)):
        return None
    text = types.MarkupContent(types.MarkupKind.Markdown, hover.markdown(analysis, symbol))
    return types.Hover(text, positions.range(word.start, word.end))


@STATE.compiling()
def _definition(ls: _Server, params: types.DefinitionParams) -> types.Location | None:
    uri = params.text_document.uri
    analysis, offset = ls.analysis(uri), ls.positions(uri).offset(params.position)
    for use in analysis.definitions:
        if isinstance(use, s.Use) and use.span.start <= offset <= use.span.end:
            path, start = Path(analysis.location.beside(use).name).resolve(), types.Position(0, 0)
            return types.Location(path.as_uri(), types.Range(start, start))
    word = symbols.word_at(analysis, offset)
    symbol = symbols.symbol_of(analysis, word) if word else None
    return ls.location(symbol.span, uri) if symbol and symbol.span else None


@STATE.compiling()
def _completion(ls: _Server, params: types.CompletionParams) -> list[types.CompletionItem]:
    uri = params.text_document.uri
    return completions(ls.analysis(uri), ls.positions(uri).offset(params.position))


def serve() -> None:
    """Answer an editor until it says to exit, or closes standard input."""
    server = _Server()
    for event in ("didOpen", "didChange", "didSave", "didClose"):
        server.feature(f"textDocument/{event}")(_changed)
    server.feature(types.TEXT_DOCUMENT_HOVER)(_hover)
    server.feature(types.TEXT_DOCUMENT_DEFINITION)(_definition)
    options = types.CompletionOptions(trigger_characters=["."])
    server.feature(types.TEXT_DOCUMENT_COMPLETION, options)(_completion)
    assert sys.__stdout__  # The command has replaced `sys.stdout` by one that takes only text.
    server.start_io(stdout=cast(BinaryIO, sys.__stdout__.buffer))
