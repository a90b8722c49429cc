"""Keeps CPU kernels on disk, keyed on their source, so that a hit skips the whole compiler."""

from __future__ import annotations

import hashlib
import itertools
import json
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

from einsmith._definition import Definition, identity
from einsmith._dispatch.variants import Variant
from einsmith.backends import Executable, cache
from einsmith.backends.state import STATE
from einsmith.dsl.diagnostics import Source, Span
from einsmith.frontend.ir import dtypes
from einsmith.frontend.ir.nodes import Const, Param, Tensor, const
from einsmith.frontend.ir.printer import Printer, format_program
from einsmith.frontend.ir.program import Program
from einsmith.frontend.ir.sites import Site


@dataclass(frozen=True)
class Compiled:
    executable: Executable
    outputs: Sequence[Tensor]
    temporaries: Sequence[Tensor]
    """Those whose size each new call must check."""
    digest: str
    """Of its program."""
    kept: Sequence[bool]
    """For a forward pass, as in `Training`."""


def digest(program: Program) -> str:
    return hashlib.sha256(format_program(program).encode()).hexdigest()


def stored(
    definition: Definition, variant: Variant, kernel: Hashable, make: Callable[[], Compiled]
) -> Compiled:
    """What `make` gives. Only a kernel whose sizes are all constant is kept."""
    from einsmith.backends.cpu import executable as cpu
    from einsmith.backends.cpu import jit
    from einsmith.backends.cpu.host import host
    from einsmith.backends.llvm.failures import Sites

    key = *jit.identity(), repr(host()), _identity(definition, variant), repr(kernel)
    if entry := cache.read(key):
        header, _, code = entry.partition(b"\n")
        ends, layout, outputs, sites, *rest = json.loads(header)
        objects = [code[start:end] for start, end in itertools.pairwise([0, *ends])]
        STATE.count(cached=True)
        executable = cpu.Executable(objects, layout, Sites(_site(*site) for site in sites))
        return Compiled(executable, [_tensor(*output) for output in outputs], (), *rest)
    made = make()
    sizes = (n for tensor in (*made.outputs, *made.temporaries) for n in tensor.shape)
    if isinstance(new := made.executable, cpu.Executable) and all(
        isinstance(n, Const) for n in sizes
    ):
        outputs = [(t.name, t.dtype.name, [n.bounds[0] for n in t.shape]) for t in made.outputs]
        sites = [
            (s.span.source.name, s.span.source.text, s.span.start, s.span.end, s.subject, s.kind)
            for s in new.sites
        ]
        ends = list(itertools.accumulate(map(len, new.objects)))
        header = json.dumps([ends, new.layout, outputs, sites, made.digest, made.kept]).encode()
        cache.write(key, b"".join([header, b"\n", *new.objects]))
    return made


def _identity(definition: Definition, variant: Variant) -> str:
    """All that the variant's program was made from."""
    printer = Printer()
    slots = [
        (printer.text(e), e.bounds, isinstance(e, Param) and not e.dtype.is_float and e.hint)
        for e in variant.slots
    ]
    guards = [(printer.expression(e), holds) for e, holds in variant.guards.items()]
    return ascii((identity(definition), variant.structure, slots, guards))


def _tensor(name: str, dtype: str, shape: list[int]) -> Tensor:
    return Tensor(name, dtypes.BY_NAME[dtype], tuple(map(const, shape)))


def _site(name: str, text: str, start: int, end: int, subject: str, kind: Any) -> Site:
    return Site(Span(Source(name, text), start, end), subject, kind)
