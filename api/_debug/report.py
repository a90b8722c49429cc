"""What `op.explain` found, as text and as a table for a notebook."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from html import escape
from pathlib import PurePath
from typing import Any, NamedTuple

from einsmith._debug.lines import Line
from einsmith.dsl.diagnostics import count, printable

_MAX_LINE_LENGTH = 120
_LABEL_WIDTH = 16


class Rate(NamedTuple):
    """In units a second."""

    reached: float
    best: float
    """The machine's."""

    def text(self, unit: str) -> str:
        return f"{_digits(self.reached / 1e9)} {unit} of {_digits(self.best / 1e9)}"


@dataclass(frozen=True)
class KernelReport:
    owner: str
    """The pass that it belongs to, if there are two."""
    lines: Sequence[Line]
    seconds: float
    flops: Rate
    traffic: Rate
    lanes: int
    threads: int
    tasks: int
    buffers: Mapping[str, Sequence[tuple[str, int]]]
    """By what it does with them, their names and their bytes."""
    findings: Mapping[str, Sequence[str]]

    @property
    def vectors(self) -> str:
        return "scalar" if self.lanes == 1 else f"{self.lanes} lanes"

    def source(self) -> Iterator[str]:
        for line in self.lines:
            text = line.text
            text = text if len(text) <= _MAX_LINE_LENGTH else text[: _MAX_LINE_LENGTH - 1] + "…"
            place = f"{PurePath(line.source.name).name}:{line.number}"
            yield printable(f"{place}  {'the derivative of  ' * line.is_derivative}{text}")

    def details(self) -> Iterator[tuple[str, str]]:
        for use, buffers in self.buffers.items():
            if buffers:
                yield use, ", ".join(f"{name} ({_bytes(size)})" for name, size in buffers)
        yield from ((kind, reason) for kind, own in self.findings.items() for reason in own)


@dataclass(frozen=True)
class Report:
    name: str
    threads: int
    seconds: float
    """For a whole call."""
    runs: int
    kernels: Sequence[KernelReport]
    varying: Sequence[str]
    """The sizes, strides and attributes that the kernels take at run time."""

    @property
    def in_kernels(self) -> float:
        return sum(kernel.seconds for kernel in self.kernels)

    def heading(self) -> str:
        passes = ", forward and backward," * any(kernel.owner for kernel in self.kernels)
        call = f"takes {_time(self.seconds)} on {count(self.threads, 'thread')}"
        share = (
            f"{self.in_kernels / self.seconds:.0%} of it in {count(len(self.kernels), 'kernel')}"
        )
        return f"{self.name}{passes} {call}, {share} (the median of {count(self.runs, 'run')})"

    def footnotes(self) -> Iterator[str]:
        rest = self.seconds - self.in_kernels
        share = rest / self.seconds
        yield f"outside the kernels: {_time(rest)}, {share:.0%}, to dispatch and allocate"
        if self.threads == 1:
            yield "not parallel: einsmith has only one thread here, which `set_num_threads` changes"
        if self.varying:
            names = ", ".join(self.varying)
            yield f"the kernels take {names} at run time, as earlier calls have varied them"

    def text(self) -> str:
        lines = [self.heading()]
        for n, kernel in enumerate(self.kernels, 1):
            title = f"kernel {n}{f', {kernel.owner}' * bool(kernel.owner)}"
            lines += ["", f"{title}: {_time(kernel.seconds)}, {kernel.seconds / self.seconds:.0%}"]
            lines += (f"  {line}" for line in kernel.source())
            rows = [
                ("speed", f"{kernel.flops.text('GFLOP/s')}, {kernel.traffic.text('GB/s')}"),
                ("vectors", kernel.vectors),
                ("threads", f"{kernel.threads}, for {count(kernel.tasks, 'task')}"),
                *kernel.details(),
            ]
            lines += (f"  {label + ':':{_LABEL_WIDTH}}{text}" for label, text in rows)
        return "\n".join([*lines, "", *self.footnotes()])

    def html(self) -> str:
        heads = ("Kernel", "Source", "Time", "GFLOP/s", "GB/s", "Vectors", "Threads", "Notes")
        rows = ["".join(f'<th style="text-align:left">{head}</th>' for head in heads)]
        for n, kernel in enumerate(self.kernels, 1):
            share, source = kernel.seconds / self.seconds, "\n".join(kernel.source())
            cells = [
                f"{n} {kernel.owner}",
                f'<pre style="margin:0">{escape(source)}</pre>',
                _bar(share, f"{_time(kernel.seconds)}, {share:.0%}"),
                _bar(kernel.flops.reached / kernel.flops.best, kernel.flops.text("GFLOP/s")),
                _bar(kernel.traffic.reached / kernel.traffic.best, kernel.traffic.text("GB/s")),
                kernel.vectors,
                str(kernel.threads),
                "<br>".join(f"<b>{label}:</b> {escape(text)}" for label, text in kernel.details()),
            ]
            style = "text-align:left;vertical-align:top"
            rows.append("".join(f'<td style="{style}">{cell}</td>' for cell in cells))
        table = "".join(f"<tr>{row}</tr>" for row in rows)
        notes = "<br>".join(map(escape, self.footnotes()))
        return f"<div><p>{escape(self.heading())}</p><table>{table}</table><p>{notes}</p></div>"


class Explanation(str):
    """The text of a report, which a prompt shows without quotes and a notebook as a table."""

    _report: Report

    def __new__(cls, report: Report) -> Explanation:
        self = super().__new__(cls, report.text())
        self._report = report
        return self

    def __repr__(self) -> str:
        return str(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return str, (str(self),)

    def _repr_html_(self) -> str:
        return self._report.html()


def _bar(share: float, label: str) -> str:
    """Its colours suit a light page and a dark one."""
    filled = f'<div style="width:{min(share, 1):.0%};height:0.7em;background:#3b82c4"></div>'
    track = f'<div style="width:8em;background:rgba(128,128,128,0.25)">{filled}</div>'
    return f'{track}<span style="white-space:nowrap">{escape(label)}</span>'


def _digits(number: float) -> str:
    """About three, and never an exponent."""
    return f"{number:.{0 if number >= 99.95 or not number else 1 if number >= 9.995 else 2}f}"


def _time(seconds: float) -> str:
    scale, unit = (1, "s") if seconds >= 1 else (1e3, "ms") if seconds >= 1e-3 else (1e6, "µs")
    return f"{_digits(seconds * scale)} {unit}"


def _bytes(size: int) -> str:
    power = min(max(size.bit_length() - 1, 0) // 10, 3)
    return f"{_digits(size / 1024**power)} {'KMG'[power - 1]}iB" if power else f"{size} B"
